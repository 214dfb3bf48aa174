"""Tables of the linear terms' effects: odds ratios, rate ratios or differences."""

import numpy as np
import pandas as pd

from semireg.errors import SemiregError, check_choice
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.results import coefficients
from semireg.results.by_part import by_part
from semireg.results.comparisons import Per, check_per, comparisons, per_of
from semireg.results.report import Report
from semireg.util.arrays import Array

_BANDWIDTH = 0.4  # of the kernel that finds a ratio's mode, in SDs
_POINTS = 400  # at which the mode is sought
_TINY = float(np.finfo(float).tiny)


def ratios(state: FitState, name: str, alpha: float, per: Per, kind: str) -> Report:
    """``name`` is the ratio that the caller asks for, which must be the family's."""
    family = state.model.family
    if family.ratio != name:
        instead = (
            f"{family.ratio}s()" if family.ratio else "params and conf_int(): its effects are differences"
        )
        raise SemiregError(f"family={family.name!r} has no {name.replace('_', ' ')}s. Use {instead}.")
    check_choice("kind", kind, ("eti", "hdi"))
    return linear_effects(state, alpha, per, highest_density=kind == "hdi")


def linear_effects(state: FitState, alpha: float, per: Per, highest_density: bool = False) -> Report:
    """The family's ratios, or else differences. A coefficient that is pruned, or is no effect, has NaN."""
    if each := parts(state).values():
        check_per(per, [part.state.model.linear for part in each])
        return by_part(
            state, lambda own: linear_effects(own, alpha, per_of(per, own.model.linear), highest_density)
        )
    model, compared = state.model, comparisons(state, per)
    # With 0 + site, each level's coefficient is a log odds, not a ratio.
    shown = ~model.linear.constant[list(model.linear.coefficients.values())]
    units = np.array([one.unit for one in compared.values()])[:, None]
    found = coefficients.estimates(state, [0.5, *coefficients.limits(alpha)])
    if highest_density:
        draws = coefficients.coefficient_draws(state).to_numpy().T * units
        values = np.array([_highest_density(row, 1 - alpha) for row in draws]).reshape(-1, 3)
    else:
        values = found.to_numpy()[:, 2:] * units
        values[:, 1:].sort(axis=1)  # a negative unit turns the interval round
    pruned = coefficients.pruned(state)
    values[pruned | np.array([one.order == 0 for one in compared.values()], bool)] = np.nan
    name = model.family.ratio or "difference"
    with np.errstate(over="ignore"):
        values = np.exp(values) if model.family.ratio else values
    table = pd.DataFrame(values[shown], found.index[shown], [name, "lower", "upper"])
    if model.groupings and model.family.ratio:
        table = table.rename_axis(f"within {model.groupings[0].name}")
    if pruned[shown].any():
        table["pruned"] = pruned[shown]
    return Report.of(table, model.modelled, {row: compared[row].in_words(name) for row in table.index})


def _highest_density(log_draws: Array, mass: float) -> tuple[float, float, float]:
    """The logs of the mode and of the shortest interval of ``exp(log_draws)``."""
    ordered, count = np.sort(log_draws), len(log_draws)
    ratio, inside = np.exp(ordered - ordered[-1]), min(int(np.ceil(mass * count)), count - 1)
    start = np.argmin(ratio[inside:] - ratio[: count - inside])
    # A kernel estimate of the log's density, tilted to be the ratio's. Shrinking keeps the variance.
    centre, bandwidth = ordered.mean(), _BANDWIDTH * ordered.std() + _TINY
    grid = np.linspace(ordered[0], ordered[start + inside], _POINTS)
    shrunk = centre + (ordered - centre) * np.sqrt(1 - _BANDWIDTH**2)
    density = np.exp(-(((grid[:, None] - shrunk) / bandwidth) ** 2) / 2).sum(1)
    mode = grid[np.argmax(np.log(density + _TINY) - grid)]
    return max(mode, ordered[start]), ordered[start], ordered[start + inside]
