"""``cbind(cases, controls)``: events among several trials a row, with the logit link."""

from typing import Self

import numpy as np
from scipy.special import gammaln

from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.families.base import FAMILIES, Choices, Family, LogLikelihood, StanCode
from semireg.families.binary import Binary
from semireg.families.counts import read_counts
from semireg.families.links import LOGIT, logistic_density, softplus_and_slope
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor


@FAMILIES.register
class Binomial(Family, tag="family.binomial"):
    """The response's value is the share of a row's trials that are events, and its weight their number.

    ``log_choose`` is the log of the binomial coefficient, for each trial.
    """

    name = "binomial"
    link = calibration_link = LOGIT
    ratio = "odds_ratio"
    outcome_function = "cbind"
    predicts_risk = True
    assumptions = ("dispersion",)
    metrics = Binary.metrics
    stan = StanCode(
        "target += dot_product(weights, value .* eta - log1p_exp(eta) + log_choose);", ("value", "log_choose")
    )

    @classmethod
    def learn(cls, table: Table, column: str, choices: Choices) -> Self:
        for name in table.columns:
            if not _counts(table, name).any():
                raise SemiregError(
                    f"{name!r} in {column} is zero in every row used. Both outcomes are needed."
                )
        return cls()

    def encode(self, table: Table, column: str) -> Response:
        cases, controls = (_counts(table, name) for name in table.columns)
        trials = cases + controls
        log_choose = gammaln(trials + 1) - gammaln(cases + 1) - gammaln(controls + 1)
        return Response.of(
            cases / trials.clip(1), trials=trials, log_choose=log_choose / trials.clip(1)
        ).weighted(trials)

    def describe(self, column: str) -> str:
        return f"share of the first count in {column}"

    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
        loss, risk = softplus_and_slope(eta)
        return LogLikelihood(
            response.value * eta - loss + response.arrays["log_choose"], response.value - risk
        )

    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        return logistic_density(eta)

    def copies(self, response: Response) -> Array:
        return response.weights / response.arrays["trials"].clip(1)

    def single_outcomes(self, response: Response) -> tuple[Array, Response]:
        rows, y = np.arange(len(response)).repeat(2), np.tile([1.0, 0.0], len(response))
        shares = np.column_stack([response.value, 1 - response.value]).ravel()
        return rows, Response.of(y).weighted(shares * response.weights[rows])


def _counts(table: Table, name: str) -> Array:
    return read_counts(
        table, name, "cbind()", "Write cbind(cases, controls), or cbind(cases, total - cases)."
    )
