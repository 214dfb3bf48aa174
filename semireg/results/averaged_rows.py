"""``by=``: several rows of one lesion or patient as one, by their mean on the link scale."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
lazy from scipy import sparse

from semireg.data.schema import read_columns
from semireg.data.source import Data, Source
from semireg.data.table import Levels, Table
from semireg.errors import SemiregError
from semireg.model.model import Design
from semireg.model.state import FitState
from semireg.results import novelty
from semireg.terms.group_effects import group_levels
from semireg.util.arrays import Array


@dataclass(frozen=True)
class Units:
    """The rows' ``levels`` of the column ``by``. Every level has a row, and every row a level."""

    by: str
    levels: Levels

    @property
    def first(self) -> Array:
        """The place of each unit's first row."""
        return np.unique(self.levels.codes, return_index=True)[1]

    def shared(self, values: Array, what: str) -> Array:
        """Each unit's value of something that its rows must agree on."""
        codes, own = self.levels.codes, values[self.first]
        differs = (values != own[codes]).reshape(len(codes), -1).any(1)
        if differs.any():
            name = self.levels.names[codes[differs.argmax()]]
            raise SemiregError(
                f"the rows with {self.by} = {name!r} differ in their {what}, so by= cannot join them."
            )
        return own

    def averaged(self, design: Design) -> Design:
        """A unit's rows are taken to lack the same things, so their gaps do not average out."""
        codes, sizes = self.levels.codes, self.levels.counts()
        shares = sparse.csr_array((1 / sizes[codes], (codes, np.arange(len(codes)))))

        def mean(array: Array) -> Array:
            """Over the last axis."""
            return (shares @ array.reshape(-1, len(codes)).T).T.reshape(*array.shape[:-1], -1)

        if design.strata is not None:
            self.shared(design.strata, "strata")
        members = tuple(map(mean, design.members))
        of_gaps = (design.disagreement**2 - sum(own.var(0, ddof=1) for own in design.members)).clip(0)
        return replace(
            design[self.first],
            values=shares @ design.values,
            offset=mean(design.offset),
            disagreement=np.sqrt(mean(np.sqrt(of_gaps)) ** 2 + sum(own.var(0, ddof=1) for own in members)),
            members=members,
            random=None if design.random is None else shares @ design.random,
            unknown=None if design.unknown is None else mean(design.unknown),
        )


def read_levels(data: Data, column: object, argument: str) -> Levels:
    """The column that ``argument`` names, as groups."""
    if not isinstance(column, str):
        raise SemiregError(f"{argument} must be the name of a column, not {type(column).__name__}.")
    return group_levels(read_columns(Source(data), {column: "group"}), (column,))


def labels_of(data: Data, column: str, levels: Levels) -> pd.Index:
    """Each level as the caller's own column has it."""
    codes, first = np.unique(levels.codes, return_index=True)
    return pd.Index(Source(data).frame([column])[column].iloc[first[codes >= 0]].tolist(), name=column)


def unit_design(
    state: FitState, data: Data, by: str, table: Table, codes: Array | None
) -> tuple[pd.Index, Array, Design, Array | None]:
    """Every unit's label; which of them have a complete row; and those units' design and group ``codes``."""
    levels = read_levels(data, by, "by").in_use()
    used = table.complete() & (levels.codes >= 0)
    if not used.any():
        raise SemiregError(f"no row has every predictor and a value of {by!r}.")
    table, units = table.take(used), Units(by, levels[used].in_use())
    design = state.model.design(table, state.posterior)
    novelty.warn_if_unfamiliar(state, table, novelty.scores(state, table, design))
    codes = None if codes is None else units.shared(codes[used], "groups")
    return labels_of(data, by, levels), levels[used].counts() > 0, units.averaged(design), codes
