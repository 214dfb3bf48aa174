"""The AUC that ``validate`` gives, against the truth: ``python benchmarks/optimism.py [RUNS]``.

The truth is the AUC of the fit to all rows in new patients. Only the first predictor has an effect.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import semireg

REPEATS, NEW_ROWS = 25, 20_000
# Patients, rows a patient, predictors, the intercept, and the log odds ratio per SD.
DESIGNS = {
    "noise, 5 predictors": (200, 1, 5, 0, 0),
    "noise, 10 predictors": (200, 1, 10, 0, 0),
    "noise, 20 predictors": (200, 1, 20, 0, 0),
    "noise, 5 predictors, 25 events": (200, 1, 5, -2, 0),
    "noise, 5 predictors, 100 patients of 3 rows": (100, 3, 5, 0, 0),
    "weak, 10 predictors": (200, 1, 10, 0, 0.5),
    "strong, 10 predictors": (200, 1, 10, 0, 1.5),
}


def sample(rng, patients, each, predictors, intercept, effect):
    """A patient's rows share the outcome and half of each predictor's variance."""
    own, patient = rng.normal(size=(patients, predictors)), np.arange(patients).repeat(each)
    y = rng.random(patients) < expit(intercept + effect * own[:, 0])
    x = own if each == 1 else (own[patient] + rng.normal(size=(len(patient), predictors))) / np.sqrt(2)
    return pd.DataFrame(x).add_prefix("x").assign(y=y[patient], patient=patient)


def run(seed, design):
    rng, groups = np.random.default_rng([seed, 7]), "patient" if design[1] > 1 else None
    data, new = sample(rng, *design), sample(rng, NEW_ROWS, 1, *design[2:])
    formula = "y ~ " + " + ".join(data.filter(like="x"))
    table = semireg.validate(formula, data, REPEATS, groups, method="mle", seed=seed, progress=False)
    apparent, _, corrected = table.loc["auc"]
    truth = roc_auc_score(new.y, semireg.fit(formula, data, "mle").predict(new))
    return truth, apparent, apparent - table.attrs["plain_optimism"]["auc"], corrected


if __name__ == "__main__":
    warnings.simplefilter("ignore", semireg.SemiregWarning)
    runs = int(sys.argv[1]) if sys.argv[1:] else 60
    print("design: truth, apparent, plain, corrected; its standard error; RMSE plain, corrected")
    for name, design in DESIGNS.items():
        found = np.array([run(seed, design) for seed in range(runs)])
        errors = found[:, 2:] - found[:, :1]
        se, rmse = errors[:, 1].std() / np.sqrt(runs), np.sqrt((errors**2).mean(0))
        print(f"{name}: {found.mean(0).round(3)}; {se:.3f}; {rmse.round(3)}", flush=True)
