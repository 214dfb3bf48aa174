"""Variational inference with Bernstein flows, for any log density that is roughly standard normal.

The family is ``u = shift + linear_map @ h(z)`` with standard normal ``z``. On each coordinate,

    h'(z) = sum_k exp(phi_k) B_k(sigmoid(z)),

where ``B_k`` are the Bernstein polynomials of one degree. Integrated, ``h`` is the TM-VI flow of Kovylov
(2021), a rising Bernstein polynomial in ``sigmoid(z)``, plus two terms that give it linear tails. Equal
``phi`` make it a straight line, so degree 0 is Gaussian variational inference.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import Bounds, minimize, nnls
from scipy.special import comb, log_expit, ndtr

from semireg.util.arrays import Array

type LogDensity = Callable[[Array], tuple[Array, Array]]

TOLERANCE, ROUGH = 1e-4, 1e-3  # of the ELBO, for each coordinate
_STEPS_BY_ROUND = (10, *[25] * 10, *[100] * 10)
_RECENT_STEPS = 4
_LONGEST_SHAPE_STEP = 1.5  # in any of ``phi``, in one round
_GRID = np.linspace(-8, 8, 1025)
_MASS = np.exp(-(_GRID**2) / 2) / np.exp(-(_GRID**2) / 2).sum()
# Where a density is taken along an axis, and where it is interpolated to find its quantiles.
_ALONG, _FINELY = (3 * np.sinh(np.linspace(-2.3, 2.3, count)) for count in (97, 1025))
_MATCHED = slice(288, 737, 8)  # the points of the grid, up to 3.5, at which a flow is matched to those
_LEAST_SLOPE, _SMOOTHING = 0.1, 0.06  # of such a flow's coefficients; a search hardly moves a tiny one
_NEGLIGIBLE = -50.0  # a log density, beside its peak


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
    since neighbouring Bernstein polynomials are nearly alike. Pure scaling is left to ``linear_map``.
    """
    slopes, curves = _bernstein(_GRID, degree), _integrals(_GRID, degree)
    curves = curves - _MASS @ curves
    information = (slopes.T * _MASS) @ slopes + (curves.T * _MASS) @ curves
    total = information.sum(1)
    values, vectors = np.linalg.eigh(information - np.outer(total, total) / total.sum())
    directions = vectors[:, 1:] / np.sqrt(values[1:].clip(0) + 1e-2 / (degree + 1))
    return slopes, curves, directions - total @ directions / total.sum()


def _locate(z: Array) -> tuple[Array, Array]:
    """The grid point below each ``z``, and the share of a step beyond it. A step is straight to 1e-5."""
    position = (z - _GRID[0]) / (_GRID[1] - _GRID[0])
    left = position.astype(np.intp).clip(0, len(_GRID) - 2)
    return left, position - left


def _each_curve(table: Array, z: Array) -> Array:
    """Column ``j`` of the (grid, size) table at the points ``z[:, j]``."""
    left, share = _locate(z)
    place = left * table.shape[1] + np.arange(table.shape[1])
    return table.take(place) + np.diff(table, axis=0).take(place) * share


def _every_curve(table: Array, z: Array) -> Array:
    """All columns of the table at each point: (*z.shape, columns)."""
    left, share = _locate(z)
    result = np.diff(table, axis=0).take(left, axis=0)
    result *= share[..., None]
    result += table.take(left, axis=0)
    return result


@dataclass(frozen=True)
class Flow:
    """Shapes: ``shift`` (size,), ``linear_map`` (size, size), ``phi`` (size, degree + 1)."""

    shift: Array
    linear_map: Array
    phi: Array

    @classmethod
    def identity(cls, size: int, degree: int) -> Flow:
        return cls(np.zeros(size), np.eye(size), np.zeros((size, degree + 1)))

    def shaped(self, log_density: Callable[[Array], Array], axes: Array) -> Flow:
        """With each of these ``axes`` given the quantiles of the density along it, where the others are 0."""
        shift, phi = self.shift.copy(), self.phi.copy()
        curves, z = _tables(phi.shape[1] - 1)[1][_MATCHED], _GRID[_MATCHED]
        with np.errstate(all="ignore"):
            logs = log_density(np.kron(self.linear_map.T[axes], _ALONG[:, None])).reshape(len(axes), -1)
        logs = np.nan_to_num(logs, nan=-np.inf, posinf=-np.inf)
        logs = (logs - logs.max(1, keepdims=True)).clip(_NEGLIGIBLE)
        masses = np.exp([np.interp(_FINELY, _ALONG, own) for own in logs]) * np.gradient(_FINELY)
        weights = np.exp(-(z**2) / 8)  # the tails count for more than their mass
        design = np.vstack([curves * weights[:, None], _SMOOTHING * np.diff(np.eye(phi.shape[1]), axis=0)])
        for axis, mass in zip(axes, masses / masses.sum(1, keepdims=True), strict=True):
            mean, quantiles = mass @ _FINELY, np.interp(ndtr(z), mass.cumsum() - mass / 2, _FINELY)
            shift += mean * self.linear_map[:, axis]
            rest = (quantiles - mean - _LEAST_SLOPE * curves.sum(1)) * weights
            phi[axis] = np.log(_LEAST_SLOPE + nnls(design, np.pad(rest, (0, len(design) - len(rest))))[0])
        return Flow(shift, self.linear_map, phi)

    def _on_grid(self) -> tuple[Array, Array]:
        slopes, curves, _ = _tables(self.phi.shape[1] - 1)
        return slopes @ np.exp(self.phi.T), curves @ np.exp(self.phi.T)

    def transform(self, z: Array) -> Array:
        return self.shift + _each_curve(self._on_grid()[1], z) @ self.linear_map.T

    def log_density(self, z: Array) -> Array:
        """The log density of ``transform(z)``."""
        stretch = np.log(_each_curve(self._on_grid()[0], z)).sum(1) + np.linalg.slogdet(self.linear_map)[1]
        return -(z**2 + np.log(2 * np.pi)).sum(1) / 2 - stretch

    def independent_components(self) -> tuple[Array, Array, Array]:
        """``u`` as a mix of independent variables of variance 1: the mix, their skewness and kurtosis."""
        curves = self._on_grid()[1]
        sd = np.sqrt(_MASS @ curves**2)
        squares = (curves / sd) ** 2  # higher powers are far slower than products
        return self.linear_map * sd, _MASS @ (squares * curves) / sd, _MASS @ squares**2 - 3


def fit_flow(
    log_density: LogDensity,
    z: Array,
    degree: int,
    meanfield: bool = False,
    tolerance: float = TOLERANCE,
    step: Callable[[], object] = lambda: None,
    start: Flow | None = None,
    least_gain: float = 0.0,
) -> tuple[Flow, bool]:
    """Maximise the ELBO over the fixed draws ``z``. Also returns whether it converged.

    ``log_density`` maps (draws, size) to its values and gradients. The fit has converged when the ELBO
    that is left to gain, or that a whole round of steps has gained, is about ``tolerance`` a coordinate.
    It has also converged once a few steps in a row have gained less than ``least_gain`` in all.
    """
    size = z.shape[1]
    flow = start or Flow.identity(size, degree)
    slopes, curves = (_every_curve(table, z.T) for table in _tables(degree)[:2])
    for steps in _STEPS_BY_ROUND:
        # Each round works in the coordinates of the fit so far, where the problem is well scaled again.
        search = _Search(log_density, flow, slopes, curves, meanfield)
        flow = search.run(steps, tolerance / 4, least_gain, step)
        if search.recent_gain < least_gain:
            return flow, True
        if search.remaining < tolerance / 4 or search.gain < 5 * tolerance * size:
            # Little gain from a search that could not move at all is a failure, not a maximum.
            return flow, bool(search.remaining < 100 * tolerance or search.steps >= 5)
    return flow, False


def _logdet_and_inverse(matrix: Array, is_diagonal: bool) -> tuple[float, Array]:
    if is_diagonal:
        return np.log(np.abs(matrix.diagonal())).sum(), np.diag(1 / matrix.diagonal())
    return np.linalg.slogdet(matrix)[1], np.linalg.inv(matrix)


class _Search:
    """L-BFGS steps from ``start``. The two bases are taken at the fixed draws: (size, draws, degree + 1)."""

    def __init__(
        self, log_density: LogDensity, start: Flow, slopes: Array, curves: Array, meanfield: bool
    ) -> None:
        self.log_density, self.start, self.slopes, self.curves = log_density, start, slopes, curves
        (self.size, count, terms), self.meanfield = curves.shape, meanfield
        self.frame = start.independent_components()[0]
        self.sd = np.sqrt(_MASS @ start._on_grid()[1] ** 2)
        self.directions = _tables(terms - 1)[2]
        self.free = np.eye(self.size, dtype=bool) if meanfield else np.ones((self.size, self.size), bool)
        # Rotating the flows' axes hardly changes a near-Gaussian fit, so left free it would chase the
        # noise of the draws. The penalty fades as they outnumber the entries of the map.
        self.rotation_penalty = min(self.size**2 / count, 1.0)
        self.best = np.zeros(self.size + self.free.sum() + self.size * (terms - 1))
        self.first, self.lowest, self.remaining = np.inf, np.inf, np.inf
        self.losses: list[float] = []  # after each step

    @property
    def steps(self) -> int:
        return len(self.losses)

    @property
    def recent_gain(self) -> float:
        return self.losses[-1 - _RECENT_STEPS] - self.lowest if self.steps > _RECENT_STEPS else np.inf

    @property
    def gain(self) -> float:
        return self.first - self.lowest

    def run(self, steps: int, tolerance: float, least_gain: float, step: Callable[[], object]) -> Flow:
        def stop_when_flat(_: Array) -> None:
            step()
            self.losses.append(self.lowest)
            if self.remaining < tolerance or self.recent_gain < least_gain:
                raise StopIteration

        # The tails weigh little in the ELBO, so an unbounded step could stretch them enormously.
        reach = np.ones(len(self.best))
        reach[self.size + self.free.sum() :] = np.tile(
            _LONGEST_SHAPE_STEP / np.abs(self.directions).max(0), self.size
        )
        with np.errstate(all="ignore"):
            minimize(
                self.loss,
                self.best,
                jac=True,
                method="L-BFGS-B",
                bounds=Bounds(-reach, reach),
                callback=stop_when_flat,
                options={"maxiter": steps, "maxcor": 20, "maxls": 8, "ftol": 0.0, "gtol": 0.0},
            )
        shift, linear_map, phi = self._unpack(self.best)
        return Flow(self.start.shift + self.frame @ shift, self.frame @ linear_map / self.sd, phi)

    def _unpack(self, x: Array) -> tuple[Array, Array, Array]:
        shift, change, shape = np.split(x, [self.size, self.size + self.free.sum()])
        linear_map = np.eye(self.size)
        linear_map[self.free] += change / np.sqrt(2)
        return shift, linear_map, self.start.phi + shape.reshape(self.size, -1) @ self.directions.T

    def loss(self, x: Array) -> tuple[float, Array]:
        shift, linear_map, phi = self._unpack(x)
        weights, count = np.exp(phi) / self.sd[:, None], self.curves.shape[1]
        h = (self.curves @ weights[..., None])[..., 0].T
        stretch, rotation = (self.slopes @ weights[..., None])[..., 0], (linear_map - linear_map.T) / 2
        value, slope = self.log_density(self.start.shift + (shift + h @ linear_map.T) @ self.frame.T)
        slope, (logdet, inverse) = slope @ self.frame, _logdet_and_inverse(linear_map, self.meanfield)
        elbo = (
            value.mean()
            + np.log(stretch).sum() / count
            + logdet
            - self.rotation_penalty * (rotation**2).sum()
        )
        if not (np.isfinite(elbo) and np.isfinite(slope).all()):
            return self.lowest + 1e3, np.zeros_like(x)
        by_linear_map = slope.T @ h / count + inverse.T - 2 * self.rotation_penalty * rotation
        by_weights = (slope @ linear_map).T[:, None] @ self.curves + (1 / stretch)[:, None] @ self.slopes
        by_shape = (by_weights[:, 0] * weights / count) @ self.directions
        gradient = np.concatenate([slope.mean(0), by_linear_map[self.free] / np.sqrt(2), by_shape.ravel()])
        if self.first == np.inf:
            self.first = -elbo
        if -elbo < self.lowest:
            # In these coordinates the curvature is about 1, so this is what a Newton step would gain.
            self.lowest, self.best, self.remaining = -elbo, x.copy(), gradient @ gradient / 2 / self.size
        return -elbo, -gradient
