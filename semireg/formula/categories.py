"""The parts of an expression that treat a column as categories."""

import ast
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from semireg.data.checks import refuse_case_variants
from semireg.data.labels import are_booleans, folded, label, number, numbers_of
from semireg.data.markers import refuse_markers, refuse_unranked
from semireg.data.table import Levels, Table
from semireg.errors import SemiregError, suggestion
from semireg.formula.operators import operate
from semireg.formula.syntax import column_name, columns_in, dotted, literal


class Comparison(NamedTuple):
    """``operand == value`` or ``operand != value``; if it ``is_list``, ``operand.isin(values)``."""

    operand: ast.expr
    values: list[object]
    is_list: bool


def comparison(node: ast.AST) -> Comparison | None:
    """The node as a comparison with constants, if it is one."""
    items: Sequence[ast.expr]
    match node:
        case (
            ast.Compare(left=operand, ops=[ast.Eq() | ast.NotEq()], comparators=[ast.Constant(value=value)])
            | ast.Compare(left=ast.Constant(value=value), ops=[ast.Eq() | ast.NotEq()], comparators=[operand])
        ):
            return Comparison(operand, [value], is_list=False)
        case ast.Call(
            func=ast.Attribute(value=operand, attr="isin"),
            args=[ast.List(elts=items) | ast.Tuple(elts=items)],
        ):
            pass
        case ast.Call(args=[operand, ast.List(elts=items) | ast.Tuple(elts=items)]) if (
            dotted(node.func) == "np.isin"
        ):
            pass
        case _:
            return None
    values: list[object] = [item.value for item in items if isinstance(item, ast.Constant)]
    return Comparison(operand, values, is_list=True) if len(values) == len(items) else None


def levels_of(node: ast.AST | None, table: Table) -> Levels | None:
    """A categorical column, also inside calls that leave it and its order as they are."""
    if (name := column_name(node)) is not None:
        return values if isinstance(values := table.columns[name], Levels) else None
    match node:
        case (
            ast.Call(func=ast.Name(id="C" | "I"), args=[inner])
            | ast.Call(func=ast.Attribute(value=inner, attr="astype"), args=[ast.Constant(value="category")])
        ):
            return levels_of(inner, table)
    return None


def category_operand(node: ast.AST) -> ast.AST | None:
    """What ``node`` treats as a category, if anything."""
    match node:
        case ast.Call(func=ast.Name(id="C"), args=[inner]):
            return inner
        case ast.Call(func=ast.Attribute(value=inner, attr="map"), args=[ast.Dict(keys=keys)]):
            is_text = all(isinstance(key, ast.Constant) and isinstance(key.value, str) for key in keys)
            return inner if is_text else None
    found = comparison(node)
    return found.operand if found and all(isinstance(value, str) for value in found.values) else None


def _compared_levels(tree: ast.expr, table: Table) -> Iterator[tuple[Comparison, Levels]]:
    for found in filter(None, map(comparison, ast.walk(tree))):
        if (levels := levels_of(found.operand, table)) is not None:
            yield found, levels


def refuse_absent_levels(term: str, tree: ast.expr, table: Table) -> None:
    """A misspelt level, or a label's code, would be False in every row, which another condition can hide."""
    for found, levels in _compared_levels(tree, table):
        has_numbers = are_booleans(levels.names) or not np.isnan(numbers_of(levels.names)).all()
        for value in found.values:
            text = label(value)
            if text in levels.names:
                continue
            if isinstance(value, str) and np.isnan(number(text)):
                is_mistake = not found.is_list or folded(text) in map(folded, levels.names)
            else:
                is_mistake = not has_numbers
            if is_mistake:
                advice = suggestion(text, levels.names)
                raise SemiregError(f"{term} looks for {value!r}, which no row has. {advice}")


def refuse_overlooked_levels(tree: ast.expr, table: Table) -> None:
    """``dx == 'malignant'`` would count the rows with `Malignant` or `?` as benign. ``C(dx)`` allows that."""
    compared = list(_compared_levels(tree, table))
    named = {label(value) for found, _ in compared for value in found.values}
    for found, levels in compared:
        if any(dotted(node) == "C" for node in ast.walk(found.operand)):
            continue
        name, names = columns_in(found.operand)[0], levels.in_use().names
        for text in map(label, found.values):
            twins = [other for other in names if folded(other) == folded(text) and other not in named]
            if twins and not _are_genotypes(text, names):
                refuse_case_variants(name, sorted([text, *twins]), f"write C({name})")
        refuse_markers(name, levels, table.index, f"write C({name})", meant=named)


def _are_genotypes(text: str, names: Sequence[str]) -> bool:
    """Whether ``text`` is one of AA, Aa and aa, in a column that has the heterozygote."""
    letter = text[:1].lower()
    return text.lower() == 2 * letter and letter.upper() + letter in names


def compare_by_rank(node: ast.Compare, table: Table) -> ast.expr:
    """As in pandas, ``stage > 'II'`` follows an ordered Categorical's order."""
    match node:
        case ast.Compare(
            ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as op], comparators=[ast.Constant(value=value)]
        ):
            levels = levels_of(node.left, table)
            if levels is not None and levels.ordered and label(value) in levels.names:
                refuse_unranked(f"comparing {columns_in(node)[0]} by its order", levels.names)
                chosen = operate(op, np.arange(len(levels.names)), levels.names.index(label(value)))
                names = literal(list(compress(levels.names, chosen)))
                return ast.Call(ast.Attribute(node.left, "isin"), [names], [])
    return node
