"""Score one fit: ``Fit.evaluate``."""

from semireg.data.source import Data
from semireg.evaluation import cut_offs, reading, scoring
from semireg.evaluation.complete_rows import Groups
from semireg.results.coefficients import limits
from semireg.results.report import Report


def evaluate(
    fit: reading.Fitted,
    data: Data | None,
    groups: Groups,
    threshold: float | None,
    alpha: float,
    seed: int,
    horizon: float | None,
    subgroups: str | None,
    by: str | None,
    conditional: bool,
) -> Report:
    limits(alpha)  # a wrong alpha is refused before any image is read
    model = fit._state.model
    threshold = fit._state.cut_off if threshold is None else threshold
    if threshold is not None:
        cut_offs.check(model.family, "threshold", threshold)
    (rows,), codes, notes, parts = reading.read(
        [fit], data, groups, horizon=horizon, subgroups=subgroups, by=by, conditional=conditional
    )
    if threshold is not None:
        notes.append(f"A risk of {threshold:.4g} or more is positive.")
    return scoring.scores(rows.cut(threshold), codes, alpha, seed, model.modelled, notes, parts)
