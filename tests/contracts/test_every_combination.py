"""Every term at once, with every method and family: fit, summarise, predict, save and load."""

import numpy as np
import pandas as pd
import pytest
from cases import OUTCOMES, SLOPE, TERM_EXAMPLES, formula_with, options_of, own, study
from entry_points import reloaded
from numpy.testing import assert_allclose

import semireg
from semireg.families import FAMILIES
from semireg.inference.methods import METHODS


# Some approximations say, rightly, that they are poor for a model so rich beside its 240 rows.
@pytest.mark.filterwarnings("ignore:the variational approximation is poor")
@pytest.mark.parametrize("family", list(FAMILIES))
@pytest.mark.parametrize("method", list(METHODS))
def test_all_terms(method, family):
    data = study(family, "offset", "mlp", "|", rows=240)
    formula = formula_with(*TERM_EXAMPLES, family=family).replace("epochs=8", "epochs=2")
    fit, predicted = semireg.fit(formula, data, method, **options_of(family)), OUTCOMES[family].predicted
    assert fit.converged
    assert abs(own(family, fit.params)["x"] - SLOPE) < 3.5 * own(family, fit.bse)["x"] < 1
    text, new = str(fit.summary()), data.head(12).drop(columns=["y", "patient"])
    assert all(term in text for term in formula.split(" + ")[1:])

    found = fit.predict(new, interval=True, **predicted)
    assert (found["lower"] < found["mean"]).all(axis=None)
    assert (found["mean"] < found["upper"]).all(axis=None)
    parts = own(family, fit.effects(new)).xs("mean", axis=1, level=1)
    assert_allclose(parts.sum(axis=1), own(family, fit.predict(new, which="linear")), atol=1e-6)
    if found["mean"].ndim == 2 and not predicted:
        assert_allclose(found["mean"].sum(axis=1), 1)

    tests = fit.anova().p_value
    assert tests.isna().sum() == 1 or method == "evidence_ard"  # that of mlp()
    assert tests.dropna().between(0, 1).all() and "adjusted for" in fit.table().as_text()
    assert fit.check().statistic.notna().all()
    change = fit.contrast({"x": 1}, {"x": 0}).estimate.iloc[0]  # with the allowance for the image
    slope = np.log(change) if FAMILIES[family].ratio else change
    assert slope == pytest.approx(own(family, fit.params)["x"], abs=0.15 * own(family, fit.bse)["x"])

    loaded = reloaded(fit)
    pd.testing.assert_frame_equal(loaded.predict(new, interval=True, **predicted), found)
    assert str(loaded.summary()) == text
