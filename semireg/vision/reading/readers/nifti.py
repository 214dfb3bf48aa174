"""NIfTI-1 and NIfTI-2 files, through nibabel."""

import math
from typing import BinaryIO

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
lazy import nibabel

from semireg.errors import SemiregError
from semireg.util.arrays import Array, chunks
from semireg.vision.reading.readers import arrays
from semireg.vision.reading.readers.base import (
    SLAB_VOXELS,
    Picture,
    Volume,
    check_area,
    check_voxels,
    several_frames,
)
from semireg.vision.reading.resampling import canonical

_FIRST_MAGIC, _SECOND_MAGIC = slice(344, 348), slice(4, 8)


def recognises(head: bytes) -> bool:
    return head[_FIRST_MAGIC] == b"n+1\0" or head[_SECOND_MAGIC] == b"n+2\0"


def picture(file: BinaryIO, size: int | None) -> Picture:
    """One slice, laid out as DICOM stores it. One with no place in a patient is taken as it is."""
    image, sides = _opened(file)
    if min(sides) > 1:
        raise several_frames()
    thin = 2 - sides[::-1].index(1)
    check_area(*np.delete(sides, thin).tolist())
    voxels, directions = _voxels(image, sides, slice(None)), _directions(image)
    if directions is None or _is_nominal(image.affine):
        return Picture(voxels.squeeze(thin))
    voxels = canonical(voxels, directions)
    # In an axial, coronal or sagittal picture alike, DICOM's rows and columns run against NIfTI's axes.
    return Picture(voxels.squeeze(voxels.shape.index(1)).swapaxes(0, 1)[::-1, ::-1])


def volume(file: BinaryIO) -> Volume:
    image, sides = _opened(file)
    check_voxels(*sides)
    # The file's last axis changes slowest, so slabs along that one are contiguous.
    parts = chunks(sides[2], SLAB_VOXELS // (sides[0] * sides[1]))
    slabs = (_voxels(image, sides, part).swapaxes(0, 2) for part in parts)
    directions = _directions(image)
    return Volume(slabs, (np.eye(3) if directions is None else directions)[:, ::-1])


def _opened(file: BinaryIO) -> tuple[nibabel.Nifti1Image, tuple[int, ...]]:
    """The image with only its header read, and its three sides."""
    kind = nibabel.Nifti2Image if file.read(_SECOND_MAGIC.stop).endswith(b"n+2\0") else nibabel.Nifti1Image
    file.seek(0)
    image = kind.from_file_map(kind.make_file_map({"image": file}), mmap=False)
    if math.prod(image.shape[3:]) != 1:
        raise SemiregError("holds several volumes, as a time series does; save one on its own")
    return image, (*image.shape, 1, 1)[:3]


def _voxels(image: nibabel.Nifti1Image, sides: tuple[int, ...], slices: slice) -> Array:
    """These slices along the last side, rescaled, with a fourth axis for the channels."""
    voxels = image.dataobj.reshape(sides)[:, :, slices]
    voxels = structured_to_unstructured(voxels)[..., :3] if voxels.dtype.names else voxels[..., None]
    arrays.check_numbers(voxels.dtype)
    return voxels


def _directions(image: nibabel.Nifti1Image) -> Array | None:
    return image.affine[:3, :3] if image.header["sform_code"] or image.header["qform_code"] else None


def _is_nominal(affine: Array) -> bool:
    """Whether it holds no more than the pixels' size, as where an array was saved with ``np.eye(4)``."""
    return np.array_equal(affine, np.diag(np.abs(affine.diagonal())))
