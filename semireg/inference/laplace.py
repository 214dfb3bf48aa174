"""A regression's mode and curvature, with each learnt prior scale set by MacKay's evidence updates."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from semireg.inference import newton
from semireg.inference.evidence import PRUNED, BlockPrior
from semireg.inference.layout import Layout
from semireg.inference.likelihood import Likelihood, QuadraticApproximation, RowLikelihood
from semireg.inference.merging import likelihood_of
from semireg.inference.multilevel.moments import Effects
from semireg.inference.multilevel.start import gaussian_start
from semireg.inference.regression import Regression
from semireg.inference.uninformed import informed, uninformed, widened_laplace
from semireg.util.arrays import Array
lazy from semireg.inference.crowded import approximate_crowded, is_crowded

_TYPICAL_ROWS = 16
_MOST_ROUNDS = 100  # of finding the mode and then updating the prior's SDs
# Newton's tolerances, as squared distances in standard errors. Only a point estimate is read to many digits.
_FOR_A_START = 1e-6
_BETWEEN_UPDATES, _BETWEEN_UPDATES_OF_A_START = 1e-3, 0.1
# The SDs have settled once no block's number of effective parameters moves by more than this in a round.
_SETTLED_ESTIMATE, _SETTLED_START = 1e-3, 1e-2
# With so many rows, counted once for each predictor, the first steps are taken on a sample.
_MANY_ROWS, _SAMPLED_ROWS = 100_000, 25_000
_STEP = 1e-3  # of a forward difference in a log scale


@dataclass(frozen=True)
class Laplace:
    """``fit`` expands the likelihood alone at the mode; ``precision`` includes the prior.

    For each block, ``sds`` is its prior SD and ``gamma`` the number of its weights that the data determine.
    """

    regression: Regression
    likelihood: Likelihood
    mode: Array
    fit: QuadraticApproximation
    precision: Array
    covariance: Array
    sds: Array
    gamma: Array
    log_evidence: float
    converged: bool

    @property
    def layout(self) -> Layout:
        return self.regression.layout

    @cached_property
    def typical_rows(self) -> Array:
        """A few rows of the design, at even quantiles of the link scale, so that their order has no say."""
        design = self.regression.design
        places = ((np.arange(_TYPICAL_ROWS) + 0.5) / _TYPICAL_ROWS * len(design)).astype(int)
        return design[np.argsort(design @ self.mode[self.layout.weights])[places]]

    @cached_property
    def effects(self) -> Effects:
        """The random effects at the mode."""
        return self.likelihood.effects(self.mode)

    @property
    def free(self) -> Array:
        """Which parameters are near normal. The log of a scale that the data cannot tell from zero is not."""
        free = (self.covariance.diagonal() < 1) & (self.precision.diagonal() > 1)
        free[: self.layout.logs.start] = True
        return free

    def block_sds(self, log_learnt: Array) -> Array:
        """Every block's SD, (draws, blocks), given the logs of the learnt ones."""
        sds = np.tile(self.sds, (len(log_learnt), 1))
        sds[:, [block.learnt for block in self.regression.blocks]] = np.exp(log_learnt)
        return sds


class Guess(NamedTuple):
    """Parameters, and each block's SD, that are near a regression's mode."""

    mode: Array
    sds: Array


def approximate(
    regression: Regression, bayesian: bool = False, earlier: Laplace | Guess | None = None
) -> Laplace:
    """Fit the regression. With ``bayesian``, find the mode that samplers and flows start from.

    The search goes on from an ``earlier`` fit of the same likelihood under another prior, or from a guess.
    """
    if len(uninformed(regression)):
        return widened_laplace(approximate(informed(regression), bayesian), regression)
    if is_crowded(regression, bayesian):
        return approximate_crowded(regression, bayesian)
    prior, weights = BlockPrior(regression, bayesian), regression.layout.weights
    likelihood = earlier.likelihood if isinstance(earlier, Laplace) else likelihood_of(regression)
    point = earlier.mode if earlier else _start(regression, likelihood, prior)
    last = (earlier.mode, earlier.fit) if isinstance(earlier, Laplace) else None
    if isinstance(earlier, Guess):
        prior.set_sds(earlier.sds)

    def fit_at(point: Array) -> QuadraticApproximation:
        nonlocal last
        if last is None or not np.array_equal(last[0], point):
            last = point, likelihood.expand(point)
        return last[1]

    adapts = prior.learnt.any() or (regression.family.least_squares and not bayesian)
    tolerance = _FOR_A_START if bayesian else newton.TOLERANCE
    rough = _BETWEEN_UPDATES_OF_A_START if bayesian and not regression.groupings else _BETWEEN_UPDATES
    before, settled = np.full(len(regression.blocks), np.inf), not adapts
    for _ in range(_MOST_ROUNDS):
        point, posterior, found = newton.maximise(
            lambda x: prior.add_to(fit_at(x), x),
            point,
            regression.layout.logs.start,
            tolerance if settled else rough,
            regression.layout.log_sds,
        )
        if settled:
            break
        gamma = prior.settle(fit_at(point), point)
        if regression.group is not None and prior.learnt.any() and not bayesian:
            prior.logdet_gradient = _logdet_gradient(
                likelihood, point, posterior.information[weights, weights]
            )
        settled = np.abs(gamma - before).max(initial=0) < (_SETTLED_START if bayesian else _SETTLED_ESTIMATE)
        before = gamma
        if settled and not bayesian:
            prior.set_sds(np.where(prior.learnt & (gamma < PRUNED), prior.floors, prior.sds))
    covariance, fit = newton.inverse(posterior.information), fit_at(point)
    return Laplace(
        regression,
        likelihood,
        point,
        fit,
        posterior.information,
        covariance,
        prior.sds,
        prior.effective_parameters(covariance),
        prior.log_evidence(fit, point),
        bool(found and settled),
    )


def _logdet_gradient(likelihood: Likelihood, point: Array, precision: Array) -> Array:
    """The gradient of ``-logdet(precision) / 2`` by the log scales, which is REML's correction.

    Without it, a random effect's SD is too small by what penalised weights have absorbed.
    """
    covariance, here = newton.inverse(precision), likelihood.expand_weights(point).information
    moved = point + _STEP * np.eye(len(point))[likelihood.layout.logs]
    changes = [np.vdot(covariance, here - likelihood.expand_weights(x).information) for x in moved]
    return np.append(np.zeros_like(point[likelihood.layout.normal]), changes) / (2 * _STEP)


def _start(regression: Regression, likelihood: Likelihood, prior: BlockPrior) -> Array:
    layout = regression.layout
    origin = np.zeros(layout.size)
    origin[layout.linear], origin[layout.scales] = regression.start, regression.scales_start
    if regression.groupings and regression.family.least_squares:
        return gaussian_start(regression, origin)
    is_large = (
        likelihood.size * len(regression.membership) > _MANY_ROWS and likelihood.size >= 3 * _SAMPLED_ROWS
    )
    if not (isinstance(likelihood, RowLikelihood) and is_large):
        return origin
    rows = np.arange(0, likelihood.size, likelihood.size // _SAMPLED_ROWS)
    sample = likelihood.take(rows, np.ones(len(rows)))
    ridge = np.ones(layout.size)  # it keeps the weights of the sample's rare columns finite
    ridge[layout.weights] = regression.effect_scale**-2

    def expand(x: Array) -> QuadraticApproximation:
        value, gradient, information = prior.add_to(sample.expand(x), x)
        slope = ridge * (x - origin)
        return QuadraticApproximation(
            value - slope @ (x - origin) / 2, gradient - slope, information + np.diag(ridge)
        )

    return newton.maximise(expand, origin, layout.logs.start, tolerance=1.0).point


def row_information(regression: Regression, mode: Array | None = None) -> Array:
    """How much each row says about its own place on the link scale at the mode, shaped as the offset."""
    mode = approximate(regression).mode if mode is None else mode
    layout, response = regression.layout, regression.response
    curvature = regression.family.curvature(
        response.column(), regression.link(mode)[..., None], mode[layout.aux, None]
    )[..., 0]
    return (
        np.einsum("kkr->kr", curvature) if regression.family.multi_predictor else curvature
    ) * response.weights
