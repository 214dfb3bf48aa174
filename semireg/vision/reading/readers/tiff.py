"""TIFF files. tifffile finds the image among any thumbnails, and reads all but ordinary 8-bit pictures."""

import math
from typing import BinaryIO

import numpy as np
from PIL import Image
lazy from tifffile import PHOTOMETRIC, TiffFile, TiffPage

from semireg.errors import SemiregError
from semireg.util.arrays import Array
from semireg.vision.reading.readers import arrays, photographs
from semireg.vision.reading.readers.base import Picture, Volume, check_area, check_voxels, several_frames

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def recognises(head: bytes) -> bool:
    return head.startswith(_SIGNATURES)


def picture(file: BinaryIO, size: int | None) -> Picture:
    with TiffFile(file) as tiff:
        page, *others = _largest_pages(tiff)
        check_area(page.imagelength, page.imagewidth)
        if others or page.imagedepth > 1 or any(series.size > page.size for series in tiff.series):
            raise several_frames()
        if page.bitspersample <= 8 and page.sampleformat == 1:
            file.seek(0)
            image = Image.open(file, formats=["TIFF"])
            image.seek(page.index)
            return photographs.decoded(image, file)
        pixels = photographs.upright(_slices(page)[0], page.tags.valueof("Orientation", 1))
        return Picture(arrays.picture(pixels).pixels, inverted=page.photometric == PHOTOMETRIC.MINISWHITE)


def volume(file: BinaryIO) -> Volume:
    """The pages, in their stored order."""
    with TiffFile(file) as tiff:
        pages = _largest_pages(tiff)
        first = pages[0]
        check_voxels(len(pages) * first.imagedepth, first.imagelength, first.imagewidth)
        if any(sum(axis not in "YXS" for axis in series.axes) > 1 for series in tiff.series):
            raise SemiregError("holds several channels or times of a volume; save one on its own")
        if first.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
            raise SemiregError("is a stack whose pages are neither plain grey nor RGB; convert it")
        return arrays.volume(np.concatenate([_slices(page) for page in pages]))


def _largest_pages(tiff: TiffFile) -> list[TiffPage]:
    """Smaller pages are thumbnails, or the levels of a pyramid."""
    pages = [page.aspage() for page in tiff.pages]
    pages = [page for page in pages if not page.is_mask]
    if not pages:
        raise SemiregError("is a TIFF file that is truncated or holds no picture")
    largest = max(math.prod(page.shaped[2:4]) for page in pages)
    return [page for page in pages if math.prod(page.shaped[2:4]) == largest]


def _slices(page: TiffPage) -> Array:
    """(slices, height, width, channels), whether the channels are stored apart or together."""
    if page.photometric not in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
        raise SemiregError("is a deep TIFF that is neither grey nor RGB; convert it")
    pixels = np.moveaxis(page.asarray(squeeze=False, maxworkers=1), 0, -1)
    return pixels.reshape(*pixels.shape[:3], -1)
