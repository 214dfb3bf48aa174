"""What every registered kind of term must do, under every method."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from cases import SLOPE, TERM_EXAMPLES, formula_with, study
from entry_points import reloaded
from numpy.testing import assert_allclose

import semireg
from semireg.inference.methods import METHODS
from semireg.terms import TERMS

# One Gaussian cannot follow a learnt prior SD, and says so.
MARKS = {"gauss_vi": pytest.mark.filterwarnings("ignore:the variational approximation is poor")}
pytestmark = [
    pytest.mark.parametrize("term", list(TERM_EXAMPLES)),
    pytest.mark.parametrize("method", [pytest.param(name, marks=MARKS.get(name, ())) for name in METHODS]),
]


assert TERMS.keys() - TERM_EXAMPLES.keys() == {"strata"}  # it has no effect, and is tested with survival


@cache
def fitted(term, method):
    return semireg.fit(formula_with(term), study("gaussian", term), method, family="gaussian")


def test_it_captures_its_effect(term, method):
    fit, data = fitted(term, method), study("gaussian", term)
    assert fit.converged
    assert abs(fit.params["x"] - SLOPE) < 3 * fit.bse["x"] < 0.25
    found = fit.predict(conditional=True) - fit.params["x"] * data.x
    assert np.corrcoef(found, TERM_EXAMPLES[term][1](data))[0, 1] > 0.8
    assert TERM_EXAMPLES[term][0] in str(fit.summary())


def test_a_row_is_predicted_alike_alone_and_in_a_batch(term, method):
    fit, rows = fitted(term, method), study("gaussian", term, seed=8).head(30)
    together = fit.predict(rows, interval=True)
    assert_allclose(fit.predict(rows.iloc[[17]], interval=True), together.iloc[[17]], atol=1e-5)
    assert fit.predict(rows.head(0), interval=True).empty


def test_effects_add_up_to_the_link_scale(term, method):
    fit, rows = fitted(term, method), study("gaussian", term, seed=8).head(30)
    parts = fit.effects(rows).xs("mean", axis=1, level=1)
    assert_allclose(parts.sum(axis=1), fit.predict(rows, which="linear"), atol=1e-6)
    assert fit.marginal_effects(rows)["estimate"]["x"] == pytest.approx(fit.params["x"], rel=1e-3)


def test_a_saved_model_is_the_same(term, method):
    fit, rows = fitted(term, method), study("gaussian", term).head(30)
    loaded = reloaded(fit, groups=True)
    for own in (False, True):
        found, expected = (model.predict(rows, interval=True, conditional=own) for model in (loaded, fit))
        pd.testing.assert_frame_equal(found, expected)
    assert str(loaded.summary()) == str(fit.summary())
