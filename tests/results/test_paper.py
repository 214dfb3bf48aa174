"""table, contrast, anova and check."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from entry_points import mle, reloaded
from null_tests import SETTINGS, rejections, study
from numpy.testing import assert_allclose
from scipy.special import expit

import semireg
from semireg import SemiregError
from semireg.datasets import simulate_cohort
from semireg.results import digits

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


def test_the_table_names_variables_as_a_reader_would():
    data = DATA.assign(treated=DATA.w % 2)
    fit = mle(
        "malignant ~ C(site, Treatment('leg')) + treated + poly(size, 3) + I(years > 2) + age * sex", data
    )
    frame = fit.table(labels={"age": "Age, years"}).to_frame()
    assert frame.variable.unique().tolist() == [
        *(
            "site",
            "treated",
            "size",
            "years > 2",
            "Age, years",
            "sex",
            "Age, years \N{MULTIPLICATION SIGN} sex",
        )
    ]
    treated = frame[frame.variable == "treated"]
    assert_allclose(treated.events, data.groupby("treated").malignant.sum())
    assert_allclose(treated.odds_ratio, [1, np.exp(fit.params["treated"])])
    assert frame.p_value[frame.variable == "size"].item() == fit.anova().p_value["poly(size, 3)"]
    with pytest.raises(SemiregError, match="Did you mean 'age'"):
        fit.table(labels={"agee": "Age"})
    assert "Odds ratio" in mle("malignant ~ 1", DATA).table().as_latex()


def test_the_parts_of_a_curve_share_a_row_and_a_test():
    formula = "malignant ~ age + I(age ** 2) + sex:site"
    frame, peer = mle(formula, DATA).table().to_frame(), smf.logit(formula, DATA).fit(disp=False)
    assert frame.variable.unique().tolist() == ["age", "sex \N{MULTIPLICATION SIGN} site"]
    expected = peer.wald_test(np.eye(len(peer.params))[-2:], scalar=True).pvalue
    assert frame.p_value[frame.variable == "age"].item() == pytest.approx(expected, rel=1e-4)
    assert mle("malignant ~ size + s(size)", DATA).table().to_frame().p_value.item() < 0.001


@pytest.mark.parametrize(
    ("numbers", "is_ratio", "text"),
    [
        ((1.0451, 1.0312, 1.0598), True, "1.045 (1.031 to 1.060)"),
        ((12.345, 0.0314, 456.7), True, "12.3 (0.031 to 457)"),
        ((-0.0004, -0.2, 0.21), False, "0.00 (-0.20 to 0.21)"),
        ((5234.5, 12.3, 9300.1), False, "5234 (12 to 9300)"),
        ((3e-6, 1e-6, 5e-6), False, "0.0000030 (0.0000010 to 0.0000050)"),
        ((1e-9, 0.0, np.inf), True, "1.0e-09 (0.0e+00 to inf)"),
    ],
)
def test_digits(numbers, is_ratio, text):
    assert digits.with_interval(*numbers, is_ratio) == text


def test_counts_are_of_observed_values_and_of_trials():
    gappy = simulate_cohort(300, missing=0.1)
    frame = mle("malignant ~ age + site", gappy, missing="impute", imputations=2).table().to_frame()
    assert frame.rows.iloc[0] == gappy.age.count() and frame.rows.iloc[1:].sum() == 300
    assert frame.rows[frame.level == "missing"].item() == gappy.site.isna().sum()
    fit = mle("cbind(visits, w) ~ sex", DATA, sampling_weights="years")
    assert fit.table().to_frame()[["events", "rows"]].sum().tolist() == [
        *(DATA.visits.sum(), (DATA.visits + DATA.w).sum())
    ]
    assert f"Events:       {DATA.visits.sum():,}\n" in fit.summary().as_text()


def test_a_ratio_over_rows_is_the_mean_log_ratio():
    assert_allclose(
        FIT.contrast(MALE, FEMALE, data=DATA), FIT.contrast(MALE, FEMALE, {"age": DATA.age.mean()})
    )


def test_a_part_without_the_predictor_has_no_contrast():
    fit = mle("thickness ~ age", DATA, family="gaussian", sigma="~ sex")
    assert fit.contrast(MALE, FEMALE).estimate["sigma"].tolist() == pytest.approx([fit.params.iloc[-1]])
    assert len(fit.contrast(MALE, FEMALE)) == 1


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
@pytest.mark.parametrize("method", ["mle", "gauss_vi"])
def test_with_clusters_a_test_agrees_with_its_interval(method):
    fit = semireg.fit("measure ~ z", study(1), method, family="gaussian", groups="centre")
    limits = fit.conf_int().loc["z"]
    # Move the truth to the interval's limit, where the test must give 5%.
    moved = study(1).assign(measure=lambda rows: rows.measure - limits[0] * rows.z)
    found = semireg.fit("measure ~ z", moved, method, family="gaussian", groups="centre").anova()
    assert 0.035 < found.p_value["z"] < 0.055


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
def test_what_has_no_valid_test_gets_none():
    spread = mle("thickness ~ mlp(size, hidden=2)", DATA, family="gaussian", sigma="~ sex")
    assert spread.anova().p_value.isna().tolist() == [True, False]
    # Against a class that is not the commonest, a curve is the difference of two fitted ones.
    classes = mle("grade ~ s(size, k=4)", DATA, family="multinomial", reference="high")
    assert classes.table().to_frame().p_value.isna().sum() == 1 and classes.anova().p_value.item() < 0.001
    with pytest.raises(SemiregError, match="needs the training rows"):
        reloaded(FIT).check()


@pytest.mark.parametrize("name", ["binary", "ordinal", "poisson", "binomial"])
def test_true_nulls_are_seldom_rejected(name):
    assert rejections(SETTINGS[name], range(20)).max() <= 0.2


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
    # This prior agrees with the data, and yet it alone sets the interval.
    assert not semireg.fit("y ~ z", data, prior=semireg.Normal(0, 0.01)).check().ok["prior_influence"]


def test_the_priors_influence_is_how_far_a_limit_is_from_maximum_likelihoods():
    data = study(0)
    fit, flat = semireg.fit("y ~ x", data, "gauss_vi", prior=semireg.Normal(0, 0.3)), mle("y ~ x", data)
    expected = (fit.conf_int() - flat.conf_int()).abs().div(fit.bse, axis=0).max(axis=None)
    assert fit.check().statistic["prior_influence"] == pytest.approx(expected, rel=0.2)
