"""Refuse columns that would be misread: mistyped numbers, dates, and levels that are spelt two ways."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import compress

import numpy as np
import pandas as pd

from semireg.data.floats import LARGEST
from semireg.data.labels import folded, is_number, label, number, numbers_of
from semireg.data.table import Levels, which_rows
from semireg.errors import SemiregError, listing
from semireg.util.arrays import Array

_WITH_COMMA = re.compile(r"[+-]?\d[\d. ]*,[\d,.]+")
_WITH_UNIT = re.compile(r"\W{0,3}\d[\d.,' :/]*+(.*)")
_CENSORED = re.compile(r"[<>≤≥]=? ?[\d.]+")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|(?:19|20)\d\d-[01]\d|\d\d?([-/.])\d\d?\3(\d\d|\d{{4}})"
    rf"|(\d\d?\W?{_MONTH}\W{{0,2}}|{_MONTH}\W{{1,2}}\d\d?\W{{1,2}})(\d\d|\d{{4}}))([T :]\d.*)?",
    re.IGNORECASE,
)
_TIMES = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period")
_MOST_CATEGORIES = 10  # more numbers than this are measurements
_LONGEST_SCALE = 12  # points of a rating scale, or months


def refuse_infinite(name: str, values: Array, index: pd.Index) -> None:
    huge = np.abs(values) > LARGEST
    if huge.any():
        raise SemiregError(
            f"column {name!r} has an infinite or enormous value ({values[huge][0]}, in "
            f"{which_rows(index, huge)}). Correct it, or set it to missing."
        )


def refuse_complex_or_dates(name: str, column: pd.Series) -> None:
    cells = column.array.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    if cells.dtype.kind == "c":
        raise SemiregError(f"column {name!r} holds complex numbers. Use their real part or their modulus.")
    if cells.dtype.kind in "mMO" and pd.api.types.infer_dtype(cells) in _TIMES and column.notna().any():
        raise _dates_error(name)


def refuse_dates_as_text(name: str, levels: Levels) -> None:
    dates = sum(bool(_DATE.fullmatch(text)) for text in levels.names)
    if dates > len(levels.names) / 2:
        raise _dates_error(name)


def _dates_error(name: str) -> SemiregError:
    return SemiregError(
        f"column {name!r} holds dates or durations, which have no one unit. "
        f"Turn it into a number, such as years since a fixed day; for a few categories, write C({name})."
    )


def refuse_mistyped_numbers(name: str, levels: Levels, index: pd.Index) -> None:
    """Measurements with some text among them would otherwise get a coefficient for each value."""
    is_text = np.isnan(numbers_of(levels.names))
    numeric = ~is_text | [bool(_WITH_COMMA.fullmatch(text)) for text in levels.names]
    units = Counter(found[1] for text in levels.names if (found := _WITH_UNIT.fullmatch(text)))
    counts = levels.counts()
    most_rows = counts[numeric].sum() > counts.sum() / 2
    most_values = numeric.sum() > max(2, len(numeric) / 2)
    rest_censored = numeric.sum() > 1 and all(map(_CENSORED.fullmatch, compress(levels.names, ~numeric)))
    share_a_unit = max(units.values(), default=0) > _MOST_CATEGORIES
    if most_rows or most_values or rest_censored or share_a_unit:
        raise SemiregError(f"{text_among_numbers(name, levels, index)} For categories, write C({name}).")


def refuse_labelled_numbers(name: str, dtype: pd.CategoricalDtype, levels: Levels) -> None:
    """``read_stata`` and ``read_spss`` make a Categorical of any numbers that have a value label.

    They do so for 999=Unknown, even if no row has it. Stata's are ordered, and SPSS's hold floats.
    """
    cells = dtype.categories.tolist()
    texts = [text for text in map(label, cells) if text and np.isnan(number(text))]
    numbers = np.count_nonzero(~np.isnan(numbers_of(levels.names)))
    remedy = f"convert it with pd.to_numeric. For categories, write C({name})."
    if texts and (sum(map(is_number, cells)) > 1 or numbers > max(_MOST_CATEGORIES, len(texts))):
        raise SemiregError(
            f"column {name!r} holds numbers with the label {listing(map(repr, texts))} among them. "
            f"Set each label to missing or to the number that it stands for, and {remedy}"
        )
    if numbers > _LONGEST_SCALE and not texts and (dtype.ordered or dtype.categories.dtype.kind == "f"):
        raise SemiregError(
            f"column {name!r} is a Categorical of {numbers:,} numbers ({listing(levels.names, 3)}), as a "
            f"measurement with value labels is when read from Stata or SPSS. For a measurement, {remedy}"
        )


def text_among_numbers(name: str, levels: Levels, index: pd.Index) -> str:
    """A message that shows the cells that are not numbers, and their likely cause."""
    is_text = np.isnan(numbers_of(levels.names))
    cells = list(compress(levels.names, is_text))
    if any(_WITH_COMMA.fullmatch(text) for text in cells):
        cause = (
            "These look like decimal commas or thousands separators: "
            "read the file with decimal=',' or thousands=','."
        )
    elif any(text[0] in "<>≤≥" for text in cells):
        cause = "These look like values censored at a detection limit: make them numbers or missing."
    else:
        cause = "Remove any units, and set markers for missing values to missing (na_values= in read_csv)."
    found = f"{listing(map(repr, cells))} ({which_rows(index, levels.rows_with(cells))})"
    return f"column {name!r} should hold numbers but has the text {found}. {cause}"


def refuse_case_variants(name: str, names: Iterable[str], remedy: str) -> None:
    """`Male` beside `male` is probably a typing error, but `AA` beside `Aa` is not, so the user must say."""
    spellings = defaultdict(list)
    for text in names:
        spellings[folded(text)].append(repr(text))
    clashes = [" and ".join(found) for found in spellings.values() if len(found) > 1]
    if clashes:
        raise SemiregError(
            f"column {name!r} has values that differ only in letter case or spacing: {listing(clashes)}. "
            f"Spell them one way or, if they are distinct, {remedy}."
        )
