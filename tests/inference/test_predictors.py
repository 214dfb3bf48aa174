"""Several linear predictors over one weight vector, tried on a multinomial logit against statsmodels."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from regressions import slopes, somewhere
from scipy.special import softmax

import semireg
from semireg.families.base import Family, LogLikelihood, StanCode
from semireg.families.response import Response
from semireg.inference.laplace import approximate
from semireg.inference.merging import likelihood_of
from semireg.inference.methods.base import Run
from semireg.inference.posterior import Posterior
from semireg.inference.regression import Block, Regression
from semireg.inference.sandwich import robust
from semireg.inference.separation import runaway_direction
from semireg.util.arrays import namespace


class ThreeClasses(Family):
    name = "three_classes"
    multi_predictor = True
    predictors = ("second", "third")
    stan = StanCode("""
        for (i in 1:rows(value)) {
          vector[3] logits = [0, eta[1][i], eta[2][i]]';
          target += weights[i] * (logits[to_int(value[i]) + 1] - log_sum_exp(logits));
        }
    """)

    def encode(self, table, column):
        return Response.of(table.columns[column])

    def log_likelihood(self, response, eta, aux):
        xp = namespace(eta)
        observed, total = xp.stack([response.value == 1, response.value == 2]) * 1, 1 + xp.exp(eta).sum(0)
        return LogLikelihood((observed * eta).sum(0) - xp.log(total), observed - xp.exp(eta) / total)

    def curvature(self, response, eta, aux):
        p = np.exp(eta) / (1 + np.exp(eta).sum(0))
        return np.eye(2)[..., None, None] * p - p[:, None] * p


RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(900), RNG.integers(-3, 4, 900), RNG.integers(2, size=900)])  # so that rows merge
RISKS = softmax(X @ [[0, 0.3, -0.2], [0, 0.3, -0.4], [0, -0.5, 0.6]], axis=1)
Y = (RNG.random(900)[:, None] > RISKS.cumsum(1)).sum(1).astype(float)
PEER = sm.MNLogit(Y, X).fit(disp=0)


def multinomial(y=Y, scale=np.inf):
    """The predictors' columns alternate, as when each term adds to both."""
    blocks = tuple(Block(f"x{j}", 1, scale, predictor=k) for j in range(3) for k in range(2))
    empty = Regression.empty(ThreeClasses(), Response.of(y))
    regression = empty.extend(X.repeat(2, axis=1), 0.0, blocks)
    return replace(regression, prior_map=np.eye(6), prior_mean=np.zeros(6), start=np.zeros(6))


def test_maximum_likelihood_is_statsmodels():
    found = approximate(multinomial())
    assert found.likelihood.size < 50
    assert_allclose(found.mode, PEER.params.ravel(), atol=1e-6)
    assert_allclose(np.sqrt(found.covariance.diagonal()), PEER.bse.ravel(), rtol=1e-6)
    assert found.fit.value == pytest.approx(PEER.llf)


def test_each_predictor_has_its_own_offset():
    plain = multinomial()
    moved = approximate(replace(plain, offset=np.outer([0.5, -1.0], X[:, 1])))
    assert_allclose(moved.mode + np.array([0, 0, 0.5, -1.0, 0, 0]), approximate(plain).mode, atol=1e-6)


def test_derivatives_under_numpy_and_torch():
    regression = multinomial()
    likelihood, point = likelihood_of(regression), somewhere(regression)
    found = likelihood.expand(point)
    assert_allclose(found.gradient, slopes(lambda x: likelihood.values(x[None])[0], point), atol=1e-4)
    assert_allclose(
        found.information, -slopes(lambda x: likelihood.evaluate(x[None])[1][0], point), atol=1e-4
    )
    assert_allclose(likelihood.unit_scores(point).sum(0), found.gradient)
    assert_allclose(likelihood.on_device("cpu").evaluate(point[None])[1][0], found.gradient)


@pytest.mark.parametrize("method", [semireg.TMVI, semireg.GaussVI, semireg.EvidenceARD, semireg.MCMC])
def test_each_posterior_is_close_to_it(method):
    laplace = approximate(multinomial(scale=10.0), method.samples_scales)
    solution = method().solve(laplace, Run(seed=0, device="cpu", progress=False, n_jobs=None))
    assert solution.converged
    assert np.abs((solution.posterior.mean - PEER.params.ravel()) / PEER.bse.ravel()).max() < 0.2
    assert_allclose(np.sqrt(solution.posterior.covariance.diagonal()), PEER.bse.ravel(), rtol=0.06)


def test_cluster_robust_errors_are_the_jackknife():
    clusters, laplace = np.arange(900) // 30, approximate(multinomial())
    plain = Posterior.normal(laplace.mode, laplace.covariance, laplace.sds, 0, np.inf)
    totals = PEER.model.score_obs(PEER.params.ravel(order="F")).reshape(30, 30, 6).sum(1)
    others = (sm.MNLogit(Y[clusters != g], X[clusters != g]) for g in range(30))
    moves = np.array(
        [
            np.linalg.solve(m.hessian(PEER.params.ravel(order="F")), u)
            for m, u in zip(others, totals, strict=True)
        ]
    )
    found = np.sqrt(robust(plain, laplace, clusters, np.eye(6)).covariance.diagonal())
    assert_allclose(found, np.sqrt(29 / 30 * (moves**2).sum(0)).reshape(2, 3).T.ravel(), rtol=1e-4)


def test_separation_is_found_in_one_predictor():
    assert runaway_direction(approximate(multinomial(scale=5.0), bayesian=True)) is None
    never_third = np.where((Y == 2) & (X[:, 2] == 1), 0.0, Y)
    direction = runaway_direction(approximate(multinomial(never_third, 5.0), bayesian=True))
    assert np.abs(direction).argmax() == 5
