"""Pareto k, R-hat and effective sample size, from their papers' formulas.

ArviZ has them too, and the tests compare the two, but importing it takes longer than most fits.
"""

import numpy as np
from scipy.special import ndtri, softmax

from semireg.util.arrays import Array


def pareto_k(log_weights: Array) -> float:
    """The tail shape of importance weights (Vehtari et al. 2024), after Zhang and Stephens (2009)."""
    count = len(log_weights)
    size = int(np.ceil(min(count / 5, 3 * np.sqrt(count))))
    top = np.exp(np.sort(log_weights)[-size - 1 :] - log_weights.max())
    excess = top[1:] - top[0]
    quartile = excess[int(size / 4 + 0.5) - 1]
    if not quartile > 1e-280:  # the weights are all equal, or a few hold all the mass
        return 0.0 if top[0] > 0.5 else np.inf
    points = 30 + int(np.sqrt(size))
    rates = 1 / excess[-1] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-np.outer(rates, excess)).mean(1)
    rate = softmax(size * (np.log(-rates / shapes) - shapes - 1)) @ rates
    return float((size * np.log1p(-rate * excess).mean() + 5) / (size + 10))


def _split(draws: Array) -> Array:
    half = draws.shape[1] // 2
    return np.concatenate([draws[:, :half], draws[:, -half:]])


def _normal_scores(draws: Array) -> Array:
    from scipy.stats import rankdata

    flat = draws.reshape(-1, draws.shape[-1])
    return ndtri((rankdata(flat, axis=0) - 0.375) / (len(flat) + 0.25)).reshape(draws.shape)


def _variances(chains: Array) -> tuple[Array, Array]:
    length = chains.shape[1]
    within = chains.var(1, ddof=1).mean(0)
    return within, within * (length - 1) / length + chains.mean(1).var(0, ddof=1)


def convergence(draws: Array) -> tuple[Array, Array]:
    """Rank-normalised split R-hat and bulk effective sample size (Vehtari et al. 2021).

    ``draws`` is (chains, draws, parameters).
    """
    halves = _split(draws)
    bulk, folded = _normal_scores(halves), _normal_scores(np.abs(halves - np.median(halves, axis=(0, 1))))
    count, length, _ = bulk.shape
    with np.errstate(all="ignore"):  # a stuck chain has no variance
        rhat = np.maximum(*(np.sqrt(total / within) for within, total in map(_variances, (bulk, folded))))
        within, total = _variances(bulk)
        spectrum = np.abs(np.fft.rfft(bulk - bulk.mean(1, keepdims=True), 2 * length, axis=1)) ** 2
        correlation = 1 - (within - np.fft.irfft(spectrum.mean(0), axis=0)[:length] / length) / total
    correlation[0] = 1
    # Geyer's rule: sum pairs of lags while they stay positive and falling.
    pairs = np.minimum.accumulate(correlation[: length // 2 * 2].reshape(length // 2, 2, -1).sum(1))
    time = np.maximum(2 * pairs.clip(0).sum(0) - 1, 1 / np.log10(count * length))
    return np.nan_to_num(rhat, nan=np.inf, posinf=np.inf), np.nan_to_num(count * length / time)
