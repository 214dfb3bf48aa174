"""The regressions of one predictor on the others, from which its missing values are drawn."""

from typing import Self

import numpy as np
from scipy.special import expit

from semireg.data.ranges import FEWEST_ROWS
from semireg.data.table import Levels, Table, Values, is_missing
from semireg.util.arrays import Array
from semireg.util.records import Record, has_shape, require

RIDGE = 0.1  # keeps a regression on collinear columns solvable
_LOGIT_SD = 2.5  # of a log odds ratio, so that perfect prediction does no harm
_CONSTANT_SD = 10.0  # of the intercept
_FEW_VALUES = 6  # a numeric column with no more, each in several rows, is drawn as categories
_MOST_STEPS, _SETTLED, _LONGEST_STEP = 50, 0.01, 2.0  # the tolerance is a squared distance in SDs


def as_numbers(values: Values) -> Array:
    """A copy, with each level as its code."""
    return np.array(values.codes if isinstance(values, Levels) else values, float)


def as_values(numbers: Array, like: Values) -> Values:
    return Levels(numbers.astype(np.intp), like.names, like.ordered) if isinstance(like, Levels) else numbers


class Regressor(Record, tag="imputation.regressor"):
    """A column as the regressions see it: standardised, or as indicators of its ``categories``.

    Those run from the commonest. Only the first few are ``common`` enough to have coefficients of their own,
    which would otherwise describe single patients.
    """

    name: str
    categories: Array
    common: int
    centre: float
    sd: float

    @classmethod
    def learn(cls, name: str, table: Table, discrete: bool) -> Self:
        values = table.observed(name)
        known = ~is_missing(values)
        x = as_numbers(values)[known]
        distinct, place = np.unique(x, return_inverse=True)
        counts = np.bincount(place, None if table.counts is None else table.counts[known])
        has_few = len(distinct) <= _FEW_VALUES and counts.min() >= FEWEST_ROWS
        if not (discrete or has_few or isinstance(values, Levels)):
            return cls(name, np.empty(0), 0, float(x.mean()), float(x.std()) or 1.0)
        common = max(int((counts >= FEWEST_ROWS).sum()), 1)
        return cls(name, distinct[np.argsort(-counts, kind="stable")], common, 0.0, 1.0)

    def validate(self) -> None:
        count = len(self.categories)
        require(has_shape(self.categories, count) and self.sd > 0, "imputations")
        require(min(count, 1) <= self.common <= count, "imputations")

    @property
    def width(self) -> int:
        return self.common - 1 if self.common else 1

    def columns(self, x: Array) -> Array:
        if self.common:
            return (x[..., None] == self.categories[1 : self.common]) * 1.0
        return (x[..., None] - self.centre) / self.sd

    def category(self, log_odds: Array, uniform: Array) -> Array:
        """One for each ``uniform``, given the log odds of the others against the first on the last axis."""
        scores = np.concatenate([np.zeros((*log_odds.shape[:-1], 1)), log_odds], axis=-1)
        mass = np.exp(scores - scores.max(-1, keepdims=True)).cumsum(-1)
        return self.categories[(mass < uniform[..., None] * mass[..., -1:]).sum(-1)]

    def log_odds(
        self, x: Array, y: Array, weights: Array, start: Array | None = None
    ) -> tuple[Array, list[Array]]:
        """Each category's coefficients against the first, (columns, categories), and their precisions.

        Each pair is fitted alone (Begg and Gray 1984). The first column of ``x`` is the constant.
        """
        found = np.zeros((x.shape[1], len(self.categories) - 1)) if start is None else start.copy()
        precisions = []
        for k, category in enumerate(self.categories[1:]):
            rows, width = (y == category) | (y == self.categories[0]), x.shape[1] if k < self.width else 1
            found[:width, k], precision = _logistic(
                x[rows, :width], y[rows] == category, weights[rows], found[:width, k]
            )
            precisions.append(precision)
        return found, precisions


def _logistic(x: Array, y: Array, weights: Array, point: Array) -> tuple[Array, Array]:
    prior = np.diag(np.append(_CONSTANT_SD, np.full(x.shape[1] - 1, _LOGIT_SD)) ** -2)
    for _ in range(_MOST_STEPS):
        risk = expit(x @ point)
        precision = (x.T * (weights * risk * (1 - risk))) @ x + prior
        score = (weights * (y - risk)) @ x - prior @ point
        step = np.linalg.solve(precision, score)
        point = point + step / max(np.abs(step).max() / _LONGEST_STEP, 1)
        if step @ score < _SETTLED:
            break
    return point, precision
