"""``compare``: several fits on the same rows."""

from collections.abc import Mapping

from semireg.data.source import Data
from semireg.errors import SemiregError
from semireg.evaluation import cut_offs, reading, scoring
from semireg.evaluation.reading import Groups
from semireg.fitted import Fit
from semireg.results.coefficients import limits
from semireg.results.report import Report


def compare(
    fits: Mapping[str, Fit],
    data: Data,
    groups: Groups = None,
    *,
    threshold: float | Mapping[str, float] | None = None,
    alpha: float = 0.05,
    seed: int = 0,
    horizon: float | None = None,
) -> Report:
    """Score models of one outcome on the rows that all of them can predict.

    The result is indexed by model and score. Beside the columns of ``Fit.evaluate`` it has each model's
    paired ``difference`` from the first, with ``difference_lower``, ``difference_upper`` and a two-sided
    ``p_value``. For the AUC without ``groups``, that is DeLong's test.

    It compares these fitted models, and not their formulas on other training samples. For a ``cnn()`` with
    several members, the differences also allow for the chance in its training.

    Args:
        fits: Models by name. The first is the reference.
        data: New rows. Training rows among them are treated as in ``Fit.evaluate``.
        groups: A column that names the patient. By default the fits', as in ``Fit.evaluate``.
        threshold: One cut-off, or a dict with each model's.
        alpha: One minus the intervals' level.
        seed: For the resampling.
        horizon: For survival, as in ``Fit.evaluate``.
    """
    if not (isinstance(fits, Mapping) and fits and all(isinstance(fit, Fit) for fit in fits.values())):
        raise SemiregError("compare() takes a dict of fits by name, such as {'age': fit1, 'image': fit2}.")
    limits(alpha)
    cuts = threshold if isinstance(threshold, Mapping) else dict.fromkeys(fits, threshold)
    for name, fit in fits.items() if threshold is not None else ():
        if name not in cuts:
            raise SemiregError(f"threshold= has no cut-off for {name!r}. Give one for each model.")
        cut_offs.check(fit._state.model.family, "threshold", cuts[name])
    found, codes, notes = reading.read(list(fits.values()), data, groups, jackknife=True, horizon=horizon)
    models = {name: rows.cut(cuts[name]) for name, rows in zip(fits, found, strict=True)}
    name, reference = next(iter(fits.items()))
    compared = f"Differences are from {name!r}, between these fitted models and not between their formulas."
    if any(rows.jackknife for rows in found):
        compared += " They allow for the chance in training an ensemble, by the spread of its members."
    return scoring.comparison(models, codes, alpha, seed, reference._state.model.modelled, [compared, *notes])
