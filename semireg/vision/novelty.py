"""How unlike the training images a picture is."""

import numpy as np

from semireg.arrays import Array, chunks
from semireg.records import record
from semireg.vision.reading import Images


def _describe(images: Images) -> Array:
    parts = [images[rows] for rows in chunks(len(images), 64)]
    return np.concatenate([np.empty((0, 3)), *(part.mean(axis=(1, 2)) for part in parts)])


@record
class ImageProfile:
    mean: Array
    spread: Array

    @classmethod
    def learn(cls, images: Images, groups: Array | None, seed: int) -> "ImageProfile":
        features = _describe(images[:2000])
        return cls(features.mean(axis=0), 2.3 * features.std(axis=0) + 1)

    def score(self, images: Images) -> Array:
        return np.abs((_describe(images) - self.mean) / self.spread).max(axis=1)
