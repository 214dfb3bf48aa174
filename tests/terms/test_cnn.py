"""cnn() as users meet it: learning, options, state and mistakes."""

import pickle
import random
import subprocess
import sys
from contextlib import nullcontext

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import semireg
from semireg import SemiregError
from semireg.datasets import simulate_lesions
from semireg.vision.networks.augment import augmented, draw_changes, view
from semireg.vision.training import loop
from semireg.vision.training.members import assign_folds

QUICK = "cnn(image, size=8, epochs=3, members=3)"


@pytest.fixture(scope="module")
def lesions():
    return simulate_lesions(150, size=8)


@pytest.fixture(scope="module")
def quick(lesions):
    return semireg.fit(f"malignant ~ age + {QUICK}", lesions)


def term_of(fit):
    return fit._state.model.terms[-1]


def arrows(n, seed, size):
    """Arrows that point left or right, which any flip or turn would confuse."""
    rng = np.random.default_rng(seed)
    right = rng.random(n) < 0.5
    images = rng.integers(0, 60, (n, size, size, 3), dtype=np.uint8)
    for image, points_right in zip(images, right, strict=True):
        row, tip = rng.integers(4, size - 4), rng.integers(9, size - 1)
        image[row, tip - 8 : tip + 1] = 255
        for step in (1, 2, 3):
            image[[row - step, row + step], tip - step] = 255
        image[:] = image if points_right else image[:, ::-1]
    return pd.DataFrame({"image": list(images), "right": right})


@pytest.mark.parametrize(("size", "options"), [(16, ""), (40, ", members=3, epochs=8")])
def test_the_default_augmentation_keeps_an_arrows_direction(size, options):
    data = arrows(300, 0, size)
    data.loc[:9, "right"] ^= True  # a few wrong labels, so that the image does not separate the classes
    fit = semireg.fit(f"right ~ cnn(image, size={size}{options})", data)
    new = arrows(200, 1, size)
    assert ((fit.predict(new) > 0.5) == new.right).mean() > 0.97


def test_the_default_reads_a_trait_and_predicts_new_rows():
    fit = semireg.fit("malignant ~ age + cnn(image, size=16)", simulate_lesions(500, size=16))
    new = simulate_lesions(2000, seed=1, size=16)
    ideal = roc_auc_score(new.malignant, 0.04 * new.age + 1.5 * new.trait)
    assert roc_auc_score(new.malignant, fit.predict(new)) > ideal - 0.02
    assert "held-out" in fit.summary().as_text()


@pytest.mark.parametrize("family", ["gaussian", "poisson", "negbinomial", "ordinal"])
def test_every_family_learns_from_the_image_beside_an_offset(family):
    data, rng = simulate_lesions(400, size=8), np.random.default_rng(0)
    data["known"] = rng.normal(0, 0.5, 400)
    eta = 1.3 * data.trait + 0.02 * (data.age - 55) + data.known
    unit = 1e4 if family == "gaussian" else 1
    data["y"] = {
        "gaussian": 1e9 + unit * (eta + rng.normal(0, 0.5, 400)),
        "poisson": rng.poisson(np.exp(1 + eta)),
        "negbinomial": rng.negative_binomial(5, 5 / (5 + np.exp(1 + eta))),
        "ordinal": np.digitize(eta + rng.logistic(size=400), [-1, 0, 1]),
    }[family]
    data["known"] *= unit
    # What the nets miss of the trait spreads large counts more than a Poisson allows.
    with (
        pytest.warns(semireg.SemiregWarning, match="overdispersed") if family == "poisson" else nullcontext()
    ):
        fit = semireg.fit("y ~ age + offset(known) + cnn(image, size=8, members=3)", data, family=family)
    effect = fit.predict(data.assign(age=55, known=0), which="linear") / unit
    assert np.corrcoef(effect, data.trait)[0, 1] > 0.9
    ideal = semireg.fit("y ~ age + offset(known) + trait", data, family=family).params["trait"] / unit
    assert np.polyfit(data.trait, effect, 1)[0] == pytest.approx(ideal, rel=0.25)
    assert abs(fit.params["age"] - 0.02 * unit) < 3 * fit.bse["age"]


def test_two_image_terms_each_add_their_trait():
    first, second = simulate_lesions(400, size=8), simulate_lesions(400, seed=1, size=8)
    risk = expit(1.5 * first.trait - 1.5 * second.trait)
    data = first.assign(other=second.image, y=np.random.default_rng(2).random(400) < risk)
    fit = semireg.fit("y ~ s(age) + cnn(image, size=8, members=3) + cnn(other, size=8, members=3)", data)
    assert np.corrcoef(fit.predict(data), risk)[0, 1] > 0.9


def test_many_covariates_keep_the_last_layer_small(lesions):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(150, 30))).add_prefix("x").assign(image=lesions.image)
    fit = semireg.fit(f"y ~ . + {QUICK}", data.assign(y=lesions.trait), "mle", family="gaussian")
    assert term_of(fit).blocks[0].size == 25
    assert np.isfinite(fit.predict(data)).all()


@pytest.mark.parametrize("rows", [12, 33, 65])
def test_small_studies_use_every_row(lesions, rows, monkeypatch):
    seen, update = set(), loop._Run._update
    monkeypatch.setattr(
        loop._Run, "_update", lambda run, part, *rest: seen.update(part.tolist()) or update(run, part, *rest)
    )
    fit = semireg.fit("malignant ~ cnn(image, size=8, epochs=1)", lesions[:rows], device="cpu")
    assert fit.nobs == rows
    assert seen == set(range(rows))


def test_identical_images_add_nothing(lesions):
    data = lesions.assign(image=[np.zeros((8, 8, 3), np.uint8)] * len(lesions))
    fit, plain = (semireg.fit(f"malignant ~ age{term}", data) for term in (f" + {QUICK}", ""))
    assert fit.params["age"] == pytest.approx(plain.params["age"], abs=0.2 * plain.bse["age"])


def test_folds_keep_groups_whole_and_balance_the_outcome():
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.arange(600) % 200)
    y = (groups < 20).astype(float)
    fold = assign_folds(y, groups, 5, rng)
    assert (pd.Series(fold).groupby(groups).nunique() == 1).all()
    assert np.bincount(fold, y).tolist() == [12] * 5


def test_augmentation_only_moves_pixels():
    images = torch.arange(20 * 16 * 16 * 3).reshape(20, 16, 16, 3)
    changed = augmented(
        images, torch.tensor(draw_changes("dihedral", 1 / 16, 1, 20, 16, np.random.default_rng(0))[0])
    )
    assert not torch.equal(changed, images)
    assert torch.equal(changed.flatten(1).sort().values, images.flatten(1))
    assert len({view(images, number).numpy().tobytes() for number in range(8)}) == 8


def test_a_row_predicts_the_same_alone_saved_and_pickled(quick, lesions, tmp_path):
    together = quick.predict(lesions, interval=True)
    np.testing.assert_allclose(quick.predict(lesions[7:8], interval=True), together[7:8], atol=1e-6)
    quick.save(tmp_path / "model")
    for copy in (semireg.load(tmp_path / "model"), pickle.loads(pickle.dumps(quick))):
        pd.testing.assert_frame_equal(copy.predict(lesions, interval=True), together)
    assert quick.predict(lesions[:0]).empty


@pytest.mark.parametrize("last_layer", ["held_out", "joint", "fixed"])
def test_prediction_intervals_include_the_members_disagreement(lesions, last_layer, monkeypatch):
    fit = semireg.fit(f"malignant ~ age + cnn(image, size=8, members=2, epochs=8, {last_layer=})", lesions)
    assert term_of(fit).history["validation"].shape == (2, 8)
    assert ("can miss" in " ".join(fit.summary().as_text().split())) == (last_layer != "held_out")
    apart = fit.predict(lesions, interval=True, which="linear")
    committee = term_of(fit)._committee
    outputs = committee.outputs
    monkeypatch.setattr(committee, "outputs", lambda images: outputs(images).mean(0, keepdims=True))
    agreed = fit.predict(lesions, interval=True, which="linear")
    np.testing.assert_allclose(apart["mean"], agreed["mean"], atol=1e-9)
    assert (apart.upper - apart.lower).mean() > 1.02 * (agreed.upper - agreed.lower).mean()


def test_saliency_finds_the_pixels_that_matter():
    rng = np.random.default_rng(0)
    images = rng.integers(0, 120, (400, 16, 16, 3), dtype=np.uint8)
    y = rng.normal(size=400)
    images[:, 1:6, 10:15] = (128 + 40 * y).clip(0, 255)[:, None, None, None]
    fit = semireg.fit(
        "y ~ cnn(image, size=16, members=3)", {"y": y, "image": list(images)}, family="gaussian"
    )
    table = semireg.data.schema.read_new(fit._state.model.variables, {"image": list(images[:9])})
    shown = term_of(fit).read(table)
    maps = term_of(fit).saliency(shown, fit._state.posterior.mean[1:-1])
    np.testing.assert_array_equal(shown, images[:9])
    assert maps.max() == 1
    assert maps[:, 1:6, 10:15].mean() > 2 * maps[:, 10:15, 1:6].mean()


def test_the_seed_decides_the_fit_and_global_state_is_left_alone(quick, lesions):
    def state():
        numpy_state = np.random.get_state()[1].tobytes()  # noqa: NPY002
        settings = torch.get_num_threads(), torch.get_default_dtype(), torch.backends.cudnn.deterministic
        return random.getstate(), numpy_state, torch.get_rng_state().tolist(), settings

    torch.rand(1)
    before = state()
    again, other = (semireg.fit(f"malignant ~ age + {QUICK}", lesions, seed=seed) for seed in (0, 1))
    assert again.predict(lesions).equals(quick.predict(lesions))
    assert not other.params.equals(quick.params)
    assert state() == before


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_torch_modes_change_nothing(quick, lesions, context):
    torch.set_default_dtype(torch.float64)
    try:
        with context():
            found = semireg.fit(f"malignant ~ age + {QUICK}", lesions).predict(lesions)
    finally:
        torch.set_default_dtype(torch.float32)
    assert np.corrcoef(found, quick.predict(lesions))[0, 1] > 0.8


def test_ctrl_c_stops_training_and_restores_the_random_state(lesions, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(loop._Run, "judge", interrupt)
    before = torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        semireg.fit(f"malignant ~ {QUICK}", lesions)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_dask_cluster_agrees_with_the_serial_fit(quick, lesions):
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None)
    with cluster, distributed.Client(cluster) as client, joblib.parallel_config(backend="dask"):
        spread = semireg.fit(f"malignant ~ age + {QUICK}", lesions)
        assert any(client.run(lambda: "semireg.vision.training" in sys.modules).values())
    np.testing.assert_allclose(spread.params, quick.params, rtol=1e-3)
    np.testing.assert_allclose(spread.predict(lesions), quick.predict(lesions), atol=1e-3)


def test_threads_do_not_share_random_draws(quick, lesions):
    with joblib.parallel_config(backend="threading"):
        spread = semireg.fit(f"malignant ~ age + {QUICK}", lesions, n_jobs=3)
    np.testing.assert_allclose(spread.params, quick.params, rtol=1e-3)


def test_a_script_needs_no_main_guard(quick, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import multiprocessing, sys, semireg\n"
        "assert 'torch' not in sys.modules\n"
        "multiprocessing.set_start_method('spawn')\n"
        "data = semireg.datasets.simulate_lesions(150, size=8)\n"
        f"print(semireg.fit('malignant ~ age + {QUICK}', data, n_jobs=2).params['age'])\n"
    )
    printed = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert float(printed) == pytest.approx(quick.params["age"], rel=1e-3)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("cnn(image, size=2)", "size in cnn.* from 4 to 1,024"),
        ("cnn(image, members=0)", "members in cnn"),
        ("cnn(image, epochs=2.5)", "epochs in cnn"),
        ("cnn(image, augment='dihedal')", "Did you mean 'dihedral'"),
        ("cnn(image, last_layer='m4a')", "held_out, joint, fixed"),
        ("cnn(image, epoch=3)", "Did you mean 'epochs'"),
        ("cnn(image, frozen=True)", "needs a pretrained net"),
        ("cnn(image, backbone='kovylov2021', size=16)", "at least 32"),
        ("cnn(image, backbone=3)", "is not None"),
        ("cnn(image, age)", "one column"),
    ],
)
def test_mistakes_are_named_before_training(lesions, term, message, monkeypatch):
    monkeypatch.delattr(loop, "_Run")
    with pytest.raises(SemiregError, match=message):
        semireg.fit(f"malignant ~ {term}", lesions)


def test_two_groups_are_too_few_to_hold_one_out(lesions):
    with pytest.raises(SemiregError, match="at least 3 groups"):
        semireg.fit(f"malignant ~ {QUICK}", lesions, groups="sex")
