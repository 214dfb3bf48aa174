"""Everything about a fit that can be read and checked before any long work."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from semireg.data.rows import FEW_GROUPS, Sample, check_groups, choose_rows
from semireg.data.source import Source
from semireg.data.table import Levels, Table
from semireg.data.weights import Weighting
from semireg.errors import SemiregError
from semireg.families import Family
from semireg.families.base import Choices
from semireg.families.choice import choose_family
from semireg.families.response import Response
from semireg.families.survival import TimeToEvent
from semireg.formula.expression import Expression
from semireg.formula.outcome import Compound
from semireg.formula.parser import Formula
from semireg.inference.multilevel.grouping import nested
from semireg.inference.sandwich import eventful_clusters
from semireg.model.imputation import Imputation
from semireg.model.model import outcome_table
from semireg.terms import TERMS, Learner
from semireg.terms.disclosure import disclosures, patients_of
from semireg.terms.group_effects import group_levels
from semireg.terms.linear_learner import LinearLearner
from semireg.terms.random_effects import RandomLearner
from semireg.terms.routed import RoutedLearner
from semireg.terms.routed_linear import RoutedLinearLearner
from semireg.terms.strata import Strata, StrataLearner
from semireg.util.arrays import Array
from semireg.util.notices import Notice

_FEW_WITH_EVENTS = 10  # groups


@dataclass(frozen=True)
class Reading:
    """The options of ``fit`` that say how to read the data."""

    family: str | type[Family] | None
    event: object
    reference: object
    groups: str | None
    missing: str
    weighting: Weighting | None

    def choices(self, formula: Formula) -> Choices:
        outcome = formula.outcome
        return Choices(
            self.event, self.reference, outcome.censored if isinstance(outcome, Compound) else None
        )

    def kind(self, formula: Formula) -> type[Family]:
        function = formula.outcome.function if isinstance(formula.outcome, Compound) else None
        return choose_family(self.family, function, formula.others, self.choices(formula))


@dataclass(frozen=True)
class Problem:
    """``learners`` are in the order in which they learn, and ``random`` is the one for random effects.

    ``clusters`` has each row's unit for robust intervals, by the column ``clustered_by``. ``copies`` are the
    rows' frequency weights.
    """

    formula: Formula
    sample: Sample
    outcome: Expression
    family: Family
    response: Response
    learners: tuple[Learner, ...]
    random: RandomLearner
    clustered_by: str | None
    clusters: Array | None
    weighting: Weighting | None
    copies: Array | None
    imputation: Imputation | None

    @property
    def split_groups(self) -> Array | None:
        """Codes of the rows that no split may separate."""
        return self.random.for_splits() if self.clusters is None else self.clusters

    @property
    def working_clusters(self) -> Array | None:
        """Those under which penalties are tuned, unless real random effects do that job."""
        return None if self.random.terms else self.clusters

    @property
    def cluster_count(self) -> int:
        return 0 if self.clusters is None else int(self.clusters.max() + 1)

    @cached_property
    def disclosures(self) -> tuple[str, ...]:
        """What a saved model would reveal of single patients."""
        table, found = self.sample.table, []
        patients = patients_of(self.split_groups, table)
        for factors in (factors for learner in self.learners for factors in learner.products):
            # An imputed value is no further patient behind a level.
            gaps = [table.gaps[name] for factor in factors for name in factor.columns if name in table.gaps]
            rows = ~np.any(gaps, axis=0) if gaps else slice(None)
            found += disclosures(
                factors, table.take(rows) if gaps else table, None if patients is None else patients[rows]
            )
        return tuple(dict.fromkeys(found))

    @property
    def notices(self) -> tuple[Notice, ...]:
        found = [*self.random.left_out, *self.sample.notices]
        if 0 < self.cluster_count < FEW_GROUPS:
            text = (
                f"cluster-robust intervals from only {self.cluster_count} groups are rough. "
                "Prefer a random intercept, (1 | group)."
            )
            found.append(Notice("few_groups", text))
        elif (
            self.cluster_count
            and (count := eventful_clusters(self.family, self.response, self.clusters)) < _FEW_WITH_EVENTS
        ):
            text = (
                f"only {count} of the {self.cluster_count:,} groups have the rarer outcome, so "
                "cluster-robust intervals rest on those few, and are rough."
            )
            found.append(Notice("few_groups", text))
        return tuple(found)


def read_sample(formula: Formula, source: Source, reading: Reading) -> Sample:
    """The rows that a fit would use."""
    groups, weighting = reading.groups, reading.weighting
    check_groups(groups, formula.outcome.columns)
    grouping = dict.fromkeys([*formula.grouping(), *([groups] if groups is not None else [])], "group")
    # A row's stratum is part of its outcome, so it is not imputed either.
    calls = formula.calls_to(StrataLearner.name)
    strata = {name: "value" for call in calls for e in call.expressions for name in e.columns}
    others = strata | formula.outcome.outcome_roles | grouping
    return choose_rows(source, formula.roles(), others, reading.missing, weighting)


def read_problem(formula: Formula, source: Source, reading: Reading) -> Problem:
    kind, sample = reading.kind(formula), read_sample(formula, source, reading)
    table, outcome = sample.table, formula.outcome.freeze(sample.table)
    strata = Strata.of(formula, table) if issubclass(kind, TimeToEvent) else None
    observed = outcome_table(outcome, table, strata.levels(table) if strata else None)
    for label, values in observed.columns.items():
        if not isinstance(values, Levels) and values.ndim > 1:
            raise SemiregError(f"the outcome {label} must be one column.")
    family = kind.learn(observed, outcome.label, reading.choices(formula))
    response, copies = family.encode(observed, outcome.label).times(table.weights), table.counts
    imputation = Imputation.of(formula, sample, family, response, reading.groups)
    if imputation and table.gaps:
        sample = replace(sample, table=(table := imputation.for_learning()))
    if (response.weights != 1).any():  # a row of several trials is several observations too
        sample = replace(sample, table=(table := replace(table, weights=response.weights)))

    learners = _prepare_terms(formula, table, family)
    if family.multi_predictor:
        learners = _routed(learners, formula, table, family)
    random = next((one for one in learners if isinstance(one, RandomLearner)), RandomLearner())
    groups = reading.groups
    clusters = None if groups is None else _clusters(table, groups, random)
    return Problem(
        formula,
        sample,
        outcome,
        family,
        response,
        learners,
        random,
        groups,
        clusters,
        reading.weighting,
        copies,
        imputation,
    )


def _prepare_terms(formula: Formula, table: Table, family: Family) -> tuple[Learner, ...]:
    names = dict.fromkeys([LinearLearner.name, *(call.function for call in formula.calls)])
    kinds = sorted(map(TERMS.choose, names), key=lambda kind: kind.stage)
    learners = tuple(learner for kind in kinds for learner in kind.prepare(formula, table, family))
    for strata in (one for one in learners if isinstance(one, StrataLearner)):
        strata.refuse_absorbed(next(one for one in learners if isinstance(one, LinearLearner)), table)
    return learners


def _routed(main: tuple[Learner, ...], formula: Formula, table: Table, family: Family) -> tuple[Learner, ...]:
    """The learners of every formula, each for the parts that the formula is of."""
    names = np.array(family.predictors)
    each = [(learner, ~np.isin(names, family.own_formulas)) for learner in main]
    each += [
        (one, names == name)
        for name, own in formula.others.items()
        for one in _prepare_terms(own, table, family)
    ]
    found: list[Learner] = []
    for learner, parts in each:
        if isinstance(learner, LinearLearner):
            found.append(RoutedLinearLearner(learner, parts.astype(float)))
        elif isinstance(learner, StrataLearner):
            found.append(learner)
        elif not isinstance(learner, RandomLearner):
            found.append(RoutedLearner(learner, parts.astype(float)))
    if random := [(one, parts) for one, parts in each if isinstance(one, RandomLearner)]:
        found.append(RandomLearner.routed(random, table, family))
    return tuple(sorted(found, key=lambda learner: learner.stage))


def _clusters(table: Table, groups: str, random: RandomLearner) -> Array:
    clusters, finest = group_levels(table, (groups,)).codes, random.finest
    if clusters.max() == 0:
        raise SemiregError(
            f"groups={groups!r} has one value in the rows used. Name a column that tells patients apart."
        )
    if finest is None or nested(finest, clusters):
        return clusters
    if nested(clusters, finest):
        return finest
    raise SemiregError(
        f"groups={groups!r} cuts across {random.terms[0].label}, so neither gives "
        f"independent clusters. Write (1 | {groups}) in the formula instead."
    )
