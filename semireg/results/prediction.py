"""Predictions and their intervals."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from semireg.data.schema import read_new
from semireg.data.source import Data, Source
from semireg.data.table import Table
from semireg.errors import SemiregError, check_choice, check_flag
from semireg.families.links import IDENTITY
from semireg.families.survival import TimeToEvent
from semireg.inference.likelihood import TILE
from semireg.inference.merging import distinct
from semireg.inference.posterior import quantiles
from semireg.inference.small_sample import widening
from semireg.model.model import Design
from semireg.model.moderation import moderated_mean
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results import novelty
from semireg.results.averaged_rows import unit_design
from semireg.results.coefficients import limits
from semireg.results.expansion import FEWEST_GROUPS, Expansion
from semireg.terms.group_effects import GroupEffects
from semireg.util.arrays import Array, Rows, chunks
from semireg.util.notices import warn

BATCH = 32_768
_BATCH_CELLS = 2**23
_ROWS_FOR_MOMENTS, _ROWS_FOR_QUANTILES = 64, 8  # at a time, so that their draws stay in the processor's cache
_WHICH, _OVER_TIME = ("mean", "linear"), ("risk", "survival", "rmst", "median")
_STATISTICS = pd.Index(["mean", "lower", "upper"])

type Predictions = pd.Series | pd.DataFrame


@dataclass(frozen=True)
class Request:
    """``probabilities`` are the quantiles wanted: of a new outcome if ``outcome``, else of the prediction."""

    probabilities: list[float]
    linear: bool = False
    outcome: bool = False


def predict(
    state: FitState,
    training: TrainingRows | None,
    data: Data | None,
    interval: bool | str,
    alpha: float,
    which: str,
    conditional: bool,
    times: object = None,
    by: str | None = None,
) -> Predictions:
    family = state.model.family
    check_choice("which", which, _WHICH + _OVER_TIME if isinstance(family, TimeToEvent) else _WHICH)
    if which in ("linear", "median") and times is not None:
        raise SemiregError(f"which={which!r} does not depend on time. Leave times= out.")
    if which == "median" and isinstance(family, TimeToEvent):
        edges = family.baseline.grid.edges
        return _medians(
            predict(state, training, data, interval, alpha, "survival", conditional, edges, by), edges
        )
    if which != "linear":
        state = replace(state, model=state.model.at(times, "risk" if which == "mean" else which))
    check_flag("conditional", conditional)
    if not (isinstance(interval, bool | str) and interval in (True, False, "prediction")):
        raise SemiregError(f"interval must be True, False or 'prediction', not {interval!r}.")
    request = Request(limits(alpha) if interval else [], which == "linear", interval == "prediction")
    if request.linear and request.outcome:
        raise SemiregError(
            "interval='prediction' covers a new outcome, which has no link scale. Leave which= out."
        )
    conditional = conditional and bool(state.model.groupings)
    if conditional:
        _needs_effects(state)
    if by is not None and data is None:
        raise SemiregError(f"by={by!r} needs the data that hold that column.")
    labels = _labels(state, request)
    if data is None:
        training = needs_rows(training)
        once, codes = training.first, training.group_codes if conditional else None
        found = summarise(state, training.design[once], None if codes is None else codes[once], request)
        return labelled(found, labels, training.index[once])
    if conditional:  # read together, so that one value in a dict serves all the groups named beside it
        variables = state.model.variables
        names = [
            *(v.name for v in variables),
            *(name for g in state.model.groupings for name in g.group_columns),
            *([by] if isinstance(by, str) else []),
        ]
        data = Source(data).frame(names, [v.name for v in variables if v.kind == "image"])
    table = read_new(state.model.variables, data)
    codes = group_codes(state, data) if conditional else None
    if by is not None:
        index, known, design, codes = unit_design(state, data, by, table, codes)
        return labelled(summarise(state, design, codes, request), labels, index[known]).reindex(index)
    result, scores = (
        np.full((table.size, 1 + len(request.probabilities), len(labels) or 1), np.nan),
        np.full(table.size, np.nan),
    )
    for rows, part, design in batches(state, table):
        result[rows] = summarise(state, design, None if codes is None else codes[rows], request)
        scores[rows] = novelty.scores(state, part, design)
    novelty.warn_if_unfamiliar(state, table, scores)
    return labelled(result, labels, table.index)


def novelty_table(state: FitState, data: Data) -> pd.DataFrame:
    table = read_new(state.model.variables, data)
    scores = np.full(table.size, np.nan)
    for rows, part, design in batches(state, table):
        scores[rows] = novelty.scores(state, part, design)
    return pd.DataFrame({"score": scores, "flag": scores > 1}, table.index)


def _labels(state: FitState, request: Request) -> list[Hashable]:
    family = state.model.family
    if not request.linear:
        return family.prediction_labels
    return family.parts if family.multi_predictor else []


def _medians(survival: Predictions, times: Array) -> Predictions:
    """Where each curve, and each limit of its band, falls to a half; NaN if not within follow-up."""
    curves = survival.to_numpy().reshape(len(survival), survival.shape[1] // len(times), len(times))
    hazards = -np.log(curves.clip(1e-300))  # linear between the times
    after = (hazards >= np.log(2)).argmax(2)  # 0 if none is, since the first is 0
    low, high = (np.take_along_axis(hazards, (after - back)[..., None], 2)[..., 0] for back in (1, 0))
    share = np.divide(np.log(2) - low, high - low, out=np.full(after.shape, np.nan), where=after > 0)
    return labelled(
        (times[after - 1] + share * (times[after] - times[after - 1]))[..., None], [], survival.index
    )


def needs_rows(training: TrainingRows | None) -> TrainingRows:
    if training is None:
        raise SemiregError(
            "a pooled, recalibrated or loaded model holds no training rows. Pass the data to use."
        )
    return training


def batches(state: FitState, table: Table) -> Iterator[tuple[Rows, Table, Design]]:
    """The complete rows, a batch at a time: their places, their table and their design."""
    complete = table.complete()
    places = None if complete.all() else np.flatnonzero(complete)
    for part in chunks(int(complete.sum()), min(BATCH, _BATCH_CELLS // state.model.layout.n_weights)):
        rows = part if places is None else places[part]
        yield rows, (batch := table.take(rows)), state.model.design(batch, state.posterior)


def summarise(state: FitState, design: Design, codes: Array | None, request: Request) -> Array:
    """The mean and then each quantile: (rows, statistics, classes). ``codes`` name the rows' known groups."""
    model, posterior, family = state.model, state.posterior, state.model.family
    if design.unknown is not None:
        return _over_completions(state, design, design.unknown, codes, request)
    if request.outcome:
        return _new_outcome(state, design, codes, request)
    averaged = bool(model.groupings) and not family.link.is_linear
    if (
        codes is not None
        or family.multi_predictor
        or (not request.linear and (family.prediction_labels or averaged))
    ):
        return _through_draws(state, design, codes, request)
    if request.linear:
        design = _as_reported(state, design)
    link = None if request.linear or family.link.is_linear else family.link.inverse
    found = posterior.summarise(
        design.values, request.probabilities, design.offset, link, design.disagreement
    )
    if link and model.variance_share is not None:
        found[:, 0] = moderated_mean(family.link, posterior, design, model.variance_share)
    return found[..., None]


def _over_completions(
    state: FitState, design: Design, unknown: Array, codes: Array | None, request: Request
) -> Array:
    """An incomplete row's mean is averaged over what it lacks. Its ``disagreement`` widens its interval."""
    design = replace(design, unknown=None)
    found = summarise(state, design, codes, request)
    incomplete = np.flatnonzero(unknown.any(tuple(range(unknown.ndim - 1))))
    for rows in (incomplete[part] for part in chunks(len(incomplete), BATCH // len(unknown))):
        each = np.tile(rows, len(unknown))
        completed = replace(
            design[each], offset=np.concatenate(design.offset[..., rows] + unknown[..., rows], -1)
        )
        means = summarise(
            state, completed, None if codes is None else codes[each], Request([], request.linear)
        )
        found[rows, 0] = means.reshape(len(unknown), len(rows), -1).mean(0)
    return found


def _as_reported(state: FitState, design: Design) -> Design:
    """The link scale that users see leaves out an intercept that the family's parameters absorb."""
    if not state.model.family.intercept_absorbed_by:
        return design
    values = design.values.copy()
    values[:, state.model.layout.linear] -= np.tile(
        state.model.linear.absorbed_intercept, len(state.model.membership)
    )
    return replace(design, values=values)


def _through_draws(state: FitState, design: Design, codes: Array | None, request: Request) -> Array:
    """For predictions that depend on more than each row's place on the link scale."""
    model, posterior = state.model, state.posterior
    codes = np.full((len(design.values), len(model.groupings)), -1) if codes is None else codes
    others = *np.atleast_2d(design.offset), *np.atleast_2d(design.disagreement), *codes.T
    others += () if design.random is None else tuple(design.random.T)
    first, kind = (
        distinct(design.values, *others, *([] if design.strata is None else [design.strata]))
        or (slice(None),) * 2
    )
    design, codes = design[first], codes[first]
    if request.linear:
        design = _as_reported(state, design)
    result = np.full((len(codes), 1 + len(request.probabilities), len(_labels(state, request)) or 1), np.nan)
    if model.expands and (unknown := (codes < 0).all(1)).any():
        result[unknown] = _expanded(state, design[unknown], request)
    thinned, pattern = _thinned(state), (codes < 0) @ 2 ** np.arange(codes.shape[1])
    lacks_mean, lacks_limits = (np.isnan(own).any((1, 2)) for own in (result[:, :1], result[:, 1:]))
    for alike in (pattern == value for value in np.unique(pattern)):
        new, places = codes[alike.argmax()] < 0, np.flatnonzero(alike & lacks_mean)
        central = _at_centre(state) if model.predicts_at_centre(new) else thinned
        for rows in (places[part] for part in chunks(len(places), TILE // len(central.posterior.draws))):
            eta = link_draws(central, design[rows], codes[rows])
            if posterior.is_stretched and new.all():
                eta = _scaled_about_mean(eta, _by_predictor(state, posterior.unstretch, design[rows]))
            result[rows, 0] = _expected(central, eta, new, design[rows], request).mean(-1)
        places = np.flatnonzero(alike & lacks_limits)
        for rows in (places[part] for part in chunks(len(places), _ROWS_FOR_QUANTILES)):
            result[rows, 1:] = _limits(state, design[rows], codes[rows], request)
    return result[kind]


def _expanded(state: FitState, design: Design, request: Request) -> Array:
    """For rows of new groups. It is NaN where only the draws will do."""
    model, posterior = state.model, state.posterior
    new, columns = np.ones(len(model.groupings), bool), len(_labels(state, request)) or 1
    result = np.full((len(design.values), 1 + len(request.probabilities), columns), np.nan)
    is_central = posterior.is_frequentist or model.predicts_at_centre()
    if (is_central and not request.probabilities) or any(g.count < FEWEST_GROUPS for g in model.groupings):
        return result

    def predict(eta: Array, parameters: Array, rows: Design) -> Array:
        return _expected(
            replace(state, posterior=replace(posterior, draws=parameters)), eta, new, rows, request
        )

    expansion = Expansion(
        state, predict, IDENTITY if request.linear else model.family.prediction_link, columns
    )
    for rows in chunks(len(result), _BATCH_CELLS // (columns * model.layout.size * len(model.membership))):
        narrowing = np.atleast_2d(_by_predictor(state, posterior.unstretch, design[rows]))
        result[rows] = expansion.summarise(design[rows], request.probabilities, narrowing)
    if is_central:
        result[:, 0] = np.nan
    return result


def _limits(state: FitState, design: Design, codes: Array, request: Request) -> Array:
    """Quantiles over all the draws, for rows that are new in the same groupings."""
    model, posterior, new = state.model, state.posterior, codes[0] < 0
    eta = link_draws(state, design, codes)
    if posterior.df_varies and new.all():  # the draws are normal, the interval is t's
        wider = widening(_by_predictor(state, posterior.degrees, design), request.probabilities[-1])
        eta = _scaled_about_mean(eta, wider)
    if design.disagreement.any():
        # Each predictor gets the same scores in another order.
        scores = np.array([np.roll(posterior.normal_scores[::-1], k) for k in range(len(model.membership))])
        eta += design.disagreement[..., None] * (scores[:, None] if model.family.multi_predictor else scores)
    return quantiles(_expected(state, eta, new, design, request), request.probabilities).swapaxes(1, 2)


def _by_predictor(state: FitState, of_rows: Callable[[Array], Array], design: Design) -> Array:
    """A figure of each row's place on the link scale, shaped as the offset."""
    if not state.model.family.multi_predictor:
        return of_rows(design.values)
    return np.array([of_rows(design.values * own) for own in state.model.membership])


def _scaled_about_mean(draws: Array, factors: Array) -> Array:
    centre = draws.mean(-1, keepdims=True)
    return centre + (draws - centre) * factors[..., None]


def _thinned(state: FitState) -> FitState:
    posterior, effects = state.posterior, state.group_effects
    return replace(state, posterior=posterior.thinned, group_effects=effects and effects.thinned(posterior))


def _at_centre(state: FitState) -> FitState:
    """With the posterior's mean as its only draw."""
    posterior, effects = state.posterior, state.group_effects
    centre = replace(posterior, draws=posterior.mean[None])
    return replace(state, posterior=centre, group_effects=effects and effects.at_mean())


def link_draws(state: FitState, design: Design, codes: Array | None) -> Array:
    """The link scale, with the effects of the groups that ``codes`` knows: (..., rows, draws)."""
    model, effects = state.model, state.group_effects
    eta = (
        model.link(design.values, state.posterior.draws[:, model.layout.weights].T) + design.offset[..., None]
    )
    if effects and codes is not None and (codes >= 0).any():
        columns = model.random_part.columns(design.random)
        eta += np.reshape([effects.draws(state.posterior, codes, own) for own in columns], eta.shape)
    return eta


def _expected(state: FitState, eta: Array, new: Array, design: Design, request: Request) -> Array:
    """The prediction under each draw, averaged over the ``new`` groupings: (rows, classes, draws)."""
    model, posterior = state.model, state.posterior
    if request.linear:
        found = np.tensordot(model.family.to_parts, eta, 1) if model.family.multi_predictor else eta
    else:
        found = model.mean(eta, posterior.draws, design.random, new, design.strata)
    return found.reshape(-1, *eta.shape[-2:]).swapaxes(0, 1)


def _new_outcome(state: FitState, design: Design, codes: Array | None, request: Request) -> Array:
    model, posterior = state.model, state.posterior
    centre = design.offset + model.link(design.values, posterior.mean[model.layout.weights])
    variance = _by_predictor(state, posterior.sd, design) ** 2
    if codes is not None:
        for rows in chunks(len(codes), _ROWS_FOR_MOMENTS):
            eta = link_draws(state, design[rows], codes[rows])
            centre[..., rows], variance[..., rows] = eta.mean(-1), eta.var(-1)
    new = np.ones((len(design.values), len(model.groupings))) if codes is None else codes < 0
    between = model.random_part.mean_variances(posterior.draws, design.random)
    variance += (between * new.T[:, None]).sum(0).reshape(variance.shape)
    sd = np.sqrt(variance + design.disagreement**2)
    aux, aux_variance = model.aux(np.stack([posterior.mean, posterior.covariance.diagonal()])).T
    bounds = [
        model.family.outcome_quantile(p, centre, sd, aux, np.sqrt(aux_variance))
        for p in request.probabilities
    ]
    mean = summarise(state, design, codes, replace(request, probabilities=[], outcome=False))
    return np.concatenate([mean, np.column_stack(bounds)[..., None]], axis=1)


def _needs_effects(state: FitState) -> GroupEffects:
    if state.group_effects is None and state.recalibrations:
        raise SemiregError("a recalibrated model is for another clinic, so it knows no group's effect.")
    if state.group_effects is None:
        raise SemiregError(
            "this model was saved without its groups' effects, or came from pool(). Save it with "
            "save(path, groups=True), or fit the incomplete table with missing='impute'."
        )
    return state.group_effects


def group_codes(state: FitState, data: Data) -> Array:
    codes = _needs_effects(state).codes([g.group_columns for g in state.model.groupings], data)
    if len(codes) and (codes < 0).all():
        warn(
            "no_known_group",
            "none of these rows is in a group seen in fitting, so all are predicted as new groups.",
        )
    return codes


def labelled(result: Array, labels: list[Hashable], index: pd.Index) -> Predictions:
    """(rows, statistics, columns) as ``predict`` gives it. With no ``labels`` there is one column."""
    has_interval = result.shape[1] > 1
    if labels:
        keys = [label if isinstance(label, tuple) else (label,) for label in labels]
        columns = pd.Index([(name, *key) for name in _STATISTICS for key in keys] if has_interval else labels)
        return pd.DataFrame(result.reshape(len(index), len(columns)), index, columns)
    if has_interval:
        return pd.DataFrame(result[..., 0], index, _STATISTICS.copy(), copy=False)
    return pd.Series(result[:, 0, 0], index, name="mean", copy=False)
