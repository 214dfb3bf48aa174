"""Identical rows, computed once."""

from dataclasses import replace

import numpy as np
import pandas as pd

from semireg.inference.likelihood import Likelihood, RowLikelihood
from semireg.inference.multilevel.crossed import CrossedLikelihood, for_quadrature
from semireg.inference.multilevel.grouped import GroupedLikelihood
from semireg.inference.regression import Regression
from semireg.util.arrays import Array, Rows

_FEWEST_ROWS, _PROBED_ROWS = 16, 20_000
_GLANCED_ROWS = 2_000  # if none of so many repeats, few of the probed ones will
_MOST_DISTINCT = 0.8  # as a share of the rows probed; with more, merging does not pay


def distinct(matrix: Array, *columns: Array) -> tuple[Array, Array] | None:
    """One row of each kind and each row's kind, or None where too few rows repeat for it to pay."""
    if len(matrix) < _FEWEST_ROWS:
        return None
    mix = np.random.default_rng(0).uniform(0.5, 1.0, matrix.shape[1] + len(columns))

    def key(rows: slice) -> Array:
        total = matrix[rows] @ mix[len(columns) :]
        return sum((weight * column[rows] for weight, column in zip(mix, columns, strict=False)), total)

    if len(matrix) > _GLANCED_ROWS and len(pd.unique(key(slice(_GLANCED_ROWS)))) == _GLANCED_ROWS:
        return None
    probe = key(slice(_PROBED_ROWS))
    if len(pd.unique(probe)) > _MOST_DISTINCT * len(probe):
        return None
    kind, keys = pd.factorize(key(slice(None)), sort=True)
    first = np.empty(len(keys), np.intp)
    first[kind] = np.arange(len(kind))
    # Different rows can share a key by rounding.
    if all((column[first][kind] == column).all() for column in (*matrix.T, *columns)):
        return first, kind
    return None


def likelihood_of(regression: Regression, merge: bool = True, quadrature: bool = True) -> Likelihood:
    """Without ``quadrature``, Laplace's method integrates out the largest grouping too."""
    family, groupings = regression.family, regression.groupings
    response, design, offset = regression.response, regression.design, regression.offset
    columns = [*family.outcome_keys(response), *np.atleast_2d(offset)]
    columns += [column for own in groupings for column in (own.codes, *own.values.T)]
    rows: Rows = slice(None)
    if merge and (found := distinct(design, *columns)):
        rows, kind = found
        response = response[rows].weighted(np.bincount(kind, response.weights))
    if groupings:
        order = np.argsort(groupings[0].codes[rows], kind="stable")
        rows, response = np.arange(len(design))[rows][order], response[order]
    fields = (
        family,
        regression.layout,
        response,
        design[rows],
        offset[..., rows],
        regression.predictor_columns,
    )
    if not groupings:
        return RowLikelihood(*fields)
    groupings = tuple(replace(own, codes=own.codes[rows], values=own.values[rows]) for own in groupings)
    first, others = for_quadrature(groupings, quadrature)
    inner = GroupedLikelihood(*fields, first, np.ones(first.count), np.zeros((first.dimension, first.count)))
    return CrossedLikelihood(*fields, inner, tuple(others), groupings[0].codes) if others else inner
