"""Each part of a fit with several linear predictors, as a fit with one, which every result can report."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from semireg.data.table import Table
from semireg.errors import SemiregError, listing
from semireg.families.one_predictor import OnePredictor
from semireg.formula.expression import Expression
from semireg.model.state import FitState
from semireg.terms.base import Columns, Description, Term
from semireg.terms.linear import Linear
from semireg.terms.routed import Routed
from semireg.util.arrays import Array

_ROUNDING = 1e-9


class Part(NamedTuple):
    """``matrix`` turns the whole fit's weights into this part's."""

    state: FitState
    matrix: Array


class _Share(NamedTuple):
    """A term in a part: its weights as rows of that matrix, its blocks' gamma, and its offset's factor."""

    term: Term
    rows: Array
    gamma: Array
    factor: float


class _Sum(Term):
    """One term of the formula as several predictors have learnt it. ``factors`` multiply their offsets."""

    terms: tuple[Term, ...]
    factors: tuple[float, ...]

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.terms[0].expressions

    def columns(self, table: Table) -> Columns:
        each = [term.columns(table) for term in self.terms]
        offset = sum(factor * own.offset for factor, own in zip(self.factors, each, strict=True))
        return Columns(np.hstack([own.values for own in each]), offset)

    @property
    def has_test(self) -> bool:
        """A difference between two predictors' curves can be zero when their weights are not."""
        return len(self.terms) == 1 and self.terms[0].has_test

    def _with_gamma(self, gamma: Array) -> Iterator[tuple[Term, Array]]:
        return zip(
            self.terms, np.split(gamma, np.cumsum([len(t.blocks) for t in self.terms])[:-1]), strict=True
        )

    def describe(self, gamma: Array) -> list[Description]:
        return [row for term, own in self._with_gamma(gamma) for row in term.describe(own)]

    def has_pruned(self, column: str, gamma: Array) -> bool:
        return all(term.has_pruned(column, own) for term, own in self._with_gamma(gamma))


def parts(state: FitState) -> dict[Hashable, Part]:
    """By name. A fit with one predictor has none."""
    family = state.model.family
    return {name: _part(state, index) for index, name in enumerate(family.parts) if family.multi_predictor}


def one_part(state: FitState, name: Hashable | None) -> FitState:
    """The named part, or the first; a fit with one predictor is its own."""
    family = state.model.family
    names = family.parts if family.multi_predictor else []
    if name is not None and name not in names:
        raise SemiregError(
            f"this model has no part {name!r}. Its parts: {listing(map(repr, names)) or 'none'}."
        )
    return _part(state, 0 if name is None else names.index(name)).state if names else state


def _part(state: FitState, index: int) -> Part:
    model, by_label = state.model, dict[str, list[_Share]]()
    for share in _shares(state, state.model.family.to_parts[index]):
        by_label.setdefault(share.term.label, []).append(share)
    shares = [share for group in by_label.values() for share in group]
    matrix, terms = np.vstack([share.rows for share in shares]), tuple(map(_joined, by_label.values()))
    allowance = model.allowance if any(term.image_columns for term in terms) else None
    if allowance:
        allowance = replace(
            allowance, removed=matrix @ allowance.removed, without_image=matrix @ allowance.without_image
        )
    own = replace(model, family=OnePredictor(model.family, index), terms=terms, allowance=allowance)
    blocks = tuple(block for term in terms for block in term.blocks)
    details = replace(state.details, blocks=blocks, gamma=np.concatenate([share.gamma for share in shares]))
    return Part(FitState(own, state.posterior.mapped(matrix), details, None), matrix)


def _shares(state: FitState, mix: Array) -> Iterator[_Share]:
    """``mix`` is the part as a sum of the predictors."""
    model, identity = state.model, np.eye(state.model.layout.n_weights)
    for (term, span), blocks in zip(model.placed_terms(), model.block_spans, strict=True):
        rows, gamma = identity[span], state.details.gamma[blocks]
        if not isinstance(term, Routed):
            yield _Share(term, rows[:0], gamma, 1.0)
            continue
        own, factor = mix[term.predictors], float(mix @ term.loadings)
        if own.any() if term.width else abs(factor) > _ROUNDING:
            summed = np.tensordot(own, rows.reshape(len(own), term.term.width, len(identity)), 1)
            yield _Share(term.term, summed, np.array(np.split(gamma, len(own)))[own != 0].max(0), factor)


def _joined(shares: list[_Share]) -> Term:
    first = shares[0]
    has_no_offset = isinstance(first.term, Linear) or bool(first.term.image_columns)
    if not first.term.width or (len(shares) == 1 and (has_no_offset or first.factor == 1)):
        return first.term
    blocks = tuple(block for share in shares for block in share.term.blocks)
    return _Sum(first.term.label, blocks, tuple(s.term for s in shares), tuple(s.factor for s in shares))
