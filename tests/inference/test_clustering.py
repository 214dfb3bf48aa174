"""Cluster-robust intervals and random intercepts."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.special import expit

import semireg
from semireg.datasets import simulate_cohort

METHODS = ["mle", "tmvi", "gauss_vi", "evidence_ard", "mcmc"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore:.*limit is off by 0.3")  # gauss_vi, for sites with 4 or 5 events
def test_clustered_errors_on_isic(isic, method):
    fit = semireg.fit("target ~ age + sex + site", isic, method, groups="patient_id")
    found = fit.bse[["age", "sex[T.male]", "site[T.head/neck]"]]
    assert_allclose(found, [0.004191, 0.11308, 0.14408], rtol=0.01 if method == "mle" else 0.1)
    assert "cluster-robust" in str(fit.summary())


@pytest.mark.filterwarnings("ignore:MCMC is unreliable here. the effective", "ignore:.*limit is off by 0.3")
@pytest.mark.parametrize("method", [*METHODS[:-1], semireg.MCMC(chains=2, draws=400)], ids=METHODS)
def test_patient_intercepts_on_isic(isic, method):
    fit = semireg.fit("target ~ age + sex + site + (1 | patient_id)", isic, method)
    assert fit.scales["sd(patient_id)"] == pytest.approx(1.44, abs=0.1)
    assert fit.bse["age"] == pytest.approx(0.0042, rel=0.1)
    assert fit.predict({"age": 70, "sex": "male", "site": "head/neck"})[0] == pytest.approx(0.0924, rel=0.1)
    assert fit.odds_ratios().index.name == "within patient_id"


@pytest.fixture(scope="module")
def trial():
    """Visits of 120 patients, nested in 12 centres and crossed with 8 raters."""
    rng = np.random.default_rng(0)
    patient, rater = np.repeat(np.arange(120), 5), rng.integers(8, size=600)
    data = pd.DataFrame(
        {"patient": patient, "centre": patient % 12, "rater": rater, "x": rng.normal(size=600)}
    )
    data["treated"] = (patient // 12) % 2
    data["own"] = rng.normal(0, 1, 120)[patient]
    eta = 0.5 * data.x + 0.5 * data.treated + data.own
    return data.assign(
        y=eta + rng.normal(0, 0.5, 600),
        rated=eta + rng.normal(0, 0.8, 8)[rater] + rng.normal(0, 0.5, 600),
        sited=eta + rng.normal(0, 1.5, 12)[data.centre] + rng.normal(0, 0.5, 600),
        event=(eta > rng.logistic(size=600)).astype(int),
        count=rng.poisson(np.exp(eta)),
    )


@pytest.mark.parametrize(
    ("outcome", "family", "model"), [("y", "gaussian", smf.ols), ("event", "bernoulli", smf.logit)]
)
def test_clustered_errors_are_a_plain_jackknife(trial, outcome, family, model):
    formula = f"{outcome} ~ x + treated"
    data = trial.assign(g=np.sqrt(5 * trial.patient).astype(int))  # 25 clusters of unequal size

    def estimates(rows):
        return model(formula, rows).fit(**({"disp": 0} if model == smf.logit else {})).params

    moves = np.array([estimates(data[data.g != g]) for g in set(data.g)]) - estimates(data).to_numpy()
    expected = np.sqrt((len(moves) - 1) * (moves**2).mean(0))
    fit = semireg.fit(formula, data, "mle", family=family, groups="g")
    assert_allclose(fit.bse, expected, rtol=1e-4 if family == "gaussian" else 0.02)  # one step, not a refit
    bayesian = semireg.fit(formula, data, family=family, groups="g").conf_int()
    assert_allclose(np.diff(bayesian), np.diff(fit.conf_int()), rtol=0.08)


@pytest.mark.parametrize("method", METHODS)
def test_copied_rows_add_no_certainty_anywhere(trial, method):
    once = trial.assign(id=np.arange(600))
    plain = semireg.fit("event ~ x", once, method)
    copied = semireg.fit("event ~ x", pd.concat([once] * 4), method, groups="id")

    def widths(fit):
        ratio, risk = fit.odds_ratios().loc["x"], fit.predict({"x": 1.0}, interval=True).iloc[0]
        return fit.bse["x"], ratio.upper - ratio.lower, risk.upper - risk.lower

    assert_allclose(widths(copied), widths(plain), rtol=0.12)


def test_a_level_seen_in_one_cluster_keeps_its_uncertainty(trial):
    data = trial.assign(alone=trial.patient == 3)
    plain = semireg.fit("y ~ x + alone", data, "mle", family="gaussian")
    with pytest.warns(semireg.SemiregWarning, match="fewer than 5 patients"):
        robust = semireg.fit("y ~ x + alone", data, "mle", family="gaussian", groups="patient")
    assert robust.bse["alone[T.True]"] > 0.95 * plain.bse["alone[T.True]"]


def test_few_clusters_are_warned_of(trial):
    with pytest.warns(semireg.SemiregWarning, match="only 8 groups"):
        semireg.fit("event ~ x", trial, groups="rater")


def test_gaussian_intercepts_are_statsmodels(trial):
    ours = semireg.fit("y ~ x + treated + (1 | patient)", trial, "mle", family="gaussian")
    model = smf.mixedlm("y ~ x + treated", trial, groups="patient")
    theirs = model.fit(gtol=1e-8)
    assert_allclose(ours.params, theirs.fe_params, atol=1e-5)
    assert_allclose(ours.bse, theirs.bse_fe, rtol=1e-3)
    assert_allclose(ours.scales, np.sqrt([theirs.scale, theirs.cov_re.iloc[0, 0]]), rtol=1e-4)
    assert ours.llf == pytest.approx(model.fit(reml=False, gtol=1e-8).llf, abs=1e-5)
    assert_allclose(ours.predict(trial, conditional=True), theirs.fittedvalues, atol=1e-4)
    assert_allclose(
        ours.group_effects()["mean"], [theirs.random_effects[g].iloc[0] for g in range(120)], atol=1e-4
    )


@pytest.mark.parametrize("method", ["mle", "tmvi", "mcmc"])
@pytest.mark.parametrize(
    ("outcome", "other", "term"),
    [("rated", "rater", "(1 | patient) + (1 | rater)"), ("sited", "centre", "(1 | centre/patient)")],
)
def test_crossed_and_nested_intercepts(trial, outcome, other, term, method):
    ours = semireg.fit(f"{outcome} ~ x + treated + {term}", trial, method, family="gaussian")
    parts = {"a": "0 + C(patient)", "b": f"0 + C({other})"}
    theirs = smf.mixedlm(f"{outcome} ~ x + treated", trial, groups=np.zeros(600), vc_formula=parts).fit(
        method="powell"
    )
    assert (np.abs(ours.params - theirs.fe_params) / theirs.bse_fe).max() < 0.15
    assert_allclose(ours.bse[1:], theirs.bse_fe[1:], rtol=0.08)
    assert_allclose(
        ours.scales, np.sqrt([theirs.scale, *theirs.vcomp]), rtol=0.03 if method == "mle" else 0.25
    )
    assert np.abs(ours.predict(trial, conditional=True) - theirs.fittedvalues).max() < 0.05


def test_prediction_averages_over_new_patients(trial):
    fit = semireg.fit("event ~ x + (1 | patient)", trial, "mle")
    eta, sd = fit.params @ [1, 1.5], fit.scales["sd(patient)"]
    expected = integrate.quad(lambda b: expit(eta + b) * stats.norm.pdf(b, 0, sd), -20, 20)[0]
    assert fit.predict({"x": 1.5})[0] == pytest.approx(expected, rel=1e-5)
    mixed = fit.predict({"x": 1.5, "patient": [3, 999]}, conditional=True)
    assert mixed[1] == pytest.approx(expected, rel=1e-5)
    assert mixed[0] == pytest.approx(expit(eta + fit.group_effects()["mean"].iloc[3]))


def test_groups_are_saved_only_on_request(tmp_path):
    data, path = simulate_cohort(300), tmp_path / "model"
    fit = semireg.fit("malignant ~ size + (1 | patient) + (1 | centre)", data)
    fit.save(path)
    assert data.patient[0].encode() not in path.read_bytes()
    assert b"north" not in path.read_bytes()
    with pytest.raises(semireg.SemiregError, match="groups=True"):
        semireg.load(path).predict(data, conditional=True)
    fit.save(path, groups=True)
    assert semireg.load(path).predict(data, conditional=True).equals(fit.predict(data, conditional=True))


@pytest.mark.parametrize("method", ["mle", "tmvi"])
def test_intercepts_that_do_not_vary(method):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(100, 4))
    data = {"y": (noise - 0.5 * noise.mean(1, keepdims=True)).ravel(), "g": np.repeat(np.arange(100), 4)}
    fit = semireg.fit("y ~ 1 + (1 | g)", data, method, family="gaussian")
    assert fit.converged
    assert fit.scales["sd(g)"] < 0.1
    assert np.isfinite(fit.predict({"g": 1}, interval="prediction")).all().all()


@pytest.mark.parametrize(("outcome", "family"), [("y", "gaussian"), ("count", "poisson")])
@pytest.mark.parametrize("conditional", [False, True])
def test_prediction_intervals_cover_new_outcomes(trial, outcome, family, conditional):
    rng = np.random.default_rng(1)
    fit = semireg.fit(f"{outcome} ~ x + treated + (1 | patient)", trial, family=family)
    found = fit.predict(trial, interval="prediction", conditional=conditional)
    eta = np.tile(0.5 * trial.x + 0.5 * trial.treated, (20, 1))
    eta += trial.own.to_numpy() if conditional else rng.normal(size=eta.shape)
    new = rng.normal(eta, 0.5) if family == "gaussian" else rng.poisson(np.exp(eta))
    assert 0.92 < ((found.lower.to_numpy() <= new) & (new <= found.upper.to_numpy())).mean() < 0.995


@pytest.mark.parametrize("family", ["poisson", "negbinomial"])
def test_count_intervals_are_the_distributions_quantiles(family):
    rng = np.random.default_rng(0)
    y = rng.poisson(30 * (rng.gamma(3, 1 / 3, 50_000) if family == "negbinomial" else np.ones(50_000)))
    fit = semireg.fit("y ~ 1", {"y": y}, "mle", family=family)
    mean, alpha = np.exp(fit.params.iloc[0]), fit.scales.get("dispersion")
    law = stats.nbinom(1 / alpha, 1 / (1 + alpha * mean)) if alpha else stats.poisson(mean)
    assert_allclose(fit.predict({"y": 0}, interval="prediction").iloc[0], [mean, *law.interval(0.95)])


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("event ~ x + (1 | patient)", {"groups": "rater"}, "cuts across"),
        ("event ~ x + (1 | y)", {}, "more than one row"),
        ("event ~ x + (1 | patient) + (1 | own)", {}, "same groups"),
    ],
)
def test_groupings_that_cannot_work(trial, formula, options, message):
    with pytest.raises(semireg.SemiregError, match=message):
        semireg.fit(formula, trial, **options)
