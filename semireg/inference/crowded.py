"""A Gaussian regression with nearly as many weights as rows, or more.

The weights can then fit every row, so the joint density has its mode at ``sigma = 0``, in a funnel that no
flow or sampler gets out of. But given ``sigma`` the weights are normal. So they are integrated out, and
``sigma`` alone is put on a grid. Learnt prior SDs are held at their estimates.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from semireg.inference import newton
from semireg.inference.evidence import BlockPrior
from semireg.inference.laplace import Laplace
from semireg.inference.merging import likelihood_of
from semireg.inference.posterior import DRAWS, Posterior
from semireg.inference.priors import scale_prior, weight_prior
from semireg.inference.regression import Regression
from semireg.inference.sampling import normal_draws
from semireg.util.arrays import Array

_CROWDED = 2 / 3  # weights for each row
_LOG_SIGMAS = np.linspace(-12, 4, 3201)  # in effect scales
_MOST_ROUNDS, _SETTLED = 50, 1e-3  # of updating learnt SDs; the latter in effective parameters


def is_crowded(regression: Regression, bayesian: bool) -> bool:
    """Estimates that count the residual degrees of freedom hold up until there are none."""
    if not regression.family.least_squares or regression.group is not None:
        return False
    has_prior = all(np.isfinite(block.scale) for block in regression.blocks)
    return has_prior and regression.width >= (_CROWDED if bayesian else 1) * len(regression.response)


@dataclass(frozen=True)
class _Spectrum:
    """The weights are ``origin + axes @ u``, where ``u`` has a standard normal prior.

    The rows measure each ``sizes * u`` once, as ``measured``, with errors of SD ``sigma``. ``log_sigmas``
    have the posterior ``mass``.
    """

    origin: Array
    axes: Array
    sizes: Array
    measured: Array
    log_sigmas: Array
    mass: Array

    @classmethod
    def of(cls, regression: Regression, sds: Array) -> Self:
        (root, target), response = weight_prior(regression, sds), regression.response
        from_prior, scale = np.linalg.inv(root), np.sqrt(response.weights)
        origin = from_prior @ target
        errors = (response.value - regression.offset - regression.design @ origin) * scale
        columns = regression.design @ from_prior * scale[:, None]
        left, sizes, right = np.linalg.svd(columns, full_matrices=regression.width > len(response))
        measured: Array = errors @ left
        unexplained = np.sum((errors - left @ measured) ** 2)
        log_sigmas = _LOG_SIGMAS + np.log(regression.effect_scale)
        variances = sizes**2 + np.exp(2 * log_sigmas[:, None])
        log_density = (
            scale_prior(regression, log_sigmas[:, None]).value[:, 0]
            - (np.log(variances) + measured**2 / variances).sum(1) / 2
            - (response.count - len(sizes)) * log_sigmas
            - unexplained * np.exp(-2 * log_sigmas) / 2
        )
        sizes, measured = (np.pad(own, (0, regression.width - len(own))) for own in (sizes, measured))
        return cls(origin, from_prior @ right.T, sizes, measured, log_sigmas, softmax(log_density))

    def log_sigma(self, probabilities: Array | float) -> Array:
        """Its posterior quantiles."""
        return np.asarray(np.interp(probabilities, self.mass.cumsum() - self.mass / 2, self.log_sigmas))

    def given(self, log_sigmas: Array) -> tuple[Array, Array]:
        """The mean and the variance of ``u``, each (values of sigma, weights)."""
        noise = np.exp(2 * log_sigmas)[:, None]
        return self.sizes * self.measured / (self.sizes**2 + noise), noise / (self.sizes**2 + noise)


def approximate_crowded(regression: Regression, bayesian: bool) -> Laplace:
    """At the posterior median of ``sigma``, which is taken as independent of the weights."""
    prior, likelihood = BlockPrior(regression, bayesian), likelihood_of(regression)
    layout, before = regression.layout, np.full(len(regression.blocks), np.inf)
    for _ in range(_MOST_ROUNDS):
        spectrum, sds = _Spectrum.of(regression, prior.sds), prior.sds
        log_sigma = np.atleast_1d(spectrum.log_sigma(0.5))
        point = np.append(spectrum.origin + spectrum.axes @ spectrum.given(log_sigma)[0][0], log_sigma)
        fit = likelihood.expand(point)
        gamma = prior.settle(fit, point) if prior.learnt.any() else np.zeros(1)
        if settled := not prior.learnt.any() or np.abs(gamma - before).max() < _SETTLED:
            break
        before = gamma
    prior.set_sds(sds)
    precision = prior.add_to(fit, point).information
    precision[layout.aux], precision[:, layout.aux] = 0, 0
    precision[layout.aux, layout.aux] = 1 / (spectrum.mass @ (spectrum.log_sigmas - log_sigma) ** 2 + 1e-9)
    covariance = newton.inverse(precision)
    gamma, evidence = prior.effective_parameters(covariance), prior.log_evidence(fit, point)
    return Laplace(
        regression, likelihood, point, fit, precision, covariance, sds, gamma, evidence, bool(settled)
    )


def exact_posterior(laplace: Laplace, seed: int) -> Posterior:
    """Independent draws, with the exact mean and covariance."""
    spectrum, width = _Spectrum.of(laplace.regression, laplace.sds), laplace.regression.width
    log_sigmas = spectrum.log_sigma(np.random.default_rng(seed).permutation(DRAWS) / DRAWS + 0.5 / DRAWS)
    means, variances = spectrum.given(log_sigmas)
    u = means + np.sqrt(variances) * normal_draws(DRAWS, width, seed)
    between = Posterior.from_draws(
        np.column_stack([spectrum.origin + means @ spectrum.axes.T, log_sigmas]), laplace.sds
    )
    covariance, weights = between.covariance, laplace.layout.weights
    covariance[weights, weights] += spectrum.axes * variances.mean(0) @ spectrum.axes.T
    draws = np.column_stack([spectrum.origin + u @ spectrum.axes.T, log_sigmas])
    return Posterior(between.mean, covariance, draws, laplace.sds[None])
