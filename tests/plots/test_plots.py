import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.axes import Axes
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score
from statsmodels.duration.survfunc import SurvfuncRight

import semireg
from semireg import SemiregError
from semireg.datasets import simulate_cohort, simulate_lesions

matplotlib.use("Agg")
NAME = r"$\size$"  # drawing fails if this is read as mathematics


@pytest.fixture(autouse=True)
def tidy(monkeypatch):
    monkeypatch.setattr(pyplot, "show", lambda: pytest.fail("show() was called"))
    before = dict(matplotlib.rcParams)
    yield
    pyplot.close("all")
    assert dict(matplotlib.rcParams) == before


@pytest.fixture(scope="module")
def data():
    return simulate_cohort(600, seed=1).rename(columns={"size": NAME})


@pytest.fixture(scope="module")
def fit(data):
    return semireg.fit(f"malignant ~ age + `{NAME}` + sex + years", data, "evidence_ard")


def render(found):
    axes = np.ravel(found)
    assert all(isinstance(ax, Axes) for ax in axes)
    axes[0].figure.draw_without_rendering()
    return found


def curves(ax):
    return [line for line in ax.lines if line.get_gid()]


def test_importing_the_package_is_light():
    heavy = "{'torch', 'matplotlib', 'sklearn', 'arviz', 'joblib'}"
    code = f"import sys, semireg; assert not {heavy} & set(sys.modules), {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_plot_renders_names_as_text_on_new_or_given_axes(fit, data):
    for name, arguments in {
        "forest": [{"age": 10}],
        "posterior": [None, NAME],
        "relevance": [],
        "curve": [NAME],
        "effects": [],
        "contributions": [data[:2].set_axis([NAME, "b"])],
        "uncertainty": [{NAME: data, "few": data[:5]}],
        "novelty": [{NAME: data}],
        "roc": [data, NAME],
        "calibration": [data, "patient", 0.1, NAME],
        "decision": [data, None, NAME],
    }.items():
        plot = getattr(fit, f"plot_{name}")
        count = np.size(render(plot(*arguments)))
        figure, given = pyplot.subplots(1, count)
        assert list(np.ravel(plot(*arguments, ax=given))) == figure.axes
        pyplot.close("all")


@pytest.mark.parametrize(
    ("outcome", "family"), [("grade", "ordinal"), ("thickness", "gaussian"), ("visits", "poisson")]
)
@pytest.mark.filterwarnings("ignore:.*the counts are overdispersed")  # they lack their exposure
def test_other_families(data, outcome, family):
    fit = semireg.fit(f"{outcome} ~ age * sex", data, "mle", family=family)
    for found in (
        fit.plot_forest(),
        fit.plot_posterior(),
        fit.plot_curve("age"),
        fit.plot_contributions(data[:1]),
    ):
        render(found)
    if family != "ordinal":
        render(fit.plot_calibration(data))
    with pytest.raises(SemiregError, match="binary outcome"):
        fit.plot_roc(data)


def test_the_forest_and_the_curve_show_their_tables(fit):
    ax, table = fit.plot_forest({"age": 10}), fit.odds_ratios(per={"age": 10})
    assert_allclose(curves(ax)[0].get_xdata(), table.odds_ratio.dropna())
    assert ax.get_xscale() == "log" and ax.get_yticklabels()[0].get_text() == "age (per 10)"
    assert "{:.2f} ({:.2f} to {:.2f})".format(*table.iloc[0, :3]) in [text.get_text() for text in ax.texts]
    assert_allclose(curves(fit.plot_curve("age", 50))[0].get_ydata(), fit.curve("age", 50).odds_ratio)


def test_the_forest_has_reference_rows_and_counts_and_nothing_is_cut_off(data):
    fit = semireg.fit("malignant ~ C(site, Treatment('leg')) + s(age)", data, "mle")
    ax = render(fit.plot_forest(labels={"site": NAME}))
    labels, cells = ([text.get_text().strip() for text in own] for own in (ax.get_yticklabels(), ax.texts))
    assert labels == [NAME.replace("$", r"\$"), "leg", "arm", "head", "torso", "age"]
    leg = data.malignant[data.site == "leg"]
    assert {f"{leg.sum()} / {len(leg)}", "reference", "curve"} <= set(cells)
    boxes = [text.get_window_extent() for text in [*ax.get_yticklabels(), *ax.texts]]
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert all(box.count_overlaps([*boxes, ax.bbox]) == 1 for box in boxes)


def test_every_panel_has_its_tick_labels(fit, data):
    grids = fit.plot_posterior(), fit.plot_effects(), fit.plot_contributions(data[:2])
    for panel in (panel for grid in (*grids, fit.plot_uncertainty(data)) for panel in render(grid)):
        assert all(
            any(t.get_text() for t in own) for own in (panel.get_xticklabels(), panel.get_yticklabels())
        )


def test_densities_keep_their_width_and_overlay_by_name(fit, data):
    axes = semireg.fit("malignant ~ sex + age", data, "mle").plot_posterior(ax=fit.plot_posterior())
    assert [ax.get_xlabel() for ax in axes] == ["Intercept", "sex[T.male]", "age"]
    first, second = curves(axes[2])
    x, density = first.get_data()
    assert np.sqrt(np.cov(x, aweights=density, ddof=0)) == pytest.approx(fit.bse["age"], 0.015)
    assert first.get_color() != second.get_color() and first.get_linestyle() != second.get_linestyle()


def test_roc_and_decision_curves_have_the_right_values(fit, data):
    other = semireg.cross_validate("malignant ~ sex", data, method="mle")
    ax = other.plot_roc("_sex", fit.plot_roc(data, "all"))
    for line, risk in zip(curves(ax), (fit.predict(data), other.predictions), strict=True):
        assert np.trapezoid(*line.get_data()[::-1]) == pytest.approx(
            roc_auc_score(data.malignant, risk.round(12))
        )
    assert len(ax.get_legend().get_texts()) == 2
    (line,) = curves(fit.plot_decision(data, [0.1, 0.25]))
    treated = fit.predict(data) >= 0.25
    assert line.get_ydata()[1] == pytest.approx((treated * np.where(data.malignant, 1, -1 / 3)).mean())


def test_the_calibration_curve_finds_a_known_distortion_and_its_band_allows_for_groups(data):
    rng, fit = np.random.default_rng(0), semireg.fit("malignant ~ age", data, "mle")
    new = pd.DataFrame({"age": rng.uniform(30, 85, 20_000)})
    new["malignant"] = rng.random(20_000) < fit.predict(new) ** 2
    x, observed = curves(fit.plot_calibration(new))[0].get_data()
    assert_allclose(observed, x**2, atol=0.025)

    def band(rows, **options):
        return fit.plot_calibration(rows, **options).collections[0].get_paths()[0].vertices[:, 1]

    assert_allclose(band(pd.concat([new.reset_index()] * 4), groups="index"), band(new), atol=0.003)


def test_the_survival_table_holds_kaplan_meier_the_mean_prediction_and_those_at_risk(data):
    fit, times = semireg.fit("Surv(years, malignant) ~ age + sex", data, "mle"), [1, 2.5, 4]
    men, found = data[data.sex == "male"], fit.survival_table(data, "sex", times=times).loc["sex = male"]
    peer = SurvfuncRight(men.years, men.malignant)
    assert_allclose(found.observed, peer.surv_prob[np.searchsorted(peer.surv_times, times, "right") - 1])
    assert_allclose(found.predicted, fit.predict(men, times=times, which="survival").mean(), atol=0.003)
    assert found.at_risk.tolist() == [(men.years >= time).sum() for time in times]
    drawn = curves(fit.plot_survival(data, "sex"))[1].get_ydata()
    assert_allclose(drawn, fit.survival_table(data, "sex").predicted["sex = male"])


def test_the_surface_table_holds_contrasts(data):
    fit = semireg.fit("malignant ~ age * years", data, "mle")
    table = fit.surface_table("age", "years")
    point, means = (
        dict(zip(table.index.names, table.index[77], strict=True)),
        dict(data[["age", "years"]].mean()),
    )
    assert_allclose(table.iloc[77], fit.contrast(point, means).iloc[0])


def test_image_plots(fit):
    data = simulate_lesions(90, size=16)
    net = semireg.fit("malignant ~ cnn(image, size=16, epochs=2, members=3)", data, "mle")
    lines = render(net.plot_history()).lines
    assert len(lines) == 6
    assert_allclose(lines[-1].get_ydata(), net.history_table().loc[3, "validation"])
    axes = render(net.plot_saliency(data[["image"]][:3]))
    assert axes.shape == (3, 2) and (axes[2, 0].images[0].get_array() == data.image[2]).all()
    with pytest.raises(SemiregError, match="1 to 24 images"):
        net.plot_saliency(data)
    with pytest.raises(SemiregError, match="has none"):
        fit.plot_history()


def test_performance_plots_quote_their_scores_and_clip_nothing():
    rng = np.random.default_rng(0)
    risk = rng.beta(0.3, 15, 3000)
    y, label = rng.random(3000) < 2 * risk, "a long label " * 9
    scores = semireg.evaluate(y, risk)
    for plot, quoted in (
        (semireg.plot_roc, "AUC {:.3f} (95% CI {:.3f} to {:.3f})".format(*scores.loc["auc"])),
        (
            semireg.plot_calibration,
            "Slope {:.2f} (95% CI {:.2f} to {:.2f})".format(*scores.loc["calibration_slope"]),
        ),
        (semireg.plot_decision, "Treat all"),
    ):
        ax = render(plot(y, risk / 3, label=label, ax=plot(y, risk, label=label)))
        assert quoted in ax.get_legend().get_texts()[0].get_text()
        assert all(
            ax.figure.bbox.contains(*corner) for corner in ax.get_legend().get_window_extent().corners()
        )
        heights = np.concatenate(
            [path.vertices[:, 1] for own in ax.collections for path in own.get_paths()] or [[0]]
        )
        assert ax.get_ylim()[0] <= heights.min() and heights.max() <= ax.get_ylim()[1]
