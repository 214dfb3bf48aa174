"""Variational posteriors against exact ones."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from exact import german_credit, logistic_posterior
from numpy.testing import assert_allclose
from regressions import example
from scipy import stats
from scipy.special import betaln, expit, log_expit

import semireg
from semireg.datasets import simulate_cohort
from semireg.families.response import Response
from semireg.inference import subsampling
from semireg.inference.flow import Flow, fit_flow
from semireg.inference.laplace import approximate
from semireg.inference.methods import flow_fitting
from semireg.inference.multilevel.stand_in import stand_in
from semireg.inference.sampling import normal_draws


def beta_posterior(u):
    """Beta(3.1, 1.1), on the logit scale."""
    return (3.1 * log_expit(u) + 1.1 * log_expit(-u) - betaln(3.1, 1.1))[:, 0], 3.1 - 4.2 * expit(u)


def cauchy_posterior(u):
    y = np.array([1.2083935, -2.7329216, 4.1769943, 1.9710574, -4.2004027, -2.384988])
    value = stats.cauchy.logpdf(y, u, 0.5).sum(1) + stats.norm.logpdf(u[:, 0]) + 21.43069
    return value, (2 * (y - u) / (0.25 + (y - u) ** 2)).sum(1, keepdims=True) - u


@pytest.mark.parametrize(
    ("target", "degree", "low", "high"),
    [
        (beta_posterior, 30, 0, 1e-4),
        (cauchy_posterior, 50, 0, 0.004),
        (beta_posterior, 0, 0.021, 0.023),
        (cauchy_posterior, 0, 0.38, 0.39),
    ],
)
def test_divergence_from_one_parameter_posteriors(target, degree, low, high):
    flow, converged = fit_flow(target, normal_draws(2**14, 1, 0), degree, tolerance=1e-5)
    z = np.linspace(-7, 7, 20_001)[:, None]
    divergence = np.average(
        flow.log_density(z) - target(flow.transform(z))[0], weights=stats.norm.pdf(z[:, 0])
    )
    assert converged
    assert low < divergence <= high


def test_flow_density_is_that_of_its_transform():
    rng = np.random.default_rng(0)
    flow = Flow(rng.normal(size=3), rng.normal(size=(3, 3)), rng.normal(size=(3, 9)))
    for z in rng.normal(size=(5, 1, 3)):
        jacobian = (flow.transform(z + 0.02 * np.eye(3)) - flow.transform(z - 0.02 * np.eye(3))) / 0.04
        expected = stats.norm.logpdf(z).sum() - np.linalg.slogdet(jacobian)[1]
        assert flow.log_density(z)[0] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("degree", [8, 200])
def test_an_axis_takes_the_shape_of_the_density_along_it(degree):
    def log_density(u):  # the second is the log of a half-normal variable, as an SD near zero is
        return u[:, 1] - np.exp(2 * u[:, 1]) / 2 - u[:, 0] ** 2 / 2

    levels = np.array([0.025, 0.5, 0.975])
    z = np.tile(stats.norm.ppf(levels)[:, None], 2)
    found = Flow.identity(2, degree).shaped(log_density, np.array([1])).transform(z)
    assert_allclose(found[:, 0], z[:, 0], atol=1e-6)
    assert_allclose(np.exp(found[:, 1]), stats.halfnorm.ppf(levels), atol=0.03)


def worst_limit(fit, exact):
    limits, sd = exact
    return (np.abs(fit.conf_int().to_numpy() - limits) / sd[:, None]).max()


def test_isic_limits(isic):
    fit = semireg.fit("target ~ age + sex + site", isic, prior=semireg.Normal(0, 5))
    kinds = isic.groupby(["target", "age", "sex", "site"], observed=True).size().reset_index(name="n")
    design = np.column_stack(
        [np.ones(len(kinds)), kinds.age, kinds.sex == "male", pd.get_dummies(kinds.site).iloc[:, 1:]]
    )
    assert (
        worst_limit(fit, logistic_posterior(design, kinds.target.to_numpy(), kinds.n.to_numpy(), 5, fit))
        < 0.1
    )
    assert fit.converged
    assert fit.diagnostics["khat"] < 0.7


@pytest.mark.filterwarnings("ignore:separation")
@pytest.mark.parametrize(
    ("events", "predictors", "sd"), [(1, 1, 2.5), (1, 1, 10), (2, 3, 5), (3, 2, 2.5), (1, 3, 2.5)]
)
def test_limits_with_very_few_events(events, predictors, sd):
    rng = np.random.default_rng(events + predictors)
    x, y = rng.normal(size=(150, predictors)), np.zeros(150)
    y[rng.choice(150, events, replace=False, p=np.exp(x[:, 0]) / np.exp(x[:, 0]).sum())] = 1
    fit = semireg.fit("y ~ .", pd.DataFrame(x).add_prefix("x").assign(y=y), prior=semireg.Normal(0, sd))
    exact = logistic_posterior(np.column_stack([np.ones(150), x]), y, np.ones(150), sd, fit, 100_000)
    assert worst_limit(fit, exact) < 0.25
    assert fit.converged


def test_german_credit(shared_data):
    data, reference = german_credit(shared_data)
    fit = semireg.fit("y ~ .", data, prior=semireg.Normal(0, 1))
    assert ((fit.params - reference["mean"]) / reference["sd"]).abs().max(skipna=False) < 0.05
    assert (fit.bse / reference["sd"] - 1).abs().max() < 0.05


@pytest.mark.parametrize("method", ["tmvi", "mcmc"])
@pytest.mark.parametrize("name", ["kidiq", "diamonds"])
def test_gaussian_reference_posteriors(shared_data, name, method):
    folder = shared_data / "posteriordb"
    data, reference = pd.read_csv(folder / f"{name}.csv"), pd.read_csv(next(folder.glob(f"{name}-*.csv")))
    if name == "kidiq":
        fit = semireg.fit("kid_score ~ mom_hs * mom_iq", data, method, family="gaussian")
        draws = fit.draws()
    else:
        x = data.loc[:, "X2":]
        prior = dict.fromkeys(x, semireg.Normal(0, 1))
        fit = semireg.fit("Y ~ .", (x - x.mean()).assign(Y=data.Y), method, family="gaussian", prior=prior)
        draws = fit.draws()[[*x, "Intercept", "sigma"]]
    assert (np.abs(draws.mean().to_numpy() - reference["mean"]) / reference["sd"]).max() < 0.1
    assert np.abs(draws.std().to_numpy() / reference["sd"] - 1).max() < 0.1
    assert fit.diagnostics.get("khat", 0) < 0.7


@pytest.mark.parametrize("settings", [semireg.TMVI, semireg.GaussVI])
def test_mean_field_is_too_narrow_and_says_so(settings):
    rng = np.random.default_rng(0)
    a, noise = rng.normal(size=(2, 600))
    data = {"a": a, "b": a + 0.25 * noise, "y": rng.logistic(size=600) < a}
    full = semireg.fit("y ~ a + b", data, settings())
    with pytest.warns(semireg.SemiregWarning, match="Pareto k.*meanfield=False"):
        narrow = semireg.fit("y ~ a + b", data, settings(meanfield=True))
    assert narrow.bse["a"] < 0.4 * full.bse["a"]
    assert narrow.cov_params().loc["a", "b"] == pytest.approx(0, abs=1e-12)
    assert "Pareto k" in str(narrow.summary())


def test_a_fit_that_has_not_converged_says_so(monkeypatch):
    monkeypatch.setattr(flow_fitting, "fit_flow", lambda *a, **k: (fit_flow(*a, **k)[0], False))
    with pytest.warns(semireg.SemiregWarning, match="did not converge"):
        fit = semireg.fit("malignant ~ age", simulate_cohort(300))
    assert not fit.converged
    assert "did not converge" in str(fit.summary())


@pytest.mark.filterwarnings("ignore:separation")
@pytest.mark.parametrize("family", ["bernoulli", "gaussian", "negbinomial"])
def test_thinning_the_rows_leaves_the_posterior_as_it_is(family, monkeypatch):
    rng = np.random.default_rng(2)
    x, rare = rng.normal(size=6000), np.arange(6000) < 12
    y = {"bernoulli": (rng.logistic(size=6000) < x - 1) & ~rare, "gaussian": x + rng.standard_t(4, 6000)}.get(
        family, rng.poisson(np.exp(x / 2) * rng.gamma(2, 0.5, 6000))
    )
    data, sizes, subsample = {"x": x, "rare": rare, "y": y}, [], subsampling.subsample
    monkeypatch.setattr(
        flow_fitting, "subsample", lambda *a: (found := subsample(*a), sizes.append(found.sample.size))[0]
    )
    quick = semireg.fit("y ~ x + rare", data, family=family)
    monkeypatch.setattr(subsampling, "FEWEST", 10**9)
    whole = semireg.fit("y ~ x + rare", data, family=family)
    assert sizes[0] < 1000 < sizes[1]
    assert worst_limit(quick, (whole.conf_int().to_numpy(), whole.bse.to_numpy())) < 0.1
    assert_allclose(quick.scales, whole.scales, rtol=0.005)


def test_intervals_from_cumulants_are_those_of_the_draws():
    data = simulate_cohort(300)
    fit = semireg.fit("malignant ~ age + size", data)
    risks = expit(np.column_stack([np.ones(30), data[["age", "size"]].head(30)]) @ fit.draws().to_numpy().T)
    expected = np.column_stack([risks.mean(1), np.quantile(risks, [0.025, 0.975], axis=1).T])
    error = np.abs(fit.predict(data.head(30), interval=True) - expected) / risks.std(1)[:, None]
    assert error["mean"].max() < 0.01
    assert error.max().max() < 0.15


def test_stated_priors_are_in_the_columns_own_units():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(50, 10, 4000), "y": rng.normal(size=4000)})
    fit = semireg.fit(
        "y ~ x",
        data,
        family="gaussian",
        prior={"x": semireg.Normal(0.004, 0.001), "Intercept": semireg.Normal(0, 0.1)},
    )
    design, variance = np.column_stack([np.ones(4000), data.x]), fit.scales["sigma"] ** 2
    covariance = np.linalg.inv(design.T @ design / variance + np.diag([1e2, 1e6]))
    assert_allclose(fit.params, covariance @ (design.T @ data.y / variance + [0, 4e3]), rtol=0.01)
    assert_allclose(fit.cov_params(), covariance, rtol=0.02)


def test_the_seed_fixes_the_fit():
    data = simulate_cohort(300)
    first, again, other = (semireg.fit("malignant ~ s(age)", data, seed=seed).draws() for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


@pytest.mark.parametrize("seed", range(3))
def test_a_subsampled_likelihood_has_no_false_peak_far_away(seed):
    regression = example("bernoulli", "intercept")
    copies = {name: getattr(regression, name)[np.tile(np.arange(80), 100)] for name in ("design", "offset")}
    group = (regression.group + 16 * np.arange(100)[:, None]).ravel()
    eta = copies["design"][:, 1] + np.random.default_rng(seed).normal(size=1600)[group]
    copies["response"] = Response.of(1.0 * (eta > np.random.default_rng(9).logistic(size=8000)))
    grouping = replace(regression.groupings[0], codes=group, values=np.ones((8000, 1)))
    laplace = approximate(replace(regression, **copies, groupings=(grouping,)), bayesian=True)
    thinned, size = stand_in(laplace, np.random.default_rng(seed)), len(laplace.mode)
    assert thinned.sample.size < laplace.likelihood.size
    far = laplace.mode + np.vstack([np.eye(size), -np.eye(size)]) * 30
    assert (thinned.values(far) < laplace.fit.value).all()


def test_mean_field_warns_of_a_mild_loss_that_pareto_k_misses():
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    with pytest.warns(semireg.SemiregWarning, match="approximation is poor.*meanfield=False"):
        semireg.fit(
            "y ~ x", {"x": x, "y": rng.logistic(size=5000) < 0.7 * x - 3.5}, semireg.TMVI(meanfield=True)
        )


def test_the_default_prior_leaves_the_reference_level_as_free_as_any_other():
    rng = np.random.default_rng(0)
    group = np.arange(2400) % 60
    data = {"g": group, "y": rng.logistic(size=2400) < 1.5 * (group == 0)}
    first, other = (semireg.fit(f"y ~ C(g, Treatment({level}))", data, "gauss_vi") for level in (0, 7))
    plain, new = semireg.fit("y ~ C(g)", data, "mle"), {"g": [0, 7]}
    assert_allclose(first.predict(new, interval=True), other.predict(new, interval=True), atol=0.005)
    assert (first.bse / plain.bse).min() > 0.93
