"""A formula's Python expressions, such as ``np.log(x)``: checked, frozen and evaluated without ``eval``.

An expression's ``source`` writes columns as ``Q('name')`` and everything else as literals and calls to
listed functions. Saved models hold that text, so evaluating it must never reach anything else.
"""

import ast
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import pandas as pd

from semireg.data import cells
from semireg.data.floats import LARGEST
from semireg.data.labels import BOOLEANS
from semireg.data.table import Levels, Table, Values
from semireg.errors import SemiregError
from semireg.formula import functions
from semireg.formula.categories import (
    category_operand,
    levels_of,
    refuse_absent_levels,
    refuse_overlooked_levels,
)
from semireg.formula.freezing import Freezer
from semireg.formula.interpreter import Interpreter, undefined
from semireg.formula.operators import OPERATORS, Value
from semireg.formula.syntax import column_name, columns_in, dotted, parse
from semireg.util.arrays import Array
from semireg.util.records import Record, UserObject, require

_SYNTAX = (ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.keyword, ast.Load)
_OPERATIONS = (ast.UnaryOp, ast.BinOp, ast.Compare, *OPERATORS)
_ROWS_TRIED_ALONE = 7  # beside the extreme ones
# Two results of the caller's function agree within these shares of its range and of its value.
_SHARE_OF_RANGE, _SHARE_OF_VALUE = 1e-6, 1e-12


class Expression(Record, tag="expression"):
    """``holds_extreme`` says whether ``source`` has a column's extreme value that very few rows have."""

    label: str
    source: str
    user_functions: tuple[UserObject, ...] = ()
    holds_extreme: bool = False

    def validate(self) -> None:
        """Evaluation would refuse other code too, but only once someone predicts."""
        known = {*functions.ROWWISE, "Q", *(item.name for item in self.user_functions)}
        nodes: list[ast.AST] = [self.tree]
        for node in nodes:
            children = list(ast.iter_child_nodes(node))
            allowed = isinstance(node, _SYNTAX + _OPERATIONS)
            if isinstance(node, ast.Call):
                callee, name = children.pop(0), dotted(node.func)
                if name is None and isinstance(callee, ast.Attribute):
                    name = "." + callee.attr
                    children.append(callee.value)
                allowed = name in known
            if not allowed:
                raise SemiregError(f"its formula holds code that semireg does not run: {self.source[:80]!r}.")
            nodes.extend(children)
        require(self.columns, "columns")

    @cached_property
    def tree(self) -> ast.expr:
        return parse(self.source)

    @cached_property
    def column(self) -> str | None:
        """The column's name, if the expression is no more than that."""
        return column_name(self.tree)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(columns_in(self.tree)))

    @cached_property
    def categories(self) -> frozenset[str]:
        """The columns that it uses only as categories: in ``C(x)``, or compared with text."""
        uses = Counter[str | None](columns_in(self.tree))
        uses.subtract(column_name(category_operand(node)) for node in ast.walk(self.tree))
        return frozenset(name for name in self.columns if not uses[name])

    @property
    def outcome_roles(self) -> dict[str, str]:
        """How its columns are to be read if it is the outcome; see ``schema.read_columns``."""
        role = "outcome" if self.column is None else "response"
        return {name: "level" if name in self.categories else role for name in self.columns}

    @cached_property
    def first_field(self) -> int | None:
        """The number in the name of a basis's first column, as in formulaic; None if it is no basis."""
        match self.tree:
            case ast.Call(
                func=ast.Name(id="bs" | "cr" | "cs" | "cc" | "_polynomial" | "_natural_spline"),
                keywords=options,
            ):
                return 0 if "include_intercept=True" in map(ast.unparse, options) else 1
        return None

    def freeze(self, table: Table) -> Expression:
        """Replace all that depends on the whole table, such as a mean or knots, with its value."""
        if self.column is not None:
            return self
        refuse_absent_levels(self.label, self.tree, table)
        refuse_overlooked_levels(self.tree, table)
        with self._interpreter(table) as interpreter:
            freezer = Freezer(interpreter)
            tree = freezer.visit(parse(self.source))
        called = {dotted(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
        used = tuple(item for item in self.user_functions if item.name in called)
        frozen = Expression(self.label, ast.unparse(tree), used, freezer.holds_extreme)
        if not frozen.columns:
            raise SemiregError(f"{self.label} has one value for all rows. Remove it from the formula.")
        if frozen.user_functions:
            frozen._refuse_row_dependence(table)
        return frozen

    def evaluate(self, table: Table) -> Values:
        """Levels, or finite numbers: (rows,) or (rows, columns)."""
        if self.column is not None:
            return table.columns[self.column]
        if (levels := levels_of(self.tree, table)) is not None:
            return levels
        with self._interpreter(table) as interpreter:
            result = _as_values(self.label, interpreter.value(self.tree))
        if len(result) != table.size:
            raise SemiregError(f"{self.label} gives {len(result)} values for {table.size} rows.")
        bad = result.codes < 0 if isinstance(result, Levels) else ~(np.abs(result) < LARGEST)
        if bad.any():
            raise undefined(self.label, table, bad)
        return result

    def outcome_columns(self, table: Table) -> dict[str, Values]:
        """Its values by their label, if it is the outcome."""
        return {self.label: self.evaluate(table)}

    def numbers(self, table: Table) -> Array:
        """The value, which must be one column of numbers."""
        values = self.evaluate(table)
        if isinstance(values, Levels):
            return cells.levels_to_numbers(self.label, values.in_use(), table.index)
        if values.ndim != 1:
            raise SemiregError(f"{self.label} gives {values.shape[1]} columns where one is needed.")
        return values

    @contextmanager
    def _interpreter(self, table: Table) -> Iterator[Interpreter]:
        """Any error in its use names this expression."""
        try:
            with np.errstate(all="ignore"):
                yield Interpreter(self.label, self.user_functions, table)
        except Exception as error:
            if isinstance(error, SemiregError) and self.label in str(error):
                raise
            raise SemiregError(f"{self.label} could not be computed: {error}") from error

    def _refuse_row_dependence(self, table: Table) -> None:
        """The caller's function may rank or centre, so that a prediction would depend on its batch."""
        whole = _cells(self.evaluate(table))
        # Clipping at a quantile changes the extreme rows only.
        inputs = [_cells(table.columns[name]) for name in self.columns]
        ends = [np.argsort(x.reshape(table.size, -1)[:, 0])[[0, -1]] for x in (whole, *inputs)]
        alone = np.unique(
            np.concatenate([np.linspace(0, table.size - 1, _ROWS_TRIED_ALONE).astype(int), *ends])
        )
        for rows in (slice(None, None, -2), *(slice(row, row + 1) for row in alone)):
            try:
                same = _agree(_cells(self.evaluate(table.take(rows))), whole[rows], whole)
            except SemiregError:
                same = False
            if not same:
                raise SemiregError(
                    f"the value of {self.label} in one row depends on the other rows, so a patient would be "
                    "predicted differently alone and in a batch. Use center(), scale() or fixed numbers."
                )


def _cells(values: Values) -> Array:
    return values.cells() if isinstance(values, Levels) else values


def _agree(found: Array, expected: Array, whole: Array) -> bool:
    if found.shape != expected.shape or found.dtype.kind != expected.dtype.kind:
        return False
    if found.dtype.kind == "U":
        return bool((found == expected).all())
    tolerance = _SHARE_OF_RANGE * np.ptp(whole, axis=0) + _SHARE_OF_VALUE * np.abs(expected)
    return bool((np.abs(found - expected) <= tolerance).all())


def _as_values(label: str, result: Value) -> Values:
    if isinstance(getattr(result, "dtype", None), pd.CategoricalDtype):
        return cells.to_levels(label, pd.Series(result))
    array = np.asarray(result)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 1 and array.dtype == object:
        array = pd.Series(array).infer_objects().to_numpy()
    if array.ndim == 1 and array.dtype == bool:
        return Levels(array.astype(np.intp), BOOLEANS)
    if array.ndim == 1 and array.dtype.kind in "OUT":
        return cells.to_levels(label, pd.Series(array))
    if array.ndim not in (1, 2) or array.shape[1:] == (0,) or array.dtype.kind not in "iufb":
        raise SemiregError(f"{label} must give a number or a category for each row.")
    return array.astype(float, copy=False)
