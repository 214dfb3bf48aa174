"""``validate``."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from cases import OUTCOMES, formula_with, options_of, study
from entry_points import clinic, mle, reloaded
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import semireg

FORMULA = "y ~ a + b + c + d + e"


def noise(rows, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(rows, 5)), columns=list("abcde")).assign(y=rng.random(rows) < 0.5)


def test_the_plain_optimism_is_harrells():
    data, differences = noise(150, 0), []
    x, y = sm.add_constant(data.drop(columns="y")).to_numpy(), data.y.to_numpy()
    for number in range(20):
        rows = np.random.default_rng([0, number]).integers(150, size=150)
        risk = sm.Logit(y[rows], x[rows]).fit(disp=False).predict(x)
        differences.append(roc_auc_score(y[rows], risk[rows]) - roc_auc_score(y, risk))
    plain, rescaled = (semireg.validate(FORMULA, data, 20, method="mle", rescale=on) for on in (False, True))
    assert plain.columns.tolist() == ["apparent", "optimism", "corrected"]
    assert plain["optimism"]["auc"] == pytest.approx(np.mean(differences))
    assert 1 < rescaled["optimism"]["auc"] / plain["optimism"]["auc"] < 1.42
    assert_allclose(rescaled.drop("auc"), plain.drop("auc"))


def test_patients_are_resampled_whole():
    data = noise(100, 1).reset_index(names="patient")
    once = semireg.validate(FORMULA, data, 10, method="mle")
    assert_allclose(
        semireg.validate(FORMULA, pd.concat([data] * 3), 10, "patient", method="mle"), once, atol=1e-6
    )


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
@pytest.mark.parametrize("family", OUTCOMES)
def test_every_family_has_the_rows_of_evaluate(family):
    data, formula = study(family), formula_with(family=family)
    options = {"horizon": 0.3} if OUTCOMES[family].predicted else {}
    found = semireg.validate(formula, data, 2, method="mle", **options_of(family), **options)
    expected = reloaded(mle(formula, data, **options_of(family))).evaluate(data, **options)["estimate"]
    assert_allclose(found["apparent"], expected, atol=1e-9)
    assert np.isfinite(found).all(axis=None)


def test_rare_levels_and_failed_fits():
    data = clinic()
    rare = data.assign(site=data.site.mask(data.index.isin(data.groupby("y").head(2).index), "scalp"))
    with pytest.warns(semireg.SemiregWarning, match="of 20 resamples could not be fitted"):
        semireg.validate("y ~ age + site", rare, 20, method="mle")
    lone = data.assign(site=data.site.mask(data.index == 0, "scalp"))
    with pytest.warns(semireg.SemiregWarning, match="separation"):
        assert "with 5 resamples" in repr(semireg.validate("y ~ age + site", lone, 5, method="evidence_ard"))
