"""A cheap stand-in for the likelihood of many rows.

Over the range of the posterior, most rows' log-likelihoods are all but quadratic. The stand-in keeps
the exact quadratic expansion of all rows at the mode, and estimates only the remainder, from a sample
that favours the rows where it is large.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from semireg.inference.laplace import Laplace
from semireg.inference.likelihood import (
    TILE,
    IndependentUnits,
    Likelihood,
    QuadraticApproximation,
    RowLikelihood,
)
from semireg.inference.sampling import covariance_root
from semireg.util.arrays import Array, Device, chunks

ERROR = 0.02  # the sampling SD allowed in the log-likelihood at a typical draw
FEWEST = 256
PROBES, _ROW_PROBES = 6, 24
_REACH = 2.0  # SDs of a row's link scale, over which its curvature is compared
_TYPICAL_CUBE = 2.5 / 6  # of z**3 / 6, for a standard normal z; about what the few probes find
_LARGEST_SHARE = 0.7  # of the units; a larger sample saves too little
_EVEN_SHARE = 0.1  # of the mean remainder, added to each so that no unit is certain to be left out
TRUSTED = 15.0  # standard errors beyond a typical draw


@dataclass(frozen=True)
class SubsampledLikelihood:
    """``sample`` plus the quadratic that makes it agree with the whole at ``mode``, if any is needed."""

    sample: Likelihood
    mode: Array
    rest: QuadraticApproximation | None
    information: Array  # of the whole

    @classmethod
    def exact(cls, laplace: Laplace) -> SubsampledLikelihood:
        return cls(laplace.likelihood, laplace.mode, None, laplace.fit.information)

    @property
    def cost(self) -> int:
        return self.sample.cost

    def on_device(self, device: Device) -> SubsampledLikelihood:
        return (
            replace(self, sample=self.sample.on_device(device))
            if isinstance(self.sample, RowLikelihood)
            else self
        )

    def _quadratic(self, theta: Array) -> tuple[Array | float, Array | float]:
        return rest_at(self.rest, self.information, theta - self.mode) if self.rest else (0.0, 0.0)

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        (value, gradient), (more, more_gradient) = self.sample.evaluate(theta), self._quadratic(theta)
        return value + more, gradient + more_gradient

    def values(self, theta: Array) -> Array:
        return self.sample.values(theta) + self._quadratic(theta)[0]


def rest_at(rest: QuadraticApproximation, information: Array, shift: Array) -> tuple[Array, Array]:
    """The value and gradient of what a sample lacks, so far from the mode. ``information`` is the whole's."""
    slope, outward = shift @ rest.information, shift @ information
    value = rest.value + ((rest.gradient - slope / 2) * shift).sum(1)
    # Far out the sample flattens while the quadratic may rise. A penalty keeps optimisers within reach.
    distance = np.sqrt((outward * shift).sum(1).clip(1))
    beyond = (distance - np.sqrt(len(information)) - TRUSTED).clip(0)
    return value - beyond**2, rest.gradient - slope - (2 * beyond / distance)[:, None] * outward


def subsample(laplace: Laplace, rng: np.random.Generator) -> SubsampledLikelihood:
    whole, mode = laplace.likelihood, laplace.mode
    if whole.size < 4 * FEWEST or not isinstance(whole, IndependentUnits):
        return SubsampledLikelihood.exact(laplace)
    root = covariance_root(laplace.covariance)
    if isinstance(whole, RowLikelihood) and not (whole.family.multi_predictor or whole.layout.n_aux):
        size = _row_remainders(whole, mode, rng.standard_normal((_ROW_PROBES, len(mode))) @ root.T)
    else:
        moves = rng.standard_normal((PROBES, len(mode))) @ root.T
        size = remainders(lambda shifts: whole.unit_values(mode + shifts), moves)
    if (chosen := choose_units(size, FEWEST, rng)) is None:
        return SubsampledLikelihood.exact(laplace)
    sample = whole.take(*chosen)
    rest = (total - part for total, part in zip(laplace.fit, sample.expand(mode), strict=True))  # type: ignore[operator]
    return SubsampledLikelihood(sample, mode, QuadraticApproximation(*rest), laplace.fit.information)


def remainders(unit_values: Callable[[Array], Array], moves: Array, at_once: int = 1) -> Array:
    """The size of each unit's cubic term, by third differences along a few typical ``moves``."""
    squares: Array = np.zeros(1)
    for part in chunks(len(moves), at_once):
        values = unit_values(np.kron(moves[part], [[1], [-1], [0.5], [-0.5]]))
        squares = squares + ((values.reshape(len(values), -1, 4) @ np.array([1, -1, -2, 2]) / 1.5) ** 2).sum(
            1
        )
    return _evened(np.sqrt(squares / len(moves)))


def _row_remainders(rows: RowLikelihood, mode: Array, moves: Array) -> Array:
    """The same in a tenth of the time, where a row depends on one number: from how its curvature changes."""
    size = np.empty(rows.size)
    for part in chunks(rows.size, TILE // 4):
        x, response = rows.design[part], rows.response.column(part)
        eta, shifts = x @ mode + rows.offset[part], x @ moves.T
        variance = np.einsum("ij,ij->i", shifts, shifts) / len(moves)
        below, here, above = (
            rows.family.curvature(response, (eta + sds * np.sqrt(variance))[:, None], np.empty((0, 1)))[:, 0]
            for sds in (-_REACH, 0, _REACH)
        )
        size[part] = (abs(below - here) + abs(above - here)) / (2 * _REACH) * variance
    return _evened(_TYPICAL_CUBE * size * rows.response.weights)


def _evened(size: Array) -> Array:
    return size + _EVEN_SHARE * size.mean() + 1e-300


def choose_units(size: Array, fewest: int, rng: np.random.Generator) -> tuple[Array, Array] | None:
    """A sample by the ``size`` of the remainders, and how often each counts. None if it saves too little."""
    order = np.argsort(size)
    chance = _chances(size[order], fewest)
    if chance.sum() > _LARGEST_SHARE * len(size):
        return None
    # Systematic sampling in order of size gives the same sample whatever the order of the rows.
    picked = np.diff(np.floor(np.cumsum(chance) + rng.uniform()), prepend=0) > 0
    return order[picked], 1 / chance[picked]


def _chances(size: Array, fewest: int) -> Array:
    """Inclusion probabilities in proportion to the ascending ``size``, as low as the error allows."""
    total, squares = np.cumsum(size), np.cumsum(size**2)
    # With size[k] as the cap above which units are always kept, the variance is as follows.
    allowed = np.count_nonzero(size * total - squares <= ERROR**2)
    cap = (ERROR**2 + squares[allowed - 1]) / total[allowed - 1]
    while (chance := np.minimum(size / cap, 1.0)).sum() < fewest:
        cap *= 0.9 * chance.sum() / fewest
    return chance
