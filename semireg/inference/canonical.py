"""Many small regressions with a canonical link, solved at once, as a bootstrap of calibration needs."""

from typing import NamedTuple

import numpy as np

from semireg.families.links import CanonicalLink
from semireg.util.arrays import Array

_MOST_STEPS = 100
_LONGEST_STEP = 2.0  # on a curved link's scale; far from the answer, full steps overshoot


class Solutions(NamedTuple):
    coefficients: Array  # (regressions, columns)
    converged: bool


def solve_canonical(
    link: CanonicalLink,
    x: Array,
    offset: Array,
    weights: Array,
    totals: Array,
    start: Array,
    tolerance: float,
) -> Solutions:
    """Newton's method on the score equations ``totals = (weights * mean) @ x``.

    Shapes: ``x`` is (rows, columns), ``weights`` (regressions, rows), ``totals`` (regressions, columns) and
    ``start`` (1, columns).
    """
    size, found, active = x.shape[1], start.repeat(len(weights), 0), np.arange(len(weights))
    squares = (x[:, :, None] * x[:, None]).reshape(len(x), -1)
    longest = np.full((len(weights), 1), np.inf if link.is_linear else _LONGEST_STEP)
    last = np.zeros_like(found)
    for _ in range(_MOST_STEPS):
        mean = link.inverse(offset + found[active] @ x.T)
        information = ((weights[active] * link.variance(mean)) @ squares).reshape(-1, size, size)
        information += np.eye(size) * (1e-12 * information[:, :1, :1] + 1e-100)
        score = totals[active] - (weights[active] * mean) @ x
        step = np.linalg.solve(information, score[..., None])[..., 0]
        turned_back = (step * last[active]).sum(1, keepdims=True) < 0
        longest[active] /= np.where(turned_back, 2, 1)
        length = np.abs(step).max(1, keepdims=True)
        last[active] = step * np.minimum(1, longest[active] / length.clip(1e-300))
        found[active] += last[active]
        if not len(active := active[length[:, 0] > tolerance]):
            break
    return Solutions(found, not len(active))
