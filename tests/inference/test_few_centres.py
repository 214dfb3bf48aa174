"""Few centres, clustered patients and overdispersed counts; with the benchmark's studies in small."""

import warnings

import coverage_centres as studies
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from coverage_centres import centres, patients, results
from numpy.testing import assert_allclose
from scipy import stats

import semireg


def degrees(fit, name):
    """The degrees of freedom that give this coefficient's interval."""
    grid = np.geomspace(1, 1e4, 4000)
    critical = np.ptp(fit.conf_int().loc[name]) / (2 * fit.bse[name])
    return grid[np.abs(stats.t.ppf(0.975, grid) - critical).argmin()]


@pytest.mark.parametrize(
    ("study", "setting"),
    [
        (studies.unequal_clusters, ("gaussian", "mle")),
        (studies.unequal_clusters, ("bernoulli", "tmvi")),
        (studies.few_with_events, ("mle", "normal")),
    ],
)
def test_robust_intervals_cover_and_are_no_wider_than_they_need_be(study, setting):
    coverage, width = results(study, setting, 40).mean(0)
    assert coverage >= 0.875
    assert 1 < width < 1.2


def test_a_lone_treated_centre_varies_as_the_others_do():
    data = centres(np.random.default_rng(0), "gaussian", np.full(20, 50), 1, 1.0)
    fit = semireg.fit("y ~ t", data, "mle", family="gaussian", groups="g")
    assert fit.bse["t"] == pytest.approx(smf.ols("y ~ t", data.groupby("g").mean()).fit().bse["t"], rel=0.1)


@pytest.mark.filterwarnings("ignore:cluster-robust intervals from only")
@pytest.mark.parametrize("family", ["bernoulli", "negbinomial", "ordinal"])
def test_groups_leave_the_mean_predictions_alone(family):
    data = centres(np.random.default_rng(0), family, np.full(4, 60), 2, 1.0, -1.0)
    plain, robust = (semireg.fit("y ~ t", data, family=family, groups=g) for g in (None, "g"))
    assert robust.bse["t"] > 2 * plain.bse["t"]
    assert_allclose(robust.predict(data), plain.predict(data), rtol=0.03 if family == "ordinal" else 1e-3)


def test_degrees_of_freedom_count_the_groups_with_events():
    g = np.repeat(np.arange(71), 3)
    data = {"g": g, "x": np.sin(g), "y": 1 * (g < 5)}
    with pytest.warns(semireg.SemiregWarning, match="only 5 of the 71 groups"):
        fit = semireg.fit("y ~ x", data, "mle", groups="g")
    assert degrees(fit, "x") == pytest.approx(8, rel=0.01)


def test_each_contrast_has_its_own_degrees_of_freedom(tmp_path):
    data = centres(np.random.default_rng(0), "gaussian", np.full(40, 10), 3, 0.5)
    data["x"] = np.arange(400) % 2
    semireg.fit("y ~ t + x", data, "mle", family="gaussian", groups="g").save(tmp_path / "model")
    fit = semireg.load(tmp_path / "model")
    welch = (1 / 3 + 1 / 37) ** 2 / (1 / 3**3 + 1 / 37**3)
    assert [degrees(fit, "t"), degrees(fit, "x")] == pytest.approx([2 * welch, 39], rel=0.01)
    assert fit.pvalues["t"] == pytest.approx(2 * stats.t.sf(abs(fit.params["t"] / fit.bse["t"]), 2 * welch))
    effect = fit.marginal_effects(data).loc["t", ["lower", "upper"]].astype(float)
    assert_allclose(effect, fit.conf_int().loc["t"], rtol=1e-5)


def test_groups_beside_a_random_intercept_are_a_jackknife_too():
    rng = np.random.default_rng(0)
    data = centres(rng, "gaussian", np.full(100, 3), 30, 1.0).assign(site=lambda rows: rows.g % 25 // 1.2)
    fit = semireg.fit("y ~ t + x + (1 | g)", data, "mle", family="gaussian", groups="site")
    same, x = np.equal.outer(data.g.to_numpy(), data.g.to_numpy()), data.assign(one=1)[["one", "t", "x"]]
    inverse = np.linalg.inv(fit.scales["sigma"] ** 2 * np.eye(300) + fit.scales["sd(g)"] ** 2 * same)
    kept = ((x.to_numpy().T * (data.site != site).to_numpy()) @ inverse for site in set(data.site))
    moves = np.array([np.linalg.solve(m @ x, m @ data.y) for m in kept]) - fit.params.to_numpy()
    assert_allclose(fit.bse, np.sqrt((len(moves) - 1) * (moves**2).mean(0)), rtol=0.03)


@pytest.mark.parametrize("method", ["mle", "evidence_ard"])
def test_a_treatment_given_by_centre_is_a_t_test_of_their_means(method):
    data = centres(np.random.default_rng(1), "gaussian", np.full(6, 30), 3, 1.0)
    prior = {"prior": semireg.Normal(0, 1e3)} if method == "evidence_ard" else {}
    fit = semireg.fit("y ~ t + (1 | g)", data, method, family="gaussian", **prior)
    means = smf.ols("y ~ t", data.groupby("g").mean()).fit()
    assert_allclose(fit.conf_int(), means.conf_int(), atol=1e-3)
    assert "REML estimates and errors" in str(fit.summary())
    if method == "mle":
        assert_allclose(fit.pvalues, means.pvalues, rtol=1e-3)


@pytest.mark.parametrize("seed", [1, 23, 69])
def test_reml_with_unequal_centres_and_an_sd_near_zero(seed):
    rng = np.random.default_rng([seed, 99])
    data = centres(rng, "gaussian", 5 + studies.skewed_sizes(rng, 6, 20), 3, 0.15)
    fit = semireg.fit("y ~ t + (1 | g)", data, "mle", family="gaussian")
    with warnings.catch_warnings(action="ignore"):  # statsmodels warns of an SD of zero
        theirs = smf.mixedlm("y ~ t", data, groups="g").fit(method="powell", xtol=1e-8, ftol=1e-12)
    assert_allclose(fit.params, theirs.fe_params, atol=1e-3)
    assert_allclose(fit.scales**2, [theirs.scale, theirs.cov_re.iloc[0, 0]], atol=1e-4)


def test_patients_within_few_centres_leave_the_centres_degrees_of_freedom():
    rng = np.random.default_rng(1)
    data = centres(rng, "gaussian", np.full(6, 30), 3, 1.0).assign(patient=np.arange(180) // 3)
    data["y"] += rng.normal(size=60)[data.patient]
    fit = semireg.fit("y ~ t + (1 | g) + (1 | patient)", data, "mle", family="gaussian")
    assert_allclose(fit.conf_int(), smf.ols("y ~ t", data.groupby("g").mean()).fit().conf_int(), atol=1e-3)


@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
def test_false_positives_with_six_centres(family):
    assert results(studies.by_centre, (family, "mle"), 30).mean() <= 0.1


@pytest.mark.parametrize("sd", [0.0, 0.7])
def test_the_likelihood_integrates_out_every_random_intercept(sd):
    rng = np.random.default_rng(2)
    data = centres(rng, "gaussian", np.full(30, 5), 15, 1.0).assign(rater=rng.integers(8, size=150))
    data["y"] += rng.normal(0, sd, 8)[data.rater]
    fit = semireg.fit("y ~ t + (1 | g) + (1 | rater)", data, "mle", family="gaussian")
    parts = {"a": "0 + C(g)", "b": "0 + C(rater)"}
    with warnings.catch_warnings(action="ignore"):  # statsmodels warns of an SD of zero
        theirs = smf.mixedlm("y ~ t", data, groups=np.zeros(150), vc_formula=parts)
        theirs = theirs.fit(reml=False, method="powell")
    assert_allclose([fit.llf, fit.aic, fit.bic], [theirs.llf, theirs.aic, theirs.bic], atol=2e-3)


def test_absent_raters_are_not_found():
    assert results(studies.absent_raters, ("bernoulli",), 10)[:, 0].sum() == 0


def test_aic_seldom_prefers_a_curve_to_a_true_line():
    assert results(studies.true_line, ("gaussian",), 40).mean() <= 0.225


def test_aic_still_finds_a_curve():
    rng = np.random.default_rng(0)
    data = {"x": (x := rng.normal(size=300)), "y": rng.normal(np.sin(2 * x))}
    line, curve = (semireg.fit(f"y ~ {term}", data, "mle", family="gaussian") for term in ("x", "s(x)"))
    assert curve.aic < line.aic - 30
    assert 1 + curve._state.details.gamma[1:].sum() < curve.aic / 2 + curve.llf < 10


@pytest.mark.parametrize(
    "setting",
    [
        ("poisson", "tmvi"),
        ("negbinomial", "gauss_vi", 1.0),
        ("bernoulli", "tmvi", 1.0, False),
        ("poisson", "mle", 1.0, False),
        ("poisson", "evidence_ard", 1.0),
        ("poisson", "tmvi", 1.0, False, "groups="),
    ],
)
def test_predictions_over_three_centres_are_near_the_observed_mean(setting):
    assert_allclose(results(studies.three_centres, setting, 2)[:, 0], 1, atol=0.03)


@pytest.mark.filterwarnings("ignore:the variational approximation is poor")
@pytest.mark.parametrize("method", ["tmvi", "mcmc"])
def test_marginal_effects_and_limits_over_three_centres(method, tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(240) // 80, "t": np.arange(240) % 2})
    data["y"] = rng.poisson(np.exp(0.6 * data.t + 0.6 * data.g - 0.9))
    semireg.fit("y ~ t + (1 | g)", data, method, family="poisson", progress=False).save(tmp_path / "model")
    fit = semireg.load(tmp_path / "model")
    effect, means = fit.marginal_effects(data).loc["t"], data.groupby("t").y.mean()
    assert effect.estimate == pytest.approx(means[1] - means[0], rel=0.1)
    assert 0 < effect.lower < effect.estimate < effect.upper < 10 * effect.estimate
    assert effect.se < 2 * effect.estimate
    found = fit.predict({"t": [0, 1]}, interval=True)
    assert (found.lower < means).all()
    assert found.upper.between(means, 10 * means).all()


@pytest.mark.parametrize("term", ["s(a)", "mlp(a, b, c)"])
def test_a_patients_rows_teach_no_more_than_their_mean(term):
    rng = np.random.default_rng(3)
    data, new = patients(rng, 1.5), patients(rng, 1.5)
    rows = semireg.fit(f"y ~ {term}", data, "mle", family="gaussian", groups="g").predict(new)
    means = semireg.fit(f"y ~ {term}", data.groupby("g").mean(), "mle", family="gaussian").predict(new)
    assert (rows - means).std() < 0.15 * means.std()


@pytest.mark.parametrize("setting", [("mlp(a, b, c)", "tmvi"), ("s(a)", "tmvi"), ("s(a)", "evidence_ard")])
def test_patients_are_not_memorised(setting):
    from_rows, from_means, _ = results(studies.memorising, setting, 3).mean(0)
    assert from_rows > max(from_means - 0.05, -0.15)


def test_a_smooth_of_an_outcome_that_is_constant_within_patients():
    rng = np.random.default_rng(0)
    once = pd.DataFrame({"g": range(80), "a": rng.normal(size=80), "y": rng.integers(2, size=80)})
    copied = semireg.fit("y ~ s(a)", once.loc[once.index.repeat(8)], groups="g").predict(once, interval=True)
    plain = semireg.fit("y ~ s(a)", once).predict(once, interval=True)
    assert (copied - plain).abs().mean().max() < 0.04


@pytest.mark.parametrize("method", ["tmvi", "gauss_vi", "evidence_ard"])
def test_poisson_on_a_binary_outcome_has_robust_errors(method):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": range(600), "t": [0, 1] * 300})
    data["y"] = 1 * (rng.random(600) < 0.5 * 1.6**data.t)
    theirs = smf.poisson("y ~ t", data).fit(disp=0, cov_type="HC0")
    assert_allclose(
        semireg.fit("y ~ t", data, method, family="poisson", groups="g").bse, theirs.bse, rtol=0.07
    )


def test_an_arm_without_events_keeps_its_uncertainty():
    data = pd.DataFrame({"g": np.arange(400) // 2, "t": 1 * (np.arange(400) < 40)})
    data["y"] = (1 - data.t) * (np.random.default_rng(0).random(400) < 0.3)
    with pytest.warns(semireg.SemiregWarning, match="separation"):
        plain, robust = (semireg.fit("y ~ t", data, groups=g) for g in (None, "g"))
    assert robust.bse["t"] > 0.85 * plain.bse["t"]


def test_overdispersed_counts_get_robust_errors_except_under_plain_mle():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=500)})
    data["y"] = studies.outcome(rng, "negbinomial", 1.5 + 0.5 * data.x)
    model = smf.poisson("y ~ x", data)
    for method, kind, rtol in (("mle", "nonrobust", 1e-6), ("tmvi", "HC0", 0.1)):
        with pytest.warns(semireg.SemiregWarning, match="overdispersed.*negbinomial"):
            fit = semireg.fit("y ~ x", data, method, family="poisson")
        assert_allclose(fit.bse, model.fit(disp=0, cov_type=kind).bse, rtol=rtol)


@pytest.mark.parametrize(
    ("setting", "runs"),
    [
        (("overdispersed", "tmvi"), 80),
        (("zero rows", "mle", 300, " + (1 | p)"), 20),
        (("zero patients", "mle", 300, " + (1 | p)"), 10),
        (("zero patients", "tmvi", 300, " + (1 | p)"), 1),
    ],
)
def test_counts_that_are_not_poisson(setting, runs):
    coverage, ratio, named = results(studies.poisson_fit, setting, runs).mean(0)
    assert coverage >= 0.85
    assert ratio == pytest.approx(1, abs=0.05)
    assert named >= 0.9


@pytest.mark.parametrize("term", ["", " + (1 | p)"])
def test_poisson_counts_are_left_alone(term):
    assert not results(studies.poisson_fit, ("Poisson", "mle", 300, term), 20)[:, 2].any()
