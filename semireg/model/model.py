"""A model: terms and a family. It holds no rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from semireg.data.conditionals import as_numbers, as_values
from semireg.data.imputer import COMPLETIONS, Imputer
from semireg.data.schema import Variable, empty_table, read_columns, read_new
from semireg.data.source import Data, Source
from semireg.data.table import Levels, Table
from semireg.data.weights import Weighting
from semireg.families import Family
from semireg.families.base import STRATA
from semireg.families.response import Response
from semireg.families.survival import TimeToEvent
from semireg.formula.categories import refuse_overlooked_levels
from semireg.formula.expression import Expression
from semireg.inference.layout import Layout
from semireg.inference.multilevel.effect_draws import FEW_GROUPS
from semireg.inference.posterior import Posterior
from semireg.inference.regression import MAX_COLUMNS, link_scale, membership
from semireg.inference.sampling import normal_draws
from semireg.model.allowance import Allowance
from semireg.model.group_average import GroupAverage
from semireg.model.profile import TableProfile
from semireg.model.random_part import RandomPart
from semireg.terms.base import Columns, Term
from semireg.terms.linear import Linear
from semireg.terms.random_effects import RandomEffects
from semireg.terms.routed import Routed
from semireg.terms.strata import Strata
from semireg.util.arrays import Array, Rows, chunks, spans
from semireg.util.records import Record, require

_POINTS = 64  # over which the random effects of several predictors are averaged
_INCOMPLETE_ROWS = 256  # completed at a time


@dataclass(frozen=True)
class Design:
    """All terms on some rows: the link scale is ``offset + values @ weights``.

    ``disagreement`` is the SD among ensemble members, and ``novelty`` the highest score of any image.
    ``members`` has, for each ensemble, each member's part of the link scale: (members, rows). With several
    linear predictors, those and the offset have an axis for them before the rows. An incomplete row has the
    mean of its completions, and ``unknown`` says how far each moves its link scale: (completions, rows).
    ``random`` has the columns of the random effects, if there are slopes among them.
    """

    values: Array
    offset: Array
    disagreement: Array
    novelty: Array
    members: tuple[Array, ...] = ()
    strata: Array | None = None
    unknown: Array | None = None
    random: Array | None = None

    def __getitem__(self, rows: Rows) -> Design:
        return Design(
            self.values[rows],
            self.offset[..., rows],
            self.disagreement[..., rows],
            self.novelty[rows],
            tuple(effects[..., rows] for effects in self.members),
            None if self.strata is None else self.strata[rows],
            None if self.unknown is None else self.unknown[..., rows],
            None if self.random is None else self.random[rows],
        )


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
    weighting: Weighting | None = None
    imputer: Imputer | None = None
    expands: bool = False  # see ``results.expansion``; a model that was saved without it predicts as it did

    def validate(self) -> None:
        kinds = {variable.name: variable.kind for variable in self.variables}
        require(len(kinds) == len(self.variables), "columns")
        require(all(kinds.get(name) == "number" for name in self.profile.names), "columns")
        require(self.terms and isinstance(self.terms[0].bare, Linear), "terms")
        require(self.membership.any(0).all() and (self.membership.sum(1) > 0).all(), "terms")
        predictors = len(self.membership) if self.family.multi_predictor else None
        for term in self.terms:
            is_bare = isinstance(term, Strata | RandomEffects)
            require(
                is_bare or (len(term.loadings) if isinstance(term, Routed) else None) == predictors, "terms"
            )
        require(all(set(g.predictors) <= set(range(len(self.membership))) for g in self.groupings), "groups")
        if isinstance(self.family, TimeToEvent):
            require(self.family.n_strata == (len(self.strata.seen) if self.strata else 1), "strata")
        require(self.linear.intercept_absorbed_by == self.family.intercept_absorbed_by, "terms")
        require(self.layout.n_weights <= MAX_COLUMNS, "weights")
        require(not self.allowance or len(self.allowance.removed) == self.layout.n_weights, "allowances")
        if average := self.group_average:
            require(
                (len(average.ratios), len(average.centre)) == (len(self.groupings), self.layout.size),
                "groups",
            )
        if self.imputer:
            require(all(kinds.get(r.name) in ("number", "level") for r in self.imputer.regressors), "columns")
            require(
                all(v.fill is None or v.name in self.imputer.conditionals for v in self.variables), "columns"
            )
            readings = sum(term.bare.width or 1 for term in self.terms if term.image_columns)
            require(self.imputer.readings == readings, "imputations")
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
        """That of the main formula."""
        term = self.terms[0].bare
        assert isinstance(term, Linear)
        return term

    @property
    def strata(self) -> Strata | None:
        return next((term for term in self.terms if isinstance(term, Strata)), None)

    @cached_property
    def membership(self) -> Array:
        """Marks each predictor's weights."""
        return membership(self.family, [block for term in self.terms for block in term.blocks])

    def link(self, values: Array, weights: Array, span: slice = slice(None)) -> Array:
        """``values @ weights`` for the columns in ``span``; with several predictors, for each of them."""
        return link_scale(self.family, self.membership[:, span], values, weights)

    def zero_offset(self, rows: int) -> Array:
        return np.zeros((len(self.membership), rows) if self.family.multi_predictor else rows)

    def at(self, times: object, which: str = "risk", name: str = "times") -> Model:
        """See ``Family.at``."""
        return replace(self, family=self.family.at(times, which, name))

    @property
    def modelled(self) -> str:
        """The outcome, with its event, as tables and figures name it."""
        return self.family.describe(self.outcome.label)

    @cached_property
    def groupings(self) -> tuple[RandomEffects, ...]:
        return tuple(term for term in self.terms if isinstance(term, RandomEffects))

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
        linear = sum(term.width for term in self.terms if isinstance(term.bare, Linear))
        covariances = tuple(grouping.covariance for grouping in self.groupings)
        return Layout(linear, self.spans[-1].stop, self.family.n_aux, covariances, self.family.normal_aux)

    def placed_terms(self) -> Iterator[tuple[Term, slice]]:
        """Each term with its place among the weights."""
        return zip(self.terms, self.spans, strict=True)

    def design(self, table: Table, posterior: Posterior) -> Design:
        return self.over_gaps([term.columns(table) for term in self.terms], table, posterior)

    def over_gaps(self, parts: list[Columns], table: Table, posterior: Posterior) -> Design:
        """As ``join``, with each incomplete row averaged over its completions."""
        design = replace(self.join(parts, posterior), random=self.random_part.read(table))
        if self.imputer is None or not table.gaps:
            return design
        values, offset, variance = design.values.copy(), design.offset.copy(), design.disagreement**2
        unknown, incomplete = np.zeros((COMPLETIONS, *offset.shape)), np.flatnonzero(table.has_gap())
        readings, weights = image_readings(self.terms, parts), posterior.mean[self.layout.weights]
        for rows in (incomplete[part] for part in chunks(len(incomplete), _INCOMPLETE_ROWS)):
            completed, each = (
                self.imputer.completions(table.take(rows), readings[rows]),
                rows.repeat(COMPLETIONS),
            )
            moves, drift = np.zeros((len(each), len(weights))), self.zero_offset(len(each))
            for term, old, span in zip(self.terms, parts, self.spans, strict=True):
                if term.inputs & table.gaps.keys():
                    new = term.columns(completed)
                    moves[:, span] = new.values - old.values[each]
                    drift += new.offset - np.broadcast_to(old.offset, offset.shape)[..., each]
            if design.random is not None and (random := self.random_part.read(completed)) is not None:
                design.random[rows] = random.reshape(len(rows), COMPLETIONS, -1).mean(1)
            if self.allowance:
                drift += self.link(moves, self.allowance.unread_weights)
            by_row = (*offset.shape[:-1], len(rows), COMPLETIONS)
            shifts = (drift + self.link(moves, weights)).reshape(by_row)
            mean_moves = moves.reshape(len(rows), COMPLETIONS, -1).mean(1)
            values[rows] += mean_moves
            offset[..., rows] += drift.reshape(by_row).mean(-1)
            unknown[..., rows] = np.moveaxis(shifts - shifts.mean(-1, keepdims=True), -1, 0)
            # The weights of what is lacking are uncertain too.
            moves -= mean_moves.repeat(COMPLETIONS, 0)
            doubts = np.array([posterior.sd(moves * own) ** 2 for own in self.membership]).reshape(by_row)
            variance[..., rows] += shifts.var(-1) + doubts.mean(-1)
        return replace(design, values=values, offset=offset, disagreement=np.sqrt(variance), unknown=unknown)

    def completed(self, table: Table) -> Table:
        """With one draw in each gap, which serves for an average over many rows."""
        if self.imputer is None or not table.gaps:
            return table
        incomplete, columns = np.flatnonzero(table.has_gap()), dict(table.columns)
        drawn = {name: as_numbers(columns[name]) for name in table.gaps}
        images = [term for term in self.terms if term.image_columns]
        for rows in (incomplete[part] for part in chunks(len(incomplete), _INCOMPLETE_ROWS)):
            own, places = table.take(rows), np.arange(len(rows))
            readings = np.hstack([np.empty((len(rows), 0)), *(_reading(t, t.columns(own)) for t in images)])
            found = self.imputer.completions(own, readings).take(places * COMPLETIONS + places % COMPLETIONS)
            for name, values in drawn.items():
                values[rows] = as_numbers(found.columns[name])
        columns |= {name: as_values(values, columns[name]) for name, values in drawn.items()}
        return replace(table, columns=columns, gaps={})

    def join(self, parts: list[Columns], posterior: Posterior) -> Design:
        """The design, given each term's columns."""
        rows, members = len(parts[0].values), []
        offset, variance, novelty = self.zero_offset(rows), self.zero_offset(rows), np.zeros(rows)
        for part, span in zip(parts, self.spans, strict=True):
            offset += part.offset
            if part.members is not None and len(part.members) > 1:
                members.append(
                    part.member_offsets
                    + np.moveaxis(self.link(part.members, posterior.mean[span], span), -2, 0)
                )
                variance += members[-1].var(0, ddof=1)
            if part.novelty is not None:
                novelty = np.maximum(novelty, part.novelty)
        values = np.hstack([part.values for part in parts]) if len(parts) > 1 else parts[0].values
        if self.allowance:
            offset += self.link(values, self.allowance.unread_weights)
        strata = next((part.strata for part in parts if part.strata is not None), None)
        return Design(values, offset, np.sqrt(variance), novelty, tuple(members), strata)

    def aux(self, parameters: Array) -> Array:
        """The family's part of (draws, parameters), as (auxiliary, draws)."""
        return parameters[:, self.layout.aux].T

    @cached_property
    def random_part(self) -> RandomPart:
        return RandomPart(self.groupings, self.layout, len(self.membership))

    def mean(
        self,
        eta: Array,
        parameters: Array,
        random: Array | None,
        new: Array | None = None,
        strata: Array | None = None,
    ) -> Array:
        """``family.mean`` under each draw, averaged over the ``new`` groupings, or over all."""
        new = np.ones(len(self.groupings), bool) if new is None else new
        family, aux = self.family.for_strata(strata), self.aux(parameters)
        if not new.any() or family.link.is_linear:
            return family.mean(eta, aux)
        if average := self.group_average:
            eta, variances = (
                eta + new @ average.shifts,
                average.variances(self.random_part, parameters, random),
            )
        else:
            variances = self.random_part.variances(parameters, random)
        spreads = np.sqrt(variances[new].sum(0))
        if not family.multi_predictor:
            return family.mean(eta, aux, spreads[0])
        points = normal_draws(_POINTS, len(spreads), 0)[..., None, None]
        return sum(family.conditional_mean(eta + z * spreads, aux) for z in points) / np.array(_POINTS)

    def predicts_at_centre(self, new: Array | bool = True) -> bool:
        """Whether a mean over draws would be ruled by their tails, so that the posterior's centre is used."""
        few = np.array([grouping.count < FEW_GROUPS for grouping in self.groupings], bool)
        average = self.group_average
        return average is not None and bool(np.any((few | (not average.normal)) & new))

    def read_outcome(self, data: Data) -> tuple[Array, Response | None]:
        """Which rows of ``data`` have an outcome, and those outcomes as the family codes them.

        They are weighted if ``data`` has the fit's column of weights.
        """
        source = Source(data)
        weighting = self.weighting if self.weighting and self.weighting.column in source.names else None
        table = read_columns(
            source, ({weighting.column: "value"} if weighting else {}) | self.outcome.outcome_roles
        )
        known = table.complete()
        if not known.any():
            return known, None
        table = weighting.applied_to(table.take(known)) if weighting else table.take(known)
        observed = outcome_table(self.outcome, table, self._strata_of(data, known))
        return known, self.family.encode(observed, self.outcome.label).times(table.weights)

    def _strata_of(self, data: Data, rows: Array) -> Levels | None:
        """A row that lacks its stratum gets the first. It is never scored, since it has no prediction."""
        if self.strata is None:
            return None
        table = read_new(tuple(v for v in self.variables if v.name in self.strata.inputs), data).take(rows)
        codes, complete = np.zeros(table.size, np.intp), table.complete()
        levels = self.strata.levels(table.take(complete))
        codes[complete] = levels.codes
        return replace(levels, codes=codes)


def image_readings(terms: Sequence[Term], parts: Sequence[Columns]) -> Array:
    """What the images say of each row, as columns that help to impute its gaps."""
    found = [_reading(term, own) for term, own in zip(terms, parts, strict=True) if term.image_columns]
    return np.hstack([np.empty((len(parts[0].values), 0)), *found])


def _reading(term: Term, own: Columns) -> Array:
    return own.values[:, : term.bare.width] if term.width else np.reshape(own.offset, (-1, 1))


def outcome_table(outcome: Expression, table: Table, strata: Levels | None = None) -> Table:
    refuse_overlooked_levels(outcome.tree, table)  # new data may spell the outcome otherwise
    return replace(
        table, columns=outcome.outcome_columns(table) | ({} if strata is None else {STRATA: strata})
    )
