"""Calibrate the members' mean to a last layer that was fitted on single, noisier readings."""

import numpy as np
from scipy.optimize import least_squares

from semireg.families.base import Family
from semireg.inference.laplace import approximate
from semireg.inference.regression import Block, Regression
from semireg.util.arrays import Array

LARGEST_NOISE = 0.2  # as a share of a column's variance; it bounds the gain at 1.25
_NO_VARIANCE = 1e-10


def calibration_of_mean(
    regression: Regression, block: Block, columns: Array, members: Array, kept: int
) -> tuple[Array, Array]:
    """The matrix and shift that undo both attenuation and the link's flattening, for ``kept`` members' mean.

    ``regression`` lacks the image. Shapes: ``columns``, the centred held-out readings, is (rows, outputs),
    and ``members`` is (members, some rows, outputs).
    """
    if regression.family.multi_predictor:  # no one effect is flattened, so only attenuation is undone
        return gain(columns, members, kept), np.zeros(columns.shape[1])
    mode = approximate(regression.extend(columns, 0.0, (block,)), bayesian=True).mode
    others, weights, aux = np.split(mode, [regression.width, regression.width + block.size])
    matrix, effect = gain(columns, members, kept), columns @ weights
    # What the gain adds to the effect's variance is the noise that averaging removes.
    sd = np.sqrt(max(effect @ (columns @ matrix @ weights - effect) / len(effect), 0))
    rest = regression.offset + regression.design @ others
    factor, shift = undo_flattening(regression.family, rest, effect, aux, sd)
    return factor * matrix, shift * np.linalg.pinv(weights[None])[:, 0]


def gain(columns: Array, members: Array, kept: int) -> Array:
    """The inverse of the reliability of a single reading, beside the mean of ``kept`` members.

    A single reading's noise attenuates the weights. The mean has less of it, so without this factor
    predictions for new rows would lie too close to the average.
    """
    noise = (1 - 1 / kept) * _between_members(members)
    noise = _cap(noise / LARGEST_NOISE, columns) @ noise
    whitening = _whitening(columns)
    return np.linalg.inv(np.eye(len(noise)) - whitening @ whitening.T @ noise)


def undo_flattening(family: Family, rest: Array, effect: Array, aux: Array, sd: float) -> tuple[float, float]:
    """The factor and shift of ``effect`` that undo what noise of this SD does to a curved link.

    Averaged over that noise, the mean at ``rest + factor * effect + shift`` is the one fitted at
    ``rest + effect``. A logit is flattened, a log link is raised, and an identity link is unchanged.
    """
    rest, effect, aux = rest[:, None], effect[:, None], aux[:, None]
    fitted = family.mean(rest + effect, aux)

    def misfit(change: Array) -> Array:
        eta = rest + (1 + change[0]) * effect + change[1] * sd
        return (family.mean(eta, aux, np.array([sd])) - fitted).ravel() / (np.ptp(fitted) or 1)

    change = least_squares(misfit, np.zeros(2)).x
    return 1 + change[0], change[1] * sd


def _between_members(members: Array) -> Array:
    """The covariance of the outputs among members that read the same row."""
    spread = members - members.mean(0)
    spread = (spread - spread.mean(1, keepdims=True)).reshape(-1, members.shape[2])
    return spread.T @ spread / ((len(members) - 1) * members.shape[1])


def _whitening(values: Array) -> Array:
    variances, axes = np.linalg.eigh(values.T @ values / len(values))
    return axes[:, variances > _NO_VARIANCE] / np.sqrt(variances[variances > _NO_VARIANCE])


def _cap(covariance: Array, values: Array) -> Array:
    """The left factor that cuts ``covariance`` down to that of ``values`` wherever it is larger."""
    whitening = _whitening(values)
    ratios, directions = np.linalg.eigh(whitening.T @ covariance @ whitening)
    return np.linalg.pinv(whitening.T) @ (directions / ratios.clip(1)) @ directions.T @ whitening.T
