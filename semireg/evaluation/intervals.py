"""Intervals of scores and of their differences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from semireg.evaluation.metric import Kind, Metric
from semireg.util.arrays import Array

type Limits = tuple[float, float]

# An AUC is near enough to normal once the rarer outcome's count, times min(AUC, 1 - AUC), reaches this.
_ENOUGH_MISRANKED = 20
# The variance that unseen hard cases would add, as a share of the most that they could. Set by simulation.
_HARD_CASES = 0.28
# Theory gives 1. But a sample that scores well by chance also looks stable, and the folds' fits have fewer
# rows than the fit that they stand for. Set by simulation.
_PER_INSTABILITY = 2.0
# Two seeds of one fit differ by rounding and Monte Carlo error, which a paired test would find however small.
# So a difference's standard error is at least this share of the score's own.
_NUMERICAL = 0.01
_HALVINGS = 30  # of the range in which a limit is sought
_BOUNDS = {
    Kind.AT_MOST_ONE: (-np.inf, 1.0),
    **dict.fromkeys((Kind.SHARE, Kind.CONCORDANCE, Kind.PROBABILITY), (0.0, 1.0)),
}


class Variance(NamedTuple):
    """An estimate of a variance, with its degrees of freedom."""

    value: float
    df: float


def satterthwaite(parts: Sequence[Variance]) -> Variance:
    """The sum of independent estimates."""
    total = sum(part.value for part in parts)
    spread = sum(part.value**2 / part.df for part in parts if part.value > 0)
    return Variance(total, total**2 / spread if spread > 0 else np.inf)


def inflation(instability: float) -> float:
    """A cross-validated score's variance, over that of a test set of the same size."""
    return 1 + _PER_INSTABILITY * instability


@dataclass(frozen=True)
class Sampling:
    """How the rows with outcomes ``y`` came about: in ``groups``, and cross-validated if ``instability``.

    A method's ``replicates`` are from resampling the groups, and None if there are none.
    """

    y: Array
    groups: Array | None
    alpha: float
    instability: float

    @property
    def _inflation(self) -> float:
        return inflation(self.instability)

    @property
    def _z(self) -> float:
        """The number of standard errors that reach a limit."""
        return ndtri(1 - self.alpha / 2) * np.sqrt(self._inflation)

    def interval(self, metric: Metric, replicates: Array | None) -> Limits:
        estimate = metric.estimate
        if metric.kind is Kind.CONCORDANCE and self._few_misranked(estimate):
            return self._concordance(metric)
        # Every replicate would repeat a share of 0 or 1, so each group then counts once.
        if metric.kind is Kind.SHARE and (replicates is None or estimate in (0, 1)):
            return wilson(estimate, self._count(metric.parts[1] > 0), self._z)
        if replicates is None:
            margin = self._z * (np.linalg.norm(metric.influence) if metric.se is None else metric.se)
            reach = np.array([-margin, margin]) / (estimate if metric.kind is Kind.POSITIVE else 1)
        elif metric.kind is Kind.POSITIVE:
            reach = self._stretch * np.log(self._percentiles(replicates) / estimate)
        else:
            reach = self._stretch * (self._percentiles(replicates) - estimate)
        found = estimate * np.exp(reach) if metric.kind is Kind.POSITIVE else estimate + reach
        lower, upper = found.clip(*_BOUNDS.get(metric.kind, (-np.inf, np.inf)))
        return lower, upper

    def difference(
        self, metric: Metric, base: Metric, replicates: Array | None, training: Sequence[Variance]
    ) -> tuple[float, float, float, float]:
        """The paired difference, its limits and its p-value. ``training`` adds the chance in training."""
        estimate, least = metric.estimate - base.estimate, np.sum((_NUMERICAL * base.influence) ** 2)
        if replicates is None:
            sampling = np.sum((metric.influence - base.influence) ** 2) * self._inflation
        else:
            stretched = estimate + self._stretch * (replicates[np.isfinite(replicates)] - estimate)
            if not len(stretched):
                return estimate, np.nan, np.nan, np.nan
            if not training and not stretched.var() < least:
                lower, upper = self._percentiles(stretched)
                tail = min((stretched <= 0).sum(), (stretched >= 0).sum())
                return estimate, lower, upper, min(2 * (tail + 1) / (len(stretched) + 1), 1)
            sampling = stretched.var()
        variance, df = satterthwaite([Variance(np.maximum(sampling, least), np.inf), *training])
        se = np.sqrt(variance)
        margin = stdtrit(df, 1 - self.alpha / 2) * se
        p_value = 1.0 if estimate == 0 else 2 * stdtr(df, -abs(estimate) / se)
        return estimate, estimate - margin, estimate + margin, p_value

    @property
    def _stretch(self) -> float:
        """What widens a bootstrap's spread to that of a t interval on the groups, cross-validated or not."""
        count, probability = self._count(np.ones(len(self.y), bool)), 1 - self.alpha / 2
        widening = stdtrit(count - 1, probability) / ndtri(probability)
        return widening * np.sqrt(count / (count - 1) * self._inflation)

    def _percentiles(self, replicates: Array) -> Array:
        """A replicate can lack events, and then has no AUC."""
        defined = replicates[np.isfinite(replicates)]
        return (
            np.quantile(defined, [self.alpha / 2, 1 - self.alpha / 2]) if len(defined) else np.full(2, np.nan)
        )

    def _count(self, rows: Array) -> int:
        """The number of groups, or else of rows, among those marked."""
        return int(np.count_nonzero(rows if self.groups is None else np.bincount(self.groups[rows])))

    @property
    def _commonest(self) -> Array:
        """Marks the rows of the commonest class."""
        return self.y == np.bincount(self.y.astype(np.intp)).argmax()

    def _few_misranked(self, concordance: float) -> bool:
        rarer = min(self._count(self._commonest), self._count(~self._commonest))
        return rarer * min(concordance, 1 - concordance) < _ENOUGH_MISRANKED

    def _concordance(self, metric: Metric) -> Limits:
        """A score interval around DeLong's variance, which is summed by group and has Satterthwaite's df.

        A sample that lacks its hard cases has both a high estimate and a small variance. So a value nearer
        to 1/2 is tested with the variance that such cases would add, and a farther one as Wilson's is.
        """
        estimate, sides = metric.estimate, (self._commonest, ~self._commonest)
        units = np.arange(len(self.y)) if self.groups is None else self.groups
        totals, parts = np.zeros(units.max() + 1), []
        for side in sides:
            count, rows = max(self._count(side), 2), max(side.sum(), 2)
            # The influences have Bessel's correction for the rows, and need that for the groups.
            own = np.bincount(units, metric.influence * side) * np.sqrt((1 - 1 / rows) / (1 - 1 / count))
            totals += own
            parts.append(Variance(own @ own, count - 1))
        t, z = stdtrit(satterthwaite(parts).df, 1 - self.alpha / 2), ndtri(1 - self.alpha / 2)
        observed, per_unit = totals @ totals, sum(1 / (part.df + 1) for part in parts)

        if np.isnan(observed):  # one event shows no variance
            return np.nan, np.nan

        def is_plausible(value: float) -> bool:
            spread, own = value * (1 - value), estimate * (1 - estimate)
            if spread < own:
                margin = t**2 * observed * spread / own
            else:
                margin = t**2 * observed + z**2 * _HARD_CASES * (spread - own) * per_unit
            return bool((value - estimate) ** 2 < margin * self._inflation)

        return _last(is_plausible, estimate, 0.0), _last(is_plausible, estimate, 1.0)


def _last(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """The last value that ``holds``, on the way from ``inside`` to ``outside``."""
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside


def wilson(share: float, count: float, z: float) -> Limits:
    pseudo_share = np.divide(z**2, count)
    centre = share + pseudo_share / 2
    margin = np.sqrt(pseudo_share * share * (1 - share) + pseudo_share**2 / 4)
    lower, upper = (centre - margin) / (1 + pseudo_share), (centre + margin) / (1 + pseudo_share)
    return np.clip(lower, 0, share), np.clip(upper, share, 1)
