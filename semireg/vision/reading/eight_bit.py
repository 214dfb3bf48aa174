"""Bring a picture to an 8-bit square, for a column of 8-bit pictures."""

import numpy as np
from PIL import Image

from semireg.errors import SemiregError
from semireg.util.arrays import Array
from semireg.vision.reading.form import ImageForm
from semireg.vision.reading.readers.base import Picture
from semireg.vision.reading.scale import DARKEST_WHITE, SURELY_16_BIT, WHITE

ROUNDING = 1e-3
_OFF_LEVEL = 0.07  # how far from a whole level float16 can leave a share of 255


def is_eight_bit(pixels: Image.Image | Array) -> bool:
    """By type, or as 8-bit levels that were divided by 255."""
    if isinstance(pixels, Image.Image) or pixels.dtype in (np.uint8, bool):
        return True
    if pixels.dtype.kind != "f" or not 0 <= pixels.min() <= pixels.max() <= 1:
        return False
    levels = np.multiply(pixels, WHITE, dtype=np.float32)
    return bool(np.abs(levels - np.rint(levels)).max() < (_OFF_LEVEL if pixels.itemsize == 2 else ROUNDING))


def square(picture: Picture, form: ImageForm) -> tuple[Array, int]:
    """uint8 of the form's shape, and the bit depth if it had to be inferred, else 0."""
    image, depth = picture.pixels, 0
    if not isinstance(image, Image.Image):
        pixels, depth = _eight_bit(image, picture.white, form.guesses_depth)
        image = as_image(pixels)
    image = opaque(image).resize((form.size, form.size), Image.Resampling.BICUBIC)
    mode = "L" if form.channels == 1 else "RGB"
    pixels = np.asarray(image if image.mode == mode else image.convert(mode)).reshape(form.shape)
    return WHITE - pixels if picture.inverted else pixels, depth


def as_image(pixels: Array) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def opaque(image: Image.Image) -> Image.Image:
    """Grey or RGB, laid over white."""
    if not image.has_transparency_data:
        return image if image.mode in ("L", "RGB") else image.convert("RGB")
    layer = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
    if layer.getchannel("A").getbbox() is None:
        raise SemiregError("is wholly transparent; drop its alpha channel")
    image = Image.new("RGB", layer.size, "white")
    image.paste(layer, mask=layer)
    return image


def finite_range(array: Array) -> tuple[float, float]:
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise SemiregError("has NaN or infinite pixels; replace them")
    return low, high


def is_whole(array: Array) -> bool:
    return array.dtype.kind != "f" or bool((array == np.rint(array)).all())


def is_widened(array: Array) -> bool:
    """8-bit values that were widened to 16 bits step by 257 or 256, however dark the picture is."""
    sample = array[..., :1, :, :].astype(np.uint16)  # one line of pixels settles most cases
    return any(
        not (sample % step).any() and not (array.astype(np.uint16) % step).any() for step in (257, 256)
    )


def _eight_bit(array: Array, white: int | None, guess: bool) -> tuple[Array, int]:
    if array.dtype == np.uint8:
        return array, 0
    if array.dtype.kind == "b":
        return np.where(array, np.uint8(WHITE), np.uint8(0)), 0
    if white is not None and white < 2**16 - 1:
        return _rescale(array, white), 0
    # Alpha has a scale of its own: 12-bit colour comes with an opacity of 65535.
    parts = [array[:, :, :-1], array[:, :, -1:]] if array.shape[2] in (2, 4) else [array]
    depths = [_depth(part, guess) for part in parts]
    pixels = np.dstack([_rescale(part, 2**depth - 1) for part, depth in zip(parts, depths, strict=True)])
    return pixels, 0 if depths[0] == 1 else depths[0]


def _rescale(array: Array, white: int) -> Array:
    scaled = np.multiply(array, WHITE / white, dtype=np.float32)
    return np.rint(scaled, out=scaled).clip(0, WHITE, out=scaled).astype(np.uint8)


def _depth(array: Array, guess: bool) -> int:
    """The number of bits whose largest value is white; 1 for floats from 0 to 1."""
    low, high = finite_range(array)
    if low >= -ROUNDING:
        if array.dtype.kind == "f" and high <= 1 + ROUNDING:
            return 1
        whole = is_whole(array)
        if high < WHITE + 0.5 and (whole or high >= DARKEST_WHITE):
            return 8
        if whole and high < 2**16 and (high >= SURELY_16_BIT or is_widened(array)):
            return 16
        if whole and high < 2**16 and guess:
            return 12 if high < 2**12 else 16
    raise SemiregError(
        f"has pixels from {low:.4g} to {high:.4g}, and the model was fitted on 8-bit pictures; undo any "
        "normalisation, or rescale them to lie from 0 to 1"
    )
