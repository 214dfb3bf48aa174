"""What every reader returns, and the limits that it checks before it allocates any pixel."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from PIL import Image

from semireg.errors import SemiregError
from semireg.util.arrays import Array

# Below Pillow's own warning at 89 million, so that every accepted file opens silently.
MAX_PIXELS = 80_000_000
MAX_VOXELS = 600_000_000  # a whole-body CT of 2,000 slices has 524 million
MAX_SIDE = 10_000  # of a volume
SLAB_VOXELS = 2**19  # so that a slab's floats stay in the processor's cache


@dataclass(frozen=True)
class Picture:
    """An upright picture: an 8-bit PIL image, or the file's own numbers as (height, width, channels).

    ``white`` is the number that the file says is white, if it says. With ``inverted``, zero is white.
    """

    pixels: Image.Image | Array
    white: int | None = None
    inverted: bool = False


@dataclass(frozen=True)
class Volume:
    """Consecutive ``slabs`` of (slices, height, width, channels), which are decoded one at a time.

    ``directions`` is (3, 3). Its columns say where those first three axes point, as (right, anterior,
    superior). It is None where the source does not say.
    """

    slabs: Iterable[Array]
    directions: Array | None = None


def check_area(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise SemiregError(f"is {width:,} x {height:,}, over the limit of {MAX_PIXELS:,} pixels; shrink it")
    if height * width == 0:
        raise SemiregError("has no pixels")


def check_voxels(*sides: int) -> None:
    if math.prod(sides) > MAX_VOXELS or max(sides) > MAX_SIDE:
        shape = " x ".join(f"{side:,}" for side in sides)
        raise SemiregError(
            f"is {shape}, over the limit of {MAX_VOXELS:,} voxels or {MAX_SIDE:,} a side; shrink it"
        )
    if min(sides) < 2:
        raise single_picture()


def single_picture() -> SemiregError:
    return SemiregError("is a single picture, not a volume; leave out volume=True, or give the whole volume")


def several_frames() -> SemiregError:
    return SemiregError(
        "holds several frames or slices; pass volume=True to cnn(), or save the one to use on its own"
    )
