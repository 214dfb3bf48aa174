"""One scale for a column of deep images. It is learnt once, so a picture's value depends on no other."""

import math
from enum import IntEnum

import numpy as np

from semireg.util.arrays import Array
from semireg.vision.reading.form import Scale

WHITE = 255
# Whole numbers that stop short of this could be 10-bit, 12-bit or 14-bit data, or a dark 16-bit picture.
SURELY_16_BIT = 2**14
DARKEST_WHITE = 16  # fractions that stop below this are an overshoot or a z-score, not levels up to 255
_FULL_SCALES = (1, 255, 4095, 65535)
_IGNORED_SHARE = 0.01  # of the training images, at either end, so that a stray one does not set the scale
_MARGIN = 0.1  # of the range, so that a new picture can be darker or brighter than any in training
_FEWEST_STEPS = 5  # the ends are rounded to a power of ten that goes at least this often into the range


class Numbers(IntEnum):
    """What a picture's pixels are."""

    BYTES = 0  # 8-bit by type
    WHOLE = 1  # and none is negative
    WIDENED = 2  # 8-bit levels, multiplied to fill 16 bits
    SHARES = 3  # fractions from 0 to 1
    REAL = 4  # other fractions, and none is negative
    SIGNED = 5


# What decoding notes of each image, and the cache keeps. ``most`` is its largest number, and ``low`` and
# ``high`` are its range once resized. ``depth`` is the number of bits that it was reduced to 8 from, or 0.
FACTS = np.dtype(
    [("numbers", "u1"), ("colour", "?"), ("depth", "u1"), ("most", "<f4"), ("low", "<f4"), ("high", "<f4")]
)
type Facts = tuple[Numbers, bool, int, float, float, float]


def learn_scale(facts: Array) -> Scale:
    """Pictures that use most of their type's range keep that range. Others get their own, rounded."""
    numbers, most = facts["numbers"], facts["most"][facts["numbers"] != Numbers.BYTES].max(initial=0)
    full = next((full for full in _FULL_SCALES if most <= full), None)
    if Numbers.SIGNED in numbers or (Numbers.REAL in numbers and most < DARKEST_WHITE):
        full = None
    whole = full not in (None, 1) and Numbers.REAL not in numbers
    factors = np.nan_to_num(gains(facts, Scale(0, 1, full, whole)), nan=1)
    low = float(np.quantile(factors * facts["low"], _IGNORED_SHARE, method="lower"))
    high = float(np.quantile(factors * facts["high"], 1 - _IGNORED_SHARE, method="higher"))
    if full and high - low > full / 2:
        return Scale(0.0, float(full), full, whole)
    span = high - low or abs(high) or 1.0
    step = 10.0 ** math.floor(math.log10(span / _FEWEST_STEPS))
    low, high = math.floor((low - _MARGIN * span) / step), math.ceil((high + _MARGIN * span) / step)
    return Scale(low * step, high * step, full, whole)


def gains(facts: Array, scale: Scale) -> Array:
    """What takes each image's numbers to the column's units. NaN means that nothing can tell."""
    numbers, most = facts["numbers"], facts["most"]
    factors = np.ones(len(facts), np.float32)
    factors[numbers == Numbers.BYTES] = scale.full / WHITE if scale.full else np.nan
    if scale.whole:
        factors[numbers == Numbers.SHARES] = scale.full
    if scale.full == 1:
        whole = (numbers == Numbers.WHOLE) & (most > 1)
        factors[whole] = np.where(most[whole] <= WHITE, 1 / WHITE, np.nan)
        factors[(numbers == Numbers.WIDENED) | (whole & (most >= SURELY_16_BIT))] = 1 / 65535
    return factors


def to_levels(images: Array, factors: Array, scale: Scale) -> Array:
    """Put float32 images on the nets' scale, in place. ``factors`` are their gains."""
    images *= factors.reshape(factors.shape + (1,) * (images.ndim - factors.ndim))
    images -= scale.low
    images *= WHITE / (scale.high - scale.low)
    return images.clip(0, WHITE, out=images)
