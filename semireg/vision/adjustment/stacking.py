"""Weigh the held-out readings of several readers, (rows, readers), into one: Breiman's (1996) stacking.

The weights have half-normal priors of scale 1. On noise, held-out readings tend to run against their target,
and a negative weight would make that a fit.
"""

import numpy as np
from scipy.optimize import nnls

from semireg.inference.laplace import approximate
from semireg.inference.regression import Block, Regression
from semireg.util.arrays import Array
from semireg.vision.training.objective import Task


def weights_of(first: Array, second: Array, task: Task, regression: Regression) -> Array:
    """Shape (2, outputs), for two readers' (rows, outputs). ``regression`` lacks the image."""
    pairs = np.stack([first, second], axis=2)
    mode = approximate(regression, bayesian=True).mode if regression.family.multi_predictor else np.empty(0)
    weights = [for_outcome(pairs[:, k], regression.one_predictor(k, mode)) for k in range(task.scores)]
    weights += [for_covariate(pairs[:, j], x) for j, x in enumerate(task.targets.T, task.scores)]
    return np.transpose(weights)


def for_outcome(scores: Array, regression: Regression) -> Array:
    """The mode under the model's own likelihood. Least squares would favour the reader fitted by it."""
    scores, unit = scores - scores.mean(0), regression.effect_scale
    weights, used = np.zeros(scores.shape[1]), np.ones(scores.shape[1], bool)
    while used.any():
        extended = regression.extend(scores[:, used], 0.0, (Block("readers", int(used.sum()), unit),))
        weights[used] = approximate(extended, bayesian=True).mode[regression.width : extended.width] / unit
        if weights.min() >= 0:
            break
        worst = weights.argmin()
        weights[worst], used[worst] = 0, False
    return weights


def for_covariate(predictions: Array, covariate: Array) -> Array:
    """The mode under least squares, for a covariate with mean 0 and SD 1."""
    prior = np.eye(predictions.shape[1])
    design = np.vstack([predictions - predictions.mean(0), prior])
    return nnls(design, np.append(covariate, np.zeros(len(prior))))[0]
