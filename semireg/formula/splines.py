"""Unpenalised spline bases. Their knots are learnt on the training rows."""

from collections.abc import Callable

import numpy as np
from formulaic.transforms import TRANSFORMS
lazy from scipy.interpolate import BSpline

from semireg.errors import check_count
from semireg.formula.operators import Value, floats
from semireg.formula.transforms import MAX_DEGREE, MAX_KNOTS, Frozen
from semireg.util.arrays import Array

_CUBIC = 3
_SLOPE_STEP = 1e-6  # of the range, for the finite difference at a boundary
# The quantile of the first of so many knots (Harrell, Regression Modeling Strategies).
_FIRST_QUANTILE, _FIRST_OF_MORE = {3: 0.1, 4: 0.05, 5: 0.05, 6: 0.05}, 0.025


def learn_spline(
    name: str, x: Array, df: int | None = None, knots: list[float] | None = None, *more: int, **options: Value
) -> Frozen:
    """Let formulaic place the knots, then restate them as its public arguments."""
    if name == "bs" and len(more) == 1:
        options["degree"] = more[0]
    elif more:
        raise ValueError("give its later options by name")
    x, state = floats(x), dict[str, Value]()
    basis = _basis(name, x, state, df=df, knots=knots if knots is None else sorted(knots), **options)
    options |= {key: state[key] for key in ("lower_bound", "upper_bound", "constraints") if key in state}
    if name != "bs":
        if len(np.unique(x)) < basis.shape[1] + (options.get("constraints") is not None):
            raise _too_many_ties(x)
        return Frozen(name, options | {"knots": state["knots"][1:-1]})
    boundary = options.get("degree", _CUBIC) + 1  # formulaic lists each boundary knot this often
    inner = state["knots"][boundary:-boundary]
    if df:
        full = options | {"include_intercept": True}
        low, high = options["lower_bound"], options["upper_bound"]
        inner = _quantile_knots(x, len(inner), low, high, lambda x, at: _basis(name, x, knots=at, **full))
    return Frozen(name, options | {"knots": inner})


def learn_natural_spline(
    x: Array,
    df: int = 1,
    knots: list[float] | float | None = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> Frozen:
    """R's ``ns``."""
    check_count("df", df, 1, MAX_KNOTS)
    x = floats(x)
    low = x.min() if lower_bound is None else lower_bound
    high = x.max() if upper_bound is None else upper_bound
    if knots is None:
        knots = _quantile_knots(x, df - 1, low, high, lambda x, at: _with_constant(x, [low, *at, high]))
    return Frozen("_natural_spline", {"knots": [low, *np.sort(knots, axis=None), high]})


def learn_restricted_spline(x: Array, parms: int | list[float] = 5) -> Frozen:
    """The curves of ``rcs`` in R's rms, given the number of knots or their places."""
    if isinstance(parms, list):
        return Frozen("_natural_spline", {"knots": sorted(parms)})
    check_count("the number of knots", parms, 3, MAX_KNOTS)
    x, first = floats(x), _FIRST_QUANTILE.get(parms, _FIRST_OF_MORE)
    distinct = np.unique(x)
    for values in (x, distinct):
        knots = np.quantile(values, np.linspace(first, 1 - first, parms)).tolist()
        if len(set(knots)) == parms and _has_full_rank(_with_constant(distinct, knots)):
            return Frozen("_natural_spline", {"knots": knots})
    raise _too_many_ties(x)


def _quantile_knots(
    x: Array, count: int, low: float, high: float, basis: Callable[[Array, list[float]], Array]
) -> list[float]:
    """Inner knots at evenly spaced quantiles of ``x``.

    Where ties would make ``basis(x, knots)`` collinear, they are the quantiles of the values off the
    boundaries, or else of the distinct values.
    """
    within = x[(low <= x) & (x <= high)]
    distinct = np.unique(within)
    for values in (within, within[(low < within) & (within < high)], distinct):
        if len(values) and low < high:
            knots = np.quantile(values, np.linspace(0, 1, count + 2))[1:-1].tolist()
            if all(low < knot < high for knot in knots) and _has_full_rank(basis(distinct, knots)):
                return knots
    raise _too_many_ties(x)


def _has_full_rank(basis: Array) -> bool:
    return bool(np.linalg.matrix_rank(basis) == basis.shape[1])


def _too_many_ties(x: Array) -> ValueError:
    values, counts = np.unique(x, return_counts=True)
    return ValueError(
        f"ties leave too few distinct values for this basis: there are {len(values):,}, and "
        f"{counts.max() / len(x):.0%} of rows are {values[counts.argmax()]:g}. Use fewer knots, s() or C()."
    )


def natural_spline(x: Array, knots: list[float]) -> Array:
    """Cubic B-splines with no curvature at the outer knots, and straight beyond. There is no constant."""
    check_count("the number of knots", len(knots), 2, MAX_KNOTS + 1)
    low, *inner, high = knots
    if not (low < high and all(low < knot < high for knot in inner)):
        raise ValueError("its knots must lie between its boundaries")
    # Leaving out the first B-spline leaves out the constant.
    splines = BSpline(np.pad(knots, _CUBIC, "edge"), np.eye(len(knots) + _CUBIC - 1)[:, 1:], _CUBIC)
    without_curvature = np.linalg.qr(splines([low, high], 2).T, mode="complete").Q[:, 2:]
    x = floats(x)
    inside = x.clip(low, high)
    return (splines(inside) + (x - inside)[:, None] * splines(inside, 1)) @ without_curvature


def _with_constant(x: Array, knots: list[float]) -> Array:
    return np.column_stack([np.ones(len(x)), natural_spline(x, knots)])


def _basis(name: str, x: Array, state: dict[str, Value] | None = None, /, **options: Value) -> Array:
    check_count("degree", options.get("degree", _CUBIC), 0, MAX_DEGREE)
    check_count("df", options.get("df") or 0, 0, MAX_KNOTS)
    check_count("the number of knots", np.size(options.get("knots", ())), 0, MAX_KNOTS)
    if any(key.startswith("_") for key in options):
        raise ValueError("options do not start with an underscore")
    transform: Value = TRANSFORMS[name]
    return np.column_stack(list(transform(floats(x), **options, _state=state).values()))


def spline(name: str, x: Array, **options: Value) -> Array:
    """Where formulaic's ``bs`` would refuse a value beyond its bounds, it continues as a straight line."""
    if name != "bs" or "extrapolation" in options:
        return _basis(name, x, **options)
    low, high = options["lower_bound"], options["upper_bound"]
    inside, step = floats(x).clip(low, high), _SLOPE_STEP * (high - low)
    values = _basis(name, inside, **options)
    if (beyond := x != inside).any():
        edge = inside[beyond]
        near = edge + np.where(edge == low, step, -step)
        slope = (_basis(name, near, **options) - values[beyond]) / (near - edge)[:, None]
        values[beyond] += (x[beyond] - edge)[:, None] * slope
    return values
