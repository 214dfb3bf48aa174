"""The parts of an expression that treat a column as categories."""

import ast
from collections.abc import Sequence
from itertools import compress

import numpy as np

from semireg.data.labels import label, number
from semireg.data.table import Levels, Table
from semireg.errors import SemiregError, suggestion
from semireg.formula.operators import operate
from semireg.formula.syntax import column_name, literal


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
    items: Sequence[ast.expr | None]
    match node:
        case ast.Call(func=ast.Name(id="C"), args=[inner]):
            return inner
        case ast.Compare(left=inner, ops=[ast.Eq() | ast.NotEq()], comparators=items):
            pass
        case ast.Call(
            func=ast.Attribute(value=inner, attr="isin" | "map"),
            args=[ast.List(elts=items) | ast.Tuple(elts=items) | ast.Dict(keys=items)],
        ):
            pass
        case _:
            return None
    return inner if all(isinstance(i, ast.Constant) and isinstance(i.value, str) for i in items) else None


def refuse_misspelt_levels(term: str, node: ast.AST, table: Table) -> None:
    """A misspelt level would be False in every row, which another condition can hide."""
    levels = levels_of(category_operand(node), table)
    if levels is None:
        return
    match node:
        case ast.Compare(comparators=items) | ast.Call(args=[ast.List(elts=items) | ast.Tuple(elts=items)]):
            folded = {name.casefold() for name in levels.names}
            for text in (label(ast.literal_eval(item)) for item in items):
                is_misspelt = text.casefold() in folded or isinstance(node, ast.Compare)
                if text not in levels.names and np.isnan(number(text)) and is_misspelt:
                    advice = suggestion(text, levels.names)
                    raise SemiregError(f"{term} looks for {text!r}, which no row has. {advice}")


def compare_by_rank(node: ast.Compare, table: Table) -> ast.expr:
    """As in pandas, ``stage > 'II'`` follows an ordered Categorical's order."""
    match node:
        case ast.Compare(
            ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as op], comparators=[ast.Constant(value=value)]
        ):
            levels = levels_of(node.left, table)
            if levels is not None and levels.ordered and label(value) in levels.names:
                chosen = operate(op, np.arange(len(levels.names)), levels.names.index(label(value)))
                names = literal(list(compress(levels.names, chosen)))
                return ast.Call(ast.Attribute(node.left, "isin"), [names], [])
    return node
