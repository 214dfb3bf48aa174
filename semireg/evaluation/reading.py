"""Read the rows on which models are scored: their outcomes, their groups, and which of them are not new."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from semireg.data.rows import FEW_GROUPS
from semireg.data.source import Data, Source
from semireg.data.table import Table
from semireg.errors import SemiregError, check_flag
from semireg.evaluation.complete_rows import Groups, complete, if_shared
from semireg.evaluation.held_out import (
    HeldOut,
    held_out_design,
    score_design,
    score_rows,
    score_training_rows,
)
from semireg.evaluation.recognition import NEW, recognise
from semireg.evaluation.subgroups import kept_column, subgroups_of, training_subgroups
from semireg.families.response import Response
from semireg.inference.multilevel.grouping import nested
from semireg.model.model import Design
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results.averaged_rows import Units, read_levels
from semireg.results.prediction import group_codes, needs_rows
from semireg.util.arrays import Array
from semireg.util.notices import warn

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
    hold_out: bool = False,
) -> Scored:
    """Training rows among ``data`` are held out if asked, or if any model has a network.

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
    hold_out |= any(fit._training and fit._training.has_networks for fit in fits)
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
        groups = None if merged else if_shared(units.shared(groups, "groups"))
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
    codes, notes = if_shared(codes), ["The training rows are scored by their held-out predictions."]
    if codes is not None:
        notes.append("Intervals allow for the rows of one group being alike.")
    scored = Scored([], codes, notes)
    if subgroups is not None:
        scored = scored._replace(subgroups=training_subgroups(training, subgroups))
    if by is None:
        return scored._replace(rows=[score_training_rows(state, training, slice(None))])
    units = Units(by, kept_column(training, by, "by"))
    rows = _of_units(state, units, held_out_design(training, slice(None)), training.response, None)
    rows = replace(rows, instability=training.cross_fitting.shifts.instability)
    return _for_units(scored._replace(rows=[rows]), units)
