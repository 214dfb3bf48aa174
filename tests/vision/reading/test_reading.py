"""Pictures brought to 8 bits, with the guesses at depth that models of format 1 still make."""

import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from semireg.datasets import simulate_lesions
from semireg.errors import SemiregError, SemiregWarning
from semireg.vision.reading.form import ImageForm
from semireg.vision.reading.images import read_images

# Off centre and not square, so that every turn and mirror image differs.
PICTURE = np.ascontiguousarray(simulate_lesions(1, size=64).image[0][:40, 12:])
GREY = np.ascontiguousarray(PICTURE[:, :, 1])


def read(*values, size=16, rows=None):
    column = np.empty(len(values), object)
    for position, value in enumerate(values):
        column[position] = value
    return read_images(
        column, ImageForm(size, guesses_depth=True), rows or range(len(values)), progress=False
    )


def gap(first, second, size=16):
    return np.abs(read(first, size=size).astype(int) - read(second, size=size)).max()


def save(path, picture, **options):
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)
    return path


def png(path, width, height, depth, rows):
    """Pillow writes neither 16-bit colour nor a header without pixels."""
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    blocks = [b"IHDR" + header, b"IDAT" + data, b"IEND"]
    body = (struct.pack(">I", len(b) - 4) + b + struct.pack(">I", zlib.crc32(b)) for b in blocks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))
    return path


def test_the_whole_picture_is_stretched_to_a_square():
    expected = np.asarray(Image.fromarray(PICTURE).resize((16, 16), Image.Resampling.BICUBIC))
    images = read(PICTURE, expected, Image.fromarray(PICTURE))
    assert images.dtype == np.uint8
    np.testing.assert_array_equal(images, [expected] * 3)
    assert read().shape == (0, 16, 16, 3)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp", "webp", "ppm", "jp2"])
@pytest.mark.parametrize("picture", [PICTURE, GREY], ids=["colour", "grey"])
def test_lossless_containers_give_the_same_pixels(tmp_path, suffix, picture):
    path = save(tmp_path / f"Läsion 1.{suffix}", picture, lossless=True)
    assert gap(path, picture) == gap(str(path), picture) == 0


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "L"])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_large_jpeg_is_near_its_full_decoding(tmp_path, mode, progressive):
    large = Image.fromarray(PICTURE).resize((517, 403)).convert(mode)
    path = save(tmp_path / "a.jpg", large, quality=95, progressive=progressive)
    assert gap(path, np.asarray(large.convert("RGB"))) <= 4


@pytest.mark.parametrize("mode", ["RGBA", "CMYK", "YCbCr", "RGBX", "RGBa"])
def test_colour_modes(mode):
    assert gap(Image.fromarray(PICTURE).convert("RGBA").convert(mode), PICTURE) <= 3 * (mode == "YCbCr")


def test_palettes_are_looked_up(tmp_path):
    image = Image.fromarray(PICTURE).quantize(32)
    for source in (image, save(tmp_path / "a.png", image), save(tmp_path / "a.gif", image)):
        assert gap(source, image.convert("RGB")) == 0


def test_transparent_parts_become_white(tmp_path):
    alpha = np.full(GREY.shape, 255, np.uint8)
    alpha[:20] = 0
    expected = np.where(alpha, GREY, 255).astype(np.uint8)
    keyed = save(tmp_path / "a.png", np.where(alpha, GREY, 1).astype(np.uint8), transparency=1)
    for source in (np.dstack([GREY, alpha]), np.dstack([GREY] * 3 + [alpha]), keyed):
        assert gap(source, expected) == 0


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x / 255,
        lambda x: (x / 255).astype(np.float16),
        lambda x: x.astype(np.float32),
        lambda x: x + 0.01,
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.uint16),
        lambda x: x.astype(np.uint16) * 257,
        lambda x: (x * 257.0).astype(">u2"),
        lambda x: np.rint(x / 255 * 4095).astype(np.int16),
        lambda x: np.moveaxis(np.atleast_3d(x), 2, 0),
        lambda x: np.atleast_3d(x)[None],
        np.asfortranarray,
        np.ndarray.tolist,
    ],
)
@pytest.mark.parametrize("picture", [PICTURE, GREY], ids=["colour", "grey"])
def test_array_types_and_layouts_give_the_same_pixels(convert, picture):
    assert gap(convert(picture), picture) == 0


def test_dark_and_two_level_pictures_keep_their_tone():
    assert gap((GREY // 20).astype(np.uint16) * 257, GREY // 20) == 0
    for mask in (GREY > 120, Image.fromarray(GREY > 120)):
        assert gap(mask, (GREY > 120) * np.uint8(255)) == 0


@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_files_are_scaled_and_not_clipped(tmp_path, white):
    deep = np.rint(PICTURE / 255 * white).astype(np.uint16)
    for name in ("a.png", "a.tif"):
        assert gap(save(tmp_path / name, deep[:, :, 1]), GREY) == 0
    colour = png(tmp_path / "b.png", 52, 40, 16, [row.astype(">u2").tobytes() for row in deep])
    assert gap(colour, PICTURE) == 0


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compression", [1, 8], ids=["raw", "deflate"])
def test_twelve_bit_colour_in_a_tiff(tmp_path, order, compression):
    data = np.rint(PICTURE / 255 * 4095).astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if compression == 8 else data
    tags = {256: 52, 257: 40, 258: 16, 259: compression, 262: 2, 273: 122, 277: 3, 278: 40, 279: len(data)}
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    (tmp_path / "a.tif").write_bytes(header + entries + bytes(4) + data)
    assert gap(tmp_path / "a.tif", PICTURE) == 0


def test_alpha_has_its_own_scale():
    assert gap(np.dstack([np.rint(PICTURE / 255 * 4095), np.full(GREY.shape, 65535)]), PICTURE) == 0


def test_float_and_inverted_tiffs(tmp_path):
    assert gap(save(tmp_path / "a.tif", (GREY / 255).astype(np.float32)), GREY) == 0
    inverted = save(tmp_path / "b.tif", (255 - GREY).astype(np.uint16) * 257, tiffinfo={262: 0})
    assert gap(inverted, GREY) <= 1


def test_mixed_inferred_scales_are_reported():
    with pytest.warns(SemiregWarning, match="4095 in rows b; 65535 in rows a"):
        read(GREY.astype(np.uint16) * 257, GREY.astype(np.uint16) * 15, rows=["a", "b"])


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_gives_the_upright_picture(tmp_path, suffix, orientation):
    turned = PICTURE.transpose(1, 0, 2) if orientation > 4 else PICTURE
    axes = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}[orientation]
    exif = Image.Exif()
    exif[274] = orientation
    path = save(tmp_path / f"a.{suffix}", np.flip(turned, axes), exif=exif, lossless=True, quality=100)
    with Image.open(path) as image:
        for source in (path, image, image):
            assert gap(source, PICTURE, size=8) <= 5 * (suffix == "jpg")


def test_the_callers_images_are_untouched(tmp_path):
    array = PICTURE / 255
    with Image.open(save(tmp_path / "a.jpg", PICTURE)) as image:
        images = read(*[image, array] * 20, size=8)
        assert (image.size, image.mode) == ((52, 40), "RGB")
    np.testing.assert_array_equal(array, PICTURE / 255)
    np.testing.assert_array_equal(images[:2], images[-2:])
    square = PICTURE[:16, :16]
    assert not np.shares_memory(read(square), square)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.where(GREY > 100, 0.5, np.nan), "NaN or infinite"),
        (GREY / 127.5 - 1, "undo any normalisation"),
        (GREY / 150, "lie from 0 to 1"),
        (GREY.astype(int) * 1000, "lie from 0 to 1"),
        (GREY.astype(np.int16) - 1024, "pixels from -"),
        (GREY.ravel(), r"has shape \(2080,\)"),
        (np.zeros((8, 8, 8)), "1 to 4 channels"),
        (np.zeros((0, 8)), "no pixels"),
        (np.zeros((8, 8, 4), np.uint8), "wholly transparent"),
        (np.full((8, 8), "a"), "not of numbers"),
        (np.ma.masked_less(GREY, 100), "masked"),
        (np.broadcast_to(0.5, (100_000, 100_000)), "over the limit of 80,000,000 pixels"),
        (np.float64(3), "not a path, an array or a PIL image"),
        ("", "is a folder"),
    ],
)
def test_what_is_not_a_picture_is_refused(value, message):
    with pytest.raises(SemiregError, match=f"row 1: .*{message}"):
        read(PICTURE, value)


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_the_pixel_limit_is_read_from_the_header(tmp_path, side):
    with pytest.raises(SemiregError, match="over the limit of 80,000,000 pixels"):
        read(png(tmp_path / "a.png", side, side, 8, []))


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_several_frames_are_refused(tmp_path, suffix):
    path = save(tmp_path / f"a.{suffix}", GREY, save_all=True, append_images=[Image.fromarray(255 - GREY)])
    with pytest.raises(SemiregError, match="several frames"):
        read(path)


def test_a_cameras_preview_frame_is_ignored(tmp_path):
    path = save(tmp_path / "a.mpo", PICTURE, save_all=True, append_images=[Image.new("RGB", (8, 8))])
    assert gap(path, save(tmp_path / "a.jpg", PICTURE)) == 0


def test_one_error_lists_every_bad_row(tmp_path):
    good = save(tmp_path / "good.jpg", PICTURE)
    (tmp_path / "cut.jpg").write_bytes(good.read_bytes()[:-200])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "page.jpg").write_text("<html>")
    bad = [tmp_path / name for name in ("cut.jpg", "empty.jpg", "page.jpg")]
    with pytest.raises(SemiregError) as caught:
        read(good, *bad, "absent.jpg", good, rows=list("abcdef"))
    for part in (
        "4 of 6 images",
        f"row b: '{bad[0]}' cannot be decoded (image file is truncated",
        f"row c: '{bad[1]}' is an empty file",
        f"row d: '{bad[2]}' is damaged",
        "row e: 'absent.jpg' does not exist",
        "working folder",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "gif", "webp", "ppm"])
@pytest.mark.parametrize("lenient", [False, True])
def test_truncation_is_an_error_whatever_pillow_was_told(tmp_path, monkeypatch, suffix, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    path = save(tmp_path / f"a.{suffix}", PICTURE)
    read(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5])
    with pytest.raises(SemiregError, match="row 0"):
        read(path)


def test_reading_needs_no_torch_and_no_main_guard(tmp_path):
    path = save(tmp_path / "a.png", PICTURE)
    script = tmp_path / "script.py"
    script.write_text(
        "import multiprocessing, sys, numpy\n"
        "multiprocessing.set_start_method('spawn')\n"
        "from semireg.vision.reading.images import ImageForm, read_images\n"
        "read_images(numpy.array(sys.argv[1:], object), ImageForm(8), [0], False)\n"
        "assert 'torch' not in sys.modules\n"
    )
    subprocess.run([sys.executable, script, path], check=True)
