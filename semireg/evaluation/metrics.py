"""Scores of predictions. Each knows its rows' influence, and how to recompute itself on resampled groups."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from semireg.evaluation.censored import censored_metrics
from semireg.evaluation.held_out import HeldOut, binary_rows
from semireg.evaluation.metric import Kind, Metric
from semireg.evaluation.ranks import tied_ranks, with_ties_restored
from semireg.families.survival import TimeToEvent
from semireg.inference.canonical import solve_canonical
from semireg.util.arrays import Array, spans

KNOTS = 512  # on the link scale, between which a calibration's bootstrap shares out the rows
_TOLERANCE = 1e-8  # of a calibration's coefficients
_BOOTSTRAP_TOLERANCE = 1e-5
_SINGULAR = 1e-7  # a calibration with less information in any direction is undefined


METRICS: dict[str, Callable[[HeldOut], Metric]] = {
    "log_score": lambda rows: _mean(rows.log_density),
    "auc": lambda rows: _macro_auc(rows) if rows.family.class_metrics else _with_ties_restored(rows),
    "concordance": lambda rows: _with_ties_restored(rows),
    "brier": lambda rows: _brier(rows),
    "accuracy": lambda rows: _mean(rows.mean.argmax(1) == rows.y, Kind.SHARE),
    "ranked_probability_score": lambda rows: _ranked_probability_score(rows.y, rows.mean),
    "rmse": lambda rows: _root(_mean((rows.y - rows.expected) ** 2)),
    "mae": lambda rows: _mean(np.abs(rows.y - rows.expected), Kind.POSITIVE),
    "calibration_intercept": lambda rows: _calibration(rows, slope=False),
    "calibration_slope": lambda rows: _calibration(rows, slope=True),
    "r2": lambda rows: _explained(rows.y, rows.expected),
    "observed_expected": lambda rows: _ratio(rows.y, rows.expected),
}


def metrics(rows: HeldOut) -> dict[str, Metric]:
    """The scores that the family asks for. One that these rows leave undefined is NaN."""
    family = rows.family
    if isinstance(family, TimeToEvent):
        return censored_metrics(rows, family)
    found = {name: METRICS[name](rows) for name in family.metrics}
    for name in family.class_metrics:
        each = zip(family.class_names, _each_class(rows), strict=True)
        found |= {f"{name}[{label}]": METRICS[name](own) for label, own in each}
    if rows.positive is not None:
        event, called = rows.y == 1, rows.positive
        bases = {"sensitivity": event, "specificity": ~event, "ppv": called, "npv": ~called}
        found |= {name: _ratio(base & (event == called), base, Kind.SHARE) for name, base in bases.items()}
    return (
        {name: one.weighted(rows.response.weights) for name, one in found.items()} if rows.sampled else found
    )


def _each_class(rows: HeldOut) -> list[HeldOut]:
    """Against all the others."""
    each = (binary_rows(rows.y == k, risk, rows.response.weights) for k, risk in enumerate(rows.mean.T))
    return [replace(own, patterns=rows.patterns) for own in each]


def _macro_auc(rows: HeldOut) -> Metric:
    """The mean of the AUCs of the classes that these rows have."""
    each = [_with_ties_restored(own) for own in _each_class(rows) if own.y.any()]
    places = spans(one.parts.shape[0] for one in each)

    def of(totals: Array) -> Array:
        found = np.array([one.of(totals[place]) for one, place in zip(each, places, strict=True)])
        return np.nansum(found, axis=0) / np.isfinite(found).sum(0)

    estimate, influence = (
        np.mean([one.estimate for one in each]),
        np.mean([one.influence for one in each], axis=0),
    )
    return Metric(
        float(estimate), influence, sparse.vstack([one.parts for one in each]), of, Kind.PROBABILITY
    )


def _brier(rows: HeldOut) -> Metric:
    """With several classes, the sum over them."""
    observed = (
        rows.y[:, None] == np.arange(rows.mean.shape[1]) if rows.family.class_metrics else rows.y[:, None]
    )
    return _mean(((observed - rows.mean) ** 2).sum(1), Kind.POSITIVE)


def _ranked_probability_score(y: Array, probabilities: Array) -> Metric:
    errors = probabilities.cumsum(1) - (y[:, None] <= np.arange(probabilities.shape[1]))
    return _mean((errors[:, :-1] ** 2).mean(1), Kind.POSITIVE)


def _ratio(top: Array, bottom: Array, kind: Kind = Kind.POSITIVE) -> Metric:
    parts = np.array([top, bottom], float)
    estimate = parts[0].sum() / parts[1].sum()
    influence = (parts[0] - estimate * parts[1]) / parts[1].sum() * _small_sample(len(top))
    return Metric(estimate, influence, parts, lambda totals: totals[0] / totals[1], kind)


def _small_sample(count: Array | int) -> Array:
    """Bessel's correction, for a standard error."""
    return np.sqrt(np.divide(count, count - 1))


def _mean(values: Array, kind: Kind = Kind.REAL) -> Metric:
    return _ratio(values, np.ones(len(values)), kind)


def _root(square: Metric) -> Metric:
    root = np.sqrt(square.estimate)
    return Metric(
        root,
        square.influence / (2 * root),
        square.parts,
        lambda totals: np.sqrt(square.of(totals)),
        Kind.POSITIVE,
    )


def _explained(y: Array, mean: Array) -> Metric:
    errors, centred = (y - mean) ** 2, (y - y.mean()) * (np.ptp(y) > 0)
    left = _ratio(errors, centred**2)
    parts = np.array([errors, centred**2, centred, np.ones(len(y))])
    estimate = 1 - left.estimate if centred.any() else np.nan
    return Metric(
        estimate, -left.influence, parts, lambda t: 1 - t[0] / (t[1] - t[2] ** 2 / t[3]), Kind.AT_MOST_ONE
    )


def concordance(y: Array, score: Array) -> Metric:
    """How often the higher class has the higher score, ties counting half: the AUC, for two classes.

    The influences are DeLong's placement values.
    """
    _, classes, sizes = np.unique(y, return_inverse=True, return_counts=True)
    # Runs of scores that hold one class only can be merged, which leaves few at a low prevalence.
    ranks = tied_ranks(score)
    present = np.zeros((len(sizes), ranks.max() + 1), bool)
    present[classes, ranks] = True
    breaks = (present[:, 1:] != present[:, :-1]).any(0) | (present[:, 1:].sum(0) > 1)
    places = np.append(0, breaks.cumsum())[ranks]
    shape = (len(sizes), int(places.max()) + 1)
    cells = np.ravel_multi_index((classes, places), shape)

    def outranked(table: Array) -> Array:
        """How many rows of lower classes have a lower score than each cell, ties counting half."""
        lower = table.cumsum(0) - table
        return lower.cumsum(1) - lower / 2

    def of(totals: Array) -> Array:
        table = totals.reshape(*shape, -1)
        counts = table.sum(1)
        return (table * outranked(table)).sum((0, 1)) / ((counts.sum(0) ** 2 - (counts**2).sum(0)) / 2)

    table = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape).astype(float)
    agreeing = (outranked(table) + outranked(table[::-1, ::-1])[::-1, ::-1])[classes, places]
    estimate, pairs = of(table)[0], len(y) - sizes[classes]
    correction = _small_sample(sizes if len(sizes) == 2 else sizes.clip(2))[classes]
    influence = (agreeing - estimate * pairs) / (pairs.sum() / 2) * correction
    parts = sparse.csr_array((np.ones(len(y)), (cells, np.arange(len(y)))), (table.size, len(y)))
    return Metric(estimate, influence, parts, of, Kind.CONCORDANCE)


def _with_ties_restored(rows: HeldOut) -> Metric:
    return with_ties_restored(partial(concordance, rows.y), rows.expected, rows.patterns)


def _calibration(rows: HeldOut, slope: bool) -> Metric:
    """Regress the outcome on the link scale: the slope, or the intercept with the slope held at 1."""
    y, mean, link = rows.y, rows.expected, rows.family.calibration_link
    assert link is not None
    eta = link.forward(mean)
    undefined = Metric(np.nan, np.full(len(y), np.nan), np.zeros((1, len(y))), lambda t: t[0] * np.nan)
    if slope and not tied_ranks(mean).any():
        return undefined
    centre, unit = eta.mean(), eta.std() if slope else 1.0
    width, if_calibrated = (2, 1.0) if slope else (1, 0.0)

    def design(at: Array) -> Array:
        return np.column_stack([np.ones(len(at)), (at - centre) / unit])[:, :width]

    def reported(change: Array) -> Array:
        return if_calibrated + change[:, -1] / unit

    x, size = design(eta), 1 + np.abs(y).max() if link.is_linear else 1
    start = np.zeros((1, width))
    change, settled = solve_canonical(
        link, x, eta, np.ones((1, len(y))), (y @ x)[None], start, _TOLERANCE * size
    )
    fitted = link.inverse(eta + x @ change[0])
    information = (x.T * link.variance(fitted)) @ x
    if not settled or np.linalg.eigvalsh(information)[0] < _SINGULAR:
        return undefined
    covariance = np.linalg.inv(information)

    # For the bootstrap each row is shared between two knots, so a replicate costs the same for any rows.
    knots = np.linspace(eta.min(), eta.max(), KNOTS)
    position = (eta - knots[0]) / (np.ptp(knots) or 1.0) * (KNOTS - 1)
    left, places = position.astype(int).clip(max=KNOTS - 2), np.arange(len(y))
    shares = np.append(left + 1 - position, position - left)
    spread = sparse.csr_array((shares, (np.append(left, left + 1), np.tile(places, 2))), (KNOTS, len(y)))
    # Taking residuals from the interpolated fit makes the estimate solve the knots' equations exactly.
    grid = design(knots)
    interpolated = spread.T @ (grid * link.inverse(knots + grid @ change[0])[:, None])
    parts = sparse.vstack([spread, sparse.csr_array((x * (y - fitted)[:, None] + interpolated).T)])

    def of(totals: Array) -> Array:
        return reported(
            solve_canonical(
                link, grid, knots, totals[:KNOTS].T, totals[KNOTS:].T, change, _BOOTSTRAP_TOLERANCE * size
            )[0]
        )

    metric = Metric(reported(change)[0], (y - fitted) * (x @ covariance[-1]) / unit, parts, of)
    # Only a binary outcome's variance follows from its mean; the others get sandwich errors.
    return replace(metric, se=np.sqrt(covariance[-1, -1]) / unit) if rows.family.predicts_risk else metric
