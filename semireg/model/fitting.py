"""The path from a checked problem to a fitted model."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from semireg.data.digests import joined_groups
from semireg.errors import SemiregError, listing
from semireg.inference.adaptive_prior import adapt_prior
from semireg.inference.laplace import Laplace, approximate
from semireg.inference.methods.base import DefaultPrior, Method, Run, Solution
from semireg.inference.regression import Regression
from semireg.inference.sandwich import cluster_stretch
from semireg.inference.separation import runaway_direction
from semireg.model.allowance import find_allowance
from semireg.model.model import Model
from semireg.model.problem import Problem
from semireg.model.profile import TableProfile
from semireg.model.state import Details, FitState
from semireg.model.training_rows import Step, TrainingRows
from semireg.terms.base import FitContext, Learner, Stage
from semireg.terms.linear import Linear
from semireg.terms.linear_prior import describe_priors, linear_columns
from semireg.util.notices import Notice

_WIDE = 300  # columns; products of fewer are too small to hand to threads
_SEPARATING_SHARE = 0.05  # of the largest coefficient in the direction of separation; smaller are not named


def fit_model(problem: Problem, method: Method, prior: object, run: Run) -> tuple[FitState, TrainingRows]:
    method.check(type(problem.family))
    sample, regression = problem.sample, Regression.empty(problem.family, problem.response)
    context = FitContext(sample.table, regression, problem.split_groups, method, run, prior)
    steps: list[Step] = []

    # The linear model comes first and alone, since it is quick and can show that the rest is in vain.
    context = _learn([one for one in problem.learners if one.stage <= Stage.LINEAR], context, steps)
    linear = context.learnt[-1].term
    assert isinstance(linear, Linear)
    with _blas_threads(context.regression):
        laplace = approximate(context.regression, method.samples_scales)
        notices = problem.notices + _check_separation(laplace, linear, method)
        if method.default_prior is DefaultPrior.WEAK:
            laplace = adapt_prior(laplace, linear_columns(linear, prior), method.samples_scales)
            context = replace(context, regression=laplace.regression)
    if later := [one for one in problem.learners if one.stage > Stage.LINEAR]:
        # Smooths and networks learn beside the random intercept, so they do not take over its part.
        grouped = replace(context.regression, group=problem.intercepts.integrated)
        context = _learn(later, replace(context, regression=grouped), steps)
        with _blas_threads(context.regression):
            laplace = approximate(context.regression, method.samples_scales)
    with _blas_threads(context.regression):
        solution = _solve(laplace, problem, method, run)
        posterior, group_effects = problem.intercepts.split(solution.posterior, laplace)

    terms, columns = zip(*sorted(context.learnt, key=lambda item: item.term is not linear), strict=True)
    if allowance := find_allowance(terms, laplace, method.samples_scales):
        posterior = allowance.applied_to(posterior, run.seed)
    model = Model(
        formula=problem.formula.text,
        outcome=problem.outcome,
        family=problem.family,
        variables=sample.variables,
        terms=terms,
        profile=TableProfile.learn(sample.table, sample.variables),
        allowance=allowance,
    )
    details = Details(
        method=method.name,
        title=method.title,
        samples_scales=method.samples_scales,
        ard=method.default_prior is DefaultPrior.ARD,
        priors=describe_priors(context.regression, linear, prior, method.default_prior),
        nobs=sample.table.size,
        total=sample.total,
        dropped=sample.dropped,
        imputed=sample.imputed,
        clustered_by=problem.clustered_by,
        clusters=problem.cluster_count,
        converged=solution.converged and all(term.converged for term in terms),
        diagnostics=solution.diagnostics,
        notices=(*notices, *(notice for term in terms for notice in term.notices), *solution.notices),
        blocks=context.regression.blocks,
        gamma=laplace.gamma,
        sampler=solution.sampler,
    )
    design = model.join(list(columns), posterior)
    training = TrainingRows.of(problem, steps, laplace, design)
    return FitState(model, posterior, details, group_effects), training


def _learn(learners: list[Learner], context: FitContext, steps: list[Step]) -> FitContext:
    """Let each term learn in turn, and add that to ``steps``."""
    for learner in [one.load(context.run.progress) for one in learners]:
        before = replace(context, groups=joined_groups(context.groups, learner.image_digests))
        with _blas_threads(context.regression):
            context = learner.learn(before)
        steps.append(Step(learner, before, context))
    return context


def _solve(laplace: Laplace, problem: Problem, method: Method, run: Run) -> Solution:
    solution = method.solve(laplace, run)
    posterior, notices = solution.posterior, solution.notices
    if problem.clusters is not None:
        stretch = cluster_stretch(laplace, problem.clusters, bayesian=not posterior.is_frequentist)
        posterior = posterior.rescaled(stretch, problem.cluster_count - 1.0)
    if not np.isfinite(posterior.covariance).all():
        raise SemiregError("the fit broke down numerically. Look for extreme values, or simplify the model.")
    if not solution.converged and not solution.sampler:  # a sampler has said so in its own terms
        text = "the fit did not converge, so its estimates may be wrong. Simplify the model."
        notices += (Notice("not_converged", text),)
    return replace(solution, posterior=posterior, notices=notices)


def _check_separation(laplace: Laplace, linear: Linear, method: Method) -> tuple[Notice, ...]:
    direction = runaway_direction(laplace)
    if direction is None:
        return ()
    size = np.abs(linear.to_user @ direction) * linear.spread
    names = listing(np.array(linear.names)[size >= _SEPARATING_SHARE * size.max()])
    found = f"separation: {names} predicts the outcome perfectly in some rows, so the data set no limit"
    if method.default_prior is DefaultPrior.FLAT:
        raise SemiregError(
            f"{found} on its size and maximum likelihood has no estimate. Merge levels, or use method='tmvi'."
        )
    return (Notice("separation", f"{found} on its size. The prior sets that limit."),)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _blas_threads(regression: Regression) -> AbstractContextManager[object]:
    return _thread_pools().limit(limits=1 if regression.width < _WIDE else None, user_api="blas")
