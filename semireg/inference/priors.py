"""The log prior densities of a regression's parameters."""

import numpy as np

from semireg.inference.regression import Regression
from semireg.util.arrays import Array

SCALE_PRIOR = 2.5  # the half-t scale of SDs, dispersions and cutpoint gaps, in the link's unit


def half_t(log_value: Array, scale: Array | float) -> tuple[Array, Array, Array]:
    """A half-t(3) prior, as the log density of the log: value, slope and minus the curvature."""
    log_ratio = log_value - np.log(scale)
    spread = np.logaddexp(0, 2 * log_ratio - np.log(3))
    share = -np.expm1(-spread)
    return np.log(4 / (np.pi * np.sqrt(3))) + log_ratio - 2 * spread, 1 - 4 * share, 8 * share * (1 - share)


def weight_prior(regression: Regression, sds: Array) -> tuple[Array, Array]:
    """``root`` and ``target`` such that ``root @ w - target`` is standard normal, given each block's SD."""
    inverse = 1 / np.repeat(sds, [block.size for block in regression.blocks])
    size = len(regression.centre)
    root, target = np.eye(regression.width), np.zeros(regression.width)
    root[:size, :size], target[:size] = regression.mixing, regression.centre
    return root * inverse[:, None], target * inverse


def weight_prior_constant(regression: Regression, sds: Array) -> float:
    """The log normalising constant of that prior, without its flat blocks."""
    each = np.repeat(sds, [block.size for block in regression.blocks])
    each = each[np.isfinite(each)]
    return float(np.linalg.slogdet(regression.mixing)[1] - np.log(each * np.sqrt(2 * np.pi)).sum())
