"""The linear coefficients and the other parameters, in the user's units."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from semireg.arrays import Array
from semireg.errors import SemiregError, check_choice, check_fraction, suggestion
from semireg.numerics.laplace import PRUNED
from semireg.report.details import Fitted
from semireg.terms.mlp import Network


def limits(alpha: float) -> list[float]:
    check_fraction("alpha", alpha)
    return [alpha / 2, 1 - alpha / 2]


def rows(fitted: Fitted) -> Array:
    """The matrix that turns the linear weights into the coefficients."""
    return fitted.model.linear.to_user[list(fitted.model.coefficients.values())]


def pruned(fitted: Fitted) -> Array:
    """Which coefficients rest on pruned weights alone."""
    details, matrix = fitted.details, rows(fitted)
    on = [
        not b.learnt or b.floor > 0 or gamma >= PRUNED
        for b, gamma in zip(details.blocks, details.gamma, strict=True)
    ]
    weights = np.repeat(on, [block.size for block in details.blocks])[: matrix.shape[1]]
    return np.count_nonzero(matrix[:, weights], axis=1) == 0


def estimates(fitted: Fitted, probabilities: list[float]) -> pd.DataFrame:
    """Columns ``mean``, ``sd`` and each quantile. A pruned coefficient is 0, and has no spread to report."""
    found = np.insert(
        fitted.posterior.summarise(rows(fitted), probabilities), 1, fitted.posterior.sd(rows(fitted)), axis=1
    )
    found[pruned(fitted)] = [0.0, *[np.nan] * (1 + len(probabilities))]
    return pd.DataFrame(
        found, pd.Index(list(fitted.model.coefficients), dtype=str), ["mean", "sd", *probabilities]
    )


def covariance(fitted: Fitted) -> pd.DataFrame:
    matrix, names = rows(fitted), list(fitted.model.coefficients)
    matrix[pruned(fitted)] = np.nan
    size = matrix.shape[1]
    return pd.DataFrame(matrix @ fitted.posterior.covariance[:size, :size] @ matrix.T, names, names)


def coefficient_draws(fitted: Fitted) -> pd.DataFrame:
    matrix = rows(fitted)
    return pd.DataFrame(
        fitted.posterior.draws[:, : matrix.shape[1]] @ matrix.T, columns=list(fitted.model.coefficients)
    )


def p_values(fitted: Fitted) -> pd.Series:
    from scipy import stats

    found = estimates(fitted, [])
    return pd.Series(2 * stats.t.sf((found["mean"] / found["sd"]).abs(), fitted.posterior.df), found.index)


def scale_draws(fitted: Fitted, parameters: Array | None = None) -> pd.DataFrame:
    """The family's parameters and the random intercepts' SDs, for each draw or each row of ``parameters``."""
    model, posterior = fitted.model, fitted.posterior
    parameters = posterior.draws if parameters is None else parameters
    linear = model.linear
    intercept = parameters[:, : len(linear.names)] @ linear.to_user[0]
    sds = model.group_sds(parameters, posterior.block_sds)
    named = {f"sd({grouping.name})": sd for grouping, sd in zip(model.groupings, sds, strict=True)}
    return pd.DataFrame(
        model.family.scales(model.aux(parameters), intercept) | named, pd.RangeIndex(len(parameters))
    )


def scales(fitted: Fitted) -> pd.Series:
    at_mode = fitted.details.method in ("mle", "evidence_ard")
    return scale_draws(fitted, fitted.posterior.mean[None] if at_mode else None).mean().astype(float)


def _check_ratio(fitted: Fitted, wanted: str) -> None:
    family = fitted.model.family
    if family.ratio != wanted:
        instead = (
            f"{family.ratio}s()" if family.ratio else "params and conf_int(): its effects are differences"
        )
        raise SemiregError(f"family={family.name!r} has no {wanted.replace('_', ' ')}s. Use {instead}.")


def ratios(fitted: Fitted, name: str, alpha: float, per: Any, kind: str) -> pd.DataFrame:
    _check_ratio(fitted, name)
    check_choice("kind", kind, ("eti", "hdi"))
    low, high = limits(alpha)
    linear = fitted.model.linear
    # With 0 + site, each level's coefficient is a log odds, not a ratio.
    shown = ~linear.constant[list(fitted.model.coefficients.values())]
    units, found = _units(fitted, per)[shown, None], estimates(fitted, [0.5, low, high])[shown]
    if kind == "eti":
        logs = found.to_numpy()[:, 2:] * units
        logs[:, 1:].sort(axis=1)
    else:
        draws = coefficient_draws(fitted).to_numpy().T[shown] * units
        logs = np.array([_highest_density(row, 1 - alpha) for row in draws]).reshape(-1, 3)
    off = pruned(fitted)[shown]
    logs[off] = np.nan
    with np.errstate(over="ignore"):
        table = pd.DataFrame(np.exp(logs), found.index, [name, "lower", "upper"])
    if fitted.model.groupings:
        table.index.name = f"within {fitted.model.groupings[0].name}"
    return table.assign(pruned=off) if off.any() else table


def _units(fitted: Fitted, per: Any) -> Array:
    linear = fitted.model.linear
    numeric = [not all(factor.levels for factor in owner.factors) for owner in linear.owners]
    count = fitted.details.nobs
    sds = dict(
        zip(linear.names, np.where(numeric, linear.spread * np.sqrt(count / (count - 1)), 1.0), strict=True)
    )
    if per is None or (isinstance(per, str) and per == "sd"):
        per = dict.fromkeys(fitted.model.coefficients, per or 1.0)
    if not isinstance(per, Mapping):
        raise SemiregError(f"per must be 'sd' or a dict such as {{'age': 10}}, not {per!r}.")
    for key, unit in per.items():
        if key not in fitted.model.coefficients:
            raise SemiregError(
                f"per names {key!r}, which is no linear coefficient. "
                f"{suggestion(key, fitted.model.coefficients)}"
            )
        if unit != "sd" and not (isinstance(unit, Real) and 0 < abs(float(unit)) < np.inf):
            raise SemiregError(f"per[{key!r}] must be 'sd' or a number other than zero, not {unit!r}.")
    return np.array(
        [sds[name] if per.get(name) == "sd" else per.get(name, 1.0) for name in fitted.model.coefficients],
        float,
    )


def _highest_density(log_draws: Array, mass: float) -> tuple[float, float, float]:
    """The logs of the mode and of the shortest interval of ``exp(log_draws)``."""
    ordered, count = np.sort(log_draws), len(log_draws)
    ratio, inside = np.exp(ordered - ordered[-1]), min(int(np.ceil(mass * count)), count - 1)
    start = np.argmin(ratio[inside:] - ratio[: count - inside])
    # A kernel estimate of the log's density, tilted to be the ratio's. Shrinking keeps the variance.
    centre, bandwidth = ordered.mean(), 0.4 * ordered.std() + 1e-300
    grid = np.linspace(ordered[0], ordered[start + inside], 400)
    shrunk = centre + (ordered - centre) * np.sqrt(1 - 0.4**2)
    density = np.exp(-(((grid[:, None] - shrunk) / bandwidth) ** 2) / 2).sum(1)
    mode = grid[np.argmax(np.log(density + 1e-300) - grid)]
    return max(mode, ordered[start]), ordered[start], ordered[start + inside]


def relevance(fitted: Fitted) -> pd.DataFrame:
    model, details = fitted.model, fitted.details
    if details.method != "evidence_ard":
        raise SemiregError(f"relevance() needs a fit with method='evidence_ard', not {details.method!r}.")
    found: dict[str, tuple[float, float]] = {}
    for label, columns in model.linear.terms.items():
        block = next((i for i, b in enumerate(details.blocks) if b.name == label and b.learnt), None)
        if block is not None and not model.linear.constant[columns[0]]:
            # Two-valued columns are scaled by their range; restate their precision per SD, like the others'.
            per_sd = (model.linear.spread * model.linear.scaling.diagonal())[columns].clip(max=1)
            found[label] = (
                fitted.posterior.block_sds[0, block] ** -2 / (per_sd**2).sum(),
                details.gamma[block],
            )
    for term in model.terms:
        if isinstance(term, Network):
            for factor, alpha, gamma in zip(term.inputs.factors, term.alpha, term.gamma, strict=True):
                label = factor.expression.label
                found[f"{label} in {term.label}" if label in found else label] = alpha, gamma
    table = pd.DataFrame.from_dict(found, orient="index", columns=["alpha", "gamma"]).rename_axis("input")
    table = table.assign(pruned=table["gamma"] < PRUNED).sort_values(["pruned", "alpha"], kind="stable")
    return table.assign(rank=np.arange(1, len(table) + 1))[["alpha", "gamma", "rank", "pruned"]]
