"""Coverage after multiple imputation: ``python benchmarks/imputation.py [runs]``.

The exposure has no effect. Its confounder is about 30% missing, at random, more often with the event.
"""

import sys

import numpy as np
import pandas as pd
from scipy.special import expit

import semireg

ROWS = 400


def study(seed):
    rng = np.random.default_rng(seed)
    confounder = rng.normal(size=ROWS)
    exposed = rng.random(ROWS) < expit(confounder)
    y = rng.random(ROWS) < expit(confounder - 0.5)
    lacking = rng.random(ROWS) < expit(-1.65 + y + 0.6 * exposed)
    return pd.DataFrame({"y": y, "exposed": 1 * exposed, "confounder": np.where(lacking, np.nan, confounder)})


def results(runs, **options):
    found = []
    for seed in range(runs):
        fit = semireg.fit(
            "y ~ exposed + confounder", study(seed), "mle", missing="impute", progress=False, **options
        )
        lower, upper = fit.conf_int().T.to_numpy()[:, 1:]
        found.append([fit.params["exposed"], *((lower < [0, 1]) & (upper > [0, 1]))])
    return pd.DataFrame(found, columns=["log odds ratio", "exposure covered", "confounder covered"]).mean()


if __name__ == "__main__":
    print(results(int(sys.argv[1]) if sys.argv[1:] else 400))
