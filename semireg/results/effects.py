"""What each term adds on the link scale, and ratio curves along one predictor."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from semireg.data.schema import read_new
from semireg.data.source import Data
from semireg.data.table import Table
from semireg.errors import SemiregError, suggestion
from semireg.model.model import Model
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.results.by_part import PART, by_part
from semireg.results.coefficients import is_pruned, limits, pruned
from semireg.results.prediction import BATCH
from semireg.results.report import Report
from semireg.results.settings import typical
from semireg.terms.base import Columns
from semireg.util.arrays import Array, chunks

_POINTS, _MOST_CURVES = 100, 12
_QUARTILES = (0.25, 0.75)
_LARGEST_EXPONENT = 700  # exp() of this is still finite


def effects(state: FitState, data: Data, alpha: float) -> Report:
    return by_part(state, lambda own: _effects(own, data, alpha), axis=1)


def _effects(state: FitState, data: Data, alpha: float) -> Report:
    model, probabilities = state.model, [*limits(alpha), *_QUARTILES]
    table = read_new(model.variables, data)
    labels = [label for term in model.terms for label in term.contribution_labels]
    result = np.full((table.size, len(labels), 4), np.nan)
    complete = np.flatnonzero(table.complete() & ~(table.has_gap() & (model.imputer is not None)))
    for rows in (complete[part] for part in chunks(len(complete), BATCH)):
        for place, (part, span) in enumerate(_contributions(model, table.take(rows))):
            values = np.pad(part.values, ((0, 0), (span.start, 0)))
            spread = part.disagreement(state.posterior.mean[span])
            found = state.posterior.summarise(values, probabilities, part.offset, disagreement=spread)
            result[rows, place] = np.column_stack([found[:, :3], found[:, 4] - found[:, 3]])
    result[:, np.isin(labels, _pruned_terms(state)), 1:] = np.nan
    columns = pd.MultiIndex.from_product([labels, ["mean", "lower", "upper", "iqr"]], names=["term", None])
    frame = pd.DataFrame(result.reshape(table.size, len(columns)), table.index, columns)
    return Report.of(frame, model.modelled, notes=[f"Scale: {model.family.link.scale}."])


def _pruned_terms(state: FitState) -> list[str]:
    """Those that ARD switched off. An interval of no width would claim that they have no effect."""
    linear = state.model.linear
    off = {
        column for column, is_off in zip(linear.coefficients.values(), pruned(state), strict=True) if is_off
    }
    found = [label for label, columns in linear.columns_by_term.items() if off.issuperset(columns)]
    for term, gamma in list(state.terms_with_gamma())[1:]:
        if not state.details.samples_scales and all(term.has_pruned(name, gamma) for name in term.inputs):
            found += term.contribution_labels
    return found


def _contributions(model: Model, table: Table) -> Iterator[tuple[Columns, slice]]:
    # The image's effect includes the unread part that the other terms tell of, so that the parts add up.
    unread: Array | float = 0.0
    if model.allowance:
        tabular = [(term, span) for term, span in model.placed_terms() if not term.image_columns]
        unread = sum(
            term.columns(table).values @ model.allowance.unread_weights[span] for term, span in tabular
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
    as_ratio: bool = True,
) -> Report:
    """The effect of going from ``reference`` to each of ``values``: the family's ratio, or a difference."""
    if each := parts(state):
        # Where no part uses the column, the first one says so.
        using = {
            name: own for name, (own, _) in each.items() if any(column in t.inputs for t in own.model.terms)
        }
        found = {
            name: curve(own, column, reference, values, at, alpha, as_ratio)
            for name, own in (using or {"": next(iter(each.values())).state}).items()
        }
        joined = pd.concat([pd.DataFrame(own).assign(**{PART: name}) for name, own in found.items()])
        joined.attrs = next(iter(found.values())).attrs
        return Report.of(joined, state.model.modelled, notes=joined.attrs["notes"])
    return _curve(state, column, reference, values, at, alpha, as_ratio)


def _curve(
    state: FitState,
    column: str,
    reference: float | None,
    values: ArrayLike | None,
    at: Mapping[str, object] | None,
    alpha: float,
    as_ratio: bool,
) -> Report:
    ratio = state.model.family.ratio if as_ratio else None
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
    own, is_off = variables[column], is_pruned(state, column)
    grid = np.linspace(own.low, own.high, _POINTS) if values is None else np.atleast_1d(values)
    sets = [names for term in model.terms for names in term.interactions]
    partners = [name for name in variables if name != column and any(name in s and column in s for s in sets)]
    # One curve for each level of a categorical partner, unless that would be too many to read.
    spread = [name for name in partners if variables[name].levels and name not in at]
    spread = spread if np.prod([len(variables[name].levels) for name in spread]) <= _MOST_CURVES else []
    fixed = {name: at.get(name, typical(variable)) for name, variable in variables.items()}
    curves = []
    for levels in product(*(variables[name].levels for name in spread)):
        setting = fixed | dict(zip(spread, levels, strict=True))
        points = [own.typical if reference is None else reference, *grid]
        table = read_new(tuple(variables.values()), setting | {column: points})
        if not table.complete().all():
            raise SemiregError("reference, values and at= must have no missing value.")
        rows, offset = tabular_design(model, table, column)
        changes, probabilities = rows[1:] - rows[0], [0.5, *limits(alpha)]
        found = state.posterior.summarise(changes, probabilities, offset[1:] - offset[0])[:, 1:]
        if is_off:
            found[:] = np.nan
        frame = pd.DataFrame(
            np.exp(found.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)) if ratio else found,
            pd.Index(table.raw(column)[1:], name=column),
            [ratio or "difference", "lower", "upper"],
        )
        curves.append(
            pd.concat([frame, pd.DataFrame({name: setting[name] for name in partners}, frame.index)], axis=1)
        )
    origin = float(table.raw(column)[0])
    note = f"Against {column} = {origin:.6g}"
    if ratio and model.groupings:
        note += f", within {model.groupings[0].name}"
    notes = [f"ARD pruned {column}, so it has no curve." if is_off else f"{note}."]
    result = Report.of(pd.concat(curves), model.modelled, notes=notes)
    result.attrs["reference"] = origin
    return result


def tabular_design(model: Model, table: Table, *columns: str) -> tuple[Array, Array]:
    """The design, with zeros for the terms that use none of the ``columns``."""
    rows, offset = np.zeros((table.size, model.layout.n_weights)), model.zero_offset(table.size)
    for term, span in model.placed_terms():
        if term.inputs.intersection(columns):
            part = term.columns(table)
            rows[:, span], offset = part.values, offset + part.offset
    return rows, offset
