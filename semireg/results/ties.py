"""Whether a factor can change while the rest of the model stands still.

``age`` cannot beside ``I(age**2)`` or ``s(age)``, so its coefficient is then no effect of age.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd

from semireg.data.table import Levels, Table
from semireg.errors import SemiregError
from semireg.formula.expression import Expression
from semireg.model.model import Model
from semireg.terms.coding import Coded
from semireg.util.arrays import Array

_POINTS = 256  # across a column's range, at which its expressions are compared


class Tie(NamedTuple):
    """A numeric ``column`` that has only a curve, or another ``term`` that must move too, or neither.

    ``held`` says which related expressions a free factor's coefficient takes as fixed.
    """

    column: str | None = None
    term: str | None = None
    held: tuple[str, ...] = ()


class Ties:
    """Which columns each of a model's expressions and flexible terms reads."""

    def __init__(self, model: Model) -> None:
        self.variables = {variable.name: variable for variable in model.variables}
        self.flexible = {name: term.label for term in model.terms[1:] if term.width for name in term.inputs}
        self.users: dict[str, dict[str, Expression]] = defaultdict(dict)
        for expression in model.linear.expressions:
            for name in expression.columns:
                self.users[name][expression.label] = expression

    def of(self, factors: list[Coded]) -> Tie:
        """Of a product of these factors."""
        found = [self._of_factor(factor) for factor in factors]
        free = Tie(held=tuple(dict.fromkeys(words for tie in found for words in tie.held)))
        return next((tie for tie in found if tie.column or tie.term), free)

    def _of_factor(self, factor: Coded) -> Tie:
        own = factor.expression
        if is_basis(factor):
            return self._tied(own, "its other columns")
        if all(name in self.flexible for name in own.columns):
            return self._tied(own, self.flexible[own.columns[0]])
        peers = self._sharing([own])
        alike = [peer for peer in peers if len(own.columns) == 1 and peer.columns == own.columns]
        if alike and not factor.levels and not self._moves_alone(own, alike):
            return self._tied(own, alike[0].label)
        if mixed := [peer for peer in peers if peer not in alike]:
            # Each expression that is to stand still takes up one of the columns that they share.
            related = [own, *(e for e in self._sharing([own, *mixed]) if e not in alike), *mixed]
            if len(related) > len({name for expression in related for name in expression.columns}):
                return self._tied(own, mixed[0].label)
        return Tie(held=tuple(f"with {peer.label} fixed" for peer in (mixed if factor.levels else peers)))

    def _sharing(self, expressions: list[Expression]) -> list[Expression]:
        """The other expressions that read any of their columns."""
        found = {
            label: e for one in expressions for name in one.columns for label, e in self.users[name].items()
        }
        own = {expression.label for expression in expressions}
        return [expression for label, expression in found.items() if label not in own]

    def _tied(self, own: Expression, other: str) -> Tie:
        name = own.columns[0]
        has_curve = len(own.columns) == 1 and self.variables[name].kind == "number"
        return Tie(column=name) if has_curve else Tie(term=other)

    def _moves_alone(self, own: Expression, peers: list[Expression]) -> bool:
        """As a step does, or one piece of a broken line. All are functions of one column."""
        variable = self.variables[own.columns[0]]
        if variable.levels:
            return True  # each is a score of the levels, and the fit has shown that they are not collinear
        table = Table(
            {variable.name: np.linspace(variable.low, variable.high, _POINTS)}, pd.RangeIndex(_POINTS)
        )
        try:
            moves, *others = (_moves(expression, table) for expression in (own, *peers))
        except SemiregError:  # undefined between the values that it was fitted on
            return False
        # One lone step can be chance: the square of -h is that of h.
        return bool(moves.sum() == 1 or (moves & ~np.any(others, axis=0)).sum() > 1)


def is_basis(factor: Coded) -> bool:
    """Whether it is several columns of numbers, as a spline is."""
    return not factor.levels and len(factor.names) > 1


def _moves(expression: Expression, table: Table) -> Array:
    """Whether it changes from each row to the next."""
    values = expression.evaluate(table)
    steps = np.diff(values.codes if isinstance(values, Levels) else values, axis=0)
    return steps.reshape(len(steps), -1).any(1)
