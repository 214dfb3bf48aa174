"""Cluster-robust uncertainty, as a linear stretch of any posterior about its mean.

The covariance is the CR3 jackknife (MacKinnon, Nielsen and Webb 2023), with one Newton step for each cluster
left out (Mancl and DeRouen 2001). All is computed in coordinates where the model's covariance is the
identity. There, leaving out a cluster with score ``u`` and information ``H`` moves the fit by
``(I - H)^-1 u``.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from semireg.families import Family
from semireg.families.response import Response
from semireg.inference import newton
from semireg.inference.design_effect import WorkingIntercept
from semireg.inference.laplace import Laplace
from semireg.inference.likelihood import Likelihood
from semireg.inference.merging import likelihood_of
from semireg.inference.posterior import Posterior
from semireg.inference.sampling import covariance_root, matrix_power
from semireg.inference.small_sample import MANY_DF, with_degrees
from semireg.util.arrays import Array

_HIGH_LEVERAGE = 0.3  # below this, ``(I - H)^-1`` is summed as a series, for all clusters at once
_SERIES_ERROR = 1e-4
_ALONE = 0.01  # a cluster alone informs a direction if all the others add less than this share
_SCARCE = 0.05  # a variance on the link scale. That of a log rate is 1 / events.
# The jackknife errs on the wide side just where few clusters count, so t on their plain number covers 97%
# and more. Twice that number brings it near 95%.
_DF_A_CLUSTER = 2


def robust(
    posterior: Posterior,
    laplace: Laplace,
    clusters: Array | None,
    contrasts: Array,
    dispersion: float = 1.0,
    copies: Array | None = None,
) -> Posterior:
    """The posterior with the jackknife's covariance, and with t intervals for the ``contrasts`` of weights.

    ``clusters`` has a code for each row, and does not split a group of the largest grouping. With None, each
    independent unit is a cluster: a row, or such a group. ``dispersion`` is that of overdispersed counts.
    With ``copies``, each unit is that many independent ones, and the covariance is the plain sandwich.
    """
    regression, width = laplace.regression, laplace.regression.width
    likelihood, root = likelihood_of(regression, merge=False), _root(laplace)
    by_row = regression.group if clusters is None else clusters
    if clusters is not None and regression.group is not None:
        clusters = clusters[np.unique(regression.group, return_index=True)[1]]
        likelihood = likelihood.clustered(clusters)
    scores, shared = likelihood.unit_scores(laplace.mode) @ root, likelihood.shared
    counts = np.ones(len(scores)) if copies is None else copies
    scores -= np.outer(counts, np.ones(len(scores)) @ scores / counts.sum())
    values, weights, units = likelihood.information_terms(laplace.mode)
    count = likelihood.size if clusters is None else clusters.max() + 1
    owner = units if clusters is None else clusters[units]
    information = _Information(values @ root[:width, :width], weights, owner, count)
    moves = scores if clusters is None else _sums(clusters, count, np.ones(len(scores))) @ scores
    if copies is None:
        restored = information.leave_out(moves[:, :width])
        if restored.any() and clusters is not None and regression.group is None:
            restored = _as_others_vary(laplace, clusters, information, restored)
        meat = (count - 1) / count * (moves.T @ moves)
        meat[:width, :width] += restored
    else:
        meat, count = (moves.T / copies) @ moves, int(copies.sum())
    meat[:width, :width] += np.eye(width) - information.total  # the prior's part
    meat += root[laplace.layout.normal].T @ root[laplace.layout.normal]
    meat += root[shared].T @ laplace.precision[shared, shared] @ root[shared]

    # A penalty that was stiffened by its design effect leaves as much more room for smoothing bias.
    stiffened = [(b.design_effect - 1) / sd**2 for b, sd in zip(regression.blocks, laplace.sds, strict=True)]
    if any(stiffened):
        added = np.repeat(stiffened, [block.size for block in regression.blocks])
        meat[:width, :width] += (root[:width, :width].T * added) @ root[:width, :width]
    if not posterior.is_frequentist:
        meat[:width, :width] += _unseen_spread(laplace, likelihood, root[:width, :width], information, units)
    # Scales that are held fixed lie outside ``root``, and the stretch leaves them alone.
    change = matrix_power(meat, 0.5) - np.eye(len(meat))
    stretch = np.eye(len(root)) + root @ change @ root.T @ laplace.precision * laplace.free
    eventful = eventful_clusters(regression.family, regression.response, by_row, copies)
    most = max(min(count - 1, _DF_A_CLUSTER * (eventful - 1)), 1)
    if dispersion > 1 and regression.group is None:
        # The excess variance grows with the mean, so the rows with the largest counts weigh even more.
        information = replace(
            information, weights=weights * (1 + (dispersion - 1) * weights / weights.mean())
        )
    df = _DF_A_CLUSTER * information.effective_clusters(contrasts @ root[:width, :width])
    return with_degrees(posterior.rescaled(stretch), contrasts, df.clip(1, most))


def eventful_clusters(
    family: Family, response: Response, clusters: Array | None, copies: Array | None = None
) -> int:
    """How many clusters, or rows and their ``copies``, have an informative outcome."""
    informative = family.informative_rows(response)
    if clusters is not None:
        return int(np.count_nonzero(np.bincount(clusters, informative)))
    return int(informative.sum() if copies is None else informative @ copies)


def _root(laplace: Laplace) -> Array:
    """A root of the covariance, (parameters, free ones), whose leading columns move the weights alone."""
    weights, precision = laplace.layout.weights, laplace.precision
    scales = np.flatnonzero(laplace.free)[weights.stop :]
    given_scales = newton.inverse(precision[weights, weights])
    follow = -given_scales @ precision[weights, scales]
    root = np.zeros((len(precision), weights.stop + len(scales)))
    root[weights, weights] = covariance_root(given_scales)
    if len(scales):
        marginal = precision[np.ix_(scales, scales)] + precision[scales, weights] @ follow
        root[scales, weights.stop :] = covariance_root(newton.inverse(marginal))
        root[weights, weights.stop :] = follow @ root[scales, weights.stop :]
    return root


def _sums(codes: Array, count: int, weights: Array) -> csr_array:
    """The matrix that sums weighted rows by their codes."""
    return csr_array((weights, codes, np.arange(len(codes) + 1)), (len(codes), count)).T


@dataclass(frozen=True)
class _Information:
    """A cluster's ``H`` is the sum of ``weight * outer(row, row)`` over the ``rows`` that it owns."""

    rows: Array
    weights: Array
    owner: Array
    count: int

    @cached_property
    def total(self) -> Array:
        return (self.rows.T * self.weights) @ self.rows

    @cached_property
    def squares(self) -> Array:
        return np.einsum("ij,ij->i", self.rows, self.rows)

    @cached_property
    def leverage(self) -> Array:
        """The trace of each ``H``, which bounds its eigenvalues."""
        return np.bincount(self.owner, self.weights * self.squares, self.count)

    def leave_out(self, moves: Array) -> Array:
        """Turn each cluster's score ``u`` into ``(I - H)^-1 u``, in place.

        Where one cluster has all the say, its score is zero and leaving it out leaves no estimate. This
        returns the model's variance in those directions.
        """
        high, restored = self.leverage > _HIGH_LEVERAGE, np.zeros_like(self.total)
        scores = moves[high]
        if len(self.owner) == self.count:  # one term each, so that u is an eigenvector of H
            moves *= (1 / (1 - self.leverage.clip(max=_HIGH_LEVERAGE)))[:, None]
        else:
            term, largest = moves, self.leverage[~high].max(initial=_SERIES_ERROR)
            for _ in range(int(np.log(_SERIES_ERROR) / np.log(largest))):
                along = np.einsum("ij,ij->i", self.rows, term.take(self.owner, axis=0))
                term = _sums(self.owner, self.count, self.weights * along) @ self.rows
                moves += term
        for cluster, score in zip(np.flatnonzero(high), scores, strict=True):
            own = self.owner == cluster
            shares, vectors = _spectrum(self.rows[own], self.weights[own])
            by_others = np.einsum("ij,ij->j", vectors, self.total @ vectors) - shares
            alone = (shares > _HIGH_LEVERAGE) & (by_others < _ALONE * shares)
            gain = np.where(alone, -1, shares / (1 - shares).clip(_ALONE * _HIGH_LEVERAGE))
            moves[cluster] = score + vectors @ (gain * (score @ vectors))
            restored += vectors * (alone * shares) @ vectors.T
        return restored

    def effective_clusters(self, directions: Array) -> Array:
        """How many equal clusters each direction's information is worth (Carter et al. 2017)."""
        units = directions / np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-300)
        least = 1 / (min(self.leverage @ self.leverage, self.leverage.max()) + 1e-300)
        if _DF_A_CLUSTER * least > MANY_DF:
            return np.full(len(units), least)
        shares = _sums(self.owner, self.count, self.weights) @ np.square(self.rows @ units.T)
        # What the clusters' shares leave of 1 is the prior's, which is known exactly.
        shares /= shares.sum(0).clip(1)
        return 1 / np.einsum("ij,ij->j", shares, shares).clip(1e-12)


def _spectrum(rows: Array, weights: Array) -> tuple[Array, Array]:
    """The eigenvalues and vectors of ``(rows.T * weights) @ rows``, without those outside the rows' span."""
    basis = np.linalg.qr(rows.T)[0] if len(rows) < rows.shape[1] else np.eye(rows.shape[1])
    inside = rows @ basis
    values, vectors = np.linalg.eigh((inside.T * weights) @ inside)
    return values, basis @ vectors


def _as_others_vary(laplace: Laplace, clusters: Array, information: _Information, lone: Array) -> Array:
    """A lone treated centre shows no spread, so give it the working random intercept that the others show."""
    if laplace.regression.family.multi_predictor:
        return lone
    working = WorkingIntercept.estimate(laplace, clusters)
    sums: Array = _sums(clusters, information.count, working.root) @ information.rows @ lone
    return max(working.dispersion, 1.0) * (lone + working.correlation * (sums.T @ sums - lone))


def _unseen_spread(
    laplace: Laplace, likelihood: Likelihood, root: Array, information: _Information, units: Array
) -> Array | float:
    """Where events are scarce the scores are near zero, which is no sign of certainty.

    This is the information that those units' scores fail to show. Elsewhere small scores are believed, as
    they must be for a Poisson model of a binary outcome (Zou 2004).
    """
    scarcity = (information.squares / laplace.regression.effect_scale**2 - _SCARCE).clip(0, 1)
    if not scarcity.any():
        return 0.0
    # Random effects add terms of negative weight, which are no rows.
    is_row = information.weights > 0
    by_unit = np.bincount(units, scarcity * is_row) / np.bincount(units, is_row).clip(1)
    scores = likelihood.unit_scores(laplace.mode)[:, : len(root)] @ root
    expected = (information.rows.T * (information.weights * by_unit[units])) @ information.rows
    values, vectors = np.linalg.eigh(expected - (scores.T * by_unit) @ scores)
    return vectors * values.clip(0) @ vectors.T
