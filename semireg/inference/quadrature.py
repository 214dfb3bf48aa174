"""The likelihood of grouped rows, with each group's normal intercept integrated out.

Adaptive Gauss-Hermite quadrature is centred anew for every draw. Derivatives are expectations under
the same nodes: Fisher's identity for the gradient, and Louis's for the information.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from semireg.families.base import LogLikelihood
from semireg.inference.likelihood import TILE, InformationTerms, Likelihood, QuadraticApproximation
from semireg.util.arrays import Array

_MOST_STEPS = 100
# Tolerances for an intercept's mode, as squared distances in its SDs. Many draws average their errors out.
_MANY_DRAWS, _ROUGH_MODE, _EXACT_MODE = 16, 1e-3, 1e-10
_WIDE_SD = 2.0  # beyond this, the integrand of a group with no events is lopsided and needs more nodes
_FEWEST_ROWS = 16  # worked on at a time


class InterceptMoments(NamedTuple):
    """Each group's intercept given the parameters; ``slope`` is the mean's derivative by them."""

    mean: Array
    sd: Array
    slope: Array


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
    total: csr_array


class _Nodes(NamedTuple):
    """One part's integrals. Shapes are (groups or rows, nodes, draws), and (groups, draws) for ``value``."""

    part: _Part
    value: Array
    intercept: Array
    share: Array
    eta: Array
    found: LogLikelihood
    by_spread: Array


@dataclass(frozen=True)
class GroupedLikelihood(Likelihood):
    """Rows sorted by ``group``; each group counts ``factors`` times."""

    group: Array
    factors: Array
    modes: Array = field(repr=False)  # where each group's intercept was last found, to start from there

    @property
    def size(self) -> int:
        return len(self.factors)

    @property
    def cost(self) -> int:
        return len(self.response) * (self.family.nodes + 4)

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
                indices = (np.arange(rows.stop - rows.start), starts[first : last + 1] - rows.start)
                parts.append(
                    _Part(
                        slice(first, last),
                        rows,
                        self.group[rows] - first,
                        csr_array((self.response.weights[rows], *indices)),
                    )
                )
        return self._partitions[rows_each]

    def _find_modes(self, part: _Part, eta: Array, aux: Array, precision: Array) -> tuple[Array, Array]:
        response = self.response.column(part.rows)
        tolerance = _ROUGH_MODE if eta.shape[1] > _MANY_DRAWS else _EXACT_MODE
        mode = np.repeat(self.modes[part.groups, None], eta.shape[1], axis=1)
        for _ in range(_MOST_STEPS):
            shifted = eta + mode[part.member]
            curvature = part.total @ self.family.curvature(response, shifted, aux) + precision
            slope = part.total @ self.family.log_likelihood(response, shifted, aux).by_eta
            step = (slope - precision * mode) / curvature
            if self.family.least_squares:
                return mode + step, curvature**-0.5
            mode += step.clip(-1, 1)  # longer steps can cycle on a logistic curve
            if not (step**2 * curvature).max() > tolerance:
                break
        return mode, curvature**-0.5

    def _integrate(self, theta: Array) -> Iterator[_Nodes]:
        layout, draws = self.layout, len(theta)
        aux, log_sd = np.ascontiguousarray(theta[:, layout.aux].T), theta[:, layout.group_sd][:, 0]
        precision = np.exp(-2 * log_sd)
        wide = not self.family.least_squares and np.median(log_sd) > np.log(_WIDE_SD)
        points, weights = hermite(self.family.nodes * (3 if wide else 1))
        log_weights = (np.log(weights) + points**2 / 2)[:, None]
        for part in self._parts(max(2 * TILE // (draws * len(points)), _FEWEST_ROWS)):
            base = self.design[part.rows] @ theta[:, layout.weights].T + self.offset[part.rows, None]
            mode, spread = self._find_modes(part, base, aux, precision)
            if draws == 1 and np.isfinite(mode).all():
                self.modes[part.groups] = mode[:, 0]
            intercept = mode[:, None] + spread[:, None] * points[:, None]
            eta = intercept[part.member]
            eta += base[:, None]
            found = self.family.log_likelihood(
                self.response.column(part.rows), eta.reshape(len(eta), -1), np.tile(aux, len(points))
            )
            square = intercept**2 * precision
            joint = (part.total @ found.value).reshape(intercept.shape) - square / 2 + log_weights
            peak = joint.max(1)
            share = np.exp(joint - peak[:, None])
            mass = share.sum(1)
            share /= mass[:, None]
            yield _Nodes(
                part, peak + np.log(mass * spread) - log_sd, intercept, share, eta, found, square - 1
            )

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        value, gradient = np.zeros(len(theta)), np.zeros(theta.shape[::-1])
        for part, values, _, share, eta, found, by_spread in self._integrate(theta):
            factors = self.factors[part.groups]
            value += factors @ values
            weights = share[part.member]
            weights *= (self.response.weights[part.rows] * factors[part.member])[:, None, None]
            slope = np.einsum("rns,rns->rs", weights, found.by_eta.reshape(eta.shape))
            gradient[self.layout.weights] += self.design[part.rows].T @ slope
            for place, total in enumerate(
                found.aux_totals(weights.reshape(len(eta), -1)), self.layout.aux.start
            ):
                gradient[place] += total.reshape(share.shape[1:]).sum(0)
            gradient[-1] += factors @ np.einsum("gns,gns->gs", share, by_spread)
        return value, gradient.T

    def unit_values(self, theta: Array) -> Array:
        return np.vstack([nodes.value for nodes in self._integrate(theta)]) * self.factors[:, None]

    def values(self, theta: Array) -> Array:
        return self.unit_values(theta).sum(0)

    def _node_scores(self, point: Array) -> Iterator[tuple[_Nodes, Array, Array]]:
        """Each group's mean gradient (groups, parameters), and its deviation at each node."""
        for nodes in self._integrate(point[None]):
            total, design = nodes.part.total, self.design[nodes.part.rows]
            by_weights = np.stack(
                [total @ (design * slope[:, None]) for slope in nodes.found.by_eta.T], axis=1
            )
            by_aux = [(total @ slopes)[..., None] for slopes in nodes.found.by_aux]
            scores = np.concatenate([by_weights, *by_aux, nodes.by_spread], axis=2)
            mean = (nodes.share * scores).sum(1)
            yield nodes, mean, scores - mean[:, None]

    def unit_scores(self, point: Array) -> Array:
        return np.vstack([mean for _, mean, _ in self._node_scores(point)]) * self.factors[:, None]

    def expand_weights(self, point: Array) -> QuadraticApproximation:
        width = self.layout.n_weights
        value, gradient, information = 0.0, np.zeros(len(point)), np.zeros((width, width))
        for nodes, mean, deviation in self._node_scores(point):
            factors, design = self.factors[nodes.part.groups], self.design[nodes.part.rows]
            value += factors @ nodes.value[:, 0]
            gradient += factors @ mean
            expected, lost = self._louis(nodes, deviation, point)
            information += (design.T * expected) @ design - lost.T @ lost
        return QuadraticApproximation(float(value), gradient, information)

    def _louis(self, nodes: _Nodes, deviation: Array, point: Array) -> tuple[Array, Array]:
        """Each row's expected curvature, and a root of what is lost by not knowing the intercepts."""
        part, width = nodes.part, self.layout.n_weights
        share = nodes.share[..., 0] * self.factors[part.groups, None]
        curvature = self.family.curvature(
            self.response.column(part.rows), nodes.eta[..., 0], point[self.layout.aux, None]
        )
        expected = (curvature * share[part.member]).sum(1) * self.response.weights[part.rows]
        return expected, (deviation[..., :width] * np.sqrt(share)[..., None]).reshape(share.size, width)

    def information_terms(self, point: Array) -> InformationTerms:
        terms = []
        for nodes, _, deviation in self._node_scores(point):
            part, (expected, lost) = nodes.part, self._louis(nodes, deviation, point)
            groups = np.arange(self.size)[part.groups].repeat(nodes.share.shape[1])
            terms += [
                (self.design[part.rows], expected, self.group[part.rows]),
                (lost, -np.ones(len(lost)), groups),
            ]
        return InformationTerms(*map(np.concatenate, zip(*terms, strict=True)))

    def intercepts(self, point: Array) -> InterceptMoments:
        means, sds, slopes = [], [], []
        for nodes, _, deviation in self._node_scores(point):
            mean = (nodes.share * nodes.intercept).sum(1)
            centred = nodes.intercept - mean[:, None]
            means.append(mean[:, 0])
            sds.append(np.sqrt((nodes.share * centred**2).sum((1, 2))))
            slopes.append((nodes.share * centred * deviation).sum(1))
        return InterceptMoments(np.concatenate(means), np.concatenate(sds), np.vstack(slopes))

    def take(self, units: Array, factors: Array) -> Self:
        place = np.full(self.size, -1)
        place[units] = np.arange(len(units))
        rows = np.flatnonzero(place[self.group] >= 0)
        rows = rows[np.argsort(place[self.group[rows]], kind="stable")]
        return replace(
            self,
            response=self.response[rows],
            design=self.design[rows],
            offset=self.offset[rows],
            group=place[self.group[rows]],
            factors=self.factors[units] * factors,
            modes=self.modes[units],
        )
