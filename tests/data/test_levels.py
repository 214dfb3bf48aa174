"""Levels, and designs that cannot be estimated."""

import numpy as np
import pandas as pd
import pytest
from entry_points import FORMULA, changed, clinic, fitting, mle, predicting
from numpy.testing import assert_allclose, assert_array_equal

import semireg
from semireg import SemiregError, SemiregWarning

DATA = clinic()
GRADED = DATA.assign(site=DATA.site.map({"arm": 1, "leg": 2, "torso": 10}))


@predicting
@pytest.mark.parametrize("right", ["site", "C(site, Sum)", "site:age", "s(age, by=site)", "I(site == 'arm')"])
def test_an_unseen_level_is_refused(apply, right):
    with pytest.raises(SemiregError, match=r"'site' has the value 'scalp' \(rows 12, 40\).*arm, leg, torso"):
        apply(mle(f"y ~ {right}", DATA), changed(DATA, "site", {12: "scalp", 40: "scalp"}))


@predicting
def test_an_unseen_number_or_spelling_is_refused(apply):
    for right in ("C(site)", "C(site) + site:age", "C(site * 1)"):
        with pytest.raises(SemiregError, match=r"has the value '3' \(row 0\).*1, 2, 10"):
            apply(mle(f"y ~ {right}", GRADED), changed(GRADED, "site", {0: 3}))
    with pytest.raises(SemiregError, match=r"'Male'.*Did you mean 'male'"):
        apply(mle(FORMULA, DATA), changed(DATA, "sex", {0: "Male"}))


@predicting
def test_levels_match_in_any_type_and_order(apply):
    fit = mle("y ~ age + C(site)", GRADED)
    site = GRADED.site
    for new in (
        site.astype(float),
        site.astype(float).astype(str),
        pd.Categorical(site, [10, 7, 2, 1], True),
    ):
        assert_array_equal(apply(fit, GRADED.assign(site=new)), apply(fit, GRADED))
    fit = mle(FORMULA, DATA)
    assert_array_equal(
        apply(fit, DATA.assign(site=pd.Categorical(DATA.site, ["torso", "x", "arm", "leg"]))),
        apply(fit, DATA),
    )


@predicting
def test_booleans_match_zeros_and_ones(apply):
    flags, numbers = DATA.assign(sex=DATA.sex == "male"), DATA.assign(sex=1.0 * (DATA.sex == "male"))
    for fit in (mle(FORMULA, flags), mle(FORMULA, numbers)):
        assert_array_equal(apply(fit, flags), apply(fit, numbers))


@predicting
def test_a_column_may_not_change_its_kind(apply):
    with pytest.raises(SemiregError, match=r"'site' has the value '1', '2', '10'.*arm, leg, torso"):
        apply(mle(FORMULA, DATA), GRADED)
    with pytest.raises(SemiregError, match=r"'site' should hold numbers but has the text 'arm'"):
        apply(mle(FORMULA, GRADED), DATA)


@fitting
def test_an_unused_category_is_dropped(train):
    data = DATA.assign(site=pd.Categorical(DATA.site, ["ear", "arm", "leg", "foot", "torso"]))
    assert_array_equal(train(FORMULA, data), train(FORMULA, DATA))


def test_a_level_seen_only_in_dropped_rows_is_unknown():
    data = changed(changed(DATA, "site", {0: "ankle"}), "age", {0: None})
    with pytest.warns(SemiregWarning, match="dropped"):
        fit = mle(FORMULA, data)
    pd.testing.assert_series_equal(fit.params, mle(FORMULA, DATA[1:]).params)
    assert_allclose(fit.predict(data), [np.nan, *fit.fittedvalues])


def test_a_number_and_its_text_are_one_level():
    expected = mle("y ~ C(site)", GRADED).params
    for spelling in ("1.0", " 01", True):
        data = changed(GRADED, "site", {int((GRADED.site == 1)[::-1].idxmax()): spelling})
        pd.testing.assert_series_equal(mle("y ~ C(site)", data).params, expected)


def test_imputation_invents_no_level():
    data = changed(DATA.assign(site=np.arange(240) % 2), "site", {0: None, 1: None})
    assert list(mle("y ~ C(site) + site:age", data, missing="impute").params.index) == [
        "Intercept",
        "C(site)[T.1]",
        "site:age",
    ]


def test_large_identifiers_stay_distinct():
    data = DATA.assign(site=pd.array(GRADED.site + 2**60, "Int64"))
    assert_array_equal(mle("y ~ C(site)", data).params, mle("y ~ site", DATA).params)


NOT_ESTIMABLE = [
    ("age + months + sex", DATA.assign(months=12 * DATA.age), "columns age, months are collinear"),
    ("age + born + sex", DATA.assign(born=2020 - DATA.age), "columns age, born are collinear"),
    ("sex + male", DATA.assign(male=DATA.sex == "male"), r"sex\[T.male\], male\[T.True\] are collinear"),
    ("age + dose", DATA.assign(dose=0.1), "dose cannot be estimated.*constant"),
    ("age + sex", DATA.assign(sex="male"), "sex is 'male' in every row"),
    ("sex * site", DATA.query("sex != 'male' or site != 'leg'"), r"sex\[T.male\]:site\[T.leg\].*no row"),
    ("sex * site", DATA.query("sex != 'female' or site != 'arm'"), r"sex\[T.male\]:site\[T.leg\].*no rows"),
]


@pytest.mark.parametrize("entry", [semireg.fit, semireg.cross_validate, semireg.resample])
def test_no_prior_hides_a_design_that_cannot_be_estimated(entry):
    for right, data, message in NOT_ESTIMABLE:
        with pytest.raises(SemiregError, match=message):
            entry(f"y ~ {right}", data)


def test_selection_refuses_one_value_in_two_units_and_a_constant():
    settings = {"sizes": [3], "hidden": [0], "restarts": 1, "folds": 2, "n_jobs": 1}
    with pytest.raises(SemiregError, match="age, months are collinear"):
        semireg.select_inputs("y ~ age + months + sex", DATA.assign(months=12 * DATA.age), **settings)
    with pytest.raises(SemiregError, match=r"dose.* is constant"):
        semireg.select_inputs("y ~ age + dose", DATA.assign(dose=0.1), **settings)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"agee": semireg.Normal()}, "'agee'.*Did you mean 'age'"),
        ({"age": (0, 1)}, r"semireg.Normal\(mean, sd\)"),
        (2.5, r"semireg.Normal\(mean, sd\)"),
    ],
)
def test_a_prior_must_name_a_coefficient(prior, message):
    with pytest.raises(SemiregError, match=message):
        semireg.fit(FORMULA, DATA, prior=prior)


def test_nearly_collinear_columns_are_fitted():
    assert mle("y ~ age + months", DATA.assign(months=12 * DATA.age + np.arange(240) % 12)).converged
    assert mle("y ~ year + I(year**2) + I(year**3)", DATA.assign(year=2000 + DATA.age // 4)).converged


@pytest.mark.parametrize(
    ("data", "name"),
    [(DATA.assign(y=DATA.age > 50), "age"), (DATA.assign(y=DATA.y * (DATA.site != "leg")), r"site\[T.leg\]")],
)
def test_separation(data, name):
    with pytest.raises(SemiregError, match=f"separation: .*{name}.*method='tmvi'"):
        mle(FORMULA, data)
    for method in ("tmvi", "gauss_vi", "evidence_ard"):
        with pytest.warns(SemiregWarning) as caught:
            fit = semireg.fit(FORMULA, data, method)
        assert any("separation" in str(w.message) and "prior sets" in str(w.message) for w in caught)
        assert np.isfinite(fit.params).all()


@pytest.mark.parametrize(
    ("terms", "empty", "names"),
    [
        ("age + site", ["arm"], "the reference level 'arm' of site predicts"),
        ("age + site", ["arm", "leg"], r"the reference level 'arm' of site, site\[T.leg\] predicts"),
        ("C(site, Treatment('leg')) + age", ["leg"], "the reference level 'leg' of C"),
        ("age + I(site != 'arm')", ["arm"], "the reference level 'False' of I"),
    ],
)
def test_separation_names_a_reference_level(terms, empty, names):
    data = DATA.assign(y=DATA.y * ~DATA.site.isin(empty))
    with pytest.raises(SemiregError, match=f"separation: {names}"):
        mle(f"y ~ {terms}", data)
    with pytest.warns(SemiregWarning, match=f"separation: {names}"):
        semireg.fit(f"y ~ {terms}", data, "evidence_ard")
