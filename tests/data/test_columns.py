"""Columns as people have them."""

import datetime
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from entry_points import FORMULA, changed, clinic, fitting, mle, predicting, reloaded
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.discrete.discrete_model import Logit

import semireg
from semireg import SemiregError, SemiregWarning

DATA = clinic()
FIT = mle(FORMULA, DATA)
ROWS = np.arange(len(DATA))
drops_rows = pytest.mark.filterwarnings("ignore:dropped:semireg.SemiregWarning")


def readings():
    gaps = changed(changed(changed(DATA, "age", {3: None}), "sex", {5: None}), "y", {8: None})
    text = gaps.to_csv(index=False)
    default = pd.read_csv(io.StringIO(text))
    polars = pl.read_csv(io.StringIO(text))
    return default, [
        pd.read_csv(io.StringIO(text), dtype_backend="numpy_nullable"),
        pd.read_csv(io.StringIO(text), dtype_backend="pyarrow"),
        pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False),
        default.map(str),
        default.astype({"dose": "float32", "sex": "category", "age": "Sparse[float]"}),
        polars,
        polars.cast({"dose": pl.Float32, "age": pl.UInt8, "sex": pl.Categorical, "y": pl.Boolean}),
        polars.cast({"dose": pl.Decimal(5, 1), "site": pl.Enum(["arm", "leg", "torso"])}),
        polars.cast({"age": pl.Int128}),
        polars.to_dict(),
        default.to_dict(),
        default.to_dict("list"),
        {name: column.to_numpy()[:, None] for name, column in default.items()},
    ]


@fitting
@drops_rows
def test_every_reading_of_a_table_gives_one_fit(train):
    default, others = readings()
    expected = train(FORMULA, default)
    for data in others:
        assert_array_equal(train(FORMULA, data), expected)


@predicting
@drops_rows
def test_every_reading_of_a_table_gives_one_prediction(apply):
    default, others = readings()
    expected = apply(FIT, default)
    for data in others:
        assert_array_equal(apply(FIT, data), expected)


def test_big_endian_numbers_serve_as_levels():
    data = DATA.assign(clinic=ROWS % 3)
    swapped = data.astype({"clinic": ">i4", "age": ">f8"})
    assert_array_equal(mle("y ~ age + C(clinic)", swapped).params, mle("y ~ age + C(clinic)", data).params)


def test_categories_stay_categories_in_arrow_and_polars():
    data = DATA.assign(
        site=pd.Categorical(DATA.site.map({"arm": "3", "leg": "1", "torso": "2"}), ["3", "1", "2"])
    )
    arrow = pd.read_parquet(io.BytesIO(data.to_parquet()), dtype_backend="pyarrow")
    assert list(mle("y ~ site", arrow).params.index) == ["Intercept", "site[T.1]", "site[T.2]"]
    polars = pl.DataFrame(
        {"y": data.y.to_list(), "site": pl.Series(data.site.to_list(), dtype=pl.Categorical)}
    )
    assert list(mle("y ~ site", polars).params.index) == ["Intercept", "site[T.2]", "site[T.3]"]


SAME = {
    "objects": DATA.astype(object),
    "decimals": DATA.assign(dose=[Decimal(str(x)) for x in DATA.dose], age=[Decimal(x) for x in DATA.age]),
    "padded numbers": DATA.assign(dose=[f" {x}\t" for x in DATA.dose], age=[f"{x:e}\xa0" for x in DATA.age]),
    "text among numbers": changed(DATA, "dose", {0: f"{DATA.dose[0]} "}),
    "padded levels": DATA.assign(sex=DATA.sex.where(ROWS % 2 == 0, DATA.sex + " ")),
    "padded categories": DATA.assign(
        sex=DATA.sex.where(ROWS % 2 == 0, DATA.sex + "\u200b").astype("category")
    ),
    "bytes": DATA.assign(sex=[x.encode() for x in DATA.sex], dose=[str(x).encode() for x in DATA.dose]),
    "other columns": pd.concat(
        [
            DATA,
            pd.DataFrame(
                [[None, [1], np.inf, pd.Timestamp(0), "<1"]] * 240, columns=["a", "a", 0, (1, 2), "C"]
            ),
        ],
        axis=1,
    ),
}


@fitting
def test_the_same_values_in_another_form_give_the_same_fit(train):
    expected = train(FORMULA, DATA)
    for name, data in SAME.items():
        assert_array_equal(train(FORMULA, data), expected, name)


@predicting
def test_the_same_values_in_another_form_give_the_same_prediction(apply):
    expected = apply(FIT, DATA)
    for name, data in SAME.items():
        assert_array_equal(apply(FIT, data), expected, name)


DAYS = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(ROWS % 40, "D"))
NOT_NUMBERS = [
    (changed(DATA, "dose", {3: "<0.1", 9: "<0.1"}), r"'dose'.*'<0.1' \(rows 3, 9\).*detection limit"),
    (changed(DATA, "dose", {3: "?"}), r"'dose'.*'\?' \(row 3\).*na_values"),
    (changed(DATA, "dose", dict.fromkeys(range(200), "n.d.")), r"'dose'.*'n.d.'"),
    (changed(DATA, "dose", {3: datetime.datetime(2020, 5, 1)}), r"'dose'.*'2020-05-01"),
    (DATA.assign(dose=[str(x).replace(".", ",") for x in DATA.dose]), r"'dose'.*'0,1'.*decimal=','"),
    (DATA.assign(dose=np.where(ROWS % 2, "1,5", "2,5")), r"'dose'.*decimal commas"),
    (DATA.assign(dose=[f"{x} kg/m2" for x in DATA.dose]), r"'dose'.*'0.1 kg/m2'.*units"),
    (DATA.assign(dose=[f"{x}%" for x in DATA.dose]), r"'dose'.*'0.1%'"),
    (DATA.assign(dose=[f"{x} 000" for x in DATA.age]), r"'dose'.*'20 000'"),
    (DATA.assign(dose=["<0.1"] * 200 + ["0.3", "0.5"] * 20), r"'dose'.*'<0.1'.*detection limit"),
    (DATA.assign(dose=[f"{110 + i % 7}/{70 + i % 5}" for i in ROWS]), r"'dose'.*'110/70'"),
    (changed(DATA, "dose", {3: np.inf}), r"'dose' has an infinite.*row 3"),
    (changed(DATA, "dose", {3: "-Inf"}), r"'dose' has an infinite.*row 3"),
    (DATA.assign(dose=DATA.dose + 1j), r"'dose' holds complex"),
    (DATA.assign(dose=[[1, 2]] * 240), r"'dose' holds lists"),
    (DATA.assign(dose=DAYS), r"'dose' holds dates.*years since"),
    (DATA.assign(dose=DAYS.dt.tz_localize("UTC").astype("category")), r"'dose' holds dates"),
    (DATA.assign(dose=DAYS.dt.date.where(ROWS > 30)), r"'dose' holds dates"),
    (DATA.assign(dose=DAYS.dt.date.astype("date32[pyarrow]")), r"'dose' holds dates"),
    (DATA.assign(dose=DAYS.dt.to_period("D")), r"'dose' holds dates"),
    (DATA.assign(dose=DAYS - DAYS[0]), r"'dose' holds dates or durations"),
    (DATA.drop(columns="dose").assign(doses=1), r"no column 'dose'. Did you mean 'doses'"),
    (pd.concat([DATA, DATA.dose], axis=1), r"2 columns named 'dose'"),
]


@fitting
def test_what_is_not_a_number_is_shown_in_fitting(train):
    for data, message in NOT_NUMBERS:
        with pytest.raises(SemiregError, match=message):
            train(FORMULA, data)


@predicting
def test_what_is_not_a_number_is_shown_in_predicting(apply):
    for data, message in NOT_NUMBERS:
        with pytest.raises(SemiregError, match=message):
            apply(FIT, data)


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%Y-%m", "%d.%m.%Y", "%m/%d/%y %H:%M", "%d%b%Y", "%d %B %Y", "%b %d, %Y"]
)
def test_dates_as_text_are_refused(form):
    with pytest.raises(SemiregError, match="'dose' holds dates"):
        mle(FORMULA, DATA.assign(dose=DAYS.dt.strftime(form)))


@fitting
def test_an_identifier_is_refused(train):
    with pytest.raises(SemiregError, match=r"site has 230 different values in 240 rows.*identifier"):
        train(FORMULA, DATA.assign(site=[f"P{i % 230}" for i in ROWS]))


@pytest.mark.parametrize(
    "names",
    [
        ["T1", "T2", "T3"],
        ["1a", "1b", "2a"],
        ["<40", "40-60", ">60"],
        ["0", "1-2", "3+"],
        ["5 mg", "10 mg", "placebo"],
        ["Na", "K", "None"],
        ["-", "+", "++"],
        [f"{age}-{age + 4}" for age in range(20, 80, 5)],
        [f"C{code}.1" for code in range(40, 52)],
        [f"{number}{letter}" for number in "1234" for letter in "abc"],
        ["jan", "feb", "mar"],
    ],
)
def test_ordinary_categories_are_not_taken_for_numbers_or_dates(names):
    assert len(mle("y ~ site", DATA.assign(site=np.resize(names, 240))).params) == len(names)


@fitting
def test_letter_case_needs_a_decision(train):
    with pytest.raises(SemiregError, match=r"'sex'.*'Male' and 'male'.*C\(sex\)"):
        train(FORMULA, changed(DATA, "sex", {0: "Male"}))
    genotypes = DATA.assign(site=DATA.site.map({"arm": "AA", "leg": "Aa", "torso": "aa"}))
    assert_array_equal(train("y ~ age + C(site)", genotypes), train("y ~ age + site", DATA))


@fitting
@drops_rows
def test_blank_text_is_missing(train):
    data = changed(changed(DATA, "sex", {0: "", 1: " \t"}), "dose", {2: " "})
    assert_array_equal(train(FORMULA, data), train(FORMULA, DATA[3:]))


@fitting
def test_small_integers_do_not_overflow(train):
    data, formula = DATA.assign(dose=ROWS % 50), "y ~ age + I(age**2) + I(age * dose) + I(dose - age)"
    small = data.astype({"age": "int8", "dose": "uint8"})
    assert_array_equal(train(formula, small), train(formula, data.astype({"age": float, "dose": float})))


def test_small_integers_do_not_overflow_in_an_interaction():
    data = DATA.assign(dose=ROWS % 50)
    small = data.astype({"age": "int8", "dose": "int8"})
    assert_allclose(mle("y ~ age:dose", small).params, mle("y ~ both", data.eval("both = age * dose")).params)


@fitting
@pytest.mark.parametrize(("unit", "origin"), [(1e9, 0), (1e-9, 0), (1, 1.7e9)])
def test_units_and_origin_change_no_prediction(train, unit, origin):
    moved = DATA.assign(age=DATA.age * unit + origin)
    assert_allclose(train(FORMULA, moved), train(FORMULA, DATA), rtol=1e-5)


NAMES = ["C", "s", "scale", "I", "np", "log", "class", "lambda", "tumour.size", "CD4+", "Größe (mm)", "1st"]


@pytest.mark.parametrize("name", [*NAMES, "it's", "a ~ b", "µ", "x\\y", "None", "f0", "Q"])
def test_any_column_name_works_alone_and_inside_calls(name):
    template = "y ~ {x} + np.log({x}):sex + C({x} > 50) + scale({other}) + I({other}**2) + offset({x} / 100)"
    expected = mle(template.format(x="age", other="dose"), DATA)
    data = DATA.rename(columns={"age": name, "dose": "CD4-"})
    is_plain = name.replace(".", "").isidentifier() and name != "None"
    for typed in [f"`{name}`", f"Q({name!r})", *([name] if is_plain else [])]:
        found = reloaded(mle(template.format(x=typed, other="`CD4-`"), data))
        assert_array_equal(found.params, expected.params)
        assert_array_equal(found.predict(data), expected.predict(DATA))


@fitting
def test_odd_names_work_through_the_dot(train):
    data = DATA.set_axis(["C", "CD4+", "class", "Größe `(mm)", "y"], axis=1)
    assert_array_equal(train("y ~ .", data), train("y ~ .", DATA))


@pytest.mark.parametrize(
    ("name", "right"), [("CD4+", "CD4+ + sex"), ("CD4-1", "sex + CD4-1"), ("BASO#", "BASO#")]
)
def test_an_odd_name_without_backticks_is_never_read_as_operators(name, right):
    with pytest.raises(SemiregError, match="in backticks") as error:
        mle(f"y ~ {right}", DATA.assign(CD4=DATA.dose, **{name: DATA.age}))
    assert f"`{name}`" in str(error.value)


agee = DATA.age.to_numpy()
dosee = 2.0


@pytest.mark.parametrize(
    "right", ["agee", "np.log(agee)", "s(agee)", "C(agee)", "I(dosee)", "(1 | sitee)", "Age"]
)
def test_a_misspelt_column_is_never_the_callers_variable(right):
    for entry in (semireg.fit, semireg.cross_validate, semireg.resample, semireg.select_inputs):
        with pytest.raises(SemiregError, match=r"no column '\w+'. Did you mean '(age|dose|site)'"):
            entry(f"y ~ sex + {right}", DATA)


def test_a_column_wins_over_the_callers_variable():
    age = 3.0  # noqa: F841
    assert_array_equal(semireg.fit("y ~ I(age * 1)", DATA, "mle").params, mle("y ~ age", DATA).params)


def test_the_raw_ovarian_table(shared_data):
    raw = pd.read_csv(shared_data / "tabular" / "ovarian.csv")
    with pytest.raises(SemiregError, match=r"'CA125'.*'>5000.00'.*detection limit"):
        mle("TYPE ~ Age + np.log(CA125)", raw, event=0)
    with pytest.raises(SemiregError, match="`CA19-9`"):
        mle("TYPE ~ Age + CA19-9", raw, event=0)
    data = raw.assign(**{name: raw[name].str.lstrip("<>") for name in ("AFP", "CA125", "CA19-9")})
    with pytest.warns(SemiregWarning, match="dropped"):
        fit = mle("TYPE ~ Age + np.log(CA125) + np.log(`CA19-9`) + `LYM%` + GLU.", data, event=0)
    clean = data[["TYPE", "Age", "CA125", "CA19-9", "LYM%", "GLU."]].astype(float).dropna()
    design = np.column_stack([np.ones(len(clean)), clean.Age, np.log(clean.iloc[:, 2:4]), clean.iloc[:, 4:]])
    assert_allclose(fit.params, Logit(1 - clean.TYPE, design).fit(disp=0).params, rtol=1e-6)


def test_the_raw_isic_table(isic_table):
    right = "age_approx + sex + anatom_site_general_challenge"
    with pytest.raises(SemiregError, match=r"'benign' \(32\d+\), 'malignant' \(584\).*event="):
        mle("benign_malignant ~ sex", isic_table)
    with pytest.raises(SemiregError, match=r"image_name.*identifier"):
        mle("target ~ image_name", isic_table)
    with pytest.raises(SemiregError, match=r"patient_id.*\(1 \| group\)"):
        mle("target ~ patient_id", isic_table)
    with pytest.raises(SemiregError, match=r"separation: .*benign_malignant"):
        mle("target ~ benign_malignant", isic_table)
    with pytest.warns(SemiregWarning, match="dropped 595 of 33,126"):
        assert mle(f"target ~ {right}", isic_table).nobs == 32_531
