"""Floats as the numbers that were meant, without the traces of how they were stored."""

import numpy as np
from pandas.api.extensions import ExtensionArray

from semireg.util.arrays import Array

LARGEST = 1e150  # squares of larger numbers overflow
_SINGLE_BYTES, _SINGLE_DIGITS = 4, 7  # the size of a float32, and the decimal digits that it holds
_SAS_ZERO, _SAS_ZERO_SPREAD = 16.0**-65, 1e-3  # the spread, as a share, admits a printed 5.4e-79
# The most that rounding noise moves a result of arithmetic in float32 and in float64.
_SINGLE_NOISE, _DOUBLE_NOISE = 1e-4, 1e-9
_NOISE_SHARE = 1e-3  # of the smallest real step between values
_TYPED_DIGITS = 5  # rounding noise never yields a number this short


def as_floats(array: ExtensionArray) -> Array:
    """As float64, with NaN where a value is missing."""
    values = array.to_numpy(np.float64, na_value=np.nan)
    if array.dtype.kind == "f" and getattr(array.dtype, "itemsize", None) == _SINGLE_BYTES:
        return _as_typed(values)
    zeros = is_sas_zero(values)
    return np.where(zeros, 0.0, values) if np.any(zeros) else values


def is_sas_zero(values: Array | float) -> Array | np.bool:
    """pandas reads each zero in a SAS transport file as the smallest IBM float, 5.4e-79."""
    return np.abs(values - _SAS_ZERO) < _SAS_ZERO_SPREAD * _SAS_ZERO


def _as_typed(values: Array) -> Array:
    """A float32 0.7 becomes 0.7 and not 0.699999988, which would fail ``x >= 0.7``."""
    with np.errstate(all="ignore"):
        scale = 10 ** (_SINGLE_DIGITS - 1 - np.floor(np.log10(np.abs(values)))).clip(0)
        short = np.rint(values * scale) / scale
        return np.where(short.astype(np.float32) == values, short, values)


def without_noise(distinct: Array) -> Array:
    """Give one value to those that differ only by rounding noise, as 0.3 - 0.2 and 0.2 - 0.1 do.

    Steps are noise only if all of them are far smaller than every other step, which spares measurements.
    """
    values = np.unique(distinct[np.isfinite(distinct)])
    steps = np.diff(values)
    is_noise = steps <= _largest_noise(values)
    for place in np.flatnonzero(is_noise):
        is_noise[place] = not _are_short(values[place], values[place + 1])
    if not is_noise.any():
        return distinct
    noise = steps[is_noise].max()
    if noise > _NOISE_SHARE * steps[~is_noise].min(initial=np.abs(values).max()):
        return distinct
    cluster = np.append(0, np.cumsum(~is_noise))
    centres = np.bincount(cluster, values) / np.bincount(cluster)
    decimals = int(-np.log10(10 * noise))  # the last that the noise leaves alone
    rounded = np.array([round(centre, decimals) for centre in centres.tolist()])
    places = np.searchsorted(values, distinct).clip(max=len(values) - 1)
    return np.where(np.isfinite(distinct), rounded[cluster[places]], distinct)


def nearest_but_for_noise(value: float, known: Array) -> int:
    """The place of the ``known`` value that differs from ``value`` only by rounding noise, or -1."""
    place = int(np.abs(known - value).argmin())
    smallest_step = np.diff(np.sort(known)).min(initial=np.inf)
    limit = min(_largest_noise(np.array([value])), _NOISE_SHARE * smallest_step)
    return place if abs(known[place] - value) <= limit and not _are_short(known[place], value) else -1


def _largest_noise(values: Array) -> float:
    with np.errstate(over="ignore"):
        single = values.astype(np.float32).astype(float)
    were_single = np.all((single == values) | (_as_typed(single) == values))
    return _SINGLE_NOISE if were_single else _DOUBLE_NOISE


def _are_short(*values: float) -> bool:
    return all(float(f"{value:.{_TYPED_DIGITS}g}") == value for value in values)
