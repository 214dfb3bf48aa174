"""What the data say about each group's effects, as a normal approximation.

It reads as a linear mixed model does. With ``Z`` a group's columns, ``X`` the fixed ones and ``V`` the rows'
covariance, ``information`` is ``Z'V^-1 Z`` and ``cross`` is ``Z'V^-1 X``.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from semireg.inference.multilevel import stacks
from semireg.inference.multilevel.block_matrix import BlockInverse
from semireg.inference.multilevel.grouping import sparse
from semireg.util.arrays import Array, Rows

_LEAST_PRECISION = 1e-4  # as a share of the prior's, where the data say nothing


class Normals(NamedTuple):
    """Spherical effects: ``mean`` is (effects, groups, draws), and ``root`` has a further first axis."""

    mean: Array
    root: Array

    def under(self, draws: slice) -> Normals:
        """If there is but one draw, it serves for all."""
        return self if self.mean.shape[-1] == 1 else Normals(self.mean[..., draws], self.root[..., draws])


@dataclass(frozen=True)
class Moments:
    """The posterior of one grouping's spherical effects, given the parameters ``point``.

    Shapes: ``mean`` is (effects, groups), ``covariance`` (effects, effects, groups), and ``slope``, the
    mean's derivative, (effects, groups, parameters). The first ``width`` parameters are weights.
    """

    point: Array
    width: int
    factor: Array
    mean: Array
    covariance: Array
    slope: Array

    def take(self, groups: Rows) -> Self:
        return replace(
            self,
            mean=self.mean[:, groups],
            covariance=self.covariance[..., groups],
            slope=self.slope[:, groups],
        )

    @cached_property
    def effects(self) -> Array:
        """The mean of the effects themselves."""
        return self.factor @ self.mean

    @cached_property
    def effect_slopes(self) -> Array:
        return stacks.apply(self.factor, self.slope)

    @cached_property
    def root(self) -> Array:
        return stacks.cholesky(self.covariance)

    @cached_property
    def _whiten(self) -> Array:
        return np.linalg.inv(self.factor)

    @cached_property
    def information(self) -> Array:
        return self._by_effects(stacks.identity_like(self.covariance) - self.covariance)

    @cached_property
    def cross(self) -> Array:
        return -stacks.apply(self._whiten.T, self.slope[..., : self.width])

    @property
    def effective_parameters(self) -> Array:
        """How many of each column's effects the data determine."""
        return (1 - stacks.diagonal(self.covariance)).sum(1)

    @cached_property
    def _precision(self) -> Array:
        return stacks.square(stacks.inverse_root(self.covariance))

    @cached_property
    def data_precision(self) -> Array:
        """Without their prior, the effects' log density is ``b'score - b'data_precision b / 2``."""
        found = self._by_effects(self._precision - stacks.identity_like(self._precision))
        values, vectors = np.linalg.eigh(found.T)
        return (vectors * values.clip(0)[:, None] @ vectors.mT).T

    @cached_property
    def to_score(self) -> Array:
        """It turns a spherical mean, or a change in one, into that ``score``."""
        return stacks.times(self._whiten.T, self._precision)

    @cached_property
    def score(self) -> Array:
        return stacks.apply(self.to_score, self.mean)

    @cached_property
    def score_slope(self) -> Array:
        """By the weights."""
        return stacks.apply(self.to_score[..., None], self.slope[..., : self.width])

    @property
    def noise(self) -> Array:
        """The covariance of a typical group's estimate about its true effects."""
        typical = self.data_precision.mean(-1)
        return np.linalg.inv(typical + _LEAST_PRECISION * self._whiten.T @ self._whiten)

    def given(
        self, theta: Array, factor: Array, groups: slice = slice(None), added_score: Array | float = 0.0
    ) -> Normals:
        """The posterior under other parameters, (draws, parameters), with their ``factor``.

        ``added_score`` is what the other groupings' effects add to the score.
        """
        moves = (theta - self.point)[:, : self.width].T
        score = self.score[:, groups, None] + self.score_slope[:, groups] @ moves + added_score
        root = stacks.posterior_root(self.data_precision[:, :, groups, None], factor[:, :, None])
        return Normals(stacks.solve(root, stacks.apply(stacks.transposed(factor)[:, :, None], score)), root)

    def _by_effects(self, precision: Array) -> Array:
        return stacks.times(self._whiten.T, stacks.times(precision, self._whiten))


@dataclass(frozen=True)
class Effects:
    """The posterior of all groupings' effects, given the parameters.

    The grouping that quadrature integrates out comes first, as ``integrated``, if there is one. Its moments
    are given the effects of the ``others``, and its flattened spherical mean moves with those by ``link``.
    ``joint`` is the covariance of the others' flattened effects. Their means are at their mode, where the log
    volume of Laplace's method has the gradient ``volume_slope``.
    """

    integrated: Moments | None
    others: tuple[Moments, ...] = ()
    link: csr_array | None = None
    joint: BlockInverse | None = None
    volume_slope: Array | None = None

    @cached_property
    def each(self) -> tuple[Moments, ...]:
        """For each grouping, with slopes that allow for the others' effects moving too."""
        if (first := self.integrated) is None:
            return self.others
        if self.link is not None:
            slopes = np.vstack([own.effect_slopes.reshape(own.mean.size, -1) for own in self.others])
            first = replace(first, slope=first.slope + (self.link @ slopes).reshape(first.slope.shape))
        return first, *self.others

    def score_link(self) -> csr_array:
        """How the integrated grouping's flattened ``score`` moves with the others' effects."""
        assert self.integrated is not None and self.link is not None
        size, places = self.integrated.mean.size, np.arange(self.integrated.mean.size)
        places = places.reshape(self.integrated.mean.shape)
        return sparse(self.integrated.to_score, places[:, None], places[None], (size, size)) @ self.link
