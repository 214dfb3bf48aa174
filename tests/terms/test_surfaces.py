import numpy as np
import pandas as pd
import pytest
from entry_points import reloaded
from matplotlib import pyplot
from numpy.testing import assert_allclose

import semireg
from semireg import SemiregError
from semireg.inference.methods import flow_fitting

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"x": rng.uniform(-2, 2, 800), "z": rng.uniform(-2, 2, 800), "w": rng.normal(size=800)})
DATA["truth"] = np.sin(DATA.x) * DATA.z + 0.3 * DATA.x
DATA["y"] = DATA.truth + rng.normal(0, 0.5, 800)

# mgcv 1.9's gam(..., method = "REML"): the linear predictor and its standard error at four points
MGCV = {
    "airquality": (
        "np.log(Ozone) ~ te(Wind, Temp)",
        "gaussian",
        {"Wind": [5, 10, 15, 8], "Temp": [90, 80, 65, 70]},
        [4.50298, 3.29976, 2.92252, 3.08829],
        [0.133125, 0.105921, 0.20616, 0.150104],
    ),
    "pima": (
        "type ~ te(age, bmi) + glu",
        "bernoulli",
        {"age": [25, 40, 55, 35], "bmi": [25, 35, 30, 45], "glu": 120},
        [-2.46144, 0.0694528, -0.321047, 0.176618],
        [0.371869, 0.240306, 0.402708, 0.393635],
    ),
}


def gaussian(right, data=DATA, method="mle"):
    return semireg.fit(f"y ~ {right}", data, method, family="gaussian")


@pytest.fixture(scope="module")
def fit():
    yield gaussian("w + te(x, z)")
    pyplot.close("all")


@pytest.mark.parametrize("method", ["mle", "tmvi"])
@pytest.mark.parametrize("name", MGCV)
def test_the_surface_is_mgcvs(shared_data, name, method):
    formula, family, points, expected, se = MGCV[name]
    data = pd.read_csv(shared_data / "r" / f"{name}.csv")
    data = data.dropna(subset=[column for column in data if column in formula])
    found = semireg.fit(formula, data, method, family=family).predict(points, interval=True, which="linear")
    assert (np.abs(found["mean"] - expected) / se).max() < 0.5
    assert_allclose((found.upper - found.lower) / 3.92, se, rtol=0.4)


def test_it_recovers_an_interaction_with_honest_intervals(fit):
    found = fit.predict(DATA.assign(w=0), interval=True)
    assert (found["mean"] - DATA.truth).std() < 0.1
    assert DATA.truth.between(found.lower, found.upper).mean() > 0.9
    assert fit.aic < gaussian("w + s(x) + s(z)").aic - 100


def test_results_treat_it_as_one_term(fit):
    slice_ = fit.curve("x", 0, [-1.5, 1.5], at={"z": 1})
    assert_allclose(slice_.difference, np.array([-1, 1]) * (np.sin(1.5) + 0.45), atol=0.2)
    assert list(slice_.z) == [1, 1]
    assert fit.anova().p_value["te(x, z)"] < 1e-20
    assert list(fit.table().to_frame().term) == ["w", "te(x, z)"]
    slope = (np.cos(DATA.x) * DATA.z + 0.3).mean()
    assert fit.marginal_effects(DATA)["estimate"]["x"] == pytest.approx(slope, abs=0.06)


def test_units_and_the_order_of_the_inputs_do_not_matter(fit):
    moved = gaussian("w + te(z, x)", DATA.assign(x=1e4 * DATA.x + 7, z=DATA.z / 1e3))
    assert_allclose(moved.fittedvalues, fit.fittedvalues, atol=1e-4)


def test_a_slope_beside_it_is_the_plain_trend():
    plain, both = gaussian("x"), gaussian("x + te(x, z)")
    assert abs(both.params["x"] - plain.params["x"]) < 0.1 * plain.bse["x"]
    assert both.bse["x"] < plain.bse["x"]
    for right in ("x * z + te(x, z)", "s(x) + s(z) + te(x, z)", "te(x, z, w, k=[5, 4, 3])"):
        assert (gaussian(right).fittedvalues - DATA.truth).std() < 0.12


@pytest.mark.parametrize("shape", [np.log, lambda x: x / 100], ids=["logarithm", "line"])
def test_a_long_tail_leaves_the_surface_free_among_the_other_rows(shape):
    marker = 30 * np.exp(2 * DATA.w)
    truth = shape(marker) * (1 + DATA.z / 4)
    found = gaussian("te(marker, z)", DATA.assign(marker=marker, y=truth + DATA.y - DATA.truth))
    assert (found.fittedvalues - truth).std() < 0.1
    assert found.plot_surface().get_xscale() == "asinh"


def test_the_plot_draws_the_surface_and_a_saved_model_no_rows(fit):
    ax = fit.plot_surface()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x", "z")
    filled = ax.collections[0]
    for x, z in [(1.5, 1.5), (-1.5, 1.5), (1.5, -1.5)]:
        (band,) = [i for i, path in enumerate(filled.get_paths()) if path.contains_point((x, z))]
        assert filled.levels[band - 1] == pytest.approx(np.sin(x) * z + 0.3 * x, abs=0.5)
    assert [len(line.get_xdata()) for line in ax.lines] == [800, 1]
    assert [len(line.get_xdata()) for line in reloaded(fit).plot_surface("z", "w").lines] == [1]
    assert [panel.get_xlabel()[0] for panel in fit.plot_effects()] == list("wxzx")


def test_each_class_has_a_surface():
    data = DATA.assign(y=np.digitize(DATA.y + DATA.w, [-0.7, 0.7]))
    classes = semireg.fit("y ~ te(x, z, k=4)", data, "mle", family="multinomial")
    low, high = (classes.plot_surface(part=part).collections[0].zmax for part in (1, 2))
    assert 1 < low < high
    assert len(classes.plot_effects()) == 3


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("te(x)", "two or three different columns"),
        ("te(x, x)", "two or three different columns"),
        ("te(x, z, k=[4])", "one for each column"),
        ("te(x, z, k=2)", "k in te"),
        ("te(x, z, k=100)", "would need 10,000 columns"),
        ("te(x, I(1.0 * (z > 0)))", "at least three distinct values"),
        ("ti(x, z)", "write te"),
    ],
)
def test_mistakes_are_named(right, message):
    with pytest.raises(SemiregError, match=message):
        gaussian(right)


def test_a_plane_on_many_rows_needs_no_weighted_draws(monkeypatch):
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.normal(size=(3000, 2)), columns=["x", "z"])
    data["y"] = 0.5 * data.x - 0.3 * data.z > rng.logistic(size=3000)
    quick = semireg.fit("y ~ te(x, z)", data)
    monkeypatch.setattr(flow_fitting, "_MANY_ROWS", np.inf)
    weighted = semireg.fit("y ~ te(x, z)", data)
    assert "resampled_from" in weighted.diagnostics.keys() - quick.diagnostics.keys()
    found, exact = (fit.predict(data.head(20), which="linear", interval=True) for fit in (quick, weighted))
    errors = (found - exact).abs().div((exact.upper - exact.lower) / 3.92, axis=0)
    assert errors.mean().max() < 0.08  # the Monte Carlo errors of the two alone give 0.05
