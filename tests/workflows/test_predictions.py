"""Anyone's predictions, the tables behind the plots, and comparing cross-validations."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from entry_points import mle
from numpy.testing import assert_allclose
from sklearn.metrics import roc_curve
from statsmodels.stats.proportion import proportion_confint

import semireg
from semireg import SemiregError
from semireg.datasets import simulate_cohort

OLD, NEW = simulate_cohort(500, seed=1), simulate_cohort(500, seed=2)


@pytest.fixture(scope="module")
def fits():
    return {"age": mle("malignant ~ age", OLD), "full": mle("malignant ~ age + size", OLD)}


def test_a_column_of_risks_scores_as_its_model_does(fits):
    risk = fits["full"].predict(NEW)
    expected = fits["full"].evaluate(NEW, "patient", 0.2, subgroups="sex")
    found = semireg.evaluate(NEW.malignant, risk[::-1], NEW.patient, 0.2, subgroups=NEW.sex)
    pd.testing.assert_frame_equal(found, expected)
    words = np.where(NEW.malignant, "cancer", "benign")
    for y, options in ((pl.Series(NEW.malignant.to_numpy()), {}), (list(words), {"event": "cancer"})):
        assert_allclose(semireg.evaluate(y, risk.to_numpy(), **options), fits["full"].evaluate(NEW))
    with pytest.warns(semireg.SemiregWarning, match="dropped 1 of 500"):
        semireg.evaluate(NEW.malignant, risk.mask(risk.index == 3))
    for wrong, text in [
        (100 * risk, "from 0 to 1"),
        (risk.to_numpy()[1:], "499 values"),
        (risk.set_axis(risk.index + 1), "another index"),
        (np.column_stack([1 - risk, risk]), "one column"),
    ]:
        with pytest.raises(SemiregError, match=text):
            semireg.evaluate(NEW.malignant, wrong)


def test_compare_takes_risks_beside_fits_or_alone(fits):
    risks, expected = {name: fit.predict(NEW) for name, fit in fits.items()}, semireg.compare(fits, NEW)
    assert_allclose(semireg.compare(fits | {"age": risks["age"]}, NEW), expected)
    assert_allclose(semireg.compare(risks, NEW.malignant), expected)
    with pytest.raises(SemiregError, match="pass the outcomes"):
        semireg.compare(risks, NEW)


def test_cross_validations_are_compared_on_the_same_splits():
    a, b, c = (
        semireg.cross_validate(f"malignant ~ {terms}", OLD, method="mle", seed=seed)
        for terms, seed in (("sex", 0), ("sex + size", 0), ("sex + size", 1))
    )
    table = semireg.compare({"a": a, "b": b})
    assert_allclose(table.loc["b"].iloc[:, :3], b.scores)
    assert_allclose(table.loc["b"]["difference"], b.scores["estimate"] - a.scores["estimate"])
    assert table.loc["b", "auc"]["p_value"] < 0.05
    with pytest.raises(SemiregError, match="same splits"):
        semireg.compare({"a": a, "c": c})


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
def test_folds_by_centre_carry_its_name():
    centres = sorted(set(OLD.centre))
    for options in ({"folds": "centre", "groups": "patient"}, {"folds": len(centres), "groups": "centre"}):
        cv = semireg.cross_validate("malignant ~ size", OLD, method="mle", **options)
        assert cv.fold_scores.index.tolist() == centres and cv.folds.tolist() == OLD.centre.tolist()
        left_out = OLD.centre == centres[0]
        assert_allclose(
            cv.predictions[left_out], mle("malignant ~ size", OLD[~left_out]).predict(OLD[left_out])
        )
    with pytest.raises(SemiregError, match="more than one level"):
        semireg.cross_validate("malignant ~ size", OLD, "site", "patient")


def test_the_tables_behind_the_plots(fits):
    fit, y = fits["full"], NEW.malignant * 1
    risk = fit.predict(NEW).round(12)
    false, true, cuts = roc_curve(y, risk, drop_intermediate=False)
    assert_allclose(fit.roc_table(NEW), np.column_stack([cuts, true, 1 - false]), atol=1e-9)

    risk += np.arange(500) * 1e-9
    points, tenths = semireg.calibration_table(y, risk), y.groupby(pd.qcut(risk, 10))
    assert_allclose(points["observed"], tenths.mean())
    assert_allclose(
        points[["lower", "upper"]].T, proportion_confint(tenths.sum(), 50, method="wilson"), atol=1e-9
    )

    gains = (risk >= 0.2) * np.where(y, 1, -0.25)
    row = fit.decision_table(NEW, [0.2]).iloc[0]
    assert_allclose(row[["lower", "upper"]], gains.mean() + np.array([-1, 1]) * 1.9647 * gains.sem(), 1e-4)
    twice = semireg.decision_table(*(np.tile(own, 2) for own in (y, risk, y.index)), thresholds=[0.2])
    assert_allclose(twice.iloc[0], row)
