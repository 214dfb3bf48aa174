"""Predictions that depend on more than a row's linear predictor, without passing every draw through each row.

A prediction depends only on the row's linear predictors and on the scales: cutpoints, a baseline hazard, the
SDs of random effects. A few dozen normal points in that small space give its mean. On the family's
``prediction_link`` they also split it into a linear part ``L`` with SD ``s``, and a remainder. ``L`` is a
combination of parameters, so the posterior gives its quantiles, skewness included. With ``z`` the quantile of
``L / s``, the remainder adds

    c (z^2 - 1) + v (z^3 - 2 z) / (2 s),

where ``c`` is its coefficient on ``(L / s)^2 - 1`` and ``v`` the variance that this leaves. Where the
remainder is too large for that, the result is NaN, and the caller turns to the draws.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from semireg.families.links import Link
from semireg.inference.sampling import covariance_root, normal_draws, power_of_two
from semireg.model.model import Design
from semireg.model.state import FitState
from semireg.util.arrays import Array, chunks

_FEWEST_POINTS, _POINTS_A_DIMENSION = 64, 8
# The largest remainder, as a share of the linear part's SD, for 95% limits; wider ones allow less. The
# variance of a random slope is far from normal, so a remainder that it causes is less well predicted.
_LARGEST_REMAINDER, _LARGEST_WITH_SLOPES = 0.2, 0.07
# With fewer groups, the intercept's tails go with large values of their SD, which normal points miss.
FEWEST_GROUPS = 20
_CONSTANT = 1e-10  # an SD that is only rounding, as that of a risk at time zero
_LARGEST_SD = 0.5  # on the link scale; past it a mean depends on the posterior's skewness
_ROUGHER_FOR_A_MEAN = 2  # times the largest remainder
# Skewed scales leave the normal points a poor guide to the remainder, above all for a middle class, in which
# the linear predictor cancels.
_STRICTER_BY_SKEWNESS, _STRICTER_WITH_CLASSES = 0.5, 3
_VALUES_AT_ONCE = 2**15
_JITTER = 1e-14  # on the variance of a linear predictor

type Predict = Callable[[Array, Array, Design], Array]  # (eta, parameters, design) to (rows, columns, draws)


class _Spread(NamedTuple):
    """The linear predictors move by ``own @ z + by_scales @ z_scales``; each is (rows, predictors, ...)."""

    own: Array
    by_scales: Array


@dataclass(frozen=True)
class Expansion:
    """``predict`` gives a prediction of ``columns`` numbers, which are nearly linear on ``link``."""

    state: FitState
    predict: Predict
    link: Link
    columns: int

    @cached_property
    def _scales_root(self) -> Array:
        scales = self.state.model.layout.scales
        return covariance_root(self.state.posterior.covariance[scales, scales])

    @cached_property
    def _whitening(self) -> Array:
        """Turns deviations of the scales into their ``z``. A scale that is held fixed has none."""
        return np.linalg.pinv(self._scales_root, 1e-9)

    @cached_property
    def _skewness(self) -> float:
        """The largest among the scales."""
        posterior, scales = self.state.posterior, self.state.model.layout.scales
        z = (posterior.draws[:, scales] - posterior.mean[scales]) @ self._whitening.T
        return float(np.abs((z * z * z).mean(0)).max(initial=0))

    @cached_property
    def _points(self) -> Array:
        """(points, predictors + scales)"""
        size = len(self.state.model.membership) + len(self._scales_root)
        return normal_draws(power_of_two(max(_FEWEST_POINTS, _POINTS_A_DIMENSION * size)), size, 0)

    @cached_property
    def _parameters(self) -> Array:
        """At the points. Only the scales vary."""
        parameters = np.tile(self.state.posterior.mean, (len(self._points), 1))
        own = self._points[:, len(self.state.model.membership) :]
        parameters[:, self.state.model.layout.scales] += own @ self._scales_root.T
        return parameters

    def summarise(self, design: Design, probabilities: list[float], narrowing: Array) -> Array:
        """The mean and then each quantile: (rows, statistics, columns).

        For the mean, each linear predictor's spread is multiplied by its ``narrowing``, (predictors, rows).
        """
        rows, spread = len(design.values), self._spread(design, design.disagreement)
        plain = self._spread(design, 0 * design.disagreement) if design.disagreement.any() else spread
        is_alike = plain is spread and (narrowing == 1).all()
        plain = _Spread(*(part * narrowing.T[..., None] for part in plain))
        means, centres, bends, rests = np.empty((4, rows, self.columns))
        slopes = np.empty((rows, self.columns, self._points.shape[1]))
        for part in chunks(rows, _VALUES_AT_ONCE // (len(self._points) * self.columns)):
            found = self._at_points(design, plain, part)
            means[part] = found.mean(-1)
            found = found if is_alike else self._at_points(design, spread, part)
            centres[part], slopes[part], bends[part], rests[part] = self._split(found)
        sds: Array = np.linalg.norm(slopes, axis=-1).clip(_CONSTANT)
        allowed = _LARGEST_REMAINDER if design.random is None else _LARGEST_WITH_SLOPES
        allowed /= (
            1 + (_STRICTER_BY_SKEWNESS if self.columns == 1 else _STRICTER_WITH_CLASSES) * self._skewness
        )
        remainders = np.sqrt(2 * bends**2 + rests) / (allowed * sds)
        result = np.empty((rows, 1 + len(probabilities), self.columns))
        result[:, 0] = np.where((sds < _LARGEST_SD) & (remainders < _ROUGHER_FOR_A_MEAN), means, np.nan)
        if probabilities:
            moves = self._linear_quantiles(design, spread, slopes, probabilities)
            z = moves / (sds := sds[..., None])
            moves += bends[..., None] * (z**2 - 1) + rests[..., None] * z * (z**2 - 2) / (2 * sds)
            limits = self.link.inverse((centres[..., None] + moves).swapaxes(0, 1)).transpose(1, 2, 0)
            limits = np.where(sds.mT > _CONSTANT, limits, means[:, None])
            reach = max(np.abs(ndtri(probabilities)).max() / 2, 1.0)
            result[:, 1:] = np.where(remainders[:, None] * reach**2 < 1, limits, np.nan)
        return result

    def _spread(self, design: Design, extra: Array) -> _Spread:
        """``extra`` is an independent SD of each linear predictor."""
        model, covariance = self.state.model, self.state.posterior.covariance
        weights, scales = model.layout.weights, model.layout.scales
        rows = design.values[:, None] * model.membership
        flat, shape = rows.reshape(-1, rows.shape[2]), rows.shape[:2]
        by_scales = (flat @ (covariance[weights, scales] @ self._whitening.T)).reshape(*shape, -1)
        among = (flat @ covariance[weights, weights]).reshape(rows.shape) @ rows.mT - by_scales @ by_scales.mT
        places = np.arange(shape[1])
        among[:, places, places] = (
            among[:, places, places].clip(0) * (1 + 1e-9) + np.atleast_2d(extra).T ** 2 + _JITTER
        )
        return _Spread(np.linalg.cholesky(among), by_scales)

    def _at_points(self, design: Design, spread: _Spread, rows: slice) -> Array:
        model, design = self.state.model, design[rows]
        centre = design.offset + model.link(design.values, self.state.posterior.mean[model.layout.weights])
        moves = np.concatenate([part[rows] for part in spread], -1).swapaxes(0, 1) @ self._points.T
        return self.predict(centre[..., None] + moves.reshape(*centre.shape, -1), self._parameters, design)

    def _split(self, found: Array) -> tuple[Array, Array, Array, Array]:
        """On the link: the mean, the slopes by the points' coordinates, ``c`` and ``v``."""
        values, points = self.link.forward(found.swapaxes(0, 1)).reshape(-1, found.shape[2]), self._points
        centres: Array = values.mean(1)
        values = values - centres[:, None]
        slopes = values @ points / len(points)
        linear = slopes @ points.T
        values -= linear
        shape = linear * linear / np.einsum("ij,ij->i", slopes, slopes).clip(_CONSTANT**2)[:, None] - 1
        along, size = np.einsum("ij,ij->i", values, shape), np.einsum("ij,ij->i", shape, shape)
        rests: Array = (np.einsum("ij,ij->i", values, values) - along**2 / size).clip(0) / len(points)
        centres, bends, rests = (own.reshape(self.columns, -1).T for own in (centres, along / size, rests))
        return centres, slopes.reshape(self.columns, len(found), -1).swapaxes(0, 1), bends, rests

    def _linear_quantiles(
        self, design: Design, spread: _Spread, slopes: Array, probabilities: list[float]
    ) -> Array:
        """Those of the linear part about its mean, (rows, columns, quantiles)."""
        model, posterior = self.state.model, self.state.posterior
        by_own, by_scales = np.split(slopes, [len(model.membership)], axis=-1)
        by_eta = by_own @ np.linalg.inv(spread.own)
        by_scales = (by_scales - by_eta @ spread.by_scales) @ self._whitening
        extra = np.sqrt(by_eta**2 @ np.atleast_2d(design.disagreement).T[..., None] ** 2)[..., 0]
        found = np.empty((*slopes.shape[:2], len(probabilities)))
        for column in range(self.columns):
            rows = np.hstack([by_eta[:, column] @ model.membership * design.values, by_scales[:, column]])
            own = posterior.summarise(rows, probabilities, disagreement=extra[:, column])
            found[:, column] = own[:, 1:] - own[:, :1]
        return found
