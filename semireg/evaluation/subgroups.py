"""The columns that ``subgroups=`` and ``by=`` name."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from semireg.data.cells import levels_in
from semireg.data.labels import as_written
from semireg.data.source import Data
from semireg.data.table import Levels
from semireg.errors import SemiregError
from semireg.model.training_rows import TrainingRows
from semireg.results.averaged_rows import labels_of
from semireg.util.arrays import Array

MOST_SUBGROUPS = 100


def subgroups_of(data: Data, column: str, levels: Levels, used: Array) -> pd.Series:
    """The rows used, with the labels that the caller's column has."""
    levels = replace(levels, codes=np.where(used, levels.codes, -1)).in_use()
    return _categorical(column, levels.codes[used], labels_of(data, column, levels))


def _categorical(column: str, codes: Array, labels: Sequence[object] | pd.Index) -> pd.Series:
    if len(labels) > MOST_SUBGROUPS:
        raise SemiregError(
            f"subgroups={column!r} has {len(labels):,} values, and the limit is {MOST_SUBGROUPS}. "
            "Divide a measurement first, as with pd.cut."
        )
    return pd.Series(pd.Categorical.from_codes(codes, labels), name=column)


def kept_column(training: TrainingRows, name: object, option: str) -> Levels:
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


def training_subgroups(training: TrainingRows, column: str) -> pd.Series:
    levels = kept_column(training, column, "subgroups")
    return _categorical(column, levels.codes, as_written(levels.names))
