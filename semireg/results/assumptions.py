"""The statistics of ``Fit.check`` for dispersion, proportional odds and the prior's influence."""

import numpy as np
from scipy.special import chdtrc, expit, fdtrc, logit

from semireg.families.links import LOGIT
from semireg.inference.canonical import solve_canonical
from semireg.inference.dispersion import dispersion
from semireg.inference.laplace import approximate
from semireg.inference.merging import likelihood_of
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results import coefficients
from semireg.util.arrays import summing

type Test = tuple[float, float, float]  # the statistic, its degrees of freedom and its p-value

_TOLERANCE = 1e-6
_FEWEST_A_SLOPE = 3  # rows on a split's smaller side; with fewer, its own slopes cannot be estimated


def counts_dispersion(state: FitState, training: TrainingRows) -> Test | None:
    return dispersion(approximate(training.cross_fitting.regression, state.details.samples_scales))


def proportional_odds(state: FitState, training: TrainingRows) -> Test | None:
    """Brant's (1990) test that the splits of the scale, each fitted alone, have the same slopes.

    A smooth or a network enters by its fitted effect.
    """
    model, fitting = state.model, training.cross_fitting
    design, response = fitting.regression.design, fitting.regression.response
    effects = [design[:, span] @ fitting.mode[span] for span in model.spans[1:]]
    columns = np.column_stack([design[:, model.layout.linear][:, ~model.linear.constant], *effects])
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
    # What each row's residual does to each split's slopes
    pulls = [x @ np.linalg.pinv((x.T * weights * p * (1 - p)) @ x, hermitian=True)[:, 1:] for p in risks]
    is_robust = bool(state.details.clusters or training.table.sampled)
    if is_robust:
        units = np.hstack(
            [u * (weights * (y - p))[:, None] for u, y, p in zip(pulls, above, risks, strict=True)]
        )
        if (groups := fitting.groups) is not None:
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
        return statistic, float(df), float(chdtrc(df, statistic))
    rest = max(len(units) - df, 1)  # Hotelling's
    return statistic, float(df), float(fdtrc(df, rest, statistic * rest / (df * len(units))))


def prior_influence(state: FitState, training: TrainingRows) -> float:
    """How far, in its SDs, the most affected coefficient would move if the linear terms' prior were flat.

    That is to first order, and at the mode, where the prior's pull balances the likelihood's.
    """
    fitting, linear = training.cross_fitting, state.model.layout.linear
    pull = likelihood_of(fitting.regression).evaluate(fitting.mode[None])[1][0, linear]
    covariance = np.linalg.inv(fitting.precision)[linear, linear]
    rows = coefficients.rows(state)[~coefficients.pruned(state)]
    sds = np.sqrt(np.einsum("ij,ij->i", rows @ covariance, rows))
    return float((np.abs(rows @ covariance @ pull) / sds).max(initial=0))
