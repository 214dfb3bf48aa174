"""``(1 | group)``: random intercepts.

The factor with the most groups is integrated out by quadrature. Any others become indicator columns
under a learnt SD, which suits the few, large groups that centres or raters are.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from semireg.data.table import Levels, Table
from semireg.errors import SemiregError
from semireg.families import Family
from semireg.formula.call import RANDOM, Signature
from semireg.formula.expression import Expression
from semireg.formula.parser import Formula
from semireg.inference.laplace import Laplace
from semireg.inference.posterior import Posterior
from semireg.inference.priors import SCALE_PRIOR
from semireg.inference.quadrature import GroupedLikelihood
from semireg.inference.regression import Block
from semireg.terms.base import TERMS, Columns, Description, FitContext, Learner, Stage, Term
from semireg.terms.coding import check_width
from semireg.terms.group_effects import GroupEffects, group_levels
from semireg.util.arrays import Array
from semireg.util.records import require

MAX_CROSSED = 500
_ENOUGH_TO_SPLIT = 30  # groups
# Groups are few and large if there is at most one for so many rows, or within these limits.
_ROWS_A_GROUP, _ALWAYS_FEW, _NEVER_FEW = 15, 8, 30


class RandomIntercept(Term, tag="term.random_intercept"):
    """The columns that together name a group, and how many groups there were.

    The posterior has its SD but none of the intercepts, so it has no columns. The grouping with the most
    groups ``is_largest``. With several linear predictors, each ``predictor`` has intercepts of its own, which
    are reported under the name ``where`` and ``unit`` times as large as they are on that predictor.
    """

    group_columns: tuple[str, ...]
    count: int
    is_largest: bool
    predictor: int = 0
    where: str = ""
    unit: float = 1.0

    def validate(self) -> None:
        require(self.group_columns and self.count > 1 and not self.blocks and self.unit > 0, "groups")

    @property
    def name(self) -> str:
        return ":".join(self.group_columns)

    @property
    def title(self) -> str:
        return f"{self.name} in {self.where}" if self.where else self.name

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return ()

    def columns(self, table: Table) -> Columns:
        return Columns(np.empty((table.size, 0)))

    @property
    def contribution_labels(self) -> list[str]:
        return []

    def contributions(self, table: Table) -> Iterator[Columns]:
        return iter(())

    def describe(self, gamma: Array) -> list[Description]:
        how = (
            "their SD, with the intercepts integrated out"
            if self.is_largest
            else "their SD and each intercept"
        )
        where = f"in {self.where}: " if self.where else ""
        return [Description(self.label, "random intercept", f"{where}{self.count:,} groups; {how}")]


@TERMS.register
@dataclass(frozen=True)
class InterceptsLearner(Learner):
    """All the random intercepts, the largest first, with their groups on the training rows."""

    name = RANDOM
    signature = Signature(role="group", has_effect=False)
    stage = Stage.RANDOM

    terms: tuple[RandomIntercept, ...] = ()
    levels: tuple[Levels, ...] = ()

    @classmethod
    def prepare(cls, formula: Formula, table: Table, family: Family) -> list[Self]:
        named = [tuple(str(a.column) for a in call.arguments) for call in formula.calls_to(cls.name)]
        found = sorted(((c, group_levels(table, c)) for c in named), key=lambda pair: -len(pair[1].names))
        groupings = tuple(
            RandomIntercept(f"(1 | {':'.join(columns)})", (), columns, len(levels.names), is_largest=i == 0)
            for i, (columns, levels) in enumerate(found)
        )
        for i, grouping in enumerate(groupings):
            if not 2 <= grouping.count < table.observations:
                raise SemiregError(
                    f"{grouping.label} has {grouping.count:,} group(s) in {table.size:,} rows. "
                    "A random intercept needs several groups, and some with more than one row."
                )
            for other, (_, levels) in zip(groupings[:i], found, strict=False):
                if other.count == grouping.count and nested(levels.codes, found[i][1].codes):
                    raise SemiregError(
                        f"{other.name} and {grouping.name} form the same groups. Keep one of them."
                    )
        crossed = sum(grouping.count for grouping in groupings[1:])
        if crossed > MAX_CROSSED:
            raise SemiregError(
                f"all random intercepts but the largest may have {MAX_CROSSED} groups, but these have "
                f"{crossed:,}. Keep the finest, and pass the coarser one as groups=."
            )
        check_width("the random intercepts", table.size, crossed)
        return [cls(groupings, tuple(levels for _, levels in found))]

    @classmethod
    def routed(cls, each: list[tuple[InterceptsLearner, Array]], family: Family) -> Self:
        """For several predictors, from each formula's learner and its parts. None is integrated out."""
        units = np.ones(len(family.predictors)) if not family.own_formulas else family.to_parts.diagonal()
        found = [
            (
                replace(
                    term, is_largest=False, predictor=k, where=family.predictors[k], unit=float(units[k])
                ),
                levels,
            )
            for learner, parts in each
            for term, levels in zip(learner.terms, learner.levels, strict=True)
            for k in np.flatnonzero(parts).tolist()
        ]
        found.sort(key=lambda pair: -pair[0].count)
        if (count := sum(term.count for term, _ in found)) > MAX_CROSSED:
            raise SemiregError(
                f"a model with several linear predictors may have {MAX_CROSSED} random intercepts in all, "
                f"and this one needs {count:,}. Pass groups={found[0][0].name!r} instead."
            )
        return cls(tuple(term for term, _ in found), tuple(levels for _, levels in found))

    @property
    def finest(self) -> Array | None:
        return self.levels[0].codes if self.levels else None

    @property
    def integrated(self) -> Array | None:
        return self.finest if self.terms and self.terms[0].is_largest else None

    def for_splits(self) -> Array | None:
        """The coarsest grouping that still has enough groups to split by."""
        enough = [levels for levels in self.levels if len(levels.names) >= _ENOUGH_TO_SPLIT]
        return enough[-1].codes if enough else self.finest

    @property
    def codes(self) -> Array | None:
        """Each training row's group in each grouping."""
        return np.column_stack([levels.codes for levels in self.levels]) if self.levels else None

    def learn(self, context: FitContext) -> FitContext:
        """Add the indicator columns. A few large groups are not integrated out where their SD is sampled.

        The intercept's uncertainty then grows with that SD, and only as a block is this funnel straightened.
        """
        regression = context.regression
        few = np.clip(context.table.observations // _ROWS_A_GROUP, _ALWAYS_FEW, _NEVER_FEW)
        if context.method.samples_scales and self.terms[0].count <= few:
            regression = replace(regression, group=None)
        for term, levels in zip(self.terms, self.levels, strict=True):
            if regression.group is None or not term.is_largest:
                scale = SCALE_PRIOR * regression.effect_scale * term.unit
                block = Block(
                    term.name, term.count, scale, learnt=True, predictor=term.predictor, is_grouping=True
                )
                regression = regression.extend(np.eye(term.count)[levels.codes] / term.unit, 0.0, (block,))
            context = context.add(term, term.columns(context.table), regression)
        return context

    def split(self, posterior: Posterior, laplace: Laplace) -> tuple[Posterior, GroupEffects | None]:
        """Take everything about single groups out of the posterior, since it is saved only on request."""
        if not self.terms:
            return posterior, None
        width, crossed = (
            laplace.regression.width,
            sum(grouping.count for grouping in self.terms if not grouping.is_largest),
        )
        if not self.terms[0].is_largest:
            mean, sd, slope = np.empty(0), np.empty(0), np.empty((0, len(posterior.mean)))
        elif isinstance(laplace.likelihood, GroupedLikelihood):
            mean, sd, slope = laplace.likelihood.intercepts(posterior.mean)
        else:
            count = self.terms[0].count
            width -= count
            first = np.arange(width - crossed, width - crossed + count)
            log_sd = np.log(posterior.block_sds[:, [-len(self.terms)]])
            own, rest = (
                posterior.draws[:, first],
                np.hstack([np.delete(posterior.draws, first, axis=1), log_sd]),
            )
            posterior = Posterior.from_draws(rest, posterior.block_sds, posterior.chains)
            mean, spread = own.mean(0), rest.std(0)
            slope = np.linalg.lstsq((rest - posterior.mean) / spread, own - mean)[0].T / spread
            sd = (own - rest @ slope.T).std(0)
        others = np.arange(width - crossed, width)
        kept = np.delete(np.arange(len(posterior.mean)), others)
        labels = tuple(levels.names for levels in self.levels)
        effects = GroupEffects(
            labels, mean, sd, slope[:, [*kept, *others]], posterior.mean[others], posterior.draws[:, others]
        )
        return posterior.marginal(kept), effects


def nested(fine: Array, coarse: Array) -> bool:
    """Whether each fine group lies within one coarse group."""
    owner = np.empty(fine.max() + 1, int)
    owner[fine] = coarse
    return bool((owner[fine] == coarse).all())
