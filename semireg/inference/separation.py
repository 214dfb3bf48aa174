"""Find linear coefficients whose likelihood has no maximum."""

from dataclasses import replace

import numpy as np

from semireg.inference import newton
from semireg.inference.laplace import Laplace, approximate
from semireg.util.arrays import Array

_SMALL_PRIOR_SHARE = 0.02  # of the precision, in any direction
_LARGE_VARIANCE = 100.0
_STILL_MOVING = 0.01  # on the link scale


def runaway_direction(laplace: Laplace) -> Array | None:
    """A direction of the linear weights along which the likelihood rises for ever, if there is one."""
    regression = laplace.regression
    size = regression.layout.n_linear
    if size == 0 or regression.family.least_squares or size >= len(regression.response):
        return None
    linear = regression.layout.linear
    # Along such a direction the data say little beside the prior, or nothing; most fits end here.
    covariance: Array = laplace.covariance[linear, linear]
    prior_precision: Array = laplace.precision - laplace.fit.information
    shares: Array = covariance @ prior_precision[linear, linear]
    prior_share = np.sqrt(abs(np.vdot(shares, shares.T)))  # at least the largest eigenvalue
    if (
        prior_share < _SMALL_PRIOR_SHARE
        and covariance.diagonal().max() < _LARGE_VARIANCE
        and laplace.converged
    ):
        return None
    blocks = zip(regression.blocks, regression.spans, strict=True)
    flat = replace(
        regression,
        design=regression.design[:, linear],
        blocks=tuple(
            replace(block, scale=np.inf, learnt=False) for block, span in blocks if span.stop <= size
        ),
        prior_map=np.eye(size),
        groupings=(),
    )
    found = approximate(flat)
    # At a true maximum Newton's steps vanish. Towards infinity each still moves some rows by about 1.
    step = newton.solve(found.precision[linear, linear], found.fit.gradient[linear])
    return step if np.abs(found.likelihood.design @ step).max() > _STILL_MOVING else None
