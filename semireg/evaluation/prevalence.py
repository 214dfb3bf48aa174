"""``Fit.recalibrate`` for a stated prevalence."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np
lazy from scipy import optimize

from semireg.data.rows import complete_rows
from semireg.data.schema import read_new
from semireg.data.source import Data, Source
from semireg.errors import SemiregError, check_fraction, listing
from semireg.families import Family
from semireg.families.response import Response
from semireg.model.model import Design
from semireg.model.recalibrated import Update, average_row, updated
from semireg.model.state import FitState, Recalibration
from semireg.model.training_rows import TrainingRows
from semireg.results.prediction import Request, summarise
from semireg.util.arrays import Array

type Prevalence = float | Mapping[Hashable, float]  # of the event, or of each class

_ROUNDED_SHARES = 0.011  # how far from 1 the classes' shares may add up
_MATCHED = 1e-6  # on the link scale


def at_prevalence(
    state: FitState, training: TrainingRows | None, prevalence: Prevalence, data: Data | None
) -> FitState:
    """With ``data``, their mean prediction becomes the prevalence. Without, the odds of every prediction are
    multiplied by the new odds over the old, as for a case-control study (King and Zeng 2001).
    """
    model, family = state.model, state.model.family
    shares = _read_shares(family, prevalence)
    if data is None:
        design, weights = average_row(model), np.ones(1)
        wanted = (
            _all_classes(_mean_prediction(state, design, weights)) * shares / _old_shares(state, training)
        )
    else:
        design, weights = _rows(state, data)
        wanted = shares
    wanted = wanted / wanted.sum()
    state, shift = matched(state, design, weights, wanted[1:] if family.predicts_risk else wanted)
    record = Recalibration(0, family.to_parts @ shift, np.empty(0), shares)
    return replace(state, recalibrations=(*state.recalibrations, record))


def matched(state: FitState, design: Design, weights: Array, wanted: Array) -> tuple[FitState, Array]:
    """The fit whose mean prediction for these rows is ``wanted``, and how far its intercepts have moved."""
    family, count = state.model.family, len(state.model.membership)

    def on_link_scale(mean: Array) -> Array:
        return family.link.forward(mean) if len(mean) == 1 else np.log(mean[1:] / mean[0])

    def moved(shift: Array) -> FitState:
        # A modelled SD, which comes last, has no part in the mean.
        return updated(state, Update(np.pad(shift, (0, count - len(shift))), np.ones(count)))

    target = on_link_scale(wanted)
    found = optimize.root(
        lambda shift: on_link_scale(_mean_prediction(moved(shift), design, weights)) - target,
        np.zeros(len(target)),
    )
    if not np.allclose(found.fun, 0, atol=_MATCHED * (1 + np.abs(target).max())):
        raise SemiregError("no intercept gives these rows that mean prediction. Look for extreme values.")
    return moved(found.x), np.pad(found.x, (0, count - len(found.x)))


def observed_shares(family: Family, response: Response) -> Array:
    """Of each class, with the event last; empty unless the family takes a prevalence."""
    if family.predicts_risk:
        return _all_classes(np.array([response.average(response.value)]))
    if not _has_classes(family):
        return np.empty(0)
    return np.bincount(response.value.astype(int), response.weights, len(family.class_names)) / response.count


def _has_classes(family: Family) -> bool:
    """Whether each of several classes has an intercept of its own."""
    return family.multi_predictor and bool(family.class_names)


def _all_classes(risk: Array) -> Array:
    return np.append(1 - risk, risk) if len(risk) == 1 else risk


def _mean_prediction(state: FitState, design: Design, weights: Array) -> Array:
    return weights @ summarise(state, design, None, Request([]))[:, 0] / weights.sum()


def _rows(state: FitState, data: Data) -> tuple[Design, Array]:
    model = state.model
    table = read_new(model.variables, data)
    given = model.weighting.found_in(Source(data)) if model.weighting else None
    weights = np.ones(table.size) if given is None else given
    used = complete_rows([*table.columns.items(), ("weights", weights)], table.size)
    return model.design(table.take(used), state.posterior), weights[used]


def _read_shares(family: Family, prevalence: Prevalence) -> Array:
    if family.predicts_risk:
        check_fraction("prevalence", prevalence)
        return _all_classes(np.array([prevalence], float))
    if not _has_classes(family):
        raise SemiregError(
            f"prevalence= is for a binary or multinomial outcome, not family={family.name!r}. "
            "Pass the new clinic's rows as data=."
        )
    labels = family.prediction_labels
    if not isinstance(prevalence, Mapping) or set(prevalence) != set(labels):
        raise SemiregError(
            f"prevalence must be a dict with a share for each of {listing(map(repr, labels))}."
        )
    for label, share in prevalence.items():
        check_fraction(f"prevalence[{label!r}]", share)
    shares = np.array([prevalence[label] for label in labels], float)
    if abs(shares.sum() - 1) > _ROUNDED_SHARES:
        raise SemiregError(f"the shares in prevalence add up to {shares.sum():.3g}, not 1.")
    return shares / shares.sum()


def _old_shares(state: FitState, training: TrainingRows | None) -> Array:
    """Those that the model is calibrated for. A loaded model has only its counts of events."""
    family, details, weighting = state.model.family, state.details, state.model.weighting
    if state.recalibrations:
        return state.recalibrations[-1].shares
    if training:
        return observed_shares(family, training.response)
    if not details.events or (weighting and weighting.sampled):
        raise SemiregError(
            "this model does not know the prevalence in its own training population. Pass some of the new "
            "clinic's rows as data= too; they need no outcome."
        )
    shares = np.array(details.events) / (details.observations or details.nobs)
    if family.predicts_risk:
        return _all_classes(shares)
    by_label = dict(zip(family.parts, shares, strict=True))
    return np.array([by_label.get(label, 1 - shares.sum()) for label in family.prediction_labels])
