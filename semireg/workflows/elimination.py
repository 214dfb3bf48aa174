"""Rank inputs by relevance over restarts, drop the weakest, and repeat."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from semireg.errors import SEEDS
from semireg.formula.parser import Formula
from semireg.inference.methods import EvidenceARD
from semireg.results.prediction import needs_rows
from semireg.util.arrays import Array
from semireg.workflows.candidates import Candidates, association
from semireg.workflows.cohort import Cohort
from semireg.workflows.jobs import Workers


@dataclass(frozen=True)
class Elimination:
    cohort: Cohort
    candidates: Candidates
    bases: dict[str, Array]
    redundant: list[str]
    sizes: list[int]
    restarts: int
    workers: Workers

    def ranking(self, hidden: int) -> pd.DataFrame:
        """Every input, best first, as it stood in the last round that it took part in.

        The first ``n`` rows are the set of size ``n``. The perceptron's ``redundant`` inputs come last.
        """
        unranked = [] if hidden else self.redundant
        names, dropped = sorted(self.candidates.inputs.keys() - set(unranked)), []
        while True:
            table = self._round(names, hidden)
            if len(names) <= self.sizes[0]:
                break
            keep = self._next_size(table)
            dropped.append(table.iloc[keep:])
            names = sorted(table.index[:keep])
        table = pd.concat([table, *reversed(dropped)])
        table = table.reindex([*table.index, *unranked]).rename_axis("input")
        table.insert(0, "rank", np.arange(1, len(table) + 1))
        return table

    def _next_size(self, table: pd.DataFrame) -> int:
        """Above the sizes wanted, a third of the surplus goes, or up to half if most restarts pruned it."""
        count, surplus = len(table), len(table) - self.sizes[-1]
        mostly_pruned = table["pruned"] > 0.5
        idle = int(mostly_pruned[::-1].cumprod().sum())  # the unbroken run of those at the bottom
        return count - max(1, math.ceil(surplus / 3), min(idle, math.ceil(surplus / 2)))

    def _round(self, names: list[str], hidden: int) -> pd.DataFrame:
        formula = self.candidates.formula(names, hidden)
        # The perceptron has no random start.
        rng = np.random.default_rng([self.cohort.seed, hidden, len(names)])
        seeds = rng.integers(SEEDS, size=self.restarts if hidden else 1).tolist()
        jobs = [partial(_relevance, self.cohort, formula, seed) for seed in seeds]
        starts = []
        for relevance, residuals in self.workers.run(f"Ranking {len(names)} inputs, {hidden} hidden", jobs):
            start = relevance.loc[names]
            # Pruned inputs all have an infinite alpha, so they are ordered by what they could still explain.
            unexplained = np.array([association(self.bases[name], residuals) for name in names])
            order = np.lexsort((-unexplained, start["alpha"].mask(start["pruned"], np.inf)))
            starts.append([np.argsort(order) + 1, start["pruned"], start["gamma"], unexplained])
        ranks, pruned, gamma, unexplained = np.array(starts, float).swapaxes(0, 1)
        table = pd.DataFrame(
            {"median_rank": np.median(ranks, 0), "among": len(names), "pruned": pruned.mean(0)}, names
        )
        return table.iloc[
            np.lexsort((-unexplained.mean(0), -gamma.mean(0), ranks.mean(0), table["median_rank"]))
        ]


def _relevance(cohort: Cohort, formula: Formula, seed: int) -> tuple[pd.DataFrame, Array]:
    fit = cohort.fit(formula, method=EvidenceARD(restarts=1), seed=seed)
    if not cohort.family.predicts_mean:  # then the likelihood's slope serves as the residual
        fitted = needs_rows(fit._training).cross_fitting
        regression, aux = fitted.regression, fitted.mode[fitted.regression.layout.aux, None]
        found = regression.family.log_likelihood(
            regression.response.column(), regression.link(fitted.mode)[..., None], aux
        )
        return fit.relevance(), found.by_eta[..., 0]
    predictions = fit.fittedvalues.to_numpy().reshape(len(cohort.response), -1)
    return fit.relevance(), cohort.response.value - cohort.family.expected_value(predictions)
