"""Outcomes as people code them."""

import numpy as np
import pandas as pd
import pytest
from entry_points import FORMULA, changed, clinic, fitting, mle, predicting, reloaded
from numpy.testing import assert_allclose, assert_array_equal

from semireg import SemiregError

DATA = clinic()


def coded(no, yes, dtype=None):
    return DATA.assign(y=pd.Series([yes if event else no for event in DATA.y], dtype=dtype))


EVIDENT = [
    (coded(0.0, 1.0), "1"),
    (coded(False, True), "True"),
    (coded(False, True, "boolean"), "True"),
    (coded(False, True, "bool[pyarrow]"), "True"),
    (coded(0, 1, "uint8"), "1"),
    (coded("0", " 1.0"), "1"),
    (coded("no", "yes"), "yes"),
    (coded("NO", "YES "), "YES"),
    (coded("FALSE", "true"), "true"),
    (coded("no", "yes", pd.CategoricalDtype(["yes", "unsure", "no"])), "yes"),
    (coded("well", "ill", pd.CategoricalDtype(["well", "ill"], ordered=True)), "ill"),
]


@fitting
def test_every_evident_coding_gives_one_fit(train):
    expected = train(FORMULA, DATA)
    for data, _ in EVIDENT:
        assert_array_equal(train(FORMULA, data), expected)


@pytest.mark.parametrize(("data", "event"), EVIDENT)
def test_the_summary_prints_the_event(data, event):
    assert f"event y = {event}\n" in reloaded(mle(FORMULA, data)).summary().as_text()


@predicting
def test_new_data_may_code_the_outcome_otherwise(apply):
    fit = mle(FORMULA, DATA)
    for data, _ in EVIDENT[:-1]:
        assert_array_equal(apply(fit, data), apply(fit, DATA))


def test_mixed_spellings_of_yes_are_one_class():
    data = changed(coded("no", "yes"), "y", {int(DATA.y.argmax()): "Yes"})
    assert_array_equal(mle(FORMULA, data).params, mle(FORMULA, DATA).params)


@fitting
@pytest.mark.parametrize("pair", [("control", "case"), ("benign", "malignant"), (1, 2), (-1, 1), ("N", "Y")])
def test_other_pairs_need_the_event(train, pair):
    with pytest.raises(SemiregError, match="event=") as error:
        train(FORMULA, coded(*pair))
    assert f"'{pair[0]}' ({(DATA.y == 0).sum()})" in str(error.value)
    assert f"'{pair[1]}' ({DATA.y.sum()})" in str(error.value)


@fitting
def test_the_event_decides(train):
    assert_allclose(train(FORMULA, coded("control", "case"), event="case"), train(FORMULA, DATA))


@pytest.mark.parametrize(
    ("data", "event"), [(DATA, 0), (DATA, False), (coded(1, 2), 1.0), (coded("no", "yes"), "NO")]
)
def test_the_other_event_flips_the_signs(data, event):
    assert_allclose(mle(FORMULA, data, event=event).params, -mle(FORMULA, DATA).params)


@pytest.mark.parametrize(
    ("data", "event"), [(coded(1, 2), True), (coded(1, 2), "yes"), (coded("a", "b"), "A")]
)
def test_an_event_that_is_neither_value_is_refused(data, event):
    with pytest.raises(SemiregError, match=f"event={event!r} is neither"):
        mle(FORMULA, data, event=event)


@fitting
def test_three_labels_or_one_are_listed(train):
    with pytest.raises(
        SemiregError, match=r"'y' has 3 values.*'no'.*'unsure' \(1\).*'yes'.*family='ordinal'"
    ):
        train(FORMULA, changed(coded("no", "yes"), "y", {0: "unsure"}))
    with pytest.raises(SemiregError, match=r"'y' has only one class.*'0' \(240\)"):
        train(FORMULA, coded(0, 0))


def test_a_new_outcome_value_is_refused_in_evaluation():
    with pytest.raises(SemiregError, match=r"'y' has the value '2'.*'0' and '1'"):
        mle(FORMULA, DATA).evaluate(coded(1, 2))


def test_new_data_need_no_outcome():
    fit = mle(FORMULA, DATA)
    for model in (fit, reloaded(fit)):
        assert_allclose(model.predict(DATA.drop(columns="y")), fit.fittedvalues)
        assert_allclose(model.predict(DATA.assign(y="?")), fit.fittedvalues)


@fitting
def test_classes_may_look_like_numbers(train):
    expected = train(FORMULA, DATA)
    assert_allclose(train(FORMULA, coded("0", "1+"), event="1+"), expected)
    assert_allclose(train(FORMULA.replace("y", "I(y == '4a')"), coded("1", "4a")), expected)
    with pytest.raises(SemiregError, match=r"'y' should hold numbers but has the text '\?'"):
        train(FORMULA.replace("y", "I(y == 1)"), changed(DATA, "y", {0: "?"}))


def test_ordinal_classes_may_be_plain_text_in_new_data():
    data = DATA.assign(y=pd.Categorical(["0", "1", "2+"] * 80, ordered=True))
    fit = mle("y ~ age", data, family="ordinal")
    pd.testing.assert_frame_equal(fit.evaluate(data.astype({"y": str})), fit.evaluate(data))


def test_ordinal_classes_keep_their_order_in_any_type():
    grade = np.digitize(DATA.age + 40 * DATA.y, [55, 90])
    expected = mle("y ~ age + sex", DATA.assign(y=grade), family="ordinal").params
    named = pd.Categorical.from_codes(grade, ["low", "mid", "high", "unused"], ordered=True)
    for outcome in (named, np.array([2, 9, 10])[grade].astype(str), grade / 2):
        assert_allclose(mle("y ~ age + sex", DATA.assign(y=outcome), family="ordinal").params, expected)
    with pytest.raises(SemiregError, match=r"no order.*ordered=True"):
        mle("y ~ age", DATA.assign(y=np.asarray(named)), family="ordinal")


@pytest.mark.parametrize(
    ("family", "data", "message"),
    [
        ("poisson", changed(DATA, "y", {4: 1.5}), r"needs counts.*1.5 \(row 4\)"),
        ("negbinomial", changed(DATA, "y", {4: -1}), r"needs counts.*-1 \(row 4\)"),
        ("poisson", coded(0, 0), "zero in every row"),
        ("gaussian", coded(3.5, 3.5), "same value in every row"),
        ("gaussian", coded("a", "b"), "'y' should hold numbers"),
        ("gaussian", changed(DATA, "y", {4: np.inf}), r"infinite.*row 4"),
    ],
)
def test_an_outcome_must_suit_its_family(family, data, message):
    with pytest.raises(SemiregError, match=message):
        mle(FORMULA, data, family=family)
