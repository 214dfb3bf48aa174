"""Processor time and peak memory of each public call, at three sizes, on predictors where no rows merge.

Usage: python benchmarks/calls.py [a regular expression that a row's name must match]
"""

import re
import subprocess
import sys
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import peak_megabytes, print_row, seconds, timed
from matplotlib import pyplot

import semireg
from semireg.sklearn import Classifier

SIZES = (300, 3_000, 30_000)
LINEAR = "a + b + c + d + site"
WIDE_SHARE = 30  # a wide table has so many times fewer rows, and 1,500 columns
IMAGE_SHARE = 10  # and a table of images so many times fewer
OUTCOMES = {"survival": "Surv(time, died)", "binomial": "cbind(cases, 10 - cases)", "multinomial": "ordinal"}


@cache
def table(rows):
    rng = np.random.default_rng(21)
    data = pd.DataFrame(rng.normal(size=(rows, 4)), columns=list("abcd"))
    data = data.assign(site=rng.choice(list("pqrs"), rows), patient=np.arange(rows) // 5)
    eta = (
        0.6 * data.a + 0.5 * np.sin(2 * data.b) + 0.3 * data.c + rng.normal(0, 0.6, rows)[data.patient] - 0.5
    )
    return data.assign(
        bernoulli=eta > rng.logistic(size=rows),
        ordinal=np.digitize(eta + rng.logistic(size=rows), [-1, 0, 1]),
        gaussian=rng.normal(eta),
        poisson=rng.poisson(np.exp(eta)),
        negbinomial=rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, rows)),
        time=np.minimum(time := rng.weibull(1.3, rows) * np.exp(-eta / 1.3), lost := rng.uniform(0, 4, rows)),
        died=time < lost,
        cause=(time < lost) * rng.integers(1, 3, rows),
        entry=np.minimum(time, lost) * (np.arange(rows) % 3) / 4,
        cases=rng.binomial(10, 1 / (1 + np.exp(-eta))),
        copies=rng.integers(1, 5, rows),
        gappy=data.a.mask(rng.random(rows) < 0.1),
        rater=rng.integers(0, rows // 20, rows),
    )


@cache
def wide_table(rows):
    rng = np.random.default_rng(22)
    data = pd.DataFrame(rng.normal(size=(max(rows // WIDE_SHARE, 20), 1500))).add_prefix("x")
    return data.assign(y=data.iloc[:, :5].sum(axis=1) * 1.5 > rng.logistic(size=len(data)))


def fitting(terms=LINEAR, method="tmvi", family="bernoulli", outcome=None, **options):
    formula = f"{outcome or OUTCOMES.get(family, family)} ~ {terms}"
    return lambda rows: lambda: semireg.fit(formula, table(rows), method, family=family, **options)


def fitting_wide(method, **options):
    return lambda rows: lambda: semireg.fit("y ~ .", wide_table(rows), method, **options)


def using(call, **model):
    def prepare(rows):
        fit = fitting(**model)(rows)()
        return lambda: call(fit, table(rows))

    return prepare


def workflow(call):
    return lambda rows: lambda: call(f"bernoulli ~ {LINEAR}", table(rows))


@cache
def lesions(rows):
    return semireg.datasets.simulate_lesions(max(rows // IMAGE_SHARE, 100), seed=21, size=16)


def fitting_images(rows):
    return lambda: semireg.fit("malignant ~ age + cnn(image, size=16, epochs=3)", lesions(rows))


@cache
def image_fit():
    return fitting_images(SIZES[0])()


def using_images(call):
    return lambda rows: partial(call, image_fit(), lesions(rows))


def save_and_load(fit, _):
    with tempfile.TemporaryDirectory() as folder:
        fit.save(Path(folder) / "model")
        return semireg.load(Path(folder) / "model")


def interval(fit, data):
    return fit.predict(data, interval=True)


def risks(fit, data):
    return fit.predict(data, interval=True, times=[1])


def drawn(plot):
    """Figures are rendered too, and then closed."""

    def call(fit, data):
        plot(fit, data).figure.canvas.draw()
        pyplot.close("all")

    return call


def given_risks(call):
    def prepare(rows):
        data = table(rows)
        return lambda: call(data.bernoulli, 1 / (1 + np.exp(-data.a)))

    return prepare


def performance_tables(fit, data):
    return fit.roc_table(data), fit.calibration_table(data), fit.decision_table(data)


def pooling(rows):
    data = table(rows)
    fits = [semireg.fit(f"bernoulli ~ {LINEAR}", data.assign(a=data.gappy.fillna(a))) for a in range(5)]
    return lambda: semireg.pool(fits)


def classifier(rows):
    x, y = table(rows)[list("abcd")], table(rows).bernoulli
    return lambda: Classifier().fit(x, y).predict_proba(x)


RANDOM, SLOPE = f"{LINEAR} + (1 | patient)", f"{LINEAR} + (a | patient)"
COMPETING = {"family": "survival", "outcome": "Surv(time, cause, censored=0)"}
FAMILIES = ("ordinal", "gaussian", "poisson", "negbinomial", "binomial", "multinomial", "survival")
SITES = {"site": "p"}, {"site": "q"}

CALLS = {
    **{f"fit, `{m}`": fitting(method=m) for m in ("mle", "evidence_ard", "gauss_vi", "tmvi", "mcmc")},
    **{f"fit, `{f}`": fitting(family=f) for f in FAMILIES},
    "fit, competing risks": fitting(**COMPETING),
    "fit, delayed entry, `strata()`": fitting(
        "a + b + c + d + strata(site)", family="survival", outcome="Surv(entry, time, died)"
    ),
    "fit, frailty": fitting(RANDOM, family="survival"),
    "fit, `sigma=`": fitting(family="gaussian", sigma="~ a + site"),
    "fit, `weights=`": fitting(weights="copies"),
    "fit, `sampling_weights=`": fitting(sampling_weights="copies"),
    "fit, imputation": fitting("gappy + b + c + d + site", missing="impute"),
    "fit, `groups=`": fitting(groups="patient"),
    "fit, `mle`, `groups=`": fitting(method="mle", groups="patient"),
    "fit, `s()`": fitting("a + s(b) + c"),
    "fit, `ns()`": fitting("a + ns(b, df=4) + c"),
    "fit, `te()`": fitting("te(a, b) + c"),
    "fit, `mlp()`": fitting("a + mlp(b, c, d)"),
    "fit, random intercept": fitting(RANDOM),
    "fit, random slope": fitting(SLOPE),
    "fit, crossed intercepts": fitting(f"{RANDOM} + (1 | rater)"),
    "fit, wide, `evidence_ard`": fitting_wide("evidence_ard"),
    "fit, wide, a stated prior": fitting_wide("tmvi", prior=semireg.Normal(0, 0.05)),
    "fit, `cnn()`, 16 px, 3 epochs": fitting_images,
    "predict": using(lambda fit, data: fit.predict(data)),
    "predict, interval": using(interval),
    "predict, interval, `s()`": using(interval, terms="a + s(b) + c"),
    "predict, interval, `te()`": using(interval, terms="te(a, b) + c"),
    "predict, interval, `ordinal`": using(interval, family="ordinal"),
    "predict, interval, `multinomial`": using(interval, family="multinomial"),
    "predict, interval, `survival`": using(risks, family="survival"),
    "predict, interval, competing risks": using(risks, **COMPETING),
    "predict, interval, random intercept": using(interval, terms=RANDOM),
    "predict, interval, random slope": using(interval, terms=SLOPE),
    "predict, interval, `cnn()`": using_images(interval),
    "predict, restricted mean": using(
        lambda fit, data: fit.predict(data, which="rmst", times=[1]), family="survival"
    ),
    "predict, `by=`": using(lambda fit, data: fit.predict(data, by="patient")),
    "predict, new count": using(lambda fit, data: fit.predict(data, "prediction"), family="negbinomial"),
    "effects": using(lambda fit, data: fit.effects(data)),
    "marginal_effects": using(lambda fit, data: fit.marginal_effects(data)),
    "contrast, standardised": using(lambda fit, data: fit.contrast(*SITES, data=data, scale="difference")),
    "table": using(lambda fit, _: str(fit.table())),
    "anova": using(lambda fit, _: fit.anova()),
    "check, `ordinal`": using(lambda fit, _: fit.check(), family="ordinal"),
    "check, `survival`": using(lambda fit, _: fit.check(), family="survival"),
    "novelty": using(lambda fit, data: fit.novelty(data)),
    "evaluate": using(lambda fit, data: fit.evaluate(data)),
    "evaluate, `groups=`": using(lambda fit, data: fit.evaluate(data, groups="patient")),
    "evaluate, `survival`": using(lambda fit, data: fit.evaluate(data, horizon=1), family="survival"),
    "evaluate, `subgroups=`": using(lambda fit, data: fit.evaluate(data, subgroups="site")),
    "evaluate and threshold, held out": using(lambda fit, _: (fit.evaluate(), fit.threshold())),
    "evaluate, anyone's risks": given_risks(semireg.evaluate),
    "confusion": using(lambda fit, data: fit.confusion(data), family="multinomial"),
    "ROC, calibration and decision tables": using(performance_tables),
    "plot_roc": using(drawn(lambda fit, data: fit.plot_roc(data))),
    "plot_calibration": using(drawn(lambda fit, data: fit.plot_calibration(data))),
    "plot_decision": using(drawn(lambda fit, data: fit.plot_decision(data))),
    "plot_surface": using(drawn(lambda fit, _: fit.plot_surface()), terms="te(a, b) + c"),
    "plot_survival": using(drawn(lambda fit, data: fit.plot_survival(data, by="site")), family="survival"),
    "hazard_ratios": using(lambda fit, _: fit.hazard_ratios(), family="survival"),
    "sensitivity, history_table": using_images(lambda fit, _: (fit.sensitivity("age"), fit.history_table())),
    "image_shares": using_images(lambda fit, data: fit.image_shares(data)),
    "pool, 5 fits": pooling,
    "`Classifier`, fit and predict": classifier,
    "compare": using(lambda fit, data: semireg.compare({"one": fit, "two": fit}, data)),
    "recalibrate": using(lambda fit, data: fit.recalibrate(data, slope=True)),
    "summary, odds_ratios": using(lambda fit, _: (str(fit.summary()), fit.odds_ratios())),
    "save, load": using(save_and_load),
    "validate, 20 repeats": workflow(lambda formula, data: semireg.validate(formula, data, repeats=20)),
    "cross_validate": workflow(semireg.cross_validate),
    "cross_validate, by centre": workflow(
        lambda _, data: semireg.cross_validate("bernoulli ~ a + b + c + d", data, folds="site")
    ),
    "resample, 10 repeats": workflow(lambda formula, data: semireg.resample(formula, data, repeats=10)),
    "select_inputs, small grid": workflow(
        lambda formula, data: semireg.select_inputs(
            formula, data, sizes=(3, 4), hidden=(0, 2), restarts=2, folds=3
        )
    ),
}


if __name__ == "__main__":
    warnings.simplefilter("ignore", semireg.SemiregWarning)
    print_row(
        "Call", *(f"{rows:,} rows" for rows in SIZES), "Time grows", "Peak MB", "Memory grows", header=True
    )
    for name, prepare in CALLS.items():
        if sys.argv[1:] and not re.search(sys.argv[1], name):
            continue
        works = [prepare(rows) for rows in SIZES]
        works[0]()  # the first call imports what it needs
        times = [timed(work, 5, 0.5)[0] for work in works]
        usual, large = map(peak_megabytes, works[1:])
        print_row(
            name, *map(seconds, times), f"{times[2] / times[1]:.1f}", f"{large:.0f}", f"{large / usual:.1f}"
        )
    print(
        "\nimport semireg:",
        seconds(timed(lambda: subprocess.run([sys.executable, "-c", "import semireg"], check=True))[0]),
    )
