"""Average marginal effects: a table of each predictor's change, and its effect averaged over rows."""

from functools import partial
from itertools import compress

import numpy as np
import pandas as pd

from semireg.data.source import Data
from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.model.model import Design, Model
from semireg.model.state import FitState
from semireg.results import coefficients
from semireg.results.average_effect import Designs, Effect, Ends, averaged, effect_table
from semireg.results.changes import Change, changes_of, is_plain, read_units, with_values
from semireg.results.comparisons import Per
from semireg.results.report import Report
from semireg.results.settings import Setting, population, read_setting
from semireg.util.arrays import Array, chunks

_TANGENT_STEP = 1e-3  # the furthest that a slope's two ends move any column of the design
_EFFECTS_AT_ONCE = 256  # whose draws are summarised together


def marginal_effects(state: FitState, data: Data, alpha: float, per: Per, at: Setting | None) -> Report:
    model, probabilities = state.model, coefficients.limits(alpha)
    table = population(model, data, read_setting(model, at, "at="))
    strata = model.strata.inputs if model.strata else ()  # each has its own baseline, and no effect
    units = read_units(state, per)
    changes = [
        change
        for variable in model.variables
        if variable.name not in strata
        for change in changes_of(model, variable, table, units.get(variable.name))
    ]
    if not changes:
        raise SemiregError("this model has no tabular predictor to change. For an image, see effects().")
    width = model.family.prediction_size
    blocks = np.tile([0.0, np.nan, np.nan, np.nan], (len(changes), width, 1))
    kept = np.flatnonzero([not coefficients.is_pruned(state, change.variable.name) for change in changes])
    effects = _effects(state, table, [changes[place] for place in kept])
    for part in chunks(len(kept), _EFFECTS_AT_ONCE // width):
        at_mean, gradient, remainders = zip(*effects[part], strict=True)
        stacked = Effect(np.concatenate(at_mean), np.vstack(gradient), np.vstack(remainders))
        blocks[kept[part]] = effect_table(state, stacked, probabilities).reshape(-1, width, 4)
    classes = pd.Index(model.family.prediction_labels or [0], tupleize_cols=False)
    index = pd.MultiIndex.from_product(
        [[change.label for change in changes], classes], names=["predictor", "class"]
    )
    result = pd.DataFrame(blocks.reshape(-1, 4), index, ["estimate", "se", "lower", "upper"])
    result["change"] = np.repeat([change.text for change in changes], len(classes))
    return Report.of(result if model.family.prediction_labels else result.droplevel("class"), model.modelled)


def _effects(state: FitState, table: Table, changes: list[Change]) -> list[Effect]:
    """A plain linear term's slope shifts every row alike, so all such share the effects of unit shifts."""
    model = state.model
    plain = [change.slope and is_plain(model, change.variable.name) for change in changes]
    designs: list[Designs] = [
        partial(_designs, model, one) for one in compress(changes, np.logical_not(plain))
    ]
    count = len(designs)
    if any(plain):
        designs += [partial(_unit_shift, state, k) for k in range(len(model.membership))]
    found = averaged(state, table, designs)
    others, shifts = iter(found[:count]), found[count:]
    deviations = [own.draws(state.posterior) - own.at_mean[:, None] for own in shifts]

    def of_slope(change: Change) -> Effect:
        name, parts = change.variable.name, []
        tangent = change.rise * np.hstack(
            [
                term.basis([name]).sum(0) if name in term.inputs else np.zeros(term.width)
                for term in model.terms
            ]
        )
        for members, shift, deviation in zip(model.membership, shifts, deviations, strict=True):
            row = np.pad(tangent * members, (0, model.layout.size - len(tangent)))
            slope, used = row @ state.posterior.mean, np.flatnonzero(row)
            remainder = slope * shift.remainder
            if remainder.shape[1] > 1:
                remainder += (state.posterior.draws[:, used] @ row[used] - slope) * deviation
            parts.append(
                (slope * shift.at_mean, slope * shift.gradient + np.outer(shift.at_mean, row), remainder)
            )
        return Effect(*(np.sum(values, axis=0) for values in zip(*parts, strict=True)))

    return [
        of_slope(change) if is_shift else next(others)
        for change, is_shift in zip(changes, plain, strict=True)
    ]


def _unit_shift(state: FitState, predictor: int, table: Table, design: Design) -> Ends:
    """The slope of the mean prediction along one linear predictor."""
    model, size = state.model, _TANGENT_STEP
    if model.family.link.is_linear:  # any step is exact, and one in the outcome's own units survives rounding
        size *= np.abs(state.posterior.mean[model.layout.weights]).max() or 1.0
    step = model.zero_offset(table.size)
    np.atleast_2d(step)[predictor] = size
    random = None if design.random is None else np.stack([design.random] * 2)
    offsets, none = (
        np.stack([design.offset - step, design.offset + step]),
        np.empty((0, model.layout.n_weights)),
    )
    return Ends(np.empty((2, table.size, 0)), none, offsets, random, 2 * size)


def _designs(model: Model, change: Change, table: Table, design: Design) -> Ends:
    name, ends = change.variable.name, change.ends(table)
    tables = [with_values(table, change.variable, x) for x in ends]
    found = Ends.of(model, design, table, tables, name)
    if not change.slope:
        return found
    # Moving along the design's tangent allows a step long enough to be differentiated again.
    run = np.asarray(ends[1]) - np.asarray(ends[0])
    tangent, drift = np.diff(found.moves, axis=0)[0] / run[:, None], np.diff(found.offsets, axis=0)[0] / run
    turn = np.zeros(1) if found.random is None else (found.random[1] - found.random[0]) / run[:, None]
    reach = np.abs(tangent).max(0) @ np.abs(found.basis)
    step = _TANGENT_STEP / (max(np.abs(own).max() for own in (reach, drift, turn)) or 1.0)

    def around(centre: Array | float, slope: Array) -> Array:
        return np.stack([centre - step * slope, centre + step * slope])

    random = None if design.random is None else around(design.random, turn)
    return Ends(
        around(0.0, tangent), found.basis, around(design.offset, drift), random, 2 * step / change.rise
    )
