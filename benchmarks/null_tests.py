"""How often ``anova`` and ``check`` reject a true null at 5%: ``python benchmarks/null_tests.py [names]``."""

import sys
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from common import print_row
from scipy.special import expit, logit, ndtr

import semireg

RUNS, SLOW_RUNS = 600, 200
IMAGE = "cnn(image, size=8, members=2, epochs=2)"


class Setting(NamedTuple):
    formula: str
    options: frozendict
    rows: int
    runs: int


def setting(formula, rows=300, runs=RUNS, **options):
    return Setting(formula, frozendict({"method": "mle", "progress": False} | options), rows, runs)


SETTINGS = {
    "binary": setting("y ~ x + site + s(z)"),
    "binary, tmvi": setting("y ~ x + site + s(z)", runs=SLOW_RUNS, method="tmvi"),
    "binary, evidence_ard": setting("y ~ x + site + s(z)", runs=SLOW_RUNS, method="evidence_ard"),
    "80 rows, skewed": setting("y ~ x + site + s(skewed)", rows=80),
    "patients": setting("alike ~ x + site + s(age)", groups="patient"),
    "12 centres": setting("local ~ x + site + treated", groups="centre"),
    "12 centres, random": setting("local ~ x + site + treated + (1 | centre)", runs=SLOW_RUNS),
    "random slopes": setting("sloped ~ x + site + z + (z | centre)", family="gaussian", runs=SLOW_RUNS),
    "sampling weights": setting("y ~ x + site + s(z)", sampling_weights="weight"),
    "imputed": setting("y ~ x + gappy", runs=SLOW_RUNS, missing="impute", imputations=10),
    "gaussian": setting("measure ~ x + site + s(z)", family="gaussian"),
    "surface": setting("measure ~ x + te(z, skewed)", family="gaussian", runs=SLOW_RUNS),
    "sigma": setting("measure ~ x + site", family="gaussian", sigma="~ site + s(z)", runs=SLOW_RUNS),
    "multinomial": setting("kind ~ x + site + s(z)", family="multinomial", runs=SLOW_RUNS),
    "ordinal": setting("grade ~ x + site", family="ordinal"),
    "ordinal, patients": setting("graded ~ x + site + age", family="ordinal", groups="patient"),
    "ordinal, random": setting("graded ~ x + site + (1 | patient)", family="ordinal", runs=SLOW_RUNS),
    "poisson": setting("count ~ x + site", family="poisson"),
    "poisson, random": setting("visits ~ x + site + (1 | patient)", family="poisson", runs=SLOW_RUNS),
    "negbinomial": setting("bursts ~ x + site", family="negbinomial"),
    "binomial": setting("cbind(cases, 4 - cases) ~ x + site"),
    "survival": setting("Surv(time, cause == 1) ~ x + site + s(z)"),
    "survival, patients": setting("Surv(years, ended) ~ x + age", groups="patient"),
    "competing risks": setting("Surv(time, cause, censored=0) ~ x + site", runs=SLOW_RUNS),
    "image": setting(f"y ~ x + {IMAGE}", runs=SLOW_RUNS),
}


def study(seed, rows=300):
    """Only ``x`` has an effect. The images show ``x``, and nothing else of the outcome."""
    rng = np.random.default_rng(seed)
    x, site, patient = rng.normal(size=rows), rng.choice(list("abcd"), rows), np.arange(rows) // 5
    centre, eta = rng.choice(12, rows, p=np.arange(3, 15) / 102), 0.6 * x
    frailty, times = rng.normal(size=rows)[patient], rng.exponential(size=(3, rows))
    times[1] *= np.exp(-eta)
    y = rng.random(rows) < expit(eta)
    pixels = 128 + 10 * x[:, None, None] + 30 * rng.normal(size=(rows, 8, 8))
    # The sum of a patient's share and a row's own is made logistic, so that odds stay proportional.
    shared = logit(ndtr((frailty + rng.normal(size=rows)) / np.sqrt(2)))
    return pd.DataFrame(
        {
            "x": x,
            "z": (z := rng.normal(size=rows)),
            "skewed": rng.lognormal(size=rows),
            "site": site,
            "gappy": np.where(rng.random(rows) < 0.15 + 0.2 * y, None, site),
            "patient": patient,
            "age": rng.normal(size=rows)[patient],
            "centre": centre,
            "treated": centre % 2,
            "weight": rng.lognormal(0, 0.6, rows),
            "image": list(pixels.clip(0, 255).astype(np.uint8)),
            "y": y,
            "alike": rng.random(rows) < expit(eta + frailty),
            "local": rng.random(rows) < expit(eta + rng.normal(0, 0.7, 12)[centre]),
            "measure": eta + rng.normal(size=rows),
            "kind": (np.outer([0, 1, 0.5], eta) + rng.gumbel(size=(3, rows))).argmax(0),
            "grade": np.digitize(eta + rng.logistic(size=rows), [-1, 0, 1.5]),
            "graded": np.digitize(eta + shared, [-1, 0, 1.5]),
            "count": rng.poisson(np.exp(eta)),
            "bursts": rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, rows)),
            "cases": rng.binomial(4, expit(eta)),
            "time": times.min(0),
            "cause": times.argmin(0),
            "visits": rng.poisson(np.exp(eta + frailty / 2)),
            "years": np.minimum(lasting := -np.log(expit(shared)) * np.exp(-eta), times[0]),
            "ended": lasting < times[0],
            "sloped": eta
            + (rng.normal(0, 0.5, (2, 12))[:, centre] * [np.ones(rows), z]).sum(0)
            + rng.normal(size=rows),
        }
    )


def rejections(chosen, seeds):
    """The share of the studies in which each test rejects. One that gives no answer does not reject."""
    found = []
    for seed in seeds:
        with warnings.catch_warnings(action="ignore", category=semireg.SemiregWarning):
            fit = semireg.fit(chosen.formula, study(seed, chosen.rows), **chosen.options)
        tests = fit.anova()["p_value"] < 0.05
        tests.index = [": ".join(name) if isinstance(name, tuple) else name for name in tests.index]
        found.append(dict(tests.drop(["x", "mean: x"], errors="ignore")) | dict(~fit.check()["ok"]))
    return pd.DataFrame(found).eq(True).mean()


if __name__ == "__main__":
    print_row("Setting", "Runs", "Rejected, %", header=True)
    for name in sys.argv[1:] or SETTINGS:
        shares = rejections(SETTINGS[name], range(SETTINGS[name].runs))
        print_row(name, SETTINGS[name].runs, "; ".join(f"`{k}` {100 * v:.1f}" for k, v in shares.items()))
