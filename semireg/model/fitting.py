"""The path from a checked problem to a fitted model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from semireg.errors import SemiregError, listing
from semireg.formula.parser import Formula
from semireg.inference.laplace import Laplace, approximate
from semireg.inference.methods import EvidenceARD
from semireg.inference.methods.base import Method, Run, Solution
from semireg.inference.regression import Regression
from semireg.inference.sandwich import cluster_stretch
from semireg.inference.separation import runaway_direction
from semireg.model.model import Model
from semireg.model.problem import Problem
from semireg.model.profile import TableProfile
from semireg.model.state import Details, FitState, TrainingRows
from semireg.terms import LEARNERS
from semireg.terms.base import Columns, FitContext, Term
from semireg.terms.coding import check_width
from semireg.terms.linear import Linear
from semireg.terms.offset import learn_offset
from semireg.terms.prior import describe_priors, linear_regression, stated_priors


@dataclass(frozen=True)
class _Learnt:
    term: Term
    columns: Columns


def fit_model(
    formula: Formula, problem: Problem, method: Method, prior: Any, groups: str | None, run: Run
) -> tuple[FitState, TrainingRows]:
    sample, linear, intercepts = problem.sample, problem.linear, problem.intercepts
    table = sample.table
    stated = stated_priors(prior, linear, linear.names[problem.family.name == "ordinal" :])
    if stated and method.default_prior == "flat":
        raise SemiregError("method='mle' uses no prior. Leave prior= out, or choose a Bayesian method.")
    offsets = [learn_offset(call, table) for call in formula.calls_to("offset")]
    learnt = [_Learnt(term, term.columns(table)) for term in offsets]
    offset = np.zeros(table.size) + sum(item.columns.offset for item in learnt)
    regression = linear_regression(
        linear, problem.design, problem.family, problem.y, offset, stated, method.default_prior
    )
    method.check()
    with _blas_threads(regression):
        laplace = approximate(regression, method.samples_scales)
        warnings = problem.warnings + _check_separation(laplace, linear, method)
    if len(formula.calls) > len(offsets):
        regression, more = _learn_terms(formula, problem, regression, method, run)
        learnt += more
        with _blas_threads(regression):
            laplace = approximate(regression, method.samples_scales)
    with _blas_threads(regression):
        solution = _solve(laplace, problem, method, run)
        posterior, group_effects = intercepts.split(solution.posterior, laplace)

    unsettled = tuple(message for item in learnt for message in getattr(item.term, "warnings", ()))
    model = Model(
        formula=formula.text,
        outcome=problem.outcome,
        family=problem.family,
        variables=sample.variables,
        linear=linear,
        terms=tuple(item.term for item in learnt),
        inputs=tuple(
            tuple(dict.fromkeys(name for expression in call.expressions for name in expression.columns))
            for call in formula.calls_to("offset", *LEARNERS)
        ),
        groupings=intercepts.groupings,
        profile=TableProfile.learn(table, sample.variables),
    )
    details = Details(
        method=method.name,
        title=method.title,
        priors=describe_priors(regression, linear, stated, method.default_prior),
        nobs=table.size,
        total=sample.total,
        dropped=sample.dropped,
        imputed=sample.imputed,
        clustered_by=groups,
        clusters=problem.cluster_count,
        converged=solution.converged and not any("did not converge" in message for message in unsettled),
        diagnostics=solution.diagnostics,
        warnings=warnings + unsettled + solution.warnings,
        blocks=regression.blocks,
        gamma=laplace.gamma,
        sampler=solution.sampler,
    )
    codes = np.column_stack([levels.codes for levels in intercepts.levels]) if intercepts.levels else None
    design = model.join(problem.design, [item.columns for item in learnt], posterior)
    return FitState(model, posterior, details, group_effects), TrainingRows(
        table.index, problem.y, design, codes
    )


def _learn_terms(
    formula: Formula, problem: Problem, regression: Regression, method: Method, run: Run
) -> tuple[Regression, list[_Learnt]]:
    """Add smooths, networks and random intercepts. All are checked before any is trained."""
    table, learnt = problem.sample.table, []
    learners = [LEARNERS[call.function](call, table, run.progress) for call in formula.calls_to(*LEARNERS)]
    context = FitContext(
        table=table,
        regression=replace(regression, group=problem.intercepts.integrated),
        sources=tuple(owner.inputs for owner in problem.linear.owners),
        groups=problem.splits,
        method=method.name,
        restarts=method.restarts if isinstance(method, EvidenceARD) else 3,
        **vars(run),
    )
    for learner in learners:
        with _blas_threads(context.regression):
            term, columns = learner.learn(context)
        learnt.append(_Learnt(term, columns))
        context = replace(
            context, regression=context.regression.extend(columns.values, columns.offset, term.blocks)
        )
        check_width("the model", table.size, context.regression.width)
    return problem.intercepts.complete(context.regression, method.samples_scales), learnt


def _solve(laplace: Laplace, problem: Problem, method: Method, run: Run) -> Solution:
    solution = method.solve(laplace, run)
    posterior, warnings = solution.posterior, solution.warnings
    if problem.clusters is not None:
        stretch = cluster_stretch(laplace, problem.clusters, bayesian=posterior.df is None)
        posterior = posterior.stretched(stretch, problem.cluster_count - 1.0)
    if not np.isfinite(posterior.covariance).all():
        raise SemiregError("the fit broke down numerically. Look for extreme values, or simplify the model.")
    if not solution.converged and not solution.sampler:  # a sampler has said so in its own terms
        warnings += ("the fit did not converge, so its estimates may be wrong. Simplify the model.",)
    return replace(solution, posterior=posterior, warnings=warnings)


def _check_separation(laplace: Laplace, linear: Linear, method: Method) -> tuple[str, ...]:
    direction = runaway_direction(laplace)
    if direction is None:
        return ()
    size = np.abs(linear.to_user @ direction) * linear.spread
    names = listing(name for name, part in zip(linear.names, size, strict=True) if part >= 0.05 * size.max())
    found = f"separation: {names} predicts the outcome perfectly in some rows, so the data set no limit"
    if method.default_prior == "flat":
        raise SemiregError(
            f"{found} on its size and maximum likelihood has no estimate. Merge levels, or use method='tmvi'."
        )
    return (f"{found} on its size. The prior sets that limit.",)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def _blas_threads(regression: Regression) -> Iterator[None]:
    """Most products here are small, and handing them to threads costs more than doing them."""
    with _thread_pools().limit(limits=1 if regression.width < 300 else None, user_api="blas"):
        yield
