"""How often ``anova`` and ``check`` reject a true null at 5%: ``python benchmarks/null_tests.py [names]``."""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import semireg

ROWS, RUNS = 300, 200
MODELS = {
    "binary": ("y ~ x + site + s(z)", {}),
    "bayesian": ("y ~ x + site + s(z)", {"method": "gauss_vi"}),
    "clustered": ("alike ~ x + site + s(z)", {"groups": "patient"}),
    "gaussian": ("measure ~ x + site + s(z)", {"family": "gaussian"}),
    "ordinal": ("grade ~ x + site", {"family": "ordinal"}),
    "poisson": ("count ~ x + site", {"family": "poisson"}),
    "binomial": ("cbind(cases, 4 - cases) ~ x + site", {}),
    "survival": ("Surv(time, status) ~ x + site", {}),
    "image": ("y ~ x + cnn(image, size=8, members=2, epochs=2)", {}),
}


def study(seed):
    """Only ``x`` has an effect. The images show ``x``, and nothing else of the outcome."""
    rng = np.random.default_rng(seed)
    x, patient, times = rng.normal(size=ROWS), np.arange(ROWS) // 5, rng.exponential(size=(2, ROWS))
    eta, times[0] = 0.6 * x, times[0] * np.exp(-0.6 * x)
    pixels = 128 + 10 * x[:, None, None] + 30 * rng.normal(size=(ROWS, 8, 8))
    return pd.DataFrame(
        {
            "x": x,
            "z": rng.normal(size=ROWS),
            "site": rng.choice(list("abcd"), ROWS),
            "patient": patient,
            "image": list(pixels.clip(0, 255).astype(np.uint8)),
            "y": rng.random(ROWS) < expit(eta),
            "alike": rng.random(ROWS) < expit(eta + rng.normal(size=ROWS)[patient]),
            "measure": eta + rng.normal(size=ROWS),
            "grade": np.digitize(eta + rng.logistic(size=ROWS), [-1, 0, 1.5]),
            "count": rng.poisson(np.exp(eta)),
            "cases": rng.binomial(4, expit(eta)),
            "time": times.min(0),
            "status": times[0] < times[1],
        }
    )


def rejections(name, runs):
    formula, options, found = *MODELS[name], []
    for seed in range(runs):
        with warnings.catch_warnings(action="ignore", category=semireg.SemiregWarning):
            fit = semireg.fit(formula, study(seed), **{"method": "mle", "progress": False} | options)
        found.append(dict(fit.anova()["p_value"].drop("x") < 0.05) | dict(fit.check()["ok"].eq(False)))
    return pd.DataFrame(found).mean()


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        print(name, rejections(name, RUNS).round(3).to_dict(), flush=True)
