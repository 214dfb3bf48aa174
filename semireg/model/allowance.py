"""Allow for the confounding that an image holds and its readers missed.

Adding the image's fitted effect to a model lowers the other weights by ``removed``. The unread effect is
taken to go with the covariates as the fitted one does, so it would lower them by ``unread * removed`` more,
where ``unread`` is uncertain. docs/adjusted-odds-ratios.md gives the equations.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from semireg.families.equal_information import EqualInformation
from semireg.families.hazard_likelihood import STRATUM
from semireg.inference.laplace import Laplace, approximate
from semireg.inference.merging import likelihood_of
from semireg.inference.posterior import Posterior
from semireg.inference.regression import Regression
from semireg.terms.base import Term
from semireg.terms.cnn import CNN
from semireg.util.arrays import Array, spans, summing
from semireg.util.records import Record, has_shape, require
from semireg.vision.adjustment.unread_share import RELATIVE_SD


class Allowance(Record, tag="allowance"):
    """The posterior has been moved by ``-u * removed``, where u is N(``unread``, ``sd`` ** 2).

    ``removed`` and ``without_image``, the mode of the fit without any image, have an entry for each weight.
    Both are zero for an image's own.
    """

    unread: float
    sd: float
    removed: Array
    without_image: Array

    def validate(self) -> None:
        size = len(self.removed)
        require(has_shape(self.removed, size) and has_shape(self.without_image, size), "weights")
        require(0 <= self.unread < np.inf and 0 <= self.sd < np.inf, "allowances")

    def applied_to(self, posterior: Posterior, seed: int) -> Posterior:
        direction = np.pad(self.removed, (0, len(posterior.mean) - len(self.removed)))
        return posterior.plus_normal(-self.unread * direction, self.sd * direction, seed)

    @property
    def unread_weights(self) -> Array:
        """What each column tells of the image's unread effect. Predictions keep that, to stay calibrated."""
        return self.unread * self.removed


def find_allowance(terms: Sequence[Term], laplace: Laplace, bayesian: bool) -> Allowance | None:
    """None if no image has weights in the posterior. ``terms`` are in the order of their columns."""
    images = [term for term in terms if isinstance(term.bare, CNN) and term.blocks]
    if not images:
        return None
    regression = laplace.regression
    is_image = np.zeros(regression.width, bool)
    for term, span in zip(terms, spans(term.width for term in terms), strict=True):
        is_image[span] = term in images
    own, others = np.flatnonzero(is_image), np.flatnonzero(~is_image)

    kept = tuple(
        b for b, span in zip(regression.blocks, regression.spans, strict=True) if not is_image[span].any()
    )
    tabular = approximate(replace(regression, design=regression.design[:, others], blocks=kept), bayesian)
    without_image = np.zeros(regression.width)
    without_image[others] = tabular.mode[: len(others)]

    # Regress the image's effect on the other columns, under their priors.
    information = _equal_information(laplace)[others]
    prior = (laplace.precision - laplace.fit.information)[others, : regression.width]
    removed = np.zeros(regression.width)
    removed[others] = np.linalg.solve(
        (information + prior)[:, others], information[:, own] @ laplace.mode[own]
    )
    unread = max(term.bare.unread for term in images if isinstance(term.bare, CNN))
    return Allowance(unread, RELATIVE_SD * unread, _centred(removed, regression), without_image)


def _equal_information(laplace: Laplace) -> Array:
    """The weights' information matrix, had every observation the mean information at a constant prediction.

    A row's own information follows its fitted effect, and in some families its outcome: a long survival time
    or a high count has more. Both go with the image, so weighting by it would flatten the slopes.
    """
    regression, layout = laplace.regression, laplace.layout
    constant = np.zeros(regression.width)
    constant[layout.linear] = regression.start
    family = EqualInformation.of(
        regression.family, regression.response, regression.link(constant), laplace.mode[layout.aux]
    )
    equal = replace(
        regression, family=family, design=_within_strata(regression), offset=0 * regression.offset
    )
    point = np.append(np.zeros(regression.width), laplace.mode[layout.covariance])
    return likelihood_of(equal).expand_weights(point).information


def _within_strata(regression: Regression) -> Array:
    """The columns without their differences between a survival model's strata, which the baselines absorb."""
    design, response = regression.design, regression.response
    if (strata := response.arrays.get(STRATUM)) is None:
        return design
    total = summing(strata, strata.max() + 1) * response.weights
    means = total @ design / total.sum(1)[:, None]
    return design - means[strata] + np.average(design, 0, response.weights)


def _centred(weights: Array, regression: Regression) -> Array:
    """With the intercepts moved so that each linear predictor has mean zero, as an image's effect has."""
    weights, places = weights.copy(), np.arange(regression.width)
    for columns in regression.predictor_columns:
        linear = np.intersect1d(places[columns], places[regression.layout.linear])
        constant = np.linalg.lstsq(regression.design[:, linear], np.ones(len(regression.design)))[0]
        if np.allclose(regression.design[:, linear] @ constant, 1):
            weights[linear] -= constant * regression.response.average(
                regression.design[:, columns] @ weights[columns]
            )
    return weights
