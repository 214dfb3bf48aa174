"""Read outcomes and risks that come from anywhere, as arrays and not as a model."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from semireg.data.cells import to_numbers
from semireg.data.rows import complete_rows
from semireg.data.schema import read_columns
from semireg.data.source import Source
from semireg.data.table import which_rows
from semireg.errors import SemiregError
from semireg.evaluation.held_out import binary_rows
from semireg.evaluation.reading import Scored
from semireg.evaluation.subgroups import subgroups_of
from semireg.families.base import Choices
from semireg.families.bernoulli import Bernoulli
from semireg.results.averaged_rows import read_levels
from semireg.util.arrays import Array


def aligned(name: str, values: ArrayLike, index: pd.Index | None) -> pd.Series:
    """One value for each label of ``index``. A Series is matched by label, and anything else by place."""
    if isinstance(values, pd.DataFrame) or np.ndim(values) != 1:
        advice = " Of predict_proba(), take the event's column." if np.ndim(values) == 2 else ""
        raise SemiregError(f"{name} must be one column, with a value for each row.{advice}")
    column = Source({name: values}).frame([name])[name]
    if index is None:
        return column
    if isinstance(values, pd.Series) and not values.index.equals(index):
        if not (values.index.is_unique and index.is_unique and index.isin(values.index).all()):
            raise SemiregError(
                f"{name} has another index than the outcome, so it is unclear which rows belong together. "
                "Give both the same index, or pass .to_numpy() to match them by place."
            )
        return column.reindex(index)
    if len(column) != len(index):
        raise SemiregError(f"{name} has {len(column):,} values, for {len(index):,} rows.")
    return column.set_axis(index)


def read_risk(name: str, risk: ArrayLike, index: pd.Index) -> Array:
    """NaN where missing."""
    values = to_numbers(name, aligned(name, risk, index))
    if (outside := (values < 0) | (values > 1)).any():
        raise SemiregError(
            f"{name} must hold probabilities from 0 to 1, but has {values[outside][0]:g} "
            f"({which_rows(index, outside)}). Convert percentages, log odds or scores first."
        )
    return values


def read_given(
    y: ArrayLike,
    risks: dict[str, ArrayLike],
    groups: ArrayLike | None = None,
    event: object = None,
    subgroups: ArrayLike | None = None,
) -> tuple[Scored, str]:
    """The rows that have everything, and what is modelled."""
    frame = aligned("y", y, None).to_frame()
    if not isinstance(y, pd.Series):  # the first Series then gives the labels
        labelled = [own for own in (*risks.values(), groups, subgroups) if isinstance(own, pd.Series)]
        frame = aligned("y", y, labelled[0].index).to_frame() if labelled else frame
    others = {"groups": groups, "subgroups": subgroups}
    frame = frame.assign(**{k: aligned(k, own, frame.index) for k, own in others.items() if own is not None})
    levels = {name: read_levels(frame, name, name) for name in frame.columns[1:]}
    outcome = read_columns(Source(frame), {"y": "response"})
    found = {name: read_risk(name, risk, frame.index) for name, risk in risks.items()}
    used = complete_rows([*outcome.columns.items(), *found.items(), *levels.items()], len(frame))

    outcome = outcome.take(used)
    values = outcome.columns["y"]
    is_coded = event is None and isinstance(values, np.ndarray) and np.isin(values, (0, 1)).all()
    family = Bernoulli("0", "1") if is_coded else Bernoulli.learn(outcome, "y", Choices(event))
    observed = family.encode(outcome, "y").value
    scored = Scored(
        [binary_rows(observed, risk[used], np.ones(len(observed))) for risk in found.values()],
        None if groups is None else levels["groups"][used].in_use().codes,
        [] if groups is None else ["Intervals allow for the rows of one group being alike."],
    )
    if subgroups is not None:
        named = subgroups_of(frame, "subgroups", levels["subgroups"], used)
        scored = scored._replace(subgroups=named.rename(getattr(subgroups, "name", None) or "subgroup"))
    return scored, family.describe(str(getattr(y, "name", None) or "y"))
