"""``Fit.recalibrate``, and a cut-off that is saved with the model."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from cases import OUTCOMES, options_of, own, simulated
from entry_points import mle, reloaded
from numpy.testing import assert_allclose
from scipy.special import expit, logit

import semireg
from semireg import SemiregError

BAYESIAN = ("bernoulli", "negbinomial")


def clinic(rows, seed, shift=0.0, slope=1.0, family="bernoulli", spread=0.0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"x": rng.normal(size=rows), "z": rng.normal(size=rows), "patient": np.arange(rows) // 4}
    )
    eta = shift + slope * (0.8 * data.x - 0.4 * data.z) + rng.normal(0, spread, rows)[data.patient]
    return data.assign(**simulated(family, eta.to_numpy(), rng))


def width(fit, rows):
    found = fit.predict(rows, interval=True, which="linear")
    return (found["upper"] - found["lower"]).to_numpy()


@pytest.mark.parametrize("slope", [False, True])
def test_it_is_a_regression_on_the_link_scale_and_adds_that_uncertainty(slope):
    fit, new = mle("y ~ x + z", clinic(300, 0)), clinic(500, 1, -1, 0.6)
    eta = fit.predict(new, which="linear").to_numpy()
    x = np.column_stack([np.ones(len(eta)), eta])[:, : 1 + slope]
    peer = sm.GLM(new.y, x, sm.families.Binomial(), offset=eta).fit()
    found = reloaded(fit.recalibrate(new, slope=slope))
    assert_allclose(found.predict(new), peer.predict(), 1e-5)
    factor = 1 + slope * peer.params.iloc[-1]
    added = ((x @ peer.cov_params().to_numpy()) * x).sum(1) * (2 * 1.959964) ** 2
    assert_allclose(width(found, new) ** 2, (factor * width(fit, new)) ** 2 + added, 1e-4)
    assert "Recalibrated on 500 rows" in str(found.summary())


@pytest.mark.filterwarnings("ignore:.*overdispersed")
@pytest.mark.parametrize("family", OUTCOMES)
def test_every_family_predicts_the_new_clinic(family):
    outcome = OUTCOMES[family]
    fit = semireg.fit(
        f"{outcome.left} ~ x + z",
        clinic(600, 0, family=family),
        "gauss_vi" if family in BAYESIAN else "mle",
        **options_of(family),
    )
    new = clinic(4000, 1, -0.7, 0.6, family)
    found = reloaded(fit.recalibrate(new, slope=True))
    predicted = np.ravel(found.predict(new, **outcome.predicted).mean())
    assert_allclose(predicted, np.ravel(outcome.observed(new).mean()), atol=0.015)
    assert own(family, found.params)["x"] == pytest.approx(0.48, abs=0.1)
    assert_allclose(own(family, fit.recalibrate(new).params)["x"], own(family, fit.params)["x"])


@pytest.mark.parametrize(
    "terms", ["x + z + (1 | patient)", "x + z + (z || patient)", "x + mlp(z, hidden=2)", "x + s(z, k=4)"]
)
def test_the_predictions_themselves_are_calibrated(terms):
    old, new = clinic(600, 0, spread=1.5), clinic(2000, 1, -1.5, 0.6, spread=1.5)
    new = new.assign(x=new.x.mask(new.index % 5 == 0))
    found = reloaded(mle(f"y ~ {terms}", old, missing="impute").recalibrate(new, slope=True))
    scores = found.evaluate(new, groups=False)["estimate"]
    assert_allclose(scores[["observed_expected", "calibration_slope"]], 1, atol=0.02)
    centre = {"x": old.x.mean(), "z": old.z.mean()}
    moved = logit(found.recalibrate(prevalence=0.05).predict(centre)) - logit(found.predict(centre))
    assert_allclose(moved, logit(0.05) - logit(new.y.mean()), atol=0.02)


def test_an_offset_keeps_its_coefficient_and_repeated_rows_add_no_precision():
    old, new = (clinic(400, seed, 0.5 * seed, family="poisson") for seed in (0, 1))
    fit = mle("y ~ x + offset(-0.4 * z)", old, family="poisson")
    found = fit.recalibrate(new, slope=True)
    assert np.diff(found.predict({"x": 0, "z": [0, 1]}, which="linear")) == pytest.approx(-0.4)
    twice, once = (fit.recalibrate(rows, groups="patient") for rows in (pd.concat([new] * 4), new))
    assert_allclose(twice.bse, once.bse, 0.05)


def test_a_prevalence_corrects_the_odds_or_sets_the_mean():
    old, new = clinic(500, 0), clinic(500, 1)
    fit = mle("y ~ x + z", old)
    expected = expit(fit.predict(new, which="linear") + logit(0.05) - logit(old.y.mean()))
    for start in (fit, reloaded(fit), reloaded(fit.recalibrate(prevalence=0.3))):
        found = start.recalibrate(prevalence=0.05)
        assert_allclose(found.predict(new), expected)
        assert_allclose(width(found, new), width(fit, new))
    assert fit.recalibrate(new.drop(columns="y"), 0.05).predict(new).mean() == pytest.approx(0.05)
    moved = fit.recalibrate(new, 0.05).params - fit.recalibrate(new).params
    assert moved["Intercept"] == pytest.approx(logit(0.05) - logit(new.y.mean()))


def test_each_class_can_have_a_prevalence():
    data, shares = clinic(500, 0, family="multinomial"), {0: 0.1, 1: 0.2, 2: 0.7}
    fit = mle("y ~ x", data, family="multinomial", reference=1)
    expected = (
        fit.predict(data) * pd.Series(shares) / data.y.value_counts(normalize=True).sort_index().to_numpy()
    )
    found = reloaded(fit).recalibrate(prevalence=shares).predict(data)
    assert_allclose(found, expected.div(expected.sum(axis=1), axis=0), 1e-6)


def test_what_cannot_be_recalibrated_is_refused():
    data = clinic(300, 0)
    fit = mle("y ~ x", data)
    for options, text in [
        ({}, "needs the new clinic"),
        ({"prevalence": 5}, "between 0 and 1"),
        ({"prevalence": 0.1, "slope": True}, "needs rows with their outcomes"),
        ({"data": data.assign(y=0)}, "at least 5"),
        ({"data": data.assign(x=1.0), "slope": True}, "do not determine"),
        ({"data": data.assign(x=-data.x), "slope": True}, "does not rank"),
    ]:
        with pytest.raises(SemiregError, match=text):
            fit.recalibrate(**options)
    with pytest.raises(SemiregError, match="binary or multinomial"):
        mle("z ~ x", data, family="gaussian").recalibrate(prevalence=0.1)


def test_a_saved_cut_off_is_used_and_is_no_patients_risk():
    old, new = clinic(300, 0), clinic(300, 1)
    fit = mle("y ~ x + z", old)
    cut = fit.predict(old).iloc[0]
    loaded = reloaded(fit, threshold=cut)
    assert fit.cut_off is None and 0.999 * cut < loaded.cut_off < cut
    assert_allclose(loaded.evaluate(new), fit.evaluate(new, threshold=loaded.cut_off))
    assert reloaded(reloaded(fit, threshold=0.3)).cut_off == 0.3
    assert loaded.recalibrate(new).cut_off is None


def test_a_baseline_hazard_of_another_shape_is_learnt():
    old, new = (clinic(rows, rows, family="survival") for rows in (500, 2000))
    new = new.assign(time=new.time**1.4)
    fit = mle("Surv(time, y) ~ x + z", old)
    found = fit.recalibrate(new)
    before, after = (
        [own.evaluate(new, horizon=time)["estimate"]["observed_expected"] for time in (0.2, 1, 2)]
        for own in (fit, found)
    )
    assert before[0] > 1.5
    assert_allclose(after, 1, atol=0.05)


def test_a_row_of_no_weight_is_left_out_of_a_count_models_recalibration():
    old, new = (clinic(200, seed, family="poisson").assign(n=np.arange(200) % 3) for seed in (0, 1))
    fit = mle("y ~ x + z", old, family="poisson", weights="n")
    assert_allclose(fit.recalibrate(new).params, fit.recalibrate(new[new.n > 0]).params, 1e-5)
