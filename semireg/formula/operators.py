"""Arithmetic on numbers, and comparisons of categories."""

import ast
from typing import Any

import numpy as np
import pandas as pd

from semireg.data.cells import to_levels
from semireg.data.labels import label
from semireg.data.matching import match
from semireg.errors import listing
from semireg.util.arrays import Array

type Value = Any  # what a formula computes: a column, a constant, a list or a dict; its user checks which

MAX_TEXT = 200

OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.BitAnd: np.bitwise_and,
    ast.BitOr: np.bitwise_or,
    ast.Invert: np.invert,
}


def operate(op: ast.AST, *operands: Value) -> Value:
    if isinstance(op, ast.BitAnd | ast.BitOr | ast.Invert):
        if any(np.asarray(x).dtype != bool for x in operands):
            raise ValueError("&, | and ~ join conditions, each in brackets: (a > 1) & (b == 2)")
    elif isinstance(op, ast.Eq | ast.NotEq) and any(_is_text(single(x)) for x in operands):
        column, value = sorted(operands, key=np.ndim, reverse=True)
        same = np.equal(level_names(column), level_names(value)) if np.ndim(value) else is_in(column, [value])
        return same if isinstance(op, ast.Eq) else ~same
    else:
        operands = tuple(map(floats, operands))
    return OPERATORS[type(op)](*operands)


def _is_text(x: Value) -> bool:
    return np.asarray(x).dtype.kind in "UO"


def floats(x: Value) -> Array:
    """Arithmetic is in floats, so nothing wraps around and True + True is 2."""
    if np.asarray(single(x)).dtype.kind not in "iufb":
        raise ValueError("it does arithmetic on text, or orders it. Test categories with == or .isin([...])")
    return np.asarray(x, float)


def level_names(x: Array) -> Array:
    return to_levels("", pd.Series(x)).cells()


def _places(x: Value, items: Value) -> Array:
    """Each cell's place among ``items``, or -1. A number matches itself written as text."""
    if not isinstance(items, list) or any(item is None or isinstance(item, list | dict) for item in items):
        raise ValueError("it needs numbers or text to compare with")
    names = tuple(map(label, items))
    found = to_levels("", pd.Series(single(x)))
    exact = [names.index(name) if name in names else -1 for name in found.names]
    return found.recode(exact if _is_text(x) else match(found, names), names).codes


def is_in(x: Value, items: Value) -> Array:
    return _places(x, items) >= 0


def recode(x: Array, table: Value) -> Array:
    if not isinstance(table, dict):
        raise ValueError("map takes a dict")
    place = _places(x, list(table))
    if (place < 0).any():
        raise ValueError(f"the dict lacks {listing(np.unique(level_names(x)[place < 0]))}")
    return np.array([single(value) for value in table.values()])[place]


def single(x: Value) -> Value:
    """``x``, if it is one value or one column."""
    if (
        x is None
        or isinstance(x, list | dict)
        or np.ndim(x) > 1
        or (isinstance(x, str) and len(x) > MAX_TEXT)
    ):
        raise ValueError("it has None, a list, a matrix or long text where a value or a column is needed")
    return x
