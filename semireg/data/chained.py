"""Multiple imputation of the training rows by chained equations (van Buuren 2018).

Numbers are drawn by predictive mean matching, so they are values that occur, and categories from logistic
regressions. Every draw allows for the uncertainty of its regression.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri
lazy from scipy.spatial import KDTree

from semireg.data.conditionals import RIDGE, Regressor, as_numbers, as_values
from semireg.data.table import Table, is_missing
from semireg.util.arrays import Array, spans, summing

_DONORS = 5
_SWEEPS, _FEW_SWEEPS, _FEW_GAPS = 5, 2, 0.1  # between imputations; few unless two columns lack this share
_TINY = 1e-6  # the least residual SD of a normal score
_SMALL_RESIDUAL = 0.1  # in SDs; it is added to a residual's size before the log is taken
_REPEATS = 10  # a column that is constant within groups, over so many repeats, describes the group


class Chain:
    """``outcome`` and ``readings`` are complete columns that help to predict the table's gaps.

    The outcome is also multiplied by each column that ``interactions`` join with the one being drawn, so
    that the imputations keep the interaction (Tilling et al. 2016). A number that has a ``curved`` effect
    counts by its normal score and that score's square too, both as a predictor and when it is matched.

    A column ``in_sd`` bears on the outcome's SD, which no straight line in the outcome shows. So the size of
    the outcome's residual predicts it too, and a donor must have a similar residual.
    """

    def __init__(
        self,
        table: Table,
        regressors: Sequence[Regressor],
        outcome: Array,
        readings: Array,
        groups: Array | None,
        interactions: Sequence[Collection[str]],
        curved: Collection[str],
        in_sd: Collection[str],
        seed: int,
    ) -> None:
        self.table, self.groups, self.rng = table, groups, np.random.default_rng([seed, 2])
        self.regressors = {one.name: one for one in regressors}
        self.values = {name: as_numbers(table.columns[name]) for name in self.regressors}
        self.observed = {
            name: np.sort(self.values[name][~is_missing(table.observed(name))]) for name in curved
        }
        self.weights = np.ones(table.size) if table.counts is None else table.counts
        self.outcome = _standardised(outcome)
        each = [self._columns(name, values) for name, values in self.values.items()]
        self.columns = np.hstack(each)
        self.places = dict(zip(self.regressors, spans(own.shape[1] for own in each), strict=True))
        self.partners = {
            name: sorted({other for names in interactions if name in names for other in names} - {name})
            for name in table.gaps
        }
        self.in_sd = in_sd
        self.log_odds: dict[str, Array] = {}
        self.by_group = {name for name in table.gaps if self._describes_groups(name)}
        shared = [np.ones((table.size, 1)), self.outcome, _standardised(readings)]
        if table.sampled and table.weights is not None:
            shared.append(_standardised(np.log(table.weights)[:, None]))
        self.fixed = {name: np.hstack([*shared, *self._of_group(name)]) for name in table.gaps}

    def tables(self, count: int) -> Iterator[Table]:
        """Completed tables, far enough apart in the chain to be independent."""
        gaps = self.table.gaps
        # A column depends on its last draws only through the gaps of another.
        second = sorted([0.0, *(rows.mean() for rows in gaps.values())])[-2]
        sweeps = _FEW_SWEEPS if second < _FEW_GAPS else _SWEEPS
        if not second:
            sweeps = 1
        for number in range(count):
            for _ in range(sweeps if number else 2 * sweeps):  # the first table is further from its start
                for name in gaps:
                    self._redraw(name)
            drawn = {name: as_values(self.values[name].copy(), self.table.columns[name]) for name in gaps}
            yield replace(self.table, columns=self.table.columns | drawn)

    def _columns(self, name: str, values: Array) -> Array:
        columns = self.regressors[name].columns(values)
        if name not in self.observed:
            return columns
        below, up_to = (np.searchsorted(self.observed[name], values, side) for side in ("left", "right"))
        scores = ndtri((below + up_to + 1) / (2 * len(self.observed[name]) + 2))
        return np.column_stack([columns, scores, scores**2 - 1])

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
        residual = np.empty((len(x), 0))
        if name in self.in_sd:
            residual = self._residual(np.hstack([np.ones((len(x), 1)), *others]))
            x = np.hstack([x, residual, _standardised(np.hstack([np.abs(residual), residual**2]))])
        if self.groups is not None and name in self.by_group:
            sizes = np.bincount(self.groups)
            own = np.full(len(sizes), np.nan)
            own[self.groups[~gap]] = y[~gap]
            means, lacking = summing(self.groups, len(sizes)) @ x / sizes[:, None], np.isnan(own)
            own[lacking] = self._draws(name, means, own, lacking, np.ones(len(sizes)), means[:, :0])
            y[gap] = own[self.groups[gap]]
        else:
            y[gap] = self._draws(name, x, y, gap, self.weights, residual)
        self.columns[gap, place] = self._columns(name, y[gap])

    def _residual(self, others: Array) -> Array:
        """What the ``others`` leave of the outcome, over the SD that they predict for it: (rows, 1)."""
        root = np.sqrt(self.weights)[:, None]

        def predicted(values: Array) -> Array:
            return others @ np.linalg.lstsq(others * root, values * root)[0]

        residual = self.outcome[:, :1] - predicted(self.outcome[:, :1])
        log_sizes = np.log(np.abs(residual) + _SMALL_RESIDUAL * max(residual.std(), _TINY))
        return _standardised(residual / np.exp(predicted(log_sizes)))

    def _draws(self, name: str, x: Array, y: Array, gap: Array, weights: Array, alike: Array) -> Array:
        """A donor is near in its prediction, and in the columns ``alike``."""
        regressor, rng, known = self.regressors[name], self.rng, ~gap
        new, x, y, weights = x[gap], x[known], y[known], weights[known]
        if regressor.common:
            self.log_odds[name], precisions = regressor.log_odds(x, y, weights, self.log_odds.get(name))
            drawn = self.log_odds[name].copy()
            for k, precision in enumerate(precisions):
                drawn[: len(precision), k] += self._noise(precision, 1)[:, 0]
            return regressor.category(new @ drawn, rng.random(len(new)))
        # A curved column is matched on its two scores, and any other on its value.
        targets, weighted = self._columns(name, y)[:, -2:], x.T * weights
        precision = weighted @ x + RIDGE * np.eye(x.shape[1])
        estimate = np.linalg.solve(precision, weighted @ targets)
        fitted = x @ estimate
        squares = weights @ (targets - fitted) ** 2
        sds = np.sqrt(squares / rng.chisquare(max(weights.sum() - x.shape[1], 2)))
        wanted = new @ (estimate + sds * self._noise(precision, len(sds)))
        if len(sds) == 1 and not alike.size:
            return y[self._donors(fitted[:, 0], wanted[:, 0], weights)]
        fitted, wanted = fitted / sds.clip(_TINY), wanted / sds.clip(_TINY)
        fitted, wanted = np.hstack([fitted, alike[known]]), np.hstack([wanted, alike[gap]])
        return y[self._nearest_donors(fitted, wanted, weights)]

    def _noise(self, precision: Array, count: int) -> Array:
        return np.linalg.solve(
            np.linalg.cholesky(precision).T, self.rng.standard_normal((len(precision), count))
        )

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

    def _nearest_donors(self, fitted: Array, wanted: Array, weights: Array) -> Array:
        """As ``_donors``, for several coordinates a row."""
        points, kind = np.unique(fitted.round(10), axis=0, return_inverse=True)
        order, own = np.argsort(kind), self.rng.gamma(weights)
        near = KDTree(points).query(wanted, range(1, min(_DONORS, len(points)) + 1))[1]
        counts, masses = np.bincount(kind, weights)[near], np.bincount(kind, own)
        reach = (masses[near] * (counts.cumsum(1) - counts < _DONORS)).cumsum(1)
        chosen = near[np.arange(len(near)), (reach < self.rng.random((len(near), 1)) * reach[:, -1:]).sum(1)]
        place = masses.cumsum()[chosen] - masses[chosen] * self.rng.random(len(chosen))
        return order[np.searchsorted(own[order].cumsum()[:-1], place)]


def _standardised(columns: Array) -> Array:
    varying = columns[:, np.ptp(columns, axis=0) > 0]
    return (varying - varying.mean(0)) / varying.std(0)
