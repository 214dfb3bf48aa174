"""``Fit.contrast``: one setting of the predictors against another."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from semireg.data.source import Data
from semireg.data.table import Table
from semireg.errors import SemiregError, check_choice, listing
from semireg.families.survival import TimeToEvent
from semireg.model.model import Design, Model
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.results import coefficients
from semireg.results.average_effect import Effect, Ends, averaged, effect_table
from semireg.results.by_part import stacked
from semireg.results.effects import tabular_design
from semireg.results.prediction import BATCH
from semireg.results.report import Report
from semireg.results.settings import Setting, population, read_setting, typical, with_setting
from semireg.util.arrays import Array, chunks

_SCALES = ("ratio", "difference", "risk_ratio")
_COLUMNS = ["estimate", "lower", "upper"]


@dataclass(frozen=True)
class _Contrast:
    """``a`` and ``b`` are rows of the columns that change. ``limits`` are the interval's probabilities."""

    a: Table
    b: Table
    label: str
    limits: list[float]

    @property
    def names(self) -> set[str]:
        return set(self.a.columns)

    def designs(self, model: Model, table: Table) -> list[tuple[Array, Array]]:
        """The columns and offsets of the terms that change, under ``b`` and then under ``a``."""
        return [tabular_design(model, with_setting(table, row), *self.names) for row in (self.b, self.a)]

    def is_pruned(self, state: FitState) -> bool:
        return all(coefficients.is_pruned(state, name) for name in self.names)


def contrast(
    state: FitState,
    a: Setting,
    b: Setting,
    at: Setting | None,
    data: Data | None,
    scale: str,
    times: object,
    alpha: float,
) -> Report:
    check_choice("scale", scale, _SCALES)
    model, ratio = state.model, state.model.family.ratio
    first, second, held = (read_setting(model, *pair) for pair in ((a, "a"), (b, "b"), (at, "at=")))
    if not a or set(a) != set(b) or set(a) & set(held.columns):
        raise SemiregError("a and b must name the same predictors, and at= only others.")
    if model.strata and (named := model.strata.inputs & set(a)):
        raise SemiregError(f"{listing(named)} is in strata(), so it has no effect to contrast.")
    compared = _Contrast(first, second, f"{_in_words(a)} vs {_in_words(b)}", coefficients.limits(alpha))
    table = None if data is None else population(model, data, held, first)

    if table is not None and scale != "ratio":
        return _standardised(replace(state, model=model.at(times)), compared, table, at, scale)
    if scale == "risk_ratio" or (scale == "difference" and ratio):
        raise SemiregError(f"scale={scale!r} is standardised over rows. Pass them as data=.")
    if times is not None:
        raise SemiregError(
            "times= is for a Surv() outcome, with data= and scale='difference' or 'risk_ratio'."
        )
    each = {name: own for name, (own, _) in parts(state).items() if _uses(own.model, compared.names)}
    tables = {name: _on_link_scale(own, compared, table, at) for name, own in each.items()}
    return stacked(state, tables) if tables else _on_link_scale(state, compared, table, at)


def _uses(model: Model, names: set[str]) -> bool:
    return any(term.inputs & names for term in model.terms)


def _in_words(setting: Setting) -> str:
    return ", ".join(
        f"{name} = {v:g}" if isinstance(v, float) else f"{name} = {v}" for name, v in setting.items()
    )


def _on_link_scale(state: FitState, compared: _Contrast, table: Table | None, at: Setting | None) -> Report:
    """The mean difference on the link scale over the rows of ``table``, or else for one typical row."""
    model, ratio = state.model, state.model.family.ratio
    usual = {v.name: typical(v) for v in model.variables if v.kind != "image"} | dict(at or {})
    rows = read_setting(model, usual, "at=") if table is None else table
    shares = np.full(rows.size, 1 / rows.size) if rows.weights is None else rows.weights / rows.weights.sum()
    change, shift = np.zeros((1, model.layout.n_weights)), 0.0
    for batch in chunks(rows.size, BATCH):
        before, after = compared.designs(model, rows.take(batch))
        change += shares[batch] @ (after[0] - before[0])
        shift += shares[batch] @ (after[1] - before[1])
    found = state.posterior.summarise(change, [0.5, *compared.limits], shift)[:, 1:]
    if compared.is_pruned(state):
        found[:] = np.nan

    note = ratio.replace("_", " ").capitalize() if ratio else f"Difference in {model.family.link.scale}"
    note += f" within {model.groupings[0].name}" if ratio and model.groupings else ""
    sets = (own for term in model.terms for own in term.interactions if own & compared.names)
    partners = set[str]().union(*sets) - compared.names
    fixed = {
        name: v for name, v in usual.items() if name in partners and (table is None or name in (at or ()))
    }
    note += f", at {_in_words(fixed)}" if fixed else ""
    if table is not None:
        rest = ", given the other predictors, and averaged on the log scale" if ratio else ", averaged"
        note += f"{rest} over {table.size:,} rows"
    with np.errstate(over="ignore"):
        result = pd.DataFrame(np.exp(found) if ratio else found, [compared.label], _COLUMNS)
    return Report.of(result, model.modelled, notes=[f"{note}."])


def _standardised(
    state: FitState, compared: _Contrast, table: Table, at: Setting | None, scale: str
) -> Report:
    """Only the changed terms' columns move, so that an allowance for an image stays with the row as it is."""
    model = state.model

    def designs(part: Table, design: Design) -> Ends:
        ends = [with_setting(part, row) for row in (compared.b, compared.a)]
        return Ends.of(model, design, part, ends, *compared.names)

    if scale == "risk_ratio":
        under_b, under_a = averaged(state, table, [designs] * 2, [(1, 0), (0, 1)])
        found = np.exp(effect_table(state, _log_ratio(state, under_a, under_b), compared.limits))
    else:
        found = effect_table(state, averaged(state, table, [designs])[0], compared.limits)
    if compared.is_pruned(state):
        found[:] = np.nan
    index = pd.Index(model.family.prediction_labels or [compared.label])
    if isinstance(model.family, TimeToEvent):
        index.names = ["cause", "time"][-index.nlevels :]
    result = pd.DataFrame(found[:, [0, 2, 3]], index, _COLUMNS)
    kind = "Ratio" if scale == "risk_ratio" else "Difference"
    note = f"{kind} of the mean predictions for {table.size:,} rows, with {compared.label}"
    return Report.of(result, model.modelled, notes=[note + (f", at {_in_words(at)}." if at else ".")])


def _log_ratio(state: FitState, top: Effect, bottom: Effect) -> Effect:
    if min(top.at_mean.min(), bottom.at_mean.min()) <= 0:
        raise SemiregError("a ratio needs mean predictions above zero. Pass scale='difference'.")
    gradient = top.gradient / top.at_mean[:, None] - bottom.gradient / bottom.at_mean[:, None]
    expansion = Effect(np.log(top.at_mean / bottom.at_mean), gradient, np.zeros(1))
    if state.posterior.is_frequentist:
        return expansion
    above, below = (np.log(own.draws(state.posterior).clip(1e-300)) for own in (top, bottom))
    return expansion._replace(remainder=above - below - expansion.draws(state.posterior))
