"""The baseline hazard: a penalised curve for its log, which is constant within each of many short cells.

So its integral has a closed form, and the log-likelihood is concave. The curve is a trend in log time (a
Weibull hazard), a trend along the cells, and smooth deviations from those. How far it may deviate is chosen
by the evidence. All are scaled so that their weights, the family's ``aux``, have standard normal priors.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
lazy import torch

from semireg.data.ranges import FEWEST_ROWS, outer_range
from semireg.families.links import capped_exp
from semireg.util.arrays import Array, Device, Tensor
from semireg.util.records import Record, has_shape, require

CELLS = 60
_SPACED_BY_EVENTS = 2 / 3  # cells are even on this mix of the events' ranks and time itself
_MOST_KNOTS = 24  # that describe the events' ranks
_FEWEST_BENDS, _MOST_BENDS, _EVENTS_A_BEND = 2, 12, 10
# Prior SDs on the log hazard: of each trend over its own SD, and of a stratum's level.
_LOG_TIME_SD, _CELL_TREND_SD, _LEVEL_SD = 2.0, 1.0, 4.0
# SDs of the deviations that are tried, under a prior that falls as their inverse square. The least is
# generous, since too stiff a baseline biases the hazard ratios, while too supple a one costs them little.
_ROUGHNESS = np.geomspace(1, 16, 7)
_MOST_STEPS, _SETTLED, _LONGEST_STEP = 60, 1e-4, 2.0  # of Newton's method, on the log hazard


class FollowUp(NamedTuple):
    """Each row's times, its ``cause`` (0 if censored) and ``stratum``. ``counts`` are its patients."""

    entry: Array
    exit: Array
    cause: Array
    stratum: Array
    weights: Array
    counts: Array


class Place(NamedTuple):
    """Times as their ``cell``, counted through all strata, and how far ``into`` it they lie."""

    cell: Tensor
    into: Tensor


class Grid(Record, tag="time_grid"):
    """``edges`` bound the cells, and the last is the end of follow-up. None is one patient's time.

    An event at one of the much ``tied`` times happened some time since ``tied_since``. It leaves the risk set
    halfway, which agrees with Efron's correction.
    """

    edges: Array
    tied: Array
    tied_since: Array

    @classmethod
    def learn(cls, rows: FollowUp) -> Grid:
        copies = rows.counts.clip(max=FEWEST_ROWS).astype(int)
        start = max(outer_range(rows.entry.repeat(copies))[0], 0.0)
        end = outer_range(rows.exit.repeat(copies))[1]
        times, place = np.unique(rows.exit[rows.cause > 0], return_inverse=True)
        counts = np.bincount(place, rows.counts[rows.cause > 0])

        knots = np.concatenate([[start], _run_means(times, counts), [end]])
        ranks = np.concatenate([[0], (np.arange(len(knots) - 2) + 0.5) / max(len(knots) - 2, 1), [1]])
        scale = _SPACED_BY_EVENTS * ranks + (1 - _SPACED_BY_EVENTS) * (knots - start) / (end - start)
        edges = np.interp(np.linspace(0, 1, CELLS + 1), scale, knots)

        tied, since = _ties(times, counts, start)
        if len(tied):  # a cell must not split such a gap, or the hazard would peak where the events are put
            after = np.searchsorted(tied, edges[1:-1]).clip(max=len(tied) - 1)
            inside = (edges[1:-1] > since[after]) & (edges[1:-1] < tied[after])
            edges[1:-1] = np.where(inside, tied[after], edges[1:-1])
        distinct = np.append(True, np.diff(edges) > 1e-9 * (end - start))
        return cls(np.append(edges[distinct][:-1], end), tied, since)

    def validate(self) -> None:
        require(has_shape(self.edges, len(self.edges)) and len(self.edges) > 1, "times")
        require((self.widths > 0).all() and has_shape(self.tied_since, len(self.tied)), "times")

    @property
    def widths(self) -> Array:
        return np.diff(self.edges)

    @property
    def end(self) -> float:
        return float(self.edges[-1])

    def place(self, times: Array, stratum: Array | int = 0) -> Place:
        """The last cell goes on for ever, and there is no hazard before the first."""
        cell = np.searchsorted(self.edges[1:-1], times)
        return Place(stratum * len(self.widths) + cell, (times - self.edges[cell]).clip(0))

    def at_risk_until(self, entry: Array, exit: Array, is_event: Array) -> Array:
        if not len(self.tied):
            return exit
        tie = np.searchsorted(self.tied, exit).clip(max=len(self.tied) - 1)
        halfway = (np.maximum(self.tied_since[tie], entry) + exit) / 2
        return np.where(is_event & (self.tied[tie] == exit), halfway, exit)

    def time_at_risk(self, entry: Place, exit: Place, weights: Array, strata: int) -> Array:
        """The weighted total in each cell, (strata, cells)."""
        total = np.zeros((strata, len(self.widths)))
        for sign, (cell, into) in ((1, exit), (-1, entry)):
            rows, part = (
                np.bincount(cell, w, total.size).reshape(total.shape) for w in (weights, weights * into)
            )
            total += sign * (self.widths * (rows.sum(1, keepdims=True) - rows.cumsum(1)) + part)
        return total.clip(0)


def _run_means(times: Array, counts: Array) -> Array:
    """The mean time in each of several equal runs of the sorted events, none of very few."""
    runs = int(min(counts.sum() // FEWEST_ROWS, _MOST_KNOTS))
    if not runs:
        return np.empty(0)
    passed, total = np.append(0, counts.cumsum()), np.append(0, (counts * times).cumsum())
    means = np.diff(np.interp(np.linspace(0, passed[-1], runs + 1), passed, total)) * runs / passed[-1]
    return np.maximum.accumulate(means)


def _ties(times: Array, counts: Array, start: float) -> tuple[Array, Array]:
    """The times that several events share, if the time before is shared too, and that earlier time."""
    shared = counts >= FEWEST_ROWS
    if len(times) < 2:
        return np.empty(0), np.empty(0)
    since = np.append(max(2 * times[0] - times[1], start), times[:-1])
    usable = shared & np.append(shared[1], shared[:-1])
    return times[usable], since[usable]


class Hazards(NamedTuple):
    """Each is (curves, cells, draws). ``before`` is the cumulative hazard at a cell's start."""

    log: Tensor
    rate: Tensor
    before: Tensor


class Baseline(Record, tag="baseline_hazard"):
    """A curve for each cause and, within it, each stratum: ``basis[curve] @ aux[curve]`` is its log hazard.

    ``basis`` is (curves, cells, weights), and ``start`` has the weights of the fit without predictors.
    """

    grid: Grid
    basis: Array
    start: Array

    @classmethod
    def learn(cls, rows: FollowUp, causes: int, strata: int) -> Baseline:
        grid = Grid.learn(rows)
        leaves = grid.place(grid.at_risk_until(rows.entry, rows.exit, rows.cause > 0), rows.stratum)
        exposure = grid.time_at_risk(grid.place(rows.entry, rows.stratum), leaves, rows.weights, strata)
        bends = rows.counts[rows.cause > 0].sum() // (_EVENTS_A_BEND * causes * strata)
        trends, deviations = (
            _trends(grid),
            _deviations(len(grid.widths), int(np.clip(bends, _FEWEST_BENDS, _MOST_BENDS))),
        )
        bases, starts = [], []
        for cause in range(1, causes + 1):
            events = np.bincount(leaves.cell, rows.weights * (rows.cause == cause), exposure.size).reshape(
                exposure.shape
            )
            overall = np.log(events.sum() / exposure.sum())
            curves = [
                _fit_curve(d, time * np.exp(overall), trends, deviations)
                for d, time in zip(events, exposure, strict=True)
            ]
            largest = int(events.sum(1).argmax())  # the intercept is this stratum's level
            for stratum, (basis, level, weights) in enumerate(curves):
                if strata > 1:
                    basis = np.column_stack([basis, np.full(len(basis), _LEVEL_SD * (stratum != largest))])
                    weights = np.append(weights, (level - curves[largest].level) / _LEVEL_SD)
                bases.append(basis)
                starts.append(weights)
        return cls(grid, np.array(bases), np.concatenate(starts))

    def validate(self) -> None:
        curves, _, size = self.basis.shape
        require(has_shape(self.basis, curves, len(self.grid.widths), size), "baseline hazards")
        require(has_shape(self.start, curves * size), "baseline hazards")

    def arrays_like(self, other: Tensor) -> tuple[Tensor, Tensor]:
        """The basis, and the cells' widths as a column, in the library and on the device of ``other``."""
        if isinstance(other, np.ndarray):
            return self.basis, self.grid.widths[:, None]
        return _on_device(self, other.device)

    def hazards(self, aux: Tensor) -> Hazards:
        basis, widths = self.arrays_like(aux)
        log = basis @ aux.reshape(len(basis), -1, aux.shape[-1])
        rate = capped_exp(log)
        within = rate * widths
        return Hazards(log, rate, within.cumsum(1) - within)


@lru_cache(maxsize=8)
def _on_device(baseline: Baseline, device: Device) -> tuple[Tensor, Tensor]:
    """Kept, since a recorded training step cannot copy to its device."""
    return torch.tensor(baseline.basis, device=device), torch.tensor(
        baseline.grid.widths[:, None], device=device
    )


def _trends(grid: Grid) -> Array:
    middles = (grid.edges[:-1] + grid.edges[1:]) / 2
    columns = np.column_stack([np.log(middles / grid.end), np.arange(len(middles))])
    return (columns - columns.mean(0)) / columns.std(0).clip(1e-12) * [_LOG_TIME_SD, _CELL_TREND_SD]


def _deviations(cells: int, count: int) -> Array:
    """The smoothest curves under a penalty on second differences, with a variance of 1 in all."""
    if cells < 3:
        return np.empty((cells, 0))
    second = np.diff(np.eye(cells), 2, axis=0)
    penalties, curves = np.linalg.eigh(second.T @ second)
    curves = curves[:, 2 : 2 + count] / np.sqrt(penalties[2 : 2 + count])
    return curves * np.sign(curves[0]) / np.sqrt(curves.var(0).sum())


class _Curve(NamedTuple):
    basis: Array
    level: float
    weights: Array


def _fit_curve(events: Array, expected: Array, trends: Array, deviations: Array) -> _Curve:
    """A Poisson regression on the cells, whose roughness is its posterior mean.

    ``expected`` are the events under a constant hazard. The basis is centred where the events are.
    """

    def basis_with(roughness: float) -> Array:
        columns = np.hstack([trends, roughness * deviations])
        return columns - np.average(columns, axis=0, weights=events + 1 / len(events))

    def fit(bases: Array) -> tuple[Array, Array]:
        """Each basis's weights, after the level's, and its log evidence."""
        x = np.concatenate([np.full((*bases.shape[:2], 1), _LEVEL_SD), bases], axis=2)
        weights = np.zeros((len(x), x.shape[2], 1))
        for _ in range(_MOST_STEPS):
            log_rate = x @ weights
            mean = expected[:, None] * np.exp(log_rate)
            precision = x.mT @ (mean * x) + np.eye(x.shape[2])
            step = np.linalg.solve(precision, x.mT @ (events[:, None] - mean) - weights)
            length = np.abs(x @ step).max(1, keepdims=True)
            if length.max() < _SETTLED:
                break
            weights = weights + step * (_LONGEST_STEP / length.clip(_LONGEST_STEP))
        joint = (events[:, None] * log_rate - mean).sum((1, 2)) - (weights**2).sum((1, 2)) / 2
        return weights[..., 0], joint - np.linalg.slogdet(precision)[1] / 2

    evidence = fit(np.array([basis_with(roughness) for roughness in _ROUGHNESS]))[1]
    basis = basis_with(softmax(evidence - np.log(_ROUGHNESS)) @ _ROUGHNESS)
    weights = fit(basis[None])[0][0]
    return _Curve(basis, _LEVEL_SD * weights[0], weights[1:])
