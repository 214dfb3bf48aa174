"""The log posterior in coordinates where it is close to standard normal.

Weights under a learnt SD form a funnel with it. Each such block is rotated to the axes of its own
information ``h``, and along each axis the weight is written as its approximate conditional mean plus
its conditional SD, ``(h + sd^-2)^-1/2``, times a free variable. That is the centred form where the data
are strong and the non-centred form where they are weak. The Stan program uses the same map.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array

from semireg.inference import newton
from semireg.inference.laplace import Laplace
from semireg.inference.multilevel.funnel import Bend, Funnel
from semireg.inference.priors import half_t, scale_prior, weight_prior, weight_prior_constant
from semireg.inference.sampling import covariance_root
from semireg.util.arrays import Array

_PRECISION_A_WEIGHT = 1.5  # roughly what each effective parameter adds to the precision of its log SD
_LARGE = 200  # weights, past which a sparse prior is quicker


class ManyDraws(Protocol):
    """A log-likelihood, or a stand-in for one, with the shapes of ``Likelihood``."""

    def evaluate(self, theta: Array) -> tuple[Array, Array]: ...

    def values(self, theta: Array) -> Array: ...


class _Unpacked(NamedTuple):
    """The values in the equations of ``Coordinates``; ``v`` is ``shrunk_root @ shrunk``.

    ``theta`` is ``straight`` at first, and then ``bent``. The funnel's Jacobian has this ``log_volume``.
    """

    theta: Array
    tau: Array
    r: Array
    s: Array
    v: Array
    straight: Array
    bent: Array
    log_volume: Array | float


@dataclass(frozen=True)
class Coordinates:
    """A point is (free, shrunk, scales), and maps to parameters ``theta`` and log SDs ``tau``:

    ``tau = log_sd + log_sd_spread * scales``
    ``r = precision_mean * s**2 + s * (shrunk_root @ shrunk)``
    ``s = (data_precision + exp(-2 tau[owner]))**-0.5``
    ``theta = funnel(bend(origin + free_map @ free + shrunk_map @ r))``
    """

    origin: Array
    free_map: Array
    shrunk_map: Array
    shrunk_root: Array
    data_precision: Array
    precision_mean: Array
    owner: Array
    log_sd: Array
    log_sd_spread: Array
    log_sd_scale: Array
    log_volume: float
    bend: Bend
    funnel: Funnel

    @property
    def size(self) -> int:
        return len(self.origin) + len(self.log_sd)

    @property
    def is_linear(self) -> bool:
        return not (len(self.log_sd) or len(self.bend.centre) or len(self.funnel.centre))

    def parameters(self, u: Array) -> tuple[Array, Array]:
        """``theta`` and ``tau`` at the points ``u``, (draws, size)."""
        found = self.unpack(u)
        return found.theta, found.tau

    def scales_density(self, scales: Array) -> tuple[Array, Array]:
        """The log density of the scales alone and its gradient, were the blocks normal and independent."""
        tau = self.log_sd + self.log_sd_spread * scales
        prior, alpha = half_t(tau, self.log_sd_scale), np.exp(-2 * tau[:, self.owner])
        variance = 1 / (self.data_precision + alpha)
        signal = self.precision_mean**2 * variance
        value = prior.value.sum(1) + (np.log(alpha * variance) + signal).sum(1) / 2
        by_tau = (alpha * variance * (1 + signal) - 1) @ np.eye(len(self.log_sd))[self.owner]
        return value, (prior.slope + by_tau) * self.log_sd_spread

    def unpack(self, u: Array) -> _Unpacked:
        free, shrunk, scales = np.split(u, [self.free_map.shape[1], len(self.origin)], axis=1)
        tau = self.log_sd + self.log_sd_spread * scales
        s = (self.data_precision + np.exp(-2 * tau[:, self.owner])) ** -0.5
        v = shrunk @ self.shrunk_root.T
        r = s * (self.precision_mean * s + v)
        straight = self.origin + free @ self.free_map.T + r @ self.shrunk_map.T
        theta, log_volume = self.funnel.apply(bent := self.bend.apply(straight), free)
        return _Unpacked(theta, tau, r, s, v, straight, bent, log_volume)


def coordinates(laplace: Laplace, meanfield: bool = False) -> Coordinates:
    """With ``meanfield``, each coordinate stays one parameter, so that independence means what it says."""
    regression, size = laplace.regression, len(laplace.mode)
    learnt = [i for i, block in enumerate(regression.blocks) if block.learnt]
    sizes = [regression.blocks[i].size for i in learnt]
    shrunk = np.array([j for i in learnt for j in range(size)[regression.spans[i]]], int)
    free = np.setdiff1d(np.arange(size), shrunk)
    owner = np.repeat(np.arange(len(learnt)), sizes)
    alpha = laplace.sds[learnt][owner] ** -2.0
    precision = np.diag(laplace.precision.diagonal()) if meanfield else laplace.precision
    free_covariance = newton.inverse(precision[np.ix_(free, free)])
    free_on_shrunk = -free_covariance @ precision[np.ix_(free, shrunk)]
    marginal = precision[np.ix_(shrunk, shrunk)] + precision[np.ix_(shrunk, free)] @ free_on_shrunk
    rotation = np.eye(len(shrunk))
    for block in range(0 if meanfield else len(learnt)):
        inside = np.ix_(owner == block, owner == block)
        vectors: Array = np.linalg.eigh(marginal[inside]).eigenvectors
        signs: Array = np.where(vectors.sum(0) < 0, -1, 1)
        rotation[inside] = vectors * signs
    marginal = rotation.T @ marginal @ rotation
    total = np.maximum(marginal.diagonal(), alpha)
    free_map, shrunk_map = np.zeros((size, len(free))), np.zeros((size, len(shrunk)))
    free_map[free] = covariance_root(free_covariance)
    shrunk_map[free], shrunk_map[shrunk] = free_on_shrunk @ rotation, rotation
    shrunk_root = covariance_root(newton.inverse(marginal / np.sqrt(np.outer(total, total))))
    r = rotation.T @ laplace.mode[shrunk]
    spread = (1 + _PRECISION_A_WEIGHT * laplace.gamma[learnt]) ** -0.5
    is_mixed = bool(regression.groupings) and not meanfield
    return Coordinates(
        laplace.mode - shrunk_map @ r,
        free_map,
        shrunk_map,
        shrunk_root,
        total - alpha,
        r * total,
        owner,
        np.log(laplace.sds[learnt]),
        spread,
        np.array([regression.blocks[i].scale for i in learnt]),
        np.linalg.slogdet(free_map[free])[1] + np.linalg.slogdet(shrunk_root)[1] + np.log(spread).sum(),
        Bend.of(laplace, free_map) if is_mixed else Bend.none(size),
        Funnel.of(laplace, free, free_map) if is_mixed else Funnel.none(size, len(free)),
    )


class Target:
    """The log joint density of data and parameters, as a function of ``Coordinates``."""

    def __init__(self, laplace: Laplace, likelihood: ManyDraws, space: Coordinates) -> None:
        regression = self.regression = laplace.regression
        self.likelihood, self.space, self.layout = likelihood, space, regression.layout
        fixed = np.array([np.inf if block.learnt else block.scale for block in regression.blocks])
        root, target = weight_prior(regression, fixed)
        self.root, self.target = root[root.any(1)], target[root.any(1)]
        self._root = csr_array(self.root) if len(self.root) > _LARGE else self.root  # it is all but diagonal
        self.constant = (
            weight_prior_constant(regression, fixed)
            + space.log_volume
            - len(space.owner) * np.log(2 * np.pi) / 2
        )
        self._blocks = np.eye(len(space.log_sd))[space.owner]

    def evaluate(self, u: Array) -> tuple[Array, Array]:
        """The log density (draws,) and its gradient (draws, coordinates)."""
        space, layout = self.space, self.layout
        theta, tau, r, s, v, straight, bent, log_volume = space.unpack(u)
        value, by_theta = self.likelihood.evaluate(theta)
        error = theta[:, layout.weights] @ self._root.T - self.target
        by_aux, by_tau = (
            scale_prior(self.regression, theta[:, layout.scales]).slope,
            half_t(tau, space.log_sd_scale).slope,
        )
        by_theta = by_theta + np.hstack([-error @ self._root, by_aux])
        by_theta, by_free = space.funnel.pull_back(bent, u[:, : space.free_map.shape[1]], by_theta)
        by_theta = space.bend.pull_back(straight, by_theta)
        alpha = np.exp(-2 * tau[:, space.owner])
        by_r = by_theta @ space.shrunk_map - alpha * r
        log_s_by_tau = alpha * s**2
        by_tau += (
            log_s_by_tau * (1 + by_r * s * (2 * space.precision_mean * s + v)) + alpha * r**2 - 1
        ) @ self._blocks
        gradient = np.hstack(
            [
                by_theta @ space.free_map + by_free,
                (by_r * s) @ space.shrunk_root,
                by_tau * space.log_sd_spread,
            ]
        )
        return value + log_volume + self._log_prior(theta, tau, r, s), gradient

    def values(self, u: Array) -> Array:
        theta, tau, r, s, *_, log_volume = self.space.unpack(u)
        return self.likelihood.values(theta) + log_volume + self._log_prior(theta, tau, r, s)

    def _log_prior(self, theta: Array, tau: Array, r: Array, s: Array) -> Array:
        error = theta[:, self.layout.weights] @ self._root.T - self.target
        inverse_sd = np.exp(-tau[:, self.space.owner])
        return (
            self.constant
            - (error**2).sum(1) / 2
            + scale_prior(self.regression, theta[:, self.layout.scales]).value.sum(1)
            + half_t(tau, self.space.log_sd_scale).value.sum(1)
            + (np.log(s * inverse_sd) - (r * inverse_sd) ** 2 / 2).sum(1)
        )
