"""Tables of scores with their intervals, and paired differences between models."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtr, ndtri

from semireg.data.rows import FEW_GROUPS
from semireg.errors import SemiregError, check_count
from semireg.evaluation.held_out import HeldOut
from semireg.evaluation.metrics import Metric, metrics, wilson
from semireg.results.coefficients import limits
from semireg.util.arrays import Array, chunks
from semireg.util.notices import warn

REPLICATES = 2000
FEW_EVENTS = 5
_MOST_CELLS, _MOST_REPLICATES = 2**22, 128  # worked on at a time
_COLUMNS = ["estimate", "lower", "upper"]


@np.errstate(all="ignore")
def estimates(rows: HeldOut) -> dict[str, float]:
    return {name: float(metric.estimate) for name, metric in metrics(rows).items()}


def scores(rows: HeldOut, groups: Array | None, alpha: float, seed: int) -> pd.DataFrame:
    """``groups`` has a code for each row; with it the intervals come from resampling groups."""
    return comparison({"": rows}, groups, alpha, seed).loc[""][_COLUMNS].rename_axis(None)


def comparison(models: Mapping[str, HeldOut], groups: Array | None, alpha: float, seed: int) -> pd.DataFrame:
    """Each model's scores on the same rows, and its differences from the first model."""
    with np.errstate(all="ignore"):  # as a decorator it would make our warnings point at NumPy
        return _comparison(models, groups, alpha, seed)


def _comparison(models: Mapping[str, HeldOut], groups: Array | None, alpha: float, seed: int) -> pd.DataFrame:
    probabilities, first = limits(alpha), next(iter(models))
    check_count("seed", seed, 0, 2**32 - 1)
    found = {(model, name): m for model, rows in models.items() for name, m in metrics(rows).items()}
    _warn_if_degenerate(models[first], groups, found)
    if groups is not None:
        groups = np.unique(groups, return_inverse=True)[1]
        replicates = dict(zip(found, _bootstrap(list(found.values()), groups, seed), strict=True))
    table = np.full((len(found), 7), np.nan)
    for row, ((model, name), metric) in zip(table, found.items(), strict=True):
        base = found[first, name]
        if groups is None:
            row[:3] = metric.estimate, *metric.interval(alpha)
        elif metric.kind == "share" and metric.estimate in (0, 1):
            # Every replicate would repeat the 0 or 1, so count each group once.
            count = len(np.unique(groups[metric.parts[1] > 0]))
            row[:3] = metric.estimate, *wilson(metric.estimate, count, alpha)
        else:
            row[:3] = metric.estimate, *_percentiles(replicates[model, name], probabilities)
        if model == first:
            continue
        row[3] = metric.estimate - base.estimate
        if groups is None:
            se = np.linalg.norm(metric.influence - base.influence)
            row[4:6] = row[3] + ndtri(probabilities) * se
            row[6] = 1.0 if row[3] == 0 else 2 * ndtr(-abs(row[3]) / se)
        else:
            differences = replicates[model, name] - replicates[first, name]
            row[4:6] = _percentiles(differences, probabilities)
            if defined := np.isfinite(differences).sum():
                tail = min((differences <= 0).sum(), (differences >= 0).sum())
                row[6] = min(2 * (tail + 1) / (defined + 1), 1)
    columns = [*_COLUMNS, "difference", "difference_lower", "difference_upper", "p_value"]
    return pd.DataFrame(table, pd.MultiIndex.from_tuples(found, names=["model", "score"]), columns)


def _percentiles(replicates: Array, probabilities: Sequence[float]) -> Array:
    """A replicate can lack events, and then has no AUC."""
    defined = replicates[np.isfinite(replicates)]
    return np.quantile(defined, probabilities) if len(defined) else np.full(2, np.nan)


def _bootstrap(found: list[Metric], groups: Array, seed: int) -> Array:
    """(metrics, replicates), all on the same resampled groups."""
    count, rows = int(groups.max()) + 1, len(groups)
    if count < 2:
        raise SemiregError("groups= has one value in the rows used. Name a column that tells patients apart.")
    if count < FEW_GROUPS:
        warn(
            "few_groups", f"intervals from resampling only {count} groups are rough, and usually too narrow."
        )
    member = sparse.csr_array((np.ones(rows), (np.arange(rows), groups)), (rows, count))
    totals = [metric.parts @ member for metric in found]
    rng, result = np.random.default_rng(seed), np.empty((len(found), REPLICATES))
    drawn = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(REPLICATES))
    for part in chunks(
        REPLICATES, min(_MOST_CELLS // max(count, *(t.shape[0] for t in totals)), _MOST_REPLICATES)
    ):
        weights = np.array([next(drawn) for _ in range(part.stop - part.start)], float).T.copy()
        result[:, part] = [metric.of(total @ weights) for metric, total in zip(found, totals, strict=True)]
    return result


def _warn_if_degenerate(rows: HeldOut, groups: Array | None, found: dict[tuple[str, str], Metric]) -> None:
    units = np.arange(len(rows.y)) if groups is None else groups
    rarer = min(len(np.unique(units[rows.y == value])) for value in (0, 1))  # of a binary outcome
    if np.ptp(rows.y) == 0:
        warn(
            "constant_outcome",
            "the outcome is the same in every row scored, so scores that compare outcomes are NaN.",
        )
    elif rows.family.predicts_risk and rarer < FEW_EVENTS:
        warn(
            "few_events",
            f"only {rarer} of the {'rows' if groups is None else 'groups'} scored have the rarer outcome, so "
            "the intervals may be far too narrow. Score more patients.",
        )
    elif any(metric.kind == "unit" and metric.estimate in (0, 1) for metric in found.values()):
        warn(
            "perfect_discrimination",
            "the predictions separate these rows perfectly, so the interval of the AUC or concordance is too "
            "narrow. Score more rows, and look for a predictor that gives the outcome away.",
        )
