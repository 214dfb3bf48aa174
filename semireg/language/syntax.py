"""Small, bounded helpers for Python syntax trees."""

import ast
import warnings
from typing import Any

import numpy as np

from semireg.errors import SemiregError

MAX_LENGTH = 100_000
MAX_DEPTH = 50
MAX_ITEMS = 1_000


def parse(text: str) -> ast.expr:
    if len(text) > MAX_LENGTH:
        raise SemiregError(f"an expression is longer than the limit of {MAX_LENGTH:,} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise SemiregError(
            f"cannot read {text[:200]!r} in the formula. Put names with spaces or symbols in backticks."
        ) from error
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return tree
    raise SemiregError(f"{text[:60]!r} is nested deeper than the limit of {MAX_DEPTH} levels.")


def dotted(node: ast.AST) -> str | None:
    """``a.b.c`` as text, if the node is no more than that."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (base := dotted(node.value)):
        return f"{base}.{node.attr}"
    return None


def literal(value: Any) -> ast.expr:
    """A constant, or a short list of them, as syntax."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float) and np.isnan(value):
        raise SemiregError("a number in the formula is undefined (NaN).")
    if isinstance(value, int | float) and value < 0:
        # As a bare constant, -2 ** x would be written without its brackets.
        return ast.UnaryOp(ast.USub(), ast.Constant(-value))
    if value is None or isinstance(value, bool | int | float | str):
        return ast.Constant(value)
    if isinstance(value, list | tuple | range) and len(value) <= MAX_ITEMS:
        return ast.List([literal(item) for item in value], ast.Load())
    raise SemiregError(f"a formula can hold numbers, text and lists of up to {MAX_ITEMS:,} of them.")
