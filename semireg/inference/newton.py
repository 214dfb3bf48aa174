"""Newton's method for a log density."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from semireg.inference.likelihood import QuadraticApproximation
from semireg.util.arrays import Array

TOLERANCE = 1e-13  # of the squared distance to the mode, in standard errors


def solve(matrix: Array, right: Array) -> Array:
    """Solve with a matrix that should be positive definite; where it is not, with its nearest such."""
    try:
        return cho_solve(cho_factor(matrix, check_finite=False), right, check_finite=False)
    except LinAlgError:
        scale = np.sqrt(np.abs(matrix.diagonal()) + 1e-300)
        values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
        vectors /= scale[:, None]
        return vectors / np.maximum(np.abs(values), 1e-14) @ (vectors.T @ right)


def inverse(matrix: Array) -> Array:
    return solve(matrix, np.eye(len(matrix)))


def direction(at: QuadraticApproximation, width: int) -> Array:
    """The Newton step. Parameters after ``width`` are logs of scales, and move at most 2 at a time."""
    step = solve(at.information, at.gradient)
    if np.abs(step[width:]).max(initial=0) > 0.5:
        # This far out, the coupling of weights and scales misleads more than it helps.
        step[:width] = solve(at.information[:width, :width], at.gradient[:width])
        step[width:] = solve(at.information[width:, width:], at.gradient[width:])
        step[width:] *= 2 / np.abs(step[width:]).max(initial=2)
    return step


def maximise(
    expand: Callable[[Array], QuadraticApproximation], point: Array, width: int, tolerance: float = TOLERANCE
) -> tuple[Array, QuadraticApproximation, bool]:
    """Return the mode, the expansion there, and whether it was reached."""
    here, previous = expand(point), np.inf
    for _ in range(200):
        step = direction(here, width)
        distance = float(step @ here.gradient)
        # Rounding or quadrature error can set a floor above the tolerance.
        if distance < tolerance or (distance < 1e-7 and distance > 0.9 * previous):
            return point, here, True
        previous = distance
        for _ in range(40):
            with np.errstate(all="ignore"):
                there = expand(point + step)
                flatter = abs(step @ there.gradient) < 0.9 * step @ here.gradient
            usable = np.isfinite(there.value) and np.isfinite(there.information).all()
            if usable and (there.value > here.value or (flatter and there.value > here.value - 0.1)):
                break
            step /= 2
        else:
            return point, here, bool(distance < 1e-4)
        point, here = point + step, there
    return point, here, False
