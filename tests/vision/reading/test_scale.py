"""One shape, type and scale for a column."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scans import learn, read

import semireg
from semireg import SemiregError
from semireg.datasets import simulate_lesions
from semireg.vision.reading import images as reading

PICTURE = np.ascontiguousarray(simulate_lesions(1, size=64).image[0][:40, 12:])
GREY = np.ascontiguousarray(PICTURE[:, :, 1])
TWELVE = np.rint(PICTURE / 255 * 4095).astype(np.uint16)
SIXTEEN = GREY.astype(np.uint16) * 257


def assert_same(images, tolerance=1e-3):
    assert images[0].std() > 10
    assert_allclose(images, np.broadcast_to(images[0], images.shape), atol=tolerance)


@pytest.mark.parametrize(
    ("values", "channels", "dtype"),
    [
        ([PICTURE, PICTURE / 255], 3, np.uint8),
        ([GREY, GREY > 100], 1, np.uint8),
        ([GREY, GREY, PICTURE], 3, np.uint8),
        ([GREY, SIXTEEN], 1, np.float32),
        ([SIXTEEN, PICTURE], 3, np.float32),
        ([GREY / 300], 1, np.float32),
    ],
)
@pytest.mark.parametrize("cached", [False, True])
def test_a_column_is_as_narrow_as_its_images_allow(values, channels, dtype, cached, monkeypatch):
    if cached:
        monkeypatch.setattr(reading, "LARGE_IN_MEMORY_BYTES", 0)
        monkeypatch.setattr(reading, "FEWEST_CACHED", 1)
        read(learn(GREY)[1], values[0], PICTURE, SIXTEEN)  # a prediction leaves narrowed copies there
    images, form = learn(*values)
    assert (images.shape[1:], images.dtype) == ((16, 16, channels), dtype)
    assert_array_equal(read(form, *values)[:], images[:])


def test_steps_finer_than_eight_bits_survive():
    pictures = [np.full((16, 16), level, np.uint16) for level in (0, 30_000, 30_001, 65_535)]
    assert_allclose(learn(*pictures)[0][:, 0, 0, 0] * 257, [0, 30_000, 30_001, 65_535], atol=0.01)


@pytest.mark.parametrize("training", [GREY, GREY / 255.1, SIXTEEN, TWELVE[..., 1], GREY.astype(int)])
def test_eight_bit_and_float_copies_are_the_same_picture(training):
    form = learn(training, training[::-1] * 0)[1]
    assert_same(read(form, training, GREY, GREY / 255, np.dstack([GREY] * 3)).astype(float), tolerance=0.1)


@pytest.mark.parametrize("training", [GREY, GREY / 255.1])
def test_a_deep_picture_of_unknown_depth_is_refused_by_a_model_that_saw_none(training):
    form = learn(training)[1]
    assert_same(read(form, GREY, SIXTEEN, SIXTEEN + 1).astype(float), tolerance=0.1)
    assert_same(read(form, GREY, GREY.astype(int)).astype(float), tolerance=0.1)
    with pytest.raises(SemiregError, match="2 of 2 images"):
        read(form, np.full((8, 8), 4000, np.uint16), np.full((8, 8), 4200, np.uint16))


def test_eight_bits_are_refused_among_physical_units_without_a_window():
    with pytest.raises(SemiregError, match=r"row 1: the image is 8-bit.*window="):
        learn(GREY - 1000.0, GREY)
    assert_same(learn(GREY.astype(float), GREY, window=(-5, 300))[0])


@pytest.mark.parametrize("seed", range(5))
def test_a_value_depends_on_neither_its_pictures_maximum_nor_its_batch(seed):
    rng = np.random.default_rng(seed)
    top = int(2 ** rng.uniform(6, 16))
    form = learn(*rng.integers(top // 2, top, (5, 16, 16), dtype=np.uint16))[1]
    pictures = np.full((6, 16, 16), top * 3 // 4, np.uint16)
    pictures[:, 0, 0] = [0, 255, 256, 4000, 4200, 65535]
    images = read(form, *pictures)
    assert 0 < images[0, 8, 8] < 255
    assert np.ptp(images[:, 8, 8]) == 0
    assert_array_equal(read(form, pictures[3])[0], images[3])


def test_a_window_clips_before_resizing_and_a_stray_image_sets_no_scale():
    hounsfield = GREY * 8.0 - 1000
    metal = np.where(hounsfield > 400, 30_000, hounsfield)
    assert_same(learn(hounsfield, metal, window=(-1000, 400))[0])
    scale = learn(*[hounsfield + shift for shift in range(200)], metal)[1].scale
    assert scale.high < 2000
    assert scale.low % 100 == scale.high % 100 == 0  # so it is no patient's value


def test_deep_colour_is_the_same_in_any_container(tmp_path):
    tifffile.imwrite(
        tmp_path / "planar.tif", np.moveaxis(TWELVE, 2, 0), photometric="rgb", planarconfig="separate"
    )
    tifffile.imwrite(tmp_path / "float.tif", TWELVE.astype(np.float32), photometric="rgb", compression="lzw")
    tifffile.imwrite(tmp_path / "turned.tif", np.rot90(TWELVE), extratags=[(274, "H", 1, 6)])
    (tmp_path / "a.ppm").write_bytes(b"P6 52 40 65535\n" + TWELVE.astype(">u2").tobytes())
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(TWELVE))
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(TWELVE, bitspersample=12))
    with Image.open(tmp_path / "a.png") as image, Image.open(tmp_path / "a.ppm") as other:
        in_memory = Image.open(io.BytesIO((tmp_path / "planar.tif").read_bytes()))
        for _ in range(2):
            assert_same(learn(TWELVE, image, other, in_memory, *tmp_path.iterdir())[0])
            image.load()
        image.paste((255, 255, 255), (0, 0, 52, 40))
        assert learn(image)[0].min() == 255


def test_signed_jpeg_2000(tmp_path):
    signed = TWELVE[..., 1].astype(np.int16) - 2000
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(signed))
    assert_same(learn(signed, tmp_path / "a.jp2")[0])


@pytest.mark.parametrize("picture", [PICTURE, SIXTEEN], ids=["8-bit", "deep"])
@pytest.mark.parametrize("step", [1, -1], ids=["after", "before"])
def test_a_tiffs_thumbnail_is_passed_over(tmp_path, picture, step):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for page, kind in [(picture, 0), (PICTURE[::4, ::4], 1)][::step]:
            file.write(page, subfiletype=kind)
    assert_same(learn(picture, tmp_path / "a.tif")[0])


def test_avif_and_inverted_tiff(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.avif", quality=100, subsampling="4:4:4")
    assert_same(learn(PICTURE, tmp_path / "a.avif")[0].astype(float), tolerance=2)
    tifffile.imwrite(tmp_path / "a.tif", 65535 - SIXTEEN, photometric="miniswhite")
    assert_same(learn(SIXTEEN, tmp_path / "a.tif")[0])


def test_deep_transparency_is_white_and_other_channels_are_refused():
    alpha = np.where(GREY > 120, 65535, 0).astype(np.uint16)
    assert_same(learn(np.where(alpha, SIXTEEN, 65535), np.dstack([SIXTEEN, alpha]))[0])
    with pytest.raises(SemiregError, match="no opacity"):
        learn(np.dstack([TWELVE, TWELVE[..., 0]]))


def test_a_darker_picture_than_any_seen_gets_a_low_risk():
    rng = np.random.default_rng(0)

    def pictures(levels):
        return [rng.normal(level, 100, (8, 8)).clip(0).astype(np.uint16) for level in levels]

    levels = rng.uniform(8000, 50_000, 200)
    data = {"image": pictures(levels), "y": (levels - 29_000) / 4000 > rng.logistic(size=200)}
    fit = semireg.fit("y ~ cnn(image, size=8, members=3)", data)
    new = pictures([100, 3700, 4000, 45_000])
    together = fit.predict({"image": new})
    assert together[:3].max() < 0.05 < 0.9 < together[3]
    assert_allclose([fit.predict({"image": [picture]})[0] for picture in new], together, rtol=1e-4)


@pytest.mark.parametrize("window", ["(400, -1000)", "40", "(1, 2, 3)", "'lung'"])
def test_a_wrong_window_is_named(window):
    with pytest.raises(SemiregError, match=r"window in .* such as \(-1000, 400\)"):
        semireg.fit(f"malignant ~ cnn(image, window={window})", simulate_lesions(20, size=8))
