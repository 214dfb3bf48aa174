"""Turn an array of any usual layout and number type into 8-bit pixels."""

import numpy as np

from semireg.errors import SemiregError
from semireg.util.arrays import Array

# Below Pillow's own warning at 89 million, so that every accepted file opens silently.
MAX_PIXELS = 80_000_000
_ROUNDING = 1e-3


def check_area(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise SemiregError(f"is {width:,} x {height:,}, over the limit of {MAX_PIXELS:,} pixels; shrink it")
    if height * width == 0:
        raise SemiregError("has no pixels")


def eight_bit(array: Array) -> tuple[Array, int]:
    """Return uint8 (height, width, channels), and the bit depth if it had to be inferred, else 0."""
    if array.dtype.kind not in "buif":
        raise SemiregError(f"is an array of {array.dtype}, not of numbers")
    array = _channels_last(array)
    check_area(*array.shape[:2])
    if array.dtype == np.uint8:
        return array, 0
    if array.dtype.kind == "b":
        return np.where(array, np.uint8(255), np.uint8(0)), 0
    # Alpha has a scale of its own: 12-bit colour comes with an opacity of 65535.
    parts = [array[:, :, :-1], array[:, :, -1:]] if array.shape[2] in (2, 4) else [array]
    depths = [_depth(part) for part in parts]
    pixels = np.dstack([_rescale(part, depth) for part, depth in zip(parts, depths, strict=True)])
    return pixels, 0 if depths[0] == 1 else depths[0]


def _rescale(array: Array, depth: int) -> Array:
    scaled = np.multiply(array, 255 / (2**depth - 1), dtype=np.float32)
    return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def _channels_last(array: Array) -> Array:
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 2:
        return array[:, :, None]
    if array.ndim == 3 and 1 <= array.shape[2] <= 4:
        return array
    if array.ndim == 3 and 1 <= array.shape[0] <= 4:
        return np.moveaxis(array, 0, 2)
    raise SemiregError(
        f"has shape {array.shape}; give one picture as (height, width), or with 1 to 4 channels first or last"
    )


def _depth(array: Array) -> int:
    """The number of bits whose largest value is white; 1 for floats from 0 to 1.

    It depends on this picture alone, so that a row is read the same in any company.
    """
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise SemiregError("has NaN or infinite pixels; replace them")
    whole = array.dtype.kind != "f"
    if low >= -_ROUNDING:
        if not whole and high <= 1 + _ROUNDING:
            return 1
        whole = whole or bool((array == np.rint(array)).all())
        # Fractions that stop just above 1 are an overshoot or a z-score, not a black picture.
        if high < 255.5 and (whole or high >= 16):
            return 8
        if whole and high < 2**12:
            # 8-bit values widened to 16 bits step by 257 or 256, however dark the picture is.
            levels = array.astype(np.uint16)
            return 12 if (levels % 257).any() and (levels % 256).any() else 16
        if whole and high < 2**16:
            return 16
    raise SemiregError(
        f"has pixels from {low:.4g} to {high:.4g}; undo any normalisation, or rescale them to lie from 0 to 1"
    )
