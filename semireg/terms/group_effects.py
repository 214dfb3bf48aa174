"""Each group's random effects. They stay out of the posterior, since they are saved only on request."""

from dataclasses import replace
from functools import cached_property
from math import ceil
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from semireg.data.cells import levels_in
from semireg.data.matching import match
from semireg.data.schema import read_columns
from semireg.data.source import Data, Source
from semireg.data.table import Levels, Table
from semireg.inference.multilevel.effect_draws import EffectDraws
from semireg.inference.multilevel.grouping import sparse
from semireg.inference.posterior import Posterior
from semireg.util.arrays import Array, chunks, spans
from semireg.util.records import Record, has_shape, require

_JOINT = "\x1f"  # joins the labels of combined columns; no label holds it
_GROUPS_AT_ONCE, _SPREAD_DRAWS = 64, 64


def group_levels(table: Table, columns: tuple[str, ...]) -> Levels:
    parts = [levels_in(table, name) for name in columns]
    if len(parts) == 1:
        return parts[0]
    kinds, codes = np.unique(np.column_stack([part.codes for part in parts]), axis=0, return_inverse=True)
    names = tuple(_JOINT.join(part.names[i] for part, i in zip(parts, kind, strict=True)) for kind in kinds)
    return Levels(np.where((kinds[codes] < 0).any(1), -1, codes), names)


class GroupEffects(Record, tag="group_effects"):
    """The posterior of the effects, as in ``EffectDraws``, with its sparse ``link`` as three arrays.

    Each grouping has ``labels`` for its groups, and as many effects in each as its ``dimensions`` say.
    Below, ``codes`` has each row's groups, with -1 for none, and ``columns`` the values that the effects
    multiply: (rows, effects), or one row for all.
    """

    labels: tuple[tuple[str, ...], ...]
    dimensions: tuple[int, ...]
    mean: Array
    slope: Array
    residuals: Array
    root: Array
    link_values: Array
    link_rows: Array
    link_columns: Array

    @classmethod
    def of(cls, labels: tuple[tuple[str, ...], ...], dimensions: tuple[int, ...], found: EffectDraws) -> Self:
        link = found.link.tocoo()
        return cls(
            labels, dimensions, found.mean, found.slope, found.residuals, found.root, link.data, *link.coords
        )

    def validate(self) -> None:
        size, normal = self._spans[-1].stop, self.root.shape[0] * self.root.shape[-1]
        rooted_groups = len(self.labels[0]) if normal else 0
        require(has_shape(self.mean, size) and has_shape(self.slope, size, self.slope.shape[-1]), "groups")
        require(has_shape(self.root, self.dimensions[0], self.dimensions[0], rooted_groups), "groups")
        require(
            len(self.residuals) and has_shape(self.residuals, len(self.residuals), size - normal), "groups"
        )
        require(np.isfinite(self._to_residuals.data).all(), "groups")

    @cached_property
    def _spans(self) -> list[slice]:
        return spans(len(labels) * size for labels, size in zip(self.labels, self.dimensions, strict=True))

    @cached_property
    def _to_residuals(self) -> csr_array:
        """How each effect moves with the residuals."""
        size, count = len(self.mean), self.residuals.shape[1]
        own = np.arange(count)
        link = sparse(self.link_values, self.link_rows, self.link_columns, (size, count))
        return link + sparse(np.ones(1), size - count + own, own, (size, count))

    @cached_property
    def _residual_rows(self) -> Array:
        return np.ascontiguousarray(self.residuals.T)

    def codes(self, groupings: list[tuple[str, ...]], data: Data) -> Array:
        """Each row's group, (rows, groupings), given each grouping's columns; -1 if it is new or missing."""
        table = read_columns(Source(data), {name: "level" for columns in groupings for name in columns})
        found = (group_levels(table, columns) for columns in groupings)
        return np.column_stack(
            [f.recode(match(f, known), known).codes for f, known in zip(found, self.labels, strict=True)]
        )

    def thinned(self, posterior: Posterior) -> Self:
        """To go with ``posterior.thinned``."""
        return replace(self, residuals=posterior.thin(self.residuals, np.zeros(self.residuals.shape[1])))

    def at_mean(self) -> Self:
        return replace(self, residuals=np.zeros((1, self.residuals.shape[1])))

    def _loadings(self, codes: Array, columns: Array) -> csr_array:
        """The matrix that sums the flattened effects on each row."""
        each = zip(self._spans, self.labels, strict=True)
        starts = np.concatenate([np.arange(span.start, span.stop, len(labels)) for span, labels in each])
        groups = codes.repeat(self.dimensions, axis=1)
        rows = np.arange(len(codes))[:, None]
        return sparse(columns * (groups >= 0), rows, starts + groups.clip(0), (len(codes), len(self.mean)))

    def means(self, codes: Array, columns: Array) -> Array:
        """Of the sum of each row's effects."""
        return self._loadings(codes, columns) @ self.mean

    def draws(self, posterior: Posterior, codes: Array, columns: Array) -> Array:
        """Of that sum: (rows, draws)."""
        loadings, count = self._loadings(codes, columns), len(posterior.draws)
        slope = loadings @ self.slope
        found = slope @ posterior.draws.T + (loadings @ self.mean - slope @ posterior.mean)[:, None]
        if self.residuals.size:
            residuals = loadings @ self._to_residuals @ self._residual_rows
            found += np.tile(residuals, ceil(count / len(self.residuals)))[:, :count]
        if self.root.size:
            first, size = codes[:, 0], len(self.root)
            sds = np.einsum("ri,ijr->rj", columns[:, :size] * (first >= 0)[:, None], self.root[..., first])
            found += sds @ np.array([np.roll(posterior.normal_scores, k) for k in range(size)])
        return found

    def _moments(self, posterior: Posterior, grouping: int, mix: Array) -> tuple[Array, Array]:
        """The mean and the variance of ``mix @ effects`` in each group of one grouping: (mixes, groups)."""
        count, start = len(self.labels[grouping]), sum(self.dimensions[:grouping])
        means, variances = np.empty((2, len(mix), count))
        for row, mean, variance in zip(mix, means, variances, strict=True):
            columns = np.pad(row, (start, sum(self.dimensions) - start - len(row)))[None]
            for groups in chunks(count, _GROUPS_AT_ONCE):
                codes = np.full((groups.stop - groups.start, len(self.labels)), -1)
                codes[:, grouping] = np.arange(groups.start, groups.stop)
                mean[groups], variance[groups] = (
                    self.means(codes, columns),
                    self.draws(posterior, codes, columns).var(1),
                )
        return means, variances

    def spreads(self) -> Array:
        """The variance of each grouping's own effects, summed over its columns. Few groups show it well."""
        deviations, found = self._to_residuals @ self._residual_rows[:, :_SPREAD_DRAWS], []
        for span, size in zip(self._spans, self.dimensions, strict=True):
            effects = (self.mean[span, None] + deviations[span]).reshape(size, -1, deviations.shape[1])
            found.append(effects.var(1).mean(1).sum())
        found[0] += (self.root**2).sum() / len(self.labels[0])
        return np.array(found)

    def table(self, titles: list[list[str]], to_user: list[Array], posterior: Posterior) -> pd.DataFrame:
        """Each grouping's effects have these ``titles``, and are turned into the user's units."""
        means, variances = zip(*(self._moments(posterior, *each) for each in enumerate(to_user)), strict=True)
        keys = [
            (title, label.replace(_JOINT, ":"))
            for own, labels in zip(titles, self.labels, strict=True)
            for title in own
            for label in labels
        ]
        return pd.DataFrame(
            {"mean": np.concatenate(means, axis=None), "sd": np.concatenate(variances, axis=None) ** 0.5},
            pd.MultiIndex.from_tuples(keys, names=["grouping", "group"]),
        )
