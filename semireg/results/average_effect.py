"""The effect of a change on the mean prediction, averaged over rows.

An effect is expanded to first order in the parameters on all rows, which is the delta method. For a
posterior, the rest of its dependence on each draw is added from a few representative rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from semireg.data.table import Table
from semireg.inference.posterior import Posterior, quantiles
from semireg.model.model import Design, Model
from semireg.model.state import FitState
from semireg.results.prediction import batches
from semireg.util.arrays import Array, Rows

REPRESENTATIVES, _FEWEST_REPRESENTATIVES = 128, 16
STEP = 1e-4  # of central differences on the link scale
_ONE_SD = (0.1587, 0.8413)  # the quantiles one SD either side of a normal's mean


class Effect(NamedTuple):
    """For each class: the effect at the posterior's mean, its gradient, and each draw's remainder."""

    at_mean: Array
    gradient: Array
    remainder: Array

    def draws(self, posterior: Posterior) -> Array:
        return self.at_mean[:, None] + _moves(self.gradient, posterior) + self.remainder


def _moves(gradient: Array, posterior: Posterior) -> Array:
    return gradient @ posterior.draws.T - (gradient @ posterior.mean)[:, None]


class Ends(NamedTuple):
    """A design before and after a change of this ``size``: its values have ``moves @ basis`` added.

    ``moves``, ``offsets`` and ``random`` have a leading axis for the two ends.
    """

    moves: Array
    basis: Array
    offsets: Array
    random: Array | None
    size: float = 1.0

    @classmethod
    def of(cls, model: Model, design: Design, table: Table, ends: Sequence[Table], *names: str) -> Ends:
        """Only what uses these columns is computed again, so an image is read once."""
        using = [(term, span) for term, span in model.placed_terms() if not term.inputs.isdisjoint(names)]
        moves, offsets = [np.empty((2, table.size, 0))], np.stack([design.offset] * 2)
        bases = [np.empty((0, model.layout.n_weights))]
        for term, span in using:
            own, *changed = (term.moving(rows, names) for rows in (table, *ends))
            moves.append(np.stack([end.values - own.values for end in changed]))
            for offset, end in zip(offsets, changed, strict=True):
                offset += end.offset - own.offset
            bases.append(
                np.pad(term.basis(names), ((0, 0), (span.start, model.layout.n_weights - span.stop)))
            )
        return cls(np.concatenate(moves, axis=2), np.vstack(bases), offsets, _random(model, ends))


def _random(model: Model, ends: Sequence[Table]) -> Array | None:
    return np.array([model.random_part.read(end) for end in ends]) if model.random_part.has_slopes else None


type Designs = Callable[[Table, Design], Ends]
type Signs = tuple[float, float]  # of the mean predictions before and after

_DIFFERENCE: Signs = (-1, 1)


def averaged(
    state: FitState, table: Table, changes: Sequence[Designs], signs: Sequence[Signs] | None = None
) -> list[Effect]:
    """Each change's effect on the mean prediction for the table's rows."""
    weights = np.ones(table.size) if table.weights is None else table.weights
    parts: list[list[Effect]] = [[] for _ in changes]
    for rows, part, design in batches(state, table):
        batch = _Batch(state, design, weights[rows], share := weights[rows].sum() / weights.sum())
        for own, change, sign in zip(parts, changes, signs or [_DIFFERENCE] * len(changes), strict=True):
            found = _average(batch, change(part, design), sign)
            own.append(Effect(*(share * value for value in found)))
    return [Effect(*(np.sum(values, axis=0) for values in zip(*own, strict=True))) for own in parts]


def effect_table(state: FitState, effect: Effect, probabilities: list[float]) -> Array:
    """For each class: the estimate, its standard error, and its limits."""
    posterior, (at_mean, gradient, _) = state.posterior, effect
    if posterior.is_frequentist:
        se = posterior.sd(gradient)
        bounds = at_mean[:, None] + se[:, None] * posterior.critical_values(gradient, probabilities)
        return np.column_stack([at_mean, se, bounds])
    draws = effect.draws(posterior)
    block = np.column_stack([draws.mean(1), draws.std(1), quantiles(draws, probabilities)])
    if state.model.predicts_at_centre() or posterior.is_stretched:  # the tails would rule the moments
        block[:, 0], block[:, 1] = at_mean, np.diff(quantiles(draws, _ONE_SD))[:, 0] / 2
    return block


@dataclass(frozen=True)
class _Batch:
    """Some rows, which are this ``share`` of all, with what all their changes have in common."""

    state: FitState
    design: Design
    weights: Array
    share: float

    @cached_property
    def at_mean(self) -> Array:
        """The link scale without offsets: (..., rows, 1)."""
        model = self.state.model
        return model.link(self.design.values, self.state.posterior.mean[model.layout.weights, None])

    @cached_property
    def few(self) -> Array:
        """Rows that stand for all, evenly spread over the link scale."""
        order = np.argsort(np.atleast_2d(self.at_mean[..., 0] + self.design.offset).sum(0))
        count = min(len(order), max(int(REPRESENTATIVES * self.share), _FEWEST_REPRESENTATIVES))
        places = (np.arange(count) + 0.5) * self.weights.sum() / count
        return order[np.searchsorted(self.weights[order].cumsum(), places, "right")]

    @cached_property
    def few_under_draws(self) -> Array:
        model = self.state.model
        return model.link(self.design.values[self.few], self.state.posterior.draws[:, model.layout.weights].T)


def _average(batch: _Batch, ends: Ends, signs: Signs) -> Effect:
    model, posterior, strata = batch.state.model, batch.state.posterior, batch.design.strata
    moves, basis, offsets, random, size = ends

    def expected(eta: Array, rows: Rows, parameters: Array) -> Array:
        """(predictors, 2, rows, draws) to (classes, 2, rows, draws)."""
        flat, codes = (
            eta.reshape(len(eta), -1, eta.shape[-1]),
            None if strata is None else np.tile(strata[rows], 2),
        )
        columns = None if random is None else np.vstack(list(random[:, rows]))
        found = model.mean(
            flat if model.family.multi_predictor else flat[0], parameters, columns, strata=codes
        )
        return found.reshape(-1, *eta.shape[1:])

    def link(before: Array, rows: Rows, parameters: Array) -> Array:
        """``before`` is the rows' link scale without offsets or the change."""
        used = np.flatnonzero(basis.any(0))
        effects = (basis[:, used] * model.membership[:, None, used]) @ parameters[:, used].T
        found = moves[:, rows] @ effects[:, None] + offsets[..., rows, None]
        return found + before.reshape(len(found), 1, *before.shape[-2:])

    def effect(found: Array, shares: Array) -> Array:
        return shares @ (signs[0] * found[:, 0] + signs[1] * found[:, 1]) / size

    def expansion(rows: Rows, shares: Array) -> tuple[Array, Array]:
        eta = link(batch.at_mean[..., rows, :], rows, point)
        by_weight = np.zeros(1)
        for step, members in zip(
            STEP * np.eye(len(eta))[..., None, None, None], model.membership, strict=True
        ):
            slopes = np.ones_like(eta)
            if not is_linear:
                slopes = (expected(eta + step, rows, point) - expected(eta - step, rows, point)) / (2 * STEP)
            pulls = slopes[..., 0] * shares * np.array(signs)[:, None]
            moved = np.tensordot(pulls, moves[:, rows], 2) @ basis
            by_weight = by_weight + members * (pulls.sum(1) @ batch.design.values[rows] + moved)
        by_other = [
            effect(expected(eta, rows, point + move) - expected(eta, rows, point - move), shares) / (2 * STEP)
            for move in STEP * np.eye(point.size)[model.layout.scales]
        ]
        return effect(expected(eta, rows, point), shares)[:, 0], np.hstack([by_weight / size, *by_other])

    point, is_linear = posterior.mean[None], model.family.link.is_linear and not model.family.multi_predictor
    offsets = np.moveaxis(offsets, 0, -2)
    at_mean, gradient = expansion(slice(None), batch.weights / batch.weights.sum())
    if posterior.is_frequentist or model.family.link.is_linear:
        return Effect(at_mean, gradient, np.zeros((len(at_mean), 1)))
    few, alike = batch.few, np.full(len(batch.few), 1 / len(batch.few))
    few_at_mean, few_gradient = expansion(few, alike)
    exact = effect(expected(link(batch.few_under_draws, few, posterior.draws), few, posterior.draws), alike)
    return Effect(at_mean, gradient, exact - few_at_mean[:, None] - _moves(few_gradient, posterior))
