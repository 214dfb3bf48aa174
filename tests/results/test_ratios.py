"""Tables of effects show their units and outcome, and a row that looks like a ratio is one."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import semireg
from semireg.datasets import simulate_cohort


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    return simulate_cohort(600, seed=1).assign(noise=rng.normal(size=600), dose=rng.integers(3, size=600))


def ratio(fit, data, before, after):
    """From two predictions for one patient."""
    start, end = (fit.predict(data[:1].assign(**one), which="linear").item() for one in (before, after))
    return np.exp(end - start)


@pytest.mark.parametrize(
    ("outcome", "family", "table"),
    [
        ("malignant", "bernoulli", "odds_ratios"),
        ("grade", "ordinal", "odds_ratios"),
        ("visits", "negbinomial", "rate_ratios"),
    ],
)
@pytest.mark.parametrize("method", ["mle", "tmvi"])
@pytest.mark.parametrize("unit", [10, "sd"])
def test_a_unit_holds_in_interactions(data, outcome, family, table, method, unit):
    fit = semireg.fit(f"{outcome} ~ age * sex", data, method, family=family)
    found, step = getattr(fit, table)(per={"age": unit}), data.age.std() if unit == "sd" else unit
    start, end = {"age": 50}, {"age": 50 + step}
    women, men = (ratio(fit, data, start | {"sex": sex}, end | {"sex": sex}) for sex in ("female", "male"))
    assert_allclose(found.iloc[[0, 2], 0], [women, men / women], 1e-6 if method == "mle" else 0.01)
    assert list(found.index) == ["age", "sex[T.male]", "age:sex[T.male]"] and found.shape == (3, 3)


def test_every_form_shows_the_event_and_the_units(data):
    rows = data.assign(malignant=data.malignant.map({0: "benign", 1: "cancer"}))
    fit = semireg.fit("malignant ~ age * sex", rows, "mle", event="cancer")
    table = fit.odds_ratios(per={"age": 10}).round(2)
    assert list(table.labelled().unit) == [
        "per 10, at sex = female",
        "male vs female, at age = 0",
        "ratio of odds ratios: per 10 in age, male vs female",
    ]
    ax = fit.plot_forest(per={"age": 10})
    drawn = " ".join([ax.get_xlabel(), *(label.get_text() for label in ax.get_yticklabels())])
    forms = [repr(table), table._repr_html_(), table.to_string(), table.to_html(), table.to_latex()]
    for text in [*forms, table.to_markdown(), drawn]:
        assert "malignant = cancer" in text and "per 10, at sex = female" in text
    others = [fit.curve("age"), fit.marginal_effects(rows), fit.effects(rows), fit.evaluate(rows)]
    others += [semireg.resample(fit.formula, rows, 2, method="mle", event="cancer")]
    assert all("malignant = cancer" in repr(other) for other in others)


@pytest.mark.parametrize(
    ("terms", "row", "unit", "before", "after"),
    [
        ("age * size", "age", "per 1, at size = 0", {"age": 50, "size": 0}, {"age": 51, "size": 0}),
        (
            "sex / age",
            "sex[male]:age",
            "per 1 in age, at sex = male",
            {"age": 50, "sex": "male"},
            {"age": 51, "sex": "male"},
        ),
        (
            "sex * C(site, Treatment('leg'))",
            "sex[T.male]",
            "male vs female, at C(site, Treatment('leg')) = leg",
            {"site": "leg", "sex": "female"},
            {"site": "leg", "sex": "male"},
        ),
        ("C(dose, Diff)", "C(dose, Diff)[D.2]", "2 vs 1", {"dose": 1}, {"dose": 2}),
        ("age + I(age > 50)", "age", "per 1, with I(age > 50) fixed", {"age": 60}, {"age": 61}),
        ("np.log(size) + s(age)", "np.log(size)", "per 1", {"size": 2}, {"size": 2 * np.e}),
    ],
)
@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")  # a size of 0 is outside the data
def test_a_row_is_the_comparison_that_its_unit_states(data, terms, row, unit, before, after):
    fit = semireg.fit(f"malignant ~ {terms}", data, "mle")
    found = fit.odds_ratios().labelled().loc[row]
    assert found.unit == unit and found.odds_ratio == pytest.approx(ratio(fit, data, before, after))


@pytest.mark.parametrize(
    "terms",
    [
        "age + I(age**2)",
        "age + np.log(age)",
        "bs(age, df=4)",
        "poly(age, 2) * sex",
        "sex + s(age, by=sex)",
        "age + mlp(age, noise, hidden=2)",
        "age + dose + I(age * dose)",
        "C(dose, Poly)",
    ],
)
def test_a_coefficient_that_is_no_effect_has_no_ratio(data, terms):
    fit = semireg.fit(f"malignant ~ size + {terms}", data)
    for kind in ("eti", "hdi"):
        table = fit.odds_ratios(kind=kind)
        assert table.loc["size"].notna().all() and table.drop("size").isna().all(axis=None)
    assert fit.params.notna().all() and fit.plot_forest().lines[0].get_xdata()[0] > 1


def test_isic_with_a_square_has_only_a_curve(isic):
    fit = semireg.fit("target ~ age + I(age**2) + sex + site", isic, "mle")
    table = fit.odds_ratios(per={"age": 10})
    assert table.loc["age"].isna().all() and "curve('age')" in repr(table)
    assert fit.curve("age", 50, [60]).odds_ratio.item() == pytest.approx(
        ratio(fit, isic, {"age": 50}, {"age": 60})
    )


@pytest.mark.parametrize("terms", ["age + noise", "mlp(age, noise, hidden=2)"])
def test_a_pruned_input_has_no_curve(data, terms):
    twins = pd.concat([data[:100].assign(noise=value) for value in range(12)])  # so it has no effect
    fit = semireg.fit(f"malignant ~ {terms}", twins, "evidence_ard")
    assert fit.relevance().pruned["noise"]
    assert fit.curve("noise").iloc[:, :3].isna().all(axis=None) and fit.curve("age").lower.notna().all()
    assert fit.plot_curve("noise").texts[0].get_text() == "pruned"


@pytest.mark.parametrize(
    ("name", "outcome", "family"),
    [("sigma", "thickness", "gaussian"), ("dispersion", "visits", "negbinomial")],
)
def test_a_predictor_named_as_a_scale_keeps_its_draws(data, name, outcome, family):
    rows = data.rename(columns={"size": name, "age": "draw"})
    fit = semireg.fit(f"{outcome} ~ {name} + draw", rows, family=family)
    posterior = fit.to_arviz().posterior
    found = [posterior[key].mean() for key in (name, f"{name} (scale)", "draw_")]
    assert_allclose(found, [fit.params[name], fit.scales[name], fit.params["draw"]], 0.02)
    assert fit.draws().columns.is_unique
