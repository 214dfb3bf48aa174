"""Linear weights whose columns are zero in every row. Their posterior is their prior, so fits leave them out.

A table with more columns than rows has many: see ``terms/wide.py``. They have blocks of their own, and their
prior is independent of the other weights'.
"""

from dataclasses import replace
from itertools import compress

import numpy as np

from semireg.inference import newton
from semireg.inference.likelihood import QuadraticApproximation
from semireg.inference.merging import likelihood_of
from semireg.inference.posterior import IndependentComponents, Posterior
from semireg.inference.priors import weight_prior
from semireg.inference.regression import Regression
from semireg.util.arrays import Array
lazy from semireg.inference.laplace import Laplace

UNSEEN = "unseen combinations"  # the name of such blocks; no term of a formula can have it


def uninformed(regression: Regression) -> Array:
    """Their places."""
    if all(block.name != UNSEEN for block in regression.blocks):
        return np.empty(0, int)
    return np.flatnonzero(np.repeat(~_is_informed(regression), [block.size for block in regression.blocks]))


def _is_informed(regression: Regression) -> Array:
    """Of each block. Other rows than those it was learnt on do inform an unseen one."""
    blocks = zip(regression.blocks, regression.spans, strict=True)
    return np.array([block.name != UNSEEN or regression.design[:, span].any() for block, span in blocks])


def informed(regression: Regression) -> Regression:
    """The regression without them."""
    kept = np.delete(np.arange(regression.width), uninformed(regression))
    linear = kept[kept < regression.layout.n_linear]
    return replace(
        regression,
        design=regression.design[:, kept],
        blocks=tuple(compress(regression.blocks, _is_informed(regression))),
        prior_map=regression.prior_map[np.ix_(linear, linear)],
        prior_mean=regression.prior_mean[linear],
        start=regression.start[linear],
    )


def informed_part(laplace: Laplace) -> tuple[Array, Array]:
    """Its mode and its blocks' SDs, without them."""
    regression = laplace.regression
    return np.delete(laplace.mode, uninformed(regression)), laplace.sds[_is_informed(regression)]


def widened_laplace(reduced: Laplace, regression: Regression) -> Laplace:
    """The fit of ``regression``, given that of its informed weights."""
    idle, size, blocks = uninformed(regression), regression.layout.size, _is_informed(regression)
    kept, sds = np.delete(np.arange(size), idle), np.array([block.scale for block in regression.blocks])
    cells, idle_cells = np.ix_(kept, kept), np.ix_(idle, idle)
    (mode, gradient), gamma = np.zeros((2, size)), np.zeros(len(sds))
    information, precision, covariance = (np.zeros((size, size)) for _ in range(3))
    mode[kept], gradient[kept], gamma[blocks], sds[blocks] = (
        reduced.mode,
        reduced.fit.gradient,
        reduced.gamma,
        reduced.sds,
    )
    information[cells], precision[cells], covariance[cells] = (
        reduced.fit.information,
        reduced.precision,
        reduced.covariance,
    )
    root = weight_prior(regression, sds)[0][idle_cells]
    precision[idle_cells] = root.T @ root
    covariance[idle_cells] = newton.inverse(precision[idle_cells])
    return replace(
        reduced,
        regression=regression,
        likelihood=likelihood_of(regression),
        mode=mode,
        fit=QuadraticApproximation(reduced.fit.value, gradient, information),
        precision=precision,
        covariance=covariance,
        sds=sds,
        gamma=gamma,
    )


def widened_posterior(reduced: Posterior, laplace: Laplace, seed: int) -> Posterior:
    """The posterior of all of the parameters of ``laplace``, given that of the informed ones."""
    idle, size, count = uninformed(laplace.regression), len(laplace.mode), len(reduced.draws)
    kept, mean, covariance = np.delete(np.arange(size), idle), laplace.mode.copy(), laplace.covariance.copy()
    mean[kept], covariance[np.ix_(kept, kept)] = reduced.mean, reduced.covariance
    root, draws = np.linalg.cholesky(covariance[np.ix_(idle, idle)]), np.empty((count, size))
    draws[:, kept] = reduced.draws
    draws[:, idle] = np.random.default_rng([seed, 3]).standard_normal((count, len(idle))) @ root.T
    block_sds = np.tile(laplace.sds, (len(reduced.block_sds), 1))
    block_sds[:, _is_informed(laplace.regression)] = reduced.block_sds
    components = reduced.components
    if components:
        loadings, normal = np.zeros((size, size)), np.zeros(len(idle))
        loadings[kept, : len(kept)], loadings[idle, len(kept) :] = components.loadings, root
        components = IndependentComponents(
            loadings, np.append(components.skewness, normal), np.append(components.kurtosis, normal)
        )
    return replace(
        reduced, mean=mean, covariance=covariance, draws=draws, block_sds=block_sds, components=components
    )
