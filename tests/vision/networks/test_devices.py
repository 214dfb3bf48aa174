"""Precision and memory on any device, and the same on a GPU where there is one."""

import joblib
import numpy as np
import pytest
import torch

import semireg
from semireg import SemiregError
from semireg.datasets import simulate_lesions
from semireg.vision.networks import augment, hardware
from semireg.vision.training import loop, members

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Greedy(torch.nn.Conv2d):
    """Runs out of memory on batches above a limit."""

    def __init__(self, limit):
        super().__init__(3, 4, 3)
        self.limit = limit

    def forward(self, images):
        if len(images) > self.limit:
            raise torch.OutOfMemoryError
        return super().forward(images)


def test_running_out_of_memory_leads_to_smaller_batches_and_then_an_error():
    data, formula = (
        simulate_lesions(60, size=8),
        "malignant ~ age + cnn(image, size=8, epochs=1, backbone=net)",
    )
    net = Greedy(9)
    assert np.isfinite(semireg.fit(formula, data).predict(data)).all()
    net.limit = 2
    with pytest.raises(SemiregError, match="out of memory, even with 4 images a batch"):
        semireg.fit(formula, data)


def test_bfloat16_is_used_only_where_the_processor_has_it(monkeypatch):
    for native, expected in ((True, torch.bfloat16), (False, None)):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda native=native: {"amx_bf16": native})
        assert hardware.low_precision(torch.device("cpu")) is expected


def test_training_works_with_the_loss_scaling_of_older_gpus(monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(loop.torch.amp, "GradScaler", lambda device, enabled: scaler(device))
    data = simulate_lesions(300, size=8)
    fit = semireg.fit("malignant ~ age + cnn(image, size=8, members=3)", data, device="cpu")
    assert np.corrcoef(fit.predict(data.assign(age=55), which="linear"), data.trait)[0, 1] > 0.9


def test_the_callers_float32_precision_changes_nothing_and_is_restored():
    data, formula = simulate_lesions(60, size=8), "malignant ~ age + cnn(image, size=8, epochs=1, members=1)"
    expected = semireg.fit(formula, data).predict(data)
    torch.backends.fp32_precision = "tf32"
    try:
        assert semireg.fit(formula, data).predict(data).equals(expected)
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == "none"


def test_parallel_jobs_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [hardware.spread(torch.device("cuda"), job).index for job in range(3)] == [0, 1, 0]
    assert hardware.spread(torch.device("cuda:1"), 0).index == 1


@pytest.mark.parametrize("shape", [(12, 12, 3), (12, 12, 12, 1)], ids=["pictures", "volumes"])
def test_a_gpu_and_a_processor_make_the_same_random_changes(shape):
    rng = np.random.default_rng(0)
    images = torch.tensor(rng.integers(256, size=(61, *shape), dtype=np.uint8))
    changes = torch.tensor(augment.draw_changes("dihedral", 0.25, 20, 64, 12, rng))
    assert len(changes[..., 0].unique()) == 8
    for change in changes:
        assert torch.equal(augment.by_indexing(images, change), augment.augmented(images, change))


@pytest.fixture
def gpu_without_kernels(monkeypatch):
    ones = torch.ones

    def failing(*shape, device=None, **options):
        if str(device) == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return ones(*shape, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", failing)


def test_an_unusable_gpu_is_passed_over_unless_it_is_named(gpu_without_kernels):
    assert semireg.util.arrays.torch_device(None) == torch.device("cpu")
    with pytest.raises(SemiregError, match="no kernel image"):
        semireg.fit("malignant ~ age", simulate_lesions(60, size=8), device="cuda")


def test_the_device_holds_in_predicting_and_is_not_saved(tmp_path, monkeypatch):
    data, asked = simulate_lesions(60, size=8), []
    fit = semireg.fit("malignant ~ cnn(image, size=8, epochs=1, members=1)", data, device="cpu")
    fit.save(tmp_path / "model")
    monkeypatch.setattr("semireg.terms.cnn.torch_device", lambda d: asked.append(d) or torch.device("cpu"))
    for model in (fit, semireg.load(tmp_path / "model", device="cpu"), semireg.load(tmp_path / "model")):
        model.predict(data)
    assert asked == ["cpu", "cpu", None]
    with pytest.raises(SemiregError, match="device='cuda:99' cannot be used"):
        semireg.load(tmp_path / "model", device="cuda:99")


def test_each_worker_chooses_its_own_device(monkeypatch):
    sent, on_worker = [], members._on_worker
    monkeypatch.setattr(members, "_on_worker", lambda *given: sent.append(given[1]) or on_worker(*given))
    with joblib.parallel_config(backend="threading"):
        semireg.fit(
            "malignant ~ cnn(image, size=8, epochs=1, members=3)", simulate_lesions(60, size=8), n_jobs=2
        )
    assert sent == [None] * 3


@needs_gpu
def test_images_stay_on_the_gpu():
    images = np.random.default_rng(0).integers(256, size=(1500, 8, 8, 3), dtype=np.uint8)
    feed, rows = hardware.Feed(images, torch.device("cuda")), np.array([1400, 3])
    expected, images[:] = images[rows], 0
    np.testing.assert_array_equal(next(feed.batches(rows, 1))[1].cpu(), expected)


@needs_gpu
def test_a_gpu_fit_learns_repeats_and_predicts_the_same_on_a_processor(tmp_path):
    data = simulate_lesions(600, size=64)
    formula = "malignant ~ age + cnn(image, size=64, augment='dihedral')"
    before = torch.cuda.get_rng_state()
    fit, again = (semireg.fit(formula, data, device="cuda") for _ in range(2))
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert fit.params.equals(again.params)
    assert np.corrcoef(fit.predict(data.assign(age=55), which="linear"), data.trait)[0, 1] > 0.9
    fit.save(tmp_path / "model")
    moved = semireg.load(tmp_path / "model", device="cpu")
    np.testing.assert_allclose(moved.predict(data), fit.predict(data), atol=1e-4)


@needs_gpu
def test_a_gpu_learns_from_lists_of_volumes():
    rng = np.random.default_rng(0)
    trait = rng.normal(size=300)
    scans = [list(rng.normal(level, 1, (rng.integers(1, 4), 6, 6, 6))) for level in trait]
    data = {"y": rng.normal(trait), "scans": scans}
    fit = semireg.fit(
        "y ~ cnn(scans, volume=True, size=16, epochs=8)", data, family="gaussian", device="cuda"
    )
    assert np.corrcoef(fit.predict(data), trait)[0, 1] > 0.9
