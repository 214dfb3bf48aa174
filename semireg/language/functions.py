"""Every function and operator that an expression may use, apart from the caller's own.

``ROWWISE`` functions treat each row alone. ``AGGREGATES`` and ``LEARNERS`` look at all rows, so
fitting replaces them: the former with a number, the latter with a row-wise call.
"""

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from semireg.arrays import Array
from semireg.cells import label
from semireg.errors import SemiregError, check_count, suggestion

MAX_DEGREE = 20
MAX_KNOTS = 200

OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.BitAnd: np.bitwise_and,
    ast.BitOr: np.bitwise_or,
    ast.Invert: np.invert,
}


def operate(op: ast.AST, *operands: Any) -> Any:
    if isinstance(op, ast.BitAnd | ast.BitOr | ast.Invert):
        if any(np.asarray(x).dtype != bool for x in operands):
            raise ValueError("&, | and ~ join conditions, each in brackets: (a > 1) & (b == 2)")
    elif not (isinstance(op, ast.Eq | ast.NotEq) and any(np.asarray(x).dtype.kind in "UO" for x in operands)):
        operands = tuple(map(_floats, operands))
    return OPERATORS[type(op)](*operands)


def _floats(x: Any) -> Any:
    """Arithmetic is in floats, so nothing wraps around and True + True is 2."""
    if isinstance(x, list) or np.ndim(x) > 1 or np.asarray(x).dtype.kind not in "iufb":
        raise ValueError("it does arithmetic on, or orders, something that is not a column of numbers")
    return np.asarray(x, float)


def _ufunc(function: np.ufunc, *arguments: Any) -> Any:
    if len(arguments) != function.nin:  # one more would be taken as the output
        raise ValueError(f"np.{function.__name__} takes {function.nin} argument(s)")
    return function(*map(_floats, arguments))


def _cell(x: Any) -> Any:
    if isinstance(x, list) or np.ndim(x) > 1 or (isinstance(x, str) and len(x) > 200):
        raise ValueError("it has a list, a matrix or long text where one value is needed")
    return x


def _clip(x: Any, lower: Any = None, upper: Any = None, *, a_min: Any = None, a_max: Any = None) -> Any:
    limits = (a_min if lower is None else lower, a_max if upper is None else upper)
    return np.clip(_floats(x), *(None if limit is None else _floats(limit) for limit in limits))


def _round(x: Any, decimals: int = 0) -> Any:
    check_count("decimals", decimals, -20, 20)
    return np.round(_floats(x), decimals)


def _as_type(x: Array, kind: str) -> Any:
    if kind in ("str", "category"):
        return pd.Series(x).map(label).to_numpy(str)
    casts = {"float": lambda x: x, "int": np.trunc, "bool": lambda x: x != 0}
    if kind not in casts:
        raise ValueError("astype takes float, int, bool, str or 'category'")
    return casts[kind](_floats(x))


def _rescale(x: Any, centre: float, spread: float) -> Any:
    return (_floats(x) - _floats(centre)) / _floats(spread)


def _polynomial(x: Array, centre: float, spread: float, weights: list[list[float]]) -> Array:
    check_count("degree", len(weights) - 1, 1, MAX_DEGREE)
    return np.vander(_rescale(x, centre, spread), len(weights), increasing=True) @ np.array(weights)


def _spline(name: str, x: Array, state: dict[str, Any] | None = None, /, **options: Any) -> Array:
    check_count("degree", options.get("degree", 3), 0, MAX_DEGREE)
    check_count("df", options.get("df") or np.size(options.get("knots", ())), 0, MAX_KNOTS)
    if any(key.startswith("_") for key in options):
        raise ValueError("options do not start with an underscore")
    transform: Any = TRANSFORMS[name]
    return np.column_stack(list(transform(_floats(x), **options, _state=state).values()))


def _cut(x: Array, bins: Any, right: bool = True, labels: Any = None, include_lowest: bool = False) -> Any:
    if not isinstance(bins, list):
        raise ValueError("give pd.cut its edges as a list")
    return pd.cut(_floats(x), bins, right, labels, include_lowest=include_lowest)


ROWWISE: dict[str, Callable[..., Any]] = {
    **{
        f"np.{name}": partial(_ufunc, function)
        for name, function in vars(np).items()
        if isinstance(function, np.ufunc) and function.signature is None and function.nout == 1
        # Rows with missing values never reach an expression, so a test for them would mislead.
        if name not in ("isnan", "isfinite", "isnat")
    },
    **{
        name: partial(_ufunc, getattr(np, name))
        for name in ("log", "log2", "log10", "exp", "exp2", "sqrt", "abs")
    },
    **{name: partial(_spline, name) for name in ("bs", "cr", "cs", "cc")},
    "I": lambda x: x,
    "C": lambda x: pd.Categorical(_cell(x)),
    "exp10": lambda x: 10 ** _floats(x),
    "np.where": lambda test, yes, no: np.where(_cell(test), _cell(yes), _cell(no)),
    "np.clip": _clip,
    "np.round": _round,
    "np.digitize": lambda x, bins, right=False: np.digitize(_floats(x), bins, right),
    "np.isin": lambda x, items: np.isin(x, items),
    "pd.cut": _cut,
    "round": _round,
    ".abs": partial(_ufunc, np.abs),
    ".astype": _as_type,
    ".between": lambda x, left, right: (_floats(left) <= _floats(x)) & (_floats(x) <= _floats(right)),
    ".clip": _clip,
    ".isin": lambda x, items: np.isin(x, items),
    ".round": _round,
    "_rescale": _rescale,
    "_polynomial": _polynomial,
}

# As methods these follow pandas, and as functions NumPy: the two differ in the SD's divisor.
AGGREGATES: dict[str, Callable[..., Any]] = {
    **{
        prefix + name: lambda x, function=getattr(np, name): function(_floats(x))
        for name in ("mean", "median", "min", "max", "sum")
        for prefix in (".", "np.", "np.nan")
    },
    **{name: lambda x, ddof=0: _floats(x).std(ddof=ddof) for name in ("np.std", "np.nanstd")},
    **{name: lambda x, q: np.quantile(_floats(x), q) for name in (".quantile", "np.quantile")},
    ".std": lambda x, ddof=1: _floats(x).std(ddof=ddof),
    "np.percentile": lambda x, q: np.percentile(_floats(x), q),
}

Frozen = tuple[str, dict[str, Any]]


def _learn_scale(x: Array, center: Any = True, scale: Any = True, ddof: int = 1) -> Frozen:
    x = _floats(x)
    centre = x.mean() if center is True else float(center)
    spread = np.sqrt(((x - centre) ** 2).sum() / (len(x) - ddof)) if scale is True else float(scale) or 1.0
    return "_rescale", {"centre": centre, "spread": spread}


def _learn_polynomial(x: Array, degree: int = 1, raw: bool = False) -> Frozen:
    """Orthonormal polynomials on the training rows, as in R."""
    check_count("poly's degree", degree, 1, MAX_DEGREE)
    x = _floats(x)
    if len(np.unique(x)) <= degree:
        raise ValueError(f"degree {degree} needs more than {degree} distinct values")
    centre, spread, weights = 0.0, 1.0, np.eye(degree + 1)
    if not raw:
        centre, spread = x.mean(), x.std()
        triangle = np.linalg.qr(np.vander((x - centre) / spread, degree + 1, increasing=True), mode="r")
        weights = np.linalg.inv(triangle) * np.sign(triangle.diagonal())
    return "_polynomial", {"centre": centre, "spread": spread, "weights": weights[:, 1:]}


def _learn_spline(name: str, x: Array, df: Any = None, knots: Any = None, **options: Any) -> Frozen:
    """Let formulaic place the knots, then restate them as its public arguments."""
    state: dict[str, Any] = {}
    _spline(name, x, state, df=df, knots=knots, **options)
    edge = 1 + (options.get("degree", 3) if name == "bs" else 0)
    options |= {key: state[key] for key in ("lower_bound", "upper_bound", "constraints") if key in state}
    return name, options | {"knots": state["knots"][edge:-edge]}


LEARNERS: dict[str, Callable[..., Frozen]] = {
    **{name: partial(_learn_spline, name) for name in ("bs", "cr", "cs", "cc")},
    "center": lambda x: _learn_scale(x, scale=False),
    "scale": _learn_scale,
    "standardize": lambda x, center=True, rescale=True, ddof=0: _learn_scale(x, center, rescale, ddof),
    "poly": _learn_polynomial,
}

KNOWN = ROWWISE.keys() | AGGREGATES.keys() | LEARNERS.keys()


def lookup(name: str) -> Callable[..., Any]:
    if name not in ROWWISE:
        raise unknown(name)
    return ROWWISE[name]


def unknown(name: str) -> SemiregError:
    public = sorted(
        known for known in KNOWN | {"C", "s", "mlp", "cnn", "offset"} if not known.startswith("_")
    )
    hint = suggestion(name, public)
    return SemiregError(
        f"formulas have no function {name[:100]}(). {hint if '?' in hint else 'Compute the column first.'}"
    )
