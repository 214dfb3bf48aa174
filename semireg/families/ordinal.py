"""Ordered classes under proportional odds: ``logit P(y > k) = eta - cutpoint[k]``.

The intercept stands for minus the first cutpoint, and the auxiliary parameters are the log gaps
between cutpoints. With two classes this is the Bernoulli model.
"""

from collections.abc import Hashable
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import logit

from semireg.data.cells import levels_in
from semireg.data.labels import as_written, folded, numbers_of
from semireg.data.markers import refuse_markers, refuse_missing_codes, refuse_unranked
from semireg.data.matching import conform
from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.families.base import FAMILIES, Choices, Family, LogLikelihood, StanCode
from semireg.families.links import LOGIT, expit, logistic_density, softplus_and_slope
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor, namespace
from semireg.util.records import require

MAX_CLASSES = 50

_STAN = StanCode(
    """
    vector[rows(aux) + 1] cuts = append_row(0, cumulative_sum(exp(aux)));
    target += dot_product(inside, log1m_exp(-exp(aux))) - dot_product(has_below, log1p_exp(cuts[below] - eta))
              - dot_product(has_above, log1p_exp(eta - cuts[above]));
    """,
    vectors=("has_below", "has_above", "inside"),
    indices=("below", "above"),
)


@FAMILIES.register
class Ordinal(Family, tag="family.ordinal"):
    """The response's value numbers the ``levels`` from 0. They are ``numeric`` if each spells a number."""

    name = "ordinal"
    link = LOGIT
    calibration_link = None
    ratio = "odds_ratio"
    intercept_absorbed_by = "cutpoints"
    metrics = ("log_score", "concordance", "ranked_probability_score")
    assumptions = ("proportional_odds",)
    notes = ("A positive coefficient means a higher class.",)
    stan = _STAN

    levels: tuple[str, ...]
    numeric: bool

    @classmethod
    def learn(cls, table: Table, column: str, choices: Choices) -> Self:
        levels = levels_in(table, column)
        refuse_markers(column, levels, table.index, "rename it")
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
        if levels.ordered:
            refuse_unranked(f"the outcome {column!r}", levels.names)
        elif numeric:
            refuse_missing_codes(f"the outcome {column!r}", levels.names)
        if tuple(map(folded, levels.names)) in (("yes", "no"), ("true", "false")):
            raise SemiregError(
                f"the outcome {column!r} ranks {levels.names[1]!r} above {levels.names[0]!r}, which "
                "would invert every odds ratio. Pass family='bernoulli'."
            )
        return cls(levels.names, numeric)

    @property
    def n_aux(self) -> int:
        return len(self.levels) - 2

    def validate(self) -> None:
        require(2 <= len(set(self.levels)) == len(self.levels) <= MAX_CLASSES, "classes")

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.levels

    @cached_property
    def prediction_labels(self) -> list[Hashable]:
        return as_written(self.levels) if self.numeric else list(self.levels)

    def encode(self, table: Table, column: str) -> Response:
        return Response.of(
            conform(column, levels_in(table, column), self.levels, table.index).codes.astype(float)
        )

    def _edges(self, y: Tensor, aux: Tensor) -> tuple[Tensor, Tensor]:
        """The cutpoints below and above each row's class; an end class has its one cutpoint twice."""
        xp = namespace(y)
        lower = upper = xp.zeros_like(y)
        for k, gap in enumerate(xp.exp(aux), start=1):
            lower, upper = lower + (y > k) * gap, upper + (y >= k) * gap
        return lower, upper

    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
        # P(y) = sigmoid(eta - lower) * sigmoid(upper - eta) * (1 - exp(-gap)), with no cancellation.
        xp, y = namespace(eta), response.value
        lower, upper = self._edges(y, aux)
        has_lower, has_upper = y > 0, y < len(self.levels) - 1
        loss_low, slope_low = softplus_and_slope(lower - eta)
        loss_high, slope_high = softplus_and_slope(eta - upper)
        slope_low, slope_high = slope_low * has_lower, slope_high * has_upper
        value = -loss_low * has_lower - loss_high * has_upper
        by_gap = []
        for k, gap in enumerate(xp.exp(aux), start=1):
            inside = -xp.expm1(-gap)
            value = value + (y == k) * xp.log(inside)
            by_gap.append(
                gap * ((y >= k) * slope_high - (y > k) * slope_low + (y == k) * (xp.exp(-gap) / inside))
            )
        return LogLikelihood(value, slope_low - slope_high, tuple(by_gap))

    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        y = response.value
        lower, upper = self._edges(y, aux)
        has_lower, has_upper = y > 0, y < len(self.levels) - 1
        return has_lower * logistic_density(eta - lower) + has_upper * logistic_density(eta - upper)

    def stan_data(self, response: Response) -> dict[str, Array]:
        """The cutpoint on each side of a row, the weight that it has, and the inner classes' sizes."""
        level, weights = response.value.astype(int), response.weights
        return {
            "below": level.clip(min=1),
            "above": level.clip(max=self.n_aux) + 1,
            "has_below": weights * (level > 0),
            "has_above": weights * (level <= self.n_aux),
            "inside": np.bincount(level, weights, len(self.levels))[1:-1],
        }

    def _observed_cutpoints(self, response: Response) -> Array:
        counts = np.bincount(response.value.astype(int), response.weights, len(self.levels)) + 0.5
        return logit(counts.cumsum()[:-1] / counts.sum())

    def null_intercept(self, response: Response, offset: Array) -> float:
        return float(-self._observed_cutpoints(response)[0] - response.average(offset))

    @property
    def aux_prior_power(self) -> float:
        """For narrow gaps this is a Dirichlet prior on the classes, worth one row in all.

        With a power of 0, each gap would add a row's worth of width, and stretch the coefficients with it.
        """
        return 1 / len(self.levels) - 1

    def aux_start(self, response: Response, offset: Array) -> Array:
        return np.log(np.diff(self._observed_cutpoints(response)))

    def scales(self, aux: Array, intercept: Array) -> dict[str, Array]:
        cuts = _cutpoints(aux) - intercept
        return {f"{a}/{b}": cut for a, b, cut in zip(self.levels, self.levels[1:], cuts, strict=False)}

    def conditional_mean(self, eta: Array, aux: Array) -> Array:
        """Each class's probability: (classes, rows, draws)."""
        above = expit(eta - _cutpoints(aux)[:, None])
        return -np.diff(above, axis=0, prepend=1.0, append=0.0)

    def expected_value(self, prediction: Array) -> Array:
        return prediction @ np.arange(len(self.levels))

    def describe(self, column: str) -> str:
        return f"a higher {column}: {' < '.join(self.levels)}"


def _cutpoints(aux: Array) -> Array:
    return np.vstack([np.zeros(aux.shape[1]), np.exp(aux).cumsum(0)])
