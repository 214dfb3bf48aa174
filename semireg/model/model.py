"""A model: terms and a family. It holds no rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from semireg.data.schema import Variable, empty_table, read_columns
from semireg.data.source import Data, Source
from semireg.data.table import Table
from semireg.families import Family
from semireg.families.response import Response
from semireg.formula.categories import refuse_overlooked_levels
from semireg.formula.expression import Expression
from semireg.inference.layout import Layout
from semireg.inference.posterior import Posterior
from semireg.inference.regression import MAX_COLUMNS
from semireg.model.allowance import Allowance
from semireg.model.group_average import FEW_GROUPS, GroupAverage
from semireg.model.profile import TableProfile
from semireg.terms.base import Columns, Term
from semireg.terms.intercepts import RandomIntercept
from semireg.terms.linear import Linear
from semireg.util.arrays import Array, Rows, spans
from semireg.util.records import Record, require


@dataclass(frozen=True)
class Design:
    """All terms on some rows: the link scale is ``offset + values @ weights``.

    ``disagreement`` is the SD among ensemble members, and ``novelty`` the highest score of any image.
    ``members`` has, for each ensemble, each member's part of the link scale: (members, rows).
    """

    values: Array
    offset: Array
    disagreement: Array
    novelty: Array
    members: tuple[Array, ...] = ()

    def __getitem__(self, rows: Rows) -> Design:
        arrays = self.values[rows], self.offset[rows], self.disagreement[rows], self.novelty[rows]
        return Design(*arrays, tuple(effects[:, rows] for effects in self.members))


class Model(Record, tag="model"):
    """The first of ``terms`` is the linear one. ``layout`` orders the posterior's parameters."""

    formula: str
    outcome: Expression
    family: Family
    variables: tuple[Variable, ...]
    terms: tuple[Term, ...]
    profile: TableProfile
    allowance: Allowance | None = None
    group_average: GroupAverage | None = None
    variance_share: float | None = None  # see ``model.moderation``

    def validate(self) -> None:
        kinds = {variable.name: variable.kind for variable in self.variables}
        require(len(kinds) == len(self.variables), "columns")
        require(all(kinds.get(name) == "number" for name in self.profile.names), "columns")
        require(self.terms and isinstance(self.terms[0], Linear), "terms")
        require(self.linear.intercept_absorbed_by == self.family.intercept_absorbed_by, "terms")
        require(self.layout.n_weights <= MAX_COLUMNS, "weights")
        require(not self.allowance or len(self.allowance.removed) == self.layout.n_weights, "allowances")
        require(not self.group_average or len(self.group_average.sds) == len(self.groupings), "groups")
        for term in self.terms:
            require(all(kinds.get(name) == "image" for name in term.image_columns), "columns")
            tabular = [name for expression in term.expressions for name in expression.columns]
            require(all(kinds.get(name) in ("number", "level") for name in tabular), "columns")
        # Running a term on no rows tries its arrays' shapes. The caller's functions are not called.
        for term in self.terms[1:]:
            if not any(expression.user_functions for expression in term.expressions):
                require(term.columns(empty_table(self.variables)).values.shape == (0, term.width), "terms")

    @property
    def linear(self) -> Linear:
        assert isinstance(self.terms[0], Linear)
        return self.terms[0]

    @property
    def modelled(self) -> str:
        """The outcome, with its event, as tables and figures name it."""
        return self.family.describe(self.outcome.label)

    @cached_property
    def groupings(self) -> tuple[RandomIntercept, ...]:
        return tuple(term for term in self.terms if isinstance(term, RandomIntercept))

    @cached_property
    def spans(self) -> list[slice]:
        """Each term's place among the weights."""
        return spans(term.width for term in self.terms)

    @cached_property
    def block_spans(self) -> list[slice]:
        """Each term's place among the blocks."""
        return spans(len(term.blocks) for term in self.terms)

    @cached_property
    def layout(self) -> Layout:
        """Its group SD is that of the first grouping."""
        return Layout(self.linear.width, self.spans[-1].stop, self.family.n_aux, bool(self.groupings))

    def placed_terms(self) -> Iterator[tuple[Term, slice]]:
        """Each term with its place among the weights."""
        return zip(self.terms, self.spans, strict=True)

    def design(self, table: Table, posterior: Posterior) -> Design:
        return self.join([term.columns(table) for term in self.terms], posterior)

    def join(self, parts: list[Columns], posterior: Posterior) -> Design:
        """The design, given each term's columns."""
        offset, variance, novelty = np.zeros((3, len(parts[0].values)))
        members = []
        for part, span in zip(parts, self.spans, strict=True):
            offset += part.offset
            if part.members is not None and len(part.members) > 1:
                members.append(part.member_offsets + part.members @ posterior.mean[span])
                variance += members[-1].var(0, ddof=1)
            if part.novelty is not None:
                novelty = np.maximum(novelty, part.novelty)
        values = np.hstack([part.values for part in parts]) if len(parts) > 1 else parts[0].values
        if self.allowance:
            offset += self.allowance.unread_effect(values)
        return Design(values, offset, np.sqrt(variance), novelty, tuple(members))

    def aux(self, parameters: Array) -> Array:
        """The family's part of (draws, parameters), as (auxiliary, draws)."""
        return parameters[:, self.layout.aux].T

    def group_sds(self, parameters: Array, block_sds: Array) -> Array:
        """Each random intercept's SD, (groupings, draws). All but the first are the last blocks'."""
        crossed = block_sds[:, block_sds.shape[1] - len(self.groupings[1:]) :].T
        first = np.exp(parameters[:, self.layout.group_sd].T)
        return np.vstack([first, np.broadcast_to(crossed, (len(crossed), len(parameters)))])

    def mean(self, eta: Array, parameters: Array, block_sds: Array, new: Array | None = None) -> Array:
        """``family.mean`` under each draw, averaged over the ``new`` groupings, or over all."""
        new = np.ones(len(self.groupings), bool) if new is None else new
        if not new.any():
            return self.family.mean(eta, self.aux(parameters))
        sds, average = self.group_sds(parameters, block_sds), self.group_average
        if average:
            eta = eta + new @ average.shifts
        variances = average.variances(sds) if average else sds**2
        return self.family.mean(eta, self.aux(parameters), np.sqrt(new @ variances))

    def predicts_at_centre(self, new: Array | bool = True) -> bool:
        """Whether a mean over draws would be ruled by their tails, so that the posterior's centre is used."""
        few = np.array([grouping.count < FEW_GROUPS for grouping in self.groupings], bool)
        average = self.group_average
        return average is not None and bool(np.any((few | (not average.normal)) & new))

    def read_outcome(self, data: Data) -> tuple[Array, Response | None]:
        """Which rows of ``data`` have an outcome, and those outcomes as the family codes them."""
        table = read_columns(Source(data), self.outcome.outcome_roles)
        known = table.complete()
        if not known.any():
            return known, None
        return known, self.family.encode(outcome_table(self.outcome, table.take(known)), self.outcome.label)


def outcome_table(outcome: Expression, table: Table) -> Table:
    refuse_overlooked_levels(outcome.tree, table)  # new data may spell the outcome otherwise
    return Table({outcome.label: outcome.evaluate(table)}, table.index)
