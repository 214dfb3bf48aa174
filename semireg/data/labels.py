"""A cell as the name of a level, and a name as the number that it spells."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal
from numbers import Integral, Real

import numpy as np

from semireg.data.floats import is_sas_zero
from semireg.util.arrays import Array

NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.ASCII | re.IGNORECASE)
BOOLEANS = ("False", "True")
_PRINTED_MISSING = ("nan", "NaN", "<NA>")  # what astype(str) makes of a missing value
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))
_LONGEST_WHOLE = 1e18  # larger floats are written with an exponent


def label(cell: object) -> str:
    """A cell as a level's name. Equal numbers get one name; blank text gets the empty one."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="backslashreplace")
    if isinstance(cell, bool | np.bool_):
        return str(bool(cell))
    if isinstance(cell, Integral) or (isinstance(cell, Decimal) and str(cell).isdigit()):
        return str(int(cell))
    if isinstance(cell, Real | Decimal):
        value = float(str(cell)) if isinstance(cell, np.floating) else float(cell)
        value = 0.0 if is_sas_zero(value) else value
        cell = int(value) if value.is_integer() and abs(value) < _LONGEST_WHOLE else value
    text = unicodedata.normalize("NFC", str(cell)).translate(_INVISIBLE).strip()
    return "" if text in _PRINTED_MISSING else text


def number(name: str) -> float:
    """The number that a level's name spells, or NaN."""
    text = name.replace("\N{MINUS SIGN}", "-")
    value = float(text) if NUMBER.fullmatch(text) else np.nan
    return 0.0 if is_sas_zero(value) else value


def numbers_of(names: Iterable[str]) -> Array:
    return np.array([number(name) for name in names], float)


def as_written(names: Sequence[str]) -> list[Hashable]:
    """Levels as the user's column has them: numbers if each spells one, and otherwise text."""
    values = numbers_of(names)
    if np.isnan(values).any():
        return list(names)
    return [int(value) if value.is_integer() else value for value in values.tolist()]


def is_number(cell: object) -> bool:
    return not isinstance(cell, str | bool) and isinstance(cell, Real | Decimal)


def are_booleans(names: Iterable[str]) -> bool:
    return set(names) <= set(BOOLEANS)


def folded(name: str) -> str:
    """The name without regard to letter case or spacing."""
    return " ".join(name.casefold().split())
