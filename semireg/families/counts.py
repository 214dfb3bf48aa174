"""Counts with the log link: Poisson, and negative binomial with variance ``mu + dispersion * mu^2``."""

from abc import abstractmethod

import numpy as np
from scipy.special import betainc, gammaln, logsumexp, pdtr

from semireg.data.cells import numbers_in
from semireg.data.table import Table, which_rows
from semireg.errors import SemiregError
from semireg.families.base import FAMILIES, Family, LogLikelihood, StanCode
from semireg.families.links import LOG, capped_exp, logistic_density, softplus_and_slope
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor, chunks, namespace, special

_LARGEST_COUNT = 2**31 - 1
_ROUNDING = 1e-8
# Where the link scale adds less than this to a count's variance, as a share, a coarse grid averages over it.
_SMALL_UNCERTAINTY = 0.1
_COARSE_STEP, _FINE_STEP, _REACH = 1.0, 0.1, 4.0  # of that grid, in SDs
_ROWS_AT_ONCE = 4096
_UNBOUNDED = 1e60  # a search for a quantile stops here


def read_counts(table: Table, column: str, reader: str, advice: str) -> Array:
    y = numbers_in(table, column)
    bad = (y < 0) | (np.abs(y - y.round()) > _ROUNDING) | (y > _LARGEST_COUNT)
    if bad.any():
        raise SemiregError(
            f"{reader} needs counts, but the outcome {column!r} has the negative, fractional or enormous "
            f"value {y[bad][0]:g} ({which_rows(table.index, bad)}). {advice}"
        )
    return y.round()


class Counts(Family):
    link = calibration_link = LOG
    ratio = "rate_ratio"
    metrics = ("log_score", "rmse", "mae", "calibration_intercept", "calibration_slope", "observed_expected")

    def encode(self, table: Table, column: str) -> Response:
        advice = (
            "For a rate, model the count with offset(np.log(exposure)); "
            "for a measurement, pass family='gaussian'."
        )
        return Response.of(read_counts(table, column, f"family={self.name!r}", advice))

    def events(self, response: Response, part: int) -> Array:
        return response.value

    def stan_data(self, response: Response) -> dict[str, Array]:
        log_factorials = response.weights @ gammaln(response.value + 1)
        return {"value": response.value, "log_factorials": np.array([log_factorials])}

    def null_intercept(self, response: Response, offset: Array) -> float:
        if not response.value.any():
            raise SemiregError("the outcome is zero in every row used, so there is nothing to model.")
        return float(np.log(response.weights @ response.value) - logsumexp(offset, b=response.weights))

    def mean(self, eta: Array, aux: Array, spread: Array | None = None) -> Array:
        return capped_exp(eta if spread is None else eta + spread**2 / 2)

    @abstractmethod
    def cdf(self, count: Array, mean: Array, aux: Array) -> Array: ...

    def outcome_quantile(self, probability: float, eta: Array, sd: Array, aux: Array, aux_sd: Array) -> Array:
        """The least count whose CDF, averaged over the link scale, reaches ``probability``."""
        result = np.empty(len(eta))
        coarse = sd**2 * (1 + capped_exp(eta)) < _SMALL_UNCERTAINTY
        for rows, step in ((np.flatnonzero(coarse), _COARSE_STEP), (np.flatnonzero(~coarse), _FINE_STEP)):
            points = np.arange(-_REACH, _REACH + step / 2, step)
            weights = np.exp(-(points**2) / 2) / np.exp(-(points**2) / 2).sum()
            for part in chunks(len(rows), _ROWS_AT_ONCE):
                means = capped_exp(eta[rows[part], None] + sd[rows[part], None] * points)
                result[rows[part]] = self._bisect(probability, means, weights, aux)
        return result

    def _bisect(self, probability: float, means: Array, weights: Array, aux: Array) -> Array:
        """Double each row's count until it reaches ``probability``, then halve the bracket."""
        low, high = np.full(len(means), -1.0), np.full(len(means), np.inf)
        open_rows = np.arange(len(means))
        while len(open_rows):
            below, above = low[open_rows], high[open_rows]
            doubled = np.maximum(2 * below + 2, np.floor(means[open_rows, len(weights) // 2]))
            guess = np.where(np.isinf(above), doubled, (below + np.nan_to_num(above)) // 2)
            reached = self.cdf(guess[:, None], means[open_rows], aux) @ weights >= probability
            reached |= guess > _UNBOUNDED
            low[open_rows], high[open_rows] = np.where(reached, below, guess), np.where(reached, guess, above)
            open_rows = open_rows[(high - low > 1 + 1e-12 * low.clip(0))[open_rows]]
        return high


@FAMILIES.register
class Poisson(Counts, tag="family.poisson"):
    name = "poisson"
    overdispersed_alternative = "negbinomial"
    assumptions = ("dispersion",)
    stan = StanCode(
        "target += dot_product(weights .* value, eta) - dot_product(weights, exp(eta)) - log_factorials[1];",
        vectors=("value", "log_factorials"),
    )

    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
        y, mean = response.value, capped_exp(eta)
        return LogLikelihood(y * eta - mean - special(y).gammaln(y + 1), y - mean)

    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        return capped_exp(eta)

    def cdf(self, count: Array, mean: Array, aux: Array) -> Array:
        return pdtr(count, mean)


@FAMILIES.register
class NegativeBinomial(Counts, tag="family.negbinomial"):
    name = "negbinomial"
    parameters = ("dispersion",)
    aux_prior_share = 0.2  # few events cannot rule out a huge dispersion, which would widen every interval
    long_tailed_mean = True
    stan = StanCode(
        """
        real shape = exp(-aux[1]);
        vector[rows(eta)] log_odds = eta + aux[1];
        target += dot_product(weights, lgamma(value + shape)) - sum(weights) * lgamma(shape)
                  - log_factorials[1] + dot_product(weights .* value, log_odds)
                  - dot_product(weights .* (value + shape), log1p_exp(log_odds));
        """,
        vectors=("value", "log_factorials"),
    )

    @property
    def aux_prior_power(self) -> float:
        """Near zero the prior is then flat in the dispersion's root, the SD of the rows' relative rates."""
        return -0.5

    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
        xp, functions, y = namespace(eta), special(eta), response.value
        shape, log_odds = xp.exp(-aux[0]), eta + aux[0]
        softplus, share = softplus_and_slope(log_odds)
        # Gamma functions are slow, and counts repeat.
        counts, place = xp.unique(y[:, 0], return_inverse=True)
        counts = counts[:, None]
        log_choose = (
            functions.gammaln(counts + shape) - functions.gammaln(shape) - functions.gammaln(counts + 1)
        )
        by_shape = functions.digamma(counts + shape) - functions.digamma(shape)
        slope = y - (y + shape) * share
        value = log_choose[place] + y * log_odds - (y + shape) * softplus
        return LogLikelihood(value, slope, (slope + shape * (softplus - by_shape[place]),))

    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        return (response.value + namespace(eta).exp(-aux[0])) * logistic_density(eta + aux[0])

    def cdf(self, count: Array, mean: Array, aux: Array) -> Array:
        shape = np.exp(-aux[0])
        return betainc(shape, count + 1, shape / (shape + mean))
