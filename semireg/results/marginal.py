"""Average marginal effects.

An effect is expanded to first order in the parameters on all rows, which is the delta method. For a
posterior, the rest of its dependence on each draw is added from a few representative rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from semireg.data.markers import default_reference
from semireg.data.rows import complete_rows
from semireg.data.schema import Variable, read_new
from semireg.data.source import Data
from semireg.data.table import Levels, Table, Values
from semireg.errors import SemiregError
from semireg.formula.expression import Expression
from semireg.inference.posterior import quantiles
from semireg.model.model import Design, Model
from semireg.model.state import FitState
from semireg.results import coefficients
from semireg.results.effects import tabular_design
from semireg.results.prediction import batches
from semireg.util.arrays import Array

REPRESENTATIVES, _FEWEST_REPRESENTATIVES = 128, 16
STEP = 1e-4


@dataclass(frozen=True)
class _Change:
    """From ``start`` to ``end``, level codes or numbers. Without them: a slope, or else a rise of 1."""

    variable: Variable
    label: str
    text: str
    start: int | None = None
    end: int | None = None
    slope: bool = False

    def ends(self, table: Table) -> tuple[Values, Values]:
        variable = self.variable
        if self.start is not None:
            start, end = (np.full(table.size, value) for value in (self.start, self.end))
            if variable.levels:
                return Levels(start, variable.levels), Levels(end, variable.levels)
            return start.astype(float), end.astype(float)
        x = table.raw(variable.name)
        return _around(variable, x, 1.0) if self.slope else (x, x + 1)


def marginal_effects(state: FitState, data: Data, alpha: float) -> pd.DataFrame:
    model, posterior, probabilities = state.model, state.posterior, coefficients.limits(alpha)
    table = read_new(model.variables, data)
    table = table.take(complete_rows(list(table.columns.items()), table.size))
    changes = [change for variable in model.variables for change in _changes(model, variable, table)]
    if not changes:
        raise SemiregError("this model has no tabular predictor to change. For an image, see effects().")
    totals: list[Any] = [[0.0] * 3 for _ in changes]
    for _, part, design in batches(state, table):
        share = part.size / table.size
        for total, change in zip(totals, changes, strict=True):
            found = _average(state, *_designs(model, change, part, design), share)
            total[:] = [before + share * value for before, value in zip(total, found, strict=True)]

    blocks = []
    for change, (at_mean, gradient, rest) in zip(changes, totals, strict=True):
        if _is_pruned(state, change.variable.name):
            block = np.tile([0.0, np.nan, np.nan, np.nan], (len(at_mean), 1))
        elif posterior.is_frequentist:
            se = posterior.sd(gradient)
            bounds = at_mean[:, None] + np.outer(se, stdtrit(posterior.df, probabilities))
            block = np.column_stack([at_mean, se, bounds])
        else:
            draws = at_mean[:, None] + gradient @ (posterior.draws - posterior.mean).T + rest
            block = np.column_stack([draws.mean(1), draws.std(1), quantiles(draws, probabilities)])
        classes = pd.Index(model.family.prediction_labels or [0], name="class")
        blocks.append(
            pd.DataFrame(block, classes, ["estimate", "se", "lower", "upper"]).assign(change=change.text)
        )
    result = pd.concat(blocks, keys=[change.label for change in changes], names=["predictor"])
    return result if model.family.prediction_labels else result.droplevel("class")


def _changes(model: Model, variable: Variable, table: Table) -> Iterator[_Change]:
    name, levels = variable.name, variable.levels
    if levels:
        start = _reference(model, variable)
        for code in (code for code in range(len(levels)) if code != start):
            yield _Change(
                variable, f"{name}[T.{levels[code]}]", f"{levels[start]} to {levels[code]}", start, code
            )
    elif variable.kind == "number":
        # The profile leaves out the columns that had two values.
        if (variable.low, variable.high) == (0, 1) and name not in model.profile.names:
            yield _Change(variable, name, "0 to 1", 0, 1)
        elif any(
            _has_steps(e, variable, table)
            for term in model.terms
            for e in term.expressions
            if name in e.columns
        ):
            yield _Change(variable, name, "rise of 1")
        else:
            yield _Change(variable, name, "slope per unit", slope=True)


def _reference(model: Model, variable: Variable) -> int:
    """The level that the coefficients are measured from, or else the default one."""
    for factor in (factor for item in model.linear.products for factor in item.factors):
        if factor.expression.columns == (variable.name,) and factor.coding is not None:
            base = [level for level, row in zip(factor.levels, factor.coding, strict=True) if not row.any()]
            if len(base) == 1 and base[0] in variable.levels:
                return variable.levels.index(base[0])
    return default_reference(variable.levels)


def _around(variable: Variable, x: Array, widen: float) -> tuple[Array, Array]:
    """Close neighbours of ``x`` that do not leave the training range, beyond which a log or root may fail."""
    step = widen * np.maximum(1e-7 * (variable.high - variable.low), 16 * np.spacing(np.abs(x)))
    below, above = (
        (x >= variable.low) & (x - step < variable.low),
        (x <= variable.high) & (x + step > variable.high),
    )
    return np.where(below, x, x - step), np.where(above & ~below, x, x + step)


def _has_steps(expression: Expression, variable: Variable, table: Table) -> bool:
    """As ``I(age > 50)`` has: its slope would be zero in most rows and enormous in some."""
    if expression.column is not None:
        return False
    moves = []
    for widen in (1.0, 16.0):
        ends = _around(variable, table.raw(variable.name), widen)
        start, end = (expression.evaluate(_with(table, variable, x)) for x in ends)
        if isinstance(start, Levels) or isinstance(end, Levels):
            return True
        moves.append(np.abs(end - start).max())
    return bool(moves[0] >= moves[1] / 2)


def _with(table: Table, variable: Variable, values: Values) -> Table:
    return Table(table.columns | {variable.name: values}, table.index)


def _designs(model: Model, change: _Change, table: Table, design: Design) -> tuple[Array, Array, float]:
    """Values (2, rows, width) and offsets (2, rows) before and after, and the size of the change.

    Only the terms that use the column are computed again, so images pass through their network once.
    """
    name, ends = change.variable.name, change.ends(table)
    start, end = (tabular_design(model, _with(table, change.variable, x), name) for x in ends)
    if not change.slope:
        own = tabular_design(model, table, name)
        values, offsets = (
            np.stack([start[i], end[i]]) + (base - own[i])
            for i, base in enumerate((design.values, design.offset))
        )
        return values, offsets, 1.0
    # Moving along the design's tangent allows a step long enough to be differentiated again.
    run = np.asarray(ends[1]) - np.asarray(ends[0])
    tangent, drift = (end[0] - start[0]) / run[:, None], (end[1] - start[1]) / run
    step = 10 * STEP / (max(np.abs(tangent).max(), np.abs(drift).max()) or 1.0)
    values = np.stack([design.values - step * tangent, design.values + step * tangent])
    return values, np.stack([design.offset - step * drift, design.offset + step * drift]), 2 * step


def _average(
    state: FitState, values: Array, offsets: Array, size: float, share: float
) -> tuple[Array, Array, Any]:
    """For each class: the effect at the posterior's mean, its gradient, and each draw's remainder."""
    model, posterior = state.model, state.posterior
    typical_sds = np.sqrt((posterior.block_sds**2).mean(0, keepdims=True))

    def expected(eta: Array, parameters: Array, block_sds: Array = typical_sds) -> Array:
        """(2, rows, draws) to (classes, 2, rows, draws)."""
        spread = np.sqrt((model.group_sds(parameters, block_sds) ** 2).sum(0)) if model.groupings else None
        found = model.family.mean(eta.reshape(-1, eta.shape[-1]), model.aux(parameters), spread)
        return found.reshape(-1, *eta.shape)

    def effect(found: Array) -> Array:
        return (found[:, 1] - found[:, 0]).mean(1) / size

    def expansion(values: Array, eta: Array) -> tuple[Array, Array]:
        point, eta = posterior.mean[None], eta[..., None]
        slopes = np.ones((1, *eta.shape))
        if not model.family.link.is_linear:
            slopes = (expected(eta + STEP, point) - expected(eta - STEP, point)) / (2 * STEP)
        by_weight = (slopes[:, 1, :, 0] @ values[1] - slopes[:, 0, :, 0] @ values[0]) / (size * eta.shape[1])
        by_other = [
            effect(expected(eta, point + move) - expected(eta, point - move)) / (2 * STEP)
            for move in STEP * np.eye(point.size)[model.layout.scales]
        ]
        return effect(expected(eta, point))[:, 0], np.hstack([by_weight, *by_other])

    eta = values @ posterior.mean[model.layout.weights] + offsets
    at_mean, gradient = expansion(values, eta)
    if posterior.is_frequentist or model.family.link.is_linear:
        return at_mean, gradient, 0.0
    rows = eta.shape[1]
    count = min(rows, max(int(REPRESENTATIVES * share), _FEWEST_REPRESENTATIVES))
    few = np.argsort(eta.sum(0))[((np.arange(count) + 0.5) * rows / count).astype(int)]
    few_at_mean, few_gradient = expansion(values[:, few], eta[:, few])
    drawn = values[:, few] @ posterior.draws[:, model.layout.weights].T + offsets[:, few, None]
    exact = effect(expected(drawn, posterior.draws, posterior.block_sds))
    return (
        at_mean,
        gradient,
        exact - few_at_mean[:, None] - few_gradient @ (posterior.draws - posterior.mean).T,
    )


def _is_pruned(state: FitState, name: str) -> bool:
    """Whether ARD switched off every path from this column, which leaves no spread to report."""
    paths = [(term, gamma) for term, gamma in state.terms_with_gamma() if name in term.inputs]
    return not state.details.samples_scales and all(term.has_pruned(name, gamma) for term, gamma in paths)
