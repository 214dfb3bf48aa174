"""Coordinates in which a mixed model's log-likelihood is nearly quadratic.

It is far from quadratic in the log of an SD that may be zero. The data speak of the variance of a group's
estimate, which is the effects' variance plus noise, and the log of that sum has no such flat tail.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from semireg.inference.laplace import Laplace
from semireg.inference.likelihood import QuadraticApproximation
from semireg.inference.multilevel import stacks
from semireg.inference.multilevel.covariance import Covariance
from semireg.util.arrays import Array, spans

_STEP = 1e-4  # of central differences
_CORRECTIONS = 8  # by which the map is inverted near the centre


@dataclass(frozen=True)
class NaturalCoordinates:
    """The last parameters are those of the ``covariances``, and are ``centre`` at the point of expansion.

    They become the Cholesky factor of each covariance plus its ``noise``, with a log on the diagonal. If
    ``is_relative``, a log residual SD comes before them, and the noise follows it.
    """

    covariances: tuple[Covariance, ...]
    noises: tuple[Array, ...]
    centre: Array
    is_relative: bool

    @classmethod
    def of(cls, laplace: Laplace) -> NaturalCoordinates:
        layout, is_relative = laplace.layout, laplace.regression.family.least_squares
        centre = laplace.mode[layout.scales if is_relative else layout.covariance]
        return cls(layout.covariances, tuple(own.noise for own in laplace.effects.each), centre, is_relative)

    @property
    def _own(self) -> slice:
        return slice(-len(self.centre), None)

    def _values(self, parameters: Array) -> Array:
        """Of (parameters, ...), and shaped alike."""
        residual, *places = spans([int(self.is_relative), *(own.n_parameters for own in self.covariances)])
        found, ratio = [parameters[residual]], np.ones_like(parameters[0])
        if self.is_relative:
            ratio = np.exp(2 * (parameters[0] - self.centre[0]))
        for covariance, noise, span in zip(self.covariances, self.noises, places, strict=True):
            of_effects = stacks.square(covariance.factor(parameters[span]))
            lower = stacks.cholesky(of_effects + np.multiply.outer(noise * covariance.related, ratio))
            diagonal, (rows, columns) = stacks.diagonal(lower), covariance.pairs.T
            found += [np.log(diagonal), lower[rows, columns] / diagonal[columns]]
        return np.concatenate(found)

    def _slopes(self, parameters: Array) -> Array:
        """(coordinates, parameters, draws)"""
        steps = _STEP * np.eye(len(parameters))[..., None]
        return (self._values(parameters[:, None] + steps) - self._values(parameters[:, None] - steps)) / (
            2 * _STEP
        )

    @cached_property
    def _at_centre(self) -> tuple[Array, Array]:
        """The coordinates, and the parameters' derivatives by them."""
        return self._values(self.centre), np.linalg.inv(self._slopes(self.centre[:, None])[..., 0])

    def shifts(self, theta: Array, point: Array) -> Array:
        """``theta - point`` in these coordinates, (draws, parameters)."""
        result = theta - point
        result[:, self._own] = self._values(theta[:, self._own].T).T - self._at_centre[0]
        return result

    def pull_back(self, theta: Array, by_shifts: Array) -> Array:
        """A gradient by the shifts, as one by ``theta``."""
        result, own = by_shifts.copy(), self._own
        result[:, own] = np.einsum("dt,tpd->dp", by_shifts[:, own], self._slopes(theta[:, own].T))
        return result

    def slopes_at_centre(self, by_parameters: Array) -> Array:
        """Derivatives by the parameters, along the last axis, as derivatives by these coordinates."""
        result = by_parameters.copy()
        result[..., self._own] = result[..., self._own] @ self._at_centre[1]
        return result

    def along(self, point: Array, moves: Array) -> Array:
        """``point + moves`` to first order, on lines that are straight in these coordinates."""
        theta, own, inverse = point + moves, self._own, self._at_centre[1]
        for _ in range(_CORRECTIONS):
            theta[:, own] += moves[:, own] - self.shifts(theta, point)[:, own] @ inverse.T
        return theta

    def expansion(self, fit: QuadraticApproximation) -> QuadraticApproximation:
        """In these coordinates, of one by the parameters at the centre."""
        own, steps, centre = self._own, _STEP * np.eye(len(self.centre)), self.centre[:, None]
        gradient, information = self.slopes_at_centre(fit.gradient), fit.information.copy()
        bends = (self._slopes(centre + steps) - self._slopes(centre - steps)) / (2 * _STEP)
        information[own, own] += np.tensordot(gradient[own], bends, 1)
        return QuadraticApproximation(
            fit.value, gradient, self.slopes_at_centre(self.slopes_at_centre(information).T)
        )
