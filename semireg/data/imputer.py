"""What a saved model knows of how its predictors go together, so that it can predict an incomplete row.

It holds regression coefficients and the means of bins of several rows, and so no patient's value. It knows
nothing of the outcome, which a new row does not have.
"""

from collections.abc import Collection, Sequence
from typing import Self

import numpy as np
from scipy.special import ndtri

from semireg.data.conditionals import RIDGE, Regressor, as_numbers, as_values
from semireg.data.ranges import FEWEST_ROWS
from semireg.data.table import Table, is_missing
from semireg.util.arrays import Array, spans
from semireg.util.records import Record, has_shape, require

COMPLETIONS = 64  # of each incomplete row
_SWEEPS = 4
_MOST_BINS = 100


class Conditional(Record, tag="imputation.conditional"):
    """A column given the others: log odds, or a normal score with this ``sd``, read off ``bins``."""

    coefficients: Array
    sd: float
    bins: Array

    def values(self, x: Array, uniform: Array) -> Array:
        scores = x @ self.coefficients[:, 0] + self.sd * ndtri(uniform)
        return np.interp(scores, _normal_scores(len(self.bins)), self.bins)


class Imputer(Record, tag="imputer"):
    """The regressions' columns are the constant, the images' ``readings``, and the ``regressors``."""

    regressors: tuple[Regressor, ...]
    conditionals: dict[str, Conditional]
    readings: int

    @classmethod
    def learn(
        cls, table: Table, regressors: Sequence[Regressor], readings: Array, names: Collection[str]
    ) -> Self:
        """From a completed table, for the columns in ``names``."""
        values = {one.name: as_numbers(table.columns[one.name]) for one in regressors}
        x = np.column_stack([np.ones(table.size), readings, *(r.columns(values[r.name]) for r in regressors)])
        weights = np.ones(table.size) if table.weights is None else table.weights
        gram, found = (x.T * weights) @ x + RIDGE * np.eye(x.shape[1]), {}
        for one, place in zip(regressors, _places(regressors, readings.shape[1]), strict=True):
            if one.name not in names:
                continue
            others, y = np.delete(np.arange(x.shape[1]), place), values[one.name]
            coefficients = np.zeros((x.shape[1], len(one.categories) - 1 if one.common else 1))
            if one.common:
                coefficients[others] = one.log_odds(x[:, others], y, weights)[0]
                found[one.name] = Conditional(coefficients, 0.0, np.empty(0))
                continue
            known = ~is_missing(table.observed(one.name))
            scores = ndtri(_ranks(y, weights))
            coefficients[others, 0] = np.linalg.solve(
                gram[np.ix_(others, others)], (weights * scores @ x)[others]
            )
            variance = weights @ (scores - x @ coefficients[:, 0]) ** 2 / max(weights.sum() - len(others), 1)
            found[one.name] = Conditional(coefficients, float(np.sqrt(variance)), _bins(y, weights, known))
        return cls(tuple(regressors), found, readings.shape[1])

    def validate(self) -> None:
        width, named = 1 + self.readings + sum(r.width for r in self.regressors), self._named
        require(self.conditionals.keys() <= named.keys(), "imputations")
        for name, own in self.conditionals.items():
            count = len(named[name].categories)
            require(has_shape(own.coefficients, width, count - 1 if count else 1), "imputations")
            require(has_shape(own.bins, len(own.bins)) and (count or len(own.bins)), "imputations")

    @property
    def _named(self) -> dict[str, Regressor]:
        return {one.name: one for one in self.regressors}

    def completions(self, table: Table, readings: Array) -> Table:
        """Each row ``COMPLETIONS`` times in turn, with its gaps drawn.

        Every row uses the same evenly spread random numbers, so it is completed alike in any batch.
        """
        rows = np.arange(table.size).repeat(COMPLETIONS)
        table, rng = table.take(rows), np.random.default_rng(0)
        values = {one.name: as_numbers(table.columns[one.name]) for one in self.regressors}
        x = np.column_stack(
            [np.ones(table.size), readings[rows], *(r.columns(values[r.name]) for r in self.regressors)]
        )
        places = list(zip(self.regressors, _places(self.regressors, self.readings), strict=True))
        for one, place in places * _SWEEPS:
            uniform = (rng.permutation(COMPLETIONS) + 0.5) / COMPLETIONS
            if one.name in table.gaps:
                own, gap = self.conditionals[one.name], np.flatnonzero(table.gaps[one.name])
                at, uniform = x[gap], uniform[gap % COMPLETIONS]
                drawn = (
                    one.category(at @ own.coefficients, uniform) if one.common else own.values(at, uniform)
                )
                values[one.name][gap], x[gap, place] = drawn, one.columns(drawn)
        completed = {name: as_values(values[name], table.columns[name]) for name in table.gaps}
        return Table(table.columns | completed, table.index)


def _places(regressors: Sequence[Regressor], readings: int) -> list[slice]:
    return spans([1 + readings, *(one.width for one in regressors)])[1:]


def _normal_scores(count: int) -> Array:
    return ndtri((np.arange(count) + 0.5) / count)


def _ranks(y: Array, weights: Array) -> Array:
    """Mid-ranks, as shares."""
    place = np.unique(y, return_inverse=True)[1]
    mass = np.bincount(place, weights) / weights.sum()
    return (mass.cumsum() - mass / 2)[place]


def _bins(y: Array, weights: Array, known: Array) -> Array:
    """Evenly spread quantiles of ``y``, each moved to the nearest mean of several observed values."""
    runs = np.array_split(np.sort(y[known]), np.clip(known.sum() // FEWEST_ROWS, 1, _MOST_BINS))
    means = np.array([run[0] + (run - run[0]).mean() for run in runs])  # exact if they are equal
    levels = (np.arange(_MOST_BINS) + 0.5) / _MOST_BINS
    quantiles = np.quantile(y, levels, method="inverted_cdf", weights=weights)
    return means[np.searchsorted((means[1:] + means[:-1]) / 2, quantiles)]
