"""The networks' layers. A trunk maps (rows, channels, *sides) to features; a head is linear in those."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from semireg.util.arrays import Array
from semireg.vision.networks.augment import view
from semireg.vision.networks.texture import Texture

# Which images are in which row, as booleans (rows, images). None is one image a row.
type Membership = torch.Tensor | None


def built_in(size: int, channels: int = 3, textured: bool = False) -> nn.Sequential:
    """A small net whose depth follows the image's size.

    Its first layer is a ``Texture``, or else is learnt, as for tiny images and in format 1. That layer makes
    the map small at once, and each block pools before its batch norm and activation. Both cut memory
    traffic, which is what limits a processor. Pooling by the mean, not the maximum, reads faint traits in
    noisy images far better.
    """
    layers: list[nn.Module]
    if textured:
        texture = Texture(size, channels)
        side, width, wanted = texture.side, 64 if size > 32 else 32, 64
        layers = [
            texture,
            nn.BatchNorm2d(texture.width, affine=False),
            nn.Conv2d(texture.width, width, 1, bias=False),
        ]
    else:
        stride = max(size // 32, 2)
        side, width, wanted, kernel = size // stride, 32 if size > 32 else 16, 32, max(stride, 4)
        layers = [nn.Conv2d(channels, width, kernel, stride, (kernel - stride) // 2, bias=False)]
    layers += _rectified(width)
    while side > 4:
        # Saved weights are named by position, and the identity keeps the place of a pooling layer.
        layers += [PooledConvolution(width, wanted), nn.Identity(), *_rectified(wanted)]
        side, width, wanted = (side + 1) // 2, wanted, min(2 * wanted, 128 if size > 64 else 64)
    return nn.Sequential(*layers, nn.Conv2d(width, width, 3, padding=1, bias=False), *_rectified(width))


def built_in_3d(size: int, channels: int) -> nn.Module:
    """The same plan for a volume. No map is wider than 23, since each voxel of it costs 27 products."""
    stride = max(size // 16, 2)
    side, width, kernel = size // stride, 16, max(stride, 4)
    layers: list[nn.Module] = [nn.Conv3d(channels, width, kernel, stride, (kernel - stride) // 2, bias=False)]
    layers += _rectified(width, nn.BatchNorm3d)
    while side > 4:
        wider = min(2 * width, 64)
        layers += [nn.Conv3d(width, wider, 3, 2, 1, bias=False), *_rectified(wider, nn.BatchNorm3d)]
        side, width = (side + 1) // 2, wider
    return nn.Sequential(*layers, nn.Conv3d(width, 64, 3, 1, 1, bias=False), *_rectified(64, nn.BatchNorm3d))


class PooledConvolution(nn.Conv2d):
    """A 3 x 3 convolution, then the mean of each 2 x 2 block.

    On an even side that equals one 4 x 4 convolution with stride 2, which takes 16 products in place of 36.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        if maps.shape[2] % 2:
            return functional.avg_pool2d(super().forward(maps), 2, ceil_mode=True)
        kernel = functional.avg_pool2d(self.weight, 2, stride=1, padding=1)
        return functional.conv2d(maps, kernel, stride=2, padding=1)


def _rectified(width: int, norm: Callable[[int], nn.Module] = nn.BatchNorm2d) -> list[nn.Module]:
    return [norm(width), nn.ReLU(inplace=True)]


def kovylov2021(size: int, channels: int = 3) -> nn.Module:
    """Kovylov's (2021) net up to its output unit, with which it has 419,489 parameters at size 128."""
    layers: list[nn.Module] = []
    for before, after in pairwise((channels, 32, 32, 64, 64, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.Tanh(), nn.BatchNorm2d(after), nn.MaxPool2d(2)]
    layers.append(nn.Flatten())
    for before in (128 * (size // 32) ** 2, 128):
        layers += [nn.Linear(before, 128), nn.Tanh(), nn.BatchNorm1d(128), nn.Dropout(0.3)]
    return nn.Sequential(*layers)


class Standardise(nn.Module):
    """Centre and scale the last axis."""

    mean: torch.Tensor
    sd: torch.Tensor

    def __init__(self, mean: Array, sd: Array) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32))
        self.register_buffer("sd", torch.tensor(sd, dtype=torch.float32))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if values.ndim == 2:
            return (values - self.mean) / self.sd
        # Broadcasting over whole lines of pixels, not over three channels, lets the loops vectorise.
        mean, sd = self.mean.repeat(values.shape[-2], 1), self.sd.repeat(values.shape[-2], 1)
        return values.to(torch.float32, copy=True).sub_(mean).div_(sd)


class Encoder(nn.Module):
    """Pixels from 0 to 255, (rows, *sides, channels), to float32 features, averaged over ``views``."""

    def __init__(
        self, trunk: nn.Module, standardise: Standardise, views: int, layout: torch.memory_format | None
    ) -> None:
        super().__init__()
        self.standardise, self.trunk, self.views = standardise, trunk, views
        self.layout = layout or torch.contiguous_format
        self.to(dtype=torch.float32, memory_format=layout or torch.preserve_format)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.views == 1:
            return self._features(images)
        return torch.stack([self._features(view(images, number)) for number in range(self.views)]).mean(0)

    def _features(self, images: torch.Tensor) -> torch.Tensor:
        channels = len(self.standardise.mean)
        if images.shape[-1] != channels:  # a pretrained net takes what it was trained on
            images = images.float().mean(-1, keepdim=True).expand(*images.shape[:-1], channels)
        pixels = self.standardise(images).movedim(-1, 1).contiguous(memory_format=self.layout)
        features = self.trunk(pixels).float()
        places = tuple(range(2, features.ndim))
        return features.mean(places) if len(places) > 1 else features.reshape(len(images), -1)


class Network(nn.Module):
    """A body that gives features, and a linear head that starts at zero and stays in float32.

    With ``membership``, a row's features are the weighted mean of its images'. A net that ``attends`` learns
    the weights (Ilse, Tomczak and Welling, 2018), so that one telling image can outweigh many dull ones.
    """

    def __init__(self, body: nn.Module, features: int, outputs: int, attends: bool = False) -> None:
        super().__init__()
        self.body = body
        self.weight = nn.Parameter(torch.zeros(features, outputs, dtype=torch.float32))
        self.bias = nn.Parameter(torch.zeros(outputs, dtype=torch.float32))
        self.attention = nn.Parameter(torch.zeros(features, dtype=torch.float32)) if attends else None

    def forward(
        self, inputs: torch.Tensor, membership: Membership = None, precision: torch.dtype | None = None
    ) -> torch.Tensor:
        features = self.features(inputs, membership, precision)
        with torch.autocast(inputs.device.type, enabled=False):
            return torch.addmm(self.bias, features, self.weight)

    def features(
        self, inputs: torch.Tensor, membership: Membership = None, precision: torch.dtype | None = None
    ) -> torch.Tensor:
        with torch.autocast(inputs.device.type, precision, enabled=precision is not None):
            features = self.body(inputs)
        with torch.autocast(inputs.device.type, enabled=False):
            return features if membership is None else shares(self.salience(features), membership) @ features

    def salience(self, features: torch.Tensor) -> torch.Tensor:
        """The log of each image's weight in its row."""
        return features.new_zeros(len(features)) if self.attention is None else features @ self.attention


def shares(salience: torch.Tensor, membership: torch.Tensor) -> torch.Tensor:
    """(rows, images), where each row sums to 1."""
    return torch.where(membership, salience, -torch.inf).softmax(1)


def row_means(values: torch.Tensor, membership: Membership) -> torch.Tensor:
    return values if membership is None else shares(values.new_zeros(len(values)), membership) @ values
