"""Put the slices of a series in order, by their place in the patient."""

import numpy as np

from semireg.errors import SemiregError
from semireg.util.arrays import Array

_PARALLEL = 0.01  # the most that two slices' direction cosines may differ
_SAME_PLACE = 1e-3  # millimetres
_WIDEST_GAP = 1.5  # times the narrowest; a missing slice makes it 2
_TO_RAS = np.diag([-1.0, -1.0, 1.0])  # DICOM's axes point left, posterior and superior


def stacked(orientations: Array, positions: Array) -> tuple[Array, Array]:
    """The slices' order, and a ``Volume``'s directions. The arguments are (slices, 6) and (slices, 3)."""
    if np.ptp(orientations, axis=0).max() > _PARALLEL:
        raise SemiregError("mixes slices in different planes, as a scout view does; keep one series")
    along_row, down_column = orientations[0].reshape(2, 3)
    normal = np.cross(along_row, down_column)
    order = np.argsort(positions @ normal)
    gaps = np.diff((positions @ normal)[order])
    if gaps.min() < _SAME_PLACE:
        raise SemiregError("has several slices at one position: copies, phases or echoes; keep one of each")
    if gaps.max() > _WIDEST_GAP * gaps.min():
        raise SemiregError(
            f"has a missing slice, or uneven spacing, after slice {gaps.argmax() + 1} of {len(order)} in "
            "order of position"
        )
    return order, _TO_RAS @ np.column_stack([normal, down_column, along_row])
