"""Learn the linear terms: code their factors, standardise their columns, and give them their priors."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from semireg.data.table import Table
from semireg.errors import SemiregError, listing
from semireg.families import Family
from semireg.formula.expansion import MAX_TERMS
from semireg.formula.expression import Expression
from semireg.formula.factors import Factor
from semireg.formula.parser import Formula
from semireg.inference.regression import MAX_COLUMNS, Regression
from semireg.terms.base import TERMS, Columns, FitContext, Learner, Stage
from semireg.terms.coding import INTERCEPT, Evaluated, check_width, full_rank_codings, product_names
from semireg.terms.linear import Linear, Product, column_owners, constant_columns, raw_columns
from semireg.terms.linear_prior import linear_regression
from semireg.util.arrays import Array
lazy from semireg.terms.wide_learner import WideLearner

_LARGEST, _SMALLEST = 1e150, 1e-150  # squares of numbers beyond these overflow or vanish
_ROUNDING = 1e-14  # a column whose range is this share of its size is constant
_DEPENDENT = 1e-11  # a column is collinear if lower terms leave this share of its size
_SINGULAR = 1e-10  # an eigenvalue of the columns' correlations


@TERMS.register
@dataclass(frozen=True)
class LinearLearner(Learner):
    """All the terms that are no call. ``design`` holds their internal columns."""

    name = "linear terms"  # no function can have this name
    stage = Stage.LINEAR

    term: Linear
    design: Array

    @classmethod
    def prepare(cls, formula: Formula, table: Table, family: Family) -> list[LinearLearner]:
        terms = formula.linear
        if family.intercept_absorbed_by:  # those parameters need it, whatever the formula says
            terms = ((), *filter(None, terms))
        centred = any(call.signature.has_effect for call in formula.calls)
        products, names, design = _code(terms, table, needs_constant=centred)
        if not products:
            raise SemiregError("the formula has no coefficient to estimate. Add a term or the intercept.")
        if is_too_wide(len(names), table):
            return [WideLearner.of(products, design, family, table)]
        return [LinearLearner(standardise(products, names, design, family, table), design)]

    @property
    def products(self) -> list[tuple[Expression, ...]]:
        return self.term.estimated

    def narrowed(
        self,
        context: FitContext,
        prior: object,
        predictors: Sequence[int],
        regression_of: Callable[[LinearLearner], Regression],
    ) -> LinearLearner:
        """With few enough weights to be fitted. ``regression_of`` a learner has it in the ``predictors``."""
        return self

    def learn(self, context: FitContext) -> FitContext:
        def regression_of(own: LinearLearner) -> Regression:
            default = context.method.default_prior
            return linear_regression(context.regression, own.term, own.design, context.prior, default)

        own = self.narrowed(context, context.prior, [0], regression_of)
        regression, context = regression_of(own), replace(context, linear_inputs=own.term.inputs_by_weight)
        return context.add(own.term.with_blocks(regression.blocks), Columns(own.design), regression)


def is_too_wide(width: int, table: Table) -> bool:
    """Whether so many columns cannot each have a weight."""
    return width >= table.observations or width > min(table.size, MAX_COLUMNS)


def _code(
    terms: tuple[tuple[Factor, ...], ...], table: Table, needs_constant: bool
) -> tuple[tuple[Product, ...], list[str], Array]:
    """The products, their columns' names and values. ``needs_constant`` adds an intercept if none is one."""
    evaluated: dict[str, Evaluated] = {}
    spanned: set[frozenset[str]] = set()
    products: list[Product] = []
    width = 0
    for term in terms:
        evaluated |= {f.label: Evaluated(f, table) for f in term if f.label not in evaluated}
        label = ":".join(factor.label for factor in term) or INTERCEPT
        for coded in full_rank_codings([evaluated[factor.label] for factor in term], spanned):
            products.append(Product(label, tuple(coded)))
            width += products[-1].width
            check_width(label, table.size, products[-1].width)
        check_width(f"the linear terms up to {label}", table.size, width, MAX_TERMS + 1)
    if needs_constant and frozenset() not in spanned:
        products, width = [Product(INTERCEPT, ()), *products], width + 1
    names = [name for item in products for name in product_names(item.factors)]
    if len(set(names)) < width:
        raise SemiregError(
            f"two coefficients would be named {Counter(names).most_common(1)[0][0]!r}. Rename the column."
        )
    found = tuple(products)
    return found, names, raw_columns(found, table, lambda f: evaluated[f.expression.label].values)


def survey(design: Array, table: Table) -> tuple[Array, Array, Array, Array]:
    """Each column's mean, least and greatest value, and whether it is constant."""
    low, high = design.min(0), design.max(0)
    if not np.maximum(-low, high).max(initial=0) < _LARGEST:
        raise SemiregError("an interaction in the formula is too large to compute. Rescale its columns.")
    return table.average(design), low, high, high - low <= _ROUNDING * np.maximum(-low, high)


def standardise(
    products: tuple[Product, ...], names: list[str], design: Array, family: Family, table: Table
) -> Linear:
    """Turn ``design`` into the internal columns, in place.

    A column is centred, freed of the lower terms in its own variables (``age:sex`` of ``age`` and ``sex``)
    and scaled to SD 1, or to a range of 1 if it only tells categories apart.
    """
    width, weights = design.shape[1], table.weights
    root = np.ones((1, 1)) if weights is None else np.sqrt(weights / weights.mean())[:, None]
    owners, constant = column_owners(products), constant_columns(products)
    means, low, high, unvarying = survey(design, table)
    # Without an intercept, one constant column may stand in for it.
    flat = unvarying & ~constant & (constant.any() | (high == 0))
    if flat.any():
        raise SemiregError(
            f"the coefficient {listing(np.array(names)[flat])} cannot be estimated: its column is constant "
            "in the rows used, as when no row has that combination of levels. Drop the term or merge levels."
        )
    shift = np.where(constant | ~constant.any(), 0.0, means)
    design -= shift
    size = _root_mean_squares(design if weights is None else design * root)
    spread = np.sqrt((size**2 - (means - shift) ** 2).clip(0))
    inputs, scaling = [owner.inputs for owner in owners], np.eye(width)
    for j in np.flatnonzero(~constant):
        lower = [
            i for i in range(j) if owners[i].label != owners[j].label and inputs[i] and inputs[i] <= inputs[j]
        ]
        scale, column = size[j], design[:, j]
        if lower:
            basis = design[:, lower] - (constant[lower] * means[lower])
            fit = np.linalg.lstsq(basis * root, column * root[:, 0])[0]
            column -= basis @ fit
            scaling[:, j] -= scaling[:, lower] @ fit
            scaling[constant, j] += (constant[lower] * means[lower]) @ fit
            if (scale := np.sqrt(table.average(column**2))) < _DEPENDENT * size[j]:
                raise _collinear(
                    [names[i] for i, weight in zip(lower, fit, strict=True) if abs(weight) > 1e-6 * size[j]]
                    + [names[j]]
                )
        if owners[j].is_categorical or (not lower and not unvarying[j] and _two_valued(column)):
            scale = high[j] - low[j]
        if not scale > _SMALLEST:
            raise SemiregError(f"the values of {names[j]} are too small to compute with. Rescale them.")
        column /= scale
        scaling[:, j] /= scale
    _refuse_collinear(design, names)
    return Linear(
        LinearLearner.name, (), products, shift, scaling, means, spread, family.intercept_absorbed_by
    )


def _root_mean_squares(columns: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->j", columns, columns) / len(columns))


def _two_valued(column: Array) -> bool:
    return len(np.unique(column[:64])) <= 2 and bool(
        ((column == column.min()) | (column == column.max())).all()
    )


def _refuse_collinear(design: Array, names: list[str]) -> None:
    gram = design.T @ design
    scale = np.sqrt(gram.diagonal())
    values, vectors = np.linalg.eigh(gram / np.outer(scale, scale))
    involved = np.abs(vectors[:, values < _SINGULAR]).max(1, initial=0) > 1e-4
    if involved.any():
        raise _collinear([name for name, is_involved in zip(names, involved, strict=True) if is_involved])


def _collinear(names: list[str]) -> SemiregError:
    remedy = "Drop one term, or merge levels."
    if any(name.startswith(("cr(", "cs(", "cc(")) or "include_intercept" in name for name in names):
        remedy = "A full spline basis holds an intercept: give cr() and cc() constraints='center'."
    return SemiregError(
        f"the columns {listing(names, 12)} are collinear: one follows from the others, as when a value is "
        f"given in two units or a combination of levels has no rows. {remedy}"
    )
