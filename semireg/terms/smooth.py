"""``s(x)``: a natural cubic spline, penalised by its integrated squared second derivative."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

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
from semireg.terms.spline import (
    MAX_KNOTS,
    Margin,
    Splines,
    curves_of_unit_penalty,
    natural,
    new_columns,
    unit_interval,
    warped,
)
from semireg.terms.warp import Warp
from semireg.util.arrays import Array


class Smooth(Term, tag="term.smooth"):
    """Column ``j`` is function ``j`` of its ``Splines``, times column ``curve[j]`` of ``by``."""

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
        kind = f"a smooth curve, shaped by the data; effective degrees of freedom (edf) {', '.join(each)}"
        return [Description(self.label, kind, self.covers)]

    @cached_property
    def _splines(self) -> Splines:
        return Splines(self.knots, self.heights, self.warp, self.rises)

    def columns(self, table: Table) -> Columns:
        values = self._splines.at(self.expression.numbers(table))
        return Columns(values if self.by is None else values * self.by.columns(table)[:, self.curve])


@TERMS.register
@dataclass(frozen=True)
class SmoothLearner(CallLearner):
    name = "s"

    label: str
    margin: Margin
    by: Coded | None

    @classmethod
    def from_call(cls, call: Call, table: Table) -> Self:
        settings = call.settings(k=10, by=None)
        check_count(f"k in {call.label}", settings["k"], 3, MAX_KNOTS)
        margin = Margin.learn(call.label, call.only_argument(), settings["k"], table)
        by = settings["by"] and Evaluated(Factor(settings["by"]), table).coded(reduced=False)
        if by and not by.levels and (len(by.names) > 1 or not by.columns(table).any()):
            raise SemiregError(
                f"by= in {call.label} must be categories, or one column of numbers that are not all zero."
            )
        check_width(call.label, table.size, len(margin.knots) * (len(by.names) if by else 1))
        return cls(call.label, margin, by)

    @property
    def products(self) -> list[tuple[Expression, ...]]:
        return [(one.expression,) for one in (self.margin, self.by) if one]

    def learn(self, context: FitContext) -> FitContext:
        table, unit = context.table, context.regression.effect_scale
        expression, knots, warp = self.margin
        values = expression.numbers(table)
        x = unit_interval(values, knots)
        masks = np.ones((table.size, 1)) if self.by is None else self.by.columns(table)
        # For each curve, whether its constant and its slope are new to the model.
        candidates = [column for mask in masks.T for column in (mask, mask * (x - x.mean()))]
        lines = new_columns(context, np.column_stack(candidates)).reshape(-1, 2)
        has_slope = frozenset(expression.columns) in context.linear_inputs
        if has_slope and 0 < lines[:, 1].sum() < len(lines) and self.by is not None:
            raise SemiregError(
                f"beside {self.label}, the linear term in {expression.label} would describe "
                f"one level of {self.by.expression.label} only. Drop it: each curve has its own slope."
            )
        counts = context.regression.response.weights
        trend = has_slope and not lines[:, 1].any()
        # Weighted as the likelihood weights rows, the slope beside the smooth stays that of a plain line.
        weights = row_information(context.regression) if trend else counts
        line, penalised = self._bases(values, counts, weights)
        size = 1.0 if self.by is None or self.by.levels else float(np.sqrt(table.average(masks[:, 0] ** 2)))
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
        if warp is None:  # a line is then a spline too
            heights += np.outer(unit_interval(knots, knots), rises)
        covers = "all spline weights"
        if trend:
            covers += f"; the coefficient of {expression.label} is only its linear trend"
        term = Smooth(
            self.label,
            tuple(blocks),
            covers,
            expression,
            self.by,
            knots,
            heights,
            np.array(curve),
            warp,
            rises if warp else None,
        )
        return context.add(term, term.columns(table))

    def _bases(self, values: Array, counts: Array, weights: Array) -> tuple[Array, Array]:
        """The unpenalised and the penalised columns. Each has its spline's heights, and then its line's rise.

        The unpenalised are a constant, the line and, with a warp, the line on that scale. All but the first
        two are centred and free of a trend. The penalised have the identity as penalty, and total variance 1.
        """
        place, distinct = pd.factorize(values)
        shares, weights = np.bincount(place, counts) / counts.sum(), np.bincount(place, weights)
        _, raw_knots, warp = self.margin
        x, knots = unit_interval(distinct, raw_knots), warped(raw_knots, warp)
        t, at_knots = unit_interval(warped(distinct, warp), knots), unit_interval(knots, knots)
        constant, line = np.append(np.ones(len(knots)), 0.0), self.margin.line(distinct, shares)

        heights = np.column_stack([at_knots, curves_of_unit_penalty(at_knots)])
        basis = natural(knots, heights)(t)
        slopes = _trend(basis[:, 1:], t, weights)
        heights[:, 1:], basis[:, 1:] = (
            heights[:, 1:] - np.outer(at_knots, slopes),
            basis[:, 1:] - np.outer(t, slopes),
        )
        variances = shares @ (basis - shares @ basis) ** 2
        rises = -_trend(basis, x, weights)
        columns = np.vstack([heights - shares @ basis - shares @ x * rises, rises])
        warped_line = [columns[:, 0] / np.sqrt(variances[0])] if warp else []
        return np.column_stack([constant, line, *warped_line]), columns[:, 1:] / np.sqrt(variances[1:].sum())


def _trend(columns: Array, x: Array, weights: Array) -> Array:
    """Each column's slope on ``x``, by weighted least squares."""
    centred = x - np.average(x, weights=weights)
    return (weights * centred) @ columns / (weights @ centred**2)
