"""Maximum likelihood against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.stats import norm
from statsmodels.miscmodels.ordinal_model import OrderedModel

import semireg
from semireg.datasets import simulate_cohort


def assert_same_fit(ours, theirs, tolerance=1e-6):
    names = ours.params.index
    assert set(names) <= set(theirs.params.index)
    assert_allclose(ours.params, theirs.params[names], atol=tolerance)
    assert_allclose(ours.bse, theirs.bse[names], atol=tolerance)
    assert_allclose(ours.conf_int(0.1), theirs.conf_int(0.1).loc[names], atol=3 * tolerance)
    assert_allclose(ours.pvalues, theirs.pvalues[names], atol=10 * tolerance)
    assert_allclose([ours.llf, ours.aic, ours.bic], [theirs.llf, theirs.aic, theirs.bic], atol=tolerance)


def test_logit():
    data, formula = simulate_cohort(1500), "malignant ~ age * sex + site + np.log(size)"
    ours, theirs = semireg.fit(formula, data, "mle"), smf.logit(formula, data).fit(disp=0)
    assert set(ours.params.index) == set(theirs.params.index)
    assert_same_fit(ours, theirs)
    assert_allclose(
        ours.cov_params(), theirs.cov_params().loc[ours.params.index, ours.params.index], atol=1e-8
    )
    expected = theirs.get_prediction(data.head(20)).summary_frame()[["predicted", "ci_lower", "ci_upper"]]
    assert_allclose(ours.predict(data.head(20), interval=True), expected, atol=1e-8)
    assert_allclose(ours.fittedvalues, theirs.predict(), atol=1e-8)


def test_logit_on_isic(isic):
    formula = "target ~ age + sex + site"
    assert_same_fit(semireg.fit(formula, isic, "mle"), smf.logit(formula, isic).fit(disp=0))


def test_least_squares():
    data, formula = sm.datasets.stackloss.load_pandas().data, "STACKLOSS ~ AIRFLOW + WATERTEMP + ACIDCONC"
    ours, theirs = semireg.fit(formula, data, "mle", family="gaussian"), smf.ols(formula, data).fit()
    assert_same_fit(ours, theirs)
    assert ours.scales["sigma"] == pytest.approx(np.sqrt(theirs.scale))
    expected = theirs.get_prediction(data).summary_frame()
    assert_allclose(
        ours.predict(data, interval=True), expected[["mean", "mean_ci_lower", "mean_ci_upper"]], 1e-6
    )
    assert_allclose(
        ours.predict(data, "prediction"), expected[["mean", "obs_ci_lower", "obs_ci_upper"]], 1e-5
    )


@pytest.fixture(scope="module")
def visits():
    return sm.datasets.randhie.load_pandas().data.iloc[::5].assign(years=lambda d: 1 + d.index % 3)


def test_poisson_with_offset(visits):
    with pytest.warns(semireg.SemiregWarning, match="overdispersed.*too narrow"):
        ours = semireg.fit(
            "mdvis ~ lncoins + idp + disea + offset(np.log(years))", visits, "mle", family="poisson"
        )
    theirs = smf.poisson("mdvis ~ lncoins + idp + disea", visits, exposure=visits.years).fit(disp=0)
    assert_same_fit(ours, theirs)
    assert_allclose(ours.rate_ratios()["rate_ratio"], np.exp(theirs.params[1:]), 1e-6)


def test_negative_binomial(visits):
    formula = "mdvis ~ lncoins + idp + disea"
    ours = semireg.fit(formula, visits, "mle", family="negbinomial")
    theirs = smf.negativebinomial(formula, visits).fit(disp=0, method="newton", maxiter=100)
    assert_same_fit(ours, theirs)
    assert ours.scales["dispersion"] == pytest.approx(theirs.params["alpha"], abs=1e-6)


def test_negative_binomial_without_overdispersion_is_poisson():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=3000), "y": rng.binomial(10, 0.4, 3000)})
    ours, poisson = (semireg.fit("y ~ x", data, "mle", family=name) for name in ("negbinomial", "poisson"))
    assert ours.converged
    assert ours.scales["dispersion"] < 1e-3
    assert_allclose(ours.conf_int(), poisson.conf_int(), atol=1e-4)


def test_ordinal():
    data = sm.datasets.anes96.load_pandas().data
    ours = semireg.fit("PID ~ selfLR + age + educ", data, "mle", family="ordinal")
    model = OrderedModel(data.PID, data[["selfLR", "age", "educ"]], distr="logit")
    theirs = model.fit(
        start_params=model.fit(method="bfgs", maxiter=500, disp=0).params, method="newton", disp=0
    )
    assert_same_fit(ours, theirs, 1e-4)
    assert_allclose(ours.scales, model.transform_threshold_params(theirs.params)[1:-1], atol=1e-4)
    assert_allclose(ours.predict(data), theirs.predict(), atol=1e-5)
    assert_allclose(ours.predict(data, which="linear"), theirs.predict(which="linpred"), atol=1e-4)
    assert list(ours.predict(data).columns) == list(range(7))


@pytest.mark.parametrize("method", ["mle", "tmvi"])
def test_two_ordinal_classes_are_bernoulli(method):
    data = simulate_cohort(500)
    ordinal, binary = (
        semireg.fit("malignant ~ age", data, method, family=f) for f in ("ordinal", "bernoulli")
    )
    assert ordinal.params["age"] == pytest.approx(binary.params["age"], rel=1e-3)
    assert ordinal.scales["0/1"] == pytest.approx(-binary.params["Intercept"], rel=1e-3)


def test_many_rows_take_the_same_path_to_the_estimate():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.normal(size=120_000), "rare": np.arange(120_000) % 2000 == 1})
    data["y"] = (rng.logistic(size=len(data)) < data.x + data.rare).astype(int)
    assert_same_fit(semireg.fit("y ~ x + rare", data, "mle"), smf.logit("y ~ x + rare", data).fit(disp=0))


def test_kovylov_m1(isic_table):
    order = np.arange(len(isic_table))
    np.random.RandomState(3004).shuffle(order)
    data = isic_table.assign(age=isic_table.age_approx.fillna(isic_table.age_approx.mean()))
    train, test = data.iloc[order[5300:26500]], data.iloc[order[26500:]]
    fit = semireg.fit("target ~ age", train, "mle")
    assert_allclose(fit.odds_ratios(per="sd").loc["age"], [2.025, 1.822, 2.251], atol=1e-3)
    risk = fit.predict(test)
    assert np.log(np.where(test.target, risk, 1 - risk)).mean() == pytest.approx(-0.0850, abs=1e-4)
    ranks, events = risk.rank()[test.target == 1], test.target.sum()
    assert (ranks.mean() - (events + 1) / 2) / (len(test) - events) == pytest.approx(0.658, abs=1e-3)

    bayes = semireg.fit("target ~ standardize(age)", train, prior=semireg.Normal(0, 1))
    assert_allclose(bayes.params, [-4.235, 0.697], atol=0.006)
    assert_allclose(bayes.conf_int(), [[-4.36, -4.11], [0.59, 0.80]], atol=0.012)


def test_ratios_in_other_units_and_as_highest_density():
    fit = semireg.fit("malignant ~ age + sex", simulate_cohort(400), "mle")
    mean, sd = fit.params["sex[T.male]"], fit.bse["sex[T.male]"]
    assert_allclose(
        fit.odds_ratios(per={"age": -10}).loc["age", ["upper", "lower"]],
        np.exp(-10 * fit.conf_int().loc["age"]),
    )
    mode, lower, upper = fit.odds_ratios(kind="hdi").loc["sex[T.male]"]
    assert mode == pytest.approx(np.exp(mean - sd**2), rel=0.01)
    assert np.diff(norm.cdf(np.log([lower, upper]), mean, sd))[0] == pytest.approx(0.95, abs=0.005)
    assert upper - lower < np.diff(fit.odds_ratios().loc["sex[T.male]", ["lower", "upper"]])[0]


def test_likelihood_figures_need_mle():
    fit = semireg.fit("malignant ~ age", simulate_cohort(200))
    assert not hasattr(fit, "aic")
    with pytest.raises(semireg.SemiregError, match="method='mle'"):
        _ = fit.pvalues
    with pytest.raises(semireg.SemiregError, match=r"odds_ratios\(\)"):
        fit.rate_ratios()
