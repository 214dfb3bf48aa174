"""A small, seeded form of benchmarks/coverage_images.py, and the parts of the construction on their own."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import semireg
from semireg.datasets import simulate_lesions
from semireg.families.bernoulli import Bernoulli
from semireg.families.counts import Poisson
from semireg.families.gaussian import Gaussian
from semireg.vision.adjustment.regression_calibration import (
    ERROR_PER_DISAGREEMENT,
    LARGEST_SHARE,
    calibration,
    gain,
    unflattened,
)


def against_the_trait(data, term, seed=0):
    """Age's distance from its estimate given the true trait, in standard errors, and the ratio of those."""
    fit, ideal = (semireg.fit(f"malignant ~ age + {right}", data, seed=seed) for right in (term, "trait"))
    return (fit.params["age"] - ideal.params["age"]) / fit.bse["age"], fit.bse["age"] / ideal.bse["age"]


def test_a_confounded_trait_is_adjusted_for():
    runs = [simulate_lesions(500, seed, 8, correlation=0.6, trait_effect=1) for seed in range(3)]
    distance, width = np.mean([against_the_trait(data, "cnn(image, size=8)") for data in runs], 0)
    assert abs(distance) < 0.5
    assert width < 1.3
    assert against_the_trait(runs[0], "1")[0] > 2


def test_too_many_epochs_spoil_the_joint_fit_and_not_the_default():
    data = simulate_lesions(300, 0, 16, correlation=0.6, trait_effect=1)
    term = "cnn(image, size=16, epochs=40, augment=None, last_layer='{}')"
    assert abs(against_the_trait(data, term.format("held_out"))[0]) < 1
    assert against_the_trait(data, term.format("joint"))[1] > 1.5


def test_a_trait_that_is_read_in_part_adds_an_allowance_that_survives_saving(tmp_path):
    data = simulate_lesions(600, 0, 8, correlation=0.6, trait_effect=1, difficulty=0.5)
    fit = semireg.fit("malignant ~ age + cnn(image, size=8)", data)
    assert [block.size for block in fit._state.model.terms[1].blocks] == [2, 1]
    fit.save(tmp_path / "model")
    assert semireg.load(tmp_path / "model").predict(data).equals(fit.predict(data))


def test_an_outcome_of_pure_noise_does_not_seem_to_fit():
    found = []
    for seed in range(4):
        data = simulate_lesions(100, seed, 8, age_effect=0, sex_effect=0, trait_effect=0, baseline=0)
        fit = semireg.fit("malignant ~ cnn(image, size=8, epochs=12)", data, seed=seed)
        found.append(roc_auc_score(data.malignant, fit.fittedvalues))
    assert np.mean(found) < 0.6


def noisy_measurements(error_sd, rows=100_000):
    """A trait read with error, by members whose disagreement is as the constant assumes."""
    rng = np.random.default_rng(0)
    trait = rng.normal(size=(rows, 1))
    covariate = 0.6 * trait + 0.8 * rng.normal(size=(rows, 1))
    members = trait + rng.normal(0, error_sd / ERROR_PER_DISAGREEMENT**0.5, (5, rows, 1))
    return trait, covariate, trait + rng.normal(0, error_sd, (rows, 1)), members


def test_calibration_removes_the_bias_of_a_known_measurement_error():
    trait, covariate, measured, members = noisy_measurements(0.4)
    residuals, slopes = calibration(measured, covariate, members)
    naive, corrected = (
        np.linalg.lstsq(np.hstack([covariate, column]), 0.7 * covariate + trait)[0][0, 0]
        for column in (measured, measured + residuals @ slopes)
    )
    assert naive > 0.81
    assert corrected == pytest.approx(0.7, abs=0.02)


def test_calibration_is_bounded_and_survives_collinear_covariates():
    _, covariate, measured, members = noisy_measurements(0.1, rows=5000)
    residuals, slopes = calibration(measured, np.hstack([covariate, covariate]), 100 * members)
    prediction = np.linalg.lstsq(measured, covariate)[0]
    np.testing.assert_allclose(residuals @ slopes @ prediction, LARGEST_SHARE * residuals[:, :1], atol=1e-8)


def test_the_gain_calibrates_the_members_mean():
    rng = np.random.default_rng(0)
    trait = rng.normal(size=(100_000, 1))
    members = trait + rng.normal(0, 0.4, (5, 100_000, 1))
    weight = np.linalg.lstsq(members[0], trait)[0]
    predicted = members.mean(0) @ gain(members[0], members, 5) @ weight
    assert np.linalg.lstsq(predicted, trait)[0] == pytest.approx(1, abs=0.01)
    assert gain(members[0], 100 * members, 5) == pytest.approx(1.25)


@pytest.mark.parametrize(
    ("family", "factor", "shift"),
    [
        # Zeger, Liang and Albert (1988): noise divides a logit by about sqrt(1 + 0.346 sd^2).
        (Bernoulli("no", "yes"), 1.105, -0.105),
        (Poisson(), 1, -0.32),
        (Gaussian(), 1, 0),
    ],
)
def test_the_links_flattening_is_undone(family, factor, shift):
    effect = np.random.default_rng(0).normal(0, 1.5, 2000)
    found = unflattened(family, np.full(2000, -1.0), effect, np.zeros(family.n_aux), 0.8)
    assert found == pytest.approx((factor, shift), abs=0.02)
