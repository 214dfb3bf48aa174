"""The linear coefficients and the other parameters, in the user's units."""

from collections.abc import Mapping
from numbers import Real
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import stdtr

from semireg.errors import SemiregError, check_choice, check_fraction, suggestion
from semireg.inference.evidence import PRUNED
from semireg.model.state import FitState
from semireg.terms.base import Relevance
from semireg.util.arrays import Array

type Per = Literal["sd"] | Mapping[str, float | Literal["sd"]] | None  # the units of ratios

_BANDWIDTH = 0.4  # of the kernel that finds a ratio's mode, in SDs


def limits(alpha: float) -> list[float]:
    check_fraction("alpha", alpha)
    return [alpha / 2, 1 - alpha / 2]


def rows(state: FitState) -> Array:
    """The matrix that turns the linear weights into the coefficients."""
    return state.model.linear.to_user[list(state.model.linear.coefficients.values())]


def pruned(state: FitState) -> Array:
    """Which coefficients rest on pruned weights alone."""
    model = state.model
    return model.linear.pruned(state.details.gamma[model.block_spans[0]])


def estimates(state: FitState, probabilities: list[float]) -> pd.DataFrame:
    """Columns ``mean``, ``sd`` and each quantile. A pruned coefficient is 0, and has no spread to report."""
    found = np.insert(
        state.posterior.summarise(rows(state), probabilities), 1, state.posterior.sd(rows(state)), axis=1
    )
    found[pruned(state)] = [0.0, *[np.nan] * (1 + len(probabilities))]
    return pd.DataFrame(
        found, pd.Index(list(state.model.linear.coefficients), dtype=str), ["mean", "sd", *probabilities]
    )


def covariance(state: FitState) -> pd.DataFrame:
    matrix, names = rows(state), list(state.model.linear.coefficients)
    matrix[pruned(state)] = np.nan
    linear = state.model.layout.linear
    return pd.DataFrame(matrix @ state.posterior.covariance[linear, linear] @ matrix.T, names, names)


def coefficient_draws(state: FitState) -> pd.DataFrame:
    matrix = rows(state)
    return pd.DataFrame(
        state.posterior.draws[:, state.model.layout.linear] @ matrix.T,
        columns=list(state.model.linear.coefficients),
    )


def p_values(state: FitState) -> pd.Series:
    found = estimates(state, [])
    return pd.Series(2 * stdtr(state.posterior.df, -(found["mean"] / found["sd"]).abs()), found.index)


def scale_draws(state: FitState, parameters: Array | None = None) -> pd.DataFrame:
    """The family's parameters and the random intercepts' SDs, for each draw or each row of ``parameters``."""
    model, posterior = state.model, state.posterior
    parameters = posterior.draws if parameters is None else parameters
    linear = model.linear
    intercept = parameters[:, model.layout.linear] @ linear.to_user[0]
    sds = model.group_sds(parameters, posterior.block_sds)
    named = {f"sd({grouping.name})": sd for grouping, sd in zip(model.groupings, sds, strict=True)}
    return pd.DataFrame(
        model.family.scales(model.aux(parameters), intercept) | named, pd.RangeIndex(len(parameters))
    )


def scales(state: FitState) -> pd.Series:
    at_mode = not state.details.samples_scales
    return scale_draws(state, state.posterior.mean[None] if at_mode else None).mean().astype(float)


def _check_ratio(state: FitState, wanted: str) -> None:
    family = state.model.family
    if family.ratio != wanted:
        instead = (
            f"{family.ratio}s()" if family.ratio else "params and conf_int(): its effects are differences"
        )
        raise SemiregError(f"family={family.name!r} has no {wanted.replace('_', ' ')}s. Use {instead}.")


def ratios(state: FitState, name: str, alpha: float, per: Per, kind: str) -> pd.DataFrame:
    _check_ratio(state, name)
    check_choice("kind", kind, ("eti", "hdi"))
    low, high = limits(alpha)
    linear = state.model.linear
    # With 0 + site, each level's coefficient is a log odds, not a ratio.
    shown = ~linear.constant[list(state.model.linear.coefficients.values())]
    per_row, found = units(state, per)[shown, None], estimates(state, [0.5, low, high])[shown]
    if kind == "eti":
        logs = found.to_numpy()[:, 2:] * per_row
        logs[:, 1:].sort(axis=1)
    else:
        draws = coefficient_draws(state).to_numpy().T[shown] * per_row
        logs = np.array([_highest_density(row, 1 - alpha) for row in draws]).reshape(-1, 3)
    off = pruned(state)[shown]
    logs[off] = np.nan
    with np.errstate(over="ignore"):
        table = pd.DataFrame(np.exp(logs), found.index, [name, "lower", "upper"])
    if state.model.groupings:
        table.index.name = f"within {state.model.groupings[0].name}"
    return table.assign(pruned=off) if off.any() else table


def units(state: FitState, per: Per) -> Array:
    linear = state.model.linear
    numeric = [not owner.is_categorical for owner in linear.owners]
    count = state.details.nobs
    sds = dict(
        zip(linear.names, np.where(numeric, linear.spread * np.sqrt(count / (count - 1)), 1.0), strict=True)
    )
    if per is None or (isinstance(per, str) and per == "sd"):
        per = dict.fromkeys(state.model.linear.coefficients, per or 1.0)
    if not isinstance(per, Mapping):
        raise SemiregError(f"per must be 'sd' or a dict such as {{'age': 10}}, not {per!r}.")
    for key, unit in per.items():
        if key not in state.model.linear.coefficients:
            raise SemiregError(
                f"per names {key!r}, which is no linear coefficient. "
                f"{suggestion(key, state.model.linear.coefficients)}"
            )
        if unit != "sd" and not (isinstance(unit, Real) and 0 < abs(float(unit)) < np.inf):
            raise SemiregError(f"per[{key!r}] must be 'sd' or a number other than zero, not {unit!r}.")
    return np.array(
        [
            sds[name] if per.get(name) == "sd" else per.get(name, 1.0)
            for name in state.model.linear.coefficients
        ],
        float,
    )


def _highest_density(log_draws: Array, mass: float) -> tuple[float, float, float]:
    """The logs of the mode and of the shortest interval of ``exp(log_draws)``."""
    ordered, count = np.sort(log_draws), len(log_draws)
    ratio, inside = np.exp(ordered - ordered[-1]), min(int(np.ceil(mass * count)), count - 1)
    start = np.argmin(ratio[inside:] - ratio[: count - inside])
    # A kernel estimate of the log's density, tilted to be the ratio's. Shrinking keeps the variance.
    centre, bandwidth = ordered.mean(), _BANDWIDTH * ordered.std() + 1e-300
    grid = np.linspace(ordered[0], ordered[start + inside], 400)
    shrunk = centre + (ordered - centre) * np.sqrt(1 - _BANDWIDTH**2)
    density = np.exp(-(((grid[:, None] - shrunk) / bandwidth) ** 2) / 2).sum(1)
    mode = grid[np.argmax(np.log(density + 1e-300) - grid)]
    return max(mode, ordered[start]), ordered[start], ordered[start + inside]


def relevance(state: FitState) -> pd.DataFrame:
    model, details = state.model, state.details
    if not details.ard:
        raise SemiregError(f"relevance() needs a fit with method='evidence_ard', not {details.method!r}.")
    found: dict[str, Relevance] = {}
    for term, blocks in zip(model.terms, model.block_spans, strict=True):
        for label, own in term.relevance(details.gamma[blocks], state.posterior.block_sds[0, blocks]).items():
            found[f"{label} in {term.label}" if label in found else label] = own
    table = pd.DataFrame.from_dict(found, orient="index", columns=["alpha", "gamma"]).rename_axis("input")
    table = table.assign(pruned=table["gamma"] < PRUNED).sort_values(["pruned", "alpha"], kind="stable")
    return table.assign(rank=np.arange(1, len(table) + 1))[["alpha", "gamma", "rank", "pruned"]]
