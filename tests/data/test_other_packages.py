"""Tables written and read back through Stata, SPSS and SAS transport files."""

import io

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import statsmodels.formula.api as smf
from entry_points import clinic, mle
from numpy.testing import assert_allclose

from semireg import SemiregError

pytestmark = pytest.mark.filterwarnings("ignore:dropped:semireg.SemiregWarning")

DATA = clinic().astype({"age": float, "y": float})
DATA["dose"] = DATA.dose.where(DATA.dose > 1.5, 0).mask(DATA.index % 50 == 7)
DATA["site"] = DATA.site.mask(DATA.index % 50 == 9, "")
DATA["grade"] = np.digitize(DATA.age + 40 * DATA.y, [55, 90]).astype(float)
RIGHT = "age + np.where(dose > 0, np.log(dose), 0) + I(dose == 0) + sex + site"
YES_NO = {1: "Yes", 2: "No"}


def through(write, read, suffix):
    def round_trip(data, folder, labels=None):
        path = folder / f"table.{suffix}"
        write(data, str(path), labels or {})
        return read(str(path))

    return round_trip


def to_stata(data, path, labels):
    data.to_stata(path, write_index=False, value_labels=labels, version=118)


def to_spss(data, path, labels):
    pyreadstat.write_sav(data, path, variable_value_labels=labels)


def to_sas(data, path, labels):
    pyreadstat.write_xport(data, path, file_format_version=5)


def sas_by_way_of_csv(path):
    return pd.read_csv(io.StringIO(pd.read_sas(path, encoding="ascii").to_csv(float_format="%.7g")))


LABELLED = {
    "read_stata": through(to_stata, pd.read_stata, "dta"),
    "read_spss": through(to_spss, pd.read_spss, "sav"),
    "read_dta": through(to_stata, lambda path: pyreadstat.read_dta(path, apply_value_formats=True)[0], "dta"),
}
EVERY = LABELLED | {
    "read_sas": through(to_sas, lambda path: pd.read_sas(path, encoding=None), "xpt"),
    "read_sas, then CSV": through(to_sas, sas_by_way_of_csv, "xpt"),
    "read_xport": through(to_sas, lambda path: pyreadstat.read_xport(path)[0], "xpt"),
}
labelled = pytest.mark.parametrize("round_trip", LABELLED.values(), ids=LABELLED)
every = pytest.mark.parametrize("round_trip", EVERY.values(), ids=EVERY)


@every
def test_a_table_gives_the_plain_fit(round_trip, tmp_path):
    data = round_trip(DATA, tmp_path)
    with np.errstate(divide="ignore"):
        expected = smf.logit(f"y ~ {RIGHT}", DATA[DATA.site != ""].dropna()).fit(disp=0)
    fit = mle(f"y ~ {RIGHT}", data)
    assert_allclose(fit.params, expected.params[fit.params.index], rtol=1e-6)
    assert_allclose(fit.predict(data), fit.predict(DATA))
    for family, formula in (
        ("ordinal", "grade ~ dose"),
        ("poisson", "grade ~ age"),
        ("gaussian", "age ~ C(grade)"),
    ):
        found, plain = (mle(formula, table, family=family).params for table in (data, DATA))
        pd.testing.assert_series_equal(found, plain)


def test_statas_floats_keep_their_decimals(tmp_path):
    data = LABELLED["read_stata"](DATA.astype({"dose": "float32"}), tmp_path)
    assert_allclose(
        mle("y ~ dose + I(dose >= 2.3)", data).params, mle("y ~ dose + I(dose >= 2.3)", DATA).params
    )


@labelled
def test_one_is_yes_and_two_is_no(round_trip, tmp_path):
    data = round_trip(DATA.assign(y=2 - DATA.y), tmp_path, {"y": YES_NO})
    assert_allclose(mle("y ~ age", data).params, smf.logit("y ~ age", DATA).fit(disp=0).params, rtol=1e-6)


@labelled
def test_labels_that_are_not_yes_and_no_need_the_event(round_trip, tmp_path):
    data = round_trip(DATA.assign(y=2 - DATA.y), tmp_path, {"y": {1: "Dead", 2: "Alive"}})
    with pytest.raises(SemiregError, match="Say which is modelled"):
        mle("y ~ age", data)


@labelled
@pytest.mark.filterwarnings("ignore:save.. will refuse")
def test_a_label_among_numbers_is_refused(round_trip, tmp_path):
    coded = DATA.assign(age=DATA.age.mask(DATA.index < 3, 999), grade=DATA.grade.mask(DATA.index < 9, 9))
    data = round_trip(coded, tmp_path, {"age": {999: "Unknown"}, "grade": {9: "Unknown"}})
    for right in ("age", "np.log(age)", "s(age)", "grade"):
        with pytest.raises(SemiregError, match=r"numbers with the label 'Unknown' among them.*C\("):
            mle(f"y ~ {right}", data)
    assert len(mle("dose ~ C(age)", data, family="gaussian").params) > 60
    half_mended = data.assign(age=data.age.mask(data.age == "Unknown"))
    with pytest.raises(SemiregError, match=r"pd\.to_numeric"):
        mle("y ~ age", half_mended)
    mended = data.assign(age=pd.to_numeric(half_mended.age))
    assert_allclose(mle("y ~ age", mended).params, mle("y ~ age", DATA[3:]).params)


@labelled
def test_a_label_that_no_row_has_makes_no_levels_of_a_measurement(round_trip, tmp_path):
    data = round_trip(DATA, tmp_path, {"age": {999: "Unknown"}})
    with pytest.raises(SemiregError, match=r"'age' is a Categorical of \d+ numbers.*pd\.to_numeric"):
        mle("y ~ age", data)


@labelled
def test_dont_know_is_not_above_severe(round_trip, tmp_path):
    labels = {"grade": {0: "mild", 1: "moderate", 2: "severe", 9: "Don't know"}}
    data = round_trip(DATA.assign(grade=DATA.grade.mask(DATA.index < 9, 9)), tmp_path, labels)
    with pytest.raises(SemiregError, match=r"at an end of the scale|have no order"):
        mle("grade ~ dose", data, family="ordinal")


@labelled
def test_a_labels_code_is_not_silently_absent(round_trip, tmp_path):
    data = round_trip(DATA.assign(smoker=1 + DATA.index % 2), tmp_path, {"smoker": YES_NO})
    with pytest.raises(SemiregError, match=r"looks for 1, which no row has.*Yes"):
        mle("y ~ I((smoker == 1) | (age > 70))", data)


def test_ordinary_categoricals_are_still_levels():
    for values in (["0", "1", "2+"], ["1", "2", "3", "Unknown"], range(20)):
        data = DATA.assign(site=pd.Categorical(np.resize(values, len(DATA))))
        assert len(mle("age ~ site", data, family="gaussian").params) == len(values)
