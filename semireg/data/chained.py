"""Multiple imputation of the training rows by chained equations (van Buuren 2018).

Numbers are drawn by predictive mean matching, so they are values that occur, and categories from logistic
regressions. Every draw allows for the uncertainty of its regression.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from semireg.data.conditionals import RIDGE, Regressor, as_numbers, as_values
from semireg.data.table import Table
from semireg.util.arrays import Array, spans, summing

_DONORS = 5
_SWEEPS, _FEW_SWEEPS, _FEW_GAPS = 5, 2, 0.1  # between imputations; few where no column lacks this share
_REPEATS = 10  # a column that is constant within groups, over so many repeats, describes the group


class Chain:
    """``outcome`` and ``readings`` are complete columns that help to predict the table's gaps.

    The outcome is also multiplied by each column that ``interactions`` join with the one being drawn, so
    that the imputations keep the interaction (Tilling et al. 2016).
    """

    def __init__(
        self,
        table: Table,
        regressors: Sequence[Regressor],
        outcome: Array,
        readings: Array,
        groups: Array | None,
        interactions: Sequence[Collection[str]],
        seed: int,
    ) -> None:
        self.table, self.groups, self.rng = table, groups, np.random.default_rng([seed, 2])
        self.regressors = {one.name: one for one in regressors}
        self.places = dict(zip(self.regressors, spans(one.width for one in regressors), strict=True))
        self.values = {name: as_numbers(table.columns[name]) for name in self.regressors}
        self.weights = np.ones(table.size) if table.counts is None else table.counts
        self.outcome = _standardised(outcome)
        self.columns = np.hstack([one.columns(self.values[one.name]) for one in regressors])
        self.partners = {
            name: sorted({other for names in interactions if name in names for other in names} - {name})
            for name in table.gaps
        }
        self.log_odds: dict[str, Array] = {}
        self.by_group = {name for name in table.gaps if self._describes_groups(name)}
        shared = [np.ones((table.size, 1)), self.outcome, _standardised(readings)]
        if table.sampled and table.weights is not None:
            shared.append(_standardised(np.log(table.weights)[:, None]))
        self.fixed = {name: np.hstack([*shared, *self._of_group(name)]) for name in table.gaps}

    def tables(self, count: int) -> Iterator[Table]:
        """Completed tables, far enough apart in the chain to be independent."""
        gaps = self.table.gaps
        few = max(rows.mean() for rows in gaps.values()) < _FEW_GAPS
        sweeps = 1 if len(gaps) == 1 else _FEW_SWEEPS if few else _SWEEPS
        for number in range(count):
            for _ in range(sweeps if number else 2 * sweeps):
                for name in gaps:
                    self._redraw(name)
            drawn = {name: as_values(self.values[name].copy(), self.table.columns[name]) for name in gaps}
            yield replace(self.table, columns=self.table.columns | drawn)

    def _describes_groups(self, name: str) -> bool:
        if self.groups is None:
            return False
        known = ~self.table.gaps[name]
        groups, values = self.groups[known], self.values[name][known]
        _, first, place = np.unique(groups, return_index=True, return_inverse=True)
        return len(groups) - len(first) >= _REPEATS and bool((values == values[first][place]).all())

    def _of_group(self, name: str) -> list[Array]:
        """What the other rows of its group say of a row: their outcomes, and their values in this column."""
        if self.groups is None or name in self.by_group:
            return []
        total, found = summing(self.groups, self.groups.max() + 1), []
        own = self.columns[:, self.places[name]]
        for values, known in ((self.outcome, np.ones(len(own))), (own, 1.0 - self.table.gaps[name])):
            centred = (values - known @ values / known.sum()) * known[:, None]
            others = (total @ known)[self.groups] - known
            found.append(((total @ centred)[self.groups] - centred) / (others[:, None] + 1))
        return found

    def _redraw(self, name: str) -> None:
        place, gap, y = self.places[name], self.table.gaps[name], self.values[name]
        products = [
            self.columns[:, self.places[other]] * outcome[:, None]
            for other in self.partners[name]
            for outcome in self.outcome.T
        ]
        others = self.columns[:, : place.start], self.columns[:, place.stop :]
        x = np.hstack([self.fixed[name], *others, *products])
        if self.groups is not None and name in self.by_group:
            sizes = np.bincount(self.groups)
            own = np.full(len(sizes), np.nan)
            own[self.groups[~gap]] = y[~gap]
            means, lacking = summing(self.groups, len(sizes)) @ x / sizes[:, None], np.isnan(own)
            own[lacking] = self._draws(name, means, own, lacking, np.ones(len(sizes)))
            y[gap] = own[self.groups[gap]]
        else:
            y[gap] = self._draws(name, x, y, gap, self.weights)
        self.columns[gap, place] = self.regressors[name].columns(y[gap])

    def _draws(self, name: str, x: Array, y: Array, gap: Array, weights: Array) -> Array:
        regressor, rng, known = self.regressors[name], self.rng, ~gap
        new, x, y, weights = x[gap], x[known], y[known], weights[known]
        if regressor.common:
            self.log_odds[name], precisions = regressor.log_odds(x, y, weights, self.log_odds.get(name))
            drawn = self.log_odds[name].copy()
            for k, precision in enumerate(precisions):
                drawn[: len(precision), k] += self._noise(precision)
            return regressor.category(new @ drawn, rng.random(len(new)))
        target, weighted = regressor.columns(y)[:, 0], x.T * weights
        precision = weighted @ x + RIDGE * np.eye(x.shape[1])
        estimate = np.linalg.solve(precision, weighted @ target)
        fitted = x @ estimate
        variance = weights @ (target - fitted) ** 2 / rng.chisquare(max(weights.sum() - x.shape[1], 2))
        wanted = new @ (estimate + np.sqrt(variance) * self._noise(precision))
        return y[self._donors(fitted, wanted, weights)]

    def _noise(self, precision: Array) -> Array:
        return np.linalg.solve(np.linalg.cholesky(precision).T, self.rng.standard_normal(len(precision)))

    def _donors(self, fitted: Array, wanted: Array, weights: Array) -> Array:
        """One of the few rows with the nearest prediction, or of all that tie for it.

        Among ties the regression's uncertainty changes nothing, so they get a Bayesian bootstrap's weights.
        """
        order = np.argsort(fitted)
        ordered = fitted[order].round(10)
        nearest = ordered[np.searchsorted((ordered[1:] + ordered[:-1]) / 2, wanted)]
        mass = np.append(0, self.rng.gamma(weights[order]).cumsum())
        low, high = (mass[np.searchsorted(ordered, nearest, side)] for side in ("left", "right"))
        reach = np.maximum(high - low, _DONORS) / 2
        low, high = ((low + high) / 2 - reach).clip(0), ((low + high) / 2 + reach).clip(max=mass[-1])
        return order[np.searchsorted(mass[1:-1], low + (high - low) * self.rng.random(len(wanted)))]


def _standardised(columns: Array) -> Array:
    varying = columns[:, np.ptp(columns, axis=0) > 0]
    return (varying - varying.mean(0)) / varying.std(0)
