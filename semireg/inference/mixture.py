"""Importance sampling from a mixture of normals that learns where an approximation has too few draws.

The variables are the approximation's own standard normal ones. Where the posterior bends, their weights have
a long tail, and a few draws would decide each 95% limit. Pilot runs fit the mixture to the weighted draws, as
in population Monte Carlo (Cappe et al. 2008). They are then dropped, since using them again biases the tails.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from semireg.inference.importance import standardised, truncated_weights
from semireg.inference.sampling import normal_draws
from semireg.util.arrays import Array

_FITTED = 12  # components, beside those that only widen the approximation and so bound the weights
_WIDENINGS = np.array([0.0, 0.2, 0.8, 1.8])  # of the latter's SDs, over the root of the dimension
_INFLATION = 0.5  # of the former's variances, likewise
_PILOT_SHARES = (8, 4)  # each pilot run has so many times fewer draws than the last run
_STEPS = 6  # of the EM algorithm
_PRIOR_DRAWS = 30  # standard normal ones that each component is taken to have seen
# A draw is in a value's tail from about so many SDs on. It counts as if in at least this share of the tails.
_TAIL, _TAIL_SHARPNESS, _LEAST_TAIL_SHARE = 2.0, 4.0, 0.002


class Mixture(NamedTuple):
    """Of equally likely normals with independent variables. Both arrays are (components, size)."""

    means: Array
    variances: Array

    @classmethod
    def widened(cls, size: int) -> Mixture:
        variances = np.outer((1 + _WIDENINGS / np.sqrt(size)) ** 2, np.ones(size))
        return cls(np.zeros_like(variances), variances)

    @classmethod
    def fitted(cls, z: Array, weights: Array, rng: np.random.Generator) -> Mixture:
        """To these weighted draws, and joined with the ``widened`` one."""
        size, squares = z.shape[1], z**2
        found = cls(z[rng.choice(len(z), _FITTED, p=weights)] / 2, np.ones((_FITTED, size)))
        for _ in range(_STEPS):
            shares = softmax(found._log_ratios(z), axis=0) * weights
            shares /= shares.sum(1, keepdims=True).clip(1e-300)
            trust = 1 / (1 + _PRIOR_DRAWS * (shares**2).sum(1, keepdims=True))
            means = shares @ z
            found = cls(np.sqrt(trust) * means, 1 + trust * (shares @ squares - means**2 - 1))
        inflated = found._replace(variances=found.variances * (1 + _INFLATION / np.sqrt(size)))
        return cls(*map(np.vstack, zip(inflated, cls.widened(size), strict=True)))

    def draws(self, count: int, seed: int) -> Array:
        """Each component takes a run of Sobol points, which is evenly spread by itself."""
        components, size = self.means.shape
        normals = normal_draws(count, size, seed).reshape(components, -1, size)
        return (self.means[:, None] + np.sqrt(self.variances)[:, None] * normals).reshape(count, size)

    def _log_ratios(self, z: Array) -> Array:
        """Of each component's density to the standard normal's: (components, draws)."""
        means, variances = self
        constants = (means**2 / variances + np.log(variances)).sum(1, keepdims=True)
        return (means / variances) @ z.T - ((1 / variances - 1) @ (z**2).T + constants) / 2

    def log_ratio(self, z: Array) -> Array:
        """Of its density to the standard normal's."""
        each = self._log_ratios(z)
        peak = each.max(0)
        return peak + np.log(np.exp(each - peak).mean(0))


def weighted_draws(
    weigh: Callable[[Array], Array], report: Callable[[Array], Array], size: int, count: int, seed: int
) -> tuple[Array, Array]:
    """``count`` draws, a power of two, and their log weights.

    Of standard normal draws, ``weigh`` gives the log weights, and ``report`` the values whose limits matter.
    """
    mixture, rng = Mixture.widened(size), np.random.default_rng([seed, 4])
    for share in _PILOT_SHARES:
        z = mixture.draws(count // share, seed + share)
        weights = truncated_weights(weigh(z) - mixture.log_ratio(z))
        in_tails = expit(_TAIL_SHARPNESS * (np.abs(standardised(report(z), weights)) - _TAIL)).mean(1)
        weights *= np.sqrt(_LEAST_TAIL_SHARE + in_tails)
        mixture = Mixture.fitted(z, weights / weights.sum(), rng)
    z = mixture.draws(count, seed)
    return z, weigh(z) - mixture.log_ratio(z)
