"""The observed mean as a smooth function of the predicted one."""

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import ndtri

from semireg.errors import SemiregError
from semireg.evaluation.held_out import HeldOut
from semireg.evaluation.metrics import link_scale, moments, solve, tied_ranks
from semireg.results.coefficients import limits
from semireg.util.arrays import Array


def calibration_curve(rows: HeldOut, groups: Array | None, alpha: float) -> tuple[Array, Array, Array, Array]:
    """Predictions across the central 99% of the rows, the observed mean at each, and its pointwise band.

    The curve is a natural spline on the link scale. It has as many knots, up to five, as the events support.
    """
    y, link, scores = rows.y, rows.family.link, ndtri(limits(alpha))
    eta, distinct = link_scale(rows.mean[:, 0], link), tied_ranks(rows.mean[:, 0]).max() + 1
    events = min(y.sum(), (1 - y).sum()) if link == "logit" else np.count_nonzero(y)
    for count in range(min(3 + int(events >= 60) + int(events >= 300), distinct), 1, -1):
        knots = np.quantile(eta, np.linspace(0.05, 0.95, count))
        if np.diff(knots).min() <= 1e-6 * np.ptp(eta):
            if count > 2:
                continue
            knots = np.array([eta.min(), eta.max()])
        x, precision = _basis(knots, eta), 1e-8 * (1 + np.abs(eta).max())
        change, settled = solve(
            x, eta, np.ones((1, len(y))), (y @ x)[None], link, np.zeros((1, count)), precision
        )
        fitted, variance = moments(eta + x @ change[0], link)
        information = (x.T * variance) @ x
        if settled and np.linalg.eigvalsh(information)[0] > 1e-6:
            break
    else:
        raise SemiregError(
            "these rows give no calibration curve: the predictions are all equal, or they separate the "
            "outcomes perfectly, or there are no events. Use more rows."
        )
    covariance = np.linalg.inv(information)
    if groups is not None or link != "logit":
        parts = x * (y - fitted)[:, None]
        if groups is not None:
            parts = np.column_stack([np.bincount(groups, column) for column in parts.T])
        if len(parts) <= count:
            raise SemiregError(f"a calibration band needs more than {count} groups. Leave groups= out.")
        covariance = covariance @ parts.T @ parts @ covariance * len(parts) / (len(parts) - 1)
    grid = np.linspace(np.quantile(eta, 0.005), np.quantile(eta, 0.995), 200)
    at = _basis(knots, grid)
    centre, se = grid + at @ change[0], np.sqrt(((at @ covariance) * at).sum(1))
    lower, upper = (moments(centre + score * se, link)[0] for score in scores)
    return moments(grid, link)[0], moments(centre, link)[0], lower, upper


def _basis(knots: Array, x: Array) -> Array:
    spline, inside = CubicSpline(knots, np.eye(len(knots)), bc_type="natural"), x.clip(knots[0], knots[-1])
    return spline(inside) + spline(inside, 1) * (x - inside)[:, None]
