"""Multiple imputation within a fit.

The terms learn once, on one completed table. Each imputation then changes only their columns, so that the
posteriors are over the same weights and can be pooled.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from semireg.data.chained import Chain
from semireg.data.conditionals import Regressor
from semireg.data.imputer import Imputer
from semireg.data.ranges import FEWEST_ROWS
from semireg.data.rows import Sample
from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.families import Family
from semireg.families.response import Response
from semireg.families.risk_sets import RiskSets
from semireg.families.survival import TimeToEvent
from semireg.formula.parser import Formula
from semireg.inference.regression import MAX_COLUMNS, Regression
from semireg.model.model import image_readings
from semireg.terms.base import FitContext, Term
from semireg.terms.group_effects import group_levels
from semireg.util.arrays import Array, spans
from semireg.util.progress import bar

_FEWEST, _MOST, _PER_SHARE = 10, 50, 200  # imputations; the default grows with the share of incomplete rows
_MOST_PARTNERS = 4  # a term that joins more columns is a network, whose interactions are not singled out


@dataclass(frozen=True)
class Imputation:
    """``outcome`` is the response as columns that predict a gap, and ``groups`` code the finest grouping.

    ``curved`` are the numbers whose effect is not a straight line, and ``in_sd`` the columns of ``sigma=``.
    """

    sample: Sample
    regressors: tuple[Regressor, ...]
    outcome: Array
    groups: Array | None
    curved: frozenset[str]
    in_sd: frozenset[str]

    @classmethod
    def of(
        cls, formula: Formula, sample: Sample, family: Family, response: Response, groups: str | None
    ) -> Self | None:
        """None unless some predictor may be imputed, in fitting or later."""
        if all(variable.fill is None for variable in sample.variables):
            return None
        table, roles = sample.table, formula.roles()
        for name, gap in table.gaps.items():
            if (count := table.take(~gap).observations) < FEWEST_ROWS:
                raise SemiregError(
                    f"column {name!r} has a value in only {count} rows, too few to impute the others from. "
                    "Remove it from the formula."
                )
        names = [variable.name for variable in sample.variables if variable.kind != "image"]
        if len(names) >= min(table.observations, MAX_COLUMNS):
            raise SemiregError(
                f"missing='impute' cannot predict a gap from {len(names) - 1:,} other columns in "
                f"{table.size:,} rows. Drop columns, or fill the gaps before fitting."
            )
        regressors = tuple(Regressor.learn(name, table, roles[name] == "discrete") for name in names)
        groupings = [group_levels(table, (name,)).codes for name in [*formula.grouping(), groups] if name]
        finest = max(groupings, key=np.max, default=None)
        curved = _in_functions(formula) & {one.name for one in regressors if not one.common}
        in_sd = frozenset(name for part in formula.others.values() for name in part.roles())
        return cls(sample, regressors, _outcome_columns(family, response), finest, curved, in_sd)

    def _chain(self, readings: Array, terms: Sequence[Term], seed: int) -> Chain:
        joined = [names for term in terms if not term.image_columns for names in term.bare.interactions]
        joined = [names for names in joined if len(names) <= _MOST_PARTNERS]
        table, shapes = self.sample.table, (joined, self.curved, self.in_sd)
        return Chain(table, self.regressors, self.outcome, readings, self.groups, *shapes, seed)

    def for_learning(self) -> Table:
        """The table on which terms learn. No extreme is repeated in it, since a term may keep those."""
        table = next(self._chain(np.empty((self.sample.table.size, 0)), (), 0).tables(1))
        continuous = {one.name for one in self.regressors if not one.common} & table.gaps.keys()
        inside = {
            v.name: np.where(table.gaps[v.name], table.raw(v.name).clip(v.low, v.high), table.raw(v.name))
            for v in self.sample.variables
            if v.name in continuous
        }
        return replace(table, columns=table.columns | inside)

    def regressions(self, context: FitContext, count: int | None) -> Iterator[tuple[Table, Regression]]:
        """Each completed table, with the learnt terms' regression on it."""
        terms, parts = zip(*context.learnt, strict=True)
        count = count or int(np.clip(_PER_SHARE * self.sample.table.has_gap().mean(), _FEWEST, _MOST))
        chain, base = self._chain(image_readings(terms, parts), terms, context.run.seed), context.regression
        with bar("Imputations", count, context.run.progress) as shown:
            for table in chain.tables(count):
                design, offset = base.design.copy(order="K"), base.offset
                for term, old, span in zip(terms, parts, spans(term.width for term in terms), strict=True):
                    if term.inputs & table.gaps.keys():
                        new = term.columns(table)
                        design[:, span], offset = new.values, offset + new.offset - old.offset
                yield table, replace(base, design=design, offset=offset)
                shown.update(1)

    def imputer(self, completed: Table, readings: Array) -> Imputer:
        names = [variable.name for variable in self.sample.variables if variable.fill is not None]
        return Imputer.learn(completed, self.regressors, readings, names)


def _in_functions(formula: Formula) -> frozenset[str]:
    """The columns that the formula transforms, or passes to a term such as ``s()``."""
    merged = formula.merged
    expressions = [f.expression for term in merged.linear for f in term if f.expression.column is None]
    expressions += [expression for call in merged.calls for expression in call.expressions]
    return frozenset(name for expression in expressions for name in expression.columns)


def _outcome_columns(family: Family, response: Response) -> Array:
    """For survival, each cause's event and its Nelson-Aalen hazard (White and Royston 2009)."""
    y, weights = response.value, response.weights
    if isinstance(family, TimeToEvent):
        sets, events = RiskSets.of(response), y[:, None] == np.arange(1, len(family.causes) + 1)
        hazards = sets.leaving(events * weights[:, None]) / sets.at_risk(weights).clip(1e-300)[:, None]
        return np.hstack([events, sets.while_at_risk(hazards)])
    if family.class_names:
        return 1.0 * (y[:, None] == np.arange(1, len(family.class_names)))
    return np.column_stack([y, np.log1p(y)]) if y.min() >= 0 and not family.link.is_linear else y[:, None]
