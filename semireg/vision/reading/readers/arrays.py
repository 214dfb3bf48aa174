"""Arrays in any usual layout, as a picture or a volume."""

import numpy as np

from semireg.errors import SemiregError
from semireg.util.arrays import Array, chunks
from semireg.vision.reading.readers.base import (
    SLAB_VOXELS,
    Picture,
    Volume,
    check_area,
    check_voxels,
    single_picture,
)

_MOST_CHANNELS = 4  # colour and alpha


def picture(array: Array) -> Picture:
    check_numbers(array.dtype)
    array = _channels_last(array)
    check_area(*array.shape[:2])
    return Picture(array)


def volume(array: Array) -> Volume:
    check_numbers(array.dtype)
    if array.ndim == 2 or (array.ndim == 3 and array.dtype == np.uint8 and array.shape[2] == 3):
        raise single_picture()
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and len(array) == 1:
        array = array[0, ..., None]
    if array.ndim != 4 or array.shape[3] not in (1, 3):
        raise SemiregError(f"has shape {array.shape}; give a volume three axes, and any colour as a fourth")
    check_voxels(*array.shape[:3])
    return Volume(array[part] for part in chunks(len(array), SLAB_VOXELS // array[0].size))


def check_numbers(dtype: np.dtype) -> None:
    if dtype.kind not in "buif":
        raise SemiregError(f"is an array of {dtype}, not of numbers")


def _channels_last(array: Array) -> Array:
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 2:
        return array[:, :, None]
    if array.ndim == 3 and 1 <= array.shape[2] <= _MOST_CHANNELS:
        return array
    if array.ndim == 3 and 1 <= array.shape[0] <= _MOST_CHANNELS:
        return np.moveaxis(array, 0, 2)
    raise SemiregError(
        f"has shape {array.shape}; give one picture as (height, width), or with 1 to 4 channels first or "
        "last. Pass volume=True to cnn() for a volume, and put several pictures in a list"
    )
