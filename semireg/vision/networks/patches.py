"""Image features that need neither labels nor a download: patch filters, rectified and averaged.

The filters are the k-means centres of whitened patches of the study's own images (Coates, Lee and Ng, 2011).
Whitening lets fine texture count as much as tone.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from semireg.util.arrays import Array
from semireg.vision.reading.images import Images

FILTERS = 128
_LARGEST_SIDE = 64  # larger images are averaged down to this; on dermoscopy, 128 read no better
_LARGEST_VOLUME = 32
_DENSE_SIDE = 16  # up to this side the filters are applied at every pixel, and above it at every second
_SAMPLED_PIXELS, _SAMPLED_VOXELS = 2**18, 2**20  # from which the filters are learnt
_WHITENING_RIDGE = 0.01  # of the mean eigenvalue; it keeps pure noise from being blown up
_ROUNDS = 5  # of k-means
ROOT_OFFSET = 1e-3  # keeps the square root's slope finite


@dataclass(frozen=True)
class Patches:
    """A sample of patches, each flattened from ``shape``: (channels, *sides)."""

    values: Array
    shape: tuple[int, ...]
    mean: Array
    covariance: Array
    whitening: Array

    @classmethod
    def of(cls, pixels: torch.Tensor, side: int, ridge: float) -> Self:
        """From images, (rows, channels, *sides). ``ridge`` is a share of the patches' mean eigenvalue."""
        axes = pixels.ndim - 2
        for axis in range(2, 2 + axes):
            pixels = pixels.unfold(axis, side, step=3)
        patches = pixels.movedim(1, 1 + axes).flatten(0, axes)
        values = patches.flatten(1).double().numpy()
        covariance = np.cov(values.T, ddof=0) + 1e-6 * np.eye(values.shape[1])  # identical images have none
        variances, directions = np.linalg.eigh(covariance)
        whitening = directions / np.sqrt(variances + ridge * variances.mean()) @ directions.T
        return cls(values, tuple(patches.shape[1:]), values.mean(0), covariance, whitening)

    def filters(self, directions: Array) -> tuple[Array, Array]:
        """For directions among the whitened patches: filters and biases that give mean 0 and SD 1."""
        filters = directions @ self.whitening
        filters /= np.sqrt((filters @ self.covariance * filters).sum(1, keepdims=True))
        return filters.reshape(-1, *self.shape).astype(np.float32), (-filters @ self.mean).astype(np.float32)


class PatchFeatures(nn.Module):
    """Pixels from 0 to 255, (rows, *sides, channels), to four features a filter.

    They are the square roots of the means of its positive and negative parts, over the whole image and over
    the middle.
    """

    filters: torch.Tensor
    bias: torch.Tensor

    def __init__(self, filters: Array, bias: Array) -> None:
        super().__init__()
        layout = torch.channels_last if filters.ndim == 4 else torch.channels_last_3d
        self.register_buffer("filters", torch.tensor(filters).contiguous(memory_format=layout))
        self.register_buffer("bias", torch.tensor(bias))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        pixels = _reduced(images)
        stride = 1 if pixels.shape[2] <= _DENSE_SIDE else 2
        convolve = functional.conv2d if pixels.ndim == 4 else functional.conv3d
        maps = convolve(pixels, self.filters, self.bias, stride).movedim(1, -1)
        axes = tuple(range(1, maps.ndim - 1))
        middle = (slice(maps.shape[1] // 4, maps.shape[1] - maps.shape[1] // 4),) * len(axes)
        signed, absolute = (
            torch.cat([each.mean(axes), each[:, *middle].mean(axes)], 1) for each in (maps, maps.abs())
        )
        parts = torch.cat([absolute + signed, absolute - signed], 1) / 2
        return (parts + ROOT_OFFSET).sqrt()


def learn_filters(images: Images, rng: np.random.Generator) -> tuple[Array, Array]:
    """Filters, (FILTERS, channels, *sides), and biases that give these images' patches mean 0 and SD 1."""
    axes = images.ndim - 2
    if axes == 2:
        count = _SAMPLED_PIXELS // min(images.shape[1], _LARGEST_SIDE) ** 2
    else:
        count = _SAMPLED_VOXELS // min(images.shape[1], _LARGEST_VOLUME) ** 3
    count = min(max(count, 1), len(images))
    rows = np.sort(rng.choice(len(images), count, replace=False))
    pixels = torch.cat([_reduced(torch.tensor(images[part])) for part in np.array_split(rows, min(count, 8))])
    side = 5 if pixels.shape[2] > 8 and axes == 2 else 3
    patches = Patches.of(pixels, side, _WHITENING_RIDGE)
    return patches.filters(_spherical_k_means((patches.values - patches.mean) @ patches.whitening, rng))


def _spherical_k_means(points: Array, rng: np.random.Generator) -> Array:
    """``FILTERS`` directions, each the sum of the points that lie closest to it or to its opposite."""
    centres = rng.normal(size=(FILTERS, points.shape[1]))
    for _ in range(_ROUNDS):
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
        cosines = points @ centres.T
        nearest = np.abs(cosines).argmax(1)
        np.add.at(centres, nearest, points * np.sign(cosines[np.arange(len(points)), nearest, None]))
    return centres


def _reduced(images: torch.Tensor) -> torch.Tensor:
    """Pixels from -1 to 1, (rows, channels, *sides), with no side over the largest."""
    flat = images.ndim == 4
    pixels = images.movedim(-1, 1).float()
    factor = math.ceil(images.shape[1] / (_LARGEST_SIDE if flat else _LARGEST_VOLUME))
    if factor > 1:
        pixels = (functional.avg_pool2d if flat else functional.avg_pool3d)(pixels, factor)
    return pixels / 127.5 - 1
