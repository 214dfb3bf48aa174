"""The log prior densities of a regression's parameters."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaln

from semireg.inference.regression import Regression
from semireg.util.arrays import Array

SCALE_PRIOR = 2.5  # the half-t scale of SDs, dispersions and cutpoint gaps, in effect scales
# Where the estimate of a scale is zero its log has no mode. The penalty ``_BARRIER / scale`` gives it one.
_BARRIER = 1e-7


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


def correlation_prior(value: Array, shape: Array) -> LogDensity:
    """A symmetric beta prior on (-1, 1), as the density of the inverse tanh."""
    log_cosh, correlation = np.logaddexp(value, -value) - np.log(2), np.tanh(value)
    return LogDensity(
        -2 * shape * log_cosh - betaln(0.5, shape), -2 * shape * correlation, 2 * shape * (1 - correlation**2)
    )


def scale_prior(regression: Regression, logs: Array) -> LogDensity:
    """The prior of the parameters after the weights: half-t, times each to the power ``scale_powers``."""
    value, slope, curvature = half_t(logs, half_t_scales(regression))
    powers, shapes = regression.scale_powers, regression.layout.beta_shapes
    density = LogDensity(value + powers * logs, slope + powers, curvature)
    if shapes.any():
        density = _where(shapes > 0, correlation_prior(logs, shapes.clip(1)), density)
    return _with_normal_aux(regression, logs, density)


def scale_barrier(regression: Regression, logs: Array, tilt: Array) -> LogDensity:
    """In place of that prior where scales are estimated: ``tilt @ logs``, and a barrier at each end."""
    wall = _BARRIER * regression.effect_scale * np.exp(-logs)
    density, shapes = LogDensity(-wall, wall, wall), regression.layout.beta_shapes
    if shapes.any():
        values = logs * (shapes > 0)
        wall = _BARRIER * np.cosh(values)
        density = _where(shapes > 0, LogDensity(-wall, -wall * np.tanh(values), wall), density)
    density = density._replace(value=density.value + tilt * logs, slope=density.slope + tilt)
    return _with_normal_aux(regression, logs, density)


def _with_normal_aux(regression: Regression, values: Array, density: LogDensity) -> LogDensity:
    """``density``, of the parameters after the weights, but standard normal for the family's own weights."""
    if not regression.family.normal_aux:
        return density
    normal = LogDensity(-(values**2 + np.log(2 * np.pi)) / 2, -values, np.ones(1))
    return _where(np.arange(values.shape[-1]) < regression.layout.n_aux, normal, density)


def _where(chosen: Array, first: LogDensity, second: LogDensity) -> LogDensity:
    return LogDensity(*(np.where(chosen, *pair) for pair in zip(first, second, strict=True)))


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
