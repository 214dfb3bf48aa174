"""Outcomes beside their predictions: what every score and performance plot starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp, ndtr

from semireg.data.rows import check_groups, counts, dropped_rows
from semireg.data.schema import read_columns, read_new
from semireg.data.source import Source
from semireg.data.table import Table, is_missing
from semireg.errors import SemiregError, warn
from semireg.families import Family
from semireg.inference.quadrature import hermite
from semireg.model.model import Design
from semireg.model.state import FitState
from semireg.results import novelty
from semireg.results.prediction import Request, batches, summarise
from semireg.util.arrays import Array

TINY = float(np.finfo(float).eps)  # a probability nearer than this to 0 or 1 is rounding


@dataclass(frozen=True)
class HeldOut:
    """``mean`` is (rows, classes), one column unless ordinal. ``positive`` marks rows past a cut-off."""

    family: Family
    y: Array
    mean: Array
    log_density: Array
    positive: Array | None = None

    @classmethod
    def pooled(cls, parts: Sequence[HeldOut]) -> HeldOut:
        def joined(name: str) -> Any:
            found = [getattr(part, name) for part in parts]
            return None if found[0] is None else np.concatenate(found)

        return cls(parts[0].family, *map(joined, ("y", "mean", "log_density", "positive")))

    def cut(self, threshold: float | None) -> HeldOut:
        # Rounding differs between batches, and must not move the very row that set the cut-off.
        return (
            self if threshold is None else replace(self, positive=self.mean[:, 0] >= threshold * (1 - 1e-9))
        )


def needs_binary(family: Family, what: str) -> None:
    if family.name != "bernoulli":
        raise SemiregError(f"{what} needs a binary outcome, but the family is {family.name!r}.")


def check_cut_off(family: Family, name: str, value: Any) -> None:
    needs_binary(family, f"{name}=")
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise SemiregError(f"{name} must be a number above 0 and at most 1, not {value!r}.")


def cut_off(y: Array, risk: Array, sensitivity: float) -> float:
    """The highest cut-off at which this share of the events has ``risk >= cut-off``."""
    events = np.sort(risk[y == 1])
    if not len(events):
        raise SemiregError("a cut-off for a sensitivity needs events, and these rows have none.")
    return float(events[-max(int(np.ceil(sensitivity * len(events) - 1e-9)), 1)])


def read(
    fits: Sequence[FitState], data: Any, groups: str | None = None
) -> tuple[list[HeldOut], Array | None]:
    """Each model's predictions for the rows that all can score, and those rows' group codes."""
    check_groups(groups, fits[0].model.outcome.columns)
    outcomes = [state.model.read_outcome(data) for state in fits]
    tables = [read_new(state.model.variables, data) for state in fits]
    _check_same_outcome(fits, outcomes)
    clusters: Any = None if groups is None else read_columns(Source(data), {groups: "group"}).columns[groups]
    columns = [(fits[0].model.outcome.label, outcomes[0]), *(c for t in tables for c in t.columns.items())]
    used = complete_rows([*columns, *([] if groups is None else [(groups, clusters)])], len(outcomes[0]))
    found = [score_rows(f, t.take(used), outcomes[0][used], True) for f, t in zip(fits, tables, strict=True)]
    return found, None if groups is None else clusters[used].in_use().codes


def complete_rows(columns: list[tuple[str, Any]], size: int) -> Array:
    """Which rows have every one of these named columns, with one warning for the others."""
    gaps: dict[str, Array] = {}
    for name, values in columns:
        gaps[name] = gaps.get(name, False) | is_missing(values)
    used = ~np.logical_or.reduce([np.zeros(size, bool), *gaps.values()])
    found = {name: int(gap.sum()) for name, gap in gaps.items() if gap.any()}
    if not used.any():
        reason = f" Missing values: {counts(found)}." if found else ""
        raise SemiregError(f"the data have no complete row.{reason}")
    if not used.all():
        warn(dropped_rows(int(used.sum()), size, found))
    return used


def _check_same_outcome(fits: Sequence[FitState], outcomes: list[Array]) -> None:
    def kind(family: Family) -> tuple[str, int]:
        return family.link, family.classes

    def described(state: FitState) -> str:
        return f"{state.model.family.describe(state.model.outcome.label)} ({state.model.family.name})"

    for state, y in zip(fits[1:], outcomes[1:], strict=True):
        if kind(state.model.family) != kind(fits[0].model.family) or not np.array_equal(y, outcomes[0], True):
            raise SemiregError(
                f"one fit models {described(fits[0])} and another {described(state)}, so they cannot "
                "be compared. Fit them to the same outcome, with the same event= and kind of family."
            )


def score_rows(state: FitState, table: Table, y: Array, check_novelty: bool = False) -> HeldOut:
    """Predict complete rows, as members of new groups."""
    family = state.model.family
    mean, (density, unfamiliar) = np.empty((table.size, family.classes)), np.zeros((2, table.size))
    for rows, part, design in batches(state, table):
        mean[rows] = summarise(state, design, None, Request([]))[:, 0]
        density[rows] = _log_density(state, design, y[rows], mean[rows])
        if check_novelty:
            unfamiliar[rows] = novelty.scores(state, part, design)
    if check_novelty:
        novelty.warn_if_unfamiliar(state, table, unfamiliar)
    return HeldOut(family, y, mean, density)


def labelled(family: Any, mean: Array, index: pd.Index) -> Any:
    """Predictions in the shape that ``predict`` gives."""
    if family.name == "ordinal":
        return pd.DataFrame(mean, index, family.labels)
    return pd.Series(mean[:, 0], index, name="mean")


def _log_density(state: FitState, design: Design, y: Array, mean: Array) -> Array:
    """Averaged over the posterior (not under ``mle``) and over the random intercepts."""
    model, posterior = state.model, state.posterior
    if model.family.link == "logit":
        classes = np.hstack([1 - mean, mean]) if model.family.name == "bernoulli" else mean
        return np.log(classes[np.arange(len(y)), y.astype(int)].clip(TINY))
    at_estimate = posterior.df is not None
    parameters = posterior.mean[None] if at_estimate else posterior.draws
    centre = design.offset + design.values @ posterior.mean[: model.width]
    variance = np.zeros(len(y)) if at_estimate else posterior.sd(design.values) ** 2
    between = (model.group_sds(parameters, posterior.block_sds) ** 2).sum(0)
    parts = []
    for points in product(*map(_representatives, [between, *model.aux(parameters)])):
        values, weights = np.array(points).T
        found = _integrated(model.family, y, centre, variance + values[0], values[1:, None])
        parts.append(found + np.log(weights).sum())
    return logsumexp(parts, axis=0)


def _representatives(draws: Array) -> list[tuple[float, float]]:
    """A few values and weights that stand for one parameter's draws."""
    if np.ptp(draws) == 0:
        return [(draws[0], 1.0)]
    nodes, weights = hermite(5)
    return list(zip(np.quantile(draws, ndtr(nodes)), weights, strict=True))


def _integrated(family: Family, y: Array, centre: Array, variance: Array, aux: Array) -> Array:
    """The log-likelihood averaged over a normal link scale.

    The nodes go where each row's integrand peaks: a large count is far sharper than a random intercept.
    """
    y, centre = y[:, None], centre[:, None]
    if not variance.any():
        return family.score(y, centre, aux).value[:, 0]
    sd, z = np.sqrt(variance)[:, None], np.zeros_like(centre)
    longest = np.inf if family.link == "identity" else 1 / sd.clip(1e-300)
    for _ in range(200):
        precision = 1 + sd**2 * family.curvature(y, centre + sd * z, aux)
        step = (sd * family.score(y, centre + sd * z, aux).eta - z) / precision
        z = z + step.clip(-longest, longest)
        if (step**2 * precision).max() < 1e-4:
            break
    nodes, weights = hermite(family.nodes)
    z = z + nodes / np.sqrt(precision)
    terms = family.score(y, centre + sd * z, aux).value + (nodes**2 - z**2 - np.log(precision)) / 2
    return logsumexp(terms, axis=1, b=weights)
