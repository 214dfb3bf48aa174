"""Likelihoods, derivatives and diagnostics against independent computations."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from regressions import FAMILIES, example
from scipy import integrate, stats
from scipy.special import expit

import semireg
from semireg.datasets import simulate_cohort
from semireg.inference.diagnostics import convergence, pareto_k
from semireg.inference.laplace import approximate
from semireg.inference.merging import likelihood_of
from semireg.inference.subsampling import SubsampledLikelihood
from semireg.inference.target import Target, coordinates


def scipy_log_mass(name, y, eta, aux):
    if name == "ordinal":
        cuts = np.concatenate([[-np.inf, 0], np.cumsum(np.exp(aux)), [np.inf]])
        return np.log(expit(eta - cuts[y.astype(int)]) - expit(eta - cuts[y.astype(int) + 1]))
    if name == "negbinomial":
        return stats.nbinom.logpmf(y, np.exp(-aux[0]), expit(-eta - aux[0]))
    if name == "gaussian":
        return stats.norm.logpdf(y, eta, np.exp(aux[0]))
    return (
        stats.bernoulli.logpmf(y, expit(eta)) if name == "bernoulli" else stats.poisson.logpmf(y, np.exp(eta))
    )


def slopes(function, point, step=1e-5):
    return np.array(
        [(function(point + d) - function(point - d)) / (2 * step) for d in step * np.eye(len(point))]
    )


def somewhere(regression):
    return np.random.default_rng(0).normal(0, 0.3, regression.width + len(regression.aux_start))


@pytest.mark.parametrize("name", FAMILIES)
def test_likelihood_is_scipys(name):
    regression = example(name)
    point, width = somewhere(regression), regression.width
    expected = scipy_log_mass(
        name, regression.y, regression.design @ point[:width] + regression.offset, point[width:]
    )
    assert likelihood_of(regression).values(point[None])[0] == pytest.approx(expected.sum())


@pytest.mark.parametrize("name", FAMILIES)
def test_intercepts_are_integrated_out(name):
    regression = example(name, grouped=True)
    point, width = somewhere(regression), regression.width
    eta = regression.design @ point[:width] + regression.offset
    found = likelihood_of(regression).unit_values(point[None])[:, 0]
    for group in range(3):
        rows = regression.group == group

        def joint(b, rows=rows):
            mass = scipy_log_mass(name, regression.y[rows], eta[rows] + b, point[width:-1])
            return np.exp(mass.sum()) * stats.norm.pdf(b, 0, np.exp(point[-1]))

        assert found[group] == pytest.approx(np.log(integrate.quad(joint, -8, 8, epsabs=0)[0]), abs=1e-5)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_derivatives(name, grouped):
    regression = example(name, grouped)
    likelihood, point = likelihood_of(regression), somewhere(regression)
    found = likelihood.expand(point)
    assert_allclose(found.gradient, slopes(lambda x: likelihood.values(x[None])[0], point), atol=1e-3)
    assert_allclose(
        found.information, -slopes(lambda x: likelihood.evaluate(x[None])[1][0], point), atol=5e-3
    )
    assert_allclose(likelihood.unit_scores(point).sum(0), found.gradient, atol=1e-6)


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
        scipy_log_mass("gaussian", regression.y, regression.design @ w + regression.offset, logs).sum()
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
        return stats.multivariate_normal.logpdf(regression.y, regression.offset, covariance)

    assert laplace.log_evidence == pytest.approx(evidence(laplace.sds), abs=1e-6)
    for change in ([1, 1.1, 1], [1, 0.9, 1], [1, 1, 1.1], [1, 1, 0.9]):
        assert evidence(laplace.sds * change) < laplace.log_evidence + 1e-6


cuda = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.mark.parametrize("device", ["cpu", cuda])
@pytest.mark.parametrize("name", FAMILIES)
def test_torch_gives_what_numpy_gives(name, device):
    regression = example(name)
    likelihood, theta = likelihood_of(regression), np.outer([1, -1, 0.5], somewhere(regression))
    moved = likelihood.on_device(device)
    for ours, expected in zip(moved.evaluate(theta), likelihood.evaluate(theta), strict=True):
        assert_allclose(ours, expected, rtol=1e-9)
    assert_allclose(moved.values(theta), likelihood.values(theta), rtol=1e-9)


@pytest.mark.parametrize("device", [cuda])
def test_a_posterior_is_the_same_on_the_gpu(device):
    data = simulate_cohort(2000)
    on_gpu, on_cpu = (semireg.fit("malignant ~ s(age) + size", data, device=d) for d in (device, "cpu"))
    assert_allclose(on_gpu.conf_int(), on_cpu.conf_int(), rtol=1e-3)


def test_merged_rows_give_the_same_likelihood():
    single = example("poisson")
    tripled = replace(
        single, **{name: np.repeat(getattr(single, name), 3, axis=0) for name in ("y", "design", "offset")}
    )
    merged, point = likelihood_of(tripled), somewhere(single)[None]
    assert merged.size == len(single.y)
    assert merged.values(point) == pytest.approx(3 * likelihood_of(single).values(point))


@pytest.fixture(scope="module")
def az():
    with warnings.catch_warnings(action="ignore"):
        import arviz
    return arviz


@pytest.mark.parametrize("shape", [-0.2, 0.3, 0.9])
def test_pareto_k_finds_the_tail(shape):
    found = [
        pareto_k(np.log(stats.genpareto.rvs(shape, size=20_000, random_state=seed))) for seed in range(10)
    ]
    assert np.mean(found) == pytest.approx(shape, abs=0.07)


@pytest.mark.parametrize(("memory", "gap"), [(0.0, 0.0), (0.9, 0.0), (-0.3, 0.0), (0.5, 1.0)])
def test_convergence_figures_are_arvizs(az, memory, gap):
    chains = np.random.default_rng(0).normal(size=(4, 1000))
    for i in range(1, 1000):
        chains[:, i] += memory * chains[:, i - 1]
    chains[0] += gap
    rhat, ess = convergence(chains[..., None])
    assert rhat[0] == pytest.approx(float(az.rhat(chains)), abs=1e-6)
    assert ess[0] == pytest.approx(float(az.ess(chains)), rel=0.05)
