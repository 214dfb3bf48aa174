"""Ordered classes under proportional odds: ``logit P(y > k) = eta - cutpoint[k]``.

The intercept stands for minus the first cutpoint, and the auxiliary parameters are the log gaps
between cutpoints. With two classes this is the Bernoulli model.
"""

from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import logit

from semireg.data.cells import levels_in, numbers_of
from semireg.data.schema import conform
from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.families.base import Family, Score, expit, logistic, logistic_slope, refuse_event
from semireg.util.arrays import Array, Tensor, namespace

MAX_CLASSES = 50


class Ordinal(Family, tag="family.ordinal"):
    name: ClassVar[str] = "ordinal"
    link: ClassVar[str] = "logit"
    ratio: ClassVar[str | None] = "odds_ratio"

    levels: tuple[str, ...]
    numeric: bool

    @classmethod
    def learn(cls, table: Table, column: str, event: Any) -> Self:
        refuse_event(cls.name, event)
        levels = levels_in(table, column)
        numeric = not np.isnan(values := numbers_of(levels.names)).any()
        rising = (numeric and (np.diff(values) > 0).all()) or levels.names == ("False", "True")
        if not 2 <= len(levels.names) <= MAX_CLASSES:
            raise SemiregError(
                f"family='ordinal' needs 2 to {MAX_CLASSES} classes, but the outcome {column!r} has "
                f"{len(levels.names)}: {levels.tally()}. For a measurement, pass family='gaussian'."
            )
        if not (levels.ordered or rising):
            raise SemiregError(
                f"the classes of the outcome {column!r} have no order: {levels.tally()}. List them from "
                "lowest to highest in pd.Categorical(values, categories=[...], ordered=True)."
            )
        return cls(levels.names, numeric)

    @property
    def n_aux(self) -> int:
        return len(self.levels) - 2

    @property
    def classes(self) -> int:
        return len(self.levels)

    @property
    def labels(self) -> list[Any]:
        """The classes as the user wrote them, to head columns of probabilities."""
        if not self.numeric:
            return list(self.levels)
        return [int(value) if value.is_integer() else value for value in numbers_of(self.levels).tolist()]

    def encode(self, table: Table, column: str) -> Array:
        return conform(column, levels_in(table, column), self.levels, table.index).codes.astype(float)

    def _edges(self, y: Tensor, aux: Tensor) -> tuple[Tensor, Tensor]:
        """The cutpoints below and above each row's class; an end class has its one cutpoint twice."""
        xp = namespace(y)
        lower = upper = 0 * y
        for k, gap in enumerate(xp.exp(aux), start=1):
            lower, upper = lower + (y > k) * gap, upper + (y >= k) * gap
        return lower, upper

    def score(self, y: Tensor, eta: Tensor, aux: Tensor) -> Score:
        # P(y) = sigmoid(eta - lower) * sigmoid(upper - eta) * (1 - exp(-gap)), with no cancellation.
        xp = namespace(eta)
        lower, upper = self._edges(y, aux)
        has_lower, has_upper = y > 0, y < len(self.levels) - 1
        loss_low, push_up = logistic(lower - eta)
        loss_high, push_down = logistic(eta - upper)
        push_up, push_down = push_up * has_lower, push_down * has_upper
        value = -loss_low * has_lower - loss_high * has_upper
        by_gap = []
        for k, gap in enumerate(xp.exp(aux), start=1):
            inside = -xp.expm1(-gap)
            value = value + (y == k) * xp.log(inside)
            by_gap.append(
                gap * ((y >= k) * push_down - (y > k) * push_up + (y == k) * (xp.exp(-gap) / inside))
            )
        return Score(value, push_up - push_down, tuple(by_gap))

    def curvature(self, y: Tensor, eta: Tensor, aux: Tensor) -> Tensor:
        lower, upper = self._edges(y, aux)
        return (y > 0) * logistic_slope(eta - lower) + (y < len(self.levels) - 1) * logistic_slope(
            eta - upper
        )

    def inverse_link(self, eta: Array) -> Array:
        return expit(eta)

    def _observed_cutpoints(self, y: Array) -> Array:
        counts = np.bincount(y.astype(int), minlength=len(self.levels)) + 0.5
        return logit(counts.cumsum()[:-1] / counts.sum())

    def level(self, y: Array, offset: Array) -> float:
        return float(-self._observed_cutpoints(y)[0] - offset.mean())

    def start(self, y: Array, offset: Array) -> Array:
        return np.log(np.diff(self._observed_cutpoints(y)))

    def scales(self, aux: Array, intercept: Array) -> dict[str, Array]:
        cuts = _cutpoints(aux) - intercept
        return {f"{a}/{b}": cut for a, b, cut in zip(self.levels, self.levels[1:], cuts, strict=False)}

    def _conditional_mean(self, eta: Array, aux: Array) -> Array:
        """Each class's probability: (classes, rows, draws)."""
        above = expit(eta - _cutpoints(aux)[:, None])
        return -np.diff(above, axis=0, prepend=1.0, append=0.0)

    def describe(self, column: str) -> str:
        return f"a higher {column}: {' < '.join(self.levels)}"


def _cutpoints(aux: Array) -> Array:
    return np.vstack([np.zeros(aux.shape[1]), np.exp(aux).cumsum(0)])
