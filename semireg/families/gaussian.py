"""A measurement with normal errors of SD ``sigma``."""

from typing import ClassVar

import numpy as np
from scipy.special import stdtrit

from semireg.data.cells import numbers_in
from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.families.base import Family, Score
from semireg.util.arrays import Array, Tensor, namespace

_HALF_LOG_TWO_PI = float(np.log(2 * np.pi)) / 2


class Gaussian(Family, tag="family.gaussian"):
    name: ClassVar[str] = "gaussian"
    link: ClassVar[str] = "identity"
    parameters: ClassVar[tuple[str, ...]] = ("sigma",)
    nodes: ClassVar[int] = 3  # exact for the value and its first two derivatives
    least_squares: ClassVar[bool] = True

    def encode(self, table: Table, column: str) -> Array:
        return numbers_in(table, column).copy()  # under pandas 2 it may be the caller's own array

    def score(self, y: Tensor, eta: Tensor, aux: Tensor) -> Score:
        residual = y - eta
        slope = residual * namespace(eta).exp(-2 * aux[0])
        square = slope * residual
        return Score(-0.5 * square - (aux[0] + _HALF_LOG_TWO_PI), slope, (square - 1,))

    def curvature(self, y: Tensor, eta: Tensor, aux: Tensor) -> Tensor:
        return namespace(eta).exp(-2 * aux[0]) + 0 * eta

    def inverse_link(self, eta: Array) -> Array:
        return eta

    def level(self, y: Array, offset: Array) -> float:
        return float((y - offset).mean())

    def unit(self, y: Array, offset: Array) -> float:
        if np.ptp(y - offset) == 0:
            raise SemiregError(
                "the outcome has the same value in every row used, so there is nothing to model."
            )
        return float((y - offset).std())

    def start(self, y: Array, offset: Array) -> Array:
        return np.log([self.unit(y, offset)])

    def mean(self, eta: Array, aux: Array, spread: Array | None = None) -> Array:
        return eta

    def outcome_quantile(self, probability: float, eta: Array, sd: Array, aux: Array, aux_sd: Array) -> Array:
        # log(sigma) has variance 1 / (2 df), so for least squares this is the usual t interval.
        df = 0.5 / max(aux_sd[0] ** 2, 1e-12)
        return eta + stdtrit(df, probability) * np.hypot(sd, np.exp(aux[0]))
