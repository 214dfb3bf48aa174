"""Checked rows: numbers as floats, categories as codes, images as they came."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from semireg.errors import listing
from semireg.util.arrays import Array, Rows

_ROWS_SHOWN = 6


@dataclass(frozen=True)
class Levels:
    """A categorical column. ``codes`` index ``names``; -1 is missing."""

    codes: Array
    names: tuple[str, ...]
    ordered: bool = False

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Rows) -> Levels:
        return Levels(self.codes[rows], self.names, self.ordered)

    def cells(self) -> Array:
        """Each row's name; the empty one where it is missing."""
        return np.array([*self.names, ""])[self.codes]

    def counts(self) -> Array:
        return np.bincount(self.codes + 1, minlength=len(self.names) + 1)[1:]

    def rows_with(self, names: Collection[str]) -> Array:
        """Marks the rows that have one of these levels."""
        return np.isin(self.codes, [code for code, name in enumerate(self.names) if name in names])

    def tally(self) -> str:
        """The values with their counts, for a message."""
        return listing(f"{name!r} ({count})" for name, count in zip(self.names, self.counts(), strict=True))

    def recode(self, codes: Iterable[int], names: tuple[str, ...]) -> Levels:
        """Give each level the new code at its place in ``codes``."""
        return Levels(np.array([*codes, -1])[self.codes], names, self.ordered)

    def in_use(self) -> Levels:
        used = self.counts() > 0
        if used.all():
            return self
        return self.recode(np.cumsum(used) - 1, tuple(np.array(self.names, dtype=object)[used]))


type Values = Array | Levels


def is_missing(values: Values) -> Array:
    if isinstance(values, Levels):
        return values.codes < 0
    if values.dtype == object:
        return np.fromiter((cell is None for cell in values), bool, len(values))
    return np.isnan(values)


@dataclass(frozen=True)
class Table:
    """Columns of one length, with the caller's labels for their rows.

    A row counts ``weights`` times. If they are ``sampled``, it is still one observation, and not that many.
    ``gaps`` marks, for each column that has any, the cells that were missing and hold a stand-in.
    ``frequencies`` are a fit's ``weights=`` alone, without any trials of the outcome.
    """

    columns: dict[str, Values]
    index: pd.Index
    weights: Array | None = None
    sampled: bool = False
    gaps: dict[str, Array] = field(default_factory=dict)
    frequencies: Array | None = None

    @property
    def counts(self) -> Array | None:
        """How many observations each row is, unless each is one."""
        return None if self.sampled else self.weights

    @property
    def observations(self) -> int:
        return self.size if self.counts is None else int(self.counts.sum())

    def average(self, values: Array) -> Array:
        """The weighted mean over the rows, which are the first axis."""
        return values.mean(0) if self.weights is None else self.weights @ values / self.weights.sum()

    @property
    def size(self) -> int:
        return len(self.index)

    @property
    def rows(self) -> Array:
        return self.index.to_numpy()

    def raw(self, name: str) -> Array:
        """An image column's cells."""
        return np.asarray(self.columns[name])

    def take(self, rows: Rows) -> Table:
        columns = {name: values[rows] for name, values in self.columns.items()}
        weights = None if self.weights is None else self.weights[rows]
        gaps = {name: own for name, gap in self.gaps.items() if (own := gap[rows]).any()}
        frequencies = None if self.frequencies is None else self.frequencies[rows]
        return Table(columns, self.index[rows], weights, self.sampled, gaps, frequencies)

    def observed(self, name: str) -> Values:
        """A column without its stand-ins."""
        values = self.columns[name]
        if name not in self.gaps:
            return values
        if isinstance(values, Levels):
            return replace(values, codes=np.where(self.gaps[name], -1, values.codes))
        return np.where(self.gaps[name], np.nan, values)

    def has_gap(self) -> Array:
        """Which rows hold a stand-in."""
        return np.logical_or.reduce([np.zeros(self.size, bool), *self.gaps.values()])

    def complete(self) -> Array:
        """Which rows have no missing value."""
        missing = np.zeros(self.size, bool)
        for values in self.columns.values():
            missing |= is_missing(values)
        return ~missing


def which_rows(index: pd.Index, mask: Array) -> str:
    """Name the first few rows that ``mask`` marks."""
    found = np.flatnonzero(mask)
    return ("row " if len(found) == 1 else "rows ") + listing(index[found[: _ROWS_SHOWN + 1]], _ROWS_SHOWN)
