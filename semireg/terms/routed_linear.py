"""The linear terms of a model with several linear predictors, and their joint prior."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from semireg.formula.expression import Expression
from semireg.inference.methods.base import DefaultPrior
from semireg.inference.sampling import matrix_power
from semireg.terms.base import Columns, FitContext, Learner, Stage
from semireg.terms.coding import check_width
from semireg.terms.linear_learner import LinearLearner
from semireg.terms.linear_prior import linear_columns, linear_prior
from semireg.terms.routed import Routed
from semireg.util.arrays import Array


@dataclass(frozen=True)
class RoutedLinearLearner(Learner):
    """``learner`` for the ``parts`` marked with a 1. ``prior=`` is for the first, the main formula."""

    stage = Stage.LINEAR

    learner: LinearLearner
    parts: Array

    @property
    def products(self) -> list[tuple[Expression, ...]]:
        return self.learner.products

    def learn(self, context: FitContext) -> FitContext:
        prior, own = None if context.regression.width else context.prior, np.flatnonzero(self.parts).tolist()
        learner = self.learner.narrowed(
            context, prior, own, lambda one: self._added(one, context, prior).regression
        )
        return self._added(learner, context, prior)

    def _added(self, learner: LinearLearner, context: FitContext, prior: object) -> FitContext:
        base, linear, default = context.regression, learner.term, context.method.default_prior
        family, own = base.family, np.flatnonzero(self.parts)
        width = base.width + len(own) * learner.design.shape[1]
        check_width("the linear terms of all parts", context.table.size, width)
        levels = family.null_intercepts(base.response, base.offset)[own]
        each = [linear_prior(linear, prior, default, 1.0, level, level) for level in levels]
        term = Routed.of(linear.with_blocks(each[0].blocks), self.parts, family)

        # A stated prior is of each part's coefficient. The default one may treat the predictors as related.
        columns, count = linear_columns([linear], prior), len(own)
        related = columns.default & ~columns.constant & (default is DefaultPrior.WEAK)
        correlation = np.eye(count) + family.prior_correlation * (1 - np.eye(count))
        mix = np.kron(family.to_parts[np.ix_(own, own)], np.diag(~columns.default))
        mix += np.kron(matrix_power(correlation, -0.5), np.diag(related))
        mix += np.kron(np.eye(count), np.diag(columns.default & ~related))

        routed = term.routed(Columns(learner.design))
        regression = replace(
            base.extend(routed.values, 0.0, term.blocks),
            prior_map=block_diag(base.prior_map, mix @ block_diag(*(one.map for one in each))),
            prior_mean=np.concatenate([base.prior_mean, *(one.mean for one in each)]),
            start=np.concatenate([base.start, *(one.start for one in each)]),
        )
        inputs = context.linear_inputs + count * linear.inputs_by_weight
        return replace(context, linear_inputs=inputs).add(term, routed, regression)
