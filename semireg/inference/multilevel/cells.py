"""The derivatives of some groups' integrals by the effects of other groupings.

A cell is one such effect within one of quadrature's groups, as a rater's within a patient.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from semireg.inference.multilevel import stacks
from semireg.inference.multilevel.block_matrix import BlockInverse, BlockPattern
from semireg.inference.multilevel.grouping import Grouping, sparse
from semireg.inference.multilevel.nodes import Derivatives, Part
from semireg.util.arrays import Array

_STEP = 1e-3  # of a second difference, in SDs of the link scale
_LEAST_PIVOT = 1e-12  # as a share of the largest variance; a row's covariance may be singular


@dataclass(frozen=True)
class Cells:
    """``places`` and ``values`` are each row's effects and columns, (effects, rows), for ``predictors``.

    Each cell has a ``group`` and an ``effect``. ``from_rows`` sums the flattened link scale into cells, and
    ``to_effects`` sums the cells into effects.
    """

    places: Array
    values: Array
    predictors: Array
    group: Array
    effect: Array
    from_rows: csr_array
    to_effects: csr_array

    @classmethod
    def of(cls, part: Part, others: Sequence[Grouping], effect_places: Sequence[Array]) -> Self:
        """``effect_places`` are those of each grouping's effects, (effects, groups)."""
        each = zip(others, effect_places, strict=True)
        places = np.vstack([own[:, grouping.codes[part.rows]] for grouping, own in each])
        values = np.vstack([grouping.values[part.rows].T for grouping in others])
        predictors, size = np.concatenate([g.predictors for g in others]), sum(g.size for g in effect_places)
        keys, cell = np.unique(part.member * size + places, return_inverse=True)
        (group, effect), rows = np.divmod(keys, size), len(part.member)
        link_places = predictors[:, None] * rows + np.arange(rows)
        from_rows = sparse(values, cell, link_places, (len(keys), part.n_predictors * rows))
        to_effects = sparse(np.ones(1), effect, np.arange(len(keys)), (size, len(keys)))
        return cls(places, values, predictors, group, effect, from_rows, to_effects)

    def _summed(self, by_rows: Array) -> Array:
        return self.from_rows @ by_rows.reshape(self.from_rows.shape[1], *by_rows.shape[2:])

    def by_effects(self, by_rows: Array) -> Array:
        """(predictors, rows, ...) to (effects, ...)."""
        return self.to_effects @ self._summed(by_rows)

    def _deviations(self, own: Derivatives) -> Array:
        """Each cell's score at each node, less its mean."""
        scores = self._summed(own.slopes * own.part.weights[:, None])
        return scores - np.einsum("cn,cn->c", scores, own.share[self.group])[:, None]

    def _pairs(self) -> tuple[Array, Array, Array]:
        """All pairs of cells in one group, in the order of the first, and where each first one starts."""
        sizes = np.bincount(self.group)
        partners, first_partner = sizes[self.group], (sizes.cumsum() - sizes)[self.group]
        starts = np.append(0, partners.cumsum())
        first = np.arange(len(self.group)).repeat(partners)
        return first, np.arange(starts[-1]) + (first_partner - starts[:-1])[first], starts

    def add_information(self, own: Derivatives, of_rows: Array, pattern: BlockPattern, flat: Array) -> Array:
        """Add the information among the effects to ``flat``, and return that between them and the parameters.

        ``of_rows`` is the second of ``own.information()``.
        """
        curvature = own.expected_curvature[self.predictors[:, None], self.predictors]
        pattern.add(flat, self.places[:, None], self.places, curvature * self.values[:, None] * self.values)
        cross = self._summed(of_rows)
        if own.part.grouping.dimension:
            roots, (first, second, _) = self._deviations(own) * np.sqrt(own.share)[self.group], self._pairs()
            lost = np.einsum("pn,pn->p", roots.take(first, 0), roots.take(second, 0))
            pattern.add(flat, self.effect[first], self.effect[second], -lost)
            cross -= (roots[:, None] @ own.deviations[self.group])[:, 0]
        return self.to_effects @ cross

    def link(self, own: Derivatives, groups: int) -> tuple[Array, Array, Array]:
        """How quadrature's spherical effects move with the others: the values, rows and columns."""
        roots = self._deviations(own) * np.sqrt(own.share)[self.group]
        values = np.einsum("icn,cn->ic", own.effect_deviations[:, self.group], roots)
        rows = groups * np.arange(len(values))[:, None] + own.part.groups.start + self.group
        return values.ravel(), rows.ravel(), np.tile(self.effect, len(values))

    def volume_slopes(self, own: Derivatives, covariance: BlockInverse) -> tuple[Array, Array]:
        """The slopes of ``-tr(covariance @ information) / 2`` by the rows' link scale, and by the parameters.

        The trace is the mean over the nodes of ``t = tr(A C) - d'Ad``, with ``A`` the covariance, ``C`` the
        curvature and ``d`` the scores' deviation. Its slope is that of ``t``, plus the covariance of ``t``
        with the scores. The first needs third derivatives, which are second differences of the slopes.
        """
        part, eta, (first, second, starts) = own.part, own.nodes.eta, self._pairs()
        loadings = (self.predictors == np.arange(part.n_predictors)[:, None])[..., None] * self.values
        among = covariance.at(self.places[:, None], self.places)
        of_rows = stacks.times(stacks.times(loadings, among), stacks.transposed(loadings))
        deviations = self._deviations(own)
        moves = (
            csr_array((covariance.at(self.effect[first], self.effect[second]), second, starts)) @ deviations
        )
        trace = part.total @ np.einsum("jkr,jkrn->rn", of_rows, own.curvature)
        np.subtract.at(trace, self.group, deviations * moves)
        trace = own.share * (trace - np.einsum("gn,gn->g", trace, own.share)[:, None])

        # The weights of the differences sum to zero, so the middle point takes what the others add.
        count = part.n_predictors
        middle = count * own.row_shares / _STEP**2 + trace[part.member] * part.weights[:, None] / 2
        by_rows, by_aux = (-total for total in own.totals(own.nodes.found, middle))
        shifted = eta + _STEP**2 / count * (self.from_rows.T @ moves).reshape(eta.shape)
        for axis in stacks.transposed(stacks.cholesky(of_rows, least_pivot=_LEAST_PIVOT * of_rows.max())):
            for step in (_STEP, -_STEP):
                found = part.log_likelihood(shifted + step * axis[..., None, None], own.nodes.aux)
                more_rows, more_aux = own.totals(found, own.row_shares / (2 * _STEP**2))
                by_rows, by_aux = by_rows + more_rows, by_aux + more_aux
        by_parameters = own.by_parameters(by_rows)
        by_parameters[own.layout.aux] = by_aux
        by_parameters[own.span] = -np.tensordot(trace, own.scores[..., own.span], 2) / 2
        return by_rows, by_parameters
