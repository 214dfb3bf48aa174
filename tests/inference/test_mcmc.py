"""The Stan program, its draws, and the export to ArviZ."""

import warnings

import arviz as az
import numpy as np
import pytest
from exact import german_credit
from numpy.testing import assert_allclose
from scipy import stats

import semireg
from semireg.datasets import simulate_cohort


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
    assert in_sample - 8 < loo.elpd < in_sample - 2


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
