"""``Fit.contrast``: one setting of the predictors against another."""

from dataclasses import replace

import numpy as np
import pandas as pd

from semireg.data.source import Data
from semireg.data.table import Table
from semireg.errors import SemiregError, check_choice, listing
from semireg.model.model import Design
from semireg.model.state import FitState
from semireg.results import coefficients
from semireg.results.by_part import by_part
from semireg.results.effects import tabular_design
from semireg.results.marginal import Effect, averaged, effect_table
from semireg.results.report import Report
from semireg.results.settings import Setting, population, read_setting, typical, with_setting
from semireg.util.arrays import Array

_SCALES = ("ratio", "difference", "risk_ratio")
_COLUMNS = ["estimate", "lower", "upper"]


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
    model, probabilities = state.model, coefficients.limits(alpha)
    first, second, held = (read_setting(model, *pair) for pair in ((a, "a"), (b, "b"), (at, "at=")))
    if not a or set(a) != set(b) or set(a) & set(held.columns):
        raise SemiregError("a and b must name the same predictors, and at= only others.")
    if model.strata and (named := model.strata.inputs & set(a)):
        raise SemiregError(f"{listing(named)} is in strata(), so it has no effect to contrast.")
    label = f"{_in_words(a)} vs {_in_words(b)}"
    if scale == "ratio" and model.family.ratio and (data is not None or times is not None):
        raise SemiregError(
            f"the {model.family.ratio.replace('_', ' ')} needs neither data= nor times=. To standardise over "
            "rows, pass scale='difference' or 'risk_ratio'."
        )
    if data is None:
        if not (scale == "ratio" or (scale == "difference" and not model.family.ratio)):
            raise SemiregError(f"scale={scale!r} is standardised over rows. Pass them as data=.")
        usual = {v.name: typical(v) for v in model.variables if v.kind != "image"} | dict(at or {})
        row = read_setting(model, usual, "at=")
        rows = with_setting(row, first), with_setting(row, second)
        return by_part(state, lambda own: _on_link_scale(own, rows, set(a), usual, label, probabilities))

    state = replace(state, model=model.at(times))
    table = population(model, data, held, first)

    def designs(part: Table, design: Design) -> tuple[Array, Array, float]:
        own, *ends = (
            tabular_design(model, rows, *a)
            for rows in (part, with_setting(part, second), with_setting(part, first))
        )
        values = np.stack([end[0] for end in ends]) + (design.values - own[0])
        return values, np.stack([end[1] for end in ends]) + (design.offset - own[1]), 1.0

    if scale == "risk_ratio":
        under_b, under_a = averaged(state, table, [designs] * 2, [(1, 0), (0, 1)])
        found = np.exp(effect_table(state, _log_ratio(state, under_a, under_b), probabilities))
    else:
        found = effect_table(state, averaged(state, table, [designs])[0], probabilities)
    labels = state.model.family.prediction_labels
    result = pd.DataFrame(found[:, [0, 2, 3]], pd.Index(labels or [label]), _COLUMNS)
    if _is_pruned(state, set(a)):
        result[:] = np.nan
    kind = "Ratio" if scale == "risk_ratio" else "Difference"
    note = f"{kind} of the mean predictions for {table.size:,} rows, with {label}"
    return Report.of(result, model.modelled, notes=[note + (f", at {_in_words(at)}." if at else ".")])


def _in_words(setting: Setting) -> str:
    return ", ".join(
        f"{name} = {v:g}" if isinstance(v, float) else f"{name} = {v}" for name, v in setting.items()
    )


def _is_pruned(state: FitState, names: set[str]) -> bool:
    return all(coefficients.is_pruned(state, name) for name in names)


def _on_link_scale(
    state: FitState,
    rows: tuple[Table, Table],
    names: set[str],
    usual: Setting,
    label: str,
    limits: list[float],
) -> Report:
    model, ratio = state.model, state.model.family.ratio
    first, second = (tabular_design(model, row, *names) for row in rows)
    found = state.posterior.summarise(first[0] - second[0], [0.5, *limits], first[1] - second[1])[:, 1:]
    if _is_pruned(state, names):
        found[:] = np.nan
    joined = {other for term in model.terms for own in term.interactions if own & names for other in own}
    partners = {name: value for name, value in usual.items() if name in joined - names}
    note = (ratio or "difference").replace("_", " ").capitalize()
    note += f" within {model.groupings[0].name}" if ratio and model.groupings else ""
    note += f", at {_in_words(partners)}." if partners else "."
    with np.errstate(over="ignore"):
        return Report.of(
            pd.DataFrame(np.exp(found) if ratio else found, [label], _COLUMNS), model.modelled, notes=[note]
        )


def _log_ratio(state: FitState, top: Effect, bottom: Effect) -> Effect:
    if min(top.at_mean.min(), bottom.at_mean.min()) <= 0:
        raise SemiregError("a ratio needs mean predictions above zero. Pass scale='difference'.")
    gradient = top.gradient / top.at_mean[:, None] - bottom.gradient / bottom.at_mean[:, None]
    expansion = Effect(np.log(top.at_mean / bottom.at_mean), gradient, np.zeros(1))
    if state.posterior.is_frequentist:
        return expansion
    above, below = (np.log(own.draws(state.posterior).clip(1e-300)) for own in (top, bottom))
    return expansion._replace(remainder=above - below - expansion.draws(state.posterior))
