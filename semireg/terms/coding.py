"""Factors as columns of numbers: contrasts for categories, and products for interactions."""

from itertools import combinations, product

import numpy as np
import pandas as pd

from semireg.data import cells, labels
from semireg.data.markers import default_reference
from semireg.data.matching import conform, match
from semireg.data.table import Levels, Table, Values
from semireg.errors import SemiregError, listing
from semireg.formula.expression import Expression
from semireg.formula.factors import Contrasts, Factor
from semireg.inference.regression import MAX_COLUMNS
from semireg.terms.contrasts import check_order, contrast_matrix
from semireg.util.arrays import Array
from semireg.util.records import Record, has_shape, require

INTERCEPT = "Intercept"
MAX_CELLS = 1_000_000_000
# A factor with so many levels, and fewer rows for each on average, looks like an identifier.
_MANY_LEVELS, _ROWS_A_LEVEL = 10, 2


def check_width(what: str, rows: int, columns: int, most: int = MAX_COLUMNS) -> None:
    if columns > most or rows * columns > MAX_CELLS:
        raise SemiregError(
            f"{what} would need {columns:,} columns of {rows:,} rows; the limits are {most:,} columns "
            f"and {MAX_CELLS:,} cells. Merge levels or drop terms; for patients or sites, write (1 | group)."
        )


def refuse_identifier(label: str, levels: tuple[str, ...], rows: int, many: int, rows_a_level: int) -> None:
    """Refuse a factor that has ``many`` levels, with fewer than ``rows_a_level`` rows each on average."""
    if len(levels) >= many and rows < rows_a_level * len(levels):
        raise SemiregError(
            f"{label} has {len(levels):,} different values in {rows:,} rows ({listing(levels, 3)}), so it "
            "looks like an identifier. Remove it, pass it as groups=, or write cnn(...) if these are "
            "image paths."
        )


class Coded(Record, tag="coded_factor"):
    """A factor. If categorical, ``coding`` has a row for each of its ``levels``."""

    expression: Expression
    names: tuple[str, ...]
    levels: tuple[str, ...] = ()
    coding: Array | None = None

    def validate(self) -> None:
        require(self.names, "contrasts")
        if self.coding is None:
            require(not self.levels, "contrasts")
        else:
            require(has_shape(self.coding, len(self.levels), len(self.names)), "contrasts")

    @property
    def reference(self) -> int | None:
        """The level that each column compares one other with, if there is such."""
        if self.coding is None or (base := np.flatnonzero(~self.coding.any(1))).size != 1:
            return None
        others = np.delete(self.coding, base, 0)
        return int(base[0]) if np.array_equal(others, np.eye(len(others))) else None

    def encode(self, values: Values, index: pd.Index) -> Array:
        """The factor's ``values`` as (rows, names)."""
        if self.coding is not None:
            return self.coding.take(self.codes(values, index), axis=0)
        if isinstance(values, Levels):
            values = cells.levels_to_numbers(self.expression.label, values.in_use(), index)
        if values.size != len(values) * len(self.names):
            raise SemiregError(
                f"{self.expression.label} no longer gives the {len(self.names)} column(s) it gave."
            )
        return values.reshape(len(values), len(self.names))

    def codes(self, values: Values, index: pd.Index) -> Array:
        label = self.expression.label
        levels = values if isinstance(values, Levels) else cells.to_levels(label, pd.Series(values))
        return conform(label, levels, self.levels, index).codes

    def columns(self, table: Table) -> Array:
        return self.encode(self.expression.evaluate(table), table.index)


class Evaluated:
    """A factor on the training rows, ready to be coded in full or against its reference level."""

    def __init__(self, factor: Factor, table: Table) -> None:
        self.label, self._options = factor.label, factor.coding or {}
        self.expression = factor.expression.freeze(table)
        self.values = self.expression.evaluate(table)
        self.levels = self._levels(self.values.in_use(), table) if isinstance(self.values, Levels) else ()
        self.width = len(self.levels) - 1 if isinstance(self.values, Levels) else self.values[0].size
        self._coded: dict[bool, Coded] = {}

    def _levels(self, found: Levels, table: Table) -> tuple[str, ...]:
        count = len(found.names)
        if count == 1:
            raise SemiregError(
                f"{self.label} is {found.names[0]!r} in every row used. Remove it from the formula."
            )
        refuse_identifier(self.label, found.names, table.observations, _MANY_LEVELS, _ROWS_A_LEVEL)
        check_width(self.label, table.size, count)
        if "levels" not in self._options:
            return found.names
        given = self._options["levels"]
        is_list = pd.api.types.is_list_like(given, allow_sets=False)
        wanted = tuple(dict.fromkeys(map(labels.label, given))) if is_list else ()
        place = match(found, wanted)
        if -1 in place:
            raise SemiregError(f"levels= in {self.label} must list every value: {listing(found.names, 20)}.")
        return tuple(found.names[i] for i in np.argsort(place))

    def coded(self, reduced: bool) -> Coded:
        if reduced not in self._coded:
            self._coded[reduced] = self._categorical(reduced) if self.levels else self._numeric()
        return self._coded[reduced]

    def _numeric(self) -> Coded:
        first = self.expression.first_field
        if first is None and self.width == 1:
            return Coded(self.expression, (self.label,))
        return Coded(self.expression, tuple(f"{self.label}[{i + (first or 0)}]" for i in range(self.width)))

    def _categorical(self, reduced: bool) -> Coded:
        contrasts = self._options.get("contrasts", Contrasts("treatment"))
        is_listed = "levels" in self._options
        is_ordered = isinstance(self.values, Levels) and self.values.ordered
        if contrasts.follow_order:
            check_order(self.label, self.levels, is_listed or is_ordered)
        elif contrasts.is_default and not is_listed:
            contrasts = Contrasts("treatment", (self.levels[default_reference(self.levels, is_ordered)],))
        names, coding = contrast_matrix(self.label, contrasts, self.levels, reduced)
        return Coded(self.expression, names, self.levels, coding)


def full_rank_codings(term: list[Evaluated], spanned: set[frozenset[str]]) -> list[list[Coded]]:
    """The products that add to the design what ``term`` spans and earlier terms do not; updates ``spanned``.

    Each subset of the term's categorical factors, all coded against their reference, is one piece of its
    span. Two pieces that differ by one factor merge into one with that factor coded in full.
    """
    numeric = frozenset(factor.label for factor in term if not factor.levels)
    categorical = [factor.label for factor in term if factor.levels]
    pieces: list[dict[str, bool]] = []  # for each factor, whether it is coded against its reference
    for count in range(len(categorical) + 1):
        for subset in combinations(categorical, count):
            if numeric | set(subset) not in spanned:
                spanned.add(numeric | set(subset))
                pieces.append(dict.fromkeys(subset, True))
    while pair := _mergeable(pieces):
        short, long, extra = pair
        pieces.remove(short)
        long[extra] = False
    return [
        [f.coded(piece.get(f.label, False)) for f in term if f.label in piece or not f.levels]
        for piece in pieces
    ]


def _mergeable(pieces: list[dict[str, bool]]) -> tuple[dict[str, bool], dict[str, bool], str] | None:
    for short, long in combinations(pieces, 2):
        if len(long) == len(short) + 1 and short.items() <= long.items():
            (extra,) = long.keys() - short.keys()
            if long[extra]:
                return short, long, extra
    return None


def product_names(factors: tuple[Coded, ...]) -> list[str]:
    """The first factor varies fastest, as in statsmodels."""
    if not factors:
        return [INTERCEPT]
    return [":".join(reversed(parts)) for parts in product(*(factor.names for factor in reversed(factors)))]


def product_columns(parts: list[Array], rows: int) -> Array:
    result = parts[0] if parts else np.ones((rows, 1))
    for part in parts[1:]:
        # Column by column, which is many times as fast as row by row.
        products = np.ascontiguousarray(part.T)[:, None] * np.ascontiguousarray(result.T)
        result = products.reshape(part.shape[1] * result.shape[1], rows).T
    return result
