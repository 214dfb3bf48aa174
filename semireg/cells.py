"""Read a column's cells as numbers or levels, whatever type holds them, or say why they are neither."""

import datetime
import re
import unicodedata
from collections import defaultdict
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from semireg.arrays import Array
from semireg.errors import SemiregError, listing
from semireg.source import objects
from semireg.table import Levels, Table, Values, which_rows

_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.ASCII | re.IGNORECASE)
_WITH_COMMA = re.compile(r"[+-]?\d[\d. ]*,[\d,.]+")
_WITH_UNIT = re.compile(r"[<>≤≥=~$€£ ]*[+-]?\d[\d.,]* ?[^\d\s]{0,8}")
_DATE = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])(\d\d?|[A-Za-z]{3})\3(\d\d|\d{4}))([T ]\d.*)?")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff"))
_MANY = 10  # more spellings than this are measurements, not categories


def label(cell: Any) -> str:
    """A cell as a level's name. Equal numbers get one name; blank text gets the empty one."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", str(cell)).translate(_INVISIBLE).strip()
    if isinstance(cell, bool | np.bool_):
        return str(bool(cell))
    if isinstance(cell, Integral):
        return str(int(cell))
    if isinstance(cell, Real | Decimal):
        value = float(str(cell)) if isinstance(cell, np.floating) else float(cell)
        return str(int(value)) if value.is_integer() and abs(value) < 1e18 else repr(value)
    return str(cell)


def number(name: str) -> float:
    """The number that a level's name spells, or NaN."""
    text = name.replace("\N{MINUS SIGN}", "-")
    return float(text) if _NUMBER.fullmatch(text) else np.nan


def numbers_of(names: tuple[str, ...]) -> Array:
    return np.array([number(name) for name in names], float)


def to_levels(name: str, column: pd.Series) -> Levels:
    """The column's distinct values: in a Categorical's own order, else by size, else alphabetical."""
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    try:
        codes, cells = (
            (column.array.codes, column.array.categories) if declared else pd.factorize(column.array)
        )
    except (TypeError, NotImplementedError) as error:
        raise SemiregError(
            f"column {name!r} holds lists, arrays or images where numbers or text are needed. "
            f"For images, write cnn({name})."
        ) from error
    labels = [label(cell) for cell in cells]
    names = tuple(dict.fromkeys(text for text in labels if text))
    if not declared:
        names = tuple(sorted(names))
        if all(_NUMBER.fullmatch(text) for text in names):
            names = tuple(sorted(names, key=float))
    place = {text: code for code, text in enumerate(names)}
    found = Levels(np.asarray(codes, np.intp), tuple(labels), declared and bool(column.dtype.ordered))
    return found.recode([place.get(text, -1) for text in labels], names)


def to_numbers(name: str, column: pd.Series) -> Array:
    """The column as floats, with NaN where it is missing."""
    _refuse_times(name, column)
    if column.dtype.kind in "iufb":
        return _finite(name, column.to_numpy(np.float64, na_value=np.nan), column.index)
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


def to_values(name: str, column: pd.Series) -> Values:
    """Numbers where every cell is one; levels for text, booleans and Categoricals."""
    _refuse_times(name, column)
    if column.dtype.kind in "iuf":
        return to_numbers(name, column)
    levels = to_levels(name, column).in_use()
    if isinstance(column.dtype, pd.CategoricalDtype):
        return levels
    values = numbers_of(levels.names)
    if not np.isnan(values).any():
        return levels_to_numbers(name, levels, column.index)
    numeric = ~np.isnan(values) | [bool(_WITH_COMMA.fullmatch(text)) for text in levels.names]
    counts = levels.counts()
    if (
        2 * counts[numeric].sum() > counts.sum()
        or numeric.sum() > max(2, len(numeric) / 2)
        or sum(bool(_WITH_UNIT.fullmatch(text)) for text in levels.names) > max(_MANY, len(numeric) / 2)
    ):
        raise _not_numbers(name, levels, np.isnan(values), column.index, f" For categories, write C({name}).")
    if 2 * sum(bool(_DATE.fullmatch(text)) for text in levels.names) > len(numeric):
        raise _dates(name)
    return levels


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
        cause = "These look like decimal commas or thousands separators: read the file with decimal=',' or thousands=','."
    elif any(text[0] in "<>≤≥" for text in cells):
        cause = "These look like values censored at a detection limit: replace them with numbers or set them to missing."
    else:
        cause = "Remove any units, and set markers for missing values to missing (na_values= in read_csv)."
    rows = which_rows(index, np.append(bad, False)[levels.codes])
    return SemiregError(
        f"column {name!r} should hold numbers but has the text {listing(map(repr, cells))} ({rows}). {cause}{more}"
    )


def _refuse_times(name: str, column: pd.Series) -> None:
    kinds = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64, pd.Period)
    if column.dtype.kind == "c":
        raise SemiregError(f"column {name!r} holds complex numbers. Use their real part or their modulus.")
    if column.dtype.kind in "mM" or (
        column.dtype.kind == "O" and any(isinstance(cell, kinds) for cell in column.array[:20])
    ):
        raise _dates(name)


def _dates(name: str) -> SemiregError:
    return SemiregError(
        f"column {name!r} holds dates or durations, which have no one unit. "
        "Turn it into a number, such as years since a fixed day."
    )
