"""Linear terms that have more columns than the fit has weights. docs/wide-tables.md gives the equations.

A column is in one of three states. It is *kept*, with a weight of its own. It is *dropped*, since ARD pruned
it. Or it is *pooled* with the others that have a stated prior: the rows inform at most as many combinations
of those as there are rows, and every other combination keeps its prior.
"""

from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from semireg.data.table import Table
from semireg.inference.regression import Block
from semireg.terms.base import Columns, Description, Relevance
from semireg.terms.linear import Linear
from semireg.util.arrays import Array
from semireg.util.records import has_shape, require


class WideLinear(Linear, tag="term.wide_linear"):
    """``scaling`` has fewer columns than rows. The weights are those of ``kept``, the seen, and the unseen.

    A pooled column has its prior's SD in ``prior_sds``, and any other a zero. In units of those SDs, the
    ``seen`` weights are coordinates in the span of the training rows, with the ``prior_means``. The unseen
    ones are coordinates outside it. If that space has more dimensions than there are unseen weights, they
    span a random part of it, and a row is stretched to the length that it has in the whole. Each variance is
    then exact, and only covariances have sampling error.

    ``dropped`` names the pruned terms, from the most to the least promising.
    """

    kept: Linear
    prior_sds: Array
    prior_means: Array
    dropped: tuple[str, ...]

    def validate(self) -> None:
        size = len(self.names)
        require(has_shape(self.scaling, size, self.width) and self.unseen.start <= self.width, "weights")
        require(len(set(self.names)) == size and set(self.kept.names) <= set(self.names), "names")
        require(set(self.dropped) <= self.columns_by_term.keys(), "names")
        vectors = (self.shift, self.means, self.spread, self.prior_sds)
        require(all(has_shape(array, size) for array in vectors), "weights")
        require(has_shape(self.prior_means, len(self.prior_means)), "weights")

    @property
    def individual(self) -> Linear:
        return self.kept

    def with_blocks(self, blocks: tuple[Block, ...]) -> Self:
        count = np.searchsorted(np.cumsum([block.size for block in blocks]), self.seen.start, "right")
        return replace(self, blocks=blocks, kept=self.kept.with_blocks(blocks[:count]))

    @property
    def seen(self) -> slice:
        return slice(len(self.kept.names), len(self.kept.names) + len(self.prior_means))

    @property
    def unseen(self) -> slice:
        return slice(self.seen.stop, self.scaling.shape[1])

    @cached_property
    def _axes(self) -> Array:
        """The orthonormal directions of the seen weights, (pooled columns, seen)."""
        pooled = self.prior_sds > 0
        return self.scaling[pooled, self.seen] / self.prior_sds[pooled, None]

    def _stretched(self, values: Array, lengths: Array) -> Array:
        """With each row's unseen part brought to its length, in place."""
        unseen = values[:, self.unseen]
        unseen *= (lengths / np.linalg.norm(unseen, axis=1).clip(1e-300))[:, None]
        return values

    def _internal(self, centred: Array) -> Array:
        values, pooled = centred @ self.scaling, self.prior_sds > 0
        outside = centred[:, pooled] * self.prior_sds[pooled] - values[:, self.seen] @ self._axes.T
        return self._stretched(values, np.linalg.norm(outside, axis=1))

    def columns(self, table: Table) -> Columns:
        return Columns(self._internal(self.raw(table) - self.shift))

    @cached_property
    def to_user(self) -> Array:
        lengths, pooled = np.zeros(len(self.names)), self.prior_sds > 0
        lengths[pooled] = self.prior_sds[pooled] * np.sqrt((1 - (self._axes**2).sum(1)).clip(0))
        rows = self.scaling.copy()
        rows[self.constant] -= self.shift @ self.scaling
        return self._stretched(rows, lengths)

    @property
    def is_screened(self) -> bool:
        return bool(self.dropped)

    @property
    def disclosures(self) -> tuple[str, ...]:
        if self.unseen.start == self.unseen.stop:
            return ()
        return ("with more coefficients than rows, it shows which rows it was fitted on, and their outcomes",)

    def describe(self, gamma: Array) -> list[Description]:
        rows, pooled = self.kept.describe(gamma[: len(self.kept.blocks)]), np.count_nonzero(self.prior_sds)
        if pooled:
            kind = (
                f"linear terms under the stated prior; the rows inform {len(self.prior_means):,} combinations"
            )
            rows.append(Description(f"{pooled:,} more columns", kind))
        if self.dropped:
            rows.append(Description(f"{len(self.dropped):,} more terms", "pruned; see relevance()"))
        return rows

    def relevance(self, gamma: Array, sds: Array) -> dict[str, Relevance]:
        own = slice(len(self.kept.blocks))
        return self.kept.relevance(gamma[own], sds[own]) | dict.fromkeys(self.dropped, Relevance(np.inf, 0.0))
