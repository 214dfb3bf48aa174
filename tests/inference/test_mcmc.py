"""The Stan program, its draws, and the export to ArviZ."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from cmdstanpy import CmdStanModel
from exact import german_credit
from numpy.testing import assert_allclose
from regressions import FAMILIES, example
from scipy import stats

import semireg
from semireg.datasets import simulate_cohort
from semireg.inference.laplace import approximate
from semireg.inference.merging import likelihood_of
from semireg.inference.methods.mcmc import stan_data
from semireg.inference.methods.toolchain import executable
from semireg.inference.subsampling import SubsampledLikelihood
from semireg.inference.target import Target, coordinates

with warnings.catch_warnings(action="ignore"):
    import arviz as az


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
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
        sd, s = np.exp(theta[0, -1]), (data["group_strength"] + np.exp(-2 * theta[0, -1])) ** -0.5
        b = s * ((data["group_pull"] + data["group_slope"] @ theta[0, : regression.width]) * s + z)
        given = likelihood_of(replace(regression, group=None, offset=regression.offset + b[regression.group]))
        expected += given.values(theta[:, :-1]) + (stats.norm.logpdf(b, 0, sd) + np.log(s)).sum()
        expected -= laplace.likelihood.values(theta)
    free, shrunk, scales = np.split(u[0], np.cumsum([data["n_free"], data["n_shrunk"]]))
    point = {"free": free, "shrunk": shrunk, "scales": scales, "intercepts": z}
    found = CmdStanModel(exe_file=executable()).log_prob(point, data, sig_figs=12).iloc[0]
    assert found["lp__"] == pytest.approx(expected[0], abs=1e-7)
    if not grouped:
        assert_allclose(found.iloc[1:], gradient[0], atol=1e-7)


def test_german_credit_within_monte_carlo_error(shared_data):
    data, reference = german_credit(shared_data)
    fit = semireg.fit("y ~ .", data, "mcmc", prior=semireg.Normal(0, 1))
    ess = fit.diagnostics["ess"]
    assert ((fit.params - reference["mean"]) / reference["sd"]).abs().max(skipna=False) < 4 / np.sqrt(ess)
    assert (fit.bse / reference["sd"] - 1).abs().max() < 0.06
    assert fit.converged
    assert fit.diagnostics["divergences"] == 0


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("malignant ~ s(age) + size + (1 | patient)", "bernoulli"),
        ("grade ~ age + size + (1 | centre)", "ordinal"),
        ("visits ~ age + sex", "negbinomial"),
    ],
)
def test_tmvi_agrees_with_mcmc(formula, family):
    data = simulate_cohort(600, patient_sd=1.5)
    exact, quick = (semireg.fit(formula, data, method, family=family) for method in ("mcmc", "tmvi"))
    draws = exact.draws()
    assert ((quick.draws().mean() - draws.mean()) / draws.std()).abs().max() < 0.2
    assert (quick.bse / exact.bse - 1).abs().max() < 0.12


def test_too_few_draws_are_reported():
    with pytest.warns(semireg.SemiregWarning, match="effective sample size is only"):
        fit = semireg.fit("malignant ~ age", simulate_cohort(200), semireg.MCMC(chains=2, draws=30))
    assert fit.draws().shape == (60, 2)
    assert "MCMC is unreliable" in str(fit.summary())


@pytest.mark.filterwarnings(
    "ignore:the variational approximation is poor"
)  # a Gaussian, for a smooth's scale
@pytest.mark.parametrize("method", ["tmvi", "gauss_vi", "evidence_ard", "mcmc"])
def test_arviz_reads_every_bayesian_fit(method):
    data = simulate_cohort(400)
    fit = semireg.fit("thickness ~ size + s(age, k=5)", data, method, family="gaussian")
    exported = fit.to_arviz(log_likelihood=True)
    table = az.summary(exported, var_names=["size", "sigma"], round_to=6)
    assert_allclose(table["mean"].astype(float), [fit.params["size"], fit.scales["sigma"]], rtol=0.01)
    assert table["r_hat"].astype(float).max() < 1.02
    loo = az.loo(exported, pointwise=True)
    in_sample = stats.norm.logpdf(data.thickness, fit.fittedvalues, fit.scales["sigma"]).sum()
    assert in_sample - 8 < (loo.elpd_loo if az.__version__.startswith("0.") else loo.elpd) < in_sample - 2


def test_arviz_plots_names_with_slashes():
    fit = semireg.fit("grade ~ site", simulate_cohort(300), family="ordinal")
    exported = fit.to_arviz(log_likelihood=False)
    assert len(exported.posterior.data_vars) == len(fit.params) + len(fit.scales)
    assert not hasattr(exported, "log_likelihood")
    with warnings.catch_warnings(action="ignore"):
        assert az.plot_trace(exported) is not None


def test_mle_has_no_posterior_to_export():
    with pytest.raises(semireg.SemiregError, match="no posterior"):
        semireg.fit("malignant ~ age", simulate_cohort(200), "mle").to_arviz()
