"""Precision and memory on any device, and the same on a GPU where there is one."""

import numpy as np
import pytest
import torch

import semireg
from semireg import SemiregError
from semireg.datasets import simulate_lesions
from semireg.vision.networks import hardware
from semireg.vision.training import loop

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


@needs_gpu
def test_images_stay_on_the_gpu():
    images = np.random.default_rng(0).integers(256, size=(1500, 8, 8, 3), dtype=np.uint8)
    feed, rows = hardware.feeder(images, torch.device("cuda")), np.array([1400, 3])
    expected, images[:] = images[rows], 0
    np.testing.assert_array_equal(feed(rows).cpu(), expected)


@needs_gpu
def test_a_gpu_fit_learns_repeats_and_predicts_the_same_on_a_processor(tmp_path, monkeypatch):
    data, formula = (
        simulate_lesions(600, size=64),
        "malignant ~ age + cnn(image, size=64, augment='dihedral')",
    )
    before = torch.cuda.get_rng_state()
    fit, again = (semireg.fit(formula, data, device="cuda") for _ in range(2))
    assert torch.equal(torch.cuda.get_rng_state(), before)
    np.testing.assert_allclose(fit.params, again.params)
    assert np.corrcoef(fit.predict(data.assign(age=55), which="linear"), data.trait)[0, 1] > 0.9
    on_gpu = fit.predict(data)
    fit.save(tmp_path / "model")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    np.testing.assert_allclose(semireg.load(tmp_path / "model").predict(data), on_gpu, atol=1e-4)
