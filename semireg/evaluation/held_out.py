"""Outcomes beside their predictions: what every score and performance plot starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from numbers import Real

import numpy as np
from scipy.special import logsumexp, ndtr

from semireg.data.cells import levels_in
from semireg.data.rows import check_groups, complete_rows
from semireg.data.schema import read_columns, read_new
from semireg.data.source import Data, Source
from semireg.data.table import Table, Values
from semireg.errors import SemiregError
from semireg.families import Family
from semireg.families.links import TINY
from semireg.families.response import Response
from semireg.inference.quadrature import hermite
from semireg.model.model import Design
from semireg.model.state import FitState
from semireg.results import novelty
from semireg.results.prediction import Request, batches, summarise
from semireg.util.arrays import Array

_BATCH_ROUNDING = 1e-9  # the relative difference between one row's predictions in two batches
_MOST_STEPS, _NEAR_PEAK = 200, 1e-4
_NODES_A_SCALE = 5


@dataclass(frozen=True)
class HeldOut:
    """``mean`` is (rows, the family's ``prediction_size``). ``positive`` marks rows past a cut-off."""

    family: Family
    response: Response
    mean: Array
    log_density: Array
    positive: Array | None = None

    @property
    def y(self) -> Array:
        return self.response.value

    @property
    def expected(self) -> Array:
        """The predicted mean of ``y``."""
        return self.family.expected_value(self.mean)

    @classmethod
    def pooled(cls, parts: Sequence[HeldOut]) -> HeldOut:
        positive = [part.positive for part in parts if part.positive is not None]
        return cls(
            parts[0].family,
            Response.concatenate([part.response for part in parts]),
            np.concatenate([part.mean for part in parts]),
            np.concatenate([part.log_density for part in parts]),
            np.concatenate(positive) if positive else None,
        )

    def cut(self, threshold: float | None) -> HeldOut:
        # Rounding differs between batches, and must not move the very row that set the cut-off.
        return (
            self
            if threshold is None
            else replace(self, positive=self.mean[:, 0] >= threshold * (1 - _BATCH_ROUNDING))
        )


def needs_binary(family: Family, what: str) -> None:
    if not family.predicts_risk:
        raise SemiregError(f"{what} needs a binary outcome, but the family is {family.name!r}.")


def check_cut_off(family: Family, name: str, value: object) -> None:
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
    fits: Sequence[FitState], data: Data, groups: str | None = None
) -> tuple[list[HeldOut], Array | None]:
    """Each model's predictions for the rows that all can score, and those rows' group codes."""
    check_groups(groups, fits[0].model.outcome.columns)
    outcomes = [state.model.read_outcome(data) for state in fits]
    tables = [read_new(state.model.variables, data) for state in fits]
    _check_same_outcome(fits, outcomes)
    known, response = outcomes[0]
    columns: list[tuple[str, Values]] = [(fits[0].model.outcome.label, np.where(known, 0.0, np.nan))]
    columns += [column for table in tables for column in table.columns.items()]
    clusters = None if groups is None else levels_in(read_columns(Source(data), {groups: "group"}), groups)
    used = complete_rows(columns if clusters is None else [*columns, (str(groups), clusters)], len(known))
    assert response is not None  # or no row would be complete
    found = [
        score_rows(f, t.take(used), response[used[known]], True) for f, t in zip(fits, tables, strict=True)
    ]
    return found, None if clusters is None else clusters[used].in_use().codes


def _check_same_outcome(fits: Sequence[FitState], outcomes: list[tuple[Array, Response | None]]) -> None:
    def described(state: FitState) -> str:
        return f"{state.model.family.describe(state.model.outcome.label)} ({state.model.family.name})"

    first, (first_known, first_response) = fits[0].model.family, outcomes[0]
    for state, (known, response) in zip(fits[1:], outcomes[1:], strict=True):
        family = state.model.family
        same_scores = (family.metrics, family.prediction_size) == (first.metrics, first.prediction_size)
        same_values = response is None or first_response is None or response.equals(first_response)
        if not (same_scores and np.array_equal(known, first_known) and same_values):
            raise SemiregError(
                f"one fit models {described(fits[0])} and another {described(state)}, so they cannot "
                "be compared. Fit them to the same outcome, with the same event= and kind of family."
            )


def score_rows(state: FitState, table: Table, response: Response, check_novelty: bool = False) -> HeldOut:
    """Predict complete rows, as members of new groups."""
    family = state.model.family
    mean, (density, unfamiliar) = np.empty((table.size, family.prediction_size)), np.zeros((2, table.size))
    for rows, part, design in batches(state, table):
        mean[rows] = summarise(state, design, None, Request([]))[:, 0]
        density[rows] = _log_density(state, design, response[rows], mean[rows])
        if check_novelty:
            unfamiliar[rows] = novelty.scores(state, part, design)
    if check_novelty:
        novelty.warn_if_unfamiliar(state, table, unfamiliar)
    return HeldOut(family, response, mean, density)


def _log_density(state: FitState, design: Design, response: Response, mean: Array) -> Array:
    """Averaged over the posterior (not under ``mle``) and over the random intercepts."""
    model, posterior = state.model, state.posterior
    if model.family.class_names:
        probabilities = model.family.class_probabilities(mean)
        return np.log(probabilities[np.arange(len(response)), response.value.astype(int)].clip(TINY))
    at_estimate = posterior.is_frequentist
    parameters = posterior.mean[None] if at_estimate else posterior.draws
    centre = design.offset + design.values @ posterior.mean[model.layout.weights]
    variance = np.zeros(len(response)) if at_estimate else posterior.sd(design.values) ** 2
    between = (model.group_sds(parameters, posterior.block_sds) ** 2).sum(0)
    parts = []
    for points in product(*map(_representatives, [between, *model.aux(parameters)])):
        values, weights = np.array(points).T
        found = _integrated(model.family, response, centre, variance + values[0], values[1:, None])
        parts.append(found + np.log(weights).sum())
    return logsumexp(parts, axis=0)


def _representatives(draws: Array) -> list[tuple[float, float]]:
    """A few values and weights that stand for one parameter's draws."""
    if np.ptp(draws) == 0:
        return [(draws[0], 1.0)]
    nodes, weights = hermite(_NODES_A_SCALE)
    return list(zip(np.quantile(draws, ndtr(nodes)), weights, strict=True))


def _integrated(family: Family, response: Response, centre: Array, variance: Array, aux: Array) -> Array:
    """The log-likelihood averaged over a normal link scale.

    The nodes go where each row's integrand peaks: a large count is far sharper than a random intercept.
    """
    response, centre = response.column(), centre[:, None]
    if not variance.any():
        return family.log_likelihood(response, centre, aux).value[:, 0]
    sd, z = np.sqrt(variance)[:, None], np.zeros_like(centre)
    longest = np.inf if family.least_squares else 1 / sd.clip(1e-300)
    for _ in range(_MOST_STEPS):
        precision = 1 + sd**2 * family.curvature(response, centre + sd * z, aux)
        step = (sd * family.log_likelihood(response, centre + sd * z, aux).by_eta - z) / precision
        z = z + step.clip(-longest, longest)
        if (step**2 * precision).max() < _NEAR_PEAK:
            break
    nodes, weights = hermite(family.nodes)
    z = z + nodes / np.sqrt(precision)
    terms = (
        family.log_likelihood(response, centre + sd * z, aux).value
        + (nodes**2 - z**2 - np.log(precision)) / 2
    )
    return logsumexp(terms, axis=1, b=weights)
