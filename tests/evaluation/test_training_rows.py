"""A model knows its training rows, and does not flatter itself on them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import semireg
from semireg import SemiregError, SemiregWarning
from semireg.datasets import simulate_cohort, simulate_lesions

pytestmark = pytest.mark.filterwarnings("ignore:too little was learnt")
IMAGE = "cnn(image, size=8, epochs=40, members=3)"


def noise(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x").assign(y=np.arange(rows) % 2)


@pytest.fixture(scope="module")
def lesions():
    return simulate_lesions(160, size=8)


@pytest.fixture(scope="module")
def network(lesions):
    return semireg.fit("malignant ~ " + IMAGE, lesions, "mle")


def test_training_images_are_scored_by_their_held_out_readings(network, lesions):
    found = network.evaluate(lesions)
    assert_allclose(found, network.evaluate())
    assert "160 of these 160 rows are training rows" in repr(found)
    held_out, seen = (roc_auc_score(lesions.malignant, network.predict(rows)) for rows in (None, lesions))
    assert found.estimate["auc"] == pytest.approx(held_out, abs=0.02) and found.estimate["auc"] < seen
    assert network.threshold(lesions) == network.threshold()


def test_they_are_known_in_any_order_and_among_new_rows(network, lesions):
    new = simulate_lesions(80, 1, size=8)
    mixed = pd.concat([lesions, new]).sample(frac=1, random_state=0, ignore_index=True)
    found, parts = network.evaluate(mixed), [network.evaluate(rows) for rows in (None, new)]
    assert "160 of these 240" in repr(found) and "training" not in repr(parts[1])
    expected = np.average([part.estimate["brier"] for part in parts], weights=[2, 1])
    assert found.estimate["brier"] == pytest.approx(expected)


def test_a_pickle_knows_them_and_a_saved_model_does_not(network, lesions, tmp_path):
    assert_allclose(pickle.loads(pickle.dumps(network)).evaluate(lesions), network.evaluate())
    network.save(tmp_path / "model")
    loaded = semireg.load(tmp_path / "model")
    seen = roc_auc_score(lesions.malignant, network.predict(lesions))
    assert loaded.evaluate(lesions).estimate["auc"] == pytest.approx(seen)
    for call in (loaded.evaluate, loaded.threshold):
        with pytest.raises(SemiregError, match="rows"):
            call()


def test_a_network_without_held_out_readings_says_so(lesions):
    fit = semireg.fit(
        "malignant ~ cnn(image, size=8, epochs=2, members=1, last_layer='fixed')", lesions, "mle"
    )
    with pytest.raises(SemiregError, match="no held-out readings"):
        fit.evaluate()
    with pytest.warns(SemiregWarning, match="optimistic"):
        fit.threshold(lesions)


def test_two_seeds_of_one_network_do_not_differ(network, lesions):
    fits = {"a": network, "b": semireg.fit(network.formula, lesions, "mle", seed=1)}
    test = simulate_lesions(3000, 1, size=8)
    found = semireg.compare(fits, test)
    assert "not between their formulas" in " ".join(repr(found).split())
    errors = [(fit.predict(test) - test.malignant) ** 2 for fit in fits.values()]
    brier = found.loc["b", "brier"]
    assert brier.difference == pytest.approx((errors[1] - errors[0]).mean())
    assert brier.difference_upper - brier.difference > 1.05 * 1.96 * (errors[1] - errors[0]).sem()
    assert (found.loc["b"].p_value[["auc", "brier", "log_score"]] > 0.05).all()


@pytest.mark.parametrize("method", ["mle", "tmvi", "evidence_ard"])
def test_noise_scores_as_noise_without_data(method):
    data = noise(200, 30)
    fit = semireg.fit("y ~ .", data, method)
    held_out, apparent = fit.evaluate(), fit.evaluate(data)
    assert held_out.lower["auc"] < 0.5 < apparent.lower["auc"]
    assert held_out.estimate["auc"] < apparent.estimate["auc"] - 0.05
    assert apparent.estimate["auc"] == pytest.approx(roc_auc_score(data.y, fit.predict(data)))
    assert "apparent" in repr(apparent)


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
def test_a_tabular_network_is_trained_again_without_each_fold():
    data = noise(100, 4)
    fit = semireg.fit("y ~ mlp(., hidden=3)", data)
    found = fit.evaluate(data)
    assert_allclose(found, fit.evaluate())
    assert found.lower["auc"] < 0.5 and found.estimate["auc"] < roc_auc_score(data.y, fit.predict(data))


@pytest.mark.parametrize(
    ("outcome", "family"),
    [("malignant", "bernoulli"), ("grade", "ordinal"), ("thickness", "gaussian"), ("visits", "negbinomial")],
)
@pytest.mark.parametrize("terms", ["age + sex + site + size", "s(age) + size + (1 | patient)"])
def test_scores_without_data_are_those_of_cross_validation(outcome, family, terms):
    data, options = simulate_cohort(300, seed=1), {"method": "mle", "family": family}
    fit = semireg.fit(f"{outcome} ~ {terms}", data, **options)
    expected = semireg.cross_validate(fit.formula, data, **options).scores.estimate["log_score"]
    assert fit.evaluate().estimate["log_score"] == pytest.approx(expected, abs=0.03)


def test_new_patients_with_a_training_rows_values_are_new():
    train, test = simulate_cohort(600, seed=1), simulate_cohort(600, seed=2)
    assert "training" not in repr(semireg.fit("malignant ~ age + sex", train, "mle").evaluate(test))


def test_scores_use_the_fits_groups():
    train, test = simulate_cohort(300, seed=1), simulate_cohort(300, seed=2)
    for fit in (
        semireg.fit("malignant ~ age", train, "mle", groups="patient"),
        semireg.fit("malignant ~ age + (1 | patient)", train, "mle"),
    ):
        assert_allclose(fit.evaluate(test), fit.evaluate(test, "patient"))
        without = fit.evaluate(test.drop(columns="patient"))
        assert_allclose(without, fit.evaluate(test, groups=False))
        assert not np.allclose(without, fit.evaluate(test))


@pytest.mark.parametrize("terms", ["age", "s(age)"])
@pytest.mark.filterwarnings("ignore:save.. will refuse")
def test_a_level_of_one_row_does_not_spoil_the_scores(terms):
    data = simulate_cohort(300, seed=1).assign(kind=["rare"] + ["common"] * 299)
    fit = semireg.fit(f"thickness ~ {terms} + kind", data, "mle", family="gaussian")
    assert fit.evaluate().estimate["rmse"] == pytest.approx(fit.evaluate(data).estimate["rmse"], 0.03)


def test_identical_patients_tie_across_folds():
    data = simulate_cohort(200, seed=1)
    data["large"] = data["size"] > data["size"].median()
    fit, expected = semireg.fit("malignant ~ large", data, "mle"), roc_auc_score(data.malignant, data.large)
    folds = semireg.cross_validate(fit.formula, data, method="mle")
    assert roc_auc_score(data.malignant, folds.predictions) < expected - 0.02
    assert_allclose([fit.evaluate().estimate["auc"], folds.scores.estimate["auc"]], expected)


def test_models_that_share_their_networks_get_no_allowance_for_training(network):
    test = simulate_lesions(300, 1, size=8)
    auc = semireg.compare({"a": network, "b": network.recalibrate(prevalence=0.2)}, test).loc["b", "auc"]
    assert auc.difference_upper - auc.difference_lower < 0.01


def test_a_cut_off_for_each_patient_reaches_its_sensitivity_among_patients():
    rng = np.random.default_rng(0)
    patient = np.arange(6000) // 3
    y = (rng.random(2000) < 0.4)[patient]
    data = pd.DataFrame({"patient": patient, "y": y, "x": y + rng.normal(size=6000)})
    train, test = data[:3000], data[3000:]
    fit = semireg.fit("y ~ x", train, "mle", groups="patient")
    cut = fit.threshold(by="patient")
    assert cut > fit.threshold() + 0.02
    assert fit.threshold(train, by="patient") == pytest.approx(cut)
    assert fit.evaluate(test, threshold=cut, by="patient").estimate["sensitivity"] == pytest.approx(
        0.9, abs=0.04
    )
