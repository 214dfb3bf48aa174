"""Bring deep pictures and volumes to one size and orientation."""

from functools import lru_cache

import numpy as np
lazy from nibabel import orientations
lazy from scipy import sparse

from semireg.util.arrays import Array

_CUBIC_SLOPE = -0.5  # Keys's kernel, as in Pillow's bicubic filter


def resized(values: Array, axis: int, size: int) -> Array:
    """Float32 ``values`` with one axis brought to ``size``, by the filter that 8-bit pictures get."""
    if values.shape[axis] == size:
        return values
    moved = np.moveaxis(values, axis, 0)
    result = _weights(len(moved), size) @ moved.reshape(len(moved), -1)
    return np.moveaxis(result.reshape(size, *moved.shape[1:]), 0, axis)


def canonical(voxels: Array, directions: Array) -> Array:
    """Swap and flip the first three axes, to point as nearly as they can right, anterior and superior."""
    affine = np.eye(4)
    affine[:3, :3] = directions
    return orientations.apply_orientation(voxels, orientations.io_orientation(affine))


@lru_cache(maxsize=64)
def _weights(length: int, size: int) -> sparse.csr_array:
    """(size, length). When shrinking, the kernel widens so that every pixel counts."""
    step = length / size
    width = max(step, 1)
    centres = (np.arange(size)[:, None] + 0.5) * step
    pixels = np.floor(centres - 2 * width).astype(np.intp) + np.arange(int(4 * width) + 2)
    distance = np.abs(pixels + 0.5 - centres) / width
    near = ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance**2 + 1
    far = _CUBIC_SLOPE * (((distance - 5) * distance + 8) * distance - 4)
    used = (pixels >= 0) & (pixels < length) & (distance < 2)
    weights = np.where(distance < 1, near, far) * used
    weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    return sparse.csr_array((weights[used], (used.nonzero()[0], pixels[used])), (size, length))
