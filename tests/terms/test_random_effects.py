"""Random slopes, and crossed and nested groupings, through the public interface."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from cases import OUTCOMES, SLOPE, options_of, own, simulated
from entry_points import reloaded
from multilevel import LME4, in_groups, table
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.special import expit

import semireg
from semireg.families import FAMILIES
from semireg.inference.methods import METHODS


@cache
def visits(family="bernoulli"):
    """40 patients, whose ``x`` is not centred."""
    rng = np.random.default_rng(4)
    data = table(rng, family, in_groups(40, 10), 1.0, 0.8, rng.integers(6, size=400), 0.0)
    return data.assign(x=data.x + 1, z=rng.normal(size=400))


@cache
def fitted(terms="(x | g)", method="mle", family="bernoulli"):
    return semireg.fit(f"y ~ x + t + {terms}", visits(family), method, family=family, progress=False)


def covariance_of(fit):
    a, b, r = fit.scales[["sd(g)", "sd(x | g)", "cor(Intercept, x | g)"]]
    return np.array([[a * a, a * b * r], [a * b * r, b * b]])


@pytest.mark.filterwarnings("ignore:the counts are overdispersed")
@pytest.mark.parametrize("name", LME4)
def test_lme4s_examples(shared_data, name):
    formula, family, (params, errors, sds) = LME4[name]
    fit = semireg.fit(formula, pd.read_csv(shared_data / "r" / f"{name}.csv"), "mle", family=family)
    assert ((fit.params - params) / errors).abs().max() < 0.01
    assert_allclose(fit.scales[: len(sds)], sds, rtol=0.005)
    assert fit.llf == pytest.approx({"sleepstudy": -875.97, "epil": -657.166}[name], abs=0.1)
    if name == "sleepstudy":
        assert_allclose(fit.bse, errors, rtol=1e-4)
        assert_allclose(fit.group_effects()["mean"].xs("308", level=1), [2.25855, 9.19898], rtol=1e-4)
        assert fit.pvalues["Days"] == pytest.approx(2 * stats.t.sf(10.4673 / 1.54579, 17), rel=0.01)


def test_gaussian_slopes_are_statsmodels():
    ours, data = fitted(family="gaussian"), visits("gaussian")
    theirs = smf.mixedlm("y ~ x + t", data, groups="g", re_formula="~x").fit(gtol=1e-9)
    assert_allclose(ours.params, theirs.fe_params, atol=1e-4)
    assert_allclose(covariance_of(ours), theirs.cov_re, rtol=1e-3)
    assert_allclose(ours.predict(data, conditional=True), theirs.fittedvalues, atol=1e-3)
    assert_allclose(
        ours.group_effects().loc["x | g", "mean"], [theirs.random_effects[g].x for g in range(40)], atol=1e-3
    )
    rows = {"x": [-2.0, 5.0], "t": 0}
    bounds, z = ours.predict(rows, interval="prediction"), np.array([[1, -2], [1, 5]])
    sds = np.sqrt((z @ theirs.cov_re.to_numpy() * z).sum(1) + theirs.scale)
    assert_allclose(bounds.upper - bounds.lower, 2 * 1.96 * sds, rtol=0.05)


@pytest.mark.parametrize(
    ("terms", "same", "names"),
    [
        ("(1 + x | g)", "(x|g)", ["sd(g)", "sd(x | g)", "cor(Intercept, x | g)"]),
        ("(x || g)", "(1 | g) + (0 + x | g)", ["sd(g)", "sd(x | g)"]),
        ("(0 + x | g)", "(x - 1 || g)", ["sd(x | g)"]),
        ("(0 + I(z > 0) | g)", "(I(z > 0) | g)", None),
        ("(1 | g/h)", "(1 | g:h) + (1 | g)", ["sd(g:h)", "sd(g)"]),
    ],
)
def test_ways_to_write_one_model(terms, same, names):
    first, second = (fitted(text, family="gaussian") for text in (terms, same))
    assert first.llf == pytest.approx(second.llf, abs=1e-3)
    assert names is None or list(first.scales.index) == list(second.scales.index) == ["sigma", *names]


@pytest.mark.parametrize("family", list(FAMILIES))
def test_every_family_finds_the_slopes(family):
    rng, g = np.random.default_rng(1), in_groups(30, 20)
    x, slopes = rng.normal(size=600), rng.normal(0, 0.7, 30)
    data = simulated(family, (SLOPE + slopes[g]) * x, rng).assign(x=x, g=g)
    fit = semireg.fit(f"{OUTCOMES[family].left} ~ x + (0 + x | g)", data, "mle", **options_of(family))
    assert fit.converged
    assert abs(own(family, fit.params)["x"] - SLOPE) < 3 * own(family, fit.bse)["x"]
    assert np.corrcoef(fit.group_effects()["mean"].iloc[:30], slopes)[0, 1] > 0.4
    options = {"conditional": True, "interval": True, **OUTCOMES[family].predicted}
    found = fit.predict(data.head(3), **options)
    assert ((found["lower"] < found["mean"]) & (found["mean"] < found["upper"])).all(axis=None)
    pd.testing.assert_frame_equal(reloaded(fit, groups=True).predict(data.head(3), **options), found)


@pytest.mark.filterwarnings("ignore:MCMC is unreliable", "ignore:the variational approximation is poor")
@pytest.mark.parametrize(
    "method", [semireg.MCMC(1, 300) if name == "mcmc" else name for name in METHODS], ids=METHODS
)
def test_every_method_agrees_on_the_slopes(method):
    fit, exact = fitted(method=method, family="gaussian"), fitted(family="gaussian")
    assert ((fit.params - exact.params) / exact.bse).abs().max() < 0.5
    assert_allclose(fit.scales, exact.scales, atol=0.1)
    assert_allclose(fit.predict(conditional=True), exact.predict(conditional=True), atol=0.15)
    assert "cor(Intercept, x | g)" in str(fit.summary())


def test_a_new_group_is_averaged_over_its_slope_too():
    fit = fitted()
    for x in (-1.0, 3.0):
        eta, sd = fit.params @ [1, x, 0], np.sqrt([1, x] @ covariance_of(fit) @ [1, x])
        expected = integrate.quad(lambda b, eta=eta, sd=sd: expit(eta + sd * b) * stats.norm.pdf(b), -9, 9)[0]
        found = fit.predict({"x": x, "t": 0, "g": [3, 999]}, conditional=True)
        effects = fit.group_effects()["mean"].xs("3", level=1)
        assert_allclose(found, [expit(eta + effects @ [1, x]), expected], rtol=1e-4)


def test_effects_are_changes_in_those_predictions():
    fit, data = fitted(), visits()
    ahead, behind = (fit.predict(data.assign(x=data.x + step)).mean() for step in (1e-4, -1e-4))
    assert fit.marginal_effects(data).loc["x", "estimate"] == pytest.approx((ahead - behind) / 2e-4, rel=1e-3)
    found = fit.contrast({"x": 2}, {"x": 0}, data=data, scale="difference")["estimate"].iloc[0]
    assert found == pytest.approx((fit.predict(data.assign(x=2)) - fit.predict(data.assign(x=0))).mean())


def test_the_log_score_allows_for_each_rows_variance():
    fit, data = fitted(family="gaussian"), visits("gaussian")
    z, new = np.column_stack([np.ones(400), data.x]), data.assign(y=data.y + 0.5)
    sds = np.sqrt((z @ covariance_of(fit) * z).sum(1) + fit.scales["sigma"] ** 2)
    expected = stats.norm.logpdf(new.y, fit.predict(data), sds).mean()
    assert fit.evaluate(new.assign(x=new.x + 1e-9)).loc["log_score", "estimate"] == pytest.approx(expected)


def test_units_and_origin_change_nothing():
    plain, data = fitted(method="tmvi", family="gaussian"), visits("gaussian")
    moved = semireg.fit(plain.formula, data.assign(x=1000 * data.x + 5e4), family="gaussian")
    assert 1000 * moved.scales["sd(x | g)"] == pytest.approx(plain.scales["sd(x | g)"], rel=0.01)
    assert_allclose(moved.predict(conditional=True), plain.predict(conditional=True), atol=0.01)


def test_a_slope_on_an_imputed_column():
    data, whole = visits("gaussian"), fitted(family="gaussian")
    gaps = data.assign(x=data.x.mask(data.index % 25 == 0))
    imputed = semireg.fit(whole.formula, gaps, "mle", family="gaussian", missing="impute", imputations=2)
    assert_allclose(imputed.scales, whole.scales, atol=0.15)
    assert imputed.predict(gaps, conditional=True).notna().all()
    each = [semireg.fit(whole.formula, gaps.fillna(x), "mle", family="gaussian") for x in (-3.0, 4.0)]
    assert_allclose(semireg.pool(each).scales, (each[0].scales + each[1].scales) / 2, atol=0.02)


def test_a_file_holds_no_group_and_no_lone_value(tmp_path):
    data = visits("gaussian").assign(g=lambda rows: "patient-" + rows.g.astype(str))
    semireg.fit("y ~ x + (x | g) + (1 | h)", data, "mle", family="gaussian").save(tmp_path / "model")
    assert semireg.load(tmp_path / "model")._state.group_effects is None
    assert b"patient-" not in (tmp_path / "model").read_bytes()
    with pytest.warns(semireg.SemiregWarning, match="reveal single patients"):
        semireg.fit("y ~ x + (0 + z | g)", data.assign(z=7.5 * (data.index == 3)), "mle", family="gaussian")


def test_hundreds_of_raters_cross_thousands_of_patients():
    rng = np.random.default_rng(0)
    data = table(rng, "gaussian", in_groups(1200, 3), 1.0, 0.0, rng.permutation(3600) % 600, 0.6)
    fit = semireg.fit("y ~ x + (1 | g) + (1 | h)", data, "mle", family="gaussian")
    assert fit.converged
    assert_allclose(fit.scales, [1, 1, 0.6], atol=0.07)


def test_clusters_that_are_a_second_grouping_get_the_jackknife():
    data = visits("gaussian").assign(site=lambda rows: rows.g // 2)
    data["y"] += np.random.default_rng(0).normal(0, 1.5, 20)[data.site]
    fit = semireg.fit("y ~ x + t + (1 | site/g)", data, "mle", family="gaussian", groups="site")
    x, same = data.assign(one=1)[["one", "x", "t"]].to_numpy(), np.equal.outer
    parts = np.eye(400), same(*[data.g.to_numpy()] * 2), same(*[data.site.to_numpy()] * 2)
    inverse = np.linalg.inv(np.tensordot(fit.scales**2, parts, 1))
    kept = ((x.T * (data.site != site).to_numpy()) @ inverse for site in range(20))
    moves = np.array([np.linalg.solve(m @ x, m @ data.y) for m in kept]) - fit.params.to_numpy()
    assert_allclose(fit.bse, np.sqrt(19 * (moves**2).mean(0)), rtol=0.05)


def test_one_patient_who_repeats():
    rng, g = np.random.default_rng(0), np.append(np.arange(999), 0)
    data = table(rng, "bernoulli", g, 1.0)
    with pytest.warns(semireg.SemiregWarning, match=r"\(1 \| g\) was left out"):
        fit = semireg.fit("y ~ x + (1 | g)", data)
    assert_allclose(fit.conf_int(), semireg.fit("y ~ x", data).conf_int(), atol=1e-4)
    data = table(rng, "gaussian", g, 1.0)
    fit, plain = semireg.fit("y ~ x + (1 | g)", data, family="gaussian"), smf.ols("y ~ x", data).fit()
    assert fit.converged
    assert_allclose(fit.conf_int(), plain.conf_int(), atol=0.01)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("(x | pair)", "cannot be told from the residuals"),
        ("(I(0 * x) | g)", "is constant"),
        ("(C(g) | h)", "40 effects in each group"),
        ("(y | g)", "also on the right"),
    ],
)
def test_mistakes_are_named(terms, message):
    with pytest.raises(semireg.SemiregError, match=message):
        semireg.fit(
            f"y ~ x + {terms}", visits("gaussian").assign(pair=np.arange(400) // 2), family="gaussian"
        )
