"""The likelihood with further groupings, crossed or nested, whose effects Laplace's method integrates out.

Given their effects ``b``, the likelihood ``F`` is that of ``grouped.py``. The effects are set to the mode of
``F`` times their prior, and the log volume ``-logdet(S) / 2`` is added, where ``S`` is their precision
there. Two effects meet in ``S`` only if one of quadrature's groups has both, so it is sparse.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array, hstack
from scipy.sparse.csgraph import connected_components

from semireg.inference.likelihood import InformationTerms, Likelihood, QuadraticApproximation
from semireg.inference.multilevel import stacks
from semireg.inference.multilevel.block_matrix import BlockInverse, BlockPattern
from semireg.inference.multilevel.cells import Cells
from semireg.inference.multilevel.covariance import CovarianceAt
from semireg.inference.multilevel.grouped import MOST_EFFECTS, GroupedLikelihood, information_terms
from semireg.inference.multilevel.grouping import Grouping, nested, sparse
from semireg.inference.multilevel.moments import Effects, Moments
from semireg.inference.multilevel.nodes import Derivatives
from semireg.util.arrays import Array, spans

_MOST_STEPS, _MOST_HALVINGS = 60, 20
_TOLERANCE = 1e-8  # of the squared distance to the mode, in SDs; the last step is allowed for to first order
_VALUE_ERROR = 0.1  # how far quadrature error may lower the value in a step
_LONGEST_STEP = 3.0  # in any effect, on a curved link
_STEP = 1e-3  # of a forward difference in a log scale


def block_labels(units: Array, others: Sequence[Grouping]) -> Array:
    """Each effect's block in ``S``. Groupings that cut across the first of the ``others`` form the border."""
    is_inside = [nested(others[0].codes, own.codes) for own in others]
    _, *rest = spans([int(units.max()) + 1, *(own.count for own in others)])
    groups = [
        own.codes + span.start for own, span, inside in zip(others, rest, is_inside, strict=True) if inside
    ]
    links = sparse(np.ones(1), units, np.array(groups), (rest[-1].stop,) * 2)
    labels = connected_components(links, directed=False)[1]
    each = zip(others, rest, is_inside, strict=True)
    return np.concatenate(
        [np.tile(np.where(inside, labels[span], -1), own.dimension) for own, span, inside in each]
    )


def for_quadrature(
    groupings: Sequence[Grouping], quadrature: bool = True
) -> tuple[Grouping, Sequence[Grouping]]:
    """The grouping that quadrature integrates out, which is the largest if it can be, and the others."""
    if quadrature and groupings[0].dimension <= MOST_EFFECTS:
        return groupings[0], groupings[1:]
    return Grouping.none(len(groupings[0].codes)), groupings


def largest_block(groupings: Sequence[Grouping]) -> int:
    """The size of the largest dense matrix that these groupings need."""
    first, others = for_quadrature(groupings)
    return int(np.bincount(1 + block_labels(first.codes, others)).max()) if others else 0


class _Conditional(NamedTuple):
    """The log of ``F`` times the prior of the ``effects``, with its derivatives.

    ``fit`` is by the parameters and ``score`` by the effects. ``cross`` is the information between the two,
    and ``precision`` is ``S``, flattened.
    """

    effects: Array
    fit: QuadraticApproximation
    score: Array
    cross: Array
    precision: Array


class _Mode(NamedTuple):
    """The integral at ``point``. ``slope`` is the derivative of the ``effects`` by the parameters."""

    point: Array
    effects: Array
    slope: Array
    covariance: BlockInverse
    volume_slope: Array
    fit: QuadraticApproximation


@dataclass(frozen=True)
class CrossedLikelihood(Likelihood):
    """``inner`` has the same rows, and the covariances of the ``others`` are the last in the layout.

    The units are the groups of the largest grouping, ``units``. They are not independent: their scores and
    information are those that remain once the others' effects have adjusted. An effect's prior is added to
    a unit of its group if that whole group lies in one of the ``clusters``, which has a code for each unit.
    """

    inner: GroupedLikelihood
    others: tuple[Grouping, ...]
    units: Array
    clusters: Array | None = None
    last: list[_Mode] = field(default_factory=list, repr=False)  # the latest mode, to start from there

    @property
    def size(self) -> int:
        return int(self.units.max()) + 1

    @property
    def groupings(self) -> tuple[Grouping, ...]:
        return self.inner.groupings + self.others

    def clustered(self, clusters: Array) -> Self:
        return replace(self, clusters=clusters)

    def with_columns(self, design: Array, offset: Array) -> Self:
        return replace(super().with_columns(design, offset), last=[])

    @cached_property
    def matrix(self) -> csr_array:
        """It turns the flattened effects into the flattened link scale."""
        return hstack([own.matrix(len(self.predictor_columns)) for own in self.others], format="csr")

    @cached_property
    def _pattern(self) -> BlockPattern:
        return BlockPattern(block_labels(self.inner.grouping.codes, self.others))

    @cached_property
    def _places(self) -> list[Array]:
        """Of each grouping's effects, (effects, groups)."""
        each = zip(self.others, spans(own.size for own in self.others), strict=True)
        return [np.arange(span.start, span.stop).reshape(own.dimension, -1) for own, span in each]

    def _each(self, point: Array) -> Iterator[tuple[Grouping, Array, slice, CovarianceAt]]:
        """Each grouping, the places of its effects and of its covariance, and that covariance."""
        covariance_spans = self.layout.covariance_spans[-len(self.others) :]
        for grouping, places, span in zip(self.others, self._places, covariance_spans, strict=True):
            yield grouping, places, span, grouping.covariance.at(point[span])

    @cached_property
    def _cells(self) -> dict[int, Cells]:
        return {}

    def _derivatives(self, point: Array, effects: Array) -> Iterator[tuple[Derivatives, Cells]]:
        offset = self.offset + (self.matrix @ effects).reshape(self.offset.shape)
        for own in self.inner.with_columns(self.design, offset).derivatives(point):
            if own.part.rows.start not in self._cells:
                self._cells[own.part.rows.start] = Cells.of(own.part, self.others, self._places)
            yield own, self._cells[own.part.rows.start]

    def _conditional(self, point: Array, effects: Array) -> _Conditional:
        size, pattern = len(point), self._pattern
        value, gradient, information = 0.0, np.zeros(size), np.zeros((size, size))
        squares = np.zeros((self.inner.grouping.dimension,) * 2)
        score, cross, precision = (
            np.zeros(len(effects)),
            np.zeros((len(effects), size)),
            np.zeros(pattern.entries),
        )
        for own, cells in self._derivatives(point, effects):
            among, of_rows = own.information()
            value += own.nodes.value.sum()
            gradient += own.group_scores.sum(0)
            information += among
            squares += own.squares
            score += cells.by_effects(own.expected_slopes[0])
            cross += cells.add_information(own, of_rows, pattern, precision)
        span, covariance = self.inner.span, self.inner.grouping.covariance
        information[span, span] += covariance.at(point[span]).information(squares, self.inner.size)
        for grouping, places, span, prior in self._each(point):
            whiten = prior.whiten
            spherical, slopes = whiten @ effects[places], prior.spherical_slopes
            value += grouping.count * stacks.log_determinant(whiten) - np.vdot(spherical, spherical) / 2
            gradient[span] += prior.score(spherical @ spherical.T, grouping.count)
            score[places] -= whiten.T @ spherical
            cross[places, span] -= np.moveaxis(whiten.T @ (slopes + slopes.mT) @ spherical, 0, -1)
            pattern.add(precision, places[:, None], places, (whiten.T @ whiten)[..., None])
        return _Conditional(
            effects, QuadraticApproximation(value, gradient, information), score, cross, precision
        )

    def _newton(self, point: Array, start: Array) -> tuple[_Conditional, BlockInverse, Array]:
        """Newton's method. Returns the last point, the inverse of ``S`` there, and the step that remains."""
        here = self._conditional(point, start)
        for _ in range(_MOST_STEPS):
            covariance, is_exact = self._inverse(here.precision)
            step = covariance.times(here.score)
            if is_exact and step @ here.score < _TOLERANCE:
                return here, covariance, step
            if not self.family.least_squares:
                step /= max(np.abs(step).max() / _LONGEST_STEP, 1)
            for _ in range(_MOST_HALVINGS):
                there = self._conditional(point, here.effects + step)
                if there.fit.value > here.fit.value - _VALUE_ERROR:
                    break
                step /= 2
            here = there
        raise np.linalg.LinAlgError("the effects have no mode")

    def _inverse(self, precision: Array) -> tuple[BlockInverse, bool]:
        """Far from the mode ``S`` may be indefinite. Its diagonal is then raised, and the second is False."""
        diagonal = self._pattern.places(*[np.arange(self._pattern.size)] * 2)
        for raised in range(_MOST_HALVINGS):
            try:
                return BlockInverse.of(self._pattern, precision), not raised
            except np.linalg.LinAlgError:
                precision[diagonal] = 2 * np.abs(precision[diagonal])
        raise np.linalg.LinAlgError("the effects' precision is not finite")

    def _mode(self, point: Array, near: _Mode | None = None) -> _Mode:
        near = near or (self.last[0] if self.last else None)
        if near and np.array_equal(near.point, point):
            return near
        start = np.zeros(self._pattern.size)
        if near:  # far off, a line in the log scales leads astray
            start = near.effects + near.slope @ (point - near.point) / max(self._reach(point - near.point), 1)
        here, covariance, step = self._newton(point, start)
        by_parameters, by_effects = np.zeros(len(point)), np.zeros(len(step))
        for own, cells in self._derivatives(point, here.effects + step):
            by_rows, direct = cells.volume_slopes(own, covariance)
            by_parameters += direct
            by_effects += cells.by_effects(by_rows)
        for _, places, span, prior in self._each(point):
            whiten = prior.whiten
            squares = whiten @ covariance.at(places[:, None], places).sum(-1) @ whiten.T
            by_parameters[span] += prior.score(squares, 0)
        slope = -covariance.times(here.cross)
        fit = QuadraticApproximation(
            here.fit.value + covariance.log_determinant / 2 + step @ (by_effects + here.score / 2),
            here.fit.gradient - step @ here.cross + by_parameters + by_effects @ slope,
            here.fit.information + here.cross.T @ slope,
        )
        self.last[:] = [_Mode(point.copy(), here.effects + step, slope, covariance, by_effects, fit)]
        return self.last[0]

    def _reach(self, move: Array) -> float:
        return float(np.abs(move[self.layout.logs]).max())

    def _fit(self, point: Array, near: _Mode | None = None) -> QuadraticApproximation:
        """Not a number where the effects have no mode, which makes a search step back."""
        try:
            return self._mode(point, near).fit
        except np.linalg.LinAlgError:
            return QuadraticApproximation(np.nan, point * np.nan, np.outer(point, point) * np.nan)

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        fits = [self._fit(point) for point in theta]
        return np.array([fit.value for fit in fits]), np.array([fit.gradient for fit in fits])

    def expand_weights(self, point: Array) -> QuadraticApproximation:
        """As in lme4, the information about the weights leaves out the curvature of the log volume."""
        fit, weights = self._fit(point), self.layout.weights
        return fit._replace(information=fit.information[weights, weights])

    def expand(self, point: Array) -> QuadraticApproximation:
        value, gradient, information = self._fit(point)
        if np.isnan(value):
            return QuadraticApproximation(value, gradient, information)
        here, logs, information = self.last[0], self.layout.logs, information.copy()
        moved = [self._fit(point + step, here).gradient for step in _STEP * np.eye(len(point))[logs]]
        information[logs] = (gradient - moved) / _STEP
        information[: logs.start, logs] = information[logs, : logs.start].T
        self.last[:] = [here]
        return QuadraticApproximation(value, gradient, (information + information.T) / 2)

    def effects(self, point: Array) -> Effects:
        mode, others = self._mode(point), []
        for _, places, _, prior in self._each(point):
            factor, whiten = prior.factor, prior.whiten
            covariance = stacks.times(
                whiten, stacks.times(mode.covariance.at(places[:, None], places), whiten.T)
            )
            mean, slope = whiten @ mode.effects[places], stacks.apply(whiten, mode.slope[places])
            others.append(Moments(point, self.layout.n_weights, factor, mean, covariance, slope))
        if not self.inner.grouping.dimension:
            return Effects(None, tuple(others), None, mode.covariance, mode.volume_slope)
        links, moments = [], []
        for own, cells in self._derivatives(point, mode.effects):
            links.append(cells.link(own, self.inner.size))
            moments.append(own.moments)
        first = self.inner.joined_moments(point, moments)
        values, rows, columns = map(np.hstack, zip(*links, strict=True))
        link = sparse(values, rows, columns, (first.mean.size, len(mode.effects)))
        return Effects(first, tuple(others), link, mode.covariance, mode.volume_slope)

    def _adjusted(self, point: Array) -> Iterator[Derivatives]:
        """With the columns that move the link scale once the effects have adjusted."""
        mode, weights, count = self._mode(point), self.layout.weights, len(self.predictor_columns)
        columns = (self.matrix @ mode.slope[:, weights]).reshape(count, len(self.design), -1)
        for adjusted, own in zip(columns, self.predictor_columns, strict=True):
            adjusted[:, own] += self.design[:, own]
        for found, _ in self._derivatives(point, mode.effects):
            yield replace(found, designs=list(columns[:, found.part.rows]), columns=(slice(None),) * count)

    @cached_property
    def _owners(self) -> Array:
        """The unit of each of the inner likelihood's."""
        return self.units[np.unique(self.inner.grouping.codes, return_index=True)[1]]

    def _priors(self, point: Array) -> Iterator[tuple[Array, Array, Array]]:
        """For groupings within clusters: the spherical effects, their slopes and their units."""
        mode, clusters = self._mode(point), self.units if self.clusters is None else self.clusters[self.units]
        for grouping, places, _, prior in self._each(point):
            if nested(grouping.codes, clusters):
                whiten = prior.whiten
                slopes = stacks.apply(whiten, mode.slope[places, self.layout.weights])
                units = self.units[np.unique(grouping.codes, return_index=True)[1]]
                spherical = whiten @ mode.effects[places]
                yield spherical.ravel(), slopes.reshape(places.size, -1), np.tile(units, len(places))

    def unit_scores(self, point: Array) -> Array:
        scores = np.zeros((self.size, len(point)))
        np.add.at(scores, self._owners, np.vstack([own.group_scores for own in self._adjusted(point)]))
        for spherical, slopes, units in self._priors(point):
            np.add.at(scores[:, self.layout.weights], units, -spherical[:, None] * slopes)
        return scores

    @property
    def shared(self) -> slice:
        return slice(self.inner.span.stop, self.layout.size)

    def information_terms(self, point: Array) -> InformationTerms:
        found = InformationTerms.joined([information_terms(own) for own in self._adjusted(point)])
        priors = [InformationTerms(rows, np.ones(len(rows)), units) for _, rows, units in self._priors(point)]
        return InformationTerms.joined([found._replace(units=self._owners[found.units]), *priors])
