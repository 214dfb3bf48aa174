"""The rows that several models can all score, with their outcomes and groups."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from semireg.data.rows import FEW_GROUPS, check_groups, complete_rows
from semireg.data.schema import read_columns, read_new
from semireg.data.source import Data, Source
from semireg.data.table import Table, Values
from semireg.errors import SemiregError
from semireg.families.response import Response
from semireg.model.state import FitState
from semireg.terms.group_effects import group_levels
from semireg.util.arrays import Array

type Groups = str | Literal[False] | None  # a column, none, or by default the fit's


class Complete(NamedTuple):
    """The rows that every model can score: each model's table and outcomes, their mask, and any groups."""

    tables: list[Table]
    responses: list[Response]
    used: Array
    groups: Array | None
    grouped_by: str | None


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
            if codes.max() + 1 >= fewest and if_shared(codes) is not None:
                return codes, ":".join(columns)
    return None, None


def if_shared(codes: Array | None) -> Array | None:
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
