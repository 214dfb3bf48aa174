"""The scale on which ``s(x)`` is smooth, where ``x`` has a long tail.

On its own scale the tail takes up nearly the whole range, so one penalty cannot let the curve bend among the
other rows. ``asinh((x - centre) / width)`` is linear near its centre and logarithmic away from it.
"""

import numpy as np
from scipy.special import ndtri

from semireg.util.arrays import Array
from semireg.util.records import Record, require

# A column is long-tailed if its quantiles correlate less than this with normal ones, as an exponential's do.
_NEARLY_NORMAL = 0.9
_MOST_QUANTILES = 1000
_WIDTHS = np.geomspace(1e-4, 10, 21)  # in interquartile ranges


class Warp(Record, tag="warp"):
    centre: float
    width: float

    def validate(self) -> None:
        require(np.isfinite(self.centre) and 0 < self.width < np.inf, "knots")

    def __call__(self, x: Array) -> Array:
        return np.arcsinh((x - self.centre) / self.width)

    def slope(self, x: Array) -> Array:
        return 1 / np.hypot(x - self.centre, self.width)


def learn_warp(distinct: Array, low: float, high: float) -> Warp | None:
    """The warp that brings these sorted values nearest to normal, or None if they are near enough.

    Its centre is ``low``, ``high`` or the median: for a tail to the right, to the left or on both sides.
    """
    places = np.unique(np.linspace(0, len(distinct) - 1, _MOST_QUANTILES).astype(int))
    x, normal = distinct[places], ndtri((places + 0.5) / len(distinct))

    def normality(values: Array) -> float:
        return float(np.corrcoef(values, normal)[0, 1])

    if normality((x - low) / (high - low)) >= _NEARLY_NORMAL:
        return None
    lower, median, upper = np.quantile(x, [0.25, 0.5, 0.75]).tolist()
    warps = [
        Warp(centre, float(width)) for centre in (low, median, high) for width in _WIDTHS * (upper - lower)
    ]
    return max(warps, key=lambda warp: normality(warp(x)))
