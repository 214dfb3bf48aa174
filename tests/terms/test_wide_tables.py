"""More columns than rows."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from cases import OUTCOMES, options_of, own, simulated
from entry_points import reloaded
from numpy.testing import assert_allclose
from scipy import stats

import semireg
from semireg import Normal, SemiregError
from semireg.families import FAMILIES


def columns(rows, count, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, count))).add_prefix("g")


def sparse(family, rows=120, count=130):
    data = columns(rows, count).rename(columns={"g0": "x"})
    return data.assign(
        **simulated(family, (1.5 * data.x - 1.5 * data.g1).to_numpy(), np.random.default_rng(1))
    )


@cache
def ridge(count):
    """A Gaussian fit on uncentred columns, with the exact posterior at its estimate of sigma."""
    data, rng = columns(40, count) * 2 + 1, np.random.default_rng(2)
    names = ["Intercept", *data]
    means, sds = rng.normal(0, 0.01, count + 1), rng.uniform(0.02, 0.05, count + 1)
    fit = semireg.fit(
        "y ~ .",
        data.assign(y=data.g0 + rng.normal(0, 2, 40)),
        "evidence_ard",
        family="gaussian",
        prior={name: Normal(mean, sd) for name, mean, sd in zip(names, means, sds, strict=True)},
    )
    x, y = np.column_stack([np.ones(40), data]), fit._training.response.value
    gain = (x * sds**2).T @ np.linalg.inv(x * sds**2 @ x.T + fit.scales["sigma"] ** 2 * np.eye(40))
    return fit, data, means + gain @ (y - x @ means), np.diag(sds**2) - gain @ (x * sds**2)


@pytest.mark.parametrize("count", [100, 1200], ids=["every direction", "a projection"])
def test_a_stated_prior_gives_the_exact_ridge_posterior(count):
    fit, data, mean, covariance = ridge(count)
    sds = np.sqrt(covariance.diagonal())
    assert_allclose(fit.params, mean, atol=1e-5)
    assert_allclose(fit.bse, sds, rtol=1e-6)
    assert np.abs((fit.cov_params() - covariance) / np.outer(sds, sds)).mean(axis=None) < 0.01
    for rows in (data, columns(20, count, 5) * 2 + 1):
        x, found = np.column_stack([np.ones(len(rows)), rows]), fit.predict(rows, interval=True)
        assert_allclose(found["mean"], x @ mean, atol=1e-3)
        assert_allclose((found.upper - found.lower) / 3.92, np.sqrt((x @ covariance * x).sum(1)), rtol=1e-3)
    step = fit.contrast({"g3": 2, "g4": 0}, {"g3": 1, "g4": 1}).iloc[0]
    assert (step.upper - step.lower) / 3.92 == pytest.approx(np.hypot(sds[4], sds[5]), rel=0.05)


@pytest.mark.parametrize("method", ["tmvi", "gauss_vi", "mcmc"])
def test_samplers_agree_with_importance_sampling_from_the_prior(method):
    data, rng = sparse("bernoulli", 20, 30), np.random.default_rng(3)
    fit = semireg.fit("y ~ .", data, method, prior=Normal(0, 0.2))
    draws = rng.normal(0, 0.2, (100_000, 31))
    eta = draws[:, 1:] @ data.drop(columns="y").to_numpy().T + draws[:, :1]
    weights = np.exp(stats.logistic.logcdf(eta * (2 * data.y.to_numpy() - 1)).sum(1))
    mean = np.average(draws, 0, weights)
    assert_allclose(fit.params, mean, atol=0.015)
    assert_allclose(fit.bse, np.sqrt(np.average((draws - mean) ** 2, 0, weights)), rtol=0.05)
    assert_allclose(fit.draws().std(), fit.bse, rtol=0.05)


@pytest.mark.parametrize("count", [25, 80])
def test_a_gaussian_posterior_is_exact_however_near_sigma_may_be_to_zero(count):
    data = sparse("gaussian", 30, count)
    fit = semireg.fit("y ~ .", data, family="gaussian", prior=Normal(0, 0.3))
    x, y = np.column_stack([np.ones(30), data.drop(columns="y")]), data.y.to_numpy()
    sigmas, means = np.linspace(0.005, 8, 800), []
    mass = stats.t.pdf(sigmas, 3, scale=2.5 * y.std())
    for i, sigma in enumerate(sigmas):
        covariance = 0.09 * x @ x.T + sigma**2 * np.eye(30)
        mass[i] *= stats.multivariate_normal.pdf(y, cov=covariance)
        means.append(0.09 * x.T @ np.linalg.solve(covariance, y))
    assert_allclose(fit.params, np.average(means, 0, mass), atol=1e-3)
    expected = np.interp([0.1, 0.5, 0.9], mass.cumsum() / mass.sum(), sigmas)
    assert_allclose(fit.draws().sigma.quantile([0.1, 0.5, 0.9]), expected, atol=0.02)


@pytest.mark.filterwarnings("ignore:the counts are overdispersed")  # a shrunk strong effect leaves them so
@pytest.mark.parametrize("family", list(FAMILIES))
def test_every_family_finds_the_strong_inputs_and_takes_a_prior(family):
    data, left, predicted = sparse(family), OUTCOMES[family].left, OUTCOMES[family].predicted
    ard = semireg.fit(f"{left} ~ .", data, "evidence_ard", **options_of(family))
    ranking = ard.relevance()
    assert set(ranking.index[:2]) == {"x", "g1"}
    assert ranking.pruned.sum() >= 125
    assert len(own(family, ard.params)) >= 130
    assert "more terms" in str(ard.summary())
    new = data.head(5)
    pd.testing.assert_frame_equal(*(one.predict(new, True, **predicted) for one in (ard, reloaded(ard))))

    prior = {name: Normal(0, 0.05) for name in data if name.startswith("g")}
    shrunk = semireg.fit(f"{left} ~ .", data, "evidence_ard", prior=prior, **options_of(family))
    assert own(family, shrunk.params)["x"] > 0.5
    assert own(family, shrunk.params).filter(like="g").idxmin() == "g1"
    assert own(family, shrunk.bse).filter(like="g").median() == pytest.approx(0.05, rel=0.2)
    assert len(shrunk.check())
    assert shrunk.anova().p_value.argmin() == 0


@pytest.mark.parametrize("family", ["bernoulli", "gaussian"])
def test_ard_keeps_hardly_any_noise(family):
    kept = []
    for seed in range(5):
        data = columns(60, 80, seed).assign(
            **simulated(family, np.zeros(60), np.random.default_rng(seed + 9))
        )
        kept.append((~semireg.fit("y ~ .", data, "evidence_ard", family=family).relevance().pruned).sum())
    assert sum(kept) <= 3


def test_ard_copes_with_factors_constants_and_copies():
    data = sparse("gaussian").assign(flat=3.0, site=list("abc") * 40, noise=list("abcd") * 30)
    data = data.assign(copy=data.x, y=data.y + 3 * (data.site == "b"))
    fit = semireg.fit("y ~ .", data, "evidence_ard", family="gaussian", prior={"g9": Normal(0, 1)})
    assert set(fit.relevance().query("~pruned").index) == {"x", "g1", "site"}
    assert fit.params["site[T.b]"] == pytest.approx(3, abs=0.5)
    assert fit.bse["g9"] < 0.2
    assert fit.curve("g5").difference.isna().all()
    assert len(fit.plot_relevance().get_yticklabels()) == 50


@pytest.mark.filterwarnings("ignore:the variational approximation is poor")
@pytest.mark.parametrize(
    "options", [{"groups": "patient"}, {"weights": "count"}, {"sampling_weights": "count"}]
)
def test_other_terms_and_options_work_beside_a_stated_prior(options):
    rng = np.random.default_rng(4)
    data = columns(60, 70).assign(
        age=rng.uniform(-2, 2, 60), arm=[0, 1] * 30, patient=np.arange(60) // 2, count=[1, 1, 2] * 20
    )
    data["y"] = 2 * data.age + 3 * data.arm + rng.normal(0, 0.5, 60)
    prior = {f"g{j}": Normal(0, 0.01) for j in range(70)}
    formula = f"y ~ arm + s(age, k=4) + {' + '.join(prior)}"
    fit = semireg.fit(formula, data, family="gaussian", prior=prior, **options)
    assert fit.params["arm"] == pytest.approx(3, abs=0.4)
    assert fit.curve("age", -1, [1]).difference.item() == pytest.approx(4, abs=0.5)
    assert_allclose(fit.bse[list(prior)], 0.01, rtol=0.1)


def test_training_rows_are_scored_without_the_screening_that_saw_them():
    """One column is just strong enough to be chosen from all the rows."""
    data = columns(60, 200).assign(y=np.arange(60) % 2)
    fit = semireg.fit("y ~ .", data.assign(g0=data.g0 + 1.1 * data.y), "evidence_ard")
    assert not fit.relevance().pruned["g0"]
    apparent = semireg.evaluate(data.y, fit.predict()).estimate["auc"]
    assert fit.evaluate().estimate["auc"] < apparent - 0.1


def test_a_ridge_fit_of_noise_has_a_held_out_auc_of_a_half():
    fit = semireg.fit(
        "y ~ .", columns(80, 120).assign(y=np.arange(80) % 2), "evidence_ard", prior=Normal(0, 3)
    )
    assert fit.evaluate().estimate["auc"] < 0.65


def test_a_ridge_fit_is_saved_only_on_request(tmp_path):
    fit, data, *_ = ridge(100)
    with pytest.raises(SemiregError, match="which rows it was fitted on"):
        fit.save(tmp_path / "model")
    fit.save(tmp_path / "model", disclose=True)
    pd.testing.assert_frame_equal(
        *(one.predict(data + 0.1, True) for one in (fit, semireg.load(tmp_path / "model")))
    )


def test_ordinary_new_rows_are_not_flagged_as_novel():
    fit = semireg.fit("y ~ .", sparse("gaussian"), "evidence_ard", family="gaussian")
    new = columns(500, 130, 7).rename(columns={"g0": "x"})
    assert fit.novelty(new).flag.mean() < 0.05
    assert fit.novelty(1.5 * new).flag.mean() > 0.9


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ .", {"method": "mle"}, "131 coefficients, but only 120 rows.*maximum likelihood cannot"),
        ("y ~ .", {}, "default prior is too weak.*evidence_ard"),
        ("y ~ .", {"prior": {"x": Normal(0, 1)}}, "default prior is too weak"),
        ("y ~ 0 + .", {"method": "evidence_ard"}, "need an intercept"),
        ("y ~ .", {"method": "evidence_ard", "missing": "impute"}, "cannot predict a gap from 129"),
    ],
)
def test_what_cannot_be_answered_names_its_cause(formula, options, message):
    with pytest.raises(SemiregError, match=message):
        semireg.fit(formula, sparse("bernoulli"), **options)
