"""The path from a formula and data to a fitted model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from semireg.arrays import Array
from semireg.errors import SemiregError, listing
from semireg.families import Family
from semireg.language.formula import Formula
from semireg.methods import EvidenceARD
from semireg.methods.base import Method, Run
from semireg.model import Model, outcome_table
from semireg.numerics.laplace import Laplace, approximate
from semireg.numerics.regression import Regression
from semireg.numerics.sandwich import cluster_stretch
from semireg.numerics.separation import runaway_direction
from semireg.report.details import Details, Fitted, Training
from semireg.rows import Sample, choose_rows, counts
from semireg.source import Source
from semireg.table import Table
from semireg.terms import LEARNERS
from semireg.terms.base import Columns, Study, Term
from semireg.terms.coding import check_width
from semireg.terms.intercepts import Intercepts, group_levels, nested
from semireg.terms.linear import Linear, learn_linear
from semireg.terms.offset import learn_offset
from semireg.terms.prior import describe_priors, linear_regression, stated_priors
from semireg.terms.profile import TableProfile

FEW_CLUSTERS = 20


@dataclass(frozen=True)
class Options:
    method: Method
    family: type[Family]
    event: Any
    prior: Any
    groups: str | None
    missing: str


def read_sample(formula: Formula, source: Source, groups: str | None, missing: str) -> Sample:
    """The rows that a fit would use."""
    if groups in formula.outcome.columns:
        raise SemiregError(f"groups={groups!r} is the outcome. Name the column that identifies the patient.")
    grouping = dict.fromkeys([*formula.grouping(), *([groups] if groups is not None else [])], "group")
    return choose_rows(source, formula.roles(), formula.outcome.outcome_roles | grouping, missing)


def fit_model(formula: Formula, source: Source, options: Options, run: Run) -> tuple[Fitted, Training]:
    method, sample = options.method, read_sample(formula, source, options.groups, options.missing)
    table, outcome = sample.table, formula.outcome.freeze(sample.table)
    observed = outcome_table(outcome, table)
    if getattr(observed.columns[outcome.label], "ndim", 1) > 1:
        raise SemiregError(f"the outcome {outcome.label} must be one column.")
    family = options.family.learn(observed, outcome.label, options.event)
    y = family.encode(observed, outcome.label)

    calls = {
        name: [call for call in formula.calls if call.function == name] for name in ("|", "offset", *LEARNERS)
    }
    learning = [call for name in LEARNERS for call in calls[name]]
    intercepts = Intercepts.read(calls["|"], table)
    clusters = _clusters(table, options.groups, intercepts)
    # Smooths and networks are centred, and an ordinal model needs its first cutpoint.
    linear_terms = ((), *filter(None, formula.linear)) if family.name == "ordinal" else formula.linear
    linear, linear_design = learn_linear(linear_terms, table, needs_constant=bool(learning))
    if not linear.names:
        raise SemiregError("the formula has no coefficient to estimate. Add a term or the intercept.")
    stated = stated_priors(options.prior, linear, linear.names[family.name == "ordinal" :])
    if stated and method.default_prior == "flat":
        raise SemiregError("method='mle' uses no prior. Leave prior= out, or choose a Bayesian method.")

    terms: list[Term] = [learn_offset(call, table) for call in calls["offset"]]
    parts: list[Columns] = [term.columns(table) for term in terms]
    offset = sum((part.offset for part in parts), np.zeros(table.size))
    regression = linear_regression(linear, linear_design, family, y, offset, stated, method.default_prior)
    method.check()
    warnings = _warnings_about_rows(sample, clusters)
    with _blas_threads(regression):
        laplace = approximate(regression, method.samples_scales)
        warnings += _check_separation(laplace, linear, method)

    regression = replace(regression, group=intercepts.integrated)
    splits = intercepts.for_splits() if clusters is None else clusters
    sources = tuple(owner.inputs for owner in linear.owners)
    restarts = method.restarts if isinstance(method, EvidenceARD) else 3
    for learner in [LEARNERS[call.function](call, table, run.progress) for call in learning]:
        study = Study(
            table,
            regression,
            sources,
            splits,
            method.name,
            run.seed,
            run.device,
            run.progress,
            run.n_jobs,
            restarts,
        )
        with _blas_threads(regression):
            term, part = learner.learn(study)
        terms.append(term)
        parts.append(part)
        warnings += getattr(term, "warnings", ())
        regression = regression.extend(part.values, part.offset, term.blocks)
        check_width("the model", table.size, regression.width)
    regression = intercepts.complete(regression, method.samples_scales)

    with _blas_threads(regression):
        if learning or intercepts.groupings:
            laplace = approximate(regression, method.samples_scales)
        solution = method.solve(laplace, run)
        posterior = solution.posterior
        if clusters is not None:
            stretch = cluster_stretch(laplace, clusters, bayesian=posterior.df is None)
            posterior = posterior.stretched(stretch, float(clusters.max()))
        posterior, group_effects = intercepts.split(posterior, laplace)
    if not np.isfinite(posterior.covariance).all():
        raise SemiregError("the fit broke down numerically. Look for extreme values, or simplify the model.")
    warnings += solution.warnings
    if not solution.converged and not (solution.warnings and method.name == "mcmc"):
        warnings += (
            "the fit did not converge, so its estimates and intervals may be wrong. Simplify the model.",
        )

    inputs = tuple(
        tuple(dict.fromkeys(name for expression in call.expressions for name in expression.columns))
        for call in (*calls["offset"], *learning)
    )
    profile = TableProfile.learn(table, sample.variables)
    model = Model(
        formula.text,
        outcome,
        family,
        sample.variables,
        linear,
        tuple(terms),
        inputs,
        intercepts.groupings,
        profile,
    )
    details = Details(
        method=method.name,
        title=method.title,
        priors=describe_priors(regression, linear, stated, method.default_prior),
        nobs=table.size,
        total=sample.total,
        dropped=sample.dropped,
        imputed=sample.imputed,
        clustered_by=options.groups,
        clusters=0 if clusters is None else int(clusters.max() + 1),
        converged=solution.converged and not any("did not converge" in message for message in warnings),
        diagnostics=solution.diagnostics,
        warnings=warnings,
        blocks=regression.blocks,
        gamma=laplace.gamma,
        sampler=solution.sampler,
    )
    codes = np.column_stack([levels.codes for levels in intercepts.levels]) if intercepts.levels else None
    training = Training(table.index, y, model.join(linear_design, parts, posterior), codes)
    return Fitted(model, posterior, details, group_effects), training


def _clusters(table: Table, groups: str | None, intercepts: Intercepts) -> Array | None:
    """The independent units for cluster-robust intervals."""
    if groups is None:
        return None
    clusters, integrated = group_levels(table, (groups,)).codes, intercepts.integrated
    if clusters.max() == 0:
        raise SemiregError(
            f"groups={groups!r} has one value in the rows used. Name a column that tells patients apart."
        )
    if integrated is None or nested(integrated, clusters):
        return clusters
    if nested(clusters, integrated):
        return integrated
    raise SemiregError(
        f"groups={groups!r} cuts across (1 | {intercepts.groupings[0].name}), so neither gives independent clusters. "
        f"Write (1 | {groups}) in the formula instead."
    )


def _warnings_about_rows(sample: Sample, clusters: Array | None) -> tuple[str, ...]:
    found = []
    if sample.dropped:
        lost = sample.total - sample.table.size
        found.append(
            f"dropped {lost:,} of {sample.total:,} rows with missing values ({counts(sample.dropped)})."
        )
    if clusters is not None and (count := clusters.max() + 1) < FEW_CLUSTERS:
        found.append(
            f"cluster-robust intervals from only {count} groups are rough. Prefer a random intercept, (1 | group)."
        )
    return tuple(found)


def _check_separation(laplace: Laplace, linear: Linear, method: Method) -> tuple[str, ...]:
    direction = runaway_direction(laplace)
    if direction is None:
        return ()
    size = np.abs(linear.to_user @ direction) * linear.spread
    names = listing(name for name, part in zip(linear.names, size, strict=True) if part >= 0.05 * size.max())
    found = f"separation: {names} predicts the outcome perfectly in some rows, so the data set no limit on its size"
    if method.default_prior == "flat":
        raise SemiregError(
            f"{found} and maximum likelihood has no estimate. Merge levels, or use method='tmvi'."
        )
    return (f"{found}. The prior sets that limit.",)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def _blas_threads(regression: Regression) -> Iterator[None]:
    """Most products here are small, and handing them to threads costs more than doing them."""
    with _thread_pools().limit(limits=1 if regression.width < 300 else None, user_api="blas"):
        yield
