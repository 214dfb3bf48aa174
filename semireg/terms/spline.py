"""Natural cubic splines of one column, which ``s()`` and ``te()`` are made of."""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
lazy from scipy.interpolate import CubicSpline

from semireg.data.ranges import outer_range
from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.formula.expression import Expression
from semireg.terms.base import FitContext
from semireg.terms.warp import Warp, learn_warp
from semireg.util.arrays import Array
from semireg.util.records import Record

MAX_KNOTS = 200
_IQR_AN_SD = 1.349  # of a normal distribution
_SINGULAR = 1e-12  # an eigenvalue of the columns' correlations, as a share of the largest
_NEW = 1e-9  # the share of a column's sum of squares that earlier columns must leave


class Splines(Record, tag="splines"):
    """Function ``j`` is the spline through ``heights[:, j]``. It goes on straight beyond the knots.

    With a ``warp``, the spline is cubic on that scale, and a line adds ``rises[j]`` across the knots.
    """

    knots: Array
    heights: Array
    warp: Warp | None = None
    rises: Array | None = None

    @cached_property
    def _spline(self) -> CubicSpline:
        return natural(warped(self.knots, self.warp), self.heights)

    def at(self, points: Array) -> Array:
        """(points, functions)"""
        place, x = pd.factorize(points)
        inside, knots = x.clip(self.knots[0], self.knots[-1]), warped(self.knots, self.warp)
        t = unit_interval(warped(inside, self.warp), knots)
        values = self._spline(t)
        if (beyond := x != inside).any():
            steps = (x - inside) * (self.warp.slope(inside) if self.warp else 1) / np.ptp(knots)
            values[beyond] += steps[beyond, None] * self._spline(t[beyond], 1)
        if self.rises is not None:
            values += np.outer(unit_interval(x, self.knots), self.rises)
        return values[place]


class Margin(NamedTuple):
    """A smooth's input, with its knots and the scale on which it is smooth."""

    expression: Expression
    knots: Array
    warp: Warp | None

    @classmethod
    def learn(cls, label: str, expression: Expression, count: int, table: Table) -> Self:
        """Up to ``count`` knots, spread evenly through the distinct values. ``label`` names the term."""
        expression = expression.freeze(table)
        values = np.unique(x := expression.numbers(table))
        if len(values) < 3:
            raise SemiregError(
                f"{label} needs at least three distinct values, but {expression.label} has "
                f"{len(values)}. Use it as a linear term."
            )
        knots = np.quantile(values, np.linspace(0, 1, min(count, len(values))))
        knots[[0, -1]] = low, high = outer_range(x, table.frequencies)
        warp = learn_warp(values, low, high) if len(values) > len(knots) else None
        if np.diff(warped(knots, warp)).min() < 1e-12 * np.ptp(warped(knots, warp)):
            raise SemiregError(f"the values in {label} span too many orders of magnitude. Take their log.")
        return cls(expression, knots, warp)

    def line(self, distinct: Array, shares: Array) -> Array:
        """The centred line with SD 1, as its heights and then its rise. ``shares`` weight the values."""
        x = unit_interval(distinct, self.knots)
        spread = np.sqrt(shares @ (x - shares @ x) ** 2)
        if self.warp:  # a long tail inflates the SD, and a prior per SD would shrink a real slope
            spread = min(spread, np.ptp(np.quantile(x, [0.25, 0.75])) / _IQR_AN_SD)
        return np.append(np.full(len(self.knots), -shares @ x), 1.0) / spread


def new_columns(context: FitContext, candidates: Array) -> Array:
    """Marks the candidates that neither the model's unpenalised columns nor earlier candidates span."""
    blocks = context.regression.blocks
    fixed = np.repeat([not block.learnt for block in blocks], [block.size for block in blocks])
    # The pooled columns of a wide table have no inputs of their own. They span everything, but are shrunk.
    fixed[: len(context.linear_inputs)] = [j == 0 or bool(own) for j, own in enumerate(context.linear_inputs)]
    columns, count = np.hstack([context.regression.design[:, fixed], candidates]), fixed.sum()
    gram = columns.T @ columns
    gram /= np.sqrt(np.outer(gram.diagonal(), gram.diagonal()).clip(1e-300))
    old, cross = gram[:count, :count], gram[:count, count:]
    left, new = gram[count:, count:] - cross.T @ np.linalg.pinv(old, _SINGULAR, hermitian=True) @ cross, []
    for j in range(len(left)):
        new.append(left[j, j] > _NEW)
        if new[-1]:
            left -= np.outer(left[j], left[j]) / left[j, j]
    return np.array(new)


def unit_interval(x: Array, knots: Array) -> Array:
    return (x - knots[0]) / (knots[-1] - knots[0])


def natural(knots: Array, heights: Array) -> CubicSpline:
    return CubicSpline(unit_interval(knots, knots), heights, bc_type="natural")


def warped(x: Array, warp: Warp | None) -> Array:
    return warp(x) if warp else x


def curves_of_unit_penalty(knots: Array) -> Array:
    """Heights of natural splines whose integrated products of second derivatives are the identity."""
    gaps = np.diff(knots)
    # The second derivative is linear between knots; this integrates its square, from its inner values.
    penalty = np.diag((gaps[:-1] + gaps[1:]) / 3) + np.diag(gaps[1:-1] / 6, 1) + np.diag(gaps[1:-1] / 6, -1)
    return np.maximum(knots[:, None] - knots[1:-1], 0) @ np.linalg.cholesky(penalty)
