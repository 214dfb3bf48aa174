import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import make_smoothing_spline

import semireg
from semireg.datasets import simulate_cohort


@pytest.mark.parametrize("method", ["tmvi", "gauss_vi", "evidence_ard", "mcmc", "mle"])
def test_age_curve_is_mgcvs(isic_table, method):
    fit = semireg.fit("target ~ s(age_approx)", isic_table.dropna(subset="age_approx"), method)
    found = fit.predict({"age_approx": range(20, 90, 10)}, interval=True, which="linear")
    se = np.array([0.215, 0.113, 0.086, 0.073, 0.068, 0.070, 0.097])
    assert (np.abs(found["mean"] - [-4.641, -4.699, -4.647, -4.340, -3.885, -3.266, -2.492]) / se).max() < 0.5
    assert_allclose((found.upper - found.lower) / 3.92, se, rtol=0.25)


def test_with_a_knot_at_each_value_it_is_a_smoothing_spline():
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 6, 30))
    y = np.sin(x) + rng.normal(0, 0.2, 30)
    ours = semireg.fit("y ~ s(x, k=30)", {"x": x, "y": y}, "mle", family="gaussian").fittedvalues
    errors = [
        np.abs(make_smoothing_spline(x, y, lam=lam)(x) - ours).max() for lam in np.geomspace(0.01, 3, 300)
    ]
    assert min(errors) < 2e-3


@pytest.fixture(scope="module")
def waves():
    rng = np.random.default_rng(1)
    data = pd.DataFrame(
        {"x": rng.uniform(0, 6, 1500), "g": rng.choice(["a", "b"], 1500), "z": rng.normal(size=1500)}
    )
    return data.assign(y=np.where(data.g == "a", np.sin(data.x), 2 + 0.3 * data.x) + rng.normal(0, 0.3, 1500))


@pytest.mark.parametrize("formula", ["y ~ g + s(x, by=g)", "y ~ s(x, by=g)", "y ~ s(x) + s(x, by=g)"])
def test_each_level_has_its_own_curve(waves, formula):
    fit = semireg.fit(formula, waves, family="gaussian")
    assert (
        np.abs(fit.fittedvalues - np.where(waves.g == "a", np.sin(waves.x), 2 + 0.3 * waves.x)).max() < 0.15
    )
    curve = fit.curve("x", reference=0.5, values=[0.5, 4.5])
    assert list(curve.g) == ["a", "a", "b", "b"]
    assert_allclose(curve.difference, [0, np.sin(4.5) - np.sin(0.5), 0, 1.2], atol=0.12)


def test_the_data_choose_each_smoothness(waves):
    text = " ".join(str(semireg.fit("y ~ g + s(x, by=g)", waves, "mle", family="gaussian").summary()).split())
    wavy, straight = (float(text.split(f" [{level}]")[0].split()[-1]) for level in "ab")
    assert wavy > 5
    assert straight < 2.5


def test_numeric_by_is_a_varying_coefficient(waves):
    data = waves.assign(y=waves.z * np.sin(waves.x) + np.random.default_rng(0).normal(0, 0.3, len(waves)))
    fit = semireg.fit("y ~ s(x, by=z)", data, family="gaussian")
    assert_allclose(fit.predict({"x": [1.0, 4.0], "z": 2.0}), 2 * np.sin([1, 4]), atol=0.15)


def test_a_slope_beside_its_smooth_is_the_plain_trend():
    data = simulate_cohort(3000)
    plain, both = (semireg.fit(formula, data) for formula in ("malignant ~ age", "malignant ~ age + s(age)"))
    assert both.bse["age"] < 1.2 * plain.bse["age"]
    assert abs(both.params["age"] - plain.params["age"]) < plain.bse["age"]
    assert "linear trend" in " ".join(str(both.summary()).split())


def test_a_slope_that_would_describe_one_level_is_refused(waves):
    with pytest.raises(semireg.SemiregError, match="one level"):
        semireg.fit("y ~ x + s(x, by=g)", waves, family="gaussian")


def test_smooths_continue_in_a_line(waves):
    fit = semireg.fit("y ~ s(x)", waves, family="gaussian")
    with pytest.warns(semireg.SemiregWarning, match="far outside") as caught:
        far = fit.predict({"x": [10.0, 20.0, 30.0]})
    assert len(caught) == 1
    assert far[2] - far[1] == pytest.approx(far[1] - far[0])


def test_the_curve_of_a_linear_term_is_its_odds_ratio():
    fit = semireg.fit("malignant ~ age + sex", simulate_cohort(500))
    assert_allclose(fit.curve("age", 50, [60]).iloc[0], fit.odds_ratios(per={"age": 10}).loc["age"])


def test_sampled_smoothness_widens_the_band():
    rng = np.random.default_rng(3)
    data = {"x": np.linspace(0, 1, 200), "y": np.linspace(0, 1, 200) + rng.normal(0, 0.5, 200)}
    fixed, sampled = (
        semireg.fit("y ~ s(x)", data, m, family="gaussian").predict(interval=True) for m in ("mle", "tmvi")
    )
    assert (sampled.upper - sampled.lower).mean() > 1.1 * (fixed.upper - fixed.lower).mean()


@pytest.mark.parametrize("sign", [1, -1], ids=["right tail", "left tail"])
@pytest.mark.parametrize("shape", [np.log, lambda x: x / 100], ids=["logarithm", "line"])
def test_a_long_tail_leaves_the_curve_free_among_the_other_rows(shape, sign):
    rng = np.random.default_rng(0)
    x = 30 * np.exp(2 * rng.normal(size=1000))
    fit = semireg.fit("y ~ s(x)", {"x": sign * x, "y": shape(x) + rng.normal(size=1000)}, family="gaussian")
    points = np.quantile(x, [0.05, 0.25, 0.75, 0.95, 0.99])
    found, truth = fit.curve("x", sign * 30, sign * points), shape(points) - shape(30)
    np.testing.assert_allclose(found.difference, truth, atol=0.35)
    assert ((found.lower - 0.1 < truth) & (truth < found.upper + 0.1)).all()


def test_a_curve_of_a_long_tail_follows_the_units_and_continues_straight(tmp_path):
    rng = np.random.default_rng(1)
    x = np.exp(2 * rng.normal(size=300))
    y, far = np.log(x) + rng.normal(size=300), x.max() * np.array([5, 6, 7])
    fit, moved = (
        semireg.fit("y ~ s(x)", {"x": each, "y": y}, "mle", family="gaussian") for each in (x, 1e3 * x + 5)
    )
    np.testing.assert_allclose(fit.fittedvalues, moved.fittedvalues, atol=1e-5)
    fit.save(tmp_path / "model")
    with pytest.warns(semireg.SemiregWarning, match="extrapolations"):
        beyond = semireg.load(tmp_path / "model").predict({"x": far})
    assert np.diff(beyond, 2)[0] == pytest.approx(0, abs=1e-8)
