"""Replace all in an expression that depends on the whole table, such as a mean or knots, with its value."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real

import numpy as np

from semireg.data.ranges import outer_range, rare_extremes
from semireg.data.weights import repeated
from semireg.formula import functions
from semireg.formula.categories import compare_by_rank
from semireg.formula.interpreter import Interpreter, undefined
from semireg.formula.operators import Value, floats
from semireg.formula.syntax import column_name, columns_in, literal, parse

_BOUNDED_SPLINES = ("bs", "cr", "cs", "ns")  # the bounds of cc set its period, so they may not move
_EXACT_BOUNDS = ContextVar("exact_bounds", default=False)


@contextmanager
def spline_bounds(exact: bool) -> Iterator[None]:
    """Bound splines by a column's ``exact`` extremes, as statsmodels and R do, or by its outer range."""
    token = _EXACT_BOUNDS.set(exact)
    try:
        yield
    finally:
        _EXACT_BOUNDS.reset(token)


class Freezer(ast.NodeTransformer):
    """Rewrites a tree from its leaves up. ``interpreter`` holds the training rows.

    ``holds_extreme`` says whether it wrote into the tree an extreme value that very few rows have.
    """

    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self.label, self.table = interpreter.label, interpreter.table
        self.holds_extreme = False

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        return compare_by_rank(node, self.table)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if column_name(node) is not None:
            return node
        self.generic_visit(node)
        if not columns_in(node):
            return literal(self.interpreter.value(node))
        name, nodes = self.interpreter.callee(node)
        uses_all_rows = name in functions.AGGREGATES or name in functions.LEARNERS
        if name in self.interpreter.user_functions or not uses_all_rows:
            return node
        arguments, options = self.interpreter.arguments(nodes, node)
        if arguments and np.any(bad := ~np.isfinite(floats(arguments[0]))):
            raise undefined(self.label, self.table, bad)
        frequencies = self.table.frequencies
        if frequencies is not None and nodes and columns_in(nodes[0]):
            arguments[0] = repeated(floats(arguments[0]), frequencies)
        if name in functions.AGGREGATES:
            value = functions.AGGREGATES[name](*arguments, **options)
            if frequencies is not None and name in functions.TOTALS:  # huge frequencies were thinned
                value *= frequencies.sum() / len(arguments[0])
            self._note_extremes(arguments[0], [value])
            return literal(value)
        if not nodes:
            raise ValueError(f"give {name} its column first, without a name")
        given = dict(options)
        if name in _BOUNDED_SPLINES and not _EXACT_BOUNDS.get():
            options = (
                dict(zip(("lower_bound", "upper_bound"), outer_range(floats(arguments[0])), strict=True))
                | given
            )
        frozen = functions.LEARNERS[name](*arguments, **options)
        self._note_extremes(arguments[0], frozen.options.values(), typed=[*arguments[1:], *given.values()])
        keywords = [ast.keyword(key, literal(value)) for key, value in frozen.options.items()]
        return ast.Call(parse(frozen.function), nodes[:1], keywords)

    def _note_extremes(self, column: Value, learnt: Iterable[Value], typed: Iterable[Value] = ()) -> None:
        self.holds_extreme |= bool(rare_extremes(floats(column)) & (_numbers(learnt) - _numbers(typed)))


def _numbers(values: Iterable[Value]) -> set[float]:
    """The numbers among these values, or in their lists."""
    items = [*(value if isinstance(value, list | tuple | np.ndarray) else [value]) for value in values]
    return {float(item) for item in items if isinstance(item, Real)}
