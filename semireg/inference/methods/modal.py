"""The methods that stop at the mode and its curvature."""

from dataclasses import dataclass

import numpy as np

from semireg.errors import check_count
from semireg.inference import newton
from semireg.inference.laplace import Laplace
from semireg.inference.methods.base import METHODS, DefaultPrior, Method, Run, Solution
from semireg.inference.posterior import Posterior
from semireg.util.arrays import Array


@METHODS.register
@dataclass(frozen=True)
class MLE(Method):
    """Maximum likelihood. Smooths and last layers are penalised as much as their evidence asks."""

    name = "mle"
    default_prior = DefaultPrior.FLAT
    samples_scales = False

    @property
    def title(self) -> str:
        return "maximum likelihood"

    def solve(self, laplace: Laplace, run: Run) -> Solution:
        regression = laplace.regression
        rows, used, llf, df = regression.response.count, float(laplace.gamma.sum()), laplace.fit.value, np.inf
        count = used + len(laplace.mode[laplace.layout.scales])
        if regression.family.least_squares and regression.group is None:
            # As in least squares: t intervals, and a likelihood at the biased variance, which is not counted.
            count, df = used, max(rows - used, 1e-9)
            llf += (rows * np.log(rows / df) - used) / 2
        diagnostics = {"llf": llf, "aic": 2 * count - 2 * llf, "bic": np.log(rows) * count - 2 * llf}
        posterior = Posterior.normal(laplace.mode, _covariance(laplace), laplace.sds, run.seed, float(df))
        return Solution(posterior, diagnostics, laplace.converged)


@METHODS.register
@dataclass(frozen=True)
class EvidenceARD(Method):
    """MacKay's evidence procedure with one precision for each input.

    An ``mlp()`` is trained from ``restarts`` random starts, and the one with the most evidence is kept.
    """

    name = "evidence_ard"
    default_prior = DefaultPrior.ARD
    samples_scales = False

    restarts: int = 5

    def __post_init__(self) -> None:
        check_count("restarts", self.restarts, 1, 1000)

    @property
    def title(self) -> str:
        return "evidence procedure with ARD"

    @property
    def network_starts(self) -> int:
        return self.restarts

    def solve(self, laplace: Laplace, run: Run) -> Solution:
        posterior = Posterior.normal(laplace.mode, _covariance(laplace), laplace.sds, run.seed)
        diagnostics = {"log_evidence": laplace.log_evidence, "gamma": float(laplace.gamma.sum())}
        return Solution(posterior, diagnostics, laplace.converged)


def _covariance(laplace: Laplace) -> Array:
    """A scale that the data cannot tell from zero is far from log-normal, so it is held fixed."""
    free = (laplace.covariance.diagonal() < 1) & (laplace.precision.diagonal() > 1)
    free[laplace.layout.weights] = True
    covariance = np.zeros_like(laplace.covariance)
    covariance[np.ix_(free, free)] = newton.inverse(laplace.precision[np.ix_(free, free)])
    return covariance
