"""Who is at risk at each event: what Kaplan-Meier, Cox's scores and censoring weights are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from semireg.families.hazard_likelihood import STRATUM
from semireg.families.response import Response
from semireg.util.arrays import Array, summing


@dataclass(frozen=True)
class RiskSets:
    """There is a step for each distinct time in each stratum, in order. Row i is at risk from step
    ``first[i]`` to step ``last[i]``, at which it leaves.
    """

    times: Array
    first: Array
    last: Array

    @classmethod
    def of(cls, response: Response, stratified: bool = True) -> RiskSets:
        arrays = response.arrays
        times, place = np.unique(arrays["exit"], return_inverse=True)
        after_entry = np.searchsorted(times, arrays["entry"], "right") if "entry" in arrays else 0
        origin = arrays[STRATUM] * len(times) if stratified else np.zeros_like(place)
        steps, last = np.unique(origin + place, return_inverse=True)
        return cls(times[steps % len(times)], np.searchsorted(steps, origin + after_entry), last)

    def leaving(self, values: Array) -> Array:
        """The sum over the rows that leave at each step. ``values`` is (rows,) or (rows, columns)."""
        return self._sums(self.last, values)

    def at_risk(self, values: Array) -> Array:
        """The sum over the rows at risk at each step."""
        entering = self._sums(self.first, values)
        return (self.leaving(values) - entering)[::-1].cumsum(0)[::-1] + entering

    def while_at_risk(self, values: Array) -> Array:
        """For each row, the sum of the steps' ``values`` over its time at risk."""
        running = values.cumsum(0)
        return running[self.last] - running[self.first] + values[self.first]

    def _sums(self, steps: Array, values: Array) -> Array:
        return summing(steps, len(self.times)) @ values

    def incidence(self, cause: Array, weights: Array, causes: int) -> Array:
        """Each cause's risk by each step, (causes, steps): Aalen-Johansen's, or one minus Kaplan-Meier."""
        at_risk = self.at_risk(weights).clip(1e-300)
        hazards = np.array([self.leaving(weights * (cause == k)) for k in range(1, causes + 1)]) / at_risk
        free = np.append(1, np.cumprod(1 - hazards.sum(0))[:-1])
        return (free * hazards).cumsum(1)


@dataclass(frozen=True)
class CoxScores:
    """The derivatives of the partial likelihood at the linear predictor ``eta``.

    Tied events count as partly gone from their own risk set, by the mean of Efron's fractions.
    """

    sets: RiskSets
    is_event: Array
    weights: Array
    eta: Array

    @cached_property
    def _relative(self) -> Array:
        return np.exp(self.eta - self.eta.max())

    @cached_property
    def _gone(self) -> Array:
        """That fraction, for each row."""
        ties = self.sets.leaving(self.is_event * 1.0)[self.sets.last]
        return self.is_event * (ties - 1) / (2 * ties.clip(1))

    def _at_risk(self, x: Array) -> Array:
        values = (self.weights * self._relative)[:, None] * x
        return self.sets.at_risk(values) - self.sets.leaving(values * self._gone[:, None])

    @cached_property
    def _events(self) -> Array:
        return self.sets.leaving(self.weights * self.is_event)[:, None]

    @cached_property
    def _total(self) -> Array:
        """Of the relative hazards at each step that has an event, (steps, 1)."""
        return np.where(self._events > 0, self._at_risk(np.ones((len(self.eta), 1))).clip(1e-300), 1.0)

    def _expected(self, by_step: Array) -> Array:
        """For each row, the sum of ``by_step`` times its hazard."""
        values = by_step * self._events / self._total
        return self._relative[:, None] * (
            self.sets.while_at_risk(values) - self._gone[:, None] * values[self.sets.last]
        )

    def residuals(self, x: Array, timing: Array | None = None) -> Array:
        """Each row's part in the score for the columns ``x``, times ``timing`` at each step."""
        g = np.ones_like(self._events) if timing is None else timing[:, None]
        means, last = self._at_risk(x) / self._total, self.sets.last
        own = self.is_event[:, None] * g[last] * (x - means[last])
        return self.weights[:, None] * (own - x * self._expected(g) + self._expected(g * means))

    def information(self, x: Array, timing: Array | None = None) -> Array:
        g = np.ones_like(self._events) if timing is None else timing[:, None]
        means = self._at_risk(x) / self._total
        return x.T @ (x * self.weights[:, None] * self._expected(g)) - means.T @ (means * g * self._events)


def within_joint_strata(responses: Sequence[Response]) -> list[Response] | None:
    """Several models' responses on the same rows, each with the strata of all. None if those are alike."""
    each = [response.arrays[STRATUM] for response in responses if STRATUM in response.arrays]
    if all(np.array_equal(own, each[0]) for own in each):
        return None
    joint = np.unique(np.column_stack(each), axis=0, return_inverse=True)[1]
    return [Response(response.arrays | {STRATUM: joint}, response.weights) for response in responses]
