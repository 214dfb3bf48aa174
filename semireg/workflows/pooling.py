"""``pool``: one fit from fits to tables that were imputed elsewhere."""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass, replace

import numpy as np
from scipy.optimize import approx_fprime

from semireg.errors import SemiregError
from semireg.fitted import Fit
from semireg.inference.pooling import mean_diagnostics, pooled_posterior
from semireg.inference.posterior import Posterior
from semireg.model.state import FitState
from semireg.terms.linear import Linear
from semireg.terms.random_effects import RandomEffects
from semireg.util.records import Record, UserObject

_STEP = 1e-5  # of a forward difference in a covariance's parameters


def pool(fits: Iterable[Fit]) -> Fit:
    """Combine fits of one model to several imputed copies of one table, by Rubin's rules.

    Under ``mle`` the degrees of freedom are Barnard and Rubin's, as in mice. Posteriors are mixed. The result
    holds no training rows, as a loaded model does not.

    Raises:
        SemiregError: If the fits differ in more than their imputed values, or if a term such as ``s()``
            learnt its columns from those values.
    """
    each = list(fits) if isinstance(fits, Iterable) else []
    if len(each) < 2 or not all(isinstance(fit, Fit) for fit in each):
        raise SemiregError("pool() takes a list of two or more fits, one to each imputed table.")
    states = [fit._state for fit in each]
    if any(state.posterior.imputations > 1 for state in states):
        raise SemiregError("one of these fits is already pooled. Pass fits to complete tables.")
    first, details = states[0], [state.details for state in states]
    posterior = pooled_posterior([_on_weights_of(first, state) for state in states], seed=0)
    joined = replace(
        first.details,
        converged=all(own.converged for own in details),
        diagnostics=mean_diagnostics([own.diagnostics for own in details]),
        notices=tuple({notice.code: notice for own in details for notice in own.notices}.values()),
        gamma=np.mean([own.gamma for own in details], axis=0),
        sampler={},
        disclosures=tuple(dict.fromkeys(reason for own in details for reason in own.disclosures)),
    )
    return Fit(FitState(first.model, posterior, joined, None))


def _on_weights_of(first: FitState, state: FitState) -> Posterior:
    """Each fit has centred and scaled its linear columns by its own table."""
    for what, own, other in (
        ("formula", [term.label for term in state.model.terms], [term.label for term in first.model.terms]),
        ("method", state.details.method, first.details.method),
        ("outcome", (state.model.family, state.model.modelled), (first.model.family, first.model.modelled)),
        ("number of rows", state.details.nobs, first.details.nobs),
        ("groups", state.details.clustered_by, first.details.clustered_by),
        ("weights", state.model.weighting, first.model.weighting),
    ):
        if not _equal(own, other):
            raise SemiregError(f"these fits differ in their {what}, so they cannot be pooled.")
    matrix, mean = np.eye(first.model.layout.size), state.posterior.mean
    shift, covariances = np.zeros(len(matrix)), iter(first.model.layout.covariance_spans)
    for (base, span), term in zip(first.model.placed_terms(), state.model.terms, strict=True):
        wanted, found = base.bare, term.bare
        if type(wanted) is Linear and type(found) is Linear:
            if is_same := _equal(wanted.products, found.products):
                change = np.linalg.solve(wanted.to_user, found.to_user)
                matrix[span, span] = np.kron(np.eye(term.width // found.width), change)
        elif isinstance(wanted, RandomEffects) and isinstance(found, RandomEffects):
            place = next(covariances)
            if is_same := _equal(*([part.products for part in t.parts] for t in (wanted, found))):
                # The tables differ so little that this change is linear over the posterior.
                matrix[place, place] = approx_fprime(mean[place], found.restated, _STEP, wanted)
                shift[place] = found.restated(mean[place], wanted) - matrix[place, place] @ mean[place]
        else:
            is_same = _equal(base, term)
        if not is_same:
            raise SemiregError(
                f"the columns of {base.label} differ between these fits: the formulas differ, or a spline, "
                "scale() or a network learnt from the imputed values. Give knots and scales as numbers, or "
                "fit the incomplete table with missing='impute'."
            )
    posterior = state.posterior.mapped(matrix)
    return replace(posterior, mean=posterior.mean + shift, draws=posterior.draws + shift)


def _equal(a: object, b: object) -> bool:
    if isinstance(a, Record) and is_dataclass(a):
        return type(a) is type(b) and all(_equal(getattr(a, f.name), getattr(b, f.name)) for f in fields(a))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and bool(np.allclose(a, b, 1e-10, 1e-12))
    if isinstance(a, dict) and isinstance(b, dict):
        return _equal(list(a.items()), list(b.items()))
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_equal, a, b, strict=True))
    if isinstance(a, UserObject) and isinstance(b, UserObject):
        return a.name == b.name
    return type(a) is type(b) and a == b
