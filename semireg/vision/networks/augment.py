"""Random changes to training images, made on the device. Batches are (rows, height, width, 3)."""

import numpy as np
import torch

from semireg.vision.networks.ensemble import VIEWS

_ROWS_A_DRAW = 16


def view(images: torch.Tensor, number: int) -> torch.Tensor:
    """One of the square's eight symmetries; number 0 changes nothing."""
    images = images.transpose(1, 2) if number & 4 else images
    axes = [axis for axis in (1, 2) if number & axis]
    return images.flip(axes) if axes else images


def augmented(images: torch.Tensor, kind: str, shift: float, rng: np.random.Generator) -> torch.Tensor:
    """Shift the images and, for "dihedral", also flip and turn them.

    Shifts are at most the share ``shift`` of the side and wrap around, so no pixel is lost. Rows share a
    draw in small parts, since whole-slice copies cost far less than indexing each pixel.
    """
    if kind == "none":
        return images
    reach = int(shift * images.shape[1])
    parts = []
    for part in images.split(_ROWS_A_DRAW):
        turned = view(part, int(rng.integers(VIEWS))) if kind == "dihedral" else part
        parts.append(turned.roll(rng.integers(-reach, reach + 1, 2).tolist(), (1, 2)))
    return torch.cat(parts)
