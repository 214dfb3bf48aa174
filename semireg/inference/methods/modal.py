"""The methods that stop at the mode and its curvature."""

from dataclasses import dataclass

import numpy as np

from semireg.errors import check_count
from semireg.inference import newton
from semireg.inference.edf import corrected_edf
from semireg.inference.laplace import Laplace
from semireg.inference.methods.base import METHODS, DefaultPrior, Method, Run, Solution
from semireg.inference.multilevel.variance_components import refit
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
        # Models are compared by their plain likelihoods, also where the estimates are REML's.
        is_restricted = regression.group is not None and any(block.learnt for block in regression.blocks)
        plain = refit(laplace, restricted=False) if is_restricted else laplace
        rows, llf, df = regression.response.count, plain.fit.value, np.inf
        count = corrected_edf(plain)
        if regression.family.least_squares and regression.group is None:
            # As in least squares: t intervals, and a likelihood at the biased variance, which is not counted.
            used = float(laplace.gamma.sum())
            df = max(rows - used, 1e-9)
            llf += (rows * np.log(rows / df) - used) / 2
        else:
            count += len(laplace.mode[laplace.layout.scales])
            count -= laplace.covariance.diagonal()[laplace.layout.normal].sum()  # what their prior determines
        diagnostics = {"llf": llf, "aic": 2 * count - 2 * llf, "bic": np.log(rows) * count - 2 * llf}
        return _solution(plain, run, diagnostics, float(df))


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
        diagnostics = {"log_evidence": laplace.log_evidence, "gamma": float(laplace.gamma.sum())}
        return _solution(laplace, run, diagnostics)


def _solution(laplace: Laplace, run: Run, diagnostics: dict[str, float], df: float | None = None) -> Solution:
    """With random effects the covariance is REML's. So are the estimates if Gaussian, as in lme4."""
    refitted = None if laplace.regression.group is None else refit(laplace, restricted=True)
    spread = refitted or laplace
    estimate = spread if laplace.regression.family.least_squares else laplace
    posterior = Posterior.normal(estimate.mode, _covariance(spread), estimate.sds, run.seed, df)
    return Solution(posterior, diagnostics, laplace.converged and spread.converged, refitted=refitted)


def _covariance(laplace: Laplace) -> Array:
    """Scales that are not free are held fixed."""
    covariance, free = np.zeros_like(laplace.covariance), np.ix_(laplace.free, laplace.free)
    covariance[free] = newton.inverse(laplace.precision[free])
    return covariance
