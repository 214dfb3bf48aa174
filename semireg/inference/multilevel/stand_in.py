"""A cheap stand-in for a mixed model's likelihood, for the many draws of a variational fit.

It has the likelihood's value, gradient and information at the mode. What lies beyond those comes from a
sample of the groups, as in ``subsampling.py``, and from the ``Patterns`` of any further groupings. With one
small grouping it is the likelihood itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from semireg.inference.laplace import Laplace
from semireg.inference.likelihood import QuadraticApproximation
from semireg.inference.merging import likelihood_of
from semireg.inference.multilevel import stacks
from semireg.inference.multilevel.crossed import CrossedLikelihood
from semireg.inference.multilevel.grouped import GroupedLikelihood, Guide
from semireg.inference.multilevel.moments import Moments
from semireg.inference.multilevel.natural import NaturalCoordinates
from semireg.inference.multilevel.patterns import Expansion, Patterns, Solved
from semireg.inference.sampling import covariance_root
from semireg.inference.subsampling import FEWEST, PROBES, choose_units, remainders, rest_at
from semireg.util.arrays import Array, Device, chunks

_FEWEST_GROUPS = 64  # in a sample
_LENIENCE = 2.0  # a group costs far more than a row, so the sample may err so many times as much
_STEADY = 0.15  # the typical move of a group's effects between draws, in their SDs
# Groups are large if the rows are many, and so are each group's, and its link scale has at most this SD.
_MANY_ROWS, _ROWS_A_GROUP, _NARROW = 2_000, 30, 0.35
_MOVES = 32  # from which patterns are learnt
_PROBE_LENGTH = 0.2  # as a share of a typical move; longer ones would leave the range of the variances
_STEP = 1e-3  # of central differences, in SDs
# Beyond so many SDs, or so far in a log scale, the correction stays as it is.
_FARTHEST, _FARTHEST_LOG = 5.0, 0.5
_DRAWS_AT_ONCE = 512


class _Correction(NamedTuple):
    """A quadratic in natural coordinates, each of which is held within its ``limit``."""

    fit: QuadraticApproximation
    limit: Array

    def at(self, shifts: Array) -> tuple[Array, Array]:
        held = shifts.clip(-self.limit, self.limit)
        slope = held @ self.fit.information
        value = self.fit.value + ((self.fit.gradient - slope / 2) * held).sum(1)
        return value, (self.fit.gradient - slope) * (held == shifts)


@dataclass(frozen=True)
class StandIn:
    """``sample`` and ``rest`` take the patterns' weights after the others, and are expanded at ``point``.

    ``rest`` is what the sample lacks of the whole, whose ``information`` it is, in natural coordinates.
    """

    sample: GroupedLikelihood
    natural: NaturalCoordinates
    mode: Array
    point: Array
    rest: QuadraticApproximation
    information: Array
    patterns: Patterns | None
    expansion: Expansion | None
    correction: _Correction | None = None

    @property
    def cost(self) -> int:
        """Solving for the patterns takes about as long as half a likelihood value for each pair of them."""
        return self.sample.cost + (len(self.point) - len(self.mode)) ** 2 // 2

    def on_device(self, device: Device) -> StandIn:
        return self

    @property
    def _own(self) -> slice:
        """The place of the patterns' weights."""
        width = self.sample.layout.n_weights
        return slice(width - len(self.point) + len(self.mode), width)

    def _with(self, theta: Array, weights: Array) -> Array:
        return np.hstack([theta[:, : self._own.start], weights, theta[:, self._own.start :]])

    def _solved(self, theta: Array, shifts: Array) -> Solved | None:
        return (
            self.patterns.solve(self.expansion, theta, shifts) if self.patterns and self.expansion else None
        )

    def extended(self, theta: Array) -> Array:
        solved = self._solved(theta, self.natural.shifts(theta, self.mode))
        return self._with(theta, solved.weights) if solved else theta

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        return self._evaluate(theta, with_gradient=True)

    def values(self, theta: Array) -> Array:
        each = chunks(len(theta), _DRAWS_AT_ONCE)
        return np.concatenate([self._evaluate(theta[draws], with_gradient=False)[0] for draws in each])

    def _evaluate(self, theta: Array, with_gradient: bool) -> tuple[Array, Array]:
        shifts, own = self.natural.shifts(theta, self.mode), self._own
        solved = self._solved(theta, shifts)
        weights = solved.weights if solved else theta[:, :0]
        points = self._with(theta, weights)
        value, by_shifts = rest_at(self.rest, self.information, self._with(shifts, weights - self.point[own]))
        corrected, by_correction = self.correction.at(shifts) if self.correction else (0.0, 0.0)
        value += corrected + (solved.value if solved else 0.0)
        if not with_gradient:
            return value + self.sample.values(points), np.empty(0)
        sampled, by_points = self.sample.evaluate(points)
        by_weights = by_points[:, own] + by_shifts[:, own]
        by_theta, by_shifts = np.delete(by_points, own, 1), np.delete(by_shifts, own, 1) + by_correction
        if self.patterns and self.expansion and solved:
            direct, through_shifts = self.patterns.pull_back(self.expansion, theta, solved, by_weights)
            by_theta, by_shifts = by_theta + direct, by_shifts + through_shifts
        return value + sampled, by_theta + self.natural.pull_back(theta, by_shifts)


@dataclass(frozen=True)
class Quadratic:
    """The expansion alone. With many groups, a flow fitted to it at no cost has little left to learn."""

    natural: NaturalCoordinates
    mode: Array
    fit: QuadraticApproximation

    @classmethod
    def of(cls, laplace: Laplace) -> Quadratic:
        natural = NaturalCoordinates.of(laplace)
        return cls(natural, laplace.mode, natural.expansion(laplace.fit))

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        value, by_shifts = rest_at(self.fit, self.fit.information, self.natural.shifts(theta, self.mode))
        return value, self.natural.pull_back(theta, by_shifts)

    def values(self, theta: Array) -> Array:
        return self.evaluate(theta)[0]


def stand_in(laplace: Laplace, rng: np.random.Generator) -> StandIn:
    mode, logs = laplace.mode, laplace.layout.logs
    moves = rng.standard_normal((_MOVES, len(mode))) @ covariance_root(laplace.covariance).T
    whole, fit = _on_all_groups(laplace, moves)
    found = _sampled(whole, fit, laplace, moves[:PROBES], rng)
    if found.patterns is None:
        return found
    lacking = _lacking(laplace.fit, found.evaluate, mode, laplace.precision.diagonal())
    limit = _FARTHEST * found.natural.shifts(mode + moves, mode).std(0)
    limit[logs] = limit[logs].clip(max=_FARTHEST_LOG)
    return replace(found, correction=_Correction(found.natural.expansion(lacking), limit))


def _on_all_groups(laplace: Laplace, moves: Array) -> tuple[StandIn, QuadraticApproximation]:
    """The stand-in before any sampling, and the expansion of its grouped likelihood."""
    likelihood, effects, natural = laplace.likelihood, laplace.effects, NaturalCoordinates.of(laplace)
    if _has_large_groups(laplace):  # Laplace's method then suits them, and frees their rows to be sampled
        likelihood = likelihood_of(laplace.regression, quadrature=False)
        effects = likelihood.effects(laplace.mode)
    patterns, expansion, point, fit, first = None, None, laplace.mode, laplace.fit, effects.integrated
    if isinstance(likelihood, CrossedLikelihood):
        patterns, likelihood = Patterns.learn(likelihood, effects, moves)
        point = np.insert(point, laplace.layout.n_weights, patterns.centre)
        fit, first = likelihood.expand(point), first and likelihood.moments(point)
        expansion = patterns.expansion(likelihood, point, fit, natural)
    assert isinstance(likelihood, GroupedLikelihood)
    guide = Guide(first, _is_steady(effects.each[0], laplace, moves)) if first else None
    whole, zeros = replace(likelihood, guide=guide, partitions={}), np.zeros_like(fit.information)
    nothing = QuadraticApproximation(0.0, zeros[0], zeros)
    return StandIn(whole, natural, laplace.mode, point, nothing, zeros, patterns, expansion), fit


def _sampled(
    exact: StandIn, fit: QuadraticApproximation, laplace: Laplace, moves: Array, rng: np.random.Generator
) -> StandIn:
    """With a sample of the groups where that pays, and with what it and any fixed nodes lack of ``fit``."""
    whole, natural = exact.sample, exact.natural
    is_steady = whole.guide.is_steady if whole.guide else np.zeros(whole.size, bool)
    chosen = _choose(exact, moves, _FEWEST_GROUPS if whole.guide else FEWEST, rng)
    if not (chosen or is_steady.any()):
        return exact
    units, factors = chosen or (np.arange(whole.size), np.ones(whole.size))
    order = np.argsort(is_steady[units], kind="stable")
    sample, precision = whole.take(units[order], factors[order]), laplace.precision.diagonal()
    width = laplace.layout.n_weights
    precision = np.insert(
        precision, width, np.full(len(exact.point) - len(precision), precision[:width].max())
    )
    rest = natural.expansion(_lacking(fit, sample.evaluate, exact.point, precision))
    information = natural.expansion(fit._replace(gradient=exact.rest.gradient)).information
    return replace(exact, sample=sample, rest=rest, information=information)


def _has_large_groups(laplace: Laplace) -> bool:
    first, rows = laplace.effects.integrated, len(laplace.likelihood.response)
    if first is None or rows < max(_MANY_ROWS, _ROWS_A_GROUP * first.mean.shape[1]):
        return False
    variances = (stacks.times(first.factor, first.root) ** 2).sum((0, 1))
    return laplace.regression.family.least_squares or bool(variances.mean() < _NARROW**2)


def _is_steady(moments: Moments, laplace: Laplace, moves: Array) -> Array:
    """Whether each group's spherical effects keep their mean and their spread under these moves."""
    covariance, span = laplace.layout.covariances[0], laplace.layout.covariance_spans[0]
    stretches = np.tensordot(covariance.spherical_slopes(laplace.mode[span]), moves[:, span], (0, 1))
    shifts = moments.slope @ moves.T - stacks.apply(stretches[:, :, None], moments.mean[..., None])
    shifts = stacks.apply(stacks.transposed(stacks.inverse_root(moments.covariance))[..., None], shifts)
    informed = stacks.identity_like(moments.covariance) - moments.covariance
    spreads = stacks.times(stretches[:, :, None], informed[..., None])
    return ((shifts**2).sum(0) + (spreads**2).sum((0, 1))).mean(1) < _STEADY**2


def _choose(
    exact: StandIn, moves: Array, fewest: int, rng: np.random.Generator
) -> tuple[Array, Array] | None:
    """The sample's units, and how many times each counts. None if it would save too little."""
    if exact.sample.size < 2 * fewest:
        return None
    near = exact.extended(exact.mode + _STEP * np.vstack([moves, -moves]))
    ahead, behind = np.split(near, 2)

    def unit_values(shifts: Array) -> Array:
        return (
            exact.sample.unit_values(exact.natural.along(exact.point, _PROBE_LENGTH * shifts))
            / _PROBE_LENGTH**3
        )

    sizes = remainders(unit_values, (ahead - behind) / (2 * _STEP), at_once=len(moves))
    return choose_units(sizes / _LENIENCE, fewest, rng)


def _lacking(
    fit: QuadraticApproximation,
    evaluate: Callable[[Array], tuple[Array, Array]],
    point: Array,
    precision: Array,
) -> QuadraticApproximation:
    """``fit`` less the expansion of ``evaluate``, whose variables have about this ``precision``."""
    steps = _STEP / np.sqrt(precision)
    values, gradients = evaluate(point + np.vstack([np.zeros(len(point)), np.diag(steps), -np.diag(steps)]))
    ahead, behind = np.split(gradients[1:], 2)
    information = (behind - ahead) / (2 * steps[:, None])
    return QuadraticApproximation(
        fit.value - values[0],
        fit.gradient - gradients[0],
        fit.information - (information + information.T) / 2,
    )
