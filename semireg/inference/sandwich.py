"""Cluster-robust uncertainty, as a linear stretch of any posterior about its mean."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri, stdtrit

from semireg.inference.laplace import Laplace
from semireg.inference.likelihood import Likelihood, RowLikelihood
from semireg.inference.merging import likelihood_of
from semireg.inference.sampling import covariance_root, matrix_power
from semireg.util.arrays import Array

_HIGH_LEVERAGE = 0.45  # a cluster's share in the information about some direction
_UPPER_LIMIT = 0.975  # the quantile at which a posterior is widened to match the t distribution


def cluster_stretch(laplace: Laplace, clusters: Array, bayesian: bool) -> Array:
    """The matrix that turns the model's covariance into the sandwich covariance.

    ``clusters`` has a code for each row, and does not split a random intercept's group.
    """
    regression = laplace.regression
    likelihood = likelihood_of(regression, merge=False)
    if regression.group is not None:
        clusters = clusters[np.unique(regression.group, return_index=True)[1]]
    count, rows, identity = clusters.max() + 1, regression.response.count, np.eye(len(laplace.mode))
    root = covariance_root(laplace.covariance)  # in these coordinates the model's covariance is the identity
    scores = likelihood.unit_scores(laplace.mode) @ root
    scores -= scores.mean(0)
    totals = csr_array((np.ones(len(clusters)), (clusters, np.arange(len(clusters))))) @ scores
    correction = count / (count - 1) * (rows - 1) / max(rows - laplace.gamma.sum(), 1)
    information = root.T @ laplace.fit.information @ root
    meat = correction * totals.T @ totals + (identity - information)
    meat += _hidden_by_leverage(laplace, likelihood, clusters, root)
    if bayesian:
        # Where events are scarce the scores are near zero, which is no sign of certainty.
        values, vectors = np.linalg.eigh(information - scores.T @ scores)
        meat += vectors * values.clip(0) @ vectors.T
        meat *= (stdtrit(count - 1, _UPPER_LIMIT) / ndtri(_UPPER_LIMIT)) ** 2
    return root @ matrix_power(meat, 0.5) @ np.linalg.inv(root)


def _hidden_by_leverage(laplace: Laplace, likelihood: Likelihood, clusters: Array, root: Array) -> Array:
    """A cluster that alone determines some direction has no score there. Restore the model's variance."""
    regression, layout = laplace.regression, laplace.layout
    rows = likelihood_of(replace(regression, group=None), merge=False)
    assert isinstance(rows, RowLikelihood)
    leverage = rows.leverages(laplace.mode[: rows.layout.size], root[layout.weights])
    leverage = np.bincount(clusters if regression.group is None else clusters[regression.group], leverage)
    hidden = np.zeros_like(root)
    for cluster in np.argsort(-leverage)[: min(np.count_nonzero(leverage > _HIGH_LEVERAGE), 2 * len(root))]:
        units = np.flatnonzero(clusters == cluster)
        own = likelihood.take(units, np.ones(len(units))).expand_weights(laplace.mode).information
        values, vectors = np.linalg.eigh(root[layout.weights].T @ own @ root[layout.weights])
        hidden += vectors * np.where(values > _HIGH_LEVERAGE, values**2, 0) @ vectors.T
    return hidden
