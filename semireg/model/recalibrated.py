"""A fit whose link scale ``eta`` has become ``intercept + slope * eta``.

The change is made in the weights themselves, so predictions, ratios and the saved file need nothing more.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from semireg.data.table import Levels, Table
from semireg.errors import SemiregError
from semireg.inference.sampling import covariance_root
from semireg.model.model import Design, Model
from semireg.model.state import FitState
from semireg.terms.base import Term
from semireg.terms.cnn import CNN
from semireg.terms.linear import Linear
from semireg.terms.mlp import MLP
from semireg.terms.routed import Routed
from semireg.util.arrays import Array


class Update(NamedTuple):
    """An intercept and a slope for each linear predictor, and what is added to the family's parameters."""

    intercepts: Array
    slopes: Array
    aux: Array | float = 0.0


def constant_weights(model: Model) -> Array:
    """For each linear predictor, the weights that add 1 to it in every row: (predictors, weights)."""
    weights = np.zeros(model.layout.n_weights)
    for term, span in model.placed_terms():
        if isinstance(linear := term.bare, Linear):
            if not linear.constant.any():
                raise SemiregError("recalibrate() changes the intercept, and this model has none.")
            weights[span] = np.tile(linear.constant_weights, term.width // linear.width)
    return model.membership * weights


def average_row(model: Model) -> Design:
    """A row at the mean of the training rows' linear columns. The other terms are centred there too."""
    values = np.zeros((1, model.layout.n_weights))
    for term, span in model.placed_terms():
        if isinstance(linear := term.bare, Linear):
            values[0, span] = np.tile(
                (linear.means - linear.shift) @ linear.scaling, term.width // linear.width
            )
    typical = {v.name: np.array([v.typical]) for v in model.variables if v.kind == "number"}
    levels = {v.name: Levels(np.array([int(v.typical)]), v.levels) for v in model.variables if v.levels}
    random = model.random_part.read(Table({**typical, **levels}, pd.RangeIndex(1)))
    return Design(values, model.zero_offset(1), model.zero_offset(1), np.zeros(1), random=random)


def updated(state: FitState, update: Update) -> FitState:
    """The slope multiplies each weight's uncertainty too. An ``offset()`` keeps its coefficient of 1."""
    model, posterior, layout = state.model, state.posterior, state.model.layout
    if (update.slopes != 1).any():
        factors = update.slopes @ model.membership
        posterior = posterior.mapped(np.diag(np.append(factors, np.ones(layout.size - len(factors)))))
        allowance = model.allowance and replace(
            model.allowance,
            removed=factors * model.allowance.removed,
            without_image=factors * model.allowance.without_image,
        )
        terms = tuple(_with_scaled_offset(term, update.slopes) for term in model.terms)
        model = replace(model, terms=terms, allowance=allowance)
    shift = np.zeros(layout.size)
    shift[layout.weights], shift[layout.aux] = update.intercepts @ constant_weights(model), update.aux
    posterior = replace(posterior, mean=posterior.mean + shift, draws=posterior.draws + shift)
    return replace(state, model=model, posterior=posterior)


def widened(state: FitState, directions: Array, covariance: Array) -> FitState:
    """With independent normal errors of this ``covariance`` along ``directions``, (errors, parameters)."""
    posterior = state.posterior
    for number, direction in enumerate(covariance_root(covariance).T @ directions):
        # Seeds above those that ``fit`` takes, and new ones each time, keep these errors independent.
        seed = 2**32 * (1 + len(state.recalibrations)) + number
        posterior = posterior.plus_normal(np.zeros(len(direction)), direction, seed)
    return replace(state, posterior=posterior)


def has_learnt_offset(term: Term) -> bool:
    """Whether its offset is a network's output, which a slope multiplies."""
    return isinstance(term.bare, MLP | CNN)


def _with_scaled_offset(term: Term, slopes: Array) -> Term:
    if isinstance(term, Routed) and has_learnt_offset(term):
        return replace(term, loadings=term.loadings * slopes)
    if isinstance(term, MLP):
        to_columns = term.to_columns.copy()
        to_columns[:, 0] *= slopes[0]
        return replace(term, to_columns=to_columns)
    if isinstance(term, CNN) and term.fixed is not None:
        return replace(term, fixed=term.fixed * float(slopes[0]))
    return term
