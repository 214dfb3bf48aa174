"""``offset(x)``: a column whose coefficient is 1."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from semireg.data.table import Table
from semireg.formula.call import Call, Signature
from semireg.formula.expression import Expression
from semireg.terms.base import TERMS, CallLearner, Columns, Description, FitContext, Stage, Term
from semireg.util.arrays import Array


class Offset(Term, tag="term.offset"):
    expression: Expression

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return (self.expression,)

    def columns(self, table: Table) -> Columns:
        return Columns(np.empty((table.size, 0)), self.expression.numbers(table))

    def describe(self, gamma: Array) -> list[Description]:
        return [Description(self.label, "an offset: added as it is, with nothing to estimate")]


@TERMS.register
@dataclass(frozen=True)
class OffsetLearner(CallLearner):
    name = "offset"
    signature = Signature(has_effect=False)
    stage = Stage.OFFSET

    term: Offset

    @classmethod
    def from_call(cls, call: Call, table: Table) -> Self:
        call.settings()
        return cls(Offset(call.label, (), call.only_argument().freeze(table)))

    def learn(self, context: FitContext) -> FitContext:
        return context.add(self.term, self.term.columns(context.table))
