"""Compute the value of a syntax tree on a table, without ``eval``."""

import ast
from collections.abc import Iterable

import numpy as np
import pandas as pd

from semireg.data.labels import are_booleans, numbers_of
from semireg.data.table import Levels, Table, which_rows
from semireg.errors import SemiregError
from semireg.formula import functions
from semireg.formula.operators import OPERATORS, Value, operate
from semireg.formula.syntax import column_name, dotted
from semireg.util.arrays import Array
from semireg.util.records import UserObject


class Interpreter:
    """``label`` names the expression in messages."""

    def __init__(self, label: str, user_functions: Iterable[UserObject], table: Table) -> None:
        self.label = label
        self.user_functions = {item.name: item.value for item in user_functions}
        self.table = table

    def value(self, node: ast.expr | None) -> Value:
        if (name := column_name(node)) is not None:
            return self._read(name)
        match node:
            case ast.Constant(value=None | bool() | int() | float() | str() as constant):
                return constant
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._setting(item) for item in items]
            case ast.Dict(keys=keys, values=items):
                return {
                    self._setting(key): self._setting(item) for key, item in zip(keys, items, strict=True)
                }
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(whole))):
                return -whole
            case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
                return operate(op, self.value(operand))
            case (
                ast.BinOp(left=left, op=op, right=right)
                | ast.Compare(left=left, ops=[op], comparators=[right])
            ) if type(op) in OPERATORS:
                operands = [self.value(left), self.value(right)]
                return self._checked(operate(op, *operands), operands)
            case ast.Call():
                return self._call(node)
        raise unsupported(self.label)

    def _checked(self, result: Value, operands: list[Value]) -> Value:
        """Refuse a result that hides an undefined operand, as ``log(-1) > 0`` would be a plain False."""
        for operand in operands:
            before = _undefined_rows(operand)
            if np.any(before) and (hidden := before & np.logical_not(_undefined_rows(result))).any():
                raise undefined(self.label, self.table, np.asarray(hidden))
        return result

    def _setting(self, node: ast.expr | None) -> Value:
        value = self.value(node)
        if isinstance(value, np.ndarray | pd.Categorical) and value.ndim:
            raise SemiregError(f"{self.label} has a column inside a list.")
        return value

    def _read(self, name: str) -> Array:
        values = self.table.columns[name]
        if not isinstance(values, Levels):
            return values
        if are_booleans(values.names):
            return values.cells() == "True"
        numbers = numbers_of(values.names)
        # "01" and "1" are one number but may be two codes.
        is_text = np.isnan(numbers).any() or len(set(numbers)) < len(numbers)
        return values.cells() if is_text else numbers[values.codes]

    def callee(self, node: ast.Call) -> tuple[str, list[ast.expr]]:
        """A method call ``x.clip(0, 1)`` is the function ``.clip`` of ``x, 0, 1``."""
        if (name := dotted(node.func)) is not None:
            return name, node.args
        if isinstance(node.func, ast.Attribute):
            return "." + node.func.attr, [node.func.value, *node.args]
        raise SemiregError(f"{self.label} calls something that is not a function.")

    def arguments(self, nodes: list[ast.expr], call: ast.Call) -> tuple[list[Value], dict[str, Value]]:
        return [self.value(node) for node in nodes], {str(k.arg): self.value(k.value) for k in call.keywords}

    def _call(self, node: ast.Call) -> Value:
        name, nodes = self.callee(node)
        arguments, options = self.arguments(nodes, node)
        if name not in self.user_functions:
            result = functions.lookup(name)(*arguments, **options)
            if name == "np.where":  # the way to step around an undefined value
                return self._checked(result, arguments[:1])
            return self._checked(result, arguments)
        # As in formulaic, the caller's functions get Series; copies, in case they write to them.
        result = self.user_functions[name](
            *(pd.Series(a, copy=True) if getattr(a, "ndim", 0) == 1 else a for a in arguments), **options
        )
        if isinstance(getattr(result, "dtype", None), pd.CategoricalDtype):
            return pd.Categorical(result)
        return np.asarray(result)


def undefined(label: str, table: Table, bad: Array) -> SemiregError:
    rows = which_rows(table.index, np.asarray(bad.reshape(table.size, -1).any(1)))
    return SemiregError(
        f"{label} is infinite or undefined in {rows}, as with the log of zero or of a negative number, "
        "or a value outside every bin. Correct those values or change the term."
    )


def unsupported(label: str) -> SemiregError:
    return SemiregError(
        f"{label} uses Python that formulas do not have. They have arithmetic, single comparisons, "
        "function calls, and conditions in brackets, as in (a > 1) & ~(b == 2). Compute the rest as a column."
    )


def _undefined_rows(value: Value) -> Array | bool:
    return pd.isna(value) if getattr(value, "ndim", 0) == 1 else False
