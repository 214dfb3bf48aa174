"""Digests: 64-bit numbers that are equal where rows or images are. They are never saved."""

import hashlib
from collections.abc import Iterable
from typing import Protocol

import numpy as np
lazy from scipy import sparse

from semireg.data.table import Levels, Values
from semireg.util.arrays import Array, chunks

_ROUNDED_BITS = 16  # of a float's 52, since a text file can change its last digits
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying by it loses nothing
_IMAGES_AT_ONCE = 256
_PLACEHOLDER = 0.2  # an image in a larger share of the rows is no one patient's, and would not fit in a fold


class Stack(Protocol):
    """Images, in memory or on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


def row_digests(columns: Iterable[Values], size: int) -> Array:
    """A digest of each row. A column holds levels, numbers or other digests."""
    digests = np.zeros(size, np.uint64)
    for column in columns:
        bits = column.codes.astype(np.uint64) if isinstance(column, Levels) else column
        if bits.dtype != np.uint64:
            bits = (bits.astype(float) + 0.0).view(np.uint64)  # adding zero turns -0.0 into 0.0
            bits = (bits + (1 << _ROUNDED_BITS - 1)) >> _ROUNDED_BITS
        digests += bits + 1
        digests *= _MULTIPLIER
        digests ^= digests >> 32
    return digests


def image_digests(images: Stack) -> Array:
    """A digest of each image's pixels, so that a copy under another name has the same one."""
    found = (
        hashlib.sha256(image.tobytes()).digest()[:8]
        for rows in chunks(len(images), _IMAGES_AT_ONCE)
        for image in images[rows]
    )
    return np.frombuffer(b"".join(found), np.uint64)


def joined_groups(groups: Array | None, digests: Array | None) -> Array | None:
    """Group codes under which rows that share an image also share a group. None is a group for each row."""
    if digests is None:
        return groups
    _, first, image, counts = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    shared = ((counts > 1) & (counts <= max(_PLACEHOLDER * len(digests), 2)))[image]
    if not shared.any():
        return groups
    codes = np.arange(len(digests)) if groups is None else groups
    links = sparse.coo_array(
        (np.ones(shared.sum()), (codes[shared], codes[first[image[shared]]])), (codes.max() + 1,) * 2
    )
    return sparse.csgraph.connected_components(links, directed=False)[1][codes].astype(np.intp)
