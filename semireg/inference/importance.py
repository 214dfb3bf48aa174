"""Importance weights of an approximation's draws: how far off its intervals are, and resampling by them."""

import numpy as np
from scipy.special import softmax

from semireg.inference.laplace import Laplace
from semireg.util.arrays import Array

_LIMITS = (0.025, 0.975)
_NEARBY = np.linspace(-0.01, 0.01, 7)
_LIMIT_SE = 2.7  # of such a quantile of a normal variable, in its SDs, times the root of the draws


def truncated_weights(log_weights: Array) -> Array:
    """Weights that sum to 1, first capped at the root of their number times their mean (Ionides 2008)."""
    weights = softmax(log_weights).clip(max=len(log_weights) ** -0.5)
    return weights / weights.sum()


def effective_size(weights: Array) -> float:
    """Of weights that sum to 1."""
    return float(1 / (weights @ weights))


def reported_values(laplace: Laplace, theta: Array) -> Array:
    """What users see of these draws: the linear weights, the scales, and the link scale at a few rows.

    Single weights of splines and networks are left out, since no result rests on one of them.
    """
    layout, rows = laplace.layout, laplace.typical_rows
    is_correlation = layout.beta_shapes[layout.normal.stop - layout.n_weights :] > 0
    scales = np.where(is_correlation, np.tanh(theta[:, layout.logs]), np.exp(theta[:, layout.logs]))
    return np.hstack([theta[:, layout.linear], scales, theta[:, layout.weights] @ rows.T])


def kurtosis(values: Array) -> Array:
    """Each column's excess over a normal variable's."""
    squares = (values - values.mean(0)) ** 2
    return (squares**2).mean(0) / (squares.mean(0) ** 2).clip(1e-300) - 3


def limit_error(values: Array, weights: Array) -> float:
    """The most that weighting moves a 95% limit of any column, in SDs, less two Monte Carlo errors.

    Each move is the mean over nearby quantiles, since a single one jumps from draw to draw.
    """
    order = np.argsort(values, axis=0)
    ordered, mass = np.take_along_axis(values, order, 0), weights[order].cumsum(0)
    columns, count = np.arange(values.shape[1]), len(values)

    def move(share: float) -> Array:
        return ordered[(mass < share).sum(0), columns] - ordered[int(share * count)]

    moves = [np.mean([move(limit + step) for step in _NEARBY], axis=0) for limit in _LIMITS]
    noise = _LIMIT_SE * np.sqrt(max(1 / effective_size(weights) - 1 / count, 0))
    return float((np.abs(moves) / values.std(0).clip(1e-300)).max() - 2 * noise)


def limit_difference(values: Array, better: Array) -> float:
    """The most by which a 95% limit of any column differs from that of ``better`` draws, in their SDs."""
    moves = np.quantile(values, _LIMITS, axis=0) - np.quantile(better, _LIMITS, axis=0)
    return float((np.abs(moves) / better.std(0).clip(1e-300)).max())


def resample(weights: Array, count: int, seed: int) -> Array:
    """About ``count`` places, each taken as often as its weight says, rounded at random.

    Each is rounded alone, so a change in the last digits of the data changes no pick.
    """
    rng = np.random.default_rng(seed)
    times = (count * weights + rng.random(len(weights))).astype(int)
    picked = rng.permutation(np.repeat(np.arange(len(times)), times))
    return picked[: len(picked) // 4 * 4]  # to_arviz splits them into four chains


def standardised(values: Array, weights: Array) -> Array:
    """Each column less its weighted mean, in its weighted SDs."""
    deviations = values - weights @ values
    return deviations / np.sqrt(weights @ deviations**2).clip(1e-300)
