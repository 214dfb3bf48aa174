"""Every registered family's likelihood against SciPy, finite differences, quadrature, torch and Stan."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from cases import OUTCOMES
from cmdstanpy import CmdStanModel
from numpy.testing import assert_allclose
from regressions import example, example_with_rows, slopes, somewhere
from scipy import integrate, stats

from semireg.families import FAMILIES
from semireg.inference.laplace import approximate
from semireg.inference.merging import likelihood_of
from semireg.inference.methods.stan_program import stan_data
from semireg.inference.methods.toolchain import executable
from semireg.inference.subsampling import SubsampledLikelihood
from semireg.inference.target import Target, coordinates

ONE_PREDICTOR = [name for name, kind in FAMILIES.items() if not kind.multi_predictor]
# Only one predictor's random intercept can be integrated out.
plain_and_grouped = pytest.mark.parametrize(
    ("name", "grouped"), [*((name, False) for name in FAMILIES), *((name, True) for name in ONE_PREDICTOR)]
)
cuda = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.mark.parametrize("name", list(FAMILIES))
def test_likelihood_is_scipys(name):
    regression, rows = example_with_rows(name)
    point = somewhere(regression)
    expected = OUTCOMES[name].log_mass(
        rows, regression.link(point), point[regression.width :], regression.family
    )
    assert likelihood_of(regression).values(point[None])[0] == pytest.approx(expected.sum())


@pytest.mark.parametrize("name", ONE_PREDICTOR)
def test_intercepts_are_integrated_out(name):
    regression, outcome = example_with_rows(name, grouped=True)
    point, width = somewhere(regression), regression.width
    eta = regression.design @ point[:width] + regression.offset
    found = likelihood_of(regression).unit_values(point[None])[:, 0]
    for group in range(3):
        rows = regression.group == group

        def joint(b, rows=rows):
            mass = OUTCOMES[name].log_mass(outcome[rows], eta[rows] + b, point[width:-1], regression.family)
            return np.exp(mass.sum()) * stats.norm.pdf(b, 0, np.exp(point[-1]))

        assert found[group] == pytest.approx(np.log(integrate.quad(joint, -8, 8, epsabs=0)[0]), abs=1e-5)


@plain_and_grouped
def test_derivatives(name, grouped):
    regression = example(name, grouped)
    likelihood, point = likelihood_of(regression), somewhere(regression)
    found = likelihood.expand(point)
    assert_allclose(found.gradient, slopes(lambda x: likelihood.values(x[None])[0], point), atol=1e-3)
    assert_allclose(
        found.information, -slopes(lambda x: likelihood.evaluate(x[None])[1][0], point), atol=5e-3
    )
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
def test_weights_and_merged_rows_are_repeated_rows(name, grouped):
    single, times = example(name, grouped), 1 + np.arange(80) % 3
    rows = np.arange(80).repeat(times)
    repeated, weighted = single.take(rows), replace(single, response=single.response.times(times))
    assert len(likelihood_of(repeated).response) == 80
    expected = likelihood_of(repeated, merge=False).expand(somewhere(single))
    for regression in (repeated, weighted):
        for found, part in zip(likelihood_of(regression).expand(somewhere(single)), expected, strict=True):
            assert_allclose(found, part, rtol=1e-5, atol=1e-5)
    for start in (single.family.null_intercepts, single.family.effect_scale, single.family.aux_start):
        assert_allclose(start(weighted.response, weighted.offset), start(repeated.response, repeated.offset))


@plain_and_grouped
def test_stan_and_python_have_one_log_density(name, grouped):
    regression, rng = example(name, grouped), np.random.default_rng(1)
    laplace = approximate(regression, bayesian=True)
    space = coordinates(laplace)
    target = Target(laplace, SubsampledLikelihood.exact(laplace), space)
    data, u = stan_data(laplace, target), rng.normal(size=(1, space.size))
    z = rng.normal(size=data["n_groups"])
    expected, gradient = target.evaluate(u)
    if grouped:
        # Stan keeps the intercepts, so swap their integral for the density at these values.
        theta = space.unpack(u)[0]
        sd, s = np.exp(theta[0, -1]), (data["group_data_precision"] + np.exp(-2 * theta[0, -1])) ** -0.5
        b = s * ((data["group_precision_mean"] + data["group_slope"] @ theta[0, : regression.width]) * s + z)
        given = likelihood_of(replace(regression, group=None, offset=regression.offset + b[regression.group]))
        expected += given.values(theta[:, :-1]) + (stats.norm.logpdf(b, 0, sd) + np.log(s)).sum()
        expected -= laplace.likelihood.values(theta)
    free, shrunk, scales = np.split(u[0], np.cumsum([data["n_free"], data["n_shrunk"]]))
    point = {"free": free, "shrunk": shrunk, "scales": scales, "intercepts": z}
    found = CmdStanModel(exe_file=executable(FAMILIES[name])).log_prob(point, data, sig_figs=12).iloc[0]
    assert found["lp__"] == pytest.approx(expected[0], abs=1e-7)
    if not grouped:
        assert_allclose(found.iloc[1:], gradient[0], atol=1e-7)
