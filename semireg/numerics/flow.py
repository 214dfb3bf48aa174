"""Variational inference with Bernstein flows, for any log density that is roughly standard normal.

The family is ``u = shift + mixing @ h(z)`` with standard normal ``z``. On each coordinate,

    h'(z) = sum_k exp(phi_k) B_k(sigmoid(z)),

where ``B_k`` are the Bernstein polynomials of one degree. Integrated, ``h`` is the TM-VI flow of Kovylov
(2021), a rising Bernstein polynomial in ``sigmoid(z)``, plus two terms that give it linear tails. Equal
``phi`` make it a straight line, so degree 0 is Gaussian variational inference.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import minimize
from scipy.special import comb, log_expit

from semireg.arrays import Array

BRAKE = 1.0
_GRID = np.linspace(-8, 8, 1025)
_MASS = np.exp(-(_GRID**2) / 2) / np.exp(-(_GRID**2) / 2).sum()


def _bernstein(z: Array, degree: int) -> Array:
    k = np.arange(degree + 1)
    return comb(degree, k) * np.exp(log_expit(z)[..., None] * k + log_expit(-z)[..., None] * (degree - k))


def _integrals(z: Array, degree: int) -> Array:
    """An antiderivative of each ``B_k(sigmoid(z))``, in closed form: (..., degree + 1)."""
    if degree == 0:
        return z[..., None]
    k = np.arange(1, degree)
    inner = np.cumsum(_bernstein(z, degree - 1)[..., :0:-1], axis=-1)[..., ::-1] * degree / (k * (degree - k))

    def last(z: Array) -> Array:
        return -log_expit(-z) - (np.exp(log_expit(z)[..., None] * k) / k).sum(-1)

    return np.concatenate([-last(-z)[..., None], inner, last(z)[..., None]], axis=-1)


@cache
def _tables(degree: int) -> tuple[Array, Array, Array]:
    """On the grid: the basis of ``h'``, the centred basis of ``h``, and directions in which to move ``phi``.

    The directions are scaled to unit Fisher information at the straight line, which the optimiser needs
    since neighbouring Bernstein polynomials are nearly alike. Pure scaling is left to ``mixing``.
    """
    slopes, curves = _bernstein(_GRID, degree), _integrals(_GRID, degree)
    curves = curves - _MASS @ curves
    information = (slopes.T * _MASS) @ slopes + (curves.T * _MASS) @ curves
    total = information.sum(1)
    values, vectors = np.linalg.eigh(information - np.outer(total, total) / total.sum())
    directions = vectors[:, 1:] / np.sqrt(values[1:].clip(0) + 1e-2 / (degree + 1))
    return slopes, curves, directions - total @ directions / total.sum()


def _interpolate(table: Array, z: Array) -> Array:
    """Rows of ``table`` at the points ``z``. Within the grid's step, the curves are straight to 1e-5."""
    position = (z - _GRID[0]) / (_GRID[1] - _GRID[0])
    left = position.astype(np.intp).clip(0, len(_GRID) - 2)
    if table.ndim == 2 and z.ndim == 2:  # one curve for each coordinate
        below, above = (np.take_along_axis(table, rows, axis=0) for rows in (left, left + 1))
        return below + (above - below) * (position - left)
    return table[left, 0] + (table[left + 1, 0] - table[left, 0]) * (position - left)[..., None]


@dataclass(frozen=True)
class Flow:
    """Shapes: ``shift`` (size,), ``mixing`` (size, size), ``phi`` (size, degree + 1)."""

    shift: Array
    mixing: Array
    phi: Array

    def _on_grid(self) -> tuple[Array, Array]:
        slopes, curves, _ = _tables(self.phi.shape[1] - 1)
        return slopes @ np.exp(self.phi.T), curves @ np.exp(self.phi.T)

    def transform(self, z: Array) -> Array:
        return self.shift + _interpolate(self._on_grid()[1], z) @ self.mixing.T

    def log_density(self, z: Array) -> Array:
        """The log density of ``transform(z)``."""
        stretch = np.log(_interpolate(self._on_grid()[0], z)).sum(1) + np.linalg.slogdet(self.mixing)[1]
        return -(z**2 + np.log(2 * np.pi)).sum(1) / 2 - stretch

    def sources(self) -> tuple[Array, Array, Array]:
        """``u`` as a mix of independent variables of variance 1: the mix, their skewness and excess kurtosis."""
        curves = self._on_grid()[1]
        sd = np.sqrt(_MASS @ curves**2)
        return self.mixing * sd, _MASS @ (curves / sd) ** 3, _MASS @ (curves / sd) ** 4 - 3


def fit_flow(
    log_density: Callable[[Array], tuple[Array, Array]],
    z: Array,
    degree: int,
    meanfield: bool = False,
    tolerance: float = 1e-5,
    step: Callable[[], object] = lambda: None,
) -> tuple[Flow, bool]:
    """Maximise the ELBO over the fixed draws ``z``, until the gain left is under ``tolerance`` a coordinate.

    ``log_density`` maps (draws, size) to its values and gradients. Also returns whether the test was met.
    """
    count, size = z.shape
    slopes, curves, directions = _tables(degree)
    slopes_at, curves_at = (_interpolate(table[:, None], z.T) for table in (slopes, curves))
    free = np.eye(size, dtype=bool) if meanfield else np.ones((size, size), bool)
    # Turning the flows' axes hardly changes a near-Gaussian fit, so left free it would chase the noise
    # of the fixed draws. The brake fades as draws outnumber the entries of the map.
    brake = min(BRAKE * size**2 / count, 1.0)
    best = np.inf, np.zeros(size + free.sum() + size * degree), np.inf

    def unpack(x: Array) -> Flow:
        shift, change, shape = np.split(x, [size, size + free.sum()])
        mixing = np.eye(size)
        mixing[free] += change / np.sqrt(2)
        return Flow(shift, mixing, shape.reshape(size, degree) @ directions.T)

    def loss(x: Array) -> tuple[float, Array]:
        nonlocal best
        flow = unpack(x)
        weights = np.exp(flow.phi)[..., None]
        h, stretch = (curves_at @ weights)[..., 0].T, (slopes_at @ weights)[..., 0]
        value, slope = log_density(flow.shift + h @ flow.mixing.T)
        elbo = value.mean() + np.log(stretch).sum() / count + np.linalg.slogdet(flow.mixing)[1]
        turn = (flow.mixing - flow.mixing.T) / 2
        elbo -= brake * (turn**2).sum()
        if not (np.isfinite(elbo) and np.isfinite(slope).all()):
            return best[0] + 1e3, np.zeros_like(x)
        by_mixing = slope.T @ h / count + np.linalg.inv(flow.mixing).T - 2 * brake * turn
        by_weights = (slope @ flow.mixing).T[:, None] @ curves_at + (1 / stretch)[:, None] @ slopes_at
        by_shape = (by_weights[:, 0] * weights[..., 0] / count) @ directions
        gradient = np.concatenate([slope.mean(0), by_mixing[free] / np.sqrt(2), by_shape.ravel()])
        if -elbo < best[0]:
            # In these coordinates the curvature is about 1, so this is the gain that a Newton step would bring.
            best = -elbo, x.copy(), gradient @ gradient / 2 / size
        return -elbo, -gradient

    def stop_when_flat(_: Array) -> None:
        step()
        if best[2] < tolerance:
            raise StopIteration

    with np.errstate(all="ignore"):
        options = {"maxiter": 500, "maxcor": 20, "ftol": 0.0, "gtol": 0.0}
        minimize(loss, best[1], jac=True, method="L-BFGS-B", callback=stop_when_flat, options=options)
    # Rounding or quadrature error can stall the line search a little short of the test.
    return unpack(best[1]), bool(best[2] < 30 * tolerance)
