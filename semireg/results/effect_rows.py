"""The rows of the paper's table and of the forest plot: one for each level or unit of each term."""

import ast
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from semireg.data.table import Table
from semireg.errors import SemiregError, suggestion
from semireg.formula.expression import Expression
from semireg.formula.syntax import column_name
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results.by_part import PART
from semireg.results.comparisons import Comparison, Per, check_per, comparisons, per_of
from semireg.results.joint_tests import hypotheses, joint_test
from semireg.results.ratios import linear_effects
from semireg.results.report import Report
from semireg.results.settings import is_indicator
from semireg.results.ties import is_basis
from semireg.terms.coding import Coded, product_names
from semireg.terms.linear import Product
from semireg.util.arrays import Array

COUNTS = ("rows", "events")
REFERENCE, CURVE, PRUNED = "reference", "curve", "pruned"  # remarks
_TIMES = " \N{MULTIPLICATION SIGN} "

type Labels = Mapping[str, str] | None
type Row = dict[str, object]


def effect_name(state: FitState) -> str:
    return state.model.family.ratio or "difference"


def effect_rows(
    state: FitState, training: TrainingRows | None, per: Per, alpha: float, labels: Labels = None
) -> pd.DataFrame:
    """A term's ``p_value`` stands in its first row, and a ``remark`` where there is no interval.

    ``term`` is the formula's label, and ``variable`` a reader's. Counts need the training rows.
    """
    each: dict[Hashable, FitState] = {name: part.state for name, part in parts(state).items()}
    check_per(per, [own.model.linear for own in each.values() or [state]])
    rows: list[Row] = []
    for index, (name, own) in enumerate((each or {None: state}).items()):
        counts = _counts(state, training, index)
        units, table = per_of(per, own.model.linear), training.table if training else None
        effects, compared = linear_effects(own, alpha, units), comparisons(own, units)
        builder = _Rows(own, effects, compared, table, counts, dict(labels or {}))
        rows += [{PART: name} | row for row in builder.all()]
    _check_labels(labels, state)
    numbers = [*counts, effect_name(state), "lower", "upper", "p_value"]
    columns = [*([PART] if each else []), "variable", "level", *numbers, "remark", "term"]
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(numbers, float)).fillna({"remark": ""})


def _check_labels(labels: Labels, state: FitState) -> None:
    model = state.model
    linears = [part.state.model.linear for part in parts(state).values()] or [model.linear]
    known = [variable.name for variable in model.variables] + [term.label for term in model.terms[1:]]
    known += [label for linear in linears for label in linear.columns_by_term]
    for key in labels or ():
        if key not in known:
            raise SemiregError(f"labels names {key!r}, which is no column or term. {suggestion(key, known)}")


def _counts(state: FitState, training: TrainingRows | None, part: int) -> dict[str, Array]:
    """What each training row adds to the columns of counts."""
    if training is None:
        return {}
    family, response = state.model.family, training.response
    sizes = response.sizes(training.table.sampled)
    events = family.events(response, part)
    return {"rows": sizes} | ({} if events is None else {"events": sizes * events})


@dataclass(frozen=True)
class _Rows:
    """Of a fit with one linear predictor. ``effects`` has its coefficients' ratios."""

    state: FitState
    effects: Report
    compared: dict[str, Comparison]
    table: Table | None
    counts: dict[str, Array]
    labels: dict[str, str]

    def all(self) -> Iterator[Row]:
        tested = hypotheses(self.state)
        each = {label: self._of_term(label) for label in tested}
        # In age + I(age**2), neither term's own test is that of age, so the parts of a curve share a row.
        joined: dict[Hashable, list[str]] = {}
        for label, rows in each.items():
            joined.setdefault(self._inputs(label) if rows[0]["remark"] == CURVE else label, []).append(label)
        for terms in joined.values():
            first, *others = each[terms[0]]
            shared: Row = {"term": " + ".join(terms)}
            if terms[0] in self.labels:
                shared["variable"] = self.labels[terms[0]]
            elif len(terms) > 1:
                shared["variable"] = self._names(self._inputs(terms[0]))
            test = joint_test(self.state, [tested[label] for label in terms])
            yield first | shared | {"p_value": test.p_value}
            yield from (row | shared for row in others)

    def _products(self, label: str) -> list[Product]:
        return [item for item in self.state.model.linear.products if item.label == label]

    def _inputs(self, label: str) -> frozenset[str]:
        terms = [term for term in self.state.model.terms if term.label == label]
        return frozenset[str]().union(*(one.inputs for one in self._products(label) or terms))

    def _names(self, inputs: frozenset[str]) -> str:
        return ", ".join(
            self.labels.get(v.name, v.name) for v in self.state.model.variables if v.name in inputs
        )

    def _of_term(self, label: str) -> list[Row]:
        products, observed = self._products(label), self._observed(inputs := self._inputs(label))
        if not products:
            is_image = any(v.kind == "image" and v.name in inputs for v in self.state.model.variables)
            row: Row = {"level": "", "remark": "adjusted for" if is_image else CURVE}
            return [row | {"variable": self._names(inputs)} | self._totals(observed)]
        factors = max((item.factors for item in products), key=len)
        names = [name for item in products for name in product_names(item.factors)]
        variable: Row = {"variable": _TIMES.join(map(self._name, factors))}
        return [variable | row for row in self._of_linear(factors, names, observed)]

    def _of_linear(self, factors: tuple[Coded, ...], names: list[str], observed: Array) -> Iterator[Row]:
        if self.effects.loc[names].iloc[:, 0].isna().all() and not any(map(self._is_pruned, names)):
            is_numeric = not all(factor.levels for factor in factors)
            yield {"level": "", "remark": CURVE if is_numeric else "no single effect"} | self._totals(
                observed
            )
        elif len(factors) == 1 and factors[0].reference is not None:
            yield from self._of_levels(factors[0], observed)
        elif len(factors) == 1 and self._is_indicator(factors[0]):
            yield from self._of_indicator(factors[0], observed)
        else:
            totals = self._totals(observed) if len(names) == len(factors) == 1 else {}
            yield from (self._effect(name) | totals for name in names)

    def _of_levels(self, factor: Coded, observed: Array) -> Iterator[Row]:
        table, reference = self.table, factor.reference
        assert reference is not None and factor.coding is not None
        codes = np.zeros(0) if table is None else factor.codes(factor.expression.evaluate(table), table.index)
        yield self._reference(factor.levels[reference]) | self._totals(observed & (codes == reference))
        for code, level in enumerate(factor.levels):
            if code != reference:
                row = self._effect(factor.names[factor.coding[code].argmax()])
                shown = _with_level(row, level, f"{level} vs {factor.levels[reference]}")
                yield shown | self._totals(observed & (codes == code))
        yield from self._missing(observed)

    def _of_indicator(self, factor: Coded, observed: Array) -> Iterator[Row]:
        values = np.zeros(0) if self.table is None else factor.columns(self.table)[:, 0]
        yield self._reference("0") | self._totals(observed & (values == 0))
        yield _with_level(self._effect(factor.names[0]), "1", "per 1") | self._totals(
            observed & (values == 1)
        )
        yield from self._missing(observed)

    def _is_indicator(self, factor: Coded) -> bool:
        """Whether it is a column of 0 and 1, shown per 1."""
        model, unit = self.state.model, self.compared[factor.names[0]].unit
        variables = [v for v in model.variables if v.name == factor.expression.column]
        return any(is_indicator(model, v) for v in variables) and unit == 1

    def _name(self, factor: Coded) -> str:
        """A category or a basis goes by its column's name, without the code that made it."""
        expression = factor.expression
        is_renamed = is_basis(factor) and len(expression.columns) == 1
        name = expression.columns[0] if is_renamed else _without_code(expression)
        return self.labels.get(name, name)

    def _effect(self, name: str) -> Row:
        values = self.effects.loc[name].iloc[:3]
        remark = PRUNED if self._is_pruned(name) else ""
        return dict(values.items()) | {"level": self.effects.attrs["units"][name], "remark": remark}

    def _is_pruned(self, name: str) -> bool:
        return "pruned" in self.effects and bool(self.effects.loc[name, "pruned"])

    def _reference(self, level: str) -> Row:
        no_effect = 1.0 if self.state.model.family.ratio else 0.0
        return {"level": level, effect_name(self.state): no_effect, "remark": REFERENCE}

    def _missing(self, observed: Array) -> Iterator[Row]:
        if not observed.all():
            yield {"level": "missing", "remark": "imputed"} | self._totals(~observed)

    def _observed(self, names: frozenset[str]) -> Array:
        """Marks the training rows in which none of these columns was imputed."""
        if self.table is None:
            return np.zeros(0, bool)
        gaps = [gap for name, gap in self.table.gaps.items() if name in names]
        return ~np.any([np.zeros(self.table.size, bool), *gaps], axis=0)

    def _totals(self, rows: Array) -> Row:
        return {name: float(values[rows].sum().round()) for name, values in self.counts.items()}


def _without_code(expression: Expression) -> str:
    """``site`` for ``C(site, Treatment('leg'))``, and ``age > 50`` for ``I(age > 50)``."""
    match expression.tree:
        case ast.Call(func=ast.Name(id="C"), args=[inner]) if name := column_name(inner):
            return name
        case ast.Call(func=ast.Name(id="I")) if expression.label.startswith("I("):
            return expression.label[2:-1]
    return expression.column or expression.label


def _with_level(row: Row, level: str, comparison: str) -> Row:
    """The reference row shows the ``comparison``. Any rest of the unit says where the effect holds."""
    rest = str(row["level"]).removeprefix(comparison).removeprefix(", ")
    return row | {"level": f"{level} ({rest})" if rest else level}
