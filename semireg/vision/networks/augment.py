"""Random changes to training images, made on the device.

Batches are (rows, *sides, channels). A volume is changed within its first two axes, the axial plane.
"""

import math

import numpy as np
import torch

from semireg.util.arrays import Array
from semireg.vision.networks.ensemble import VIEWS

_ROWS_A_DRAW = 16


def view(images: torch.Tensor, number: int) -> torch.Tensor:
    """One of the square's eight symmetries; number 0 changes nothing."""
    images = images.transpose(1, 2) if number & 4 else images
    axes = [axis for axis in (1, 2) if number & axis]
    return images.flip(axes) if axes else images


def draw_changes(
    kind: str, shift: float, steps: int, batch: int, side: int, rng: np.random.Generator
) -> Array:
    """An epoch's random changes, (steps, parts of a batch, 3): a view, and a shift along each axis.

    Shifts are at most the share ``shift`` of the side. Only "dihedral" flips and turns.
    """
    shape, reach = (steps, math.ceil(batch / _ROWS_A_DRAW)), int(shift * side)
    views = rng.integers(VIEWS if kind == "dihedral" else 1, size=shape)
    return np.dstack([views, rng.integers(-reach, reach + 1, (*shape, 2))])


def augmented(images: torch.Tensor, changes: torch.Tensor) -> torch.Tensor:
    """Apply one step's changes. Shifts wrap around, so no pixel is lost."""
    if changes.device.type != "cpu":
        return by_indexing(images, changes)
    # Rows share a draw in parts, since a processor copies whole slices far faster than it indexes pixels.
    parts = zip(images.split(_ROWS_A_DRAW), changes.tolist(), strict=False)
    return torch.cat([view(part, number).roll(shifts, (1, 2)) for part, (number, *shifts) in parts])


def by_indexing(images: torch.Tensor, changes: torch.Tensor) -> torch.Tensor:
    """The same for a GPU, where reading the changes would make the step wait."""
    rows, side = torch.arange(len(images), device=images.device), images.shape[1]
    number, down, across = changes[rows // _ROWS_A_DRAW].T[..., None, None]
    places = torch.arange(side, device=images.device)
    line, column = (places[:, None] - down) % side, (places - across) % side
    line, column = (
        torch.where(number & axis > 0, side - 1 - place, place) for axis, place in ((1, line), (2, column))
    )
    turned = number & 4 > 0
    return images[rows[:, None, None], torch.where(turned, column, line), torch.where(turned, line, column)]
