"""The likelihood of grouped rows, with each group's effects integrated out by adaptive quadrature.

With rare events and small groups, Laplace's method gets the effects' SD wrong, and quadrature does not.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Self

import numpy as np
from numpy.polynomial.polynomial import polyval

from semireg.inference.likelihood import (
    TILE,
    IndependentUnits,
    InformationTerms,
    QuadraticApproximation,
    curvature_terms,
)
from semireg.inference.multilevel.grouping import Grouping
from semireg.inference.multilevel.guide import ADAPTIVE_NODES, Guide, link_widths, pooled_widths
from semireg.inference.multilevel.integrals import Integrand
from semireg.inference.multilevel.moments import Effects, Moments, Normals
from semireg.inference.multilevel.nodes import Derivatives, Nodes, Part, PartMoments
from semireg.util.arrays import Array, chunks

MOST_EFFECTS = 4  # in a group; with more, even three nodes for each are too many
_MOST_NODES, _MOST_NODES_AN_EFFECT = 405, 45
# For a normal integrand, the first number of nodes makes the gradient exact, and the second the information.
_FOR_GRADIENTS, _FOR_INFORMATION = 2, 3
_USUAL_NODES = 7  # for each effect, by which the work is divided into parts
# Tolerances for the effects' mode, as the squared length of the last step in their SDs.
_ROUGH_MODE, _MODE_FOR_LAPLACE, _MODE_FOR_ESTIMATES = 0.1, 1e-4, 1e-3
_FURTHEST_START = 10.0  # in SDs; modes beyond it come from a wild step, and would mislead the next search
_MOST_GUIDED_STEPS = 20  # a draw that needs more lies too far out to count
_SEARCH_COST, _LAPLACE_COST = 3, 8  # in nodes: of finding the modes roughly, and of Laplace's method
_RECENT = 4  # points of expansion whose moments are kept
_FEWEST_ROWS, _USUAL_DRAWS = 32, 32  # worked on at a time


@dataclass(frozen=True)
class GroupedLikelihood(IndependentUnits):
    """Rows sorted by the groups of ``grouping``, which are the units. Each counts ``factors`` times.

    The grouping's covariance comes first in the layout. Any others have no bearing here.
    """

    grouping: Grouping
    factors: Array
    modes: Array = field(repr=False)  # where the spherical effects were last found, to start from there
    guide: Guide | None = None
    partitions: dict[int, list[Part]] = field(default_factory=dict, repr=False)

    @property
    def size(self) -> int:
        return len(self.factors)

    @cached_property
    def cost(self) -> int:
        if self.guide is None:
            return len(self.response) * self._usual_nodes
        each = (
            len(part.member) * self._guided_cost(self.guide, part.groups)
            for part in self._parts(_USUAL_DRAWS)
        )
        return len(self.predictor_columns) * sum(each)

    @property
    def groupings(self) -> tuple[Grouping, ...]:
        return (self.grouping,) if self.grouping.dimension else ()

    @cached_property
    def span(self) -> slice:
        """The place of the grouping's covariance among the parameters."""
        start = self.layout.covariance.start
        return slice(start, start + self.grouping.covariance.n_parameters)

    @cached_property
    def _usual_nodes(self) -> int:
        if self.guide is not None:
            return self._guided_cost(self.guide, slice(None))
        each = _FOR_INFORMATION if self.family.least_squares else _USUAL_NODES
        return int(min(each**self.grouping.dimension, _MOST_NODES))

    def _guided_cost(self, guide: Guide, groups: slice) -> int:
        """The likelihood values that each row of these groups takes."""
        if guide.is_laplace:
            return _LAPLACE_COST
        return prod(self._guided_counts(guide, groups)) + (
            0 if guide.is_steady[groups].all() else _SEARCH_COST
        )

    def _guided_counts(self, guide: Guide, groups: slice) -> tuple[int, ...]:
        fewest = _FOR_INFORMATION if guide.is_steady[groups].all() else _FOR_GRADIENTS
        if self.family.least_squares:
            return (fewest,) * self.grouping.dimension
        return _within_limits(guide.nodes(groups).clip(fewest))

    def _counts(self, integrand: Integrand, about: Normals) -> tuple[int, ...]:
        """The nodes on each axis."""
        part, factor, root = integrand.part, integrand.factor, about.root
        if self.guide is not None:
            return self._guided_counts(self.guide, part.groups)
        if self.family.least_squares or not len(root):
            return (_FOR_INFORMATION,) * len(root)
        widths = pooled_widths(link_widths(factor, root, part.mean_squares).reshape(len(root), -1))
        # A gradient needs one node more than a value does.
        return _within_limits(polyval(widths, ADAPTIVE_NODES) + 1)

    def _parts(self, draws: int) -> list[Part]:
        rows_each = max(2 * TILE // (min(draws, _USUAL_DRAWS) * self._usual_nodes), _FEWEST_ROWS)
        if rows_each not in self.partitions:
            codes = self.grouping.codes
            edges = np.searchsorted(codes, np.unique(np.append(codes[::rows_each], self.size))).tolist()
            self.partitions[rows_each] = [
                Part.of(self.family, self.response, self.grouping, slice(*rows)) for rows in pairwise(edges)
            ]
        return self.partitions[rows_each]

    def _designs(self, part: Part) -> list[Array]:
        return [self.design[part.rows, own] for own in self.predictor_columns]

    def _integrate(self, theta: Array, with_gradient: bool = True) -> Iterator[tuple[slice, Nodes]]:
        """Each part under some of the draws at a time."""
        factor = self.grouping.covariance.factor(theta[:, self.span].T)
        weights, aux = (
            np.ascontiguousarray(theta[:, own].T) for own in (self.layout.weights, self.layout.aux)
        )
        for part in self._parts(len(theta)):
            designs = zip(self._designs(part), self.predictor_columns, strict=True)
            pairs, offset = [(x, weights[own]) for x, own in designs], self.offset[..., part.rows, None]
            for draws in chunks(len(theta), TILE // (part.n_predictors * len(part.member))):
                base = np.stack([x @ own[:, draws] for x, own in pairs]) + offset
                integrand = Integrand(part, base, aux[:, draws], factor[..., draws])
                for few, nodes in self._integrals(integrand, theta[draws], with_gradient):
                    yield slice(draws.start + few.start, draws.start + few.stop), nodes

    def _integrals(
        self, integrand: Integrand, theta: Array, with_gradient: bool
    ) -> Iterator[tuple[slice, Nodes]]:
        """Nodes make the arrays many times as large, so they are taken under still fewer draws at a time."""
        about = self._placement(integrand, theta)
        is_laplace = self.guide is not None and self.guide.is_laplace
        counts = self._counts(integrand, about)
        count = (1 + 2 * len(counts) if with_gradient else 1) if is_laplace else prod(counts)
        for few in chunks(len(theta), 2 * TILE // (integrand.base[..., 0].size * count)):
            own, normals = integrand.under(few), about.under(few)
            yield (
                few,
                own.by_laplace(normals, with_gradient) if is_laplace else own.by_quadrature(normals, counts),
            )

    def _placement(self, integrand: Integrand, theta: Array) -> Normals:
        """The normal distributions about which the nodes lie."""
        guide, groups = self.guide, integrand.part.groups
        if guide is None:
            found = integrand.modes(self.modes[:, groups, None], _MODE_FOR_ESTIMATES)
            if len(theta) == 1 and (np.abs(found.mean) < _FURTHEST_START).all():
                self.modes[:, groups] = found.mean[..., 0]
            return found
        if guide.is_steady[groups].all():
            return Normals(guide.moments.mean[:, groups, None], guide.moments.root[:, :, groups, None])
        start = guide.moments.given(theta, integrand.factor, groups).mean
        return integrand.modes(
            start, _MODE_FOR_LAPLACE if guide.is_laplace else _ROUGH_MODE, _MOST_GUIDED_STEPS
        )

    def link_widths(self, moments: Moments, theta: Array) -> Array:
        """The ``widths`` of a guide with these ``moments``, for such draws."""
        factor, parts = self.grouping.covariance.factor(theta[:, self.span].T), self._parts(_USUAL_DRAWS)
        squares = np.concatenate([part.mean_squares for part in parts], axis=2)
        return pooled_widths(link_widths(factor, moments.given(theta, factor).root, squares))

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        layout, size = self.layout, self.grouping.dimension
        value, gradient = np.zeros(len(theta)), np.zeros(theta.shape[::-1])
        by_factor = np.zeros((size, size, len(theta)))
        for draws, (part, values, spherical, share, _, _, found) in self._integrate(theta):
            factors = self.factors[part.groups]
            value[draws] += factors @ values
            share = share * factors[:, None, None]
            by_factor[..., draws] += np.einsum("ignd,jgnd->ijd", part.score(found.by_eta) * share, spherical)
            weights = share[part.member]
            slopes = np.einsum("rnd,krnd->krd", weights, found.by_eta)
            for own, design, slope in zip(self.predictor_columns, self._designs(part), slopes, strict=True):
                gradient[layout.weights, draws][own] += (design.T * part.weights) @ slope
            if layout.n_aux:
                totals = found.aux_totals(weights.reshape(len(weights), -1) * part.weights[:, None])
                gradient[layout.aux, draws] += np.reshape(totals, (layout.n_aux, *share.shape[1:])).sum(1)
        slopes = self.grouping.covariance.factor_slopes(theta[:, self.span].T)
        gradient[self.span] = np.einsum("kijd,ijd->kd", slopes, by_factor)
        return value, gradient.T

    def unit_values(self, theta: Array) -> Array:
        result = np.empty((self.size, len(theta)))
        for draws, nodes in self._integrate(theta, with_gradient=False):
            result[nodes.part.groups, draws] = nodes.value
        return result * self.factors[:, None]

    def values(self, theta: Array) -> Array:
        result = np.zeros(len(theta))
        for draws, nodes in self._integrate(theta, with_gradient=False):
            result[draws] += self.factors[nodes.part.groups] @ nodes.value
        return result

    def derivatives(self, point: Array) -> Iterator[Derivatives]:
        """Of each part."""
        slopes = self.grouping.covariance.at(point[self.span]).spherical_slopes
        for _, nodes in self._integrate(point[None]):
            designs, factors = self._designs(nodes.part), self.factors[nodes.part.groups]
            yield Derivatives(nodes, self.layout, designs, self.predictor_columns, slopes, self.span, factors)

    def unit_scores(self, point: Array) -> Array:
        return np.vstack([own.group_scores for own in self.derivatives(point)]) * self.factors[:, None]

    def expand(self, point: Array) -> QuadraticApproximation:
        return self._expand(point, with_aux=True)

    def expand_weights(self, point: Array) -> QuadraticApproximation:
        found, weights = self._expand(point, with_aux=False), self.layout.weights
        return found._replace(information=found.information[weights, weights])

    def _expand(self, point: Array, with_aux: bool) -> QuadraticApproximation:
        size = self.grouping.dimension
        value, gradient, information = 0.0, np.zeros(len(point)), np.zeros((len(point),) * 2)
        squares, moments = np.zeros((size, size)), []
        for own in self.derivatives(point):
            value += own.factors @ own.nodes.value[:, 0]
            gradient += own.factors @ own.group_scores
            information += own.information(with_aux)[0]
            squares += own.squares
            moments.append(own.moments)
        covariance = self.grouping.covariance.at(point[self.span])
        information[self.span, self.span] += covariance.information(squares, self.factors.sum())
        self._recent.append(self.joined_moments(point, moments))
        return QuadraticApproximation(float(value), gradient, information)

    def information_terms(self, point: Array) -> InformationTerms:
        return InformationTerms.joined([information_terms(own) for own in self.derivatives(point)])

    @cached_property
    def _recent(self) -> deque[Moments]:
        """The moments at the last few points of expansion, which is where they are mostly asked for."""
        return deque(maxlen=_RECENT)

    def joined_moments(self, point: Array, each: list[PartMoments]) -> Moments:
        """Of all the groups, from those of ``each`` part at ``point``."""
        means, covariances, slopes = zip(*each, strict=True)
        factor = self.grouping.covariance.at(point[self.span]).factor
        arrays = np.hstack(means), np.concatenate(covariances, axis=2), np.hstack(slopes)
        return Moments(point.copy(), self.layout.n_weights, factor, *arrays)

    def moments(self, point: Array) -> Moments:
        """Of the effects."""
        for found in reversed(self._recent):
            if np.array_equal(found.point, point):
                return found
        return self.joined_moments(point, [own.moments for own in self.derivatives(point)])

    def effects(self, point: Array) -> Effects:
        return Effects(self.moments(point))

    def guided(self, guide: Guide) -> Self:
        """For many draws near the mode."""
        return replace(self, guide=guide, partitions={})

    def take(self, units: Array, factors: Array) -> Self:
        place = np.full(self.size, -1)
        place[units] = np.arange(len(units))
        codes = place[self.grouping.codes]
        rows = np.flatnonzero(codes >= 0)
        rows = rows[np.argsort(codes[rows], kind="stable")]
        return replace(
            self,
            response=self.response[rows],
            design=self.design[rows],
            offset=self.offset[..., rows],
            grouping=replace(self.grouping, codes=codes[rows], values=self.grouping.values[rows]),
            factors=self.factors[units] * factors,
            modes=self.modes[:, units],
            guide=self.guide and self.guide.take(units),
            partitions={},
        )


def _within_limits(wanted: Array) -> tuple[int, ...]:
    counts = np.ceil(wanted.clip(max=_MOST_NODES_AN_EFFECT)).astype(int).tolist()
    while prod(counts) > _MOST_NODES:
        counts[np.argmax(counts)] -= 1
    return tuple(counts)


def information_terms(own: Derivatives) -> InformationTerms:
    """A term for each row's expected curvature, less one for each node."""
    part, columns = own.part, own.layout.weights
    of_rows = curvature_terms(own.designs, own.columns, own.layout.n_weights, own.expected_curvature)
    groups, lost = np.arange(part.groups.start, part.groups.stop), own.lost_information()[:, columns]
    of_nodes = InformationTerms(lost, -np.ones(len(lost)), groups.repeat(own.share.shape[1]))
    return InformationTerms.joined([of_rows._replace(units=groups[part.member[of_rows.units]]), of_nodes])
