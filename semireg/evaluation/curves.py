"""The numbers behind the ROC, calibration and decision plots."""

from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from semireg.errors import SemiregError, check_choice, check_count
from semireg.evaluation import scoring
from semireg.evaluation.censored import as_binary
from semireg.evaluation.held_out import HeldOut, needs_binary, observations, resampled_units
from semireg.evaluation.intervals import inflation, wilson
from semireg.evaluation.ranks import tied_ranks
from semireg.evaluation.smooth_calibration import calibration_curve
from semireg.results.coefficients import limits
from semireg.util.arrays import Array

type CalibrationKind = Literal["groups", "curve"]

_MOST_BINS = 1000
_THRESHOLDS, _HIGHEST_THRESHOLD = 101, 0.9  # of a decision curve, by default


def single_rows(rows: HeldOut, groups: Array | None, what: str) -> tuple[HeldOut, Array | None]:
    """A row for each observation. Survival becomes the binary outcome at its horizon."""
    rows, groups = as_binary(*observations(rows, groups), what)
    return rows, resampled_units(rows, groups)


def _binary(rows: HeldOut, groups: Array | None, what: str) -> tuple[HeldOut, Array | None]:
    rows, groups = single_rows(rows, groups, what)
    needs_binary(rows.family, what)
    if np.ptp(rows.y) == 0:
        raise SemiregError(f"{what} needs rows with and without the event, and these have only one kind.")
    return rows, groups


def quoted_scores(rows: HeldOut, groups: Array | None, alpha: float, *names: str) -> pd.DataFrame:
    """Those of the named rows of ``evaluate`` that the family has."""
    return pd.DataFrame(scoring.scores(rows, groups, alpha, 0, "", only=names))


def roc(rows: HeldOut) -> pd.DataFrame:
    """A row for each distinct risk, from the highest down. The first row calls nobody positive."""
    rows = _binary(rows, None, "a ROC curve")[0]
    risk, weights = rows.mean[:, 0], rows.response.weights
    ranks = tied_ranks(risk)
    false, true = (np.bincount(ranks, weights * (rows.y == k))[::-1].cumsum() for k in (0, 1))
    lowest = pd.Series(risk).groupby(ranks).min().to_numpy()
    return pd.DataFrame(
        {
            "threshold": np.append(np.inf, lowest[::-1]),
            "sensitivity": np.append(0, true / true[-1]),
            "specificity": np.append(1, 1 - false / false[-1]),
        }
    )


def calibration(
    rows: HeldOut, groups: Array | None, alpha: float, kind: CalibrationKind, bins: int
) -> pd.DataFrame:
    check_choice("kind", kind, ("groups", "curve"))
    check_count("bins", bins, 1, _MOST_BINS)
    limits(alpha)
    rows, groups = single_rows(rows, groups, "a calibration curve")
    if rows.family.calibration_link is None:
        raise SemiregError(
            f"a calibration curve needs one predicted mean, and family={rows.family.name!r} has one a class."
        )
    if kind == "curve":
        return pd.DataFrame(calibration_curve(rows, groups, alpha)._asdict())
    # Tied predictions stay together, in the bin of their middle.
    ranks = tied_ranks(rows.expected)
    shares = np.bincount(ranks, rows.response.weights) / rows.response.count
    place = ((shares.cumsum() - shares / 2) * bins).astype(int).clip(max=bins - 1)[ranks]
    found = [
        _grouped_point(rows[own], None if groups is None else groups[own], alpha)
        for own in (place == number for number in np.unique(place))
    ]
    table = pd.DataFrame(found, columns=["predicted", "observed", "lower", "upper", "rows"])
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="group"))


def _grouped_point(
    rows: HeldOut, groups: Array | None, alpha: float
) -> tuple[float, float, float, float, int]:
    """A risk has Wilson's interval on the effective number of rows, and any other mean a t interval."""
    weights = rows.response.weights
    observed = rows.response.average(rows.y)
    se, df = _standard_error(rows.y, weights, groups)
    if rows.family.predicts_risk:
        count = weights.sum() ** 2 / (weights @ weights)
        if groups is not None:
            count = min(count, observed * (1 - observed) / se**2 if se > 0 else df + 1)
        lower, upper = wilson(observed, count, ndtri(1 - alpha / 2))
    else:
        lower, upper = observed + np.array([-se, se]) * stdtrit(df, 1 - alpha / 2)
    return rows.response.average(rows.expected), observed, lower, upper, len(weights)


def _standard_error(values: Array, weights: Array, groups: Array | None) -> tuple[float, int]:
    """Of the weighted mean, with its degrees of freedom. It is NaN for one row or group."""
    influence = weights * (values - weights @ values / weights.sum()) / weights.sum()
    if groups is not None:
        influence = np.bincount(groups, influence)[np.bincount(groups) > 0]
    df = len(influence) - 1
    return np.sqrt(influence @ influence * (df + 1) / df) if df else np.nan, df


def decision(rows: HeldOut, groups: Array | None, thresholds: ArrayLike | None, alpha: float) -> pd.DataFrame:
    """Net benefit (Vickers and Elkin 2006) is a mean over the rows, so its band is that of a mean."""
    limits(alpha)
    widening = np.sqrt(inflation(rows.instability))
    rows, groups = _binary(rows, groups, "a decision curve")
    risk, y, weights = rows.mean[:, 0], rows.y, rows.response.weights
    prevalence = rows.response.average(y)
    if thresholds is None:
        highest = min(max(np.quantile(risk, 0.99), 3 * prevalence), _HIGHEST_THRESHOLD)
        thresholds = np.linspace(0, highest, _THRESHOLDS)
    cuts = np.ravel(thresholds)
    if cuts.dtype.kind not in "if" or not len(cuts) or not ((cuts >= 0) & (cuts < 1)).all():
        raise SemiregError("thresholds must be several risks from 0 to below 1, such as np.linspace(0, 0.2).")
    found = []
    for cut in np.sort(cuts):
        odds = cut / (1 - cut)
        gains = (risk >= cut) * (y - (1 - y) * odds)
        benefit, (se, df) = rows.response.average(gains), _standard_error(gains, weights, groups)
        margin = widening * se * stdtrit(df, 1 - alpha / 2)
        found.append([cut, benefit, benefit - margin, benefit + margin, prevalence - (1 - prevalence) * odds])
    return pd.DataFrame(found, columns=["threshold", "net_benefit", "lower", "upper", "treat_all"])
