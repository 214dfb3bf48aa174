"""Read a formula into its outcome and terms.

Each factor is read here and handed to formulaic as a plain identifier, so that formulaic expands
only the operators and never evaluates anything.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from math import comb
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode

from semireg.errors import SemiregError
from semireg.formula.call import RANDOM, Call, Signature
from semireg.formula.expression import Expression
from semireg.formula.factors import NAME, STRING, Factor, Reader, column_factor
from semireg.formula.syntax import MAX_DEPTH, MAX_LENGTH

MAX_TERMS = 2_000
MAX_ORDER = 8
_MAX_ORDERINGS = 50_000  # formulaic expands a power by walking every ordering of its terms

_GROUP = rf"(?:{NAME}|`[^`]*`)"
_TOKEN = re.compile(
    rf"\s+|(?P<random>\(\s*1\s*\|\s*(?P<groups>{_GROUP}(?:\s*[:/]\s*{_GROUP})*)\s*\))|(?P<call>{NAME}\s*\(|\{{)"
    rf"|(?P<name>{_GROUP})|(?P<operator>\*\*|%in%|\d+(?![\w.])|[-+*/:^().~])"
)
_METHOD = re.compile(rf"\.{NAME}\s*\(")
_BRACKET = re.compile(rf"{STRING}|`[^`]*`|[(\[{{}}\])]")
_PARSER = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.NONE)


@dataclass(frozen=True)
class Formula:
    """``linear`` lists each term's factors; the intercept has none. A random intercept is a call too."""

    text: str
    outcome: Expression
    linear: tuple[tuple[Factor, ...], ...]
    calls: tuple[Call, ...]

    def roles(self) -> dict[str, str]:
        """How each predictor column is to be read: see ``schema.read_columns``."""
        roles: dict[str, str] = {}
        uses = [(factor.expression, "value") for term in self.linear for factor in term]
        uses += [(e, call.signature.role) for call in self.calls for e in call.expressions]
        for expression, use in uses:
            if use == "group":
                continue
            for name in expression.columns:
                role = "level" if use == "value" and name in expression.categories else use
                if (role == "image") != (roles.get(name, role) == "image"):
                    raise SemiregError(f"column {name!r} is used both as images and as a predictor.")
                roles[name] = role if roles.get(name, role) == role else "discrete"
        return roles

    def calls_to(self, function: str) -> list[Call]:
        return [call for call in self.calls if call.function == function]

    def grouping(self) -> list[str]:
        """The columns of the random intercepts."""
        calls = [call for call in self.calls if call.signature.role == "group"]
        return list(dict.fromkeys(name for call in calls for e in call.arguments for name in e.columns))


def read_formula(
    text: Any,
    columns: Collection[str],
    scope: Mapping[str, Any],
    signatures: Mapping[str, Signature],
    skip: Collection[str] = (),
) -> Formula:
    """``scope`` holds the caller's variables, and ``signatures`` the kinds of term. A dot omits ``skip``."""
    if not isinstance(text, str):
        raise SemiregError(f"the formula must be text such as 'y ~ age + sex', not {type(text).__name__}.")
    if len(text) > MAX_LENGTH:
        raise SemiregError(f"the formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    _refuse_bare_names(text, columns)
    reader = Reader(columns, scope, signatures)
    tokens = list(_scan(text, reader))
    if tokens.count("~") != 1 or tokens.index("~") != 1 or not isinstance(tokens[0], Factor):
        raise SemiregError(f"write the formula as 'outcome ~ terms', with one outcome; got {text[:200]!r}.")
    if tokens[0].coding:
        raise SemiregError(
            f"the outcome {tokens[0].label} takes no contrasts or levels. Pass event=, or order its classes "
            "in a pd.Categorical."
        )
    outcome, tokens = tokens[0].expression, tokens[2:]
    calls = [token for token in tokens if isinstance(token, Call)]
    taken = {*outcome.columns, *skip}
    taken |= {n for c in calls if not c.signature.takes_predictors for e in c.arguments for n in e.columns}
    rest = [name for name in columns if name not in taken]
    has_dot = "." in tokens or not all(argument.columns for call in calls for argument in call.arguments)
    if has_dot and len(rest) > MAX_TERMS:
        raise SemiregError(f"the dot stands for {len(rest):,} columns; the limit is {MAX_TERMS:,} terms.")
    terms = _expand(tokens, rest)
    special = [term for term in terms if any(isinstance(factor, Call) for factor in term)]
    linear = tuple(term for term in terms if not any(isinstance(factor, Call) for factor in term))
    for term in special:
        if len(term) > 1:
            raise SemiregError(
                f"{':'.join(factor.label for factor in term)} multiplies a term that must stand alone. "
                "Add it with +; for a smooth in each group, write s(x, by=group)."
            )
    calls = [term[0] for term in special]
    if not has_dot:
        _refuse_idle(tokens, terms)
    # A column that the formula names anywhere else, also to remove it, is not part of mlp(.).
    named = {name for token in tokens if isinstance(token, Factor) for name in token.expression.columns}
    named |= {name for call in calls for e in call.expressions for name in e.columns}
    calls = [_fill_dot(call, [name for name in rest if name not in named]) for call in calls]
    formula = Formula(text, outcome, linear, tuple(calls))
    # A change from baseline may have the baseline as a predictor.
    right = {*formula.grouping(), *(formula.roles() if len(outcome.columns) == 1 else ())}
    if twice := right.intersection(outcome.columns):
        raise SemiregError(
            f"the outcome {min(twice)!r} is also on the right of the formula. Remove it there."
        )
    if len(outcome.columns) > 1 and set(outcome.columns) <= set(formula.roles()):
        raise SemiregError(f"all of the outcome {outcome.label} is also on the right of the formula.")
    return formula


def _refuse_bare_names(text: str, columns: Collection[str]) -> None:
    """Read as operators, CD4+ or CA-1 might name other columns and raise no error."""
    bare = re.sub(rf"{STRING}|`[^`]*`", "`", text)
    for name in columns:
        is_odd = name in bare and not re.fullmatch(NAME, name.strip()) and re.search(r"[^\W\d]", name)
        if is_odd and re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", bare):
            raise SemiregError(f"put the column name {name!r} in backticks: `{name}`.")


def _refuse_idle(tokens: list[Any], terms: list[tuple[Any, ...]]) -> None:
    """In ``y ~ a - b`` the minus takes nothing away, so it was meant as arithmetic."""
    used = {factor.label for term in terms for factor in term}
    for label, count in Counter(token.label for token in tokens if not isinstance(token, str)).items():
        if count == 1 and label not in used:
            raise SemiregError(
                f"the minus sign removes {label}, which the formula never adds. "
                "For arithmetic, write I(a - b) or I(-b)."
            )


def _scan(text: str, reader: Reader) -> Iterator[Any]:
    """Operators as text, and everything else as factors and calls."""
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None:
            raise _unreadable(text, position)
        position = token.end()
        if token["random"]:
            yield from _random_intercepts(token["groups"], reader)
        elif token["call"]:
            position = _closing(text, position - 1)
            if token["call"] == "{":
                yield reader.read(text[token.end() : position - 1].strip())
                continue
            while method := _METHOD.match(text, position):
                position = _closing(text, method.end() - 1)
            yield reader.read(text[token.start() : position])
        elif token["name"]:
            yield reader.read(token["name"])
        elif token["operator"]:
            yield token["operator"]


def _unreadable(text: str, position: int) -> SemiregError:
    if text[position] == "|":
        return SemiregError(
            "| stands only in a random intercept, written (1 | group). There are no random slopes."
        )
    return SemiregError(
        f"cannot read the formula from {text[position : position + 30]!r} on. "
        "Put a column name with spaces or symbols in backticks, and arithmetic in I(...)."
    )


def _closing(text: str, start: int) -> int:
    depth = 0
    for found in _BRACKET.finditer(text, start):
        depth += (found[0] in "([{") - (found[0] in ")]}")
        if depth == 0:
            return found.end()
    raise SemiregError(f"the bracket in {text[max(start - 20, 0) : start + 30]!r} is never closed.")


def _random_intercepts(groups: str, reader: Reader) -> Iterator[Any]:
    """``(1 | a/b)`` is ``(1 | a) + (1 | a:b)``, as in lme4."""
    names: list[str] = []
    yield "("
    for name, joint in re.findall(rf"({_GROUP})\s*([:/]?)", groups):
        names.append(reader.check_column(name.strip("`")))
        if len(names) > MAX_ORDER:
            raise SemiregError(f"a random intercept may combine up to {MAX_ORDER} columns.")
        if joint != ":":
            yield Call(
                RANDOM,
                reader.terms[RANDOM],
                f"(1 | {':'.join(names)})",
                tuple(column_factor(n).expression for n in names),
                {},
            )
            yield "+" if joint else ")"


def _fill_dot(call: Call, names: list[str]) -> Call:
    given = tuple(argument for argument in call.arguments if argument.columns)
    if len(given) == len(call.arguments):
        return call
    return replace(call, arguments=given + tuple(column_factor(name).expression for name in names))


def _expand(tokens: list[Any], rest: list[str]) -> list[tuple[Any, ...]]:
    factors: dict[str, Any] = {}
    codes: dict[str, str] = {}

    def code(factor: Factor | Call) -> str:
        name = codes.setdefault(factor.label, f"f{len(codes)}")
        if _sources(factors.setdefault(name, factor)) != _sources(factor):
            raise SemiregError(
                f"{factor.label} is both a column's name and an expression. Rename the column."
            )
        return name

    words = [token if isinstance(token, str) else code(token) for token in tokens]
    available = [code(column_factor(name)) for name in rest] if "." in words else []
    context = {"__formulaic_variables_available__": available, "__formulaic_variables_used_lhs__": []}
    depth = 0
    for word in words:
        depth += (word == "(") - (word == ")")
        if depth > MAX_DEPTH:
            raise SemiregError(f"the formula's brackets are nested deeper than the limit of {MAX_DEPTH}.")
    if not words or len(words) > 4 * MAX_TERMS:
        raise SemiregError(
            f"the formula needs between 1 and {MAX_TERMS:,} terms after ~. Write 'y ~ 1' for none."
        )
    labels = {name: factor.label for name, factor in factors.items()}
    try:
        tree = _PARSER.get_ast(" ".join(words), context=context)
        _bound(tree, len(available), labels)
        found = _PARSER.get_terms_from_ast(tree, context=context).root
    except (FormulaicError, SyntaxError, TypeError) as error:  # TypeError: nesting within no term
        reason = re.sub(r"\bf\d+\b", lambda name: labels.get(name[0], ""), str(error).splitlines()[0])
        raise SemiregError(f"cannot read the formula. {reason}") from error
    terms = [tuple(factors[f.expr] for f in term.factors if f.expr != "1") for term in found]
    if any(len(term) > MAX_ORDER for term in terms):
        raise SemiregError(f"an interaction may have up to {MAX_ORDER} factors.")
    return sorted(terms, key=len)


def _sources(factor: Factor | Call) -> str:
    return factor.expression.source if isinstance(factor, Factor) else factor.function


def _bound(tree: Any, dot: int, labels: dict[str, str]) -> None:
    """Refuse what would expand to too many terms, and operators that would silently do nothing."""
    nodes = [tree]
    for node in nodes:  # a long sum is deeper than Python's recursion limit
        nodes.extend(getattr(node, "args", ()))
    counts: dict[int, int] = {}
    for node in reversed(nodes):
        if not isinstance(node, ASTNode):
            counts[id(node)] = 1
            continue
        symbol, words = node.operator.symbol, [str(getattr(arg, "token", "")) for arg in node.args]
        sizes = [counts[id(arg)] for arg in node.args]
        numbers = [word for word in words if word.isdigit()]
        if symbol in ("**", "^"):
            name = labels.get(words[0], "x")
            if sizes[0] == 1 or words[1] not in map(str, range(1, MAX_ORDER + 1)):
                raise SemiregError(
                    f"{symbol} in a formula expands interactions, as in (a + b + c)**2. "
                    f"For a power, write I({name}**{words[1] if words[1].isdigit() else 2})."
                )
            power = int(words[1])
            count = sum(comb(sizes[0], order + 1) for order in range(power))
            if count <= MAX_TERMS and sizes[0] ** power > _MAX_ORDERINGS:
                raise SemiregError(
                    f"{sizes[0]} terms to the power {power} have more than the limit of {_MAX_ORDERINGS:,} "
                    "orderings. Write the interactions with * or :."
                )
        elif (numbers and symbol not in "+-") or set(numbers) - {"1"}:
            raise SemiregError(
                "numbers other than 0 and 1 belong inside I(...), as in I(2 * x) or I(x / 10)."
            )
        elif symbol == "-":
            count = sizes[0]
            if len(sizes) == 1 and words != ["1"]:
                raise SemiregError("a minus sign has nothing before it. For arithmetic, write I(-x).")
        elif symbol in ("+", "."):
            count = sum(sizes) if sizes else dot
        else:
            count = sizes[0] * sizes[1] + (symbol != ":") * sum(sizes)
        if count > MAX_TERMS:
            raise SemiregError(f"the formula expands to more than the limit of {MAX_TERMS:,} terms.")
        counts[id(node)] = count
