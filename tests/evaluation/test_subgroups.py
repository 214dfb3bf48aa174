"""``subgroups=``, ``by=`` and ``conditional=``."""

import numpy as np
import pandas as pd
import pytest
from cases import OUTCOMES, formula_with, options_of, study
from entry_points import mle, reloaded
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import roc_auc_score

import semireg
from semireg import SemiregError
from semireg.datasets import simulate_cohort


@pytest.fixture(scope="module")
def fit():
    return mle("malignant ~ age + sex + size", simulate_cohort(600, seed=1), groups="patient")


def test_each_subgroup_is_scored_as_if_alone(fit):
    new = simulate_cohort(800, seed=2).assign(old=lambda rows: 1 * (rows.age > 55))
    table = fit.evaluate(new, threshold=0.2, subgroups="old")
    assert table.index.names == ["old", "score"]
    for level, rows in new.groupby("old"):
        assert_allclose(table.loc[level], fit.evaluate(rows, threshold=0.2))
    held_out = fit.evaluate(subgroups="sex", groups=False).xs("brier", level="score")["estimate"]
    assert held_out.min() < fit.evaluate(groups=False)["estimate"]["brier"] < held_out.max()
    with pytest.raises(SemiregError, match="has not kept it"):
        fit.evaluate(subgroups="centre")
    with pytest.raises(SemiregError, match=r"pd\.cut"):
        fit.evaluate(new.assign(u=np.arange(800)), subgroups="u")


def test_a_tiny_subgroup_is_named_in_a_warning(fit):
    new = simulate_cohort(300, seed=2).assign(kind=["lone", *["usual"] * 299])
    with pytest.warns(semireg.SemiregWarning, match="where kind is 'lone'"):
        table = fit.evaluate(new, subgroups="kind")
    assert np.isnan(table.loc["lone", "auc"]["estimate"])


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
@pytest.mark.parametrize("family", OUTCOMES)
def test_by_is_the_mean_on_the_link_scale(family):
    data, outcome = study(family), OUTCOMES[family]
    fit = mle(formula_with(family=family), data, **options_of(family))
    views = pd.concat([data.assign(x=data.x + step) for step in (-0.5, 0.2, 0.3)]).reset_index(names="lesion")
    found = fit.predict(views[views.lesion < 20], interval=True, by="lesion", **outcome.predicted)
    assert found.index.name == "lesion" and found.index.tolist() == list(range(20))
    assert_allclose(found, fit.predict(data[:20], interval=True, **outcome.predicted), atol=1e-9)
    assert_allclose(fit.evaluate(views, by="lesion"), reloaded(fit).evaluate(data), atol=1e-6)


def test_by_passes_over_incomplete_rows_and_refuses_two_outcomes(fit):
    new = pd.DataFrame({"age": [50, np.nan, np.nan], "sex": "male", "size": 5, "lesion": ["b", "b", "a"]})
    assert_allclose(fit.predict(new, by="lesion")[["b", "a"]], fit.predict(new)[:2])
    with pytest.raises(SemiregError, match="differ in their outcome"):
        fit.evaluate(simulate_cohort(300, seed=2), by="patient")


def test_conditional_scores_use_the_groups_own_effects():
    data = study("bernoulli", "|", rows=800)
    later = data.index % 4 == 0
    fit, new = mle("y ~ x + (1 | patient)", data[~later]), data[later]
    found = fit.evaluate(new, conditional=True)["estimate"]["auc"]
    assert found == pytest.approx(roc_auc_score(new.y, fit.predict(new, conditional=True)))
    with pytest.raises(SemiregError, match="cannot be held out"):
        fit.evaluate(conditional=True)

    data = study("gaussian", "|", rows=800)
    fit, new = mle("y ~ x + (1 | patient)", data[~later], family="gaussian"), data[later]
    mean, lower, upper = fit.predict(new, "prediction", conditional=True).to_numpy().T
    expected = stats.norm.logpdf(new.y, mean, (upper - lower) / 3.92).mean()
    assert fit.evaluate(new, conditional=True)["estimate"]["log_score"] == pytest.approx(expected, abs=0.01)
