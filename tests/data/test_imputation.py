"""Multiple imputation, and pooling."""

import numpy as np
import pandas as pd
import pytest
from entry_points import mle, reloaded
from imputation import results, study
from numpy.testing import assert_allclose
from scipy import stats

import semireg
from semireg import SemiregError
from semireg.data.chained import Chain
from semireg.datasets import simulate_cohort
from semireg.storage.encoding import encode


def imputed(formula, data, method="mle", **options):
    return semireg.fit(formula, data, method, missing="impute", **{"imputations": 4, **options})


def test_pooling_matches_mice(shared_data):
    tables = pd.read_csv(shared_data / "r" / "nhanes_imputed5.csv")
    each = tables.groupby(tables.filter(like="imp").columns[0])
    fit = reloaded(semireg.pool(mle("chl ~ age + bmi", table, family="gaussian") for _, table in each))
    assert_allclose(fit.params, [-41.7748, 37.7111, 6.38728], 1e-5)
    assert_allclose(fit.bse, [56.8816, 9.84386, 1.72378], 1e-5)
    assert_allclose(
        (fit.conf_int()[1] - fit.params) / fit.bse, stats.t.ppf(0.975, [12.2037, 7.84437, 15.5703]), 1e-5
    )


def test_imputation_agrees_with_mice(shared_data):
    fit = mle(
        "type ~ glu + bp + skin + bmi + age",
        pd.read_csv(shared_data / "r" / "pima_missing.csv"),
        missing="impute",
    )
    se = np.array([1.334, 0.005815, 0.01472, 0.02324, 0.03624, 0.01368])
    assert_allclose(
        (fit.params - [-8.654, 0.03712, -0.008702, -0.004472, 0.09592, 0.02788]) / se, 0, atol=0.3
    )
    assert_allclose(fit.bse, se, 0.15)


@pytest.mark.parametrize("method", ["mle", "gauss_vi"])
def test_pool_follows_rubins_rules(method):
    data, rng = study(0), np.random.default_rng(0)
    tables = [data.fillna({"confounder": pd.Series(rng.normal(size=len(data)))}) for _ in range(3)]
    fits = [semireg.fit("y ~ exposed * confounder", table, method) for table in tables]
    params, pooled = pd.DataFrame([fit.params for fit in fits]), semireg.pool(fits)
    assert_allclose(pooled.params, params.mean())
    assert_allclose(pooled.bse**2, np.mean([fit.bse**2 for fit in fits], 0) + params.var() * 4 / 3)
    assert_allclose(pooled.draws().std(), pooled.bse, 0.03)
    with pytest.raises(SemiregError, match="learnt from the imputed"):
        semireg.pool(mle("y ~ scale(confounder)", table) for table in tables)


def test_a_missing_confounder_is_still_adjusted_for():
    found = results(30, imputations=5)
    assert abs(found["exposure"]) < 0.12 and found.filter(like="covered").min() > 0.85


@pytest.mark.parametrize("method", ["mle", "gauss_vi"])
def test_an_incomplete_row_is_averaged_over_what_it_lacks(method):
    data = study(1)
    fit = reloaded(imputed("y ~ exposed + confounder", data, method))
    rows = pd.DataFrame({"exposed": [1, 1, np.nan], "confounder": [np.nan, 0.4, np.nan]})
    found = fit.predict(rows, interval=True)
    assert found["mean"][[0, 2]].tolist() == pytest.approx(
        [data.y[data.exposed == 1].mean(), data.y.mean()], abs=0.04
    )
    assert (found.upper - found.lower).iloc[0] > 2 * (found.upper - found.lower).iloc[1]
    assert_allclose(fit.predict(rows[:1], interval=True), found[:1])


def test_a_saved_model_holds_no_value_of_any_patient():
    def numbers(tree):
        if isinstance(tree, dict | list):
            return [x for item in (tree.values() if isinstance(tree, dict) else tree) for x in numbers(item)]
        return np.ravel(tree).tolist() if isinstance(tree, float | np.ndarray) else []

    data = study(2)[:201]
    held = numbers(encode(imputed("y ~ exposed + confounder", data)._state.model))
    assert len(held) > 100 and not data.confounder.isin(held).any()


def test_held_out_predictions_do_not_use_the_imputations_that_saw_the_outcome():
    data = study(3)
    data.loc[100:, "confounder"] = np.nan
    fit = imputed("y ~ confounder", data)
    assert np.ptp(fit.fittedvalues[100:]) < 1e-9
    assert_allclose(fit.fittedvalues, fit.predict(data))
    assert "400 of these 400 rows are training rows" in repr(fit.evaluate(data))


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("grade ~ age * sex + site", {"family": "ordinal", "groups": "patient"}),
        ("grade ~ age + sex", {"family": "multinomial"}),
        ("thickness ~ s(age) + sex", {"family": "gaussian", "sigma": "~ sex"}),
        ("visits ~ age + sex + offset(np.log(years)) + (1 | centre)", {"family": "poisson"}),
        ("Surv(years, malignant) ~ age + site + strata(sex)", {}),
        ("cbind(visits, w) ~ age + sex", {}),
        ("malignant ~ age + sex", {"weights": "w"}),
        ("malignant ~ age + sex", {"sampling_weights": "w"}),
    ],
)
def test_every_family_is_near_its_fit_to_the_whole_table(formula, options):
    whole = simulate_cohort(400).assign(w=1 + np.arange(400) % 3)
    gaps = whole.assign(age=whole.age.mask(whole.index % 7 == 0), site=whole.site.mask(whole.index % 9 == 0))
    full, fit = mle(formula, whole, **options), imputed(formula, gaps, **options)
    assert (abs(fit.params - full.params) < 1.2 * full.bse).all()
    assert_allclose(fit.bse, full.bse, 0.4)
    times = {"times": 1} if "Surv" in formula else {}
    assert np.isfinite(reloaded(fit).predict(gaps[:10], interval=True, **times)).all(axis=None)


def test_a_confounder_with_a_curved_effect_is_still_adjusted_for():
    found = results(20, "curved", imputations=3)
    assert abs(found["exposure"]) < 0.2 and found["confounder"] == pytest.approx(1, abs=0.15)


def test_imputed_values_do_not_count_as_patients_behind_a_level():
    data = study(4)
    kind = pd.Series(np.where(data.index % 2, "a", "b")).mask(data.index < 4, "rare").mask(data.index > 60)
    with pytest.warns(semireg.SemiregWarning, match="fewer than 5 rows at 'rare'"):
        imputed("y ~ kind", data.assign(kind=kind), "evidence_ard")


def test_a_column_with_hardly_any_values_is_refused():
    data = study(4)
    with pytest.raises(SemiregError, match="a value in only 3 rows"):
        imputed("y ~ dose", data.assign(dose=pd.Series([1.5, 2.0, 4.0])))


def test_a_fold_never_sees_its_own_outcomes():
    data = study(5).assign(half=np.arange(400) % 2)
    flipped = data.assign(y=data.y ^ (data.half == 0))
    first, second = (
        semireg.cross_validate(
            "y ~ exposed + confounder", rows, "half", method="mle", missing="impute", imputations=2
        )
        for rows in (data, flipped)
    )
    assert_allclose(first.predictions[::2], second.predictions[::2])


@pytest.mark.parametrize("method", ["evidence_ard", "tmvi"])
def test_every_method_reports_a_pooled_fit(method):
    fit = reloaded(imputed("y ~ exposed + s(confounder, k=4)", study(6), method, imputations=2))
    assert "2 imputations pooled" in str(fit.summary()) and np.isfinite(fit.anova()["p_value"].iloc[-1])


@pytest.mark.parametrize("column", ["x", "b"])
def test_an_effect_on_the_sd_is_kept(column):
    rng, rows = np.random.default_rng(7), 3000
    whole = pd.DataFrame({"x": rng.normal(size=rows), "b": rng.integers(2, size=rows)})
    whole["y"] = rng.normal(0.5 * whole.x + 0.5 * whole.b, np.exp(0.4 * whole.x + 0.7 * whole.b))
    gaps = whole.assign(**{column: whole[column].mask(rng.random(rows) < 0.4)})
    options = {"family": "gaussian", "sigma": "~ x + b"}
    full, fit = mle("y ~ x + b", whole, **options), imputed("y ~ x + b", gaps, **options)
    assert (abs(fit.params - full.params) < 2 * fit.bse).all()


@pytest.mark.parametrize("random", ["(z | g)", "(1 | g) + (1 | h)"])
def test_group_effects_follow_rubins_rules(random, monkeypatch):
    rng, row = np.random.default_rng(0), np.arange(320)
    data = pd.DataFrame({"x": rng.normal(size=320), "z": rng.normal(size=320), "g": row // 8, "h": row % 7})
    effects = (
        rng.normal(size=40)[data.g] + rng.normal(0, 0.5, 40)[data.g] * data.z + rng.normal(size=7)[data.h] / 3
    )
    data["y"] = 2 * data.x + effects + rng.normal(0, 0.5, 320)
    gaps = data.assign(x=data.x.mask((data.g < 10) & (data.h > 0)))
    tables, draw = [], Chain.tables
    monkeypatch.setattr(Chain, "tables", lambda *given: (tables.append(one) or one for one in draw(*given)))
    formula = f"y ~ x + z + {random}"
    pooled = imputed(formula, gaps, family="gaussian").group_effects()
    each = pd.concat(
        mle(formula, data.assign(x=table.raw("x")), family="gaussian").group_effects()
        for table in tables[-4:]
    )
    means, variances = (
        values.groupby(level=[0, 1], sort=False) for values in (each["mean"], each["sd"] ** 2)
    )
    assert (abs(pooled["mean"] - means.mean()) < 0.1 * pooled["sd"]).all()
    assert_allclose(pooled["sd"], np.sqrt(variances.mean() + (1 + 1 / 4) * means.var()), 0.1)


def test_a_weighted_row_with_a_gap_is_still_one_row():
    data = simulate_cohort(120, missing=0.1).assign(w=1 + np.arange(120) % 3)
    fit = imputed("malignant ~ age + sex", data, weights="w")
    assert fit.nobs == len(data) and "120 used, 0 dropped" in str(fit.summary())
    pd.testing.assert_series_equal(fit.fittedvalues, fit.predict(data))
