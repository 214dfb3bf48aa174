"""The likelihood of grouped rows, with each group's effects integrated out by adaptive quadrature.

With rare events and small groups, Laplace's method gets the effects' SD wrong, and quadrature does not.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import NamedTuple, Self

import numpy as np

from semireg.inference.likelihood import (
    TILE,
    IndependentUnits,
    InformationTerms,
    QuadraticApproximation,
    curvature_terms,
)
from semireg.inference.multilevel import stacks
from semireg.inference.multilevel.grouping import Grouping
from semireg.inference.multilevel.moments import Effects, Moments, Normals
from semireg.inference.multilevel.nodes import Derivatives, Nodes, Part
from semireg.inference.quadrature import product_rule
from semireg.util.arrays import Array, chunks

MOST_EFFECTS = 4  # in a group; with more, even three nodes for each are too many
_MOST_NODES, _MOST_NODES_AN_EFFECT, _EXACT_IF_NORMAL = 405, 45, 3
# An axis's nodes, as a polynomial in the SD that it gives the link scale. Fixed nodes need fewer, since
# their gradient is the exact derivative of their value, and a stand-in corrects both.
_ADAPTIVE_NODES, _FIXED_NODES = (5.0, 6.0, 6.0), (2.0, 3.0, 3.0)
# Under many draws, up to so many groups need fewer too, since their errors add up to little.
_FEW_GROUPS, _NODES_IF_FEW = 200, (2.6, 3.0, 5.0)
_USUAL_NODES = 7  # for each effect, by which the work is divided into parts
_MOST_STEPS = 100
# Tolerances for the effects' mode, as squared distances in their SDs. Many draws average their errors out.
_ROUGH_MODE, _EXACT_MODE = 1e-2, 1e-9
_LONGEST_STEP = 1.0  # on the link scale; longer steps can cycle on a logistic curve
_FEWEST_ROWS, _USUAL_DRAWS = 32, 128  # worked on at a time


class Guide(NamedTuple):
    """Where the effects lie near the mode, which spares most of the search under each draw.

    Where ``is_steady``, a group's spherical effects move so little between draws that its nodes stay fixed.
    """

    moments: Moments
    is_steady: Array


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
        return sum(nodes.eta.size for _, nodes in self._integrate(self.guide.moments.point[None]))

    @property
    def groupings(self) -> tuple[Grouping, ...]:
        return (self.grouping,) if self.grouping.dimension else ()

    @property
    def span(self) -> slice:
        """The place of the grouping's covariance among the parameters."""
        start = self.layout.covariance.start
        return slice(start, start + self.grouping.covariance.n_parameters)

    @property
    def _usual_nodes(self) -> int:
        each = _EXACT_IF_NORMAL if self.family.least_squares else _USUAL_NODES
        steady = self.guide is not None and self.guide.is_steady.all()
        return int(min((each - 3 * steady or each) ** self.grouping.dimension, _MOST_NODES))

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

    def _integrate(self, theta: Array) -> Iterator[tuple[slice, Nodes]]:
        """Each part under some of the draws at a time."""
        factor = self.grouping.covariance.factor(theta[:, self.span].T)
        weights, aux = (
            np.ascontiguousarray(theta[:, own].T) for own in (self.layout.weights, self.layout.aux)
        )
        for part in self._parts(len(theta)):
            designs = zip(self._designs(part), self.predictor_columns, strict=True)
            pairs, offset = [(x, weights[own]) for x, own in designs], self.offset[..., part.rows, None]
            for draws in chunks(len(theta), 4 * TILE // (len(part.member) * self._usual_nodes)):
                base = np.stack([x @ own[:, draws] for x, own in pairs]) + offset
                yield draws, self._nodes(part, theta[draws], base, aux[:, draws], factor[..., draws])

    def _nodes(self, part: Part, theta: Array, base: Array, aux: Array, factor: Array) -> Nodes:
        guide, rule = self.guide, _ADAPTIVE_NODES
        if guide is None:
            centre, root = self._find_modes(part, base, aux, factor, self.modes[:, part.groups, None])
            if len(theta) == 1 and np.isfinite(centre).all():
                self.modes[:, part.groups] = centre[..., 0]
            spread = stacks.times(factor[:, :, None], root)
        elif guide.is_steady[part.groups].all():
            centre, root = (
                guide.moments.mean[:, part.groups, None],
                guide.moments.root[:, :, part.groups, None],
            )
            spread, rule = stacks.times(guide.moments.factor, root), _FIXED_NODES
        else:
            rule = _NODES_IF_FEW if self.factors.sum() <= _FEW_GROUPS else rule
            start = guide.moments.given(theta, factor, part.groups).mean
            centre, root = self._find_modes(part, base, aux, factor, start)
            spread = stacks.times(factor[:, :, None], root)
        points, weights = product_rule(self._node_counts(part, spread, rule))
        spherical = centre[:, :, None] + stacks.apply(root[:, :, :, None], points[:, None, :, None])
        eta = part.link(stacks.apply(factor[:, :, None, None], spherical))
        eta += base[:, :, None]
        aux = np.tile(aux, len(weights))
        found = part.log_likelihood(eta, aux)
        joint = (part.total @ found.value).reshape(part.count, len(weights), -1)
        joint += (np.log(weights) + (points**2).sum(0) / 2)[:, None] - (spherical**2).sum(0) / 2
        peak = joint.max(1)
        share = np.exp(joint - peak[:, None])
        mass = share.sum(1)
        share /= mass[:, None]
        return Nodes(
            part, peak + np.log(mass) + stacks.log_determinant(root), spherical, share, eta, aux, found
        )

    def _node_counts(self, part: Part, spread: Array, rule: tuple[float, ...]) -> tuple[int, ...]:
        """An integrand is as far from normal as it is wide on the link scale. ``spread`` is its root."""
        if self.family.least_squares or not len(spread):
            return (_EXACT_IF_NORMAL,) * len(spread)
        variances = (spread * stacks.times(part.mean_squares, spread)).sum(0)
        widths = np.nan_to_num((variances**2).mean((1, 2)) ** 0.25)
        wanted = np.polynomial.polynomial.polyval(widths, rule).clip(max=_MOST_NODES_AN_EFFECT)
        counts = (2 * np.ceil((wanted - 1) / 2) + 1).astype(int).tolist()
        while prod(counts) > _MOST_NODES:
            counts[np.argmax(counts)] -= 2
        return tuple(counts)

    def _find_modes(self, part: Part, base: Array, aux: Array, factor: Array, start: Array) -> Normals:
        """By Newton's method, in every group under every draw."""
        mode, factor = np.broadcast_to(start, (*start.shape[:2], base.shape[-1])), factor[:, :, None]
        if not len(mode):
            return Normals(mode, mode[None][:0])
        tolerance = _EXACT_MODE if self.guide is None else _ROUGH_MODE
        for _ in range(_MOST_STEPS):
            eta = base + part.link(stacks.apply(factor, mode))
            root = stacks.posterior_root(part.precision(part.curvature(eta, aux)), factor)
            slope = stacks.apply(stacks.transposed(factor), part.score(part.log_likelihood(eta, aux).by_eta))
            slope -= mode
            step = stacks.solve(root, slope)
            if self.family.least_squares:
                return Normals(mode + step, root)
            length = (np.abs(stacks.apply(factor, step)) * part.largest_values).sum(0)
            mode = mode + step / (length / _LONGEST_STEP).clip(1)
            if not ((step * slope).sum(0) > tolerance).any():
                break
        return Normals(mode, root)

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
        for draws, nodes in self._integrate(theta):
            result[nodes.part.groups, draws] = nodes.value
        return result * self.factors[:, None]

    def values(self, theta: Array) -> Array:
        result = np.zeros(len(theta))
        for draws, nodes in self._integrate(theta):
            result[draws] += self.factors[nodes.part.groups] @ nodes.value
        return result

    def derivatives(self, point: Array) -> Iterator[Derivatives]:
        """Of each part."""
        slopes = self.grouping.covariance.spherical_slopes(point[self.span])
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
        value, gradient, information = 0.0, np.zeros(len(point)), np.zeros((len(point),) * 2)
        squares: Array | float = 0.0
        for own in self.derivatives(point):
            value += own.factors @ own.nodes.value[:, 0]
            gradient += own.factors @ own.group_scores
            information += own.information(with_aux)[0]
            squares = squares + own.squares
        span, covariance = self.span, self.grouping.covariance
        information[span, span] += covariance.information(
            point[span], np.asarray(squares), self.factors.sum()
        )
        return QuadraticApproximation(float(value), gradient, information)

    def information_terms(self, point: Array) -> InformationTerms:
        return InformationTerms.joined([information_terms(own) for own in self.derivatives(point)])

    def moments(self, point: Array, each: Iterator[Derivatives] | None = None) -> Moments:
        """Of the effects, from ``each`` part's derivatives at ``point``."""
        means, covariances, slopes = [], [], []
        for own in each or self.derivatives(point):
            means.append(own.mean)
            covariances.append(np.einsum("ign,jgn->ijg", own.effect_deviations, own.effect_deviations))
            slopes.append((own.effect_deviations.swapaxes(0, 1) @ own.deviations).swapaxes(0, 1))
        factor = self.grouping.covariance.factor(point[self.span])
        arrays = np.hstack(means), np.concatenate(covariances, axis=2), np.hstack(slopes)
        return Moments(point, self.layout.n_weights, factor, *arrays)

    def effects(self, point: Array) -> Effects:
        return Effects(self.moments(point))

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
            guide=self.guide and Guide(self.guide.moments.take(units), self.guide.is_steady[units]),
            partitions={},
        )


def information_terms(own: Derivatives) -> InformationTerms:
    """A term for each row's expected curvature, less one for each node."""
    part, columns = own.part, own.layout.weights
    of_rows = curvature_terms(own.designs, own.columns, own.layout.n_weights, own.expected_curvature)
    groups, lost = np.arange(part.groups.start, part.groups.stop), own.lost_information()[:, columns]
    of_nodes = InformationTerms(lost, -np.ones(len(lost)), groups.repeat(own.share.shape[1]))
    return InformationTerms.joined([of_rows._replace(units=groups[part.member[of_rows.units]]), of_nodes])
