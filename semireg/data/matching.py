"""Match the levels of new data to those that a model was fitted on."""

import numpy as np
import pandas as pd

from semireg.data.floats import nearest_but_for_noise
from semireg.data.labels import number, numbers_of
from semireg.data.table import Levels, which_rows
from semireg.errors import SemiregError, listing, nearest
from semireg.util.arrays import Array

_BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}
_LARGEST_EXACT = 2**53  # larger identifiers may round to one float


def match(levels: Levels, known: tuple[str, ...]) -> list[int]:
    """Each level's place among the ``known`` ones, or -1. The same number matches in any spelling."""
    if levels.names == known:
        return list(range(len(known)))
    place: dict[str | float, int] = {text: code for code, text in enumerate(known)}
    if all(text in place for text in levels.names):
        return [place[text] for text in levels.names]
    values = [_value(text) for text in known]
    if not np.isnan(values).any() and len(set(values)) == len(values):
        place |= {value: code for code, value in enumerate(values)}
    return [place.get(text, place.get(_value(text), -1)) for text in levels.names]


def _value(text: str) -> float:
    value = _BOOLEAN_VALUES.get(text.lower(), number(text))
    return value if abs(value) < _LARGEST_EXACT else np.nan


def conform(
    name: str, levels: Levels, known: tuple[str, ...], index: pd.Index, excused: Array | bool = False
) -> Levels:
    """Recode ``levels`` to the ``known`` ones; any other is an error, or missing in ``excused`` rows."""
    places = np.array(match(levels, known), int)
    if (places < 0).any() and np.isfinite(known_values := numbers_of(known)).all():
        for code in np.flatnonzero(places < 0):
            places[code] = nearest_but_for_noise(number(levels.names[code]), known_values)
    result = levels.recode(places, known)
    unseen = (result.codes < 0) & (levels.codes >= 0) & np.logical_not(excused)
    if unseen.any():
        names = levels[unseen].in_use().names
        raise SemiregError(
            f"column {name!r} has the value {listing(map(repr, names))} ({which_rows(index, unseen)}), "
            f"which the model was not fitted on. Known values: {listing(known, 20)}. "
            + (nearest(names[0], known) or "Recode it, or set it to missing.")
        )
    return result
