"""Symmetric matrices with dense blocks on the diagonal and a dense border.

The information about random effects has that shape. Nested groups fall into many small blocks, and a
grouping that is crossed with those forms the border. The inverse is needed only where the matrix has entries.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import inv

from semireg.util.arrays import Array, spans


class BlockPattern:
    """Where each entry lies in a flat array. ``labels`` has each variable's block, or -1 for the border."""

    def __init__(self, labels: Array) -> None:
        self.border, inside = np.flatnonzero(labels < 0), np.flatnonzero(labels >= 0)
        sizes = np.bincount(labels[inside])[labels[inside]]
        order = np.lexsort((labels[inside], sizes))
        # Blocks of one size are stacked, as (blocks, size).
        self.members = [inside[order][sizes[order] == size].reshape(-1, size) for size in np.unique(sizes)]
        *self._spans, self._border_span = spans(
            [*(own.size * own.shape[1] for own in self.members), len(labels) * len(self.border)]
        )
        self.size, self.entries = len(labels), self._border_span.stop
        self._in_border, (self._start, self._column) = labels < 0, np.zeros((2, len(labels)), np.intp)
        self._column[self.border] = np.arange(len(self.border))
        for own, span in zip(self.members, self._spans, strict=True):
            self._start[own] = span.start + own.shape[1] * np.arange(own.size).reshape(own.shape)
            self._column[own] = np.arange(own.shape[1])

    def places(self, rows: Array, columns: Array) -> Array:
        """An entry between the border and a block has one place, which its mirror image shares."""
        if not len(self.border):
            return self._start[rows] + self._column[columns]
        mirrored = self._in_border[rows] & ~self._in_border[columns]
        rows, columns = np.where(mirrored, columns, rows), np.where(mirrored, rows, columns)
        in_border = self._border_span.start + rows * len(self.border)
        return np.where(self._in_border[columns], in_border, self._start[rows]) + self._column[columns]

    def add(self, flat: Array, rows: Array, columns: Array, values: Array) -> None:
        """Add a symmetric matrix, of which both triangles are given."""
        rows, columns, values = np.broadcast_arrays(rows, columns, values)
        if len(self.border):
            values = np.where(self._in_border[rows] == self._in_border[columns], values, values / 2)
        np.add.at(flat, self.places(rows, columns).ravel(), values.ravel())

    def split(self, flat: Array) -> tuple[list[Array], Array]:
        """Views of the stacked blocks, and of the border's columns, (variables, border)."""
        each = zip(self.members, self._spans, strict=True)
        blocks = [flat[span].reshape(*own.shape, own.shape[1]) for own, span in each]
        return blocks, flat[self._border_span].reshape(self.size, len(self.border))

    def times(self, blocks: list[Array], right: Array) -> Array:
        """The product with a matrix that has only these blocks. ``right`` is (variables, columns)."""
        result = np.zeros_like(right)
        for own, stacked in zip(self.members, blocks, strict=True):
            result[own] = stacked @ right[own]
        return result


@dataclass(frozen=True)
class BlockInverse:
    """The inverse is that of the ``blocks`` alone, plus ``follow @ corner @ follow.T``."""

    pattern: BlockPattern
    blocks: list[Array]
    follow: Array
    corner: Array

    @classmethod
    def of(cls, pattern: BlockPattern, flat: Array) -> BlockInverse:
        """Raises ``LinAlgError`` unless the matrix is positive definite."""
        blocks, border = pattern.split(flat)
        inverses = [_inverse(stacked) for stacked in blocks]
        follow = -pattern.times(inverses, border)
        follow[pattern.border] = np.eye(len(pattern.border))
        return cls(pattern, inverses, follow, _inverse(follow.T @ border))

    def times(self, right: Array) -> Array:
        columns = right.reshape(len(right), -1)
        through_border = self.follow @ (self.corner @ (self.follow.T @ columns))
        return (self.pattern.times(self.blocks, columns) + through_border).reshape(right.shape)

    @cached_property
    def _roots(self) -> list[Array]:
        return [np.linalg.cholesky(matrix) for matrix in (*self.blocks, self.corner)]

    @property
    def log_determinant(self) -> float:
        return float(2 * sum(np.log(np.linalg.diagonal(root)).sum() for root in self._roots))

    def correlated(self, normals: Array) -> Array:
        """Draws with this covariance, from standard normal ones: (variables, draws)."""
        through_border = self.follow @ (self._roots[-1] @ normals[self.pattern.border])
        return self.pattern.times(self._roots[:-1], normals) + through_border

    @cached_property
    def _flat(self) -> Array:
        flat = np.empty(self.pattern.entries)
        blocks, border = self.pattern.split(flat)
        border[:] = self.follow @ self.corner
        for own, stacked, inverse in zip(self.pattern.members, blocks, self.blocks, strict=True):
            stacked[:] = inverse + border[own] @ self.follow[own].mT if border.size else inverse
        return flat

    def at(self, rows: Array, columns: Array) -> Array:
        """Entries within the pattern."""
        return self._flat[self.pattern.places(rows, columns)]


def _inverse(matrix: Array) -> Array:
    """Scaling to a unit diagonal keeps an SD near zero from passing for ill conditioning."""
    if not (np.isfinite(matrix).all() and (np.linalg.diagonal(matrix) > 0).all()):
        raise np.linalg.LinAlgError("not positive definite")
    scale = np.linalg.diagonal(matrix) ** -0.5
    scale = scale[..., None] * scale[..., None, :]
    return inv(matrix * scale, overwrite_a=True, check_finite=False, assume_a="pos") * scale
