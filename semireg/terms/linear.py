"""The intercept and all linear terms, on internal columns that do not depend on units or origin."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Self

import numpy as np

from semireg.data.table import Table, Values
from semireg.formula.expression import Expression
from semireg.inference.evidence import PRUNED
from semireg.inference.regression import Block
from semireg.terms.base import Columns, Description, Relevance, Term
from semireg.terms.coding import INTERCEPT, Coded, product_columns, product_names
from semireg.util.arrays import Array, chunks
from semireg.util.records import Record, has_shape, require

_ROWS_AT_ONCE = 8192
_BASELINE = "the starting level, to which the other terms add"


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
    def is_categorical(self) -> bool:
        return all(factor.levels for factor in self.factors)

    @property
    def is_constant(self) -> bool:
        """Whether the columns are indicators that sum to one, as the intercept's is."""
        return all(
            f.coding is not None and np.array_equal(f.coding, np.eye(len(f.levels))) for f in self.factors
        )


class Linear(Term, tag="term.linear"):
    """Internal columns are ``(raw - shift) @ scaling``, and the user's coefficients ``to_user @ weights``.

    ``means`` are those of the raw columns, and ``spread`` their SDs. Where the family reports other
    parameters in place of the intercept, ``intercept_absorbed_by`` names them.
    """

    products: tuple[Product, ...]
    shift: Array
    scaling: Array
    means: Array
    spread: Array
    intercept_absorbed_by: str | None

    def validate(self) -> None:
        size = sum(item.width for item in self.products)
        require(size > 0 and size == self.width and has_shape(self.scaling, size, size), "weights")
        require(len(set(self.names)) == size, "names")
        require(all(has_shape(array, size) for array in (self.shift, self.means, self.spread)), "weights")

    @cached_property
    def names(self) -> list[str]:
        return [name for item in self.products for name in product_names(item.factors)]

    @cached_property
    def owners(self) -> list[Product]:
        """Each column's product."""
        return column_owners(self.products)

    @cached_property
    def columns_by_term(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for column, owner in enumerate(self.owners):
            found.setdefault(owner.label, []).append(column)
        return found

    @cached_property
    def constant(self) -> Array:
        """Marks the columns that sum to one, if there are such."""
        return constant_columns(self.products)

    @property
    def constant_weights(self) -> Array:
        """Marks the weights of those columns."""
        own = self.individual.constant
        return np.pad(own, (0, self.scaling.shape[1] - len(own)))

    @property
    def individual(self) -> Linear:
        """The terms that have a weight for each column. Those weights come first."""
        return self

    @property
    def inputs_by_weight(self) -> tuple[frozenset[str], ...]:
        """The data columns behind each weight; none for the intercept, nor for a mix of many terms."""
        own = tuple(owner.inputs for owner in self.individual.owners)
        return own + (frozenset(),) * (self.scaling.shape[1] - len(own))

    def with_blocks(self, blocks: tuple[Block, ...]) -> Self:
        return replace(self, blocks=blocks)

    @property
    def estimated(self) -> list[tuple[Expression, ...]]:
        """The factors of each product."""
        return [tuple(factor.expression for factor in item.factors) for item in self.products if item.factors]

    @cached_property
    def columns_by_input(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for column, owner in enumerate(self.owners):
            for name in owner.inputs:
                found.setdefault(name, []).append(column)
        return found

    @cached_property
    def to_user(self) -> Array:
        return self.scaling - np.outer(self.constant, self.shift @ self.scaling)

    @cached_property
    def coefficients(self) -> dict[str, int]:
        """The coefficients that users see, with their columns."""
        hidden = self.constant & (self.intercept_absorbed_by is not None)
        return {name: j for j, name in enumerate(self.names) if not hidden[j]}

    @property
    def absorbed_intercept(self) -> Array:
        """The combination of weights that the family's parameters take over from the link scale, if any."""
        return self.to_user[0] if self.intercept_absorbed_by else np.zeros(self.scaling.shape[1])

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return tuple(factor.expression for item in self.products for factor in item.factors)

    @property
    def interactions(self) -> list[frozenset[str]]:
        return [item.inputs for item in self.products]

    def raw(self, table: Table) -> Array:
        return raw_columns(self.products, table, lambda factor: factor.expression.evaluate(table))

    def columns(self, table: Table) -> Columns:
        design = self.raw(table)
        design -= self.shift
        if np.count_nonzero(self.scaling) == len(self.scaling):
            design *= self.scaling.diagonal()
        else:
            for rows in chunks(len(design), _ROWS_AT_ONCE):
                design[rows] = design[rows] @ self.scaling
        return Columns(design)

    def _using(self, names: Collection[str]) -> list[int]:
        return sorted({column for name in names for column in self.columns_by_input.get(name, ())})

    def moving(self, table: Table, names: Collection[str]) -> Columns:
        products = tuple(dict.fromkeys(self.owners[column] for column in self._using(names)))
        return Columns(raw_columns(products, table, lambda factor: factor.expression.evaluate(table)))

    def basis(self, names: Collection[str]) -> Array:
        # The constant columns always sum to 1, so their changes cancel whatever ``to_user`` adds to them all.
        return self.to_user[self._using(names)]

    @property
    def contribution_labels(self) -> list[str]:
        others = [label for label in self.columns_by_term if label != INTERCEPT]
        return [INTERCEPT, *others] if self.constant.any() else others

    def contributions(self, table: Table) -> Iterator[Columns]:
        """The intercept takes up the other terms' training means."""
        centred = self.raw(table)
        if self.constant.any():
            row = self.means @ self.to_user - self.absorbed_intercept
            yield Columns(np.tile(row, (table.size, 1)))
            centred -= self.means
        for label, columns in self.columns_by_term.items():
            if label != INTERCEPT:
                yield Columns(centred[:, columns] @ self.to_user[columns])

    def describe(self, gamma: Array) -> list[Description]:
        rows = []
        for label, columns in self.columns_by_term.items():
            if label != INTERCEPT:
                rows.append(Description(label, _in_words(self.owners[columns[0]])))
            elif self.intercept_absorbed_by:
                rows.append(Description(self.intercept_absorbed_by, _BASELINE))
            else:
                rows.append(Description(label, _BASELINE))
        return rows

    def pruned(self, gamma: Array) -> Array:
        """Which of ``coefficients`` rest on pruned weights alone."""
        return self._are_pruned(list(self.coefficients.values()), gamma)

    def has_pruned(self, column: str, gamma: Array) -> bool:
        shown = [j for j in self.columns_by_input.get(column, []) if self.names[j] in self.coefficients]
        return bool(self._are_pruned(shown, gamma).all())

    def _are_pruned(self, columns: list[int], gamma: Array) -> Array:
        sizes, is_prunable = self._prunable
        return ~self.to_user[columns][:, np.repeat(~is_prunable | (gamma >= PRUNED), sizes)].any(1)

    @cached_property
    def _prunable(self) -> tuple[Array, Array]:
        """Each block's size, and whether ARD may prune it."""
        blocks = self.blocks
        return np.array([b.size for b in blocks]), np.array([b.learnt and not b.floor for b in blocks])

    def relevance(self, gamma: Array, sds: Array) -> dict[str, Relevance]:
        # Two-valued columns are scaled by their range; restate their precision per SD, like the others'.
        per_sd, found = (self.spread * self.scaling.diagonal()).clip(max=1), {}
        for block, effective, sd in zip(self.blocks, gamma, sds, strict=True):
            if block.learnt and not self.constant[(columns := self.columns_by_term[block.name])[0]]:
                found[block.name] = Relevance(sd**-2 / (per_sd[columns] ** 2).sum(), effective)
        return found


def _in_words(item: Product) -> str:
    if len(item.factors) > 1:
        return "an interaction: how much the effect of one depends on the other"
    (factor,) = item.factors
    if factor.levels:
        against = "" if factor.reference is None else f", compared with {factor.levels[factor.reference]}"
        return f"{len(factor.levels)} categories{against}"
    if len(factor.names) > 1:
        return f"a curve with {len(factor.names)} coefficients"
    return "a number, with the same effect for each unit that it rises"


def column_owners(products: tuple[Product, ...]) -> list[Product]:
    return [item for item in products for _ in range(item.width)]


def constant_columns(products: tuple[Product, ...]) -> Array:
    first = next((item for item in products if item.is_constant), None)
    return np.array([owner is first for owner in column_owners(products)], bool)


def raw_columns(products: tuple[Product, ...], table: Table, values: Callable[[Coded], Values]) -> Array:
    """The columns as the formula has them, given each factor's ``values``."""
    design, start = np.empty((table.size, sum(item.width for item in products)), order="F"), 0
    for item in products:
        columns = product_columns(
            [factor.encode(values(factor), table.index) for factor in item.factors], table.size
        )
        design[:, start : start + columns.shape[1]] = columns
        start += columns.shape[1]
    return design
