"""Outcomes beside their predictions: what every score and performance plot starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from semireg.data.table import Table
from semireg.data.weights import copies
from semireg.errors import SemiregError
from semireg.evaluation.log_score import log_density
from semireg.families import Family
from semireg.families.bernoulli import Bernoulli
from semireg.families.links import TINY
from semireg.families.response import Response
from semireg.families.survival import TimeToEvent
from semireg.model.cross_fitting import instability
from semireg.model.model import Design
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results import novelty
from semireg.results.prediction import Request, batches, summarise
from semireg.util.arrays import Array, Rows

_BATCH_ROUNDING = 1e-9  # the relative difference between one row's predictions in two batches


@dataclass(frozen=True)
class HeldOut:
    """``mean`` is (rows, the family's ``prediction_size``). ``positive`` marks rows past a cut-off.

    Cross-validated predictions have an ``instability``, as ``cross_fitting.instability`` gives it. For each
    ensemble, ``jackknife`` may hold the same rows as predicted without each of its members in turn.
    ``patterns`` are equal where rows that different fits predicted have the same predictors. The response's
    weights are ``sampled``, or else count observations. Survival has ``scores``, from ``relative_hazards``.
    """

    family: Family
    response: Response
    mean: Array
    log_density: Array
    positive: Array | None = None
    instability: float = 0.0
    jackknife: tuple[tuple[HeldOut, ...], ...] = ()
    patterns: Array | None = None
    sampled: bool = False
    scores: Array | None = None

    def __getitem__(self, rows: Rows) -> HeldOut:
        arrays = {
            name: getattr(self, name) for name in ("mean", "log_density", "positive", "patterns", "scores")
        }
        return replace(
            self,
            response=self.response[rows],
            jackknife=tuple(tuple(one[rows] for one in each) for each in self.jackknife),
            **{name: array[rows] for name, array in arrays.items() if array is not None},
        )

    def with_outcomes(self, response: Response, is_binary: bool = False) -> HeldOut:
        """With ``is_binary``, they replace shares of trials, and are scored afresh."""
        density = (
            binary_rows(response.value, self.mean[:, 0], response.weights).log_density
            if is_binary
            else self.log_density
        )
        jackknife = tuple(
            tuple(one.with_outcomes(response, is_binary) for one in each) for each in self.jackknife
        )
        return replace(self, response=response, log_density=density, jackknife=jackknife)

    def with_risks(self, risk: Array) -> HeldOut:
        """The same binary outcomes, beside someone else's predictions."""
        density = binary_rows(self.y, risk, self.response.weights).log_density
        return HeldOut(self.family, self.response, risk[:, None], density, sampled=self.sampled)

    @property
    def y(self) -> Array:
        return self.response.value

    @property
    def expected(self) -> Array:
        """The predicted mean of ``y``."""
        return self.family.expected_value(self.mean)

    @classmethod
    def concatenate(cls, parts: Sequence[HeldOut]) -> HeldOut:
        positive = [part.positive for part in parts if part.positive is not None]
        scores = [part.scores for part in parts if part.scores is not None]
        ensembles = zip(*(part.jackknife for part in parts), strict=True)
        return cls(
            parts[0].family,
            Response.concatenate([part.response for part in parts]),
            np.concatenate([part.mean for part in parts]),
            np.concatenate([part.log_density for part in parts]),
            np.concatenate(positive) if positive else None,
            jackknife=tuple(tuple(map(cls.concatenate, zip(*each, strict=True))) for each in ensembles),
            sampled=parts[0].sampled,
            scores=np.concatenate(scores) if scores else None,
        )

    def cut(self, threshold: float | None) -> HeldOut:
        if threshold is None:
            return self
        return replace(
            self,
            # Rounding differs between batches, and must not move the very row that set the cut-off.
            positive=self.mean[:, 0] >= threshold * (1 - _BATCH_ROUNDING),
            jackknife=tuple(tuple(rows.cut(threshold) for rows in each) for each in self.jackknife),
        )

    def with_rows(self, rows: Rows, other: HeldOut) -> HeldOut:
        """With the predictions of ``other`` in these places."""
        mean, density = self.mean.copy(), self.log_density.copy()
        mean[rows], density[rows] = other.mean, other.log_density
        scores = None if self.scores is None else self.scores.copy()
        if scores is not None:
            scores[rows] = other.scores
        return replace(
            self,
            mean=mean,
            scores=scores,
            log_density=density,
            instability=other.instability * len(other.y) / len(self.y),
            jackknife=tuple(tuple(one.with_rows(rows, other) for one in each) for each in self.jackknife),
        )


def binary_rows(y: Array, risk: Array, weights: Array) -> HeldOut:
    density = np.log(np.where(y, risk, 1 - risk).clip(TINY))
    return HeldOut(Bernoulli("0", "1"), Response.of(y * 1.0).weighted(weights), risk[:, None], density)


def resampled_units(rows: HeldOut, groups: Array | None) -> Array | None:
    """The ``groups``. Without any, rows with sampling weights are a group each, for the bootstrap."""
    return np.arange(len(rows.y)) if rows.sampled and groups is None else groups


def observations(rows: HeldOut, groups: Array | None = None) -> tuple[HeldOut, Array | None]:
    """A row for each observation, where rows pool trials or have frequency weights; and their ``groups``.

    Sampling weights stay.
    """
    groups, places = resampled_units(rows, groups), np.arange(len(rows.y))
    if single := rows.family.single_outcomes(rows.response):
        places, rows = single[0], rows[single[0]].with_outcomes(single[1], is_binary=True)
    if not rows.sampled and (rows.response.weights != 1).any():
        each = copies(rows.response.weights)
        places, rows = (
            places[each],
            rows[each].with_outcomes(rows.response[each].weighted(np.ones(len(each)))),
        )
    return rows, None if groups is None else groups[places]


@dataclass(frozen=True)
class Fold:
    """One fit of a cross-validation: its test ``rows``, and its ``link`` as ``instability`` takes it.

    ``patterns`` are the digests of the test rows' predictors, unless there are images.
    """

    rows: HeldOut
    link: Array
    patterns: Array | None


def pooled(folds: Sequence[Fold]) -> HeldOut:
    rows = HeldOut.concatenate([fold.rows for fold in folds])
    patterns = [fold.patterns for fold in folds if fold.patterns is not None]
    return replace(
        rows,
        instability=instability(np.array([fold.link for fold in folds])),
        patterns=np.concatenate(patterns) if patterns else None,
    )


def needs_binary(family: Family, what: str) -> None:
    if not family.predicts_risk:
        raise SemiregError(f"{what} needs a binary outcome, but the family is {family.name!r}.")


def score_rows(
    state: FitState,
    table: Table,
    response: Response,
    check_novelty: bool = False,
    jackknife: bool = False,
    codes: Array | None = None,
) -> HeldOut:
    """Predict complete rows, as members of new groups unless ``codes`` name their own."""
    parts, unfamiliar = [], np.zeros(table.size)
    for rows, batch, design in batches(state, table):
        part = score_design(state, design, response[rows], None if codes is None else codes[rows])
        if jackknife:
            each = (_without_each(state, design, response[rows], effects) for effects in design.members)
            part = replace(part, jackknife=tuple(each))
        if check_novelty:
            unfamiliar[rows] = novelty.scores(state, batch, design)
        parts.append(part)
    if check_novelty:
        novelty.warn_if_unfamiliar(state, table, unfamiliar)
    return HeldOut.concatenate(parts)


def score_training_rows(
    state: FitState, training: TrainingRows, rows: Rows, held_out: bool = True
) -> HeldOut:
    """Predict training rows from their held-out readings and, if ``held_out``, without their folds."""
    if not held_out:
        return score_design(state, training.design[rows], training.response[rows])
    found = score_design(state, held_out_design(training, rows), training.response[rows])
    patterns = None if training.image_digests else training.digests[rows]
    return replace(found, instability=training.cross_fitting.shifts.instability, patterns=patterns)


def held_out_design(training: TrainingRows, rows: Rows) -> Design:
    """With each row's link scale where a fit without its fold would put it."""
    design = training.design[rows]
    return replace(design, offset=design.offset + training.cross_fitting.shifts.values[..., rows])


def score_design(state: FitState, design: Design, response: Response, codes: Array | None = None) -> HeldOut:
    """``codes`` name the rows' known groups, whose intercepts are then used."""
    family = state.model.family
    scores = relative_hazards(state, design) if isinstance(family, TimeToEvent) else None
    if scores is not None and codes is not None:
        given, average = (summarise(state, design, own, Request([], linear=True)) for own in (codes, None))
        scores = scores + (given - average)[:, 0]
    if scores is not None and not family.prediction_labels:  # survival without a horizon
        mean = scores
    else:
        mean = summarise(state, design, codes, Request([]))[:, 0]
    density = log_density(state, design, response, mean, codes)
    return HeldOut(family, response, mean, density, sampled=is_sampled(state, response), scores=scores)


def is_sampled(state: FitState, response: Response) -> bool:
    """Whether these rows carry sampling weights. New data need not have the fit's column of them."""
    model = state.model
    return bool(model.weighting and model.weighting.sampled and (model.family.copies(response) != 1).any())


def relative_hazards(state: FitState, design: Design) -> Array:
    """Each row's log hazard ratio against the average training row, (rows, causes)."""
    model, weights = state.model, state.posterior.mean[state.model.layout.weights].copy()
    weights[model.layout.linear] *= np.tile(~model.linear.constant_weights, len(model.membership))
    return np.atleast_2d(design.offset + model.link(design.values, weights)).T


def _without_each(state: FitState, design: Design, response: Response, effects: Array) -> tuple[HeldOut, ...]:
    """``effects`` is (members, rows): each member's part of the link scale."""
    shifts = (effects.mean(0) - effects) / (len(effects) - 1)
    return tuple(
        score_design(state, replace(design, offset=design.offset + shift), response) for shift in shifts
    )
