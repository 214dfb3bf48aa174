"""Outcomes as people code them."""

import numpy as np
import pandas as pd
import pytest
from entry_points import FORMULA, changed, clinic, fitting, mle, predicting, reloaded
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.miscmodels.ordinal_model import OrderedModel

import semireg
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
    (coded("No", "Yes", pd.CategoricalDtype(["Yes", "No"], ordered=True)), "Yes"),
    (coded(0, 1, pd.CategoricalDtype([1, 0], ordered=True)), "1"),
    (coded("N", "Yes"), "Yes"),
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
    for data, _ in EVIDENT:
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


@pytest.mark.parametrize("order", [["case", "control"], ["control", "case"]])
def test_an_order_decides_no_event_and_the_error_favours_neither(order):
    with pytest.raises(SemiregError, match=f"event='{order[0]}' or event='{order[1]}'"):
        mle(FORMULA, coded("control", "case", pd.CategoricalDtype(order, ordered=True)))


@fitting
@pytest.mark.parametrize(
    ("no", "yes"),
    [(["N", "n"], ["Y", "y"]), (["N", "no"], ["Y", "Yes"]), (["control", "CONTROL"], ["Case", "case"])],
)
def test_spellings_of_a_class_are_one_class(train, no, yes):
    data = DATA.assign(y=np.where(DATA.y, np.resize(yes, len(DATA)), np.resize(no, len(DATA))))
    assert_allclose(train(FORMULA, data, event=yes[0]), train(FORMULA, DATA))


def test_two_genotypes_are_two_classes():
    fit = reloaded(mle(FORMULA, coded("AA", "Aa"), event="Aa"))
    assert_allclose(fit.params, mle(FORMULA, DATA).params)


def test_a_marker_is_no_class():
    with pytest.raises(SemiregError, match=r"'y' has '\.'.*marker"):
        mle(FORMULA, coded(".", "1"), event=1)
    assert_allclose(mle(FORMULA, coded("-", "+"), event="+").params, mle(FORMULA, DATA).params)


@fitting
def test_binomial_fits_a_binary_column(train):
    assert_array_equal(train(FORMULA, DATA, family="binomial"), train(FORMULA, DATA))


@pytest.mark.parametrize("name", ["binomal", "logistic", "Poisson"])
def test_a_wrong_family_gets_the_whole_list(name):
    with pytest.raises(SemiregError, match="Choose from") as error:
        semireg.fit(FORMULA, DATA, family=name)
    listed = str(error.value).partition("Choose from: ")[2].strip(".").split(", ")
    assert {"bernoulli", "binomial", "ordinal", "gaussian", "poisson", "negbinomial"} <= set(listed)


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


def ranked(*classes):
    return DATA.assign(
        y=pd.Categorical.from_codes(np.arange(len(DATA)) % len(classes), classes, ordered=True)
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ranked("mild", "severe", "Don't know"), 'rank "Don\'t know" at an end'),
        (ranked("-1. Refused", "mild", "severe"), "rank '-1. Refused' at an end"),
        (ranked(1, 2, 3, "Not assessed"), "rank 'Not assessed' at an end"),
        (ranked("mild", "moderate", "severe", 9), "rank '9' at an end"),
        (ranked("mild", "NA", "severe"), "'NA'.*marker"),
        (ranked("Yes", "No"), "ranks 'No' above 'Yes'"),
        (ranked(1, 2, 3, 9).astype({"y": int}), "1 to 3, and also 9,.*ordered=True"),
        (ranked(0, 1, 2, 98, 99).astype({"y": int}), "0 to 2, and also 98, 99"),
        (ranked(-9, 0, 1, 2).astype({"y": int}), "0 to 2, and also -9"),
    ],
)
def test_a_non_answer_has_no_rank(data, message):
    with pytest.raises(SemiregError, match=message):
        mle("y ~ age", data, family="ordinal")


@pytest.mark.parametrize(
    "data",
    [
        ranked("none", "mild", "severe"),
        ranked("declined", "stable", "improved"),
        ranked("disagree", "not sure", "agree"),
        ranked("-", "+", "++"),
        ranked(1, 2, 3, 9),
        ranked(5, 6, 7, 9).astype({"y": int}),
        ranked(1, 5, 9).astype({"y": int}),
        ranked(0, 1e-9, 1e-4, 1).astype({"y": float}),
    ],
)
def test_ordinary_scales_keep_every_class(data):
    assert len(mle("y ~ age", data, family="ordinal").scales) == data.y.nunique() - 1


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_classes_that_differ_by_rounding_noise_are_one(dtype):
    steps = np.digitize(DATA.age + 40 * DATA.y, [50, 70, 95]) - 1
    before = 40 + 10 * DATA.dose + DATA.age
    change = ((before + steps) / 10).astype(dtype) - (before / 10).astype(dtype)
    assert change.nunique() > 4
    data, clean = DATA.assign(y=change), DATA.assign(y=steps / 10)
    fit = mle("y ~ age + sex", data, family="ordinal")
    expected = OrderedModel(steps, np.c_[DATA.age, DATA.sex == "male"], distr="logit")
    assert_allclose(fit.params, expected.fit(method="newton", disp=0).params[:2], rtol=1e-4)
    assert list(fit.predict(data).columns) == [-0.1, 0, 0.1, 0.2]
    pd.testing.assert_frame_equal(fit.evaluate(data), fit.evaluate(clean))
    as_predictor = mle("age ~ C(y)", data, family="gaussian")
    assert_allclose(
        [as_predictor.predict(data[i : i + 1]).item() for i in range(8)], as_predictor.predict(clean[:8])
    )
