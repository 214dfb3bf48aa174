"""Each training row's link scale, as a fit without that row's fold would give it.

A regression with fixed priors takes one Newton step from its mode. Learnt priors are learnt again, and an
``mlp()`` is trained again, as a wide table is screened again. Images keep their held-out readings.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy import linalg

from semireg.data.table import Levels
from semireg.inference.laplace import approximate, row_information
from semireg.inference.merging import likelihood_of
from semireg.inference.regression import Regression
from semireg.terms.base import FitContext, Learner, Learnt, Stage
from semireg.util.arrays import Array

FOLDS, NETWORK_FOLDS = 10, 5
_UNDETERMINED = 1e-6  # the share of the information on a direction below which the other folds have none
_MOST_FOR_A_STEP = 0.5  # weights for each row; with more, one step leaves part of a row's own pull
_VAGUE = 10.0  # a prior SD, in effect scales
MOST_RANKED = 2000  # rows, of which ``instability`` needs only a sample


@dataclass(frozen=True)
class Network:
    """A tabular network or a screening: its learner, what that learnt from, and what it ``learnt``."""

    learner: Learner
    context: FitContext
    learnt: tuple[Learnt, ...]

    @classmethod
    def of(cls, learner: Learner, context: FitContext, after: FitContext) -> Network:
        learnt = after.learnt[len(context.learnt) :]
        # The table's numbers may be views of the caller's arrays, which can change after the fit.
        inputs = {name: context.table.columns[name] for name in learnt[0].term.inputs}
        own = {
            name: values if isinstance(values, Levels) else values.copy() for name, values in inputs.items()
        }
        quiet = replace(context.run, progress=False)
        return cls(learner, replace(context, table=replace(context.table, columns=own), run=quiet), learnt)

    def retrained(self, regression: Regression, rows: Array) -> Regression:
        """``regression``, with this term's columns from a network that has seen only ``rows``."""
        again = self.learner.learn(self.context.take(rows))
        terms = [one.term for one in again.learnt]
        if self.learner.stage is Stage.LINEAR:
            end = self.context.regression.width + sum(one.term.width for one in self.learnt)
            regression = _with_leading_prior(regression, again.regression, end)
        new, before = [term.columns(self.context.table) for term in terms], self.context.regression
        old_blocks = [block for one in self.learnt for block in one.term.blocks]
        left, _, right = np.hsplit(
            regression.design, [before.width, before.width + sum(b.size for b in old_blocks)]
        )
        later_blocks = regression.blocks[len(before.blocks) + len(old_blocks) :]
        return replace(
            regression,
            design=np.hstack([left, *(own.values for own in new), right]),
            offset=regression.offset
            + sum(own.offset for own in new)
            - sum(one.columns.offset for one in self.learnt),
            blocks=(*before.blocks, *(block for term in terms for block in term.blocks), *later_blocks),
        )


def _with_leading_prior(regression: Regression, leading: Regression, end: int) -> Regression:
    """With the linear weights of ``leading`` in place of the first ``end``."""
    return replace(
        regression,
        prior_map=linalg.block_diag(leading.prior_map, regression.prior_map[end:, end:]),
        prior_mean=np.append(leading.prior_mean, regression.prior_mean[end:]),
        start=np.append(leading.start, regression.start[end:]),
    )


class Shifts(NamedTuple):
    """How far each row's link scale moves when its fold is left out, and the fits' ``instability``."""

    values: Array
    instability: float


@dataclass(frozen=True)
class CrossFitting:
    """A fitted regression.

    ``groups`` codes the rows that stay in one fold. ``digests`` decide the folds, so that the rows' order
    does not. A row with ``copies`` is that many observations, of which only one is left out at a time.
    """

    regression: Regression
    mode: Array
    precision: Array
    bayesian: bool
    networks: tuple[Network, ...]
    groups: Array | None
    digests: Array
    copies: Array | None = None

    @cached_property
    def shifts(self) -> Shifts:
        fold, fitted = self._folds(), self.regression.link(self.mode)
        information = row_information(self.regression, self.mode)
        values, refits = np.empty(fitted.shape), []
        for held in (fold == number for number in range(fold.max() + 1)):
            link = self._without(held)
            # A fold with more events leaves a lower intercept, which would rank its rows against their
            # outcomes. So every fold's fit keeps the whole fit's mean prediction, to first order.
            shift = link - fitted
            values[..., held] = (shift - np.average(shift, -1, information, keepdims=True))[..., held]
            refits.append(np.where(held, np.nan, np.atleast_2d(link)[0]))
        if self.copies is not None and self.groups is None:
            values /= self.copies
        return Shifts(values, instability(np.array(refits)[:, np.argsort(self.digests)]))

    def _folds(self) -> Array:
        """Groups are dealt out in the order of their mean outcome, and at random among equals."""
        units = np.arange(len(self.digests)) if self.groups is None else self.groups
        means = np.bincount(units, self.regression.response.value) / np.bincount(units)
        digests = np.zeros(len(means), np.uint64)
        np.add.at(digests, units, self.digests)
        shuffled = np.random.default_rng(0).permutation(np.lexsort((digests, means)))
        order = shuffled[np.argsort(means[shuffled], kind="stable")]
        return (np.argsort(order) % (NETWORK_FOLDS if self.networks else FOLDS))[units]

    def _without(self, held: Array) -> Array:
        """Every row's link scale under the fit to the rows that are not ``held``."""
        regression = self.regression
        is_crossed = len(regression.groupings) > 1  # then no fold's likelihood is a part of the whole
        is_crowded = regression.width > _MOST_FOR_A_STEP * len(held)
        if not (self.networks or is_crossed or is_crowded or any(b.learnt for b in regression.blocks)):
            return regression.link(self._newton_step(held))
        for network in reversed(self.networks):  # the last first, so that the others' columns stay in place
            regression = network.retrained(regression, ~held)
        # Under a flat prior, a rare level whose rows are all held out would have an arbitrary coefficient.
        vague = _VAGUE * regression.effect_scale
        blocks = tuple(replace(b, scale=vague) if np.isinf(b.scale) else b for b in regression.blocks)
        others = replace(regression.take(~held), blocks=blocks)
        return regression.link(approximate(others, self.bayesian).mode)

    def _newton_step(self, held: Array) -> Array:
        weights = self.regression.layout.weights
        fold, precision = (
            likelihood_of(self.regression.take(held)).expand_weights(self.mode),
            self.precision[weights, weights],
        )
        shares, directions = linalg.eigh(precision - fold.information, precision)
        known = shares > _UNDETERMINED
        directions = directions[:, known]
        return self.mode[weights] - directions @ (fold.gradient[weights] @ directions / shares[known])


def instability(links: Array) -> float:
    """The share, from 0 to 1, of the variance of the rows' ranks that is chance in the training sample.

    ``links`` is (folds, rows): each fold's fit on the rows that trained it, and NaN on the others. The
    variance over samples is the jackknife's. Each row's outcome enters a cross-validated score twice, once
    tested and once training, so that score's variance exceeds a test set's by at least this share.
    """
    folds, links = len(links), links[:, :: 1 + links.shape[1] // MOST_RANKED]
    if folds < 3:  # then no row is in two fits
        return 1.0
    ranks = np.full(links.shape, np.nan)
    for rank, link, trained in zip(ranks, links, ~np.isnan(links), strict=True):
        ordered = np.sort(link[trained])
        below, up_to = (np.searchsorted(ordered, link[trained], side) for side in ("left", "right"))
        rank[trained] = (below + up_to) / (2 * len(ordered))
    total = np.nanvar(ranks)
    chance = np.nanvar(ranks, axis=0, ddof=1).mean() * (folds - 1) ** 2 / folds
    return float(min(chance / total, 1.0)) if total > 0 else 0.0
