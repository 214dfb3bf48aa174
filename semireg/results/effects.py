"""What each term adds on the link scale, and ratio curves along one predictor."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from semireg.data.schema import Variable, read_new
from semireg.data.table import Table
from semireg.errors import SemiregError, suggestion
from semireg.model.model import Model, disagreement
from semireg.model.state import FitState
from semireg.results.coefficients import limits
from semireg.results.prediction import BATCH
from semireg.terms.base import Columns
from semireg.util.arrays import Array, chunks


def effects(state: FitState, data: Any, alpha: float) -> pd.DataFrame:
    model, probabilities = state.model, [*limits(alpha), 0.25, 0.75]
    table = read_new(model.variables, data)
    labels = [
        *dict.fromkeys(["Intercept"] * int(model.linear.constant.any()) + list(model.linear.terms)),
        *(t.label for t in model.terms),
    ]
    result, complete = np.full((table.size, len(labels), 4), np.nan), np.flatnonzero(table.complete())
    for rows in (complete[part] for part in chunks(len(complete), BATCH)):
        for label, part, span in _contributions(model, table.take(rows)):
            values = np.pad(part.values, ((0, 0), (span.start, 0)))
            spread = disagreement(part, state.posterior.mean[span])
            found = state.posterior.summarise(values, probabilities, part.offset, disagreement=spread)
            result[rows, labels.index(label)] = np.column_stack([found[:, :3], found[:, 4] - found[:, 3]])
    columns = pd.MultiIndex.from_product([labels, ["mean", "lower", "upper", "iqr"]], names=["term", None])
    return pd.DataFrame(result.reshape(table.size, len(columns)), table.index, columns)


def _contributions(model: Model, table: Table) -> Iterator[tuple[str, Columns, slice]]:
    """Linear terms are measured from their training mean, which the intercept takes up."""
    linear = model.linear
    span, origin = slice(0, len(linear.names)), linear.means * linear.constant.any()
    if linear.constant.any():
        row = origin @ linear.to_user - linear.to_user[0] * (model.family.name == "ordinal")
        yield "Intercept", Columns(np.tile(row, (table.size, 1))), span
    centred = linear.raw(table) - origin
    for label, columns in linear.terms.items():
        if label != "Intercept":
            yield label, Columns(centred[:, columns] @ linear.to_user[columns]), span
    for term, span in zip(model.terms, model.spans, strict=True):
        yield term.label, term.columns(table), span


def curve(
    state: FitState,
    column: str,
    reference: float | None,
    values: Any,
    at: Mapping[str, Any] | None,
    alpha: float,
) -> pd.DataFrame:
    """The change on the link scale from ``reference`` to each of ``values``, with its limits."""
    model, at = state.model, dict(at or {})
    variables = {variable.name: variable for variable in model.variables if variable.kind != "image"}
    numeric = [name for name, variable in variables.items() if variable.kind == "number"]
    if column not in numeric:
        raise SemiregError(
            f"{column!r} is not a numeric predictor of this model. {suggestion(column, numeric)}"
        )
    for name in at.keys() - (variables.keys() - {column}):
        raise SemiregError(
            f"at= names {name!r}, which is not another predictor. {suggestion(name, variables)}"
        )
    own = variables[column]
    grid = np.linspace(own.low, own.high, 100) if values is None else np.atleast_1d(values)
    sets = [*model.inputs, *(tuple(item.inputs) for item in model.linear.products)]
    partners = [name for name in variables if name != column and any(name in s and column in s for s in sets)]
    # One curve for each level of a categorical partner, unless that would be too many to read.
    spread = [name for name in partners if variables[name].levels and name not in at]
    spread = spread if np.prod([len(variables[name].levels) for name in spread]) <= 12 else []
    fixed = {name: at.get(name, _typical(variable)) for name, variable in variables.items()}
    curves = []
    for levels in product(*(variables[name].levels for name in spread)):
        setting = fixed | dict(zip(spread, levels, strict=True))
        points = [own.typical if reference is None else reference, *grid]
        table = read_new(tuple(variables.values()), setting | {column: points})
        if not table.complete().all():
            raise SemiregError("reference, values and at= must have no missing value.")
        rows, offset = tabular_design(model, table, column)
        found = state.posterior.summarise(rows[1:] - rows[0], [0.5, *limits(alpha)], offset[1:] - offset[0])[
            :, 1:
        ]
        frame = pd.DataFrame(
            found, pd.Index(table.raw(column)[1:], name=column), ["effect", "lower", "upper"]
        )
        curves.append(
            pd.concat([frame, pd.DataFrame({name: setting[name] for name in partners}, frame.index)], axis=1)
        )
    result = pd.concat(curves)
    result.attrs["reference"] = float(table.raw(column)[0])
    return result


def _typical(variable: Variable) -> Any:
    return variable.levels[int(variable.typical)] if variable.levels else variable.typical


def tabular_design(model: Model, table: Table, column: str) -> tuple[Array, Array]:
    """The design, with zeros for the terms that do not use ``column``."""
    rows, offset = np.zeros((table.size, model.width)), np.zeros(table.size)
    rows[:, : len(model.linear.names)] = model.linear.values(table)
    for term, span, inputs in zip(model.terms, model.spans, model.inputs, strict=True):
        if column in inputs:
            part = term.columns(table)
            rows[:, span], offset = part.values, offset + part.offset
    return rows, offset
