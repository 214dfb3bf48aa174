"""Grambsch and Therneau's (1994) score test for effects that change with Kaplan-Meier's risk."""

from collections.abc import Hashable

import numpy as np
from scipy.special import chdtrc

from semireg.families.risk_sets import CoxScores, RiskSets
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results.by_part import flat
from semireg.results.joint_tests import Test
from semireg.terms.linear import Linear
from semireg.util.arrays import Array, summing

_CONSTANT = 1e-6  # a term whose effect has a smaller SD has none to test


def proportional_hazards(state: FitState, training: TrainingRows) -> dict[str, Test]:
    """The first test is of the whole model, and the others are of its terms."""
    model, response = state.model, training.response
    values, etas = _fitted(state, training)
    sets, pooled = RiskSets.of(response), RiskSets.of(response, stratified=False)
    causes: dict[Hashable, tuple[FitState, Array]] = {
        name: (part.state, values @ part.matrix.T) for name, part in parts(state).items()
    }
    is_robust = bool(state.details.clustered_by or (model.weighting and model.weighting.sampled))
    wholes, by_term = [], {}
    for cause, (part, own) in enumerate((causes or {None: (state, values)}).items()):
        if not (columns := _tested_columns(*own)):
            continue
        is_event = response.value == cause + 1
        risk = np.append(0, pooled.incidence(is_event, response.weights, 1)[0])
        timing = risk[np.searchsorted(pooled.times, sets.times)]
        scores, x = (
            CoxScores(sets, is_event, response.weights, etas[cause]),
            np.hstack(list(columns.values())),
        )
        score, variance = _trend_scores(scores, x, timing, training.cross_fitting.groups, is_robust)
        owner = np.repeat(list(columns), [block.shape[1] for block in columns.values()])
        wholes.append(_score_test(score, variance))
        for label in columns:
            kept = owner == label
            name = flat(label if part is None else (part, label))
            by_term[name] = _score_test(score[kept], variance[np.ix_(kept, kept)])
    if not wholes:
        return {}
    return {"": _chi_square(sum(t.statistic for t in wholes), sum(t.df for t in wholes))} | by_term


def _fitted(state: FitState, training: TrainingRows) -> tuple[Array, Array]:
    """The terms' columns, and each cause's log hazard ratio; after imputation, in one completed table."""
    model, fitting, design = state.model, training.cross_fitting, training.design
    if training.table.gaps:
        values = fitting.regression.design[:, model.layout.weights]
        etas = fitting.regression.offset + model.link(values, fitting.mode[model.layout.weights])
    else:
        values = design.values
        etas = design.offset + model.link(values, state.posterior.mean[model.layout.weights])
    etas = np.atleast_2d(etas)
    if state.group_effects and training.group_codes is not None:
        columns = model.random_part.columns(design.random)
        etas += [state.group_effects.means(training.group_codes, own) for own in columns]
    return values, etas


def _score_test(score: Array, variance: Array) -> Test:
    solved, _, rank, _ = np.linalg.lstsq(variance, score, rcond=1e-9)
    return _chi_square(float(score @ solved), int(rank))


def _chi_square(statistic: float, df: float) -> Test:
    return Test(statistic, df, float(chdtrc(df, statistic)))


def _tested_columns(state: FitState, values: Array) -> dict[str, Array]:
    """Each linear term's own columns, and each other term's fitted effect."""
    found: dict[str, Array] = {}
    for term, span in state.model.placed_terms():
        columns, weights = values[:, span], state.posterior.mean[span]
        if isinstance(term, Linear):
            linear, count = term.individual, len(term.individual.names)
            raw = columns[:, :count] @ np.linalg.inv(linear.scaling)
            found |= {
                label: raw[:, own]
                for label, own in linear.columns_by_term.items()
                if not linear.constant[own[0]]
            }
            columns, weights = columns[:, count:], weights[count:]  # those that a wide table pools
        if (effect := columns @ weights).std() > _CONSTANT:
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
