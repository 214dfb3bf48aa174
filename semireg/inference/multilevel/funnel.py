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


class _Terms(NamedTuple):
    ratios: Array  # each variance over its value at the mode
    variances: Array
    stretches: Array
    along: Array


@dataclass(frozen=True)
class Funnel:
    """The log SDs lie at ``places``, and are ``centre`` at the mode. With ``d`` their move from there:

    ``ratio = exp(2 d)``
    ``stretch = (prior_share + (1 - prior_share) / (1 + shares @ (ratio - 1)))**-0.5``
    ``curve = (1 + noise) * log((ratio + noise) / (1 + noise)) / 2 - d``
    ``theta += to_theta @ ((stretch - 1) * (axes @ free)) + bend @ curve``
    """

    places: Array
    centre: Array
    noise: Array
    bend: Array
    axes: Array
    to_theta: Array
    shares: Array
    prior_share: Array

    @classmethod
    def none(cls, size: int, free: int) -> Funnel:
        empty, columns = np.empty(0), np.empty((size, 0))
        return cls(
            np.empty(0, int), empty, empty, columns, np.empty((0, free)), columns, np.empty((0, 0)), empty
        )

    @classmethod
    def of(cls, laplace: Laplace, free: Array, free_map: Array) -> Funnel:
        """``free_map`` turns standard normal variables into parameters; ``free`` are those not shrunk."""
        layout, each = laplace.layout, laplace.effects.each
        places, weights = layout.log_sds, free[free < layout.n_weights]
        root = covariance_root(newton.inverse(laplace.precision[np.ix_(weights, weights)]))
        # The variance of the weights, in units of itself, that is due to each grouping.
        moves = [own.slope[..., weights] @ root for own in each]
        directions = np.linalg.eigh(
            sum(np.tensordot(own, own, ((0, 1), (0, 1))) for own in moves)
        ).eigenvectors
        directions = directions * np.where(directions.sum(0) < 0, -1, 1)
        shares, root = [], root @ directions
        for own, move in zip(each, moves, strict=True):
            by_effect = ((own.cross[..., weights] @ root) ** 2).sum(1) * (own.factor**2).sum(1)[:, None]
            shares += list(by_effect / by_effect.sum(0).clip(1e-300) * ((move @ directions) ** 2).sum((0, 1)))
        of_data = np.einsum("ij,ij->j", root, laplace.fit.information[np.ix_(weights, weights)] @ root)
        of_data = of_data.clip(_LEAST_SHARE, 1)
        share = np.column_stack(shares) / np.maximum(of_data, np.sum(shares, axis=0))[:, None]

        informed = np.concatenate([own.effective_parameters / own.mean.shape[1] for own in each])
        noise, among = 1 / informed.clip(_LEAST_SHARE, 1) - 1, laplace.covariance[np.ix_(places, places)]
        covariances = free_map @ free_map[places].T
        bend = covariances @ newton.inverse(covariances[places])
        bend[layout.covariance] = 0
        size = (
            np.abs(bend) * among.diagonal() * (1 - informed) / np.sqrt(laplace.covariance.diagonal())[:, None]
        )
        bend *= size.max(0) > _NEGLIGIBLE
        if laplace.regression.family.least_squares:  # the rest of the variance is the residuals'
            places, noise = np.append(places, layout.aux.start), np.append(noise, 0.0)
            share, bend = np.column_stack([share, 1 - share.sum(1)]), np.pad(bend, ((0, 0), (0, 1)))

        kept = of_data * (share @ np.sqrt(laplace.covariance.diagonal()[places])) > _NEGLIGIBLE
        if not (kept.any() or bend.any()):
            return cls.none(*free_map.shape)
        to_theta = np.zeros((layout.size, kept.sum()))
        to_theta[weights] = root[:, kept]
        axes = np.linalg.solve(free_map[free], to_theta[free]).T
        share = (1 - _LEAST_SHARE) * share[kept]
        return cls(places, laplace.mode[places], noise, bend, axes, to_theta, share, 1 - of_data[kept])

    def _terms(self, theta: Array, free: Array) -> _Terms:
        ratios = np.exp(2 * (theta[:, self.places] - self.centre))
        variances = 1 + (ratios - 1) @ self.shares.T
        stretches = (self.prior_share + (1 - self.prior_share) / variances) ** -0.5
        return _Terms(ratios, variances, stretches, free @ self.axes.T)

    def apply(self, theta: Array, free: Array) -> tuple[Array, Array | float]:
        """The parameters, and the log of the map's Jacobian determinant."""
        if not len(self.places):
            return theta, 0.0
        ratios, _, stretches, along = self._terms(theta, free)
        curves = (1 + self.noise) * np.log((ratios + self.noise) / (1 + self.noise)) / 2
        curves -= theta[:, self.places] - self.centre
        return theta + ((stretches - 1) * along) @ self.to_theta.T + curves @ self.bend.T, np.log(
            stretches
        ).sum(1)

    def pull_back(self, theta: Array, free: Array, by_result: Array) -> tuple[Array, Array | float]:
        """The gradient of that log plus a function of the result: by ``theta``, and further by ``free``."""
        if not len(self.places):
            return by_result, 0.0
        ratios, variances, stretches, along = self._terms(theta, free)
        by_axes, by_theta = by_result @ self.to_theta, by_result.copy()
        by_variances = (
            (by_axes * along * stretches + 1) * (1 - self.prior_share) * (stretches / variances) ** 2 / 2
        )
        by_theta[:, self.places] += 2 * ratios * (by_variances @ self.shares)
        by_theta[:, self.places] += (
            by_result @ self.bend * ((1 + self.noise) * ratios / (ratios + self.noise) - 1)
        )
        return by_theta, (by_axes * (stretches - 1)) @ self.axes
