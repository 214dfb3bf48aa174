"""Tables of scores with their intervals, and paired differences between models."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from semireg.data.rows import FEW_GROUPS
from semireg.errors import SemiregError, check_seed
from semireg.evaluation.held_out import HeldOut, observations
from semireg.evaluation.intervals import Sampling, Variance
from semireg.evaluation.metric import Kind, Metric
from semireg.evaluation.metrics import metrics
from semireg.families.risk_sets import within_joint_strata
from semireg.results.coefficients import limits
from semireg.results.report import Report
from semireg.util.arrays import Array, chunks
from semireg.util.notices import gathered_notices, warn

REPLICATES = 2000
FEW_EVENTS = 5
_MOST_CELLS, _MOST_REPLICATES = 2**22, 128  # worked on at a time
# Members share their folds and their last layer, so their spread shows only part of what a new seed changes.
# Their variance is multiplied by this, which was set by simulation.
_SHARED_CHANCE = 8
_COLUMNS = ["estimate", "lower", "upper"]
_DIFFERENCES = ["difference", "difference_lower", "difference_upper", "p_value"]


@np.errstate(all="ignore")
def estimates(rows: HeldOut) -> dict[str, float]:
    return {name: float(metric.estimate) for name, metric in metrics(observations(rows)[0]).items()}


def scores(
    rows: HeldOut,
    groups: Array | None,
    alpha: float,
    seed: int,
    modelled: str,
    notes: Iterable[str] = (),
    subgroups: pd.Series | None = None,
    only: Sequence[str] | None = None,
) -> Report:
    """``groups`` has a code for each row; with it the intervals allow for a group's rows being alike."""
    table, sizes = _by_subgroup({"": rows}, groups, alpha, seed, subgroups, only)
    table = table[_COLUMNS].droplevel("model")
    return Report.of(
        table.rename_axis(None) if subgroups is None else table, modelled, notes=[*notes, *sizes]
    )


def comparison(
    models: Mapping[str, HeldOut],
    groups: Array | None,
    alpha: float,
    seed: int,
    modelled: str,
    notes: Iterable[str] = (),
    subgroups: pd.Series | None = None,
) -> Report:
    """Each model's scores on the same rows, and its differences from the first model."""
    # A stratified model ranks patients only within a stratum, so all are judged on those pairs.
    if joint := within_joint_strata([rows.response for rows in models.values()]):
        each = zip(models.items(), joint, strict=True)
        models = {name: rows.with_outcomes(response) for (name, rows), response in each}
        notes = [*notes, "Each concordance and calibration slope is within the strata of all the models."]
    table, sizes = _by_subgroup(models, groups, alpha, seed, subgroups, None)
    return Report.of(table, modelled, notes=[*notes, *sizes])


def _by_subgroup(
    models: Mapping[str, HeldOut],
    groups: Array | None,
    alpha: float,
    seed: int,
    subgroups: pd.Series | None,
    only: Sequence[str] | None,
) -> tuple[pd.DataFrame, list[str]]:
    """``subgroups`` is categorical. Also returns notes on their sizes."""
    if subgroups is None:
        return _scores(models, groups, alpha, seed, only), []
    tables, sizes, notes = {}, [], set()
    for code, label in enumerate(subgroups.cat.categories):
        rows, where = (subgroups.cat.codes == code).to_numpy(), f"where {subgroups.name} is {label!r}"
        own, codes = (
            {name: each[rows] for name, each in models.items()},
            None if groups is None else groups[rows],
        )
        if codes is not None and not np.ptp(codes):  # as when each centre is a subgroup
            codes = None
            notes.add("In a subgroup that is all one group, intervals take the rows as independent.")
        try:
            with gathered_notices() as notices:
                tables[label] = _scores(own, codes, alpha, seed, only)
        except SemiregError as error:
            raise SemiregError(f"{where}, {error}") from error
        for notice in notices:
            replace(notice, text=f"{where}, {notice.text}").warn()
        sizes.append(f"{label} {_size(next(iter(own.values())))}")
    return pd.concat(tables, names=[subgroups.name]), [f"Rows: {'; '.join(sizes)}.", *notes]


def _size(rows: HeldOut) -> str:
    rows = observations(rows)[0]
    has_events = rows.family.predicts_risk or rows.scores is not None
    return f"{len(rows.y):,}" + (f" ({np.count_nonzero(rows.y):,} with an event)" if has_events else "")


def _scores(
    models: Mapping[str, HeldOut], groups: Array | None, alpha: float, seed: int, only: Sequence[str] | None
) -> pd.DataFrame:
    """``_COLUMNS`` and ``_DIFFERENCES`` by model and score: of all scores, or ``only`` of some."""
    limits(alpha)
    check_seed(seed)
    first, each = next(iter(models)), {model: observations(rows, groups) for model, rows in models.items()}
    models, groups = {model: rows for model, (rows, _) in each.items()}, each[first][1]
    with np.errstate(all="ignore"):  # as a decorator it would make our warnings point at NumPy
        found = {(model, name): m for model, rows in models.items() for name, m in metrics(rows).items()}
        if only is not None:
            found = {
                (model, name): found[model, name]
                for model in models
                for name in only
                if (model, name) in found
            }
        _warn_if_degenerate(models[first], groups, found)
        replicates: dict[tuple[str, str], Array] = {}
        if groups is not None:
            groups = np.unique(groups, return_inverse=True)[1]
            replicates = dict(zip(found, _bootstrap(list(found.values()), groups, seed), strict=True))
        training = {model: _training_variances(rows) for model, rows in models.items()}
        table = np.full((len(found), len(_COLUMNS) + len(_DIFFERENCES)), np.nan)
        for row, ((model, name), metric) in zip(table, found.items(), strict=True):
            rows, own = models[model], replicates.get((model, name))
            y = _outcome(rows, name)
            sampling = Sampling(y, groups, alpha, rows.instability)
            row[: len(_COLUMNS)] = metric.estimate, *sampling.interval(metric, own)
            if model != first:
                sampling = Sampling(y, groups, alpha, max(rows.instability, models[first].instability))
                row[len(_COLUMNS) :] = sampling.difference(
                    metric,
                    found[first, name],
                    None if own is None else own - replicates[first, name],
                    [each[name] for each in (*training[model], *training[first])],
                )
    return pd.DataFrame(
        table, pd.MultiIndex.from_tuples(found, names=["model", "score"]), [*_COLUMNS, *_DIFFERENCES]
    )


def _outcome(rows: HeldOut, score: str) -> Array:
    """What the score is of: the outcome, or one class of it."""
    classes = enumerate(rows.family.class_names if rows.family.class_metrics else ())
    named = {f"{name}[{label}]": k for k, label in classes for name in rows.family.class_metrics}
    return rows.y == named[score] if score in named else rows.y


def _training_variances(rows: HeldOut) -> list[dict[str, Variance]]:
    """For each ensemble: how each score would vary if it were trained again, by the members' jackknife."""
    found = []
    for replicates in rows.jackknife:
        count, variances = len(replicates), pd.DataFrame(map(estimates, replicates)).var(ddof=0).fillna(0)
        variances *= _SHARED_CHANCE * (count - 1)
        found.append({name: Variance(value, count - 1) for name, value in variances.items()})
    return found


def _bootstrap(found: list[Metric], groups: Array, seed: int) -> Array:
    """(metrics, replicates), all on the same resampled groups."""
    count, rows = int(groups.max()) + 1, len(groups)
    if count < 2:
        raise SemiregError("groups= has one value in the rows used. Name a column that tells patients apart.")
    if count < FEW_GROUPS:
        warn("few_groups", f"intervals from resampling only {count} groups are rough.")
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
    if rows.scores is not None:  # in survival, every row may have the event
        rarer = len(np.unique(units[rows.y > 0]))
    if np.ptp(rows.y) == 0 and not (rows.scores is not None and rarer):
        warn(
            "constant_outcome",
            "the outcome is the same in every row scored, so scores that compare outcomes are NaN.",
        )
    elif (rows.family.predicts_risk or rows.scores is not None) and rarer < FEW_EVENTS:
        warn(
            "few_events",
            f"only {rarer} of the {'rows' if groups is None else 'groups'} scored have the rarer outcome, so "
            "the intervals may be far too narrow. Score more patients.",
        )
    elif any(metric.kind is Kind.CONCORDANCE and metric.estimate in (0, 1) for metric in found.values()):
        warn(
            "perfect_discrimination",
            "the predictions separate these rows perfectly, so the interval of the AUC or concordance rests "
            "on their number alone. Score more rows, and look for a predictor that gives the outcome away.",
        )
