"""Degrees of freedom that differ from one contrast to another, as they do with few groups.

A treatment given to five centres rests on less than a patient's age does. The degrees of freedom are worked
out for each weight, and a quadratic form that passes through them serves every other contrast.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri, stdtrit

from semireg.inference.posterior import Posterior
from semireg.inference.sampling import covariance_root
from semireg.util.arrays import Array

_UPPER_LIMIT = 0.975  # the quantile at which a posterior is widened to match the t distribution
_ALIKE = 1e-9  # contrasts whose correlation is this close to 1 count as one
MANY_DF = 500  # past this, t is within 0.3% of normal, so one figure serves all contrasts


def widening(df: Array, probability: float = _UPPER_LIMIT) -> Array:
    """How much wider a t interval is than a normal one."""
    return stdtrit(df, probability) / ndtri(probability)


def with_degrees(posterior: Posterior, contrasts: Array, df: Array) -> Posterior:
    """With t intervals on ``df`` for the ``contrasts`` of the weights, (contrasts, weights).

    A Bayesian posterior is stretched until its 95% intervals are as wide, so that its draws follow too.
    """
    if df.min() > MANY_DF:
        return replace(posterior, df=posterior.df and min(posterior.df, float(df.min())))
    width = contrasts.shape[1]
    root = covariance_root(posterior.covariance[:width, :width])
    values = 1 / df if posterior.is_frequentist else widening(df) ** 2
    spectrum, vectors = np.linalg.eigh(_form_through(contrasts @ root, values))
    axes = root @ vectors
    if posterior.is_frequentist:
        form = np.zeros_like(posterior.covariance)
        form[:width, :width] = axes * spectrum @ axes.T
        return replace(posterior, inverse_df=form)
    stretch = np.eye(len(posterior.mean))
    stretch[:width, :width] += axes * (np.sqrt(spectrum.clip(1)) - 1) @ np.linalg.pinv(axes)
    return posterior.rescaled(stretch)


def _form_through(directions: Array, values: Array) -> Array:
    """The matrix nearest to ``min(values) * I`` whose quadratic form has these values in these directions."""
    units = directions / np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-300)
    shares = np.linalg.lstsq((units @ units.T) ** 2, values - values.min(), rcond=_ALIKE)[0]
    return values.min() * np.eye(units.shape[1]) + (units.T * shares) @ units
