"""Multinomial outcomes and ``sigma=``, through the public interface."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from entry_points import mle, reloaded
from numpy.testing import assert_allclose
from sklearn import metrics

import semireg
from semireg import SemiregError

CLASSES = ["bcc", "mel", "nv"]


@cache
def lesions(n=500):
    rng = np.random.default_rng(99)
    data = semireg.datasets.simulate_lesions(n, size=8, correlation=0.6).assign(
        x=rng.normal(size=n), centre=np.arange(n) % 10
    )
    shifts = rng.normal(0, 0.7, 10)[data.centre]
    logits = np.column_stack([data.x - 1, 1.5 * data.trait + shifts - 0.5, 0 * data.x])
    data["dx"] = np.array(CLASSES)[(logits + rng.gumbel(size=(n, 3))).argmax(1)]
    return data.assign(y=2 * data.x + shifts + np.exp(0.4 * data.x) * rng.normal(size=n))


def classes(formula, method="mle", data=None, **options):
    return semireg.fit(formula, lesions() if data is None else data, method, family="multinomial", **options)


def test_classes_are_statsmodels():
    data, fit = lesions(), classes("dx ~ x + age")
    peer = sm.MNLogit(data.dx, sm.add_constant(data[["x", "age"]])).fit(disp=0)
    assert list(fit.params.index.unique(0)) == ["mel", "nv"]
    assert_allclose(fit.params, peer.params.T.stack(), atol=1e-6)
    assert_allclose(fit.cov_params(), peer.cov_params(), atol=1e-6)
    assert_allclose(fit.predict(data)[CLASSES], peer.predict(), atol=1e-6)
    assert (fit.llf, fit.aic) == pytest.approx((peer.llf, peer.aic))
    table = fit.odds_ratios(per={"age": 10})
    assert table.loc[("nv", "age"), "odds_ratio"] == pytest.approx(np.exp(10 * fit.params["nv"]["age"]))
    assert table.labelled().loc[("nv", "age"), "unit"] == "per 10"
    curve = fit.curve("x", reference=0, values=[1]).set_index("part")
    assert_allclose(curve["odds_ratio"], np.exp(fit.params.xs("x", level=1)))


@pytest.mark.parametrize("method", ["tmvi", "evidence_ard"])
def test_the_reference_and_the_order_of_classes_change_no_probability(method):
    data, formula = lesions().head(150), "dx ~ sex + s(x, k=4)"
    first = classes(formula, method, data)
    other = classes(formula, method, data.assign(dx=pd.Categorical(data.dx, CLASSES[::-1])), reference="mel")
    assert_allclose(other.predict(data)[CLASSES], first.predict(data), atol=1e-5)
    assert_allclose(other.params["bcc"], -first.params["mel"], atol=1e-5)
    linear = other.effects(data)["nv"].xs("mean", axis=1, level=1).sum(axis=1)
    assert_allclose(linear, first.predict(data, which="linear").eval("nv - mel"), atol=1e-6)


def test_every_pair_of_classes_has_the_same_default_prior():
    state = classes("dx ~ sex", "tmvi")._training.cross_fitting.regression
    covariance = np.linalg.inv(state.prior_map.T @ state.prior_map)[np.ix_([1, 3], [1, 3])]
    pairs = np.array([[1, 0], [0, 1], [1, -1]])
    assert_allclose(np.diag(pairs @ covariance @ pairs.T), 1)


def test_a_stated_prior_is_of_the_reported_coefficients():
    fit = classes("dx ~ x", "tmvi", prior={"x": semireg.Normal(0.3, 0.001)})
    assert_allclose(fit.params.xs("x", level=1), 0.3, atol=0.002)
    fit = semireg.fit(
        "y ~ age", lesions(), family="gaussian", sigma="~ x", prior={"age": semireg.Normal(0.01, 1e-5)}
    )
    assert (fit.params["mean"]["age"], fit.bse["mean"]["age"]) == pytest.approx((0.01, 1e-5), rel=0.05)


def test_scores_and_the_confusion_table_are_scikit_learns():
    data, fit = lesions(), classes("dx ~ x + trait")
    risks, found = fit.predict(data), fit.evaluate(data)["estimate"]
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(data.dx, risks, multi_class="ovr"))
    assert found["auc[mel]"] == pytest.approx(metrics.roc_auc_score(data.dx == "mel", risks["mel"]))
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(data.dx, risks))
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(data.dx, risks.idxmax(axis=1)))
    assert_allclose(fit.confusion(data), metrics.confusion_matrix(data.dx, risks.idxmax(axis=1)))


def test_one_network_serves_all_classes_with_an_allowance_for_each():
    data = lesions()
    fit = classes("dx ~ x + age + cnn(image, size=8, members=3)", "tmvi", reference="nv")
    assert sum(bool(term.image_columns) for term in fit._state.model.terms) == 1
    image = fit.effects(data).xs(("cnn(image, size=8, members=3)", "mean"), axis=1, level=[1, 2])
    assert np.corrcoef(image["mel"], data.trait)[0, 1] > 0.8
    assert image["bcc"].std() < image["mel"].std() / 2
    removed = 1.5 * sm.OLS(data.trait, sm.add_constant(data[["x", "age"]])).fit().params["age"]
    table = np.log(reloaded(fit).sensitivity(("mel", "age"))["odds_ratio"])
    assert table[0.0] - table[1.0] == pytest.approx(removed, rel=0.3)
    with pytest.raises(SemiregError, match="several parts"):
        fit.sensitivity("age")
    assert {"mel: age", "bcc: x"} <= set(fit.to_arviz().posterior.data_vars)


def test_a_network_on_the_table_is_held_out():
    fit = classes("dx ~ mlp(x, trait, hidden=2)", data=lesions().head(200))
    assert fit.evaluate()["estimate"]["auc"] == pytest.approx(
        classes("dx ~ x + trait", data=lesions().head(200)).evaluate()["estimate"]["auc"], abs=0.04
    )


def test_the_sd_follows_its_own_formula_in_any_unit():
    data = lesions().eval("y = 1000 * y")
    fit = mle("y ~ x + (1 | centre)", data, family="gaussian", sigma="~ x")
    assert fit.family == "gaussian"
    assert fit.params["sigma"]["x"] == pytest.approx(0.4, abs=0.1)
    assert fit.scales["sd(centre in mean)"] == pytest.approx(fit.group_effects()["mean"].std(), rel=0.1)
    for conditional in (False, True):
        limits = fit.predict(data, interval="prediction", conditional=conditional)
        assert (
            data.y.between(limits["lower"], limits["upper"])
            .groupby(data.x > 0)
            .mean()
            .between(0.92, 0.99)
            .all()
        )
    own = fit.predict(conditional=True) - fit.predict()
    assert_allclose(own.groupby(data.centre).mean(), fit.group_effects()["mean"], atol=1e-6)


def test_a_constant_sd_gives_least_squares():
    fit, plain = (
        mle("y ~ x + offset(age / 9)", lesions(), family="gaussian", sigma=sigma) for sigma in ("~ 1", None)
    )
    assert_allclose(fit.params["mean"], plain.params)
    assert fit.llf == pytest.approx(plain.llf)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("dx ~ x", {}, "multinomial"),
        ("dx ~ x", {"family": "multinomial", "reference": "scc"}, "no class"),
        ("malignant ~ x", {"reference": 0}, "applies to family='multinomial'"),
        ("y ~ x", {"family": "multinomial"}, "2 to 50 classes"),
        ("malignant ~ x", {"sigma": "~ x"}, "family='gaussian'"),
        ("y ~ x", {"family": "gaussian", "sigma": "y ~ x"}, "no outcome"),
        ("y ~ x", {"family": "gaussian", "sigma": "~ y"}, "also on the right"),
    ],
)
def test_mistakes_are_named(formula, options, message):
    with pytest.raises(SemiregError, match=message):
        mle(formula, lesions(), **options)
