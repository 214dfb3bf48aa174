"""``Fit.check``: a row for each assumption that the family makes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from semireg.families.risk_sets import CoxScores, RiskSets
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results import assumptions
from semireg.results.by_part import flat
from semireg.results.report import Report
from semireg.terms.linear import Linear
from semireg.util.arrays import Array, summing

LEVEL = 0.05
LARGE_SHIFT = 0.5  # SDs
_CONSTANT = 1e-6  # a term whose effect has a smaller SD has none to test


class Check(NamedTuple):
    name: str
    statistic: float
    df: float
    p_value: float
    ok: bool


type Checker = Callable[[FitState, TrainingRows], Iterator[Check]]


def check(state: FitState, training: TrainingRows) -> Report:
    found = [row for name in state.model.family.assumptions for row in CHECKS[name](state, training)]
    notes = [f"ok is False where the data speak against the assumption at the {LEVEL:.0%} level."] * bool(
        found
    )
    if not state.posterior.is_frequentist:
        shift = assumptions.prior_influence(state, training)
        found.append(Check("prior_influence", shift, np.nan, np.nan, shift < LARGE_SHIFT))
        notes.append(
            f"prior_influence is the most that the prior moves a coefficient, in SDs: ok below {LARGE_SHIFT}."
        )
    table = pd.DataFrame(found, columns=list(Check._fields)).set_index("name").rename_axis(None)
    return Report.of(table, state.model.modelled, notes=notes or ["This model has no assumption to check."])


def _row(name: str, test: Callable[[FitState, TrainingRows], assumptions.Test | None]) -> Checker:
    """A test that these rows do not allow has no row."""

    def rows(state: FitState, training: TrainingRows) -> Iterator[Check]:
        if found := test(state, training):
            yield Check(name, *found, found[2] > LEVEL)

    return rows


def _chi_square(name: str, statistic: float, df: int) -> Check:
    p_value = float(chdtrc(df, statistic))
    return Check(name, statistic, df, p_value, p_value > LEVEL)


def _proportional_hazards(state: FitState, training: TrainingRows) -> Iterator[Check]:
    """Grambsch and Therneau's (1994) score test for effects that change with Kaplan-Meier's risk.

    The first row is for the whole model, and the others are for its terms.
    """
    model, response, design = state.model, training.response, training.design
    sets, pooled = RiskSets.of(response), RiskSets.of(response, stratified=False)
    etas = np.atleast_2d(
        design.offset + model.link(design.values, state.posterior.mean[model.layout.weights])
    )
    if state.group_effects and training.group_codes is not None:
        etas += model.group_loadings @ state.group_effects.means(training.group_codes).T
    each = {name: (part.state, design.values @ part.matrix.T) for name, part in parts(state).items()}
    is_robust = bool(state.details.clustered_by or (model.weighting and model.weighting.sampled))
    rows = []
    for cause, (part, (own, values)) in enumerate((each or {None: (state, design.values)}).items()):
        is_event = response.value == cause + 1
        risk = np.append(0, pooled.incidence(is_event, response.weights, 1)[0])
        timing = risk[np.searchsorted(pooled.times, sets.times)]
        if columns := _tested_columns(own, values):
            scores = CoxScores(sets, is_event, response.weights, etas[cause])
            x = np.hstack(list(columns.values()))
            score, variance = _trend_scores(scores, x, timing, training.cross_fitting.groups, is_robust)
            owner = np.repeat(list(columns), [block.shape[1] for block in columns.values()])
            for label in (None, *columns):
                kept = np.flatnonzero((owner == label) | (label is None))
                solved, _, rank, _ = np.linalg.lstsq(variance[np.ix_(kept, kept)], score[kept], rcond=1e-9)
                rows.append(
                    (
                        label and flat(label if part is None else (part, label)),
                        score[kept] @ solved,
                        int(rank),
                    )
                )
    if wholes := [row[1:] for row in rows if row[0] is None]:
        yield _chi_square(
            "proportional_hazards", sum(row[0] for row in wholes), sum(row[1] for row in wholes)
        )
    yield from (_chi_square(f"proportional_hazards[{name}]", value, df) for name, value, df in rows if name)


def _tested_columns(state: FitState, values: Array) -> dict[str, Array]:
    """Each linear term's own columns, and each other term's fitted effect."""
    found: dict[str, Array] = {}
    for term, span in state.model.placed_terms():
        if isinstance(term, Linear):
            raw = values[:, span] @ np.linalg.inv(term.scaling)
            found |= {
                label: raw[:, own] for label, own in term.columns_by_term.items() if not term.constant[own[0]]
            }
        elif (effect := values[:, span] @ state.posterior.mean[span]).std() > _CONSTANT:
            found[term.label] = effect[:, None]
    return {label: (x - x.mean(0)) / x.std(0) for label, x in found.items()}


def _trend_scores(
    scores: CoxScores, x: Array, timing: Array, groups: Array | None, is_robust: bool
) -> tuple[Array, Array]:
    """The score for the columns times ``timing``, freed of that for the columns, and its variance."""
    level, cross, trend = (scores.information(x, timing**power) for power in range(3))
    explained = np.linalg.lstsq(level, cross, rcond=1e-9)[0]
    residuals = scores.residuals(x, timing) - scores.residuals(x) @ explained
    if not is_robust:
        return residuals.sum(0), trend - cross @ explained
    units = residuals if groups is None else summing(groups, groups.max() + 1) @ residuals
    return residuals.sum(0), units.T @ units


# By the names in ``Family.assumptions``
CHECKS: dict[str, Checker] = {
    "proportional_hazards": _proportional_hazards,
    "proportional_odds": _row("proportional_odds", assumptions.proportional_odds),
    "dispersion": _row("dispersion", assumptions.counts_dispersion),
}
