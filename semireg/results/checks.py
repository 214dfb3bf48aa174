"""``Fit.check``: a row for each assumption that the family makes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from semireg.errors import SemiregError
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results import assumptions
from semireg.results.joint_tests import Test
from semireg.results.proportional_hazards import proportional_hazards
from semireg.results.report import Report

LEVEL = 0.05
LARGE_SHIFT = 0.5  # SDs


class Check(NamedTuple):
    name: str
    statistic: float
    df: float
    p_value: float
    ok: bool


# Its tests, by what each is of. That of the whole model has the empty name.
type Checker = Callable[[FitState, TrainingRows], dict[str, Test]]


def check(state: FitState, training: TrainingRows | None) -> Report:
    if training is None:
        raise SemiregError(
            "check() needs the training rows, which a loaded, pooled or recalibrated model does not hold. "
            "Call it on the result of semireg.fit."
        )
    found, notes = [], []
    for name in state.model.family.assumptions:
        tests = CHECKS[name](state, training)
        found += [Check(f"{name}[{of}]" if of else name, *t, t.p_value > LEVEL) for of, t in tests.items()]
        if not tests:
            notes.append(f"{name} cannot be tested in this model with these rows.")
    if found:
        notes.append(f"ok is False where the data speak against the assumption at the {LEVEL:.0%} level.")
    if not state.posterior.is_frequentist:
        shift = assumptions.prior_influence(state, training)
        found.append(Check("prior_influence", shift, np.nan, np.nan, shift < LARGE_SHIFT))
        notes.append(
            f"prior_influence is the most that the prior moves a 95% limit, in SDs: ok below {LARGE_SHIFT}."
        )
    table = pd.DataFrame(found, columns=list(Check._fields)).set_index("name").rename_axis(None)
    table = table.astype({"statistic": float, "df": float, "p_value": float, "ok": bool})
    return Report.of(table, state.model.modelled, notes=notes or ["This model has no assumption to check."])


def _single(test: Callable[[FitState, TrainingRows], Test | None]) -> Checker:
    return lambda state, training: {"": found} if (found := test(state, training)) else {}


# By the names in ``Family.assumptions``. A test that the rows do not allow is left out.
CHECKS: dict[str, Checker] = {
    "proportional_hazards": proportional_hazards,
    "proportional_odds": _single(assumptions.proportional_odds),
    "dispersion": _single(assumptions.counts_dispersion),
}
