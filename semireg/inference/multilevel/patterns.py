"""Laplace's method for crossed and nested effects, under many draws at once.

Over the range of the posterior, the mode of a grouping's effects stays in a space of a few patterns across
its groups. With few groups that is the whole space. So the effects become a few dense columns, whose weights
each draw solves for, from the likelihood's quadratic expansion. The other directions add only their volume.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from semireg.inference import newton
from semireg.inference.likelihood import QuadraticApproximation
from semireg.inference.multilevel import stacks
from semireg.inference.multilevel.covariance import Covariance
from semireg.inference.multilevel.crossed import CrossedLikelihood
from semireg.inference.multilevel.grouped import GroupedLikelihood
from semireg.inference.multilevel.moments import Effects, Moments
from semireg.inference.multilevel.natural import NaturalCoordinates
from semireg.util.arrays import Array

_FEWEST_PATTERNS, _MOST_PATTERNS, _MOST_COLUMNS = 4, 24, 96
_REACH = 2.0  # patterns are learnt from draws with so many times the posterior's spread
_MODE_WEIGHT = 1e3  # it puts the mode itself among the patterns
_TYPICAL_GROUPS = 48  # that stand for all in the volume
_MOST_DRAWN = 32  # patterns
_WIDENING = 0.25  # of their draws, over the root of their number, since the tails are longer than normal
_STEP = 0.01  # of a forward difference in a log scale
_LEAST_INFORMATION = 1e-7  # about a pattern, as a share of the most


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
    """For each draw: the patterns' ``weights``, and their log prior and volume as ``value``.

    The rest is as in ``PatternEstimate``, with ``factor`` and ``estimate`` multiplied by the ``stretch``.
    """

    weights: Array
    value: Array
    stretch: Array
    factor: Array
    estimate: Array
    precision: Array
    spherical: Array


class PatternEstimate(NamedTuple):
    """What the data say about the patterns' weights, after the parameters have moved by natural ``shifts``.

    They estimate them as ``estimate + slope @ shifts``. The ``information`` is multiplied on both sides by
    the stretch ``exp(growth @ shifts)``, as when more varied patients say less about their centre.
    """

    estimate: Array
    slope: Array
    information: Array
    growth: Array


@dataclass(frozen=True)
class Patterns:
    """Their weights are ``centre`` at the mode, where the log volume has the gradient ``volume_slope``."""

    groupings: tuple[_Grouping, ...]
    centre: Array
    volume_slope: Array

    @classmethod
    def learn(
        cls, likelihood: CrossedLikelihood, effects: Effects, moves: Array
    ) -> tuple[Patterns, GroupedLikelihood]:
        """Also the likelihood with the patterns as further columns. ``moves`` are typical draws'."""
        assert effects.volume_slope is not None
        others, rows = likelihood.others, len(likelihood.design)
        most = int(
            np.clip(_MOST_COLUMNS // sum(g.dimension for g in others), _FEWEST_PATTERNS, _MOST_PATTERNS)
        )
        places = likelihood.layout.covariance_spans[-len(others) :]
        slopes = np.split(effects.volume_slope, np.cumsum([own.size for own in others])[:-1])
        groupings, centres, volume_slopes, columns, owners, start = [], [], [], [], [], 0
        for grouping, moments, span, slope in zip(others, effects.others, places, slopes, strict=True):
            patterns = _leading_patterns(moments, grouping.covariance, span, _REACH * moves)[:, :most]
            (count, size), precisions = patterns.shape, _typical_precisions(moments)
            own = slice(start, start + size * grouping.dimension)
            share, start = (count - size) / precisions.shape[2], own.stop
            groupings.append(_Grouping(grouping.covariance, span, own, precisions, share))
            centres.append((moments.effects @ patterns).ravel())
            volume_slopes.append((slope.reshape(-1, count) @ patterns).ravel())
            columns.append((grouping.values[:, :, None] * patterns[grouping.codes, None]).reshape(rows, -1))
            owners.append(grouping.predictors.repeat(size))
        inner = likelihood.inner.with_columns(np.hstack([likelihood.design, *columns]), likelihood.offset)
        if likelihood.family.multi_predictor:
            width, owner = likelihood.layout.n_weights, np.concatenate(owners)
            each = enumerate(likelihood.predictor_columns)
            wider = (np.append(np.arange(width)[own], width + np.flatnonzero(owner == k)) for k, own in each)
            inner = replace(inner, predictor_columns=tuple(wider))
        return cls(tuple(groupings), np.concatenate(centres), np.concatenate(volume_slopes)), inner

    def expansion(
        self,
        likelihood: GroupedLikelihood,
        point: Array,
        fit: QuadraticApproximation,
        natural: NaturalCoordinates,
    ) -> PatternEstimate:
        """Of the ``likelihood`` that ``learn`` gave, which is ``fit`` at ``point``."""
        layout = likelihood.layout
        own = slice(layout.n_weights - len(self.centre), layout.n_weights)
        _, gradient, information = natural.expansion(fit)
        cross, information = information[own], information[own, own]
        least = _LEAST_INFORMATION * information.diagonal().max()
        growth = np.zeros(cross.shape)
        for place in range(layout.logs.start, likelihood.span.stop):
            moved = likelihood.expand_weights(point + _STEP * np.eye(len(point))[place]).information[own, own]
            growth[:, place] = np.log(moved.diagonal().clip(least) / information.diagonal().clip(least)) / (
                2 * _STEP
            )
        growth, inverse = (
            natural.slopes_at_centre(growth),
            newton.inverse(information + least * np.eye(len(cross))),
        )
        step = inverse @ (gradient[own] + self.volume_slope)
        slope = -inverse @ (cross + growth * (information @ step)[:, None]) - growth * step[:, None]
        return PatternEstimate(
            self.centre + step, np.delete(slope, own, 1), information, np.delete(growth, own, 1)
        )

    def _each(self, theta: Array, stretch: Array) -> Iterator[tuple[_Grouping, Array, Array]]:
        """Each grouping, the factor of its covariance, and the geometric mean of its stretches."""
        for own in self.groupings:
            yield (
                own,
                own.covariance.factor(theta[:, own.span].T),
                np.exp(np.log(stretch[:, own.columns]).mean(1)),
            )

    def solve(self, expansion: PatternEstimate, theta: Array, shifts: Array) -> Solved:
        size, value, stretch = len(self.centre), np.zeros(len(theta)), np.exp(shifts @ expansion.growth.T)
        factor = np.zeros((len(theta), size, size))
        for own, own_factor, typical in self._each(theta, stretch):
            identity = np.eye((own.columns.stop - own.columns.start) // len(own_factor))
            factor[:, own.columns, own.columns] = np.kron(np.moveaxis(own_factor, -1, 0), identity)
            if own.share:
                root = stacks.posterior_root(own.data_precision, (typical * own_factor)[:, :, None])
                value += own.share * stacks.log_determinant(root).sum(0)
        factor *= stretch[..., None]
        estimate = stretch * (expansion.estimate + shifts @ expansion.slope.T)
        precision = factor.mT @ expansion.information @ factor + np.eye(size)
        spherical = np.linalg.solve(
            precision, np.vecmat(estimate @ expansion.information, factor)[..., None]
        )[..., 0]
        weights = np.matvec(factor, spherical) / stretch
        value += (weights - self.centre) @ self.volume_slope
        value -= ((spherical**2).sum(1) + np.linalg.slogdet(precision)[1]) / 2
        return Solved(weights, value, stretch, factor, estimate, precision, spherical)

    @property
    def can_be_drawn(self) -> bool:
        """Whether they span all the effects, and are so few that ``drawn`` gives even weights."""
        return len(self.centre) <= _MOST_DRAWN and not any(own.share for own in self.groupings)

    def drawn(self, solved: Solved, rng: np.random.Generator) -> Solved:
        """With weights drawn about those, and the log of their prior over their density as ``value``."""
        lower, size = np.linalg.cholesky(solved.precision), len(self.centre)
        normals, wider = rng.standard_normal(solved.spherical.shape), 1 + _WIDENING / np.sqrt(size)
        spherical = solved.spherical + np.linalg.solve(lower.mT, wider * normals[..., None])[..., 0]
        value = (normals**2 - spherical**2).sum(1) / 2 - np.log(np.linalg.diagonal(lower) / wider).sum(1)
        return solved._replace(weights=np.matvec(solved.factor, spherical) / solved.stretch, value=value)

    def pull_back(
        self, expansion: PatternEstimate, theta: Array, solved: Solved, by_weights: Array
    ) -> tuple[Array, Array]:
        """The gradient of ``value`` plus a function of the weights: by ``theta``, and by the shifts."""
        weights, _, stretch, factor, estimate, precision, spherical = solved
        by_stretched, covariance = (by_weights + self.volume_slope) / stretch, np.linalg.inv(precision)
        adjoint = np.matvec(covariance, np.vecmat(by_stretched, factor) - spherical)
        by_estimate = np.matvec(factor, adjoint) @ expansion.information
        by_factor = (by_stretched - by_estimate)[:, :, None] * spherical[:, None]
        by_factor += ((estimate - stretch * weights) @ expansion.information)[:, :, None] * adjoint[:, None]
        by_factor -= expansion.information @ factor @ covariance
        by_log_stretch = (
            (by_factor * factor).sum(2) + by_estimate * estimate - by_stretched * stretch * weights
        )
        by_factor *= stretch[..., None]
        by_theta = np.zeros(theta.shape)
        for own, own_factor, typical in self._each(theta, stretch):
            block = by_factor[:, own.columns, own.columns]
            shape = (len(own_factor), block.shape[1] // len(own_factor)) * 2
            by_own_factor = np.einsum("dipjp->ijd", block.reshape(len(theta), *shape))
            if own.share:
                stretched = (typical * own_factor)[:, :, None]
                root = stacks.posterior_root(own.data_precision, stretched)
                scores = stacks.times(own.data_precision, stacks.times(stretched, root))
                more = -own.share * typical * stacks.times(scores, stacks.transposed(root)).sum(2)
                by_own_factor += more
                by_log_stretch[:, own.columns] += (more * own_factor).sum((0, 1))[:, None] / block.shape[1]
            slopes = own.covariance.factor_slopes(theta[:, own.span].T)
            by_theta[:, own.span] = np.einsum("kijd,ijd->dk", slopes, by_own_factor)
        return by_theta, (by_estimate * stretch) @ expansion.slope + by_log_stretch @ expansion.growth


def _typical_precisions(moments: Moments) -> Array:
    """Those of groups at even quantiles of their data precision: (effects, effects, groups, 1)."""
    order = np.argsort(np.trace(moments.data_precision))
    count = min(len(order), _TYPICAL_GROUPS)
    typical = order[((np.arange(count) + 0.5) * len(order) / count).astype(int)]
    return moments.data_precision[..., typical, None]


def _leading_patterns(moments: Moments, covariance: Covariance, span: slice, moves: Array) -> Array:
    """Orthonormal columns, (groups, patterns), that best span the effects under these moves."""
    theta = moments.point + moves
    factor = covariance.factor(theta[:, span].T)
    moved = stacks.apply(factor[:, :, None], moments.given(theta, factor).mean)
    each = _MODE_WEIGHT * moments.effects[..., None], moved, moments.effect_slopes @ moves.T
    return np.linalg.svd(np.hstack(list(np.concatenate(each, axis=2))), full_matrices=False).U
