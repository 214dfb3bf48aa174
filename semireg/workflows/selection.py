"""``select_inputs``: the selection of Van Calster et al. (2006)."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Unpack

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from semireg import api
from semireg.data.source import Data, Source
from semireg.errors import SemiregError, check_count, check_fraction, listing
from semireg.evaluation import scoring
from semireg.evaluation.held_out import HeldOut, cut_off
from semireg.fitted import Fit
from semireg.inference.methods import EvidenceARD
from semireg.plots.selection import selection_scores
from semireg.util.arrays import Array
from semireg.util.notices import warn
from semireg.workflows.candidates import Candidates, association
from semireg.workflows.cohort import Cohort, prepared, read_cohort
from semireg.workflows.elimination import Elimination
from semireg.workflows.jobs import Workers
from semireg.workflows.splits import Splitter
from semireg.workflows.validation import test_sets

OPTIMISTIC = (
    "These scores chose the model, from inputs ranked on all rows, so they are optimistic. "
    "Report best.evaluate() on patients who took no part."
)


@dataclass(frozen=True, repr=False, eq=False)
class Selection:
    """What ``select_inputs`` found. Its scores were used to select, so they are optimistic.

    Attributes:
        inputs: The chosen inputs, most relevant first.
        hidden: The chosen number of hidden units; 0 is the perceptron.
        best: That model, fitted to all rows.
        ranking: Every candidate's ``rank`` in the elimination that gave ``inputs``. From its last
            round: its ``median_rank``, ``among`` how many, and the share of restarts that ``pruned`` it.
        scores: Each model tried, best first: ``size``, ``hidden``, the hidden size that its inputs were
            ``ranked_with``, the folds' mean ``auc`` and ``cross_entropy``, and its ``inputs``.
        threshold: The cut-off at which ``best`` reaches the wanted sensitivity on the training rows.
        network: The best model with hidden units, if any was tried.
        perceptron: The best model without, if 0 was among ``hidden``.
        comparison: Those two on their out-of-fold predictions, shaped as ``compare``.
    """

    inputs: list[str]
    hidden: int
    best: Fit
    ranking: pd.DataFrame
    scores: pd.DataFrame
    threshold: float | None
    network: Fit | None
    perceptron: Fit | None
    comparison: pd.DataFrame | None

    def __repr__(self) -> str:
        model = f"{self.hidden} hidden units" if self.hidden else "the perceptron"
        lines = [
            f"Chose {len(self.inputs)} of {len(self.ranking)} inputs and {model}: {', '.join(self.inputs)}"
        ]
        lines.append(self.scores.drop(columns="inputs").head().to_string(index=False, float_format="%.3f"))
        if self.threshold is not None:
            lines.append(f"Cut-off from the training rows: {self.threshold:.3g}")
        return "\n".join([*lines, OPTIMISTIC])

    def plot(self, score: str | None = None, ax: Axes | None = None) -> Axes:
        """Validation ``"auc"`` (the default, if any) or ``"cross_entropy"`` by inputs and hidden units."""
        return selection_scores(self.scores, score, ax)


def select_inputs(
    formula: str,
    data: Data,
    sizes: Iterable[int] = range(6, 13),
    hidden: Iterable[int] = (0, 2, 4, 10),
    restarts: int = 10,
    folds: int = 5,
    n_jobs: int | None = None,
    *,
    groups: str | None = None,
    sensitivity: float = 0.9,
    progress: bool = True,
    **options: Unpack[api.FitOptions],
) -> Selection:
    """Choose inputs and hidden units by automatic relevance determination and cross-validation.

    Inputs are ranked with the largest network and dropped from the bottom. Each size of input set is
    cross-validated with each number of hidden units, and the ranking is redone at the number that wins. The
    perceptron goes through the same steps. Inputs are standardised, where the paper scaled them to [-1, 1].

    The scores in the result were used to select, so they are optimistic. Keep patients aside to test on.

    Args:
        formula: The outcome and the candidates: ``"y ~ ."``, ``"y ~ a + b + c"`` or ``"y ~ mlp(.)"``. Offsets
            and random intercepts stay in every model.
        data: As for ``fit``. All models use the rows that are complete in every candidate.
        sizes: Numbers of inputs to try. Any above the number of candidates stands for all of them.
        hidden: Numbers of hidden units to try; 0 is the perceptron.
        restarts: Random starts for each ranking, and for the final fit.
        folds: For the cross-validation.
        n_jobs: Workers, as in joblib. An active joblib backend is used.
        groups: A column that names the patient. A patient's rows stay in one fold.
        sensitivity: What the cut-off must reach on the training rows.
        progress: Show progress bars.
        **options: For ``fit``, such as ``event``, ``missing`` and ``seed``.
    """
    sizes, hidden = _counts("sizes", sizes, 1, 100_000), _counts("hidden", hidden, 0, 200)
    check_count("folds", folds, 2, 100_000)
    check_fraction("sensitivity", 0.5 if sensitivity == 1 else sensitivity)
    if options.get("method", EvidenceARD.name) != EvidenceARD.name or options.get("prior") is not None:
        raise SemiregError(
            "select_inputs() learns its priors by 'evidence_ard'. Leave method= and prior= out."
        )
    final, workers, source = EvidenceARD(restarts), Workers(n_jobs, progress), Source(data)
    parsed = api.parse(formula, source, groups)
    candidates = Candidates.read(parsed)
    largest = candidates.formula(list(candidates.inputs), max(hidden[-1], 1))
    cohort, problem = read_cohort(largest, source, groups, {**options, "method": EvidenceARD(1)})
    table, y = problem.sample.table, cohort.response.value
    cohort = prepared(cohort, problem, progress)
    sizes = sorted({min(size, len(candidates.inputs)) for size in sizes})
    tests, bases = test_sets(Splitter(cohort, largest, table, []).folds(folds)), candidates.bases(table)
    strongest = sorted(bases, key=lambda name: -association(bases[name], y - y.mean()))
    redundant = candidates.redundant(strongest, table, tests) if 0 in hidden else []
    if redundant:
        warn(
            "redundant_inputs",
            f"the perceptron leaves out {listing(redundant)}: collinear with candidates that say more about "
            "the outcome. To choose differently, drop the others from the formula.",
        )

    search = _Search(Elimination(cohort, candidates, bases, redundant, sizes, restarts, workers), tests)
    if networks := [units for units in hidden if units]:
        search.explore(networks[-1], networks)
        if (units := int(search.scores()["hidden"].iloc[0])) != networks[-1]:
            search.explore(units, [units])
    if 0 in hidden:
        search.explore(0, [0])
    scores = search.scores()
    kinds = np.where(scores["hidden"] > 0, "network", "perceptron")
    winners = {str(kind): rows.iloc[0] for kind, rows in scores.groupby(kinds, sort=False)}
    jobs = [
        partial(cohort.fit, candidates.formula(w["inputs"], int(w["hidden"])), method=final)
        for w in winners.values()
    ]
    fits = dict(zip(winners, workers.run("Final fits", jobs), strict=True))
    workers.report()

    chosen, best = scores.iloc[0], fits[kinds[0]]
    return Selection(
        inputs=list(chosen["inputs"]),
        hidden=int(chosen["hidden"]),
        best=best,
        ranking=search.rankings[chosen["ranked_with"]],
        scores=scores,
        threshold=_threshold(cohort, best, sensitivity),
        network=fits.get("network"),
        perceptron=fits.get("perceptron"),
        comparison=search.compare(winners["perceptron"], winners["network"]) if len(winners) == 2 else None,
    )


class _Search:
    """The rankings made and the models cross-validated so far, all on the same folds."""

    def __init__(self, elimination: Elimination, tests: list[Array]) -> None:
        self.elimination, self.tests = elimination, tests
        self.rankings: dict[int, pd.DataFrame] = {}
        self._rows: list[dict[str, Any]] = []
        self._tested: dict[tuple[tuple[str, ...], int], list[HeldOut]] = {}

    def explore(self, ranked_with: int, hidden: list[int]) -> None:
        plan = self.elimination
        ranking = self.rankings[ranked_with] = plan.ranking(ranked_with)
        sizes = sorted({min(size, ranking["among"].count()) for size in plan.sizes})
        models = [(list(ranking.index[:size]), units) for units in hidden for size in sizes]
        new = [key for key in (_key(*model) for model in models) if key not in self._tested]
        jobs = [
            partial(plan.cohort.test, plan.candidates.formula(*key), t) for key in new for t in self.tests
        ]
        parts = iter(plan.workers.run("Cross-validating", jobs))
        self._tested |= {key: [next(parts) for _ in self.tests] for key in new}
        for inputs, units in models:
            means = pd.DataFrame(map(scoring.estimates, self._tested[_key(inputs, units)])).mean()
            row = {"size": len(inputs), "hidden": units, "ranked_with": ranked_with, **means.filter(["auc"])}
            self._rows.append(row | {"cross_entropy": -means["log_score"], "inputs": inputs})

    def scores(self) -> pd.DataFrame:
        """Best first: by the sum of the ranks on both scores, then by cross-entropy, then the simplest."""
        table = pd.DataFrame(self._rows)
        # A pruned input moves the scores by rounding only, which must not favour the larger model.
        loss = table["cross_entropy"].round(4)
        total = loss.rank() + (-table["auc"].round(4).fillna(0)).rank() if "auc" in table else loss
        return table.iloc[np.lexsort((table["hidden"], table["size"], loss, total))].reset_index(drop=True)

    def compare(self, perceptron: pd.Series, network: pd.Series) -> pd.DataFrame:
        cohort = self.elimination.cohort
        models = {
            name: HeldOut.pooled(self._tested[_key(row["inputs"], row["hidden"])])
            for name, row in (("perceptron", perceptron), ("network", network))
        }
        groups = None if cohort.groups is None else cohort.groups[np.concatenate(self.tests)]
        return scoring.comparison(models, groups, 0.05, cohort.seed)


def _key(inputs: list[str], hidden: int) -> tuple[tuple[str, ...], int]:
    return tuple(sorted(inputs)), hidden


def _threshold(cohort: Cohort, fit: Fit, sensitivity: float) -> float | None:
    if not cohort.family.predicts_risk:
        return None
    return cut_off(cohort.response.value, fit.fittedvalues.to_numpy(), sensitivity)


def _counts(name: str, values: Any, least: int, most: int) -> list[int]:
    found = (
        [values] if isinstance(values, Integral | str) or not isinstance(values, Iterable) else list(values)
    )
    if not found:
        raise SemiregError(f"{name} is empty. Give at least one number.")
    for value in found:
        check_count(f"each of {name}", value, least, most)
    return sorted(set(map(int, found)))
