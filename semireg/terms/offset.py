"""``offset(x)``: a column whose coefficient is 1."""

from typing import ClassVar

import numpy as np

from semireg.data.table import Table
from semireg.formula.call import Call
from semireg.formula.expression import Expression
from semireg.inference.regression import Block
from semireg.terms.base import Columns
from semireg.util.records import Record


class Offset(Record, tag="term.offset"):
    kind: ClassVar[str] = "offset"
    covers: ClassVar[str] = "fixed at 1"
    blocks: ClassVar[tuple[Block, ...]] = ()

    label: str
    expression: Expression

    def columns(self, table: Table) -> Columns:
        return Columns(np.empty((table.size, 0)), self.expression.numbers(table))


def learn_offset(call: Call, table: Table) -> Offset:
    call.settings()
    return Offset(call.label, call.only_argument().freeze(table))
