"""The one description of a column's images: their shape, their type and their scale."""

import math

import numpy as np

from semireg.errors import check_count
from semireg.util.records import Record, require

SMALLEST, LARGEST, LARGEST_VOLUME = 4, 1024, 256


class DoesNotFit(Exception):
    """A training image is in colour, or deep, and the form that was tried for its column is not."""

    def __init__(self, colour: bool, deep: bool) -> None:
        self.colour, self.deep = colour, deep


class Scale(Record, tag="image_scale"):
    """The numbers that the nets see as black and as white, and how other types of picture are converted.

    ``full`` is the column's counterpart of an 8-bit picture's 255: 1, 255, 4095 or 65535. Physical units have
    none. If the column holds ``whole`` numbers, floats from 0 to 1 can only be shares of ``full``.
    """

    low: float
    high: float
    full: int | None = None
    whole: bool = False

    def validate(self) -> None:
        require(0 < self.high - self.low < math.inf and (self.full is None or self.full > 0), "image scales")


class ImageForm(Record, tag="image_form"):
    """Every image of a column is brought to ``shape``, with black at 0 and white at 255.

    An 8-bit column is uint8 and needs no scale. A ``deep`` one is float32. Its ``scale`` is the caller's
    ``window``, or is learnt from the training images; until then it is None.
    ``guesses_depth`` is for models of format 1, which judged each deep picture's scale by its own maximum.
    """

    size: int
    channels: int = 3
    volume: bool = False
    deep: bool = False
    window: tuple[float, float] | None = None
    scale: Scale | None = None
    guesses_depth: bool = False

    def validate(self) -> None:
        check_count("cnn()'s size", self.size, SMALLEST, LARGEST_VOLUME if self.volume else LARGEST)
        require(self.channels in (1, 3) and self.deep == (self.scale is not None), "image scales")

    def check_holds(self, colour: bool, deep: bool) -> None:
        if (colour and self.channels == 1) or (deep and not self.deep):
            raise DoesNotFit(colour, deep)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,) * (3 if self.volume else 2) + (self.channels,)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.deep else np.uint8)

    @property
    def nbytes(self) -> int:
        """Of one image."""
        return math.prod(self.shape) * self.dtype.itemsize
