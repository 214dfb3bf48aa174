"""Evenly spread standard normal draws."""

from functools import lru_cache

import numpy as np
from scipy.special import ndtri
lazy from scipy.stats import qmc

from semireg.util.arrays import Array

_ALTERNATIONS, _MOST_ALTERNATED = 4, 2048  # more draws are even enough without


@lru_cache(maxsize=8)
def normal_draws(count: int, size: int, seed: int) -> Array:
    """Scrambled Sobol points in antithetic pairs, (count, size); ``count`` is a power of two.

    Where there are enough of them, their mean and covariance are made exact.
    """
    half = (
        ndtri(qmc.Sobol(size, rng=seed).random(count // 2) + 2.0**-31) if size else np.empty((count // 2, 0))
    )
    if size and len(half) >= 2 * size:
        quantiles = ndtri(0.5 + (np.arange(len(half)) + 0.5) / count)
        # Whitening blurs each column's even spread, which a flow would fit as if it were shape.
        # Alternating the two corrections leaves both nearly exact.
        for _ in range(_ALTERNATIONS if count <= _MOST_ALTERNATED else 0):
            half = _whiten(half)
            half = np.sign(half) * quantiles[np.abs(half).argsort(0).argsort(0)]
        half = _whiten(half)
    draws = np.stack([half, -half], axis=1).reshape(count, size)
    draws.flags.writeable = False
    return draws


def stratified_draws(count: int, size: int, seed: int) -> Array:
    """Antithetic pairs, (count, size), in which each column holds the same evenly spread normal values.

    They serve where there are too few draws to make the columns uncorrelated.
    """
    rng, values = np.random.default_rng(seed), ndtri(0.5 + (np.arange(count // 2) + 0.5) / count)
    half = rng.permuted(np.tile(values[:, None] / np.sqrt(np.mean(values**2)), size), axis=0)
    half *= rng.choice([-1, 1], half.shape)
    return np.vstack([half, -half])


def _whiten(half: Array) -> Array:
    return half @ matrix_power(half.T @ half / len(half), -0.5)


def matrix_power(matrix: Array, power: float) -> Array:
    """The symmetric power of a positive semi-definite matrix."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values.clip(1e-30) ** power @ vectors.T


def covariance_root(covariance: Array) -> Array:
    """``root @ root.T == covariance``, with each column as close to its own axis as can be.

    Skewness usually lies along a coefficient's axis, which is where a flow on that column can follow it.
    """
    sd = np.sqrt(covariance.diagonal().clip(0))
    safe = np.where(sd > 0, sd, 1.0)
    return sd[:, None] * matrix_power(covariance / np.outer(safe, safe), 0.5)


def power_of_two(least: float) -> int:
    return 2 ** int(np.ceil(np.log2(least)))
