"""The statistics of ``Fit.check`` for dispersion, proportional odds and the prior's influence."""

import numpy as np
from scipy.special import chdtrc, expit, fdtrc, logit, ndtri

from semireg.families.links import LOGIT
from semireg.inference import newton
from semireg.inference.canonical import solve_canonical
from semireg.inference.dispersion import dispersion
from semireg.inference.evidence import PRUNED
from semireg.inference.laplace import approximate
from semireg.inference.merging import likelihood_of
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results.joint_tests import Test
from semireg.util.arrays import Array, summing

_TOLERANCE = 1e-6
_VAGUE = 1e-12  # the share of the precision that stands for a flat prior, so that it can be inverted
_FEWEST_A_SLOPE = 3  # rows on a split's smaller side; with fewer, its own slopes cannot be estimated


def counts_dispersion(state: FitState, training: TrainingRows) -> Test | None:
    found = dispersion(approximate(training.cross_fitting.regression, state.details.samples_scales))
    return None if found is None else Test(*found)


def proportional_odds(state: FitState, training: TrainingRows) -> Test | None:
    """Brant's (1990) test that the splits of the scale, each fitted alone, have the same slopes.

    A smooth or a network enters by its fitted effect.
    """
    model, fitting = state.model, training.cross_fitting
    design, response = fitting.regression.design, fitting.regression.response
    effects = [design[:, span] @ fitting.mode[span] for span in model.spans[1:]]
    columns = np.column_stack([design[:, model.layout.linear][:, ~model.linear.constant_weights], *effects])
    columns = columns[:, columns.std(0) > _TOLERANCE]
    x, weights = np.column_stack([np.ones(len(design)), columns / columns.std(0)]), response.weights
    above = response.value > np.arange(len(model.family.class_names) - 1)[:, None]
    above = above[np.minimum(above @ weights, ~above @ weights) >= _FEWEST_A_SLOPE * x.shape[1]]
    if len(above) < 2 or not columns.size:
        return None
    slopes, risks = [], []
    for y in above:
        offset = fitting.regression.offset + logit(response.average(y))
        start = np.zeros((1, x.shape[1]))
        found = solve_canonical(LOGIT, x, offset, weights[None], (weights * y @ x)[None], start, _TOLERANCE)
        slopes.append(found.coefficients[0])
        risks.append(expit(offset + x @ slopes[-1]))
    # How much each row's residual moves each split's slopes
    pulls = [x @ np.linalg.pinv((x.T * weights * p * (1 - p)) @ x, hermitian=True)[:, 1:] for p in risks]
    # These fits have no random intercept, so the rows that share one are taken as a cluster.
    groups = fitting.groups if state.details.clusters else fitting.regression.group
    is_robust = groups is not None or training.table.sampled
    if is_robust:
        units = np.hstack(
            [u * (weights * (y - p))[:, None] for u, y, p in zip(pulls, above, risks, strict=True)]
        )
        if groups is not None:
            units = summing(groups, groups.max() + 1) @ units
        covariance = units.T @ units
    else:
        each = list(zip(pulls, risks, strict=True))
        covariance = np.block(
            [[(u.T * weights * (np.minimum(p, q) - p * q)) @ v for v, q in each] for u, p in each]
        )
    steps = np.kron(np.diff(np.eye(len(above)), axis=0), np.eye(columns.shape[1]))
    differences = steps @ np.array(slopes)[:, 1:].ravel()
    solved, _, df, _ = np.linalg.lstsq(steps @ covariance @ steps.T, differences, rcond=1e-12)
    statistic = float(differences @ solved)
    if not is_robust:
        return Test(statistic, float(df), float(chdtrc(df, statistic)))
    # Hotelling's distribution. Each split's fit has used up some of the units, which shrinks the sandwich.
    left = len(units) - x.shape[1] - df + 1
    if left < 1:
        return None
    return Test(statistic, float(df), float(fdtrc(df, left, statistic * left / (df * len(units)))))


def prior_influence(state: FitState, training: TrainingRows) -> float:
    """The most, in its SDs, that a coefficient's 95% limit would move if the linear terms' prior were flat.

    Both fits are normal approximations, and the flat one is a Newton step from the other. The coefficients
    are those of the centred columns, since an intercept far from the data would move with any slope.
    """
    fitting, linear = training.cross_fitting, state.model.layout.linear
    free = slice(fitting.regression.layout.logs.start)  # scales stay as they are
    likelihood, precision = (
        likelihood_of(fitting.regression).expand(fitting.mode),
        fitting.precision[free, free],
    )
    flat = precision.copy()
    flat[linear, linear] = likelihood.information[linear, linear] + _VAGUE * precision[linear, linear]
    with_prior, without = (newton.inverse(matrix)[linear, linear] for matrix in (precision, flat))
    sds, flat_sds = np.sqrt(with_prior.diagonal()), np.sqrt(without.diagonal())
    moves = np.abs(without @ likelihood.gradient[linear]) + ndtri(0.975) * np.abs(flat_sds - sds)
    return float((moves / sds)[~_pruned_weights(state)[linear]].max(initial=0))


def _pruned_weights(state: FitState) -> Array:
    blocks, gamma = state.details.blocks, state.details.gamma
    is_pruned = [block.learnt and own < PRUNED for block, own in zip(blocks, gamma, strict=True)]
    return np.repeat(is_pruned, [block.size for block in blocks])
