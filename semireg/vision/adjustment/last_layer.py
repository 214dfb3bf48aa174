"""Turn trained networks into a few centred columns, whose weights are the term's Bayesian last layer.

Each function returns an ensemble whose outputs are the columns, and the training rows' columns. The
first column is the nets' score for the outcome.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from semireg.util.arrays import Array
from semireg.vision.networks.committee import Committee, apply
from semireg.vision.networks.ensemble import Ensemble
from semireg.vision.training.members import Members

MOST_COVARIATES = 24


def held_out(members: Members, residuals: Array) -> tuple[Ensemble, Array]:
    """The score and the predicted covariates; of very many, the combinations that images show best.

    ``residuals`` are the outcome's, from the fit without the image.
    """
    outputs = members.held_out
    mixing = np.eye(outputs.shape[1])[:, : 1 + MOST_COVARIATES]
    if outputs.shape[1] > 1 + MOST_COVARIATES:
        mixing[1:, 1:] = _components(outputs[:, 1:])[2][:MOST_COVARIATES].T
    # On noise, held-out scores tend to run against the outcome. A negative weight would make that a fit.
    mixing[0, 0] = outputs[:, 0] @ (residuals - residuals.mean()) > 0
    return _centred(mixed(members.ensemble, mixing), outputs @ mixing)


def joint(members: Members, components: int, device: torch.device) -> tuple[Ensemble, Array]:
    """The score and some leading components of the features, on the rows that trained them."""
    ensemble = members.ensemble
    if components:
        sample = _sample(members.inputs, 2000)
        features = [apply(net.body, sample, device) for net in Committee(ensemble, device).members]
        features = [part.astype(np.float64) - part.mean(0) for part in features]
        scores, sizes, _ = _components(np.hstack(features))
        leading = (scores * sizes / (sizes[0] or 1))[:, :components] * np.sqrt(len(sample))
        # Each member expresses the same components in its own features, so that members are comparable.
        maps = [np.linalg.lstsq(part, leading, rcond=1e-3)[0] for part in features]
        heads = [
            (np.hstack([w["weight"], extra]), np.pad(w["bias"], (0, extra.shape[1])))
            for w, extra in zip(ensemble.members, maps, strict=True)
        ]
        ensemble = _with_heads(ensemble, heads)
    return _centred(ensemble, _outputs(ensemble, members.inputs, device).mean(0))


def mixed(ensemble: Ensemble, mixing: Array, shift: Array | float = 0.0) -> Ensemble:
    """The ensemble whose outputs are this one's times ``mixing``, plus ``shift``."""
    heads = [(w["weight"] @ mixing, w["bias"] @ mixing + shift) for w in ensemble.members]
    return _with_heads(ensemble, heads)


def repeated(ensemble: Ensemble, inputs: Any, device: torch.device) -> Array:
    """Every member's columns on a sample of the rows: (members, rows, columns)."""
    return _outputs(ensemble, _sample(inputs, 500), device)


def _outputs(ensemble: Ensemble, inputs: Any, device: torch.device) -> Array:
    return np.array([apply(net, inputs, device) for net in Committee(ensemble, device).members], np.float64)


def _sample(inputs: Any, most: int) -> Array:
    return inputs[np.unique(np.linspace(0, len(inputs) - 1, most).astype(np.intp))]


def _components(values: Array) -> tuple[Array, Array, Array]:
    scores, sizes, axes = np.linalg.svd(values - values.mean(0), full_matrices=False)
    return scores, sizes, axes


def _centred(ensemble: Ensemble, values: Array) -> tuple[Ensemble, Array]:
    centre = values.mean(0)
    return _with_heads(
        ensemble, [(w["weight"], w["bias"] - centre) for w in ensemble.members]
    ), values - centre


def _with_heads(ensemble: Ensemble, heads: list[tuple[Array, Array]]) -> Ensemble:
    members = tuple(
        weights | {"weight": weight.astype(np.float32), "bias": bias.astype(np.float32)}
        for weights, (weight, bias) in zip(ensemble.members, heads, strict=True)
    )
    return replace(ensemble, members=members)
