"""The rows' groups, and the columns whose coefficients vary between them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from semireg.inference.multilevel.covariance import Covariance
from semireg.util.arrays import Array, Rows


@dataclass(frozen=True)
class Grouping:
    """Row ``i`` adds ``values[i, c] * effects[c, codes[i]]`` to the linear predictor ``predictors[c]``.

    Flattened, the effects run over the groups within each column.
    """

    codes: Array
    values: Array
    predictors: Array
    covariance: Covariance

    @classmethod
    def none(cls, rows: int) -> Self:
        """Each row is a group, and has no effects."""
        return cls(np.arange(rows), np.empty((rows, 0)), np.empty(0, int), Covariance(()))

    @property
    def count(self) -> int:
        return int(self.codes.max()) + 1

    @property
    def dimension(self) -> int:
        return self.covariance.dimension

    @property
    def size(self) -> int:
        """The number of effects."""
        return self.dimension * self.count

    @property
    def places(self) -> Array:
        """Of each row's effects among the flattened ones, shaped as ``values``."""
        return self.codes[:, None] + self.count * np.arange(self.dimension)

    def take(self, rows: Rows) -> Self:
        """Groups that have none of these rows are dropped."""
        codes = np.unique(self.codes[rows], return_inverse=True)[1]
        return replace(self, codes=codes, values=self.values[rows])

    def matrix(self, n_predictors: int) -> csr_array:
        """It turns the flattened effects into the flattened link scale, (predictors, rows)."""
        rows = len(self.codes)
        link_places = self.predictors * rows + np.arange(rows)[:, None]
        return sparse(self.values, link_places, self.places, (n_predictors * rows, self.size))


def sparse(values: Array, rows: Array, columns: Array, shape: tuple[int, int]) -> csr_array:
    """The three arrays are broadcast together, and values in one cell are summed."""
    values, rows, columns = (array.ravel() for array in np.broadcast_arrays(values, rows, columns))
    return csr_array((values, (rows, columns)), shape)


def nested(fine: Array, coarse: Array) -> bool:
    """Whether each fine group lies within one coarse group."""
    owner = np.empty(fine.max() + 1, int)
    owner[fine] = coarse
    return bool((owner[fine] == coarse).all())
