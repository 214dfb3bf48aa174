"""Mean predictions for a family whose posterior has too long a tail to average over.

A negative binomial likelihood falls only slowly as a row's mean rises. With few events, the posterior mean of
``exp(eta)`` then rests on a few extreme draws, and can be several times the observed mean. Such a model
predicts ``exp(mean + share * variance / 2)`` of ``eta``. A share of 1 is the mean under a normal posterior,
0 is the median and -1 about the mode.
"""

import numpy as np

from semireg.families.links import Link
from semireg.families.response import Response
from semireg.inference.posterior import Posterior
from semireg.model.model import Design
from semireg.util.arrays import Array

_EVENTS_A_WEIGHT = 500  # with more, the posterior is too narrow for its tail to matter


def moderated_mean(link: Link, posterior: Posterior, design: Design, share: float | Array) -> Array:
    """(rows,), or (shares, rows) for a column of shares."""
    values = design.values
    variance = (posterior.sd(values) * posterior.unstretch(values)) ** 2
    return link.inverse(design.offset + values @ posterior.mean[: values.shape[1]] + share * variance / 2)


def variance_share(link: Link, posterior: Posterior, design: Design, response: Response) -> float | None:
    """The share, from -1 to 1, that comes nearest to the observed mean; None for the posterior mean."""
    observed = response.weights @ response.value
    if observed > _EVENTS_A_WEIGHT * design.values.shape[1]:
        return None
    shares = np.linspace(-1, 1, 41)
    predicted = moderated_mean(link, posterior, design, shares[:, None]) @ response.weights
    return float(np.interp(observed, predicted, shares))
