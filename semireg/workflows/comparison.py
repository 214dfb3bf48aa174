"""``compare``: several fits on the same rows."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from semireg.data.source import Data
from semireg.errors import SemiregError
from semireg.evaluation import held_out, scoring
from semireg.fitted import Fit
from semireg.results.coefficients import limits


def compare(
    fits: Mapping[str, Fit],
    data: Data,
    groups: str | None = None,
    *,
    threshold: float | Mapping[str, float] | None = None,
    alpha: float = 0.05,
    seed: int = 0,
) -> pd.DataFrame:
    """Score models of one outcome on the rows that all of them can predict.

    The result is indexed by model and score. Beside the columns of ``Fit.evaluate`` it has each model's
    paired ``difference`` from the first, with ``difference_lower``, ``difference_upper`` and a two-sided
    ``p_value``. For the AUC without ``groups``, that is DeLong's test.

    Args:
        fits: Models by name. The first is the reference.
        data: Rows that none of them was fitted on.
        groups: A column that names the patient. Intervals then come from resampling patients.
        threshold: One cut-off, or a dict with each model's.
        alpha: One minus the intervals' level.
        seed: For the resampling.
    """
    if not (isinstance(fits, Mapping) and fits and all(isinstance(fit, Fit) for fit in fits.values())):
        raise SemiregError("compare() takes a dict of fits by name, such as {'age': fit1, 'image': fit2}.")
    limits(alpha)
    cuts: Any = threshold if isinstance(threshold, Mapping) else dict.fromkeys(fits, threshold)
    for name, fit in fits.items() if threshold is not None else ():
        if name not in cuts:
            raise SemiregError(f"threshold= has no cut-off for {name!r}. Give one for each model.")
        held_out.check_cut_off(fit._state.model.family, "threshold", cuts[name])
    found, codes = held_out.read([fit._state for fit in fits.values()], data, groups)
    models = {name: rows.cut(cuts[name]) for name, rows in zip(fits, found, strict=True)}
    return scoring.comparison(models, codes, alpha, seed)
