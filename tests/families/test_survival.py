"""Times to an event: against Cox's model and Kaplan-Meier in statsmodels, and against definitions."""

import zipfile
from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from entry_points import mle, reloaded
from matplotlib import pyplot
from numpy.testing import assert_allclose
from statsmodels.duration.survfunc import CumIncidenceRight, SurvfuncRight

import semireg
from semireg import SemiregError

FORMULA = "Surv(time, died) ~ x + treated"
PATIENTS = pd.DataFrame({"x": [0.0, 1.0], "treated": [0, 1], "centre": ["a", "b"]})


def cohort(n=600, seed=0, frailty=0.0):
    """A Weibull hazard of shape 1.5, or of shape 0.7 in centre b if ``frailty`` is None."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "treated": rng.integers(2, size=n),
            "centre": rng.choice(["a", "b"], n),
            "family": np.arange(n) // 6,
        }
    )
    shape = np.where(data.centre == "b", 0.7, 1.5) if frailty is None else 1.5
    eta = 0.6 * data.x - 0.5 * data.treated + (frailty or 0) * rng.normal(size=n)[data.family]
    death, lost = (rng.exponential(size=n) * np.exp(-eta)) ** (1 / shape), rng.uniform(0, 3, n)
    return data.assign(time=np.minimum(death, lost), died=(death < lost) * 1, entry=rng.uniform(0, 0.6, n))


@cache
def fitted():
    return mle(FORMULA, cohort())


def assert_is_cox(fit, data, **options):
    peer = sm.PHReg(data.time, data[["x", "treated"]], data.died, ties="efron", **options).fit()
    assert_allclose((fit.params - peer.params) / peer.bse, 0, atol=0.2)
    assert_allclose(fit.bse, peer.bse, rtol=0.05)


def test_hazard_ratios_are_coxs():
    assert_is_cox(fitted(), cohort())
    assert_allclose(fitted().hazard_ratios()["hazard_ratio"], np.exp(fitted().params))
    assert fitted().family == "survival"


@pytest.mark.parametrize("step", [0.05, 0.5])
def test_tied_times_agree_with_efron(step):
    data = cohort(2000).eval(f"time = ceil(time / {step}) * {step}")
    peer = sm.PHReg(data.time, data[["x", "treated"]], data.died, ties="efron").fit()
    assert_allclose(mle(FORMULA, data).params, peer.params, rtol=0.03)
    found = mle("Surv(time, died) ~ 1", data).predict(PATIENTS, times=[0.5, 1.5], which="survival").iloc[0]
    curve = SurvfuncRight(data.time, data.died)
    assert_allclose(found, curve.surv_prob[np.searchsorted(curve.surv_times, [0.499, 1.499])], atol=0.015)


def test_delayed_entry():
    data = cohort(900).query("entry < time")
    assert_is_cox(mle("Surv(entry, time, died) ~ x + treated", data), data, entry=data.entry)


def test_splitting_a_patient_into_start_stop_rows_changes_nothing():
    data = cohort().assign(entry=0.0).rename_axis("patient").reset_index()
    halves = pd.concat([data.assign(time=data.time / 2, died=0), data.assign(entry=data.time / 2)])
    split = mle("Surv(entry, time, died) ~ x + treated", halves, groups="patient")
    assert_allclose(split.params, fitted().params, atol=0.003)
    assert_allclose(split.bse, fitted().bse, rtol=0.1)
    found, expected = (
        fit.evaluate(rows).loc["concordance"] for fit, rows in ((split, halves), (fitted(), data))
    )
    assert_allclose(found, expected, atol=0.003)
    with pytest.raises(SemiregError, match="followed from time 0"):
        split.evaluate(halves, horizon=1)


def test_each_stratum_has_its_own_baseline():
    data = cohort(1500, frailty=None)
    fit = mle(f"{FORMULA} + strata(centre)", data)
    assert_is_cox(fit, data, strata=data.centre)
    times = np.array([0.2, 1.5])
    truth = np.exp(-(times ** np.array([[1.5], [0.7]])) * np.exp([[0], [0.1]]))
    assert_allclose(reloaded(fit).predict(PATIENTS, times=times, which="survival"), truth, atol=0.05)
    assert list(
        semireg.compare({"one": mle(FORMULA, data), "two": fit}, data, horizon=1).index.unique(0)
    ) == ["one", "two"]
    with pytest.raises(SemiregError, match="'c'"):
        fit.predict(PATIENTS.assign(centre="c"), times=1)


def test_a_frailty_is_recovered_and_averaged_over():
    data = cohort(900, frailty=0.8)
    fit = mle(f"{FORMULA} + (1 | family)", data)
    assert fit.scales["sd(family)"] == pytest.approx(0.8, abs=0.2)
    assert fit.params["x"] == pytest.approx(0.6, abs=2.5 * fit.bse["x"])
    assert fit.evaluate(data, horizon=1)["estimate"]["observed_expected"] == pytest.approx(1, abs=0.05)
    assert fit.check()["ok"].all()


def test_the_median_and_restricted_mean_follow_from_the_curve():
    fit, times = fitted(), np.linspace(0, 2, 801)
    curves = fit.predict(PATIENTS, times=times, which="survival")
    assert_allclose(fit.predict(PATIENTS, times=times), 1 - curves, atol=1e-12)
    assert_allclose(fit.predict(PATIENTS, times=2, which="rmst")[2], np.trapezoid(curves, times), rtol=1e-4)
    medians = fit.predict(PATIENTS, which="median", interval=True)
    assert_allclose(
        medians["mean"], [np.interp(-0.5, -curve, times) for curve in curves.to_numpy()], rtol=1e-3
    )
    assert ((medians["lower"] < medians["mean"]) & (medians["mean"] < medians["upper"])).all()
    assert fit.predict(PATIENTS.assign(x=-5), which="median").isna().all()


def test_intervals_hold_the_baselines_uncertainty():
    data = cohort()
    found = (
        mle("Surv(time, died) ~ 1", data).predict(PATIENTS, times=1, which="survival", interval=True).iloc[0]
    )
    curve = SurvfuncRight(data.time, data.died)
    greenwood = curve.surv_prob_se[np.searchsorted(curve.surv_times, 1)]
    assert found["upper", 1] - found["lower", 1] == pytest.approx(3.92 * greenwood, rel=0.15)


@pytest.mark.parametrize("method", ["mle", "tmvi"])
def test_the_unit_of_time_changes_nothing(method):
    years, seconds = (
        semireg.fit(FORMULA, cohort().eval(f"time = time * {unit}"), method) for unit in (1, 3e7)
    )
    assert_allclose(seconds.conf_int(), years.conf_int(), atol=1e-4)
    found, expected = (
        fit.predict(PATIENTS, times=unit, interval=True) for fit, unit in ((seconds, 3e7), (years, 1))
    )
    assert_allclose(found, expected, atol=1e-4)
    assert_allclose(seconds.evaluate(horizon=3e7), years.evaluate(horizon=1), atol=1e-3)


def test_competing_risks_are_cause_specific_and_add_up():
    data = cohort(1500)
    data["cause"] = np.where(
        data.died, np.where(data.entry < 0.2 + 0.1 * data.treated, "relapse", "death"), "alive"
    )
    fit = mle("Surv(time, cause, censored='alive') ~ x + treated", data)
    alone = mle("Surv(time, cause == 'relapse') ~ x + treated", data)
    assert_allclose(fit.params["relapse"], alone.params, atol=0.005)
    risks, free = (fit.predict(data, times=[1], which=which) for which in ("risk", "survival"))
    assert list(risks) == [("death", 1), ("relapse", 1)]
    assert_allclose(risks.sum(axis=1) + free[1], 1)
    peer = CumIncidenceRight(data.time, data.cause.map({"alive": 0, "death": 1, "relapse": 2}))
    observed = np.array(peer.cinc)[:, np.searchsorted(peer.times, 1) - 1]
    assert_allclose(risks.mean(), observed, atol=0.015)
    ratios = fit.evaluate(data, horizon=1)["estimate"].filter(like="observed_expected")
    assert_allclose(ratios, observed / risks.mean())


def test_scores_follow_their_definitions():
    data = cohort(300, seed=1).round({"time": 1, "x": 0})
    found, risk = (
        fitted().evaluate(data, horizon=1)["estimate"],
        fitted().predict(data, times=1)[1].to_numpy(),
    )
    time, died = data.time.to_numpy(), data.died.to_numpy() == 1
    higher = (np.sign((risk[:, None] - risk).round(12)) + 1) / 2
    pairs = died[:, None] & ((time[:, None] < time) | ((time[:, None] == time) & ~died))
    assert found["concordance"] == pytest.approx(higher[pairs].mean())
    link = fitted().predict(data, which="linear")
    assert found["calibration_slope"] == pytest.approx(
        sm.PHReg(time, link, died, ties="efron").fit().params[0], abs=0.005
    )

    lost = SurvfuncRight(time + 0.01 * ~died, ~died)  # events come first
    weights = 1 / np.append(1, lost.surv_prob)[np.searchsorted(lost.surv_times, time.clip(max=1))]
    cases, weights = died & (time <= 1), weights * (died | (time >= 1))
    assert found["brier"] == pytest.approx(np.mean(weights * (cases - risk) ** 2))
    assert found["auc"] == pytest.approx(
        np.average(higher, weights=np.outer(weights * cases, weights * ~cases))
    )


def test_the_scores_errors_are_the_jackknifes():
    data = cohort(80, seed=2)
    whole = fitted().evaluate(data, horizon=1)
    each = pd.DataFrame(fitted().evaluate(data.drop(row), horizon=1)["estimate"] for row in data.index)
    assert_allclose((whole["upper"] - whole["lower"]) / 3.92, each.std(ddof=0) * 79**0.5, rtol=0.15)


def test_folds_do_not_break_the_ties_of_identical_patients():
    data, formula = cohort(200), "Surv(time, died) ~ treated"
    held_out = semireg.cross_validate(formula, data, 10, method="mle", horizon=1).scores["estimate"]
    apparent = mle(formula, data).evaluate(data, horizon=1)["estimate"]
    assert_allclose(held_out[["concordance", "auc"]], apparent[["concordance", "auc"]], atol=0.011)


def test_check_finds_an_effect_that_fades():
    assert fitted().check()["ok"].all()
    found = mle(f"{FORMULA} + centre", cohort(frailty=None)).check()
    assert not found.loc["proportional_hazards", "ok"]
    assert found["p_value"].iloc[1:].idxmin() == "proportional_hazards[centre]"


def test_the_plot_shows_kaplan_meier_and_the_numbers_at_risk():
    data = cohort()
    ax = fitted().plot_survival(data, by="treated")
    own = data[data.treated == 0]
    assert_allclose(
        np.unique(ax.lines[1].get_ydata()), np.unique([1, *SurvfuncRight(own.time, own.died).surv_prob])
    )
    assert {str(len(own)), str((own.time >= 1).sum())} <= {text.get_text() for text in ax.texts}
    pyplot.close("all")


def test_a_saved_file_holds_no_patients_time(tmp_path):
    data = cohort()
    fitted().save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert not any(
        time.tobytes() in content or f"{time:.9f}"[:-1].encode() in content for time in data.time.to_numpy()
    )


def test_odd_but_valid_outcomes():
    data = cohort()
    assert_allclose(mle(FORMULA, data.assign(died=data.died + 1), event=2).params, fitted().params)
    assert_allclose(mle("Surv(time=time, event=died == 1) ~ x + treated", data).params, fitted().params)
    assert_allclose(mle("Surv(time, died, censored=0) ~ x + treated", data).params, fitted().params)
    zeros = data.assign(time=data.time * (data.index % 40 > 0))
    assert_is_cox(mle(FORMULA, zeros), zeros)
    assert_is_cox(mle(FORMULA, data.assign(died=1)), data.assign(died=1))


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        (FORMULA, {"died": lambda d: d.died + 1}, "event='1' or event='2'"),
        (FORMULA, {"died": lambda d: d.died + d.treated}, "censored='0'"),
        (FORMULA, {"died": 0}, "no event"),
        (FORMULA, {"time": lambda d: d.time - 0.1}, "is negative"),
        (FORMULA, {"time": 0}, "is zero"),
        (FORMULA, {"time": pd.Timestamp("2020-01-01")}, "dates or durations"),
        (FORMULA, {"time": lambda d: pd.to_timedelta(d.time, "D")}, "dates or durations"),
        ("Surv(entry, time, died) ~ x", {}, "not after the entry"),
        ("Surv(died, time) ~ x", {}, r"Write Surv\(time, status\)"),
        ("Surv(time) ~ x", {}, r"Write Surv\(time, status\)"),
        ("Surv(time, died, type='left') ~ x", {}, "cannot read"),
        ("Surv(time, died, censored='no such') ~ x", {}, "no value of 'died'"),
        ("Surv(time, died) ~ x + time", {}, "also on the right"),
        ("x ~ Surv(time, died)", {}, "on the left"),
        ("died ~ x + strata(centre)", {}, r"for a Surv\(\) outcome"),
        ("Surv(time, died) ~ x + strata(family)", {}, "the limit is 50"),
        ("Surv(time, died) ~ x + centre + strata(centre)", {}, "within each stratum"),
    ],
)
def test_mistakes_are_named(formula, change, message):
    with pytest.raises(SemiregError, match=message):
        mle(formula, cohort().assign(**change))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.predict(PATIENTS), "pass times="),
        (lambda fit: fit.predict(PATIENTS, times=[1, 365]), "past the end of follow-up"),
        (lambda fit: fit.predict(PATIENTS, times=-1), "from 0 up"),
        (lambda fit: fit.predict(PATIENTS, times=pd.Timedelta(days=1)), "from 0 up"),
        (lambda fit: fit.evaluate(horizon=365), "past the end of follow-up"),
        (lambda fit: fit.evaluate(cohort(seed=1).query("time < 1"), horizon=2), "in the rows scored"),
        (lambda fit: fit.plot_roc(), "horizon="),
        (lambda fit: fit.odds_ratios(), "hazard_ratios"),
    ],
)
def test_mistakes_in_use_are_named(call, message):
    with pytest.raises(SemiregError, match=message):
        call(fitted())


def test_curves_at_a_horizon_count_each_patient_of_a_weighted_row():
    data = cohort(150, seed=5).assign(n=np.arange(150) % 3 * 4 + 1)
    fit, copies = mle(FORMULA, data, weights="n"), data.loc[data.index.repeat(data.n)].drop(columns="n")
    for table in (fit.calibration_table, fit.decision_table):
        assert_allclose(table(data, horizon=1), table(copies, horizon=1))


def test_models_with_different_strata_are_compared_on_the_same_pairs():
    old, new = (cohort(200, seed) for seed in (6, 7))
    new = new.assign(time=new.time * np.where(new.centre == "b", 0.2, 1))
    fits = {name: mle(f"Surv(time, died) ~ x{name}", old) for name in ("", " + strata(centre)")}
    found = semireg.compare(fits, new).xs("concordance", level="score")
    assert found.difference.iloc[1] == 0  # both rank the patients by x
    assert found.estimate.iloc[1] == fits[" + strata(centre)"].evaluate(new).estimate["concordance"]


@pytest.mark.parametrize("right", ["treated + strata(x > 0)", "treated + x + strata(pd.cut(x, [-9, 0, 9]))"])
def test_strata_of_a_measurement_keep_none_of_its_values(right):
    data = cohort(200, seed=8).assign(high=lambda rows: rows.x > 0)
    fit = reloaded(mle(f"Surv(time, died) ~ {right}", data, missing="impute"))
    model = fit._state.model
    assert not any(v.levels for v in model.variables)
    assert max(len(one.categories) for one in model.imputer.regressors) <= 2
    plain = mle(f"Surv(time, died) ~ {right.partition('strata')[0]}strata(high)", data)
    new = PATIENTS.assign(x=[-0.3, 0.4], high=[False, True])
    assert_allclose(fit.predict(new, times=1), plain.predict(new, times=1))
