"""A formula's Python expressions, such as ``np.log(x)``: checked, frozen and evaluated without ``eval``.

An expression's ``source`` writes columns as ``Q('name')`` and everything else as literals and calls to
listed functions. Saved models hold that text, so evaluating it must never reach anything else.
"""

import ast
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from semireg.data import cells
from semireg.data.table import Levels, Table, Values, which_rows
from semireg.errors import SemiregError, suggestion
from semireg.formula import functions
from semireg.formula.syntax import dotted, literal, parse
from semireg.util.arrays import Array
from semireg.util.records import Record, UserObject, require

_SYNTAX = (ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.keyword, ast.Load)
_OPERATIONS = (ast.UnaryOp, ast.BinOp, ast.Compare, *functions.OPERATORS)


class Expression(Record, tag="expression"):
    label: str
    source: str
    user_functions: tuple[UserObject, ...] = ()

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
        return _column(self.tree)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        found = (_column(node) for node in ast.walk(self.tree))
        return tuple(dict.fromkeys(name for name in found if name is not None))

    @cached_property
    def categories(self) -> frozenset[str]:
        """The columns that it uses only as categories: in ``C(x)``, or compared with text."""
        uses = Counter(_column(node) for node in ast.walk(self.tree))
        uses.subtract(_column(_category(node)) for node in ast.walk(self.tree))
        return frozenset(name for name in self.columns if not uses[name])

    @property
    def outcome_roles(self) -> dict[str, str]:
        """How its columns are to be read if it is the outcome; see ``schema.read_columns``."""
        role = "outcome" if self.column is None else "response"
        return {name: "level" if name in self.categories else role for name in self.columns}

    @cached_property
    def first_field(self) -> int | None:
        """The number of its first column, where formulaic numbers them from 1 or even if there is one."""
        match self.tree:
            case ast.Call(func=ast.Name(id="bs" | "cr" | "cs" | "cc" | "_polynomial"), keywords=options):
                return int("include_intercept=True" not in map(ast.unparse, options))
        return None

    def freeze(self, table: Table) -> Expression:
        """Replace all that depends on the whole table, such as a mean or knots, with its value."""
        if self.column is not None:
            return self
        tree = self._guarded(lambda: _Evaluator(self, table).freeze(parse(self.source)))
        called = {dotted(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
        frozen = Expression(
            self.label, ast.unparse(tree), tuple(b for b in self.user_functions if b.name in called)
        )
        if not frozen.columns:
            raise SemiregError(f"{self.label} has one value for all rows. Remove it from the formula.")
        if frozen.user_functions:
            frozen._refuse_row_dependence(table)
        return frozen

    def evaluate(self, table: Table) -> Values:
        """Levels, or finite numbers: (rows,) or (rows, columns)."""
        if self.column is not None:
            return table.columns[self.column]
        if (levels := _levels(self.tree, table)) is not None:
            return levels
        result = self._guarded(lambda: _as_values(self.label, _Evaluator(self, table).value(self.tree)))
        if len(result) != table.size:
            raise SemiregError(f"{self.label} gives {len(result)} values for {table.size} rows.")
        bad = result.codes < 0 if isinstance(result, Levels) else ~(np.abs(result) < 1e150)
        if bad.any():
            raise _undefined(self.label, table, bad)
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
        alone = np.unique(np.concatenate([np.linspace(0, table.size - 1, 7).astype(int), *ends]))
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


def _undefined(label: str, table: Table, bad: Array) -> SemiregError:
    rows = which_rows(table.index, np.asarray(bad.reshape(table.size, -1).any(1)))
    return SemiregError(
        f"{label} is infinite or undefined in {rows}, as with the log of zero or of a negative number, "
        "or a value outside every bin. Correct those values or change the term."
    )


def _gaps(value: Any) -> Array | bool:
    """The rows in which a column is undefined."""
    return pd.isna(value) if getattr(value, "ndim", 0) == 1 else False


def unsupported(label: str) -> SemiregError:
    return SemiregError(
        f"{label} uses Python that formulas do not have. They have arithmetic, single comparisons, "
        "& | ~ and function calls. Compute the rest as a column first."
    )


def _cells(values: Values) -> Array:
    return values.cells() if isinstance(values, Levels) else values


def _agree(found: Array, expected: Array, whole: Array) -> bool:
    if found.shape != expected.shape or found.dtype.kind != expected.dtype.kind:
        return False
    if found.dtype.kind == "U":
        return bool((found == expected).all())
    return bool((np.abs(found - expected) <= 1e-6 * np.ptp(whole, axis=0) + 1e-12 * np.abs(expected)).all())


def _levels(node: ast.AST | None, table: Table) -> Levels | None:
    """A categorical column, also inside calls that leave it and its order as they are."""
    if (name := _column(node)) is not None:
        return values if isinstance(values := table.columns[name], Levels) else None
    match node:
        case (
            ast.Call(func=ast.Name(id="C" | "I"), args=[inner])
            | ast.Call(func=ast.Attribute(value=inner, attr="astype"), args=[ast.Constant(value="category")])
        ):
            return _levels(inner, table)
    return None


def _category(node: ast.AST) -> ast.AST | None:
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


def _column(node: ast.AST | None) -> str | None:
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
    if array.ndim == 1 and array.dtype == object:
        array = pd.Series(array).infer_objects().to_numpy()
    if array.ndim == 1 and array.dtype == bool:
        return Levels(array.astype(np.intp), ("False", "True"))
    if array.ndim == 1 and array.dtype.kind in "OUT":
        return cells.to_levels(label, pd.Series(array))
    if array.ndim not in (1, 2) or array.shape[1:] == (0,) or array.dtype.kind not in "iufb":
        raise SemiregError(f"{label} must give a number or a category for each row.")
    return array.astype(float, copy=False)


class _Evaluator:
    def __init__(self, expression: Expression, table: Table) -> None:
        self.label = expression.label
        self.user_functions = {item.name: item.value for item in expression.user_functions}
        self.table = table

    def freeze(self, node: Any) -> Any:
        for field, child in ast.iter_fields(node):
            if isinstance(child, list):
                setattr(node, field, [self.freeze(item) for item in child])
            elif isinstance(child, ast.AST):
                setattr(node, field, self.freeze(child))
        if (levels := _levels(_category(node), self.table)) is not None:
            self._refuse_slips(node, levels)
        if isinstance(node, ast.Compare):
            return self._by_rank(node)
        if not isinstance(node, ast.Call) or _column(node) is not None:
            return node
        if not any(_column(part) is not None for part in ast.walk(node)):
            return literal(self.value(node))
        name, nodes = self._callee(node)
        if name in self.user_functions or not (name in functions.AGGREGATES or name in functions.LEARNERS):
            return node
        arguments, options = self._arguments(nodes, node)
        for argument in arguments[:1]:
            if np.any(bad := ~np.isfinite(functions.floats(argument))):
                raise _undefined(self.label, self.table, bad)
        if name in functions.AGGREGATES:
            return literal(functions.AGGREGATES[name](*arguments, **options))
        if not nodes:
            raise ValueError(f"give {name} its column first, without a name")
        name, options = functions.LEARNERS[name](*arguments, **options)
        keywords = [ast.keyword(key, literal(value)) for key, value in options.items()]
        return ast.Call(parse(name), nodes[:1], keywords)

    def _refuse_slips(self, node: ast.expr, levels: Levels) -> None:
        """A misspelt level would be False in every row, which another condition can hide."""
        match node:
            case (
                ast.Compare(comparators=items) | ast.Call(args=[ast.List(elts=items) | ast.Tuple(elts=items)])
            ):
                folded = {name.casefold() for name in levels.names}
                for text in (cells.label(self.value(item)) for item in items):
                    is_slip = text.casefold() in folded or isinstance(node, ast.Compare)
                    if text not in levels.names and np.isnan(cells.number(text)) and is_slip:
                        advice = suggestion(text, levels.names)
                        raise SemiregError(f"{self.label} looks for {text!r}, which no row has. {advice}")

    def _by_rank(self, node: ast.Compare) -> ast.expr:
        """As in pandas, ``stage > 'II'`` follows an ordered Categorical's order."""
        match node:
            case ast.Compare(
                ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as op],
                comparators=[ast.Constant(value=value)],
            ):
                levels = _levels(node.left, self.table)
                if levels is not None and levels.ordered and cells.label(value) in levels.names:
                    chosen = functions.operate(
                        op, np.arange(len(levels.names)), levels.names.index(cells.label(value))
                    )
                    return ast.Call(
                        ast.Attribute(node.left, "isin"), [literal(list(compress(levels.names, chosen)))], []
                    )
        return node

    def value(self, node: ast.expr | None) -> Any:
        if (name := _column(node)) is not None:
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
            case ast.UnaryOp(op=op, operand=operand) if type(op) in functions.OPERATORS:
                return functions.operate(op, self.value(operand))
            case (
                ast.BinOp(left=left, op=op, right=right)
                | ast.Compare(left=left, ops=[op], comparators=[right])
            ) if type(op) in functions.OPERATORS:
                operands = [self.value(left), self.value(right)]
                return self._keeping_gaps(functions.operate(op, *operands), operands)
            case ast.Call():
                return self._call(node)
        raise unsupported(self.label)

    def _keeping_gaps(self, result: Any, operands: list[Any]) -> Any:
        """A comparison would turn the log of a negative number into a plain False."""
        for operand in operands:
            if np.any(gaps := _gaps(operand)) and (hidden := gaps & np.logical_not(_gaps(result))).any():
                raise _undefined(self.label, self.table, np.asarray(hidden))
        return result

    def _setting(self, node: ast.expr | None) -> Any:
        value = self.value(node)
        if isinstance(value, np.ndarray | pd.Categorical) and value.ndim:
            raise SemiregError(f"{self.label} has a column inside a list.")
        return value

    def _read(self, name: str) -> Array:
        values = self.table.columns[name]
        if not isinstance(values, Levels):
            return values
        if set(values.names) <= {"False", "True"}:
            return _cells(values) == "True"
        numbers = cells.numbers_of(values.names)
        # "01" and "1" are one number but may be two codes.
        is_text = np.isnan(numbers).any() or len(set(numbers)) < len(numbers)
        return _cells(values) if is_text else numbers[values.codes]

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
        if name not in self.user_functions:
            result = functions.lookup(name)(*arguments, **options)
            # np.where is the way to step around an undefined value.
            return self._keeping_gaps(result, arguments[: 1 if name == "np.where" else None])
        # As in formulaic, the caller's functions get Series; copies, in case they write to them.
        result = self.user_functions[name](
            *(pd.Series(a, copy=True) if getattr(a, "ndim", 0) == 1 else a for a in arguments), **options
        )
        if isinstance(getattr(result, "dtype", None), pd.CategoricalDtype):
            return pd.Categorical(result)
        return np.asarray(result)
