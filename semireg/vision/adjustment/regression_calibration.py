"""Correct for the part of an image's effect that the networks fail to read.

Where a trait in the image goes with a covariate, whatever the nets miss of that trait is credited to
the covariate. This is measurement error in a confounder, and regression calibration is its usual
remedy: replace each measured column by its expectation given the covariates too.
The members are the repeated measurements that size the error.
"""

import numpy as np
from scipy.optimize import least_squares

from semireg.families.base import Family
from semireg.util.arrays import Array

# Members share most of their rows, so they differ from each other less than from the truth. A jackknife
# over five folds gives a factor of 3.2, their random starts give 1, and simulated traits gave 2 to 4.
ERROR_PER_DISAGREEMENT = 2.5
# At most this share of a covariate's unpredicted variance is put down to the nets' error. At 1 the
# columns would be collinear with it.
LARGEST_SHARE = 0.5
LARGEST_NOISE = 0.2  # as a share of a column's variance; it bounds the gain at 1.25


def calibration(columns: Array, covariates: Array, members: Array) -> tuple[Array, Array]:
    """The covariates' residuals given the columns, and the slopes of the columns' errors on those.

    ``columns + residuals @ slopes`` are the calibrated columns. Shapes: ``columns`` is (rows, outputs)
    and ``covariates`` (rows, covariates), both centred; ``members`` is (members, some rows, outputs).
    """
    prediction = np.linalg.lstsq(columns, covariates, rcond=1e-6)[0]
    residuals = covariates - columns @ prediction
    error = ERROR_PER_DISAGREEMENT * _disagreement(members)
    # A column cannot hold more error than it has variance. With useless images, members differ by more.
    error = _limit(error, columns) @ error
    # Slopes on the residuals, shrunk where they would take more than the largest share.
    shared = prediction.T @ error
    whitening = _whitening(residuals)
    return residuals, whitening @ whitening.T @ _limit(
        shared @ prediction / LARGEST_SHARE, residuals
    ) @ shared


def gain(columns: Array, members: Array, kept: int) -> Array:
    """The matrix that fits the mean of ``kept`` members to weights that were fitted on single readings.

    A single reading's noise attenuates the weights. The mean has less of it, so without this factor
    predictions for new rows would be too timid.
    """
    noise = (1 - 1 / kept) * _disagreement(members)
    noise = _limit(noise / LARGEST_NOISE, columns) @ noise
    whitening = _whitening(columns)
    return np.linalg.inv(np.eye(len(noise)) - whitening @ whitening.T @ noise)


def unflattened(family: Family, rest: Array, effect: Array, aux: Array, sd: float) -> tuple[float, float]:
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


def _disagreement(members: Array) -> Array:
    spread = members - members.mean(0)
    spread = (spread - spread.mean(1, keepdims=True)).reshape(-1, members.shape[2])
    return spread.T @ spread / ((len(members) - 1) * members.shape[1])


def _whitening(values: Array) -> Array:
    variances, axes = np.linalg.eigh(values.T @ values / len(values))
    return axes[:, variances > 1e-10] / np.sqrt(variances[variances > 1e-10])


def _limit(covariance: Array, values: Array) -> Array:
    """The left factor that cuts ``covariance`` down to that of ``values`` wherever it is larger."""
    whitening = _whitening(values)
    ratios, directions = np.linalg.eigh(whitening.T @ covariance @ whitening)
    return np.linalg.pinv(whitening.T) @ (directions / ratios.clip(1)) @ directions.T @ whitening.T
