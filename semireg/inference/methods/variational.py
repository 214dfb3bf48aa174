"""Variational inference: Bernstein flows, and the Gaussian that is their degree 0."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigvalsh
from scipy.special import softmax

from semireg.errors import check_count, check_flag
from semireg.inference.diagnostics import pareto_k
from semireg.inference.flow import Flow, fit_flow
from semireg.inference.laplace import Laplace
from semireg.inference.methods.base import METHODS, Method, Run, Solution
from semireg.inference.posterior import DRAWS, IndependentComponents, Posterior
from semireg.inference.sampling import normal_draws, power_of_two
from semireg.inference.subsampling import SubsampledLikelihood, subsample
from semireg.inference.target import Coordinates, Target, coordinates
from semireg.util.arrays import Array, Device, chunks, torch_device
from semireg.util.notices import Notice
from semireg.util.progress import bar

# Work is counted in likelihood values. ``cost`` is that of one draw.
GPU_PAYS = 20_000_000  # a step; below this, starting torch and CUDA costs more than it saves
_COORDINATE_COST = 10
_STEP_BUDGET = 100_000  # fixed draws are added up to this much work a step
_CHEAP, _COSTLY = 1_000, 20_000
_MOST_FIXED, _FEWEST_FIXED, _FEWEST_FIXED_IF_COSTLY = 2048, 256, 128
_FIXED_A_COORDINATE = 4  # with fewer draws, the flow overfits them
_CHECKED, _CHECKED_IF_COSTLY = 2048, 512  # fresh draws for the diagnostics

CORRECTING = 32_768  # draws that are importance-resampled where the flow alone falls short
_CORRECTING_BUDGET = 10**8
_SKEWED = 0.8
_LOW_EFFICIENCY, _LOW_EFFICIENCY_IF_CHEAP = 0.8, 0.92
_HIGH_KHAT = 0.7  # Vehtari et al. (2024)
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
    degree: int = 8

    def __post_init__(self) -> None:
        check_flag("meanfield", self.meanfield)
        check_count("degree", self.degree, 1, 200)

    @property
    def title(self) -> str:
        return f"TM-VI, degree {self.degree}" + (", mean-field" if self.meanfield else "")

    def solve(self, laplace: Laplace, run: Run) -> Solution:
        return _solve(laplace, run, int(self.degree), self.meanfield)


def _solve(laplace: Laplace, run: Run, degree: int, meanfield: bool) -> Solution:
    space, likelihood = coordinates(laplace, meanfield), subsample(laplace, np.random.default_rng(run.seed))
    cost = likelihood.sample.cost + _COORDINATE_COST * space.size
    fewest = max(
        _FEWEST_FIXED if cost < _COSTLY else _FEWEST_FIXED_IF_COSTLY, _FIXED_A_COORDINATE * space.size
    )
    count = power_of_two(max(min(_STEP_BUDGET / cost, _MOST_FIXED), fewest))
    target = Target(laplace, _placed(likelihood, run.device, count * cost), space)
    with bar("variational fit", None, run.progress) as progress:
        fixed = normal_draws(count, space.size, run.seed + 1)
        flow, converged = fit_flow(target.evaluate, fixed, degree, meanfield, step=progress.update)
    z = normal_draws(DRAWS, space.size, run.seed)
    posterior = _posterior(laplace, space, flow, flow.transform(z))
    log_weights = _log_weights(target, flow, z[: _CHECKED if cost < _COSTLY else _CHECKED_IF_COSTLY])
    khat, efficiency = pareto_k(log_weights), _efficiency(log_weights)
    diagnostics = {"elbo": float(log_weights.mean()), "khat": khat, "importance_efficiency": efficiency}
    enough = _LOW_EFFICIENCY_IF_CHEAP if cost < _CHEAP else _LOW_EFFICIENCY
    falls_short = np.abs(flow.independent_components()[1]).max() > _SKEWED or efficiency < enough
    if degree and not meanfield and falls_short and cost * CORRECTING < _CORRECTING_BUDGET:
        # With very few events the posterior bends, which no linear map follows. Weighting the draws does.
        z = normal_draws(CORRECTING, space.size, run.seed)
        log_weights = _log_weights(target, flow, z)
        khat, efficiency = pareto_k(log_weights), _efficiency(log_weights)
        diagnostics |= {"khat": khat, "importance_efficiency": efficiency}
        if not _is_poor(khat, efficiency) and efficiency * CORRECTING > DRAWS / 2:
            theta, log_sds = space.parameters(flow.transform(z[_resample(log_weights, run.seed)]))
            posterior = Posterior.from_draws(theta, laplace.block_sds(log_sds))
            diagnostics["resampled_from"] = CORRECTING
    notices = []
    if _is_poor(khat, efficiency):
        remedy = "method='mcmc'" if degree else "method='tmvi' or 'mcmc'"
        text = (
            f"the variational approximation is poor (Pareto k = {khat:.2f}, above {_HIGH_KHAT}), so "
            f"intervals may be too narrow. Use {'meanfield=False' if meanfield else remedy}."
        )
        notices.append(Notice("poor_approximation", text))
    elif meanfield and (ratio := _narrowest(posterior, laplace)) < _NARROW:
        text = (
            "the mean-field approximation is poor: it ignores correlations, so intervals have as little as "
            f"{ratio:.0%} of their proper width. Use meanfield=False."
        )
        notices.append(Notice("narrow_meanfield", text))
    return Solution(posterior, diagnostics, converged, tuple(notices))


def _narrowest(posterior: Posterior, laplace: Laplace) -> float:
    """The least ratio of an SD to its value with the correlations kept, over all linear combinations."""
    linear = laplace.layout.linear, laplace.layout.linear
    return float(np.sqrt(eigvalsh(posterior.covariance[linear], laplace.covariance[linear])[0]))


def _is_poor(khat: float, efficiency: float) -> bool:
    # Pareto k ignores scale, so it can be high for weights that hardly vary, from an all but exact fit.
    return khat > _HIGH_KHAT and efficiency < _LOW_EFFICIENCY


def _log_weights(target: Target, flow: Flow, z: Array) -> Array:
    with np.errstate(all="ignore"):
        parts = [
            target.values(flow.transform(z[rows])) - flow.log_density(z[rows])
            for rows in chunks(len(z), _CHECKED)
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
    return picked[: len(picked) // 4 * 4]  # to_arviz splits them into four chains


def _placed(likelihood: SubsampledLikelihood, device: Device, work: int) -> SubsampledLikelihood:
    if str(device) == "cpu" or (device is None and work < GPU_PAYS):
        return likelihood
    found = torch_device(device)
    return likelihood.on_device(found) if found.type == "cuda" else likelihood  # Apple's GPUs have no float64


def _posterior(laplace: Laplace, space: Coordinates, flow: Flow, u: Array) -> Posterior:
    theta, log_sds = space.parameters(u)
    if len(space.log_sd):
        return Posterior.from_draws(theta, laplace.block_sds(log_sds))
    loadings, skewness, kurtosis = flow.independent_components()
    loadings = space.free_map @ loadings
    if flow.phi.shape[1] == 1:
        skewness = kurtosis = np.zeros(len(loadings))
    mean = space.origin + space.free_map @ flow.shift
    return Posterior(
        mean,
        loadings @ loadings.T,
        theta,
        laplace.sds[None],
        IndependentComponents(loadings, skewness, kurtosis),
    )
