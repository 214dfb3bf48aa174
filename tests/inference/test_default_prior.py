"""The default prior neither shrinks a long-tailed predictor nor inflates effects where events are few.

benchmarks/coverage_priors.py has the full studies.
"""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import semireg


def study(simulate, name, runs, **options):
    """The mean estimate of a coefficient, and its limits in each run."""
    fits = [semireg.fit("y ~ .", simulate(np.random.default_rng(run)), **options) for run in range(runs)]
    return np.mean([fit.params[name] for fit in fits]), np.array([fit.conf_int().loc[name] for fit in fits]).T


def test_a_tumour_marker_keeps_its_odds_ratio(shared_data):
    data = pd.read_csv(shared_data / "tabular" / "ovarian.csv")[["TYPE", "HE4"]].dropna()
    found, exact = (
        semireg.fit("TYPE ~ HE4", data, method, event=0).odds_ratios(per={"HE4": 50}).loc["HE4"]
        for method in ("tmvi", "mle")
    )
    np.testing.assert_allclose(exact, [5.78, 3.38, 9.88], rtol=0.01)
    np.testing.assert_allclose(found, exact, rtol=0.05)


def test_a_long_tail_does_not_shrink_an_effect():
    def simulate(rng):
        x = 30 * np.exp(2 * rng.normal(size=300))
        return {"x": x, "y": rng.random(300) < expit(-2 + 0.02 * x)}

    mean, (lower, upper) = study(simulate, "x", 20)
    assert mean == pytest.approx(0.02, rel=0.1)
    assert np.mean((lower < 0.02) & (upper > 0.02)) >= 0.85


def test_many_predictors_of_few_events_do_not_inflate_an_effect():
    def simulate(rng):
        data = pd.DataFrame(rng.normal(size=(200, 15))).add_prefix("x")
        return data.assign(y=rng.random(200) < expit(-1.8 + data.x0 + 0.5 * data.x1))

    default, by_mle = study(simulate, "x0", 20)[0], study(simulate, "x0", 20, method="mle")[0]
    assert default == pytest.approx(1, abs=0.15)
    assert default < by_mle - 0.07


@pytest.mark.filterwarnings("ignore:the variational approximation is poor")
def test_many_classes_do_not_inflate_an_effect():
    def simulate(rng):
        x = rng.normal(size=80)
        return {"x": x, "y": np.digitize(x + rng.logistic(size=80), np.linspace(-3.5, 3.5, 31))}

    default, by_mle = (study(simulate, "x", 2, method=m, family="ordinal")[0] for m in ("gauss_vi", "mle"))
    assert default == pytest.approx(by_mle, rel=0.1)


@pytest.mark.parametrize("family", ["bernoulli", "poisson", "negbinomial"])
def test_mean_predictions_stay_at_the_observed_mean(family):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(150, 8))).add_prefix("x")
    data["y"] = 1 * (rng.random(150) < expit(-2 + data.x0 / 2))
    fit = semireg.fit("y ~ .", data, family=family)
    assert fit.fittedvalues.mean() == pytest.approx(data.y.mean(), rel=0.05)
    assert "Jeffreys" in str(fit.summary())
