"""How a prediction for a new group averages over its random effects.

On a curved link the average depends on the intercepts' SD: for counts it is ``exp(eta + sd^2 / 2)``. That
goes wrong in two ways. With few groups the SD's posterior has so long a tail that this has no mean. And
where the intercepts are far from normal, as when many patients never have an event, the SD is huge although
no group's mean is. So the average is taken at one SD, and is checked against the observed mean.
"""

from dataclasses import replace

import numpy as np

from semireg.families import Family
from semireg.families.response import Response
from semireg.inference.multilevel.effect_draws import FEW_GROUPS
from semireg.model.random_part import RandomPart
from semireg.util.arrays import Array
from semireg.util.records import Record, has_shape, require

# How far the mean prediction may be from the observed mean, as a log ratio, with few groups and with many.
_OFF_WITH_FEW, _OFF_WITH_MANY = 0.02, 0.1
_GROSSLY_OFF, _STANDARD_ERRORS = np.log(1.5), 1.5  # past both, the intercepts are not normal
_MOST_ROWS = 2_000  # that stand for all
_TINY = 1e-200  # the variance on a row where every column of a grouping is zero
_HALVINGS, _LONGEST_SHIFT = 30, 200.0


class GroupAverage(Record, tag="group_average"):
    """``ratios`` and ``shifts`` have an entry for each grouping.

    A prediction averages over normal effects with those ``shifts`` as their means, and ``ratios`` times the
    variance that they have at the parameters ``centre``. In its interval, their variance moves in proportion
    as its log leaves that centre, unless they are not ``normal``.
    """

    ratios: Array
    shifts: Array
    centre: Array
    normal: bool = True

    def validate(self) -> None:
        require(all(has_shape(a, len(self.ratios)) for a in (self.ratios, self.shifts)), "groups")
        require(has_shape(self.centre, len(self.centre)), "groups")

    def variances(self, part: RandomPart, parameters: Array, random: Array | None) -> Array:
        """Those to average over, shaped as ``part.variances``. It is the delta method."""
        central, drawn = (part.variances(own, random) + _TINY for own in (self.centre[None], parameters))
        growth = (1 + np.log(drawn / central)).clip(0) if self.normal else np.ones_like(drawn)
        return self.ratios[:, None, None, None] * central * growth

    def matched(
        self, family: Family, response: Response, eta: Array, aux: Array, variances: Array, codes: Array
    ) -> GroupAverage:
        """Shifted to give the observed mean on the training rows, if it is clearly off.

        ``eta`` is their link scale without the effects, whose ``variances`` are (groupings, rows or 1).
        ``codes`` are their groups, (rows, groupings).
        """
        counts, total = codes.max(0) + 1, np.broadcast_to(variances.sum(0), eta.shape)
        # Each of these rows stands for a run of neighbours.
        order = np.argsort(eta + total / 2)
        starts = np.arange(0, len(eta), 1 + len(eta) // _MOST_ROWS)
        run_lengths = np.diff(starts, append=len(eta))
        points, squares = np.add.reduceat([eta[order], total[order]], starts, 1) / run_lengths
        spread = np.sqrt(squares)[:, None]

        def excess(shift: float, weights: Array) -> float:
            """The log of the mean prediction over the observed mean."""
            found = family.mean(points[:, None] + shift, aux, spread).reshape(-1, len(points))
            predicted = family.expected_value(found.T) @ np.add.reduceat(weights[order], starts)
            return float(np.log(max(predicted, 1e-300) / (weights @ response.value)))

        # Far out on a random slope the observed mean is too noisy to judge by, so those rows count less.
        steady = response.weights * np.exp(total.min() - total).clip(_TINY)
        by_row = excess(0.0, steady)
        by_group = excess(0.0, steady / np.bincount(codes[:, 0], steady)[codes[:, 0]])
        # Where large groups differ from small ones, a new group's mean is rightly not that of the rows.
        off = float(np.median([0.0, by_row, by_group]))
        if counts.min() < FEW_GROUPS:
            weights, miss, allowed = response.weights, excess(0.0, response.weights), _OFF_WITH_FEW
        else:
            weights, miss, allowed = steady, off, _OFF_WITH_MANY
        if abs(miss) < allowed:
            return self
        low, high = -_LONGEST_SHIFT, _LONGEST_SHIFT
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if excess(middle, weights) > 0 else (middle, high)
        # Each grouping takes its share in the sampling variance of ``mean + sd^2 / 2``.
        errors = (variances.mean(1) + variances.mean(1) ** 2 / 2) / counts + 1e-12
        normal = abs(off) < max(_GROSSLY_OFF, _STANDARD_ERRORS * np.sqrt(errors.sum()))
        return replace(self, shifts=middle * errors / errors.sum(), normal=bool(normal))
