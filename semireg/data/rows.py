"""Choose the one set of rows that every term is fitted on."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from semireg.data.schema import Variable, read_columns
from semireg.data.source import Source
from semireg.data.table import Levels, Table, Values, is_missing, which_rows
from semireg.data.weights import Weighting, copies
from semireg.errors import SemiregError, listing
from semireg.util.arrays import Array, Rows
from semireg.util.notices import Notice

DROPPED_ROWS = "dropped_rows"
MISSING = ("drop", "raise", "impute")
FEW_GROUPS = 20  # with fewer, robust and bootstrap intervals are rough


@dataclass(frozen=True)
class Sample:
    """The rows used, and the counts by column of missing values that were dropped or imputed.

    A weighted row with a gap is in ``table`` once for each observation. ``first`` then has the place of each
    of the caller's rows.
    """

    table: Table
    variables: tuple[Variable, ...]
    total: int
    dropped: dict[str, int]
    imputed: dict[str, int]
    first: Rows

    @property
    def used(self) -> int:
        """How many of the caller's rows."""
        return len(self.table.index[self.first])

    @property
    def notices(self) -> tuple[Notice, ...]:
        return (dropped_rows(self.used, self.total, self.dropped),) if self.dropped else ()


def choose_rows(
    source: Source,
    predictors: dict[str, str],
    others: dict[str, str],
    missing: str,
    weighting: Weighting | None = None,
) -> Sample:
    """Both dicts map columns to their roles. ``others``, the outcome and groups, are never imputed."""
    if weighting:
        others = {weighting.column: "value"} | others
    table = read_columns(source, others | predictors)
    if weighting:  # a row of no weight stands for nobody
        table = table.take(weighting.read(table) != 0)
    total = table.size
    absent = {name: rows for name, values in table.columns.items() if (rows := is_missing(values)).any()}
    if absent and missing == "raise":
        found = listing(f"{name!r} ({which_rows(table.index, rows)})" for name, rows in absent.items())
        raise SemiregError(f"values are missing in {found}. Fill them, or pass missing='drop' or 'impute'.")
    fillable = [
        n for n, role in predictors.items() if missing == "impute" and role != "image" and n not in others
    ]
    dropped = {name: int(rows.sum()) for name, rows in absent.items() if name not in fillable}
    if dropped:
        table = table.take(~np.logical_or.reduce([absent[name] for name in dropped]))
    if table.size < 2:
        reason = f" Missing values: {counts(dropped)}." if dropped else ""
        raise SemiregError(f"too few rows to fit: {table.size} of {total} are complete.{reason}")
    table = weighting.applied_to(table) if weighting else table
    first: Rows = slice(None)
    if table.counts is not None and fillable and not table.complete().all():
        table, first = _with_gaps_apart(table, table.counts)
    table = replace(table, frequencies=table.counts)
    columns = {name: v.in_use() if isinstance(v, Levels) else v for name, v in table.columns.items()}
    imputed = {name: count for name in fillable if (count := int(is_missing(columns[name]).sum()))}
    if empty := [repr(name) for name, count in imputed.items() if count == table.size]:
        raise SemiregError(f"column {listing(empty)} is missing in every row. Remove it from the formula.")
    variables = tuple(
        Variable.learn(name, columns[name], name in fillable, role == "discrete", table)
        for name, role in predictors.items()
    )
    gaps = {name: is_missing(columns[name]) for name in imputed}
    columns |= {v.name: v.filled(columns[v.name]) for v in variables if v.name in imputed}
    return Sample(replace(table, columns=columns, gaps=gaps), variables, total, dropped, imputed, first)


def _with_gaps_apart(table: Table, weights: Array) -> tuple[Table, Array]:
    """With a row for each observation that lacks a value, since each is imputed on its own.

    Also returns where each original row begins.
    """
    complete = table.complete()
    rows = copies(np.where(complete, 1, weights))
    apart = replace(table.take(rows), weights=np.where(complete, weights, 1.0)[rows])
    return apart, np.searchsorted(rows, np.arange(table.size))


def counts(by_column: dict[str, int]) -> str:
    return listing((f"{name} {count:,}" for name, count in by_column.items()), 20)


def dropped_rows(used: int, total: int, by_column: dict[str, int]) -> Notice:
    text = f"dropped {total - used:,} of {total:,} rows with missing values ({counts(by_column)})."
    return Notice(DROPPED_ROWS, text)


def check_groups(groups: object, outcome: Collection[str] = ()) -> None:
    """``groups=`` is None or names a column other than the ``outcome`` columns."""
    if not (groups is None or isinstance(groups, str)):
        raise SemiregError(f"groups must be the name of a column, not {type(groups).__name__}.")
    if groups in outcome:
        raise SemiregError(f"groups={groups!r} is the outcome. Name the column that identifies the patient.")


def complete_rows(columns: list[tuple[str, Values]], size: int) -> Array:
    """Which rows have every one of these named columns, with one warning for the others."""
    absent: dict[str, Array] = {}
    for name, values in columns:
        absent[name] = absent.get(name, False) | is_missing(values)
    used = ~np.logical_or.reduce([np.zeros(size, bool), *absent.values()])
    found = {name: int(rows.sum()) for name, rows in absent.items() if rows.any()}
    if not used.any():
        reason = f" Missing values: {counts(found)}." if found else ""
        raise SemiregError(f"the data have no complete row.{reason}")
    if not used.all():
        dropped_rows(int(used.sum()), size, found).warn()
    return used
