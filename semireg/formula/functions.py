"""Every function and operator that an expression may use, apart from the caller's own.

``ROWWISE`` functions treat each row alone. ``AGGREGATES`` and ``LEARNERS`` look at all rows, so
fitting replaces them: the former with a number, the latter with a row-wise call.
"""

import ast
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from semireg.data.cells import label, to_levels
from semireg.data.schema import match
from semireg.errors import SemiregError, check_count, listing, nearest
from semireg.formula.syntax import MAX_ITEMS
from semireg.util.arrays import Array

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
    elif isinstance(op, ast.Eq | ast.NotEq) and any(_is_text(_cell(x)) for x in operands):
        column, value = sorted(operands, key=np.ndim, reverse=True)
        same = np.equal(_labels(column), _labels(value)) if np.ndim(value) else _is_in(column, [value])
        return same if isinstance(op, ast.Eq) else ~same
    else:
        operands = tuple(map(floats, operands))
    return OPERATORS[type(op)](*operands)


def _is_text(x: Any) -> bool:
    return np.asarray(x).dtype.kind in "UO"


def floats(x: Any) -> Any:
    """Arithmetic is in floats, so nothing wraps around and True + True is 2."""
    if np.asarray(_cell(x)).dtype.kind not in "iufb":
        raise ValueError("it does arithmetic on text, or orders it. Test categories with == or .isin([...])")
    return np.asarray(x, float)


def _labels(x: Array) -> Array:
    return to_levels("", pd.Series(x)).cells()


def _places(x: Any, items: Any) -> Array:
    """Each cell's place among ``items``, or -1. A number matches itself written as text."""
    if not isinstance(items, list) or any(item is None or isinstance(item, list | dict) for item in items):
        raise ValueError("it needs numbers or text to compare with")
    names = tuple(map(label, items))
    found = to_levels("", pd.Series(_cell(x)))
    exact = [names.index(name) if name in names else -1 for name in found.names]
    return found.recode(exact if _is_text(x) else match(found, names), names).codes


def _is_in(x: Any, items: Any) -> Array:
    return _places(x, items) >= 0


def _map(x: Array, table: Any) -> Array:
    if not isinstance(table, dict):
        raise ValueError("map takes a dict")
    place = _places(x, list(table))
    if (place < 0).any():
        raise ValueError(f"the dict lacks {listing(np.unique(_labels(x)[place < 0]))}")
    return np.array([_cell(value) for value in table.values()])[place]


def _ufunc(function: np.ufunc, *arguments: Any) -> Any:
    if len(arguments) != function.nin:  # one more would be taken as the output
        raise ValueError(f"np.{function.__name__} takes {function.nin} argument(s)")
    return function(*map(floats, arguments))


def _cell(x: Any) -> Any:
    if x is None or isinstance(x, list | dict) or np.ndim(x) > 1 or (isinstance(x, str) and len(x) > 200):
        raise ValueError("it has None, a list, a matrix or long text where a value or a column is needed")
    return x


def _clip(x: Any, lower: Any = None, upper: Any = None, *, a_min: Any = None, a_max: Any = None) -> Any:
    limits = (a_min if lower is None else lower, a_max if upper is None else upper)
    return np.clip(floats(x), *(None if limit is None else floats(limit) for limit in limits))


def _round(x: Any, decimals: int = 0) -> Any:
    check_count("decimals", decimals, -20, 20)
    return np.round(floats(x), decimals)


def _as_type(x: Array, kind: str) -> Any:
    if kind in ("str", "category"):
        return _labels(_cell(x))
    casts: dict[str, Any] = {"float": lambda x: x, "int": np.trunc, "bool": lambda x: x != 0}
    kind = kind.removesuffix("64")
    if kind not in casts:
        raise ValueError("astype takes float, int, bool, str or 'category'")
    return casts[kind](floats(x))


def _rescale(x: Any, centre: float, spread: float) -> Any:
    return (floats(x) - floats(centre)) / floats(spread)


def _powers(x: Array, degree: int) -> Array:
    check_count("degree", degree, 1, MAX_DEGREE)
    return np.vander(floats(x), degree + 1, increasing=True)[:, 1:]


def _polynomial(x: Array, centre: float, spread: float, weights: list[list[float]]) -> Array:
    matrix = np.array(weights, float).reshape(len(weights), len(weights) - 1)
    return matrix[0] + _powers(_rescale(x, centre, spread), len(weights) - 1) @ matrix[1:]


def _basis(name: str, x: Array, state: dict[str, Any] | None = None, /, **options: Any) -> Array:
    check_count("degree", options.get("degree", 3), 0, MAX_DEGREE)
    check_count("df", options.get("df") or 0, 0, MAX_KNOTS)
    check_count("the number of knots", np.size(options.get("knots", ())), 0, MAX_KNOTS)
    if any(key.startswith("_") for key in options):
        raise ValueError("options do not start with an underscore")
    transform: Any = TRANSFORMS[name]
    return np.column_stack(list(transform(floats(x), **options, _state=state).values()))


def _spline(name: str, x: Array, **options: Any) -> Array:
    """Where formulaic's ``bs`` would refuse a value beyond its bounds, it continues as a straight line."""
    if name != "bs" or "extrapolation" in options:
        return _basis(name, x, **options)
    low, high = options["lower_bound"], options["upper_bound"]
    inside, step = floats(x).clip(low, high), 1e-6 * (high - low)
    values = _basis(name, inside, **options)
    if (beyond := x != inside).any():
        edge = inside[beyond]
        near = edge + np.where(edge == low, step, -step)
        slope = (_basis(name, near, **options) - values[beyond]) / (near - edge)[:, None]
        values[beyond] += (x[beyond] - edge)[:, None] * slope
    return values


def _cut(x: Array, bins: list[float], **options: Any) -> Any:
    check_count("the number of edges", len(bins), 2, MAX_KNOTS)
    return pd.cut(floats(x), bins, **options)


def _spaced(start: float, stop: float, num: int = 50) -> list[float]:
    check_count("num", num, 1, MAX_ITEMS)
    return np.linspace(float(start), float(stop), num).tolist()


ROWWISE: dict[str, Callable[..., Any]] = {
    **{
        f"np.{name}": partial(_ufunc, function)
        for name, function in vars(np).items()
        if isinstance(function, np.ufunc) and function.signature is None and function.nout == 1
        # Rows with missing values never reach an expression, so a test for them would mislead.
        if name not in ("isnan", "isfinite", "isnat") and not name.startswith("_")
    },
    **{
        name: partial(_ufunc, getattr(np, name))
        for name in ("log", "log2", "log10", "exp", "exp2", "sqrt", "abs")
    },
    **{name: partial(_spline, name) for name in ("bs", "cr", "cs", "cc")},
    "I": lambda x: x,
    "C": lambda x: pd.Categorical(_cell(x)),
    "exp10": lambda x: 10 ** floats(x),
    "np.where": lambda test, yes, no: np.where(_cell(test), _cell(yes), _cell(no)),
    "np.clip": _clip,
    "np.round": _round,
    "np.digitize": lambda x, bins, right=False: np.digitize(floats(x), bins, right),
    "np.interp": lambda x, xp, fp: np.interp(floats(x), xp, fp),
    "np.isin": _is_in,
    **dict.fromkeys(("np.array", "np.asarray"), lambda x: x),
    "np.around": _round,
    "np.float64": floats,
    "np.sinc": lambda x: np.sinc(floats(x)),
    "np.linspace": _spaced,
    "pd.cut": _cut,
    "round": _round,
    ".abs": partial(_ufunc, np.abs),
    ".astype": _as_type,
    ".between": lambda x, left, right: (floats(left) <= floats(x)) & (floats(x) <= floats(right)),
    ".clip": _clip,
    ".isin": _is_in,
    ".map": _map,
    ".pow": partial(_ufunc, np.power),
    ".round": _round,
    "_rescale": _rescale,
    "_powers": _powers,
    "_polynomial": _polynomial,
}

# As methods these follow pandas, and as functions NumPy: the two differ in the SD's divisor.
AGGREGATES: dict[str, Callable[..., Any]] = {
    **{
        prefix + name: partial(lambda function, x: function(floats(x)), getattr(np, name))
        for name in ("mean", "median", "min", "max", "sum")
        for prefix in (".", "np.", "np.nan")
    },
    **{name: lambda x, ddof=0: floats(x).std(ddof=ddof) for name in ("np.std", "np.nanstd")},
    **{name: lambda x, q: np.quantile(floats(x), q) for name in (".quantile", "np.quantile")},
    ".std": lambda x, ddof=1: floats(x).std(ddof=ddof),
    ".var": lambda x, ddof=1: floats(x).var(ddof=ddof),
    "np.var": lambda x, ddof=0: floats(x).var(ddof=ddof),
    "np.ptp": lambda x: np.ptp(floats(x)),
    "min": lambda x: floats(x).min(),
    "max": lambda x: floats(x).max(),
    "np.percentile": lambda x, q: np.percentile(floats(x), q),
}

type Frozen = tuple[str, dict[str, Any]]


def _learn_scale(x: Array, center: Any = True, scale: Any = True, ddof: int = 1) -> Frozen:
    x = floats(x)
    centre = x.mean() if center is True else float(center)
    spread = np.sqrt(((x - centre) ** 2).sum() / (len(x) - ddof)) if scale is True else float(scale) or 1.0
    return "_rescale", {"centre": centre, "spread": spread}


def _learn_polynomial(x: Array, degree: int = 1, raw: bool = False) -> Frozen:
    """Orthonormal polynomials on the training rows, as in R."""
    check_count("poly's degree", degree, 1, MAX_DEGREE)
    x = floats(x)
    if len(np.unique(x)) <= degree:
        raise ValueError(f"degree {degree} needs more than {degree} distinct values")
    if raw:
        return "_powers", {"degree": degree}
    centre, spread = x.mean(), x.std()
    triangle: Any = np.linalg.qr(np.vander((x - centre) / spread, degree + 1, increasing=True), mode="r")
    weights = np.linalg.inv(triangle) * np.sign(triangle.diagonal())
    return "_polynomial", {"centre": centre, "spread": spread, "weights": weights[:, 1:]}


def _learn_spline(
    name: str, x: Array, df: Any = None, knots: Any = None, *more: Any, **options: Any
) -> Frozen:
    """Let formulaic place the knots, then restate them as its public arguments."""
    state: dict[str, Any] = {}
    if len(more) > (name == "bs"):
        raise ValueError("give its later options by name")
    options |= {"degree": more[0]} if more else {}
    _basis(name, x, state, df=df, knots=knots if knots is None else sorted(knots), **options)
    edge = 1 + (options.get("degree", 3) if name == "bs" else 0)
    options |= {key: state[key] for key in ("lower_bound", "upper_bound", "constraints") if key in state}
    return name, options | {"knots": state["knots"][edge:-edge]}


def _learn_cut(x: Array, bins: Any, right: bool = True, labels: Any = None, **options: Any) -> Frozen:
    if isinstance(bins, list):
        return "pd.cut", {"bins": bins, "right": right, "labels": labels} | options
    check_count("the number of bins", bins, 2, MAX_KNOTS - 1)
    return _open_ended(pd.cut(floats(x), bins, right, labels, retbins=True, **options), right)


def _learn_quantile_cut(x: Array, q: Any, labels: Any = None, **options: Any) -> Frozen:
    check_count("the number of bins", len(q) - 1 if isinstance(q, list) else q, 2, MAX_KNOTS - 1)
    return _open_ended(pd.qcut(floats(x), q, labels, retbins=True, **options), True)


def _open_ended(cut: tuple[Any, Array], right: bool) -> Frozen:
    """The training rows' bins, with the outer two open so that every new value has one."""
    found, edges = cut
    if pd.isna(found).any():
        raise ValueError("its bins do not cover every value")
    labels = [label(name) for name in found.categories] if isinstance(found, pd.Categorical) else False
    return "pd.cut", {"bins": [-np.inf, *edges[1:-1], np.inf], "right": right, "labels": labels}


LEARNERS: dict[str, Callable[..., Frozen]] = {
    **{name: partial(_learn_spline, name) for name in ("bs", "cr", "cs", "cc")},
    "center": lambda x: _learn_scale(x, scale=False),
    "scale": _learn_scale,
    "standardize": lambda x, center=True, rescale=True, ddof=0: _learn_scale(x, center, rescale, ddof),
    "poly": _learn_polynomial,
    "pd.cut": _learn_cut,
    "pd.qcut": _learn_quantile_cut,
}

KNOWN = ROWWISE.keys() | AGGREGATES.keys() | LEARNERS.keys()


def lookup(name: str) -> Callable[..., Any]:
    if name not in ROWWISE:
        raise unknown(name)
    return ROWWISE[name]


def unknown(name: str, terms: Iterable[str] = ()) -> SemiregError:
    public = sorted(known for known in KNOWN | {"C", *terms} if not known.startswith("_"))
    if name.rpartition(".")[2] in ("lag", "shift", "diff", "rank", "cumsum"):
        advice = "A row's value would depend on the other rows. Compute the column first."
    elif name.rpartition(".")[2] in ("isna", "isnull", "notna", "notnull", "isnan", "fillna"):
        advice = "Missing values never reach a formula. Compute the column first, or pass missing='impute'."
    else:
        advice = f"{nearest(name, public)} Compute the column first, or call a function of your own.".strip()
    return SemiregError(f"formulas have no function {name[:100]}(). {advice}")
