"""Predictions by expansion, against those that pass a great many draws through each row."""

from dataclasses import replace

import numpy as np
import pytest
from cases import OUTCOMES, options_of, study
from numpy.testing import assert_allclose
from scipy.special import logit

import semireg
from semireg.inference.posterior import quantiles
from semireg.inference.sampling import normal_draws


def by_draws(fit, count=None):
    """The same model without the expansion; with ``count``, on so many draws of its normal posterior."""
    state = fit._state
    posterior = state.posterior
    if count:
        z = normal_draws(count, len(posterior.mean), 1)
        posterior = replace(posterior, draws=posterior.mean + z @ posterior.components.loadings.T)
    return semireg.Fit(replace(state, model=replace(state.model, expands=False), posterior=posterior))


def errors(found, exact):
    """In SDs of the prediction."""
    sd = np.asarray(exact["upper"] - exact["lower"]) / 3.92
    return np.array(
        [np.abs(np.asarray(found[name] - exact[name])) / sd for name in ("mean", "lower", "upper")]
    )


@pytest.mark.parametrize(
    ("family", "which"),
    [
        ("ordinal", "mean"),
        ("multinomial", "mean"),
        ("survival", "risk"),
        ("survival", "survival"),
        ("survival", "rmst"),
    ],
)
def test_it_is_at_least_as_accurate_as_the_usual_draws(family, which):
    data, outcome = study(family, rows=1000), OUTCOMES[family]
    fit = semireg.fit(f"{outcome.left} ~ x + site + age", data, "evidence_ard", **options_of(family))
    found, usual, exact = (
        one.predict(data.head(12), True, which=which, **outcome.predicted)
        for one in (fit, by_draws(fit), by_draws(fit, 2**15))
    )
    assert not found.equals(usual)
    assert errors(found, exact).max() < 0.08
    assert errors(found, exact).mean() < max(errors(usual, exact).mean(), 0.01)


@pytest.mark.parametrize(
    ("family", "options"), [("bernoulli", {}), ("ordinal", {}), ("poisson", {"method": "mle"})]
)
def test_it_averages_over_random_intercepts(family, options):
    data = study(family, "|")
    fit, rows = semireg.fit("y ~ x + (1 | patient)", data, family=family, **options), data.head(8)
    found = fit.predict(rows, True)
    assert errors(found, by_draws(fit).predict(rows, True)).max() < 0.15
    assert_allclose(found["mean"], fit.predict(rows), rtol=1e-9)
    assert_allclose(found.iloc[[5]], fit.predict(rows.iloc[[5]], True), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:some values are far outside")
def test_it_gives_way_to_the_draws_where_it_would_be_rough():
    data = study("ordinal", rows=60)
    fit, rows = semireg.fit("y ~ x", data, family="ordinal"), {"x": np.linspace(-8, 8, 33)}
    found = errors(*(logit(one.predict(rows, True)) for one in (fit, by_draws(fit))))
    assert found.max() < 0.15
    assert (found.max((0, 2)) < 1e-9).any()


def test_a_risk_at_time_zero_is_exactly_zero():
    data = study("survival")
    found = semireg.fit("Surv(time, y) ~ x", data).predict(data.head(3), True, times=[0, 0.5])
    assert (found.xs(0, axis=1, level=1) == 0).all(axis=None)


@pytest.mark.parametrize("count", [2, 3, 7, 100, 4096])
@pytest.mark.parametrize("probabilities", [(0.025, 0.975), (0.4, 0.41), (1e-6, 1 - 1e-6), (0.5, 0.1, 0.9)])
def test_quantiles_are_numpys(count, probabilities):
    draws = np.random.default_rng(count).normal(size=(2, 3, count))
    expected = np.quantile(draws, probabilities, axis=-1, method="hazen")
    assert_allclose(quantiles(draws, probabilities), np.moveaxis(expected, 0, -1))
