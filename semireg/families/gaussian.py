"""A measurement with normal errors of SD ``sigma``."""

import numpy as np
from scipy.special import stdtrit

from semireg.data.cells import numbers_in
from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.families.base import FAMILIES, Family, LogLikelihood, StanCode
from semireg.families.links import IDENTITY
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor, namespace

HALF_LOG_TWO_PI = float(np.log(2 * np.pi)) / 2


@FAMILIES.register
class Gaussian(Family, tag="family.gaussian"):
    name = "gaussian"
    link = calibration_link = IDENTITY
    parameters = ("sigma",)
    metrics = ("log_score", "rmse", "mae", "calibration_intercept", "calibration_slope", "r2")
    least_squares = True
    adapts_prior = False
    stan = StanCode(
        """
        target += -0.5 * exp(-2 * aux[1]) * dot_product(weights, square(value - eta))
                  - sum(weights) * (aux[1] + 0.5 * log(2 * pi()));
        """,
        plain="target += normal_id_glm_lpdf(value | design, shift, w, exp(aux[1]));",
    )

    def encode(self, table: Table, column: str) -> Response:
        return Response.of(numbers_in(table, column).copy())  # it may be a view of the caller's array

    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
        residual = response.value - eta
        slope = residual * namespace(eta).exp(-2 * aux[0])
        square = slope * residual
        return LogLikelihood(-0.5 * square - (aux[0] + HALF_LOG_TWO_PI), slope, (square - 1,))

    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        xp = namespace(eta)
        return xp.exp(-2 * aux[0]) + xp.zeros_like(eta)

    def effect_scale(self, response: Response, offset: Array) -> float:
        rest = response.value - offset
        if np.ptp(rest) == 0:
            raise SemiregError(
                "the outcome has the same value in every row used, so there is nothing to model."
            )
        return response.average((rest - response.average(rest)) ** 2) ** 0.5

    def aux_start(self, response: Response, offset: Array) -> Array:
        return np.log([self.effect_scale(response, offset)])

    def outcome_quantile(self, probability: float, eta: Array, sd: Array, aux: Array, aux_sd: Array) -> Array:
        # log(sigma) has variance 1 / (2 df), so for least squares this is the usual t interval.
        df = 0.5 / np.maximum(aux_sd[0] ** 2, 1e-12)
        return eta + stdtrit(df, probability) * np.hypot(sd, np.exp(aux[0]))
