"""Turn one file, array or PIL image into an upright RGB square."""

import io
import os
import re
import stat
import sys
from pathlib import Path
from typing import TypeIs

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from semireg.errors import SemiregError
from semireg.util.arrays import Array
from semireg.vision.reading.pixels import MAX_PIXELS, check_area, eight_bit

# Raise this whenever a change here or in pixels.py alters any result, so that the cache forgets.
RULES = 3
# A fixed list, because some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_path(value: object) -> TypeIs[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike)


def file_status(path: str | os.PathLike[str]) -> os.stat_result:
    status = Path(path).expanduser().stat()
    if not stat.S_ISREG(status.st_mode):
        raise SemiregError("is a folder or a device, not a file")
    if status.st_size == 0:
        raise SemiregError("is an empty file")
    return status


def decode(value: object, size: int) -> tuple[Array, int]:
    """Return uint8 (size, size, 3), and the bit depth if it had to be inferred, else 0."""
    if is_path(value):
        file_status(value)
        return _from_file(Path(value).expanduser(), size)
    if isinstance(value, Image.Image):
        _check(value)
        return _from_image(value, size)
    if np.ma.is_masked(value):
        raise SemiregError("has masked pixels; fill them")
    if isinstance(value, list) or (hasattr(value, "__array__") and not np.isscalar(value)):
        return _from_array(np.asarray(value), size)
    raise SemiregError(f"is of type {type(value).__name__}, not a path, an array or a PIL image")


def fault(error: Exception) -> str:
    """What is wrong with an image, worded to follow its name."""
    if isinstance(error, SemiregError):
        return str(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "does not exist"
    if isinstance(error, PermissionError):
        return "may not be read by this user"
    if isinstance(error, UnidentifiedImageError):
        return f"is damaged, or in none of the formats {', '.join(_FORMATS)}"
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        limit = min(MAX_PIXELS, Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
        return f"is over the limit of {limit:,} pixels; shrink it"
    return f"cannot be decoded ({str(error)[:120] or type(error).__name__})"


class _File(io.BufferedReader):
    """Notices a read past the end, which Pillow hides once any library sets LOAD_TRUNCATED_IMAGES."""

    exhausted = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        # At the end of a file, Pillow may ask for no bytes at all.
        self.exhausted |= not data and not self.peek(1)
        return data


def _from_file(path: Path, size: int) -> tuple[Array, int]:
    with _File(io.FileIO(path)) as file, Image.open(file, formats=_FORMATS) as image:
        _check(image)
        wide_colour = any(re.search("RGB[AX]?;16[BLN]", str(tile.args)) for tile in image.tile)
        # Twice the target leaves the last step to the same filter that every other format gets.
        draft = image.draft(None, (2 * size, 2 * size))
        file.exhausted = False
        image.load()
        if file.exhausted and ImageFile.LOAD_TRUNCATED_IMAGES:
            raise SemiregError("is truncated")
        if wide_colour:
            return _from_array(_sixteen_bit_colour(image, path), size, _turn(image))
        if draft and image.decoderconfig[0] > 1:
            small = image.resize((size, size), Image.Resampling.BICUBIC, box=draft[1])
            return _square(small, size, _turn(image)), 0
        return _from_image(image, size)


def _sixteen_bit_colour(high: Image.Image, path: Path) -> Array:
    """Pillow keeps only the high byte of colour samples, which leaves 12-bit data almost black.

    Reading the file again with the byte order swapped yields the low byte.
    """
    swapped = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    with path.open("rb") as file, Image.open(file, formats=_FORMATS) as low:
        for index, tile in enumerate(low.tile):
            layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
            low.tile[index] = tile._replace(args=(layout[:-1] + swapped[layout[-1]], *rest))
        return np.asarray(high).astype(np.uint16) << 8 | np.asarray(low)


def _check(image: Image.Image) -> None:
    """Refuse from the header alone, before any pixel is allocated."""
    check_area(image.height, image.width)
    # The further frames of a camera's JPEG (MPO) are previews of the first.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise SemiregError("holds several frames or pages; save the one to use as an image of its own")


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Call only after ``load``, which turns a TIFF upright and drops its tag."""
    return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def _from_image(image: Image.Image, size: int) -> tuple[Array, int]:
    image.load()
    if image.mode != "F" and not image.mode.startswith("I"):
        return _square(image, size, _turn(image)), 0
    # Pillow's own conversion of these modes clips at 255, and so does not scale.
    pixels, depth = _from_array(np.asarray(image), size, _turn(image))
    # Nor does it invert them where a TIFF says that zero is white, as radiographs may.
    inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    return 255 - pixels if inverted else pixels, depth


def _from_array(array: Array, size: int, turn: Image.Transpose | None = None) -> tuple[Array, int]:
    pixels, depth = eight_bit(array)
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    return _square(image, size, turn), depth


def _square(image: Image.Image, size: int, turn: Image.Transpose | None) -> Array:
    if image.has_transparency_data:
        layer = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
        if layer.getchannel("A").getbbox() is None:
            raise SemiregError("is wholly transparent; drop its alpha channel")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    elif image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
    image = image.resize((size, size), Image.Resampling.BICUBIC)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
