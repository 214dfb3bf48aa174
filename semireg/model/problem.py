"""Everything about a fit that can be read and checked before any long work."""

from dataclasses import dataclass
from functools import cached_property

from semireg.data.rows import FEW_GROUPS, Sample, check_groups, choose_rows, dropped_rows
from semireg.data.source import Source
from semireg.data.table import Levels, Table
from semireg.errors import SemiregError
from semireg.families import Family
from semireg.families.response import Response
from semireg.formula.expression import Expression
from semireg.formula.parser import Formula
from semireg.inference.sandwich import eventful_clusters
from semireg.model.model import outcome_table
from semireg.terms import TERMS, Learner
from semireg.terms.disclosure import disclosures
from semireg.terms.group_effects import group_levels
from semireg.terms.intercepts import InterceptsLearner, nested
from semireg.terms.linear_learner import LinearLearner
from semireg.util.arrays import Array
from semireg.util.notices import Notice

_FEW_WITH_EVENTS = 10  # groups


@dataclass(frozen=True)
class Problem:
    """``learners`` are in the order in which they learn, and ``intercepts`` is the one for random intercepts.

    ``clusters`` has each row's unit for robust intervals, by the column ``clustered_by``.
    """

    formula: Formula
    sample: Sample
    outcome: Expression
    family: Family
    response: Response
    learners: tuple[Learner, ...]
    intercepts: InterceptsLearner
    clustered_by: str | None
    clusters: Array | None

    @property
    def split_groups(self) -> Array | None:
        """Codes of the rows that no split may separate."""
        return self.intercepts.for_splits() if self.clusters is None else self.clusters

    @property
    def cluster_count(self) -> int:
        return 0 if self.clusters is None else int(self.clusters.max() + 1)

    @cached_property
    def disclosures(self) -> tuple[str, ...]:
        """What a saved model would reveal of single patients."""
        products = (factors for learner in self.learners for factors in learner.products)
        return tuple(dict.fromkeys([*disclosures(factors, self.sample.table) for factors in products]))

    @property
    def notices(self) -> tuple[Notice, ...]:
        sample, found = self.sample, []
        if sample.dropped:
            found.append(dropped_rows(sample.table.size, sample.total, sample.dropped))
        if 0 < self.cluster_count < FEW_GROUPS:
            text = (
                f"cluster-robust intervals from only {self.cluster_count} groups are rough. "
                "Prefer a random intercept, (1 | group)."
            )
            found.append(Notice("few_groups", text))
        elif (
            self.cluster_count
            and (count := eventful_clusters(self.response, self.clusters)) < _FEW_WITH_EVENTS
        ):
            text = (
                f"only {count} of the {self.cluster_count:,} groups have the rarer outcome, so "
                "cluster-robust intervals rest on those few, and are rough."
            )
            found.append(Notice("few_groups", text))
        return tuple(found)


def read_sample(formula: Formula, source: Source, groups: str | None, missing: str) -> Sample:
    """The rows that a fit would use."""
    check_groups(groups, formula.outcome.columns)
    grouping = dict.fromkeys([*formula.grouping(), *([groups] if groups is not None else [])], "group")
    return choose_rows(source, formula.roles(), formula.outcome.outcome_roles | grouping, missing)


def read_problem(
    formula: Formula, source: Source, kind: type[Family], event: object, groups: str | None, missing: str
) -> Problem:
    sample = read_sample(formula, source, groups, missing)
    table, outcome = sample.table, formula.outcome.freeze(sample.table)
    observed = outcome_table(outcome, table)
    values = observed.columns[outcome.label]
    if not isinstance(values, Levels) and values.ndim > 1:
        raise SemiregError(f"the outcome {outcome.label} must be one column.")
    family = kind.learn(observed, outcome.label, event)
    response = family.encode(observed, outcome.label)
    learners = _prepare_terms(formula, table, family)
    intercepts = next((one for one in learners if isinstance(one, InterceptsLearner)), InterceptsLearner())
    clusters = None if groups is None else _clusters(table, groups, intercepts)
    return Problem(formula, sample, outcome, family, response, learners, intercepts, groups, clusters)


def _prepare_terms(formula: Formula, table: Table, family: Family) -> tuple[Learner, ...]:
    names = dict.fromkeys([LinearLearner.name, *(call.function for call in formula.calls)])
    kinds = sorted(map(TERMS.choose, names), key=lambda kind: kind.stage)
    return tuple(learner for kind in kinds for learner in kind.prepare(formula, table, family))


def _clusters(table: Table, groups: str, intercepts: InterceptsLearner) -> Array:
    clusters, integrated = group_levels(table, (groups,)).codes, intercepts.integrated
    if clusters.max() == 0:
        raise SemiregError(
            f"groups={groups!r} has one value in the rows used. Name a column that tells patients apart."
        )
    if integrated is None or nested(integrated, clusters):
        return clusters
    if nested(clusters, integrated):
        return integrated
    raise SemiregError(
        f"groups={groups!r} cuts across {intercepts.terms[0].label}, so neither gives "
        f"independent clusters. Write (1 | {groups}) in the formula instead."
    )
