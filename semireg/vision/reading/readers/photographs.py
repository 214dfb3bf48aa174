"""Everyday formats and PIL images, through Pillow. imagecodecs takes the samples that Pillow would cut."""

import io
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile
lazy import imagecodecs

from semireg.errors import SemiregError
from semireg.util.arrays import Array
from semireg.vision.reading.readers.base import Picture, Volume, check_area, single_picture

# A fixed list, because some of Pillow's other readers start outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
DEEP_FORMATS = ("PNG", "TIFF", "PPM", "JPEG2000")
# For each EXIF orientation: Pillow's way to undo it; and NumPy's, as whether to transpose and what to flip.
_UPRIGHT = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False, (1,)),
    3: (Image.Transpose.ROTATE_180, False, (0, 1)),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, (0,)),
    5: (Image.Transpose.TRANSPOSE, True, ()),
    6: (Image.Transpose.ROTATE_270, True, (1,)),
    7: (Image.Transpose.TRANSVERSE, True, (0, 1)),
    8: (Image.Transpose.ROTATE_90, True, (0,)),
}


class WatchedFile(io.BufferedReader):
    """Notices a read past the end, which Pillow hides once any library sets LOAD_TRUNCATED_IMAGES."""

    exhausted = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        # At the end of a file, Pillow may ask for no bytes at all.
        self.exhausted |= not data and not self.peek(1)
        return data


def picture(file: BinaryIO, size: int | None) -> Picture:
    """Given ``size``, a large JPEG is decoded at a reduced scale and comes back as that square."""
    image = Image.open(file, formats=FORMATS)
    check(image)
    return _deep_picture(image, file) or decoded(image, file, size)


def volume(file: BinaryIO) -> Volume:
    check(Image.open(file, formats=FORMATS))
    raise single_picture()


def check(image: Image.Image) -> None:
    """Refuse from the header alone, before any pixel is allocated."""
    check_area(image.height, image.width)
    # The further frames of a camera's JPEG (MPO) are previews of the first.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise SemiregError("holds several frames or pages; save the one to use as an image of its own")


def decoded(image: ImageFile.ImageFile, file: BinaryIO, size: int | None = None) -> Picture:
    # Twice the target leaves the last step to the same filter that every other format gets.
    draft = image.draft(None, (2 * size, 2 * size)) if size else None
    assert isinstance(file, WatchedFile)
    file.exhausted = False
    image.load()
    if file.exhausted and ImageFile.LOAD_TRUNCATED_IMAGES:
        raise SemiregError("is truncated")
    if size and draft and image.decoderconfig[0] > 1:
        small = image.resize((size, size), Image.Resampling.BICUBIC, box=draft[1])
        return Picture(_upright_image(small, _orientation(image)))
    return from_image(image)


def from_image(image: Image.Image) -> Picture:
    image.load()
    if image.mode != "F" and not image.mode.startswith("I"):
        return Picture(_upright_image(image, _orientation(image)))
    # Pillow does not invert these modes where a TIFF says that zero is white, as radiographs may.
    inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    return Picture(upright(np.atleast_3d(image), _orientation(image)), inverted=inverted)


def upright(pixels: Array, orientation: int) -> Array:
    _, transposed, flipped = _UPRIGHT.get(orientation, (None, False, ()))
    return np.flip(pixels.swapaxes(0, 1) if transposed else pixels, flipped)


def _upright_image(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation][0]) if orientation in _UPRIGHT else image


def _orientation(image: Image.Image) -> int:
    """Call only after ``load``, which turns a TIFF upright and drops its tag."""
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def cuts_colour(image: ImageFile.ImageFile) -> bool:
    """Whether the image is yet to be loaded, and its colour samples may have more bits than Pillow keeps."""
    if not image.tile or image.mode not in ("RGB", "RGBA"):
        return False
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, 8)
    return (
        np.max(bits) > 8 or image.tile[0].codec_name in ("ppm", "jpeg2k") or ";16" in str(image.tile[0].args)
    )


def _deep_picture(image: ImageFile.ImageFile, file: BinaryIO) -> Picture | None:
    """The stored numbers, where Pillow would keep only their high byte, or shift or rescale them."""
    match image.format, *(image.tile[0] if image.tile else ()):
        case "PNG", _, _, _, str(layout) if layout.endswith(";16B") and layout != "I;16B":
            file.seek(0)
            pixels = imagecodecs.png_decode(file.read())
            return Picture(upright(pixels, _orientation(image)))
        case "PPM", "ppm", _, int(start), (_, int(white)) if white > 255:
            shape = (image.height, image.width, len(image.getbands()))
            file.seek(start)
            return Picture(np.ndarray(shape, ">u2", file.read()), white)
        case "JPEG2000", *_ if image.mode not in ("P", "PA", "CMYK"):
            file.seek(0)
            return Picture(np.atleast_3d(imagecodecs.jpeg2k_decode(file.read())))
    return None
