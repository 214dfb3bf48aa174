"""Frequency weights are repeated rows, as counts of trials are; sampling weights have no scale."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from cases import OUTCOMES, formula_with, options_of, study
from entry_points import clinic, mle
from numpy.testing import assert_allclose
from sklearn import metrics

import semireg
from semireg import SemiregError, SemiregWarning


def weighted(data):
    return data.assign(w=np.arange(len(data)) % 4)


def repeated(data):
    return data.loc[data.index.repeat(data.w)]


@pytest.mark.parametrize("family", list(OUTCOMES))
def test_frequency_weights_are_repeated_rows(family):
    data, options = weighted(study(family, "linear terms", rows=200)), options_of(family)
    formula = formula_with("linear terms", family=family)
    fit, expected = (
        semireg.fit(formula, data, "gauss_vi", weights="w", **options),
        semireg.fit(formula, repeated(data), "gauss_vi", **options),
    )
    assert_allclose(fit.conf_int(), expected.conf_int(), atol=0.003)
    assert_allclose(fit.evaluate(data), fit.evaluate(repeated(data).drop(columns="w")), atol=1e-6)


@pytest.mark.parametrize(
    "terms",
    [
        "scale(x) + center(z) + I(x > x.median())",
        "bs(x, df=5) + ns(z, df=3)",
        "cr(x, df=4, constraints='center') + rcs(z, 4)",
        "poly(x, 2) + pd.qcut(z, 3)",
        "I(x / x.sum()) + I(z / z.std())",
        "s(x) + z",
        "s(x, by=z)",
        "te(x, z)",
    ],
)
@pytest.mark.parametrize("method", ["mle", "evidence_ard"])
@pytest.mark.filterwarnings("ignore:save.. will refuse")
def test_frequencies_reach_scales_and_knots(terms, method):
    rng = np.random.default_rng(4)
    data = pd.DataFrame({"x": rng.gamma(3, size=120), "z": rng.normal(size=120)})
    data = data.assign(
        y=np.sin(data.x) + data.z + rng.normal(size=120), w=np.ceil(data.x * np.exp(data.z / 2))
    )
    fit = semireg.fit(f"y ~ {terms}", data, method, family="gaussian", weights="w")
    expected = semireg.fit(f"y ~ {terms}", repeated(data), method, family="gaussian")
    assert_allclose(fit.conf_int(), expected.conf_int(), rtol=1e-4, atol=1e-5)
    assert_allclose(fit.curve("x"), expected.curve("x"), rtol=1e-4, atol=1e-5)


def test_huge_frequencies_count_in_proportion():
    data = pd.DataFrame({"x": [0, 0, 1, 1, 3, 3], "y": [0, 1] * 3, "w": np.array([9, 1, 3, 1, 1, 1]) * 10**9})
    plain, centred, share = (
        semireg.fit(f"y ~ {term}", data, "mle", weights="w").params.to_numpy()
        for term in ("x", "center(x)", "I(x / x.sum())")
    )
    assert_allclose(centred[0], plain[0] + plain[1] * np.average(data.x, weights=data.w), rtol=1e-5)
    assert_allclose(share[1], plain[1] * (data.x @ data.w), rtol=1e-5)


def test_trials_and_sampling_weights_leave_scales_as_in_r():
    data = trials(0).query("n > 0").assign(by_hand=lambda rows: (rows.x - rows.x.mean()) / rows.x.std())
    for outcome, options in ("cbind(cases, n - cases)", {}), ("I(2 * cases > n)", {"sampling_weights": "n"}):
        fits = [
            semireg.fit(f"{outcome} ~ {term}", data, "mle", **options) for term in ("scale(x)", "by_hand")
        ]
        assert_allclose(fits[0].params, fits[1].params)


def test_weights_reach_splits():
    data = weighted(clinic())
    assert_allclose(
        semireg.cross_validate("y ~ age + dose", data, method="mle", weights="w").scores,
        semireg.cross_validate("y ~ age + dose", repeated(data), method="mle").scores,
    )


def test_weights_reach_imputation():
    """The two fits draw other imputations, so they agree up to Monte Carlo error."""
    data = weighted(clinic()).assign(dose=lambda d: (d.dose + d.w).mask(d.index % 9 == 1))
    options = {"missing": "impute", "imputations": 100}
    fit, expected = (
        mle("y ~ age + dose", data, weights="w", **options),
        mle("y ~ age + dose", repeated(data), **options),
    )
    assert ((fit.params - expected.params) / expected.bse).abs().max() < 0.15
    assert_allclose(fit.bse, expected.bse, rtol=0.04)


def test_a_table_of_counts_needs_no_more_rows_than_cells():
    table = pd.DataFrame({"arm": ["a", "a", "b", "b"], "y": [1, 0, 1, 0], "n": [3e8, 7e8, 5e8, 5e8]})
    fit = mle("y ~ arm", table, weights="n")
    assert fit.odds_ratios()["odds_ratio"].item() == pytest.approx(7 / 3)
    assert fit.bse.iloc[1] == pytest.approx(np.sqrt((1 / table.n).sum()))
    with pytest.raises(SemiregError, match="5,000,000"):
        fit.evaluate(table)


def test_sampling_weights_give_the_sandwich_at_any_scale():
    data = clinic().eval("w = 1 + 2.5 * (y == 0) + age / 50")
    peer = smf.glm("y ~ age + sex", data, family=sm.families.Binomial(), var_weights=data.w).fit(
        cov_type="HC0"
    )
    fit = mle("y ~ age + sex", data, sampling_weights="w")
    assert_allclose(fit.params[peer.params.index], peer.params, rtol=1e-6)
    assert_allclose(fit.bse[peer.params.index], peer.bse, rtol=1e-5)
    small, large = (
        semireg.fit("y ~ age + sex", data.assign(w=data.w * k), sampling_weights="w") for k in (1e-3, 1e6)
    )
    assert_allclose(small.conf_int(), large.conf_int(), rtol=1e-5)
    assert_allclose(small.bse, fit.bse, rtol=0.08)

    risk, cut = fit.predict(data), fit.threshold(data)
    found = fit.evaluate(data, threshold=cut)["estimate"]
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(data.y, risk, sample_weight=data.w))
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(data.y, risk, sample_weight=data.w))
    assert found["ppv"] == pytest.approx(
        metrics.precision_score(data.y, risk >= cut, sample_weight=data.w), abs=0.005
    )
    assert found[["calibration_intercept", "calibration_slope"]].tolist() == pytest.approx([0, 1], abs=1e-3)
    scores = semireg.cross_validate("y ~ age + sex", data, method="mle", sampling_weights="w").scores
    assert scores["estimate"]["observed_expected"] == pytest.approx(1, abs=0.05)


def test_weights_reach_a_networks_training():
    """The heavy rows follow the trait and the many light ones oppose it, so only a weighted net learns it."""
    data = semireg.datasets.simulate_lesions(400, size=8)
    is_heavy = data.index % 2 == 0
    data = data.assign(y=data.trait * np.where(is_heavy, 1, -1), w=np.where(is_heavy, 30, 1))
    formula = "y ~ cnn(image, size=8, last_layer='fixed')"
    fit = mle(formula, data, family="gaussian", sampling_weights="w")
    assert fit.predict(data).corr(data.trait) > 0.8
    assert fit.predict(data).std() > 0.6


def trials(spread):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=60), "n": rng.integers(0, 30, 60)})
    return data.assign(
        cases=rng.binomial(data.n, 1 / (1 + np.exp(1 - data.x + spread * rng.normal(size=60))))
    )


def test_counts_of_trials_are_their_single_outcomes():
    data = trials(0)
    single = repeated(
        pd.concat(
            [data.assign(y=1, w=data.cases), data.assign(y=0, w=data.n - data.cases)], ignore_index=True
        )
    )
    fit, expected = semireg.fit("cbind(cases, n - cases) ~ x", data), semireg.fit("y ~ x", single)
    assert_allclose(fit.conf_int(), expected.conf_int(), atol=0.003)
    assert_allclose(fit.evaluate(data), expected.evaluate(single), atol=0.003)
    assert (fit.family, fit.nobs) == ("binomial", 60)


def test_overdispersed_trials_get_robust_intervals():
    data = trials(1.0).query("n > 0")
    with pytest.warns(SemiregWarning, match="overdispersed"):
        fit = semireg.fit("cbind(cases, n - cases) ~ x", data)
    peer = sm.GLM(
        np.column_stack([data.cases, data.n - data.cases]), sm.add_constant(data.x), sm.families.Binomial()
    )
    assert 1 < fit.bse["x"] / peer.fit(cov_type="HC0").bse["x"] < 1.4


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ age", {"weights": "dose"}, "sampling_weights='dose'"),
        ("y ~ age", {"weights": "minus"}, "negative"),
        ("y ~ age", {"weights": "age", "sampling_weights": "dose"}, "not both"),
        ("y ~ age", {"weights": [1, 2]}, "name of a column"),
        ("y ~ age", {"weights": "sex"}, "should hold numbers"),
        ("cbind(y, dose) ~ age", {}, "needs counts"),
        ("cbind(y, minus) ~ age", {}, "needs counts"),
        ("cbind(y, age) ~ dose", {"family": "poisson"}, "takes one column"),
        ("y ~ dose", {"family": "survival"}, r"takes Surv\(time, status\)"),
    ],
)
def test_mistakes_are_named(formula, options, message):
    with pytest.raises(SemiregError, match=message):
        mle(formula, clinic().assign(minus=-1), **options)


def test_an_sd_is_that_of_the_observations():
    data = clinic(40).assign(w=lambda d: np.where(abs(d.age - 55) < 15, 9, 1))
    fit, expected = mle("y ~ age + dose", data, weights="w"), mle("y ~ age + dose", repeated(data))
    assert_allclose(fit.odds_ratios(per="sd"), expected.odds_ratios(per="sd"), 1e-6)
    found, wanted = fit.marginal_effects(data, per="sd"), expected.marginal_effects(repeated(data), per="sd")
    assert_allclose(found.estimate, wanted.estimate, 1e-6)
