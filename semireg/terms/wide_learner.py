"""Learn linear terms that have too many columns for each to get a weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.families import Family
from semireg.formula.expression import Expression
from semireg.inference.methods.base import DefaultPrior
from semireg.inference.regression import MAX_COLUMNS, Regression
from semireg.inference.screening import Candidates, screen
from semireg.inference.uninformed import informed
from semireg.terms.base import FitContext
from semireg.terms.linear import Linear, Product
from semireg.terms.linear_learner import LinearLearner, is_too_wide, standardise, survey
from semireg.terms.linear_prior import SLOPE_SD, Normal, stated_priors
from semireg.terms.wide import WideLinear
from semireg.util.arrays import Array

# Unseen weights, over all linear predictors; the least is for each. Covariances among the pooled coefficients
# have an error of about one over the root of their number, as a share of the product of the SDs.
_MOST_UNSEEN, _FEWEST_UNSEEN = 1024, 128
_ROOM = MAX_COLUMNS - 200  # for the linear terms, which leaves some for smooths and networks
_NULL = 1e-10  # a singular value, as a share of the largest


class _Pool(NamedTuple):
    """As in ``WideLinear``: ``prior_sds``, the pooled rows of ``scaling``, and ``prior_means``."""

    sds: Array
    scaling: Array
    means: Array


@dataclass(frozen=True)
class WideLearner(LinearLearner):
    """``term`` and ``design`` hold only the constant, until ``narrowed`` has seen the prior.

    ``whole`` has all the terms but no weights, and ``raw`` its columns. A constant one has a range of 0.
    """

    whole: Linear
    raw: Array
    ranges: Array

    @classmethod
    def of(cls, products: tuple[Product, ...], raw: Array, family: Family, table: Table) -> Self:
        means, low, high, unvarying = survey(raw, table)
        spread, none = np.sqrt(table.average((raw - means) ** 2)), np.empty((len(means), 0))
        whole = Linear(
            LinearLearner.name, (), products, means, none, means, spread, family.intercept_absorbed_by
        )
        if not whole.constant.any():
            raise SemiregError(f"{_counts(whole, table)}. So many need an intercept: leave out 0 or -1.")
        whole = replace(whole, shift=means * ~whole.constant)
        term, design = _subset(whole, raw, whole.constant, family, table)
        return cls(term, design, whole, raw, (high - low) * ~unvarying)

    @property
    def products(self) -> list[tuple[Expression, ...]]:
        return self.whole.estimated

    def narrowed(
        self,
        context: FitContext,
        prior: object,
        predictors: Sequence[int],
        regression_of: Callable[[LinearLearner], Regression],
    ) -> LinearLearner:
        whole, table, default = self.whole, context.table, context.method.default_prior
        if table.size < len(self.raw):  # it learns again from a fold
            fold = self.of(whole.products, whole.raw(table), context.regression.family, table)
            return fold.narrowed(context, prior, predictors, regression_of)
        if default is DefaultPrior.FLAT:
            raise _unanswerable(whole, table, "maximum likelihood cannot estimate them")
        stated = stated_priors(prior, whole)
        sizes = np.array([len(columns) for columns in whole.columns_by_term.values()])
        counts = np.add.reduceat([int(name in stated) for name in whole.names], np.cumsum(sizes) - sizes)
        is_pooled = np.repeat(counts == sizes, sizes) & ~whole.constant
        is_open = np.repeat(counts == 0, sizes) & ~whole.constant & (default is DefaultPrior.ARD)
        is_kept = ~is_pooled & ~is_open
        if is_too_wide(int(is_kept.sum()), table):
            raise _unanswerable(whole, table, "the default prior is too weak to estimate them")
        pool = self._pool(is_pooled, stated, int(is_kept.sum()), len(predictors), table)
        if not is_open.any():
            return self._assembled(is_kept, pool, (), context)

        base = informed(regression_of(self._assembled(is_kept, pool, (), context)))
        is_candidate = is_open[np.cumsum(sizes) - sizes]
        labels = np.array(list(whole.columns_by_term), object)[is_candidate]
        scale = SLOPE_SD * base.effect_scale
        candidates = Candidates(self._standardised(is_open), sizes[is_candidate], predictors, scale)
        chosen, scores = screen(base, candidates)
        is_kept[is_open] = np.isin(candidates.owner, chosen)
        order = np.argsort(-scores, kind="stable")
        return self._assembled(is_kept, pool, tuple(labels[order[~np.isin(order, chosen)]]), context)

    def _standardised(self, columns: Array) -> Array:
        """Scaled to SD 1, or to a range of 1 if they only tell categories apart."""
        whole, is_categorical = self.whole, [owner.is_categorical for owner in self.whole.owners]
        units = np.where(self.ranges > 0, np.where(is_categorical, self.ranges, whole.spread), np.inf)
        return (self.raw[:, columns] - whole.shift[columns]) / units[columns]

    def _pool(
        self, is_pooled: Array, stated: dict[str, Normal], kept: int, copies: int, table: Table
    ) -> _Pool:
        """``copies`` linear predictors each have the ``kept`` weights and these."""
        normals = [stated[name] for name in compress(self.whole.names, is_pooled)]
        sds, count = np.zeros(len(is_pooled)), len(normals)
        sds[is_pooled] = own = np.array([normal.sd for normal in normals], float)
        room = _ROOM // copies - kept
        if min(count, table.size + 1 + _FEWEST_UNSEEN) > room:
            raise SemiregError(
                f"{_counts(self.whole, table)}. Under a stated prior, the limit is {room:,} coefficients or "
                f"{room - 1 - _FEWEST_UNSEEN:,} rows. Drop terms, or use method='evidence_ard' "
                "without prior=."
            )
        # The span holds the columns' means and the prior's, so that the unseen weights depend on nothing.
        centres = np.array([normal.mean for normal in normals], float) / own
        rows = np.vstack([self.raw[:, is_pooled] - self.whole.shift[is_pooled], self.whole.shift[is_pooled]])
        rows = np.vstack([rows * own, centres])
        _, sizes, axes = np.linalg.svd(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300), False)
        seen = axes[sizes > _NULL * sizes.max(initial=0)].T
        unseen = min(count - seen.shape[1], room - seen.shape[1], max(_MOST_UNSEEN // copies, _FEWEST_UNSEEN))
        others = np.random.default_rng(0).standard_normal((count, unseen))
        others = np.linalg.qr(others - seen @ (seen.T @ others)).Q
        return _Pool(sds, np.hstack([seen, others]) * own[:, None], centres @ seen)

    def _assembled(
        self, is_kept: Array, pool: _Pool, dropped: tuple[str, ...], context: FitContext
    ) -> LinearLearner:
        whole, is_pooled = self.whole, pool.sds > 0
        kept, design = _subset(whole, self.raw, is_kept, context.regression.family, context.table)
        scaling = np.zeros((len(is_kept), len(kept.names) + pool.scaling.shape[1]))
        scaling[is_kept, : len(kept.names)], scaling[is_pooled, len(kept.names) :] = (
            kept.scaling,
            pool.scaling,
        )
        term = WideLinear(
            whole.label,
            (),
            whole.products,
            whole.shift,
            scaling,
            whole.means,
            whole.spread,
            whole.intercept_absorbed_by,
            kept,
            pool.sds,
            pool.means,
            dropped,
        )
        values = np.zeros((len(design), scaling.shape[1]))
        values[:, : term.seen.start] = design
        values[:, term.seen] = (self.raw[:, is_pooled] - whole.shift[is_pooled]) @ scaling[
            is_pooled, term.seen
        ]
        return LinearLearner(term, values)


def _subset(whole: Linear, raw: Array, columns: Array, family: Family, table: Table) -> tuple[Linear, Array]:
    """The terms of these columns by themselves, and their internal columns."""
    products, design = (
        tuple(dict.fromkeys(compress(whole.owners, columns))),
        np.asfortranarray(raw[:, columns]),
    )
    return standardise(products, list(compress(whole.names, columns)), design, family, table), design


def _counts(whole: Linear, table: Table) -> str:
    count = len(whole.names)
    if count > MAX_COLUMNS and count < table.size:
        return f"the formula has {count:,} coefficients, above the limit of {MAX_COLUMNS:,} columns"
    return f"the formula has {count:,} coefficients, but only {table.size:,} rows are used"


def _unanswerable(whole: Linear, table: Table, why: str) -> SemiregError:
    return SemiregError(
        f"{_counts(whole, table)}, so {why}. Drop terms; or pass method='evidence_ard' if few of them "
        "matter, or a prior such as prior=semireg.Normal(0, 0.1) if many matter a little."
    )
