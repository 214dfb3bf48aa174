"""What every registered family must do, through the public interface."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from cases import HORIZON, OUTCOMES, formula_with, options_of, own, study
from entry_points import reloaded
from matplotlib import pyplot
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import semireg
from semireg import SemiregError
from semireg.evaluation import reading
from semireg.families import FAMILIES
from semireg.inference.methods import METHODS

pytestmark = pytest.mark.parametrize("family", list(FAMILIES))
each_method = pytest.mark.parametrize("method", list(METHODS))
# Counts are overdispersed under a model that lacks some of their true terms.
leaves_terms_out = pytest.mark.filterwarnings("ignore:.*the counts are overdispersed")
TERMS = ("linear terms", "offset")


def fitted(family, method="tmvi", rows=400):
    return _fitted(family, method, rows)


@cache
def _fitted(family, method, rows):
    data = study(family, *TERMS, rows=rows)
    return semireg.fit(formula_with(*TERMS, family=family), data, method, **options_of(family))


def predicted(family, fit, data, **options):
    return fit.predict(data, **options, **OUTCOMES[family].predicted)


def horizon(family):
    return {"horizon": HORIZON} if OUTCOMES[family].predicted else {}


def fresh(family):
    return study(family, *TERMS, rows=3000, seed=8)


@cache
def peer(family):
    data = study(family, *TERMS)
    x = np.column_stack([data.x, data.site == "leg"])
    return OUTCOMES[family].peer(data, x, data.dose.to_numpy()).fit(method="bfgs", disp=0)


@each_method
def test_the_coefficient_is_statsmodels(family, method):
    fit, expected = fitted(family, method), peer(family)
    assert fit.converged
    assert own(family, fit.params)["x"] == pytest.approx(expected.params[0], abs=0.3 * expected.bse[0])
    assert own(family, fit.bse)["x"] == pytest.approx(expected.bse[0], rel=0.08)
    assert f"{fit.family}, {FAMILIES[family].link.name} link" in str(fit.summary())


@each_method
def test_predictions_have_the_observed_mean_and_ordered_limits(family, method):
    data = study(family, *TERMS)
    found = predicted(family, fitted(family, method), data, interval=True)
    assert (found["lower"] < found["mean"]).all(axis=None)
    assert (found["mean"] < found["upper"]).all(axis=None)
    assert_allclose(
        found["mean"].mean(),
        OUTCOMES[family].observed(data).mean(),
        atol=0.03 * data.y.std(),
    )


@each_method
def test_a_true_model_is_calibrated(family, method):
    rows = 400 if OUTCOMES[family].part is None else 2000  # each class or cause needs its share of them
    scores, metrics = fitted(family, method, rows).evaluate(fresh(family)), FAMILIES[family].metrics
    assert tuple(scores.index.str.split("[").str[0].unique()[: len(metrics)]) == metrics
    assert (scores["lower"] < scores["estimate"]).all()
    assert (scores["estimate"] < scores["upper"]).all()
    if "calibration_slope" in scores.index:
        assert scores["estimate"]["calibration_slope"] == pytest.approx(1, abs=0.2)
    # One class's slope is far less certain. Its interval covers the test rows' chance, and not the fit's.
    by_part = scores.filter(like="calibration_slope[", axis=0)
    assert ((by_part["estimate"] - 1).abs() < by_part["upper"] - by_part["lower"]).all()


@each_method
def test_a_saved_model_is_the_same(family, method):
    fit, rows = fitted(family, method), fresh(family).head(20)
    loaded = reloaded(fit)
    pd.testing.assert_frame_equal(*(predicted(family, model, rows, interval=True) for model in (loaded, fit)))
    assert str(loaded.summary()) == str(fit.summary())


def test_the_log_score_is_scipys(family):
    fit, data = fitted(family, "mle"), fresh(family)
    model, mean = fit._state.model, fit._state.posterior.mean
    eta = fit.predict(data, which="linear").to_numpy().T
    if model.family.multi_predictor:
        eta = np.linalg.solve(model.family.to_parts, eta)
    if model.family.intercept_absorbed_by:
        eta = (
            eta.T
            + (
                mean[model.layout.linear].reshape(-1, model.linear.width) @ model.linear.absorbed_intercept
            ).squeeze()
        ).T
    expected = OUTCOMES[family].log_mass(data, eta, mean[model.layout.aux], model.family)
    (rows,), *_ = reading.read([fit], data)
    assert_allclose(rows.log_density * rows.response.weights, expected, atol=1e-9)
    if "log_score" in model.family.metrics and not model.family.outcome_function:
        assert fit.evaluate(data)["estimate"]["log_score"] == pytest.approx(expected.mean())


@each_method
def test_a_risk_has_a_threshold_and_nothing_else_does(family, method):
    fit, data = fitted(family, method), fresh(family)
    if not FAMILIES[family].predicts_risk:
        with pytest.raises(SemiregError, match="needs a binary outcome"):
            fit.threshold(data)
        return
    scores = fit.evaluate(data, threshold=fit.threshold(data, 0.9))["estimate"]
    assert scores["sensitivity"] == pytest.approx(0.9, abs=0.01)
    share, risk = OUTCOMES[family].observed(data), np.tile(fit.predict(data), 2)
    expected = roc_auc_score(np.repeat([1, 0], len(data)), risk, sample_weight=np.append(share, 1 - share))
    assert scores["auc"] == pytest.approx(expected)


@each_method
def test_cross_validation_scores_a_little_below_the_fit(family, method):
    data = study(family, *TERMS)
    found = semireg.cross_validate(
        formula_with(*TERMS, family=family), data, 3, method=method, **options_of(family)
    )
    apparent = fitted(family, method).evaluate(data)["estimate"]
    assert list(found.scores.index) == list(apparent.index)
    assert 0 < (apparent - found.scores["estimate"]).iloc[0] < 0.05  # the log score, or a concordance
    assert found.predictions.shape == fitted(family, method).fittedvalues.shape


def test_the_marginal_effect_is_the_slope_of_the_predictions(family):
    fit, data = fitted(family, "mle"), study(family, *TERMS)
    ahead, behind = (predicted(family, fit, data.assign(x=data.x + step)).mean() for step in (1e-4, -1e-4))
    assert_allclose(
        fit.marginal_effects(data, **OUTCOMES[family].predicted)["estimate"]["x"],
        (ahead - behind) / 2e-4,
        rtol=1e-4,
    )


LEG, ARM = {"site": "leg"}, {"site": "arm"}


@each_method
def test_the_table_the_contrast_and_the_joint_test_follow_the_coefficients(family, method):
    fit, data = fitted(family, method), study(family, *TERMS)
    frame, limits = fit.table().to_frame(), own(family, fit.conf_int()[0])["site[T.leg]"]
    expected = np.exp(limits) if FAMILIES[family].ratio else limits
    assert frame.lower[frame.level == "leg"].iloc[0] == pytest.approx(expected)
    assert fit.contrast(LEG, ARM).lower.iloc[0] == pytest.approx(expected)
    trials = 3 if family == "binomial" else 1
    assert frame.rows[frame.level == "leg"].iloc[0] == trials * (data.site == "leg").sum()

    names = [name for name in fit.params.index if name == "x" or name[-1] == "x"]
    names = names[:1] if FAMILIES[family].own_formulas else names
    estimates = fit.params[names]
    chi_square = estimates @ np.linalg.solve(fit.cov_params().loc[names, names], estimates)
    assert fit.anova().iloc[0, :2].tolist() == pytest.approx([chi_square, len(names)])

    loaded = reloaded(fit)
    pd.testing.assert_frame_equal(loaded.anova(), fit.anova())
    pd.testing.assert_frame_equal(
        loaded.table().to_frame(), frame.drop(columns=["rows", "events"], errors="ignore")
    )


@each_method
def test_standardised_contrasts_compare_the_mean_predictions(family, method):
    fit, data, options = fitted(family, method), study(family, *TERMS), OUTCOMES[family].predicted
    leg, arm = (np.ravel(predicted(family, fit, data.assign(**site)).mean()) for site in (LEG, ARM))
    found = fit.contrast(LEG, ARM, data=data, scale="difference", **options)
    assert_allclose(found.estimate, leg - arm, atol=0.02 * (found.upper - found.lower).min())
    if arm.min() > 0.1:
        found = fit.contrast(LEG, ARM, data=data, scale="risk_ratio", **options)
        assert_allclose(found.estimate, leg / arm, rtol=0.02)


@each_method
def test_a_true_model_passes_its_checks(family, method):
    found = fitted(family, method).check()
    expected = {*FAMILIES[family].assumptions, *([] if method == "mle" else ["prior_influence"])}
    assert {name.partition("[")[0] for name in found.index} == expected
    assert found.ok.dtype == bool and (found.p_value.dropna() > 0.001).all()


@leaves_terms_out
def test_selection_and_comparison_find_the_predictor(family):
    data = study(family, *TERMS)
    left, options = OUTCOMES[family].left, options_of(family)
    chosen = semireg.select_inputs(f"{left} ~ x + size + season", data, [1], [0], 1, 2, **options)
    assert chosen.inputs == ["x"]
    fits = {"none": semireg.fit(f"{left} ~ 1", data, **options), "x": chosen.best}
    assert semireg.compare(fits, fresh(family)).loc["x", "difference_lower"].iloc[0] > 0


@cache
def with_image(family):
    formula = f"{OUTCOMES[family].left} ~ x + cnn(image, size=8, epochs=1, members=1)"
    return semireg.fit(formula, study(family, *TERMS), "mle", **options_of(family))


PLOTS = {
    "forest": lambda family, rows: fitted(family).plot_forest(),
    "posterior": lambda family, rows: fitted(family).plot_posterior(),
    "relevance": lambda family, rows: fitted(family, "evidence_ard").plot_relevance(),
    "curve": lambda family, rows: fitted(family).plot_curve("x"),
    "effects": lambda family, rows: fitted(family).plot_effects(),
    "contributions": lambda family, rows: fitted(family).plot_contributions(rows.head(3)),
    "uncertainty": lambda family, rows: fitted(family).plot_uncertainty(rows),
    "novelty": lambda family, rows: fitted(family).plot_novelty(rows),
    "roc": lambda family, rows: fitted(family).plot_roc(rows, **horizon(family)),
    "calibration": lambda family, rows: fitted(family).plot_calibration(rows, **horizon(family)),
    "decision": lambda family, rows: fitted(family).plot_decision(rows, **horizon(family)),
    "survival": lambda family, rows: fitted(family).plot_survival(rows),
    "surface": lambda family, rows: fitted(family).plot_surface("x", "dose"),
    "history": lambda family, rows: with_image(family).plot_history(),
    "sensitivity": lambda family, rows: with_image(family).plot_sensitivity(
        "x" if OUTCOMES[family].part is None else (OUTCOMES[family].part, "x")
    ),
    "saliency": lambda family, rows: with_image(family).plot_saliency(rows.head(1)),
}


@pytest.mark.parametrize("plot", [name[5:] for name in dir(semireg.Fit) if name.startswith("plot_")])
@leaves_terms_out
def test_each_plot_draws_or_says_why_it_cannot(family, plot):
    rows, kind = study(family, *TERMS), FAMILIES[family]
    is_risk = kind.predicts_risk or family == "survival"
    needs = {
        "roc": is_risk,
        "decision": is_risk,
        "calibration": is_risk or kind.calibration_link,
        "survival": horizon(family),
    }
    try:
        if needs.get(plot, True):
            assert all(ax.has_data() for ax in np.ravel(PLOTS[plot](family, rows)))
        else:
            with pytest.raises(SemiregError, match=repr(family)):
                PLOTS[plot](family, rows)
    finally:
        pyplot.close("all")
