"""One posterior from those of several imputed tables."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from semireg.inference.methods.base import Solution
from semireg.inference.multilevel.effect_draws import EffectDraws
from semireg.inference.posterior import Posterior
from semireg.util.arrays import Array


def pooled_posterior(each: Sequence[Posterior], seed: int) -> Posterior:
    """Rubin's rules. Bayesian posteriors are mixed, with their means spread out to give the same variance."""
    first, count, means = each[0], len(each), np.array([one.mean for one in each])
    mean, within = means.mean(0), np.mean([one.covariance for one in each], axis=0)
    # A scale that is held at its estimate has no variance to add to.
    apart: Array = (means - mean) * (within.diagonal() > 0) * _between_factor(count)
    between = apart.T @ apart / count
    sds = np.exp(np.mean([np.log(one.typical_block_sds[0]) for one in each], axis=0))
    if first.is_frequentist:
        df = min(one.df or np.inf for one in each)
        forms = [one.inverse_df for one in each if one.inverse_df is not None]
        return replace(
            Posterior.normal(mean, within + between, sds, seed, df),
            inverse_df=np.mean(forms, axis=0) if forms else None,
            between=between,
            imputations=count,
        )
    draws = _mixed([one.draws - one.mean + shift for one, shift in zip(each, apart, strict=True)])
    block_sds = sds[None] if len(first.block_sds) == 1 else _mixed([one.block_sds for one in each])
    unstretched = [one.covariance if one.model_covariance is None else one.model_covariance for one in each]
    return Posterior(
        mean,
        within + between,
        draws - draws.mean(0) + mean,
        block_sds,
        chains=first.chains if len(draws) == len(first.draws) else 1,
        model_covariance=np.mean(unstretched, axis=0) + between
        if any(p.is_stretched for p in each)
        else None,
        imputations=count,
    )


def _between_factor(count: int) -> float:
    """It gives the deviations of so many means the mean square (1 + 1 / m) B of Rubin's rules."""
    return float(np.sqrt((count + 1) / (count - 1)))


def _turns(draws: int, count: int) -> Array:
    """Each draw's table. They take turns two draws at a time, so that antithetic pairs stay together."""
    return np.arange(draws) // 2 % count


def _mixed(each: Sequence[Array]) -> Array:
    count = min(map(len, each))
    turn, mixed = _turns(count, len(each)), each[0][:count].copy()
    for number, own in enumerate(each):
        mixed[turn == number] = own[:count][turn == number]
    return mixed


def mean_diagnostics(each: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: float(np.mean([own[name] for own in each if name in own])) for name in each[0]}


def pooled_solution(each: Sequence[Solution], seed: int) -> Solution:
    return Solution(
        pooled_posterior([one.posterior for one in each], seed),
        mean_diagnostics([one.diagnostics for one in each]),
        all(one.converged for one in each),
        tuple({notice.code: notice for one in each for notice in one.notices}.values()),
        {name: _mixed([one.sampler[name] for one in each]) for name in each[0].sampler},
        each[-1].refitted,
    )


def pooled_effects(last: EffectDraws, means: Array, parameters: Array) -> EffectDraws:
    """Rubin's rules for the groups' effects.

    ``last`` has them in the last table, under the pooled posterior. Each table has a row of ``means``, which
    holds its flattened effects at its own row of ``parameters``.
    """
    count, (dimension, _, groups) = len(means), last.root.shape
    # What is left of the tables' differences once their parameters are the same
    own = means - parameters @ last.slope.T
    apart = (own - own.mean(0)) * _between_factor(count)
    first, others = np.split(apart, [dimension * groups], axis=1)
    residuals = last.residuals + others[_turns(len(last.residuals), count)]
    root = last.root
    if groups:
        if last.link.shape[0]:
            first = first - others @ last.link.T
        first = first.reshape(count, dimension, groups)
        covariances = np.einsum("ikg,jkg->gij", root, root) + np.einsum("mig,mjg->gij", first, first) / count
        variances, axes = np.linalg.eigh(covariances)
        root = np.moveaxis(axes * np.sqrt(variances.clip(0))[:, None], 0, -1)
    mean = last.mean + own.mean(0) - own[-1]
    return last._replace(mean=mean, residuals=residuals - residuals.mean(0), root=root)
