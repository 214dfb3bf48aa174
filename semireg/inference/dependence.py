"""The correction that a fit's intervals get: for clusters, sampling weights, overdispersion or few groups."""

from dataclasses import replace

import numpy as np

from semireg.inference.dispersion import overdispersion
from semireg.inference.laplace import Laplace
from semireg.inference.methods.base import Solution
from semireg.inference.multilevel.variance_components import between_group_df
from semireg.inference.regression import Regression
from semireg.inference.sandwich import robust
from semireg.inference.small_sample import with_degrees
from semireg.util.arrays import Array
from semireg.util.notices import Notice


def allow_for_dependence(
    solution: Solution, laplace: Laplace, clusters: Array | None, sampled: bool = False
) -> Solution:
    """The response's weights are ``sampled``, or else count observations."""
    laplace = solution.refitted or laplace
    posterior, regression = solution.posterior, laplace.regression
    # Degrees of freedom are found for each weight. Unlike a coefficient, it has no units or origin.
    contrasts = np.eye(regression.width)
    if clusters is not None:
        return replace(solution, posterior=robust(posterior, laplace, clusters, contrasts))
    weights, has_groups = regression.response.weights, regression.group is not None
    if sampled:  # maximum likelihood gives the usual survey estimate, and a posterior the safer jackknife
        copies = np.ones(len(weights)) if posterior.is_frequentist and not has_groups else None
        return replace(solution, posterior=robust(posterior, laplace, None, contrasts, copies=copies))
    if ratio := overdispersion(laplace):
        is_plain_mle = posterior.is_frequentist and regression.group is None  # stays as in statsmodels
        notice = _overdispersed(regression, ratio, is_widened=not is_plain_mle)
        if not is_plain_mle:
            copies = regression.family.copies(regression.response)
            copies = None if has_groups or (copies <= 1).all() else copies.clip(1)
            posterior = robust(posterior, laplace, None, contrasts, ratio, copies)
        return replace(solution, posterior=posterior, notices=(*solution.notices, notice))
    if solution.refitted:
        posterior = with_degrees(posterior, contrasts, between_group_df(laplace, contrasts))
    return replace(solution, posterior=posterior)


def _overdispersed(regression: Regression, ratio: float, is_widened: bool) -> Notice:
    family = regression.family
    consequence = (
        "robust errors replace the model's; intervals for a new count stay too narrow"
        if is_widened
        else "these intervals are too narrow"
    )
    other = family.overdispersed_alternative
    advice = (
        f"Use family={other!r}."
        if other
        else "Pass groups=, or add (1 | row) with a column that numbers the rows."
    )
    return Notice(
        "overdispersion",
        f"the counts are overdispersed: their variance is {ratio:.1f} times what family={family.name!r} "
        f"assumes, so {consequence}. {advice}",
    )
