"""How unlike the training rows a row's numeric predictors are, from their moments alone."""

import numpy as np

from semireg.data.schema import Variable
from semireg.data.table import Table
from semireg.inference.regression import MAX_COLUMNS
from semireg.inference.sampling import matrix_power
from semireg.util.arrays import Array
from semireg.util.records import Record, has_shape, require

FLAGGED = 0.005  # the share of ordinary rows
FAR = 8.0  # this many SDs out in one column is always flagged
_NEAREST_FLAG = 3.0  # a Mahalanobis distance; nothing nearer is flagged
_MOST_ROWS = 50_000
_OVERFIT = 4  # a new row's squared z-scores have a mean of about 1 + 4 / rows, and a training row's of 1
_RIDGE = 1e-3  # on the correlations, which may be singular


class TableProfile(Record, tag="table_profile"):
    """Scores above 1 are flagged. ``whitening`` is scaled so that 1 is a rare Mahalanobis distance.

    For a table with more columns than rows it is a vector, and correlations are left out.
    """

    names: tuple[str, ...]
    means: Array
    sds: Array
    whitening: Array

    @classmethod
    def learn(cls, table: Table, variables: tuple[Variable, ...]) -> TableProfile:
        sample = table.take(slice(None, None, 1 + table.size // _MOST_ROWS))
        numeric = (v.name for v in variables if v.kind == "number")
        # The rarer value of a two-valued column is not unusual, however rare.
        names = tuple(n for n in numeric if ((x := sample.raw(n)) != x.min()).sum() > (x == x.max()).sum())
        values = _matrix(sample, names)
        count, means = len(values), values.mean(0)
        sds = np.sqrt(sample.average((values - sample.average(values)) ** 2))  # weighted, for per="sd"
        values = (values - means) / sds
        if len(names) >= min(count, MAX_COLUMNS):  # too many for their correlations to be learnt
            whitening, held_out = np.ones(len(names)), (values**2).sum(1) * (1 + _OVERFIT / count)
        else:
            whitening = matrix_power(values.T @ values / count + _RIDGE * np.eye(len(names)), -0.5)
            square = ((values @ whitening) ** 2).sum(1)
            held_out = count * square / (count - 1 - square).clip(1e-9)  # each row's distance from the others
        cut = np.sqrt(np.quantile(held_out, 1 - FLAGGED, method="higher"))
        return cls(names, means, sds, whitening / max(cut, _NEAREST_FLAG))

    def validate(self) -> None:
        count = len(self.names)
        moments = has_shape(self.means, count) and has_shape(self.sds, count)
        require(moments and has_shape(self.whitening, *[count] * min(self.whitening.ndim or 1, 2)), "moments")

    def score(self, table: Table) -> Array:
        values = (_matrix(table, self.names) - self.means) / self.sds
        whitened = values @ self.whitening if self.whitening.ndim == 2 else values * self.whitening
        return np.maximum(
            np.sqrt(np.einsum("ij,ij->i", whitened, whitened)), np.abs(values).max(1, initial=0) / FAR
        )


def _matrix(table: Table, names: tuple[str, ...]) -> Array:
    return np.array([table.raw(name) for name in names]).reshape(len(names), table.size).T
