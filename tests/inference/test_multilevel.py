"""The numerical parts of random effects, each against dense algebra or finite differences."""

import numpy as np
import pytest
from multilevel import in_groups, table
from numpy.testing import assert_allclose
from regressions import STRUCTURES, example, slopes, somewhere
from scipy import integrate, stats

import semireg
from semireg.inference.laplace import approximate
from semireg.inference.merging import likelihood_of
from semireg.inference.multilevel.block_matrix import BlockInverse, BlockPattern
from semireg.inference.multilevel.covariance import Covariance
from semireg.inference.multilevel.stand_in import stand_in
from semireg.inference.multilevel.variance_components import restricted_volume
from semireg.inference.priors import correlation_prior
from semireg.inference.target import Target, coordinates


def rows_covariance(regression, point):
    """Of a Gaussian outcome, as one dense matrix."""
    layout = regression.layout
    total = np.exp(2 * point[layout.aux]) * np.eye(len(regression.design))
    for grouping, span in zip(regression.groupings, layout.covariance_spans, strict=True):
        loadings = grouping.values @ grouping.covariance.factor(point[span])
        total += loadings @ loadings.T * np.equal.outer(grouping.codes, grouping.codes)
    return total


@pytest.mark.parametrize("random", STRUCTURES)
def test_a_gaussian_likelihood_is_the_multivariate_normal(random):
    regression = example("gaussian", random)
    point = somewhere(regression)

    def exact(point):
        law = stats.multivariate_normal(regression.link(point), rows_covariance(regression, point))
        return law.logpdf(regression.response.value)

    found = likelihood_of(regression).expand(point)
    assert found.value == pytest.approx(exact(point), abs=1e-8)
    assert_allclose(found.gradient, slopes(exact, point), atol=1e-5)


@pytest.mark.parametrize("random", STRUCTURES)
def test_the_volume_of_reml_has_the_right_derivatives(random):
    laplace = approximate(regression := example("gaussian", random), bayesian=True)
    point, scales = somewhere(regression), regression.layout.scales

    def information(point):
        return regression.design.T @ np.linalg.solve(rows_covariance(regression, point), regression.design)

    def volume(point):
        return restricted_volume(laplace, point, information(point), information(point))

    expected = slopes(lambda x: -np.linalg.slogdet(information(x))[1] / 2, point)
    assert_allclose(volume(point).gradient, expected, atol=1e-6)
    if len(regression.groupings) == 1:  # between groupings, the curvature is only approximate
        assert_allclose(
            volume(point).information[scales], -slopes(lambda x: volume(x).gradient, point)[scales], atol=1e-4
        )


@pytest.mark.parametrize("labels", [[0, 1, 0, 2, 1, 0, 2], [0, -1, 0, 1, 1, -1, 5], [0] * 7])
def test_the_inverse_of_blocks_with_a_border(labels):
    labels, rng = np.array(labels), np.random.default_rng(0)
    inside = (labels[:, None] == labels) | (labels[:, None] < 0) | (labels < 0)
    matrix = rng.normal(size=(7, 7))
    matrix = (matrix + matrix.T) * inside + 9 * np.eye(7)
    pattern, cells = BlockPattern(labels), np.nonzero(inside)
    pattern.add(flat := np.zeros(pattern.entries), *cells, matrix[cells])
    found, expected = BlockInverse.of(pattern, flat), np.linalg.inv(matrix)
    assert_allclose(found.times(np.eye(7)), expected, atol=1e-12)
    assert_allclose(found.at(*cells), expected[cells], atol=1e-12)
    assert_allclose(found.correlated(np.eye(7)) @ found.correlated(np.eye(7)).T, expected, atol=1e-12)
    assert found.log_determinant == pytest.approx(np.linalg.slogdet(expected)[1])


def test_the_prior_is_flat_over_correlation_matrices():
    covariance, rng = Covariance((4, 1)), np.random.default_rng(0)
    shapes = covariance.beta_shapes[5:]

    def correlations(values):
        factor = covariance.factor(np.append(np.zeros(5), values))
        return (factor @ factor.T)[*covariance.pairs.T]

    densities = [
        correlation_prior(values, shapes).value.sum() - np.linalg.slogdet(slopes(correlations, values))[1]
        for values in rng.normal(size=(3, 6))
    ]
    assert_allclose(densities, densities[0], atol=1e-7)
    assert integrate.quad(lambda x: np.exp(correlation_prior(x, 1.5).value), -30, 30)[0] == pytest.approx(1)
    parameters = rng.normal(size=11)
    factor = covariance.factor(parameters)
    assert_allclose(covariance.parameters(factor @ factor.T), parameters)


@pytest.mark.parametrize(
    ("name", "random"), [("gaussian", "crossed"), ("bernoulli", "crossed"), ("multinomial", "wide")]
)
def test_the_targets_gradient(name, random):
    laplace, rng = approximate(example(name, random), bayesian=True), np.random.default_rng(0)
    target = Target(laplace, stand_in(laplace, rng), coordinates(laplace))
    u, steps = rng.normal(0, 0.5, target.space.size), 1e-5 * np.eye(target.space.size)
    ahead, behind = np.split(target.values(u + np.vstack([steps, -steps])), 2)
    assert_allclose(target.evaluate(u[None])[1][0], (ahead - behind) / 2e-5, atol=0.01)


@pytest.mark.parametrize(
    ("family", "terms", "count", "size", "sd", "raters"),
    [
        ("bernoulli", "(1 | g)", 1500, 3, 0.0, 1),
        ("poisson", "(x | g)", 300, 6, 0.7, 1),
        ("bernoulli", "(1 | g) + (1 | h)", 300, 5, 1.0, 60),
        ("gaussian", "(x | g)", 10, 300, 0.5, 1),
    ],
)
def test_the_stand_in_follows_the_likelihood_over_the_posterior(family, terms, count, size, sd, raters):
    rng = np.random.default_rng(3)
    data = table(
        rng, family, in_groups(count, size), sd, 0.3 * sd, rng.integers(raters, size=count * size), 0.6
    )
    fit = semireg.fit(f"y ~ x + {terms}", data, "evidence_ard", family=family, prior=semireg.Normal(0, 3))
    laplace = approximate(fit._training.cross_fitting.regression, bayesian=True)
    theta = rng.multivariate_normal(laplace.mode, laplace.covariance, 12)
    cheap = stand_in(laplace, rng)
    assert cheap.sample.size < laplace.likelihood.size or cheap.patterns
    assert (cheap.values(theta) - laplace.likelihood.values(theta)).std() < 0.1


def test_laplaces_method_and_quadrature_agree_on_a_gaussian_outcome():
    regression = example("gaussian", "slope")
    point = somewhere(regression)
    found, expected = (likelihood_of(regression, quadrature=own) for own in (False, True))
    assert_allclose(found.unit_scores(point)[:, :7], expected.unit_scores(point)[:, :7], atol=1e-6)
    for ours, theirs in zip(found.effects(point).each, expected.effects(point).each, strict=True):
        assert_allclose(ours.effect_slopes, theirs.effect_slopes, atol=1e-5)
        assert_allclose(ours.covariance, theirs.covariance, atol=1e-8)
