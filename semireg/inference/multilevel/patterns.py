"""Laplace's method for crossed and nested effects, under many draws at once.

Over the range of the posterior, the mode of a grouping's effects stays in a space of a few patterns across
its groups. With few groups that is the whole space. So the effects become a few dense columns, whose weights
each draw solves for, from the likelihood's quadratic expansion. The other directions add only their volume.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from semireg.inference.likelihood import QuadraticApproximation
from semireg.inference.multilevel import stacks
from semireg.inference.multilevel.covariance import Covariance
from semireg.inference.multilevel.crossed import CrossedLikelihood
from semireg.inference.multilevel.grouped import GroupedLikelihood
from semireg.inference.multilevel.moments import Effects, Moments
from semireg.util.arrays import Array

_FEWEST_PATTERNS, _MOST_PATTERNS, _MOST_COLUMNS = 4, 24, 96
_REACH = 2.0  # patterns are learnt from draws with so many times the posterior's spread
_MODE_WEIGHT = 1e3  # it puts the mode itself among the patterns
_TYPICAL_GROUPS = 48  # that stand for all in the volume


class _Grouping(NamedTuple):
    """``span`` places its covariance, and ``columns`` its patterns' weights, effect after effect.

    Each of the typical groups' ``data_precision`` counts ``share`` times in the remaining volume.
    """

    covariance: Covariance
    span: slice
    columns: slice
    data_precision: Array
    share: float


class Solved(NamedTuple):
    """For each draw: the patterns' ``weights``, and their log prior and volume as ``value``."""

    weights: Array
    value: Array
    factor: Array
    precision: Array
    score: Array
    spherical: Array


@dataclass(frozen=True)
class Patterns:
    """In the expansion, the weights' score at zero is ``score - cross @ shifts``, and their information this.

    They are ``centre`` at the mode, where the volume's slope by them is ``tilt``.
    """

    groupings: tuple[_Grouping, ...]
    centre: Array
    tilt: Array
    score: Array
    cross: Array
    information: Array

    @classmethod
    def learn(
        cls, likelihood: CrossedLikelihood, effects: Effects, moves: Array
    ) -> tuple[Patterns, GroupedLikelihood]:
        """Also the likelihood with the patterns as further columns. ``moves`` are typical of the posterior.

        The patterns lack their expansion until ``expanded``.
        """
        assert effects.volume_slope is not None
        others, rows = likelihood.others, len(likelihood.design)
        most = int(
            np.clip(_MOST_COLUMNS // sum(g.dimension for g in others), _FEWEST_PATTERNS, _MOST_PATTERNS)
        )
        places = likelihood.layout.covariance_spans[-len(others) :]
        slopes = np.split(effects.volume_slope, np.cumsum([own.size for own in others])[:-1])
        groupings, centres, tilts, columns, owners, start = [], [], [], [], [], 0
        for grouping, moments, span, slope in zip(others, effects.others, places, slopes, strict=True):
            patterns = _leading_patterns(moments, grouping.covariance, span, _REACH * moves)[:, :most]
            (count, size), order = patterns.shape, np.argsort(np.trace(moments.data_precision))
            typical = order[((np.arange(n := min(count, _TYPICAL_GROUPS)) + 0.5) * count / n).astype(int)]
            own = slice(start, start := start + size * grouping.dimension)
            precision = moments.data_precision[..., typical, None]
            groupings.append(_Grouping(grouping.covariance, span, own, precision, (count - size) / n))
            centres.append((moments.effects @ patterns).ravel())
            tilts.append((slope.reshape(-1, count) @ patterns).ravel())
            columns.append((grouping.values[:, :, None] * patterns[grouping.codes, None]).reshape(rows, -1))
            owners.append(grouping.predictors.repeat(size))
        inner = likelihood.inner.with_columns(np.hstack([likelihood.design, *columns]), likelihood.offset)
        if likelihood.family.multi_predictor:
            width, owner = likelihood.layout.n_weights, np.concatenate(owners)
            each = enumerate(likelihood.predictor_columns)
            wider = (np.append(np.arange(width)[own], width + np.flatnonzero(owner == k)) for k, own in each)
            inner = replace(inner, predictor_columns=tuple(wider))
        none = np.empty(0)
        return cls(tuple(groupings), np.concatenate(centres), np.concatenate(tilts), none, none, none), inner

    def expanded(self, fit: QuadraticApproximation, own: slice) -> Patterns:
        """``fit`` is in natural coordinates, and the patterns' weights lie at ``own`` in it."""
        information = fit.information[own, own]
        score = fit.gradient[own] + self.tilt + information @ self.centre
        return replace(
            self, score=score, cross=np.delete(fit.information[own], own, 1), information=information
        )

    def _factors(self, theta: Array) -> Iterator[tuple[_Grouping, Array]]:
        return ((own, own.covariance.factor(theta[:, own.span].T)) for own in self.groupings)

    def solve(self, theta: Array, shifts: Array) -> Solved:
        size, value = len(self.centre), np.zeros(len(theta))
        factor = np.zeros((len(theta), size, size))
        for own, small in self._factors(theta):
            identity = np.eye((own.columns.stop - own.columns.start) // len(small))
            factor[:, own.columns, own.columns] = np.kron(np.moveaxis(small, -1, 0), identity)
            if own.share:
                root = stacks.posterior_root(own.data_precision, small[:, :, None])
                value += own.share * stacks.log_determinant(root).sum(0)
        precision, score = (
            factor.mT @ self.information @ factor + np.eye(size),
            self.score - shifts @ self.cross.T,
        )
        spherical = np.linalg.solve(precision, np.vecmat(score, factor)[..., None])[..., 0]
        weights = np.matvec(factor, spherical)
        value += (weights - self.centre) @ self.tilt - (
            (spherical**2).sum(1) + np.linalg.slogdet(precision)[1]
        ) / 2
        return Solved(weights, value, factor, precision, score, spherical)

    def pull_back(self, theta: Array, solved: Solved, by_weights: Array) -> tuple[Array, Array]:
        """The gradient of ``value`` plus a function of the weights: by ``theta``, and by the shifts."""
        weights, _, factor, precision, score, spherical = solved
        by_weights, covariance = by_weights + self.tilt, np.linalg.inv(precision)
        adjoint = np.matvec(covariance, np.vecmat(by_weights, factor) - spherical)
        by_score = np.matvec(factor, adjoint)
        by_factor = (by_weights - by_score @ self.information)[:, :, None] * spherical[:, None]
        by_factor += (score - weights @ self.information)[:, :, None] * adjoint[:, None]
        by_factor -= self.information @ factor @ covariance
        by_theta = np.zeros(theta.shape)
        for own, small in self._factors(theta):
            block = by_factor[:, own.columns, own.columns]
            by_small = np.einsum(
                "dipjp->ijd", block.reshape(len(theta), *(len(small), block.shape[1] // len(small)) * 2)
            )
            if own.share:
                root = stacks.posterior_root(own.data_precision, small[:, :, None])
                pulled = stacks.times(own.data_precision, stacks.times(small[:, :, None], root))
                by_small -= own.share * stacks.times(pulled, stacks.transposed(root)).sum(2)
            slopes = own.covariance.factor_slopes(theta[:, own.span].T)
            by_theta[:, own.span] = np.einsum("kijd,ijd->dk", slopes, by_small)
        return by_theta, -by_score @ self.cross


def _leading_patterns(moments: Moments, covariance: Covariance, span: slice, moves: Array) -> Array:
    """Orthonormal columns, (groups, patterns), that best span the effects under these moves."""
    theta = moments.point + moves
    factor = covariance.factor(theta[:, span].T)
    moved = stacks.apply(factor[:, :, None], moments.given(theta, factor).mean)
    each = _MODE_WEIGHT * moments.effects[..., None], moved, moments.effect_slopes @ moves.T
    return np.linalg.svd(np.hstack(list(np.concatenate(each, axis=2))), full_matrices=False).U
