"""A small, seeded form of benchmarks/coverage_images.py, and the parts of the construction on their own."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import semireg
from semireg.datasets import simulate_lesions
from semireg.families.bernoulli import Bernoulli
from semireg.families.counts import Poisson
from semireg.families.gaussian import Gaussian
from semireg.vision.adjustment.attenuation import gain, undo_flattening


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


def test_an_outcome_of_pure_noise_does_not_seem_to_fit():
    found = []
    for seed in range(4):
        data = simulate_lesions(100, seed, 8, age_effect=0, sex_effect=0, trait_effect=0, baseline=0)
        fit = semireg.fit("malignant ~ cnn(image, size=8, epochs=12)", data, seed=seed)
        found.append(roc_auc_score(data.malignant, fit.fittedvalues))
    assert np.mean(found) < 0.6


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
    found = undo_flattening(family, np.full(2000, -1.0), effect, np.zeros(family.n_aux), 0.8)
    assert found == pytest.approx((factor, shift), abs=0.02)
