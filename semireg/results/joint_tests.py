"""``Fit.anova``: a joint Wald test of each term. A posterior's mean and covariance serve as an estimate's."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc

from semireg.inference.evidence import PRUNED
from semireg.inference.regression import Block
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.results import coefficients
from semireg.results.by_part import by_part
from semireg.results.report import Report
from semireg.terms.linear import Linear
from semireg.terms.mlp import MLP
from semireg.util.arrays import Array

_COLUMNS = ["statistic", "df", "p_value"]
_SINGULAR = 1e-9  # a share of the largest eigenvalue of the weights' correlations
# A spline's reference df, 2 tr(F) - tr(F^2), exceed its edf by about this share of them, plus this constant.
_EXTRA_SHARE, _EXTRA = 0.25, 0.4


def anova(state: FitState) -> Report:
    """Classes and causes are tested together. A formula of its own, as ``sigma=`` is, has its own rows."""
    return by_part(state, joint_tests) if state.model.family.own_formulas else joint_tests(state)


def joint_tests(state: FitState) -> Report:
    model, details = state.model, state.details
    found = {label: _wald(state, rows, len(rows)) for label, rows in _linear_rows(state).items()}
    identity, flexible, untested = np.eye(model.layout.n_weights), dict[str, tuple[Array, float]](), []
    for (term, gamma), span in zip(state.terms_with_gamma(), model.spans, strict=True):
        if isinstance(term.bare, MLP) or (term.image_columns and details.memorised):
            untested.append(term.label)
        elif term.width and not isinstance(term.bare, Linear):
            rows, df = flexible.get(term.label, (identity[:0], 0.0))
            df += sum(map(_reference_df, term.blocks, gamma, strict=True))
            flexible[term.label] = np.vstack([rows, identity[span]]), df
    found |= {label: _wald(state, rows, max(df, 1.0)) for label, (rows, df) in flexible.items()}
    found |= dict.fromkeys(untested, (np.nan, np.nan, np.nan))
    notes = ["The statistic is F." if _is_f(state) else "The statistic is Wald's chi-square."]
    if any(len(item.factors) > 1 for item in model.linear.products):
        notes.append("Beside its interaction, a term is tested where the other variable is at its reference.")
    if untested:
        notes.append("A network that was fitted to these outcomes has no test. Compare cross-validations.")
    if details.ard:
        notes.append("ARD has shrunk the inputs, and those that it pruned have no test.")
    table = pd.DataFrame.from_dict(found, orient="index", columns=_COLUMNS, dtype=float).rename_axis("term")
    return Report.of(table, model.modelled, notes=notes)


def _linear_rows(state: FitState) -> dict[str, Array]:
    """For each linear term, the combinations of weights that are its coefficients."""
    linears = [part.state.model.linear for part in parts(state).values()] or [state.model.linear]
    columns = [(linear, j) for linear in linears for j in linear.coefficients.values()]
    labels = np.array([linear.owners[j].label for linear, j in columns], object)
    is_effect = np.array([not linear.constant[j] for linear, j in columns], bool)
    rows, kept = coefficients.rows(state), ~coefficients.pruned(state)
    return {label: rows[(labels == label) & kept] for label in dict.fromkeys(labels[is_effect])}


def _reference_df(block: Block, gamma: float) -> float:
    """More than a penalised block's edf, since its penalty was chosen on the same rows (Wood 2013)."""
    if not block.learnt:
        return block.size
    return min(gamma + min(gamma, _EXTRA_SHARE * gamma + _EXTRA), block.size) if gamma > PRUNED else 0.0


def _is_f(state: FitState) -> bool:
    return state.posterior.is_frequentist and state.model.family.least_squares


def _wald(state: FitState, rows: Array, df: float) -> tuple[float, float, float]:
    if not len(rows):
        return np.nan, np.nan, np.nan
    posterior, width = state.posterior, rows.shape[1]
    rows = rows / posterior.sd(rows).clip(1e-300)[:, None]
    values, vectors = np.linalg.eigh(rows @ posterior.covariance[:width, :width] @ rows.T)
    known = values > _SINGULAR * values.max()
    scores: Array = rows @ posterior.mean[:width] @ vectors[:, known]
    statistic = float(scores**2 @ (1 / values[known]))
    rest = float(posterior.degrees(rows).min())
    shown = statistic / df if _is_f(state) else statistic
    if state.details.clusters:
        rest = min(rest, state.details.clusters - 1)
        # Hotelling's distribution, since the whole covariance was estimated from the clusters
        statistic, rest = statistic * max(rest - df + 1, 1) / rest, max(rest - df + 1, 1)
    return shown, df, float(fdtrc(df, rest, statistic / df) if rest < np.inf else chdtrc(df, statistic))
