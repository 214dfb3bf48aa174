"""Read a column's cells as numbers or levels, whatever type holds them, or say why they are neither."""

import re
import unicodedata
from collections import Counter, defaultdict
from decimal import Decimal
from itertools import compress
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from semireg.data.source import objects
from semireg.data.table import Levels, Table, Values, which_rows
from semireg.errors import SemiregError, listing
from semireg.util.arrays import Array

_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.ASCII | re.IGNORECASE)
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
_PRINTED_GAPS = ("nan", "NaN", "<NA>")  # what astype(str) makes of a missing value
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))
_MANY = 10  # more spellings than this are measurements, not categories


def label(cell: Any) -> str:
    """A cell as a level's name. Equal numbers get one name; blank text gets the empty one."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="backslashreplace")
    if isinstance(cell, bool | np.bool_):
        return str(bool(cell))
    if isinstance(cell, Integral) or (isinstance(cell, Decimal) and str(cell).isdigit()):
        return str(int(cell))
    if isinstance(cell, Real | Decimal):
        value = float(str(cell)) if isinstance(cell, np.floating) else float(cell)
        cell = int(value) if value.is_integer() and abs(value) < 1e18 else value
    text = unicodedata.normalize("NFC", str(cell)).translate(_INVISIBLE).strip()
    return "" if text in _PRINTED_GAPS else text


def number(name: str) -> float:
    """The number that a level's name spells, or NaN."""
    text = name.replace("\N{MINUS SIGN}", "-")
    return float(text) if _NUMBER.fullmatch(text) else np.nan


def numbers_of(names: tuple[str, ...]) -> Array:
    return np.array([number(name) for name in names], float)


def to_levels(name: str, column: pd.Series) -> Levels:
    """The column's distinct values: in a Categorical's own order, else by size, else alphabetical."""
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    if isinstance(column.dtype, np.dtype) and not column.dtype.isnative:  # pandas cannot hash those
        column = column.astype(column.dtype.newbyteorder())
    try:
        array = column.array
        codes, cells = (array.codes, array.categories) if declared else array.factorize()
    except (TypeError, NotImplementedError) as error:
        raise SemiregError(
            f"column {name!r} holds lists, arrays or images where numbers or text are needed. "
            f"For images, write cnn({name})."
        ) from error
    labels = _labels(cells)
    names = tuple(dict.fromkeys(text for text in labels if text))
    if not declared:
        names = tuple(sorted(names))
        if all(_NUMBER.fullmatch(text) for text in names):
            names = tuple(sorted(names, key=float))
    place = {text: code for code, text in enumerate(names)}
    found = Levels(np.asarray(codes, np.intp), tuple(labels), declared and bool(column.dtype.ordered))
    return found.recode([place.get(text, -1) for text in labels], names)


def _labels(cells: Any) -> list[str]:
    """Text stays as it is spelt, unless the column also holds the number that it spells."""
    distinct = list(_floats(pd.array(cells)) if cells.dtype.kind == "f" else cells.tolist())
    labels = [label(cell) for cell in distinct]
    if cells.dtype.kind != "O":
        return labels
    held = {number(label(cell)) for cell in distinct if _is_number(cell)}
    if held:
        labels = [{"True": "1", "False": "0"}.get(text, text) for text in labels]
        labels = [label(number(text)) if number(text) in held and len(text) < 16 else text for text in labels]
    return labels


def _is_number(cell: Any) -> bool:
    return not isinstance(cell, str | bool) and isinstance(cell, Real | Decimal)


def to_numbers(name: str, column: pd.Series) -> Array:
    """The column as floats, with NaN where it is missing."""
    _refuse_times(name, column)
    if column.dtype.kind in "iufb":
        return _finite(name, _floats(column.array), column.index)
    return levels_to_numbers(name, to_levels(name, column).in_use(), column.index)


def levels_to_numbers(name: str, levels: Levels, index: pd.Index) -> Array:
    values = numbers_of(levels.names)
    if set(levels.names) <= {"False", "True"}:
        values = np.array([text == "True" for text in levels.names], float)
    if np.isnan(values).any():
        raise _not_numbers(name, levels, np.isnan(values), index)
    return _finite(name, np.append(values, np.nan)[levels.codes], index)


def to_images(column: pd.Series) -> Array:
    """The cells as they are, but None where missing, and paths without stray spaces."""

    def clean(cell: Any) -> Any:
        if isinstance(cell, str):
            return cell.strip() or None
        return None if pd.api.types.is_scalar(cell) and pd.isna(cell) else cell

    return objects([clean(cell) for cell in column.array])


def to_values(name: str, column: pd.Series, wary: bool = True) -> Values:
    """Numbers where every cell is one, else levels. If ``wary``, text must not look like spoilt numbers."""
    _refuse_times(name, column)
    if column.dtype.kind in "iuf":
        return to_numbers(name, column)
    levels = to_levels(name, column).in_use()
    if isinstance(column.dtype, pd.CategoricalDtype):
        return levels
    values = numbers_of(levels.names)
    if not np.isnan(values).any():
        return levels_to_numbers(name, levels, column.index)
    if 2 * sum(bool(_DATE.fullmatch(text)) for text in levels.names) > len(values):
        raise _dates(name)
    if wary and _look_like_numbers(levels, ~np.isnan(values)):
        raise _not_numbers(name, levels, np.isnan(values), column.index, f" For categories, write C({name}).")
    return levels


def _look_like_numbers(levels: Levels, numeric: Array) -> bool:
    """Whether most rows or most spellings are numbers, or the rest are censored, or many share a unit."""
    numeric = numeric | [bool(_WITH_COMMA.fullmatch(text)) for text in levels.names]
    units = Counter(found[1] for text in levels.names if (found := _WITH_UNIT.fullmatch(text)))
    counts = levels.counts()
    return bool(
        2 * counts[numeric].sum() > counts.sum()
        or numeric.sum() > max(2, len(numeric) / 2)
        or (numeric.sum() > 1 and all(map(_CENSORED.fullmatch, compress(levels.names, ~numeric))))
        or max(units.values(), default=0) > _MANY
    )


def numbers_in(table: Table, name: str) -> Array:
    values = table.columns[name]
    return levels_to_numbers(name, values.in_use(), table.index) if isinstance(values, Levels) else values


def levels_in(table: Table, name: str) -> Levels:
    values = table.columns[name]
    return values.in_use() if isinstance(values, Levels) else to_levels(name, pd.Series(values))


def refuse_case_variants(name: str, levels: Levels, remedy: str) -> None:
    """`Male` beside `male` is probably a slip, but `AA` beside `Aa` is not, so the user must say."""
    spellings = defaultdict(list)
    for text in levels.names:
        spellings[" ".join(text.casefold().split())].append(repr(text))
    clashes = [" and ".join(found) for found in spellings.values() if len(found) > 1]
    if clashes:
        raise SemiregError(
            f"column {name!r} has values that differ only in letter case or spacing: {listing(clashes)}. "
            f"Spell them one way or, if they are distinct, {remedy}."
        )


def _floats(array: Any) -> Array:
    """As float64. A float32 0.7 becomes 0.7 and not 0.699999988, which would fail ``x >= 0.7``."""
    values = array.to_numpy(np.float64, na_value=np.nan)
    if array.dtype.kind != "f" or getattr(array.dtype, "itemsize", 8) != 4:
        return values
    with np.errstate(all="ignore"):
        scale = 10 ** (6 - np.floor(np.log10(np.abs(values)))).clip(0)
        short = np.rint(values * scale) / scale
        return np.where(short.astype(np.float32) == values, short, values)


def _finite(name: str, values: Array, index: pd.Index) -> Array:
    huge = np.abs(values) > 1e150  # squares of these overflow
    if huge.any():
        raise SemiregError(
            f"column {name!r} has an infinite or enormous value ({values[huge][0]}, in "
            f"{which_rows(index, huge)}). Correct it, or set it to missing."
        )
    return values


def _not_numbers(name: str, levels: Levels, bad: Array, index: pd.Index, more: str = "") -> SemiregError:
    cells = [text for text, is_bad in zip(levels.names, bad, strict=True) if is_bad]
    if any(_WITH_COMMA.fullmatch(text) for text in cells):
        cause = (
            "These look like decimal commas or thousands separators: "
            "read the file with decimal=',' or thousands=','."
        )
    elif any(text[0] in "<>≤≥" for text in cells):
        cause = "These look like values censored at a detection limit: make them numbers or missing."
    else:
        cause = "Remove any units, and set markers for missing values to missing (na_values= in read_csv)."
    rows = which_rows(index, np.append(bad, False)[levels.codes])
    found = f"{listing(map(repr, cells))} ({rows})"
    return SemiregError(f"column {name!r} should hold numbers but has the text {found}. {cause}{more}")


def _refuse_times(name: str, column: pd.Series) -> None:
    cells = column.array.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    if cells.dtype.kind == "c":
        raise SemiregError(f"column {name!r} holds complex numbers. Use their real part or their modulus.")
    if cells.dtype.kind in "mMO" and pd.api.types.infer_dtype(cells) in _TIMES and column.notna().any():
        raise _dates(name)


def _dates(name: str) -> SemiregError:
    return SemiregError(
        f"column {name!r} holds dates or durations, which have no one unit. "
        f"Turn it into a number, such as years since a fixed day; for a few categories, write C({name})."
    )
