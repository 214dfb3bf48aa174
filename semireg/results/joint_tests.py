"""``Fit.anova``: a joint Wald test of each term. A posterior's mean and covariance serve as an estimate's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc

from semireg.inference.evidence import PRUNED
from semireg.inference.regression import Block
from semireg.inference.small_sample import widening
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.results import coefficients
from semireg.results.by_part import by_part
from semireg.results.report import Report
from semireg.terms.linear import Linear
from semireg.util.arrays import Array

_SINGULAR = 1e-9  # a share of the largest eigenvalue of the weights' correlations
# A penalty that the same rows chose adds to a block's edf: this share of them plus this constant, but at most
# that multiple. They were set so that true nulls are rejected in 5% of binary and survival simulations.
_EXTRA_SHARE, _EXTRA, _MOST_EXTRA = 0.25, 1.0, 2.0


class Test(NamedTuple):
    statistic: float = np.nan
    df: float = np.nan
    p_value: float = np.nan


class Hypothesis(NamedTuple):
    """That ``rows @ weights`` is zero. ``df`` is NaN if that cannot be tested."""

    rows: Array
    df: float
    is_flexible: bool = False


def anova(state: FitState) -> Report:
    """Classes and causes are tested together. A formula of its own, as ``sigma=`` is, has its own rows."""
    return by_part(state, _anova) if state.model.family.own_formulas else _anova(state)


def _anova(state: FitState) -> Report:
    tests = {label: joint_test(state, [one]) for label, one in hypotheses(state).items()}
    notes = ["The statistic is F." if _is_f(state) else "The statistic is Wald's chi-square."]
    if any(len(item.factors) > 1 for item in state.model.linear.products):
        notes.append("Beside its interaction, a term is tested where the other is 0 or at its reference.")
    if _untestable(state):
        notes.append("A network that was fitted to these outcomes has no test. Compare cross-validations.")
    if state.details.ard:
        notes.append("ARD has shrunk the inputs, and those that it pruned have no test.")
    table = pd.DataFrame(list(tests.values()), pd.Index(tests, name="term"), list(Test._fields), float)
    return Report.of(table, state.model.modelled, notes=notes)


def hypotheses(state: FitState) -> dict[str, Hypothesis]:
    """By label: the linear terms, and then every other term that has weights."""
    untestable = Hypothesis(np.empty((0, state.model.layout.n_weights)), np.nan)
    return _linear(state) | _flexible(state) | dict.fromkeys(_untestable(state), untestable)


def joint_test(state: FitState, each: Sequence[Hypothesis]) -> Test:
    """Of all these hypotheses together."""
    rows, df = np.vstack([one.rows for one in each]), sum(one.df for one in each)
    if not len(rows) or np.isnan(df):
        return Test()
    chi_square = _wald(state, rows)
    if any(one.is_flexible for one in each):
        chi_square = min(chi_square, _unrobust_wald(state, rows))
    return _test(state, rows, chi_square, max(df, 1.0))


def _untestable(state: FitState) -> list[str]:
    memorised = state.details.memorised
    return [t.label for t in state.model.terms if not t.bare.has_test or (t.image_columns and memorised)]


def _linear(state: FitState) -> dict[str, Hypothesis]:
    linears = [part.state.model.linear for part in parts(state).values()] or [state.model.linear]
    columns = [(linear, j) for linear in linears for j in linear.coefficients.values()]
    labels = np.array([linear.owners[j].label for linear, j in columns], object)
    is_effect = np.array([not linear.constant[j] for linear, j in columns], bool)
    rows, is_kept = coefficients.rows(state), ~coefficients.pruned(state)
    rows = np.pad(rows, ((0, 0), (0, state.model.layout.n_weights - rows.shape[1])))
    # Pruned coefficients count in the df, since the data chose which to prune.
    terms = pd.Series(np.flatnonzero(is_effect)).groupby(labels[is_effect], sort=False)
    return {str(label): Hypothesis(rows[own[is_kept[own]]], len(own)) for label, own in terms}


def _flexible(state: FitState) -> dict[str, Hypothesis]:
    """A term that several predictors have is tested in all of them together."""
    identity, found = np.eye(state.model.layout.n_weights), dict[str, Hypothesis]()
    for (term, gamma), span in zip(state.terms_with_gamma(), state.model.spans, strict=True):
        if term.width and not isinstance(term.bare, Linear):
            rows, df, _ = found.get(term.label, Hypothesis(identity[:0], 0.0))
            df += sum(_reference_df(state, *pair) for pair in zip(term.blocks, gamma, strict=True))
            found[term.label] = Hypothesis(np.vstack([rows, identity[span]]), df, is_flexible=True)
    return found


def _unrobust_wald(state: FitState, rows: Array) -> float:
    """A bound for a curve, which can chase a few heavy rows and so shrink its own robust errors.

    It uses the model's covariance, less any gain in precision that the linear terms' robust errors show.
    """
    posterior, linear = state.posterior, state.model.layout.linear
    if posterior.model_covariance is None:
        return np.inf
    design_effects = posterior.covariance.diagonal()[linear] / posterior.model_covariance.diagonal()[linear]
    return _wald(state, rows, posterior.model_covariance * min(design_effects.mean(), 1))


def _reference_df(state: FitState, block: Block, gamma: float) -> float:
    """A penalised block counts by its edf, and by more if the same rows chose its penalty."""
    if not block.learnt and block.design_effect == 1:
        return block.size
    if block.learnt and state.details.samples_scales:  # the posterior has averaged over penalties
        return gamma
    extra = min(_EXTRA_SHARE * gamma + _EXTRA, _MOST_EXTRA * gamma)
    return min(gamma + extra, block.size) if gamma > PRUNED else 0.0


def _is_f(state: FitState) -> bool:
    return state.posterior.is_frequentist and state.model.family.least_squares


def _wald(state: FitState, rows: Array, covariance: Array | None = None) -> float:
    """The chi-square for ``rows @ weights = 0``."""
    width = rows.shape[1]
    covariance = state.posterior.covariance if covariance is None else covariance
    spread = rows @ covariance[:width, :width] @ rows.T
    sds = np.sqrt(spread.diagonal().clip(1e-300))
    values, vectors = np.linalg.eigh(spread / np.outer(sds, sds))
    known = values > _SINGULAR * values.max()
    scores: Array = (rows @ state.posterior.mean[:width] / sds) @ vectors[:, known]
    return float(scores**2 @ (1 / values[known]))


def _test(state: FitState, rows: Array, chi_square: float, df: float) -> Test:
    """Against F where the covariance is uncertain, so that one coefficient agrees with its t interval."""
    posterior, clusters = state.posterior, state.details.clusters
    shown, rest = chi_square / df if _is_f(state) else chi_square, float(posterior.degrees(rows).min())
    if clusters:
        rest = min(rest, clusters - 1)
        if not posterior.is_frequentist:  # it was already widened to t's intervals
            chi_square *= float(widening(np.array(rest))) ** 2
    if rest == np.inf:
        return Test(shown, df, float(chdtrc(df, chi_square)))
    if posterior.is_stretched:  # Hotelling's distribution, since the whole of a sandwich is estimated
        left = max(rest - df + 1, 1)
        chi_square, rest = chi_square * left / rest, left
    return Test(shown, df, float(fdtrc(df, rest, chi_square / df)))
