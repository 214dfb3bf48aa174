"""How a coefficient beside an image depends on the confounding that the image's readers missed."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from semireg.errors import SemiregError, check_choice
from semireg.model.allowance import Allowance
from semireg.model.parts import one_part, parts
from semireg.model.state import FitState
from semireg.results import coefficients
from semireg.results.comparisons import Per, comparisons
from semireg.results.report import Report

type Coefficient = str | tuple[Hashable, str]  # with its part, if the model has several

_STEPS = 20
_SHORTEST_RANGE, _LONGEST_RANGE = 2, 10  # of ``unread``; between these it reaches just past the tipping point


def adjustments(state: FitState, allowance: Allowance) -> pd.DataFrame:
    """For each slope: its value ``without`` and ``with`` the image, the latter's ``sd``, and what the image
    ``removed``. None of these includes the allowance.
    """
    model, rows = state.model, coefficients.rows(state)
    reported, removed = coefficients.estimates(state, []), rows @ allowance.removed[model.layout.linear]
    found = pd.DataFrame(
        {
            "without": rows @ allowance.without_image[model.layout.linear],
            "with": reported["mean"] + allowance.unread * removed,
            "sd": np.sqrt((reported["sd"] ** 2 - (allowance.sd * removed) ** 2).clip(0)),
            "removed": removed,
        }
    )
    is_intercept = model.linear.constant[list(model.linear.coefficients.values())]
    return found[~is_intercept & ~coefficients.pruned(state)]


def sensitivity(state: FitState, name: Coefficient, per: Per | float, alpha: float) -> Report:
    if isinstance(name, tuple) and len(name) == 2:
        state, name = one_part(state, name[0]), name[1]
    elif each := list(parts(state)):
        raise SemiregError(
            f"this model has several parts, so name one with the coefficient, as in {(each[0], name)!r}."
        )
    allowance, ratio = state.model.allowance, state.model.family.ratio
    if allowance is None:
        raise SemiregError(
            "sensitivity() needs a cnn() term whose last layer is not 'fixed', and this model has none. "
            "If it was saved by semireg 0.1, fit it again."
        )
    slopes = adjustments(state, allowance)
    check_choice("name", name, list(slopes.index))
    slope = slopes.loc[name]
    compared = comparisons(state, {name: per} if isinstance(per, int | float) else per)[name]
    if not compared.order:
        raise SemiregError(f"sensitivity() needs a coefficient that is an effect. {name}: {compared.text}.")
    unit = compared.unit
    row = state.model.linear.to_user[[state.model.linear.coefficients[name]]]
    margin = slope["sd"] * state.posterior.critical_values(row, coefficients.limits(alpha))[0, 1]

    tipping_point = _tipping_point(slope["with"], margin, slope["removed"])
    reach = (
        max(np.ceil(tipping_point), _SHORTEST_RANGE) if tipping_point <= _LONGEST_RANGE else _SHORTEST_RANGE
    )
    unread = reach * np.arange(_STEPS + 1) / _STEPS
    centre = unit * (slope["with"] - unread * slope["removed"])
    values = centre[:, None] + abs(unit) * margin * np.array([0, -1, 1])
    with np.errstate(over="ignore"):
        table = pd.DataFrame(
            np.exp(values) if ratio else values,
            pd.Index(unread, name="unread"),
            [ratio or "difference", "lower", "upper"],
        )
    table.attrs = {"tipping_point": tipping_point, "allowed": allowance.unread, "allowed_sd": allowance.sd}
    return Report.of(table, state.model.modelled, notes=[f"{name}: {compared.in_words(table.columns[0])}."])


def _tipping_point(estimate: float, margin: float, removed: float) -> float:
    """The least ``unread`` at which ``estimate - unread * removed`` is within ``margin`` of zero."""
    if abs(estimate) <= margin:
        return 0.0
    if estimate * removed <= 0:
        return np.inf
    return float((abs(estimate) - margin) / abs(removed))
