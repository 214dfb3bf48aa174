"""Every term at once, with every method and family: fit, summarise, predict, save and load."""

import pandas as pd
import pytest
from cases import SLOPE, TERM_EXAMPLES, formula_with, study
from entry_points import reloaded
from numpy.testing import assert_allclose

import semireg
from semireg.families import FAMILIES
from semireg.inference.methods import METHODS

FORMULA = formula_with(*TERM_EXAMPLES).replace("epochs=8", "epochs=2")


# Some approximations say, rightly, that they are poor for a model so rich beside its 240 rows.
@pytest.mark.filterwarnings("ignore:the variational approximation is poor")
@pytest.mark.parametrize("family", list(FAMILIES))
@pytest.mark.parametrize("method", list(METHODS))
def test_all_terms(method, family):
    data = study(family, "offset", "mlp", "|", rows=240)
    fit = semireg.fit(FORMULA, data, method, family=family)
    assert fit.converged
    assert abs(fit.params["x"] - SLOPE) < 3.5 * fit.bse["x"] < 1
    text, new = str(fit.summary()), data.head(12).drop(columns=["y", "patient"])
    assert all(term in text for term in FORMULA.split(" + ")[1:])

    found = fit.predict(new, interval=True)
    assert (found["lower"] < found["mean"]).all(axis=None)
    assert (found["mean"] < found["upper"]).all(axis=None)
    parts = fit.effects(new).xs("mean", axis=1, level=1)
    assert_allclose(parts.sum(axis=1), fit.predict(new, which="linear"), atol=1e-6)
    if found["mean"].ndim == 2:
        assert_allclose(found["mean"].sum(axis=1), 1)

    loaded = reloaded(fit)
    pd.testing.assert_frame_equal(loaded.predict(new, interval=True), found)
    assert str(loaded.summary()) == text
