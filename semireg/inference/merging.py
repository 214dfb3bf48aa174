"""Identical rows, computed once."""

import numpy as np
import pandas as pd

from semireg.inference.likelihood import Likelihood, RowLikelihood
from semireg.inference.quadrature import GroupedLikelihood
from semireg.inference.regression import Regression
from semireg.util.arrays import Array


def distinct(matrix: Array, *columns: Array) -> tuple[Array, Array] | None:
    """One row of each kind and each row's kind, or None where too few rows repeat for it to pay."""
    if len(matrix) < 16:
        return None
    mix = np.random.default_rng(0).uniform(0.5, 1.0, matrix.shape[1] + len(columns))

    def key(rows: slice) -> Array:
        total = matrix[rows] @ mix[len(columns) :]
        return sum((weight * column[rows] for weight, column in zip(mix, columns, strict=False)), total)

    probe = key(slice(20_000))
    if len(pd.unique(probe)) > 0.8 * len(probe):
        return None
    kind, keys = pd.factorize(key(slice(None)), sort=True)
    first = np.empty(len(keys), np.intp)
    first[kind] = np.arange(len(kind))
    # Different rows can share a key by rounding.
    if all((column[first][kind] == column).all() for column in (*matrix.T, *columns)):
        return first, kind
    return None


def likelihood_of(regression: Regression, merge: bool = True) -> Likelihood:
    y, design, offset, group = regression.y, regression.design, regression.offset, regression.group
    rows: Array | slice = slice(None)
    weights = np.ones(len(y))
    if merge and (found := distinct(design, y, offset, *([] if group is None else [group]))):
        rows, weights = found[0], np.bincount(found[1]).astype(float)
    if group is None:
        return RowLikelihood(regression.family, y[rows], design[rows], offset[rows], weights)
    order = np.argsort(group[rows], kind="stable")
    rows, count = np.arange(len(y))[rows][order], group.max() + 1
    return GroupedLikelihood(
        regression.family,
        y[rows],
        design[rows],
        offset[rows],
        weights[order],
        group[rows],
        np.ones(count),
        np.zeros(count),
    )
