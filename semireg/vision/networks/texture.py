"""The built-in net's first layer: fixed filters whose responses are rectified and averaged over small cells.

Neighbouring pixels are so alike that a net takes thousands of steps to look past tone to fine texture, and
meanwhile memorises its rows. These filters are random directions among whitened patches, so texture counts
from the first step.
"""

import math

import torch
from torch import nn
from torch.nn import functional

from semireg.vision.networks.ensemble import SMALLEST_TEXTURED
from semireg.vision.networks.patches import ROOT_OFFSET, Patches

_FILTERS, _SIDE = 32, 3
_WHITENING_RIDGE = 0.003
# From this size on, pixels are first averaged in blocks. The finest detail is mostly noise and compression.
_HALVED_FROM, _LARGEST_SIDE = 96, 256
_CELLS, _SMALLEST_CELL = 16, 4  # along a side; in pixels
_NUMBERS_A_PASS = 2**20  # a processor is fastest when the responses stay in its cache


class Texture(nn.Module):
    """(rows, channels, size, size) to (rows, ``width``, ``side``, ``side``).

    Each filter gives two maps: the square roots of the means of its positive and of its negative part.
    """

    filters: torch.Tensor
    bias: torch.Tensor

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        self.block = 1 if size < _HALVED_FROM else max(2, math.ceil(size / _LARGEST_SIDE))
        pixels = size // self.block
        self.stride = 2 if size == SMALLEST_TEXTURED else 1
        responses = (pixels - _SIDE) // self.stride + 1
        self.cell = max(math.ceil(responses / _CELLS), _SMALLEST_CELL)
        self.width, self.side = 2 * _FILTERS, math.ceil(responses / self.cell)
        self.rows_a_pass = max(_NUMBERS_A_PASS // (_FILTERS * responses**2), 1)
        self.register_buffer("filters", torch.zeros(_FILTERS, channels, _SIDE, _SIDE))
        self.register_buffer("bias", torch.zeros(_FILTERS))

    def patches(self, pixels: torch.Tensor) -> Patches:
        """Those that the filters meet in these images."""
        return Patches.of(self._reduced(pixels), _SIDE, _WHITENING_RIDGE)

    def draw_filters(self, patches: Patches) -> None:
        directions = torch.randn(_FILTERS, len(patches.mean), dtype=torch.float64).numpy()
        for buffer, values in zip((self.filters, self.bias), patches.filters(directions), strict=True):
            buffer.copy_(torch.from_numpy(values))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # A whitened filter takes small differences of large numbers, which 16 bits would round away.
        with torch.autocast(pixels.device.type, enabled=False):
            parts = pixels.split(self.rows_a_pass) if pixels.device.type == "cpu" else [pixels]
            return torch.cat([self._maps(part) for part in parts])

    def _maps(self, pixels: torch.Tensor) -> torch.Tensor:
        responses = functional.conv2d(self._reduced(pixels), self.filters, self.bias, self.stride)
        signed = functional.avg_pool2d(responses, self.cell, ceil_mode=True)
        absolute = functional.avg_pool2d(responses.abs(), self.cell, ceil_mode=True)
        return (torch.cat([absolute + signed, absolute - signed], 1) / 2 + ROOT_OFFSET).sqrt()

    def _reduced(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels if self.block == 1 else functional.avg_pool2d(pixels, self.block)
