"""The covariance of one group's effects, as a function of unconstrained parameters."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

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

    @property
    def dimension(self) -> int:
        return sum(self.sizes)

    @property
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

    @property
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
        result[range(size), range(size)] = np.exp(parameters[:size])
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

    def slopes(self, parameters: Array) -> Array:
        """The derivative of the covariance by each parameter, at one point."""
        half = self.factor_slopes(parameters) @ self.factor(parameters).T
        return half + half.mT

    def second_slopes(self, parameters: Array) -> Array:
        """(parameters, parameters, effects, effects)"""
        steps = _STEP * np.eye(len(parameters))
        return np.array([self.slopes(parameters + s) - self.slopes(parameters - s) for s in steps]) / (
            2 * _STEP
        )

    def spherical_slopes(self, parameters: Array) -> Array:
        """A matrix ``B`` for each parameter: the effects' log density has the slope ``v'Bv - tr B``."""
        return np.linalg.solve(self.factor(parameters), self.factor_slopes(parameters))

    def score(self, parameters: Array, squares: Array, count: float) -> Array:
        """The gradient of the log density of ``count`` groups' effects, whose ``outer(v, v)`` sum to this."""
        excess = squares - count * np.eye(self.dimension)
        return np.einsum("kij,ij->k", self.spherical_slopes(parameters), excess)

    def information(self, parameters: Array, squares: Array, count: float) -> Array:
        """Minus the derivative of ``score``, with the effects held fixed."""
        factor, result = self.factor(parameters), np.empty((len(parameters),) * 2)

        def score_at(moved: Array) -> Array:
            change = np.linalg.solve(self.factor(moved), factor)
            return self.score(moved, change @ squares @ change.T, count)

        for row, step in zip(result, _STEP * np.eye(len(parameters)), strict=True):
            row[:] = (score_at(parameters - step) - score_at(parameters + step)) / (2 * _STEP)
        return (result + result.T) / 2
