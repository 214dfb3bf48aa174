"""Weighted draws and their resampling, against densities whose limits are known."""

import numpy as np
import pytest
from scipy import stats

from semireg.inference.importance import resample, truncated_weights
from semireg.inference.mixture import weighted_draws

LIMITS = [0.025, 0.975]


def funnel(z):
    """The log weights of standard normal draws, where the second variable's log SD is 0.4 times the first."""
    return stats.norm.logpdf(z[:, 1], scale=np.exp(0.4 * z[:, 0])) - stats.norm.logpdf(z[:, 1])


@pytest.mark.parametrize("seed", range(4))
def test_the_mixture_reaches_the_tails_of_a_funnel(seed):
    z, log_weights = weighted_draws(funnel, lambda z: z, 10, 16_384, seed)
    weights = truncated_weights(log_weights)
    first = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    limits = np.quantile(z[resample(weights, 16_384, seed), :2], LIMITS, axis=0)
    mass = stats.norm.cdf(limits[:, 1, None] / np.exp(0.4 * first)).mean(1)
    assert np.abs(limits[:, 0] - stats.norm.ppf(LIMITS)).max() < 0.05
    assert np.abs(mass - LIMITS).max() < 0.002
    assert np.exp(log_weights).mean() == pytest.approx(1, abs=0.01)


def test_resampling_follows_the_weights_and_not_their_last_digits():
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.full(16_384, 5))
    picks = resample(weights, 4096, 1)
    assert np.abs(np.bincount(picks, minlength=len(weights)) - 4096 * weights).max() < 1
    assert np.array_equal(resample(weights * (1 + 1e-7 * rng.normal(size=len(weights))), 4096, 1), picks)
