"""A formula's Python expressions, such as ``np.log(x)``: checked, frozen and evaluated without ``eval``.

An expression's ``source`` writes columns as ``Q('name')`` and everything else as literals and calls to
listed functions. Saved models hold that text, so evaluating it must never reach anything else.
"""

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from semireg import cells
from semireg.arrays import Array
from semireg.errors import SemiregError
from semireg.language import functions
from semireg.language.syntax import dotted, literal, parse
from semireg.records import Borrowed, record
from semireg.table import Levels, Table, Values, which_rows


@record
class Expression:
    label: str
    source: str
    borrowed: tuple[Borrowed, ...] = ()

    @cached_property
    def tree(self) -> ast.expr:
        return parse(self.source)

    @cached_property
    def column(self) -> str | None:
        """The column's name, if the expression is no more than that."""
        return _column(self.tree)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        found = (_column(node) for node in ast.walk(self.tree))
        return tuple(dict.fromkeys(name for name in found if name is not None))

    def freeze(self, table: Table) -> "Expression":
        """Replace all that depends on the whole table, such as a mean or knots, with its value."""
        if self.column is not None:
            return self
        tree = self._guarded(lambda: _Evaluator(self, table).freeze(parse(self.source)))
        frozen = replace(self, source=ast.unparse(tree))
        frozen._refuse_row_dependence(table)
        return frozen

    def evaluate(self, table: Table) -> Values:
        """Levels, or finite numbers: (rows,) or (rows, columns)."""
        if self.column is not None:
            return table.columns[self.column]
        match self.tree:
            case ast.Call(func=ast.Name(id="C"), args=[inner]) if (name := _column(inner)) is not None:
                if isinstance(levels := table.columns[name], Levels):
                    return levels
        result = self._guarded(lambda: _as_values(self.label, _Evaluator(self, table).value(self.tree)))
        if len(result) != table.size:
            raise SemiregError(f"{self.label} gives {len(result)} values for {table.size} rows.")
        bad = result.codes < 0 if isinstance(result, Levels) else ~(np.abs(result) < 1e150)
        if bad.any():
            raise SemiregError(
                f"{self.label} is infinite or undefined in "
                f"{which_rows(table.index, bad.reshape(table.size, -1).any(1))}, as is the log of zero or of a "
                "negative number. Correct those values or change the transformation."
            )
        return result

    def numbers(self, table: Table) -> Array:
        """The value, which must be one column of numbers."""
        values = self.evaluate(table)
        if isinstance(values, Levels):
            return cells.levels_to_numbers(self.label, values.in_use(), table.index)
        if values.ndim != 1:
            raise SemiregError(f"{self.label} gives {values.shape[1]} columns where one is needed.")
        return values

    def _guarded(self, work: Callable[[], Any]) -> Any:
        try:
            with np.errstate(all="ignore"):
                return work()
        except SemiregError:
            raise
        except Exception as error:
            raise SemiregError(f"{self.label} could not be computed: {error}") from error

    def _refuse_row_dependence(self, table: Table) -> None:
        """The caller's function may rank or centre, so that a prediction would depend on its batch."""
        if not self.borrowed:
            return
        whole = _cells(self.evaluate(table))
        spread = np.linspace(0, table.size - 1, 7).astype(int)
        for rows in (slice(None, None, -2), *(slice(row, row + 1) for row in spread)):
            try:
                part = _cells(self.evaluate(table.take(rows)))
                same = (
                    (part == whole[rows]).all()
                    if part.dtype.kind == "U"
                    else np.allclose(part, whole[rows], 1e-6, 0)
                )
            except SemiregError:
                same = False
            if not same:
                raise SemiregError(
                    f"the value of {self.label} in one row depends on the other rows, so a patient would be "
                    "predicted differently alone and in a batch. Use center(), scale() or fixed numbers."
                )


def _cells(values: Values) -> Array:
    return np.array(values.names)[values.codes] if isinstance(values, Levels) else values


def _column(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
            return name
    return None


def _as_values(label: str, result: Any) -> Values:
    if isinstance(getattr(result, "dtype", None), pd.CategoricalDtype):
        return cells.to_levels(label, pd.Series(result))
    array = np.asarray(result)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 1 and array.dtype == bool:
        return Levels(array.astype(np.intp), ("False", "True"))
    if array.ndim == 1 and array.dtype.kind in "OUT":
        return cells.to_levels(label, pd.Series(array))
    if array.ndim not in (1, 2) or array.dtype.kind not in "iufb":
        raise SemiregError(f"{label} must give a number or a category for each row.")
    return array.astype(float, copy=False)


class _Evaluator:
    def __init__(self, expression: Expression, table: Table) -> None:
        self.label = expression.label
        self.borrowed = {item.name: item.value for item in expression.borrowed}
        self.table = table

    def freeze(self, node: Any) -> Any:
        for field, child in ast.iter_fields(node):
            if isinstance(child, list):
                setattr(node, field, [self.freeze(item) for item in child])
            elif isinstance(child, ast.AST):
                setattr(node, field, self.freeze(child))
        if isinstance(node, ast.Call) and dotted(node.func) not in self.borrowed and _column(node) is None:
            name, nodes = self._callee(node)
            if name in functions.AGGREGATES or name in functions.LEARNERS:
                arguments, options = self._arguments(nodes, node)
                if name in functions.AGGREGATES:
                    return literal(functions.AGGREGATES[name](*arguments, **options))
                name, options = functions.LEARNERS[name](*arguments, **options)
                keywords = [ast.keyword(key, literal(value)) for key, value in options.items()]
                return ast.Call(parse(name), nodes[:1], keywords)
        return node

    def value(self, node: ast.expr) -> Any:
        if (name := _column(node)) is not None:
            return self._read(name)
        match node:
            case ast.Constant(value=None | bool() | int() | float() | str() as constant):
                return constant
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._setting(item) for item in items]
            case ast.UnaryOp(op=op, operand=operand) if type(op) in functions.OPERATORS:
                return functions.operate(op, self.value(operand))
            case (
                ast.BinOp(left=left, op=op, right=right)
                | ast.Compare(left=left, ops=[op], comparators=[right])
            ) if type(op) in functions.OPERATORS:
                return functions.operate(op, self.value(left), self.value(right))
            case ast.Call():
                return self._call(node)
        raise SemiregError(
            f"{self.label} uses Python that formulas do not have. They have arithmetic, single comparisons, "
            "& | ~ and function calls. Compute the rest as a column first."
        )

    def _setting(self, node: ast.expr) -> Any:
        value = self.value(node)
        if isinstance(value, np.ndarray | pd.Categorical):
            raise SemiregError(f"{self.label} has a column inside a list.")
        return value

    def _read(self, name: str) -> Array:
        values = self.table.columns[name]
        if not isinstance(values, Levels):
            return values
        if set(values.names) <= {"False", "True"}:
            return _cells(values) == "True"
        numbers = cells.numbers_of(values.names)
        return _cells(values) if np.isnan(numbers).any() else numbers[values.codes]

    def _callee(self, node: ast.Call) -> tuple[str, list[ast.expr]]:
        """A method call ``x.clip(0, 1)`` is the function ``.clip`` of ``x, 0, 1``."""
        if (name := dotted(node.func)) is not None:
            return name, node.args
        if isinstance(node.func, ast.Attribute):
            return "." + node.func.attr, [node.func.value, *node.args]
        raise SemiregError(f"{self.label} calls something that is not a function.")

    def _arguments(self, nodes: list[ast.expr], call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        return [self.value(node) for node in nodes], {str(k.arg): self.value(k.value) for k in call.keywords}

    def _call(self, node: ast.Call) -> Any:
        name, nodes = self._callee(node)
        arguments, options = self._arguments(nodes, node)
        if name not in self.borrowed:
            return functions.lookup(name)(*arguments, **options)
        # As in formulaic, the caller's functions get Series; copies, in case they write to them.
        result = self.borrowed[name](
            *(pd.Series(a, copy=True) if getattr(a, "ndim", 0) == 1 else a for a in arguments), **options
        )
        if isinstance(getattr(result, "dtype", None), pd.CategoricalDtype):
            return pd.Categorical(result)
        return np.asarray(result)
