"""The linear coefficients and the other parameters, in the user's units."""

import numpy as np
import pandas as pd
from scipy.special import stdtr

from semireg.errors import SemiregError, check_fraction
from semireg.inference.evidence import PRUNED
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.results.by_part import PART, flat
from semireg.terms.base import Relevance
from semireg.util.arrays import Array


def limits(alpha: float) -> list[float]:
    check_fraction("alpha", alpha)
    return [alpha / 2, 1 - alpha / 2]


def names(state: FitState) -> pd.Index:
    """The coefficients' names; with several predictors, their parts and names."""
    if each := parts(state):
        pairs = [(name, own) for name, part in each.items() for own in names(part.state)]
        return pd.MultiIndex.from_tuples(pairs, names=[PART, None])
    return pd.Index(list(state.model.linear.coefficients), dtype=str)


def rows(state: FitState) -> Array:
    """The matrix that turns the linear weights into the coefficients."""
    if each := parts(state).values():
        return np.vstack(
            [rows(own) @ matrix[own.model.layout.linear, state.model.layout.linear] for own, matrix in each]
        )
    return state.model.linear.to_user[list(state.model.linear.coefficients.values())]


def pruned(state: FitState) -> Array:
    """Which coefficients rest on pruned weights alone."""
    if each := parts(state).values():
        return np.concatenate([pruned(part.state) for part in each])
    model = state.model
    return model.linear.pruned(state.details.gamma[model.block_spans[0]])


def estimates(state: FitState, probabilities: list[float]) -> pd.DataFrame:
    """Columns ``mean``, ``sd`` and each quantile. A pruned coefficient is 0, and has no spread to report."""
    matrix = rows(state)
    found = np.insert(state.posterior.summarise(matrix, probabilities), 1, state.posterior.sd(matrix), axis=1)
    found[pruned(state)] = [0.0, *[np.nan] * (1 + len(probabilities))]
    return pd.DataFrame(found, names(state), ["mean", "sd", *probabilities])


def covariance(state: FitState) -> pd.DataFrame:
    matrix, index = rows(state), names(state)
    matrix[pruned(state)] = np.nan
    linear = state.model.layout.linear
    return pd.DataFrame(matrix @ state.posterior.covariance[linear, linear] @ matrix.T, index, index)


def coefficient_draws(state: FitState) -> pd.DataFrame:
    matrix = rows(state)
    return pd.DataFrame(
        state.posterior.draws[:, state.model.layout.linear] @ matrix.T,
        columns=list(map(flat, names(state))),
    )


def p_values(state: FitState) -> pd.Series:
    found, df = estimates(state, []), state.posterior.degrees(rows(state))
    return pd.Series(2 * stdtr(df, -(found["mean"] / found["sd"]).abs()), found.index)


def scale_draws(state: FitState, parameters: Array | None = None) -> pd.DataFrame:
    """The family's parameters and the random effects', for each draw or each row of ``parameters``."""
    model, posterior = state.model, state.posterior
    parameters = posterior.draws if parameters is None else parameters
    linear = model.linear
    intercept = parameters[:, : linear.width] @ linear.to_user[0]
    named = model.random_part.scales(parameters)
    return pd.DataFrame(
        model.family.scales(model.aux(parameters), intercept) | named, pd.RangeIndex(len(parameters))
    )


def scales(state: FitState) -> pd.Series:
    at_mode = not state.details.samples_scales
    return scale_draws(state, state.posterior.mean[None] if at_mode else None).mean().astype(float)


def all_draws(state: FitState) -> pd.DataFrame:
    """The coefficients' draws, then the scales'. A scale gives way if a predictor has its name."""
    draws = coefficient_draws(state)
    others = scale_draws(state).rename(columns={name: f"{name} (scale)" for name in draws})
    return pd.concat([draws, others], axis=1)


def is_pruned(state: FitState, column: str) -> bool:
    """Whether ARD switched off every path from this column, which leaves no spread to report."""
    paths = [(term, gamma) for term, gamma in state.terms_with_gamma() if column in term.inputs]
    return not state.details.samples_scales and all(term.has_pruned(column, gamma) for term, gamma in paths)


def relevance(state: FitState) -> pd.DataFrame:
    model, details = state.model, state.details
    if not details.ard:
        raise SemiregError(f"relevance() needs a fit with method='evidence_ard', not {details.method!r}.")
    by_input: dict[str, dict[str, list[Relevance]]] = {}
    for term, blocks in zip(model.terms, model.block_spans, strict=True):
        for label, own in term.relevance(details.gamma[blocks], state.posterior.block_sds[0, blocks]).items():
            by_input.setdefault(label, {}).setdefault(term.label, []).append(own)
    found = {
        f"{label} in {term}" if place else label: Relevance.joined(each)
        for label, terms in by_input.items()
        for place, (term, each) in enumerate(terms.items())
    }
    table = pd.DataFrame.from_dict(found, orient="index", columns=["alpha", "gamma"]).rename_axis("input")
    table = table.assign(pruned=table["gamma"] < PRUNED).sort_values(["pruned", "alpha"], kind="stable")
    return table.assign(rank=np.arange(1, len(table) + 1))[["alpha", "gamma", "rank", "pruned"]]
