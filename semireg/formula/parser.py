"""Read a formula into its outcome and terms."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from semireg.errors import SemiregError
from semireg.formula.call import Call, Signature
from semireg.formula.expansion import MAX_TERMS, Product, expand
from semireg.formula.expression import Expression
from semireg.formula.factors import Factor, Reader, column_factor
from semireg.formula.outcome import SIGNATURES, Compound
from semireg.formula.r_syntax import refuse_untranslated
from semireg.formula.scanner import RandomCall, Token, refuse_bare_names, scan
from semireg.formula.syntax import MAX_LENGTH


@dataclass(frozen=True)
class Formula:
    """``linear`` lists each term's factors; the intercept has none. A random effect is a call too.

    ``others`` are the formulas of further parts, such as ``sigma``, by name.
    """

    text: str
    outcome: Expression
    linear: tuple[tuple[Factor, ...], ...]
    calls: tuple[Call, ...]
    others: dict[str, Formula] = field(default_factory=dict)

    @property
    def merged(self) -> Formula:
        """The terms of all parts as one formula."""
        each = [self, *self.others.values()]
        return Formula(
            self.text, self.outcome, sum((f.linear for f in each), ()), sum((f.calls for f in each), ())
        )

    def roles(self) -> dict[str, str]:
        """How each predictor column is to be read: see ``schema.read_columns``."""
        roles: dict[str, str] = {}
        uses = [(factor.expression, "value") for term in self.merged.linear for factor in term]
        uses += [(e, call.signature.role) for call in self.merged.calls for e in call.expressions]
        random = (call for call in self.merged.calls if isinstance(call, RandomCall))
        uses += [(f.expression, "value") for call in random for term in varying_terms(call) for f in term]
        for expression, use in uses:
            if use == "group":
                continue
            if use == "level" and expression.column is None:  # as in strata(age > 50), where age is a number
                use = "value"
            for name in expression.columns:
                role = "level" if use == "value" and name in expression.categories else use
                if (role == "image") != (roles.get(name, role) == "image"):
                    raise SemiregError(f"column {name!r} is used both as images and as a predictor.")
                roles[name] = role if roles.get(name, role) == role else "discrete"
        return roles

    def calls_to(self, function: str) -> list[Call]:
        return [call for call in self.calls if call.function == function]

    def grouping(self) -> list[str]:
        """The columns that name the groups of random effects."""
        calls = [call for call in self.merged.calls if call.signature.role == "group"]
        return list(dict.fromkeys(name for call in calls for e in call.arguments for name in e.columns))


def varying_terms(call: RandomCall) -> list[tuple[Factor, ...]]:
    """The terms whose coefficients vary between groups, as ``Formula.linear`` lists them."""
    return list(_linear_terms_and_calls(expand(list(call.varying), []))[0])


def read_formula(
    text: object,
    columns: Collection[str],
    scope: Mapping[str, object],
    signatures: Mapping[str, Signature],
    skip: Collection[str] = (),
) -> Formula:
    """``scope`` holds the caller's variables, and ``signatures`` the kinds of term. A dot omits ``skip``."""
    tokens = _tokens(text, columns, scope, signatures)
    if tokens and isinstance(tokens[0], Call) and tokens[0].function in SIGNATURES:
        tokens[0] = Factor(Compound.from_call(tokens[0]))
    if tokens.count("~") != 1 or tokens.index("~") != 1 or not isinstance(tokens[0], Factor):
        raise SemiregError(
            f"write the formula as 'outcome ~ terms', with one outcome; got {str(text)[:200]!r}."
        )
    if tokens[0].coding:
        raise SemiregError(
            f"the outcome {tokens[0].label} takes no contrasts or levels. Pass event=, or order its classes "
            "in a pd.Categorical."
        )
    return _with_terms(str(text), tokens[0].expression, tokens[2:], columns, skip)


def with_part(
    formula: Formula,
    name: str,
    text: object,
    columns: Collection[str],
    scope: Mapping[str, object],
    signatures: Mapping[str, Signature],
    skip: Collection[str] = (),
) -> Formula:
    """With the one-sided formula ``text`` for the part ``name``."""
    tokens = _tokens(text, columns, scope, signatures) if isinstance(text, str) else []
    if tokens.count("~") != 1 or tokens[0] != "~":
        raise SemiregError(
            f"{name}= takes a formula with no outcome, such as '~ age + sex', not {text!r:.200}."
        )
    part = _with_terms(str(text), formula.outcome, tokens[1:], columns, skip)
    return replace(formula, others=formula.others | {name: part})


def _tokens(
    text: object, columns: Collection[str], scope: Mapping[str, object], signatures: Mapping[str, Signature]
) -> list[Token]:
    if not isinstance(text, str):
        raise SemiregError(f"the formula must be text such as 'y ~ age + sex', not {type(text).__name__}.")
    if len(text) > MAX_LENGTH:
        raise SemiregError(f"the formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    refuse_bare_names(text, columns)
    refuse_untranslated(text)
    return list(scan(text, Reader(columns, scope, {**signatures, **SIGNATURES})))


def _with_terms(
    text: str, outcome: Expression, tokens: list[Token], columns: Collection[str], skip: Collection[str]
) -> Formula:
    calls = [token for token in tokens if isinstance(token, Call)]
    for call in (call for call in calls if call.function in SIGNATURES):
        raise SemiregError(f"{call.label} is an outcome, so it stands alone on the left of ~.")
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
    # A change from baseline may have the baseline as a predictor, and survival the entry time.
    if len(outcome.columns) == 1:
        right.update(formula.roles())
    elif isinstance(outcome, Compound) and outcome.function == "Surv":
        right.update(part.column for part in outcome.parts[-2:] if part.column in formula.roles())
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
