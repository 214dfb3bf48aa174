"""Scores of survival predictions, which allow for censoring. Each takes the rows' weights itself."""

from dataclasses import replace
from functools import partial

import numpy as np

from semireg.errors import SemiregError
from semireg.evaluation.held_out import HeldOut, binary_rows
from semireg.evaluation.metric import Kind, Metric
from semireg.evaluation.ranks import outranked, tied_ranks, with_ties_restored
from semireg.families.response import Response
from semireg.families.risk_sets import CoxScores, RiskSets
from semireg.families.survival import TimeToEvent
from semireg.util.arrays import Array

_MOST_STEPS, _SETTLED, _LONGEST_STEP = 50, 1e-9, 1.0  # of Newton's method, per SD of the score
_SINGULAR = 1e-7


def censored_metrics(rows: HeldOut, family: TimeToEvent) -> dict[str, Metric]:
    """With competing risks, each score is there for each cause."""
    response, found = rows.response, dict[str, Metric]()
    sets, horizon = RiskSets.of(response), Horizon(response, family.times[0]) if family.times else None
    assert rows.scores is not None
    for k, cause in enumerate(family.causes):
        is_event = response.value == k + 1
        own = {
            "concordance": with_ties_restored(
                partial(_concordance, sets, is_event, response.weights), rows.scores[:, k], rows.patterns
            ),
            "calibration_slope": _calibration_slope(sets, is_event, response.weights, rows.scores[:, k]),
        }
        own |= horizon.metrics(k + 1, rows.mean[:, k], rows.patterns) if horizon else {}
        found |= {f"{name}[{cause}]" if family.multi_predictor else name: one for name, one in own.items()}
    return found


def as_binary(rows: HeldOut, groups: Array | None, what: str) -> tuple[HeldOut, Array | None]:
    """Survival predictions as those of a binary outcome, on the rows where it is known. Others stay."""
    family = rows.family
    if not isinstance(family, TimeToEvent):
        return rows, groups
    if not family.times or family.multi_predictor:
        raise SemiregError(f"{what} for family={family.name!r} needs one cause, and horizon=.")
    horizon = Horizon(rows.response, family.times[0])
    known, y = horizon.weights > 0, horizon.early & (rows.y == 1)
    found = replace(
        binary_rows(y, rows.mean[:, 0], horizon.weights), sampled=True, instability=rows.instability
    )
    return found[known], None if groups is None else groups[known]


def _concordance(sets: RiskSets, is_event: Array, weights: Array, score: Array) -> Metric:
    """Harrell's: how often the one with the event has the higher score, among those still at risk."""
    ranks, size = tied_ranks(score), len(score)
    # A row is compared with the events at steps from ``first`` to just before ``until``.
    first, until, events = sets.first, sets.last + ~is_event, np.flatnonzero(is_event)
    ends, both = np.append(until, first), np.tile(ranks, 2)
    pairs, agreeing = np.zeros((2, size))
    pairs[events], agreeing[events] = outranked(
        ends, both, np.append(weights, -weights), sets.last[events], ranks[events]
    )
    total = weights @ pairs
    estimate = weights @ agreeing / total
    later, lower = (
        part[size:] - part[:size]
        for part in outranked(sets.last[events], ranks[events], weights[events], ends - 1, both)
    )
    influence = weights * (agreeing + later - lower - estimate * (pairs + later)) / total
    return Metric.linearised(estimate, influence, Kind.PROBABILITY)


def _calibration_slope(sets: RiskSets, is_event: Array, weights: Array, score: Array) -> Metric:
    """The score's coefficient in a Cox model."""
    if is_event.any() and tied_ranks(score).any():
        x, slope = ((score - score.mean()) / score.std())[:, None], 0.0
        for _ in range(_MOST_STEPS):
            cox = CoxScores(sets, is_event, weights, slope * x[:, 0])
            if not (information := cox.information(x)[0, 0]) > _SINGULAR:
                break
            influence = cox.residuals(x)[:, 0] / information
            if abs(step := influence.sum()) < _SETTLED:
                return Metric.linearised(slope / score.std(), influence / score.std())
            slope += np.clip(step, -_LONGEST_STEP, _LONGEST_STEP)
    return Metric.linearised(np.nan, np.full(len(score), np.nan))


class Horizon:
    """Outcomes by one time. A row whose outcome is known has ``weights`` for those censored before it."""

    def __init__(self, response: Response, time: float) -> None:
        exits, self.base = response.arrays["exit"], response.weights
        if "entry" in response.arrays and response.arrays["entry"].any():
            raise SemiregError(
                "scores at a horizon need each patient followed from time 0 in one row, and these rows enter "
                "later. Leave horizon= out, or score rows that start at 0."
            )
        if time > exits.max():
            raise SemiregError(
                f"horizon={time:g} is past the end of follow-up in the rows scored, {exits.max():g}."
            )
        self.cause, self.sets = response.value, RiskSets.of(response, stratified=False)
        self.early = (self.cause > 0) & (exits <= time)
        self.lost = (self.cause == 0) & (exits < time)
        # Events come before censoring at the same time.
        self.exposed = (self.sets.at_risk(self.base) - self.sets.leaving(self.base * self.early)).clip(1e-300)
        self.hazard = self.sets.leaving(self.base * self.lost) / self.exposed
        still_followed = np.append(1, np.cumprod(1 - self.hazard))[self.sets.last]
        self.weights = self.base * ~self.lost / still_followed

    def metrics(self, cause: int, risk: Array, patterns: Array | None) -> dict[str, Metric]:
        y, total = self.early & (self.cause == cause), self.base.sum()
        brier, observed = self._mean((y - risk) ** 2), self._mean(y * 1.0)
        expected = self.base @ risk / total
        ratio = observed[0] / expected
        return {
            "auc": with_ties_restored(partial(self._auc, y), risk, patterns),
            "brier": Metric.linearised(*brier, Kind.POSITIVE),
            "observed_expected": Metric.linearised(
                ratio, (observed[1] - ratio * self.base * (risk - expected) / total) / expected, Kind.POSITIVE
            ),
        }

    def _mean(self, values: Array) -> tuple[float, Array]:
        shares = self.weights / self.weights.sum()
        estimate = float(shares @ values)
        return estimate, self._with_censoring(shares * (values - estimate))

    def _auc(self, y: Array, risk: Array) -> Metric:
        ranks = tied_ranks(risk)
        cases, controls = (self.weights * side / (self.weights @ side) for side in (y, ~y))
        by_rank = [np.bincount(ranks, side) for side in (controls, cases)]
        controls_below, cases_below = ((mass.cumsum() - mass / 2)[ranks] for mass in by_rank)
        estimate = float(cases @ controls_below)
        influence = cases * (controls_below - estimate) + controls * (1 - cases_below - estimate)
        return Metric.linearised(estimate, self._with_censoring(influence), Kind.PROBABILITY)

    def _with_censoring(self, influence: Array) -> Array:
        """Add what each row does to the others' weights, through the censoring curve."""
        sets = self.sets
        passed_on = (sets.at_risk(influence) - sets.leaving(influence)) / self.exposed
        expected = (
            sets.while_at_risk(passed_on * self.hazard) - self.early * (passed_on * self.hazard)[sets.last]
        )
        return influence + self.base * (self.lost * passed_on[sets.last] - expected)
