"""A model: terms and a family. It holds no rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from semireg.data.schema import Variable, read_columns
from semireg.data.source import Source
from semireg.data.table import Table
from semireg.families import Family
from semireg.formula.expression import Expression
from semireg.inference.posterior import Posterior
from semireg.model.profile import TableProfile
from semireg.terms.base import Columns, Term
from semireg.terms.intercepts import Grouping
from semireg.terms.linear import Linear
from semireg.util.arrays import Array
from semireg.util.records import Record


@dataclass(frozen=True)
class Design:
    """All terms on some rows: the link scale is ``offset + values @ weights``.

    ``disagreement`` is the SD among ensemble members, and ``novelty`` the highest score of any image.
    """

    values: Array
    offset: Array
    disagreement: Array
    novelty: Array

    def __getitem__(self, rows: Any) -> Design:
        return Design(self.values[rows], self.offset[rows], self.disagreement[rows], self.novelty[rows])


class Model(Record, tag="model"):
    """``inputs`` names the data columns behind each of ``terms``.

    The posterior's parameters are the linear weights, each term's weights, the logs of the family's
    parameters and, if there are ``groupings``, the log SD of the first.
    """

    formula: str
    outcome: Expression
    family: Family
    variables: tuple[Variable, ...]
    linear: Linear
    terms: tuple[Term, ...]
    inputs: tuple[tuple[str, ...], ...]
    groupings: tuple[Grouping, ...]
    profile: TableProfile

    @cached_property
    def spans(self) -> list[slice]:
        """Each of ``terms``' place among the weights."""
        sizes = [sum(block.size for block in term.blocks) for term in self.terms]
        ends = np.cumsum([len(self.linear.names), *sizes]).tolist()
        return [slice(*ends[i : i + 2]) for i in range(len(sizes))]

    @property
    def width(self) -> int:
        return self.spans[-1].stop if self.terms else len(self.linear.names)

    @cached_property
    def coefficients(self) -> dict[str, int]:
        """The linear coefficients that users see, with their places. An ordinal intercept is a cutpoint."""
        hidden = self.family.name == "ordinal"
        return {
            name: j for j, name in enumerate(self.linear.names) if not (hidden and self.linear.constant[j])
        }

    def design(self, table: Table, posterior: Posterior) -> Design:
        return self.join(self.linear.values(table), [term.columns(table) for term in self.terms], posterior)

    def join(self, linear: Array, parts: list[Columns], posterior: Posterior) -> Design:
        offset, variance, novelty = np.zeros((3, len(linear)))
        for part, span in zip(parts, self.spans, strict=True):
            offset += part.offset
            variance += disagreement(part, posterior.mean[span]) ** 2
            novelty = novelty if part.novelty is None else np.maximum(novelty, part.novelty)
        values = np.hstack([linear, *(part.values for part in parts)]) if parts else linear
        return Design(values, offset, np.sqrt(variance), novelty)

    def aux(self, parameters: Array) -> Array:
        """The family's part of (draws, parameters), as (auxiliary, draws)."""
        return parameters[:, self.width : parameters.shape[1] - bool(self.groupings)].T

    def group_sds(self, parameters: Array, block_sds: Array) -> Array:
        """Each random intercept's SD, (groupings, draws). All but the first are the last blocks'."""
        crossed = block_sds[:, block_sds.shape[1] - len(self.groupings[1:]) :].T
        first = np.exp(parameters[:, -1:].T)[: len(self.groupings)]
        return np.vstack([first, np.broadcast_to(crossed, (len(crossed), len(parameters)))])

    def read_outcome(self, data: Any) -> Array:
        """The outcome in ``data`` as the family codes it, with NaN where it is missing."""
        table = read_columns(Source(data), self.outcome.outcome_roles)
        known, y = table.complete(), np.full(table.size, np.nan)
        if known.any():
            y[known] = self.family.encode(outcome_table(self.outcome, table.take(known)), self.outcome.label)
        return y


def disagreement(part: Columns, weights: Array) -> Array:
    """The SD of a term's effect among its ensemble's members."""
    if part.members is None or len(part.members) < 2:
        return np.zeros(len(part.values))
    return (part.member_offsets + part.members @ weights).std(0, ddof=1)


def outcome_table(outcome: Expression, table: Table) -> Table:
    return Table({outcome.label: outcome.evaluate(table)}, table.index)
