"""Turn trained networks into a few centred columns, whose weights are the term's Bayesian last layer."""

from dataclasses import replace

import numpy as np
import torch

from semireg.arrays import Array
from semireg.vision.ensemble import Ensemble
from semireg.vision.inference import Committee, apply
from semireg.vision.members import Members
from semireg.vision.plan import Plan

MOST_COVARIATES = 24
JOINT_COMPONENTS = 7


def columns(plan: Plan, members: Members, device: torch.device) -> tuple[Ensemble, Array]:
    """An ensemble whose outputs are the columns, and the columns of the training rows.

    The first column is the nets' score for the outcome.
    """
    weights = tuple(net.weights for net in members.nets)
    ensemble = Ensemble(plan.options.backbone, plan.options.size, plan.encoder.views, members.shared, weights)
    if plan.options.last_layer == "held_out":
        ensemble, values = _held_out(ensemble, members.held_out)
    else:
        ensemble, values = _joint(
            ensemble, members, JOINT_COMPONENTS * (plan.options.last_layer == "joint"), device
        )
    centre = values.mean(0)
    return _with_heads(
        ensemble, [(w["weight"], w["bias"] - centre) for w in ensemble.members]
    ), values - centre


def _held_out(ensemble: Ensemble, outputs: Array) -> tuple[Ensemble, Array]:
    """The score and the predicted covariates; of very many, the combinations that images show best."""
    if outputs.shape[1] <= 1 + MOST_COVARIATES:
        return ensemble, outputs
    mixing = np.eye(outputs.shape[1], 1 + MOST_COVARIATES)
    mixing[1:, 1:] = _components(outputs[:, 1:])[2][:MOST_COVARIATES].T
    heads = [(w["weight"] @ mixing, w["bias"] @ mixing) for w in ensemble.members]
    return _with_heads(ensemble, heads), outputs @ mixing


def _joint(ensemble: Ensemble, members: Members, count: int, device: torch.device) -> tuple[Ensemble, Array]:
    """The score and ``count`` leading components of the features, on the rows that trained them."""
    inputs = members.inputs
    if count:
        sample = inputs[np.unique(np.linspace(0, len(inputs) - 1, 2000).astype(np.intp))]
        features = [apply(net.body, sample, device) for net in Committee(ensemble, device).members]
        features = [part.astype(np.float64) - part.mean(0) for part in features]
        scores, sizes, _ = _components(np.hstack(features))
        leading = (scores * sizes / (sizes[0] or 1))[:, :count] * np.sqrt(len(sample))
        # Each member expresses the same components in its own features, so that members are comparable.
        maps = [np.linalg.lstsq(part, leading, rcond=1e-3)[0] for part in features]
        heads = [
            (np.hstack([w["weight"], extra]), np.pad(w["bias"], (0, extra.shape[1])))
            for w, extra in zip(ensemble.members, maps, strict=True)
        ]
        ensemble = _with_heads(ensemble, heads)
    outputs = [apply(net, inputs, device) for net in Committee(ensemble, device).members]
    return ensemble, np.mean(outputs, 0, np.float64)


def _components(values: Array) -> tuple[Array, Array, Array]:
    return np.linalg.svd(values - values.mean(0), full_matrices=False)


def _with_heads(ensemble: Ensemble, heads: list[tuple[Array, Array]]) -> Ensemble:
    members = tuple(
        weights | {"weight": weight.astype(np.float32), "bias": bias.astype(np.float32)}
        for weights, (weight, bias) in zip(ensemble.members, heads, strict=True)
    )
    return replace(ensemble, members=members)
