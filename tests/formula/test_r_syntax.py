"""R's spellings, against the same term in Python."""

import pytest
from entry_points import clinic, mle, reloaded
from numpy.testing import assert_allclose

import semireg
from semireg import SemiregError

DATA = clinic()
DATA = DATA.assign(grade=DATA.index % 3 + 2, smoker=DATA.index % 2, centre=DATA.index % 24)

SAME = {
    "factor(grade) + as.factor(smoker)": "C(grade) + C(smoker)",
    "factor(site, levels=c('leg', 'arm', 'torso'))": "C(site, Treatment('leg'))",
    "relevel(site, ref='leg')": "C(site, Treatment('leg'))",
    'relevel(factor(grade), "3")': "C(grade, Treatment(3))",
    "ifelse(age > 50 & sex == 'male', dose, 0)": "np.where((age > 50) & (sex == 'male'), dose, 0)",
    "pmax(age - 50, 0) + pmin(dose, 3, grade)": "np.maximum(age - 50, 0) + dose.clip(0, 3).clip(0, grade)",
    "poly(dose, 2, raw=TRUE) + scale(age, scale=F)": "dose + I(dose**2) + center(age)",
    "I(!smoker)": "I(smoker == 0)",
    "I(!age > 50 & sex != 'male' | dose > 3)": "I((age <= 50) & (sex == 'female') | (dose > 3))",
    "I(site %in% c('arm', 'leg'))": "site.isin(['arm', 'leg'])",
    "I(!grade %in% c(2, 3))": "I(grade == 4)",
    "as.numeric(sex == 'male') + as.integer(dose)": "sex + np.floor(dose)",
    "log(age, base=2) + log1p(dose)": "np.log2(age) + np.log(dose + 1)",
    "I((age - mean(age, na.rm=TRUE)) / sd(age))": "scale(age)",
    "cut(age, breaks=c(-Inf, 50, Inf))": "I(age > 50)",
    "splines::bs(dose, df=4, Boundary.knots=c(0, 5))": "bs(dose, df=4, lower_bound=0, upper_bound=5)",
    "s(age, bs='cr', k=5, by=factor(smoker))": "s(age, k=5, by=C(smoker))",
    "age + (1 | factor(centre))": "age + (1 | centre)",
}


@pytest.mark.parametrize("right", SAME)
def test_r_gives_the_fit_of_python(right):
    found, expected = mle(f"y ~ {right}", DATA), mle(f"y ~ {SAME[right]}", DATA)
    assert_allclose(found.params, expected.params, rtol=1e-6, atol=1e-9)
    assert_allclose(reloaded(found).predict(DATA), expected.predict(DATA), rtol=1e-6)


def test_coefficients_are_named_as_typed():
    assert list(mle("y ~ as.factor(smoker) + I(!grade %in% c(2))", DATA).params.index[1:]) == [
        "as.factor(smoker)[T.1]",
        "I(!grade %in% c(2))[T.True]",
    ]


@pytest.mark.parametrize(
    ("right", "spelling"),
    [
        ("relevel(factor(grade), ref=2)", "Treatment(level)"),
        ("as.numeric(factor(grade))", "x.map("),
        ("factor(grade, labels=c('a', 'b', 'c'))", "C(x, levels=[...])"),
        ("ordered(grade)", "C(x, Poly"),
        ("s(centre, bs='re')", "(1 | group)"),
        ("s(age, bs='cc')", "cc(x"),
        ("s(age, k=4, fx=TRUE)", "ns(x, df=4)"),
        ("!smoker", "I(!smoker)"),
        ("site %in% c('arm')", "I(site %in%"),
        ("I(dose * grade %in% c(2))", "x.isin("),
        ("I(grade %in% 2:3)", "x.isin([1, 2, 3])"),
        ("I(age > 50 & dose > 1)", "(a > 1) &"),
        ("I(age %% 2)", "write % and //"),
        ("DATA$age", "Name a column alone"),
        ("is.na(age)", "Compute that column"),
        ("interaction(sex, site)", "a:b"),
        ("I(T * age)", "neither a column nor a variable"),
    ],
)
def test_other_r_gets_semiregs_spelling(right, spelling):
    with pytest.raises(SemiregError) as error:
        mle(f"y ~ {right}", DATA)
    assert spelling in str(error.value)


def test_columns_and_the_callers_functions_come_before_r():
    def factor(x):
        return 2 * x

    data = DATA.rename(columns={"dose": "TRUE"})
    found = semireg.fit("y ~ factor(age) + np.log(TRUE)", data, "mle")
    assert_allclose(found.params, mle("y ~ I(2 * age) + np.log(dose)", DATA).params)
