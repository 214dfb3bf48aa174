"""Every term with every method and family: fit, summarise, predict, save and load."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import semireg
from semireg.datasets import simulate_lesions

TERMS = [
    "offset(dose)",
    "s(age, k=5)",
    "mlp(size, sex, hidden=2)",
    "cnn(image, size=16, epochs=2)",
    "(1 | patient)",
]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(7)
    frame = simulate_lesions(240, size=16)
    frame = frame.assign(
        x=rng.normal(size=240),
        size=rng.normal(size=240),
        dose=rng.normal(0, 0.2, 240),
        patient=np.arange(240) // 4,
    )
    eta = 0.8 * frame.x + frame.dose + 0.4 * frame["size"] + rng.normal(0, 0.7, 60)[frame.patient]
    return frame.assign(
        bernoulli=eta > rng.logistic(size=240),
        ordinal=pd.cut(eta + rng.logistic(size=240), [-np.inf, -1, 1, np.inf], labels=["low", "mid", "high"]),
        gaussian=rng.normal(eta),
        poisson=rng.poisson(np.exp(eta)),
        negbinomial=rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, 240)),
    )


# Short chains, and a model far too rich for its 240 rows, earn these two warnings.
@pytest.mark.filterwarnings("ignore:MCMC is unreliable", "ignore:the variational approximation is poor")
@pytest.mark.parametrize("family", ["bernoulli", "ordinal", "gaussian", "poisson", "negbinomial"])
@pytest.mark.parametrize("method", ["mle", "gauss_vi", "tmvi", "evidence_ard", "mcmc"])
def test_all_terms(data, method, family, tmp_path):
    settings = semireg.MCMC(chains=2, draws=150) if method == "mcmc" else method
    fit = semireg.fit(f"{family} ~ x + {' + '.join(TERMS)}", data, settings, family=family)
    assert fit.converged or method == "mcmc"
    assert abs(fit.params["x"] - 0.8) < 3.5 * fit.bse["x"] < 1
    text, new = str(fit.summary()), data.head(12).drop(columns=[family, "patient"])
    assert all(term in text for term in TERMS)

    found = fit.predict(new, interval=True)
    assert (found["lower"] < found["mean"]).all(axis=None)
    assert (found["mean"] < found["upper"]).all(axis=None)
    parts = fit.effects(new).xs("mean", axis=1, level=1)
    assert_allclose(parts.sum(axis=1), fit.predict(new, which="linear"), atol=1e-6)
    if family == "ordinal":
        assert_allclose(found["mean"][["low", "mid", "high"]].sum(axis=1), 1)

    fit.save(tmp_path / "model")
    loaded = semireg.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.predict(new, interval=True), found)
    assert str(loaded.summary()) == text
