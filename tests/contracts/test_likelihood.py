"""Every registered family's likelihood against SciPy, finite differences, quadrature, torch and Stan."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from cases import OUTCOMES
from cmdstanpy import CmdStanModel
from numpy.testing import assert_allclose
from regressions import example, example_with_rows, slopes, somewhere
from scipy import stats
from scipy.special import logsumexp

from semireg.families import FAMILIES
from semireg.inference.laplace import approximate
from semireg.inference.merging import likelihood_of
from semireg.inference.methods.stan_program import stan_data
from semireg.inference.methods.toolchain import executable
from semireg.inference.subsampling import SubsampledLikelihood
from semireg.inference.target import Target, coordinates

plain_and_grouped = pytest.mark.parametrize(
    ("name", "random"),
    [
        *((name, random) for name in FAMILIES for random in (None, "slope")),
        *((name, "crossed") for name in ("bernoulli", "gaussian", "negbinomial", "competing_risks")),
    ],
)
cuda = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


def log_sd(name):
    """Effects on a log SD are far from normal where it fits as badly as at an arbitrary point."""
    return -2.5 if name == "gaussian_sigma" else -0.7


@pytest.mark.parametrize("name", list(FAMILIES))
def test_likelihood_is_scipys(name):
    regression, rows = example_with_rows(name)
    point = somewhere(regression)
    expected = OUTCOMES[name].log_mass(
        rows, regression.link(point), point[regression.width :], regression.family
    )
    assert likelihood_of(regression).values(point[None])[0] == pytest.approx(expected.sum())


@pytest.mark.parametrize("random", ["intercept", "slope"])
@pytest.mark.parametrize("name", list(FAMILIES))
def test_effects_are_integrated_out(name, random):
    regression, outcome = example_with_rows(name, random)
    point, layout, (grouping,) = somewhere(regression), regression.layout, regression.groupings
    point[layout.log_sds] += log_sd(name)
    found = likelihood_of(regression).unit_values(point[None])[:, 0]
    sds, correlation = np.exp(point[layout.log_sds]), np.tanh(point[-1]) * (random == "slope")
    law = stats.multivariate_normal(
        0 * sds, np.outer(sds, sds) * (correlation + (1 - correlation) * np.eye(len(sds)))
    )
    grid = np.array(list(product(np.arange(-7, 7, 0.3), repeat=len(sds)))) * sds
    for group in range(2):
        rows = np.tile(np.flatnonzero(grouping.codes == group), len(grid))
        eta = np.atleast_2d(regression.link(point))[:, rows]
        for values, effects, k in zip(grouping.values.T, grid.T, grouping.predictors, strict=True):
            eta[k] += values[rows] * effects.repeat(len(rows) // len(grid))
        eta = eta if regression.family.multi_predictor else eta[0]
        mass = OUTCOMES[name].log_mass(outcome.iloc[rows], eta, point[layout.aux], regression.family)
        joint = np.reshape(mass, (len(grid), -1)).sum(1) + law.logpdf(grid)
        expected = logsumexp(joint) + np.log(0.3 * sds).sum()
        assert found[group] == pytest.approx(expected, abs=1e-5 if random == "intercept" else 1e-4)


@plain_and_grouped
def test_derivatives(name, random):
    regression = example(name, random)
    likelihood, point = likelihood_of(regression), somewhere(regression)
    point[regression.layout.log_sds] += log_sd(name)
    found = likelihood.expand(point)
    assert_allclose(found.gradient, slopes(lambda x: likelihood.values(x[None])[0], point), atol=1e-3)
    exact = regression.layout.logs if random == "crossed" else slice(None)  # see ``expand_weights`` there
    expected = -slopes(lambda x: likelihood.evaluate(x[None])[1][0], point, step=1e-3 if random else 1e-5)
    assert_allclose(found.information[exact], expected[exact], atol=5e-3, rtol=5e-3 * bool(random))
    if random != "crossed":
        assert_allclose(likelihood.unit_scores(point).sum(0), found.gradient, atol=1e-6)


@pytest.mark.parametrize("device", ["cpu", cuda])
@pytest.mark.parametrize("name", list(FAMILIES))
def test_torch_gives_what_numpy_gives(name, device):
    regression = example(name)
    likelihood, theta = likelihood_of(regression), np.outer([1, -1, 0.5], somewhere(regression))
    moved = likelihood.on_device(device)
    for ours, expected in zip(moved.evaluate(theta), likelihood.evaluate(theta), strict=True):
        assert_allclose(ours, expected, rtol=1e-9)
    assert_allclose(moved.values(theta), likelihood.values(theta), rtol=1e-9)


@plain_and_grouped
def test_weights_and_merged_rows_are_repeated_rows(name, random):
    single, times = example(name, random), 1 + np.arange(80) % 3
    rows = np.arange(80).repeat(times)
    repeated, weighted = single.take(rows), replace(single, response=single.response.times(times))
    assert len(likelihood_of(repeated).response) == 80
    expected = likelihood_of(repeated, merge=False).expand(somewhere(single))
    for regression in (repeated, weighted):
        for found, part in zip(likelihood_of(regression).expand(somewhere(single)), expected, strict=True):
            assert_allclose(found, part, rtol=1e-5, atol=1e-3 if random else 1e-5)
    for start in (single.family.null_intercepts, single.family.effect_scale, single.family.aux_start):
        assert_allclose(start(weighted.response, weighted.offset), start(repeated.response, repeated.offset))


@plain_and_grouped
def test_stan_and_python_have_one_log_density(name, random):
    regression, rng = example(name, random), np.random.default_rng(1)
    laplace = approximate(regression, bayesian=True)
    space = coordinates(laplace)
    target = Target(laplace, SubsampledLikelihood.exact(laplace), space)
    data, u = stan_data(laplace, target), rng.normal(size=(1, space.size))
    z = rng.normal(size=data["n_effects"])
    expected, gradient = target.evaluate(u)
    if random:  # Stan keeps the effects, so swap their integral for the density at these values
        theta = space.unpack(u).theta
        expected += joint_density(laplace, theta, z) - laplace.likelihood.values(theta)
    free, shrunk, scales = np.split(u[0], np.cumsum([data["n_free"], data["n_shrunk"]]))
    point = {"free": free, "shrunk": shrunk, "scales": scales, "effects": z}
    found = CmdStanModel(exe_file=executable(FAMILIES[name])).log_prob(point, data, sig_figs=12).iloc[0]
    assert found["lp__"] == pytest.approx(expected[0], abs=1e-6)
    if not random:
        assert_allclose(found.iloc[1:], gradient[0], atol=1e-7)


def joint_density(laplace, theta, z):
    """Of the rows and of the standardised effects ``z``."""
    regression, effects, total, moves = laplace.regression, laplace.effects, 0.0, np.empty(0)
    offset, each = regression.offset.copy(), [effects.integrated, *effects.others]
    normals = np.split(z, np.cumsum([own.size for own in regression.groupings])[:-1])
    for k, grouping in reversed(list(enumerate(regression.groupings))):
        factor = grouping.covariance.factor(theta[:, regression.layout.covariance_spans[k]].T)
        more = (effects.score_link() @ moves).reshape(-1, grouping.count, 1) if k == 0 and len(moves) else 0.0
        mean, root = (array[..., 0] for array in each[k].given(theta, factor, added_score=more))
        spherical = mean + np.einsum("ijg,jg->ig", root, normals[k].reshape(mean.shape))
        total += stats.norm.logpdf(spherical).sum() + np.linalg.slogdet(root.T)[1].sum()
        found = factor[..., 0] @ spherical
        moves = np.append(found - each[k].effects, moves)
        for values, own, predictor in zip(grouping.values.T, found, grouping.predictors, strict=True):
            np.atleast_2d(offset)[predictor] += values * own[grouping.codes]
    given = likelihood_of(replace(regression, groupings=(), offset=offset))
    return total + given.values(theta[:, : regression.layout.covariance.start])
