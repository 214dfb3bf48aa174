"""Scores, plots and tables for anyone's predictions of a binary outcome."""

import pandas as pd
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from semireg.api import Event
from semireg.evaluation import curves, cut_offs, scoring
from semireg.evaluation.curves import CalibrationKind
from semireg.evaluation.given import read_given
from semireg.evaluation.held_out import HeldOut
from semireg.plots import performance
from semireg.results.report import Report
from semireg.util.arrays import Array


def evaluate(
    y: ArrayLike,
    risk: ArrayLike,
    groups: ArrayLike | None = None,
    threshold: float | None = None,
    *,
    subgroups: ArrayLike | None = None,
    event: Event = None,
    alpha: float = 0.05,
    seed: int = 0,
) -> Report:
    """Score predictions of a binary outcome that come from anywhere, as ``Fit.evaluate`` does its own.

    Series are matched by their index, and anything else by place. Incomplete rows are dropped with a warning.

    Args:
        y: The outcomes, as ``fit`` reads a binary column.
        risk: The predicted probabilities of the event.
        groups: Each row's patient, whose rows are then not taken as independent.
        threshold: Adds ``sensitivity``, ``specificity``, ``ppv`` and ``npv``.
        subgroups: Each row's subgroup. Each is scored alone, under an outer index level.
        event: The value of ``y`` that ``risk`` is the probability of, where that is not evident.
        alpha: One minus the intervals' level.
        seed: For the resampling of patients.
    """
    scored, modelled = read_given(y, {"risk": risk}, groups, event, subgroups)
    (rows,) = scored.rows
    if threshold is not None:
        cut_offs.check(rows.family, "threshold", threshold)
    return scoring.scores(
        rows.cut(threshold), scored.groups, alpha, seed, modelled, scored.notes, scored.subgroups
    )


def _rows(
    y: ArrayLike, risk: ArrayLike, groups: ArrayLike | None, event: Event
) -> tuple[HeldOut, Array | None]:
    scored = read_given(y, {"risk": risk}, groups, event)[0]
    return scored.rows[0], scored.groups


def plot_roc(
    y: ArrayLike,
    risk: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    event: Event = None,
    alpha: float = 0.05,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """As ``Fit.plot_roc``, for the predictions that ``evaluate`` takes."""
    return performance.roc(*_rows(y, risk, groups, event), label, alpha, ax)


def plot_calibration(
    y: ArrayLike,
    risk: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    bins: int = 10,
    event: Event = None,
    alpha: float = 0.05,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """As ``Fit.plot_calibration``, for the predictions that ``evaluate`` takes."""
    return performance.calibration(*_rows(y, risk, groups, event), label, alpha, bins, ax)


def plot_decision(
    y: ArrayLike,
    risk: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    thresholds: ArrayLike | None = None,
    event: Event = None,
    alpha: float = 0.05,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """As ``Fit.plot_decision``, for the predictions that ``evaluate`` takes."""
    return performance.decision(*_rows(y, risk, groups, event), thresholds, label, alpha, ax)


def roc_table(y: ArrayLike, risk: ArrayLike, *, event: Event = None) -> pd.DataFrame:
    """As ``Fit.roc_table``, for the predictions that ``evaluate`` takes."""
    return curves.roc(_rows(y, risk, None, event)[0])


def calibration_table(
    y: ArrayLike,
    risk: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    kind: CalibrationKind = "groups",
    bins: int = 10,
    event: Event = None,
    alpha: float = 0.05,
) -> pd.DataFrame:
    """As ``Fit.calibration_table``, for the predictions that ``evaluate`` takes."""
    return curves.calibration(*_rows(y, risk, groups, event), alpha, kind, bins)


def decision_table(
    y: ArrayLike,
    risk: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    thresholds: ArrayLike | None = None,
    event: Event = None,
    alpha: float = 0.05,
) -> pd.DataFrame:
    """As ``Fit.decision_table``, for the predictions that ``evaluate`` takes."""
    return curves.decision(*_rows(y, risk, groups, event), thresholds, alpha)
