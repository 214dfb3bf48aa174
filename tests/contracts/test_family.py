"""What every registered family must do, through the public interface."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from cases import OUTCOMES, formula_with, study
from entry_points import reloaded
from matplotlib import pyplot
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import semireg
from semireg import SemiregError
from semireg.families import FAMILIES
from semireg.inference.methods import METHODS

pytestmark = pytest.mark.parametrize("family", list(FAMILIES))
each_method = pytest.mark.parametrize("method", list(METHODS))
# Counts are overdispersed under a model that lacks some of their true terms.
leaves_terms_out = pytest.mark.filterwarnings("ignore:.*the counts are overdispersed")
TERMS = ("linear terms", "offset")


@cache
def fitted(family, method="tmvi"):
    return semireg.fit(formula_with(*TERMS), study(family, *TERMS), method, family=family)


def fresh(family):
    return study(family, *TERMS, rows=3000, seed=8)


@cache
def peer(family):
    data = study(family, *TERMS)
    x = np.column_stack([data.x, data.site == "leg"])
    return OUTCOMES[family].peer(data.y.to_numpy(), x, data.dose.to_numpy()).fit(method="bfgs", disp=0)


@each_method
def test_the_coefficient_is_statsmodels(family, method):
    fit, expected = fitted(family, method), peer(family)
    assert fit.converged
    assert fit.params["x"] == pytest.approx(expected.params[0], abs=0.3 * expected.bse[0])
    assert fit.bse["x"] == pytest.approx(expected.bse[0], rel=0.08)
    assert f"{family}, {FAMILIES[family].link.name} link" in str(fit.summary())


@each_method
def test_predictions_have_the_observed_mean_and_ordered_limits(family, method):
    data = study(family, *TERMS)
    found = fitted(family, method).predict(data, interval=True)
    assert (found["lower"] < found["mean"]).all(axis=None)
    assert (found["mean"] < found["upper"]).all(axis=None)
    observed = pd.get_dummies(data.y) if found["mean"].ndim == 2 else data.y
    assert_allclose(found["mean"].mean(), observed.mean(), atol=0.03 * data.y.std())


@each_method
def test_a_true_model_is_calibrated(family, method):
    scores = fitted(family, method).evaluate(fresh(family))
    assert list(scores.index) == list(FAMILIES[family].metrics)
    assert (scores["lower"] < scores["estimate"]).all()
    assert (scores["estimate"] < scores["upper"]).all()
    if FAMILIES[family].calibration_link:
        assert scores["estimate"]["calibration_slope"] == pytest.approx(1, abs=0.2)


@each_method
def test_a_saved_model_is_the_same(family, method):
    fit, rows = fitted(family, method), fresh(family).head(20)
    loaded = reloaded(fit)
    pd.testing.assert_frame_equal(loaded.predict(rows, interval=True), fit.predict(rows, interval=True))
    assert str(loaded.summary()) == str(fit.summary())


def test_the_log_score_is_scipys(family):
    fit, data = fitted(family, "mle"), fresh(family)
    state = fit._state
    eta = (
        fit.predict(data, which="linear").to_numpy()
        + state.model.linear.absorbed_intercept @ (state.posterior.mean[state.model.layout.linear])
    )
    expected = OUTCOMES[family].log_mass(data.y.to_numpy(), eta, state.posterior.mean[state.model.layout.aux])
    assert fit.evaluate(data)["estimate"]["log_score"] == pytest.approx(expected.mean())


@each_method
def test_a_risk_has_a_threshold_and_nothing_else_does(family, method):
    fit, data = fitted(family, method), fresh(family)
    if set(data.y) != {0, 1}:
        with pytest.raises(SemiregError, match="needs a binary outcome"):
            fit.threshold(data)
        return
    scores = fit.evaluate(data, threshold=fit.threshold(data, 0.9))["estimate"]
    assert scores["sensitivity"] == pytest.approx(0.9, abs=0.01)
    assert scores["auc"] == pytest.approx(roc_auc_score(data.y, fit.predict(data)))


@each_method
def test_cross_validation_scores_a_little_below_the_fit(family, method):
    data = study(family, *TERMS)
    found = semireg.cross_validate(formula_with(*TERMS), data, 3, family=family, method=method)
    apparent = fitted(family, method).evaluate(data)["estimate"]
    assert list(found.scores.index) == list(apparent.index)
    assert 0 < apparent["log_score"] - found.scores["estimate"]["log_score"] < 0.05
    assert found.predictions.shape == fitted(family, method).fittedvalues.shape


def test_the_marginal_effect_is_the_slope_of_the_predictions(family):
    fit, data = fitted(family, "mle"), study(family, *TERMS)
    ahead, behind = (fit.predict(data.assign(x=data.x + step)).mean() for step in (1e-4, -1e-4))
    assert_allclose(fit.marginal_effects(data)["estimate"]["x"], (ahead - behind) / 2e-4, rtol=1e-4)


@leaves_terms_out
def test_selection_and_comparison_find_the_predictor(family):
    data = study(family, *TERMS)
    chosen = semireg.select_inputs("y ~ x + size + season", data, [1], [0], 1, 2, family=family)
    assert chosen.inputs == ["x"]
    fits = {"none": semireg.fit("y ~ 1", data, family=family), "x": chosen.best}
    assert semireg.compare(fits, fresh(family)).loc[("x", "log_score"), "difference_lower"] > 0


@cache
def with_image(family):
    formula = "y ~ x + cnn(image, size=8, epochs=1, members=1)"
    return semireg.fit(formula, study(family, *TERMS), "mle", family=family)


PLOTS = {
    "forest": lambda family, rows: fitted(family).plot_forest(),
    "posterior": lambda family, rows: fitted(family).plot_posterior(),
    "relevance": lambda family, rows: fitted(family, "evidence_ard").plot_relevance(),
    "curve": lambda family, rows: fitted(family).plot_curve("x"),
    "effects": lambda family, rows: fitted(family).plot_effects(),
    "contributions": lambda family, rows: fitted(family).plot_contributions(rows.head(3)),
    "uncertainty": lambda family, rows: fitted(family).plot_uncertainty(rows),
    "novelty": lambda family, rows: fitted(family).plot_novelty(rows),
    "roc": lambda family, rows: fitted(family).plot_roc(rows),
    "calibration": lambda family, rows: fitted(family).plot_calibration(rows),
    "decision": lambda family, rows: fitted(family).plot_decision(rows),
    "history": lambda family, rows: with_image(family).plot_history(),
    "sensitivity": lambda family, rows: with_image(family).plot_sensitivity("x"),
    "saliency": lambda family, rows: with_image(family).plot_saliency(rows.head(1)),
}


@pytest.mark.parametrize("plot", [name[5:] for name in dir(semireg.Fit) if name.startswith("plot_")])
@leaves_terms_out
def test_each_plot_draws_or_says_why_it_cannot(family, plot):
    rows, kind = study(family, *TERMS), FAMILIES[family]
    needs = {"roc": kind.predicts_risk, "decision": kind.predicts_risk, "calibration": kind.calibration_link}
    try:
        if needs.get(plot, True):
            assert all(ax.has_data() for ax in np.ravel(PLOTS[plot](family, rows)))
        else:
            with pytest.raises(SemiregError, match=repr(family)):
                PLOTS[plot](family, rows)
    finally:
        pyplot.close("all")
