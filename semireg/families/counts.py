"""Counts with the log link: Poisson, and negative binomial with variance ``mu + dispersion * mu^2``."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
from scipy.special import betainc, logsumexp, pdtr

from semireg.data.cells import numbers_in
from semireg.data.table import Table, which_rows
from semireg.errors import SemiregError
from semireg.families.base import Family, Score, logistic, logistic_slope
from semireg.util.arrays import Array, Tensor, chunks, namespace, special


def _exp(eta: Tensor) -> Tensor:
    return namespace(eta).exp(eta.clip(max=80.0))


class Counts(Family):
    link: ClassVar[str] = "log"
    ratio: ClassVar[str | None] = "rate_ratio"

    def encode(self, table: Table, column: str) -> Array:
        y = numbers_in(table, column)
        bad = (y < 0) | (np.abs(y - y.round()) > 1e-8) | (y > 2**31 - 1)
        if bad.any():
            raise SemiregError(
                f"family={self.name!r} needs counts, but the outcome {column!r} has the negative, "
                f"fractional or enormous value {y[bad][0]:g} ({which_rows(table.index, bad)}). For a rate, "
                "model the count with offset(np.log(exposure)); for a measurement, pass family='gaussian'."
            )
        return y.round()

    def inverse_link(self, eta: Array) -> Array:
        return _exp(eta)

    def level(self, y: Array, offset: Array) -> float:
        if not y.any():
            raise SemiregError("the outcome is zero in every row used, so there is nothing to model.")
        return float(np.log(y.sum()) - logsumexp(offset))

    def mean(self, eta: Array, aux: Array, spread: Array | None = None) -> Array:
        return _exp(eta if spread is None else eta + spread**2 / 2)

    @abstractmethod
    def cdf(self, count: Array, mean: Array, aux: Array) -> Array: ...

    def outcome_quantile(self, probability: float, eta: Array, sd: Array, aux: Array, aux_sd: Array) -> Array:
        """The least count whose CDF, averaged over the link scale, reaches ``probability``."""
        result = np.empty(len(eta))
        # Few points do where the link's uncertainty is small beside the count's own noise.
        smooth = sd**2 * (1 + _exp(eta)) < 0.1
        for rows, step in ((np.flatnonzero(smooth), 1.0), (np.flatnonzero(~smooth), 0.1)):
            points = np.arange(-4, 4.01, step)
            weights = np.exp(-(points**2) / 2) / np.exp(-(points**2) / 2).sum()
            for part in chunks(len(rows), 4096):
                means = _exp(eta[rows[part], None] + sd[rows[part], None] * points)
                result[rows[part]] = self._search(probability, means, weights, aux)
        return result

    def _search(self, probability: float, means: Array, weights: Array, aux: Array) -> Array:
        low, high = np.full(len(means), -1.0), np.full(len(means), np.inf)
        open_rows = np.arange(len(means))
        while len(open_rows):
            below, above = low[open_rows], high[open_rows]
            doubled = np.maximum(2 * below + 2, np.floor(means[open_rows, len(weights) // 2]))
            guess = np.where(np.isinf(above), doubled, (below + np.nan_to_num(above)) // 2)
            reached = self.cdf(guess[:, None], means[open_rows], aux) @ weights >= probability
            reached |= guess > 1e60
            low[open_rows], high[open_rows] = np.where(reached, below, guess), np.where(reached, guess, above)
            open_rows = open_rows[(high - low > 1 + 1e-12 * low.clip(0))[open_rows]]
        return high


class Poisson(Counts, tag="family.poisson"):
    name: ClassVar[str] = "poisson"

    def score(self, y: Tensor, eta: Tensor, aux: Tensor) -> Score:
        mean = _exp(eta)
        return Score(y * eta - mean - special(y).gammaln(y + 1), y - mean)

    def curvature(self, y: Tensor, eta: Tensor, aux: Tensor) -> Tensor:
        return _exp(eta)

    def cdf(self, count: Array, mean: Array, aux: Array) -> Array:
        return pdtr(count, mean)


class NegativeBinomial(Counts, tag="family.negbinomial"):
    name: ClassVar[str] = "negbinomial"
    parameters: ClassVar[tuple[str, ...]] = ("dispersion",)

    def score(self, y: Tensor, eta: Tensor, aux: Tensor) -> Score:
        xp, functions = namespace(eta), special(eta)
        size, odds = xp.exp(-aux[0]), eta + aux[0]
        softplus, share = logistic(odds)
        # Gamma functions are slow, and counts repeat.
        counts, place = xp.unique(y[:, 0], return_inverse=True)
        counts = counts[:, None]
        ways = functions.gammaln(counts + size) - functions.gammaln(size) - functions.gammaln(counts + 1)
        by_size = functions.digamma(counts + size) - functions.digamma(size)
        slope = y - (y + size) * share
        value = ways[place] + y * odds - (y + size) * softplus
        return Score(value, slope, (slope + size * (softplus - by_size[place]),))

    def curvature(self, y: Tensor, eta: Tensor, aux: Tensor) -> Tensor:
        return (y + namespace(eta).exp(-aux[0])) * logistic_slope(eta + aux[0])

    def cdf(self, count: Array, mean: Array, aux: Array) -> Array:
        size = np.exp(-aux[0])
        return betainc(size, count + 1, size / (size + mean))
