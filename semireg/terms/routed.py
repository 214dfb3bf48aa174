"""Terms in a model with several linear predictors.

A term knows nothing of them. It learns as if one predictor were the whole model, with the others held at the
fit so far, and ``Routed`` then says which predictor it adds to.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from semireg.data.table import Table
from semireg.families import Family
from semireg.formula.expression import Expression
from semireg.inference.laplace import approximate
from semireg.inference.methods.base import Run
from semireg.inference.regression import Regression
from semireg.terms.base import Columns, Description, FitContext, Learner, Learnt, Relevance, Stage, Term
from semireg.util.arrays import Array
from semireg.util.notices import Notice
from semireg.util.records import has_shape, require
from semireg.vision.networks.sharing import Features


class Routed(Term, tag="term.routed"):
    """``term`` in each predictor whose loading is not zero, with weights of its own in each.

    The ``loadings`` multiply its offset. ``where`` names the predictor, if it is in only one.
    """

    term: Term
    loadings: Array
    where: str

    @classmethod
    def of(cls, term: Term, loadings: Array, family: Family) -> Routed:
        own = np.flatnonzero(loadings).tolist()
        blocks = tuple(replace(block, predictor=k) for k in own for block in term.blocks)
        where = family.predictors[own[0]] if len(own) == 1 and term.blocks else ""
        return cls(term.label, blocks, term, loadings, where)

    def validate(self) -> None:
        require(has_shape(self.loadings, len(self.loadings)) and self.predictors, "terms")
        expected = [(k, block.size) for k in self.predictors for block in self.term.blocks]
        require([(block.predictor, block.size) for block in self.blocks] == expected, "blocks")

    @property
    def predictors(self) -> list[int]:
        return np.flatnonzero(self.loadings).tolist()

    @property
    def bare(self) -> Term:
        return self.term

    def columns(self, table: Table) -> Columns:
        return self.routed(self.term.columns(table))

    def moving(self, table: Table, names: Collection[str]) -> Columns:
        return self.routed(self.term.moving(table, names))

    def basis(self, names: Collection[str]) -> Array:
        return np.kron(np.eye(len(self.predictors)), self.term.basis(names))

    def routed(self, own: Columns) -> Columns:
        copies = len(self.predictors)
        return replace(
            own,
            values=np.concatenate([own.values] * copies, axis=1),
            offset=self.loadings[:, None] * own.offset,
            members=None if own.members is None else np.tile(own.members, copies),
        )

    def _each(self, by_block: Array) -> list[Array]:
        return np.split(by_block, len(self.predictors))

    def describe(self, gamma: Array) -> list[Description]:
        where = self.where or ("each part" if self.blocks else "")
        rows = self.term.describe(self._each(gamma)[0])
        return [row._replace(kind=f"in {where}: {row.kind}") if where else row for row in rows]

    def relevance(self, gamma: Array, sds: Array) -> dict[str, Relevance]:
        each = [self.term.relevance(*own) for own in zip(self._each(gamma), self._each(sds), strict=True)]
        return {name: Relevance.joined([found[name] for found in each]) for name in each[0]}

    def has_pruned(self, column: str, gamma: Array) -> bool:
        return all(self.term.has_pruned(column, own) for own in self._each(gamma))

    def on_device(self, device: str) -> Self:
        return replace(self, term=self.term.on_device(device))

    def image_digests(self, table: Table) -> Array | None:
        return self.term.image_digests(table)

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.term.expressions

    @property
    def image_columns(self) -> tuple[str, ...]:
        return self.term.image_columns

    @property
    def converged(self) -> bool:
        return self.term.converged

    @property
    def notices(self) -> tuple[Notice, ...]:
        return self.term.notices


def add_routed(
    context: FitContext, learnt: Learnt, loadings: Array, regression: Regression | None = None
) -> FitContext:
    term = Routed.of(learnt.term, loadings, context.regression.family)
    return context.add(term, term.routed(learnt.columns), regression)


@dataclass(frozen=True)
class RoutedLearner(Learner):
    """``learner``, for the formula that the ``parts`` marked with a 1 share."""

    learner: Learner
    parts: Array

    @property
    def stage(self) -> Stage:  # type: ignore[override]
        return self.learner.stage

    def learn(self, context: FitContext) -> FitContext:
        family, learner = context.regression.family, self.learner
        if self.stage is Stage.OFFSET:  # it is stated on the scale of the parts
            alone = replace(
                context, regression=replace(context.regression, offset=np.zeros(context.table.size))
            )
            loadings = np.linalg.solve(family.to_parts, self.parts)
            return add_routed(context, learner.learn(alone).learnt[-1], loadings)
        if learner.serves_all_predictors and self.parts.all():
            return add_routed(context, learner.learn(context).learnt[-1], self.parts)
        before, mode = context, approximate(context.regression, bayesian=True).mode
        for k in np.flatnonzero(self.parts):
            learnt = learner.learn(_one_predictor(before, int(k), mode)).learnt[-1]
            context = add_routed(context, learnt, np.eye(len(self.parts))[k])
        return context

    def load(self, progress: bool) -> Learner:
        return replace(self, learner=self.learner.load(progress))

    def shared_features(self, run: Run) -> tuple[Features, ...]:
        return self.learner.shared_features(run)

    @property
    def products(self) -> list[tuple[Expression, ...]]:
        return self.learner.products

    @property
    def image_digests(self) -> Array | None:
        return self.learner.image_digests

    @property
    def image_links(self) -> Array | None:
        return self.learner.image_links

    @property
    def memorises(self) -> bool:
        return self.learner.memorises


def _one_predictor(context: FitContext, k: int, mode: Array) -> FitContext:
    whole = context.regression
    learnt = tuple(
        Learnt(term.term, Columns(own.values[:, : term.term.width], np.asarray(own.offset)[k]))
        for term, own in context.learnt
        if isinstance(term, Routed) and k in term.predictors
    )
    inputs = tuple(
        names for names, is_own in zip(context.linear_inputs, whole.membership[k], strict=False) if is_own
    )
    return replace(context, regression=whole.one_predictor(k, mode), learnt=learnt, linear_inputs=inputs)
