"""Average marginal effects.

An effect is expanded to first order in the parameters on all rows, which is the delta method. For a
posterior, the rest of its dependence on each draw is added from a few representative rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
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
from semireg.results.comparisons import Per, check_unit, measurement_sds
from semireg.results.prediction import batches
from semireg.results.report import Report
from semireg.results.settings import Setting, is_indicator, population, read_setting
from semireg.terms.linear import Linear
from semireg.util.arrays import Array, Rows, chunks

REPRESENTATIVES, _FEWEST_REPRESENTATIVES = 128, 16
STEP = 1e-4  # of central differences on the link scale
_TANGENT_STEP = 1e-3  # the furthest that a slope's two ends move any column of the design
_EFFECTS_AT_ONCE = 256  # whose draws are summarised together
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
        return self.at_mean[:, None] + _moves(self.gradient, posterior) + self.remainder


def _moves(gradient: Array, posterior: Posterior) -> Array:
    return gradient @ posterior.draws.T - (gradient @ posterior.mean)[:, None]


class Ends(NamedTuple):
    """A design before and after a change of this ``size``: its values have ``moves @ basis`` added.

    ``moves``, ``offsets`` and ``random`` have a leading axis for the two ends.
    """

    moves: Array
    basis: Array
    offsets: Array
    random: Array | None
    size: float = 1.0

    @classmethod
    def of(cls, model: Model, design: Design, table: Table, ends: Sequence[Table], *names: str) -> Ends:
        """Only what uses these columns is computed again, so an image is read once."""
        using = [(term, span) for term, span in model.placed_terms() if not term.inputs.isdisjoint(names)]
        moves, offsets = [np.empty((2, table.size, 0))], np.stack([design.offset] * 2)
        bases = [np.empty((0, model.layout.n_weights))]
        for term, span in using:
            own, *changed = (term.moving(rows, names) for rows in (table, *ends))
            moves.append(np.stack([end.values - own.values for end in changed]))
            for offset, end in zip(offsets, changed, strict=True):
                offset += end.offset - own.offset
            bases.append(
                np.pad(term.basis(names), ((0, 0), (span.start, model.layout.n_weights - span.stop)))
            )
        return cls(np.concatenate(moves, axis=2), np.vstack(bases), offsets, _random(model, ends))


type Designs = Callable[[Table, Design], Ends]
type Signs = tuple[float, float]  # of the mean predictions before and after

_DIFFERENCE: Signs = (-1, 1)


def marginal_effects(state: FitState, data: Data, alpha: float, per: Per, at: Setting | None) -> Report:
    model, probabilities = state.model, coefficients.limits(alpha)
    table = population(model, data, read_setting(model, at, "at="))
    strata = model.strata.inputs if model.strata else ()  # each has its own baseline, and no effect
    units = _units(state, per)
    changes = [
        change
        for variable in model.variables
        if variable.name not in strata
        for change in _changes(model, variable, table, units.get(variable.name))
    ]
    if not changes:
        raise SemiregError("this model has no tabular predictor to change. For an image, see effects().")
    width = model.family.prediction_size
    blocks = np.tile([0.0, np.nan, np.nan, np.nan], (len(changes), width, 1))
    kept = np.flatnonzero([not coefficients.is_pruned(state, change.variable.name) for change in changes])
    effects = _effects(state, table, [changes[place] for place in kept])
    for part in chunks(len(kept), _EFFECTS_AT_ONCE // width):
        at_mean, gradient, remainders = zip(*effects[part], strict=True)
        stacked = Effect(np.concatenate(at_mean), np.vstack(gradient), np.vstack(remainders))
        blocks[kept[part]] = effect_table(state, stacked, probabilities).reshape(-1, width, 4)
    classes = pd.Index(model.family.prediction_labels or [0], tupleize_cols=False)
    index = pd.MultiIndex.from_product(
        [[change.label for change in changes], classes], names=["predictor", "class"]
    )
    result = pd.DataFrame(blocks.reshape(-1, 4), index, ["estimate", "se", "lower", "upper"])
    result["change"] = np.repeat([change.text for change in changes], len(classes))
    return Report.of(result if model.family.prediction_labels else result.droplevel("class"), model.modelled)


def _effects(state: FitState, table: Table, changes: list[_Change]) -> list[Effect]:
    """A plain linear term's slope shifts every row alike, so all such share the effects of unit shifts."""
    model = state.model
    plain = [change.slope and _is_plain(model, change.variable.name) for change in changes]
    designs: list[Designs] = [
        partial(_designs, model, one) for one in compress(changes, np.logical_not(plain))
    ]
    count = len(designs)
    if any(plain):
        designs += [partial(_unit_shift, state, k) for k in range(len(model.membership))]
    found = averaged(state, table, designs)
    others, shifts = iter(found[:count]), found[count:]
    deviations = [own.draws(state.posterior) - own.at_mean[:, None] for own in shifts]

    def of_slope(change: _Change) -> Effect:
        name, parts = change.variable.name, []
        tangent = change.rise * np.hstack(
            [
                term.basis([name]).sum(0) if name in term.inputs else np.zeros(term.width)
                for term in model.terms
            ]
        )
        for members, shift, deviation in zip(model.membership, shifts, deviations, strict=True):
            row = np.pad(tangent * members, (0, model.layout.size - len(tangent)))
            slope, used = row @ state.posterior.mean, np.flatnonzero(row)
            remainder = slope * shift.remainder
            if remainder.shape[1] > 1:
                remainder += (state.posterior.draws[:, used] @ row[used] - slope) * deviation
            parts.append(
                (slope * shift.at_mean, slope * shift.gradient + np.outer(shift.at_mean, row), remainder)
            )
        return Effect(*(np.sum(values, axis=0) for values in zip(*parts, strict=True)))

    return [
        of_slope(change) if is_plain else next(others)
        for change, is_plain in zip(changes, plain, strict=True)
    ]


def _is_plain(model: Model, name: str) -> bool:
    """Whether the column enters only as itself, in linear terms of its own."""
    for term in (term.bare for term in model.terms if name in term.inputs):
        if not isinstance(term, Linear):
            return False
        owners = (term.owners[column] for column in term.columns_by_input[name])
        if any(
            [factor.expression.column for factor in owner.factors] != [name] or owner.is_categorical
            for owner in owners
        ):
            return False
    return True


def _unit_shift(state: FitState, predictor: int, table: Table, design: Design) -> Ends:
    """The slope of the mean prediction along one linear predictor."""
    model, size = state.model, _TANGENT_STEP
    if model.family.link.is_linear:  # any step is exact, and one in the outcome's own units survives rounding
        size *= np.abs(state.posterior.mean[model.layout.weights]).max() or 1.0
    step = model.zero_offset(table.size)
    np.atleast_2d(step)[predictor] = size
    random = None if design.random is None else np.stack([design.random] * 2)
    offsets, none = (
        np.stack([design.offset - step, design.offset + step]),
        np.empty((0, model.layout.n_weights)),
    )
    return Ends(np.empty((2, table.size, 0)), none, offsets, random, 2 * size)


def averaged(
    state: FitState, table: Table, changes: Sequence[Designs], signs: Sequence[Signs] | None = None
) -> list[Effect]:
    """Each change's effect on the mean prediction for the table's rows."""
    weights = np.ones(table.size) if table.weights is None else table.weights
    parts: list[list[Effect]] = [[] for _ in changes]
    for rows, part, design in batches(state, table):
        batch = _Batch(state, design, weights[rows], share := weights[rows].sum() / weights.sum())
        for own, change, sign in zip(parts, changes, signs or [_DIFFERENCE] * len(changes), strict=True):
            found = _average(batch, change(part, design), sign)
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


def _units(state: FitState, per: Per) -> dict[str, float]:
    """``per=``, checked. A column with two values has no other unit."""
    sds = measurement_sds(state)
    chosen = dict.fromkeys(sds, per) if isinstance(per, str) and per == "sd" else per or {}
    if not isinstance(chosen, Mapping):
        raise SemiregError(f"per must be 'sd' or a dict such as {{'age': 10}}, not {per!r}.")
    for name, unit in chosen.items():
        if name not in sds:
            raise SemiregError(f"per names {name!r}, which is no measurement. {suggestion(name, sds)}")
        check_unit(name, unit)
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
        elif not _is_plain(model, name) and any(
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
    found = Ends.of(model, design, table, tables, name)
    if not change.slope:
        return found
    # Moving along the design's tangent allows a step long enough to be differentiated again.
    run = np.asarray(ends[1]) - np.asarray(ends[0])
    tangent, drift = np.diff(found.moves, axis=0)[0] / run[:, None], np.diff(found.offsets, axis=0)[0] / run
    turn = np.zeros(1) if found.random is None else (found.random[1] - found.random[0]) / run[:, None]
    reach = np.abs(tangent).max(0) @ np.abs(found.basis)
    step = _TANGENT_STEP / (max(np.abs(own).max() for own in (reach, drift, turn)) or 1.0)

    def around(centre: Array | float, slope: Array) -> Array:
        return np.stack([centre - step * slope, centre + step * slope])

    random = None if design.random is None else around(design.random, turn)
    return Ends(
        around(0.0, tangent), found.basis, around(design.offset, drift), random, 2 * step / change.rise
    )


@dataclass(frozen=True)
class _Batch:
    """Some rows, which are this ``share`` of all, with what all their changes have in common."""

    state: FitState
    design: Design
    weights: Array
    share: float

    @cached_property
    def at_mean(self) -> Array:
        """The link scale without offsets: (..., rows, 1)."""
        model = self.state.model
        return model.link(self.design.values, self.state.posterior.mean[model.layout.weights, None])

    @cached_property
    def few(self) -> Array:
        """Rows that stand for all, evenly spread over the link scale."""
        order = np.argsort(np.atleast_2d(self.at_mean[..., 0] + self.design.offset).sum(0))
        count = min(len(order), max(int(REPRESENTATIVES * self.share), _FEWEST_REPRESENTATIVES))
        places = (np.arange(count) + 0.5) * self.weights.sum() / count
        return order[np.searchsorted(self.weights[order].cumsum(), places, "right")]

    @cached_property
    def few_under_draws(self) -> Array:
        model = self.state.model
        return model.link(self.design.values[self.few], self.state.posterior.draws[:, model.layout.weights].T)


def _average(batch: _Batch, ends: Ends, signs: Signs) -> Effect:
    model, posterior, strata = batch.state.model, batch.state.posterior, batch.design.strata
    moves, basis, offsets, random, size = ends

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

    def link(before: Array, rows: Rows, parameters: Array) -> Array:
        """``before`` is the rows' link scale without offsets or the change."""
        used = np.flatnonzero(basis.any(0))
        effects = (basis[:, used] * model.membership[:, None, used]) @ parameters[:, used].T
        found = moves[:, rows] @ effects[:, None] + offsets[..., rows, None]
        return found + before.reshape(len(found), 1, *before.shape[-2:])

    def effect(found: Array, shares: Array) -> Array:
        return shares @ (signs[0] * found[:, 0] + signs[1] * found[:, 1]) / size

    def expansion(rows: Rows, shares: Array) -> tuple[Array, Array]:
        eta = link(batch.at_mean[..., rows, :], rows, point)
        by_weight = np.zeros(1)
        for step, members in zip(
            STEP * np.eye(len(eta))[..., None, None, None], model.membership, strict=True
        ):
            slopes = np.ones_like(eta)
            if not is_linear:
                slopes = (expected(eta + step, rows, point) - expected(eta - step, rows, point)) / (2 * STEP)
            pulls = slopes[..., 0] * shares * np.array(signs)[:, None]
            moved = np.tensordot(pulls, moves[:, rows], 2) @ basis
            by_weight = by_weight + members * (pulls.sum(1) @ batch.design.values[rows] + moved)
        by_other = [
            effect(expected(eta, rows, point + move) - expected(eta, rows, point - move), shares) / (2 * STEP)
            for move in STEP * np.eye(point.size)[model.layout.scales]
        ]
        return effect(expected(eta, rows, point), shares)[:, 0], np.hstack([by_weight / size, *by_other])

    point, is_linear = posterior.mean[None], model.family.link.is_linear and not model.family.multi_predictor
    offsets = np.moveaxis(offsets, 0, -2)
    at_mean, gradient = expansion(slice(None), batch.weights / batch.weights.sum())
    if posterior.is_frequentist or model.family.link.is_linear:
        return Effect(at_mean, gradient, np.zeros((len(at_mean), 1)))
    few, alike = batch.few, np.full(len(batch.few), 1 / len(batch.few))
    few_at_mean, few_gradient = expansion(few, alike)
    exact = effect(expected(link(batch.few_under_draws, few, posterior.draws), few, posterior.draws), alike)
    return Effect(at_mean, gradient, exact - few_at_mean[:, None] - _moves(few_gradient, posterior))
