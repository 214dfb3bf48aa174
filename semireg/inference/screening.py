"""Choose, among more inputs than rows, the few that the evidence procedure is to weigh.

Left to itself, ARD keeps any input whose z exceeds 1. Among thousands, noise then fits the rows exactly.
So a set of k among P inputs also has the prior probability k! / P^k, under which each size is about as likely
as any other. Inputs are added by their score tests and then removed again, and the most probable set on that
path wins. Every step is a fit of few columns, so the cost grows only in proportion to the candidates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import lgamma
from typing import NamedTuple

import numpy as np

from semireg.inference import newton
from semireg.inference.laplace import Laplace, approximate, row_information
from semireg.inference.regression import Block, Regression
from semireg.util.arrays import Array

_PATIENCE = 8  # inputs added past the best set, since strong ones can hide each other
_STRIDE = 10  # a step adds or removes one input for every so many in the model
_CONSTANT_SD = 5.0
_ROWS_A_COLUMN, _MOST_COLUMNS = 2, 500  # the search ends at either


class Screened(NamedTuple):
    """The places of the ``chosen`` inputs, and every other input's chi-square for each degree of freedom."""

    chosen: Array
    scores: Array


@dataclass(frozen=True)
class Candidates:
    """Input ``i`` has the next ``sizes[i]`` of the centred ``columns``, in each of the ``predictors``."""

    columns: Array
    sizes: Array
    predictors: Sequence[int]
    scale: float  # of the prior of their SDs

    @cached_property
    def owner(self) -> Array:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def fit(self, base: Regression, inputs: Array) -> Laplace:
        """``inputs`` are in rising order."""
        values = self.columns[:, np.isin(self.owner, inputs)]
        for k in self.predictors:
            blocks = (
                Block("input", int(size), self.scale, learnt=True, predictor=k) for size in self.sizes[inputs]
            )
            base = base.extend(values, 0.0, tuple(blocks))
        return approximate(base)

    def scores(self, laplace: Laplace) -> Array:
        """Each input's score test for joining the fit, for each degree of freedom: (predictors, inputs)."""
        found, weights = [], laplace.layout.weights
        for k in self.predictors:
            own, members = laplace.regression.one_predictor(k, laplace.mode), laplace.regression.membership[k]
            point = np.append(laplace.mode[weights][members], laplace.mode[laplace.layout.scales])
            aux, information = point[own.layout.aux, None], row_information(own, point)
            slopes = own.family.log_likelihood(own.response.column(), own.link(point)[:, None], aux).by_eta
            cross: Array = (own.design.T * information) @ self.columns
            precision = laplace.precision[weights, weights][np.ix_(members, members)]
            variances = np.einsum("i,ij,ij->j", information, self.columns, self.columns)
            variances -= np.einsum("ij,ij->j", cross, newton.solve(precision, cross))
            squares = ((own.response.weights * slopes[:, 0]) @ self.columns) ** 2 / variances.clip(1e-12)
            found.append(np.bincount(self.owner, squares) / self.sizes)
        return np.array(found)

    def gains(self, scores: Array, inputs: Array | slice = slice(None)) -> Array:
        """The log evidence that inputs with these ``scores`` add, each at its best prior SD."""
        above = scores.clip(1)
        return self.sizes[inputs] * (above - 1 - np.log(above)).sum(0) / 2


def screen(base: Regression, candidates: Candidates) -> Screened:
    """``base`` holds the columns that are in the model whatever is chosen."""
    base = _with_every_predictor(base)
    most = min(len(base.response) / _ROWS_A_COLUMN, _MOST_COLUMNS / len(candidates.predictors))
    inputs = chosen = np.empty(0, int)
    laplace = best = candidates.fit(base, inputs)

    def log_posterior(fit: Laplace, count: int) -> float:
        return fit.log_evidence + lgamma(count + 1) - count * np.log(len(candidates.sizes))

    def move_to(new: Array) -> None:
        nonlocal inputs, laplace, chosen, best
        inputs = np.sort(new)
        laplace = candidates.fit(base, inputs)
        if log_posterior(laplace, len(inputs)) > log_posterior(best, len(chosen)):
            chosen, best = inputs, laplace

    while len(inputs) < len(chosen) + _PATIENCE:
        gains = candidates.gains(candidates.scores(laplace))
        gains[inputs] = 0
        strongest = np.argsort(-gains, kind="stable")[: 1 + len(inputs) // _STRIDE]
        if not gains[strongest[0]] > 0 or candidates.sizes[[*inputs, *strongest]].sum() > most:
            break
        move_to(np.append(inputs, strongest[gains[strongest] > 0]))
    while len(inputs) > 1:
        # At its best prior SD, an input has 1 - 1 / score effective parameters for each of its columns.
        shares = laplace.gamma[len(base.blocks) :].reshape(-1, len(inputs)) / candidates.sizes[inputs]
        order = np.argsort(candidates.gains(1 / (1 - shares).clip(1e-12), inputs), kind="stable")
        move_to(inputs[order[1 + len(inputs) // _STRIDE :]])
    return Screened(chosen, candidates.scores(best).mean(0))


def _with_every_predictor(regression: Regression) -> Regression:
    """One whose own formula is still to come, as that of ``sigma`` is, gets a constant."""
    for k in np.flatnonzero(~regression.membership.any(1)):
        offset = regression.offset.copy()
        offset[k] += regression.family.null_intercepts(regression.response, regression.offset)[k]
        constant = (Block("constant", 1, _CONSTANT_SD, predictor=int(k)),)
        regression = replace(regression, offset=offset).extend(
            np.ones((len(regression.design), 1)), 0.0, constant
        )
    return regression
