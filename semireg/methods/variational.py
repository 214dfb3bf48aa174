"""Variational inference: Bernstein flows, and the Gaussian that is their degree 0."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from semireg.arrays import torch_device
from semireg.errors import check_count, check_flag
from semireg.methods.base import Method, Run, Solution
from semireg.numerics.diagnostics import pareto_k
from semireg.numerics.flow import Flow, fit_flow
from semireg.numerics.laplace import Laplace
from semireg.numerics.posterior import DRAWS, Posterior, Sources
from semireg.numerics.sampling import normal_draws, power_of_two
from semireg.numerics.target import Coordinates, Target, coordinates
from semireg.numerics.thinning import Thinned, thin
from semireg.progress import bar

GPU_PAYS = (
    20_000_000  # likelihood values a step; below this, starting torch and CUDA costs more than it saves
)


@dataclass(frozen=True)
class GaussVI(Method):
    """The closest Gaussian. ``meanfield=True`` drops the correlations, as the papers do."""

    name: ClassVar[str] = "gauss_vi"

    meanfield: bool = False

    def __post_init__(self) -> None:
        check_flag("meanfield", self.meanfield)

    @property
    def title(self) -> str:
        return "Gaussian VI" + ", mean-field" * self.meanfield

    def solve(self, laplace: Laplace, run: Run) -> Solution:
        return _solve(laplace, run, 0, self.meanfield)


@dataclass(frozen=True)
class TMVI(Method):
    """Bernstein flows of this ``degree``, then a linear map. ``meanfield=True`` drops the map, as the papers do."""

    name: ClassVar[str] = "tmvi"

    meanfield: bool = False
    degree: int = 8

    def __post_init__(self) -> None:
        check_flag("meanfield", self.meanfield)
        check_count("degree", self.degree, 1, 200)

    @property
    def title(self) -> str:
        return f"TM-VI, degree {self.degree}" + ", mean-field" * self.meanfield

    def solve(self, laplace: Laplace, run: Run) -> Solution:
        return _solve(laplace, run, int(self.degree), self.meanfield)


def _solve(laplace: Laplace, run: Run, degree: int, meanfield: bool) -> Solution:
    space, likelihood = coordinates(laplace, meanfield), thin(laplace, np.random.default_rng(run.seed))
    cost = likelihood.sample.cost + 10 * space.size
    # More draws than dimensions, or the fixed sample is overfitted; and more still where they are cheap.
    count = power_of_two(max(min(100_000 / cost, 2048), 256 if cost < 20_000 else 128, 4 * space.size))
    target = Target(laplace, _placed(likelihood, run.device, count * cost), space)
    with bar("variational fit", None, run.progress) as progress:
        fixed = normal_draws(count, space.size, run.seed + 1)
        flow, converged = fit_flow(target.evaluate, fixed, degree, meanfield, step=progress.update)
    z = normal_draws(DRAWS, space.size, run.seed)
    u = flow.transform(z)
    fresh = slice(2048 if cost < 20_000 else 512)
    with np.errstate(all="ignore"):
        log_weights = np.nan_to_num(
            target.values(u[fresh]) - flow.log_density(z[fresh]), nan=-1e300, neginf=-1e300
        )
    weights = np.exp(log_weights - log_weights.max())
    khat, efficiency = pareto_k(log_weights), weights.mean() ** 2 / (weights**2).mean()
    warnings: tuple[str, ...] = ()
    # Pareto k ignores scale, so it can be high for weights that hardly vary, from an all but exact fit.
    if khat > 0.7 and efficiency < 0.8:
        remedy = "meanfield=False" if meanfield else "method='mcmc'" if degree else "method='tmvi' or 'mcmc'"
        warnings = (
            f"the variational approximation is poor (Pareto k = {khat:.2f}, above 0.7), so intervals may be "
            f"too narrow. Use {remedy}.",
        )
    diagnostics = {
        "elbo": float(log_weights.mean()),
        "khat": khat,
        "importance_efficiency": float(efficiency),
    }
    return Solution(_posterior(laplace, space, flow, u), diagnostics, converged, warnings)


def _placed(likelihood: Thinned, device: Any, work: int) -> Thinned:
    if str(device) == "cpu" or (device is None and work < GPU_PAYS):
        return likelihood
    found = torch_device(device)
    return likelihood.on_device(found) if found.type == "cuda" else likelihood  # Apple's GPUs have no float64


def _posterior(laplace: Laplace, space: Coordinates, flow: Flow, u: Any) -> Posterior:
    theta, log_sds = space.unpack(u)[:2]
    if len(space.log_sd):
        return Posterior.from_draws(theta, laplace.block_sds(log_sds))
    mixing, skewness, kurtosis = flow.sources()
    mixing = space.free_map @ mixing
    if flow.phi.shape[1] == 1:
        skewness = kurtosis = np.zeros(len(mixing))
    mean = space.origin + space.free_map @ flow.shift
    return Posterior(mean, mixing @ mixing.T, theta, laplace.sds[None], Sources(mixing, skewness, kurtosis))
