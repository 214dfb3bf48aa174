"""Find linear coefficients whose likelihood has no maximum."""

from dataclasses import replace

import numpy as np

from semireg.inference import newton
from semireg.inference.laplace import Laplace, approximate
from semireg.inference.regression import Block
from semireg.util.arrays import Array


def runaway_direction(laplace: Laplace) -> Array | None:
    """A direction of the linear weights along which the likelihood rises for ever, if there is one."""
    regression = laplace.regression
    size = len(regression.centre)
    if size == 0 or regression.family.least_squares:
        return None
    linear = slice(size)
    # Along such a direction the data say little beside the prior, or nothing; most fits end here.
    covariance = laplace.covariance[linear, linear]
    prior_share = np.trace(covariance @ (laplace.precision - laplace.fit.information)[linear, linear])
    if prior_share < 0.02 and covariance.diagonal().max() < 100 and laplace.converged:
        return None
    flat = replace(
        regression,
        design=regression.design[:, linear],
        blocks=(Block("linear", size, np.inf),),
        mixing=np.eye(size),
        group=None,
    )
    found = approximate(flat)
    # At a true maximum Newton's steps vanish. Towards infinity each still moves some rows by about 1.
    step = newton.solve(found.precision[linear, linear], found.fit.gradient[linear])
    return step if np.abs(found.likelihood.design @ step).max() > 0.01 else None
