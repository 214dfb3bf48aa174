"""Every function and operator that an expression may use, apart from the caller's own.

``ROWWISE`` functions treat each row alone. ``AGGREGATES`` and ``LEARNERS`` look at all rows, so
fitting replaces them: the former with a number, the latter with a row-wise call.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import pandas as pd

from semireg.errors import SemiregError, check_count, nearest
from semireg.formula import r_syntax, splines, transforms
from semireg.formula.operators import Value, floats, is_in, level_names, recode, single
from semireg.formula.syntax import MAX_ITEMS
from semireg.formula.transforms import Frozen
from semireg.util.arrays import Array

_MOST_DECIMALS = 20


def _ufunc(function: np.ufunc, *arguments: Value) -> Value:
    if len(arguments) != function.nin:  # one more would be taken as the output
        raise ValueError(f"np.{function.__name__} takes {function.nin} argument(s)")
    return function(*map(floats, arguments))


def _log(x: Value, base: Value = None) -> Array:
    return np.log(floats(x)) if base is None else np.log(floats(x)) / np.log(floats(base))


def _clip(
    x: Value, lower: Value = None, upper: Value = None, *, a_min: Value = None, a_max: Value = None
) -> Value:
    limits = (a_min if lower is None else lower, a_max if upper is None else upper)
    low, high = (None if limit is None else floats(limit) for limit in limits)
    return np.clip(floats(x), low, high)


def _round(x: Value, decimals: int = 0) -> Value:
    check_count("decimals", decimals, -_MOST_DECIMALS, _MOST_DECIMALS)
    return np.round(floats(x), decimals)


def _as_type(x: Array, kind: str) -> Value:
    if kind in ("str", "category"):
        return level_names(single(x))
    casts: dict[str, Callable[[Array], Array]] = {
        "float": lambda x: x,
        "int": np.trunc,
        "bool": lambda x: x != 0,
    }
    kind = kind.removesuffix("64")
    if kind not in casts:
        raise ValueError("astype takes float, int, bool, str or 'category'")
    return casts[kind](floats(x))


def _linspace(start: float, stop: float, num: int = 50) -> list[float]:
    check_count("num", num, 1, MAX_ITEMS)
    return np.linspace(float(start), float(stop), num).tolist()


ROWWISE: dict[str, Callable[..., Value]] = {
    **{
        f"np.{name}": partial(_ufunc, function)
        for name, function in vars(np).items()
        if isinstance(function, np.ufunc) and function.signature is None and function.nout == 1
        # Rows with missing values never reach an expression, so a test for them would mislead.
        if name not in ("isnan", "isfinite", "isnat") and not name.startswith("_")
    },
    **{name: partial(_ufunc, getattr(np, name)) for name in ("log2", "log10", "exp", "exp2", "sqrt", "abs")},
    **{name: partial(splines.spline, name) for name in ("bs", "cr", "cs", "cc")},
    "I": lambda x: x,
    "C": lambda x: pd.Categorical(single(x)),
    "log": _log,
    "exp10": lambda x: 10 ** floats(x),
    "np.where": lambda test, yes, no: np.where(single(test), single(yes), single(no)),
    "np.clip": _clip,
    "np.round": _round,
    "np.digitize": lambda x, bins, right=False: np.digitize(floats(x), bins, right),
    "np.interp": lambda x, xp, fp: np.interp(floats(x), xp, fp),
    "np.isin": is_in,
    **dict.fromkeys(("np.array", "np.asarray"), lambda x: x),
    "np.around": _round,
    "np.float64": floats,
    "np.sinc": lambda x: np.sinc(floats(x)),
    "np.linspace": _linspace,
    "pd.cut": transforms.cut,
    "round": _round,
    ".abs": partial(_ufunc, np.abs),
    ".astype": _as_type,
    ".between": lambda x, left, right: (floats(left) <= floats(x)) & (floats(x) <= floats(right)),
    ".clip": _clip,
    ".isin": is_in,
    ".map": recode,
    ".pow": partial(_ufunc, np.power),
    ".round": _round,
    "_natural_spline": splines.natural_spline,
    "_rescale": transforms.rescale,
    "_powers": transforms.powers,
    "_polynomial": transforms.polynomial,
}

# As methods these follow pandas, and as functions NumPy: the two differ in the SD's divisor.
AGGREGATES: dict[str, Callable[..., Value]] = {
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

TOTALS = (".sum", "np.sum", "np.nansum")

LEARNERS: dict[str, Callable[..., Frozen]] = {
    **{name: partial(splines.learn_spline, name) for name in ("bs", "cr", "cs", "cc")},
    "ns": splines.learn_natural_spline,
    "rcs": splines.learn_restricted_spline,
    "center": lambda x: transforms.learn_scale(x, scale=False),
    "scale": transforms.learn_scale,
    "standardize": lambda x, center=True, rescale=True, ddof=0: transforms.learn_scale(
        x, center, rescale, ddof
    ),
    "poly": transforms.learn_polynomial,
    "pd.cut": transforms.learn_cut,
    "pd.qcut": transforms.learn_quantile_cut,
}

KNOWN = ROWWISE.keys() | AGGREGATES.keys() | LEARNERS.keys()


def lookup(name: str) -> Callable[..., Value]:
    if name not in ROWWISE:
        raise unknown(name)
    return ROWWISE[name]


def unknown(name: str, terms: Iterable[str] = ()) -> SemiregError:
    public = sorted(known for known in KNOWN | {"C", *terms} if not known.startswith("_"))
    if name.rpartition(".")[2] in ("lag", "shift", "diff", "rank", "cumsum"):
        advice = "A row's value would depend on the other rows. Compute the column first."
    elif name.rpartition(".")[2] in ("isna", "isnull", "notna", "notnull", "isnan", "fillna"):
        advice = "Missing values never reach a formula. Compute the column first, or pass missing='impute'."
    elif name in r_syntax.OTHER_FUNCTIONS:
        advice = r_syntax.OTHER_FUNCTIONS[name]
    else:
        advice = f"{nearest(name, public)} Compute the column first, or call a function of your own.".strip()
    return SemiregError(f"formulas have no function {name[:100]}(). {advice}")
