"""Read one factor of a formula: tell columns from the caller's names, and special terms from the rest."""

import ast
import builtins
import re
import types
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from semireg.errors import SemiregError, suggestion
from semireg.formula import functions, r_syntax
from semireg.formula.call import Call, Signature
from semireg.formula.categories import comparison
from semireg.formula.expression import Expression
from semireg.formula.interpreter import unsupported
from semireg.formula.operators import Value
from semireg.formula.outcome import NAMED_COLUMNS
from semireg.formula.snapshot import imported, snapshot
from semireg.formula.syntax import (
    NAME,
    STRING,
    dotted,
    is_too_deep,
    literal,
    map_children,
    parse,
    parse_any_depth,
    within_depth,
)
from semireg.util.records import UserObject

_TOKEN = re.compile(
    rf"(?P<text>{STRING})|`(?P<quoted>[^`]*)`|(?<![\w.])(?P<name>{NAME})(?P<next>\s*(?:\(|=(?!=)))?"
)
_DOT = re.compile(r"(?<=[(,])\s*\.\s*(?=[,)])")
_CONSTANTS: dict[str, float | str] = {"np.pi": np.pi, "np.e": np.e, "np.inf": np.inf, "np.float64": "float"}
_CONSTANTS |= {kind: kind for kind in ("float", "int", "bool", "str")}
CONTRASTS = {"Treatment": "treatment", "Sum": "sum", "Helmert": "helmert", "Diff": "diff", "Poly": "poly"}
CONTRASTS |= {f"contr.{name}": name for name in (*CONTRASTS.values(), "SAS", "custom")}
_LIBRARIES = {"formulaic", "logging", "math", "numpy", "patsy", "scipy", "sklearn", "torch"}
_MODULES = {np: "np", pd: "pd"}


@dataclass(frozen=True)
class Contrasts:
    """One of formulaic's contrasts by ``name``, with what the formula passes to it."""

    name: str
    arguments: tuple[Value, ...] = ()
    options: dict[str, Value] = field(default_factory=dict)

    @property
    def is_default(self) -> bool:
        """Whether levels are compared with a reference that the formula does not name."""
        return self.name == "treatment" and not self.arguments and not self.options

    @property
    def follow_order(self) -> bool:
        return self.name in ("poly", "diff")


@dataclass(frozen=True)
class Factor:
    """A linear factor. ``coding`` has the ``levels`` and ``contrasts`` that ``C()`` gives, if any."""

    expression: Expression
    coding: dict[str, Value] | None = None

    @property
    def label(self) -> str:
        return self.expression.label


def column_factor(name: str) -> Factor:
    return Factor(Expression(name, f"Q({name!r})"))


class Reader:
    """Reads factors against the data's column names, the caller's variables and the kinds of term."""

    def __init__(
        self, columns: Collection[str], scope: Mapping[str, object], terms: Mapping[str, Signature]
    ) -> None:
        self.columns = columns
        self.scope = scope
        self.terms = terms
        self._aliases: dict[str, tuple[str, str]] = {}  # identifier: (column, as typed)
        self._compared: set[ast.expr] = set()  # where C() may stand inside a factor, as in C(x) == 'a'

    def check_column(self, name: str) -> str:
        if name not in self.columns:
            raise SemiregError(f"the data have no column {name[:100]!r}. {suggestion(name, self.columns)}")
        return name

    def read(self, text: str) -> Factor | Call:
        if re.fullmatch(rf"{NAME}|`[^`]*`", text):
            return column_factor(self.check_column(text.strip("`")))
        aliased = _TOKEN.sub(self._alias, text)
        plain = r_syntax.as_python(aliased)
        signature = self.terms.get(plain.partition("(")[0].strip())
        try:
            tree = parse_any_depth(_DOT.sub("...", plain) if signature and signature.takes_dot else plain)
        except SemiregError as error:
            raise SemiregError(self._restore(str(error))) from error
        # A term that had to be rewritten is named as it was typed.
        label = text if plain != aliased or is_too_deep(tree) else self._label(tree)
        translator = r_syntax.Translator(
            label, self.scope.__contains__, lambda name: callable(self._find(name))
        )
        tree = within_depth(translator.visit(within_depth(tree, text)), text)
        self._compared = {found.operand for found in filter(None, map(comparison, ast.walk(tree)))}
        if isinstance(tree, ast.Call) and (name := dotted(tree.func)) in (*self.terms, "C"):
            return self._categorical(tree, label) if name == "C" else self._call(str(name), tree, label)
        return Factor(self._expression(tree, label))

    def _alias(self, token: re.Match[str]) -> str:
        """Give each column a plain identifier, so that Python's parser takes any name unchanged."""
        typed, name, rest = token[0], token["name"], ""
        if token["quoted"] is not None:
            name = self.check_column(token["quoted"])
        elif name is None or (name in self.columns and (token["next"] or name in ("True", "False", "None"))):
            return typed
        else:
            if name not in self.columns and token["next"] and name not in functions.KNOWN:
                name = name.rpartition(".")[0]  # a method of a column
            if name not in self.columns or name in ("and", "or", "not"):
                return typed
            typed, rest = name, typed[len(name) :]
        alias = f"_column_{len(self._aliases)}_"
        self._aliases[alias] = (name, typed)
        return alias + rest

    def _restore(self, text: str) -> str:
        return re.sub(r"_column_\d+_", lambda found: self._aliases.get(found[0], ("", found[0]))[1], text)

    def _label(self, node: ast.expr) -> str:
        if isinstance(node, ast.Name) and node.id in self._aliases:
            return self._aliases[node.id][0]
        try:
            return self._restore(re.sub(r"(?<=[( ])\.\.\.(?=[,)])", ".", ast.unparse(node)))
        except ValueError as error:
            raise SemiregError(f"cannot read the formula: {error}") from error

    def _call(self, function: str, node: ast.Call, label: str) -> Call:
        signature = self.terms[function]
        arguments = tuple(self._argument(argument, signature.takes_dot) for argument in node.args)
        options = {
            str(item.arg): self._argument(item.value, takes_dot=False)
            if item.arg == "by" or (signature.role == "outcome" and item.arg in NAMED_COLUMNS)
            else self._option(item.value, label)
            for item in node.keywords
            if not (item.arg == "by" and isinstance(item.value, ast.Constant) and item.value.value is None)
        }
        return Call(function, signature, label, arguments, options)

    def _argument(self, node: ast.expr, takes_dot: bool) -> Expression:
        match node:
            case ast.Constant(value=value) if value is ... and takes_dot:
                return Expression(".", "None")
            case ast.Call(func=ast.Name(id="C"), args=[inner], keywords=[]):
                expression = self._expression(inner, self._label(node))
                return Expression(expression.label, f"C({expression.source})", expression.user_functions)
            case ast.Name() | ast.Attribute() if (name := dotted(node)) and name not in self._aliases:
                self.check_column(self._restore(name))
        return self._expression(node, self._label(node))

    def _categorical(self, node: ast.Call, label: str) -> Factor:
        given = dict(zip(("data", "contrasts"), node.args, strict=False)) | {
            k.arg: k.value for k in node.keywords
        }
        if not node.args or len(node.args) > 2 or given.keys() - {"data", "contrasts", "contrast", "levels"}:
            raise SemiregError(f"cannot read {label}. Write C(column, contrasts, levels=[...]).")
        coding: dict[str, Value] = {}
        given = {key: value for key, value in given.items() if ast.unparse(value) != "None"}
        if "levels" in given:
            coding["levels"] = self._option(given["levels"], label)
        if contrasts := given.get("contrasts", given.get("contrast")):
            call = contrasts if isinstance(contrasts, ast.Call) else ast.Call(contrasts, [], [])
            name = self._restore(dotted(call.func) or "")
            if name in CONTRASTS:
                arguments = tuple(self._option(argument, label) for argument in call.args)
                options = {str(item.arg): self._option(item.value, label) for item in call.keywords}
                coding["contrasts"] = Contrasts(CONTRASTS[name], arguments, options)
            elif isinstance(contrasts, ast.Call) or name.startswith("contr."):
                raise SemiregError(f"{label} has unknown contrasts. {suggestion(name, CONTRASTS)}")
            else:
                coding["contrasts"] = Contrasts("custom", (self._option(contrasts, label),))
        inner = self._expression(node.args[0], label)
        return Factor(Expression(label, f"C({inner.source})", inner.user_functions), coding)

    def _option(self, node: ast.expr, label: str) -> Value:
        """A setting: a literal, or the caller's variable."""
        if name := dotted(node):
            name = self._restore(name)
            value = self._variable(name, label)
            if callable(value):
                return UserObject(name, value)
            return dict(value) if isinstance(value, Mapping) else value
        try:
            if isinstance(node, ast.Subscript):
                return self._option(node.value, label)[self._option(node.slice, label)]
            return ast.literal_eval(node)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise SemiregError(
                f"in {label}, give {self._label(node)} as a plain value or as the name of a variable."
            ) from error

    def _find(self, name: str) -> Value:
        """The caller's variable, or None."""
        try:
            return imported(self.scope.get(name))
        except ImportError as error:
            raise SemiregError(f"the formula uses {name!r}, whose lazy import failed: {error}") from error

    def _variable(self, name: str, label: str) -> Value:
        first, *rest = name.split(".")
        if first not in self.scope or any(part.startswith("_") for part in rest):
            raise SemiregError(
                f"{name!r} in {label} is neither a column nor a variable. {suggestion(name, self.columns)}"
            )
        value = self._find(first)
        for part in rest:
            if not hasattr(value, part):
                raise SemiregError(f"{name!r} in {label} does not exist.")
            value = getattr(value, part)
        return value

    def _expression(self, node: ast.expr, label: str) -> Expression:
        user_functions: dict[str, UserObject] = {}
        names = [str(dotted(part)) for part in ast.walk(node) if isinstance(part, ast.Name)]
        source = ast.unparse(self._resolve(node, label, user_functions))
        expression = Expression(label, source, tuple(user_functions.values()))
        if not expression.columns:
            for name in names:
                if name not in functions.KNOWN and name not in ("np", "pd") and name not in user_functions:
                    self.check_column(self._restore(name))
            raise SemiregError(f"{label} uses no column of the data.")
        return expression

    def _resolve(self, node: ast.expr, label: str, user_functions: dict[str, UserObject]) -> ast.expr:
        """Rewrite columns as ``Q('name')`` and the caller's variables as their present values."""
        match node:
            case ast.BinOp(op=ast.BitXor()):
                raise SemiregError(
                    f"^ in {label} is not a power in Python. Write I({_as_python_power(label)})."
                )
            case ast.Name(id=alias) if alias in self._aliases:
                return parse(f"Q({self._aliases[alias][0]!r})")
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                return parse(f"Q({self.check_column(name)!r})")
            case ast.Name() | ast.Attribute() if path := dotted(node):
                return self._constant(path, label)
            case ast.Subscript(value=base) if (path := dotted(base)) and path not in self._aliases:
                return self._literal(self._option(node, label), self._label(node), label)
            case ast.Call(func=ast.Name(id="C"), args=[inner], keywords=[]) if node in self._compared:
                return ast.Call(node.func, [self._resolve(inner, label, user_functions)])
            case ast.JoinedStr() | ast.Lambda() | ast.comprehension():
                raise unsupported(label)
            case ast.Call(func=callee):
                callee_name = dotted(callee)
                if isinstance(callee, ast.Attribute) and (
                    not callee_name or callee_name.split(".")[0] in self._aliases
                ):
                    if "." + callee.attr not in functions.KNOWN:
                        raise functions.unknown("." + callee.attr)
                    callee.value = self._resolve(callee.value, label, user_functions)
                elif callee_name:
                    node.func = parse(self._function(callee_name, label, user_functions))
                else:
                    raise unsupported(label)
                node.args = [self._resolve(argument, label, user_functions) for argument in node.args]
                for keyword in node.keywords:
                    keyword.value = self._resolve(keyword.value, label, user_functions)
                return node
        return map_children(node, lambda child: self._resolve(child, label, user_functions))

    def _constant(self, name: str, label: str) -> ast.expr:
        if name in _CONSTANTS:
            return literal(_CONSTANTS[name])
        name = self._restore(name)
        return self._literal(self._variable(name, label), name, label)

    def _literal(self, value: object, name: str, label: str) -> ast.expr:
        if isinstance(value, pd.Series | pd.DataFrame) or callable(value):
            raise SemiregError(
                f"{name!r} in {label} is not a column of the data. {suggestion(name, self.columns)}"
            )
        return literal(value)

    def _function(self, name: str, label: str, user_functions: dict[str, UserObject]) -> str:
        if name in (*self.terms, "C"):
            raise SemiregError(f"{name}() cannot stand inside {label}. Make it a term of its own.")
        first, _, rest = name.partition(".")
        owner = self._find(first)
        if rest and isinstance(owner, types.ModuleType) and owner in _MODULES:
            name = f"{_MODULES[owner]}.{rest}"
        if name in functions.KNOWN and not name.startswith("_") and (rest or not callable(owner)):
            return name
        if first not in self.scope or name.startswith(("np.", "pd.")):
            raise functions.unknown(name, filter(str.isidentifier, self.terms))
        function = self._variable(name, label)
        if isinstance(function, np.ufunc) and vars(np).get(own := function.__name__) is function:
            return f"np.{own}"
        # `from math import log`, or scikit-learn's `scale`, should not displace the formula's own.
        if name in functions.KNOWN and str(getattr(function, "__module__", "")).split(".")[0] in _LIBRARIES:
            return name
        if not callable(function) or function is getattr(builtins, name, None):
            raise SemiregError(f"{name!r} in {label} is not a function that a formula can call.")
        user_functions[name] = UserObject(name, snapshot(function))
        return name


def _as_python_power(label: str) -> str:
    if not label.startswith("I("):
        return "x**2"
    return label.removeprefix("I(").removesuffix(")").replace(" ^ ", "**")
