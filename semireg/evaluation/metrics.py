"""Scores of predictions. Each knows its rows' influence, and how to recompute itself on resampled groups."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit, logit, ndtri

from semireg.evaluation.held_out import TINY, HeldOut
from semireg.util.arrays import Array

KNOTS = 512


@dataclass(frozen=True)
class Metric:
    """A score that depends on the rows only through the totals of ``parts``, (totals, rows).

    ``of`` turns totals, (totals, replicates), into scores, so a bootstrap is one matrix product.
    ``influence`` is each row's share of the estimate's error. ``kind`` chooses the analytic interval.
    """

    estimate: float
    influence: Array
    parts: Any
    of: Callable[[Array], Array]
    kind: str = "normal"
    se: float | None = None

    def interval(self, alpha: float) -> tuple[float, float]:
        if self.kind == "share":
            return wilson(self.estimate, self.parts[1].sum(), alpha)
        reach = ndtri(1 - alpha / 2) * (np.linalg.norm(self.influence) if self.se is None else self.se)
        if self.kind == "positive":
            return self.estimate * np.exp(-reach / self.estimate), self.estimate * np.exp(
                reach / self.estimate
            )
        low, high = {"unit": (0, 1), "at most one": (-np.inf, 1)}.get(self.kind, (-np.inf, np.inf))
        return np.maximum(self.estimate - reach, low), np.minimum(self.estimate + reach, high)


def wilson(share: Any, count: Any, alpha: float) -> tuple[Any, Any]:
    pull = ndtri(1 - alpha / 2) ** 2 / count
    centre, reach = share + pull / 2, np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return np.clip((centre - reach) / (1 + pull), 0, share), np.clip((centre + reach) / (1 + pull), share, 1)


def metrics(rows: HeldOut) -> dict[str, Metric]:
    """The scores that suit the family. One that these rows leave undefined is NaN."""
    y, mean, link = rows.y, rows.mean[:, 0], rows.family.link
    found = {"log_score": _mean(rows.log_density)}
    if rows.family.name == "ordinal":
        classes = np.arange(rows.family.classes)
        misses = (rows.mean.cumsum(1) - (y[:, None] <= classes))[:, :-1] ** 2
        return found | {
            "concordance": concordance(y, rows.mean @ classes),
            "ranked_probability_score": _mean(misses.mean(1), "positive"),
        }
    if link == "logit":
        found |= {"auc": concordance(y, mean), "brier": _mean((y - mean) ** 2, "positive")}
    else:
        found |= {"rmse": _root(_mean((y - mean) ** 2)), "mae": _mean(np.abs(y - mean), "positive")}
    found["calibration_intercept"], found["calibration_slope"] = (
        _calibration(y, mean, link, slope) for slope in (False, True)
    )
    found |= {"r2": _explained(y, mean)} if link == "identity" else {"observed_expected": _ratio(y, mean)}
    if rows.positive is not None:
        event, called = y == 1, rows.positive
        bases = {"sensitivity": event, "specificity": ~event, "ppv": called, "npv": ~called}
        found |= {name: _ratio(base & (event == called), base, "share") for name, base in bases.items()}
    return found


def _ratio(top: Array, bottom: Array, kind: str = "positive") -> Metric:
    parts = np.array([top, bottom], float)
    estimate = parts[0].sum() / parts[1].sum()
    influence = (parts[0] - estimate * parts[1]) / parts[1].sum() * _small_sample(len(top))
    return Metric(estimate, influence, parts, lambda totals: totals[0] / totals[1], kind)


def _small_sample(count: Any) -> Any:
    return np.sqrt(np.divide(count, count - 1))


def _mean(values: Array, kind: str = "normal") -> Metric:
    return _ratio(values, np.ones(len(values)), kind)


def _root(square: Metric) -> Metric:
    root = np.sqrt(square.estimate)
    return Metric(
        root,
        square.influence / (2 * root),
        square.parts,
        lambda totals: np.sqrt(square.of(totals)),
        "positive",
    )


def _explained(y: Array, mean: Array) -> Metric:
    errors, centred = (y - mean) ** 2, (y - y.mean()) * (np.ptp(y) > 0)
    left = _ratio(errors, centred**2)
    parts = np.array([errors, centred**2, centred, np.ones(len(y))])
    estimate = 1 - left.estimate if centred.any() else np.nan
    return Metric(
        estimate, -left.influence, parts, lambda t: 1 - t[0] / (t[1] - t[2] ** 2 / t[3]), "at most one"
    )


def tied_ranks(score: Array) -> Array:
    """Codes in rising order. Identical patients can differ by rounding, and must still tie."""
    order = np.argsort(score)
    ordered, codes = score[order], np.zeros(len(score), np.intp)
    codes[order[1:]] = np.cumsum(np.diff(ordered) > 1e-13 * np.abs(ordered[1:]))
    return codes


def concordance(y: Array, score: Array) -> Metric:
    """How often the higher class has the higher score, ties counting half: the AUC, for two classes.

    The influences are DeLong's placement values.
    """
    _, classes, sizes = np.unique(y, return_inverse=True, return_counts=True)
    # Runs of scores that hold one class only can be merged, which leaves few at a low prevalence.
    ranks = tied_ranks(score)
    present = np.zeros((len(sizes), ranks.max() + 1), bool)
    present[classes, ranks] = True
    breaks = (present[:, 1:] != present[:, :-1]).any(0) | (present[:, 1:].sum(0) > 1)
    places = np.append(0, breaks.cumsum())[ranks]
    shape = (len(sizes), int(places.max()) + 1)
    cells = np.ravel_multi_index((classes, places), shape)

    def beaten(table: Array) -> Array:
        lower = table.cumsum(0) - table
        return lower.cumsum(1) - lower / 2

    def of(totals: Array) -> Array:
        table = totals.reshape(*shape, -1)
        counts = table.sum(1)
        return (table * beaten(table)).sum((0, 1)) / ((counts.sum(0) ** 2 - (counts**2).sum(0)) / 2)

    table = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape).astype(float)
    agreeing = (beaten(table) + beaten(table[::-1, ::-1])[::-1, ::-1])[classes, places]
    estimate, pairs = of(table)[0], len(y) - sizes[classes]
    correction = _small_sample(sizes if len(sizes) == 2 else sizes.clip(2))[classes]
    influence = (agreeing - estimate * pairs) / (pairs.sum() / 2) * correction
    parts = sparse.csr_array((np.ones(len(y)), (cells, np.arange(len(y)))), (table.size, len(y)))
    return Metric(estimate, influence, parts, of, "unit")


def link_scale(mean: Array, link: str) -> Array:
    if link == "logit":
        return logit(mean.clip(TINY, 1 - TINY))
    return np.log(mean.clip(1e-300)) if link == "log" else mean


def moments(eta: Array, link: str) -> tuple[Array, Array]:
    """The mean and its derivative."""
    if link == "identity":
        return eta, np.ones_like(eta)
    mean = expit(eta) if link == "logit" else np.exp(eta.clip(max=300))
    return mean, mean * (1 - mean) if link == "logit" else mean


def _calibration(y: Array, mean: Array, link: str, slope: bool) -> Metric:
    """Regress the outcome on the link scale: the slope, or the intercept with the slope held at 1."""
    eta = link_scale(mean, link)
    undefined = Metric(np.nan, np.full(len(y), np.nan), np.zeros((1, len(y))), lambda t: t[0] * np.nan)
    if slope and not tied_ranks(mean).any():
        return undefined
    centre, unit = eta.mean(), eta.std() if slope else 1.0

    def design(at: Array) -> Array:
        return np.column_stack([np.ones(len(at)), (at - centre) / unit])[:, : 1 + slope]

    def reported(change: Array) -> Array:
        return slope + change[:, -1] / unit

    x, precision = design(eta), 1e-8 * (1 + np.abs(y).max() * (link == "identity"))
    start = np.zeros((1, 1 + slope))
    change, settled = solve(x, eta, np.ones((1, len(y))), (y @ x)[None], link, start, precision)
    fitted, variance = moments(eta + x @ change[0], link)
    information = (x.T * variance) @ x
    if not settled or np.linalg.eigvalsh(information)[0] < 1e-7:
        return undefined
    covariance = np.linalg.inv(information)

    # For the bootstrap each row is shared between two knots, so a replicate costs the same for any rows.
    knots = np.linspace(eta.min(), eta.max(), KNOTS)
    position = (eta - knots[0]) / (np.ptp(knots) or 1.0) * (KNOTS - 1)
    left, rows = position.astype(int).clip(max=KNOTS - 2), np.arange(len(y))
    shares = np.append(left + 1 - position, position - left)
    spread = sparse.csr_array((shares, (np.append(left, left + 1), np.tile(rows, 2))), (KNOTS, len(y)))
    # Taking residuals from the interpolated fit makes the estimate solve the knots' equations exactly.
    grid = design(knots)
    interpolated = spread.T @ (grid * moments(knots + grid @ change[0], link)[0][:, None])
    parts = sparse.vstack([spread, sparse.csr_array((x * (y - fitted)[:, None] + interpolated).T)])

    def of(totals: Array) -> Array:
        return reported(
            solve(grid, knots, totals[:KNOTS].T, totals[KNOTS:].T, link, change, 1e3 * precision)[0]
        )

    metric = Metric(reported(change)[0], (y - fitted) * (x @ covariance[-1]) / unit, parts, of)
    # Only a binary outcome's variance follows from its mean; the others get sandwich errors.
    return replace(metric, se=np.sqrt(covariance[-1, -1]) / unit) if link == "logit" else metric


def solve(
    x: Array, offset: Array, weights: Array, target: Array, link: str, start: Array, precision: float
) -> tuple[Array, bool]:
    """Newton's method for many canonical-link regressions at once, one for each row of ``weights``."""
    size, found, active = x.shape[1], start.repeat(len(weights), 0), np.arange(len(weights))
    squares = (x[:, :, None] * x[:, None]).reshape(len(x), -1)
    reach, last = np.full((len(weights), 1), np.inf if link == "identity" else 2.0), np.zeros_like(found)
    for _ in range(100):
        mean, variance = moments(offset + found[active] @ x.T, link)
        information = ((weights[active] * variance) @ squares).reshape(-1, size, size)
        information += np.eye(size) * (1e-12 * information[:, :1, :1] + 1e-100)
        step = np.linalg.solve(information, (target[active] - (weights[active] * mean) @ x)[..., None])[
            ..., 0
        ]
        # Far from the answer full steps overshoot; each turn back halves the longest allowed.
        reach[active] /= 1 + ((step * last[active]).sum(1, keepdims=True) < 0)
        length = np.abs(step).max(1, keepdims=True)
        last[active] = step * np.minimum(1, reach[active] / length.clip(1e-300))
        found[active] += last[active]
        if not len(active := active[length[:, 0] > precision]):
            break
    return found, not len(active)
