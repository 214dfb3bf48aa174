"""Newton's method for a log density."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from semireg.inference.likelihood import QuadraticApproximation
from semireg.util.arrays import Array, Rows

TOLERANCE = 1e-13  # of the squared distance to the mode, in standard errors
# Rounding or quadrature error can stall the search above the tolerance. It has still converged below the
# first of these distances if steps no longer shrink, and below the second if no step gains anything.
_STALLED, _STUCK = 1e-7, 1e-4
_MOST_STEPS, _MOST_HALVINGS = 200, 40
_LARGE = 100  # rows of a matrix, past which inverting its factor is far quicker than solving
_FAR, _LONGEST = 0.5, 2.0  # steps in a log scale
_LEAST_RATIO = 0.05  # to which one step may shrink a variance
_PROGRESS = 0.9  # a distance or slope must fall to this share of itself
_VALUE_ERROR = 0.1  # how far quadrature error may lower the value in a step that flattens the slope


class Maximum(NamedTuple):
    point: Array
    expansion: QuadraticApproximation
    converged: bool


def solve(matrix: Array, right: Array) -> Array:
    """Solve with a matrix that should be positive definite; where it is not, with its nearest such."""
    if not right.size:
        return np.zeros(right.shape)
    _, solution, failed = lapack.dposv(matrix, right)  # cho_solve's checks take longer than a small solve
    if not failed:
        return solution
    scale = np.sqrt(np.abs(matrix.diagonal()) + 1e-300)
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    vectors /= scale[:, None]
    return vectors / np.maximum(np.abs(values), 1e-14) @ (vectors.T @ right)


def inverse(matrix: Array) -> Array:
    if len(matrix) > _LARGE:
        factor, failed = lapack.dpotrf(matrix, lower=True)
        if not failed:
            lower = lapack.dpotri(factor, lower=True)[0]
            return lower + np.tril(lower, -1).T
    return solve(matrix, np.eye(len(matrix)))


def direction(at: QuadraticApproximation, width: int) -> Array:
    """The Newton step. Parameters after ``width`` are logs of scales, and their step is limited."""
    step = solve(at.information, at.gradient)
    if np.abs(step[width:]).max(initial=0) > _FAR:
        # This far out, the coupling of weights and scales misleads more than it helps.
        step[:width] = solve(at.information[:width, :width], at.gradient[:width])
        step[width:] = solve(at.information[width:, width:], at.gradient[width:])
        step[width:] *= _LONGEST / np.abs(step[width:]).max(initial=_LONGEST)
    return step


def _towards_zero(steps: Array) -> Array:
    """A falling log SD's step, as Newton's in the variance. In the log, none would go beyond a half."""
    lengthened = np.log((1 + 2 * steps).clip(_LEAST_RATIO)) / 2
    return np.where(steps < 0, np.minimum(steps, lengthened), steps)


def maximise(
    expand: Callable[[Array], QuadraticApproximation],
    point: Array,
    width: int,
    tolerance: float = TOLERANCE,
    log_sds: Rows = slice(0),
) -> Maximum:
    """``log_sds`` places the logs of SDs whose maximum may be near zero."""
    here, previous = expand(point), np.inf
    for _ in range(_MOST_STEPS):
        step = direction(here, width)
        distance = float(step @ here.gradient)
        if distance < tolerance or (distance < _STALLED and distance > _PROGRESS * previous):
            return Maximum(point, here, True)
        previous, step[log_sds] = distance, _towards_zero(step[log_sds])
        for _ in range(_MOST_HALVINGS):
            with np.errstate(all="ignore"):
                there = expand(point + step)
                flatter = abs(step @ there.gradient) < _PROGRESS * step @ here.gradient
            usable = np.isfinite(there.value) and np.isfinite(there.information).all()
            if usable and (there.value > here.value or (flatter and there.value > here.value - _VALUE_ERROR)):
                break
            step /= 2
        else:
            return Maximum(point, here, bool(distance < _STUCK))
        point, here = point + step, there
    return Maximum(point, here, False)
