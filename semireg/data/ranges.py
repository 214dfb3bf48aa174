"""A column's range, stated without any one patient's value, since a saved model holds it.

An extreme that several rows share is kept exactly. Both kinds of range follow a change of units or origin.
"""

import numpy as np

from semireg.util.arrays import Array

FEWEST_ROWS = 5  # that may stand behind a saved value; the usual least cell count in health statistics
_PARTS = 4  # an end of a short column is the mean of one of so many parts
_SAMPLE = 1000  # rows that give a first bound, so that a long column is not sorted


def inner_range(x: Array, frequencies: Array | None = None) -> tuple[float, float]:
    """The means of the few lowest and the few highest values."""
    if frequencies is not None:
        x = x.repeat(frequencies.clip(max=_PARTS * FEWEST_ROWS).astype(np.intp))  # more would change nothing
    return _mean_of_lowest(x), -_mean_of_lowest(-x)


def outer_range(
    x: Array, frequencies: Array | None = None, inner: tuple[float, float] | None = None
) -> tuple[float, float]:
    """The inner range, with each end moved out past every value, by the SD times a power of 2."""
    low, high = inner or inner_range(x, frequencies)
    sd = x.std() if frequencies is None else np.sqrt(np.cov(x, fweights=frequencies, ddof=0))
    gaps = low - x.min(), x.max() - high
    below, above = (float(sd * 2 ** np.ceil(np.log2(gap / sd))) if gap > 0 else 0.0 for gap in gaps)
    return low - below, high + above


def rare_extremes(x: Array) -> set[float]:
    """The least and the greatest value, where very few rows have it."""
    return {float(end) for end in (x.min(), x.max()) if np.count_nonzero(x == end) < FEWEST_ROWS}


def usual_value(x: Array) -> float | None:
    """The value of most of the first rows, if they have one. A nearly constant column always does."""
    head = np.sort(x[: 2 * FEWEST_ROWS])
    middle = head[len(head) // 2]
    return float(middle) if 2 * np.count_nonzero(head == middle) > len(head) else None


def _mean_of_lowest(x: Array) -> float:
    count = min(FEWEST_ROWS, max(len(x) // _PARTS, 1))
    lowest, rest = np.sort(x[:_SAMPLE])[:count], x[_SAMPLE:]
    if len(rest):
        lowest = np.sort(np.append(lowest, rest[rest < lowest[-1]]))[:count]
    return float(lowest[0] + (lowest - lowest[0]).sum() / count)  # exact if they are equal
