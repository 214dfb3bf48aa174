"""Levels that may stand for a missing value.

A marker, such as ``.`` or ``NA``, is what a program writes for one. A non-answer, such as ``Unknown``, is
what a person writes: it may be a real level, but it has no rank.
"""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from semireg.data.labels import folded, numbers_of
from semireg.data.table import Levels, which_rows
from semireg.errors import SemiregError, listing

_MARKER = re.compile(
    r"""
    \.+ | \.[a-z_]                                          # SAS, SPSS and Stata
    | NA | na | NaT | \\N                                    # Na is sodium
    | (?i: \#?n/a | n\.a\.? | <na> | nan | \(?null\)? )
    | \#[A-Z/0]+[!?]                                        # a spreadsheet's errors
    | \?+ | [-\u2013\u2014\u2212]+
    """,
    re.VERBOSE,
)
_DASHES = "-\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}"
_NINES = re.compile(r"-9+|99+")
_NON_ANSWER = re.compile(
    r"""
    (\W?-?\d+\W+)?                                          # its code, as in "9. Unknown"
    ( unknown | unk | do(n.?t|\ not)\ know | dk | (un|not\ )sure | refused
    | missing | no\ (answer|response|data) | (prefer\ not|declined)\ to\ \w+ | unspecified | undetermined
    | not\ (known|stated|applicable|available|answered|asked|assessed|done|evaluable)
    | not\ (recorded|reported|specified)
    )
    (\ ?([/,(]|or\ ).*)?                                    # as in "Don't know/Refused"
    """,
    re.VERBOSE,
)
_MISSING_CODE = re.compile(r"-?(9*[789]|77+|88+)")
_CODE_GAP = 3  # a scale of 0 to 6 has 9 as its code for missing


def markers_among(names: Collection[str]) -> list[str]:
    found = [name for name in names if _MARKER.fullmatch(name)]
    if any("+" in name for name in names):  # then a dash is a negative result
        found = [name for name in found if name.strip(_DASHES)]
    numbers = [name for name, value in zip(names, numbers_of(names), strict=True) if not np.isnan(value)]
    if len(numbers) == 1 and len(names) > 1 and _NINES.fullmatch(numbers[0]):
        found += numbers
    return found


def refuse_markers(
    name: str, levels: Levels, index: pd.Index, remedy: str, meant: Collection[str] = ()
) -> None:
    """``remedy`` keeps a marker as a level, and ``meant`` are those known to be levels."""
    if found := [text for text in markers_among(levels.in_use().names) if text not in meant]:
        rows = which_rows(index, levels.rows_with(found))
        raise SemiregError(
            f"column {name!r} has {listing(map(repr, found))} ({rows}), "
            "which looks like a marker for a missing value. Set it to missing (na_values= in read_csv) or, "
            f"if it is a real level, {remedy}."
        )


def _without_answer(names: Sequence[str]) -> set[str]:
    return {name for name in names if _NON_ANSWER.fullmatch(folded(name))}.union(markers_among(names))


def is_alphabetical(names: Sequence[str]) -> bool:
    """Whether the order may be no one's choice."""
    return all(first < second for first, second in pairwise(names))


def default_reference(names: Sequence[str], ordered: bool = False) -> int:
    """The place of the first level, passing over ``Unknown`` and ``None`` unless someone put them first."""
    if ordered:  # by Stata's codes, perhaps; none is the natural start of a scale
        passed = _without_answer(names)
    elif is_alphabetical(names):
        passed = _without_answer(names) | {name for name in names if folded(name) == "none"}
    else:
        return 0
    return next((place for place, name in enumerate(names) if name not in passed), 0)


def refuse_unranked(what: str, names: Sequence[str]) -> None:
    """A non-answer at an end of a scale would rank as its extreme. In the middle, someone placed it there."""
    unranked = _without_answer(names)
    # Stata shows a code that has no label as its number.
    if np.isnan(numbers_of(names[1:-1])).all() and len(names) > 2:
        unranked.update(name for name in names if _MISSING_CODE.fullmatch(name))
    if found := [repr(name) for name in (names[0], names[-1]) if name in unranked]:
        raise SemiregError(
            f"{what} would rank {listing(found)} at an end of the scale {listing(names, 12)}. "
            "Set it to missing or, if it does have that rank, rename it."
        )


def refuse_missing_codes(what: str, names: Sequence[str]) -> None:
    """Refuse the likes of 1, 2, 3, 9. ``names`` spell rising numbers."""
    values = numbers_of(names)
    steps = np.diff(values)
    for gap in np.flatnonzero(steps >= _CODE_GAP).tolist():
        below, above = slice(gap + 1), slice(gap + 1, None)
        for scale, codes in ((values[below], names[above]), (values[above], names[below])):
            is_scale = len(scale) > 1 and (np.diff(scale) == 1).all()
            if is_scale and all(map(_MISSING_CODE.fullmatch, codes)) and "9" in "".join(codes):
                raise SemiregError(
                    f"{what} has the classes {scale[0]:g} to {scale[-1]:g}, and also {listing(codes)}, which "
                    "looks like a code for a missing value. Set it to missing or, if it is a real class, "
                    "pass pd.Categorical(values, ordered=True)."
                )
