"""A Gaussian outcome whose log SD has terms of its own, from ``sigma=``."""

from typing import Self

import numpy as np

from semireg.data.table import Table
from semireg.families.base import FAMILIES, Choices, Family, LogLikelihood, StanCode
from semireg.families.gaussian import HALF_LOG_TWO_PI, Gaussian
from semireg.families.links import IDENTITY, LOG, Link, capped_exp
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor, namespace
from semireg.util.records import require

_LOG_SD = Link("log", "log SD", LOG.forward, capped_exp)


@FAMILIES.register
class VaryingSD(Family, tag="family.varying_sd"):
    """The first predictor is the mean in ``unit``s, the outcome's SD, so that both have effects near 1."""

    name = "gaussian_sigma"
    variant_of = Gaussian.name
    link = calibration_link = IDENTITY
    metrics = Gaussian.metrics
    multi_predictor = True
    adapts_prior = False
    own_formulas = ("sigma",)
    stan = StanCode(
        """
        target += -dot_product(weights, 0.5 * square((value - unit[1] * eta[1]) .* exp(-eta[2])) + eta[2])
                  - sum(weights) * 0.5 * log(2 * pi());
        """,
        vectors=("value", "unit"),
    )

    unit: float

    @classmethod
    def learn(cls, table: Table, column: str, choices: Choices) -> Self:
        response = Gaussian().encode(table, column).times(table.weights)
        return cls(Gaussian().effect_scale(response, np.zeros(table.size)))

    def validate(self) -> None:
        require(0 < self.unit < np.inf, "units")

    def encode(self, table: Table, column: str) -> Response:
        return Gaussian().encode(table, column)

    def describe(self, column: str) -> str:
        return f"mean and log SD of {column}"

    @property
    def predictors(self) -> tuple[str, ...]:
        return "mean", "sigma"

    @property
    def to_parts(self) -> Array:
        return np.diag([self.unit, 1.0])

    def part_link(self, part: int) -> Link:
        return (IDENTITY, _LOG_SD)[part]

    def _standardised(self, response: Response, eta: Tensor) -> tuple[Tensor, Tensor]:
        """The residual and the ``unit``, in SDs."""
        inverse = capped_exp(-eta[1])
        return (response.value - self.unit * eta[0]) * inverse, self.unit * inverse

    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
        z, unit = self._standardised(response, eta)
        return LogLikelihood(
            -0.5 * z**2 - eta[1] - HALF_LOG_TWO_PI, namespace(eta).stack([z * unit, z**2 - 1])
        )

    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        stack, (z, unit) = namespace(eta).stack, self._standardised(response, eta)
        return stack([stack([unit**2, 2 * z * unit]), stack([2 * z * unit, 2 * z**2])])

    def stan_data(self, response: Response) -> dict[str, Array]:
        return {"value": response.value, "unit": np.array([self.unit])}

    def null_intercepts(self, response: Response, offset: Array) -> Array:
        rest = response.value - self.unit * offset[0]
        log_sd = np.log(Gaussian().effect_scale(response, self.unit * offset[0]))
        return np.array([response.average(rest) / self.unit, log_sd - response.average(offset[1])])

    def conditional_mean(self, eta: Array, aux: Array) -> Array:
        return self.unit * eta[0]

    def outcome_quantile(self, probability: float, eta: Array, sd: Array, aux: Array, aux_sd: Array) -> Array:
        return Gaussian().outcome_quantile(
            probability, self.unit * eta[0], self.unit * sd[0], eta[1:], sd[1:]
        )
