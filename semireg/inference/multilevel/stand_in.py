"""A cheap stand-in for a mixed model's likelihood, for the many draws of a variational fit.

It has the likelihood's value, gradient and information at the mode. What lies beyond those comes from a
sample of the groups, as in ``subsampling.py``, and from the ``Patterns`` of any further groupings. With one
small grouping it is the likelihood itself, with no more quadrature nodes than the data need.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from semireg.inference.laplace import Laplace
from semireg.inference.likelihood import QuadraticApproximation
from semireg.inference.merging import likelihood_of
from semireg.inference.multilevel import stacks
from semireg.inference.multilevel.correction import Correction, regressed
from semireg.inference.multilevel.crossed import CrossedLikelihood
from semireg.inference.multilevel.grouped import GroupedLikelihood
from semireg.inference.multilevel.guide import Guide, is_steady
from semireg.inference.multilevel.natural import NaturalCoordinates
from semireg.inference.multilevel.patterns import PatternEstimate, Patterns, Solved
from semireg.inference.sampling import covariance_root
from semireg.inference.subsampling import FEWEST, PROBES, choose_units, remainders, rest_at
from semireg.util.arrays import Array, Device, chunks

_FEWEST_GROUPS = 64  # in a sample
_LENIENCE = 2.0  # a group costs far more than a row, so the sample may err so many times as much
_NODE_SHARES = (0.15, 0.22, 0.3, 0.4, 0.55)  # of the usual nodes, which are tried in turn
_TAIL_PROBES = (2.0, 2.75, 3.5)  # in SDs of a log SD
_WORTH_SAVING = 0.7  # a cost, as a share of that with all the nodes
# What too few nodes may cost: the largest error of the log-likelihood, and the shift of the posterior in SDs.
_QUADRATURE_ERROR, _QUADRATURE_SHIFT = 0.06, 0.05
# Laplace's method replaces quadrature that costs so many times as much. Its error is regressed on draws with
# so many times the posterior's spread, and may leave this SD on those.
_LAPLACE_PAYS, _REGRESSION_REACH, _LAPLACE_ERROR = 1.6, 1.25, 0.08
_FEWEST_REGRESSED, _DRAWS_A_TERM = 64, 3
# Groups are large if the rows are many, and so are each group's, and its link scale has at most this SD.
_MANY_ROWS, _ROWS_A_GROUP, _NARROW = 2_000, 30, 0.35
_MOVES = 32  # from which patterns are learnt
_PROBE_LENGTH = 0.2  # as a share of a typical move; longer ones would leave the range of the variances
_STEP = 1e-3  # of central differences, in SDs
# Beyond so many SDs, or so far in a log scale, the correction stays as it is.
_FARTHEST, _FARTHEST_LOG = 5.0, 0.5
_DRAWS_AT_ONCE = 512


@dataclass(frozen=True)
class StandIn:
    """``sample`` and ``rest`` take the patterns' weights after the others, and are expanded at ``point``.

    ``rest`` is what the sample lacks of the whole, whose ``information`` it is, in natural coordinates. The
    corrections are for the errors ``of_patterns``, and ``of_laplace``'s method where the sample uses that.
    With ``rng``, the patterns' weights are drawn.
    """

    sample: GroupedLikelihood
    natural: NaturalCoordinates
    mode: Array
    point: Array
    rest: QuadraticApproximation
    information: Array
    patterns: Patterns | None
    expansion: PatternEstimate | None
    of_patterns: Correction | None = None
    of_laplace: Correction | None = None
    rng: np.random.Generator | None = None

    @property
    def cost(self) -> int:
        """Solving for the patterns takes about as long as half a likelihood value for each pair of them."""
        return self.sample.cost + (len(self.point) - len(self.mode)) ** 2 // 2

    def on_device(self, device: Device) -> StandIn:
        return self

    def for_weighting(self, rng: np.random.Generator) -> StandIn:
        """With few groups, one whose ``values`` are the logs of unbiased estimates of the likelihood.

        Importance weights may use those (Tran et al. 2013), and are then free of the patterns' errors.
        """
        return (
            replace(self, of_patterns=None, rng=rng) if self.patterns and self.patterns.can_be_drawn else self
        )

    @property
    def _own(self) -> slice:
        """The place of the patterns' weights."""
        width = self.sample.layout.n_weights
        return slice(width - len(self.point) + len(self.mode), width)

    def _with(self, theta: Array, weights: Array) -> Array:
        return np.hstack([theta[:, : self._own.start], weights, theta[:, self._own.start :]])

    def _solved(self, theta: Array, shifts: Array) -> Solved | None:
        if not (self.patterns and self.expansion):
            return None
        solved = self.patterns.solve(self.expansion, theta, shifts)
        return self.patterns.drawn(solved, self.rng) if self.rng else solved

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
        corrections = [each.at(shifts) for each in (self.of_patterns, self.of_laplace) if each]
        value += sum(more for more, _ in corrections) + (solved.value if solved else 0.0)
        if not with_gradient:
            return value + self.sample.values(points), np.empty(0)
        sampled, by_points = self.sample.evaluate(points)
        by_weights = by_points[:, own] + by_shifts[:, own]
        by_theta, by_shifts = np.delete(by_points, own, 1), np.delete(by_shifts, own, 1)
        by_shifts += sum(slope for _, slope in corrections)
        if self.patterns and self.expansion and solved:
            direct, through_shifts = self.patterns.pull_back(self.expansion, theta, solved, by_weights)
            by_theta, by_shifts = by_theta + direct, by_shifts + through_shifts
        return value + sampled, by_theta + self.natural.pull_back(theta, by_shifts)


def stand_in(laplace: Laplace, rng: np.random.Generator) -> StandIn:
    moves = _moves(laplace, _MOVES, rng)
    found = _sampled(*_on_all_groups(laplace, moves), laplace, moves, rng)
    if found.patterns is not None:
        found = _matched_at_mode(found, laplace, moves)
    return _with_laplaces_method(found, laplace, rng) or found


def _moves(laplace: Laplace, count: int, rng: np.random.Generator) -> Array:
    """Typical draws, less the mode."""
    return rng.standard_normal((count, len(laplace.mode))) @ covariance_root(laplace.covariance).T


def _matched_at_mode(found: StandIn, laplace: Laplace, moves: Array) -> StandIn:
    """With what the patterns lack of the likelihood's expansion."""
    mode, logs = laplace.mode, laplace.layout.logs
    shortfall = _shortfall(laplace.fit, found.evaluate, mode, laplace.precision.diagonal())
    limit = _FARTHEST * found.natural.shifts(mode + moves, mode).std(0)
    limit[logs] = limit[logs].clip(max=_FARTHEST_LOG)
    return replace(found, of_patterns=Correction(found.natural.expansion(shortfall), -limit, limit))


def _with_laplaces_method(fine: StandIn, laplace: Laplace, rng: np.random.Generator) -> StandIn | None:
    """With Laplace's method for quadrature, if that is much quicker and a regression mends its error."""
    guide, mode, logs = fine.sample.guide, laplace.mode, laplace.layout.logs
    if guide is None:
        return None
    coarse = replace(fine, sample=fine.sample.guided(guide.for_laplace()))
    if fine.cost < _LAPLACE_PAYS * coarse.cost:
        return None
    n_terms = len(mode) + len(mode[logs]) ** 2 // 2
    theta = mode + _REGRESSION_REACH * _moves(laplace, _FEWEST_REGRESSED + _DRAWS_A_TERM * n_terms, rng)
    errors = fine.values(theta) - coarse.values(theta)
    if not np.isfinite(errors).all():
        return None
    correction, error = regressed(fine.natural.shifts(theta, mode), errors, logs)
    return replace(coarse, of_laplace=correction) if error < _LAPLACE_ERROR else None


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
        fit = likelihood.expand(point)
        first = likelihood.moments(point) if first else None
        expansion = patterns.expansion(likelihood, point, fit, natural)
    assert isinstance(likelihood, GroupedLikelihood)
    if first:  # fixed nodes serve for the short probes by which groups are sampled
        widths = likelihood.link_widths(first, point[None])
        likelihood = likelihood.guided(Guide(first, np.ones(likelihood.size, bool), widths))
    zeros = np.zeros_like(fit.information)
    nothing = QuadraticApproximation(0.0, zeros[0], zeros)
    return StandIn(likelihood, natural, laplace.mode, point, nothing, zeros, patterns, expansion), fit


def _sampled(
    exact: StandIn, fit: QuadraticApproximation, laplace: Laplace, moves: Array, rng: np.random.Generator
) -> StandIn:
    """With a sample of the groups where that pays, and with what it and any fixed nodes lack of ``fit``."""
    whole, natural = exact.sample, exact.natural
    chosen = _choose_groups(exact, moves[:PROBES], _FEWEST_GROUPS if whole.guide else FEWEST, rng)
    units, factors = chosen or (np.arange(whole.size), np.ones(whole.size))
    steady = np.zeros(len(units), bool)
    if whole.guide:
        steady = is_steady(laplace.effects.each[0].take(units), laplace.layout, laplace.mode, moves)
    order = np.argsort(steady, kind="stable")  # so that most parts hold groups of one kind
    sample = whole.take(units[order], factors[order])
    if sample.guide:
        sample = sample.guided(sample.guide._replace(is_steady=steady[order]))
        sample = _with_fewest_nodes(sample, exact.extended(_probes(laplace, moves)))
    if not (chosen or steady.any()):
        return replace(exact, sample=sample)
    precision = laplace.precision.diagonal()
    width = laplace.layout.n_weights
    precision = np.insert(
        precision, width, np.full(len(exact.point) - len(precision), precision[:width].max())
    )
    rest = natural.expansion(_shortfall(fit, sample.evaluate, exact.point, precision))
    information = natural.expansion(fit._replace(gradient=exact.rest.gradient)).information
    return replace(exact, sample=sample, rest=rest, information=information)


def _has_large_groups(laplace: Laplace) -> bool:
    first, rows = laplace.effects.integrated, len(laplace.likelihood.response)
    if first is None or rows < max(_MANY_ROWS, _ROWS_A_GROUP * first.mean.shape[1]):
        return False
    variances = (stacks.times(first.factor, first.root) ** 2).sum((0, 1))
    return laplace.regression.family.least_squares or bool(variances.mean() < _NARROW**2)


def _probes(laplace: Laplace, moves: Array) -> Array:
    """Draws from these moves, and then some far up each SD's tail, where quadrature is hardest."""
    log_sds, covariance = laplace.layout.log_sds, laplace.covariance
    along = covariance[log_sds] / np.sqrt(covariance.diagonal()[log_sds, None])
    return laplace.mode + np.vstack([moves, np.kron(along, np.array(_TAIL_PROBES)[:, None])])


def _with_fewest_nodes(whole: GroupedLikelihood, theta: Array) -> GroupedLikelihood:
    """With as few nodes as keep the values and gradients of these draws. Most data need far from all."""
    assert whole.guide is not None
    if whole.family.least_squares:
        return whole
    guide = whole.guide._replace(widths=whole.link_widths(whole.guide.moments, theta))
    finest = whole.guided(guide)
    if guide.is_steady.all():
        return finest
    values, gradients = finest.evaluate(theta)
    for share in _NODE_SHARES:
        coarse = whole.guided(guide._replace(share=share))
        if coarse.cost > _WORTH_SAVING * finest.cost:
            break
        rough_values, rough_gradients = coarse.evaluate(theta)
        errors = rough_values - values
        shifts = (rough_gradients - gradients)[:_MOVES].mean(0) * theta[:_MOVES].std(0)
        if (
            np.abs(errors - np.median(errors)).max() < _QUADRATURE_ERROR
            and np.abs(shifts).max() < _QUADRATURE_SHIFT
        ):
            return coarse
    return finest


def _choose_groups(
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


def _shortfall(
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
