"""How a prediction for a new group averages over its random intercept.

On a curved link the average depends on the intercepts' SD: for counts it is ``exp(eta + sd^2 / 2)``. That
goes wrong in two ways. With few groups the SD's posterior has so long a tail that this has no mean. And
where the intercepts are far from normal, as when many patients never have an event, the SD is huge although
no group's mean is. So the average is taken at one SD, and is checked against the observed mean.
"""

from dataclasses import replace

import numpy as np

from semireg.families import Family
from semireg.families.response import Response
from semireg.util.arrays import Array
from semireg.util.records import Record, has_shape, require

FEW_GROUPS = 30  # with fewer, the posterior of their mean is too heavy in its tails to average a link over
# How far the mean prediction may be from the observed mean, as a log ratio, with few groups and with many.
_OFF_WITH_FEW, _OFF_WITH_MANY = 0.02, 0.1
_GROSSLY_OFF, _STANDARD_ERRORS = np.log(1.5), 1.5  # past both, the intercepts are not normal
_MOST_ROWS = 2_000  # that stand for all
_HALVINGS, _LONGEST_SHIFT = 30, 200.0


class GroupAverage(Record, tag="group_average"):
    """Each array has an entry for each grouping.

    A prediction averages over normal intercepts with these ``sds`` and ``shifts`` as their means. In its
    interval, their variance moves in proportion as the log SD leaves ``log_sds``, unless they are not
    ``normal``.
    """

    sds: Array
    shifts: Array
    log_sds: Array
    normal: bool = True

    def validate(self) -> None:
        require(all(has_shape(a, len(self.sds)) for a in (self.sds, self.shifts, self.log_sds)), "groups")

    def variances(self, sds: Array) -> Array:
        """The variances to average over, for draws of the SDs: (groupings, draws). It is the delta method."""
        moves = 2 * (np.log(sds) - self.log_sds[:, None]) * self.normal
        return self.sds[:, None] ** 2 * (1 + moves).clip(0)

    def matched(
        self, family: Family, response: Response, eta: Array, aux: Array, codes: Array
    ) -> GroupAverage:
        """Shifted to give the observed mean on the training rows, if it is clearly off.

        ``eta`` is their link scale without intercepts, and ``codes`` their groups, (rows, groupings).
        """
        counts, spread = codes.max(0) + 1, np.array([np.linalg.norm(self.sds)])
        # Each of these rows stands for a run of neighbours on the link scale.
        order = np.argsort(eta)
        starts = np.arange(0, len(eta), 1 + len(eta) // _MOST_ROWS)
        points = np.add.reduceat(eta[order], starts) / np.diff(starts, append=len(eta))

        def excess(shift: float, weights: Array) -> float:
            found = family.mean(points[:, None] + shift, aux, spread).reshape(-1, len(points))
            predicted = family.expected_value(found.T) @ np.add.reduceat(weights[order], starts)
            return float(np.log(max(predicted, 1e-300) / (weights @ response.value)))

        by_row = excess(0.0, response.weights)
        by_group = excess(0.0, response.weights / np.bincount(codes[:, 0], response.weights)[codes[:, 0]])
        # Where large groups differ from small ones, a new group's mean is rightly not that of the rows.
        off = float(np.median([0.0, by_row, by_group]))
        miss, allowed = (by_row, _OFF_WITH_FEW) if counts.min() < FEW_GROUPS else (off, _OFF_WITH_MANY)
        if abs(miss) < allowed:
            return self
        low, high = -_LONGEST_SHIFT, _LONGEST_SHIFT
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if excess(middle, response.weights) > 0 else (middle, high)
        # Each grouping takes its share in the sampling variance of ``mean + sd^2 / 2``.
        errors = (self.sds**2 + self.sds**4 / 2) / counts + 1e-12
        normal = abs(off) < max(_GROSSLY_OFF, _STANDARD_ERRORS * np.sqrt(errors.sum()))
        return replace(self, shifts=middle * errors / errors.sum(), normal=bool(normal))
