"""The SDs of random intercepts by restricted or plain maximum likelihood, and their degrees of freedom.

REML (Patterson and Thompson 1971) integrates all the weights out of the likelihood, so that an SD does not
lose what the coefficients have absorbed. Plain maximum likelihood integrates out only the intercepts. Both
are exact for a Gaussian outcome, and otherwise Laplace approximations.

Below, ``Z`` holds a grouping's indicators and ``V`` is the rows' covariance, as in a linear mixed model.
``P`` is ``V^-1`` less what the integrated weights explain, and ``M = Z'PZ``.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from semireg.inference import newton
from semireg.inference.evidence import BlockPrior
from semireg.inference.laplace import Laplace
from semireg.inference.likelihood import QuadraticApproximation
from semireg.inference.priors import LogDensity
from semireg.inference.quadrature import GroupedLikelihood
from semireg.inference.regression import Regression
from semireg.util.arrays import Array

_MOST_ROUNDS = 60
_SETTLED = 1e-4  # a relative change in the variance of a group's mean
_SLOWEST = 0.02  # share of a step that is taken
_TOLERANCE = 1e-10  # of Newton's method within a round


class _Grouping(NamedTuple):
    """``cross`` is ``Z'V^-1 X``, ``diagonal`` that of ``Z'V^-1 Z``; the traces are of ``M`` and ``M^2``."""

    cross: Array
    diagonal: Array
    trace: float
    trace_of_square: float

    @property
    def variance(self) -> float:
        """Of a typical group's mean: the intercepts' variance, plus the noise of its rows."""
        return self.trace / self.trace_of_square


class _Volume(NamedTuple):
    """The log volume that integrating out some weights adds, as the first grouping's variance changes.

    At ``variance`` those weights have this ``precision``. Woodbury's identity gives it at any other.
    """

    variance: float
    precision: Array
    cross: Array
    diagonal: Array

    def at(self, log_sd: float) -> LogDensity:
        variance = np.exp(2 * log_sd)
        shrink = 1 / (1 + (variance - self.variance) * self.diagonal)
        cross: Array = self.cross * shrink[:, None]
        precision: Array = self.precision - (variance - self.variance) * cross.T @ self.cross
        sign, logdet = np.linalg.slogdet(precision)
        if not (sign > 0 and np.isfinite(logdet)):  # a step too far, which Newton's method will halve
            return LogDensity(*np.full(3, np.nan))
        moves: Array = variance * cross @ newton.inverse(precision)
        explained, square = np.einsum("ij,ij->i", moves, cross), moves.T @ cross
        bend = 2 * np.vdot(square, square.T) + explained @ (2 - 4 * variance * shrink * self.diagonal)
        return LogDensity(-logdet / 2, explained.sum(), -bend)


def intercept_columns(regression: Regression) -> Array:
    """Which weights are random intercepts."""
    blocks = regression.blocks
    return np.repeat([block.is_grouping for block in blocks], [block.size for block in blocks])


def refit(laplace: Laplace, restricted: bool) -> Laplace:
    """The fit with its random intercepts' SDs estimated anew. Other blocks keep theirs.

    Each round takes a step of Fisher scoring in the crossed variances, then maximises over all else.
    """
    regression, likelihood, weights = laplace.regression, laplace.likelihood, laplace.layout.weights
    assert isinstance(likelihood, GroupedLikelihood)
    crossed = np.flatnonzero([block.is_grouping for block in regression.blocks])
    integrated, prior = intercept_columns(regression) | restricted, BlockPrior(regression)
    prior.set_sds(laplace.sds.copy())
    point, fit, precision, converged = laplace.mode, laplace.fit, laplace.precision, False
    previous, last, pace = np.inf, np.full(len(crossed), np.inf), np.ones(len(crossed))
    for _ in range(_MOST_ROUNDS):
        information, variance = fit.information[weights, weights], float(np.exp(2 * point[-1]))
        covariance = _covariance_of(integrated, precision)
        first, sds = _first_grouping(likelihood, point, covariance), prior.sds.copy()
        steps, sizes = np.empty((2, len(crossed)))
        for i, block in enumerate(crossed):
            span, before = regression.spans[block], sds[block] ** 2
            own = _crossed_grouping(information, span, covariance)
            scoring = (fit.gradient[span] @ fit.gradient[span] - own.trace) / own.trace_of_square
            steps[i] = max(before + scoring, before / 100, prior.floors[block] ** 2) - before
            sizes[i] = own.variance
        if np.abs([(variance - previous) / first.variance, *(steps / sizes)]).max() < _SETTLED:
            break
        pace = (pace / (1 - steps / last).clip(0.5)).clip(_SLOWEST, 1)  # Aitken's, since full steps can cycle
        previous, last = variance, np.where(steps == 0, np.inf, steps)
        sds[crossed] = np.sqrt(sds[crossed] ** 2 + pace * steps)
        prior.set_sds(sds)
        if regression.family.least_squares:  # scaling both SDs alike divides the information by the square
            between = variance * np.vdot(first.cross @ covariance, first.cross)
            prior.logdet_gradient[0] = np.vdot(covariance, information) - between
        inside = np.flatnonzero(integrated)
        volume = _Volume(variance, precision[np.ix_(inside, inside)], first.cross[:, inside], first.diagonal)
        point, fit, precision, converged = _maximise(likelihood, prior, volume, point, fit)
    else:
        converged = False
    return replace(
        laplace,
        mode=point,
        fit=fit,
        precision=precision,
        covariance=newton.inverse(precision),
        sds=prior.sds,
        gamma=prior.effective_parameters(newton.inverse(precision[weights, weights])),
        converged=converged,
    )


def _maximise(
    likelihood: GroupedLikelihood,
    prior: BlockPrior,
    volume: _Volume,
    start: Array,
    fit: QuadraticApproximation,
) -> tuple[Array, QuadraticApproximation, Array, bool]:
    """The mode, the likelihood's expansion and the precision there, and whether it was found.

    ``fit`` is the expansion at ``start``.
    """

    @lru_cache(maxsize=1)
    def expand(key: tuple[float, ...]) -> QuadraticApproximation:
        return fit if key == tuple(start) else likelihood.expand(np.array(key))

    def objective(point: Array) -> QuadraticApproximation:
        value, gradient, information = prior.add_to(expand(tuple(point)), point)
        added = volume.at(point[-1])
        gradient[-1] += added.slope
        information[-1, -1] += added.curvature
        return QuadraticApproximation(value + float(added.value), gradient, information)

    point, expansion, found = newton.maximise(objective, start, likelihood.layout.logs.start, _TOLERANCE)
    return point, expand(tuple(point)), expansion.information, found


def marginal_log_likelihood(laplace: Laplace) -> float:
    """With all the random intercepts integrated out, as lme4 reports it."""
    own = np.flatnonzero(intercept_columns(laplace.regression))
    sds = np.repeat(laplace.sds, [block.size for block in laplace.regression.blocks])[own]
    scaled = laplace.fit.information[np.ix_(own, own)] * np.outer(sds, sds) + np.eye(len(own))
    return float(
        laplace.fit.value - (np.sum((laplace.mode[own] / sds) ** 2) + np.linalg.slogdet(scaled)[1]) / 2
    )


def between_group_df(laplace: Laplace, contrasts: Array) -> Array:
    """Satterthwaite's degrees of freedom for each contrast of the weights, from the expected information.

    With equal groups, a comparison between them gets their number less the coefficients that are constant
    within them. Unlike the observed information, this holds where the SD is estimated as zero.
    """
    regression, weights, likelihood = laplace.regression, laplace.layout.weights, laplace.likelihood
    assert isinstance(likelihood, GroupedLikelihood)
    covariance, information = (
        newton.inverse(laplace.precision[weights, weights]),
        laplace.fit.information[weights, weights],
    )
    groupings = [_first_grouping(likelihood, laplace.mode, covariance)] + [
        _crossed_grouping(information, span, covariance)
        for block, span in zip(regression.blocks, regression.spans, strict=True)
        if block.is_grouping
    ]
    moves = covariance @ contrasts.T
    variance = np.einsum("ij,ji->i", contrasts, moves)
    # The share of each contrast's variance that lies between the groups, and what that share rests on.
    shares = np.array([((g.cross @ moves) ** 2).sum(0) * g.variance / variance for g in groupings]).clip(0, 1)
    between = np.array([g.trace * g.variance for g in groupings])
    inverse = (shares**2 / between[:, None]).max(0)
    if regression.family.least_squares:
        within = max(regression.response.count - laplace.gamma.sum() - between[0], 1)
        inverse += (1 - shares.max(0)) ** 2 / within
    return 1 / inverse.clip(1e-12, 1)


def _covariance_of(integrated: Array, precision: Array) -> Array:
    """Of the ``integrated`` weights given the other parameters, with zeros for the other weights."""
    covariance, inside = np.zeros((len(integrated),) * 2), np.ix_(*[np.flatnonzero(integrated)] * 2)
    covariance[inside] = newton.inverse(precision[inside])
    return covariance


def _first_grouping(likelihood: GroupedLikelihood, point: Array, covariance: Array) -> _Grouping:
    """The one that quadrature integrates out. ``Z'V^-1 Z`` is diagonal, and ``M`` is never formed."""
    (_, sd, slope), precision = likelihood.intercepts(point), np.exp(-2 * point[-1])
    diagonal, cross = precision * (1 - precision * sd**2), -precision * slope[:, likelihood.layout.weights]
    explained, square = np.einsum("ij,ij->i", cross @ covariance, cross), covariance @ (cross.T @ cross)
    return _floored(
        cross,
        diagonal,
        diagonal.sum() - explained.sum(),
        diagonal @ (diagonal - 2 * explained) + np.vdot(square, square.T),
    )


def _crossed_grouping(information: Array, span: slice, covariance: Array) -> _Grouping:
    cross = information[span]
    matrix = cross[:, span] - cross @ covariance @ cross.T
    return _floored(cross, cross[:, span].diagonal(), np.trace(matrix), np.vdot(matrix, matrix))


def _floored(cross: Array, diagonal: Array, trace: float, trace_of_square: float) -> _Grouping:
    """Where coefficients tell all the groups apart, ``M`` is only rounding error. Keep its ratios finite."""
    least = 1e-9 * np.abs(diagonal).max()
    if trace < least:
        return _Grouping(cross, diagonal, least, least * float(np.abs(diagonal).max()))
    return _Grouping(cross, diagonal, float(trace), max(float(trace_of_square), trace**2 / len(cross)))
