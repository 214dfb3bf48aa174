"""``strata(centre)``: a baseline hazard for each level, or for each combination of levels."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from semireg.data.table import Levels, Table, which_rows
from semireg.errors import SemiregError, listing
from semireg.families import Family
from semireg.families.survival import TimeToEvent
from semireg.formula.call import Signature
from semireg.formula.expression import Expression
from semireg.formula.factors import Factor
from semireg.formula.parser import Formula
from semireg.terms.base import TERMS, Columns, Description, FitContext, Learner, Stage, Term
from semireg.terms.coding import Coded, Evaluated
from semireg.terms.linear_learner import LinearLearner
from semireg.util.arrays import Array, summing
from semireg.util.records import require

MAX_STRATA = 50
_ABSORBED, _INVOLVED = 1e-12, 1e-4  # a direction's variance within strata; a column's part in it


class Strata(Term, tag="term.strata"):
    """``seen`` is (strata, factors): each stratum's level in each of the ``factors``."""

    factors: tuple[Coded, ...]
    seen: Array

    @classmethod
    def of(cls, formula: Formula, table: Table) -> Strata | None:
        """All the formula's ``strata()`` as one term."""
        calls = formula.calls_to(StrataLearner.name)
        if not calls:
            return None
        label = " + ".join(call.label for call in calls)
        for call in calls:
            call.settings()
            if not call.arguments:
                raise SemiregError("strata() needs a column, as in strata(centre).")
        as_levels = (
            Expression(a.label, f"C({a.source})", a.user_functions) for c in calls for a in c.arguments
        )
        factors = tuple(Evaluated(Factor(expression), table).coded(reduced=False) for expression in as_levels)
        seen = np.unique(_level_codes(factors, table), axis=0)
        if len(seen) > MAX_STRATA:
            raise SemiregError(
                f"{label} makes {len(seen):,} strata, and the limit is {MAX_STRATA}. Merge levels, or write "
                "(1 | group) for a frailty."
            )
        return cls(label, (), factors, seen)

    def validate(self) -> None:
        require(self.factors and self.seen.shape[1:] == (len(self.factors),) and not self.blocks, "strata")
        require(((self.seen >= 0) & (self.seen < [len(f.levels) for f in self.factors])).all(), "strata")

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return tuple(factor.expression for factor in self.factors)

    def levels(self, table: Table) -> Levels:
        """Each row's stratum."""
        matches = (_level_codes(self.factors, table)[:, None] == self.seen).all(2)
        if (new := ~matches.any(1)).any():
            raise SemiregError(
                f"the combination of levels in {which_rows(table.index, new)} is no stratum of {self.label}, "
                "so it has no baseline hazard."
            )
        names = (
            ", ".join(f.levels[code] for f, code in zip(self.factors, row, strict=True)) for row in self.seen
        )
        return Levels(matches.argmax(1), tuple(names))

    def columns(self, table: Table) -> Columns:
        return Columns(np.empty((table.size, 0)), strata=self.levels(table).codes)

    @property
    def contribution_labels(self) -> list[str]:
        return []

    def describe(self, gamma: Array) -> list[Description]:
        kind = f"{len(self.seen)} strata, each with its own baseline hazard. Rows are compared within them"
        return [Description(self.label, kind)]


def _level_codes(factors: tuple[Coded, ...], table: Table) -> Array:
    return np.column_stack([f.codes(f.expression.evaluate(table), table.index) for f in factors])


@TERMS.register
@dataclass(frozen=True)
class StrataLearner(Learner):
    name = "strata"
    signature = Signature(role="level", has_effect=False)
    stage = Stage.OFFSET

    term: Strata

    @classmethod
    def prepare(cls, formula: Formula, table: Table, family: Family) -> list[Self]:
        if not isinstance(family, TimeToEvent):
            raise SemiregError(
                "strata() is for a Surv() outcome. Make its column a predictor, or write (1 | group)."
            )
        return [cls(term)] if (term := Strata.of(formula, table)) else []

    @property
    def products(self) -> list[tuple[Expression, ...]]:
        return [self.term.expressions]

    def refuse_absorbed(self, linear: LinearLearner, table: Table) -> None:
        """Each stratum has a level of its own, so only the prior would speak of such a coefficient."""
        total = summing(codes := self.term.levels(table).codes, len(self.term.seen))
        columns = linear.design[:, ~linear.term.constant]
        within = columns - (total @ columns / total.sum(1)[:, None])[codes]
        shares, directions = np.linalg.eigh(within.T @ within / table.size)
        if (absorbed := np.abs(directions[:, shares < _ABSORBED]).max(1, initial=0) > _INVOLVED).any():
            names = listing(np.array(list(linear.term.coefficients))[absorbed])
            raise SemiregError(
                f"{names} cannot be estimated, since it is constant within each stratum of "
                f"{self.term.label}. Drop it, or the strata."
            )

    def learn(self, context: FitContext) -> FitContext:
        return context.add(self.term, self.term.columns(context.table))
