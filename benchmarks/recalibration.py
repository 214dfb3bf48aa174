"""``recalibrate`` at a second clinic: ``python benchmarks/recalibration.py [RUNS]``.

The model has 400 rows and 5 predictors. The second clinic has 1,000 rows and lower odds, and its effects are
multiplied by a slope. Real data follow if SEMIREG_DATA is set.
"""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import semireg

EFFECTS, FORMULA = np.array([0.8, -0.6, 0.4, 0.2, 0]), "y ~ x0 + x1 + x2 + x3 + x4"


def clinic(rng, rows, intercept, slope):
    x = rng.normal(size=(rows, len(EFFECTS)))
    risk = expit(intercept + slope * x @ EFFECTS)
    return pd.DataFrame(x).add_prefix("x").assign(risk=risk, y=rng.random(rows) < risk)


def run(seed, method, slope):
    rng = np.random.default_rng([seed, 8])
    fit = semireg.fit(FORMULA, clinic(rng, 400, -0.5, 1), method, progress=False)
    new, fresh = clinic(rng, 1000, -1.8, slope), clinic(rng, 2000, -1.8, slope)
    before, after = (
        own.predict(fresh, interval=True) for own in (fit, fit.recalibrate(new, slope=slope != 1))
    )
    covered = ((after["lower"] < fresh.risk) & (fresh.risk < after["upper"])).mean()
    return *(fresh.risk.sum() / own["mean"].sum() for own in (before, after)), covered


def real(folder):
    """Rotterdam's survival model in the German trial, all of which it is recalibrated on."""
    old, new = (pd.read_csv(folder / f"{name}_ra.csv") for name in ("rotterdam", "gbsg"))
    fit = semireg.fit("Surv(months, event) ~ age + meno + size_gt20 + np.log(nodes) + hormon", old, "mle")
    for name, own in {"before": fit, "after": fit.recalibrate(new)}.items():
        ratios = [
            own.evaluate(new, horizon=months)["estimate"]["observed_expected"] for months in (12, 24, 60)
        ]
        print(f"observed/expected at 1, 2 and 5 years, {name}: {np.round(ratios, 3)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", semireg.SemiregWarning)
    runs = int(sys.argv[1]) if sys.argv[1:] else 100
    print("method, slope: observed/expected before, after (its SD); coverage of the true risks")
    for method, slope in (("mle", 1), ("mle", 0.7), ("tmvi", 1), ("tmvi", 0.7)):
        found = np.array([run(seed, method, slope) for seed in range(runs)])
        before, after, covered = found.mean(0)
        print(
            f"{method}, {slope}: {before:.3f}, {after:.3f} ({found[:, 1].std():.3f}); {covered:.3f}",
            flush=True,
        )
    if folder := os.environ.get("SEMIREG_DATA"):
        real(Path(folder) / "r")
