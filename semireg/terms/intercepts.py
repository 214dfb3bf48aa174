"""``(1 | group)``: random intercepts.

The factor with the most groups is integrated out by quadrature. Any others become indicator columns
under a learnt SD, which suits the few, large groups that centres or raters are.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from semireg.data.cells import levels_in
from semireg.data.schema import match, read_columns
from semireg.data.source import Source
from semireg.data.table import Levels, Table
from semireg.errors import SemiregError
from semireg.formula.call import Call
from semireg.inference.laplace import Laplace
from semireg.inference.posterior import Posterior
from semireg.inference.priors import SCALE_PRIOR
from semireg.inference.quadrature import GroupedLikelihood
from semireg.inference.regression import Block, Regression
from semireg.terms.coding import check_width
from semireg.util.arrays import Array
from semireg.util.records import Record

MAX_CROSSED = 500
_JOINT = "\x1f"  # joins the labels of combined columns; no label holds it


class Grouping(Record, tag="term.random_intercept"):
    """The columns that together name a group, and how many groups there were."""

    columns: tuple[str, ...]
    count: int

    @property
    def name(self) -> str:
        return ":".join(self.columns)


def group_levels(table: Table, columns: tuple[str, ...]) -> Levels:
    parts = [levels_in(table, name) for name in columns]
    if len(parts) == 1:
        return parts[0]
    kinds, codes = np.unique(np.column_stack([part.codes for part in parts]), axis=0, return_inverse=True)
    names = tuple(_JOINT.join(part.names[i] for part, i in zip(parts, kind, strict=True)) for kind in kinds)
    return Levels(np.where((kinds[codes] < 0).any(1), -1, codes), names)


@dataclass(frozen=True)
class Intercepts:
    """The random intercepts on the training rows, the integrated one first."""

    groupings: tuple[Grouping, ...]
    levels: tuple[Levels, ...]

    @classmethod
    def read(cls, calls: list[Call], table: Table) -> Intercepts:
        columns = [tuple(str(argument.column) for argument in call.arguments) for call in calls]
        found = sorted(((c, group_levels(table, c)) for c in columns), key=lambda pair: -len(pair[1].names))
        groupings = tuple(Grouping(names, len(levels.names)) for names, levels in found)
        for i, grouping in enumerate(groupings):
            if not 2 <= grouping.count < table.size:
                raise SemiregError(
                    f"(1 | {grouping.name}) has {grouping.count:,} group(s) in {table.size:,} rows. "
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
        return cls(groupings, tuple(levels for _, levels in found))

    @property
    def integrated(self) -> Array | None:
        return self.levels[0].codes if self.levels else None

    def for_splits(self) -> Array | None:
        """The coarsest grouping that still has enough groups to split by."""
        enough = [levels for levels in self.levels if len(levels.names) >= 30]
        return enough[-1].codes if enough else self.integrated

    def complete(self, regression: Regression, samples_scales: bool) -> Regression:
        """Add the indicator columns. A few large groups are not integrated out where their SD is sampled.

        The intercept's uncertainty then grows with that SD, and only as a block is this funnel straightened.
        """
        few = np.clip(len(regression.y) // 15, 8, 30)
        first = 0 if samples_scales and self.groupings and self.groupings[0].count <= few else 1
        for grouping, levels in zip(self.groupings[first:], self.levels[first:], strict=True):
            block = Block(grouping.name, grouping.count, SCALE_PRIOR * regression.unit, learnt=True)
            regression = regression.extend(np.eye(grouping.count)[levels.codes], 0.0, (block,))
        return regression if first else replace(regression, group=None)

    def split(self, posterior: Posterior, laplace: Laplace) -> tuple[Posterior, GroupEffects | None]:
        """Take everything about single groups out of the posterior, since it is saved only on request."""
        if not self.groupings:
            return posterior, None
        width, crossed = laplace.regression.width, sum(grouping.count for grouping in self.groupings[1:])
        if isinstance(laplace.likelihood, GroupedLikelihood):
            mean, sd, slope = laplace.likelihood.intercepts(posterior.mean)
        else:
            count = self.groupings[0].count
            width -= count
            first = np.arange(width - crossed, width - crossed + count)
            log_sd = np.log(posterior.block_sds[:, [-len(self.groupings)]])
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
        return posterior.keeping(kept), effects


def nested(fine: Array, coarse: Array) -> bool:
    """Whether each fine group lies within one coarse group."""
    owner = np.empty(fine.max() + 1, int)
    owner[fine] = coarse
    return bool((owner[fine] == coarse).all())


class GroupEffects(Record, tag="group_effects"):
    """Each group's intercept. ``labels`` has a tuple for each grouping.

    An integrated intercept is normal with this ``mean`` and ``sd``, and moves by ``slope`` with the
    posterior's parameters and then the other groupings' intercepts, which are in ``crossed_draws``.
    """

    labels: tuple[tuple[str, ...], ...]
    mean: Array
    sd: Array
    slope: Array
    crossed_mean: Array
    crossed_draws: Array

    def codes(self, groupings: tuple[Grouping, ...], data: Any) -> Array:
        """Each row's group in each grouping, (rows, groupings): -1 if it is new or missing."""
        table = read_columns(
            Source(data), {name: "level" for grouping in groupings for name in grouping.columns}
        )
        found = (group_levels(table, grouping.columns) for grouping in groupings)
        return np.column_stack(
            [f.recode(match(f, known), known).codes for f, known in zip(found, self.labels, strict=True)]
        )

    def draws(self, posterior: Posterior, codes: Array) -> Array:
        """Draws of the sum of each row's known intercepts, (rows, draws)."""
        first, size = codes[:, 0], len(posterior.mean)
        slope = self.slope[first]
        centre = self.mean[first] - slope @ np.append(posterior.mean, self.crossed_mean)
        moved = slope[:, :size] @ posterior.draws.T + slope[:, size:] @ self.crossed_draws.T
        own = centre[:, None] + moved + np.outer(self.sd[first], posterior.noise)
        starts = np.cumsum([0, *map(len, self.labels[1:])])[:-1]
        others = self.crossed_draws.T[starts + codes[:, 1:]] * (codes[:, 1:, None] >= 0)
        return own * (first >= 0)[:, None] + others.sum(1)

    def table(self, groupings: tuple[Grouping, ...], posterior: Posterior) -> pd.DataFrame:
        moves = np.hstack([posterior.draws, self.crossed_draws])
        variance = self.sd**2 + (self.slope @ np.cov(moves.T).reshape(moves.shape[1], -1) * self.slope).sum(1)
        keys = [
            (g.name, label.replace(_JOINT, ":"))
            for g, labels in zip(groupings, self.labels, strict=True)
            for label in labels
        ]
        return pd.DataFrame(
            {
                "mean": np.append(self.mean, self.crossed_mean),
                "sd": np.append(variance**0.5, self.crossed_draws.std(0)),
            },
            pd.MultiIndex.from_tuples(keys, names=["grouping", "group"]),
        )
