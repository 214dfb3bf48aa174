"""What each term adds on the link scale, and ratio curves along one predictor."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from semireg.data.schema import Variable, read_new
from semireg.data.source import Data
from semireg.data.table import Table
from semireg.errors import SemiregError, suggestion
from semireg.model.model import Model
from semireg.model.state import FitState
from semireg.results.coefficients import limits
from semireg.results.prediction import BATCH
from semireg.terms.base import Columns
from semireg.util.arrays import Array, chunks

_POINTS, _MOST_CURVES = 100, 12


def effects(state: FitState, data: Data, alpha: float) -> pd.DataFrame:
    model, probabilities = state.model, [*limits(alpha), 0.25, 0.75]
    table = read_new(model.variables, data)
    labels = [label for term in model.terms for label in term.contribution_labels]
    result, complete = np.full((table.size, len(labels), 4), np.nan), np.flatnonzero(table.complete())
    for rows in (complete[part] for part in chunks(len(complete), BATCH)):
        for place, (part, span) in enumerate(_contributions(model, table.take(rows))):
            values = np.pad(part.values, ((0, 0), (span.start, 0)))
            spread = part.disagreement(state.posterior.mean[span])
            found = state.posterior.summarise(values, probabilities, part.offset, disagreement=spread)
            result[rows, place] = np.column_stack([found[:, :3], found[:, 4] - found[:, 3]])
    columns = pd.MultiIndex.from_product([labels, ["mean", "lower", "upper", "iqr"]], names=["term", None])
    return pd.DataFrame(result.reshape(table.size, len(columns)), table.index, columns)


def _contributions(model: Model, table: Table) -> Iterator[tuple[Columns, slice]]:
    # The image's effect includes the unread part that the other terms tell of, so that the parts add up.
    unread: Array | float = 0.0
    if model.allowance:
        tabular = [(term, span) for term, span in model.placed_terms() if not term.image_columns]
        unread = sum(
            model.allowance.unread_effect(term.columns(table).values, span) for term, span in tabular
        )
    for term, span in model.placed_terms():
        for part in term.contributions(table):
            if term.image_columns and term.width:
                part, unread = replace(part, offset=part.offset + unread), 0.0
            yield part, span


def curve(
    state: FitState,
    column: str,
    reference: float | None,
    values: ArrayLike | None,
    at: Mapping[str, object] | None,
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
    grid = np.linspace(own.low, own.high, _POINTS) if values is None else np.atleast_1d(values)
    sets = [names for term in model.terms for names in term.interactions]
    partners = [name for name in variables if name != column and any(name in s and column in s for s in sets)]
    # One curve for each level of a categorical partner, unless that would be too many to read.
    spread = [name for name in partners if variables[name].levels and name not in at]
    spread = spread if np.prod([len(variables[name].levels) for name in spread]) <= _MOST_CURVES else []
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


def _typical(variable: Variable) -> str | float:
    return variable.levels[int(variable.typical)] if variable.levels else variable.typical


def tabular_design(model: Model, table: Table, column: str) -> tuple[Array, Array]:
    """The design, with zeros for the terms that do not use ``column``."""
    rows, offset = np.zeros((table.size, model.layout.n_weights)), np.zeros(table.size)
    for term, span in model.placed_terms():
        if column in term.inputs:
            part = term.columns(table)
            rows[:, span], offset = part.values, offset + part.offset
    return rows, offset
