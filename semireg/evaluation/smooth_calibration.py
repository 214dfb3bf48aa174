"""The observed mean as a smooth function of the predicted one."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
lazy from scipy.interpolate import CubicSpline

from semireg.errors import SemiregError
from semireg.evaluation.held_out import HeldOut
from semireg.evaluation.ranks import tied_ranks
from semireg.inference.canonical import solve_canonical
from semireg.results.coefficients import limits
from semireg.util.arrays import Array

_EVENTS_FOR_FOUR_KNOTS, _EVENTS_FOR_FIVE_KNOTS = 60, 300
_OUTER_KNOT, _TAIL = 0.05, 0.005  # shares of the predictions beyond each outer knot, and not drawn
_POINTS = 200
_COINCIDENT = 1e-6  # knots nearer than this share of the range are one
_TOLERANCE, _SINGULAR = 1e-8, 1e-6  # of the coefficients; the least information in any direction


class NoCurve(SemiregError):
    """The rows do not determine a curve."""


class CalibrationCurve(NamedTuple):
    predicted: Array
    observed: Array
    lower: Array
    upper: Array


def calibration_curve(rows: HeldOut, groups: Array | None, alpha: float) -> CalibrationCurve:
    """Predictions across the central 99% of the rows, the observed mean at each, and its pointwise band.

    The curve is a natural spline on the link scale. It has as many knots, up to five, as the events support.
    """
    weights = rows.response.weights / rows.response.weights.mean()
    y, link, scores = rows.y, rows.family.calibration_link, ndtri(limits(alpha))
    assert link is not None
    eta, distinct = link.forward(rows.expected), tied_ranks(rows.expected).max() + 1
    events = min(y.sum(), (1 - y).sum()) if rows.family.predicts_risk else np.count_nonzero(y)
    most = 3 + int(events >= _EVENTS_FOR_FOUR_KNOTS) + int(events >= _EVENTS_FOR_FIVE_KNOTS)
    for count in range(min(most, distinct), 1, -1):
        knots = np.quantile(eta, np.linspace(_OUTER_KNOT, 1 - _OUTER_KNOT, count))
        if np.diff(knots).min() <= _COINCIDENT * np.ptp(eta):
            if count > 2:
                continue
            knots = np.array([eta.min(), eta.max()])
        x, tolerance = _basis(knots, eta), _TOLERANCE * (1 + np.abs(eta).max())
        change, settled = solve_canonical(
            link, x, eta, weights[None], (weights * y @ x)[None], np.zeros((1, count)), tolerance
        )
        fitted = link.inverse(eta + x @ change[0])
        information = (x.T * weights * link.variance(fitted)) @ x
        if settled and np.linalg.eigvalsh(information)[0] > _SINGULAR:
            break
    else:
        raise NoCurve(
            "these rows give no calibration curve: the predictions are all equal, or they separate the "
            "outcomes perfectly, or there are no events. Use more rows."
        )
    covariance = np.linalg.inv(information)
    if groups is not None or not rows.family.predicts_risk:
        parts = x * (weights * (y - fitted))[:, None]
        if groups is not None:
            codes = np.unique(groups, return_inverse=True)[1]
            parts = np.column_stack([np.bincount(codes, column) for column in parts.T])
        if len(parts) <= count:
            raise SemiregError(f"a calibration band needs more than {count} groups. Leave groups= out.")
        covariance = covariance @ parts.T @ parts @ covariance * len(parts) / (len(parts) - 1)
    grid = np.linspace(np.quantile(eta, _TAIL), np.quantile(eta, 1 - _TAIL), _POINTS)
    at = _basis(knots, grid)
    centre, se = grid + at @ change[0], np.sqrt(((at @ covariance) * at).sum(1))
    lower, upper = (link.inverse(centre + score * se) for score in scores)
    return CalibrationCurve(link.inverse(grid), link.inverse(centre), lower, upper)


def _basis(knots: Array, x: Array) -> Array:
    spline, inside = CubicSpline(knots, np.eye(len(knots)), bc_type="natural"), x.clip(knots[0], knots[-1])
    return spline(inside) + spline(inside, 1) * (x - inside)[:, None]
