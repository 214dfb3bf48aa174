"""Times to an event under proportional hazards, and competing risks as one such hazard for each cause."""

from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import field, replace
from numbers import Real
from typing import Self

import numpy as np
from scipy.special import exprel

from semireg.data.cells import levels_in
from semireg.data.matching import conform
from semireg.data.table import Levels, Table
from semireg.errors import SemiregError, check_choice
from semireg.families.base import FAMILIES, STRATA, Choices, Family, LogLikelihood
from semireg.families.baseline import Baseline, FollowUp
from semireg.families.binary import Binary
from semireg.families.follow_up import learn_causes, learn_status, read_follow_up, status_column
from semireg.families.hazard_likelihood import (
    ENTRY,
    EXIT,
    STRATUM,
    BaselineSlopes,
    CauseLikelihood,
    stan_code,
)
from semireg.families.links import LOG, LOGIT, TINY, Link, capped_exp, expit
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor, namespace
from semireg.util.records import require, unsaved

_COMPLEMENTARY_LOG_LOG = Link(
    "cloglog",
    "log cumulative hazard",
    lambda risk: np.log(-np.log1p(-risk.clip(TINY, 1 - TINY))),
    lambda value: -np.expm1(-capped_exp(value)),
)
_LOG_LOG = Link(
    "loglog",
    "minus the log cumulative hazard",
    lambda survival: -np.log(-np.log(survival.clip(1e-300, 1 - TINY))),
    lambda value: np.exp(-capped_exp(-value)),
)


class TimeToEvent(Family):
    """The response's value is 0 if censored, and else numbers the cause. It has an ``exit``, and an ``entry``
    if that is delayed.

    A prediction is ``which`` at ``times``, for rows in ``row_strata``: see ``at`` and ``for_strata``.
    """

    link = Link("log", "log hazard", LOG.forward, capped_exp)
    calibration_link = None
    ratio = "hazard_ratio"
    outcome_function = "Surv"
    intercept_absorbed_by = "baseline hazard"
    metrics = ("concordance", "calibration_slope")
    assumptions = ("proportional_hazards",)
    normal_aux = True
    predicts_mean = False

    baseline: Baseline
    times: tuple[float, ...] | None = unsaved()
    which: str | None = unsaved()
    row_strata: Array | None = unsaved()

    @property
    @abstractmethod
    def causes(self) -> tuple[str, ...]: ...

    @abstractmethod
    def _cause_codes(self, table: Table) -> Array: ...

    @staticmethod
    def _learn_baseline(table: Table, codes: Array, causes: int) -> Baseline:
        rows, strata = read_follow_up(table, codes), table.columns.get(STRATA)
        if not rows.exit.any():
            raise SemiregError("every time in Surv() is zero, so there is nothing to model.")
        return Baseline.learn(rows, causes, len(strata.names) if isinstance(strata, Levels) else 1)

    def validate(self) -> None:
        require(
            self.causes and self.n_strata * len(self.causes) == len(self.baseline.basis), "baseline hazards"
        )

    @property
    def n_strata(self) -> int:
        return len(self.baseline.basis) // len(self.causes)

    def encode(self, table: Table, column: str) -> Response:
        rows: FollowUp = read_follow_up(table, self._cause_codes(table))
        grid, arrays = self.baseline.grid, {"exit": rows.exit, STRATUM: rows.stratum}
        leaves = grid.at_risk_until(rows.entry, rows.exit, rows.cause > 0)
        arrays |= zip(EXIT, grid.place(leaves, rows.stratum), strict=True)
        if len(table.columns.keys() - {STRATA}) == 3:
            arrays |= {
                "entry": rows.entry,
                **dict(zip(ENTRY, grid.place(rows.entry, rows.stratum), strict=True)),
            }
        return Response.of(rows.cause.astype(float), **arrays)

    def within_follow_up(self, response: Response) -> Response:
        """Censored at the end of the model's follow-up, after which it has no hazard to compare with."""
        grid, arrays = self.baseline.grid, dict(response.arrays)
        end = grid.place(np.full(len(response), grid.end), arrays[STRATUM])
        for time, names in (("exit", EXIT), ("entry", ENTRY)):
            if time in arrays:
                for name, last in zip(names, end, strict=True):
                    arrays[name] = np.where(arrays[time] > grid.end, last, arrays[name])
        arrays["value"] = np.where(arrays["exit"] <= grid.end, response.value, 0.0)
        return Response(arrays, response.weights)

    def events(self, response: Response, part: int) -> Array:
        return response.value == part + 1

    def informative_rows(self, response: Response) -> Array:
        return response.value > 0

    # The likelihood

    @property
    def n_aux(self) -> int:
        return len(self.baseline.start)

    def _by_cause(self, response: Response, eta: Tensor, aux: Tensor) -> list[CauseLikelihood]:
        return CauseLikelihood.each(self.baseline, response, eta if self.multi_predictor else eta[None], aux)

    def stan_data(self, response: Response) -> dict[str, Array]:
        arrays, basis, none = response.arrays, self.baseline.basis, np.empty(0, int)
        causes = np.arange(1, len(self.causes) + 1)
        return {
            "widths": self.baseline.grid.widths,
            "basis": basis.mT.ravel(),
            "sizes": np.array([len(causes), self.n_strata, basis.shape[2]]),
            "events": ((response.value == causes[:, None]) * response.weights).ravel(),
            "exit_cell": arrays[EXIT[0]] + 1,
            "exit_into": arrays[EXIT[1]],
            "entry_cell": arrays.get(ENTRY[0], none) + 1,
            "entry_into": arrays.get(ENTRY[1], none),
        }

    def null_intercepts(self, response: Response, offset: Array) -> Array:
        offset = np.atleast_2d(offset)
        highest = offset.max(1, keepdims=True)
        causes = CauseLikelihood.each(
            self.baseline, response.column(), (offset - highest)[..., None], self.baseline.start[:, None]
        )
        ratios = [response.weights @ c.is_event[:, 0] / (response.weights @ c.expected[:, 0]) for c in causes]
        return LOG.forward(np.array(ratios)) - highest[:, 0]

    def null_intercept(self, response: Response, offset: Array) -> float:
        return float(self.null_intercepts(response, offset)[0])

    def aux_start(self, response: Response, offset: Array) -> Array:
        return self.baseline.start

    def scales(self, aux: Array, intercept: Array) -> dict[str, Array]:
        return {}

    # Predictions

    def at(self, times: object, which: str = "risk", name: str = "times") -> Self:
        """``name`` is the argument that gave the times."""
        check_choice("which", which, ("risk", "survival", "rmst"))
        if times is None:
            raise SemiregError(
                f"a survival model predicts over time, so pass {name}=, in the unit of Surv(). For the log "
                "hazard ratio alone, predict() takes which='linear'."
            )
        values = np.ravel(np.array(times, object)).tolist()
        if not values or not all(
            isinstance(t, Real) and not isinstance(t, bool) and 0 <= float(t) < np.inf for t in values
        ):
            raise SemiregError(f"{name} must be numbers from 0 up, in the unit of Surv(), not {times!r:.80}.")
        if max(values) > (end := self.baseline.grid.end):
            raise SemiregError(
                f"{name}={max(values):g} is past the end of follow-up, which was at about {end:.4g} in "
                "the rows fitted. The data say nothing of later times. Check its unit."
            )
        return replace(self, times=tuple(dict.fromkeys(values)), which=which)

    def for_strata(self, codes: Array | None) -> Self:
        return self if codes is None else replace(self, row_strata=codes)

    @property
    def prediction_labels(self) -> list[Hashable]:
        times = list[Hashable](self.times or ())
        if self.multi_predictor and self.which == "risk":
            return [(cause, time) for cause in self.causes for time in times]
        return times

    @property
    def prediction_link(self) -> Link:
        """The log of a cumulative hazard, or the log odds of the share of the time that is lived."""
        if self.times is None:
            return self.link
        if self.which == "rmst":
            times = np.array(self.times, float)[:, None, None].clip(TINY)
            return replace(
                LOGIT, forward=lambda t: LOGIT.forward(t / times), inverse=lambda v: times * expit(v)
            )
        return _LOG_LOG if self.which == "survival" else _COMPLEMENTARY_LOG_LOG

    def conditional_mean(self, eta: Array, aux: Array) -> Array:
        """Without ``times``, the hazard over the baseline's."""
        if self.times is None:
            return capped_exp(eta)
        relative, grid = capped_exp(eta if self.multi_predictor else eta[None]), self.baseline.grid
        # Both become (causes, strata, cells, draws).
        _, rate, before = (a.reshape(len(relative), -1, *a.shape[1:]) for a in self.baseline.hazards(aux))
        strata = slice(1) if self.row_strata is None else self.row_strata

        def rows(curves: Array, cell: int) -> Array:
            """(causes, rows, draws)"""
            return relative * curves[:, strata, cell]

        def accrued(cell: int, into: float) -> Array:
            """The time free of events in a cell's first stretch, or each cause's risk over it."""
            hazard = rows(rate, cell)
            free: Array = np.exp(-rows(before, cell).sum(0)) * into * exprel(-hazard.sum(0) * into)
            return free[None] if self.which == "rmst" else hazard * free

        places = list(zip(*grid.place(np.array(self.times, float)), strict=True))
        if self.which == "survival" or (self.which == "risk" and not self.multi_predictor):
            total = np.array([(rows(before, cell) + into * rows(rate, cell)).sum(0) for cell, into in places])
            return np.exp(-total) if self.which == "survival" else -np.expm1(-total)

        found, passed, so_far = {}, 0, np.zeros(1)
        for cell, into in sorted(places):
            so_far = sum((accrued(whole, grid.widths[whole]) for whole in range(passed, cell)), so_far)
            found[cell, into], passed = so_far + accrued(cell, into), cell
        result = np.stack([found[place] for place in places], axis=1)
        if self.which == "rmst":  # before the first entry there is no hazard
            result += np.minimum(np.array(self.times, float), grid.edges[0])[:, None, None]
        return result.reshape(-1, *result.shape[2:])

    @property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        notes = ["A hazard ratio above 1 means an earlier event. check() tests proportional hazards."]
        if start := self.baseline.grid.edges[0]:
            notes.append(
                f"Nobody was at risk before about {start:.4g}, so predictions are for those free of events "
                "then."
            )
        return tuple(notes)


@FAMILIES.register
class Survival(TimeToEvent, tag="family.survival"):
    name = "survival"
    choices = ("event", "censored")
    stan = stan_code("eta")

    status: Binary = field(kw_only=True)

    @classmethod
    def learn(cls, table: Table, column: str, choices: Choices) -> Family:
        if choices.censored is None:
            status = learn_status(table, choices.event)
        elif choices.event is not None:
            raise SemiregError("censored= in Surv() makes every other value an event. Leave event= out.")
        elif len(levels := learn_causes(table, choices.censored)) > 2:
            return CompetingRisks.learn(table, column, choices)
        else:
            status = learn_status(table, levels[1])
        codes = status.encode(table, status_column(table)).value
        return cls(cls._learn_baseline(table, codes, 1), status=status)

    @property
    def causes(self) -> tuple[str, ...]:
        return (self.status.event,)

    def _cause_codes(self, table: Table) -> Array:
        return self.status.encode(table, status_column(table)).value

    def describe(self, column: str) -> str:
        return f"hazard of event {self.status.event} in {column}"

    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
        (cause,) = causes = self._by_cause(response, eta, aux)
        return LogLikelihood(cause.value(), cause.by_eta(), BaselineSlopes(causes))

    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        return self._by_cause(response, eta, aux)[0].expected


@FAMILIES.register
class CompetingRisks(TimeToEvent, tag="family.competing_risks"):
    """``levels`` are the value that means censored, and then the causes."""

    name = "competing_risks"
    variant_of = Survival.name
    choices = ("censored",)
    multi_predictor = True
    stan = stan_code("eta[k]")

    levels: tuple[str, ...] = field(kw_only=True)

    @classmethod
    def learn(cls, table: Table, column: str, choices: Choices) -> Self:
        if choices.censored is None:
            raise SemiregError("for competing risks, write Surv(time, cause, censored='value').")
        levels = learn_causes(table, choices.censored)
        return cls(cls._learn_baseline(table, _codes(table, levels), len(levels) - 1), levels=levels)

    @property
    def causes(self) -> tuple[str, ...]:
        return self.levels[1:]

    @property
    def predictors(self) -> tuple[str, ...]:
        return self.causes

    def _cause_codes(self, table: Table) -> Array:
        return _codes(table, self.levels)

    def describe(self, column: str) -> str:
        return f"cause-specific hazards in {column}"

    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
        causes = self._by_cause(response, eta, aux)
        by_eta = namespace(eta).stack([cause.by_eta() for cause in causes])
        return LogLikelihood(sum(cause.value() for cause in causes), by_eta, BaselineSlopes(causes))

    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        xp, expected = namespace(eta), [cause.expected for cause in self._by_cause(response, eta, aux)]
        return xp.stack(
            [xp.stack([own * (j == k) for k in range(len(eta))]) for j, own in enumerate(expected)]
        )


def _codes(table: Table, levels: tuple[str, ...]) -> Array:
    column = status_column(table)
    return conform(column, levels_in(table, column), levels, table.index).codes
