"""Predictions and their intervals."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from semireg.data.schema import read_new
from semireg.data.source import Source
from semireg.data.table import Table
from semireg.errors import SemiregError, check_choice, check_flag, warn
from semireg.families.ordinal import Ordinal
from semireg.inference.likelihood import TILE
from semireg.inference.merging import distinct
from semireg.inference.posterior import quantiles
from semireg.model.model import Design
from semireg.model.state import FitState, TrainingRows
from semireg.results import novelty
from semireg.results.coefficients import limits
from semireg.util.arrays import Array, chunks

BATCH = 32_768


@dataclass(frozen=True)
class Request:
    """``probabilities`` are the quantiles wanted: of a new outcome if ``outcome``, else of the prediction."""

    probabilities: list[float]
    linear: bool = False
    outcome: bool = False


def predict(
    state: FitState,
    training: TrainingRows | None,
    data: Any,
    interval: Any,
    alpha: float,
    which: str,
    conditional: bool,
) -> Any:
    check_choice("which", which, ("mean", "linear"))
    check_flag("conditional", conditional)
    if not (isinstance(interval, bool | str) and interval in (True, False, "prediction")):
        raise SemiregError(f"interval must be True, False or 'prediction', not {interval!r}.")
    request = Request(limits(alpha) if interval else [], which == "linear", interval == "prediction")
    if request.linear and request.outcome:
        raise SemiregError(
            "interval='prediction' covers a new outcome, which has no link scale. Leave which= out."
        )
    conditional = conditional and bool(state.model.groupings)
    if conditional and state.group_effects is None:
        raise SemiregError(
            "this model was saved without its groups' effects. Save it with save(path, groups=True)."
        )
    if data is None:
        training = needs_rows(training)
        codes = training.group_codes if conditional else None
        return _label(state, summarise(state, training.design, codes, request), training.index, request)
    if conditional:  # read together, so that one value in a dict serves all the groups named beside it
        variables = state.model.variables
        names = [*(v.name for v in variables), *(name for g in state.model.groupings for name in g.columns)]
        data = Source(data).frame(names, [v.name for v in variables if v.kind == "image"])
    table = read_new(state.model.variables, data)
    codes = _group_codes(state, data) if conditional else None
    classes = 1 if request.linear else state.model.family.classes
    result, scores = (
        np.full((table.size, 1 + len(request.probabilities), classes), np.nan),
        np.full(table.size, np.nan),
    )
    for rows, part, design in batches(state, table):
        result[rows] = summarise(state, design, None if codes is None else codes[rows], request)
        scores[rows] = novelty.scores(state, part, design)
    novelty.warn_if_unfamiliar(state, table, scores)
    return _label(state, result, table.index, request)


def needs_rows(training: TrainingRows | None) -> TrainingRows:
    if training is None:
        raise SemiregError("a loaded model holds no training rows. Pass the data to use.")
    return training


def batches(state: FitState, table: Table) -> Iterator[tuple[Any, Table, Design]]:
    """The complete rows, a batch at a time: their places, their table and their design."""
    complete = table.complete()
    places = None if complete.all() else np.flatnonzero(complete)
    for part in chunks(int(complete.sum()), min(BATCH, 2**23 // state.model.width)):
        rows = part if places is None else places[part]
        yield rows, (batch := table.take(rows)), state.model.design(batch, state.posterior)


def summarise(state: FitState, design: Design, codes: Array | None, request: Request) -> Array:
    """The mean and then each quantile: (rows, statistics, classes). ``codes`` name the rows' known groups."""
    model, posterior, family = state.model, state.posterior, state.model.family
    if request.outcome:
        return _new_outcome(state, design, codes, request)
    is_ordinal = isinstance(family, Ordinal)
    averaged = bool(model.groupings) and family.link != "identity"
    if codes is not None or (not request.linear and (is_ordinal or averaged)):
        return _through_draws(state, design, codes, request)
    values = design.values - _cutpoint_row(state) if is_ordinal else design.values
    link = None if request.linear or family.link == "identity" else family.inverse_link
    return posterior.summarise(values, request.probabilities, design.offset, link, design.disagreement)[
        ..., None
    ]


def _cutpoint_row(state: FitState) -> Array:
    """An ordinal model's link scale leaves out the intercept, which stands for a cutpoint."""
    row = state.model.linear.to_user[0] * isinstance(state.model.family, Ordinal)
    return np.pad(row, (0, state.model.width - len(row)))


def _through_draws(state: FitState, design: Design, codes: Array | None, request: Request) -> Array:
    """For predictions that depend on more than each row's place on the link scale."""
    model, posterior = state.model, state.posterior
    codes = np.full((len(design.values), len(model.groupings)), -1) if codes is None else codes
    first, kind = distinct(design.values, design.offset, design.disagreement, *codes.T) or (slice(None),) * 2
    design, codes = design[first], codes[first]
    if request.linear:
        design = replace(design, values=design.values - _cutpoint_row(state))
    result = np.empty(
        (len(codes), 1 + len(request.probabilities), 1 if request.linear else model.family.classes)
    )
    coarse, pattern = _coarse(state), (codes < 0) @ 2 ** np.arange(codes.shape[1])
    for alike in (np.flatnonzero(pattern == value) for value in np.unique(pattern)):
        new = codes[alike[0]] < 0
        for rows in (alike[part] for part in chunks(len(alike), TILE // len(coarse.posterior.draws))):
            result[rows, 0] = _expected(
                coarse, link_draws(coarse, design[rows], codes[rows]), new, request
            ).mean(-1)
        for rows in (alike[part] for part in chunks(len(alike), 8) if request.probabilities):
            eta = link_draws(state, design[rows], codes[rows])
            if design.disagreement[rows].any():
                eta += np.outer(design.disagreement[rows], posterior.noise[::-1])
            result[rows, 1:] = quantiles(_expected(state, eta, new, request), request.probabilities).swapaxes(
                1, 2
            )
    return result[kind]


def _coarse(state: FitState) -> FitState:
    posterior, effects = state.posterior, state.group_effects
    if effects:
        effects = replace(effects, crossed_draws=posterior.few(effects.crossed_draws, effects.crossed_mean))
    return replace(state, posterior=posterior.coarse, group_effects=effects)


def link_draws(state: FitState, design: Design, codes: Array | None) -> Array:
    """The link scale, with the intercepts of the groups that ``codes`` knows: (rows, draws)."""
    eta = design.values @ state.posterior.draws[:, : state.model.width].T + design.offset[:, None]
    if state.group_effects and codes is not None and (codes >= 0).any():
        eta += state.group_effects.draws(state.posterior, codes)
    return eta


def _expected(state: FitState, eta: Array, new: Array, request: Request) -> Array:
    """The prediction under each draw, averaged over the ``new`` groupings: (rows, classes, draws)."""
    model, posterior = state.model, state.posterior
    if request.linear:
        return eta[:, None]
    spread = np.sqrt(new @ model.group_sds(posterior.draws, posterior.block_sds) ** 2) if new.any() else None
    return model.family.mean(eta, model.aux(posterior.draws), spread).reshape(-1, *eta.shape).swapaxes(0, 1)


def _new_outcome(state: FitState, design: Design, codes: Array | None, request: Request) -> Array:
    model, posterior = state.model, state.posterior
    centre = design.offset + design.values @ posterior.mean[: model.width]
    variance = posterior.sd(design.values) ** 2
    group_variances = (model.group_sds(posterior.draws, posterior.block_sds) ** 2).mean(1)
    if codes is None:
        variance += group_variances.sum()
    else:
        for rows in chunks(len(centre), 64):
            eta = link_draws(state, design[rows], codes[rows])
            centre[rows], variance[rows] = eta.mean(1), eta.var(1)
        variance += (codes < 0) @ group_variances
    sd = np.sqrt(variance + design.disagreement**2)
    aux, aux_variance = model.aux(np.stack([posterior.mean, posterior.covariance.diagonal()])).T
    bounds = [
        model.family.outcome_quantile(p, centre, sd, aux, np.sqrt(aux_variance))
        for p in request.probabilities
    ]
    mean = summarise(state, design, codes, replace(request, probabilities=[], outcome=False))
    return np.concatenate([mean, np.column_stack(bounds)[..., None]], axis=1)


def _group_codes(state: FitState, data: Any) -> Array:
    assert state.group_effects is not None
    codes = state.group_effects.codes(state.model.groupings, data)
    if len(codes) and (codes < 0).all():
        warn("none of these rows is in a group seen in fitting, so all are predicted as new groups.")
    return codes


def _label(state: FitState, result: Array, index: pd.Index, request: Request) -> Any:
    family, statistics = state.model.family, ["mean", "lower", "upper"][: result.shape[1]]
    if isinstance(family, Ordinal) and not request.linear:
        columns = (
            pd.MultiIndex.from_product([statistics, family.labels])
            if request.probabilities
            else family.labels
        )
        return pd.DataFrame(result.reshape(len(index), len(columns)), index, columns)
    if request.probabilities:
        return pd.DataFrame(result[..., 0], index, _STATISTICS.copy(), copy=False)
    return pd.Series(result[:, 0, 0], index, name="mean", copy=False)


_STATISTICS = pd.Index(["mean", "lower", "upper"])
