"""A Gaussian mixed model's first values, from least squares and a one-way analysis of variance."""

import numpy as np

from semireg.inference import newton
from semireg.inference.regression import Regression
from semireg.util.arrays import Array

_ROWS_A_COLUMN = 20  # with fewer, least squares leaves too little in the residuals
_LEAST_WITHIN = 1e-6  # as a share of the outcome's variance


def gaussian_start(regression: Regression, origin: Array) -> Array:
    """``origin``, with better weights, residual SD and SD of the largest grouping's intercepts if it has any.

    Newton's method nears a small SD slowly, in steps that each pass over all rows.
    """
    grouping, layout, design = regression.groupings[0], regression.layout, regression.design
    weights, codes, rows = regression.response.weights, grouping.codes, regression.response.count
    is_plain = layout.n_linear == layout.n_weights and (grouping.values[:, 0] == 1).all()
    if not is_plain or len(design) < max(_ROWS_A_COLUMN * layout.n_weights, 2 * grouping.count):
        return origin
    outcome, weighted = regression.response.value - regression.offset, design.T * weights
    coefficients = newton.solve(weighted @ design, weighted @ outcome)
    residuals, sizes = outcome - design @ coefficients, np.bincount(codes, weights)
    means = np.bincount(codes, weights * residuals) / sizes
    within = weights @ (residuals - means[codes]) ** 2 / (rows - len(sizes))
    if not within > _LEAST_WITHIN * regression.effect_scale**2:
        return origin
    noise = within * len(sizes) / rows  # the variance of a group's mean
    # The estimate may be negative. Starting far below its standard error, the search would hardly move.
    between = max(sizes @ means**2 / rows - noise, noise / np.sqrt(len(sizes)))
    start = origin.copy()
    start[layout.weights] = coefficients
    start[[layout.aux.start, layout.covariance.start]] = np.log([within, between]) / 2
    return start
