"""Multiple imputation: ``python benchmarks/imputation.py speed``, or ``STUDY [RUNS [IMPUTATIONS]]``.

In each study the exposure has no effect. Its confounder is about 30% missing, at random, more often with the
event and with the exposure. ``all`` runs every study. ``speed`` needs SEMIREG_DATA, and Rscript with mice.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import semireg

# Each study's formula and options. Its last coefficient is the confounder's, and is 1.
STUDIES = {
    "linear": ("y ~ exposed + confounder", {}),
    "small": ("y ~ exposed + confounder", {}),
    "binary": ("y ~ exposed + confounder", {}),
    "skewed": ("y ~ exposed + np.log(confounder)", {}),
    "curved": ("y ~ exposed + confounder + I(confounder**2)", {}),
    "interaction": ("y ~ exposed * confounder", {}),
    "clustered": ("y ~ exposed + confounder", {"groups": "patient"}),
    "survival": ("Surv(time, y) ~ exposed + confounder", {}),
    "counts": ("count ~ exposed + confounder", {"family": "poisson"}),
}


def study(seed, kind="linear"):
    rng, rows = np.random.default_rng(seed), 100 if kind == "small" else 400
    patient = np.arange(rows) // (2 if kind == "clustered" else 1)
    value = rng.normal(size=rows)[patient]
    value = 1.0 * (value > 0) if kind == "binary" else value
    effect = value**2 - 1 if kind == "curved" else value
    exposed = rng.random(rows) < expit(effect)
    eta = (effect * exposed if kind == "interaction" else effect) - 0.5
    y, others = rng.random(rows) < expit(eta), {}
    if kind == "survival":
        event, lost = rng.exponential(np.exp(-eta)), rng.uniform(0, 2, rows)
        y, others = event < lost, {"time": np.minimum(event, lost)}
    elif kind == "counts":
        others = {"count": rng.poisson(np.exp(eta))}
        y = others["count"] > 0
    lacking = (rng.random(rows) < expit(-1.65 + y + 0.6 * exposed))[np.searchsorted(patient, patient)]
    confounder = np.where(lacking, np.nan, np.exp(value) if kind == "skewed" else value)
    return pd.DataFrame(
        {"y": y, "exposed": 1 * exposed, "confounder": confounder, "patient": patient, **others}
    )


def results(runs, kind="linear", first_seed=0, **options):
    formula, own = STUDIES[kind]
    found = []
    for seed in range(first_seed, first_seed + runs):
        fit = semireg.fit(
            formula, study(seed, kind), "mle", missing="impute", progress=False, seed=seed, **own | options
        )
        names = ["exposed", fit.params.index[-1]]
        lower, upper = fit.conf_int().loc[names].T.to_numpy()
        found.append([*fit.params[names], *((lower < [0, 1]) & (upper > [0, 1]))])
    return pd.DataFrame(
        found, columns=["exposure", "confounder", "exposure covered", "confounder covered"]
    ).mean()


def speed():
    """CPU seconds to impute, fit and pool the Pima data, the least of three tries."""
    path, formula = (
        Path(os.environ["SEMIREG_DATA"]) / "r" / "pima_missing.csv",
        "type ~ glu + bp + skin + bmi + age",
    )
    data = pd.read_csv(path)

    def ours(count, method):
        start = time.process_time()
        semireg.fit(formula, data, method, missing="impute", imputations=count, progress=False)
        return time.process_time() - start

    for count in (20, 100):
        script = f"""suppressMessages(library(mice)); d <- read.csv("{path}", stringsAsFactors = TRUE)
        run <- function() pool(with(mice(d, m = {count}, printFlag = FALSE), glm({formula}, binomial)))
        cat(min(replicate(3, sum(system.time(run())[1:2]))))"""
        mice = float(subprocess.check_output(["Rscript", "-e", script]))
        mle, tmvi = (min(ours(count, method) for _ in range(3)) for method in ("mle", "tmvi"))
        print(f"m={count}: mice {mice:.2f}, mle {mle:.3f} ({mice / mle:.1f} times), tmvi {tmvi:.2f}")


if __name__ == "__main__":
    name, runs, imputations = [*sys.argv[1:], None, None][:3]
    if name == "speed":
        speed()
    else:
        options = {"imputations": imputations and int(imputations)}
        print("study: mean coefficients of the exposure and the confounder, and the coverage of each")
        for kind in STUDIES if name == "all" else [name]:
            print(f"{kind}: {results(int(runs or 400), kind, **options).round(3).tolist()}", flush=True)
