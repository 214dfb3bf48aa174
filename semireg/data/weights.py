"""The two kinds of weights: frequencies, and inverse probabilities of being sampled."""

from dataclasses import replace

import numpy as np

from semireg.data.cells import numbers_in
from semireg.data.schema import read_columns
from semireg.data.source import Source
from semireg.data.table import Table, which_rows
from semireg.errors import SemiregError
from semireg.util.arrays import Array
from semireg.util.records import Record

MOST_COPIES = 5_000_000  # of rows, where each observation must have its own
_ROUNDING = 1e-8


class Weighting(Record, tag="weighting"):
    """The ``column`` of ``weights=``, or of ``sampling_weights=`` if ``sampled``."""

    column: str
    sampled: bool

    @classmethod
    def of(cls, weights: object, sampling_weights: object) -> Weighting | None:
        if weights is not None and sampling_weights is not None:
            raise SemiregError("give weights= or sampling_weights=, not both.")
        column = sampling_weights if weights is None else weights
        if column is None:
            return None
        if not isinstance(column, str):
            raise SemiregError(f"weights must be the name of a column, not {type(column).__name__}.")
        return cls(column, weights is None)

    def read(self, table: Table) -> Array:
        """Checked; NaN where missing."""
        values = numbers_in(table, self.column)
        if (bad := values < 0).any():
            raise SemiregError(f"the weight {self.column!r} is negative in {which_rows(table.index, bad)}.")
        if self.sampled:
            return values
        if (bad := np.abs(values - values.round()) > _ROUNDING).any():
            raise SemiregError(
                f"weights= counts the observations in a row, but {self.column!r} has the fraction "
                f"{values[bad][0]:g} ({which_rows(table.index, bad)}). For inverse probabilities, pass "
                f"sampling_weights={self.column!r}."
            )
        return values.round()

    def found_in(self, source: Source) -> Array | None:
        """The weights of new rows, if they have this column."""
        if self.column not in source.names:
            return None
        return self.read(read_columns(source, {self.column: "value"}))

    def applied_to(self, table: Table) -> Table:
        """Sampling weights are scaled to sum to Kish's effective size, on which priors and penalties act."""
        weights = self.read(table)
        if not weights.any():
            raise SemiregError(f"the weight {self.column!r} is zero in every row used.")
        if self.sampled:
            weights = weights / weights.max()
            weights *= weights.sum() / (weights @ weights)
        return replace(table, weights=weights, sampled=self.sampled)


def repeated(values: Array, frequencies: Array) -> Array:
    """Each value as often as its frequency says; past ``MOST_COPIES`` in all, in proportion to that."""
    share = min(MOST_COPIES / frequencies.sum(), 1)
    counts = np.diff((frequencies.cumsum() * share).round(), prepend=0).clip(1)
    return values.repeat(counts.astype(np.intp), axis=0)


def copies(counts: Array) -> Array:
    """Each row's place, once for each of its observations."""
    if counts.sum() > MOST_COPIES:
        raise SemiregError(
            f"scores and splits take each observation on its own, up to {MOST_COPIES:,}, and these rows "
            f"stand for {counts.sum():,.0f}. Use a sample of them."
        )
    return np.arange(len(counts)).repeat(counts.round().astype(np.intp))
