"""What every registered method must do."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from cases import study
from numpy.testing import assert_allclose, assert_array_equal

import semireg
from semireg.inference.methods import METHODS

pytestmark = pytest.mark.parametrize("method", list(METHODS))
FORMULA = "y ~ x + dose"
DATA = study("bernoulli", "offset", rows=2000)


def test_with_many_rows_it_agrees_with_statsmodels(method):
    fit, peer = semireg.fit(FORMULA, DATA, method), smf.logit(FORMULA, DATA).fit(disp=0)
    assert fit.converged
    assert fit.method == method
    assert (fit.conf_int() - peer.conf_int()).div(peer.bse, axis=0).abs().max(axis=None) < 0.3
    assert_allclose(np.sqrt(np.diag(fit.cov_params())), fit.bse)
    assert_allclose(fit.draws().std(), fit.bse, rtol=0.02)
    assert_allclose(np.log(fit.odds_ratios()[["lower", "upper"]]), fit.conf_int().iloc[1:])


def test_the_same_seed_gives_the_same_fit(method):
    first, second = (semireg.fit(FORMULA, DATA.head(300), method, seed=3) for _ in range(2))
    assert_array_equal(first.draws(), second.draws())


def test_units_and_origin_change_nothing(method):
    data = DATA.head(300)
    plain, moved = (semireg.fit(FORMULA, rows, method) for rows in (data, data.assign(x=1000 * data.x + 5e4)))
    assert 1000 * moved.params["x"] == pytest.approx(plain.params["x"], abs=0.1 * plain.bse["x"])
    assert_allclose(moved.fittedvalues, plain.fittedvalues, atol=0.005)


def test_copies_of_a_patient_add_no_certainty(method):
    once = DATA.head(500).assign(patient=range(500))
    copied = semireg.fit(FORMULA, once.loc[once.index.repeat(3)], method, groups="patient")
    assert_allclose(copied.bse, smf.logit(FORMULA, once).fit(disp=0).bse, rtol=0.1)
