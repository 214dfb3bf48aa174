"""Read a formula into its outcome and terms."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from semireg.errors import SemiregError
from semireg.formula.call import Call, Signature
from semireg.formula.expansion import MAX_TERMS, Product, expand
from semireg.formula.expression import Expression
from semireg.formula.factors import Factor, Reader, column_factor
from semireg.formula.r_syntax import refuse_untranslated
from semireg.formula.scanner import Token, refuse_bare_names, scan
from semireg.formula.syntax import MAX_LENGTH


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
    text: object,
    columns: Collection[str],
    scope: Mapping[str, object],
    signatures: Mapping[str, Signature],
    skip: Collection[str] = (),
) -> Formula:
    """``scope`` holds the caller's variables, and ``signatures`` the kinds of term. A dot omits ``skip``."""
    if not isinstance(text, str):
        raise SemiregError(f"the formula must be text such as 'y ~ age + sex', not {type(text).__name__}.")
    if len(text) > MAX_LENGTH:
        raise SemiregError(f"the formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    refuse_bare_names(text, columns)
    refuse_untranslated(text)
    reader = Reader(columns, scope, signatures)
    tokens = list(scan(text, reader))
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
    terms = expand(tokens, rest)
    linear, calls = _linear_terms_and_calls(terms)
    if not has_dot:
        _refuse_idle_minus(tokens, terms)
    # A column that the formula names anywhere else, also to remove it, is not part of mlp(.).
    named = {name for token in tokens if isinstance(token, Factor) for name in token.expression.columns}
    named |= {name for call in calls for e in call.expressions for name in e.columns}
    calls = [_fill_dot(call, [name for name in rest if name not in named]) for call in calls]
    formula = Formula(text, outcome, linear, tuple(calls))
    _refuse_outcome_as_predictor(formula)
    return formula


def _linear_terms_and_calls(terms: list[Product]) -> tuple[tuple[tuple[Factor, ...], ...], list[Call]]:
    linear, calls = [], []
    for term in terms:
        factors = tuple(factor for factor in term if isinstance(factor, Factor))
        if len(factors) == len(term):
            linear.append(factors)
        elif len(term) == 1 and isinstance(term[0], Call):
            calls.append(term[0])
        else:
            raise SemiregError(
                f"{':'.join(factor.label for factor in term)} multiplies a term that must stand alone. "
                "Add it with +; for a smooth in each group, write s(x, by=group)."
            )
    return tuple(linear), calls


def _refuse_outcome_as_predictor(formula: Formula) -> None:
    outcome, right = formula.outcome, set(formula.grouping())
    if len(outcome.columns) == 1:  # a change from baseline may have the baseline as a predictor
        right.update(formula.roles())
    if twice := right.intersection(outcome.columns):
        raise SemiregError(
            f"the outcome {min(twice)!r} is also on the right of the formula. Remove it there."
        )
    if set(outcome.columns) <= set(formula.roles()):
        raise SemiregError(f"all of the outcome {outcome.label} is also on the right of the formula.")


def _refuse_idle_minus(tokens: list[Token], terms: list[Product]) -> None:
    """In ``y ~ a - b`` the minus takes nothing away, so it was meant as arithmetic."""
    used = {factor.label for term in terms for factor in term}
    for label, count in Counter(token.label for token in tokens if not isinstance(token, str)).items():
        if count == 1 and label not in used:
            raise SemiregError(
                f"the minus sign removes {label}, which the formula never adds. "
                "For arithmetic, write I(a - b) or I(-b)."
            )


def _fill_dot(call: Call, names: list[str]) -> Call:
    given = tuple(argument for argument in call.arguments if argument.columns)
    if len(given) == len(call.arguments):
        return call
    return replace(call, arguments=given + tuple(column_factor(name).expression for name in names))
