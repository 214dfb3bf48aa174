"""The path from a checked problem to a fitted model."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from semireg.data.digests import joined_groups
from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.inference.adaptive_prior import adapt_prior
from semireg.inference.dependence import allow_for_dependence
from semireg.inference.design_effect import tuned
from semireg.inference.laplace import Laplace, approximate, row_information
from semireg.inference.methods.base import DefaultPrior, Method, Run, Solution
from semireg.inference.methods.modal import EvidenceARD
from semireg.inference.methods.solving import solve
from semireg.inference.multilevel.effect_draws import EffectDraws, effect_draws
from semireg.inference.pooling import pooled_effects, pooled_solution
from semireg.inference.posterior import Posterior
from semireg.inference.regression import Regression
from semireg.model.allowance import find_allowance
from semireg.model.group_average import GroupAverage
from semireg.model.model import Model, image_readings
from semireg.model.moderation import variance_share
from semireg.model.problem import Problem
from semireg.model.profile import TableProfile
from semireg.model.separating import check_separation
from semireg.model.state import Details, FitState
from semireg.model.training_rows import Step, TrainingRows
from semireg.terms.base import FitContext, Learner, Stage
from semireg.terms.group_effects import GroupEffects
from semireg.terms.linear import Linear
from semireg.terms.linear_prior import describe_priors, linear_columns
from semireg.util.notices import Notice

_WIDE = 300  # columns; products of fewer are too small to hand to threads
_NO_NOISE = "the model fits the outcome exactly, with no noise"
_NO_NOISE_ADVICE = (
    "Look for a predictor that the outcome was computed from, or an outcome that is constant within groups."
)
_ROUNDING = 1e-14  # a residual SD below this share of the fitted values is rounding error


def fit_model(
    problem: Problem, method: Method, prior: object, run: Run, imputations: int | None = None
) -> tuple[FitState, TrainingRows]:
    method.check(type(problem.family))
    sample, regression = problem.sample, Regression.empty(problem.family, problem.response)
    context = FitContext(sample.table, regression, problem.split_groups, method, run, prior)
    steps: list[Step] = []

    # The linear model comes first and alone, since it is quick and can show that the rest is in vain.
    context = _learn([one for one in problem.learners if one.stage <= Stage.LINEAR], context, steps)
    each = _linear_terms(context)
    with _blas_threads(context.regression):
        laplace = approximate(context.regression, method.samples_scales)
        notices = problem.notices + check_separation(laplace, each, sample.table, method)
        if method.default_prior is DefaultPrior.WEAK and problem.family.adapts_prior:
            laplace = adapt_prior(laplace, linear_columns(each, prior), method.samples_scales)
            context = replace(context, regression=laplace.regression)
    if later := [one for one in problem.learners if one.stage > Stage.LINEAR]:
        # Smooths and networks learn beside real or working random effects, so as not to take their part.
        largest = () if problem.family.multi_predictor else problem.random.groupings(sample.table)[:1]
        grouped = replace(context.regression, groupings=largest)
        context = _learn(later, replace(context, regression=grouped), steps)
        with _blas_threads(context.regression):
            laplace = tuned(
                context.regression, problem.working_clusters, method.samples_scales, context.guess
            )
    with _blas_threads(context.regression):
        if problem.imputation and sample.table.gaps:
            tables = problem.imputation.regressions(context, imputations)
            solution, laplace, completed, effects = _solve_each(tables, laplace, problem, method, run)
        elif _is_exact(laplace, method) and problem.family.least_squares and not problem.random.terms:
            laplace, completed, effects = approximate(laplace.regression), sample.table, None
            solution = _at_exact_fit(laplace, problem, run)
        else:
            solution, completed = _solve(laplace, problem, method, run), sample.table
            effects = _effects(laplace, solution.posterior, method, run)
    posterior, group_effects = solution.posterior, None
    if effects:
        labels = tuple(levels.names for levels in problem.random.levels)
        dimensions = tuple(own.dimension for own in laplace.layout.covariances)
        group_effects = GroupEffects.of(labels, dimensions, effects)

    terms, columns = zip(
        *sorted(context.learnt, key=lambda item: not isinstance(item.term.bare, Linear)), strict=True
    )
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
        expands=True,
        weighting=problem.weighting,
        imputer=problem.imputation.imputer(completed, image_readings(terms, columns))
        if problem.imputation
        else None,
    )
    # Training rows are predicted as new ones are, since their imputations have seen the outcome.
    design = model.over_gaps(list(columns), sample.table, posterior)
    training = TrainingRows.of(problem, steps, laplace, design)
    if group_effects and problem.family.predicts_mean and not problem.family.link.is_linear:
        average = _group_average(model, posterior, group_effects, training, method)
        model = replace(model, group_average=average)
        notices += () if average.normal else (_not_normal(model),)
    elif problem.family.long_tailed_mean and not posterior.is_frequentist:
        share = variance_share(problem.family.link, posterior, design, problem.response)
        model = replace(model, variance_share=share)
    details = Details(
        method=method.name,
        title=_title(method, solution),
        samples_scales=method.samples_scales,
        ard=method.default_prior is DefaultPrior.ARD,
        priors=describe_priors(context.regression, each[0], prior, method.default_prior),
        nobs=sample.used,
        total=sample.total,
        dropped=sample.dropped,
        imputed=sample.imputed,
        clustered_by=problem.clustered_by,
        clusters=problem.cluster_count,
        converged=solution.converged and all(term.converged for term in terms),
        diagnostics=solution.diagnostics,
        notices=(*notices, *{n.text: n for term in terms for n in term.notices}.values(), *solution.notices),
        blocks=laplace.regression.blocks,
        gamma=laplace.gamma,
        sampler=solution.sampler,
        disclosures=(*problem.disclosures, *(reason for term in terms for reason in term.bare.disclosures)),
        observations=None if sample.table.counts is None else sample.table.observations,
        events=_events(problem),
        memorised=training.memorised,
    )
    return FitState(model, posterior, details, group_effects), training


def _events(problem: Problem) -> tuple[int, ...]:
    family, response = problem.family, problem.response
    sizes = response.sizes(problem.sample.table.sampled)
    each = (family.events(response, part) for part in range(len(family.parts)))
    return tuple(round(float(sizes @ own)) for own in each if own is not None)


def _linear_terms(context: FitContext) -> list[Linear]:
    """Those of each linear predictor."""
    found = [(term.bare, term.width) for term, _ in context.learnt]
    return [term for term, width in found if isinstance(term, Linear) for _ in range(width // term.width)]


def _learn(learners: list[Learner], context: FitContext, steps: list[Step]) -> FitContext:
    """Let each term learn in turn, and add that to ``steps``."""
    for learner in [one.load(context.run.progress) for one in learners]:
        before = replace(context, groups=joined_groups(context.groups, learner.image_links))
        with _blas_threads(context.regression):
            context = learner.learn(before)
        steps.append(Step(learner, before, context))
    return context


def _solve(laplace: Laplace, problem: Problem, method: Method, run: Run) -> Solution:
    if _is_exact(laplace, method):
        raise SemiregError(f"{_NO_NOISE}, so its SD has no posterior. {_NO_NOISE_ADVICE}")
    solution = allow_for_dependence(
        solve(method, laplace, run), laplace, problem.clusters, problem.sample.table.sampled
    )
    posterior, notices = solution.posterior, solution.notices
    if not np.isfinite(posterior.covariance).all():
        raise SemiregError("the fit broke down numerically. Look for extreme values, or simplify the model.")
    if not solution.converged and not solution.sampler:  # a sampler has said so in its own terms
        text = "the fit did not converge, so its estimates may be wrong. Simplify the model."
        notices += (Notice("not_converged", text),)
    return replace(solution, notices=notices)


def _solve_each(
    tables: Iterable[tuple[Table, Regression]], laplace: Laplace, problem: Problem, method: Method, run: Run
) -> tuple[Solution, Laplace, Table, EffectDraws | None]:
    """The solution pooled over completed tables; the last one's fit, and that table; the pooled effects."""
    solutions, gammas, effect_means = [], [], []
    for table, regression in tables:
        # The last imputation's weights are a nearer start than those that fit a constant.
        start, groupings = laplace.mode[regression.layout.linear], problem.random.groupings(table)
        started = replace(regression, start=start, groupings=groupings)
        laplace = tuned(started, problem.working_clusters, method.samples_scales)
        laplace = replace(laplace, regression=replace(laplace.regression, start=regression.start))
        solutions.append(_solve(laplace, problem, method, run))
        gammas.append(laplace.gamma)
        if groupings:
            each = laplace.likelihood.effects(solutions[-1].posterior.mean).each
            effect_means.append(np.concatenate([own.effects.ravel() for own in each]))
    solution = pooled_solution(solutions, run.seed)
    if effects := _effects(laplace, solution.posterior, method, run):
        parameters = np.array([own.posterior.mean for own in solutions])
        effects = pooled_effects(effects, np.array(effect_means), parameters)
    return solution, replace(laplace, gamma=np.mean(gammas, 0)), table, effects


def _effects(laplace: Laplace, posterior: Posterior, method: Method, run: Run) -> EffectDraws | None:
    if not laplace.regression.groupings:
        return None
    return effect_draws(laplace.likelihood, posterior, method.samples_scales, run.seed)


def _is_exact(laplace: Laplace, method: Method) -> bool:
    """Whether the outcome has no noise. Its SD then runs to zero, and has no posterior to sample."""
    regression = laplace.regression
    if not (method.samples_scales and regression.family.link.is_linear):
        return False
    information = np.atleast_2d(row_information(regression, laplace.mode))[0]
    size = max(np.abs(np.atleast_2d(regression.link(laplace.mode))[0]).max(), regression.effect_scale)
    return bool((information * (_ROUNDING * size) ** 2 > regression.response.weights).any())


def _at_exact_fit(estimate: Laplace, problem: Problem, run: Run) -> Solution:
    """The normal approximation at the ``estimate``, whose SD stops just above zero."""
    solution = _solve(estimate, problem, EvidenceARD(), run)
    notice = Notice("no_noise", f"{_NO_NOISE}, so its intervals have no width. {_NO_NOISE_ADVICE}")
    return replace(solution, diagnostics={}, notices=(notice, *solution.notices))


def _title(method: Method, solution: Solution) -> str:
    if solution.refitted is None:
        return method.title
    parts = "estimates and errors" if solution.refitted.regression.family.least_squares else "errors"
    return f"{method.title}; REML {parts}"


def _group_average(
    model: Model, posterior: Posterior, effects: GroupEffects, rows: TrainingRows, method: Method
) -> GroupAverage:
    assert rows.group_codes is not None
    point, ratios, layout = posterior.mean, np.ones(len(model.groupings)), model.layout
    if method.samples_scales:
        each = zip(layout.covariances, layout.covariance_spans, strict=True)
        ratios = effects.spreads() / [(own.factor(point[span]) ** 2).sum() for own, span in each]
    average = GroupAverage(ratios, np.zeros(len(ratios)), point)
    variances = average.variances(model.random_part, point[None], rows.design.random)[:, 0, :, 0]
    eta = rows.design.offset + rows.design.values @ point[layout.weights]
    return average.matched(
        model.family, rows.response, eta, model.aux(point[None]), variances, rows.group_codes
    )


def _not_normal(model: Model) -> Notice:
    other = model.family.overdispersed_alternative
    text = (
        "the random intercepts are far from normal, as when many groups never have an event. Predictions for "
        "new groups were matched to the observed mean, and their intervals are rough. Use groups= instead"
    )
    return Notice("intercepts_not_normal", text + (f", with family={other!r}." if other else "."))


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _blas_threads(regression: Regression) -> AbstractContextManager[object]:
    return _thread_pools().limit(limits=1 if regression.width < _WIDE else None, user_api="blas")
