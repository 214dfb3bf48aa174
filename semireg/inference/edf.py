"""The number of parameters that AIC and BIC count."""

import numpy as np

from semireg.inference import newton
from semireg.inference.evidence import PRUNED
from semireg.inference.laplace import Laplace

_LEAST_CURVATURE = 0.1  # of the evidence in a log precision, where it is nearly flat


def corrected_edf(laplace: Laplace) -> float:
    """The weights' effective degrees of freedom, allowing for their penalties having been estimated.

    This is the correction of Wood, Pya and Saefken (2016). As in mgcv it is at most ``2 tr(F) - tr(F^2)``,
    where ``F`` is the influence matrix. Random effects are integrated out, and do not count.
    """
    regression, weights = laplace.regression, laplace.layout.weights
    if np.isinf(laplace.sds).all():
        return float(regression.width)
    blocks, sizes = range(len(regression.blocks)), [block.size for block in regression.blocks]
    owner, alpha = np.repeat(blocks, sizes), np.repeat(laplace.sds**-2.0, sizes)
    covariance = newton.inverse(laplace.precision[weights, weights])
    influence = np.eye(len(alpha)) - covariance * alpha
    bound = float(2 * np.trace(influence) - np.vdot(influence, influence.T))
    if any(np.isfinite(laplace.sds[i]) and not regression.blocks[i].learnt for i in blocks):
        return bound  # a network's penalties were set before this fit
    # One row for each penalty that is in play; the derivatives are by its log.
    penalties = alpha * (owner == np.array([i for i in blocks if laplace.gamma[i] > PRUNED])[:, None])
    penalties, mode = penalties[penalties.any(1)], laplace.mode[weights]
    if not len(penalties):
        return bound
    pulls = penalties * mode
    moves = pulls @ covariance
    curvature = np.diag(penalties @ (mode**2 + covariance.diagonal())) / 2
    curvature -= moves @ pulls.T + penalties @ covariance**2 @ penalties.T / 2
    values, vectors = np.linalg.eigh(curvature)
    spread = vectors / values.clip(_LEAST_CURVATURE) @ vectors.T
    information = newton.inverse(covariance) - np.diag(alpha)
    from_mean = np.vdot(spread, moves @ information @ moves.T)
    from_covariance = np.vdot(spread, penalties @ (covariance * (influence @ covariance)) @ penalties.T) / 4
    return min(bound, float(np.trace(influence) + from_mean + from_covariance))
