"""table, contrast, anova and check."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from entry_points import mle, reloaded
from null_tests import rejections, study
from numpy.testing import assert_allclose
from scipy.special import expit

import semireg
from semireg import SemiregError
from semireg.datasets import simulate_cohort

DATA = simulate_cohort(500).assign(w=1 + np.arange(500) % 3)
FORMULA = "malignant ~ age * sex + site"
FIT, PEER = mle(FORMULA, DATA), smf.logit(FORMULA, DATA).fit(disp=False)
MALE, FEMALE = {"sex": "male"}, {"sex": "female"}


def test_joint_tests_match_statsmodels():
    linear = "thickness ~ age * sex + site"
    for fit, peer in ((FIT, PEER), (mle(linear, DATA, family="gaussian"), smf.ols(linear, DATA).fit())):
        found, expected = reloaded(fit).anova(), peer.wald_test_terms(scalar=True).table
        assert_allclose(
            found, expected.loc[found.index, ["statistic", "df_constraint", "pvalue"]].astype(float), 1e-4
        )


def test_a_ratio_matches_statsmodels():
    expected = PEER.t_test("sex[T.male] + 70 * age:sex[T.male]")
    assert_allclose(
        np.log(FIT.contrast(MALE, FEMALE, {"age": 70})), [[*expected.effect, *expected.conf_int()[0]]], 1e-4
    )
    assert "at age = " in repr(FIT.contrast(MALE, FEMALE))


@pytest.mark.parametrize("scale", ["difference", "risk_ratio"])
def test_standardised_contrasts_match_the_delta_method(scale):
    male, female = (PEER.predict(DATA.assign(**sex), which="linear").to_numpy() for sex in (MALE, FEMALE))
    x, names = PEER.model.exog, PEER.model.exog_names

    def value(change):
        base = np.delete(
            x, own := [names.index("sex[T.male]"), names.index("age:sex[T.male]")], 1
        ) @ np.delete(change, own)
        a, b = (
            expit(male + base + change[own[0]] + change[own[1]] * DATA.age).mean(),
            expit(female + base).mean(),
        )
        return a - b if scale == "difference" else np.log(a / b)

    gradient = np.array([value(step) - value(-step) for step in 1e-6 * np.eye(len(names))]) / 2e-6
    expected = value(np.zeros(len(names))) + np.array([0, -1.959964, 1.959964]) * np.sqrt(
        gradient @ PEER.cov_params() @ gradient
    )
    expected = expected if scale == "difference" else np.exp(expected)
    assert_allclose(FIT.contrast(MALE, FEMALE, data=DATA.drop(columns="sex"), scale=scale), [expected], 1e-4)
    assert_allclose(
        semireg.fit(FORMULA, DATA).contrast(MALE, FEMALE, data=DATA, scale=scale), [expected], 0.05, 0.01
    )


def test_marginal_effects_take_units_settings_and_weights():
    plain = FIT.marginal_effects(DATA.assign(sex="male"))
    found = FIT.marginal_effects(DATA, per={"age": 10}, at=MALE)
    assert_allclose(found.iloc[0, :4].astype(float), 10 * plain.iloc[0, :4].astype(float))
    copies = DATA.loc[DATA.index.repeat(DATA.w)]
    assert_allclose(
        mle(FORMULA, DATA, weights="w").marginal_effects(DATA).iloc[:, :4],
        mle(FORMULA, copies).marginal_effects(copies).iloc[:, :4],
        1e-4,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MALE, {"age": 1}), "same predictors"),
        (({"sx": 1}, FEMALE), "Did you mean 'sex'"),
        (({"sex": None}, FEMALE), "one value"),
        ((MALE, FEMALE, None, None, "difference"), "data="),
        ((MALE, FEMALE, None, DATA), "scale='difference'"),
    ],
)
def test_a_bad_contrast_is_refused(arguments, message):
    with pytest.raises(SemiregError, match=message):
        FIT.contrast(*arguments)


def test_the_table_has_reference_rows_counts_and_tests():
    data = DATA.assign(site=DATA.site.astype(str).replace("head", "<b>|_head"))
    fit = mle("malignant ~ age + site + s(size)", data)
    table = fit.table({"age": 10})
    frame, ratios = table.to_frame(), fit.odds_ratios(per={"age": 10})
    sites = frame[frame.variable == "site"].set_index("level")
    assert_allclose(
        sites[["rows", "events"]], data.groupby("site").malignant.agg(["size", "sum"]).loc[sites.index]
    )
    assert sites.odds_ratio.iloc[0] == 1 and frame.level[0] == "per 10"
    assert_allclose(frame.dropna(subset="lower")[["odds_ratio", "lower", "upper"]], ratios)
    assert_allclose(frame.p_value.dropna(), fit.anova().p_value)
    assert (
        "<b>|" in table.as_text() and "<b>|" not in table.as_html() + table.as_markdown() + table.as_latex()
    )
    assert "rows" not in reloaded(fit).table().to_frame()
    assert f"Events:       {data.malignant.sum()}" in fit.summary().as_text()


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
@pytest.mark.parametrize("method", ["mle", "gauss_vi", "evidence_ard"])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("grade ~ age + sex", {"family": "ordinal", "groups": "patient"}),
        ("grade ~ s(age, k=4) + sex", {"family": "multinomial"}),
        ("thickness ~ age + sex", {"family": "gaussian", "sigma": "~ age"}),
        ("visits ~ age + sex + (1 | centre)", {"family": "poisson"}),
        ("Surv(years, malignant) ~ age + sex", {}),
        ("cbind(visits, w) ~ age + sex", {}),
    ],
)
def test_every_family_and_method(formula, options, method):
    data, times = DATA[:200], {"times": [1]} if "Surv" in formula else {}
    fit = semireg.fit(formula, data, method, **options)
    frame, ratio = fit.table().to_frame(), fit.contrast(MALE, FEMALE)
    assert_allclose(frame[frame.level == "male"].lower, ratio.lower[: (frame.level == "male").sum()])
    marginal = fit.marginal_effects(data, **times).loc[["sex[T.male]"]]
    assert_allclose(fit.contrast(MALE, FEMALE, data=data, scale="difference", **times).lower, marginal.lower)
    assert fit.anova().p_value.dropna().between(0, 1).all() and fit.table().as_markdown()
    assert ("prior_influence" in fit.check().index) == (method != "mle")


@pytest.mark.parametrize("name", ["binary", "ordinal", "poisson", "binomial"])
def test_true_nulls_are_seldom_rejected(name):
    assert rejections(name, 20).max() <= 0.2


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
def test_false_assumptions_are_found():
    data, rng = study(0), np.random.default_rng(0)
    data["spread"] = np.digitize(np.exp(data.z / 2) * rng.logistic(size=300), [-1.5, 0, 1.5])
    data["bursts"], data["curved"] = data["count"] * rng.choice([0, 3], 300), data.z**2 + data.measure
    assert not mle("spread ~ z", data, family="ordinal").check().ok["proportional_odds"]
    assert not mle("bursts ~ x", data, family="poisson").check().ok["dispersion"]
    assert not mle("cbind(4 * y, 4 - 4 * y) ~ x", data.astype({"y": int})).check().ok["dispersion"]
    assert mle("curved ~ s(z)", data, family="gaussian").anova().p_value["s(z)"] < 1e-6
    assert semireg.fit("y ~ x", data).check().ok["prior_influence"]
    assert not semireg.fit("y ~ x", data, prior=semireg.Normal(0, 0.05)).check().ok["prior_influence"]
