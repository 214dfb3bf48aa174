"""Expand a formula's operators into terms, as ``a * b`` into ``a + b + a:b``.

Each factor is handed to formulaic as a plain identifier, so that formulaic never evaluates anything.
"""

import re
from math import comb
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode

from semireg.errors import SemiregError
from semireg.formula.call import Call
from semireg.formula.factors import Factor, column_factor
from semireg.formula.scanner import MAX_ORDER, Token
from semireg.formula.syntax import MAX_DEPTH

type Product = tuple[Factor | Call, ...]

MAX_TERMS, _MAX_PRODUCTS = 25_000, 2_000  # the latter from one operator that multiplies terms
_MAX_TOKENS = 4 * MAX_TERMS
_MAX_ORDERINGS = 50_000  # formulaic expands a power by walking every ordering of its terms
_PARSER = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.NONE)


def expand(tokens: list[Token], dot_columns: list[str]) -> list[Product]:
    """The terms, by their number of factors. The intercept has none."""
    factors: dict[str, Factor | Call] = {}
    codes: dict[str, str] = {}

    def code(factor: Factor | Call) -> str:
        name = codes.setdefault(factor.label, f"f{len(codes)}")
        if _source(factors.setdefault(name, factor)) != _source(factor):
            raise SemiregError(
                f"{factor.label} is both a column's name and an expression. Rename the column."
            )
        return name

    words = [token if isinstance(token, str) else code(token) for token in tokens]
    available = [code(column_factor(name)) for name in dot_columns] if "." in words else []
    context = {"__formulaic_variables_available__": available, "__formulaic_variables_used_lhs__": []}
    depth = 0
    for word in words:
        depth += {"(": 1, ")": -1}.get(word, 0)
        if depth > MAX_DEPTH:
            raise SemiregError(f"the formula's brackets are nested deeper than the limit of {MAX_DEPTH}.")
    if not words or len(words) > _MAX_TOKENS:
        raise SemiregError(
            f"the formula needs between 1 and {MAX_TERMS:,} terms after ~. Write 'y ~ 1' for none."
        )
    labels = {name: factor.label for name, factor in factors.items()}
    try:
        tree = _PARSER.get_ast(" ".join(words), context=context)
        _check_operators(tree, len(available), labels)
        found = _PARSER.get_terms_from_ast(tree, context=context).root
    except (FormulaicError, SyntaxError, TypeError) as error:  # TypeError: nesting within no term
        reason = re.sub(r"\bf\d+\b", lambda name: labels.get(name[0], ""), str(error).splitlines()[0])
        raise SemiregError(f"cannot read the formula. {reason}") from error
    terms = [tuple(factors[f.expr] for f in term.factors if f.expr != "1") for term in found]
    if any(len(term) > MAX_ORDER for term in terms):
        raise SemiregError(f"an interaction may have up to {MAX_ORDER} factors.")
    return sorted(terms, key=len)


def _source(factor: Factor | Call) -> str:
    return factor.expression.source if isinstance(factor, Factor) else factor.function


def _check_operators(tree: Any, dot_size: int, labels: dict[str, str]) -> None:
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
            if count <= _MAX_PRODUCTS and sizes[0] ** power > _MAX_ORDERINGS:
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
            count = sum(sizes) if sizes else dot_size
        elif symbol == ":":
            count = sizes[0] * sizes[1]
        else:
            count = sizes[0] * sizes[1] + sum(sizes)
        if count > (most := MAX_TERMS if symbol in ("+", "-", ".") else _MAX_PRODUCTS):
            raise SemiregError(f"the formula expands to more than the limit of {most:,} terms.")
        counts[id(node)] = count
