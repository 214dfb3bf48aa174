"""Whether draws can be trusted: Pareto k for importance weights, and R-hat and effective size for chains."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax
lazy from arviz_stats.base import array_stats

from semireg.util.arrays import Array

# Vehtari et al. (2024) shrink k towards 0.5, as this many further weights would.
_PRIOR_WEIGHTS, _PRIOR_K = 10, 0.5
_FEWEST_GRID_POINTS = 30


def pareto_k(log_weights: Array) -> float:
    """The tail shape of importance weights (Vehtari et al. 2024), after Zhang and Stephens (2009).

    ArviZ has it too, but importing ArviZ takes far longer than the variational fits that need it.
    """
    count = len(log_weights)
    size = int(np.ceil(min(count / 5, 3 * np.sqrt(count))))
    top = np.exp(np.sort(log_weights)[-size - 1 :] - log_weights.max())
    excess = top[1:] - top[0]
    quartile = excess[int(size / 4 + 0.5) - 1]
    if not quartile > 1e-280:  # the weights are all equal, or a few hold all the mass
        return 0.0 if top[0] > 0.5 else np.inf
    points = _FEWEST_GRID_POINTS + int(np.sqrt(size))
    rates = 1 / excess[-1] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-np.outer(rates, excess)).mean(1)
    rate = softmax(size * (np.log(-rates / shapes) - shapes - 1)) @ rates
    shape = np.log1p(-rate * excess).mean()
    return float((size * shape + _PRIOR_WEIGHTS * _PRIOR_K) / (size + _PRIOR_WEIGHTS))


class Convergence(NamedTuple):
    rhat: Array
    ess: Array


def convergence(draws: Array) -> Convergence:
    """Rank-normalised split R-hat and bulk effective sample size (Vehtari et al. 2021), by parameter.

    ``draws`` is (chains, draws, parameters).
    """
    # ArviZ gives no R-hat for a single chain, so there its halves are compared.
    half = draws.shape[1] // 2
    chains = draws if len(draws) > 1 else np.concatenate([draws[:, :half], draws[:, -half:]])
    with np.errstate(all="ignore"):  # a stuck chain has no variance
        rhat = array_stats.rhat(chains, chain_axis=0, draw_axis=1)
        ess = array_stats.ess(draws, chain_axis=0, draw_axis=1)
    return Convergence(np.nan_to_num(rhat, nan=np.inf, posinf=np.inf), np.nan_to_num(ess))
