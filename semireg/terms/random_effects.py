"""``(1 | group)`` and ``(x | group)``: intercepts and slopes that vary between groups."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import block_diag

from semireg.data.table import Levels, Table
from semireg.errors import SemiregError, listing
from semireg.families import Family
from semireg.formula.call import RANDOM, Signature
from semireg.formula.expression import Expression
from semireg.formula.factors import Factor
from semireg.formula.parser import Formula, varying_terms
from semireg.formula.scanner import RandomCall
from semireg.inference.multilevel.covariance import Covariance
from semireg.inference.multilevel.crossed import largest_block
from semireg.inference.multilevel.grouping import Grouping, nested
from semireg.terms.base import TERMS, Columns, Description, FitContext, Learner, Stage, Term
from semireg.terms.coding import INTERCEPT, Evaluated, full_rank_codings, product_names
from semireg.terms.group_effects import group_levels
from semireg.terms.linear import Product, column_owners, raw_columns
from semireg.util.arrays import Array
from semireg.util.notices import Notice
from semireg.util.records import Record, has_shape, require

MAX_EFFECTS, MAX_CORRELATED = 50, 8  # in a group, and in one term
MAX_LINKED = 5_000  # effects that are solved for together
_ENOUGH_TO_SPLIT = 30  # groups
_FEWEST_REPEATS, _RARELY_REPEATED = 10, 0.02  # rows beyond each group's first, and those as a share


class VaryingColumns(Record, tag="varying_columns"):
    """What stands before one bar. Internal columns are ``(raw - shift) / scale``.

    With several linear predictors, each ``predictor`` has effects of its own, which are reported under the
    name ``where`` and ``unit`` times as large as they are on that predictor.
    """

    label: str
    products: tuple[Product, ...]
    shift: Array
    scale: Array
    correlated: bool
    predictor: int = 0
    where: str = ""
    unit: float = 1.0

    def validate(self) -> None:
        size = sum(item.width for item in self.products)
        require(
            0 < size <= MAX_EFFECTS and has_shape(self.shift, size) and has_shape(self.scale, size), "groups"
        )
        require(self.unit > 0 and (self.scale > 0).all(), "groups")

    @classmethod
    def learn(cls, call: RandomCall, table: Table) -> Self:
        """Slopes are centred only where they correlate with an intercept, since that changes no model."""
        products = _products(varying_terms(call), table)
        size = sum(item.width for item in products)
        limit = MAX_CORRELATED if call.correlated else MAX_EFFECTS
        if not 0 < size <= limit:
            raise SemiregError(
                f"{call.label} has {size} effects in each group, and needs between 1 and {limit}. "
                "For a factor with many levels, write (1 | group/factor)."
            )
        found = cls(call.label, products, np.zeros(size), np.ones(size), call.correlated)
        raw, is_slope = found.values(table), ~found.is_intercept
        means, ranges = table.average(raw), np.ptp(raw, axis=0)
        if (constant := is_slope & (ranges <= np.spacing(np.abs(means)))).any():
            names = listing(np.array(found.names)[constant])
            raise SemiregError(f"{names} in {call.label} is constant in the rows used. Remove it.")
        is_centred = is_slope & (call.correlated and not is_slope.all())
        shift = np.where(is_centred, means, 0.0)
        is_category = np.array([owner.is_categorical for owner in column_owners(products)])
        sizes = np.sqrt(table.average((raw - shift) ** 2))
        return replace(
            found, shift=shift, scale=np.where(is_slope, np.where(is_category, ranges, sizes), 1.0)
        )

    @cached_property
    def names(self) -> list[str]:
        return [name for item in self.products for name in product_names(item.factors)]

    @property
    def is_intercept(self) -> Array:
        return np.array([not owner.factors for owner in column_owners(self.products)])

    @property
    def to_user(self) -> Array:
        """It turns internal effects into those of the raw columns."""
        return self.unit * (np.eye(len(self.scale)) - np.outer(self.is_intercept, self.shift)) / self.scale

    def values(self, table: Table) -> Array:
        raw = raw_columns(self.products, table, lambda factor: factor.expression.evaluate(table))
        return (raw - self.shift) / self.scale


class RandomEffects(Term, tag="term.random_effects"):
    """All that varies between the groups that the ``group_columns`` name together. There were ``count``.

    The posterior has the effects' covariance but none of the effects, so the term has no weights.
    """

    group_columns: tuple[str, ...]
    count: int
    parts: tuple[VaryingColumns, ...]

    def validate(self) -> None:
        require(self.group_columns and self.count > 1 and not self.blocks, "groups")
        require(0 < self.covariance.dimension <= MAX_EFFECTS, "groups")

    @property
    def name(self) -> str:
        return ":".join(self.group_columns)

    @cached_property
    def covariance(self) -> Covariance:
        each = ([len(part.names)] if part.correlated else [1] * len(part.names) for part in self.parts)
        return Covariance(tuple(size for sizes in each for size in sizes))

    @cached_property
    def predictors(self) -> Array:
        """That of each effect."""
        return np.array([part.predictor for part in self.parts for _ in part.names])

    @cached_property
    def is_intercept(self) -> Array:
        return np.concatenate([part.is_intercept for part in self.parts])

    @cached_property
    def to_user(self) -> Array:
        return block_diag(*(part.to_user for part in self.parts))

    @cached_property
    def _named(self) -> list[tuple[str, str]]:
        """Each effect's column, and its grouping with any predictor."""
        each = ((part, f"{self.name} in {part.where}" if part.where else self.name) for part in self.parts)
        return [(name, title) for part, title in each for name in part.names]

    @property
    def titles(self) -> list[str]:
        """Of each effect: ``g`` for an intercept, and ``x | g`` for a slope."""
        each = zip(self._named, self.is_intercept, strict=True)
        return [title if is_intercept else f"{name} | {title}" for (name, title), is_intercept in each]

    def scales(self, parameters: Array) -> dict[str, Array]:
        """The SDs and correlations in the user's units, for ``parameters`` that are (parameters, draws)."""
        factor = np.tensordot(self.to_user, self.covariance.factor(parameters), 1)
        sds = np.sqrt((factor**2).sum(1))
        found = {f"sd({title})": sd for title, sd in zip(self.titles, sds, strict=True)}
        for second, first in self.covariance.pairs:
            name = f"cor({self._named[first][0]}, {' | '.join(self._named[second])})"
            found[name] = (factor[first] * factor[second]).sum(0) / (sds[first] * sds[second])
        return found

    def restated(self, parameters: Array, other: RandomEffects) -> Array:
        """The parameters that give the same covariance under the ``other``'s centres and scales."""
        factor = np.linalg.solve(other.to_user, self.to_user) @ self.covariance.factor(parameters)
        return self.covariance.parameters(factor @ factor.T)

    def values(self, table: Table) -> Array:
        """The internal columns whose coefficients vary: (rows, effects)."""
        return np.hstack([part.values(table) for part in self.parts])

    @property
    def products(self) -> list[tuple[Expression, ...]]:
        """The factors of each slope."""
        found = (item for part in self.parts for item in part.products if item.factors)
        return [tuple(factor.expression for factor in item.factors) for item in found]

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return tuple(expression for factors in self.products for expression in factors)

    @property
    def interactions(self) -> list[frozenset[str]]:
        return []

    def has_pruned(self, column: str, gamma: Array) -> bool:
        """A slope that varies about zero is no path from its column to the mean."""
        return True

    def columns(self, table: Table) -> Columns:
        return Columns(np.empty((table.size, 0)))

    @property
    def contribution_labels(self) -> list[str]:
        return []

    def describe(self, gamma: Array) -> list[Description]:
        rows = []
        for part in self.parts:
            kinds = " and ".join(dict.fromkeys("intercept" if own else "slope" for own in part.is_intercept))
            where = f" in {part.where}" if part.where else ""
            own = " and ".join(dict.fromkeys("level" if one else "effect" for one in part.is_intercept))
            kind = f"random {kinds}{where}: each of {self.count:,} groups has its own {own}"
            rows.append(Description(part.label, kind))
        return rows


@TERMS.register
@dataclass(frozen=True)
class RandomLearner(Learner):
    """All the groupings, the largest first, with their groups on the training rows.

    Those that are ``left_out`` have too few repeated rows to say anything of their SD.
    """

    name = RANDOM
    signature = Signature(role="group", has_effect=False)
    stage = Stage.RANDOM

    terms: tuple[RandomEffects, ...] = ()
    levels: tuple[Levels, ...] = ()
    left_out: tuple[Notice, ...] = ()

    @classmethod
    def prepare(cls, formula: Formula, table: Table, family: Family) -> list[Self]:
        calls = [call for call in formula.calls if isinstance(call, RandomCall)]
        parts = [(call.group_columns, VaryingColumns.learn(call, table)) for call in calls]
        return [cls._of(parts, table, family)]

    @classmethod
    def routed(cls, each: list[tuple[RandomLearner, Array]], table: Table, family: Family) -> Self:
        """For several predictors, from each formula's learner and the predictors that it is of."""
        units = np.ones(len(family.predictors)) if not family.own_formulas else family.to_parts.diagonal()
        parts = [
            (term.group_columns, replace(part, predictor=k, where=family.predictors[k], unit=float(units[k])))
            for learner, predictors in each
            for term in learner.terms
            for k in np.flatnonzero(predictors).tolist()
            for part in term.parts
        ]
        left_out = tuple(notice for learner, _ in each for notice in learner.left_out)
        return replace(cls._of(parts, table, family), left_out=left_out)

    @classmethod
    def _of(cls, parts: list[tuple[tuple[str, ...], VaryingColumns]], table: Table, family: Family) -> Self:
        found = []
        for columns in dict.fromkeys(columns for columns, _ in parts):
            own, levels = tuple(part for key, part in parts if key == columns), group_levels(table, columns)
            label = " + ".join(dict.fromkeys(part.label for part in own))
            found.append((RandomEffects(label, (), columns, len(levels.names), own), levels))
            _check_grouping(found[-1][0], table, family)
        left_out = {term: notice for term, _ in found if (notice := _unrepeated(term, table, family))}
        found = sorted((pair for pair in found if pair[0] not in left_out), key=lambda pair: -pair[0].count)
        for i, (term, levels) in enumerate(found):
            for other, others in found[:i]:
                if other.count == term.count and nested(others.codes, levels.codes):
                    raise SemiregError(
                        f"{other.name} and {term.name} form the same groups. Keep one of them."
                    )
        learner = cls(
            tuple(t for t, _ in found), tuple(levels for _, levels in found), tuple(left_out.values())
        )
        if found and (linked := largest_block(learner.groupings(table))) > MAX_LINKED:
            raise SemiregError(
                f"the groupings {listing(term.name for term in learner.terms)} cross so that {linked:,} of "
                f"their effects must be solved for together, and the limit is {MAX_LINKED:,}. Leave out the "
                "grouping or the slopes that matter least."
            )
        return learner

    @property
    def products(self) -> list[tuple[Expression, ...]]:
        return [factors for term in self.terms for factors in term.products]

    @property
    def finest(self) -> Array | None:
        return self.levels[0].codes if self.levels else None

    def for_splits(self) -> Array | None:
        """The coarsest grouping that still has enough groups to split by."""
        enough = [levels for levels in self.levels if len(levels.names) >= _ENOUGH_TO_SPLIT]
        return enough[-1].codes if enough else self.finest

    @property
    def codes(self) -> Array | None:
        """Each training row's group in each grouping."""
        return np.column_stack([levels.codes for levels in self.levels]) if self.levels else None

    def groupings(self, table: Table) -> tuple[Grouping, ...]:
        """On the training rows."""
        return tuple(
            Grouping(levels.codes, term.values(table), term.predictors, term.covariance)
            for term, levels in zip(self.terms, self.levels, strict=True)
        )

    def learn(self, context: FitContext) -> FitContext:
        regression = replace(context.regression, groupings=self.groupings(context.table))
        for term in self.terms:
            context = context.add(term, term.columns(context.table), regression)
        return context


def _products(terms: list[tuple[Factor, ...]], table: Table) -> tuple[Product, ...]:
    """Coded as the linear terms of a formula of their own would be."""
    spanned: set[frozenset[str]] = set()
    return tuple(
        Product(":".join(factor.label for factor in term) or INTERCEPT, tuple(coded))
        for term in terms
        for coded in full_rank_codings([Evaluated(factor, table) for factor in term], spanned)
    )


def _check_grouping(term: RandomEffects, table: Table, family: Family) -> None:
    size = term.covariance.dimension
    if not 2 <= term.count < table.observations:
        raise SemiregError(
            f"{term.label} has {term.count:,} group(s) in {table.size:,} rows. "
            "A random effect needs several groups, and some with more than one row."
        )
    if size > MAX_EFFECTS:
        raise SemiregError(
            f"{term.label} needs {size} effects in each group, and the limit is {MAX_EFFECTS}."
        )
    if len(set(term.titles)) < size:
        raise SemiregError(
            f"{term.label} gives {term.name} one effect twice. Each term has an intercept unless it starts "
            f"with 0, as in (1 | {term.name}) + (0 + x | {term.name})."
        )
    if family.least_squares and size > 1 and size * term.count >= table.observations:
        raise SemiregError(
            f"{term.label} has {size * term.count:,} effects for {table.observations:,} rows, so they cannot "
            f"be told from the residuals. Write (1 | {term.name})."
        )


def _unrepeated(term: RandomEffects, table: Table, family: Family) -> Notice | None:
    """With one row a group, only the prior would set the SD, and on a curved link the coefficients with it.

    A Gaussian's coefficients do not depend on the SD, and a Poisson count shows it by itself.
    """
    repeats = table.observations - term.count
    if family.least_squares or family.overdispersed_alternative:
        return None
    if repeats >= min(_FEWEST_REPEATS, _RARELY_REPEATED * table.observations):
        return None
    text = (
        f"{term.label} was left out: only {repeats} of the {table.observations:,} rows repeat a group, which "
        "says nothing of how much the groups differ. So few repeats do not affect the intervals."
    )
    return Notice("no_repeats", text)
