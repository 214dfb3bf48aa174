"""The change in each predictor whose marginal effect is reported."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from semireg.data.markers import default_reference
from semireg.data.schema import Variable
from semireg.data.table import Levels, Table, Values
from semireg.errors import SemiregError, suggestion
from semireg.formula.expression import Expression
from semireg.model.model import Model
from semireg.model.state import FitState
from semireg.results.comparisons import Per, check_unit, measurement_sds
from semireg.results.settings import is_indicator
from semireg.terms.linear import Linear
from semireg.util.arrays import Array

_NEAR, _FLOATS_APART = 1e-7, 16  # a slope's step: as a share of the range, and at least so many floats
_WIDER, _PROPORTIONAL = 16.0, 0.85
_STEEPER = 2.0  # a slope that is this many times the effect of a rise misleads
_MANY_TIED = 0.02  # the share of rows at one value, as at a dose of 0, that makes it more than a measurement


@dataclass(frozen=True)
class Change:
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


def read_units(state: FitState, per: Per) -> dict[str, float]:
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


def changes_of(model: Model, variable: Variable, table: Table, unit: float | None) -> Iterator[Change]:
    """Each level against the reference; for a number its slope, or a rise where a slope would mislead."""
    name, levels = variable.name, variable.levels
    if levels:
        start = _reference(model, variable)
        for code in (code for code in range(len(levels)) if code != start):
            yield Change(
                variable, f"{name}[T.{levels[code]}]", f"{levels[start]} to {levels[code]}", start, code
            )
    elif variable.kind == "number":
        if is_indicator(model, variable):
            yield Change(variable, name, "0 to 1", 0, 1)
        elif not is_plain(model, name) and any(
            _lacks_slope(e, variable, table)
            for term in model.terms
            for e in term.expressions
            if name in e.columns
        ):
            rise = unit or _rise(variable, table.raw(name))
            yield Change(variable, name, f"rise of {rise:g}", rise=rise)
        else:
            yield Change(
                variable,
                name,
                f"slope per {unit:.4g}" if unit else "slope per unit",
                slope=True,
                rise=unit or 1.0,
            )


def is_plain(model: Model, name: str) -> bool:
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
        before, after = (expression.evaluate(with_values(table, variable, x)) for x in (start, end))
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


def with_values(table: Table, variable: Variable, values: Values) -> Table:
    return Table(table.columns | {variable.name: values}, table.index)
