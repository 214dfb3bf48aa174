"""A regression's log prior, and the updates of its blocks' SDs that maximise the evidence (MacKay 1992)."""

import numpy as np

from semireg.inference import newton
from semireg.inference.likelihood import QuadraticApproximation
from semireg.inference.priors import (
    LogDensity,
    half_t,
    scale_barrier,
    scale_prior,
    weight_prior,
    weight_prior_constant,
)
from semireg.inference.regression import Regression
from semireg.util.arrays import Array

PRUNED = 0.01  # a learnt block with fewer effective parameters than this is switched off
# A learnt SD's first value and limits, as multiples of its block's scale. The limits keep precisions finite.
_FIRST_SD, _SMALLEST_SD, _LARGEST_SD = 0.4, 1e-5, 1e3
_MOST_USED = 0.9  # share of the rows
_MOST_UPDATES = 300
_SETTLED, _SETTLED_START = 1e-5, 1e-3  # in effective parameters; a sampler only starts from the latter


class BlockPrior:
    """The log prior at the current block SDs. With ``bayesian``, scales have their half-t priors.

    Otherwise scales are estimated. ``logdet_gradient`` then stands in for their prior: it is the gradient, by
    each log scale, of the log volume that integrating out the weights adds to the evidence.
    """

    def __init__(self, regression: Regression, bayesian: bool = False) -> None:
        self.regression, self.layout, self.bayesian = regression, regression.layout, bayesian
        blocks = regression.blocks
        self.scales: Array = np.array([block.scale for block in blocks])
        self.learnt: Array = np.array([block.learnt for block in blocks], bool)
        self.design_effects: Array = np.array([block.design_effect for block in blocks])
        self.floors: Array = np.array(
            [max(b.floor, _SMALLEST_SD * b.scale) if b.learnt else 0 for b in blocks]
        )
        self._owner = np.repeat(np.arange(len(blocks)), [block.size for block in blocks])
        self._map, self._mean = weight_prior(regression, np.ones(len(blocks)))
        self.logdet_gradient = np.zeros(self.layout.size - self.layout.n_weights)
        self.set_sds(np.where(self.learnt, np.maximum(_FIRST_SD * self.scales, self.floors), self.scales))

    def set_sds(self, sds: Array) -> None:
        self.sds, self.alpha = sds, sds[self._owner] ** -2.0
        linear, prior_map = self.layout.linear, self.regression.prior_map
        self._precision = np.diag(self.alpha)
        self._precision[linear, linear] = (prior_map.T * self.alpha[linear]) @ prior_map

    def _deviation(self, point: Array) -> Array:
        return self._map @ point[self.layout.weights] - self._mean

    def _by_block(self, values: Array) -> Array:
        return np.bincount(self._owner, values, len(self.sds))

    def _scale_prior(self, point: Array) -> LogDensity:
        logs = point[self.layout.scales]
        if self.bayesian:
            return scale_prior(self.regression, logs)
        return scale_barrier(self.regression, logs, self.logdet_gradient)

    def log_density(self, point: Array) -> float:
        """Up to a constant, which depends on the SDs."""
        return self._scale_prior(point).value.sum() - self.alpha @ self._deviation(point) ** 2 / 2

    def add_to(self, fit: QuadraticApproximation, point: Array) -> QuadraticApproximation:
        """The log posterior's expansion at ``point``, given the log-likelihood's."""
        weights, scales = self.layout.weights, self.layout.scales
        of_scales, deviation = self._scale_prior(point), self._deviation(point)
        information = fit.information.copy()
        information[weights, weights] += self._precision
        information[scales, scales] += np.diag(of_scales.curvature)
        gradient = fit.gradient + np.concatenate([-(self.alpha * deviation) @ self._map, of_scales.slope])
        value = fit.value + (of_scales.value.sum() - self.alpha @ deviation**2 / 2)
        return QuadraticApproximation(value, gradient, information)

    def effective_parameters(self, covariance: Array) -> Array:
        """Count the weights in each block that the data determine (MacKay's gamma)."""
        linear, prior_map = self.layout.linear, self.regression.prior_map
        variance = covariance.diagonal()[self.layout.weights].copy()
        variance[linear] = (prior_map @ covariance[linear, linear] * prior_map).sum(1)
        return self._by_block(1 - self.alpha * variance).clip(0)

    def update(self, point: Array, gamma: Array) -> None:
        """One step towards the SDs that maximise the evidence, times their prior if they have one."""
        sds, learnt = self.sds.copy(), self.learnt
        squares: Array = self._by_block(self._deviation(point) ** 2)[learnt] / self.design_effects[learnt]
        counts: Array = gamma[learnt]
        if self.bayesian:
            squares += sds[learnt] ** 2
            counts += 1 - half_t(np.log(sds[learnt]), self.scales[learnt]).slope
        elif self.regression.family.least_squares and self.regression.group is None:
            # The residual variance is divided by rows - gamma, and a clustered weight uses up several rows.
            used = min(gamma @ self.design_effects, _MOST_USED * self.regression.response.count)
            self.logdet_gradient[0] = max(gamma.sum(), used)
        variances: Array = squares / counts.clip(1e-12)
        sds[learnt] = np.sqrt(variances).clip(self.floors[learnt], _LARGEST_SD * self.scales[learnt])
        self.set_sds(sds)

    def log_evidence(self, fit: QuadraticApproximation, point: Array) -> float:
        """The Laplace approximation to the marginal likelihood, at these SDs and auxiliary parameters."""
        weights = self.layout.weights
        logdet = np.linalg.slogdet(fit.information[weights, weights] + self._precision)[1]
        volume = self.layout.n_weights * np.log(2 * np.pi) - logdet
        penalty = self.alpha @ self._deviation(point) ** 2
        return float(fit.value + (volume - penalty) / 2 + weight_prior_constant(self.regression, self.sds))

    def settle(self, fit: QuadraticApproximation, point: Array) -> Array:
        """Run the updates on the likelihood's quadratic expansion, which needs no pass over the rows."""
        weights, before = self.layout.weights, np.full(len(self.sds), np.inf)
        deviation = self._deviation(point)
        for _ in range(_MOST_UPDATES):
            covariance = newton.inverse(fit.information[weights, weights] + self._precision)
            gradient = fit.gradient[weights] - (self.alpha * deviation) @ self._map
            gamma = self.effective_parameters(covariance)
            self.update(point[weights] + covariance @ gradient, gamma)
            if np.abs(gamma - before).max(initial=0) < (_SETTLED_START if self.bayesian else _SETTLED):
                break
            before = gamma
        return gamma
