"""``cross_validate`` and ``resample``."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from semireg import api
from semireg.data.schema import read_columns
from semireg.data.source import Data, Source
from semireg.data.table import Levels
from semireg.errors import SemiregError, check_count, check_fraction
from semireg.evaluation import curves, cut_offs, scoring
from semireg.evaluation.curves import CalibrationKind
from semireg.evaluation.held_out import Fold, HeldOut, pooled
from semireg.families.base import strata_of
from semireg.formula.parser import Formula
from semireg.inference.multilevel.grouping import nested
from semireg.plots import performance
from semireg.results.averaged_rows import labels_of, read_levels
from semireg.results.coefficients import limits
from semireg.results.prediction import labelled
from semireg.results.report import Report
from semireg.util.arrays import Array
from semireg.workflows.cohort import Cohort, prepared, read_cohort
from semireg.workflows.jobs import Workers
from semireg.workflows.splits import MOST_SPLITS, Splitter

_ROWS_A_CATEGORY = 10  # numbers that repeat this often, on average, are categories


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation:
    """What ``cross_validate`` found.

    Attributes:
        scores: Of all out-of-fold predictions together, shaped as ``Fit.evaluate``.
        predictions: Out-of-fold, on the caller's index; NaN for a row that was not scored.
        folds: Each row's fold; missing for a row that was not scored. A fold that is one centre or group has
            its name, and others are numbered from 0.
        fold_scores: One row of scores for each fold.
    """

    scores: pd.DataFrame
    predictions: pd.Series | pd.DataFrame
    folds: pd.Series
    fold_scores: pd.DataFrame
    _rows: HeldOut = field(kw_only=True)
    _groups: Array | None = field(kw_only=True)

    def __repr__(self) -> str:
        return f"{len(self.fold_scores)}-fold cross-validation on {len(self._rows.y):,} rows\n{self.scores}"

    def plot_roc(self, label: str | None = None, ax: Axes | None = None, *, alpha: float = 0.05) -> Axes:
        """As ``Fit.plot_roc``, for the out-of-fold predictions."""
        return performance.roc(self._rows, self._groups, label, alpha, ax)

    def plot_calibration(
        self, alpha: float = 0.05, label: str | None = None, ax: Axes | None = None, *, bins: int = 10
    ) -> Axes:
        """As ``Fit.plot_calibration``, for the out-of-fold predictions."""
        return performance.calibration(self._rows, self._groups, label, alpha, bins, ax)

    def plot_decision(
        self,
        thresholds: ArrayLike | None = None,
        label: str | None = None,
        ax: Axes | None = None,
        *,
        alpha: float = 0.05,
    ) -> Axes:
        """As ``Fit.plot_decision``, for the out-of-fold predictions."""
        return performance.decision(self._rows, self._groups, thresholds, label, alpha, ax)

    def roc_table(self) -> pd.DataFrame:
        """As ``Fit.roc_table``, for the out-of-fold predictions."""
        return curves.roc(self._rows)

    def calibration_table(
        self, *, kind: CalibrationKind = "groups", bins: int = 10, alpha: float = 0.05
    ) -> pd.DataFrame:
        """As ``Fit.calibration_table``, for the out-of-fold predictions."""
        return curves.calibration(self._rows, self._groups, alpha, kind, bins)

    def decision_table(self, thresholds: ArrayLike | None = None, *, alpha: float = 0.05) -> pd.DataFrame:
        """As ``Fit.decision_table``, for the out-of-fold predictions."""
        return curves.decision(self._rows, self._groups, thresholds, alpha)


@dataclass(frozen=True, repr=False, eq=False)
class Resampling:
    """What ``resample`` found.

    Attributes:
        scores: Each score's ``median``, ``lower_quartile``, ``upper_quartile`` and ``iqr``, over the splits
            that define it. They describe how splits differ, and are not a confidence interval.
        repeats: One row of scores for each split.
    """

    scores: pd.DataFrame
    repeats: pd.DataFrame

    def __repr__(self) -> str:
        return f"Test scores over {len(self.repeats)} splits\n{self.scores}"


def cross_validate(
    formula: str,
    data: Data,
    folds: int | str = 5,
    groups: str | None = None,
    n_jobs: int | None = None,
    *,
    threshold: float | None = None,
    sensitivity: float | None = None,
    horizon: float | None = None,
    alpha: float = 0.05,
    progress: bool = True,
    **options: Unpack[api.FitOptions],
) -> CrossValidation:
    """Predict every row from a model that did not see it, and score those predictions.

    Folds are stratified by the outcome. Scaling, imputation, networks and cut-offs are learnt within each.
    The intervals allow for the folds' sharing their training rows.

    Args:
        formula: As for ``fit``.
        data: As for ``fit``.
        folds: How many; or a column such as the centre, whose levels are then left out in turn.
        groups: A column that names the patient; by default, that of the formula's ``(1 | group)``. A
            patient's rows stay in one fold, and intervals come from resampling patients.
        n_jobs: Workers, as in joblib. An active joblib backend is used.
        threshold: A fixed cut-off, for sensitivity, specificity and predictive values.
        sensitivity: Instead of ``threshold``: use ``Fit.threshold`` for this, within each fold.
        horizon: For survival, as in ``Fit.evaluate``. Without it, the predictions are log hazard ratios.
        alpha: One minus the intervals' level.
        progress: Show a progress bar.
        **options: For ``fit``. ``seed`` also decides the folds.
    """
    if not isinstance(folds, str):
        check_count("folds", folds, 2, MOST_SPLITS)
    limits(alpha)
    workers, source = Workers(n_jobs, progress), Source(data)
    parsed = api.parse(formula, source, groups, options)
    cohort, problem = read_cohort(parsed, source, groups, options)
    table = problem.sample.table
    _check_cut_offs(cohort, threshold, sensitivity)
    cohort = prepared(cohort, problem, progress)
    split, names = _named_folds(
        Splitter(cohort, parsed, table, []), folds, data, cohort.used, [groups, *parsed.grouping()]
    )
    tests = test_sets(split)
    parts = _test_all(workers, "Folds", cohort, parsed, tests, threshold, sensitivity, horizon)

    rows, order = pooled(parts), np.concatenate(tests)
    mean, fold = np.full((len(cohort.index), rows.mean.shape[1]), np.nan), np.full(len(cohort.index), -1)
    mean[cohort.used[order]], fold[cohort.used[order]] = rows.mean, split[order]
    codes = None if cohort.groups is None else cohort.groups[order]
    labels = rows.family.prediction_labels
    if (
        not labels and mean.shape[1] > 1
    ):  # competing risks without a horizon: a log hazard ratio for each cause
        labels = rows.family.parts
    return CrossValidation(
        scoring.scores(rows, codes, alpha, cohort.seed, cohort.family.describe(parsed.outcome.label)),
        labelled(mean[:, None], labels, cohort.index),
        pd.Series(names.array.take(fold, allow_fill=True), cohort.index, name="fold"),
        fold_scores(parts).set_axis(pd.Index(names[[split[t[0]] for t in tests]].tolist(), name=names.name)),
        _rows=rows,
        _groups=codes,
    )


def resample(
    formula: str,
    data: Data,
    repeats: int = 100,
    test_size: float = 0.3,
    strata: str | Sequence[str] | None = None,
    groups: str | None = None,
    n_jobs: int | None = None,
    *,
    threshold: float | None = None,
    sensitivity: float | None = None,
    horizon: float | None = None,
    progress: bool = True,
    **options: Unpack[api.FitOptions],
) -> Resampling:
    """Fit and test on many random splits, to judge a kind of model and not one fit.

    Args:
        formula: As for ``fit``.
        data: As for ``fit``.
        repeats: How many splits.
        test_size: The share of rows to test on, or their number. With groups it is met on average.
        strata: Columns, such as the centre, that splits balance as well as the outcome.
        groups: A column that names the patient; by default, that of the formula's ``(1 | group)``. A
            patient's rows stay on one side.
        n_jobs: Workers, as in joblib. An active joblib backend is used.
        threshold: A fixed cut-off, for sensitivity, specificity and predictive values.
        sensitivity: Instead of ``threshold``: use ``Fit.threshold`` for this, within each split.
        horizon: For survival, as in ``Fit.evaluate``.
        progress: Show a progress bar.
        **options: For ``fit``. ``seed`` also decides the splits.
    """
    check_count("repeats", repeats, 1, MOST_SPLITS)
    workers, source = Workers(n_jobs, progress), Source(data)
    parsed = api.parse(formula, source, groups, options)
    cohort, problem = read_cohort(parsed, source, groups, options)
    table = problem.sample.table
    if isinstance(test_size, Integral):
        check_count("test_size", test_size, 2, table.size - 2)
        test_size = int(test_size) / table.size
    check_fraction("test_size", test_size)
    _check_cut_offs(cohort, threshold, sensitivity)
    balanced = _strata(source, strata, cohort.used)
    cohort = prepared(cohort, problem, progress)
    tests = Splitter(cohort, parsed, table, balanced).holdouts(test_size, repeats)
    parts = _test_all(workers, "Splits", cohort, parsed, tests, threshold, sensitivity, horizon)

    each = fold_scores(parts).rename_axis("repeat")
    scores = each.quantile([0.5, 0.25, 0.75]).T.set_axis(
        ["median", "lower_quartile", "upper_quartile"], axis=1
    )
    scores["iqr"] = scores["upper_quartile"] - scores["lower_quartile"]
    return Resampling(Report.of(scores, cohort.family.describe(parsed.outcome.label)), each)


def _named_folds(
    splitter: Splitter, folds: int | str, data: Data, used: Array, groupings: list[str | None]
) -> tuple[Array, pd.Index]:
    """The split, and each fold's name. A fold that is one level of one of the ``groupings`` has its name."""
    for column in [folds] if isinstance(folds, str) else filter(None, groupings):
        levels = read_levels(data, column, "folds").in_use()
        codes = levels.codes[used]
        if isinstance(folds, str):
            if (codes < 0).any():
                raise SemiregError(f"folds={column!r} is missing in {(codes < 0).sum():,} rows. Drop them.")
            check_count(f"the number of levels of folds={column!r}", len(np.unique(codes)), 2, MOST_SPLITS)
        elif not (
            len(np.unique(codes)) == folds and nested(splitter.units, codes) and nested(codes, splitter.units)
        ):
            continue
        return splitter.given(codes, column), pd.Index(
            labels_of(data, column, levels).to_series().convert_dtypes()
        )
    assert not isinstance(folds, str)
    return splitter.folds(folds), pd.Index(range(folds), "Int64", name="fold")


def test_sets(split: Array) -> list[Array]:
    return [np.flatnonzero(split == fold) for fold in np.unique(split[split >= 0])]


def fold_scores(folds: Sequence[Fold]) -> pd.DataFrame:
    return pd.DataFrame([scoring.estimates(fold.rows) for fold in folds])


def _test_all(
    workers: Workers,
    description: str,
    cohort: Cohort,
    formula: Formula,
    tests: list[Array],
    threshold: float | None,
    sensitivity: float | None,
    horizon: float | None,
) -> list[Fold]:
    if horizon is not None:
        cohort.family.at(horizon, name="horizon")  # to refuse it before any fit
    parts = workers.run(
        description, [partial(cohort.test, formula, test, sensitivity, horizon) for test in tests]
    )
    workers.report()
    return [replace(part, rows=part.rows.cut(threshold)) for part in parts]


def _check_cut_offs(cohort: Cohort, threshold: float | None, sensitivity: float | None) -> None:
    if threshold is not None and sensitivity is not None:
        raise SemiregError("threshold= fixes the cut-off and sensitivity= chooses it. Give only one.")
    for name, value in {"threshold": threshold, "sensitivity": sensitivity}.items():
        if value is not None:
            cut_offs.check(cohort.family, name, value)


def _strata(source: Source, strata: object, used: Array) -> list[Array]:
    """Codes for each column. A missing value is a stratum of its own."""
    names = [] if strata is None else [strata] if isinstance(strata, str) else strata
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise SemiregError("strata must be the name of a column, or a list of names.")
    columns = read_columns(source, dict.fromkeys(names, "outcome")).columns.values() if names else ()
    return [v.codes[used] if isinstance(v, Levels) else _numeric_strata(v[used]) for v in columns]


def _numeric_strata(values: Array) -> Array:
    """Numbers that repeat often, as those of centres do, are categories however many there are."""
    distinct, codes = np.unique(values, return_inverse=True)
    return codes if _ROWS_A_CATEGORY * len(distinct) < len(values) else strata_of(values)
