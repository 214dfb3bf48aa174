"""The likelihood of grouped rows, with each group's normal intercept integrated out.

Adaptive Gauss-Hermite quadrature is centred anew for every draw. Derivatives are expectations under
the same nodes: Fisher's identity for the gradient, and Louis's for the information.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from semireg.families.base import Score
from semireg.inference.likelihood import TILE, Likelihood, QuadraticApproximation
from semireg.util.arrays import Array


@cache
def hermite(count: int) -> tuple[Array, Array]:
    """Nodes and weights for the mean of a function of a standard normal variable."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()


class _Part(NamedTuple):
    """Whole groups. ``total`` sums their rows by group, and ``member`` is each row's group among them."""

    groups: slice
    rows: slice
    member: Array
    total: Any


class _Nodes(NamedTuple):
    """One part's integrals. Shapes are (groups or rows, nodes, draws), and (groups, draws) for ``value``."""

    part: _Part
    value: Array
    intercept: Array
    share: Array
    eta: Array
    score: Score
    by_spread: Array


@dataclass(frozen=True)
class GroupedLikelihood(Likelihood):
    """Rows sorted by ``group``; each group counts ``factors`` times. The last parameter is the log SD."""

    group: Array
    factors: Array
    modes: Array = field(repr=False)  # where each group's intercept was last found, to start from there

    @property
    def size(self) -> int:
        return len(self.factors)

    @property
    def cost(self) -> int:
        return len(self.y) * (self.family.nodes + 4)

    @cached_property
    def _partitions(self) -> dict[int, list[_Part]]:
        return {}

    def _parts(self, rows_each: int) -> list[_Part]:
        if rows_each not in self._partitions:
            starts = np.searchsorted(self.group, np.arange(self.size + 1))
            edges = np.unique(np.append(self.group[::rows_each], self.size)).tolist()
            parts = self._partitions[rows_each] = []
            for first, last in pairwise(edges):
                rows = slice(starts[first], starts[last])
                layout = (np.arange(rows.stop - rows.start), starts[first : last + 1] - rows.start)
                parts.append(
                    _Part(
                        slice(first, last),
                        rows,
                        self.group[rows] - first,
                        csr_array((self.weights[rows], *layout)),
                    )
                )
        return self._partitions[rows_each]

    def _find_modes(self, part: _Part, eta: Array, aux: Array, precision: Array) -> tuple[Array, Array]:
        y = self.y[part.rows, None]
        mode = np.repeat(self.modes[part.groups, None], eta.shape[1], axis=1)
        for _ in range(100):
            shifted = eta + mode[part.member]
            curvature = part.total @ self.family.curvature(y, shifted, aux) + precision
            step = (part.total @ self.family.score(y, shifted, aux).eta - precision * mode) / curvature
            if self.family.least_squares:
                return mode + step, curvature**-0.5
            mode += step.clip(-1, 1)  # longer steps can cycle on a logistic curve
            if not (step**2 * curvature).max() > (1e-3 if eta.shape[1] > 16 else 1e-10):
                break
        return mode, curvature**-0.5

    def _integrate(self, theta: Array) -> Iterator[_Nodes]:
        width, draws = self.design.shape[1], len(theta)
        aux, log_sd = np.ascontiguousarray(theta[:, width:-1].T), theta[:, -1]
        precision = np.exp(-2 * log_sd)
        # A wide intercept makes the integrand of a group with no events lopsided.
        wide = not self.family.least_squares and np.median(log_sd) > np.log(2.0)
        points, weights = hermite(self.family.nodes * (3 if wide else 1))
        log_weights = (np.log(weights) + points**2 / 2)[:, None]
        for part in self._parts(max(2 * TILE // (draws * len(points)), 16)):
            base = self.design[part.rows] @ theta[:, :width].T + self.offset[part.rows, None]
            mode, spread = self._find_modes(part, base, aux, precision)
            if draws == 1 and np.isfinite(mode).all():
                self.modes[part.groups] = mode[:, 0]
            intercept = mode[:, None] + spread[:, None] * points[:, None]
            eta = intercept[part.member]
            eta += base[:, None]
            score = self.family.score(
                self.y[part.rows, None], eta.reshape(len(eta), -1), np.tile(aux, len(points))
            )
            square = intercept**2 * precision
            joint = (part.total @ score.value).reshape(intercept.shape) - square / 2 + log_weights
            peak = joint.max(1)
            share = np.exp(joint - peak[:, None])
            mass = share.sum(1)
            share /= mass[:, None]
            yield _Nodes(
                part, peak + np.log(mass * spread) - log_sd, intercept, share, eta, score, square - 1
            )

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        width = self.design.shape[1]
        value, gradient = np.zeros(len(theta)), np.zeros(theta.shape[::-1])
        for part, values, _, share, eta, score, by_spread in self._integrate(theta):
            factors = self.factors[part.groups]
            value += factors @ values
            slope = np.einsum("rns,rns->rs", share[part.member], score.eta.reshape(eta.shape))
            gradient[:width] += (
                self.design[part.rows].T * (self.weights[part.rows] * factors[part.member])
            ) @ slope
            by_aux = [(part.total @ slopes).reshape(share.shape) for slopes in score.aux]
            for place, slopes in enumerate([*by_aux, by_spread], start=width):
                gradient[place] += factors @ np.einsum("gns,gns->gs", share, slopes)
        return value, gradient.T

    def unit_values(self, theta: Array) -> Array:
        return np.vstack([nodes.value for nodes in self._integrate(theta)]) * self.factors[:, None]

    def values(self, theta: Array) -> Array:
        return self.unit_values(theta).sum(0)

    def _node_scores(self, point: Array) -> Iterator[tuple[_Nodes, Array, Array]]:
        """Each group's mean gradient (groups, parameters), and its deviation at each node."""
        for nodes in self._integrate(point[None]):
            total, design = nodes.part.total, self.design[nodes.part.rows]
            by_weights = np.stack([total @ (design * slope[:, None]) for slope in nodes.score.eta.T], axis=1)
            by_aux = [(total @ slopes)[..., None] for slopes in nodes.score.aux]
            scores = np.concatenate([by_weights, *by_aux, nodes.by_spread], axis=2)
            mean = (nodes.share * scores).sum(1)
            yield nodes, mean, scores - mean[:, None]

    def unit_scores(self, point: Array) -> Array:
        return np.vstack([mean for _, mean, _ in self._node_scores(point)]) * self.factors[:, None]

    def expand_weights(self, point: Array) -> QuadraticApproximation:
        width = self.design.shape[1]
        value, gradient, information = 0.0, np.zeros(len(point)), np.zeros((width, width))
        for nodes, mean, deviation in self._node_scores(point):
            part, share = nodes.part, nodes.share[..., 0]
            factors, design = self.factors[part.groups], self.design[part.rows]
            value += factors @ nodes.value[:, 0]
            gradient += factors @ mean
            curvature = self.family.curvature(
                self.y[part.rows, None], nodes.eta[..., 0], point[width:-1, None]
            )
            expected = (curvature * (share * factors[:, None])[part.member]).sum(1) * self.weights[part.rows]
            lost = (deviation[..., :width] * np.sqrt(share * factors[:, None])[..., None]).reshape(
                share.size, width
            )
            information += (design.T * expected) @ design - lost.T @ lost
        return QuadraticApproximation(float(value), gradient, information)

    def intercepts(self, point: Array) -> tuple[Array, Array, Array]:
        """Each intercept's mean and SD given ``point``, and the mean's derivative by the parameters."""
        means, sds, slopes = [], [], []
        for nodes, _, deviation in self._node_scores(point):
            mean = (nodes.share * nodes.intercept).sum(1)
            centred = nodes.intercept - mean[:, None]
            means.append(mean[:, 0])
            sds.append(np.sqrt((nodes.share * centred**2).sum((1, 2))))
            slopes.append((nodes.share * centred * deviation).sum(1))
        return np.concatenate(means), np.concatenate(sds), np.vstack(slopes)

    def take(self, units: Array, factors: Array) -> Self:
        place = np.full(self.size, -1)
        place[units] = np.arange(len(units))
        rows = np.flatnonzero(place[self.group] >= 0)
        rows = rows[np.argsort(place[self.group[rows]], kind="stable")]
        kept = {name: getattr(self, name)[rows] for name in ("y", "design", "offset", "weights")}
        return replace(
            self,
            **kept,
            group=place[self.group[rows]],
            factors=self.factors[units] * factors,
            modes=self.modes[units],
        )
