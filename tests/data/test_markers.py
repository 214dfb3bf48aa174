"""Levels that may stand for a missing value, or that a comparison would overlook."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from entry_points import FORMULA, changed, clinic, fitting, mle
from numpy.testing import assert_allclose

from semireg import SemiregError

DATA = clinic()


def sites(*names, dtype=None):
    return DATA.assign(
        site=DATA.site.map(dict(zip(["arm", "leg", "torso"], names, strict=True))).astype(dtype or str)
    )


def levels_with_coefficients(right, data):
    return [name.partition("[T.")[2][:-1] for name in mle(f"y ~ {right}", data).params.index[1:]]


@pytest.mark.parametrize("marker", [".", ".a", "NA", "n/a", "?", "-", "--", "NULL", "#N/A", "#NULL!", "-99"])
def test_a_marker_is_named_with_both_remedies(marker):
    data = sites(marker, "leg", "torso")
    for right in ("site", "s(age, by=site)", "I(site == 'leg')", "site.isin(['leg'])"):
        with pytest.raises(SemiregError, match=r"marker.*Set it to missing.*C\(site\)") as error:
            mle(f"y ~ {right}", data)
        assert repr(marker) in str(error.value)
    assert levels_with_coefficients("C(site)", data) == [marker, "torso"]
    assert mle(f"y ~ I(site == {marker!r})", data).converged


@fitting
def test_every_entry_refuses_a_marker(train):
    with pytest.raises(SemiregError, match=r"'site' has 'NA' \(row 4\)"):
        train(FORMULA, changed(DATA, "site", {4: "NA"}).astype({"site": "category"}))


def test_a_marker_is_not_one_more_patient():
    data = DATA.assign(patient=[f"P{i // 4}" if i % 10 else "." for i in range(len(DATA))])
    for formula, groups in (("y ~ age", "patient"), ("y ~ age + (1 | patient)", None)):
        with pytest.raises(SemiregError, match=r"'patient' has '\.'"):
            mle(formula, data, groups=groups)


@pytest.mark.parametrize("word", ["None", "Unknown", "Don't know", "Missing", "Not recorded"])
@pytest.mark.parametrize("dtype", [str, "category"])
def test_a_non_answer_is_a_level_but_not_the_default_reference(word, dtype):
    data = sites(word, "leg", "torso", dtype=dtype)
    expected = smf.logit("y ~ C(site, Treatment('leg'))", DATA).fit(disp=0)
    assert_allclose(mle("y ~ site", data).params, expected.params, rtol=1e-6)
    assert levels_with_coefficients("site", data) == [word, "torso"]


def test_a_reference_that_someone_chose_stays():
    data = sites("None", "Light", "heavy")
    assert levels_with_coefficients("C(site, Treatment('None'))", data) == ["Light", "heavy"]
    assert levels_with_coefficients("C(site, levels=['None', 'Light', 'heavy'])", data) == ["Light", "heavy"]
    for ordered in (False, True):
        declared = data.assign(site=pd.Categorical(data.site, ["None", "Light", "heavy"], ordered))
        assert levels_with_coefficients("site", declared) == ["Light", "heavy"]


@pytest.mark.parametrize("right", ["I(site > 'I')", "C(site, Poly)"])
def test_a_non_answer_is_not_the_highest_stage(right):
    data = sites("I", "II", "Unknown", dtype=pd.CategoricalDtype(["I", "II", "Unknown"], ordered=True))
    with pytest.raises(SemiregError, match="rank 'Unknown' at an end"):
        mle(f"y ~ {right}", data)


@pytest.mark.parametrize("contrasts", ["Poly", "contr.poly(scores=[1, 2, 4])", "Diff"])
def test_a_trend_needs_an_order(contrasts):
    for dtype in (str, "category"):
        with pytest.raises(SemiregError, match=r"needs the order.*high, low, mid.*levels="):
            mle(f"y ~ C(site, {contrasts})", sites("low", "mid", "high", dtype=dtype))
    listed = mle(f"y ~ C(site, {contrasts}, levels=['low', 'mid', 'high'])", sites("low", "mid", "high"))
    assert_allclose(listed.params, mle(f"y ~ C(site, {contrasts})", sites("1", "2", "3")).params)


DIAGNOSED = DATA.assign(dx=np.where(DATA.y, np.resize(["malignant", "Malignant"], len(DATA)), "benign"))


@pytest.mark.parametrize(
    "formula",
    [
        "age ~ I(dx == 'malignant')",
        "age ~ I('Malignant' != dx)",
        "age ~ np.where(dx.isin(['malignant']), dose, 0)",
        "age ~ np.isin(dx, ['malignant'])",
        "I(dx == 'malignant') ~ age",
    ],
)
def test_a_comparison_gets_the_error_of_the_bare_column(formula):
    with pytest.raises(SemiregError) as bare:
        mle("age ~ dx", DIAGNOSED, family="gaussian")
    with pytest.raises(SemiregError) as compared:
        mle(formula, DIAGNOSED, family="gaussian")
    assert str(compared.value) == str(bare.value)


@pytest.mark.parametrize(
    "outcome",
    [
        "I(dx != 'benign')",
        "dx.isin(['malignant', 'Malignant'])",
        "I((dx == 'malignant') | (dx == 'Malignant'))",
    ],
)
def test_a_comparison_that_overlooks_nothing_works(outcome):
    assert_allclose(mle(f"{outcome} ~ age", DIAGNOSED).params, mle("y ~ age", DATA).params)


def test_c_keeps_spellings_apart_in_a_comparison():
    expected = mle("y ~ age", DATA.assign(y=DIAGNOSED.dx == "malignant")).params
    assert_allclose(mle("I(C(dx) == 'malignant') ~ age", DIAGNOSED).params, expected)


@pytest.mark.parametrize(("cell", "message"), [("Malignant", "letter case"), ("?", "marker")])
def test_the_outcome_of_new_data_is_checked_too(cell, message):
    data = DIAGNOSED.assign(dx=DIAGNOSED.dx.str.lower())
    with pytest.raises(SemiregError, match=message):
        mle("I(dx == 'malignant') ~ age", data).evaluate(changed(data, "dx", {0: cell}))
