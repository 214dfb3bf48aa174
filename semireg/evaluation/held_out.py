"""Outcomes beside their predictions: what every score and performance plot starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.evaluation.log_score import log_density
from semireg.families import Family
from semireg.families.response import Response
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
    ``patterns`` are equal where rows that different fits predicted have the same predictors.
    """

    family: Family
    response: Response
    mean: Array
    log_density: Array
    positive: Array | None = None
    instability: float = 0.0
    jackknife: tuple[tuple[HeldOut, ...], ...] = ()
    patterns: Array | None = None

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
        ensembles = zip(*(part.jackknife for part in parts), strict=True)
        return cls(
            parts[0].family,
            Response.concatenate([part.response for part in parts]),
            np.concatenate([part.mean for part in parts]),
            np.concatenate([part.log_density for part in parts]),
            np.concatenate(positive) if positive else None,
            jackknife=tuple(tuple(map(cls.concatenate, zip(*each, strict=True))) for each in ensembles),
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
        return replace(
            self,
            mean=mean,
            log_density=density,
            instability=other.instability * len(other.y) / len(self.y),
            jackknife=tuple(tuple(one.with_rows(rows, other) for one in each) for each in self.jackknife),
        )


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
    state: FitState, table: Table, response: Response, check_novelty: bool = False, jackknife: bool = False
) -> HeldOut:
    """Predict complete rows, as members of new groups."""
    parts, unfamiliar = [], np.zeros(table.size)
    for rows, batch, design in batches(state, table):
        part = _score(state, design, response[rows])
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
    design, response = training.design[rows], training.response[rows]
    if not held_out:
        return _score(state, design, response)
    shifts = training.cross_fitting.shifts
    found = _score(state, replace(design, offset=design.offset + shifts.values[rows]), response)
    patterns = None if training.image_digests else training.digests[rows]
    return replace(found, instability=shifts.instability, patterns=patterns)


def _score(state: FitState, design: Design, response: Response) -> HeldOut:
    mean = summarise(state, design, None, Request([]))[:, 0]
    return HeldOut(state.model.family, response, mean, log_density(state, design, response, mean))


def _without_each(state: FitState, design: Design, response: Response, effects: Array) -> tuple[HeldOut, ...]:
    """``effects`` is (members, rows): each member's part of the link scale."""
    shifts = (effects.mean(0) - effects) / (len(effects) - 1)
    return tuple(_score(state, replace(design, offset=design.offset + shift), response) for shift in shifts)
