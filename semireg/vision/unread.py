"""Correct for the part of an image's effect that the networks fail to read.

Where a trait in the image goes with a covariate, whatever the nets miss of that trait is credited to
the covariate. This is measurement error in a confounder, and regression calibration is its usual
remedy: replace each measured column by its expectation given the covariates too.
The members are the repeated measurements that size the error.
"""

import numpy as np

from semireg.arrays import Array

# Members share most of their rows, so they differ from each other less than from the truth. A jackknife
# over five folds gives a factor of 3.2; simulated traits gave 2 to 4.
ERROR_PER_DISAGREEMENT = 3.0
# At most this share of a covariate's unpredicted variance is put down to the nets' error. At 1 the
# columns would be collinear with it.
LARGEST_SHARE = 0.5


def calibration(columns: Array, covariates: Array, members: Array) -> tuple[Array, Array]:
    """The covariates' residuals given the columns, and the slopes of the columns' errors on those.

    ``columns + residuals @ slopes`` are the calibrated columns. Shapes: ``columns`` is (rows, outputs)
    and ``covariates`` (rows, covariates), both centred; ``members`` is (members, some rows, outputs).
    """
    prediction = np.linalg.lstsq(columns, covariates, rcond=1e-6)[0]
    residuals = covariates - columns @ prediction
    spread = members - members.mean(0)
    spread = (spread - spread.mean(1, keepdims=True)).reshape(-1, columns.shape[1])
    error = ERROR_PER_DISAGREEMENT * spread.T @ spread / ((len(members) - 1) * members.shape[1])

    variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    whitening = axes[:, variances > 1e-8] / np.sqrt(variances[variances > 1e-8])
    white = prediction @ whitening
    shares, directions = np.linalg.eigh(white.T @ error @ white)
    limit = directions * (LARGEST_SHARE / shares.clip(LARGEST_SHARE)) @ directions.T
    return residuals, whitening @ limit @ white.T @ error
