"""Cross-fitted ridge regression on the leading principal components of fixed features."""

from typing import NamedTuple

import numpy as np

from semireg.util.arrays import Array, chunks

FOLDS = 5
_MOST_COMPONENTS, _ROWS_A_COMPONENT = 256, 3
_SAMPLED_ROWS = 4000  # from which the components are estimated
_SMALLEST_VARIANCE = 1e-8  # of a component, beside the first's; below it lies float32's rounding
# The prior variance of component j's weight is proportional to j ** -decay. Cross-validation chooses the
# decay and the penalty, for each target.
_DECAYS = (1.0, 2.0, 4.0)
_PENALTIES = np.geomspace(0.03, 3e4, 19)
# A target counts as predicted if rows times the cross-validated R^2 exceed this, about a 5% test.
_LEAST_EVIDENCE = 4.0


class RidgeFit(NamedTuple):
    weights: Array  # (folds, components, targets), each from the rows outside that fold
    held_out: Array  # (rows, targets), each row predicted with its fold's weights


def principal_components(features: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """The features' mean, the loadings, and ``(features - mean) @ loadings``, whose columns have SD 1."""
    sample = features[rng.permutation(len(features))[:_SAMPLED_ROWS]].astype(np.float64)
    mean, sd = sample.mean(0).astype(np.float32), sample.std(0)
    scale = sd + 0.1 * sd.mean() + 1e-3  # features that hardly vary are not blown up to the others' size
    sample = (sample - sample.mean(0)) / scale / np.sqrt(len(sample))
    wide = sample.shape[1] > len(sample)
    variances, axes = np.linalg.eigh(sample @ sample.T if wide else sample.T @ sample)
    kept = np.flatnonzero(variances > _SMALLEST_VARIANCE * max(variances[-1], 1))[::-1]
    kept = kept[: min(_MOST_COMPONENTS, len(features) // _ROWS_A_COMPONENT)]
    loadings = axes[:, kept] / np.sqrt(variances[kept])
    if wide:
        loadings = sample.T @ loadings / np.sqrt(variances[kept])
    loadings /= scale[:, None]
    scores = np.vstack([(features[rows] - mean) @ loadings for rows in chunks(len(features), _SAMPLED_ROWS)])
    return mean, loadings, scores


def cross_fit(components: Array, targets: Array, fold: Array, beside: Array | None = None) -> RidgeFit:
    """Predict each centred column of ``targets``, adjusting for the columns ``beside`` without a penalty."""
    design, folds = components, range(fold.max() + 1)
    if beside is not None:
        design, targets = residuals(components, beside), residuals(targets, beside)
    grams = np.array([design[fold == k].T @ design[fold == k] for k in folds])
    moments = np.array([design[fold == k].T @ targets[fold == k] for k in folds])

    weights, held_out = np.zeros(moments.shape), np.empty(targets.shape)
    for target, penalty in enumerate(_penalties(grams, moments, targets.var(0))):
        if penalty is not None:
            own = moments[..., [target]]
            weights[..., [target]] = np.linalg.solve(
                grams.sum(0) - grams + np.diag(penalty), own.sum(0) - own
            )
    for k in folds:
        held_out[fold == k] = components[fold == k] @ weights[k]
    return RidgeFit(weights, held_out)


def residuals(values: Array, columns: Array) -> Array:
    """What a constant and ``columns`` leave of ``values``, by least squares."""
    design = np.column_stack([np.ones(len(values)), columns])
    return values - design @ np.linalg.lstsq(design, values, rcond=1e-8)[0]


def _penalties(grams: Array, moments: Array, variances: Array) -> list[Array | None]:
    """For each target, each component's penalty; None if no choice predicts it on held-out rows."""
    if not len(variances):
        return []
    ranks = np.arange(1.0, grams.shape[1] + 1)
    gains = np.zeros((len(_DECAYS), len(_PENALTIES), len(variances)))  # in the held-out sum of squares
    for gain, decay in zip(gains, _DECAYS, strict=True):
        sds = ranks[:, None] ** (-decay / 2)
        for gram, moment in zip(grams, moments, strict=True):
            # One eigendecomposition solves for every penalty.
            values, axes = np.linalg.eigh(sds * (grams.sum(0) - gram) * sds.T)
            axes *= sds
            shrunk = axes.T @ (moments.sum(0) - moment) / (values[:, None] + _PENALTIES[:, None, None])
            weights = axes @ shrunk
            gain += (weights * (2 * moment - gram @ weights)).sum(1)
    chosen: list[Array | None] = []
    for gain, variance in zip(np.moveaxis(gains, 2, 0), variances, strict=True):
        best = np.unravel_index(gain.argmax(), gain.shape)
        predicted = gain[best] > _LEAST_EVIDENCE * variance
        chosen.append(_PENALTIES[best[1]] * ranks ** _DECAYS[best[0]] if predicted else None)
    return chosen
