"""Missing values, indexes and single rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from entry_points import FORMULA, changed, clinic, fitting, mle, predicting, reloaded
from numpy.testing import assert_allclose, assert_array_equal

from semireg import SemiregError, SemiregWarning

DATA = clinic()
FIT = mle(FORMULA, DATA)
GAPS = changed(
    changed(changed(DATA, "y", {0: None}), "age", {1: np.nan, 2: pd.NA}), "sex", {2: None, 3: None}
)
INDEXES = [
    pd.Index(np.arange(240) // 3),
    pd.Index(np.random.default_rng(0).permutation(240)),
    pd.Index([None, "a"] * 120, name="age"),
    pd.MultiIndex.from_product([["b", "a"], [*range(60)] * 2], names=["y", "visit"]),
]


@fitting
def test_all_terms_use_one_set_of_rows(train):
    with pytest.warns(SemiregWarning, match=r"dropped 4 of 240 rows.*y 1, age 2, sex 2") as caught:
        found = train(FORMULA, GAPS)
    assert len(caught) == 1
    assert_array_equal(found, train(FORMULA, DATA[4:]))


def test_the_summary_counts_dropped_rows():
    with pytest.warns(SemiregWarning, match="dropped"):
        fit = mle(FORMULA, GAPS)
    assert "236 used, 4 dropped (missing: y 1, age 2, sex 2)" in reloaded(fit).summary().as_text()


@fitting
def test_missing_values_can_be_refused(train):
    with pytest.raises(SemiregError, match=r"'y' \(row 0\), 'age' \(rows 1, 2\).*missing='drop'"):
        train(FORMULA, GAPS, missing="raise")


def test_imputation_is_stored_and_leaves_the_outcome_alone():
    with pytest.warns(SemiregWarning, match=r"dropped 1 of 240"):
        fit = reloaded(mle(FORMULA, GAPS, missing="impute"))
    assert fit.nobs == 239 and fit.predict(GAPS).notna().all()
    assert "imputed: age 2, sex 2" in fit.summary().as_text()


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_an_empty_column_is_named(missing):
    with pytest.raises(SemiregError, match="dose"):
        mle(FORMULA, DATA.assign(dose=None), missing=missing)


@fitting
@pytest.mark.filterwarnings("ignore:dropped:semireg.SemiregWarning")
def test_rows_are_kept_by_position(train):
    expected = train(FORMULA, GAPS)
    for index in INDEXES:
        assert_array_equal(train(FORMULA, GAPS.set_axis(index)), expected)


@pytest.mark.parametrize("index", INDEXES)
def test_predictions_are_on_the_callers_index(index):
    data = GAPS.set_axis(index)
    with pytest.warns(SemiregWarning, match="dropped"):
        fit = mle(FORMULA, data)
    pd.testing.assert_index_equal(fit.fittedvalues.index, index[4:])
    for model in (fit, reloaded(fit)):
        found = model.predict(data, interval=True)
        pd.testing.assert_index_equal(found.index, index)
        assert_array_equal(found.isna().all(axis=1), np.isin(range(240), [1, 2, 3]))
        assert_allclose(found[4:], model.predict(DATA[4:], interval=True))


@pytest.mark.parametrize(
    "term", ["center(age)", "scale(age)", "I(age > 50)", "C(age > 50)", "poly(age, 2)", "s(age)"]
)
def test_a_gap_inside_a_call_costs_that_row_alone(term):
    data = changed(DATA, "age", {0: None})
    with pytest.warns(SemiregWarning, match="dropped 1 of 240"):
        fit = mle(f"y ~ {term}", data)
    assert_allclose(fit.predict(data), [np.nan, *mle(f"y ~ {term}", DATA[1:]).fittedvalues])


@fitting
def test_the_log_of_a_negative_number_is_refused_in_fitting(train):
    with pytest.raises(SemiregError, match=r"np.log\(dose\) is infinite or undefined in rows 5, 7"):
        train("y ~ age + np.log(dose)", changed(DATA, "dose", {5: -1, 7: 0}))


@predicting
def test_the_log_of_a_negative_number_is_refused_in_predicting(apply):
    with pytest.raises(SemiregError, match=r"np.log\(dose\) is infinite or undefined in row 5"):
        apply(mle("y ~ np.log(dose)", DATA), changed(DATA, "dose", {5: -1}))


@pytest.mark.parametrize(
    "term",
    [
        "I(np.log(dose) > 0)",
        "np.where(np.sqrt(dose) > 1, 1, 0)",
        "C(np.log(dose) == 0)",
        "center(np.log(dose))",
        "np.fmax(np.log(dose), 0)",
    ],
)
def test_a_comparison_does_not_hide_an_undefined_value(term):
    with pytest.raises(SemiregError, match=r"undefined in row 5"):
        mle(f"y ~ {term}", changed(DATA, "dose", {5: -1}))


def test_where_may_step_around_an_undefined_value():
    fit = mle("y ~ np.where(dose > 0, np.log(dose), 0)", changed(DATA, "dose", {5: -1}))
    assert_allclose(fit.params, mle("y ~ np.log(dose)", changed(DATA, "dose", {5: 1})).params)


def test_evaluation_leaves_out_incomplete_rows():
    with pytest.warns(SemiregWarning, match="dropped 4 of 240"):
        pd.testing.assert_frame_equal(FIT.evaluate(GAPS), FIT.evaluate(DATA[4:]))


ROW = DATA.iloc[7]


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        ROW.rename(None),
        ROW.to_dict(),
        ROW.to_frame().T,
        {**ROW, "age": [ROW.age]},
        {**ROW, "age": np.array(ROW.age)},
        pl.DataFrame(ROW.to_dict()),
    ],
)
def test_one_row_in_any_form(row):
    for model in (FIT, reloaded(FIT)):
        assert_allclose(model.predict(row), [FIT.fittedvalues[7]])


def test_one_row_with_a_gap_is_nan():
    for name in ("age", "sex"):
        for gap in (None, np.nan, pd.NA, pd.NaT, ""):
            assert FIT.predict({**ROW, name: gap}).isna().tolist() == [True]


@pytest.mark.parametrize("data", [DATA[:0], {name: [] for name in DATA}, pl.DataFrame(ROW.to_dict())[:0]])
def test_no_rows(data):
    assert FIT.predict(data).shape == (0,)
    assert reloaded(FIT).predict(data, interval=True).shape == (0, 3)
    with pytest.raises(SemiregError, match="too few rows"):
        mle(FORMULA, data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA.to_numpy(), "not ndarray"),
        (pl.DataFrame(ROW.to_dict()).lazy(), "not LazyFrame"),
        ({**DATA, "age": [1, 2]}, "differ in length.*'age' has 2"),
        ({**DATA, "age": DATA.age[::-1]}, "different indexes"),
    ],
)
def test_data_that_are_no_table_are_refused(data, message):
    with pytest.raises(SemiregError, match=message):
        mle(FORMULA, data)
