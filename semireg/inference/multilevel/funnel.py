"""Straighten the two ways in which a mixed model's posterior bends, for flows and samplers.

With few groups, what is constant within them is as uncertain as their SD is large, which makes a funnel.
So along those directions of the weights, the spread is scaled as the variance of a weighted mean would be.
And a parameter that moves with an SD stops doing so as that SD nears zero, which makes a bend.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from semireg.inference import newton
from semireg.inference.laplace import Laplace
from semireg.inference.sampling import covariance_root
from semireg.util.arrays import Array

_NEGLIGIBLE = 0.04  # a change in a parameter's spread or mean, as a share of its SD
_LEAST_SHARE = 1e-6


@dataclass(frozen=True)
class Bend:
    """``d = to_moves @ theta - centre`` is how far each log SD has moved from the mode.

    For a Gaussian outcome, it is that of the SD over the residuals'. The map leaves ``d`` as it is:

    ``theta += slopes @ ((1 + noise) * log((exp(2 d) + noise) / (1 + noise)) / 2 - d)``
    """

    to_moves: Array
    centre: Array
    noise: Array
    slopes: Array

    @classmethod
    def none(cls, size: int) -> Bend:
        return cls(np.empty((0, size)), np.empty(0), np.empty(0), np.empty((size, 0)))

    @classmethod
    def of(cls, laplace: Laplace, free_map: Array) -> Bend:
        layout, is_relative = laplace.layout, laplace.regression.family.least_squares
        to_moves = np.eye(layout.size)[layout.log_sds]
        if is_relative:
            to_moves[:, layout.aux] = -1.0
        covariances = free_map @ (to_moves @ free_map).T
        slopes = covariances @ newton.inverse(to_moves @ covariances)
        slopes[layout.covariance] = 0
        if is_relative:
            slopes[layout.log_sds] = slopes[layout.aux]
        each = laplace.effects.each
        informed = np.concatenate([own.effective_parameters / own.mean.shape[1] for own in each])
        curvatures = (to_moves @ covariances).diagonal() * (1 - informed)
        sizes = np.abs(slopes) * curvatures / np.sqrt(laplace.covariance.diagonal())[:, None]
        kept = sizes.max(0) > _NEGLIGIBLE
        noise = 1 / informed[kept].clip(_LEAST_SHARE, 1) - 1
        return cls(to_moves[kept], to_moves[kept] @ laplace.mode, noise, slopes[:, kept])

    def apply(self, theta: Array) -> Array:
        if not len(self.centre):
            return theta
        moves = theta @ self.to_moves.T - self.centre
        curves = (1 + self.noise) * np.log((np.exp(2 * moves) + self.noise) / (1 + self.noise)) / 2
        return theta + (curves - moves) @ self.slopes.T

    def pull_back(self, theta: Array, by_result: Array) -> Array:
        """A gradient by the result, as one by ``theta``."""
        if not len(self.centre):
            return by_result
        ratios = np.exp(2 * (theta @ self.to_moves.T - self.centre))
        slopes = (1 + self.noise) * ratios / (ratios + self.noise) - 1
        return by_result + (by_result @ self.slopes * slopes) @ self.to_moves


class _Terms(NamedTuple):
    ratios: Array  # each variance over its value at the mode
    variances: Array
    stretches: Array
    along: Array


@dataclass(frozen=True)
class Funnel:
    """The log SDs lie at ``places``, and are ``centre`` at the mode. With ``d`` their move from there:

    ``stretch = (prior_share + (1 - prior_share) / (1 + shares @ (exp(2 d) - 1)))**-0.5``
    ``theta += to_theta @ ((stretch - 1) * (axes @ free))``
    """

    places: Array
    centre: Array
    axes: Array
    to_theta: Array
    shares: Array
    prior_share: Array

    @classmethod
    def none(cls, size: int, free: int) -> Funnel:
        empty = np.empty(0)
        return cls(np.empty(0, int), empty, np.empty((0, free)), np.empty((size, 0)), np.empty((0, 0)), empty)

    @classmethod
    def of(cls, laplace: Laplace, free: Array, free_map: Array) -> Funnel:
        """``free_map`` turns standard normal variables into parameters; ``free`` are those not shrunk."""
        layout, each = laplace.layout, laplace.effects.each
        places, weights = layout.log_sds, free[free < layout.n_weights]
        cells = np.ix_(weights, weights)
        root = covariance_root(newton.inverse(laplace.precision[cells]))
        # The squares of these are the shares of the weights' variance that are due to each grouping.
        moves = [(own.slope[..., weights] @ root).reshape(own.mean.size, -1) for own in each]
        directions = np.linalg.eigh(sum(own.T @ own for own in moves)).eigenvectors
        directions = directions * np.where(directions.sum(0) < 0, -1, 1)
        shares, root = [], root @ directions
        for own, move in zip(each, moves, strict=True):
            by_effect = ((own.cross[..., weights] @ root) ** 2).sum(1) * (own.factor**2).sum(1)[:, None]
            shares += list(by_effect / by_effect.sum(0).clip(1e-300) * ((move @ directions) ** 2).sum(0))
        of_data = np.einsum("ij,ij->j", root, laplace.fit.information[cells] @ root).clip(_LEAST_SHARE, 1)
        share = np.column_stack(shares) / np.maximum(of_data, np.sum(shares, axis=0))[:, None]
        if laplace.regression.family.least_squares:  # the rest of the variance is the residuals'
            places, share = np.append(places, layout.aux.start), np.column_stack([share, 1 - share.sum(1)])

        kept = of_data * (share @ np.sqrt(laplace.covariance.diagonal()[places])) > _NEGLIGIBLE
        if not kept.any():
            return cls.none(*free_map.shape)
        to_theta = np.zeros((layout.size, kept.sum()))
        to_theta[weights] = root[:, kept]
        axes, share = np.linalg.solve(free_map[free], to_theta[free]).T, (1 - _LEAST_SHARE) * share[kept]
        return cls(places, laplace.mode[places], axes, to_theta, share, 1 - of_data[kept])

    def _terms(self, theta: Array, free: Array) -> _Terms:
        ratios = np.exp(2 * (theta[:, self.places] - self.centre))
        variances = 1 + (ratios - 1) @ self.shares.T
        stretches = (self.prior_share + (1 - self.prior_share) / variances) ** -0.5
        return _Terms(ratios, variances, stretches, free @ self.axes.T)

    def apply(self, theta: Array, free: Array) -> tuple[Array, Array | float]:
        """The parameters, and the log of the map's Jacobian determinant."""
        if not len(self.places):
            return theta, 0.0
        _, _, stretches, along = self._terms(theta, free)
        return theta + ((stretches - 1) * along) @ self.to_theta.T, np.log(stretches).sum(1)

    def pull_back(self, theta: Array, free: Array, by_result: Array) -> tuple[Array, Array | float]:
        """The gradient of that log plus a function of the result: by ``theta``, and further by ``free``."""
        if not len(self.places):
            return by_result, 0.0
        ratios, variances, stretches, along = self._terms(theta, free)
        by_axes, by_theta = by_result @ self.to_theta, by_result.copy()
        by_logs = (by_axes * along * stretches + 1) * (1 - self.prior_share) * (stretches / variances) ** 2
        by_theta[:, self.places] += ratios * (by_logs @ self.shares)
        return by_theta, (by_axes * (stretches - 1)) @ self.axes
