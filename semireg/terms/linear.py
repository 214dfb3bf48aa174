"""The intercept and all linear terms, on internal columns that do not depend on units or origin."""

from collections.abc import Callable
from functools import cached_property
from math import prod

import numpy as np

from semireg.data.table import Table, Values
from semireg.errors import SemiregError, listing
from semireg.formula.factors import Factor
from semireg.terms.coding import (
    Coded,
    Evaluated,
    check_width,
    full_rank_codings,
    product_columns,
    product_names,
)
from semireg.util.arrays import Array, chunks
from semireg.util.records import Record


class Product(Record, tag="product"):
    """Columns of the term ``label``, which may have more than one product."""

    label: str
    factors: tuple[Coded, ...]

    @property
    def inputs(self) -> frozenset[str]:
        return frozenset(name for factor in self.factors for name in factor.expression.columns)

    @property
    def width(self) -> int:
        return prod(len(factor.names) for factor in self.factors)

    @property
    def is_constant(self) -> bool:
        """Whether the columns are indicators that sum to one, as the intercept's is."""
        return all(
            f.coding is not None and np.array_equal(f.coding, np.eye(len(f.levels))) for f in self.factors
        )


class Linear(Record, tag="term.linear"):
    """Internal columns are ``(raw - shift) @ scaling``, and the user's coefficients ``to_user @ weights``.

    ``means`` are those of the raw columns, and ``spread`` their SDs.
    """

    products: tuple[Product, ...]
    shift: Array
    scaling: Array
    means: Array
    spread: Array

    @cached_property
    def names(self) -> list[str]:
        return [name for item in self.products for name in product_names(item.factors)]

    @cached_property
    def owners(self) -> list[Product]:
        """Each column's product."""
        return _owners(self.products)

    @cached_property
    def terms(self) -> dict[str, list[int]]:
        """Each term's columns."""
        found: dict[str, list[int]] = {}
        for column, owner in enumerate(self.owners):
            found.setdefault(owner.label, []).append(column)
        return found

    @cached_property
    def constant(self) -> Array:
        """Marks the columns that sum to one, if there are such."""
        return _constant(self.products)

    @cached_property
    def to_user(self) -> Array:
        return self.scaling - np.outer(self.constant, self.shift @ self.scaling)

    def raw(self, table: Table) -> Array:
        return _raw(self.products, table, lambda factor: factor.expression.evaluate(table))

    def values(self, table: Table) -> Array:
        design = self.raw(table)
        design -= self.shift
        return _rescale(design, self.scaling)


def learn_linear(
    terms: tuple[tuple[Factor, ...], ...], table: Table, needs_constant: bool
) -> tuple[Linear, Array]:
    """Return the term and its internal columns. ``needs_constant`` adds an intercept if nothing is one."""
    evaluated: dict[str, Evaluated] = {}
    spanned: set[frozenset[str]] = set()
    products: tuple[Product, ...] = ()
    width = 0
    for term in terms:
        evaluated |= {f.label: Evaluated(f, table) for f in term if f.label not in evaluated}
        label = ":".join(factor.label for factor in term) or "Intercept"
        for coded in full_rank_codings([evaluated[factor.label] for factor in term], spanned):
            products += (Product(label, tuple(coded)),)
            width += products[-1].width
        check_width(f"the linear terms up to {label}", table.size, width)
    if needs_constant and frozenset() not in spanned:
        products, width = (Product("Intercept", ()), *products), width + 1
    names = [name for item in products for name in product_names(item.factors)]
    if len(set(names)) < width:
        raise SemiregError(
            f"two coefficients would be named {max(names, key=names.count)!r}. Rename the column."
        )
    if width >= table.size:
        raise SemiregError(
            f"the formula has {width} coefficients, but only {table.size} rows are used. Drop terms."
        )
    design = _raw(products, table, lambda factor: evaluated[factor.expression.label].values)
    return _standardise(products, names, design), design


def _owners(products: tuple[Product, ...]) -> list[Product]:
    return [item for item in products for _ in range(item.width)]


def _constant(products: tuple[Product, ...]) -> Array:
    first = next((item for item in products if item.is_constant), None)
    return np.array([owner is first for owner in _owners(products)], bool)


def _raw(products: tuple[Product, ...], table: Table, values: Callable[[Coded], Values]) -> Array:
    design, start = np.empty((table.size, sum(item.width for item in products)), order="F"), 0
    for item in products:
        columns = product_columns(
            [factor.encode(values(factor), table.index) for factor in item.factors], table.size
        )
        design[:, start : start + columns.shape[1]] = columns
        start += columns.shape[1]
    return design


def _rescale(design: Array, scaling: Array) -> Array:
    """``design @ scaling``, in place."""
    if np.count_nonzero(scaling) == len(scaling):
        design *= scaling.diagonal()
    else:
        for rows in chunks(len(design), 8192):
            design[rows] = design[rows] @ scaling
    return design


def _standardise(products: tuple[Product, ...], names: list[str], design: Array) -> Linear:
    """Turn ``design`` into the internal columns, in place.

    A column is centred, freed of the lower terms in its own variables (``age:sex`` of ``age`` and ``sex``)
    and scaled to SD 1, or to a range of 1 if it only tells categories apart.
    """
    rows, width = design.shape
    owners, constant = _owners(products), _constant(products)
    means, low, high = design.mean(0), design.min(0), design.max(0)
    if not np.maximum(-low, high).max(initial=0) < 1e150:
        raise SemiregError("an interaction in the formula is too large to compute. Rescale its columns.")
    level = high - low <= 1e-14 * np.maximum(-low, high)
    # Without an intercept, one constant column may stand in for it.
    flat = level & ~constant & (constant.any() | (high == 0))
    if flat.any():
        raise SemiregError(
            f"the coefficient {listing(np.array(names)[flat])} cannot be estimated: its column is constant "
            "in the rows used, as when no row has that combination of levels. Drop the term or merge levels."
        )
    shift = np.where(constant | ~constant.any(), 0.0, means)
    design -= shift
    size = np.sqrt(np.einsum("ij,ij->j", design, design) / rows)
    spread = np.sqrt((size**2 - (means - shift) ** 2).clip(0))
    inputs, scaling = [owner.inputs for owner in owners], np.eye(width)
    for j in np.flatnonzero(~constant):
        lower = [
            i for i in range(j) if owners[i].label != owners[j].label and inputs[i] and inputs[i] <= inputs[j]
        ]
        scale, column = size[j], design[:, j]
        if lower:
            basis = design[:, lower] - (constant[lower] * means[lower])
            fit = np.linalg.lstsq(basis, column)[0]
            column -= basis @ fit
            scaling[:, j] -= scaling[:, lower] @ fit
            scaling[constant, j] += (constant[lower] * means[lower]) @ fit
            if (scale := np.sqrt(column @ column / rows)) < 1e-11 * size[j]:
                raise _collinear(
                    [names[i] for i, weight in zip(lower, fit, strict=True) if abs(weight) > 1e-6 * size[j]]
                    + [names[j]]
                )
        if all(f.levels for f in owners[j].factors) or (not lower and not level[j] and _two_valued(column)):
            scale = high[j] - low[j]
        if not scale > 1e-150:
            raise SemiregError(f"the values of {names[j]} are too small to compute with. Rescale them.")
        column /= scale
        scaling[:, j] /= scale
    _refuse_collinear(design, names)
    return Linear(products, shift, scaling, means, spread)


def _two_valued(column: Array) -> bool:
    return len(np.unique(column[:64])) <= 2 and bool(
        ((column == column.min()) | (column == column.max())).all()
    )


def _refuse_collinear(design: Array, names: list[str]) -> None:
    gram = design.T @ design
    scale = np.sqrt(gram.diagonal())
    values, vectors = np.linalg.eigh(gram / np.outer(scale, scale))
    involved = np.abs(vectors[:, values < 1e-10]).max(1, initial=0) > 1e-4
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
