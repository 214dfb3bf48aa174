"""``s(x)``: a natural cubic spline, penalised by its integrated squared second derivative."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
lazy from scipy.interpolate import CubicSpline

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
from semireg.util.arrays import Array

MAX_KNOTS = 200
_NEW = 1e-9  # the share of a column's sum of squares that earlier columns must leave


class Smooth(Term, tag="term.smooth"):
    """Column ``j`` is the spline through ``heights[:, j]``, times column ``curve[j]`` of ``by``."""

    covers: str
    expression: Expression
    by: Coded | None
    knots: Array
    heights: Array
    curve: Array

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
        return _natural(self.knots, self.heights)

    def columns(self, table: Table) -> Columns:
        place, x = pd.factorize(_unit_interval(self.expression.numbers(table), self.knots))
        inside = x.clip(0, 1)
        values = self._spline(inside)
        if (beyond := x != inside).any():
            values[beyond] += (x - inside)[beyond, None] * self._spline(inside[beyond], 1)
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

    @classmethod
    def from_call(cls, call: Call, table: Table) -> Self:
        settings = call.settings(k=10, by=None)
        check_count(f"k in {call.label}", settings["k"], 3, MAX_KNOTS)
        expression = call.only_argument().freeze(table)
        values = np.unique(expression.numbers(table))
        if len(values) < 3:
            raise SemiregError(
                f"{call.label} needs at least three distinct values, but {expression.label} has "
                f"{len(values)}. Use it as a linear term."
            )
        knots = np.quantile(values, np.linspace(0, 1, min(settings["k"], len(values))))
        if np.diff(knots).min() < 1e-12 * np.ptp(knots):
            raise SemiregError(
                f"the values in {call.label} span too many orders of magnitude. Take their log."
            )
        by = settings["by"] and Evaluated(Factor(settings["by"]), table).coded(reduced=False)
        if by and not by.levels and (len(by.names) > 1 or not by.columns(table).any()):
            raise SemiregError(
                f"by= in {call.label} must be categories, or one column of numbers that are not all zero."
            )
        check_width(call.label, table.size, len(knots) * (len(by.names) if by else 1))
        return cls(call.label, expression, by, knots)

    def learn(self, context: FitContext) -> FitContext:
        table, unit = context.table, context.regression.effect_scale
        x = _unit_interval(self.expression.numbers(table), self.knots)
        masks = np.ones((table.size, 1)) if self.by is None else self.by.columns(table)
        lines = self._new_lines(context, x, masks)
        has_slope = frozenset(self.expression.columns) in context.linear_inputs
        if has_slope and 0 < lines[:, 1].sum() < len(lines) and self.by is not None:
            raise SemiregError(
                f"beside {self.label}, the linear term in {self.expression.label} would describe "
                f"one level of {self.by.expression.label} only. Drop it: each curve has its own slope."
            )
        trend = has_slope and not lines[:, 1].any()
        # Weighted as the likelihood weights rows, the slope beside the smooth stays that of a plain line.
        weights = row_information(context.regression) if trend else np.ones(table.size)
        penalised = _penalised_basis(self.knots, x, weights)
        line = np.column_stack(
            [np.ones(len(self.knots)), (_unit_interval(self.knots, self.knots) - x.mean()) / x.std()]
        )
        size = 1.0 if self.by is None or self.by.levels else float(np.sqrt(np.mean(masks**2)))
        heights, curve, blocks = [], [], []
        for index, new in enumerate(lines):
            name = f"{self.label}[{self.by.levels[index]}]" if self.by and self.by.levels else self.label
            heights += [line[:, new] / size, penalised / size]
            curve += [index] * (new.sum() + penalised.shape[1])
            blocks += [Block(name, int(new.sum()), SLOPE_SD * unit)] if new.any() else []
            blocks += [Block(name, penalised.shape[1], SLOPE_SD * unit, learnt=True)]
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
            np.hstack(heights),
            np.array(curve),
        )
        return context.add(term, term.columns(table))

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


def _penalised_basis(knots: Array, x: Array, weights: Array) -> Array:
    """Heights of splines whose penalty is the identity: centred, free of a trend, and of total variance 1."""
    t = _unit_interval(knots, knots)
    gaps = np.diff(t)
    # The second derivative is linear between knots; this integrates its square, from its inner values.
    penalty = np.diag((gaps[:-1] + gaps[1:]) / 3) + np.diag(gaps[1:-1] / 6, 1) + np.diag(gaps[1:-1] / 6, -1)
    slope_changes = np.linalg.cholesky(penalty)
    heights = np.maximum(t[:, None] - t[1:-1], 0) @ slope_changes
    place, values = pd.factorize(x)
    counts, weights = np.bincount(place) / len(x), np.bincount(place, weights)
    basis, centred = _natural(knots, heights)(values), values - np.average(values, weights=weights)
    trend = (weights * centred) @ basis / (weights @ centred**2)
    basis -= np.outer(values, trend)
    return (heights - np.outer(t, trend) - counts @ basis) / np.sqrt(
        counts @ (basis - counts @ basis) ** 2 @ np.ones(len(trend))
    )
