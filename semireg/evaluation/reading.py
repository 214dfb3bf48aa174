"""Read the rows on which models are scored: their outcomes, their groups, and which of them are not new."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

import numpy as np
import pandas as pd

from semireg.data.cells import levels_in
from semireg.data.labels import numbers_of
from semireg.data.rows import FEW_GROUPS, check_groups, complete_rows
from semireg.data.schema import read_columns, read_new
from semireg.data.source import Data, Source
from semireg.data.table import Levels, Table, Values
from semireg.errors import SemiregError, check_flag
from semireg.evaluation.held_out import (
    HeldOut,
    held_out_design,
    score_design,
    score_rows,
    score_training_rows,
)
from semireg.evaluation.recognition import NEW, recognise
from semireg.families.ordinal import as_written
from semireg.families.response import Response
from semireg.model.model import Design
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results.averaged_rows import Units, labels_of, read_levels
from semireg.results.prediction import group_codes, needs_rows
from semireg.terms.group_effects import group_levels
from semireg.terms.intercepts import nested
from semireg.util.arrays import Array
from semireg.util.notices import warn

type Groups = str | Literal[False] | None  # a column, none, or by default the fit's

MOST_SUBGROUPS = 100
_MEMORISED = "a cnn() whose last_layer is not 'held_out' has no held-out readings of its training rows"
_OWN_OUTCOMES = (
    "with conditional=True, a training row's own outcome is in its group's effect, so it cannot be held out. "
    "Pass only new rows of those groups."
)


class Fitted(Protocol):
    """A ``Fit``, which lies in a higher layer."""

    _state: FitState
    _training: TrainingRows | None


@dataclass
class _AtHorizon:
    _state: FitState
    _training: TrainingRows | None


def at_horizon(state: FitState, horizon: float | None) -> FitState:
    """The fit that predicts the risk by this time."""
    if horizon is None:
        return state
    if np.ndim(horizon):
        raise SemiregError(f"horizon must be one time, not {horizon!r:.80}.")
    return replace(state, model=state.model.at(horizon, name="horizon"))


class Complete(NamedTuple):
    """The rows that every model can score: each model's table and outcomes, their mask, and any groups."""

    tables: list[Table]
    responses: list[Response]
    used: Array
    groups: Array | None
    grouped_by: str | None


class Scored(NamedTuple):
    """Each model's predictions, the rows' group codes, and what a reader of the scores should know.

    ``subgroups`` is categorical, and is named as its column.
    """

    rows: list[HeldOut]
    groups: Array | None
    notes: list[str]
    subgroups: pd.Series | None = None


def read(
    fits: Sequence[Fitted],
    data: Data | None,
    groups: Groups = None,
    jackknife: bool = False,
    horizon: float | None = None,
    *,
    subgroups: str | None = None,
    by: str | None = None,
    conditional: bool = False,
    risks: Mapping[str, Array] = frozendict(),
) -> Scored:
    """Training rows among ``data`` are held out if any model has a network, which could have learnt them.

    ``risks`` are further predictions, one for each row of ``data``. They follow the fits' in the result.
    """
    check_flag("conditional", conditional)
    fits = [_AtHorizon(at_horizon(fit._state, horizon), fit._training) for fit in fits]
    if data is None:
        return _noted(_training_rows(fits[0], groups, subgroups, by, conditional), horizon)
    options = {"subgroups": subgroups, "by": by}
    levels = {name: read_levels(data, name, option) for option, name in options.items() if name is not None}
    states = [fit._state for fit in fits]
    tables, responses, used, codes, grouped_by = complete(states, data, groups, {**levels, **risks})
    units = None if by is None else Units(by, levels[by][used].in_use())
    hold_out = any(fit._training and fit._training.has_networks for fit in fits)
    found, most = [], 0
    for fit, table, response in zip(fits, tables, responses, strict=True):
        places = training_places(fit, table, response)
        most = max(most, int((places != NEW).sum()))
        known_groups = (
            group_codes(fit._state, data)[used] if conditional and fit._state.model.groupings else None
        )
        held = places if hold_out and (places != NEW).any() else None
        if known_groups is not None and held is not None:
            raise SemiregError(_OWN_OUTCOMES)
        if units:
            found.append(_of_units(fit._state, units, _design(fit, table, held), response, known_groups))
        else:
            found.append(predicted(fit, table, response, held, jackknife, known_groups))
    found += [found[0].with_risks(risk[used]) for risk in risks.values()]

    notes = [f"Intervals allow for the rows of one {grouped_by} being alike."] if grouped_by else []
    if groups is None and codes is None and any(fit._state.details.clustered_by for fit in fits):
        notes.append("The fit's groups are absent from these rows, so intervals take them as independent.")
    if (weighting := fits[0]._state.model.weighting) and weighting.column not in Source(data).names:
        notes.append(
            f"The fit's weights, {weighting.column}, are absent from these rows, so each counts once."
        )
    if conditional and states[0].model.groupings:
        notes.append("Rows of groups seen in fitting are predicted with their groups' own effects.")
    if most:
        how = (
            "They are scored by their held-out predictions."
            if hold_out
            else "Their scores are apparent, and so optimistic; evaluate() without data holds them out."
        )
        notes.append(f"{most:,} of these {tables[0].size:,} rows are training rows. {how}")
    scored = Scored(
        found, codes, notes, subgroups_of(data, subgroups, levels[subgroups], used) if subgroups else None
    )
    return _noted(_for_units(scored, units) if units else scored, horizon)


def _noted(scored: Scored, horizon: float | None) -> Scored:
    return (
        scored if horizon is None else scored._replace(notes=[f"The horizon is {horizon:g}.", *scored.notes])
    )


def subgroups_of(data: Data, column: str, levels: Levels, used: Array) -> pd.Series:
    """The rows used, with the labels that the caller's column has."""
    levels = replace(levels, codes=np.where(used, levels.codes, -1)).in_use()
    return _subgroups(column, levels.codes[used], labels_of(data, column, levels))


def _subgroups(column: str, codes: Array, labels: Sequence[object] | pd.Index) -> pd.Series:
    if len(labels) > MOST_SUBGROUPS:
        raise SemiregError(
            f"subgroups={column!r} has {len(labels):,} values, and the limit is {MOST_SUBGROUPS}. "
            "Divide a measurement first, as with pd.cut."
        )
    return pd.Series(pd.Categorical.from_codes(codes, labels), name=column)


def _design(fit: Fitted, table: Table, places: Array | None) -> Design:
    """With the rows that have ``places`` among the training rows held out."""
    design = fit._state.model.design(table, fit._state.posterior)
    if places is None:
        return design
    training, known = needs_rows(fit._training), places != NEW
    warn_if_memorised(training)
    held, values, offset = (
        held_out_design(training, places[known]),
        design.values.copy(),
        design.offset.copy(),
    )
    values[known], offset[..., known] = held.values, held.offset
    return replace(design, values=values, offset=offset)


def _of_units(
    state: FitState, units: Units, design: Design, response: Response, codes: Array | None
) -> HeldOut:
    units.shared(np.column_stack(list(response.observed.values())), "outcome")
    units.shared(response.weights, "weights")
    codes = None if codes is None else units.shared(codes, "groups")
    return score_design(state, units.averaged(design), response[units.first], codes)


def _for_units(scored: Scored, units: Units) -> Scored:
    """With the groups and subgroups of the units, in place of the rows'."""
    groups, subgroups = scored.groups, scored.subgroups
    if groups is not None:
        # Groups within a unit, as lesions are within a patient, are merged with it.
        merged = not nested(units.levels.codes, groups) and nested(groups, units.levels.codes)
        groups = None if merged else _if_shared(units.shared(groups, "groups"))
    if subgroups is not None:
        units.shared(subgroups.cat.codes.to_numpy(), f"subgroups, {subgroups.name}")
        subgroups = subgroups.iloc[units.first]
    note = (
        f"Each {units.by} is scored once, by its rows' mean on the link scale ({len(units.first):,} in all)."
    )
    return Scored(scored.rows, groups, [note, *scored.notes], subgroups)


def has_outcome(state: FitState, data: Data) -> bool:
    return set(state.model.outcome.columns) <= set(Source(data).names)


def training_places(fit: Fitted, table: Table, response: Response) -> Array:
    """As ``recognise``. A loaded model knows no row."""
    if fit._training is None:
        return np.full(table.size, NEW)
    return recognise(fit._state.model, fit._training, table, response)


def predicted(
    fit: Fitted,
    table: Table,
    response: Response,
    places: Array | None,
    jackknife: bool = False,
    codes: Array | None = None,
) -> HeldOut:
    """Predictions for the rows; those with ``places`` among the training rows are held out."""
    if places is None or (places == NEW).all():
        return score_rows(fit._state, table, response, check_novelty=True, jackknife=jackknife, codes=codes)
    training, known = needs_rows(fit._training), places != NEW
    warn_if_memorised(training)
    held = score_training_rows(fit._state, training, places[known])
    return held if known.all() else predicted(fit, table, response, None, jackknife).with_rows(known, held)


def warn_if_memorised(training: TrainingRows) -> None:
    if training.memorised:
        warn("memorised_rows", f"{_MEMORISED}, so results on those rows are optimistic. Use new rows.")


def needs_held_out(training: TrainingRows | None) -> TrainingRows:
    if (training := needs_rows(training)).memorised:
        raise SemiregError(f"{_MEMORISED}. Pass new rows, or use cross_validate().")
    return training


def _training_rows(
    fit: Fitted, groups: Groups, subgroups: str | None, by: str | None, conditional: bool
) -> Scored:
    state, training = fit._state, needs_held_out(fit._training)
    if conditional and state.model.groupings:
        raise SemiregError(_OWN_OUTCOMES)
    codes, intercepts = training.cross_fitting.groups, [grouping.name for grouping in state.model.groupings]
    if groups is False:
        codes = None
    elif groups is None:
        if codes is not None and not state.details.clustered_by and codes.max() + 1 < FEW_GROUPS:
            codes = None
    elif groups in intercepts and training.group_codes is not None:
        codes = training.group_codes[:, intercepts.index(groups)]
    elif groups != state.details.clustered_by:
        raise SemiregError(
            f"the fit did not use groups={groups!r}, so it has not kept them. Fit it with them."
        )
    codes, notes = _if_shared(codes), ["The training rows are scored by their held-out predictions."]
    if codes is not None:
        notes.append("Intervals allow for the rows of one group being alike.")
    scored = Scored([], codes, notes)
    if subgroups is not None:
        levels = _kept_column(state, training, subgroups, "subgroups")
        labels = as_written(levels.names, not np.isnan(numbers_of(levels.names)).any())
        scored = scored._replace(subgroups=_subgroups(subgroups, levels.codes, labels))
    if by is None:
        return scored._replace(rows=[score_training_rows(state, training, slice(None))])
    units = Units(by, _kept_column(state, training, by, "by"))
    rows = _of_units(state, units, held_out_design(training, slice(None)), training.response, None)
    rows = replace(rows, instability=training.cross_fitting.shifts.instability)
    return _for_units(scored._replace(rows=[rows]), units)


def _kept_column(state: FitState, training: TrainingRows, name: object, option: str) -> Levels:
    """A fit keeps its training rows' predictors and groups, and no other column."""
    if not isinstance(name, str):
        raise SemiregError(f"{option} must be the name of a column, not {type(name).__name__}.")
    if name in training.table.gaps:
        raise SemiregError(
            f"{option}={name!r} is missing in some training rows. Pass rows that have it as data."
        )
    if name in training.groupings:
        return training.groupings[name]
    if name in training.table.columns:
        return levels_in(training.table, name)
    raise SemiregError(
        f"{option}={name!r} is no predictor or group of this model, so the fit has not kept it. Pass the "
        "rows as data, or give cross_validate()'s predictions to semireg.evaluate()."
    )


def complete(
    states: Sequence[FitState], data: Data, groups: Groups, also: Mapping[str, Values] = frozendict()
) -> Complete:
    """``also`` are further columns that a row must have."""
    source, outcome = Source(data), states[0].model.outcome
    check_groups(None if groups is False else groups, outcome.columns)
    outcomes = [state.model.read_outcome(data) for state in states]
    tables = [read_new(state.model.variables, data) for state in states]
    _check_same_outcome(states, outcomes)
    known = outcomes[0][0]
    columns: list[tuple[str, Values]] = [(outcome.label, np.where(known, 0.0, np.nan))]
    columns += [column for table in tables for column in table.columns.items()]
    columns += also.items()
    if isinstance(groups, str):
        named = group_levels(read_columns(source, {groups: "group"}), (groups,))
        columns.append((groups, named))
    used = complete_rows(columns, len(known))
    responses = [response[used[known]] for _, response in outcomes if response is not None]
    grouped: tuple[Array | None, str | None] = None, None
    if isinstance(groups, str):
        grouped = named[used].in_use().codes, groups
    elif groups is None:
        grouped = _default_groups(states, source, used)
    return Complete([table.take(used) for table in tables], responses, used, *grouped)


def _default_groups(
    states: Sequence[FitState], source: Source, used: Array
) -> tuple[Array | None, str | None]:
    """Those of ``groups=``, or else of the coarsest random intercept that has enough groups to resample."""
    wanted: list[tuple[tuple[str, ...], int]] = [
        ((state.details.clustered_by,), 2) for state in states if state.details.clustered_by
    ]
    wanted += [(one.group_columns, FEW_GROUPS) for state in states for one in reversed(state.model.groupings)]
    for columns, fewest in wanted:
        if set(columns) <= set(source.names):
            codes = group_levels(read_columns(source, dict.fromkeys(columns, "group")), columns).codes[used]
            # A row whose group is unknown is still scored, as a group of its own.
            codes = np.unique(np.where(codes < 0, ~np.arange(len(codes)), codes), return_inverse=True)[1]
            if codes.max() + 1 >= fewest and _if_shared(codes) is not None:
                return codes, ":".join(columns)
    return None, None


def _if_shared(codes: Array | None) -> Array | None:
    """Groups of one row each are no groups."""
    return codes if codes is not None and codes.max() + 1 < len(codes) else None


def _check_same_outcome(states: Sequence[FitState], outcomes: list[tuple[Array, Response | None]]) -> None:
    def described(state: FitState) -> str:
        return f"{state.model.modelled} ({state.model.family.name})"

    first, (first_known, first_response) = states[0].model.family, outcomes[0]
    for state, (known, response) in zip(states[1:], outcomes[1:], strict=True):
        family = state.model.family
        same_scores = (family.metrics, family.prediction_size) == (first.metrics, first.prediction_size)
        same_values = response is None or first_response is None or response.equals(first_response)
        if (
            same_values
            and response
            and first_response
            and not np.array_equal(response.weights, first_response.weights)
        ):
            raise SemiregError(
                "the fits weight these rows differently, so they cannot be compared. "
                "Drop the weights from the data, or fit all with the same."
            )
        if not (same_scores and np.array_equal(known, first_known) and same_values):
            raise SemiregError(
                f"one fit models {described(states[0])} and another {described(state)}, so they cannot "
                "be compared. Fit them to the same outcome, with the same event= and kind of family."
            )
