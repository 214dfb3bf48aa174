"""Scaling, polynomials and bins. Each is learnt on the training rows, and then applied row by row."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from semireg.data.labels import label
from semireg.errors import check_count
from semireg.formula.operators import Value, floats
from semireg.util.arrays import Array

MAX_DEGREE = 20
MAX_KNOTS = 200


class Frozen(NamedTuple):
    """The row-wise function that replaces a learnt one, and its options."""

    function: str
    options: dict[str, Value]


def learn_scale(x: Array, center: bool | float = True, scale: bool | float = True, ddof: int = 1) -> Frozen:
    x = floats(x)
    centre = x.mean() if center is True else float(center)
    spread = np.sqrt(((x - centre) ** 2).sum() / (len(x) - ddof)) if scale is True else float(scale) or 1.0
    return Frozen("_rescale", {"centre": centre, "spread": spread})


def learn_polynomial(x: Array, degree: int = 1, raw: bool = False) -> Frozen:
    """Orthonormal polynomials on the training rows, as in R."""
    check_count("poly's degree", degree, 1, MAX_DEGREE)
    x = floats(x)
    if len(np.unique(x)) <= degree:
        raise ValueError(f"degree {degree} needs more than {degree} distinct values")
    if raw:
        return Frozen("_powers", {"degree": degree})
    centre, spread = x.mean(), x.std()
    triangle = np.linalg.qr(np.vander((x - centre) / spread, degree + 1, increasing=True), mode="r")
    weights = np.linalg.inv(triangle) * np.sign(triangle.diagonal())
    return Frozen("_polynomial", {"centre": centre, "spread": spread, "weights": weights[:, 1:]})


def rescale(x: Value, centre: float, spread: float) -> Array:
    return (floats(x) - floats(centre)) / floats(spread)


def powers(x: Array, degree: int) -> Array:
    check_count("degree", degree, 1, MAX_DEGREE)
    return np.vander(floats(x), degree + 1, increasing=True)[:, 1:]


def polynomial(x: Array, centre: float, spread: float, weights: list[list[float]]) -> Array:
    matrix = np.array(weights, float).reshape(len(weights), len(weights) - 1)
    return matrix[0] + powers(rescale(x, centre, spread), len(weights) - 1) @ matrix[1:]


def learn_cut(
    x: Array, bins: int | list[float], right: bool = True, labels: Value = None, **options: Value
) -> Frozen:
    if isinstance(bins, list):
        return Frozen("pd.cut", {"bins": bins, "right": right, "labels": labels} | options)
    check_count("the number of bins", bins, 2, MAX_KNOTS - 1)
    return _open_ended(pd.cut(floats(x), bins, right, labels, retbins=True, **options), right)


def learn_quantile_cut(x: Array, q: int | list[float], labels: Value = None, **options: Value) -> Frozen:
    check_count("the number of bins", len(q) - 1 if isinstance(q, list) else q, 2, MAX_KNOTS - 1)
    return _open_ended(pd.qcut(floats(x), q, labels, retbins=True, **options), True)


def _open_ended(binned: tuple[pd.Categorical | Array, Array], right: bool) -> Frozen:
    """The training rows' bins, with the outer two open so that every new value has one."""
    found, edges = binned
    if pd.isna(found).any():
        raise ValueError("its bins do not cover every value")
    labels = [label(name) for name in found.categories] if isinstance(found, pd.Categorical) else False
    return Frozen("pd.cut", {"bins": [-np.inf, *edges[1:-1], np.inf], "right": right, "labels": labels})


def cut(x: Array, bins: list[float], **options: Value) -> Value:
    check_count("the number of edges", len(bins), 2, MAX_KNOTS)
    return pd.cut(floats(x), bins, **options)
