"""Fit the default prior to the information in the data. docs/priors.md gives the equations.

A normal prior per SD of a column fails in two ways. A long tail inflates the SD, so a real effect is shrunk.
And where events are few, a wide prior leaves each coefficient inflated by the others. So the SD is taken with
each row weighted by its information, and the prior is multiplied by ``exp(tilt @ parameters)``, which removes
the first-order bias of each term's posterior median. Both depend on the mode, so they are iterated.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from semireg.families.one_predictor import OnePredictor, with_predictors
from semireg.inference import newton
from semireg.inference.laplace import Laplace, approximate
from semireg.inference.likelihood import TILE
from semireg.inference.regression import Regression
from semireg.util.arrays import Array, chunks

_MOST_ROUNDS = 30
_SETTLED = 0.1  # a round's move of the mode, in standard errors a predictor; the next would be far smaller
_FULL_ROUNDS, _DAMPING = 3, 0.5  # later rounds go part of the way, since tiny tables can make them cycle
_STEP = 1e-4  # of a forward difference on the link scale, or in a log scale
_FEWEST_ROWS = 256  # worked on at a time


@dataclass(frozen=True)
class LinearColumns:
    """An entry for each linear column: the number of its ``term``, and what kind of column it is.

    ``constant`` columns sum to one, ``scaled`` ones have SD 1, and ``default`` ones have no stated prior.
    """

    term: Array
    constant: Array
    scaled: Array
    default: Array


class _Adjustment(NamedTuple):
    """Each column's mean and SD, weighted by information, and the tilt of the weights and of ``aux``."""

    means: Array
    sds: Array
    tilt: Array
    aux_tilt: Array


def adapt_prior(laplace: Laplace, columns: LinearColumns, bayesian: bool) -> Laplace:
    """The fit under the adapted prior, given that of the linear terms alone under the plain one."""
    plain = laplace.regression
    if not (columns.default & ~columns.constant).any():
        return laplace
    adjustment = _adjustment(laplace, columns)
    for number in range(1, _MOST_ROUNDS + 1):
        before = laplace.mode
        laplace = approximate(_adjusted(plain, columns, adjustment), bayesian, earlier=laplace)
        move = laplace.mode - before
        if move @ laplace.precision @ move < (_SETTLED * len(plain.membership)) ** 2:
            break
        share = 1.0 if number < _FULL_ROUNDS else _DAMPING
        pairs = zip(adjustment, _adjustment(laplace, columns), strict=True)
        adjustment = _Adjustment(*(old + share * (new - old) for old, new in pairs))
    return laplace


def _adjustment(laplace: Laplace, columns: LinearColumns) -> _Adjustment:
    """The tilt is the gradient of ``logdet(information)``, less half of each term's own part in it.

    The whole gradient is that of the square of Jeffreys' prior, under which the posterior mean is Firth's
    (1993) estimate. For a term by itself, Jeffreys' prior is the one whose intervals hold their level.
    """
    each = [_of_predictor(laplace, columns, k) for k in range(len(laplace.regression.membership))]
    means, sds, tilt, aux_tilt = zip(*each, strict=True)  # each predictor's linear columns lie together
    return _Adjustment(
        np.concatenate(means), np.concatenate(sds), np.concatenate(tilt), np.sum(aux_tilt, axis=0)
    )


def _of_predictor(laplace: Laplace, columns: LinearColumns, k: int) -> _Adjustment:
    """With any other linear predictors held fixed."""
    likelihood, layout, regression = laplace.likelihood, laplace.layout, laplace.regression
    family, members, own_columns = regression.family, regression.membership, regression.predictor_columns[k]
    weights, aux = laplace.mode[layout.weights], laplace.mode[layout.aux, None]
    term, constant = columns.term[own_columns], columns.constant[own_columns]
    covariance: Array = laplace.covariance[layout.weights, layout.weights][own_columns][:, own_columns]
    joint = np.bincount(term)[term] > 1  # the columns whose term has others
    same_term: Array = np.equal.outer(term[joint], term[joint]).astype(float)
    term_precision = newton.inverse(covariance[joint][:, joint] * same_term)
    # Cutpoints lie on the link scale, and are inflated with the coefficients.
    aux_moves = _STEP * np.eye(layout.n_aux if family.intercept_absorbed_by and not family.normal_aux else 0)

    etas: Array = np.atleast_2d((members * weights) @ likelihood.design.T + likelihood.offset)
    outcome = likelihood.response
    if family.multi_predictor:
        family, outcome = OnePredictor(family, k), with_predictors(outcome, etas)

    total, (sums, squares, gradient, own) = 0.0, np.zeros((4, len(term)))
    aux_tilt = np.zeros(layout.n_aux)
    for rows in chunks(likelihood.size, max(TILE // len(term), _FEWEST_ROWS)):
        x, response, eta = likelihood.design[rows, own_columns], outcome.column(rows), etas[k, rows, None]
        here = family.curvature(response, eta, aux)
        information = (here * response.weights)[:, 0]
        by_eta = ((family.curvature(response, eta + _STEP, aux) - here) * response.weights)[:, 0] / _STEP
        influence = x @ covariance
        variance = np.einsum("ij,ij->i", influence, x)  # of each row's place on the link scale
        term_variance, together = influence**2 / covariance.diagonal(), influence[:, joint]
        term_variance[:, joint] = (together * (together @ term_precision)) @ same_term
        total += information.sum()
        sums += information @ x
        squares += information @ (x * x)
        gradient += (by_eta * variance) @ x
        own += by_eta @ (influence * term_variance)
        for place, move in enumerate(aux_moves):
            by_aux = (family.curvature(response, eta, aux + move[:, None]) - here) * response.weights
            aux_tilt[place] += variance @ by_aux[:, 0] / _STEP

    tilt = gradient - newton.solve(covariance, own) / 2
    means = sums / total if constant.any() else np.zeros(len(sums))
    # With no tilt along the intercept, the mean prediction stays at the observed mean.
    tilt -= tilt[constant].sum() * means
    return _Adjustment(means, np.sqrt((squares / total - means**2).clip(1e-300)), tilt, aux_tilt)


def _adjusted(plain: Regression, columns: LinearColumns, adjustment: _Adjustment) -> Regression:
    prior_map = plain.prior_map.copy()
    scaled, constant = columns.scaled & columns.default, columns.constant & columns.default
    prior_map[scaled] *= adjustment.sds[scaled, None].clip(max=1)
    for own in plain.membership:
        prior_map[constant & own] += np.where(columns.constant | ~own, 0.0, adjustment.means)
    # Tilting a normal prior moves its mean.
    variances = np.repeat([block.scale**2 for block in plain.blocks], [block.size for block in plain.blocks])
    shift: Array = np.linalg.solve(prior_map.T, adjustment.tilt)
    prior_mean = plain.prior_mean + np.where(columns.default, variances * shift, 0.0)
    return replace(plain, prior_map=prior_map, prior_mean=prior_mean, aux_tilt=adjustment.aux_tilt)
