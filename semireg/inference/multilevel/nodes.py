"""Some groups' integrals at their quadrature nodes, and the derivatives that follow from those.

Derivatives are expectations under the nodes: Fisher's identity for the gradient, and Louis's (1982) for the
information. Arrays on the link scale have a leading axis for the linear predictors, also if there is one.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csc_array, csr_array

from semireg.families import Family
from semireg.families.base import LogLikelihood
from semireg.families.response import Response
from semireg.inference.layout import Layout
from semireg.inference.multilevel.grouping import Grouping, sparse
from semireg.util.arrays import Array, Rows

_STEP = 1e-6  # of a forward difference in an auxiliary parameter


@dataclass(frozen=True)
class Part:
    """Whole groups, whose rows lie together. ``grouping`` is that of these rows alone."""

    family: Family
    groups: slice
    rows: slice
    response: Response
    grouping: Grouping

    @classmethod
    def of(cls, family: Family, response: Response, grouping: Grouping, rows: slice) -> Self:
        codes = grouping.codes[rows]
        own = Grouping(codes - codes[0], grouping.values[rows], grouping.predictors, grouping.covariance)
        return cls(family, slice(codes[0], codes[-1] + 1), rows, response.column(rows), own)

    @property
    def member(self) -> Array:
        return self.grouping.codes

    @property
    def count(self) -> int:
        return self.groups.stop - self.groups.start

    @property
    def n_predictors(self) -> int:
        return len(self.family.predictors)

    @cached_property
    def weights(self) -> Array:
        return self.response.weights[:, 0]

    @cached_property
    def _starts(self) -> Array:
        return np.searchsorted(self.member, np.arange(self.count + 1))

    @cached_property
    def total(self) -> csr_array:
        """It sums the weighted rows by group."""
        return csr_array((self.weights, np.arange(len(self.member)), self._starts))

    @cached_property
    def _matrix(self) -> csr_array:
        return self.grouping.matrix(self.n_predictors)

    @cached_property
    def _weighted_transpose(self) -> csc_array:
        matrix, weights = self._matrix, np.tile(self.weights, self.n_predictors)
        values = matrix.data * weights.repeat(np.diff(matrix.indptr))
        return csc_array((values, matrix.indices, matrix.indptr), matrix.shape[::-1])

    @cached_property
    def _squares(self) -> csr_array:
        own, rows, size = self.grouping, len(self.member), self.grouping.dimension
        products = own.values.T[:, None] * own.values.T * self.weights
        pairs = np.arange(size**2).reshape(size, size, 1)
        predictors = (own.predictors[:, None] * self.n_predictors + own.predictors)[..., None]
        shape = size**2 * self.count, self.n_predictors**2 * rows
        return sparse(products, pairs * self.count + self.member, predictors * rows + np.arange(rows), shape)

    @cached_property
    def largest_values(self) -> Array:
        """Of each column in each group, without sign: (effects, groups, 1)."""
        return np.maximum.reduceat(np.abs(self.grouping.values), self._starts[:-1]).T[..., None]

    @cached_property
    def mean_squares(self) -> Array:
        """Over each group's rows, of the columns that add to one predictor: (effects, effects, groups, 1)."""
        same = np.eye(self.n_predictors)[..., None, None] * np.ones((len(self.member), 1))
        return self.precision(same) / self.total.sum(1).clip(1e-300)[:, None]

    def link(self, effects: Array) -> Array:
        """(effects, groups, ...) to (predictors, rows, ...)."""
        found = self._matrix @ effects.reshape(self._matrix.shape[1], np.prod(effects.shape[2:]))
        return found.reshape(self.n_predictors, len(self.member), *effects.shape[2:])

    def score(self, slopes: Array) -> Array:
        """The slopes by the effects, (effects, groups, ...), from those by the link scale."""
        found = self._weighted_transpose @ slopes.reshape(self._matrix.shape[0], -1)
        return found.reshape(self.grouping.dimension, self.count, *slopes.shape[2:])

    def precision(self, curvature: Array) -> Array:
        """(predictors, predictors, rows, draws) to (effects, effects, groups, draws)."""
        found = self._squares @ curvature.reshape(self._squares.shape[1], -1)
        return found.reshape(*[self.grouping.dimension] * 2, self.count, curvature.shape[-1])

    def log_likelihood(self, eta: Array, aux: Array) -> LogLikelihood:
        """For ``eta`` that is (predictors, rows, ...). The slope has that shape too."""
        found = self.family.log_likelihood(self.response, self._for_family(eta), aux)
        return found._replace(by_eta=found.by_eta.reshape(eta.shape))

    def curvature(self, eta: Array, aux: Array) -> Array:
        return self.family.curvature(self.response, self._for_family(eta), aux).reshape(len(eta), *eta.shape)

    def _for_family(self, eta: Array) -> Array:
        flat = eta.reshape(*eta.shape[:2], -1)
        return flat if self.family.multi_predictor else flat[0]


class Nodes(NamedTuple):
    """A part's log integrals ``value``, (groups, draws). The other arrays end in (nodes, draws).

    ``spherical`` are the effects at the nodes, and ``share`` is each node's share of its group's integral.
    """

    part: Part
    value: Array
    spherical: Array
    share: Array
    eta: Array
    aux: Array
    found: LogLikelihood


class PartMoments(NamedTuple):
    """A part's share of the arrays of ``Moments``."""

    mean: Array
    covariance: Array
    slope: Array


@dataclass(frozen=True)
class Derivatives:
    """Of a part's integrals at one point, where each group counts ``factors`` times.

    ``designs`` has the columns of each predictor, and ``columns`` their places. ``spherical_slopes`` are
    those of the covariance's parameters, which lie at ``span``.
    """

    nodes: Nodes
    layout: Layout
    designs: list[Array]
    columns: tuple[Rows, ...]
    spherical_slopes: Array
    span: slice
    factors: Array

    @property
    def part(self) -> Part:
        return self.nodes.part

    @cached_property
    def share(self) -> Array:
        return self.nodes.share[..., 0]

    @cached_property
    def spherical(self) -> Array:
        return self.nodes.spherical[..., 0]

    @cached_property
    def row_shares(self) -> Array:
        """Each row's weight at each node."""
        shares = (self.share * self.factors[:, None])[self.part.member]
        shares *= self.part.weights[:, None]
        return shares

    @cached_property
    def slopes(self) -> Array:
        """(predictors, rows, nodes), unweighted."""
        return self.nodes.found.by_eta[..., 0]

    @cached_property
    def scores(self) -> Array:
        """Each group's gradient if its effects were known to be at a node: (groups, nodes, parameters)."""
        part, layout, (groups, nodes) = self.part, self.layout, self.share.shape
        result = np.zeros((groups, nodes, layout.size))
        places = (part.member[:, None] * nodes + np.arange(nodes)).ravel()
        for own, design, slope in zip(self.columns, self.designs, self.slopes, strict=True):
            by_node = csc_array(
                (slope.ravel(), places, np.arange(0, slope.size + 1, nodes)), (groups * nodes, len(slope))
            )
            found = by_node @ (design * part.weights[:, None])
            result[..., layout.weights][..., own] += found.reshape(groups, nodes, -1)
        for place, slope in enumerate(self.nodes.found.by_aux, layout.aux.start):
            result[..., place] = part.total @ slope
        squares = self.spherical[:, None] * self.spherical
        result[..., self.span] = np.tensordot(squares, self.spherical_slopes, ((0, 1), (1, 2)))
        result[..., self.span] -= np.trace(self.spherical_slopes, axis1=1, axis2=2)
        return result

    @cached_property
    def group_scores(self) -> Array:
        """(groups, parameters), without ``factors``."""
        return (self.share[:, None] @ self.scores)[:, 0]

    @cached_property
    def deviations(self) -> Array:
        """A root of the scores' covariance, which is the information lost by not knowing the effects."""
        found = self.scores - self.group_scores[:, None]
        found *= np.sqrt(self.share)[..., None]
        return found

    @cached_property
    def mean(self) -> Array:
        """Of the spherical effects."""
        return np.einsum("ign,gn->ig", self.spherical, self.share)

    @cached_property
    def effect_deviations(self) -> Array:
        """A root of their covariance: (effects, groups, nodes)."""
        return (self.spherical - self.mean[..., None]) * np.sqrt(self.share)

    @property
    def moments(self) -> PartMoments:
        roots = self.effect_deviations
        slope = (roots.swapaxes(0, 1) @ self.deviations).swapaxes(0, 1)
        return PartMoments(self.mean, np.einsum("ign,jgn->ijg", roots, roots), slope)

    @property
    def squares(self) -> Array:
        """The expected sum of ``outer(v, v)`` over the groups."""
        weighted = self.spherical * (self.share * self.factors[:, None])
        return np.einsum("ign,jgn->ij", weighted, self.spherical)

    @cached_property
    def curvature(self) -> Array:
        """(predictors, predictors, rows, nodes), unweighted."""
        return self.part.curvature(self.nodes.eta, self.nodes.aux)[..., 0]

    @cached_property
    def expected_curvature(self) -> Array:
        return np.einsum("jkrn,rn->jkr", self.curvature, self.row_shares)

    def totals(self, found: LogLikelihood, weights: Array) -> tuple[Array, Array]:
        """The slopes by each row's link scale and by the auxiliary parameters, summed over the nodes."""
        by_aux = np.array([total.sum() for total in found.aux_totals(weights)])
        return np.einsum("krn,rn->kr", found.by_eta[..., 0], weights), by_aux

    @cached_property
    def expected_slopes(self) -> tuple[Array, Array]:
        return self.totals(self.nodes.found, self.row_shares)

    def by_parameters(self, by_rows: Array) -> Array:
        """(predictors, rows, ...) to (parameters, ...), through the columns."""
        result = np.zeros((self.layout.size, *by_rows.shape[2:]))
        for own, design, values in zip(self.columns, self.designs, by_rows, strict=True):
            result[self.layout.weights][own] += design.T @ values
        return result

    def information(self, with_aux: bool = True) -> tuple[Array, Array]:
        """Minus the derivatives of the gradient, and of the rows' slopes: (predictors, rows, parameters).

        The first lacks what the effects would say about their covariance if they were known.
        """
        layout, curvature = self.layout, self.expected_curvature
        of_rows, among_aux = np.zeros((*curvature.shape[1:], layout.size)), np.zeros((layout.n_aux,) * 2)
        for k, (own, design) in enumerate(zip(self.columns, self.designs, strict=True)):
            of_rows[..., layout.weights][..., own] += curvature[:, k, :, None] * design
        for j, step in enumerate(_STEP * np.eye(layout.n_aux if with_aux else 0)):
            moved = self.part.log_likelihood(self.nodes.eta, self.nodes.aux + step[:, None])
            pairs = zip(self.expected_slopes, self.totals(moved, self.row_shares), strict=True)
            of_rows[..., layout.aux.start + j], among_aux[j] = (
                (here - there) / _STEP for here, there in pairs
            )
        result = self.by_parameters(of_rows)
        result[layout.aux, layout.weights] = result[layout.weights, layout.aux].T
        result[layout.aux, layout.aux] = (among_aux + among_aux.T) / 2
        lost = self.lost_information()
        return result - lost.T @ lost, of_rows

    def lost_information(self) -> Array:
        """``deviations`` with the ``factors``, as (groups * nodes, parameters)."""
        return (self.deviations * np.sqrt(self.factors)[:, None, None]).reshape(-1, self.layout.size)
