"""What each predictor held in fitting, so that new data are read the same way."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from semireg import cells
from semireg.errors import SemiregError, listing, suggestion
from semireg.records import record
from semireg.source import Source
from semireg.table import Levels, Table, Values, is_missing, which_rows


@record
class Variable:
    """A predictor column: "number", "level" or "image".

    ``typical`` is the mean, or the code of the most frequent level; ``fill`` stands in for missing values.
    """

    name: str
    kind: str
    levels: tuple[str, ...] = ()
    typical: float = 0.0
    low: float = 0.0
    high: float = 0.0
    fill: float | None = None

    @classmethod
    def learn(cls, name: str, values: Values, impute: bool) -> "Variable":
        if isinstance(values, Levels):
            mode = float(values.counts().argmax())
            return cls(name, "level", values.names, mode, fill=mode if impute else None)
        if values.dtype == object:
            return cls(name, "image")
        seen = values[~np.isnan(values)] if impute else values
        median = float(np.median(seen)) if impute else None
        return cls(name, "number", (), float(seen.mean()), float(seen.min()), float(seen.max()), median)

    def read(self, column: pd.Series) -> Values:
        if self.kind == "image":
            return cells.to_images(column)
        if self.kind == "number":
            return self.filled(cells.to_numbers(self.name, column))
        return self.filled(conform(self.name, cells.to_levels(self.name, column), self.levels, column.index))

    def filled(self, values: Values) -> Values:
        if self.fill is None:
            return values
        if isinstance(values, Levels):
            return replace(values, codes=np.where(values.codes < 0, int(self.fill), values.codes))
        return np.where(is_missing(values), self.fill, values)


def read_new(variables: tuple[Variable, ...], data: Any) -> Table:
    """Every row of ``data``, incomplete ones included."""
    images = [variable.name for variable in variables if variable.kind == "image"]
    columns, index = Source(data).select([variable.name for variable in variables], images)
    return Table({variable.name: variable.read(columns[variable.name]) for variable in variables}, index)


def read_columns(source: Source, roles: Mapping[str, str]) -> Table:
    """Read each column as its role asks: "value", "outcome", "level", "group" or "image"."""
    columns, index = source.select(roles, [name for name, role in roles.items() if role == "image"])
    return Table({name: _read(name, columns[name], role) for name, role in roles.items()}, index)


def _read(name: str, column: pd.Series, role: str) -> Values:
    if role == "image":
        return cells.to_images(column)
    values = cells.to_values(name, column) if role in ("value", "outcome") else cells.to_levels(name, column)
    if isinstance(values, Levels) and role in ("value", "group"):
        remedy = f"write C({name})" if role == "value" else "number them"
        cells.refuse_case_variants(name, values, remedy)
    return values


def match(levels: Levels, known: tuple[str, ...]) -> list[int]:
    """Each level's place among the ``known`` ones, or -1. The same number matches in any spelling."""
    if levels.names == known:
        return list(range(len(known)))
    place: dict[Any, int] = {text: code for code, text in enumerate(known)}
    if all(text in place for text in levels.names):
        return [place[text] for text in levels.names]
    truths = {"false": 0.0, "true": 1.0}

    def value(text: str) -> float:
        found = truths.get(text.lower(), cells.number(text))
        return found if abs(found) < 2**53 else np.nan

    values = [value(text) for text in known]
    if not np.isnan(values).any() and len(set(values)) == len(values):
        place |= {found: code for code, found in enumerate(values)}
    return [place.get(text, place.get(value(text), -1)) for text in levels.names]


def conform(name: str, levels: Levels, known: tuple[str, ...], index: pd.Index) -> Levels:
    """Recode ``levels`` to the ``known`` ones; any other is an error."""
    result = levels.recode(match(levels, known), known)
    unseen = (result.codes < 0) & (levels.codes >= 0)
    if unseen.any():
        names = levels[unseen].in_use().names
        hint = suggestion(names[0], known)
        raise SemiregError(
            f"column {name!r} has the value {listing(map(repr, names))} ({which_rows(index, unseen)}), which the "
            f"model was not fitted on. Known values: {listing(known, 20)}."
            + (f" {hint}" if "?" in hint else "")
        )
    return result
