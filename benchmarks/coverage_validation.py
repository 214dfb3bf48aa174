"""Whether cut-offs give new patients their sensitivity, and intervals of the AUC cover it.

Usage: python benchmarks/coverage_validation.py [study ...]
The studies are cut-offs, few-events, groups, cross-validation, images and seeds.
"""

import sys
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from common import print_row
from scipy.special import expit, logit, ndtri
from scipy.stats import rankdata

import semireg
from semireg.datasets import simulate_lesions
from semireg.evaluation.intervals import Sampling
from semireg.evaluation.metrics import concordance

POPULATION = 20_000  # new patients, on whom a fit's true performance is found


@dataclass(frozen=True)
class Design:
    """A logistic outcome that depends on the first predictor. A patient's rows share most of everything."""

    rows: int
    predictors: int
    slope: float
    intercept: float
    skewed: bool = False
    rows_each: int = 1
    binary: bool = False

    @property
    def formula(self):
        return "y ~ " + " + ".join(f"x{i}" for i in range(self.predictors))

    @property
    def groups(self):
        return "patient" if self.rows_each > 1 else None

    def draw(self, rng, rows=None):
        rows = rows or self.rows
        patient = np.arange(rows) // self.rows_each
        x, noise = rng.normal(size=(rows, self.predictors)), rng.logistic(size=rows)
        if self.groups:
            x = 0.9 * x[patient] + 0.44 * rng.normal(size=x.shape)
            noise = 0.9 * noise[patient] + 0.44 * rng.logistic(size=rows)
        if self.skewed:
            x = (np.exp(x) - 1.65) / 2.16
        if self.binary:
            x = (x > 0) * 1.0
        y = self.intercept + self.slope * x[:, 0] > noise
        return pd.DataFrame(x).add_prefix("x").assign(y=y.astype(int), patient=patient)

    def fit(self, data):
        return semireg.fit(self.formula, data, "mle", groups=self.groups)


def auc(y, score):
    events = np.asarray(y) == 1
    return (rankdata(score)[events].mean() - (events.sum() + 1) / 2) / (~events).sum()


def risks(fit, data):
    return expit(fit.params.iloc[0] + data[fit.params.index[1:]].to_numpy() @ fit.params.to_numpy()[1:])


def errors(scores, truth):
    """Those of the AUC's estimate and of its two limits."""
    return scores.loc["auc"].to_numpy() - truth


def coverage(estimate, lower, upper):
    """With the mean width, over that of the narrowest fixed interval that covers in 95% of the runs."""
    return ((lower <= 0) & (upper >= 0)).mean(), (upper - lower).mean() / (
        2 * np.quantile(abs(estimate), 0.95)
    )


def repeat(design, runs, study):
    """The events, and what ``study`` returns, for each run. ``mle`` refuses separation, which is redrawn."""
    rng, found = np.random.default_rng(14), []
    population = design.draw(rng, POPULATION * design.rows_each).iloc[:: design.rows_each]
    while len(found) < runs:
        data = design.draw(rng)
        try:
            with warnings.catch_warnings(action="ignore", category=semireg.SemiregWarning):
                found.append([data.y.sum(), *study(data, population)])
        except semireg.SemiregError:
            if len(found) == 0:
                raise
    return np.transpose(found)


def cut_offs(design, runs):
    """Events; and new patients' sensitivity at ``threshold``, and at the training events' own quantile."""

    def study(data, population):
        fit = design.fit(data)
        new, own = risks(fit, population[population.y == 1]), np.sort(risks(fit, data[data.y == 1]))
        return (new >= fit.threshold(data, 0.9)).mean(), (new >= own[len(own) // 10]).mean()

    return repeat(design, runs, study).mean(1)


def few_events(events, others, truth, shape, runs):
    """Coverage of ours, of DeLong's and of its logit form; and our mean width over the last's."""
    rng, y, found = np.random.default_rng(14), (np.arange(events + others) < events) * 1.0, []
    for _ in range(runs):
        if shape == "exponential":
            score = rng.exponential(np.where(y, truth / (1 - truth), 1))
        else:
            sd = {"normal": 1, "events' SD doubled": 2}[shape]
            score = rng.normal(y * ndtri(truth) * np.hypot(1, sd), np.where(y, sd, 1))
        with np.errstate(all="ignore"):
            metric = concordance(y, score)
            value, reach = metric.estimate, np.array([-1.96, 1.96]) * np.linalg.norm(metric.influence)
            on_logit = np.nan_to_num(expit(logit(value) + reach / (value * (1 - value))), nan=value)
            found.append([Sampling(y, None, 0.05, 0.0).interval(metric, None), value + reach, on_logit])
    lower, upper = np.transpose(found)
    ours, _, reference = (upper - lower).mean(1)
    return *((lower <= truth) & (truth <= upper)).mean(1), ours / reference


def groups(design, runs):
    """Events; and coverage and width on test rows by default, then with the rows taken as independent."""
    fit = design.fit(design.draw(np.random.default_rng(0), 200 * design.rows_each))

    def study(data, population):
        truth = auc(population.y, risks(fit, population))
        return *errors(fit.evaluate(data), truth), *errors(fit.evaluate(data, groups=False), truth)

    return of_two(*repeat(design, runs, study))


def of_two(events, *found):
    return events.mean(), *coverage(*found[:3]), *coverage(*found[3:])


def cross_validation(design, runs):
    """Events; coverage of the whole fit's AUC, and width, by ``cross_validate`` and then ``evaluate()``."""

    def study(data, population):
        fit = design.fit(data)
        truth = auc(population.y, risks(fit, population))
        options = {"groups": design.groups, "method": "mle", "progress": False}
        found = semireg.cross_validate(design.formula, data, **options).scores
        return *errors(found, truth), *errors(fit.evaluate(), truth)

    return of_two(*repeat(design, runs, study))


def image_fits(samples, seeds):
    """For each sample: its training and test rows, and a fit under each seed."""
    formula = "malignant ~ cnn(image, size=8, epochs=12)"
    for sample in range(samples):
        train, test = (simulate_lesions(n, 2 * sample + i, size=8) for i, n in enumerate((250, 600)))
        yield train, test, [semireg.fit(formula, train, "mle", seed=k, progress=False) for k in range(seeds)]


def image_cut_offs(samples, seeds):
    """New patients' sensitivity at ``threshold(train)``, and at the quantile of ``predict(train)``."""
    found = []
    for train, test, fits in image_fits(samples, seeds):
        for fit in fits:
            new, own = (np.sort(fit.predict(rows[rows.malignant == 1])) for rows in (test, train))
            found.append([(new >= fit.threshold(train)).mean(), (new >= own[len(own) // 10]).mean()])
    return np.mean(found, axis=0)


def image_seeds(samples, seeds):
    """For each score, the share of the pairs of seeds that differ at the 5% level."""
    p_values = [
        semireg.compare(dict(enumerate(fits[first:])), test)["p_value"].dropna()
        for _, test, fits in image_fits(samples, seeds)
        for first in range(seeds - 1)
    ]
    return (pd.concat(p_values) < 0.05).groupby("score", sort=False).mean()


CUT_OFFS = {
    "3 predictors": Design(120, 3, 1.5, -2.0),
    "10 predictors": Design(200, 10, 1.5, -2.0),
    "5 log-normal predictors": Design(200, 5, 1.5, -2.0, skewed=True),
    "5 predictors, 60 patients of 4 rows": Design(240, 5, 1.5, -1.5, rows_each=4),
    "5 predictors, 1,000 rows": Design(1000, 5, 1.5, -2.0),
}
FEW_EVENTS = [
    (16, 184, 0.93, "normal"),
    (16, 48, 0.93, "normal"),
    (16, 184, 0.93, "events' SD doubled"),
    (16, 184, 0.93, "exponential"),
    (8, 100, 0.85, "normal"),
    (40, 160, 0.97, "normal"),
    (150, 450, 0.85, "normal"),
]
GROUPS = {
    "60 patients of 6 rows": Design(360, 2, 1.5, -1.0, rows_each=6),
    "20 patients of 10 rows": Design(200, 2, 1.5, -1.0, rows_each=10),
    "200 patients of 4 rows, log-normal": Design(800, 2, 1.5, -1.0, skewed=True, rows_each=4),
}
CROSS_VALIDATION = {
    "5 predictors of noise": Design(200, 5, 0.0, -1.0),
    "10 predictors, weak": Design(200, 10, 0.5, -1.0),
    "5 predictors, strong": Design(200, 5, 1.5, -2.0),
    "5 log-normal predictors": Design(200, 5, 1.0, -1.5, skewed=True),
    "1 binary predictor": Design(200, 1, 1.0, -1.5, binary=True),
    "3 binary predictors": Design(200, 3, 1.0, -1.5, binary=True),
    "3 predictors, 80 rows": Design(80, 3, 1.0, -1.0),
    "3 predictors, 50 patients of 4 rows": Design(200, 3, 1.0, -1.0, rows_each=4),
}


def print_designs(study, designs, *columns):
    print_row("Design", "Events", *columns, header=True)
    for name, design in designs.items():
        events, *found = study(design, 200)
        print_row(name, f"{events:.0f}", *(f"{value:.3f}" for value in found))


if __name__ == "__main__":
    warnings.simplefilter("ignore", semireg.SemiregWarning)
    wanted = sys.argv[1:] or ["cut-offs", "few-events", "groups", "cross-validation", "images", "seeds"]
    if "cut-offs" in wanted:
        print_designs(cut_offs, CUT_OFFS, "`threshold`", "The training quantile")
    if "few-events" in wanted:
        print_row("Events", "Others", "AUC", "Scores", "semireg", "DeLong", "Logit", "Width", header=True)
        for setting in FEW_EVENTS:
            print_row(*setting, *(f"{value:.3f}" for value in few_events(*setting, 1000)))
    if "groups" in wanted:
        print_designs(groups, GROUPS, "Default", "Width", "`groups=False`", "Width")
    if "cross-validation" in wanted:
        print_designs(
            cross_validation, CROSS_VALIDATION, "`cross_validate`", "Width", "`evaluate()`", "Width"
        )
    if "images" in wanted:
        print("Sensitivity {:.3f}; at the quantile of predict(train), {:.3f}".format(*image_cut_offs(70, 3)))
    if "seeds" in wanted:
        print(f"Share of 210 pairs of seeds with p < 0.05:\n{image_seeds(21, 5).round(3)}")
