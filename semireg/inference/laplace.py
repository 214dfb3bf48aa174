"""A regression's mode and curvature, with each learnt prior scale set by MacKay's evidence updates."""

from dataclasses import dataclass

import numpy as np

from semireg.inference import newton
from semireg.inference.likelihood import Likelihood, QuadraticApproximation, RowLikelihood
from semireg.inference.merging import likelihood_of
from semireg.inference.priors import SCALE_PRIOR, half_t, weight_prior, weight_prior_constant
from semireg.inference.regression import Regression
from semireg.util.arrays import Array

SMALLEST_SD = 1e-5  # as a share of the block's scale; it keeps precisions finite
PRUNED = 0.01  # a learnt block with fewer effective parameters than this is switched off


@dataclass(frozen=True)
class Laplace:
    """``fit`` expands the likelihood alone at the mode; ``precision`` includes the prior.

    For each block, ``sds`` is its prior SD and ``gamma`` the number of its weights that the data determine.
    """

    regression: Regression
    likelihood: Likelihood
    mode: Array
    fit: QuadraticApproximation
    precision: Array
    covariance: Array
    sds: Array
    gamma: Array
    log_evidence: float
    converged: bool

    def block_sds(self, log_learnt: Array) -> Array:
        """Every block's SD, (draws, blocks), given the logs of the learnt ones."""
        sds = np.tile(self.sds, (len(log_learnt), 1))
        sds[:, [block.learnt for block in self.regression.blocks]] = np.exp(log_learnt)
        return sds


class Penalised:
    """The log posterior for given block SDs. With ``bayesian``, scales have their half-t priors."""

    def __init__(self, regression: Regression, bayesian: bool = False) -> None:
        self.regression, self.bayesian = regression, bayesian
        self.scales = np.array([block.scale for block in regression.blocks])
        self.learnt = np.array([block.learnt for block in regression.blocks], bool)
        self.sizes = np.array([block.size for block in regression.blocks], int)
        self.floors = np.array(
            [max(b.floor, SMALLEST_SD * b.scale) if b.learnt else 0 for b in regression.blocks]
        )
        self._owner = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self._mixing, self._centre = weight_prior(regression, np.ones(len(self.sizes)))
        self._linear = len(regression.centre)
        # The slope, by each log scale, of the volume that the weights' posterior adds to the evidence.
        self.tilt = np.zeros(len(regression.aux_start))
        self.set_sds(np.where(self.learnt, np.maximum(self.scales / 2.5, self.floors), self.scales))

    def set_sds(self, sds: Array) -> None:
        self.sds, self.alpha = sds, sds[self._owner] ** -2.0
        linear = slice(self._linear)
        self._precision = np.diag(self.alpha)
        self._precision[linear, linear] = (
            self._mixing[linear, linear].T * self.alpha[linear]
        ) @ self.regression.mixing

    def _deviation(self, point: Array) -> Array:
        return self._mixing @ point[: self.regression.width] - self._centre

    def _aux_prior(self, aux: Array) -> tuple[Array, Array, Array]:
        if self.bayesian:
            return half_t(aux, SCALE_PRIOR * self.regression.unit)
        # A faint wall gives a finite mode where the estimate of a scale is zero.
        wall = 1e-7 * self.regression.unit * np.exp(-aux)
        return self.tilt * aux - wall, self.tilt + wall, wall

    def log_prior(self, point: Array) -> float:
        """Up to a constant, which depends on the SDs."""
        return (
            self._aux_prior(point[self.regression.width :])[0].sum()
            - self.alpha @ self._deviation(point) ** 2 / 2
        )

    def add_prior(self, fit: QuadraticApproximation, point: Array) -> QuadraticApproximation:
        width = self.regression.width
        _, slope, curvature = self._aux_prior(point[width:])
        information = fit.information.copy()
        information[:width, :width] += self._precision
        information[width:, width:] += np.diag(curvature)
        gradient = fit.gradient + np.concatenate(
            [-(self.alpha * self._deviation(point)) @ self._mixing, slope]
        )
        return QuadraticApproximation(fit.value + self.log_prior(point), gradient, information)

    def gamma(self, covariance: Array) -> Array:
        """Count the weights in each block that the data determine."""
        linear = slice(self._linear)
        variance = covariance.diagonal()[: self.regression.width].copy()
        variance[linear] = (self.regression.mixing @ covariance[linear, linear] * self.regression.mixing).sum(
            1
        )
        return np.bincount(self._owner, 1 - self.alpha * variance, len(self.sizes)).clip(0)

    def update(self, point: Array, gamma: Array) -> None:
        """One step towards the SDs that maximise the evidence, times their prior if they have one."""
        squares = np.bincount(self._owner, self._deviation(point) ** 2, len(self.sizes))
        sds, learnt = self.sds.copy(), self.learnt
        if self.bayesian:
            pull = 1 - half_t(np.log(sds[learnt]), self.scales[learnt])[1]
            sds[learnt] = np.sqrt((squares + sds**2)[learnt] / (gamma[learnt] + pull))
        else:
            sds[learnt] = np.sqrt(squares[learnt] / np.maximum(gamma[learnt], 1e-12))
            if self.regression.family.least_squares and self.regression.group is None:
                self.tilt[0] = gamma.sum()  # the residual SD pays for the weights fitted, as in least squares
        sds[learnt] = sds[learnt].clip(self.floors[learnt], 1e3 * self.scales[learnt])
        self.set_sds(sds)

    def log_evidence(self, fit: QuadraticApproximation, point: Array) -> float:
        """The Laplace approximation to the marginal likelihood, at these SDs and auxiliary parameters."""
        width = self.regression.width
        volume = (
            width * np.log(2 * np.pi)
            - np.linalg.slogdet(fit.information[:width, :width] + self._precision)[1]
        )
        penalty = self.alpha @ self._deviation(point) ** 2
        return float(fit.value + (volume - penalty) / 2 + weight_prior_constant(self.regression, self.sds))

    def settle(self, fit: QuadraticApproximation, point: Array, most: int = 300) -> Array:
        """Run the updates on the likelihood's quadratic expansion, which needs no pass over the rows."""
        width, before = self.regression.width, np.full(len(self.sds), np.inf)
        for _ in range(most):
            _, gradient, information = self.add_prior(fit, point)
            covariance = newton.inverse(information[:width, :width])
            gamma = self.gamma(covariance)
            self.update(point[:width] + covariance @ gradient[:width], gamma)
            if np.abs(gamma - before).max(initial=0) < 1e-5:
                break
            before = gamma
        return gamma


def approximate(regression: Regression, bayesian: bool = False) -> Laplace:
    """Fit the regression. With ``bayesian``, find the mode that samplers and flows start from."""
    likelihood, penalised = likelihood_of(regression), Penalised(regression, bayesian)
    point = _start(regression, likelihood, penalised)
    last: tuple[Array, QuadraticApproximation] | None = None

    def fit_at(point: Array) -> QuadraticApproximation:
        nonlocal last
        if last is None or not np.array_equal(last[0], point):
            last = point, likelihood.expand(point)
        return last[1]

    adapts = penalised.learnt.any() or (regression.family.least_squares and not bayesian)
    # Only a point estimate is read to many digits.
    tolerance = 1e-6 if bayesian else newton.TOLERANCE
    before, settled = np.full(len(regression.blocks), np.inf), not adapts
    for _ in range(100):
        point, posterior, found = newton.maximise(
            lambda x: penalised.add_prior(fit_at(x), x),
            point,
            regression.width,
            tolerance if settled else 1e-3,
        )
        if settled:
            break
        gamma = penalised.settle(fit_at(point), point)
        if regression.group is not None and penalised.learnt.any() and not bayesian:
            penalised.tilt = _volume_slopes(
                likelihood, point, posterior.information[: regression.width, : regression.width]
            )
        settled, before = np.abs(gamma - before).max(initial=0) < (1e-2 if bayesian else 1e-3), gamma
        if settled and not bayesian:
            penalised.set_sds(np.where(penalised.learnt & (gamma < PRUNED), penalised.floors, penalised.sds))
    covariance, fit = newton.inverse(posterior.information), fit_at(point)
    return Laplace(
        regression,
        likelihood,
        point,
        fit,
        posterior.information,
        covariance,
        penalised.sds,
        penalised.gamma(covariance),
        penalised.log_evidence(fit, point),
        bool(found and settled),
    )


def _volume_slopes(likelihood: Likelihood, point: Array, precision: Array) -> Array:
    """Without these, a random intercept's SD is too small by what penalised weights have absorbed."""
    covariance, here = newton.inverse(precision), likelihood.expand_weights(point).information
    moved = point + 1e-3 * np.eye(len(point))[len(precision) :]
    return np.array(
        [np.vdot(covariance, here - likelihood.expand_weights(x).information) / 2e-3 for x in moved]
    )


def _start(regression: Regression, likelihood: Likelihood, penalised: Penalised) -> Array:
    point = np.concatenate(
        [regression.start, np.zeros(regression.width - len(regression.start)), regression.aux_start]
    )
    if isinstance(likelihood, RowLikelihood) and likelihood.size > 100_000:
        # The first steps are taken on a sample, under a ridge that keeps its rare columns finite.
        rows = np.arange(0, likelihood.size, likelihood.size // 25_000)
        sample, origin = likelihood.take(rows, np.ones(len(rows))), point
        ridge = np.where(np.arange(len(point)) < regression.width, regression.unit**-2, 1.0)

        def expand(x: Array) -> QuadraticApproximation:
            value, gradient, information = penalised.add_prior(sample.expand(x), x)
            pull = ridge * (x - origin)
            return QuadraticApproximation(
                value - pull @ (x - origin) / 2, gradient - pull, information + np.diag(ridge)
            )

        point = newton.maximise(expand, point, regression.width, 1.0)[0]
    return point


def row_information(regression: Regression, mode: Array | None = None) -> Array:
    """How much each row says about its own place on the link scale, at the mode."""
    mode = approximate(regression).mode if mode is None else mode
    eta = regression.design @ mode[: regression.width] + regression.offset
    aux = mode[regression.width : len(mode) - (regression.group is not None), None]
    return regression.family.curvature(regression.y[:, None], eta[:, None], aux)[:, 0]
