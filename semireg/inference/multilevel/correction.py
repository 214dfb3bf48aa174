"""A quadratic that is added to an approximate log-likelihood, to take out most of its error."""

from typing import NamedTuple

import numpy as np

from semireg.inference.likelihood import QuadraticApproximation
from semireg.util.arrays import Array


class Correction(NamedTuple):
    """In natural coordinates, each of which is held between its ``lowest`` and ``highest`` shift."""

    fit: QuadraticApproximation
    lowest: Array
    highest: Array

    def at(self, shifts: Array) -> tuple[Array, Array]:
        """Its values and gradients."""
        held = shifts.clip(self.lowest, self.highest)
        slope = held @ self.fit.information
        value = self.fit.value + ((self.fit.gradient - slope / 2) * held).sum(1)
        return value, (self.fit.gradient - slope) * (held == shifts)


def regressed(shifts: Array, errors: Array, curved: slice) -> tuple[Correction, float]:
    """The least squares fit to these draws' ``errors``, and the root mean square of its held-out residuals.

    It is quadratic in the ``curved`` coordinates, and linear in the others.
    """
    size = shifts.shape[1]
    rows, columns = np.arange(size)[curved][np.array(np.triu_indices(len(range(size)[curved])))]
    design = np.column_stack([np.ones(len(shifts)), shifts, shifts[:, rows] * shifts[:, columns]])
    lengths = np.linalg.norm(design, axis=0)
    inverse = np.linalg.pinv(design / lengths) / lengths[:, None]
    coefficients, leverages = inverse @ errors, np.einsum("ij,ji->i", design, inverse)
    half = np.zeros((size, size))
    half[rows, columns] = -coefficients[1 + size :]
    fit = QuadraticApproximation(coefficients[0], coefficients[1 : 1 + size], half + half.T)
    held_out = (errors - design @ coefficients) / (1 - leverages)
    return Correction(fit, shifts.min(0), shifts.max(0)), float(np.sqrt(np.mean(held_out**2)))
