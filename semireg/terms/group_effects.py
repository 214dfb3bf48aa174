"""Each group's random intercept. It stays out of the posterior, since it is saved only on request."""

import numpy as np
import pandas as pd

from semireg.data.cells import levels_in
from semireg.data.matching import match
from semireg.data.schema import read_columns
from semireg.data.source import Data, Source
from semireg.data.table import Levels, Table
from semireg.inference.posterior import Posterior
from semireg.util.arrays import Array, spans
from semireg.util.records import Record, has_shape, require

_JOINT = "\x1f"  # joins the labels of combined columns; no label holds it


def group_levels(table: Table, columns: tuple[str, ...]) -> Levels:
    parts = [levels_in(table, name) for name in columns]
    if len(parts) == 1:
        return parts[0]
    kinds, codes = np.unique(np.column_stack([part.codes for part in parts]), axis=0, return_inverse=True)
    names = tuple(_JOINT.join(part.names[i] for part, i in zip(parts, kind, strict=True)) for kind in kinds)
    return Levels(np.where((kinds[codes] < 0).any(1), -1, codes), names)


class GroupEffects(Record, tag="group_effects"):
    """Each group's intercept. ``labels`` has a tuple for each grouping.

    An integrated intercept is normal with this ``mean`` and ``sd``, and moves by ``slope`` with the
    posterior's parameters and then the other groupings' intercepts, which are in ``crossed_draws``. If no
    grouping is integrated, the first three are empty.
    """

    labels: tuple[tuple[str, ...], ...]
    mean: Array
    sd: Array
    slope: Array
    crossed_mean: Array
    crossed_draws: Array

    @property
    def _integrated(self) -> int:
        """How many groupings are."""
        return int(len(self.mean) > 0)

    def validate(self) -> None:
        first, crossed = (
            self._integrated * len(self.labels[0]),
            sum(map(len, self.labels[self._integrated :])),
        )
        require(has_shape(self.mean, first) and has_shape(self.sd, first), "groups")
        require(has_shape(self.slope, first, self.slope.shape[-1]), "groups")
        require(has_shape(self.crossed_mean, crossed), "groups")
        require(has_shape(self.crossed_draws, len(self.crossed_draws), crossed), "groups")

    def codes(self, groupings: list[tuple[str, ...]], data: Data) -> Array:
        """Each row's group, (rows, groupings), given each grouping's columns; -1 if it is new or missing."""
        table = read_columns(Source(data), {name: "level" for columns in groupings for name in columns})
        found = (group_levels(table, columns) for columns in groupings)
        return np.column_stack(
            [f.recode(match(f, known), known).codes for f, known in zip(found, self.labels, strict=True)]
        )

    def draws(self, posterior: Posterior, codes: Array) -> Array:
        """Draws of the sum of each row's known intercepts, (rows, draws)."""
        starts, crossed = (
            np.cumsum([0, *map(len, self.labels[self._integrated :])])[:-1],
            codes[:, self._integrated :],
        )
        others = (self.crossed_draws.T[starts + crossed] * (crossed[..., None] >= 0)).sum(1)
        if not self._integrated:
            return others
        first, size = codes[:, 0], len(posterior.mean)
        slope = self.slope[first]
        centre = self.mean[first] - slope @ np.append(posterior.mean, self.crossed_mean)
        moved = slope[:, :size] @ posterior.draws.T + slope[:, size:] @ self.crossed_draws.T
        own = centre[:, None] + moved + np.outer(self.sd[first], posterior.normal_scores)
        return own * (first >= 0)[:, None] + others

    def means(self, codes: Array) -> Array:
        """The mean of each intercept that ``codes`` names, (rows, groupings). All must be known."""
        starts = np.cumsum([0, *map(len, self.labels)])[:-1]
        return np.append(self.mean, self.crossed_mean)[starts + codes]

    def spreads(self) -> Array:
        """The SD of each grouping's own intercepts. It is known well even with few groups."""
        crossed = [self.crossed_draws[:, span] for span in spans(map(len, self.labels[1:]))]
        return np.sqrt([self.mean.var() + np.mean(self.sd**2), *(draws.var(1).mean() for draws in crossed)])

    def table(self, names: list[str], posterior: Posterior) -> pd.DataFrame:
        moves = np.hstack([posterior.draws, self.crossed_draws])
        variance = self.sd**2 + (self.slope @ np.cov(moves.T).reshape(moves.shape[1], -1) * self.slope).sum(1)
        keys = [
            (name, label.replace(_JOINT, ":"))
            for name, labels in zip(names, self.labels, strict=True)
            for label in labels
        ]
        return pd.DataFrame(
            {
                "mean": np.append(self.mean, self.crossed_mean),
                "sd": np.append(variance**0.5, self.crossed_draws.std(0)),
            },
            pd.MultiIndex.from_tuples(keys, names=["grouping", "group"]),
        )
