"""Name the coefficients and levels that separate the outcome."""

from itertools import compress

import numpy as np

from semireg.data.table import Table
from semireg.errors import SemiregError, listing
from semireg.inference.laplace import Laplace
from semireg.inference.methods.base import DefaultPrior, Method
from semireg.inference.separation import runaway_direction
from semireg.terms.linear import Linear
from semireg.util.arrays import Array, spans
from semireg.util.notices import Notice

# In the direction of separation, as shares of the largest: a coefficient that is named, and a row that moves.
_NAMED, _MOVING = 0.05, 1e-3


def check_separation(
    laplace: Laplace, each: list[Linear], table: Table, method: Method
) -> tuple[Notice, ...]:
    """``each`` has the linear terms of each predictor."""
    direction, regression = runaway_direction(laplace), laplace.regression
    if direction is None:
        return ()
    places = spans(linear.width for linear in each)
    sizes = [
        np.abs(own.to_user @ direction[span]) * own.spread for own, span in zip(each, places, strict=True)
    ]
    least, family, names = _NAMED * np.concatenate(sizes).max(), regression.family, []
    for linear, span, size, part in zip(each, places, sizes, family.predictors, strict=True):
        moves = np.abs(regression.design[:, span] @ direction[span])
        own = _names(linear, size >= least, moves > _MOVING * moves.max(), table)
        names += [f"{name} (for {part})" if family.multi_predictor else name for name in own]
    found = (
        f"separation: {listing(names)} predicts the outcome perfectly in some rows, so the data set no limit"
    )
    if method.default_prior is DefaultPrior.FLAT:
        raise SemiregError(
            f"{found} on its size and maximum likelihood has no estimate. Merge levels, or use method='tmvi'."
        )
    return (Notice("separation", f"{found} on its size. The prior sets that limit."),)


def _names(linear: Linear, is_named: Array, is_separated: Array, table: Table) -> list[str]:
    """Those of the columns marked. ``is_separated`` marks the rows that are predicted perfectly.

    A reference level that separates has no column, and drives off those of all the other levels instead.
    """
    names = []
    for product, span in zip(linear.products, spans(own.width for own in linear.products), strict=True):
        own = is_named[span]
        if own.any() and len(product.factors) == 1 and (factor := product.factors[0]).reference is not None:
            codes = factor.codes(factor.expression.evaluate(table), table.index)
            whole = np.bincount(codes, ~is_separated, len(factor.levels)) == 0
            if whole[factor.reference] and not whole.all():
                names.append(f"the reference level {factor.levels[factor.reference]!r} of {product.label}")
                own = np.delete(whole, factor.reference)
        names += compress(linear.names[span], own)
    return names
