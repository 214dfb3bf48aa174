"""Linear algebra on many tiny matrices, whose two axes come first.

NumPy's batched routines take longer to set up each matrix than to solve it. These loop over the entries.
"""

import numpy as np

from semireg.util.arrays import Array


def times(left: Array, right: Array) -> Array:
    return np.einsum("ij...,jk...->ik...", left, right)


def apply(matrix: Array, vector: Array) -> Array:
    return np.einsum("ij...,j...->i...", matrix, vector)


def transposed(matrix: Array) -> Array:
    return matrix.swapaxes(0, 1)


def square(root: Array) -> Array:
    """``root @ root.T``"""
    return times(root, transposed(root))


def diagonal(matrix: Array) -> Array:
    """A view, which may be written to."""
    return np.einsum("ii...->i...", matrix)


def identity_like(matrix: Array) -> Array:
    return np.eye(len(matrix)).reshape(*matrix.shape[:2], *[1] * (matrix.ndim - 2))


def cholesky(matrix: Array, least_pivot: float = 0.0) -> Array:
    """The lower factor. Raising smaller pivots to ``least_pivot`` mends a matrix that is not definite."""
    lower = np.zeros_like(matrix)
    for j in range(len(matrix)):
        column = matrix[j:, j] - apply(lower[j:, :j], lower[j, :j]) if j else matrix[:, 0]
        lower[j, j] = np.sqrt(np.maximum(column[0], least_pivot))
        lower[j + 1 :, j] = column[1:] / lower[j, j]
    return lower


def inverse_root(matrix: Array, least_pivot: float = 0.0) -> Array:
    """The upper triangular ``root`` with ``root @ root.T`` the inverse."""
    lower, root = cholesky(matrix, least_pivot), np.zeros_like(matrix)
    for j in range(len(matrix)):
        root[j, j] = 1 / lower[j, j]
        if j:
            root[:j, j] = -apply(root[:j, :j], lower[j, :j]) * root[j, j]
    return root


def posterior_root(data_precision: Array, factor: Array) -> Array:
    """A root of the spherical effects' covariance, given what the data say about the effects themselves."""
    precision = times(transposed(factor), times(data_precision, factor))
    return inverse_root(precision + identity_like(precision), least_pivot=1.0)


def solve(root: Array, vector: Array) -> Array:
    """``root @ root.T @ vector``"""
    return apply(root, apply(transposed(root), vector))


def log_determinant(triangular: Array) -> Array:
    return np.log(diagonal(triangular)).sum(0)
