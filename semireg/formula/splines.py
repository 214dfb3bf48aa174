"""Unpenalised spline bases. Their knots are learnt on the training rows."""

import numpy as np
from formulaic.transforms import TRANSFORMS

from semireg.errors import check_count
from semireg.formula.operators import Value, floats
from semireg.formula.transforms import MAX_DEGREE, MAX_KNOTS, Frozen
from semireg.util.arrays import Array

_CUBIC = 3
_SLOPE_STEP = 1e-6  # of the range, for the finite difference at a boundary


def learn_spline(
    name: str, x: Array, df: int | None = None, knots: list[float] | None = None, *more: int, **options: Value
) -> Frozen:
    """Let formulaic place the knots, then restate them as its public arguments."""
    if name == "bs" and len(more) == 1:
        options["degree"] = more[0]
    elif more:
        raise ValueError("give its later options by name")
    state: dict[str, Value] = {}
    _basis(name, x, state, df=df, knots=knots if knots is None else sorted(knots), **options)
    options |= {key: state[key] for key in ("lower_bound", "upper_bound", "constraints") if key in state}
    # formulaic lists the boundary knots too, and repeats those of a B-spline.
    boundary = options.get("degree", _CUBIC) + 1 if name == "bs" else 1
    return Frozen(name, options | {"knots": state["knots"][boundary:-boundary]})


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
