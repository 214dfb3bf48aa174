"""``te(x, z)``: a smooth surface, as the tensor product of a natural cubic spline in each input.

Its penalty is that of Wood (2006): each input's curvature, averaged over the other inputs. It does not depend
on their units. In a basis that is orthonormal over the knots the penalty is diagonal, so the products fall
into blocks by the inputs in which they bend, and each block has a smoothness of its own.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from semireg.data.table import Table
from semireg.errors import SemiregError, check_count
from semireg.formula.call import Call
from semireg.formula.expression import Expression
from semireg.inference.design_effect import tuned
from semireg.inference.laplace import Guess, row_information
from semireg.inference.regression import Block
from semireg.terms.base import TERMS, CallLearner, Columns, Description, FitContext, Term
from semireg.terms.coding import check_width, product_columns
from semireg.terms.linear_prior import SLOPE_SD
from semireg.terms.spline import (
    MAX_KNOTS,
    Margin,
    Splines,
    curves_of_unit_penalty,
    new_columns,
    unit_interval,
    warped,
)
from semireg.util.arrays import Array
from semireg.util.records import require

MAX_INPUTS = 3


class Surface(Term, tag="term.surface"):
    """Its columns are the products of one function of each input's ``splines``, times ``to_columns``."""

    covers: str
    arguments: tuple[Expression, ...]
    splines: tuple[Splines, ...]
    to_columns: Array

    def validate(self) -> None:
        require(2 <= len(self.arguments) == len(self.splines) <= MAX_INPUTS, "inputs")

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.arguments

    def describe(self, gamma: Array) -> list[Description]:
        kind = "a smooth surface, on which the inputs' effects may bend and depend on each other"
        kind += f"; effective degrees of freedom (edf) {gamma.sum():.1f}"
        return [Description(self.label, kind, self.covers)]

    def columns(self, table: Table) -> Columns:
        return Columns(_products(self.arguments, self.splines, table) @ self.to_columns)


def _products(arguments: tuple[Expression, ...], splines: tuple[Splines, ...], table: Table) -> Array:
    """The first input's function varies fastest."""
    each = [own.at(argument.numbers(table)) for argument, own in zip(arguments, splines, strict=True)]
    return product_columns(each, table.size)


class _Basis(NamedTuple):
    """An input's functions, with each one's ``penalty``.

    They are a constant, a line, and curves from the smoothest on. With a warp those are on its scale, and
    the last function is the line in the input itself, which ``is_raw`` marks.
    """

    splines: Splines
    penalty: Array
    is_raw: Array

    @classmethod
    def of(cls, margin: Margin, table: Table, shares: Array) -> Self:
        expression, knots, warp = margin
        at_knots = unit_interval(warped(knots, warp), warped(knots, warp))
        heights = np.column_stack([np.ones(len(knots)), at_knots, curves_of_unit_penalty(at_knots)])
        # Orthonormal columns, with the curves then rotated so that their penalties are uncorrelated too.
        root = np.linalg.qr(heights / np.sqrt(len(knots)), mode="r")
        change = np.linalg.inv(root * np.sign(root.diagonal())[:, None])
        penalty, rotation = np.linalg.eigh(change[2:, 2:].T @ change[2:, 2:])
        change[:, 2:] = change[:, 2:] @ (rotation * np.sign(rotation[0]))
        heights, penalty = heights @ change, np.append([0, 0], penalty / penalty[0])
        if warp is None:
            return cls(Splines(knots, heights), penalty, np.zeros(len(knots), bool))
        place, distinct = pd.factorize(expression.numbers(table))
        *line, rise = margin.line(distinct, np.bincount(place, shares))
        is_raw = np.arange(len(knots) + 1) == len(knots)
        splines = Splines(knots, np.column_stack([heights, line]), warp, rise * is_raw)
        return cls(splines, np.append(penalty, 0), is_raw)


@TERMS.register
@dataclass(frozen=True)
class SurfaceLearner(CallLearner):
    name = "te"

    label: str
    margins: tuple[Margin, ...]

    @classmethod
    def from_call(cls, call: Call, table: Table) -> Self:
        label, arguments, k = call.label, call.arguments, call.settings(k=5)["k"]
        if not 2 <= len({argument.label for argument in arguments}) == len(arguments) <= MAX_INPUTS:
            raise SemiregError(
                f"{label} takes two or three different columns, as in te(age, size). For one, write s(x); "
                "for more, mlp(a, b, c, d)."
            )
        counts = k if isinstance(k, list | tuple) else [k] * len(arguments)
        if len(counts) != len(arguments):
            raise SemiregError(f"k in {label} must be one number, or one for each column.")
        for count in counts:
            check_count(f"k in {label}", count, 3, MAX_KNOTS)
        margins = tuple(Margin.learn(label, *pair, table) for pair in zip(arguments, counts, strict=True))
        check_width(label, table.size, prod(len(margin.knots) + bool(margin.warp) for margin in margins))
        return cls(label, margins)

    @property
    def products(self) -> list[tuple[Expression, ...]]:
        return [(margin.expression,) for margin in self.margins]

    def learn(self, context: FitContext) -> FitContext:
        table, regression = context.table, context.regression
        shares = regression.response.weights / regression.response.weights.sum()
        bases = [_Basis.of(margin, table, shares) for margin in self.margins]
        arguments, splines = tuple(m.expression for m in self.margins), tuple(b.splines for b in bases)
        features = _products(arguments, splines, table)
        penalties = _by_product([basis.penalty for basis in bases])
        is_raw = _by_product([basis.is_raw for basis in bases]).any(0)
        bends = 2 ** np.arange(len(bases)) @ (penalties > 0)  # a code for the inputs in which each bends
        planes = np.flatnonzero(bends == 0)[1:]  # the first is the constant
        is_new = new_columns(context, features[:, planes])

        centring, scale = np.eye(len(bends)), SLOPE_SD * regression.effect_scale
        centring[0] -= (means := shares @ features)
        variances = shares @ (features - means) ** 2
        parts = [centring[:, planes[is_new]]]
        blocks = [Block(self.label, int(is_new.sum()), scale)] if is_new.any() else []
        for code in np.unique(bends[bends > 0]):
            own = (bends == code) & ~is_raw  # times a raw line, a curve would be fitted to the tail alone
            sds = penalties[:, own].sum(0) ** -0.5
            parts.append(centring[:, own] * sds / np.sqrt(variances[own] @ sds**2))
            blocks.append(Block(self.label, int(own.sum()), scale, learnt=True))
        to_columns, covers = np.hstack(parts), "all spline weights"
        if len(shared := planes[~is_new]):
            # Weighted as the likelihood weights rows, a slope beside the surface stays that of a plain plane.
            root = np.sqrt(row_information(regression))[:, None]
            lines = features[:, [0, *shared]] * root
            to_columns[shared] -= np.linalg.lstsq(lines, features @ to_columns * root)[0][1:]
            to_columns[0] -= means @ to_columns
            covers += "; other terms in its inputs take their linear trend"
        term = Surface(self.label, tuple(blocks), covers, arguments, splines, to_columns)
        if context.method.samples_scales:
            return _add_with_one_smoothness(term, features @ to_columns, context)
        return context.add(term, Columns(features @ to_columns))


def _add_with_one_smoothness(term: Surface, values: Array, context: FitContext) -> FitContext:
    """Join the term's penalised blocks, in the proportions of their SDs at the posterior mode.

    The blocks overlap, so several SDs would trade off in a way that no variational fit follows.
    """
    regression = context.regression.extend(values, 0.0, term.blocks)
    planes, curved = ([block for block in term.blocks if block.learnt is kind] for kind in (False, True))
    found = tuned(regression, context.groups, bayesian=True)
    other_sds, sds = np.split(found.sds, [-len(curved)])
    shares = np.repeat(sds / np.linalg.norm(sds), [block.size for block in curved])
    factors = np.append(np.ones(term.width - len(shares)), shares)
    blocks = (*planes, replace(curved[0], size=len(shares)))
    context = context.add(
        replace(term, blocks=blocks, to_columns=term.to_columns * factors), Columns(values * factors)
    )
    mode = found.mode.copy()
    mode[regression.width - term.width : regression.width] /= factors
    return replace(context, guess=Guess(mode, np.append(other_sds, np.linalg.norm(sds))))


def _by_product(by_function: list[Array]) -> Array:
    """Given a value for each function of each input, those of each product: (inputs, products)."""
    return np.array([grid.ravel(order="F") for grid in np.meshgrid(*by_function, indexing="ij")])
