"""``s(x)``: a natural cubic spline, penalised by its integrated squared second derivative."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
lazy from scipy.interpolate import CubicSpline

from semireg.data.ranges import outer_range
from semireg.data.table import Table
from semireg.errors import SemiregError, check_count
from semireg.formula.call import Call
from semireg.formula.expression import Expression
from semireg.formula.factors import Factor
from semireg.inference.laplace import row_information
from semireg.inference.regression import Block
from semireg.terms.base import TERMS, CallLearner, Columns, Description, FitContext, Term
from semireg.terms.coding import Coded, Evaluated, check_width
from semireg.terms.linear_prior import SLOPE_SD
from semireg.terms.warp import Warp, learn_warp
from semireg.util.arrays import Array

MAX_KNOTS = 200
_IQR_AN_SD = 1.349  # of a normal distribution
_NEW = 1e-9  # the share of a column's sum of squares that earlier columns must leave


class Smooth(Term, tag="term.smooth"):
    """Column ``j`` is the spline through ``heights[:, j]``, times column ``curve[j]`` of ``by``.

    With a ``warp``, the spline is cubic on that scale, and a line adds ``rises[j]`` across the knots.
    """

    covers: str
    expression: Expression
    by: Coded | None
    knots: Array
    heights: Array
    curve: Array
    warp: Warp | None = None
    rises: Array | None = None

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return (self.expression,) if self.by is None else (self.expression, self.by.expression)

    def describe(self, gamma: Array) -> list[Description]:
        by_curve = dict.fromkeys((block.name for block in self.blocks), 0.0)
        for block, effective in zip(self.blocks, gamma, strict=True):
            by_curve[block.name] += effective
        each = [f"{edf:.1f} {name.removeprefix(self.label)}".strip() for name, edf in by_curve.items()]
        covers = f"effective degrees of freedom (edf) {', '.join(each)}; {self.covers}"
        return [Description(self.label, "complex intercept", covers)]

    @cached_property
    def _spline(self) -> CubicSpline:
        return _natural(_warped(self.knots, self.warp), self.heights)

    def columns(self, table: Table) -> Columns:
        place, x = pd.factorize(self.expression.numbers(table))
        inside, knots = x.clip(self.knots[0], self.knots[-1]), _warped(self.knots, self.warp)
        t = _unit_interval(_warped(inside, self.warp), knots)
        values = self._spline(t)
        if (beyond := x != inside).any():
            steps = (x - inside) * (self.warp.slope(inside) if self.warp else 1) / np.ptp(knots)
            values[beyond] += steps[beyond, None] * self._spline(t[beyond], 1)
        if self.rises is not None:
            values += np.outer(_unit_interval(x, self.knots), self.rises)
        return Columns(
            values[place] if self.by is None else values[place] * self.by.columns(table)[:, self.curve]
        )


@TERMS.register
@dataclass(frozen=True)
class SmoothLearner(CallLearner):
    name = "s"

    label: str
    expression: Expression
    by: Coded | None
    knots: Array
    warp: Warp | None

    @classmethod
    def from_call(cls, call: Call, table: Table) -> Self:
        settings = call.settings(k=10, by=None)
        check_count(f"k in {call.label}", settings["k"], 3, MAX_KNOTS)
        expression = call.only_argument().freeze(table)
        values = np.unique(x := expression.numbers(table))
        if len(values) < 3:
            raise SemiregError(
                f"{call.label} needs at least three distinct values, but {expression.label} has "
                f"{len(values)}. Use it as a linear term."
            )
        knots = np.quantile(values, np.linspace(0, 1, min(settings["k"], len(values))))
        knots[[0, -1]] = low, high = outer_range(x)
        warp = learn_warp(values, low, high) if len(values) > len(knots) else None
        if np.diff(_warped(knots, warp)).min() < 1e-12 * np.ptp(_warped(knots, warp)):
            raise SemiregError(
                f"the values in {call.label} span too many orders of magnitude. Take their log."
            )
        by = settings["by"] and Evaluated(Factor(settings["by"]), table).coded(reduced=False)
        if by and not by.levels and (len(by.names) > 1 or not by.columns(table).any()):
            raise SemiregError(
                f"by= in {call.label} must be categories, or one column of numbers that are not all zero."
            )
        check_width(call.label, table.size, len(knots) * (len(by.names) if by else 1))
        return cls(call.label, expression, by, knots, warp)

    @property
    def products(self) -> list[tuple[Expression, ...]]:
        return [(self.expression,)] if self.by is None else [(self.expression,), (self.by.expression,)]

    def learn(self, context: FitContext) -> FitContext:
        table, unit = context.table, context.regression.effect_scale
        values = self.expression.numbers(table)
        x = _unit_interval(values, self.knots)
        masks = np.ones((table.size, 1)) if self.by is None else self.by.columns(table)
        lines = self._new_lines(context, x, masks)
        has_slope = frozenset(self.expression.columns) in context.linear_inputs
        if has_slope and 0 < lines[:, 1].sum() < len(lines) and self.by is not None:
            raise SemiregError(
                f"beside {self.label}, the linear term in {self.expression.label} would describe "
                f"one level of {self.by.expression.label} only. Drop it: each curve has its own slope."
            )
        counts = context.regression.response.weights
        trend = has_slope and not lines[:, 1].any()
        # Weighted as the likelihood weights rows, the slope beside the smooth stays that of a plain line.
        weights = row_information(context.regression) if trend else counts
        line, penalised = self._bases(values, counts, weights)
        size = 1.0 if self.by is None or self.by.levels else float(np.sqrt(np.mean(masks**2)))
        # The line on the warped scale is unpenalised too, and always new.
        lines = np.pad(lines, ((0, 0), (0, line.shape[1] - 2)), constant_values=True)
        parts, curve, blocks = [], [], []
        for index, new in enumerate(lines):
            name = f"{self.label}[{self.by.levels[index]}]" if self.by and self.by.levels else self.label
            parts += [line[:, new] / size, penalised / size]
            curve += [index] * (new.sum() + penalised.shape[1])
            blocks += [Block(name, int(new.sum()), SLOPE_SD * unit)] if new.any() else []
            blocks += [Block(name, penalised.shape[1], SLOPE_SD * unit, learnt=True)]
        heights, (rises,) = np.split(np.hstack(parts), [-1])
        if self.warp is None:  # a line is then a spline too
            heights += np.outer(_unit_interval(self.knots, self.knots), rises)
        covers = "all spline weights"
        if trend:
            covers += f"; the coefficient of {self.expression.label} is only its linear trend"
        term = Smooth(
            self.label,
            tuple(blocks),
            covers,
            self.expression,
            self.by,
            self.knots,
            heights,
            np.array(curve),
            self.warp,
            rises if self.warp else None,
        )
        return context.add(term, term.columns(table))

    def _bases(self, values: Array, counts: Array, weights: Array) -> tuple[Array, Array]:
        """The unpenalised and the penalised columns. Each has its spline's heights, and then its line's rise.

        The unpenalised are a constant, the line and, with a warp, the line on that scale. All but the first
        two are centred and free of a trend. The penalised have the identity as penalty, and total variance 1.
        """
        place, distinct = pd.factorize(values)
        shares, weights = np.bincount(place, counts) / counts.sum(), np.bincount(place, weights)
        x, knots = _unit_interval(distinct, self.knots), _warped(self.knots, self.warp)
        t, at_knots = _unit_interval(_warped(distinct, self.warp), knots), _unit_interval(knots, knots)
        spread = np.sqrt(shares @ (x - shares @ x) ** 2)
        if self.warp:  # a long tail inflates the SD, and a prior per SD would shrink a real slope
            spread = min(spread, np.ptp(np.quantile(x, [0.25, 0.75])) / _IQR_AN_SD)
        constant = np.append(np.ones(len(knots)), 0.0)
        line = (np.append(np.zeros(len(knots)), 1.0) - shares @ x * constant) / spread

        heights = np.column_stack([at_knots, _curves_of_unit_penalty(at_knots)])
        basis = _natural(knots, heights)(t)
        slopes = _trend(basis[:, 1:], t, weights)
        heights[:, 1:], basis[:, 1:] = (
            heights[:, 1:] - np.outer(at_knots, slopes),
            basis[:, 1:] - np.outer(t, slopes),
        )
        variances = shares @ (basis - shares @ basis) ** 2
        rises = -_trend(basis, x, weights)
        columns = np.vstack([heights - shares @ basis - shares @ x * rises, rises])
        warped_line = [columns[:, 0] / np.sqrt(variances[0])] if self.warp else []
        return np.column_stack([constant, line, *warped_line]), columns[:, 1:] / np.sqrt(variances[1:].sum())

    def _new_lines(self, context: FitContext, x: Array, masks: Array) -> Array:
        """For each curve, whether its constant and its slope are new to the unpenalised columns."""
        regression = context.regression
        fixed = np.repeat(
            [not block.learnt for block in regression.blocks], [b.size for b in regression.blocks]
        )
        fixed[regression.layout.linear] = True
        candidates = [column for mask in masks.T for column in (mask, mask * (x - x.mean()))]
        columns = np.column_stack([regression.design[:, fixed], *candidates])
        gram = columns.T @ columns
        gram /= np.sqrt(np.outer(gram.diagonal(), gram.diagonal()).clip(1e-300))
        new = []
        for j in range(len(gram)):
            new.append(gram[j, j] > _NEW)
            if new[-1]:
                gram -= np.outer(gram[j], gram[j]) / gram[j, j]
        return np.reshape(new[fixed.sum() :], (-1, 2))


def _unit_interval(x: Array, knots: Array) -> Array:
    return (x - knots[0]) / (knots[-1] - knots[0])


def _natural(knots: Array, heights: Array) -> CubicSpline:
    return CubicSpline(_unit_interval(knots, knots), heights, bc_type="natural")


def _warped(x: Array, warp: Warp | None) -> Array:
    return warp(x) if warp else x


def _trend(columns: Array, x: Array, weights: Array) -> Array:
    """Each column's slope on ``x``, by weighted least squares."""
    centred = x - np.average(x, weights=weights)
    return (weights * centred) @ columns / (weights @ centred**2)


def _curves_of_unit_penalty(knots: Array) -> Array:
    """Heights of natural splines whose integrated products of second derivatives are the identity."""
    gaps = np.diff(knots)
    # The second derivative is linear between knots; this integrates its square, from its inner values.
    penalty = np.diag((gaps[:-1] + gaps[1:]) / 3) + np.diag(gaps[1:-1] / 6, 1) + np.diag(gaps[1:-1] / 6, -1)
    return np.maximum(knots[:, None] - knots[1:-1], 0) @ np.linalg.cholesky(penalty)
