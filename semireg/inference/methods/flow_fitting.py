"""Fit a flow to a posterior, check it by importance weights, and correct it where it falls short."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from semireg.inference import hamiltonian
from semireg.inference.diagnostics import pareto_k
from semireg.inference.flow import ROUGH, TOLERANCE, Flow, fit_flow
from semireg.inference.flow_start import covariance_axes, starting_flow
from semireg.inference.importance import (
    effective_size,
    kurtosis,
    limit_difference,
    limit_error,
    reported_values,
    resample,
    truncated_weights,
)
from semireg.inference.laplace import Laplace
from semireg.inference.methods.base import Run
from semireg.inference.mixture import weighted_draws
from semireg.inference.multilevel.stand_in import StandIn, stand_in
from semireg.inference.posterior import DRAWS, IndependentComponents, Posterior
from semireg.inference.sampling import normal_draws, power_of_two, stratified_draws
from semireg.inference.subsampling import SubsampledLikelihood, subsample
from semireg.inference.target import Coordinates, Target, coordinates
from semireg.util.arrays import Array, Device, chunks, torch_device
from semireg.util.progress import bar

USUAL_DEGREE = 8  # of the Bernstein polynomials

# Work is counted in likelihood values. ``cost`` is that of one draw.
GPU_PAYS = 20_000_000  # a step; below this, starting torch and CUDA costs more than it saves
_COORDINATE_COST = 10
_STEP_BUDGET = 64_000  # fixed draws are added up to this much work a step
_CHEAP, _COSTLY = 1_000, 20_000
_MOST_FIXED, _FEWEST_FIXED, _FEWEST_FIXED_IF_COSTLY = 2048, 256, 128
_FIXED_A_COORDINATE = 4  # with fewer draws, the flow overfits them
_CHECKED, _CHECKED_IF_COSTLY = 2048, 512  # fresh draws for the diagnostics
# A mixed model's search stops at these gains in the ELBO, which are finer than its quadrature.
_LEAST_GAIN, _LEAST_GAIN_IF_WEIGHTED = 0.002, 0.015
_GOOD_START = 0.98  # an efficiency

# With more parameters, the entries of a linear map would outnumber what any affordable draws can fit. The map
# then stays the Laplace approximation's, and only each of its axes is moved, scaled and shaped.
MANY_PARAMETERS = 80
_NEAR_ENOUGH = 0.5  # an efficiency that is high for so many
_LARGEST_MISFIT = 0.1  # the SD of the log weights, over the root of the parameters' number
_FEWEST_EFFECTIVE = 400  # Hamiltonian draws
_HAMILTONIAN_BUDGET = 2_000_000  # the cost of a draw times the parameters; about 15 seconds in all

# Where the flow alone falls short, weighted draws are resampled: as many as the budget allows, up to these
# numbers for a posterior that is slightly off, for a bent one, and for a hard one.
_WEIGHTED_IF_OFF, _WEIGHTED_IF_BENT, _WEIGHTED_IF_HARD = 8192, 16_384, 32_768
_WEIGHTING_BUDGET, _MOST_COST_TO_WEIGHT = 6 * 10**7, 40_000
# A posterior is hard if it is long-tailed, or bent on few rows. So many of its draws are kept, since its
# limits would otherwise be 0.1 SD off by chance. Each draw slows the intervals of predictions.
_MORE_DRAWS, _FEW_ROWS = 4 * DRAWS, 500
_SKEWED, _LONG_TAILED = 0.8, 2.0  # a skewness, and an excess kurtosis
_COSTLY_FOR_A_SIGN = 3_000  # above this, skewness alone is too weak a reason to weight
_LOW_EFFICIENCY, _LOW_EFFICIENCY_IF_CHEAP = 0.8, 0.92
# Above the first efficiency no limit is far off, and above the second half the draws suffice to check it.
_EXACT_ENOUGH, _NEARLY_EXACT = 0.99, 0.97
_ENOUGH_TO_CHECK, _ENOUGH_TO_RESAMPLE = 30, 1000  # effective draws
_WORTH_CORRECTING, _LARGEST_ERROR = 0.07, 0.25  # of a 95% limit, in SDs
_WORTH_CORRECTING_IF_NEARLY_EXACT = 0.15  # resampling itself would leave some limit off by 0.1
_MANY_ROWS = 2000


class Fitted(NamedTuple):
    """``fault`` says what is wrong with the intervals, if anything. A limit is off by ``error`` SDs."""

    posterior: Posterior
    diagnostics: dict[str, float]
    converged: bool
    fault: str = ""
    error: float = 0.0

    @property
    def efficiency(self) -> float:
        return self.diagnostics["importance_efficiency"]


@dataclass(frozen=True)
class VariationalProblem:
    """``cost`` is that of one draw, and ``count`` draws are fixed for the search."""

    laplace: Laplace
    target: Target
    cost: int
    count: int
    meanfield: bool
    run: Run

    @classmethod
    def of(cls, laplace: Laplace, run: Run, meanfield: bool) -> VariationalProblem:
        cheaper = stand_in if laplace.regression.groupings else subsample
        space, likelihood = coordinates(laplace, meanfield), cheaper(laplace, np.random.default_rng(run.seed))
        cost = likelihood.cost + _COORDINATE_COST * space.size
        count = _FEWEST_FIXED if cost < _COSTLY else _FEWEST_FIXED_IF_COSTLY
        if space.size <= MANY_PARAMETERS:
            count = power_of_two(
                max(min(_STEP_BUDGET / cost, _MOST_FIXED), count, _FIXED_A_COORDINATE * space.size)
            )
        target = Target(laplace, _placed(likelihood, run.device, count * cost), space)
        return cls(laplace, target, cost, count, meanfield, run)

    @property
    def is_large(self) -> bool:
        return self.target.space.size > MANY_PARAMETERS

    @property
    def _has_many_groups(self) -> bool:
        """Then no funnel forms, and the weights are all but normal."""
        space = self.target.space
        return bool(self.laplace.regression.groupings) and not (len(space.funnel.centre) or len(space.log_sd))

    @property
    def _has_many_rows(self) -> bool:
        """Then the weights are all but normal, given the learnt SDs."""
        return not self.laplace.regression.groupings and len(self.laplace.regression.design) >= _MANY_ROWS

    def _tolerances(self, degree: int) -> tuple[float, float]:
        """The ``tolerance`` and the ``least_gain`` of ``fit_flow``."""
        is_rough = self.is_large or (len(self.target.space.log_sd) and self._has_many_rows)
        tolerance = ROUGH if is_rough else TOLERANCE
        if not self.laplace.regression.groupings:
            return tolerance, 0.0
        if self._has_many_groups:
            return ROUGH, _LEAST_GAIN
        # Several SDs of few groups bend the posterior. Weights then mend the flow, and need only a rough one.
        will_be_weighted = degree and len(covariance_axes(self.target)) > 1 and self.cost > _CHEAP
        return tolerance, _LEAST_GAIN_IF_WEIGHTED if will_be_weighted else _LEAST_GAIN

    def fit(self, degree: int) -> Fitted:
        make_draws = stratified_draws if self.is_large else normal_draws
        fixed, diagonal = (
            make_draws(self.count, self.target.space.size, self.run.seed + 1),
            self.meanfield or self.is_large,
        )
        start = starting_flow(self.target, fixed, degree, diagonal, self._has_many_rows)
        # With many groups, a search would often fit only its draws' noise.
        if degree and self._has_many_groups and not diagonal:
            found = self._checked(start, converged=True, exact_enough=1.0)
            if found.efficiency > _GOOD_START and found.error < _WORTH_CORRECTING:
                return self._corrected(found, start)
        tolerance, least_gain = self._tolerances(degree)
        with bar("variational fit", None, self.run.progress) as progress:
            flow, converged = fit_flow(
                self.target.evaluate, fixed, degree, diagonal, tolerance, progress.update, start, least_gain
            )
        found = self._checked(flow, converged)
        if self.meanfield:
            return found
        return self._corrected(found, flow) if degree else self._beside_a_flow(found)

    def _checked(self, flow: Flow, converged: bool, exact_enough: float = _EXACT_ENOUGH) -> Fitted:
        """The flow's posterior, checked by fresh draws. Past that efficiency, no limit is checked."""
        laplace, target, space, seed = self.laplace, self.target, self.target.space, self.run.seed
        z = normal_draws(DRAWS, space.size, seed)
        posterior = _posterior(laplace, space, flow, flow.transform(z))
        log_weights = _check(target, flow, z[: _CHECKED if self.cost < _COSTLY else _CHECKED_IF_COSTLY])
        diagnostics = {"elbo": float(log_weights.mean())} | _describe(log_weights)
        efficiency, error, fault = diagnostics["importance_efficiency"], 0.0, ""
        if self.is_large and efficiency < _NEAR_ENOUGH:
            # Weights over so many parameters degenerate even where each marginal is right.
            if log_weights.std() > _LARGEST_MISFIT * np.sqrt(space.size):
                fault = "the posterior is far from normal, so a 95% limit may be off by 0.3 SD or more"
        elif efficiency < exact_enough:
            error = _limit_error(laplace, posterior.draws[: len(log_weights)], log_weights)
            fault = _off_by(error)
        return Fitted(posterior, diagnostics, converged, fault, error)

    def _corrected(self, found: Fitted, flow: Flow) -> Fitted:
        """With few events or groups the posterior bends, which no linear map follows. Weighted draws do."""
        efficiency, size = found.efficiency, self.target.space.size
        if self.is_large:
            is_affordable = (self.cost - _COORDINATE_COST * size) * size < _HAMILTONIAN_BUDGET
            is_needed = found.fault or efficiency < _NEAR_ENOUGH
            return self._moved(found, flow) if is_affordable and is_needed else found
        if self.cost > _MOST_COST_TO_WEIGHT:
            return found
        is_long_tailed = kurtosis(reported_values(self.laplace, found.posterior.draws)).max() > _LONG_TAILED
        if is_long_tailed or (
            efficiency < _LOW_EFFICIENCY and len(self.laplace.regression.design) < _FEW_ROWS
        ):
            return self._resampled(found, flow, _WEIGHTED_IF_HARD, _MORE_DRAWS)
        has_settled_weights = (
            bool(len(self.target.space.log_sd)) and self._has_many_rows and efficiency > _NEARLY_EXACT
        )
        if self._is_bent(flow, efficiency, has_settled_weights):
            return self._resampled(found, flow, _WEIGHTED_IF_BENT, DRAWS)
        if found.error > (_WORTH_CORRECTING_IF_NEARLY_EXACT if has_settled_weights else _WORTH_CORRECTING):
            return self._resampled(found, flow, _WEIGHTED_IF_OFF, DRAWS)
        return found

    def _is_bent(self, flow: Flow, efficiency: float, has_settled_weights: bool) -> bool:
        """A skewed axis is a sign of that, unless it is a log SD's on which the weights hardly depend."""
        space, skewness = self.target.space, flow.independent_components()[1]
        skewness[covariance_axes(self.target)] = 0
        if has_settled_weights:
            skewness[len(space.origin) :] = 0
        if self.cost < _COSTLY_FOR_A_SIGN and np.abs(skewness).max(initial=0) > _SKEWED:
            return True
        return efficiency < (_LOW_EFFICIENCY_IF_CHEAP if self.cost < _CHEAP else _LOW_EFFICIENCY)

    def _resampled(self, found: Fitted, flow: Flow, most: int, kept: int) -> Fitted:
        """With ``kept`` draws from up to ``most`` weighted ones, if those leave enough effective draws."""
        target, space, seed = self.target, self.target.space, self.run.seed
        if isinstance(target.likelihood, StandIn):
            target = Target(
                self.laplace, target.likelihood.for_weighting(np.random.default_rng([seed, 5])), space
            )
        count = min(max(power_of_two(_WEIGHTING_BUDGET / self.cost) // 2, DRAWS), most)

        def report(z: Array) -> Array:
            return reported_values(self.laplace, space.parameters(flow.transform(z))[0])

        z, log_weights = weighted_draws(partial(_log_weights, target, flow), report, space.size, count, seed)
        weights = truncated_weights(log_weights)
        if effective_size(weights) < _ENOUGH_TO_RESAMPLE:
            return found
        theta, log_sds = space.parameters(flow.transform(z))
        picked = resample(weights, min(kept, 2 * count), seed)
        posterior = Posterior.from_draws(theta[picked], self.laplace.block_sds(log_sds[picked]))
        diagnostics = found.diagnostics | {"khat": pareto_k(log_weights), "resampled_from": count}
        return Fitted(posterior, diagnostics, found.converged)

    def _moved(self, found: Fitted, flow: Flow) -> Fitted:
        """By Hamiltonian chains that start at the flow's draws, if they give enough effective draws."""
        target, sds = self.target, flow.independent_components()[0].diagonal()

        def log_density(point: Array) -> tuple[Array, Array]:
            value, gradient = target.evaluate(flow.shift + sds * point)
            return value, sds * gradient

        z = normal_draws(DRAWS, len(sds), self.run.seed)[: hamiltonian.CHAINS]
        with bar("Hamiltonian correction", None, self.run.progress) as progress:
            chains = hamiltonian.sample(
                log_density,
                (flow.transform(z) - flow.shift) / sds,
                self.run.seed,
                progress.update,
                not found.fault,
            )
        theta, log_sds = target.space.parameters(flow.shift + sds * np.vstack(list(chains)))
        ess = hamiltonian.effective_draws(reported_values(self.laplace, theta).reshape(*chains.shape[:2], -1))
        if not ess > _FEWEST_EFFECTIVE:
            return found
        posterior = Posterior.from_draws(theta, self.laplace.block_sds(log_sds), len(chains))
        return Fitted(posterior, found.diagnostics | {"ess": ess}, found.converged)

    def _beside_a_flow(self, found: Fitted) -> Fitted:
        """A Gaussian's own weights cannot show a tail that its draws never reach, so a flow judges it."""
        if found.fault or self.is_large or found.efficiency > _EXACT_ENOUGH:
            return found
        better = self.fit(USUAL_DEGREE)
        error = limit_difference(
            *(reported_values(self.laplace, own.posterior.draws) for own in (found, better))
        )
        return found._replace(fault=better.fault or _off_by(error))


def _check(target: Target, flow: Flow, z: Array) -> Array:
    """The log weights of these draws, or of their first half if that shows an all but exact fit."""
    first = _log_weights(target, flow, z[: len(z) // 2])
    if _efficiency(first) > _NEARLY_EXACT:
        return first
    return np.append(first, _log_weights(target, flow, z[len(first) :]))


def _efficiency(log_weights: Array) -> float:
    return effective_size(softmax(log_weights)) / len(log_weights)


def _describe(log_weights: Array) -> dict[str, float]:
    return {"khat": pareto_k(log_weights), "importance_efficiency": _efficiency(log_weights)}


def _limit_error(laplace: Laplace, theta: Array, log_weights: Array) -> float:
    """How far the importance weights show these draws' 95% limits to be off, in SDs; infinite if untold.

    Pareto k alone will not do. It is often high for the tails of a prior SD, on which no result depends.
    """
    weights = truncated_weights(log_weights)
    if effective_size(weights) < _ENOUGH_TO_CHECK:
        return np.inf
    return limit_error(reported_values(laplace, theta), weights)


def _off_by(error: float) -> str:
    if error == np.inf:
        return "it is too far from the posterior for its intervals to be checked"
    return f"a 95% limit is off by {error:.1f} SD or more" if error > _LARGEST_ERROR else ""


def _log_weights(target: Target, flow: Flow, z: Array) -> Array:
    with np.errstate(all="ignore"):
        parts = [
            target.values(flow.transform(z[rows])) - flow.log_density(z[rows])
            for rows in chunks(len(z), _CHECKED)
        ]
    return np.nan_to_num(np.concatenate(parts), nan=-1e100, neginf=-1e100)


def _placed(
    likelihood: SubsampledLikelihood | StandIn, device: Device, work: int
) -> SubsampledLikelihood | StandIn:
    if str(device) == "cpu" or (device is None and work < GPU_PAYS):
        return likelihood
    found = torch_device(device)
    return likelihood.on_device(found) if found.type == "cuda" else likelihood  # Apple's GPUs have no float64


def _posterior(laplace: Laplace, space: Coordinates, flow: Flow, u: Array) -> Posterior:
    theta, log_sds = space.parameters(u)
    if not space.is_linear:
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
