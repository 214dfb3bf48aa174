"""Some groups' integrals over their effects, under many draws at once."""

from typing import NamedTuple, Self

import numpy as np

from semireg.families.base import LogLikelihood
from semireg.inference.multilevel import stacks
from semireg.inference.multilevel.moments import Normals
from semireg.inference.multilevel.nodes import Nodes, Part
from semireg.inference.quadrature import product_rule
from semireg.util.arrays import Array, Rows

_MOST_STEPS = 100
_LONGEST_STEP = 1.0  # on the link scale; longer steps can cycle on a logistic curve
_STEP = 1e-3  # of differences about the mode, in the effects' SDs


class Integrand(NamedTuple):
    """A part's likelihood times the standard normal density of its spherical effects.

    ``base`` is the link scale without the effects, and ``factor`` that of their covariance. The arrays end in
    an axis of draws.
    """

    part: Part
    base: Array
    aux: Array
    factor: Array

    def under(self, draws: Rows) -> Self:
        return type(self)(self.part, self.base[..., draws], self.aux[:, draws], self.factor[..., draws])

    def modes(self, start: Array, tolerance: float, most_steps: int = _MOST_STEPS) -> Normals:
        """By Newton's method, until the squared length of every step is below ``tolerance``, in SDs."""
        part, base, aux, factor = self.part, self.base, self.aux, self.factor[:, :, None]
        mode = np.broadcast_to(start, (*start.shape[:2], base.shape[-1]))
        if not len(mode):
            return Normals(mode, mode[None][:0])
        for left in reversed(range(most_steps)):
            eta = base + part.link(stacks.apply(factor, mode))
            root = stacks.posterior_root(part.precision(part.curvature(eta, aux)), factor)
            slope = stacks.apply(stacks.transposed(factor), part.score(part.log_likelihood(eta, aux).by_eta))
            slope -= mode
            step = stacks.solve(root, slope)
            if part.family.least_squares:
                return Normals(mode + step, root)
            length = (np.abs(stacks.apply(factor, step)) * part.largest_values).sum(0)
            mode = mode + step / (length / _LONGEST_STEP).clip(1)
            moving = np.flatnonzero(((step * slope).sum(0) > tolerance).any(0))
            if not (len(moving) and left):
                break
            if 2 * len(moving) < base.shape[-1]:  # a few far draws go on alone
                mode[..., moving], root[..., moving] = self.under(moving).modes(
                    mode[..., moving], tolerance, left
                )
                break
        return Normals(mode, root)

    def _at(self, spherical: Array) -> tuple[Array, Array, LogLikelihood]:
        """The link scale, ``aux`` and the rows' likelihood at the nodes, (effects, groups, nodes, draws)."""
        eta = self.part.link(stacks.apply(self.factor[:, :, None, None], spherical))
        eta += self.base[:, :, None]
        aux = np.tile(self.aux, spherical.shape[2])
        return eta, aux, self.part.log_likelihood(eta, aux)

    def _log_joint(self, spherical: Array, found: LogLikelihood) -> Array:
        of_rows = (self.part.total @ found.value).reshape(self.part.count, spherical.shape[2], -1)
        return of_rows - (spherical**2).sum(0) / 2

    def by_quadrature(self, about: Normals, counts: tuple[int, ...]) -> Nodes:
        """With so many Gauss-Hermite nodes on each axis of these normal distributions."""
        points, weights = product_rule(counts)
        spherical = _placed(about, points)
        eta, aux, found = self._at(spherical)
        joint = self._log_joint(spherical, found)
        joint += (np.log(weights) + (points**2).sum(0) / 2)[:, None]
        peak = joint.max(1)
        share = np.exp(joint - peak[:, None])
        mass = share.sum(1)
        share /= mass[:, None]
        value = peak + np.log(mass) + stacks.log_determinant(about.root)
        return Nodes(self.part, value, spherical, share, eta, aux, found)

    def by_laplace(self, modes: Normals, with_gradient: bool) -> Nodes:
        """Laplace's method, as nodes whose ``share`` are the weights of finite differences.

        The gradient of the log volume is half the second difference of the gradient along each axis, taken
        after allowing for the shift of the effects' mean from their mode (Tierney and Kadane 1986).
        """
        size = len(modes.mean)
        steps = _STEP * np.kron(np.eye(size), [1, -1]) if with_gradient else np.empty((size, 0))
        spherical = _placed(modes, np.hstack([np.zeros((size, 1)), steps]))
        eta, aux, found = self._at(spherical)
        value = self._log_joint(spherical, found)[:, 0] + stacks.log_determinant(modes.root)
        if not with_gradient:
            return Nodes(self.part, value, spherical, np.ones_like(value[:, None]), eta, aux, found)
        weights = np.append(-2 * size, np.ones(2 * size))[:, None] / (2 * _STEP**2)
        by_effects = self.part.score((found.by_eta * weights).sum(2))
        shift = stacks.solve(modes.root, stacks.apply(stacks.transposed(self.factor)[:, :, None], by_effects))
        # Moving the outer nodes by so little adds the slope along that shift to their second difference.
        spherical[:, :, 1:] += _STEP**2 / size * shift[:, :, None]
        weights[0] += 1
        return Nodes(
            self.part, value, spherical, np.broadcast_to(weights, spherical.shape[1:]), *self._at(spherical)
        )


def _placed(about: Normals, points: Array) -> Array:
    """Standard normal ``points``, (effects, nodes), as spherical effects."""
    return about.mean[:, :, None] + stacks.apply(about.root[:, :, :, None], points[:, None, :, None])
