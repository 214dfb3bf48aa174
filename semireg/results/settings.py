"""Rows in which some predictors are set to chosen values."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from semireg.data.rows import complete_rows
from semireg.data.schema import Variable, read_new
from semireg.data.source import Data, Source
from semireg.data.table import Table
from semireg.errors import SemiregError, suggestion
from semireg.model.model import Model

type Setting = Mapping[str, object]


def typical(variable: Variable) -> str | float:
    return variable.levels[int(variable.typical)] if variable.levels else variable.typical


def is_indicator(model: Model, variable: Variable) -> bool:
    """Whether it is a column of 0 and 1. The profile leaves out the columns that had two values."""
    return (variable.low, variable.high) == (0, 1) and variable.name not in model.profile.names


def read_setting(model: Model, setting: Setting | None, what: str) -> Table:
    """One row, of the columns named. ``what`` is the argument that gave them."""
    variables = {variable.name: variable for variable in model.variables if variable.kind != "image"}
    setting = {} if setting is None else setting
    if not isinstance(setting, Mapping):
        raise SemiregError(f"{what} must be a dict such as {{'age': 60}}, not {setting!r:.80}.")
    for name in setting.keys() - variables.keys():
        raise SemiregError(f"{what} names {name!r}, which is no predictor. {suggestion(name, variables)}")
    row = read_new(tuple(variables[name] for name in setting), setting or {"": [0]})
    if row.size != 1 or row.gaps or not row.complete().all():
        raise SemiregError(f"{what} must give one value for each predictor that it names.")
    return row


def with_setting(table: Table, row: Table) -> Table:
    columns = row.take(np.zeros(table.size, np.intp)).columns
    gaps = {name: gap for name, gap in table.gaps.items() if name not in columns}
    return replace(table, columns=table.columns | columns, gaps=gaps)


def population(model: Model, data: Data, at: Table, changed: Table | None = None) -> Table:
    """The rows to average over, with ``at`` set, and weighted if they have the fit's weights.

    ``data`` need not have the columns of ``at``, nor those that will be ``changed``.
    """
    source = Source(data)
    known = at if changed is None else with_setting(at, changed)
    absent = {name: values for name, values in known.columns.items() if name not in source.names}
    table = read_new(tuple(v for v in model.variables if v.name not in absent), data)
    table = with_setting(table, replace(known, columns=absent))
    columns = list(table.columns.items())
    if model.weighting and (weights := model.weighting.found_in(source)) is not None:
        table, columns = replace(table, weights=weights), [*columns, (model.weighting.column, weights)]
    table = table.take(complete_rows(columns, table.size))
    if table.weights is not None:
        if not table.weights.any():
            raise SemiregError("every row of the data has a weight of zero.")
        table = table.take(table.weights > 0)
    return with_setting(model.completed(table), at)
