"""The covariance of one group's effects, as a function of unconstrained parameters."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy.linalg import block_diag

from semireg.inference.multilevel import stacks
from semireg.util.arrays import Array

_IMAGINARY_STEP = 1e-30  # gives a derivative without cancellation
_STEP = 1e-5  # of central differences


@dataclass(frozen=True)
class Covariance:
    """Effects correlate within blocks of these ``sizes``, and not between them.

    The parameters are each effect's log SD, then the inverse tanh of each partial correlation. Effects are
    ``factor @ v`` for a standard normal ``v``, which is called their spherical form.
    """

    sizes: tuple[int, ...]

    @cached_property
    def dimension(self) -> int:
        return sum(self.sizes)

    @cached_property
    def n_parameters(self) -> int:
        return sum(size * (size + 1) // 2 for size in self.sizes)

    @cached_property
    def related(self) -> Array:
        """Marks the pairs of effects that are in one block."""
        return block_diag(np.empty((0, 0)), *(np.ones((size, size)) for size in self.sizes)) > 0

    @cached_property
    def pairs(self) -> Array:
        """The row and column of each correlation, below the diagonal."""
        return np.argwhere(np.tril(self.related, -1))

    @cached_property
    def beta_shapes(self) -> Array:
        """Each partial correlation's prior is beta on (-1, 1) with this shape, and SDs have 0.

        That is flat over correlation matrices (Lewandowski, Kurowicka and Joe 2009).
        """
        later = np.tril(self.related, -1).sum(0)[self.pairs[:, 1]]
        return np.append(np.zeros(self.dimension), (later + 1) / 2)

    def factor(self, parameters: Array) -> Array:
        """The lower Cholesky factor: (parameters, ...) to (effects, effects, ...)."""
        size = self.dimension
        result = np.zeros((size, size, *parameters.shape[1:]), parameters.dtype)
        stacks.diagonal(result)[...] = np.exp(parameters[:size])
        for (i, j), value in zip(self.pairs, parameters[size:], strict=True):
            result[i, j] = result[i, i] * np.tanh(value)
            result[i, i] /= np.cosh(value)
        return result

    def parameters(self, covariance: Array) -> Array:
        """Those of this matrix."""
        factor, (rows, columns) = np.linalg.cholesky(covariance), self.pairs.T
        rest = np.sqrt((factor**2)[:, ::-1].cumsum(1))[:, ::-1]  # the length of a row from each column on
        return np.append(np.log(rest[:, 0]), np.arcsinh(factor[rows, columns] / rest[rows, columns + 1]))

    def factor_slopes(self, parameters: Array) -> Array:
        """Its derivative by each parameter: (parameters, effects, effects, ...)."""
        steps = np.eye(len(parameters)).reshape(*[len(parameters)] * 2, *[1] * (parameters.ndim - 1))
        moved = self.factor(parameters[:, None] + 1j * _IMAGINARY_STEP * steps)
        return np.moveaxis(moved.imag, 2, 0) / _IMAGINARY_STEP

    def at(self, parameters: Array) -> CovarianceAt:
        """With its derivatives, at one point."""
        return _at(self, tuple(parameters))


@dataclass(frozen=True)
class CovarianceAt:
    """The ``factor``, with its ``first`` and ``second`` derivatives along one and two leading axes."""

    factor: Array
    first: Array
    second: Array

    @cached_property
    def whiten(self) -> Array:
        """It turns effects into their spherical form."""
        return np.linalg.inv(self.factor)

    @property
    def slopes(self) -> Array:
        """The derivative of the covariance by each parameter."""
        half = self.first @ self.factor.T
        return half + half.mT

    @property
    def second_slopes(self) -> Array:
        half = self.second @ self.factor.T + self.first[:, None] @ self.first.mT
        return half + half.mT

    @cached_property
    def spherical_slopes(self) -> Array:
        """A matrix ``B`` for each parameter: the effects' log density has the slope ``v'Bv - tr B``."""
        return self.whiten @ self.first

    def score(self, squares: Array, count: float) -> Array:
        """The gradient of the log density of ``count`` groups' effects, whose ``outer(v, v)`` sum to this."""
        return np.einsum("kij,ij->k", self.spherical_slopes, squares - count * np.eye(len(squares)))

    def information(self, squares: Array, count: float) -> Array:
        """Minus the derivative of ``score``, with the effects held fixed."""
        slopes, excess = self.spherical_slopes, squares - count * np.eye(len(squares))
        through_effects = np.einsum("kij,lij->kl", slopes + slopes.mT, slopes @ squares)
        through_slopes = np.einsum(
            "klij,ij->kl", slopes @ slopes[:, None] - self.whiten @ self.second, excess
        )
        result = through_effects + through_slopes
        return (result + result.T) / 2


@lru_cache(maxsize=16)
def _at(covariance: Covariance, parameters: tuple[float, ...]) -> CovarianceAt:
    point, steps = np.array(parameters), _STEP * np.eye(len(parameters))
    slopes = covariance.factor_slopes(point[:, None] + np.hstack([np.zeros((len(point), 1)), steps, -steps]))
    ahead, behind = np.split(np.moveaxis(slopes[..., 1:], -1, 0), 2)
    return CovarianceAt(covariance.factor(point), slopes[..., 0], (ahead - behind) / (2 * _STEP))
