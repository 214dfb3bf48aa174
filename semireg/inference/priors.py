"""The log prior densities of a regression's parameters."""

from typing import NamedTuple

import numpy as np

from semireg.inference.regression import Regression
from semireg.util.arrays import Array

SCALE_PRIOR = 2.5  # the half-t scale of SDs, dispersions and cutpoint gaps, in effect scales


class LogDensity(NamedTuple):
    """Of independent variables, each with its own entry. ``curvature`` is minus the second derivative."""

    value: Array
    slope: Array
    curvature: Array


def half_t(log_value: Array, scale: Array | float) -> LogDensity:
    """A half-t(3) prior, as the density of the log."""
    log_ratio = log_value - np.log(scale)
    spread = np.logaddexp(0, 2 * log_ratio - np.log(3))
    share = -np.expm1(-spread)
    value = np.log(4 / (np.pi * np.sqrt(3))) + log_ratio - 2 * spread
    return LogDensity(value, 1 - 4 * share, 8 * share * (1 - share))


def half_t_scales(regression: Regression) -> Array:
    """For each parameter after the weights."""
    scales = np.full(regression.layout.size, SCALE_PRIOR * regression.effect_scale)
    scales[regression.layout.aux] *= regression.family.aux_prior_share
    return scales[regression.layout.scales]


def scale_prior(regression: Regression, logs: Array) -> LogDensity:
    """The prior of the parameters after the weights: half-t, times each to the power ``scale_powers``."""
    value, slope, curvature = half_t(logs, half_t_scales(regression))
    powers = regression.scale_powers
    return with_normal_aux(regression, logs, LogDensity(value + powers * logs, slope + powers, curvature))


def with_normal_aux(regression: Regression, values: Array, density: LogDensity) -> LogDensity:
    """``density``, of the parameters after the weights, but standard normal for the family's own weights."""
    if not regression.family.normal_aux:
        return density
    is_weight = np.arange(values.shape[-1]) < regression.layout.n_aux
    normal = -(values**2 + np.log(2 * np.pi)) / 2, -values, 1.0
    return LogDensity(*(np.where(is_weight, *pair) for pair in zip(normal, density, strict=True)))


def weight_prior(regression: Regression, sds: Array) -> tuple[Array, Array]:
    """``root`` and ``target`` such that ``root @ w - target`` is standard normal, given each block's SD."""
    inverse = 1 / np.repeat(sds, [block.size for block in regression.blocks])
    linear = regression.layout.linear
    root, target = np.eye(regression.width), np.zeros(regression.width)
    root[linear, linear], target[linear] = regression.prior_map, regression.prior_mean
    return root * inverse[:, None], target * inverse


def weight_prior_constant(regression: Regression, sds: Array) -> float:
    """The log normalising constant of that prior, without its flat blocks."""
    each = np.repeat(sds, [block.size for block in regression.blocks])
    each = each[np.isfinite(each)]
    return float(np.linalg.slogdet(regression.prior_map)[1] - np.log(each * np.sqrt(2 * np.pi)).sum())
