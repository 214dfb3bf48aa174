"""The flow from which a variational fit starts.

The logs of SDs are the most skewed coordinates, and a search takes most of its steps to learn their shape.
So they get it beforehand, at little cost.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from semireg.inference.flow import ROUGH, Flow, fit_flow
from semireg.inference.target import Coordinates, Target
from semireg.util.arrays import Array


def starting_flow(target: Target, fixed: Array, degree: int, diagonal: bool, has_many_rows: bool) -> Flow:
    """``fixed`` are the search's draws. With ``diagonal``, so is the flow's linear map."""
    space, start = target.space, Flow.identity(target.space.size, degree)
    # On few rows the SDs alone are a poor guide, and a search from there magnifies the data's last digits.
    if len(space.log_sd) and has_many_rows:
        start = _with_scales_fitted(space, fixed, degree)
    if not target.regression.groupings:
        return start
    if not diagonal:
        start = replace(start, linear_map=start.linear_map @ _towards_covariances(target))
    return start.shaped(target.values, covariance_axes(target))


def covariance_axes(target: Target) -> Array:
    """The coordinates of the random effects' SDs and correlations."""
    return np.arange(target.layout.size)[target.layout.covariance] - len(target.space.owner)


def _with_scales_fitted(space: Coordinates, fixed: Array, degree: int) -> Flow:
    """With the shape of the blocks' learnt SDs, which needs no rows."""
    first = len(space.origin)
    scales = fit_flow(space.scales_density, fixed[:, first:], degree, True, ROUGH)[0]
    return Flow(
        np.append(np.zeros(first), scales.shift),
        block_diag(np.eye(first), scales.linear_map),
        np.vstack([np.zeros((first, degree + 1)), scales.phi]),
    )


def _towards_covariances(target: Target) -> Array:
    """A rotation after which those axes alone move the covariances, and the other parameters follow.

    For a Gaussian outcome it is each SD over the residuals' that they alone move, as in ``Bend``.
    """
    layout, axes, moves = target.layout, covariance_axes(target), target.space.free_map.copy()
    if target.regression.family.least_squares:
        moves[layout.log_sds] -= moves[layout.aux]
    directions = np.eye(moves.shape[1])
    directions[:, axes] = moves[layout.covariance].T
    order = np.append(axes, np.setdiff1d(np.arange(len(directions)), axes))
    orthogonal, triangle = np.linalg.qr(directions[:, order])
    rotation = np.eye(target.space.size)
    rotation[: len(order), order] = orthogonal * np.sign(triangle.diagonal())
    return rotation
