"""Each row's log predictive density."""

from itertools import product

import numpy as np
from scipy.special import logsumexp, ndtr

from semireg.families import Family
from semireg.families.links import TINY
from semireg.families.response import Response
from semireg.inference.posterior import FEW_DRAWS
from semireg.inference.quadrature import hermite
from semireg.inference.sampling import normal_draws
from semireg.model.model import Design
from semireg.model.state import FitState
from semireg.results.prediction import link_draws
from semireg.util.arrays import Array, chunks

_MOST_STEPS, _NEAR_PEAK = 200, 1e-4  # of Newton's method; the tolerance is a squared distance in SDs
_NODES_A_SCALE = 5
_ROWS_AT_ONCE = 128
_SMALLEST = float(np.finfo(float).tiny)


def log_density(
    state: FitState, design: Design, response: Response, mean: Array, codes: Array | None = None
) -> Array:
    """Averaged over the posterior (not under ``mle``) and over the random intercepts.

    The intercepts of the groups that ``codes`` know have their own posteriors.
    """
    model, posterior = state.model, state.posterior
    if model.family.class_names:
        probabilities = model.family.class_probabilities(mean)
        return np.log(probabilities[np.arange(len(response)), response.value.astype(int)].clip(TINY))
    if codes is not None and (known := (codes >= 0).any(1)).any():
        found = log_density(state, design, response, mean)
        found[known] = _in_known_groups(state, design[known], response[known], codes[known])
        return found
    if model.family.multi_predictor or model.family.normal_aux:  # too many dimensions for quadrature
        return _over_draws(state, design, response)
    at_estimate = posterior.is_frequentist
    parameters = posterior.mean[None] if at_estimate else posterior.draws
    centre = design.offset + design.values @ posterior.mean[model.layout.weights]
    variance = np.zeros(len(response)) if at_estimate else posterior.sd(design.values) ** 2
    if design.unknown is not None:
        variance = variance + design.unknown.var(0)
    between = (model.group_sds(parameters, posterior.block_sds) ** 2).sum(0)
    parts = []
    for points in product(*map(_representatives, [between, *model.aux(parameters)])):
        values, weights = np.array(points).T
        found = _integrated(model.family, response, centre, variance + values[0], values[1:, None])
        parts.append(found + np.log(weights).sum())
    return logsumexp(parts, axis=0)


def _over_draws(state: FitState, design: Design, response: Response) -> Array:
    model, posterior = state.model, state.posterior.thinned
    draws, intercepts = posterior.draws, np.zeros(1)
    if model.groupings:  # each draw has intercepts of its own
        count = FEW_DRAWS if posterior.is_frequentist else len(draws)
        normal = normal_draws(FEW_DRAWS, len(model.groupings), 1)[np.arange(count) % FEW_DRAWS].T
        intercepts = model.group_loadings @ (normal * model.group_sds(draws, posterior.block_sds))
        intercepts = intercepts[:, None] if model.family.multi_predictor else intercepts
        draws = np.broadcast_to(draws, (count, draws.shape[1]))
    result, aux = np.empty(len(response)), np.ascontiguousarray(model.aux(draws))
    for rows in chunks(len(response), _ROWS_AT_ONCE * FEW_DRAWS // len(draws)):
        eta = (
            model.link(design.values[rows], draws[:, model.layout.weights].T) + design.offset[..., rows, None]
        )
        values = model.family.log_likelihood(response.column(rows), eta + intercepts, aux).value
        result[rows] = logsumexp(values, axis=1) - np.log(len(draws))
    return result


def _in_known_groups(state: FitState, design: Design, response: Response, codes: Array) -> Array:
    model, posterior = state.model, state.posterior
    count, aux = len(posterior.draws), np.ascontiguousarray(model.aux(posterior.draws))
    normal = np.random.default_rng(1).standard_normal((len(model.groupings), count))
    intercepts, result = (
        normal * model.group_sds(posterior.draws, posterior.block_sds),
        np.empty(len(response)),
    )
    for rows in chunks(len(response), _ROWS_AT_ONCE * FEW_DRAWS // count):
        eta = link_draws(state, design[rows], codes[rows])
        of_new_groups = (model.group_loadings[:, None] * (codes[rows] < 0)) @ intercepts
        values = model.family.log_likelihood(
            response.column(rows), eta + of_new_groups.reshape(eta.shape), aux
        )
        result[rows] = logsumexp(values.value, axis=1) - np.log(count)
    return result


def _representatives(draws: Array) -> list[tuple[float, float]]:
    """A few values and weights that stand for one parameter's draws."""
    if np.ptp(draws) == 0:
        return [(draws[0], 1.0)]
    nodes, weights = hermite(_NODES_A_SCALE)
    return list(zip(np.quantile(draws, ndtr(nodes)), weights, strict=True))


def _integrated(family: Family, response: Response, centre: Array, variance: Array, aux: Array) -> Array:
    """The log-likelihood averaged over a normal link scale.

    The nodes go where each row's integrand peaks: a large count is far sharper than a random intercept.
    """
    response, centre = response.column(), centre[:, None]
    if not variance.any():
        return family.log_likelihood(response, centre, aux).value[:, 0]
    sd, z = np.sqrt(variance)[:, None], np.zeros_like(centre)
    longest = np.inf if family.least_squares else 1 / sd.clip(_SMALLEST)
    for _ in range(_MOST_STEPS):
        precision = 1 + sd**2 * family.curvature(response, centre + sd * z, aux)
        step = (sd * family.log_likelihood(response, centre + sd * z, aux).by_eta - z) / precision
        z = z + step.clip(-longest, longest)
        if (step**2 * precision).max() < _NEAR_PEAK:
            break
    nodes, weights = hermite(family.nodes)
    z = z + nodes / np.sqrt(precision)
    terms = (
        family.log_likelihood(response, centre + sd * z, aux).value
        + (nodes**2 - z**2 - np.log(precision)) / 2
    )
    return logsumexp(terms, axis=1, b=weights)
