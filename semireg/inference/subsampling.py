"""A cheap stand-in for the likelihood of many rows.

Over the range of the posterior, most rows' log-likelihoods are all but quadratic. The stand-in keeps
the exact quadratic expansion of all rows at the mode, and estimates only the remainder, from a sample
that favours the rows where it is large.
"""

from dataclasses import dataclass, replace

import numpy as np

from semireg.inference.laplace import Laplace
from semireg.inference.likelihood import Likelihood, QuadraticApproximation, RowLikelihood
from semireg.inference.sampling import covariance_root
from semireg.util.arrays import Array, Device

ERROR = 0.02  # the sampling SD allowed in the log-likelihood at a typical draw
FEWEST = 256
PROBES = 6
_LARGEST_SHARE = 0.7  # of the units; a larger sample saves too little
_EVEN_SHARE = 0.1  # of the mean remainder, added to each so that no unit is certain to be left out
TRUSTED = 15.0  # standard errors beyond a typical draw


@dataclass(frozen=True)
class SubsampledLikelihood:
    """``sample`` plus the quadratic that makes it agree with the whole at ``mode``."""

    sample: Likelihood
    mode: Array
    rest: QuadraticApproximation
    information: Array  # of the whole

    @classmethod
    def exact(cls, laplace: Laplace) -> SubsampledLikelihood:
        zeros = np.zeros_like(laplace.precision)
        return cls(laplace.likelihood, laplace.mode, QuadraticApproximation(0.0, zeros[0], zeros), zeros)

    def on_device(self, device: Device) -> SubsampledLikelihood:
        return (
            replace(self, sample=self.sample.on_device(device))
            if isinstance(self.sample, RowLikelihood)
            else self
        )

    def _quadratic(self, theta: Array) -> tuple[Array, Array]:
        shift = theta - self.mode
        slope, outward = shift @ self.rest.information, shift @ self.information
        value = self.rest.value + ((self.rest.gradient - slope / 2) * shift).sum(1)
        # Far out the sample flattens while the quadratic may rise. A penalty keeps optimisers within reach.
        distance = np.sqrt((outward * shift).sum(1).clip(1))
        beyond = (distance - np.sqrt(len(self.mode)) - TRUSTED).clip(0)
        return value - beyond**2, self.rest.gradient - slope - (2 * beyond / distance)[:, None] * outward

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        (value, gradient), (more, more_gradient) = self.sample.evaluate(theta), self._quadratic(theta)
        return value + more, gradient + more_gradient

    def values(self, theta: Array) -> Array:
        return self.sample.values(theta) + self._quadratic(theta)[0]


def subsample(laplace: Laplace, rng: np.random.Generator) -> SubsampledLikelihood:
    whole, mode = laplace.likelihood, laplace.mode
    if whole.size < 4 * FEWEST:
        return SubsampledLikelihood.exact(laplace)
    size = _remainders(laplace, rng)
    order = np.argsort(size)
    chance = _chances(size[order])
    if chance.sum() > _LARGEST_SHARE * whole.size:
        return SubsampledLikelihood.exact(laplace)
    # Systematic sampling in order of size gives the same sample whatever the order of the rows.
    picked = np.diff(np.floor(np.cumsum(chance) + rng.uniform()), prepend=0) > 0
    sample = whole.take(order[picked], 1 / chance[picked])
    rest = (total - part for total, part in zip(laplace.fit, sample.expand(mode), strict=True))  # type: ignore[operator]
    return SubsampledLikelihood(sample, mode, QuadraticApproximation(*rest), laplace.fit.information)


def _remainders(laplace: Laplace, rng: np.random.Generator) -> Array:
    """The size of each unit's cubic term, by third differences along a few typical displacements."""
    root, squares = covariance_root(laplace.covariance), 0.0
    for shift in rng.standard_normal((PROBES, len(root))) @ root.T:
        values = laplace.likelihood.unit_values(laplace.mode + np.outer([1, -1, 0.5, -0.5], shift))
        squares = squares + (values @ np.array([1, -1, -2, 2]) / 1.5) ** 2
    size = np.sqrt(squares / PROBES)
    return size + _EVEN_SHARE * size.mean() + 1e-300


def _chances(size: Array) -> Array:
    """Inclusion probabilities in proportion to the ascending ``size``, as low as the error allows."""
    total, squares = np.cumsum(size), np.cumsum(size**2)
    # With size[k] as the cap above which units are always kept, the variance is as follows.
    allowed = np.count_nonzero(size * total - squares <= ERROR**2)
    cap = (ERROR**2 + squares[allowed - 1]) / total[allowed - 1]
    while (chance := np.minimum(size / cap, 1.0)).sum() < FEWEST:
        cap *= 0.9 * chance.sum() / FEWEST
    return chance
