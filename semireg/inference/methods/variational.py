"""The two variational methods, and their warnings about a poor approximation."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigvalsh

from semireg.errors import check_count, check_flag
from semireg.inference.laplace import Laplace
from semireg.inference.methods.base import METHODS, Method, Run, Solution
from semireg.inference.methods.flow_fitting import USUAL_DEGREE, VariationalProblem
from semireg.inference.posterior import Posterior
from semireg.util.notices import Notice

_NARROW = 0.9  # a mean-field SD, as a share of the one with correlations


@METHODS.register
@dataclass(frozen=True)
class GaussVI(Method):
    """The closest Gaussian. ``meanfield=True`` drops the correlations, as the papers do."""

    name = "gauss_vi"

    meanfield: bool = False

    def __post_init__(self) -> None:
        check_flag("meanfield", self.meanfield)

    @property
    def title(self) -> str:
        return "Gaussian VI, mean-field" if self.meanfield else "Gaussian VI"

    def solve(self, laplace: Laplace, run: Run) -> Solution:
        return _solve(laplace, run, 0, self.meanfield)


@METHODS.register
@dataclass(frozen=True)
class TMVI(Method):
    """Bernstein flows of this ``degree``, then a linear map. ``meanfield=True`` drops the map."""

    name = "tmvi"

    meanfield: bool = False
    degree: int = USUAL_DEGREE

    def __post_init__(self) -> None:
        check_flag("meanfield", self.meanfield)
        check_count("degree", self.degree, 1, 200)

    @property
    def title(self) -> str:
        return f"TM-VI, degree {self.degree}" + (", mean-field" if self.meanfield else "")

    def solve(self, laplace: Laplace, run: Run) -> Solution:
        return _solve(laplace, run, int(self.degree), self.meanfield)


def _solve(laplace: Laplace, run: Run, degree: int, meanfield: bool) -> Solution:
    posterior, diagnostics, converged, fault, _ = VariationalProblem.of(laplace, run, meanfield).fit(degree)
    notices: tuple[Notice, ...] = ()
    if meanfield and (ratio := _narrowest(posterior, laplace)) < _NARROW:
        text = (
            "the mean-field approximation is poor: it ignores correlations, so intervals have as little as "
            f"{ratio:.0%} of their proper width (Pareto k = {diagnostics['khat']:.2f}). Use meanfield=False."
        )
        notices = (Notice("narrow_meanfield", text),)
    elif fault:
        remedy = "method='mcmc'" if degree else "method='tmvi' or 'mcmc'"
        text = (
            f"the variational approximation is poor: {fault} (Pareto k = {diagnostics['khat']:.2f}). "
            f"Use {'meanfield=False' if meanfield else remedy}."
        )
        notices = (Notice("poor_approximation", text),)
    return Solution(posterior, diagnostics, converged, notices)


def _narrowest(posterior: Posterior, laplace: Laplace) -> float:
    """The least ratio of an SD to its value with the correlations kept, over all linear combinations."""
    linear = laplace.layout.linear, laplace.layout.linear
    return float(np.sqrt(eigvalsh(posterior.covariance[linear], laplace.covariance[linear])[0]))
