"""Floats as the numbers that were meant, without the traces of how they were stored."""

import numpy as np
from pandas.api.extensions import ExtensionArray

from semireg.util.arrays import Array

LARGEST = 1e150  # squares of larger numbers overflow
_SINGLE_BYTES, _SINGLE_DIGITS = 4, 7  # the size of a float32, and the decimal digits that it holds


def as_floats(array: ExtensionArray) -> Array:
    """As float64, with NaN where a value is missing."""
    values = array.to_numpy(np.float64, na_value=np.nan)
    if array.dtype.kind == "f" and getattr(array.dtype, "itemsize", None) == _SINGLE_BYTES:
        return _as_typed(values)
    return values


def _as_typed(values: Array) -> Array:
    """A float32 0.7 becomes 0.7 and not 0.699999988, which would fail ``x >= 0.7``."""
    with np.errstate(all="ignore"):
        scale = 10 ** (_SINGLE_DIGITS - 1 - np.floor(np.log10(np.abs(values)))).clip(0)
        short = np.rint(values * scale) / scale
        return np.where(short.astype(np.float32) == values, short, values)
