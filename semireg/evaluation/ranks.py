"""The order of scores."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from semireg.evaluation.metric import Metric
from semireg.util.arrays import Array

_MATERIAL = 0.01  # below this loss to broken ties, a concordance stays that of the predictions themselves
_TIED = 1e-13  # the relative difference that rounding makes between identical patients


def tied_ranks(score: Array) -> Array:
    """Codes in rising order. Identical patients can differ by rounding, and must still tie."""
    order = np.argsort(score)
    ordered, codes = score[order], np.zeros(len(score), np.intp)
    codes[order[1:]] = np.cumsum(np.diff(ordered) > _TIED * np.abs(ordered[1:]))
    return codes


def with_ties_restored(
    concordance: Callable[[Array], Metric], score: Array, patterns: Array | None
) -> Metric:
    """The concordance, in which rows with the same predictors tie even if different folds predicted them.

    A fold with more events leaves a fit with lower risks, so folds break such ties against the outcome.
    """
    metric = concordance(score)
    if patterns is None:
        return metric
    pattern = np.unique(patterns, return_inverse=True)[1]
    broken = pattern * len(pattern) + tied_ranks(score)
    lost = concordance(pattern).estimate - concordance(broken).estimate
    if not abs(lost) > _MATERIAL:
        return metric
    return replace(metric, estimate=metric.estimate + lost, of=lambda totals: metric.of(totals) + lost)


def outranked(
    keys: Array, ranks: Array, weights: Array, above: Array, own_ranks: Array
) -> tuple[Array, Array]:
    """For each query: the weight of the items whose key is ``above`` its own, and the part of that with a
    lower rank than its own, ties counting half. Keys and ranks are small whole numbers.

    The ranks below any rank are a few blocks, one for each of its binary digits, so this takes n log n steps.
    """
    span = max(keys.max(initial=0), above.max(initial=0)) + 2

    def within(blocks: Array, wanted: Array) -> Array:
        order = np.argsort(places := blocks * span + keys + 1)
        running, ordered = np.append(0, weights[order].cumsum()), places[order]
        start, stop = (
            np.searchsorted(ordered, wanted * span + key, "right") for key in (above + 1, span - 1)
        )
        return running[stop] - running[start]

    lower = within(ranks, own_ranks) / 2
    for digit in range(int(own_ranks.max(initial=0)).bit_length()):
        block = own_ranks >> digit
        lower += (block & 1) * within(ranks >> digit, block - 1)
    return within(0 * ranks, 0 * own_ranks), lower
