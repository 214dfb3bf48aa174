"""The formula language, against formulaic's own matrices fitted by statsmodels."""

import math

import formulaic
import numpy as np
import pandas as pd
import pytest
from formulaic.transforms.contrasts import SumContrasts
from statsmodels.regression.linear_model import OLS

import semireg
from semireg import SemiregError, SemiregWarning

CUT, KNOTS, LIMITS, SCORES = 50, [40, 60], {"old": 65}, {"arm": 1, "head": 4, "leg": 2}
MATRIX, SUMS = np.array([[1, 0], [0, 1], [-1, -1]]), SumContrasts()


def hinge(x, at=CUT):
    return np.maximum(x - at, 0)


def waves(x):
    return np.column_stack([np.sin(x), np.cos(x)])


def band(x):
    return x.map(lambda value: "old" if value > CUT else "young")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    n = 300
    frame = pd.DataFrame(
        {
            "age": rng.integers(20, 90, n),
            "x": rng.uniform(0.5, 4, n),
            "z": rng.normal(size=n),
            "sex": pd.Series(rng.choice(["f", "m"], n), dtype=object),
            "site": pd.Series(rng.choice(["arm", "head", "leg"], n), dtype=object),
            "grade": rng.choice([1, 2, 3, 10], n),
            "stage": pd.Categorical(rng.choice(["low", "mid", "high"], n), ["low", "mid", "high"], True),
            "size (mm)": rng.uniform(1, 9, n),
        }
    )
    return frame.assign(y=frame.x + rng.normal(size=n))


def fit(formula, data):
    return semireg.fit(formula, data, "mle", family="gaussian")


AS_IN_FORMULAIC = """
1
age + sex + site + stage
0 + site + sex
site + x - 1
-1 + x
x + 0
0 + x:site
0 + sex:site
sex:site
sex + sex:site
x:sex + z:sex
x * sex * site
sex:site:stage
x:sex:site + sex
site / x
sex / site / x
(sex + site) / x
x %in% site
(x + z + sex)**2
(x + z + site)^3 - x:z
(x + z):(sex + site)
.
. - grade - site
. + x:z
C(grade)
C(grade) * x
C(grade, Treatment(3))
C(site, Treatment(reference='leg')) * sex
C(site, contr.treatment(base='head'))
C(site, contr.SAS)
C(site, Sum) * C(sex, Sum)
0 + C(site, Sum) + sex
C(site, contr.sum())
C(site, SUMS)
C(grade, Helmert)
C(grade, contr.helmert(reverse=False, scale=True))
C(stage, Diff)
C(stage, contr.diff(backward=False))
C(grade, Poly)
C(grade, contr.poly(scores=[1, 2, 3, 10]))
C(site, levels=['leg', 'arm', 'head'])
C(site, Sum, levels=['leg', 'arm', 'head'])
C(site, contrasts=None)
C(site, [[1, 0], [0, 1], [-1, -1]])
C(site, MATRIX)
C(site, {'a': [1, 0, -1], 'b': [1, -2, 1]})
C(site, contr.custom([[1], [0], [-1]], names=['trend']))
C(age > 50)
C(age // 30)
C(grade) + x:grade
I(stage)
C(stage.astype('category'))
I(1 * (stage > 'low')) + I(x * (stage <= 'mid'))
bs(age, df=5)
bs(age, 4):sex
bs(age, knots=KNOTS, degree=2)
bs(age, None, [50], 1)
bs(age, df=1, degree=1)
bs(age, knots=np.quantile(age, [0.3, 0.6]))
bs(age, knots=np.linspace(30, 70, 3))
bs(age, df=4, lower_bound=30, upper_bound=80, extrapolation='clip')
0 + bs(x, df=5, include_intercept=True)
0 + cr(x, df=4)
cr(x, df=4, constraints='center')
cs(age, knots=KNOTS, constraints='center')
cc(x, df=4, constraints='center')
0 + cc(x, df=4, lower_bound=0, upper_bound=5)
poly(age, 3)
poly(x)
poly(x, degree=2) * sex
poly(x, 2, raw=True)
center(age) * sex
scale(age) + scale(x, center=False) + scale(z, ddof=0)
scale(age, center=50, scale=10)
standardize(age) + standardize(x, rescale=False)
scale(np.log(x))
I(center(age)**2)
x + I(x**2) + I(x**-1)
I(x / 10 - z * 2) + I(age % 7) + I(-age)
{x**2} + {x + z}
Q('size (mm)') + Q("x"):z
`size (mm)` * sex
np.log(x) + log2(age) + log10(x + 1) + exp(z) + np.sqrt(age) + np.abs(z)
np.log1p(x) + np.sin(2 * np.pi * x) + np.power(z, 2) + np.maximum(age - 50, 0)
np.clip(z, -1, 1) + np.round(x, 1) + np.interp(age, [20, 50, 90], [0, 1, 0])
np.where(sex == 'm', x, 0)
I(np.log(x).round(1))
z.clip(lower=0) + x.pow(2)
I((age > 50).astype(int)) + I((site == 'leg') * x)
I(1 * ((age > 50) & ~(site != 'arm') | (z > 1)))
I(1 * site.isin(['arm', 'leg'])) + I(1 * grade.isin([1, 10])) + I(1 * age.between(30, 50))
site.map(SCORES)
I((x - x.mean()) / x.std()) + I(z / np.std(z)) + I(age / max(age))
I(1 * (age > age.median()))
I(x * CUT) + I(1 * (age > LIMITS['old'])) + I(z + KNOTS[0])
I(x / math.log(2))
pd.cut(age, [0, 40, 60, 100])
pd.cut(age, bins=[0, 40, 100], right=False, labels=['young', 'old'])
pd.cut(age, 3)
pd.qcut(x, 4)
hinge(age) + hinge(x, at=2)
waves(x)
band(age)
center(hinge(age))
""".strip().splitlines()


@pytest.mark.parametrize("right", AS_IN_FORMULAIC)
@pytest.mark.filterwarnings("ignore:save.. will refuse")
def test_linear_terms_match_formulaic(right, data, tmp_path):
    matrices = formulaic.model_matrix(f"y ~ {right}", data, context=globals())
    expected = OLS(data.y, pd.DataFrame(matrices.rhs).astype(float)).fit()
    found = fit(f"y ~ {right}", data)
    assert list(found.params.index) == list(expected.params.index)
    np.testing.assert_allclose(found.params, expected.params, rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(found.bse, expected.bse, rtol=1e-6)
    found.save(tmp_path / "model", disclose=True)
    loaded = semireg.load(tmp_path / "model", {"hinge": hinge, "waves": waves, "band": band})
    for rows in (slice(None), slice(7, 8), slice(0)):
        np.testing.assert_allclose(loaded.predict(data[rows]), expected.fittedvalues[rows], atol=1e-7)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ age^2", r"I\(age\*\*2\)"),
        ("y ~ age**3", r"I\(age\*\*3\)"),
        ("y ~ I(age^2)", r"I\(age\*\*2\)"),
        ("y ~ np.log(age^2)", r"I\(x\*\*2\)"),
        ("y ~ (x - z)**2", r"For a power"),
        ("y ~ x / age**2", r"I\(age\*\*2\)"),
        ("y ~ x - z", r"removes z.*I\(a - b\)"),
        ("y ~ -x", r"I\(-b\)"),
        ("y ~ z + x * -z", r"I\(-x\)|cannot read"),
        ("y ~ age / 10", r"I\(x / 10\)"),
        ("y ~ age:cnn(site)", r"age:cnn\(site\).*stand alone"),
        ("y ~ s(x) * sex", r"by=group"),
        ("y ~ x:offset(z)", r"stand alone"),
        ("y ~ np.log(s(x))", r"s\(\) cannot stand inside"),
        ("y ~ x | site", r"\(1 \| group\)"),
        ("y ~ (s(x) | site)", r"1 or linear terms"),
        ("y ~ ((x | site) | site)", r"1 or linear terms"),
        ("y ~ (x | site + x)", r"For crossed groupings"),
        ("y ~ (0 | site)", r"has 0 effects"),
        ("y ~ (1 | site) + (x | site)", r"one effect twice"),
        ("y ~ y + x", r"outcome 'y' is also on the right"),
        ("np.log(x) ~ s(x)", r"outcome 'x' is also on the right"),
        ("I(y - x) ~ y + x", r"also on the right"),
        ("y ~ (1 | y)", r"also on the right"),
        ("y + z ~ x", r"one outcome"),
        ("y ~ x ~ z", r"one outcome"),
        ("x + z", r"outcome ~ terms"),
        ("C(grade, levels=[10, 3, 2, 1]) ~ x", r"takes no contrasts or levels"),
        ("y ~", r"y ~ 1"),
        ("y ~ 0", r"no coefficient"),
        ("y ~ x +", r"cannot read"),
        ("y ~ x z", r"cannot read"),
        ("y ~ np.log(x", r"never closed"),
        ("y ~ size (mm)", r"`size \(mm\)`"),
        ("y ~ np.log(size (mm))", r"`size \(mm\)`"),
        ("y ~ lag(x)", r"depend on the other rows"),
        ("y ~ I(x.rank())", r"depend on the other rows"),
        ("y ~ x.fillna(0)", r"missing='impute'"),
        ("y ~ np.lgo(x)", r"Did you mean.*np.log"),
        ("y ~ I(x.mean())", r"one value for all rows"),
        ("y ~ I(20 < age < 50)", r"single comparisons"),
        ("y ~ I(age > 20 & z > 0)", r"single comparisons|in brackets"),
        ("y ~ I(site > 'arm')", r"\.isin"),
        ("y ~ I((sex == 'male') | (age > 50))", r"looks for 'male', which no row has.*f, m"),
        ("y ~ site.isin(['arm', 'Leg'])", r"looks for 'Leg'.*Did you mean 'leg'"),
        ("y ~ np.log(site)", r"np.log\(site\).*text"),
        ("y ~ site.map({'arm': 1})", r"lacks head, leg"),
        ("y ~ pd.cut(age, [30, 60, 100])", r"outside every bin"),
        ("y ~ cr(x, df=4)", r"constraints='center'"),
        ("y ~ poly(grade, 4)", r"distinct values"),
        ("y ~ C(site, Treatment('foot'))", r"arm, head, leg.*no level 'foot'"),
        ("y ~ C(site, levels=['arm', 'leg'])", r"must list every value"),
        ("y ~ C(site, contr.summ)", r"contr.sum"),
        ("y ~ C(site, [[1], [0]])", r"do not fit its levels"),
        ("y ~ s(x, kk=3)", r"no option 'kk'"),
        ("y ~ offset(x, z)", r"one column"),
        ("y ~ I(__import__('os').getpid() * x)", r"no function"),
        ("y ~ I(x.__class__)", r"neither a column nor a variable"),
        ("y ~ I((lambda: x)())", r"Python that formulas do not have"),
    ],
)
def test_refusals_name_the_cause(formula, message, data):
    with pytest.raises(SemiregError, match=message):
        fit(formula, data)


def test_conditions_are_labelled_as_in_statsmodels(data):
    found = fit("y ~ I(age > 50) + flag", data.assign(flag=data.z > 0))
    assert list(found.params.index) == ["Intercept", "I(age > 50)[T.True]", "flag[T.True]"]


@pytest.mark.parametrize(
    ("values", "term"),
    [
        (["AA", "Aa", "aa"], "I(g == 'AA')"),
        (["4a", "1", "2"], "I(g == '4a')"),
        (["4a", "1", "2"], "g.isin(['4a'])"),
        (["1", "2", "3"], "I(g == '1')"),
        (["1", "2", "3"], "I(g == 1)"),
        (["01", "1", "2"], "I(g == '01')"),
        ([1.0, 2.0, 3.0], "np.isin(g, ['1'])"),
        (["a ", "b", "c"], "I('a ' == g)"),
        (np.float32([0.7, 0.1, 0.3]), "I(g >= 0.7)"),
    ],
)
def test_comparisons_mark_the_rows_meant(values, term, data):
    place = np.arange(len(data)) % 3
    frame = data.assign(g=np.array(values)[place])
    found = fit(f"y ~ {term}", frame)
    assert found.params.iloc[1] == pytest.approx(data.y[place == 0].mean() - data.y[place > 0].mean())
    assert [found.predict(frame[i : i + 1]).item() for i in range(3)] == pytest.approx(found.predict()[:3])


def test_methods_may_follow_a_call(data):
    np.testing.assert_allclose(
        fit("y ~ np.log(x).round(1)", data).params, fit("y ~ I(np.log(x).round(1))", data).params
    )


def test_change_from_baseline_may_adjust_for_baseline(data):
    assert fit("I(y - x) ~ x", data).params["x"] == pytest.approx(fit("y ~ x", data).params["x"] - 1)


def test_offset_has_coefficient_one(data):
    np.testing.assert_allclose(
        fit("y ~ z + offset(2 * x)", data).params, fit("I(y - 2 * x) ~ z", data).params
    )


def test_later_changes_to_the_callers_names_change_nothing(data):
    cut, edges, frame = 50, [30], data.copy()

    def helper(x):
        return x > cut + edges[0] - 30

    def own(x):
        return helper(x) * x

    found = semireg.fit("y ~ I(age > cut) + own(age) + I(x > frame.x.mean())", data, "mle", family="gaussian")
    before = found.predict(data)
    cut, edges[0], frame["x"] = 70, 0, 0.0
    pd.testing.assert_series_equal(found.predict(data), before)
    np.testing.assert_allclose(before, found.fittedvalues)


def test_later_changes_to_a_notebooks_globals_change_nothing(data):
    cell = {"semireg": semireg, "data": data}
    exec(
        "cut = 50\n"
        "def old(x): return x > cut\n"
        "def own(x): return old(x) * x\n"
        "fit = semireg.fit('y ~ own(age)', data, 'mle', family='gaussian')\n"
        "cut = 70",
        cell,
    )
    np.testing.assert_allclose(cell["fit"].predict(data), cell["fit"].fittedvalues)


@pytest.mark.parametrize(
    "own",
    [
        lambda x: x - x.mean(),
        lambda x: x.rank(),
        lambda x: x > x.median(),
        lambda x: x.clip(upper=x.quantile(0.995)),
        lambda x: x.cumsum(),
        lambda x: x.sort_values(),
        lambda x: pd.qcut(x, 3),
        lambda x: pd.get_dummies(x.round()).iloc[:, 1:],
        lambda x: 1e9 + x - x.mean(),
    ],
)
def test_functions_that_look_at_other_rows_are_refused(own, data):
    with pytest.raises(SemiregError, match=r"own\(x\) in one row depends on the other rows"):
        semireg.fit("y ~ own(x)", data, "mle", family="gaussian")


def test_only_the_callers_own_function_displaces_a_built_in_one(data):
    expected = fit("y ~ log(x)", data).params.to_numpy()
    log = math.log
    np.testing.assert_allclose(semireg.fit("y ~ log(x)", data, "mle", family="gaussian").params, expected)
    log = lambda x: 2 * np.log(x)  # noqa: E731
    log.__module__ = "study_helpers"
    np.testing.assert_allclose(
        semireg.fit("y ~ log(x)", data, "mle", family="gaussian").params, expected / [1, 2]
    )


def test_a_function_may_return_objects_and_write_to_its_argument(data):
    def own(x):
        x *= 2
        return x.astype(object)

    found = semireg.fit("y ~ own(x)", data, "mle", family="gaussian")
    assert found.params["own(x)"] == pytest.approx(fit("y ~ x", data).params["x"] / 2)


@pytest.mark.parametrize("term", ["s(x)", "bs(x, df=5)", "cr(x, df=4, constraints='center')"])
@pytest.mark.filterwarnings("ignore:save.. will refuse")
def test_smooths_continue_in_a_line_with_one_warning(term, data):
    found = fit(f"y ~ {term}", data.assign(y=data.y + np.sin(3 * data.x)))
    top = data.x.max()
    with pytest.warns(SemiregWarning, match="far outside the training range of x") as caught:
        values = found.predict({"x": [top - 1e-4, top, top + 10, top + 20]})
    assert len(caught) == 1
    np.testing.assert_allclose(np.diff(values) / [1e-4, 10, 10], (values[3] - values[2]) / 10, rtol=1e-2)


def test_quantile_bins_take_new_values_beyond_the_ends(data):
    found = fit("y ~ pd.qcut(x, 3)", data)
    np.testing.assert_allclose(found.predict({"x": [0.1, 4.5]}), found.predict({"x": [0.6, 3.9]}))


def test_smooth_shrinks_its_basis_to_the_distinct_values(data):
    tied = data.assign(x=np.where(data.x < 3.7, 0, data.x.round(1)))
    assert np.isfinite(fit("y ~ s(x) + s(grade)", tied).predict()).all()
    with pytest.raises(SemiregError, match=r"three distinct values.*has 2"):
        fit("y ~ s(x)", data.assign(x=data.age % 2))


def test_dot_leaves_out_columns_with_other_jobs(data):
    frame = data[["y", "x", "z", "age"]].assign(patient=np.arange(len(data)) // 3, notes=None)
    for formula, groups in [
        ("y ~ . - notes + offset(z)", "patient"),
        ("y ~ . - notes - z + (1 | patient)", None),
    ]:
        found = semireg.fit(formula, frame, "mle", family="gaussian", groups=groups)
        assert list(found.params.index) == ["Intercept", "x", "age"]


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("x + " * 30_000 + "z", "limit is 100,000"),
        ("x+" * 25_000 + "z", "25,000 terms"),
        ("(" * 160 + "x" + ")" * 160, "limit of 150"),
        ("I(" * 160 + "x" + ")" * 160, "limit of 150"),
        ("I(" + "-" * 9_000 + "x)", "cannot read|limit of 150"),
        ("I(" + "\\'" * 40_000 + ")", "never closed"),
        (" * ".join(f"I(x + {i})" for i in range(30)), "2,000 terms"),
        ("(((.)**2)**2)**2", "2,000 terms"),
        ("(.)**8", "orderings"),
        (":".join(f"I(x + {i})" for i in range(9)), "8 factors"),
        ("C(age):C(age + 1):C(age + 2)", "2,000 columns"),
        ("bs(x, df=10**9)", "df must be"),
        ("poly(x, 1000000)", "degree must be"),
        ("pd.cut(x, 1000000000)", "bins must be"),
        ("I(x * 9**9**9)", "infinite"),
        ("I(x * ('a' * 9999999999))", "arithmetic on text"),
    ],
    ids=range(16),
)
def test_limits(right, message, data):
    with pytest.raises(SemiregError, match=message):
        fit(f"y ~ {right}", data)


@pytest.mark.parametrize(
    "right",
    ["I(" + "x + " * 140 + "x)", "np.abs(" * 140 + "x" + ")" * 140, "(" * 140 + "x" + ")" * 140],
    ids=range(3),
)
def test_deep_expressions_within_the_limit_work(right, data, tmp_path):
    fit(f"y ~ {right}", data).save(tmp_path / "model")
    np.testing.assert_allclose(semireg.load(tmp_path / "model").predict(data), fit("y ~ x", data).predict())


def test_a_long_ordinary_formula_is_within_the_limits():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 301))).add_prefix("marker ")
    assert (
        len(fit("`marker 0` ~ " + " + ".join(f"`{name}`" for name in frame.columns[1:]), frame).params) == 301
    )


@pytest.mark.parametrize("count", [160, 1_000])
def test_a_long_sum_is_not_deep(count, tmp_path):
    rng = np.random.default_rng(0)
    items = pd.DataFrame(rng.integers(0, 5, (60, count))).add_prefix("q")
    signs = np.append(1, rng.choice([1, -1], count - 1))
    total = "q0" + "".join(f" {'+' if sign > 0 else '-'} q{i}" for i, sign in enumerate(signs) if i)
    frame = items.assign(y=rng.normal(size=60), total=items @ signs)
    found, expected = fit(f"y ~ I({total})", frame), fit("y ~ total", frame)
    assert found.params[f"I({total})"] == pytest.approx(expected.params["total"])
    found.save(tmp_path / "model")
    np.testing.assert_allclose(semireg.load(tmp_path / "model").predict(frame), expected.predict(frame))


def test_a_long_list_of_conditions_is_not_deep(data):
    conditions = " | ".join(f"(age == {age})" for age in range(60, 260))
    np.testing.assert_allclose(fit(f"y ~ I({conditions})", data).params, fit("y ~ I(age >= 60)", data).params)
