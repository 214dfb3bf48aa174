"""The posterior of the groups' effects, given a posterior of the parameters."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array, kron

from semireg.inference.likelihood import Likelihood
from semireg.inference.multilevel import stacks
from semireg.inference.multilevel.moments import Moments, Normals
from semireg.inference.posterior import FEW_DRAWS, Posterior
from semireg.util.arrays import Array, spans

FEW_GROUPS = 30  # with fewer, their SD is so uncertain that no effect is linear in the parameters
_MOST_RESIDUALS = 8_000_000  # with more, there are only ``FEW_DRAWS`` of each


class EffectDraws(NamedTuple):
    """Under a draw of the parameters, the flattened effects start from ``mean + slope @ deviation``.

    The first grouping's are normal about that, with a ``root`` for each group: (effects, effects, groups).
    The others add that draw's ``residuals``, (draws, effects), and the first adds ``link`` times those. If
    ``root`` has no groups, the first has residuals too. Fewer residuals than draws are used in turn.
    """

    mean: Array
    slope: Array
    residuals: Array
    root: Array
    link: csr_array


def effect_draws(likelihood: Likelihood, posterior: Posterior, sampled: bool, seed: int) -> EffectDraws:
    """``sampled`` says whether the covariances have a posterior, or only an estimate."""
    effects, layout, rng = (
        likelihood.effects(posterior.mean),
        likelihood.layout,
        np.random.default_rng([seed, 3]),
    )
    each, first = effects.each, effects.integrated
    mean = np.concatenate([own.effects.ravel() for own in each])
    slope = np.vstack([own.effect_slopes.reshape(own.mean.size, -1) for own in each])
    size = len(mean) - (first.mean.size if first else 0)  # of the others
    has_every_draw = size * len(posterior.draws) <= _MOST_RESIDUALS
    theta = posterior.draws if has_every_draw else posterior.draws[:FEW_DRAWS]
    moves, residuals = (theta - posterior.mean).T, np.empty((0, len(theta)))

    def is_nonlinear(moments: Moments) -> bool:
        return sampled and has_every_draw and moments.mean.shape[1] < FEW_GROUPS

    def under_draws(moments: Moments, number: int, added_score: Array | float = 0.0) -> tuple[Array, Normals]:
        factor = layout.covariances[number].factor(theta[:, layout.covariance_spans[number]].T)
        return factor[:, :, None], moments.given(theta, factor, added_score=added_score)

    def nonlinear_part(found: Array, moments: Moments) -> Array:
        return (found - moments.effects[..., None] - moments.effect_slopes @ moves).reshape(-1, len(theta))

    if effects.joint is not None and effects.volume_slope is not None:
        residuals = effects.joint.correlated(_centred(rng.standard_normal((size, len(theta)))))
        if sampled:  # from the mode to the mean
            residuals += effects.joint.times(effects.volume_slope)[:, None]
        places = spans(own.mean.size for own in effects.others)
        for number, (own, span) in enumerate(
            zip(effects.others, places, strict=True), int(first is not None)
        ):
            if is_nonlinear(own):
                factor, given = under_draws(own, number)
                residuals[span] += nonlinear_part(stacks.apply(factor, given.mean), own)

    root, link = np.empty((*each[0].factor.shape, 0)), csr_array((0, len(residuals)))
    if first and is_nonlinear(first):
        added_score: Array | float = 0.0
        if effects.link is not None:
            added_score = (effects.score_link() @ (residuals + slope[first.mean.size :] @ moves)).reshape(
                *first.mean.shape, -1
            )
        factor, given = under_draws(first, 0, added_score)
        spherical = given.mean + stacks.apply(given.root, _centred(rng.standard_normal(given.mean.shape)))
        residuals = np.vstack([nonlinear_part(stacks.apply(factor, spherical), each[0]), residuals])
    elif first:
        root = stacks.times(first.factor, first.root)
        if effects.link is not None:
            link = kron(first.factor, eye_array(root.shape[-1]), format="csr") @ effects.link
    shift = residuals.mean(1)
    mean[len(mean) - len(shift) :] += shift
    if link.shape[0]:
        mean[: link.shape[0]] += link @ shift
    return EffectDraws(mean, slope, (residuals - shift[:, None]).T, root, link)


def _centred(normals: Array) -> Array:
    return normals - normals.mean(-1, keepdims=True)
