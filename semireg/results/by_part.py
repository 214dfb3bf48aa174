"""Tables of a fit with several linear predictors, put together from those of its parts."""

from collections.abc import Callable, Hashable, Mapping
from typing import Literal

import pandas as pd

from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.results.report import Report

PART = "part"


def by_part(state: FitState, table: Callable[[FitState], Report], axis: Literal[0, 1] = 0) -> Report:
    """``table`` of each part, under a further level of the index or the columns; or of the one predictor."""
    if not state.model.family.multi_predictor:
        return table(state)
    return stacked(state, {name: table(part.state) for name, part in parts(state).items()}, axis)


def stacked(state: FitState, tables: Mapping[Hashable, Report], axis: Literal[0, 1] = 0) -> Report:
    joined = pd.concat({name: pd.DataFrame(own) for name, own in tables.items()}, axis=axis, names=[PART])
    if "pruned" in joined:
        joined["pruned"] = joined["pruned"].eq(True)
    joined.attrs = dict(next(iter(tables.values())).attrs)
    units = {(name, row): unit for name, own in tables.items() for row, unit in own.attrs["units"].items()}
    notes = dict.fromkeys(note for own in tables.values() for note in own.attrs["notes"])
    return Report.of(joined, state.model.modelled, units, notes)


def flat(name: Hashable) -> str:
    """A coefficient's name, with any part before it."""
    return ": ".join(map(str, name)) if isinstance(name, tuple) else str(name)
