"""Turn one file, folder, array or PIL image into pixels of a column's form, not yet on its scale."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from semireg.errors import SemiregError
from semireg.util.arrays import Array
from semireg.vision.reading import eight_bit
from semireg.vision.reading.form import ImageForm
from semireg.vision.reading.readers.base import Picture
from semireg.vision.reading.readers.table import opened_volume, read_picture
from semireg.vision.reading.resampling import canonical, resized
from semireg.vision.reading.scale import WHITE, Facts, Numbers

# Raise this whenever a change in this package alters any decoded pixel, so that the cache forgets.
RULES = 4
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as in Pillow's conversion to grey


def decode(value: object, form: ImageForm, learning: bool) -> tuple[Array, Facts]:
    """While the form is being learnt, an image that would lose its colour or depth raises ``DoesNotFit``."""
    if form.volume:
        return _volume(value, form, learning)
    picture = read_picture(value, None if form.deep else form.size)
    colour = _is_colour(picture.pixels)
    is_bytes = form.deep or eight_bit.is_eight_bit(picture.pixels)
    if learning:
        form.check_holds(colour, deep=not is_bytes)
    if form.deep:
        pixels, numbers, most, _ = _squares([_numbers(picture)[None]], form, learning)
        return pixels[0], (numbers, colour, 0, most, pixels.min(), pixels.max())
    pixels, depth = eight_bit.square(picture, form)
    return pixels, (Numbers.BYTES if is_bytes else Numbers.REAL, colour, depth, 0, 0, 0)


def _is_colour(pixels: Image.Image | Array) -> bool:
    if isinstance(pixels, Image.Image):
        return pixels.mode not in ("1", "L", "LA", "La")
    return pixels.shape[2] > 2


def _volume(value: object, form: ImageForm, learning: bool) -> tuple[Array, Facts]:
    with opened_volume(value) as volume:
        slices, numbers, most, colour = _squares(volume.slabs, form, learning)
        voxels = _clipped(resized(slices, 0, form.size), form)
        if volume.directions is not None:
            voxels = canonical(voxels, volume.directions)
    if not form.deep:
        if numbers != Numbers.BYTES:
            raise SemiregError("is not 8-bit, as the volumes that the model was fitted on were; convert it")
        voxels = np.rint(voxels).clip(0, WHITE).astype(np.uint8)
    return voxels, (numbers, colour, 0, most, voxels.min(), voxels.max())


def _squares(slabs: Iterable[Array], form: ImageForm, learning: bool) -> tuple[Array, Numbers, float, bool]:
    """The slices as float32 squares; the kind of their numbers, the largest, and whether they are colour."""
    parts, kinds, most, colour = [], set(), -np.inf, False
    for slab in slabs:
        slab = slab * np.uint8(WHITE) if slab.dtype == bool else slab
        colour = slab.shape[3] == 3
        if learning:
            form.check_holds(colour, deep=slab.dtype != np.uint8)
        low, high = eight_bit.finite_range(slab)
        kinds.add(_kind(slab, low, high))
        most = max(most, high)
        # Clipping comes first, or a metal implant would bleed into the soft tissue around it.
        values = _clipped(slab.astype(np.float32, copy=False), form)
        values = resized(resized(values, 1, form.size), 2, form.size)
        parts.append(values @ _LUMA[:, None] if colour and form.channels == 1 else values)
    squares = _clipped(np.concatenate(parts), form)
    if squares.shape[3] < form.channels:
        squares = squares.repeat(form.channels, 3)
    return squares, _common_kind(kinds, most), most, colour


def _clipped(values: Array, form: ImageForm) -> Array:
    return values if form.window is None else values.clip(*form.window)


def _kind(array: Array, low: float, high: float) -> Numbers:
    if array.dtype == np.uint8:
        return Numbers.BYTES
    if low < -eight_bit.ROUNDING:
        return Numbers.SIGNED
    if eight_bit.is_whole(array):
        widened = WHITE < high < 2**16 and eight_bit.is_widened(array)
        return Numbers.WIDENED if widened else Numbers.WHOLE
    return Numbers.SHARES if high <= 1 + eight_bit.ROUNDING else Numbers.REAL


def _common_kind(kinds: set[Numbers], most: float) -> Numbers:
    """That of a volume whose slabs are of these kinds."""
    broadest = max(kinds)
    if broadest == Numbers.SHARES and most > 1 + eight_bit.ROUNDING:
        return Numbers.REAL
    return Numbers.WHOLE if broadest == Numbers.WIDENED and len(kinds) > 1 else broadest


def _numbers(picture: Picture) -> Array:
    """(height, width, 1 or 3), laid over white, and with higher numbers brighter."""
    pixels = picture.pixels
    if not isinstance(pixels, Image.Image) and pixels.dtype == np.uint8:
        pixels = eight_bit.as_image(pixels)
    if isinstance(pixels, Image.Image):
        return np.atleast_3d(eight_bit.opaque(pixels))
    white = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    if pixels.shape[2] in (2, 4):
        pixels = _over_white(pixels[:, :, :-1], pixels[:, :, -1:], white)
    return white - pixels if picture.inverted else pixels


def _over_white(pixels: Array, alpha: Array, white: int) -> Array:
    low, high = eight_bit.finite_range(alpha)
    if low == high > 0:
        return pixels
    if low < 0 or high != white:
        raise SemiregError(
            "has a last channel that is no opacity; give grey or RGB, with a term for each other"
        )
    layered = white + (pixels.astype(float) - white) * alpha / white
    return layered if white == 1 else np.rint(layered)
