"""Read and check the columns of ``Surv()``."""

import numpy as np

from semireg.data.cells import levels_in, numbers_in
from semireg.data.checks import refuse_case_variants
from semireg.data.labels import label
from semireg.data.markers import refuse_markers
from semireg.data.table import Levels, Table, which_rows
from semireg.errors import SemiregError
from semireg.families.base import STRATA, Choices
from semireg.families.baseline import FollowUp
from semireg.families.bernoulli import Bernoulli
from semireg.families.binary import meaning, named_event
from semireg.util.arrays import Array

MAX_CAUSES = 10


def status_column(table: Table) -> str:
    return [name for name in table.columns if name != STRATA][-1]


def learn_status(table: Table, event: object) -> Bernoulli:
    """What reads the status as a binary outcome. Unlike one, it may be an event in every row."""
    column = status_column(table)
    levels = levels_in(table, column)
    if len(levels.names) > 2:
        raise SemiregError(
            f"the status {column!r} has {len(levels.names)} values: {levels.tally()}. "
            "Write Surv(time, status). For competing risks, name the value that means no event, as in "
            f"Surv(time, {column}, censored={levels.names[0]!r})."
        )
    if len(levels.names) == 2:
        return Bernoulli.learn(table, column, Choices(event))
    (only,) = levels.names
    if not (meaning(only) == "1" if event is None else named_event(label(event), levels.names)):
        raise SemiregError(
            f"the status {column!r} is {only!r} in every row used, so there is no event to model. "
            f"If that value is the event, pass event={only!r}."
        )
    return Bernoulli("0" if meaning(only) != "0" else "1", only)


def learn_causes(table: Table, censored: object) -> tuple[str, ...]:
    """The value that means no event, and then the causes."""
    column = status_column(table)
    levels = levels_in(table, column)
    refuse_markers(column, levels, table.index, "rename it")
    refuse_case_variants(column, levels.names, "rename them")
    name = named_event(label(censored), levels.names)
    if name is None:
        raise SemiregError(f"censored={censored!r} is no value of {column!r}, which has {levels.tally()}.")
    causes = tuple(other for other in levels.names if other != name)
    if not 1 <= len(causes) <= MAX_CAUSES:
        raise SemiregError(
            f"competing risks need 1 to {MAX_CAUSES} causes beside censored={censored!r}, but {column!r} has "
            f"{levels.tally()}."
        )
    return name, *causes


def read_follow_up(table: Table, cause: Array) -> FollowUp:
    """``cause`` is each row's status as a number."""
    *names, _ = (name for name in table.columns if name != STRATA)
    times = [numbers_in(table, name) for name in names]
    for name, values in zip(names, times, strict=True):
        if (bad := values < 0).any():
            raise SemiregError(
                f"the time {name!r} is negative ({values[bad][0]:g}, in {which_rows(table.index, bad)}). "
                "Correct it, or measure all times from an earlier origin."
            )
    if len(times) == 2 and (bad := times[1] <= times[0]).any():
        raise SemiregError(
            f"the exit {names[1]!r} is not after the entry {names[0]!r} in {which_rows(table.index, bad)}. "
            "Write Surv(entry, exit, status), and correct or drop rows that have no time at risk."
        )
    ones, strata = np.ones(table.size), table.columns.get(STRATA)
    return FollowUp(
        entry=times[0].copy() if len(times) == 2 else np.zeros(table.size),
        exit=times[-1].copy(),  # it may be a view of the caller's array
        cause=cause,
        stratum=strata.codes if isinstance(strata, Levels) else np.zeros(table.size, np.intp),
        weights=ones if table.weights is None else table.weights,
        counts=ones if table.counts is None else table.counts,
    )
