"""The numerical parts of random effects, each against dense algebra or finite differences."""

import numpy as np
import pytest
from multilevel import in_groups, table
from numpy.testing import assert_allclose
from regressions import STRUCTURES, example, slopes, somewhere
from scipy import integrate, stats
from scipy.special import logsumexp

import semireg
from semireg.inference.laplace import approximate
from semireg.inference.merging import likelihood_of
from semireg.inference.multilevel.block_matrix import BlockInverse, BlockPattern
from semireg.inference.multilevel.covariance import Covariance
from semireg.inference.multilevel.guide import Guide
from semireg.inference.multilevel.stand_in import stand_in
from semireg.inference.multilevel.start import gaussian_start
from semireg.inference.multilevel.variance_components import restricted_volume
from semireg.inference.priors import correlation_prior
from semireg.inference.quadrature import product_rule
from semireg.inference.target import Target, coordinates


def rows_covariance(regression, point):
    """Of a Gaussian outcome, as one dense matrix."""
    layout = regression.layout
    total = np.exp(2 * point[layout.aux]) * np.eye(len(regression.design))
    for grouping, span in zip(regression.groupings, layout.covariance_spans, strict=True):
        loadings = grouping.values @ grouping.covariance.factor(point[span])
        total += loadings @ loadings.T * np.equal.outer(grouping.codes, grouping.codes)
    return total


def laplace_of(formula, data, family):
    fit = semireg.fit(formula, data, "evidence_ard", family=family, prior=semireg.Normal(0, 3))
    return approximate(fit._training.cross_fitting.regression, bayesian=True)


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
    laplace = laplace_of(f"y ~ x + {terms}", data, family)
    theta = rng.multivariate_normal(laplace.mode, laplace.covariance, 12)
    cheap = stand_in(laplace, rng)
    assert cheap.sample.size < laplace.likelihood.size or cheap.patterns
    assert (cheap.values(theta) - laplace.likelihood.values(theta)).std() < 0.1


@pytest.mark.parametrize("name", ["bernoulli", "negbinomial", "ordinal"])
def test_laplaces_method_under_many_draws_is_that_of_further_groupings(name):
    laplace = approximate(regression := example(name, "slope"), bayesian=True)
    moments, theta = laplace.effects.integrated, laplace.mode + np.array([[0.1], [-0.2]])
    guide = Guide(moments, np.zeros(moments.mean.shape[1], bool), np.ones_like(moments.mean))
    found = laplace.likelihood.guided(guide.for_laplace())
    values, gradients = likelihood_of(regression, quadrature=False).evaluate(theta)
    assert_allclose([found.values(theta), found.evaluate(theta)[0]], [values, values], atol=0.01)
    assert_allclose(found.evaluate(theta)[1], gradients, atol=0.02)


@pytest.mark.parametrize(
    ("terms", "count", "size", "base", "is_laplace"), [("x", 60, 5, -0.5, True), ("1", 100, 3, -3.5, False)]
)
def test_the_stand_in_saves_nodes_only_where_they_are_not_needed(terms, count, size, base, is_laplace):
    rng = np.random.default_rng(5)
    data = table(rng, "bernoulli", in_groups(count, size), 1.0 if is_laplace else 2.0, 0.5, base=base)
    laplace = laplace_of(f"y ~ x + ({terms} | g)", data, "bernoulli")
    theta, cheap = rng.multivariate_normal(laplace.mode, laplace.covariance, 40), stand_in(laplace, rng)
    assert cheap.sample.guide.is_laplace == is_laplace
    assert (cheap.values(theta) - laplace.likelihood.values(theta)).std() < 0.06


@pytest.mark.parametrize("sd", [0.0, 1.0])
def test_a_gaussian_model_starts_near_its_mode(sd):
    data = table(np.random.default_rng(1), "gaussian", in_groups(400, 5), sd)
    laplace = laplace_of("y ~ x + (1 | g)", data, "gaussian")
    off = gaussian_start(laplace.regression, np.zeros(4)) - laplace.mode
    assert (np.abs(off) < 2 * np.sqrt(laplace.covariance.diagonal())).all()


def test_drawn_patterns_estimate_the_likelihood_without_bias():
    rng, g = np.random.default_rng(0), in_groups(6, 3)
    laplace = laplace_of(
        "y ~ x + (1 | g) + (1 | h)", table(rng, "poisson", g, 0.5, 0, g // 3, 1.0), "poisson"
    )
    point, inner = laplace.mode + np.array([0.5, 0.0, 0.0, 0.8]), laplace.likelihood.inner
    (nodes, weights), h = product_rule((30, 30)), laplace.likelihood.others[0].codes
    # Each node's two effects enter as the weights of two further columns.
    given = inner.with_columns(np.hstack([inner.design, np.eye(2)[h]]), inner.offset)
    points = np.insert(np.tile(point, (len(weights), 1)), [2, 2], np.exp(point[3]) * nodes.T, axis=1)
    drawn = stand_in(laplace, rng).for_weighting(rng).values(np.tile(point, (4000, 1)))
    assert drawn.std() > 0
    assert logsumexp(drawn, b=1 / 4000) == pytest.approx(logsumexp(given.values(points), b=weights), abs=0.06)


def test_laplaces_method_and_quadrature_agree_on_a_gaussian_outcome():
    regression = example("gaussian", "slope")
    point = somewhere(regression)
    found, expected = (likelihood_of(regression, quadrature=own) for own in (False, True))
    assert_allclose(found.unit_scores(point)[:, :7], expected.unit_scores(point)[:, :7], atol=1e-6)
    for ours, theirs in zip(found.effects(point).each, expected.effects(point).each, strict=True):
        assert_allclose(ours.effect_slopes, theirs.effect_slopes, atol=1e-5)
        assert_allclose(ours.covariance, theirs.covariance, atol=1e-8)
