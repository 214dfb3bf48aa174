import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import semireg
from semireg.inference import hamiltonian
from semireg.inference.sampling import stratified_draws


def logistic(rows, columns):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")
    return data.assign(y=data.x0 - data.x1 > rng.logistic(size=rows))


def test_chains_reach_a_skewed_density_from_a_normal_start():
    def log_density(u):  # the logs of gamma variables
        return (2 * u - np.exp(u)).sum(1), 2 - np.exp(u)

    start = np.random.default_rng(0).normal(size=(hamiltonian.CHAINS, 30))
    chains = hamiltonian.sample(log_density, start, 0, lambda: None)
    assert_allclose(
        np.quantile(chains, [0.025, 0.5, 0.975]), stats.loggamma(2).ppf([0.025, 0.5, 0.975]), atol=0.03
    )
    assert hamiltonian.effective_draws(chains) > 500
    assert hamiltonian.effective_draws(chains + 3 * start[:, None]) < 100


def test_stratified_draws_have_exact_moments():
    draws = stratified_draws(128, 300, 0)
    assert_allclose([draws.mean(0), draws.var(0) - 1], 0, atol=1e-12)
    assert np.abs(np.corrcoef(draws.T) - np.eye(300)).mean() < 0.11


@pytest.mark.filterwarnings("ignore:separation")
def test_nearly_as_many_columns_as_rows_give_stans_intervals():
    data = logistic(110, 100)
    fit, exact = (semireg.fit("y ~ .", data, method) for method in ("tmvi", semireg.MCMC(4, 1500)))
    assert fit.diagnostics["ess"] > 1000
    errors = (fit.conf_int() - exact.conf_int()).abs().div(exact.bse, axis=0).to_numpy()
    assert errors.mean() < 0.07
    assert errors.max() < 0.25
    with pytest.warns(semireg.SemiregWarning, match="far from normal"):
        semireg.fit("y ~ .", data, "gauss_vi")


@pytest.mark.parametrize("method", ["tmvi", "gauss_vi"])
def test_a_nearly_normal_posterior_needs_no_chains(method):
    data = logistic(1000, 90).assign(y=lambda rows: rows.x0 + np.random.default_rng(1).normal(size=1000))
    fit, least_squares = (semireg.fit("y ~ .", data, each, family="gaussian") for each in (method, "mle"))
    assert "ess" not in fit.diagnostics
    assert (fit.conf_int() - least_squares.conf_int()).abs().max().max() < 0.1 * least_squares.bse.min()
