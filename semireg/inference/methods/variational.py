"""Variational inference: Bernstein flows, and the Gaussian that is their degree 0."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.linalg import eigvalsh
from scipy.special import softmax

from semireg.errors import check_count, check_flag
from semireg.inference.diagnostics import pareto_k
from semireg.inference.flow import Flow, fit_flow
from semireg.inference.laplace import Laplace
from semireg.inference.methods.base import Method, Run, Solution
from semireg.inference.posterior import DRAWS, IndependentComponents, Posterior
from semireg.inference.sampling import normal_draws, power_of_two
from semireg.inference.subsampling import SubsampledLikelihood, subsample
from semireg.inference.target import Coordinates, Target, coordinates
from semireg.util.arrays import Array, chunks, torch_device
from semireg.util.progress import bar

CORRECTING = 32_768  # draws that are importance-resampled where the flow alone falls short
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
    """Bernstein flows of this ``degree``, then a linear map. ``meanfield=True`` drops the map."""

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
    space, likelihood = coordinates(laplace, meanfield), subsample(laplace, np.random.default_rng(run.seed))
    cost = likelihood.sample.cost + 10 * space.size
    # More draws than dimensions, or the fixed sample is overfitted; and more still where they are cheap.
    count = power_of_two(max(min(100_000 / cost, 2048), 256 if cost < 20_000 else 128, 4 * space.size))
    target = Target(laplace, _placed(likelihood, run.device, count * cost), space)
    with bar("variational fit", None, run.progress) as progress:
        fixed = normal_draws(count, space.size, run.seed + 1)
        flow, converged = fit_flow(target.evaluate, fixed, degree, meanfield, step=progress.update)
    z = normal_draws(DRAWS, space.size, run.seed)
    posterior = _posterior(laplace, space, flow, flow.transform(z))
    log_weights = _log_weights(target, flow, z[: 2048 if cost < 20_000 else 512])
    khat, efficiency = pareto_k(log_weights), _efficiency(log_weights)
    diagnostics = {"elbo": float(log_weights.mean()), "khat": khat, "importance_efficiency": efficiency}
    lopsided = np.abs(flow.sources()[1]).max() > 0.8 or efficiency < (0.92 if cost < 1000 else 0.8)
    if degree and not meanfield and lopsided and cost * CORRECTING < 10**8:
        # With very few events the posterior bends, which no linear map follows. Weighting the draws does.
        z = normal_draws(CORRECTING, space.size, run.seed)
        log_weights = _log_weights(target, flow, z)
        khat, efficiency = pareto_k(log_weights), _efficiency(log_weights)
        diagnostics |= {"khat": khat, "importance_efficiency": efficiency}
        if not _is_poor(khat, efficiency) and efficiency * CORRECTING > DRAWS / 2:
            theta, log_sds = space.unpack(flow.transform(z[_resample(log_weights, run.seed)]))[:2]
            posterior = Posterior.from_draws(theta, laplace.block_sds(log_sds))
            diagnostics["resampled_from"] = CORRECTING
    warnings: tuple[str, ...] = ()
    if _is_poor(khat, efficiency):
        remedy = "meanfield=False" if meanfield else "method='mcmc'" if degree else "method='tmvi' or 'mcmc'"
        warnings = (
            f"the variational approximation is poor (Pareto k = {khat:.2f}, above 0.7), so intervals may be "
            f"too narrow. Use {remedy}.",
        )
    elif meanfield and (ratio := _narrowest(posterior, laplace)) < 0.9:
        warnings = (
            "the mean-field approximation is poor: it ignores correlations, so intervals have as little as "
            f"{ratio:.0%} of their proper width. Use meanfield=False.",
        )
    return Solution(posterior, diagnostics, converged, warnings)


def _narrowest(posterior: Posterior, laplace: Laplace) -> float:
    """The least ratio of an SD to its value with the correlations kept, over all linear combinations."""
    linear = (slice(len(laplace.regression.centre)),) * 2
    return float(np.sqrt(eigvalsh(posterior.covariance[linear], laplace.covariance[linear])[0]))


def _is_poor(khat: float, efficiency: float) -> bool:
    # Pareto k ignores scale, so it can be high for weights that hardly vary, from an all but exact fit.
    return khat > 0.7 and efficiency < 0.8


def _log_weights(target: Target, flow: Flow, z: Array) -> Array:
    with np.errstate(all="ignore"):
        parts = [
            target.values(flow.transform(z[rows])) - flow.log_density(z[rows])
            for rows in chunks(len(z), 2048)
        ]
    return np.nan_to_num(np.concatenate(parts), nan=-1e100, neginf=-1e100)


def _efficiency(log_weights: Array) -> float:
    """The effective sample size of the importance weights, as a share of their number."""
    weights = softmax(log_weights)
    return float(1 / (len(weights) * weights @ weights))


def _resample(log_weights: Array, seed: int) -> Array:
    """About ``DRAWS`` places, each taken as often as its weight says, rounded at random.

    Each is rounded alone, so a change in the last digits of the data changes no pick.
    """
    rng = np.random.default_rng(seed)
    times = (DRAWS * softmax(log_weights) + rng.random(len(log_weights))).astype(int)
    picked = rng.permutation(np.repeat(np.arange(len(times)), times))
    return picked[: len(picked) // 4 * 4]  # to_arviz deals them into four chains


def _placed(likelihood: SubsampledLikelihood, device: Any, work: int) -> SubsampledLikelihood:
    if str(device) == "cpu" or (device is None and work < GPU_PAYS):
        return likelihood
    found = torch_device(device)
    return likelihood.on_device(found) if found.type == "cuda" else likelihood  # Apple's GPUs have no float64


def _posterior(laplace: Laplace, space: Coordinates, flow: Flow, u: Array) -> Posterior:
    theta, log_sds = space.unpack(u)[:2]
    if len(space.log_sd):
        return Posterior.from_draws(theta, laplace.block_sds(log_sds))
    mixing, skewness, kurtosis = flow.sources()
    mixing = space.free_map @ mixing
    if flow.phi.shape[1] == 1:
        skewness = kurtosis = np.zeros(len(mixing))
    mean = space.origin + space.free_map @ flow.shift
    return Posterior(
        mean, mixing @ mixing.T, theta, laplace.sds[None], IndependentComponents(mixing, skewness, kurtosis)
    )
