"""Turn trained readers into a few centred columns, whose weights are the term's Bayesian last layer.

The first columns are the scores for the outcome, one for each linear predictor.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from semireg.inference.regression import Block, Regression
from semireg.util.arrays import Array
from semireg.vision.adjustment import stacking, unread_share
from semireg.vision.adjustment.attenuation import calibration_of_mean
from semireg.vision.networks.committee import Committee, apply
from semireg.vision.networks.ensemble import Ensemble
from semireg.vision.reading.lists import Inputs
from semireg.vision.training.fixed_features import RidgeReadings
from semireg.vision.training.members import Members
from semireg.vision.training.objective import Task

MOST_COVARIATES = 24
# The score's weight is near 1 and the other columns have SDs below 1, so this hardly shrinks them.
# Shrinking them would hand part of the image's effect back to the covariates.
_PRIOR_SD = 2.5
_GROUPS_A_COMPONENT = 12  # the second-order correction then widens an interval by about 4%
_ROWS_FOR_COMPONENTS, _ROWS_FOR_DISAGREEMENT = 2000, 500


@dataclass(frozen=True)
class LastLayer:
    """``columns``, (rows, outputs), are the training rows'; ``ensemble`` gives them for new rows.

    ``unread`` is the share of confounding that they are expected to miss. With ``learnt_too_little``, the
    image shows a covariate and that share cannot be trusted.
    """

    ensemble: Ensemble
    columns: Array
    unread: float = 0.0
    learnt_too_little: bool = False


def with_companions(members: Members, companions: Members, task: Task, regression: Regression) -> Members:
    """Two kinds of net, trained on the same folds, stacked into one."""
    first, second = stacking.weights_of(members.held_out, companions.held_out, task, regression)
    ensemble = replace(
        members.ensemble.transformed(np.diag(first)),
        companions=companions.ensemble.transformed(np.diag(second)).members,
    )
    return replace(
        members, ensemble=ensemble, held_out=members.held_out * first + companions.held_out * second
    )


def held_out(
    members: Members,
    second: RidgeReadings,
    task: Task,
    regression: Regression,
    averaged: int,
    device: torch.device,
) -> LastLayer:
    """The score and the predicted covariates; of very many, the combinations that images show best.

    Each is a weighted sum of the net's reading and the ridge regression's. ``regression`` lacks the image,
    and new rows will get the mean of ``averaged`` members.
    """
    scores = task.scores
    of_nets, of_ridge = stacking.weights_of(members.held_out, second.held_out, task, regression)
    stacked = members.held_out * of_nets + second.held_out * of_ridge
    shown = unread_share.shown_covariates(stacked[:, scores:])
    correction = _second_order(stacked, second.components, task, shown, int(members.groups.max()) + 1)
    stacked += second.components @ correction
    weights = second.ridge.weights * of_ridge + second.loadings @ correction
    ridge = replace(second.ridge, weights=weights.astype(np.float32))
    ensemble = replace(members.ensemble.transformed(np.diag(of_nets)), ridge=ridge)

    kept = np.eye(stacked.shape[1])[:, : scores + MOST_COVARIATES]
    if stacked.shape[1] > scores + MOST_COVARIATES:
        kept[scores:, scores:] = _components(stacked[:, scores:])[2][:MOST_COVARIATES].T
    layer = _centred(ensemble.transformed(kept), stacked @ kept)

    repeated = _net_outputs(members.ensemble, _sample(members.inputs, _ROWS_FOR_DISAGREEMENT), device)
    block = prior("last layer", layer.columns, regression)
    calibration = calibration_of_mean(regression, block, layer.columns, repeated * of_nets @ kept, averaged)
    layer = replace(layer, ensemble=layer.ensemble.transformed(*calibration))
    if not task.targets.size:
        return layer

    differ = unread_share.disagreement(members.held_out, second.held_out)
    outcomes = task.working_residuals().T
    # The scores count by their variance, as they do in what the image removes.
    of_outcome = float(np.average(differ[:scores], weights=stacked[:, :scores].var(0) + 1e-300))
    confounds = bool(shown.any()) and any(
        unread_share.shows_outcome(layer.columns, outcome, task.covariates) for outcome in outcomes
    )
    return replace(
        layer,
        unread=unread_share.unread_share(of_outcome, differ[scores:][shown], len(stacked)),
        learnt_too_little=confounds and unread_share.is_unsettled(of_outcome, repeated[..., :scores]),
    )


def joint(members: Members, components: int, device: torch.device) -> LastLayer:
    """The score and some leading components of the nets' features, on the rows that trained them."""
    ensemble = members.ensemble
    if components:
        sample = _sample(members.inputs, _ROWS_FOR_COMPONENTS)
        features = [apply(net.features, sample, device) for net in Committee(ensemble, device).members]
        features = [part.astype(np.float64) - part.mean(0) for part in features]
        scores, sizes, _ = _components(np.hstack(features))
        leading = (scores * sizes / (sizes[0] or 1))[:, :components] * np.sqrt(len(sample))
        # Each member expresses the same components in its own features, so that members are comparable.
        maps = [np.linalg.lstsq(part, leading, rcond=1e-3)[0] for part in features]
        heads = [
            (np.hstack([w["weight"], extra]), np.pad(w["bias"], (0, extra.shape[1])))
            for w, extra in zip(ensemble.members, maps, strict=True)
        ]
        ensemble = ensemble.with_heads(heads)
    return _centred(ensemble, _net_outputs(ensemble, members.inputs, device).mean(0))


def prior(name: str, columns: Array, regression: Regression) -> Block:
    return Block(name, columns.shape[1], _PRIOR_SD * regression.effect_scale)


def _second_order(stacked: Array, components: Array, task: Task, shown: Array, groups: int) -> Array:
    """The weights, (components, outputs), of what the leading components add to each ``shown`` covariate.

    Both readers are shrunk, so they leave some of a covariate even where the features hold it. Least squares
    on all rows leaves none, and does not use the outcome. It adjusts as the components would as columns of
    the model, but adds no weights to it (Liu, Mukherjee and Robins, 2020).
    """
    outputs, leading = task.scores + np.flatnonzero(shown), components[:, : groups // _GROUPS_A_COMPONENT]
    errors = task.targets[:, shown] - stacked[:, outputs]
    weights = np.zeros((components.shape[1], stacked.shape[1]))
    weights[: leading.shape[1], outputs] = np.linalg.lstsq(leading - leading.mean(0), errors)[0]
    return weights


def _net_outputs(ensemble: Ensemble, inputs: Inputs, device: torch.device) -> Array:
    """Shape (members, rows, outputs)."""
    return apply(Committee(ensemble, device).nets, inputs, device).swapaxes(0, 1).astype(np.float64)


def _sample(inputs: Inputs, most: int) -> Inputs:
    return inputs[np.unique(np.linspace(0, len(inputs) - 1, most).astype(np.intp))]


def _components(values: Array) -> tuple[Array, Array, Array]:
    scores, sizes, axes = np.linalg.svd(values - values.mean(0), full_matrices=False)
    return scores, sizes, axes


def _centred(ensemble: Ensemble, columns: Array) -> LastLayer:
    mean = columns.mean(0)
    return LastLayer(ensemble.transformed(np.eye(len(mean)), -mean), columns - mean)
