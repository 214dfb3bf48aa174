"""The allowance for unread confounding, as users meet it: in effects, predictions and sensitivity()."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import expit

import semireg
from semireg import SemiregError, SemiregWarning
from semireg.datasets import simulate_lesions
from semireg.vision.adjustment import last_layer, unread_share

TERM = "cnn(image, size=8, members=3, epochs=4)"


def study(rows, seed):
    """The image shows three quarters of the trait's variance, and the exposure has no effect."""
    rng = np.random.default_rng(seed)
    shown, hidden, x, error = rng.normal(size=(4, rows))
    trait, pixels = 0.87 * shown + 0.5 * hidden, rng.normal(128, 10, (rows, 8, 8, 3))
    pixels[:, 2:6, 2:6] += 30 * shown[:, None, None, None]
    data = pd.DataFrame({"image": list(pixels.clip(0, 255).astype(np.uint8)), "x": 0.5 * trait + 0.87 * x})
    event = rng.random(rows) < expit(2 * trait)
    return data.assign(y=2 * trait + 0.5 * error, event=event, centre=np.arange(rows) % 40)


def fitted(formula, unread, method="mle", **options):
    """With the unread share set, and the same readings whatever it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unread_share, "unread_share", lambda *_: unread)
        options.setdefault("family", "gaussian")
        return semireg.fit(f"{formula} + {TERM}", study(600, 0), method, **options)


@pytest.fixture(scope="module")
def plain():
    return fitted("y ~ x", 0.0)


@pytest.fixture(scope="module")
def allowed():
    return fitted("y ~ x", 0.4)


@pytest.fixture(scope="module")
def without():
    return np.polyfit(study(600, 0).x, study(600, 0).y, 1)[0]


def test_the_estimate_moves_on_by_a_share_of_what_the_image_removed(plain, allowed, without):
    removed = without - plain.params["x"]
    assert plain.params["x"] > 4 * plain.bse["x"]
    assert allowed.params["x"] == pytest.approx(plain.params["x"] - 0.4 * removed)
    assert allowed.bse["x"] == pytest.approx(np.hypot(plain.bse["x"], 0.65 * 0.4 * removed))
    assert allowed.draws()["x"].std() == pytest.approx(allowed.bse["x"], rel=0.03)
    assert allowed.conf_int().loc["x"].prod() < 0


def test_the_summary_gives_the_coefficient_without_the_image_with_it_and_the_allowance(
    plain, allowed, without
):
    table = allowed.summary().tables[-2].data
    assert table[0][1:4] == ["without image", "with image", "allowance"]
    expected = [without, plain.params["x"], allowed.params["x"] - plain.params["x"]]
    assert [float(cell) for cell in table[1][1:4]] == pytest.approx(expected, abs=1e-4)


def test_predictions_do_not_move_and_their_parts_still_add_up(plain, allowed):
    new = study(300, 1)
    np.testing.assert_allclose(allowed.predict(new), plain.predict(new), atol=1e-9)
    np.testing.assert_allclose(allowed.fittedvalues, plain.fittedvalues, atol=1e-9)
    parts = allowed.effects(new).xs("mean", axis=1, level=1)
    np.testing.assert_allclose(parts.sum(axis=1), allowed.predict(new), atol=1e-9)
    assert np.polyfit(new.x, parts["x"], 1)[0] == pytest.approx(allowed.params["x"])


def test_marginal_effects_and_curves_carry_the_allowance(allowed):
    expected = [allowed.params["x"], *allowed.conf_int().loc["x"]]
    marginal = allowed.marginal_effects(study(100, 1)).loc["x", ["estimate", "lower", "upper"]]
    assert list(marginal) == pytest.approx(expected, rel=1e-4)
    assert list(allowed.curve("x", reference=0, values=[1]).iloc[0]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("formula", "method", "options"),
    [
        ("y ~ s(x)", "tmvi", {}),
        ("y ~ mlp(x, hidden=2)", "gauss_vi", {}),
        ("y ~ x + (1 | centre)", "evidence_ard", {}),
        ("event ~ x", "mle", {"family": "bernoulli", "groups": "centre"}),
    ],
)
def test_other_terms_methods_and_families_get_it(formula, method, options):
    fits = [fitted(formula, unread, method, **options) for unread in (0.0, 0.4)]
    curves = [fit.curve("x", reference=-1, values=[1]).iloc[0].to_numpy() for fit in fits]
    (_, lower, upper), (_, new_lower, new_upper) = np.log(curves) if "family" in options else curves
    assert lower > 0
    assert new_lower < 0 < new_upper
    assert new_upper - new_lower > 1.1 * (upper - lower)
    np.testing.assert_allclose(*(fit.predict(study(50, 1)) for fit in fits), atol=0.01)


def test_sensitivity_runs_from_the_fit_without_allowance_through_the_tipping_point(plain, allowed, without):
    table = allowed.sensitivity("x")
    assert (table.index.name, list(table)) == ("unread", ["difference", "lower", "upper"])
    assert list(table.loc[0]) == pytest.approx([plain.params["x"], *plain.conf_int().loc["x"]])
    assert table.loc[0.4, "difference"] == pytest.approx(allowed.params["x"])
    assert table.loc[1, "difference"] == pytest.approx(2 * plain.params["x"] - without)
    assert np.interp(table.attrs["tipping_point"], table.index, table.lower) == pytest.approx(0, abs=1e-9)
    np.testing.assert_allclose(allowed.sensitivity("x", per={"x": -10}), -10 * table.iloc[:, [0, 2, 1]])
    np.testing.assert_allclose(allowed.sensitivity("x", per=10), 10 * table)
    np.testing.assert_allclose(allowed.plot_sensitivity("x").lines[0].get_ydata(), table.difference)


def test_sensitivity_says_what_it_needs(allowed):
    with pytest.raises(SemiregError, match="Choose from: x"):
        allowed.sensitivity("Intercept")
    with pytest.raises(SemiregError, match=r"needs a cnn\(\) term"):
        semireg.fit("event ~ x", study(100, 0)).sensitivity("x")


def test_the_allowance_survives_saving(allowed, tmp_path):
    allowed.save(tmp_path / "model")
    loaded, new = semireg.load(tmp_path / "model"), study(20, 1)
    assert loaded.predict(new, interval=True).equals(allowed.predict(new, interval=True))
    assert loaded.sensitivity("x").equals(allowed.sensitivity("x"))


def test_readers_that_agree_leave_little_unread():
    rng = np.random.default_rng(0)
    trait, errors = rng.normal(size=(50_000, 1)), rng.normal(size=(2, 50_000, 3))
    readings = trait + errors * [0.1, 0.2, 0]
    readings[0, :, 2] = 0
    differ = unread_share.disagreement(*readings)
    assert differ == pytest.approx([0.01 / 1.01, 0.04 / 1.04, 1], rel=0.05)
    assert unread_share.unread_share(0.045, np.array([0.2, 0.02]), 3000) == pytest.approx(0.24)
    assert unread_share.unread_share(0.3, np.array([0.045, 0.02]), 3000) == pytest.approx(0.24)
    assert unread_share.unread_share(0.01, np.array([0.04]), 500) == 0
    assert unread_share.unread_share(0.5, np.array([0.5]), 500) == pytest.approx(0.32)


def test_a_predicted_covariate_leaves_nothing_to_the_leading_components(monkeypatch):
    seen, held_out = {}, last_layer.held_out

    def watched(members, second, task, *others):
        layer = held_out(members, second, task, *others)
        seen.update(components=second.components, left=task.targets[:, 0] - layer.columns[:, 1])
        return layer

    monkeypatch.setattr(last_layer, "held_out", watched)
    fitted("y ~ x", 0.0)
    products = seen["left"] @ seen["components"] / 600
    assert np.abs(products[:50]).max() < 1e-6 < np.abs(products[50:]).mean()


def test_a_faint_trait_is_said_not_to_be_learnt():
    data = simulate_lesions(500, size=16, correlation=0.6, trait_effect=1, difficulty=1)
    with pytest.warns(SemiregWarning, match="too little was learnt") as caught:
        fit = semireg.fit("malignant ~ age + cnn(image, size=16)", data)
    assert caught[0].message.code == "image_learnt_too_little"
    assert "too little was learnt" in fit.summary().as_text()


def test_on_dermoscopy_the_allowance_brings_a_null_exposure_back(shared_data):
    table, rng = pd.read_csv(shared_data / "ham10000" / "traits.csv")[:1000], np.random.default_rng(0)
    images = [Image.open(shared_data / "ham10000" / path).resize((32, 32)) for path in table.image]
    x, y = rng.random((2, 1000)) < expit([table.resnet18 / table.resnet18.std(), table.resnet18 - 1.5])
    data = table.assign(image=images, x=x.astype(int), y=y)
    fit, oracle = (semireg.fit(f"y ~ x + {term}", data) for term in ("cnn(image, size=32)", "resnet18"))
    ratios = fit.sensitivity("x")["odds_ratio"]
    assert np.log(ratios[0]) - oracle.params["x"] > 1.5 * oracle.bse["x"]
    assert abs(fit.params["x"] - oracle.params["x"]) < fit.bse["x"] < 1.6 * oracle.bse["x"]


@pytest.mark.parametrize(
    ("left", "family"),
    [
        ("Surv(time, died) ~ x", "survival"),
        ("Surv(time, died) ~ x + strata(half)", "survival"),
        ("count ~ x", "negbinomial"),
    ],
)
def test_what_was_removed_does_not_depend_on_who_lived_long_or_had_high_counts(left, family, monkeypatch):
    monkeypatch.setattr(unread_share, "unread_share", lambda *_: 0.4)
    data, rng = study(500, 0), np.random.default_rng(1)
    data = data.assign(
        time=rng.exponential(np.exp(-data.y)),
        died=rng.random(500) < 0.8,
        count=rng.poisson(np.exp(data.y / 2) * rng.gamma(2, 1, 500)),
        half=data.x + rng.normal(size=500) > 0,
    )
    fit = semireg.fit(f"{left} + {TERM}", data, "mle", family=family)
    table = np.log(fit.sensitivity("x").iloc[:, 0])
    read = fit.predict(which="linear") - table[0] * data.x  # the image's held-out effect
    columns = [data.x, np.ones(500), *([data.half] if "strata" in left else [])]
    slope = np.linalg.lstsq(np.column_stack(columns), read)[0][0]
    assert table[0] - table[1] == pytest.approx(slope, rel=0.01)
