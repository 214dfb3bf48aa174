"""Rows that hold several images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from semireg.data.digests import image_digests, joined_groups
from semireg.data.source import objects
from semireg.errors import SemiregError, listing
from semireg.util.arrays import Array, Rows
from semireg.vision.reading.images import Images

MOST_IMAGES_A_ROW = 500

type Inputs = Images | ImageLists  # what the nets read of a column: one entry a row


@dataclass(frozen=True)
class ImageLists:
    """The first ``counts[0]`` of ``images`` are the first row's, and so on. They may be images' features.

    ``places`` gives each image's place in the caller's list.
    """

    images: Images
    counts: Array
    places: Array

    @classmethod
    def of(cls, images: Images, counts: Array) -> Self:
        """Each row's images are sorted by their pixels, so that nothing can depend on the caller's order."""
        owners = np.arange(len(counts)).repeat(counts)
        order = np.lexsort((image_digests(images), owners))
        return cls(_taken(images, order), counts, order - (counts.cumsum() - counts)[owners])

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: Rows) -> ImageLists:
        which = self.images_of(rows)
        return ImageLists(_taken(self.images, which), self.counts[rows], self.places[which])

    @cached_property
    def starts(self) -> Array:
        return self.counts.cumsum() - self.counts

    @property
    def owners(self) -> Array:
        """Each image's row."""
        return np.arange(len(self)).repeat(self.counts)

    @property
    def callers_order(self) -> Array:
        """What puts the images back as the caller listed them."""
        return np.lexsort((self.places, self.owners))

    def images_of(self, rows: Rows) -> Array:
        """The numbers of these rows' images."""
        counts = self.counts[rows]
        return (self.starts[rows] - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())


def _taken(images: Images, which: Array) -> Images:
    """Images on disk stay there."""
    return images[which] if isinstance(images, np.ndarray) else images.view(which)


def as_lists(inputs: Inputs) -> ImageLists:
    if isinstance(inputs, ImageLists):
        return inputs
    return ImageLists(inputs, np.ones(len(inputs), np.intp), np.zeros(len(inputs), np.intp))


def all_images(inputs: Inputs) -> Images:
    return inputs.images if isinstance(inputs, ImageLists) else inputs


def arranged_like(inputs: Inputs, values: Array) -> Inputs:
    """``values``, which has an entry for each of ``all_images(inputs)``, in the same rows."""
    return ImageLists(values, inputs.counts, inputs.places) if isinstance(inputs, ImageLists) else values


def row_digests(inputs: Inputs) -> Array:
    """Equal where rows hold the same images."""
    lists = as_lists(inputs)
    return np.add.reduceat(image_digests(lists.images), lists.starts)


def row_links(lists: ImageLists) -> Array:
    """Equal where rows share any image, directly or through other rows."""
    joined = joined_groups(lists.owners, image_digests(lists.images))
    assert joined is not None
    return joined[lists.starts]


@dataclass(frozen=True)
class Cells:
    """A column's cells with their lists laid end to end. ``labels`` name the ``values`` in messages."""

    values: Array
    labels: Sequence[object]
    counts: Array

    @classmethod
    def of(cls, cells: Array, rows: Array) -> Self:
        """A cell that held a list has become a tuple."""
        counts = np.array([len(cell) if isinstance(cell, tuple) else 1 for cell in cells], np.intp)
        if len(long := np.flatnonzero(counts > MOST_IMAGES_A_ROW)):
            raise SemiregError(
                f"a row can hold at most {MOST_IMAGES_A_ROW} images, and there are up to {counts.max():,} in "
                f"row {listing(rows[long])}. Give the slices of a scan as one volume, with "
                "volume=True, or choose among the images."
            )
        values: list[object] = []
        labels: list[object] = []
        for cell, row in zip(cells, rows, strict=True):
            if isinstance(cell, tuple):
                values += cell
                labels += (f"{row}, image {number} of {len(cell)}" for number in range(1, len(cell) + 1))
            else:
                values.append(cell)
                labels.append(row)
        return cls(objects(values), labels, counts)

    def gathered(self, images: Images) -> Inputs:
        """``images`` are the values, read."""
        return images if len(images) == len(self.counts) else ImageLists.of(images, self.counts)
