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
_NODES, _NODES_IF_NORMAL, _NODES_A_SCALE = 15, 3, 5
_ROWS_AT_ONCE = 128
_SMALLEST = float(np.finfo(float).tiny)


def log_density(
    state: FitState, design: Design, response: Response, mean: Array, codes: Array | None = None
) -> Array:
    """Averaged over the posterior (not under ``mle``) and over the random effects.

    The effects of the groups that ``codes`` know have their own posteriors.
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
    parts = []
    for points in product(_between(state, design, parameters), *map(_representatives, model.aux(parameters))):
        (between, *aux), weights = zip(*points, strict=True)
        found = _integrated(model.family, response, centre, variance + between, np.reshape(aux, (-1, 1)))
        parts.append(found + np.log(weights).sum())
    return logsumexp(parts, axis=0)


def _between(state: FitState, design: Design, parameters: Array) -> list[tuple[Array, float]]:
    """A few values of the variance that a new group adds to each row, and their weights."""
    part = state.model.random_part
    found = [
        _representatives(part.variances(parameters, design[own].random).sum((0, 1)))
        for own in chunks(len(design.values) if part.has_slopes else 1, _ROWS_AT_ONCE)
    ]
    return [(np.hstack([own[i][0] for own in found]), weight) for i, (_, weight) in enumerate(found[0])]


def _of_new_groups(state: FitState, design: Design, parameters: Array, new: Array, normal: Array) -> Array:
    """The effects of the ``new`` groupings, (groupings, rows), from ``normal``, (predictors, draws)."""
    variances = state.model.random_part.variances(parameters, design.random) * new[:, None, :, None]
    effects = np.sqrt(variances.sum(0)) * normal[:, None]
    return effects if state.model.family.multi_predictor else effects[0]


def _over_draws(state: FitState, design: Design, response: Response) -> Array:
    model, posterior = state.model, state.posterior.thinned
    draws, new = posterior.draws, np.ones((len(model.groupings), 1))
    if model.groupings and posterior.is_frequentist:  # each draw has effects of its own
        draws = draws.repeat(FEW_DRAWS, 0)
    normal = normal_draws(FEW_DRAWS, len(model.membership), 1)[np.arange(len(draws)) % FEW_DRAWS].T
    result, aux = np.empty(len(response)), np.ascontiguousarray(model.aux(draws))
    for rows in chunks(len(response), _ROWS_AT_ONCE * FEW_DRAWS // len(draws)):
        eta = (
            model.link(design.values[rows], draws[:, model.layout.weights].T) + design.offset[..., rows, None]
        )
        eta += _of_new_groups(state, design[rows], draws, new, normal)
        values = model.family.log_likelihood(response.column(rows), eta, aux).value
        result[rows] = logsumexp(values, axis=1) - np.log(len(draws))
    return result


def _in_known_groups(state: FitState, design: Design, response: Response, codes: Array) -> Array:
    model, posterior, result = state.model, state.posterior, np.empty(len(response))
    count, aux = len(posterior.draws), np.ascontiguousarray(model.aux(posterior.draws))
    normal = np.random.default_rng(1).standard_normal((len(model.membership), count))
    for rows in chunks(len(response), _ROWS_AT_ONCE * FEW_DRAWS // count):
        eta = link_draws(state, design[rows], codes[rows])
        eta += _of_new_groups(state, design[rows], posterior.draws, codes[rows].T < 0, normal)
        values = model.family.log_likelihood(response.column(rows), eta, aux)
        result[rows] = logsumexp(values.value, axis=1) - np.log(count)
    return result


def _representatives(draws: Array) -> list[tuple[Array, float]]:
    """A few values and weights that stand for the draws, which lie along the last axis."""
    if draws.shape[-1] == 1:
        return [(draws[..., 0], 1.0)]
    nodes, weights = hermite(_NODES_A_SCALE)
    return list(zip(np.quantile(draws, ndtr(nodes), axis=-1), weights, strict=True))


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
    nodes, weights = hermite(_NODES_IF_NORMAL if family.least_squares else _NODES)
    z = z + nodes / np.sqrt(precision)
    terms = (
        family.log_likelihood(response, centre + sd * z, aux).value
        + (nodes**2 - z**2 - np.log(precision)) / 2
    )
    return logsumexp(terms, axis=1, b=weights)
