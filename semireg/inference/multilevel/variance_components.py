"""The covariances of random effects by restricted or plain maximum likelihood, and degrees of freedom.

REML (Patterson and Thompson 1971) integrates the weights out of the likelihood too, so that an SD does not
lose what the coefficients have absorbed. It is exact for a Gaussian outcome. For others, the volume that it
adds is that of the linear mixed model that approximates them.

Below, as in ``moments.py``, each group has ``M = Z'V^-1 Z`` and ``C = Z'V^-1 X``. ``A`` is the covariance of
the weights, and ``E`` and ``F`` are changes in the effects' covariance.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from scipy.linalg import block_diag

from semireg.inference import newton
from semireg.inference.evidence import BlockPrior
from semireg.inference.laplace import Laplace
from semireg.inference.likelihood import QuadraticApproximation
from semireg.inference.multilevel.covariance import Covariance
from semireg.inference.multilevel.moments import Moments
from semireg.util.arrays import Array

# Newton's tolerances. Where REML only sets the standard errors, it needs few digits.
_FOR_ESTIMATES, _FOR_ERRORS = 1e-10, 1e-4
# There its gradient also leaves out how the rows' curvature moves, so the search can stall short of the
# tolerance. This squared distance is a tenth of a standard error of the SDs.
_NEAR_ENOUGH = 1e-2
_ROUNDING = 1e-9  # where coefficients tell all the groups apart, this share of the information is left


@dataclass(frozen=True)
class _Traces:
    """Sums over one grouping's groups, for the ``changes`` that stand for ``E`` and ``F``."""

    moments: Moments
    covariance: Array
    changes: Array

    @cached_property
    def _moved(self) -> Array:
        return self.moments.cross @ self.covariance

    @cached_property
    def explained(self) -> Array:
        """Each group's ``C A C'``."""
        return np.einsum("igp,jgp->ijg", self._moved, self.moments.cross)

    def first(self, matrices: Array) -> Array:
        """``tr(E matrices)``"""
        return np.tensordot(self.changes, matrices.sum(-1), 2)

    def second(self, left: Array, right: Array) -> Array:
        """``tr(E left F right)``, made symmetric."""
        found = np.einsum("kacg,lcag->kl", *(np.tensordot(self.changes, own, 1) for own in (left, right)))
        return (found + found.T) / 2

    @cached_property
    def lost(self) -> Array:
        """``A C'E C``: (changes, weights, weights)."""
        return np.tensordot(self.changes, self._moved.mT[:, None] @ self.moments.cross, 2)


def _products(lost: Array) -> Array:
    return np.tensordot(lost, lost, ((1, 2), (2, 1)))


def restricted_volume(
    laplace: Laplace, point: Array, information: Array, precision: Array
) -> QuadraticApproximation:
    """``-logdet(precision) / 2`` and its derivatives by the scales. Both matrices are the weights'."""
    layout, covariance, lost, slopes, bends = laplace.layout, newton.inverse(precision), [], [], []
    each = zip(
        laplace.likelihood.effects(point).each, layout.covariances, layout.covariance_spans, strict=True
    )
    for moments, own, span in each:
        traces = _Traces(moments, covariance, own.at(point[span]).slopes)
        lost.append(traces.lost)
        slopes.append(traces.first(traces.explained) / 2)
        curved = np.tensordot(own.at(point[span]).second_slopes, traces.explained.sum(-1), 2) / 2
        bends.append(traces.second(moments.information, traces.explained) - curved)
    gradient, curvature = np.zeros(layout.size), np.zeros((layout.size, layout.size))
    gradient[layout.covariance] = np.concatenate(slopes)
    curvature[layout.covariance, layout.covariance] = block_diag(*bends) - _products(np.concatenate(lost)) / 2
    if laplace.regression.family.least_squares:  # scaling all SDs alike divides the information by the square
        residual, sds = layout.aux.start, layout.log_sds
        gradient[residual] = np.vdot(covariance, information) - gradient[sds].sum()
        curvature[residual] = -curvature[sds].sum(0)
        curvature[:, residual] = -curvature[:, sds].sum(1)
    return QuadraticApproximation(-np.linalg.slogdet(precision)[1] / 2, gradient, curvature)


def refit(laplace: Laplace, restricted: bool) -> Laplace:
    """The fit with the random effects' covariances estimated anew. The blocks keep their SDs."""
    regression, weights, prior = laplace.regression, laplace.layout.weights, BlockPrior(laplace.regression)
    prior.set_sds(laplace.sds.copy())

    @lru_cache(maxsize=1)
    def expand(key: tuple[float, ...]) -> QuadraticApproximation:
        return laplace.fit if key == tuple(laplace.mode) else laplace.likelihood.expand(np.array(key))

    def objective(point: Array) -> QuadraticApproximation:
        fit = expand(tuple(point))
        found = prior.add_to(fit, point)
        if not (restricted and np.isfinite(found.information).all()):
            return found
        blocks = fit.information[weights, weights], found.information[weights, weights]
        added = restricted_volume(laplace, point, *blocks)
        return QuadraticApproximation(*(a + b for a, b in zip(found, added, strict=True)))  # type: ignore[operator]

    is_approximate = restricted and not regression.family.least_squares
    tolerance = _FOR_ERRORS if is_approximate else _FOR_ESTIMATES
    point, (_, gradient, precision), converged = newton.maximise(
        objective, laplace.mode, laplace.layout.logs.start, tolerance, laplace.layout.log_sds
    )
    if is_approximate and not converged:
        converged = bool(gradient @ newton.solve(precision, gradient) < _NEAR_ENOUGH)
    return replace(
        laplace,
        mode=point,
        fit=expand(tuple(point)),
        precision=precision,
        covariance=newton.inverse(precision),
        gamma=prior.effective_parameters(newton.inverse(precision[weights, weights])),
        converged=converged,
    )


def between_group_df(laplace: Laplace, contrasts: Array) -> Array:
    """Satterthwaite's degrees of freedom for each contrast of the weights, from the expected information.

    With equal groups, a comparison between them gets their number less the coefficients that are constant
    within them. Unlike the observed information, this holds where an SD is estimated as zero.
    """
    regression, weights = laplace.regression, laplace.layout.weights
    covariance = newton.inverse(laplace.precision[weights, weights])
    moves = covariance @ contrasts.T
    moves /= np.sqrt(np.einsum("ij,ji->i", contrasts, moves))
    inverses, shares, used = [], [], laplace.gamma.sum()
    for moments, own in zip(laplace.effects.each, laplace.layout.covariances, strict=True):
        traces, of_group = _Traces(moments, covariance, _entries(own)), moments.information
        known = traces.second(of_group, of_group)
        left = known - 2 * traces.second(of_group, traces.explained) + _products(traces.lost)
        scale = known.diagonal().clip(1e-300) ** -0.5
        values, vectors = np.linalg.eigh(left * np.outer(scale, scale))
        root = scale[:, None] * vectors / np.sqrt(values.clip(_ROUNDING))
        # How each contrast's variance moves with the covariance, and the score of scaling it all.
        loadings = moments.cross @ moves
        slopes = np.tensordot(traces.changes, np.einsum("igc,jgc->ijc", loadings, loadings), 2).T @ root
        scaling = traces.first(of_group - traces.explained) @ root
        shares.append(slopes @ scaling)  # of its variance that lies between the groups
        inverses.append((slopes**2).sum(1) / shares[-1].clip(1) ** 2)
        used += scaling @ scaling
    inverse = np.max(inverses, axis=0)
    if regression.family.least_squares:
        inverse += (1 - np.max(shares, axis=0).clip(0, 1)) ** 2 / max(regression.response.count - used, 1)
    return 1 / inverse.clip(1e-12, 1)


def _entries(covariance: Covariance) -> Array:
    """A change in each variance and each covariance that may differ from zero."""
    rows, columns = np.nonzero(np.tril(covariance.related))
    changes = np.zeros((len(rows), *covariance.related.shape))
    changes[range(len(rows)), rows, columns] = changes[range(len(rows)), columns, rows] = 1
    return changes
