"""How often the default's 95% intervals cover hazard ratios and five-year survival, under a bathtub hazard.

    python benchmarks/coverage_survival.py [--runs N] [SETTING ...]

Deaths come early, with a falling hazard, or late, with a rising one. About half of the patients are censored.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from common import print_row

import semireg

EFFECTS = pd.Series({"age": 0.5, "treated": -0.5, "marker": 0.2})
PATIENTS = pd.DataFrame({"age": [0.0, 1.0], "treated": [1, 0], "marker": [1.0, 2.0]})
YEARS = 5
# The cumulative hazard is the sum of (years / scale) ** shape over these.
EARLY, LATE = (60.0, 0.5), (8.0, 4.0)
LONGEST_FOLLOW_UP = 11.3


class Setting(NamedTuple):
    rows: int
    runs: int
    step: float = 0.0  # times are rounded up to this


SETTINGS = {
    "100 patients": Setting(100, 200),
    "400 patients": Setting(400, 1000),
    "2,000 patients": Setting(2000, 1000),
    "400 patients, yearly visits": Setting(400, 300, 1.0),
}


def bathtub_times(eta, rng, step=0.0):
    death = np.min(
        [
            scale * (rng.exponential(size=len(eta)) * np.exp(-eta)) ** (1 / shape)
            for scale, shape in (EARLY, LATE)
        ],
        axis=0,
    )
    lost = rng.uniform(0, LONGEST_FOLLOW_UP, len(eta))
    if step:
        death, lost = (np.ceil(times / step) * step for times in (death, lost))
    return {"time": np.minimum(death, lost), "event": death <= lost}


def run(setting, seed):
    rng, rows = np.random.default_rng([seed, setting.rows]), setting.rows
    data = pd.DataFrame(
        {
            "age": rng.normal(size=rows),
            "treated": rng.integers(2, size=rows),
            "marker": rng.lognormal(0, 0.8, rows),
        }
    )
    data = data.assign(**bathtub_times((data @ EFFECTS).to_numpy(), rng, setting.step))
    start = time.process_time()
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = semireg.fit("Surv(time, event) ~ age + treated + marker", data, seed=seed, progress=False)
    limits, curves = fit.conf_int(), fit.predict(PATIENTS, times=YEARS, which="survival", interval=True)
    truth = np.exp(
        -sum((YEARS / scale) ** shape for scale, shape in (EARLY, LATE)) * np.exp(PATIENTS @ EFFECTS)
    )
    return {
        "Censored": 1 - data.event.mean(),
        **EFFECTS.between(limits[0], limits[1]),
        **dict(
            zip(
                ["Survival, low risk", "Survival, high risk"],
                truth.between(curves["lower", YEARS], curves["upper", YEARS]),
                strict=True,
            )
        ),
        "Estimate / truth": (fit.params / EFFECTS).mean(),
        "Warned": bool(caught),
        "Seconds": time.process_time() - start,
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("settings", nargs="*", choices=list(SETTINGS))
    parser.add_argument("--runs", type=int)
    asked = parser.parse_args()
    for number, name in enumerate(asked.settings or SETTINGS):
        runs = asked.runs or SETTINGS[name].runs
        means = pd.DataFrame(run(SETTINGS[name], seed) for seed in range(runs)).astype(float).mean()
        if not number:
            print_row("Setting", "Runs", *means.index, header=True)
        print_row(name, runs, *(f"{mean:.3f}" for mean in means))


if __name__ == "__main__":
    main()
