import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import semireg
from semireg import SemiregError, SemiregWarning
from semireg.datasets import simulate_cohort, simulate_lesions
from semireg.results import prediction


@pytest.fixture(scope="module")
def data():
    data = simulate_cohort(700, seed=1)
    return data.assign(east=(data.centre == "east") * 1)


@pytest.mark.parametrize(
    ("outcome", "family", "model"),
    [("malignant", "bernoulli", smf.logit), ("visits", "poisson", smf.poisson)],
)
@pytest.mark.filterwarnings("ignore:.*the counts are overdispersed")  # they lack their exposure
def test_matches_statsmodels(data, outcome, family, model, monkeypatch):
    monkeypatch.setattr(prediction, "BATCH", 300)
    formula = f"{outcome} ~ sex + age + size + east"
    found = semireg.fit(formula, data, "mle", family=family).marginal_effects(data)
    expected = model(formula, data).fit(disp=0).get_margeff(dummy=True).summary_frame()
    assert_allclose(found.loc[expected.index].iloc[:, :4], expected.iloc[:, [0, 1, 4, 5]], 1e-4)
    assert list(found.change) == ["female to male", "slope per unit", "slope per unit", "0 to 1"]


def test_gaussian_effects_are_the_coefficients_in_any_units(data):
    rows = data.assign(age=data.age + 1.7e9, thickness=data.thickness * 1e9)
    fit = semireg.fit("thickness ~ age + C(site, Treatment('leg'))", rows, "mle", family="gaussian")
    found = fit.marginal_effects(rows)
    assert list(found.index) == ["age", "site[T.arm]", "site[T.head]", "site[T.torso]"]
    assert_allclose(found[["lower", "upper"]], fit.conf_int()[1:], 1e-6)


def test_a_wide_posterior_is_followed_draw_by_draw(data):
    rows = data[:250]
    fit = semireg.fit("malignant ~ age + size", data[::12])
    draws = fit.draws()
    risk = expit(
        draws["Intercept"].to_numpy() + rows[["age", "size"]].to_numpy() @ draws[["age", "size"]].T.to_numpy()
    )
    exact = (risk * (1 - risk)).mean(0) * draws["size"]
    found = fit.marginal_effects(rows).loc["size"].iloc[:4].astype(float)
    assert_allclose(
        found, [exact.mean(), exact.std(), *exact.quantile([0.025, 0.975])], atol=0.05 * exact.std()
    )


@pytest.mark.filterwarnings("ignore:.*limit is off by")  # gauss_vi, for the patients' SD
@pytest.mark.parametrize(
    ("formula", "family", "method"),
    [
        ("malignant ~ size * sex + I(size**2) + s(age)", "bernoulli", "evidence_ard"),
        ("malignant ~ np.log(size) + sex + (1 | patient)", "bernoulli", "gauss_vi"),
        ("thickness ~ mlp(size, sex, age, hidden=2)", "gaussian", "evidence_ard"),
        ("grade ~ size + sex", "ordinal", "mle"),
        ("visits ~ sex + offset(np.log(size))", "negbinomial", "mle"),
    ],
)
def test_effects_are_changes_in_predict(data, formula, family, method):
    fit = semireg.fit(formula, data, method, family=family)
    found = fit.marginal_effects(data)

    def change(column, start, end):
        return (
            fit.predict(data.assign(**{column: end})) - fit.predict(data.assign(**{column: start}))
        ).mean()

    slope = change("size", data["size"] - 1e-3, data["size"] + 1e-3) / 2e-3
    assert_allclose(found.estimate["size"], slope, 3e-3)
    assert_allclose(found.estimate["sex[T.male]"], change("sex", "female", "male"), atol=3e-4)


@pytest.mark.parametrize("term", ["I(age > 50)", "I((age > 50) * 1.0) + age"])
def test_a_step_has_no_slope(data, term):
    fit = semireg.fit(f"malignant ~ {term}", data, "mle")
    found = fit.marginal_effects(data).loc["age"]
    assert found.change == "rise of 1"
    assert found.estimate == pytest.approx(
        (fit.predict(data.assign(age=data.age + 1)) - fit.predict(data)).mean()
    )


def test_a_pruned_input_has_no_interval(data):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(700, 4)), columns=list("abcd"))
    fit = semireg.fit("malignant ~ size + a + b + c + d", data.join(noise), "evidence_ard")
    found, pruned = fit.marginal_effects(data.join(noise)), fit.relevance().pruned
    assert pruned.any() and (found.lower.isna()[pruned.index] == pruned).all()


def test_beside_an_image():
    data = simulate_lesions(120, size=16)
    fit = semireg.fit("malignant ~ age + cnn(image, size=16, epochs=1, members=3)", data, "mle")
    risk = fit.predict(data)
    found = fit.marginal_effects(data).estimate
    assert found.to_dict() == pytest.approx({"age": (risk * (1 - risk)).mean() * fit.params["age"]}, 1e-4)


def test_missing_rows_and_no_predictor(data):
    fit = semireg.fit("malignant ~ age", data, "mle")
    with pytest.warns(SemiregWarning, match="dropped 1 of 700"):
        found = fit.marginal_effects(data.assign(age=data.age.mask(data.index == 0)))
    pd.testing.assert_frame_equal(found, fit.marginal_effects(data[1:]))
    with pytest.raises(SemiregError, match="no tabular predictor"):
        semireg.fit("malignant ~ 1", data, "mle").marginal_effects(data)


@pytest.mark.parametrize("term", ["np.sqrt(x)", "I(x ** 0.3)", "np.log(x + 0.01)", "s(np.sqrt(x), k=4)"])
@pytest.mark.parametrize(("unit", "rise"), [(1, 1), (0.125, 0.1)])
def test_a_transform_that_is_steep_at_zero_gets_the_effect_of_a_rise(term, unit, rise):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": unit * rng.poisson(1, 400)})
    rows["y"] = np.sqrt(rows.x / unit) - 1 > rng.logistic(size=400)
    fit = semireg.fit(f"y ~ {term}", rows, "mle")
    found = fit.marginal_effects(rows).loc["x"]
    assert found.change == f"rise of {rise}"
    assert found.estimate == pytest.approx((fit.predict(rows + rise) - fit.predict(rows)).mean())


@pytest.mark.parametrize(("family", "outcome"), [("bernoulli", "malignant"), ("multinomial", "site")])
@pytest.mark.parametrize("method", ["mle", "tmvi"])
def test_a_plain_slope_shares_its_work_and_keeps_its_result(family, outcome, method):
    data = semireg.datasets.simulate_cohort(500)
    shared, alone = (
        semireg.fit(f"{outcome} ~ {right} + sex", data, method, family=family).marginal_effects(
            data, per="sd"
        )
        for right in ("age + size", "I(1 * age) + I(1 * size)")
    )
    assert (shared.iloc[:, :4] - alone.iloc[:, :4]).div(alone.se, axis=0).abs().max(axis=None) < 0.02
