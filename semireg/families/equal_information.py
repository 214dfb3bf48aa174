"""A stand-in for a family, under which every observation has the same information. It is never saved."""

from typing import Self

import numpy as np

from semireg.data.table import Table
from semireg.families.base import Family, LogLikelihood
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor


class EqualInformation(Family):
    """A normal likelihood around zero, whose curvature is ``information``, (predictors, predictors).

    Its information matrix is that of least squares on the link scale, with any random effects integrated out.
    """

    whole: Family
    information: Array

    @classmethod
    def of(cls, family: Family, response: Response, eta: Array, aux: Array) -> Self:
        """With the mean curvature that the rows have under ``family``, at ``eta`` and ``aux``."""
        curvature = family.curvature(response.column(), eta[..., None], aux[:, None])[..., 0]
        return cls(family, np.atleast_2d(np.average(curvature, -1, response.weights)))

    @property
    def multi_predictor(self) -> bool:  # type: ignore[override]
        return self.whole.multi_predictor

    @property
    def predictors(self) -> tuple[str, ...]:
        return self.whole.predictors

    def encode(self, table: Table, column: str) -> Response:
        return self.whole.encode(table, column)

    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
        if not self.multi_predictor:
            return LogLikelihood(-self.information.item() * eta**2 / 2, -self.information.item() * eta)
        by_eta = -np.tensordot(self.information, eta, 1)
        return LogLikelihood((by_eta * eta).sum(0) / 2, by_eta)

    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        if not self.multi_predictor:
            return np.full_like(eta, self.information.item())
        return np.multiply.outer(self.information, np.ones_like(eta[0]))
