"""``select_inputs``: the selection of Van Calster et al. (2006)."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Unpack

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from semireg import api
from semireg.data.source import Data, Source
from semireg.errors import SemiregError, check_count, check_fraction, listing
from semireg.evaluation import scoring
from semireg.evaluation.held_out import Fold, observations, pooled
from semireg.fitted import Fit
from semireg.inference.methods import EvidenceARD
from semireg.plots.selection import selection_scores
from semireg.util.arrays import Array
from semireg.util.notices import warn
from semireg.workflows.candidates import Candidates, association
from semireg.workflows.cohort import prepared, read_cohort
from semireg.workflows.elimination import Elimination
from semireg.workflows.jobs import Workers
from semireg.workflows.splits import MOST_SPLITS, Splitter
from semireg.workflows.validation import fold_scores, test_sets

_ALPHA = 0.05  # of the comparison's intervals
_DECIMALS = 4  # scores that agree to this many are tied
_MOST_INPUTS, _MOST_HIDDEN = 100_000, 200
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
        network: The best model with hidden units, if any was tried.
        perceptron: The best model without, if 0 was among ``hidden``.
        comparison: Those two on their out-of-fold predictions, shaped as ``compare``.
    """

    inputs: list[str]
    hidden: int
    best: Fit
    ranking: pd.DataFrame
    scores: pd.DataFrame
    network: Fit | None
    perceptron: Fit | None
    comparison: pd.DataFrame | None
    _sensitivity: float = field(kw_only=True)

    @cached_property
    def threshold(self) -> float | None:
        """The cut-off that ``best.threshold`` gives for the wanted sensitivity, if the outcome is binary."""
        is_binary = self.best._state.model.family.predicts_risk
        return self.best.threshold(sensitivity=self._sensitivity) if is_binary else None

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
        sensitivity: What the cut-off is to give new patients.
        progress: Show progress bars.
        **options: For ``fit``, such as ``event``, ``missing`` and ``seed``.
    """
    sizes, hidden = _counts("sizes", sizes, 1, _MOST_INPUTS), _counts("hidden", hidden, 0, _MOST_HIDDEN)
    check_count("folds", folds, 2, MOST_SPLITS)
    if sensitivity != 1:
        check_fraction("sensitivity", sensitivity)
    if options.get("method", EvidenceARD.name) != EvidenceARD.name or options.get("prior") is not None:
        raise SemiregError(
            "select_inputs() learns its priors by 'evidence_ard'. Leave method= and prior= out."
        )
    final, workers, source = EvidenceARD(restarts), Workers(n_jobs, progress), Source(data)
    parsed = api.parse(formula, source, groups, options)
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
        partial(cohort.final_fit, candidates.formula(w["inputs"], int(w["hidden"])), method=final)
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
        network=fits.get("network"),
        perceptron=fits.get("perceptron"),
        comparison=search.compare(winners["perceptron"], winners["network"]) if len(winners) == 2 else None,
        _sensitivity=sensitivity,
    )


class _Search:
    """The rankings made and the models cross-validated so far, all on the same folds."""

    def __init__(self, elimination: Elimination, tests: list[Array]) -> None:
        self.elimination, self.tests = elimination, tests
        self.rankings: dict[int, pd.DataFrame] = {}
        self._rows: list[dict[str, object]] = []
        self._tested: dict[tuple[tuple[str, ...], int], list[Fold]] = {}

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
            folds = self._tested[_key(inputs, units)]
            means, held = fold_scores(folds).mean(), [observations(fold.rows)[0] for fold in folds]
            loss = -np.mean([rows.response.average(rows.log_density) for rows in held])
            row = {"size": len(inputs), "hidden": units, "ranked_with": ranked_with, **means.filter(["auc"])}
            self._rows.append(row | {"cross_entropy": loss, "inputs": inputs})

    def scores(self) -> pd.DataFrame:
        """Best first: by the sum of the ranks on both scores, then by cross-entropy, then the simplest."""
        table = pd.DataFrame(self._rows)
        # A pruned input moves the scores by rounding only, which must not favour the larger model.
        loss = table["cross_entropy"].round(_DECIMALS)
        total = loss.rank()
        if "auc" in table:
            total += table["auc"].round(_DECIMALS).fillna(0).rank(ascending=False)
        return table.iloc[np.lexsort((table["hidden"], table["size"], loss, total))].reset_index(drop=True)

    def compare(self, perceptron: pd.Series, network: pd.Series) -> pd.DataFrame:
        cohort = self.elimination.cohort
        models = {
            name: pooled(self._tested[_key(row["inputs"], row["hidden"])])
            for name, row in (("perceptron", perceptron), ("network", network))
        }
        groups = None if cohort.groups is None else cohort.groups[np.concatenate(self.tests)]
        modelled = cohort.family.describe(self.elimination.candidates.outcome.label)
        return scoring.comparison(models, groups, _ALPHA, cohort.seed, modelled, [OPTIMISTIC])


def _key(inputs: list[str], hidden: int) -> tuple[tuple[str, ...], int]:
    return tuple(sorted(inputs)), hidden


def _counts(name: str, values: Iterable[int] | int, least: int, most: int) -> list[int]:
    found = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not found:
        raise SemiregError(f"{name} is empty. Give at least one number.")
    for value in found:
        check_count(f"each of {name}", value, least, most)
    return sorted(set(map(int, found)))
