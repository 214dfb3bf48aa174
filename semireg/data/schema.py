"""What each predictor held in fitting, so that new data are read the same way."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from semireg.data import cells, checks
from semireg.data.markers import refuse_markers
from semireg.data.matching import conform
from semireg.data.ranges import inner_range, outer_range
from semireg.data.source import Data, Source
from semireg.data.table import Levels, Table, Values, is_missing
from semireg.util.arrays import Array
from semireg.util.records import Record, require


class Variable(Record, tag="variable"):
    """A predictor column: "number", "level" or "image".

    ``typical`` is the mean, or the code of the most frequent level. ``fill`` stands in for a missing value
    until it is imputed; a model without an imputer keeps it.
    ``low`` and ``high`` are the inner range, and ``outer`` is the outer one: see ``data.ranges``.
    """

    name: str
    kind: str
    levels: tuple[str, ...] = ()
    typical: float = 0.0
    low: float = 0.0
    high: float = 0.0
    fill: float | None = None
    outer: tuple[float, float] | None = None
    has_lists: bool = False  # of images

    @classmethod
    def learn(cls, name: str, values: Values, impute: bool, discrete: bool, table: Table) -> Variable:
        """``table`` gives the rows' weights."""
        weights, frequencies = table.weights, table.frequencies
        if isinstance(values, Levels):
            mode = float(np.bincount(values.codes + 1, weights)[1:].argmax())
            return cls(name, "level", values.names, mode, fill=mode if impute else None)
        if values.dtype == object:
            return cls(name, "image", has_lists=any(isinstance(cell, tuple) for cell in values))
        known = ~np.isnan(values) if impute else slice(None)
        seen, weights = values[known], None if weights is None else weights[known]
        mean = float(np.average(seen, weights=weights))
        fill = (_commonest(seen, weights) if discrete else mean) if impute else None
        frequencies = None if frequencies is None else frequencies[known]
        inner = inner_range(seen, frequencies)
        return cls(name, "number", (), mean, *inner, fill, outer_range(seen, frequencies, inner))

    def validate(self) -> None:
        if self.kind == "level":
            codes = range(len(self.levels))
            require(self.typical in codes and (self.fill is None or self.fill in codes), "levels")
        else:
            require(self.kind == "number" or (self.kind == "image" and self.fill is None), "columns")

    def read(self, column: pd.Series) -> Values:
        if self.kind == "image":
            return cells.to_images(column)
        return (cells.to_numbers if self.kind == "number" else cells.to_levels)(self.name, column)

    def filled(self, values: Values) -> Values:
        if self.fill is None:
            return values
        if isinstance(values, Levels):
            return replace(values, codes=np.where(values.codes < 0, int(self.fill), values.codes))
        return np.where(is_missing(values), self.fill, values)


def _commonest(values: Array, weights: Array | None) -> float:
    distinct, place = np.unique(values, return_inverse=True)
    return float(distinct[np.bincount(place, weights).argmax()])


def empty_table(variables: tuple[Variable, ...]) -> Table:
    """These columns, with no rows."""
    empty = {"number": np.empty(0), "image": np.empty(0, object)}
    columns = {v.name: empty.get(v.kind, Levels(np.empty(0, int), v.levels)) for v in variables}
    return Table(columns, pd.RangeIndex(0))


def read_new(variables: tuple[Variable, ...], data: Data) -> Table:
    """Every row of ``data``, incomplete ones included."""
    images = [variable.name for variable in variables if variable.kind == "image"]
    lists = [variable.name for variable in variables if variable.has_lists]
    columns, index = Source(data).select([variable.name for variable in variables], images, lists)
    found = {variable.name: variable.read(columns[variable.name]) for variable in variables}
    # Fitting never saw the levels of the rows that it dropped, and those rows get no prediction anyway.
    incomplete = ~Table({v.name: found[v.name] for v in variables if v.fill is None}, index).complete()
    gaps = {v.name: gap for v in variables if v.fill is not None and (gap := is_missing(found[v.name])).any()}
    for variable in variables:
        if isinstance(values := found[variable.name], Levels):
            values = conform(variable.name, values, variable.levels, index, incomplete)
        found[variable.name] = variable.filled(values)
    return Table(found, index, gaps=gaps)


def read_columns(source: Source, roles: Mapping[str, str]) -> Table:
    """Read each column as its role asks.

    A "value" is numbers or levels, and a "discrete" one is also used as levels. An "outcome" is numbers or
    levels in any letter case, and a "response" is one that the family checks. A "level" or "group" is levels
    whatever it holds, and an "image" is left as it is.
    """
    columns, index = source.select(roles, [name for name, role in roles.items() if role == "image"])
    return Table({name: _read(name, columns[name], role) for name, role in roles.items()}, index)


def _read(name: str, column: pd.Series, role: str) -> Values:
    if role == "image":
        return cells.to_images(column)
    if role in ("level", "group"):
        values: Values = cells.to_levels(name, column)
    else:
        values = cells.to_values(name, column, any_text=role == "response")
    if (
        isinstance(values, Levels)
        and role in ("value", "discrete", "group")
        and column.dtype.kind not in "iuf"
    ):
        remedy = "number the groups, as with pd.factorize" if role == "group" else f"write C({name})"
        checks.refuse_case_variants(name, values.names, remedy)
        refuse_markers(name, values, column.index, remedy)
    return values
