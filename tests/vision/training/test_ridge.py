"""The second reader: patch features and cross-fitted ridge regression."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from semireg.vision.networks.patches import PatchFeatures, learn_filters
from semireg.vision.training.ridge import cross_fit, principal_components

FOLD = np.arange(600) % 5


def test_a_rows_prediction_ignores_its_own_fold_and_noise_is_not_fitted():
    rng = np.random.default_rng(0)
    components, noise = rng.normal(size=(600, 40)), rng.normal(size=(600, 2))
    targets = noise + np.outer(components[:, 0], [1, 0])
    fit = cross_fit(components, targets, FOLD)
    assert np.corrcoef(fit.held_out[:, 0], components[:, 0])[0, 1] > 0.99
    assert not fit.held_out[:, 1].any()
    targets[0, 0] += 0.01  # too little to change the penalty
    moved = cross_fit(components, targets, FOLD).held_out[:, 0] - fit.held_out[:, 0]
    assert np.array_equal(np.abs(moved) < 1e-12, FOLD == 0)


def test_a_covariates_own_effect_is_not_read_from_the_image():
    rng = np.random.default_rng(0)
    components = rng.normal(size=(600, 10))
    covariate = components[:, [0]] + rng.normal(size=(600, 1))
    outcome = 2 * covariate + components[:, [1]] + rng.normal(0, 0.3, (600, 1))
    weights = cross_fit(components, outcome, FOLD, beside=covariate).weights.mean(0)[:, 0]
    assert weights == pytest.approx(np.eye(10)[1], abs=0.05)


@pytest.mark.parametrize("width", [20, 200])
def test_the_components_are_those_of_the_standardised_features(width):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(90, 3)) @ rng.normal(size=(3, width)) + rng.normal(size=(90, width))
    features /= features.std(0)
    mean, loadings, scores = principal_components(features, rng)
    np.testing.assert_allclose(
        np.abs(scores[:, :3]), np.abs(PCA(3, whiten=True).fit_transform(features)), 0.01
    )
    np.testing.assert_allclose((features - mean) @ loadings, scores)


@pytest.mark.parametrize("size", [16, 70])
def test_patch_features_read_the_frequency_of_stripes_of_any_phase(size):
    rng = np.random.default_rng(0)
    frequency, phase = rng.uniform(0.3, 1, (600, 1)), rng.uniform(0, 2 * np.pi, (600, 1))
    line = 128 + 80 * np.sin(frequency * np.arange(size) + phase)
    images = np.broadcast_to(line[:, None, :, None], (600, size, size, 3)).astype(np.uint8)
    features = PatchFeatures(*learn_filters(images, rng))(torch.tensor(images)).numpy()
    fit = cross_fit(principal_components(features, rng)[2], frequency - frequency.mean(), FOLD)
    assert np.corrcoef(fit.held_out.T, frequency.T)[0, 1] > 0.98
