import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

import semireg
from semireg import SemiregError, SemiregWarning
from semireg.datasets import simulate_cohort
from semireg.evaluation import scoring

Z = stats.norm.ppf(0.975)


@pytest.fixture(scope="module")
def train():
    return simulate_cohort(900, seed=1)


@pytest.fixture(scope="module")
def test():
    return simulate_cohort(500, seed=2)


@pytest.fixture(scope="module")
def fit(train):
    return semireg.fit("malignant ~ age + sex + size", train, "mle")


def placements(y, risk):
    y, risk = np.asarray(y), np.round(np.asarray(risk), 12)
    wins = (np.sign(risk[y == 1, None] - risk[y == 0]) + 1) / 2
    return wins.mean(1), wins.mean(0)


def delong_se(events, others):
    return np.sqrt(events.var(ddof=1) / len(events) + others.var(ddof=1) / len(others))


def calibration(y, risk):
    eta, family = special.logit(np.asarray(risk)), sm.families.Binomial()
    level = sm.GLM(np.asarray(y), np.ones(len(y)), family, offset=eta).fit()
    return level, sm.GLM(np.asarray(y), sm.add_constant(eta), family).fit()


def test_binary_scores_match_scikit_learn_and_statsmodels(fit, test):
    found, y, risk = fit.evaluate(test, threshold=0.2), test.malignant, fit.predict(test)
    level, slope = calibration(y, risk)
    expected = {
        "log_score": -metrics.log_loss(y, risk),
        "auc": metrics.roc_auc_score(y, risk.round(12)),
        "brier": metrics.brier_score_loss(y, risk),
        "calibration_intercept": level.params[0],
        "calibration_slope": slope.params[1],
        "observed_expected": y.sum() / risk.sum(),
        "sensitivity": metrics.recall_score(y, risk >= 0.2),
        "specificity": metrics.recall_score(y, risk >= 0.2, pos_label=0),
        "ppv": metrics.precision_score(y, risk >= 0.2),
        "npv": metrics.precision_score(y, risk >= 0.2, pos_label=0),
    }
    assert list(found.index) == list(expected) and list(found) == ["estimate", "lower", "upper"]
    assert_allclose(found.estimate, list(expected.values()), 1e-6)
    bounds = found[["lower", "upper"]]
    assert_allclose(bounds.loc["calibration_intercept"], level.conf_int()[0], 1e-4)
    assert_allclose(bounds.loc["calibration_slope"], slope.conf_int()[1], 1e-4)
    assert_allclose(bounds.loc["auc"], expected["auc"] + np.array([-Z, Z]) * delong_se(*placements(y, risk)))
    wilson = proportion_confint((y * (risk >= 0.2)).sum(), y.sum(), method="wilson")
    assert_allclose(bounds.loc["sensitivity"], wilson)


def test_the_bootstrap_equals_a_loop_over_resampled_patients(fit, test, monkeypatch):
    monkeypatch.setattr(scoring, "REPLICATES", 30)
    found, risk = fit.evaluate(test, groups="patient", threshold=0.2, seed=3), fit.predict(test).round(12)
    patients, rng, replicates = list(test.groupby("patient").indices.values()), np.random.default_rng(3), []
    for _ in range(30):
        rows = np.concatenate([patients[i] for i in rng.integers(len(patients), size=len(patients))])
        y, p = test.malignant.to_numpy()[rows], risk.to_numpy()[rows]
        level, slope = calibration(y, p)
        scores = -metrics.log_loss(y, p), metrics.roc_auc_score(y, p), metrics.brier_score_loss(y, p)
        replicates.append(
            [*scores, level.params[0], slope.params[1], y.sum() / p.sum(), (p >= 0.2)[y == 1].mean()]
        )
    # The percentiles are stretched to a t interval, on the log scale for the two positive scores.
    count, centre = len(patients), found.estimate.to_numpy()[:7]
    stretch = stats.t.ppf(0.975, count - 1) / Z * np.sqrt(count / (count - 1))
    ends, positive = np.quantile(replicates, [0.025, 0.975], axis=0), [2, 5]
    expected = centre + stretch * (ends - centre)
    expected[:, positive] = centre[positive] * (ends[:, positive] / centre[positive]) ** stretch
    assert_allclose(found[["lower", "upper"]][:7], expected.T, atol=1e-4)


@pytest.mark.parametrize(
    ("outcome", "family"),
    [("malignant", "bernoulli"), ("grade", "ordinal"), ("thickness", "gaussian"), ("visits", "negbinomial")],
)
def test_copies_of_a_patient_do_not_narrow_the_intervals(train, test, outcome, family):
    fit = semireg.fit(f"{outcome} ~ age + size", train, "mle", family=family)
    analytic = fit.evaluate(test)
    resampled = fit.evaluate(pd.concat([test.assign(row=test.index)] * 3), groups="row")
    assert_allclose(resampled.estimate, analytic.estimate, 1e-6)
    assert_allclose(resampled.upper - resampled.lower, analytic.upper - analytic.lower, 0.15)


def test_isic_matches_the_reference(isic):
    held = isic.patient_id.str[3:].astype(int) % 5 == 0
    fit = semireg.fit("target ~ age + sex + site", isic[~held], "mle")
    found = fit.evaluate(isic[held])
    assert_allclose(found.loc["auc"], [0.6848, 0.6268, 0.7428], atol=6e-5)
    assert_allclose(found.estimate[["calibration_slope", "calibration_intercept"]], [1.15, -0.18], atol=0.005)
    assert found.estimate["brier"] == pytest.approx(0.01535, abs=6e-6)
    resampled = fit.evaluate(isic[held], "patient_id")
    print(found, resampled, sep="\n")
    assert_allclose(resampled.loc["auc"], [0.6848, 0.613, 0.752], atol=0.006)


def test_compare_is_delongs_paired_test_on_shared_rows(fit, train, test):
    small = semireg.fit("malignant ~ age", train, "mle")
    with pytest.warns(SemiregWarning, match=r"dropped 50 of 500 rows .*size 50") as caught:
        found = semireg.compare(
            {"age": small, "all": fit}, test.assign(size=test["size"].mask(test.index < 50))
        )
    assert len(caught) == 1
    rows = test[50:]
    (a1, a0), (b1, b0) = (placements(rows.malignant, model.predict(rows)) for model in (small, fit))
    difference, se, auc = b1.mean() - a1.mean(), delong_se(b1 - a1, b0 - a0), found.loc["all", "auc"]
    assert_allclose(
        auc.iloc[3:],
        [difference, difference - Z * se, difference + Z * se, 2 * stats.norm.sf(difference / se)],
    )
    assert_allclose(found.loc["age"].iloc[:, :3], small.evaluate(rows))
    grouped = semireg.compare({"age": small, "all": fit}, rows.assign(row=rows.index), "row").loc[
        "all", "auc"
    ]
    assert_allclose(grouped.iloc[3:6], auc.iloc[3:6], atol=0.005)
    assert grouped.p_value == pytest.approx(auc.p_value, abs=0.01)


@pytest.mark.parametrize("groups", [None, "patient"])
def test_monte_carlo_error_is_no_difference(train, test, groups):
    fits = {str(seed): semireg.fit("malignant ~ age + size", train, seed=seed) for seed in (0, 1)}
    assert (semireg.compare(fits, test, groups).loc["1"].p_value > 0.5).all()


def test_compare_refuses_different_events_and_families(fit, train, test):
    flipped = semireg.fit("malignant ~ age", train, "mle", event=0)
    linear = semireg.fit("malignant ~ age", train, "mle", family="gaussian")
    for other in (flipped, linear):
        with pytest.raises(SemiregError, match="cannot be compared"):
            semireg.compare({"a": fit, "b": other}, test)
    with pytest.raises(SemiregError, match="dict of fits"):
        semireg.compare([fit, fit], test)


@pytest.mark.parametrize("sensitivity", [0.5, 0.9, 1.0])
def test_threshold_is_weibulls_quantile_of_the_events_risks(fit, test, sensitivity):
    cut, events = fit.threshold(test, sensitivity), fit.predict(test)[test.malignant == 1]
    assert cut == pytest.approx(np.quantile(events, 1 - sensitivity, method="weibull"))
    assert (events >= cut).mean() >= sensitivity
    assert fit.evaluate(test, threshold=cut).estimate["sensitivity"] == pytest.approx((events >= cut).mean())


def test_a_sensitivity_of_one_keeps_an_interval_under_the_bootstrap(fit, test):
    found = fit.evaluate(test, "patient", fit.threshold(test, 1.0)).loc["sensitivity"]
    assert found.estimate == found.upper == 1 and 0.9 < found.lower < 0.99


def test_gaussian_scores(train, test):
    fit = semireg.fit("thickness ~ age + size", train, "mle", family="gaussian")
    found, y, mean = fit.evaluate(test), test.thickness, fit.predict(test)
    line = sm.OLS(y, sm.add_constant(mean)).fit(cov_type="HC0")
    expected = {
        "log_score": stats.norm.logpdf(y, mean, fit.scales["sigma"]).mean(),
        "rmse": metrics.root_mean_squared_error(y, mean),
        "mae": metrics.mean_absolute_error(y, mean),
        "calibration_intercept": (y - mean).mean(),
        "calibration_slope": line.params["mean"],
        "r2": metrics.r2_score(y, mean),
    }
    assert found.estimate.to_dict() == pytest.approx(expected)
    assert_allclose(found.loc["calibration_slope"][1:], line.conf_int().loc["mean"])


def test_ordinal_scores(train, test):
    fit = semireg.fit("grade ~ age + size", train, "mle", family="ordinal")
    found, y, classes = fit.evaluate(test).estimate, test.grade.cat.codes, fit.predict(test).to_numpy()
    assert found["log_score"] == pytest.approx(-metrics.log_loss(y, classes))
    somers = stats.somersd(y, (classes @ [0, 1, 2]).round(12)).statistic
    assert found["concordance"] == pytest.approx((somers + 1) / 2)
    briers = [metrics.brier_score_loss(y <= k, classes[:, : k + 1].sum(1)) for k in (0, 1)]
    assert found["ranked_probability_score"] == pytest.approx(np.mean(briers))


def test_the_log_score_of_large_counts_averages_over_the_random_intercept():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(300) // 5, "x": rng.normal(size=300)})
    data["y"] = rng.poisson(np.exp(4 + 0.3 * data.x + rng.normal(size=60)[data.g]))
    fit = semireg.fit("y ~ x + (1 | g)", data, "mle", family="poisson")
    z = np.linspace(-7, 7, 4001)
    eta = (fit.params["Intercept"] + fit.params["x"] * data.x).to_numpy()[:, None] + fit.scales["sd(g)"] * z
    density = stats.poisson.pmf(data.y.to_numpy()[:, None], np.exp(eta)) @ stats.norm.pdf(z) * (z[1] - z[0])
    assert fit.evaluate(data).estimate["log_score"] == pytest.approx(np.log(density).mean(), abs=1e-5)


def test_a_bayesian_log_score_averages_over_the_posterior(train):
    fit = semireg.fit("thickness ~ size", train[:25], family="gaussian")
    draws, rows = fit.draws(), train[25:][train["size"][25:] < 10]
    means = draws["Intercept"].to_numpy() + np.outer(rows["size"], draws["size"])
    density = stats.norm.pdf(rows.thickness.to_numpy()[:, None], means, draws["sigma"].to_numpy()).mean(1)
    assert fit.evaluate(rows).estimate["log_score"] == pytest.approx(np.log(density).mean(), abs=0.003)


def test_messy_rows_a_loaded_model_and_row_order_change_nothing(fit, test, tmp_path):
    fit.save(tmp_path / "model")
    messy = test.assign(
        malignant=np.where(test.malignant, " YES", "no"), age=test.age.astype(str) + "\t", sex=test.sex + " "
    )
    gaps = messy[:2].assign(malignant=["", "no"], patient=["P1", None])
    messy = pd.concat([messy, gaps]).sample(frac=1, random_state=0)
    with pytest.warns(SemiregWarning, match=r"dropped 2 of 502 .*malignant 1, patient 1"):
        found = semireg.load(tmp_path / "model").evaluate(messy, "patient")
    assert_allclose(found, fit.evaluate(test, "patient"), 1e-6)


def test_undefined_scores_are_nan(fit, train, test):
    with pytest.warns(SemiregWarning, match="same in every row"):
        found = fit.evaluate(test[test.malignant == 0], "patient").estimate
    assert found[["auc", "calibration_intercept", "calibration_slope"]].isna().all() and found["brier"] > 0
    constant = semireg.fit("malignant ~ 1", train, "mle").evaluate(test).estimate
    assert constant["auc"] == 0.5 and np.isnan(constant["calibration_slope"])
    with pytest.warns(SemiregWarning, match="separate these rows perfectly"):
        found = fit.evaluate(test.assign(malignant=fit.predict(test) > 0.3)).estimate
    assert found["auc"] == 1 and np.isnan(found["calibration_slope"])


def test_few_events_warn_at_the_callers_line(fit, test):
    with pytest.warns(SemiregWarning, match="only 3 of the rows") as caught:
        fit.evaluate(pd.concat([test[test.malignant == 0], test[test.malignant == 1][:3]]))
    assert caught[0].filename == __file__


def test_mistakes(fit, train, test):
    gaussian = semireg.fit("thickness ~ age", train, "mle", family="gaussian")
    for call, message in [
        (lambda: fit.evaluate(test.drop(columns="malignant")), "no column 'malignant'"),
        (lambda: fit.evaluate(test, groups="patent"), "Did you mean 'patient'"),
        (lambda: fit.evaluate(test, groups=test.patient), "name of a column"),
        (lambda: fit.evaluate(test, threshold=20), "at most 1"),
        (lambda: fit.evaluate(test[:0]), "no complete row"),
        (lambda: fit.evaluate(test.assign(sex="other")), "not fitted on"),
        (lambda: fit.threshold(test[test.malignant == 0]), "needs events"),
        (lambda: gaussian.threshold(test), "binary outcome"),
    ]:
        with pytest.raises(SemiregError, match=message):
            call()
