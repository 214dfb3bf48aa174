"""Classes without an order: a log odds for each class against one other."""

from collections.abc import Hashable
from functools import cached_property
from typing import Self

import numpy as np

from semireg.data.cells import levels_in
from semireg.data.checks import refuse_case_variants
from semireg.data.labels import as_written, label
from semireg.data.markers import refuse_markers
from semireg.data.matching import conform
from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.families.base import FAMILIES, Choices, Family, LogLikelihood, StanCode
from semireg.families.binary import named_event
from semireg.families.links import LOGIT, capped_exp
from semireg.families.ordinal import MAX_CLASSES
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor, namespace
from semireg.util.records import require

_RANK = "_rank"  # in a response: the place of each row's class in ``ranked``


@FAMILIES.register
class Multinomial(Family, tag="family.multinomial"):
    """The response's value numbers the ``levels``. ``ranked`` has them from the commonest down.

    The model is fitted against the commonest class, and only reported against the ``reference``. So no
    probability and no default prior depends on the reference, or on the order of the levels.
    """

    name = "multinomial"
    link = LOGIT
    calibration_link = None
    ratio = "odds_ratio"
    choices = ("reference",)
    multi_predictor = True
    predicts_mean = False
    metrics = ("log_score", "auc", "brier", "accuracy")
    class_metrics = ("auc", "calibration_slope", "observed_expected")
    stan = StanCode(
        """
        vector[rows(weights)] total = rep_vector(1, rows(weights));
        for (k in 1:size(eta)) {
          total += exp(eta[k]);
          target += dot_product(segment(observed, (k - 1) * rows(weights) + 1, rows(weights)), eta[k]);
        }
        target += -dot_product(weights, log(total));
        """,
        vectors=("observed",),
    )

    levels: tuple[str, ...]
    ranked: tuple[str, ...]
    reference: str

    @classmethod
    def learn(cls, table: Table, column: str, choices: Choices) -> Self:
        levels = levels_in(table, column)
        refuse_markers(column, levels, table.index, "rename it")
        refuse_case_variants(column, levels.names, "rename them")
        if not 2 <= len(levels.names) <= MAX_CLASSES:
            raise SemiregError(
                f"family='multinomial' needs 2 to {MAX_CLASSES} classes, but the outcome {column!r} has "
                f"{len(levels.names)}: {levels.tally()}."
            )
        given = choices.reference
        reference = levels.names[0] if given is None else named_event(label(given), levels.names)
        if reference is None:
            raise SemiregError(f"reference={given!r} is no class of {column!r}, which has {levels.tally()}.")
        sizes = np.bincount(levels.codes, table.weights)
        ranked = tuple(name for _, name in sorted(zip(-sizes, levels.names, strict=True)))
        return cls(levels.names, ranked, reference)

    def validate(self) -> None:
        require(2 <= len(set(self.levels)) == len(self.levels) <= MAX_CLASSES, "classes")
        require(sorted(self.ranked) == sorted(self.levels) and self.reference in self.levels, "classes")

    def encode(self, table: Table, column: str) -> Response:
        codes = conform(column, levels_in(table, column), self.levels, table.index).codes
        return Response.of(codes.astype(float), **{_RANK: self._ranks[codes]})

    @cached_property
    def _ranks(self) -> Array:
        return np.array([self.ranked.index(name) for name in self.levels])

    def describe(self, column: str) -> str:
        return f"each class of {column} against {self.reference}"

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.levels

    @cached_property
    def prediction_labels(self) -> list[Hashable]:
        return as_written(self.levels)

    def outcome_keys(self, response: Response) -> list[Array]:
        """Not the value, so that the order of the classes does not even change the rounding."""
        return [response.arrays[_RANK]]

    def informative_rows(self, response: Response) -> Array:
        return response.arrays[_RANK] > 0

    @property
    def predictors(self) -> tuple[str, ...]:
        return tuple(f"{name} vs {self.ranked[0]}" for name in self.ranked[1:])

    @property
    def parts(self) -> list[Hashable]:
        named = zip(self.levels, self.prediction_labels, strict=True)
        return [shown for name, shown in named if name != self.reference]

    @cached_property
    def to_parts(self) -> Array:
        each, reference = np.eye(len(self.levels))[self._ranks, 1:], self.levels.index(self.reference)
        return np.delete(each - each[reference], reference, axis=0)

    @property
    def prior_correlation(self) -> float:
        """It gives every pair of classes the same prior on their odds ratio."""
        return 0.5

    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
        xp, odds, rank = namespace(eta), capped_exp(eta), response.arrays[_RANK]
        observed, total = xp.stack([rank == k + 1 for k in range(len(eta))]), 1 + odds.sum(0)
        odds /= total
        return LogLikelihood((observed * eta).sum(0) - xp.log(total), observed * 1.0 - odds)

    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        odds = capped_exp(eta)
        risks = odds / (1 + odds.sum(0))
        result = -risks[:, None] * risks
        for k, risk in enumerate(risks):
            result[k, k] += risk
        return result

    def own_curvature(self, response: Response, eta: Tensor, aux: Tensor, k: int) -> Tensor:
        odds = capped_exp(eta)
        risk = odds[k] / (1 + odds.sum(0))
        return risk * (1 - risk)

    def stan_data(self, response: Response) -> dict[str, Array]:
        observed = response.arrays[_RANK] == np.arange(1, len(self.levels))[:, None]
        return {"observed": (observed * response.weights).ravel()}

    def null_intercepts(self, response: Response, offset: Array) -> Array:
        sizes = np.bincount(response.arrays[_RANK], response.weights, len(self.levels)).clip(1e-300)
        return np.log(sizes[1:] / sizes[0]) - offset @ response.weights / response.count

    def conditional_mean(self, eta: Array, aux: Array) -> Array:
        """Each class's probability: (classes, rows, draws)."""
        odds = np.concatenate([np.ones_like(eta[:1]), capped_exp(eta)])
        return (odds / odds.sum(0))[self._ranks]

    def expected_value(self, prediction: Array) -> Array:
        return prediction @ np.arange(len(self.levels))
