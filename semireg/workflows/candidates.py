"""The inputs that a selection chooses among, and the models made of them."""

import keyword
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy import stats

from semireg.data.table import Levels, Table
from semireg.errors import SemiregError
from semireg.formula.call import Call
from semireg.formula.expression import Expression
from semireg.formula.factors import Factor
from semireg.formula.parser import Formula
from semireg.terms.coding import Evaluated
from semireg.terms.mlp import MLPLearner
from semireg.util.arrays import Array

_NULL = 1e-8  # a singular value, as a share of the largest
_COLLINEAR = 1e-4  # the share of a column's length that the earlier ones leave
_TWINS = 1 - 1e-10  # a correlation


@dataclass(frozen=True)
class Candidates:
    """``kept`` are the offsets, strata and random intercepts, which every model has, as it has ``others``."""

    outcome: Expression
    inputs: dict[str, Expression]
    kept: tuple[Call, ...]
    others: dict[str, Formula]

    @classmethod
    def read(cls, formula: Formula) -> Candidates:
        refused = [":".join(factor.label for factor in term) for term in formula.linear if len(term) > 1]
        refused += [
            c.label for c in formula.calls if c.signature.has_effect and c.function != MLPLearner.name
        ]
        if refused:
            raise SemiregError(
                "select_inputs() chooses among tabular inputs, and its networks find curves and "
                f"interactions. Remove {refused[0]}, and list the candidates as in 'y ~ a + b + c'."
            )
        found = [factor.expression for term in formula.linear for factor in term]
        for call in formula.calls_to(MLPLearner.name):
            if call.options:
                raise SemiregError(
                    f"remove the options from {call.label}; select_inputs() has hidden= for them."
                )
            found += call.arguments
        if not found:
            raise SemiregError("the formula names no candidate. Write 'y ~ a + b + c' or 'y ~ .'.")
        kept = tuple(call for call in formula.calls if not call.signature.has_effect)
        return cls(
            formula.outcome, {expression.label: expression for expression in found}, kept, formula.others
        )

    def formula(self, names: Sequence[str], hidden: int) -> Formula:
        """A network on these inputs, or with no hidden units the perceptron."""
        inputs = tuple(self.inputs[name] for name in names)
        terms, calls = [_typed(expression) for expression in inputs], self.kept
        if hidden:
            terms = [f"mlp({', '.join(terms)}, hidden={hidden})"]
            calls, inputs = (
                (Call(MLPLearner.name, MLPLearner.signature, terms[0], inputs, {"hidden": hidden}), *calls),
                (),
            )
        text = f"{_typed(self.outcome)} ~ {' + '.join([*terms, *(call.label for call in self.kept)])}"
        return Formula(
            text, self.outcome, ((), *((Factor(expression),) for expression in inputs)), calls, self.others
        )

    def bases(self, table: Table) -> dict[str, Array]:
        """For each input, orthonormal columns for its levels, or for a cubic in its ranks."""
        found = {}
        for name, expression in self.inputs.items():
            values = expression.freeze(table).evaluate(table)
            if isinstance(values, Levels):
                columns = np.eye(len(values.names))[values.codes]
            else:
                ranks = stats.rankdata(values, axis=0).reshape(table.size, -1) / table.size - 0.5
                columns = np.hstack([ranks, ranks**2, ranks**3])
            basis, sizes, _ = np.linalg.svd(columns - columns.mean(0), full_matrices=False)
            found[name] = basis[:, sizes > _NULL * sizes[0]]
        return found

    def redundant(self, order: Sequence[str], table: Table, tests: list[Array]) -> list[str]:
        """The inputs that follow linearly from those before them in some training set, as a total does.

        A network can take them all, but the perceptron is refused collinear columns like any linear model.
        """
        coded = {n: Evaluated(Factor(self.inputs[n]), table).coded(True).columns(table) for n in order}
        _refuse_twins(coded)
        found: list[str] = []
        for rows in (np.delete(np.arange(table.size), test) for test in tests):
            basis = np.empty((len(rows), 0))
            for name in (name for name in order if name not in found):
                own = coded[name][rows] - coded[name][rows].mean(0)
                own /= np.linalg.norm(own, axis=0).clip(1e-300)
                new, sizes, _ = np.linalg.svd(own - basis @ (basis.T @ own), full_matrices=False)
                if sizes.min() < _COLLINEAR or basis.shape[1] + own.shape[1] > len(rows) - 2:
                    found.append(name)
                else:
                    basis = np.hstack([basis, new])
        return [name for name in order if name in found]


def association(basis: Array, residuals: Array) -> float:
    """Roughly a z score for what the input could still explain, comparable across degrees of freedom.

    ``residuals`` is (rows,), or has a row for each linear predictor.
    """
    residuals = np.atleast_2d(residuals)
    variances = np.where(residuals.var(1) > 0, residuals.var(1), 1.0)
    square, df = ((residuals @ basis) ** 2).sum(1) @ (1 / variances), basis.shape[1] * len(residuals)
    # Wilson and Hilferty's normal score of a chi-square
    return float((np.cbrt(square / df) - 1 + 2 / (9 * df)) * np.sqrt(4.5 * df))


def _typed(expression: Expression) -> str:
    name = expression.column
    if name is None or (name.isidentifier() and not keyword.iskeyword(name)):
        return expression.label
    return expression.source if "`" in name else f"`{name}`"


def _refuse_twins(coded: dict[str, Array]) -> None:
    """One measurement in two units is a slip, and which of the two was selected would be chance."""
    names = [name for name, columns in coded.items() if columns.shape[1] == 1 and np.ptp(columns) > 0]
    if len(names) > 1:
        correlation = np.corrcoef([coded[name][:, 0] for name in names])
        for first, second in np.argwhere(np.triu(np.abs(correlation) > _TWINS, 1)):
            pair = sorted([names[first], names[second]])
            raise SemiregError(f"the candidates {pair[0]}, {pair[1]} are collinear. Drop one of them.")
