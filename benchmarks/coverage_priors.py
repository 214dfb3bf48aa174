"""Bias and coverage of the default prior under tmvi, beside maximum likelihood.

    python benchmarks/coverage_priors.py {hard,grid} [--runs 400] [--first-seed 1000] [--only TEXT]

Seeds below 1000 were used while designing the prior.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd
from common import print_row
from scipy.special import expit

import semireg


def long_tail(rng):
    data = pd.DataFrame({"x": 30 * np.exp(2 * rng.normal(size=300)), "age": rng.normal(55, 12, 300)})
    eta = -2 + 0.02 * data.x + 0.02 * (data.age - 55)
    return data.assign(y=rng.random(300) < expit(eta)), "bernoulli", {"x": 0.02}


def few_events(rng):
    data = pd.DataFrame(rng.normal(size=(200, 15))).add_prefix("x")
    return data.assign(y=rng.random(200) < expit(-1.8 + data.x0 + 0.5 * data.x1)), "bernoulli", {"x0": 1.0}


def rare_exposure(rng, effect, share=0.08):
    data = pd.DataFrame({"x": 1.0 * (np.arange(300) < 300 * share), "z": rng.normal(size=300)})
    eta = -2 + effect * data.x + 0.5 * data.z
    return data.assign(y=rng.random(300) < expit(eta)), "bernoulli", {"x": effect}


def many_classes(rng):
    x = rng.normal(size=80)
    y = np.digitize(x + rng.logistic(size=80), np.linspace(-3.5, 3.5, 31))
    return pd.DataFrame({"x": x, "y": y}), "ordinal", {"x": 1.0}


HARD = {
    "Log-normal marker, log SD 2, 300 rows": long_tail,
    "15 predictors, 38 events": few_events,
    "Exposure in 24 of 300 rows": partial(rare_exposure, effect=1.0),
    "The same with no effect": partial(rare_exposure, effect=0.0),
    "Exposure in 6 of 300 rows, no effect": partial(rare_exposure, effect=0.0, share=0.02),
    "Ordinal, 80 rows in about 29 classes": many_classes,
}

SLOPES = {"normal": 0.6, "log_normal": 0.25, "rare": 0.8}
NOISE = 5
# How each outcome is drawn, and about how many rows give one event. An event of an ordinal outcome is a row
# in the highest of four classes, that of a count one unit, and that of a measurement a row.
OUTCOMES = {
    "bernoulli": (lambda eta, rng: eta - 2.1 > rng.logistic(size=len(eta)), 5),
    "ordinal": (lambda eta, rng: np.digitize(eta + rng.logistic(size=len(eta)), [-0.5, 0.8, 2.1]), 5),
    "poisson": (lambda eta, rng: rng.poisson(np.exp(eta - 2.3)), 4),
    "negbinomial": (lambda eta, rng: rng.poisson(np.exp(eta - 2.3) * rng.gamma(2, 0.5, len(eta))), 4),
    "gaussian": (lambda eta, rng: rng.normal(eta), 1),
}


def ordinary(rng, family, events):
    draw, rows_an_event = OUTCOMES[family]
    rows = events * rows_an_event * (len(SLOPES) + NOISE)
    data = pd.DataFrame(rng.normal(size=(rows, NOISE))).add_prefix("noise")
    data = data.assign(
        normal=rng.normal(size=rows),
        log_normal=rng.lognormal(0, 0.8, rows),
        rare=1.0 * (np.arange(rows) < 0.08 * rows),
    )
    eta = sum(slope * data[name].to_numpy() for name, slope in SLOPES.items())
    return data.assign(y=draw(eta, rng)), family, SLOPES


GRID = {
    f"`{family}`, {events}": partial(ordinary, family=family, events=events)
    for family in OUTCOMES
    for events in (3, 10, 50)
}


def run(simulate, seed):
    data, family, truth = simulate(np.random.default_rng(seed))
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = semireg.fit("y ~ .", data, family=family, seed=seed)
    try:
        peer = semireg.fit("y ~ .", data, "mle", family=family).conf_int().diff(axis=1)[1]
    except semireg.SemiregError:  # separation
        peer = pd.Series(np.nan, list(truth))
    predicted = fit.fittedvalues.to_numpy()
    predicted = predicted @ np.unique(data.y) if predicted.ndim == 2 else predicted
    limits = fit.conf_int()
    for name, value in truth.items():
        lower, upper = limits.loc[name]
        yield {
            "name": name,
            "truth": value,
            "estimate": fit.params[name],
            "covers": lower <= value <= upper,
            "width": (upper - lower) / peer[name],
            "mean": predicted.mean() / data.y.mean(),
            "warns": bool(caught),
        }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("study", choices=["hard", "grid"])
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--only", default="")
    asked = parser.parse_args()
    warnings.simplefilter("ignore", semireg.SemiregWarning)
    headings = "Setting", "Truth", "Mean estimate", "Coverage", "Width over `mle`", "Predicted over observed"
    print_row(*headings, "Warns", header=True)
    for setting, simulate in (HARD if asked.study == "hard" else GRID).items():
        if asked.only not in setting:
            continue
        seeds = range(asked.first_seed, asked.first_seed + asked.runs)
        found = pd.DataFrame([row for seed in seeds for row in run(simulate, seed)])
        each = found.groupby("name", sort=False)
        columns = each.truth.first(), each.estimate.mean(), each.covers.mean(), each.width.median()
        cells = [", ".join(f"{value:.3g}" for value in column) for column in columns]
        print_row(setting, *cells, f"{found['mean'].mean():.3f}", f"{found.warns.mean():.3f}")


if __name__ == "__main__":
    main()
