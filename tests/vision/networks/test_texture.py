"""The built-in net's fixed first layer."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.ndimage import correlate, gaussian_filter

import semireg
from semireg.vision.networks.texture import Texture


def drawn(size, channels):
    """The layer, with filters for some smooth random images, and those images."""
    noise = np.random.default_rng(0).normal(size=(6, channels, size, size))
    pixels = torch.tensor(gaussian_filter(noise, (0, 0, 1, 1)) + 0.3, dtype=torch.float32)
    layer = Texture(size, channels)
    torch.manual_seed(0)
    layer.draw_filters(layer.patches(pixels))
    return layer, pixels


def test_the_maps_are_roots_of_the_mean_parts_of_standardised_responses():
    layer, pixels = drawn(66, 1)
    filtered = np.array([correlate(image[0], layer.filters[5, 0].numpy()) for image in pixels.numpy()])
    responses = filtered[:, 1:-1, 1:-1] + float(layer.bias[5])
    assert (responses.mean(), responses.std()) == pytest.approx((0, 1), abs=0.1)
    maps = layer(pixels).numpy()
    for place, part in ((5, responses.clip(0)), (37, -responses.clip(None, 0))):
        expected = np.sqrt(part.reshape(6, 16, 4, 16, 4).mean((2, 4)) + 1e-3)
        np.testing.assert_allclose(maps[:, place], expected, atol=1e-3)


@pytest.mark.parametrize("size", [32, 33, 95, 96, 130, 300])
def test_the_stated_shape_is_the_real_one_and_sixteen_bits_change_nothing(size):
    layer, pixels = drawn(size, 3)
    maps = layer(pixels)
    assert maps.shape == (6, layer.width, layer.side, layer.side)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(pixels), maps)


@pytest.mark.parametrize("trait", ["grain", "tone", "radius"])
def test_the_net_reads_fine_grain_under_strong_tone_and_also_tone_and_shape(trait):
    rng, (down, across) = np.random.default_rng(0), np.mgrid[:32, :32] - 15.5
    data = pd.DataFrame(rng.uniform(-1, 1, (300, 3)), columns=["grain", "tone", "radius"])
    grain, tone, radius = data.to_numpy().T[..., None, None]
    disc = np.hypot(down, across) < 9 + 4 * radius
    pixels = 120 + 50 * tone + 40 * disc + (3 + 2 * grain) * rng.normal(size=disc.shape)
    data["image"] = list(pixels.astype(np.uint8))
    term = "cnn(image, size=32, members=1, last_layer='joint')"  # without the second reader
    fit = semireg.fit(f"{trait} ~ {term}", data[:200], "mle", family="gaussian")
    assert np.corrcoef(fit.predict(data[200:]), data[trait][200:])[0, 1] > 0.9
