"""The evidence procedure, on linear terms and on ``mlp()``."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import semireg
from semireg.inference.network import Layer


@pytest.fixture(scope="module")
def pima(shared_data):
    train, test = (pd.read_csv(shared_data / "tabular" / f"Pima.{part}.csv") for part in ("tr", "te"))
    x = train.drop(columns="type")
    return [((part[x.columns] - x.mean()) / x.std(ddof=0)).assign(type=part.type) for part in (train, test)]


def test_perceptron_is_netlabs(pima):
    fit = semireg.fit("type ~ .", pima[0], "evidence_ard")
    assert_allclose(fit.params, [-0.872, 0.258, 0.954, 0, 0, 0.400, 0.461, 0.398], atol=0.002)
    relevance = fit.relevance()
    assert set(relevance.index[relevance.pruned]) == {"bp", "skin"}
    assert_allclose(
        relevance.alpha[["npreg", "glu", "bmi", "ped", "age"]], [10.5, 1.05, 5.23, 4.09, 5.12], rtol=0.01
    )
    # NETLAB approximates the integral over the posterior that we compute.
    assert_allclose(fit.predict(pima[1].head()), [0.7312, 0.0609, 0.0418, 0.0576, 0.7870], atol=0.004)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("hidden", "least"), [(2, -0.44), (10, -0.47)])
def test_networks_on_pima(pima, hidden, least, seed):
    risk = semireg.fit(f"type ~ mlp(., hidden={hidden})", pima[0], "evidence_ard", seed=seed).predict(pima[1])
    assert np.log(np.where(pima[1].type == "Yes", risk, 1 - risk)).mean() >= least


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(800, 4)), columns=["line", "bowl", "noise", "dose"])
    frame["group"] = rng.choice(list("abc"), 800)
    frame["dose"] += frame.bowl**2
    frame["truth"] = frame.line + frame.bowl**2 - 1 + 1.5 * (frame.group == "b")
    return frame.assign(y=frame.truth + rng.normal(0, 0.5, 800), event=frame.truth > rng.logistic(size=800))


def test_a_pruned_input_is_shown_as_pruned(data):
    paired = pd.concat([data, data.assign(noise=-data.noise)])
    fit = semireg.fit("event ~ line + noise + group", paired, "evidence_ard")
    relevance, ratios = fit.relevance(), fit.odds_ratios()
    assert list(relevance.columns) == ["alpha", "gamma", "rank", "pruned"]
    assert relevance.pruned.to_dict() == {"line": False, "group": False, "noise": True}
    assert np.isfinite(relevance.alpha).all()
    assert fit.params["noise"] == 0
    assert ratios.loc["noise", "pruned"]
    assert ratios.loc["noise", ["odds_ratio", "lower", "upper"]].isna().all()
    assert any(line.split() == ["noise", "pruned"] for line in str(fit.summary()).splitlines())


@pytest.mark.parametrize("method", ["evidence_ard", "tmvi", "mle"])
def test_the_net_learns_a_curve_and_categories(data, method):
    fit = semireg.fit("y ~ mlp(line, bowl, noise, group)", data, method, family="gaussian")
    found = fit.predict(data, interval=True)
    assert np.sqrt(((found["mean"] - data.truth) ** 2).mean()) < 0.15
    assert ((found.lower < data.truth) & (data.truth < found.upper)).mean() > 0.85
    assert fit.scales["sigma"] == pytest.approx(0.5, rel=0.1)


def test_relevance_finds_an_input_that_acts_only_through_a_curve(data):
    formula = "event ~ mlp(line, bowl, noise, group, hidden=4)"
    fit = semireg.fit(formula, data, "evidence_ard")
    assert fit.relevance().index[-1] == "noise"
    assert not fit.relevance().pruned["bowl"]
    straight = semireg.fit("event ~ line + bowl + noise + group", data, "evidence_ard")
    assert fit.diagnostics["log_evidence"] > straight.diagnostics["log_evidence"] + 20


def test_the_net_adjusts_a_confounded_coefficient(data):
    plain = semireg.fit("event ~ dose + line + bowl + group", data)
    adjusted = semireg.fit("event ~ dose + mlp(line, bowl, group)", data)
    assert plain.conf_int().loc["dose", 0] > 0.2
    assert adjusted.conf_int().loc["dose", 0] < 0 < adjusted.conf_int().loc["dose", 1]


def test_a_slope_beside_its_net_is_the_plain_trend(data):
    plain, both = (semireg.fit(formula, data) for formula in ("event ~ line", "event ~ line + mlp(line)"))
    assert both.bse["line"] < 1.2 * plain.bse["line"]
    assert abs(both.params["line"] - plain.params["line"]) < plain.bse["line"]


@pytest.mark.parametrize("method", ["evidence_ard", "tmvi"])
def test_a_net_on_noise_predicts_the_prevalence(data, method):
    outcome = np.random.default_rng(5).random(len(data)) < 0.3
    fit = semireg.fit("event ~ mlp(line, bowl)", data.assign(event=outcome), method)
    assert np.abs(fit.fittedvalues - outcome.mean()).mean() < 0.04


def test_restarts_in_parallel_give_the_same_fit(data):
    serial, parallel = (
        semireg.fit("event ~ mlp(bowl, hidden=3)", data, "evidence_ard", n_jobs=n) for n in (None, 2)
    )
    assert_allclose(serial.fittedvalues, parallel.fittedvalues, atol=1e-6)


def test_jacobian():
    rng = np.random.default_rng(0)
    vector, inputs = rng.normal(size=15), rng.normal(size=(6, 3))
    steps = [
        Layer.unpack(vector + d, 3).value(inputs) - Layer.unpack(vector - d, 3).value(inputs)
        for d in 1e-6 * np.eye(15)
    ]
    assert_allclose(Layer.unpack(vector, 3).linearise(inputs)[1], np.transpose(steps) / 2e-6, atol=1e-7)


def test_relevance_needs_the_evidence_procedure(data):
    with pytest.raises(semireg.SemiregError, match="evidence_ard"):
        semireg.fit("event ~ line", data).relevance()
