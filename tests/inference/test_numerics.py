"""Likelihoods, derivatives and diagnostics against independent computations."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from regressions import example, slopes
from scipy import stats

import semireg
from semireg.datasets import simulate_cohort
from semireg.families.links import softplus_and_slope
from semireg.inference.diagnostics import convergence, pareto_k
from semireg.inference.laplace import Guess, approximate
from semireg.inference.regression import Block
from semireg.inference.subsampling import SubsampledLikelihood, rest_at
from semireg.inference.target import Target, coordinates


@pytest.mark.parametrize("meanfield", [False, True])
def test_target_is_the_joint_density_in_its_coordinates(meanfield):
    regression = example("gaussian")
    laplace = approximate(regression, bayesian=True)
    space = coordinates(laplace, meanfield)
    target, u = (
        Target(laplace, SubsampledLikelihood.exact(laplace), space),
        np.random.default_rng(0).normal(size=space.size),
    )

    def parameters(u):
        return np.concatenate([part[0] for part in space.unpack(u[None])[:2]])

    w, logs = np.split(parameters(u), [regression.width])
    expected = (
        stats.norm.logpdf(
            regression.response.value, regression.design @ w + regression.offset, np.exp(logs[0])
        ).sum()
        + stats.norm.logpdf(w, 0, np.repeat([2.0, *np.exp(logs[1:])], [2, 3, 2])).sum()
        + (np.log(2) + stats.t.logpdf(np.exp(logs), 3, scale=[2.5, 1.0, 3.0]) + logs).sum()
        + np.linalg.slogdet(slopes(parameters, u))[1]
    )
    value, gradient = target.evaluate(u[None])
    assert value[0] == pytest.approx(expected, abs=1e-6)
    assert_allclose(gradient[0], slopes(lambda x: target.values(x[None])[0], u), atol=1e-5)


def test_log_evidence_is_exact_for_a_gaussian_and_at_its_maximum():
    regression = example("gaussian")
    laplace = approximate(regression)

    def evidence(sds):
        scaled = regression.design * np.repeat(sds, [2, 3, 2])
        covariance = scaled @ scaled.T + np.exp(2 * laplace.mode[-1]) * np.eye(len(scaled))
        return stats.multivariate_normal.logpdf(regression.response.value, regression.offset, covariance)

    assert laplace.log_evidence == pytest.approx(evidence(laplace.sds), abs=1e-6)
    for change in ([1, 1.1, 1], [1, 0.9, 1], [1, 1, 1.1], [1, 1, 0.9]):
        assert evidence(laplace.sds * change) < laplace.log_evidence + 1e-6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_posterior_is_the_same_on_the_gpu():
    data = simulate_cohort(2000)
    on_gpu, on_cpu = (semireg.fit("malignant ~ s(age) + size", data, device=d) for d in ("cuda", "cpu"))
    assert_allclose(on_gpu.conf_int(), on_cpu.conf_int(), rtol=1e-3)


@pytest.mark.parametrize("shape", [-0.2, 0.3, 0.9])
def test_pareto_k_finds_the_tail(shape):
    found = [
        pareto_k(np.log(stats.genpareto.rvs(shape, size=20_000, random_state=seed))) for seed in range(10)
    ]
    assert np.mean(found) == pytest.approx(shape, abs=0.07)


@pytest.mark.parametrize("count", [1, 4])
def test_convergence_figures_are_by_parameter(count):
    chains = np.random.default_rng(0).normal(size=(count, 4000, 3))
    for i in range(1, 4000):
        chains[:, i, 1] += 0.8 * chains[:, i - 1, 1]
    chains[0, :2000, 2] += 3
    rhat, ess = convergence(chains)
    assert rhat[:2].max() < 1.02 < 1.1 < rhat[2]
    assert_allclose(ess[:2], 4000 * count * np.array([1, (1 - 0.8) / (1 + 0.8)]), rtol=0.25)


def without_noise():
    rng, group = np.random.default_rng(0), np.arange(60) % 12
    data = pd.DataFrame({"x": rng.normal(size=60), "b": group % 2, "g": group})
    return data.assign(y=1 + 2 * data.x - data.b, same=data.b)


@pytest.mark.parametrize("method", ["tmvi", "gauss_vi"])
@pytest.mark.parametrize("formula", ["y ~ x + b", "y ~ s(x) + b", "same ~ b"])
def test_an_outcome_without_noise_gets_its_exact_fit(method, formula):
    data = without_noise()
    with pytest.warns(semireg.SemiregWarning, match="no noise"):
        fit = semireg.fit(formula, data, method, family="gaussian")
    assert fit.scales["sigma"] < 1e-6 and "no noise" in str(fit.summary())
    assert_allclose(fit.predict(data, interval=True).sub(data[formula.split()[0]], axis=0), 0, atol=1e-6)


@pytest.mark.parametrize(("formula", "sigma"), [("y ~ x + b", "~ x"), ("y ~ x + (1 | g)", None)])
def test_a_richer_model_without_noise_is_refused_by_its_cause(formula, sigma):
    with pytest.raises(semireg.SemiregError, match="no noise"):
        semireg.fit(formula, without_noise(), family="gaussian", sigma=sigma)


def test_softplus_keeps_its_digits_in_both_tails():
    t = np.append(np.linspace(-60, 100, 3201), [-700, 1e6])
    assert_allclose(softplus_and_slope(t)[0], np.logaddexp(0, t), rtol=1e-15)


def test_the_density_of_the_scales_is_their_marginal_under_a_quadratic_likelihood():
    blocks = Block("linear", 2, 2.0), Block("smooth", 5, 1.0, learnt=True)
    laplace = approximate(replace(example("bernoulli"), blocks=blocks), bayesian=True)
    space = coordinates(laplace)
    scales = np.linspace(-2, 2, 5)[:, None] * np.ones(len(space.log_sd))
    u = np.hstack([np.zeros((5, len(space.origin))), scales])
    value, gradient = space.scales_density(scales)
    assert_allclose(gradient.sum(1), (space.scales_density(scales + 1e-6)[0] - value) / 1e-6, atol=1e-4)
    fit = laplace.fit
    quadratic = SimpleNamespace(values=lambda theta: rest_at(fit, fit.information, theta - laplace.mode)[0])
    joint = Target(laplace, quadratic, space).values(u)
    assert_allclose(value - value[2], joint - joint[2], atol=0.002)


def test_a_guess_leads_to_the_same_mode():
    plain = approximate(regression := example("bernoulli"))
    again = approximate(regression, earlier=Guess(plain.mode + 0.3, plain.sds))
    assert_allclose(again.mode, plain.mode, atol=2e-3)
