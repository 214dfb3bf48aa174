"""``compare``: several fits, cross-validations or columns of risks on the same rows."""

from collections.abc import Mapping
from typing import cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from semireg.api import Event
from semireg.data.source import Data, Source, is_table
from semireg.errors import SemiregError
from semireg.evaluation import cut_offs, reading, scoring
from semireg.evaluation.given import read_given, read_risk
from semireg.evaluation.held_out import needs_binary
from semireg.evaluation.reading import Groups, Scored
from semireg.fitted import Fit
from semireg.results.coefficients import limits
from semireg.results.report import Report
from semireg.terms.cnn import CNN
from semireg.workflows.validation import CrossValidation

type Compared = Fit | CrossValidation | ArrayLike


def compare(
    fits: Mapping[str, Compared],
    data: Data | ArrayLike | None = None,
    groups: Groups | ArrayLike = None,
    *,
    threshold: float | Mapping[str, float] | None = None,
    alpha: float = 0.05,
    seed: int = 0,
    horizon: float | None = None,
    subgroups: str | ArrayLike | None = None,
    event: Event = None,
) -> Report:
    """Score models of one outcome on the rows that all of them can predict.

    The result is indexed by model and score. Beside the columns of ``Fit.evaluate`` it has each model's
    paired ``difference`` from the first, with ``difference_lower``, ``difference_upper`` and a two-sided
    ``p_value``. For the AUC without ``groups``, that is DeLong's test.

    Fits are compared as they stand, and not their formulas on other training samples. For a ``cnn()`` with
    several members, the differences also allow for the chance in its training.

    Args:
        fits: Models by name. The first is the reference. They are fits, with or without columns of risks from
            elsewhere; or only such columns; or cross-validations on the same splits.
        data: For fits, new rows; training rows among them are treated as in ``Fit.evaluate``. For columns of
            risks alone, the outcomes. Cross-validations need none.
        groups: A column that names the patient. By default the fits', as in ``Fit.evaluate``. For columns of
            risks alone, each row's patient.
        threshold: One cut-off, or a dict with each model's.
        alpha: One minus the intervals' level.
        seed: For the resampling.
        horizon: For survival, as in ``Fit.evaluate``.
        subgroups: Compare within each level of this column. It is given as ``groups`` is.
        event: For columns of risks alone, as in ``semireg.evaluate``.
    """
    is_model = [isinstance(own, Fit | CrossValidation) or np.ndim(own) for own in _values(fits)]
    if not (is_model and all(is_model)):
        raise SemiregError("compare() takes a dict of fits by name, such as {'age': fit1, 'image': fit2}.")
    limits(alpha)
    cuts = threshold if isinstance(threshold, Mapping) else dict.fromkeys(fits, threshold)
    if lacking := [name for name in fits if name not in cuts]:
        raise SemiregError(f"threshold= has no cut-off for {lacking[0]!r}. Give one for each model.")

    if any(isinstance(own, CrossValidation) for own in fits.values()):
        _refuse(
            "cross-validations", data=data, groups=groups, horizon=horizon, subgroups=subgroups, event=event
        )
        scored, modelled = _cross_validations(fits, has_threshold=threshold is not None)
    elif any(isinstance(own, Fit) for own in fits.values()):
        _refuse("fits", event=event)
        scored, modelled = _fits(fits, cast(Data, data), cast(Groups, groups), horizon, cast(str, subgroups))
    else:
        _refuse("columns of risks", horizon=horizon)
        if data is None or is_table(data):
            raise SemiregError(
                "to compare columns of risks alone, pass the outcomes as data, such as data.y."
            )
        risks = cast(dict[str, ArrayLike], {f"{name!r}": own for name, own in fits.items()})
        scored, modelled = read_given(
            cast(ArrayLike, data), risks, None if groups is False else groups, event, subgroups
        )
        scored.notes.insert(0, f"Differences are from {next(iter(fits))!r}.")

    for name, rows in zip(fits, scored.rows, strict=True):
        if threshold is not None:
            cut_offs.check(rows.family, "threshold", cuts[name])
    models = {name: rows.cut(cuts[name]) for name, rows in zip(fits, scored.rows, strict=True)}
    return scoring.comparison(models, scored.groups, alpha, seed, modelled, scored.notes, scored.subgroups)


def _values(fits: object) -> list[ArrayLike]:
    return list(fits.values()) if isinstance(fits, Mapping) else []


def _refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise SemiregError(f"{name}= does not apply when compare() is given {kind}. Leave it out.")


def _fits(
    models: Mapping[str, Compared],
    data: Data | None,
    groups: Groups,
    horizon: float | None,
    subgroups: str | None,
) -> tuple[Scored, str]:
    if data is None:
        raise SemiregError("comparing fits needs data. Pass the rows to compare them on.")
    fits = {name: own for name, own in models.items() if isinstance(own, Fit)}
    model, index = next(iter(fits.values()))._state.model, Source(data).select([])[1]
    risks = {
        name: read_risk(repr(name), cast(ArrayLike, own), index)
        for name, own in models.items()
        if name not in fits
    }
    if risks:
        needs_binary(model.family, "a column of risks")
    scored = reading.read(
        list(fits.values()),
        data,
        groups,
        jackknife=len({_training_run(fit) for fit in fits.values()}) > 1 or bool(risks),
        horizon=horizon,
        subgroups=subgroups,
        risks=risks,
    )
    by_name = dict(zip([*fits, *risks], scored.rows, strict=True))
    first = next(iter(models))
    compared = f"Differences are from {first!r}, between these fitted models and not between their formulas."
    if any(rows.jackknife for rows in scored.rows):
        compared += " They allow for the chance in training an ensemble, by the spread of its members."
    return scored._replace(
        rows=[by_name[name] for name in models], notes=[compared, *scored.notes]
    ), model.modelled


def _training_run(fit: Fit) -> tuple[bytes, ...]:
    """The same for fits that share their networks, as a recalibrated model does with its original."""
    images = (term.bare for term in fit._state.model.terms if isinstance(term.bare, CNN))
    return tuple(image.history["training"].tobytes() for image in images)


def _cross_validations(models: Mapping[str, Compared], has_threshold: bool) -> tuple[Scored, str]:
    each = {name: own for name, own in models.items() if isinstance(own, CrossValidation)}
    if len(each) < len(models):
        raise SemiregError(
            "a cross-validation can be compared only with other cross-validations. To set it beside other "
            "risks, pass its predictions."
        )
    (reference, first), *others = each.items()
    for name, own in others:
        pair, rows = f"{reference!r} and {name!r}", own._rows
        if not (own.folds.equals(first.folds) and pd.Series(own._groups).equals(pd.Series(first._groups))):
            raise SemiregError(
                f"{pair} were not cross-validated on the same splits. Give both the same rows, folds=, "
                "groups= and seed=. If one drops incomplete rows, drop them first or pass missing='impute'."
            )
        same_weights = np.array_equal(rows.response.weights, first._rows.response.weights)
        same_scores = rows.family.metrics == first._rows.family.metrics
        same_times = rows.family.prediction_labels == first._rows.family.prediction_labels
        if not (rows.response.equals(first._rows.response) and same_weights and same_scores and same_times):
            raise SemiregError(
                f"{pair} differ in their outcome, event, weights or horizon, so they cannot be compared."
            )
        if (rows.positive is None) != (first._rows.positive is None) and not has_threshold:
            raise SemiregError(f"only one of {pair} has a cut-off. Give both one, or pass threshold= here.")
    notes = [f"Differences are from {reference!r}, between out-of-fold predictions on the same splits."]
    return Scored([own._rows for own in each.values()], first._groups, notes), first.scores.attrs["modelled"]
