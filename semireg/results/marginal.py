"""Average marginal effects.

An effect is expanded to first order in the parameters on all rows, which is the delta method. For a
posterior, the rest of its dependence on each draw is added from a few representative rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from semireg.data.markers import default_reference
from semireg.data.schema import Variable
from semireg.data.source import Data
from semireg.data.table import Levels, Table, Values
from semireg.errors import SemiregError, suggestion
from semireg.formula.expression import Expression
from semireg.inference.posterior import Posterior, quantiles
from semireg.model.model import Design, Model
from semireg.model.state import FitState
from semireg.results import coefficients
from semireg.results.comparisons import Per
from semireg.results.effects import tabular_design
from semireg.results.prediction import batches
from semireg.results.report import Report
from semireg.results.settings import Setting, is_indicator, population, read_setting
from semireg.util.arrays import Array, Rows

REPRESENTATIVES, _FEWEST_REPRESENTATIVES = 128, 16
STEP = 1e-4  # of central differences on the link scale
_TANGENT_STEP = 1e-3  # the furthest that a slope's two ends move any column of the design
_NEAR, _FLOATS_APART = 1e-7, 16  # a slope's step: as a share of the range, and at least so many floats
_WIDER, _PROPORTIONAL = 16.0, 0.85
_STEEPER = 2.0  # a slope that is this many times the effect of a rise misleads
_MANY_TIED = 0.02  # the share of rows at one value, as at a dose of 0, that makes it more than a measurement
_ONE_SD = (0.1587, 0.8413)  # the quantiles one SD either side of a normal's mean


@dataclass(frozen=True)
class _Change:
    """From ``start`` to ``end``, level codes or numbers. Without them: a ``rise``, or the slope per that."""

    variable: Variable
    label: str
    text: str
    start: int | None = None
    end: int | None = None
    slope: bool = False
    rise: float = 1.0

    def ends(self, table: Table) -> tuple[Values, Values]:
        variable = self.variable
        if self.start is not None:
            start, end = (np.full(table.size, value) for value in (self.start, self.end))
            if variable.levels:
                return Levels(start, variable.levels), Levels(end, variable.levels)
            return start.astype(float), end.astype(float)
        x = table.raw(variable.name)
        return _around(variable, x, 1.0) if self.slope else (x, x + self.rise)


class Effect(NamedTuple):
    """For each class: the effect at the posterior's mean, its gradient, and each draw's remainder."""

    at_mean: Array
    gradient: Array
    remainder: Array

    def draws(self, posterior: Posterior) -> Array:
        return self.at_mean[:, None] + self.gradient @ (posterior.draws - posterior.mean).T + self.remainder


class Ends(NamedTuple):
    """A design's arrays before and after a change of this ``size``, each with a leading axis for the two."""

    values: Array
    offsets: Array
    random: Array | None
    size: float = 1.0

    @classmethod
    def of(cls, model: Model, design: Design, table: Table, ends: Sequence[Table], *names: str) -> Ends:
        """Only terms that use these columns are computed again, so an image is read once."""
        own, changed = (
            tabular_design(model, table, *names),
            [tabular_design(model, end, *names) for end in ends],
        )
        values, offsets = (
            np.stack([end[i] for end in changed]) + (base - own[i])
            for i, base in enumerate((design.values, design.offset))
        )
        return cls(values, offsets, _random(model, ends))


type Designs = Callable[[Table, Design], Ends]
type Signs = tuple[float, float]  # of the mean predictions before and after

_DIFFERENCE: Signs = (-1, 1)


def marginal_effects(state: FitState, data: Data, alpha: float, per: Per, at: Setting | None) -> Report:
    model, probabilities = state.model, coefficients.limits(alpha)
    table = population(model, data, read_setting(model, at, "at="))
    strata = model.strata.inputs if model.strata else ()  # each has its own baseline, and no effect
    units = _units(model, per)
    changes = [
        change
        for variable in model.variables
        if variable.name not in strata
        for change in _changes(model, variable, table, units.get(variable.name))
    ]
    if not changes:
        raise SemiregError("this model has no tabular predictor to change. For an image, see effects().")
    blocks, found = [], averaged(state, table, [partial(_designs, model, change) for change in changes])
    for change, effect in zip(changes, found, strict=True):
        block = effect_table(state, effect, probabilities)
        if coefficients.is_pruned(state, change.variable.name):
            block[:] = [0.0, np.nan, np.nan, np.nan]
        classes = pd.Index(model.family.prediction_labels or [0], name="class", tupleize_cols=False)
        blocks.append(
            pd.DataFrame(block, classes, ["estimate", "se", "lower", "upper"]).assign(change=change.text)
        )
    result = pd.concat(blocks, keys=[change.label for change in changes], names=["predictor"])
    return Report.of(result if model.family.prediction_labels else result.droplevel("class"), model.modelled)


def averaged(
    state: FitState, table: Table, changes: Sequence[Designs], signs: Sequence[Signs] | None = None
) -> list[Effect]:
    """Each change's effect on the mean prediction for the table's rows."""
    weights = np.ones(table.size) if table.weights is None else table.weights
    parts: list[list[Effect]] = [[] for _ in changes]
    for rows, part, design in batches(state, table):
        share = weights[rows].sum() / weights.sum()
        for own, change, sign in zip(parts, changes, signs or [_DIFFERENCE] * len(changes), strict=True):
            found = _average(state, change(part, design), design.strata, share, weights[rows], sign)
            own.append(Effect(*(share * value for value in found)))
    return [Effect(*(np.sum(values, axis=0) for values in zip(*own, strict=True))) for own in parts]


def effect_table(state: FitState, effect: Effect, probabilities: list[float]) -> Array:
    """For each class: the estimate, its standard error, and its limits."""
    posterior, (at_mean, gradient, _) = state.posterior, effect
    if posterior.is_frequentist:
        se = posterior.sd(gradient)
        bounds = at_mean[:, None] + se[:, None] * posterior.critical_values(gradient, probabilities)
        return np.column_stack([at_mean, se, bounds])
    draws = effect.draws(posterior)
    block = np.column_stack([draws.mean(1), draws.std(1), quantiles(draws, probabilities)])
    if state.model.predicts_at_centre() or posterior.is_stretched:  # the tails would rule the moments
        block[:, 0], block[:, 1] = at_mean, np.diff(quantiles(draws, _ONE_SD))[:, 0] / 2
    return block


def _units(model: Model, per: Per) -> dict[str, float]:
    """``per=``, checked. A column with two values has no other unit."""
    sds = dict(zip(model.profile.names, model.profile.sds, strict=True))
    chosen = dict.fromkeys(sds, per) if isinstance(per, str) and per == "sd" else per or {}
    if not isinstance(chosen, Mapping):
        raise SemiregError(f"per must be 'sd' or a dict such as {{'age': 10}}, not {per!r}.")
    for name, unit in chosen.items():
        if name not in sds:
            raise SemiregError(f"per names {name!r}, which is no measurement. {suggestion(name, sds)}")
        if unit != "sd" and not (isinstance(unit, Real) and 0 < abs(float(unit)) < np.inf):
            raise SemiregError(f"per[{name!r}] must be 'sd' or a number other than zero, not {unit!r}.")
    return {name: float(sds[name] if unit == "sd" else unit) for name, unit in chosen.items()}


def _changes(model: Model, variable: Variable, table: Table, unit: float | None) -> Iterator[_Change]:
    name, levels = variable.name, variable.levels
    if levels:
        start = _reference(model, variable)
        for code in (code for code in range(len(levels)) if code != start):
            yield _Change(
                variable, f"{name}[T.{levels[code]}]", f"{levels[start]} to {levels[code]}", start, code
            )
    elif variable.kind == "number":
        if is_indicator(model, variable):
            yield _Change(variable, name, "0 to 1", 0, 1)
        elif any(
            _lacks_slope(e, variable, table)
            for term in model.terms
            for e in term.expressions
            if name in e.columns
        ):
            rise = unit or _rise(variable, table.raw(name))
            yield _Change(variable, name, f"rise of {rise:g}", rise=rise)
        else:
            yield _Change(
                variable,
                name,
                f"slope per {unit:.4g}" if unit else "slope per unit",
                slope=True,
                rise=unit or 1.0,
            )


def _reference(model: Model, variable: Variable) -> int:
    """The level that the coefficients are measured from, or else the default one."""
    for factor in (factor for item in model.linear.products for factor in item.factors):
        if factor.expression.columns == (variable.name,) and factor.coding is not None:
            base = [level for level, row in zip(factor.levels, factor.coding, strict=True) if not row.any()]
            if len(base) == 1 and base[0] in variable.levels:
                return variable.levels.index(base[0])
    return default_reference(variable.levels)


def _around(variable: Variable, x: Array, widen: float) -> tuple[Array, Array]:
    """Close neighbours of ``x`` that stay within its range, beyond which a log or root may fail."""
    step = widen * np.maximum(_NEAR * (variable.high - variable.low), _FLOATS_APART * np.spacing(np.abs(x)))
    lowest, highest = x - step < x.min(), x + step > x.max()
    forwards = lowest & (~highest | (x <= variable.typical))
    return np.where(forwards, x, x - step), np.where(highest & ~forwards, x, x + step)


def _rise(variable: Variable, x: Array) -> float:
    """1, or a smaller power of ten for a fraction."""
    extent = variable.high - variable.low
    return 1.0 if _is_whole(x) and extent >= 1 else min(10.0 ** np.floor(np.log10(extent / 2)), 1.0)


def _is_whole(x: Array) -> bool:
    return bool((x == np.round(x)).all())


def _lacks_slope(expression: Expression, variable: Variable, table: Table) -> bool:
    """Whether a few rows' slopes are enormous: at the step of ``I(age > 50)``, or at the zeros of a root."""
    if expression.column is not None:
        return False

    def moves(start: Array, end: Array) -> Array:
        before, after = (expression.evaluate(_with(table, variable, x)) for x in (start, end))
        if isinstance(before, Levels) or isinstance(after, Levels):
            return np.full(table.size, np.inf)
        return np.abs(after - before).reshape(table.size, -1).max(1)

    x = table.raw(variable.name)
    start, end = _around(variable, x, 1.0)
    near, far = moves(start, end), moves(*_around(variable, x, _WIDER))
    # Where there is a slope, a wider step moves the expression in proportion.
    if near.max() * _WIDER * _PROPORTIONAL >= far.max():
        return True
    # log(count + 0.01) has a slope at 0, but it is far from the effect of any change that can occur.
    slopes, rise = near / (end - start), _rise(variable, x)
    if not (_is_whole(x) or (x == x[slopes.argmax()]).mean() >= _MANY_TIED):
        return False
    return bool(slopes.max() * rise > _STEEPER * moves(x, (x + rise).clip(max=x.max())).max() > 0)


def _with(table: Table, variable: Variable, values: Values) -> Table:
    return Table(table.columns | {variable.name: values}, table.index)


def _random(model: Model, ends: Sequence[Table]) -> Array | None:
    return np.array([model.random_part.read(end) for end in ends]) if model.random_part.has_slopes else None


def _designs(model: Model, change: _Change, table: Table, design: Design) -> Ends:
    name, ends = change.variable.name, change.ends(table)
    tables = [_with(table, change.variable, x) for x in ends]
    if not change.slope:
        return Ends.of(model, design, table, tables, name)
    # Moving along the design's tangent allows a step long enough to be differentiated again.
    (start, end), random = (tabular_design(model, own, name) for own in tables), _random(model, tables)
    run = np.asarray(ends[1]) - np.asarray(ends[0])
    tangent, drift = (end[0] - start[0]) / run[:, None], (end[1] - start[1]) / run
    turn = np.zeros(1) if random is None else (random[1] - random[0]) / run[:, None]
    step = _TANGENT_STEP / (max(np.abs(own).max() for own in (tangent, drift, turn)) or 1.0)

    def around(centre: Array, slope: Array) -> Array:
        return np.stack([centre - step * slope, centre + step * slope])

    random = None if design.random is None else around(design.random, turn)
    return Ends(around(design.values, tangent), around(design.offset, drift), random, 2 * step / change.rise)


def _average(
    state: FitState,
    ends: Ends,
    strata: Array | None,
    share: float,
    weights: Array,
    signs: Signs,
) -> Effect:
    """Over the rows of one batch, which are this ``share`` of all."""
    model, posterior = state.model, state.posterior
    values, offsets, random, size = ends

    def expected(eta: Array, rows: Rows, parameters: Array) -> Array:
        """(predictors, 2, rows, draws) to (classes, 2, rows, draws)."""
        flat, codes = (
            eta.reshape(len(eta), -1, eta.shape[-1]),
            None if strata is None else np.tile(strata[rows], 2),
        )
        columns = None if random is None else np.vstack(list(random[:, rows]))
        found = model.mean(
            flat if model.family.multi_predictor else flat[0], parameters, columns, strata=codes
        )
        return found.reshape(-1, *eta.shape[1:])

    def link(rows: Rows, parameters: Array) -> Array:
        found = model.link(values[:, rows], parameters[:, model.layout.weights].T) + offsets[..., rows, None]
        return found.reshape(-1, *found.shape[-3:])

    def effect(found: Array, shares: Array) -> Array:
        return shares @ (signs[0] * found[:, 0] + signs[1] * found[:, 1]) / size

    def expansion(rows: Rows, shares: Array) -> tuple[Array, Array]:
        eta, own = link(rows, point), values[:, rows]
        by_weight = np.zeros(1)
        for step, members in zip(
            STEP * np.eye(len(eta))[..., None, None, None], model.membership, strict=True
        ):
            slopes = np.ones_like(eta)
            if not is_linear:
                slopes = (expected(eta + step, rows, point) - expected(eta - step, rows, point)) / (2 * STEP)
            ends = [sign * (slopes[:, k, :, 0] * shares) @ own[k] for k, sign in enumerate(signs)]
            by_weight = by_weight + members * (ends[0] + ends[1])
        by_other = [
            effect(expected(eta, rows, point + move) - expected(eta, rows, point - move), shares) / (2 * STEP)
            for move in STEP * np.eye(point.size)[model.layout.scales]
        ]
        return effect(expected(eta, rows, point), shares)[:, 0], np.hstack([by_weight / size, *by_other])

    point, is_linear = posterior.mean[None], model.family.link.is_linear and not model.family.multi_predictor
    offsets = np.moveaxis(offsets, 0, -2)
    at_mean, gradient = expansion(slice(None), weights / weights.sum())
    if posterior.is_frequentist or model.family.link.is_linear:
        return Effect(at_mean, gradient, np.zeros(1))
    eta = link(slice(None), point).sum((0, 3))
    rows = eta.shape[1]
    count = min(rows, max(int(REPRESENTATIVES * share), _FEWEST_REPRESENTATIVES))
    order, alike = np.argsort(eta.sum(0)), np.full(count, 1 / count)
    few = order[
        np.searchsorted(weights[order].cumsum(), (np.arange(count) + 0.5) * weights.sum() / count, "right")
    ]
    few_at_mean, few_gradient = expansion(few, alike)
    exact = effect(expected(link(few, posterior.draws), few, posterior.draws), alike)
    return Effect(
        at_mean,
        gradient,
        exact - few_at_mean[:, None] - few_gradient @ (posterior.draws - posterior.mean).T,
    )
