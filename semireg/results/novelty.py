"""Rows unlike those that the model was fitted on."""

import numpy as np
from scipy.special import bdtrc

from semireg.data.table import Table
from semireg.errors import listing
from semireg.model.model import Design
from semireg.model.state import FitState
from semireg.util.arrays import Array
from semireg.util.notices import warn

EXPECTED = 0.05  # the most that are flagged among ordinary rows
FAR = 0.7  # of the training range, beyond either end
# A warning needs this many times the expected flags, and this small a chance of so many.
_EXCESS, _CHANCE = 4, 1e-4


def scores(state: FitState, table: Table, design: Design) -> Array:
    """Above 1 is flagged."""
    return np.maximum(state.model.profile.score(table), design.novelty)


def warn_if_unfamiliar(state: FitState, table: Table, found: Array) -> None:
    """One warning, for values far outside the training range or for far more flags than chance gives."""
    far = []
    for variable in state.model.variables:
        if variable.kind == "number" and table.size:
            values, (low, high) = table.raw(variable.name), variable.outer or (variable.low, variable.high)
            margin = FAR * (high - low)
            if np.fmin.reduce(values) < low - margin or np.fmax.reduce(values) > high + margin:
                far.append(f"{variable.name} (fitted on about {variable.low:g} to {variable.high:g})")
    flagged, count = int((found > 1).sum()), int((found >= 0).sum())
    if far:
        warn(
            "extrapolation",
            f"some values are far outside the training range of {listing(far)}. "
            "Their predictions are extrapolations.",
        )
    elif flagged > _EXCESS * EXPECTED * count and bdtrc(flagged - 1, count, EXPECTED) < _CHANCE:
        warn(
            "unfamiliar_rows",
            f"{flagged:,} of {count:,} rows are unlike the training data, where up to {EXPECTED:.0%} is "
            "expected. Their predictions may be wrong; see novelty().",
        )
