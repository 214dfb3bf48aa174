"""``Fit.table``: the table of effects that a paper prints."""

from collections.abc import Hashable, Iterator

import numpy as np
import pandas as pd

from semireg.data.table import Table
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results.by_part import PART
from semireg.results.comparisons import Per, check_per, per_of
from semireg.results.joint_tests import joint_tests
from semireg.results.ratios import linear_effects
from semireg.results.report import Report
from semireg.results.summary import Section, Summary
from semireg.terms.coding import Coded, product_names
from semireg.terms.linear import Product
from semireg.util.arrays import Array

REFERENCE = "reference"
_SMALLEST_P = 0.001
_DECIMALS, _MOST_DECIMALS = 2, 6
_LARGEST_PLAIN = 1e5  # larger numbers get an exponent
_MARKDOWN = str.maketrans({c: "\\" + c for c in "\\`*_[]<>|$&~"} | {"\n": " ", "\r": " "})

type Row = dict[str, object]


class PaperTable:
    """Effects by variable and level. It prints as text, and shows as HTML in a notebook."""

    def __init__(self, frame: pd.DataFrame, effect: str, alpha: float, title: str, notes: list[str]) -> None:
        self._frame, self._effect, self._alpha, self._title, self._notes = frame, effect, alpha, title, notes

    def to_frame(self) -> pd.DataFrame:
        """The numbers, unrounded. A term's ``p_value`` stands in its first row."""
        return self._frame.drop(columns="remark")

    def _section(self) -> Section:
        frame = self._frame
        is_first = ~frame.duplicated([name for name in (PART, "variable") if name in frame])
        cells = {"Part": frame[PART].astype(str).mask(frame[PART].duplicated(), "")} if PART in frame else {}
        cells |= {"Variable": frame["variable"].where(is_first, ""), "Level or unit": frame["level"]}
        labels = len(cells)
        for name in ("rows", "events"):
            if name in frame:
                cells[name.capitalize()] = frame[name].map(lambda n: "" if np.isnan(n) else f"{n:,.0f}")
        heading = f"{self._effect.replace('_', ' ').capitalize()} ({100 * (1 - self._alpha):g}% interval)"
        cells[heading] = [
            figures(*row) for row in frame[[self._effect, "lower", "upper", "remark"]].to_numpy()
        ]
        cells["p"] = frame["p_value"].map(_p_value)
        return Section(list(cells), [list(row) for row in zip(*cells.values(), strict=True)], labels=labels)

    def _document(self) -> Summary:
        return Summary(self._title, [self._section()], self._notes)

    def as_text(self) -> str:
        """Aligned plain text."""
        return self._document().as_text()

    def as_html(self) -> str:
        """A table that pastes into a word processor."""
        return self._document().as_html()

    def as_latex(self) -> str:
        """Needs the booktabs package."""
        return self._document().as_latex()

    def as_markdown(self) -> str:
        """A pipe table."""
        section = self._section()
        header, *rows = (
            [cell.translate(_MARKDOWN) for cell in r] for r in [section.header or [], *section.rows]
        )
        rule = [":--"] * section.labels + ["--:"] * (len(header) - section.labels)
        lines = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
        return "\n\n".join(
            [self._title.translate(_MARKDOWN), lines, *(n.translate(_MARKDOWN) for n in self._notes)]
        )

    __str__ = __repr__ = as_text
    _repr_html_ = as_html


def figures(estimate: float, lower: float, upper: float, remark: str = "") -> str:
    """With enough decimals to tell the interval's ends apart."""
    if remark or np.isnan(estimate):
        return remark
    decimals = int(np.clip(np.ceil(-np.log10(max(upper - lower, 1e-300) / 4)), _DECIMALS, _MOST_DECIMALS))

    def number(value: float) -> str:
        return f"{value:.{decimals}f}" if 10.0**-decimals <= abs(value) < _LARGEST_PLAIN else f"{value:.2g}"

    return f"{number(estimate)} ({number(lower)}, {number(upper)})"


def _p_value(p: float) -> str:
    return "" if np.isnan(p) else f"<{_SMALLEST_P}" if p < _SMALLEST_P else f"{p:.3f}"


def paper_table(state: FitState, training: TrainingRows | None, per: Per, alpha: float) -> PaperTable:
    model, details = state.model, state.details
    notes = ["Each effect is adjusted for all the other terms. p is the joint test of a term."]
    if model.groupings and model.family.ratio:
        notes.append(f"Ratios are within {model.groupings[0].name}.")
    if details.clusters:
        notes.append(f"Intervals allow for clustering by {details.clustered_by}.")
    if state.posterior.imputations > 1:
        notes.append(f"{state.posterior.imputations} imputations were pooled. Counts are of observed values.")
    if training and training.table.sampled:
        notes.append("Counts are not weighted.")
    frame = effect_rows(state, training, per, alpha)
    return PaperTable(frame, model.family.ratio or "difference", alpha, f"Modelled: {model.modelled}", notes)


def effect_rows(state: FitState, training: TrainingRows | None, per: Per, alpha: float) -> pd.DataFrame:
    """A ``remark`` stands where there is no estimate. Without the training rows there are no counts."""
    each: dict[Hashable, FitState] = {name: part.state for name, part in parts(state).items()}
    check_per(per, [own.model.linear for own in each.values() or [state]])
    rows: list[Row] = []
    for index, (name, own) in enumerate((each or {None: state}).items()):
        counts = _counts(state, training, index)
        effects = linear_effects(own, alpha, per_of(per, own.model.linear))
        table = training.table if training else None
        rows += [{PART: name} | row for row in _rows(own, effects, table, counts)]
    names = [
        "variable",
        "level",
        *counts,
        state.model.family.ratio or "difference",
        "lower",
        "upper",
        "p_value",
    ]
    frame = pd.DataFrame(rows, columns=[*[PART] * bool(each), *names, "remark"])
    return frame.astype(dict.fromkeys(names[2:], float)).fillna({"remark": ""})


def _counts(state: FitState, training: TrainingRows | None, part: int) -> dict[str, Array]:
    """What each training row adds to the columns of counts."""
    if training is None:
        return {}
    sizes = np.ones(training.table.size) if training.table.sampled else training.response.weights
    events = state.model.family.events(training.response, part)
    return {"rows": sizes} | ({} if events is None else {"events": sizes * events})


def _rows(state: FitState, effects: Report, table: Table | None, counts: dict[str, Array]) -> Iterator[Row]:
    model = state.model
    for label, p_value in joint_tests(state)["p_value"].items():
        products = [item for item in model.linear.products if item.label == label]
        rows = [row for item in products for row in _of_product(item, effects, table, counts)]
        if not products:
            term = next(term for term in model.terms if term.label == label)
            remark = "adjusted for" if term.image_columns else "no single effect; see curve()"
            totals = _totals(counts, _observed(term.inputs, table))
            rows = [{"variable": label, "level": "", "remark": remark} | totals]
        yield rows[0] | {"p_value": p_value}
        yield from rows[1:]


def _observed(names: frozenset[str], table: Table | None) -> Array:
    if table is None:
        return np.zeros(0, bool)
    return ~np.logical_or.reduce(
        [np.zeros(table.size, bool), *(table.gaps[n] for n in names & table.gaps.keys())]
    )


def _totals(counts: dict[str, Array], rows: Array) -> Row:
    return {name: float(values[rows].sum().round()) for name, values in counts.items()}


def _of_product(
    item: Product, effects: Report, table: Table | None, counts: dict[str, Array]
) -> Iterator[Row]:
    names, observed, factor = product_names(item.factors), _observed(item.inputs, table), item.factors[0]

    def effect(name: str) -> Row:
        values = effects.loc[name]
        remark = "pruned" if values.get("pruned", False) else ""
        return dict(values.iloc[:3].items()) | {"remark": remark, "level": effects.attrs["units"][name]}

    reference = _reference(factor) if len(item.factors) == 1 else None
    if reference is None or factor.coding is None:
        for name in names:
            shown = name if len(names) > 1 and not factor.levels and len(item.factors) == 1 else item.label
            yield effect(name) | {"variable": shown} | (_totals(counts, observed) if len(names) == 1 else {})
        return
    variable, null = factor.expression.column or item.label, float(effects.columns[0] != "difference")
    codes = np.zeros(0) if table is None else factor.codes(factor.expression.evaluate(table), table.index)
    for code in dict.fromkeys([reference, *range(len(factor.levels))]):
        level = factor.levels[code]
        row: Row = {effects.columns[0]: null, "remark": REFERENCE, "level": level}
        if code != reference:
            row = effect(names[factor.coding[code].argmax()])
            rest = str(row["level"]).removeprefix(f"{level} vs {factor.levels[reference]}").removeprefix(", ")
            row["level"] = f"{level} ({rest})" if rest else level
        yield row | {"variable": variable} | _totals(counts, observed & (codes == code))
    if not observed.all():
        yield {"variable": variable, "level": "missing", "remark": "imputed"} | _totals(counts, ~observed)


def _reference(factor: Coded) -> int | None:
    """The level that each column compares one other with, if there is such."""
    if factor.coding is None or (base := np.flatnonzero(~factor.coding.any(1))).size != 1:
        return None
    others = np.delete(factor.coding, base, 0)
    return int(base[0]) if np.array_equal(others, np.eye(len(others))) else None
