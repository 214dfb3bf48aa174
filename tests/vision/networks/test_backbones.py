"""The paper's net, timm's, and the caller's own."""

import copy
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchvision
from torch import nn

import semireg
from semireg import SemiregError
from semireg.datasets import simulate_lesions
from semireg.util.records import UserObject
from semireg.vision.networks import backbones, layers
from semireg.vision.networks.committee import Committee
from semireg.vision.networks.ensemble import Architecture, Ensemble
from semireg.vision.reading.form import ImageForm
from semireg.vision.training.muon import Muon, magnitude, orthogonalised, relative
from semireg.vision.training.options import Options
from semireg.vision.training.plan import Plan

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def lesions():
    return simulate_lesions(60, size=32)


@pytest.fixture
def downloads(monkeypatch):
    """Stands in for the model hub: lists what was asked for, and gives random weights."""
    asked, create = [], timm.create_model

    def create_offline(name, pretrained, **options):
        asked.extend([name] * pretrained)
        return create(name, pretrained=False, **options)

    monkeypatch.setattr(timm, "create_model", create_offline)
    return asked


def own_net():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1))


def test_the_papers_net_has_its_419489_parameters_and_fits(lesions):
    net = layers.Network(backbones.encoder("kovylov2021", ImageForm(128)), 128, 1)
    assert sum(weight.numel() for weight in net.parameters()) == 419_489
    fit = semireg.fit(
        "malignant ~ age + cnn(image, backbone='kovylov2021', size=32, epochs=1, members=1)", lesions
    )
    assert fit.predict(lesions.assign(age=55)).std() > 0


@pytest.mark.parametrize("size", [4, 5, 16, 33, 100, 224, 1024])
def test_the_built_in_net_takes_any_size(size):
    assert Plan.of(Options(size)).features <= 128


@pytest.mark.parametrize("options", ["'test_resnet'", "'test_vit', frozen=True"])
def test_a_timm_net_is_fetched_once_and_a_saved_model_needs_no_download(
    lesions, downloads, tmp_path, options
):
    fit = semireg.fit(
        f"malignant ~ age + cnn(image, size=32, epochs=1, members=2, backbone={options})", lesions
    )
    fit.save(tmp_path / "model")
    pd.testing.assert_series_equal(semireg.load(tmp_path / "model").predict(lesions), fit.predict(lesions))
    assert len(downloads) == 1


def test_a_timm_net_gets_its_own_normalisation():
    scale = backbones.encoder("resnet18", ImageForm(32)).standardise
    white = scale(torch.full((1, 2, 2, 3), 255, dtype=torch.uint8))[0, 0, 0]
    np.testing.assert_allclose(
        white, (1 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225], rtol=1e-6
    )


def test_a_failed_download_says_what_to_do(lesions, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(SemiregError, match=r"no route.*HF_HOME.*needs no download"):
        semireg.fit("malignant ~ cnn(image, backbone='resnet18')", lesions)
    with pytest.raises(SemiregError, match=r"Did you mean.*'resnet18'"):
        semireg.fit("malignant ~ cnn(image, backbone='resnet_18')", lesions)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_callers_module_is_left_alone_and_asked_for_on_load(lesions, tmp_path, frozen):
    net = own_net()
    before = copy.deepcopy(net.state_dict())
    fit = semireg.fit(f"malignant ~ age + cnn(image, size=32, epochs=2, backbone=net, {frozen=})", lesions)
    expected = fit.predict(lesions)
    assert net.training
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())
    fit.save(tmp_path / "model")
    with pytest.raises(SemiregError, match="net"):
        semireg.load(tmp_path / "model")
    nn.init.zeros_(net[0].weight)
    pd.testing.assert_series_equal(semireg.load(tmp_path / "model", {"net": net}).predict(lesions), expected)
    with pytest.raises(SemiregError, match="same layers"):
        semireg.load(tmp_path / "model", {"net": nn.Conv2d(3, 2, 1)}).predict(lesions)


def test_frozen_features_are_computed_once_and_carry_the_signal():
    data, net, counts = simulate_lesions(400, size=8), own_net(), []
    net.register_forward_hook(lambda module, _, output: counts.append((len(output), module.training)))
    fit = semireg.fit("trait ~ age + cnn(image, size=8, backbone=net, frozen=True)", data, family="gaussian")
    assert sum(rows for rows, _ in counts) == 400 + 3  # three blank images try the module out
    assert not any(training for _, training in counts)
    assert (
        np.corrcoef(fit.predict(data.assign(age=55), which="linear"), data.trait)[0, 1] > 0.87
    )  # at best 0.89


@pytest.mark.parametrize("side", [8, 7])
def test_the_pooled_convolution_is_a_convolution_and_then_a_mean(side):
    torch.manual_seed(0)
    layer, maps = layers.PooledConvolution(3, 4), torch.randn(2, 3, side, side)
    expected = nn.AvgPool2d(2, ceil_mode=True)(nn.functional.conv2d(maps, layer.weight, padding=1))
    torch.testing.assert_close(layer(maps), expected)


def test_a_module_that_cannot_read_the_images_is_refused(lesions):
    net, function = nn.Linear(5, 1), np.sum  # noqa: F841
    with pytest.raises(SemiregError, match=r"backbone=net must turn a batch of shape \(rows, 3, 32, 32\)"):
        semireg.fit("malignant ~ cnn(image, size=32, backbone=net)", lesions)
    with pytest.raises(SemiregError, match=r"must be a torch\.nn\.Module"):
        semireg.fit("malignant ~ cnn(image, backbone=function)", lesions)


def test_a_file_cannot_name_a_source_or_a_net_that_it_does_not_hold(downloads):
    head = {"weight": np.zeros((4, 1), np.float32), "bias": np.zeros(1, np.float32)}
    ensemble = Ensemble("vit_gigantic_patch14_224", 224, 1, None, (head,))
    with pytest.raises(SemiregError, match="do not fit the network"):
        Committee(ensemble, CPU)
    for name in ("hf-hub:someone/resnet18", "local-dir:folder", "../resnet18"):
        with pytest.raises(SemiregError, match="is not None"):
            Committee(replace(ensemble, backbone=name), CPU)
    with pytest.raises(SemiregError, match="size"):
        replace(ensemble, size=10**6).validate()
    assert not downloads


class Wide(nn.Module):
    """Large enough to count as pretrained, with a layer that starts at zero and one that is never used."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.stem, self.mix = nn.Conv2d(3, 8, 4, stride=4), nn.Conv2d(8, 16, 3, padding=1)
        self.branch, self.unused = nn.Linear(16, 16), nn.Linear(1500, 1500)
        nn.init.zeros_(self.branch.weight)
        for weight in self.parameters():
            weight.data *= scale

    def forward(self, pixels):
        features = self.mix(self.stem(pixels - 0.5).relu()).mean((2, 3))
        return features + self.branch(features)


def test_a_large_net_steps_by_the_size_of_its_weights():
    def plan(scale):
        torch.manual_seed(0)
        return Plan.of(Options(size=8, backbone=UserObject("net", Wide(scale))))

    assert plan(10).recipe(1000).rate == pytest.approx(10 * plan(1).recipe(1000).rate)
    weight = nn.Parameter(0.2 * torch.randn(96, 4, 2, 2))
    before, weight.grad = weight.detach().clone(), torch.randn_like(weight)
    Muon([relative(weight, 0.01, least=0)]).step()
    assert magnitude(weight - before) == pytest.approx(0.01 * 0.2, rel=0.3)


def test_a_large_net_trains_every_layer_that_it_uses():
    torch.manual_seed(0)
    net, data = Wide(), simulate_lesions(300, size=8)
    fit = semireg.fit("malignant ~ cnn(image, size=8, backbone=net, epochs=2, members=1)", data)
    (weights,) = fit._state.model.terms[-1].ensemble.members
    for name, start in net.state_dict().items():
        assert np.allclose(weights[f"body.trunk.{name}"], start, atol=1e-6) == name.startswith("unused")


@pytest.mark.parametrize("shape", [(16, 144), (40, 8)])
def test_a_step_has_the_singular_values_of_four_rounds_of_the_quintic(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -2, shape[1])
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalised(matrix), left * values @ right, atol=1e-3, rtol=0)


def test_the_built_in_net_beside_a_backbone_reads_what_that_cannot(tmp_path):
    net, data = own_net(), simulate_lesions(200, size=32)
    nn.init.zeros_(net[0].weight).requires_grad_(False)
    nn.init.ones_(net[1].bias)  # so that it counts as pretrained
    term = "cnn(image, size=32, backbone=net, members=3, epochs=10, augment='dihedral')"
    fit = semireg.fit(f"trait ~ {term}", data[:150], "mle", family="gaussian")
    ensemble, images = fit._state.model.terms[-1].ensemble, np.stack(data.image[150:])
    readings = Committee(replace(ensemble, ridge=None), CPU).outputs(images)[..., 0]
    assert np.corrcoef(readings.mean(0), data.trait[150:])[0, 1] > 0.7
    # The second member sees each image upside down.
    unturned = Committee(replace(ensemble, ridge=None, turned=False), CPU).outputs(images[:, ::-1])
    np.testing.assert_allclose(unturned[1, :, 0], readings[1], atol=1e-5)
    fit.save(tmp_path / "model")
    assert semireg.load(tmp_path / "model", {"net": net}).predict(data).equals(fit.predict(data))


def test_a_transformer_takes_gentle_steps(downloads):
    recipe = Plan.of(Options(size=32, backbone="vit_tiny_patch16_224")).recipe(1000)
    assert recipe.muon is None
    assert recipe.rate < 1e-4


@pytest.mark.parametrize(
    ("name", "attends"),
    [("cait_xxs24_224", True), ("efficientvit_b0", True), ("test_vit", True), ("test_resnet", False)],
)
def test_a_pretrained_net_of_any_size_is_fine_tuned_by_what_it_computes(downloads, name, attends):
    recipe = Plan.of(Options(size=32, backbone=name)).recipe(5000)
    assert (recipe.epochs, recipe.muon) == (6, None if attends else "relative")


def test_a_callers_net_is_fine_tuned_only_if_it_has_been_trained():
    net = own_net()
    assert not Plan.of(Options(size=8, backbone=UserObject("net", net))).fine_tunes
    nn.init.normal_(net[1].bias)
    assert Plan.of(Options(size=8, backbone=UserObject("net", net))).fine_tunes


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: timm.create_model("test_resnet", num_classes=2), "still has its classifier"),
        (lambda: torchvision.models.shufflenet_v2_x0_5(), "1000 class scores"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2)), "2 class scores"),
        (lambda: timm.create_model("test_vit", num_classes=0, global_pool="", img_size=32), "unpooled"),
        (
            lambda: nn.Sequential(own_net(), torchvision.ops.Permute([0, 2, 3, 1]), nn.Linear(8, 20)),
            "unpooled",
        ),
    ],
)
def test_outputs_that_are_not_features_are_refused(build, message):
    with pytest.raises(SemiregError, match=message):
        Plan.of(Options(size=32, backbone=UserObject("net", build())))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("grey", [False, True])
def test_a_callers_net_gets_the_channels_that_it_takes(lesions, channels, grey):
    net = nn.Conv2d(channels, 8, 4, 4)  # noqa: F841
    data = lesions.assign(image=[image[..., 0] if grey else image for image in lesions.image])
    fit = semireg.fit("malignant ~ cnn(image, size=8, backbone=net, epochs=1, members=1)", data)
    assert np.isfinite(fit.predict(data)).all()


@pytest.mark.parametrize("source", ["{}", "local-dir:{}", "hf-hub:clinic/chest"])
def test_a_net_from_a_folder_or_the_hub_is_needed_only_to_fit(lesions, tmp_path, monkeypatch, source):
    folder, settings = tmp_path / "my net", {"depth": 1, "init_values": 0.1, "in_chans": 1}
    net = timm.create_model("test_vit", **settings)
    timm.models._hub.save_for_hf(net, folder, model_args=settings, safe_serialization=True)
    monkeypatch.setattr(
        timm.models._hub, "hf_hub_download", lambda repo_id, filename, **_: str(folder / filename)
    )
    name = source.format(folder)  # noqa: F841
    fit = semireg.fit("malignant ~ cnn(image, size=32, backbone=name, frozen=True, members=1)", lesions)
    kept = fit._state.model.terms[-1].ensemble.shared
    np.testing.assert_array_equal(
        kept["trunk.blocks.0.mlp.fc1.weight"], net.blocks[0].mlp.fc1.weight.detach()
    )
    fit.save(tmp_path / "model")
    shutil.rmtree(folder)
    pd.testing.assert_series_equal(semireg.load(tmp_path / "model").predict(lesions), fit.predict(lesions))


@pytest.mark.parametrize(
    "arguments", [{"checkpoint_path": "weights"}, {"act_layer": "../a"}, {"depth": 10**9}]
)
def test_a_saved_architecture_can_only_shape_layers(arguments):
    with pytest.raises(SemiregError, match="network settings"):
        Architecture("hf-hub:clinic/chest", "resnet18", arguments).validate()
