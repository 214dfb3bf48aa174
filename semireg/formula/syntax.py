"""Small, bounded helpers for Python syntax trees."""

import ast
import warnings
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from semireg.errors import SemiregError

MAX_LENGTH = 100_000
MAX_DEPTH = 150
MAX_ITEMS = 1_000
_ASSOCIATIVE = (ast.Add, ast.Sub, ast.Mult, ast.BitAnd, ast.BitOr)

# An unclosed string runs to the end, so that no search goes over the text twice.
STRING = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*+{quote}?" for quote in "'\"")
NAME = r"[^\W\d][\w.]*"


def parse(text: str) -> ast.expr:
    return within_depth(parse_any_depth(text), text)


def parse_any_depth(text: str) -> ast.expr:
    if len(text) > MAX_LENGTH:
        raise SemiregError(f"an expression is longer than the limit of {MAX_LENGTH:,} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise SemiregError(
            f"cannot read {text[:200]!r} in the formula. Put names with spaces or symbols in backticks."
        ) from error


def is_too_deep(tree: ast.expr) -> bool:
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return False
    return True


def within_depth(tree: ast.expr, text: str) -> ast.expr:
    """Python nests a sum as deep as it is long, so a long one is regrouped as ``(a + b) + (c + d)``."""
    if not is_too_deep(tree):
        return tree
    nodes: list[ast.AST] = [tree]
    for node in nodes:  # recursion would overflow
        if isinstance(node, ast.BinOp) and isinstance(node.op, _ASSOCIATIVE):
            op, operands = _chain(node)
            half = len(operands) // 2
            node.left, node.op, node.right = _halved(op, operands[:half]), op, _halved(op, operands[half:])
            nodes.extend(operands)
        else:
            nodes.extend(ast.iter_child_nodes(node))
    if is_too_deep(tree):
        raise SemiregError(f"{text[:60]!r} is nested deeper than the limit of {MAX_DEPTH} levels.")
    return tree


def _chain(last: ast.BinOp) -> tuple[ast.operator, list[ast.expr]]:
    """``a + b - c`` as its one operator and its operands, ``a, b, -c``."""
    is_sum = isinstance(last.op, ast.Add | ast.Sub)
    node: ast.expr = last
    operands = []
    while isinstance(node, ast.BinOp) and isinstance(
        node.op, (ast.Add, ast.Sub) if is_sum else type(last.op)
    ):
        operands.append(ast.UnaryOp(ast.USub(), node.right) if isinstance(node.op, ast.Sub) else node.right)
        node = node.left
    return ast.Add() if is_sum else last.op, [node, *reversed(operands)]


def _halved(op: ast.operator, operands: list[ast.expr]) -> ast.expr:
    half = len(operands) // 2
    return ast.BinOp(_halved(op, operands[:half]), op, _halved(op, operands[half:])) if half else operands[0]


def dotted(node: ast.AST) -> str | None:
    """``a.b.c`` as text, if the node is no more than that."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (base := dotted(node.value)):
        return f"{base}.{node.attr}"
    return None


def map_children(node: ast.expr, rewrite: Callable[[ast.expr], ast.expr]) -> ast.expr:
    """Replace, in place, each expression that is directly inside ``node``."""
    for field, child in ast.iter_fields(node):
        if isinstance(child, list):
            setattr(node, field, [rewrite(item) if isinstance(item, ast.expr) else item for item in child])
        elif isinstance(child, ast.expr):
            setattr(node, field, rewrite(child))
    return node


def column_name(node: ast.AST | None) -> str | None:
    """The name in ``Q('name')``, if the node is no more than that."""
    match node:
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
            return name
    return None


def columns_in(tree: ast.AST) -> list[str]:
    """The name of each column, as often as it occurs."""
    return [name for node in ast.walk(tree) if (name := column_name(node)) is not None]


def literal(value: object) -> ast.expr:
    """A constant, or a short list of them, as syntax."""
    if isinstance(value, np.generic | np.ndarray | pd.Index) and value.size <= MAX_ITEMS:
        value = value.tolist()
    if isinstance(value, float) and np.isnan(value):
        raise SemiregError("a number in the formula is undefined (NaN).")
    if isinstance(value, int | float) and value < 0:
        # As a bare constant, -2 ** x would be written without its brackets.
        return ast.UnaryOp(ast.USub(), ast.Constant(-value))
    if value is None or isinstance(value, bool | int | float | str):
        return ast.Constant(value)
    if isinstance(value, list | tuple | range | set | frozenset) and len(value) <= MAX_ITEMS:
        return ast.List([literal(item) for item in value], ast.Load())
    if isinstance(value, Mapping) and len(value) <= MAX_ITEMS:
        return ast.Dict([literal(key) for key in value], [literal(item) for item in value.values()])
    raise SemiregError(
        f"a variable in a formula must be a number, text or a list of up to {MAX_ITEMS:,} of them, but one "
        f"is a {type(value).__name__}. If it has a value for each row, make it a column of the data."
    )
