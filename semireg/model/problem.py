"""Everything about a fit that can be read and checked before any long work."""

from dataclasses import dataclass
from typing import Any

from semireg.data.rows import FEW_GROUPS, Sample, check_groups, choose_rows, dropped_rows
from semireg.data.source import Source
from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.families import Family
from semireg.formula.expression import Expression
from semireg.formula.parser import Formula
from semireg.model.model import outcome_table
from semireg.terms.intercepts import Intercepts, group_levels, nested
from semireg.terms.linear import Linear, learn_linear
from semireg.util.arrays import Array


@dataclass(frozen=True)
class Problem:
    """``design`` holds the linear terms' columns, and ``clusters`` each row's unit for robust intervals."""

    sample: Sample
    outcome: Expression
    family: Family
    y: Array
    linear: Linear
    design: Array
    intercepts: Intercepts
    clusters: Array | None

    @property
    def splits(self) -> Array | None:
        """Codes of the rows that no split may separate."""
        return self.intercepts.for_splits() if self.clusters is None else self.clusters

    @property
    def cluster_count(self) -> int:
        return 0 if self.clusters is None else int(self.clusters.max() + 1)

    @property
    def warnings(self) -> tuple[str, ...]:
        sample, found = self.sample, []
        if sample.dropped:
            found.append(dropped_rows(sample.table.size, sample.total, sample.dropped))
        if 0 < self.cluster_count < FEW_GROUPS:
            found.append(
                f"cluster-robust intervals from only {self.cluster_count} groups are rough. "
                "Prefer a random intercept, (1 | group)."
            )
        return tuple(found)


def read_sample(formula: Formula, source: Source, groups: str | None, missing: str) -> Sample:
    """The rows that a fit would use."""
    check_groups(groups, formula.outcome.columns)
    grouping = dict.fromkeys([*formula.grouping(), *([groups] if groups is not None else [])], "group")
    return choose_rows(source, formula.roles(), formula.outcome.outcome_roles | grouping, missing)


def read_problem(
    formula: Formula, source: Source, kind: type[Family], event: Any, groups: str | None, missing: str
) -> Problem:
    sample = read_sample(formula, source, groups, missing)
    table, outcome = sample.table, formula.outcome.freeze(sample.table)
    observed = outcome_table(outcome, table)
    if getattr(observed.columns[outcome.label], "ndim", 1) > 1:
        raise SemiregError(f"the outcome {outcome.label} must be one column.")
    family = kind.learn(observed, outcome.label, event)
    y = family.encode(observed, outcome.label)
    intercepts = Intercepts.read(formula.calls_to("|"), table)
    clusters = None if groups is None else _clusters(table, groups, intercepts)
    # An ordinal model needs its first cutpoint, and smooths and networks are centred.
    terms = ((), *filter(None, formula.linear)) if family.name == "ordinal" else formula.linear
    centred = len(formula.calls) > len(formula.calls_to("|", "offset"))
    linear, design = learn_linear(terms, table, needs_constant=centred)
    if not linear.names:
        raise SemiregError("the formula has no coefficient to estimate. Add a term or the intercept.")
    return Problem(sample, outcome, family, y, linear, design, intercepts, clusters)


def _clusters(table: Table, groups: str, intercepts: Intercepts) -> Array:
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
        f"groups={groups!r} cuts across (1 | {intercepts.groupings[0].name}), so neither gives "
        f"independent clusters. Write (1 | {groups}) in the formula instead."
    )
