"""Time and peak memory of each public call, at three sizes, on continuous predictors where no rows merge.

Usage: python benchmarks/calls.py [part of a row's name]
"""

import subprocess
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from common import peak_megabytes, print_row, seconds, timed

import semireg

SIZES = (300, 3_000, 30_000)
LINEAR = "a + b + c + d + site"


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
    )


def fitting(terms=LINEAR, method="tmvi", family="bernoulli", **options):
    return lambda rows: (
        lambda: semireg.fit(f"{family} ~ {terms}", table(rows), method, family=family, **options)
    )


def using(call, **model):
    def prepare(rows):
        fit = fitting(**model)(rows)()
        return lambda: call(fit, table(rows))

    return prepare


def workflow(call):
    return lambda rows: lambda: call(f"bernoulli ~ {LINEAR}", table(rows))


@cache
def lesions(rows):
    return semireg.datasets.simulate_lesions(rows, seed=21, size=16)


def fitting_images(rows):
    return lambda: semireg.fit("malignant ~ age + cnn(image, size=16, epochs=3)", lesions(rows))


def predicting_images(rows):
    fit = fitting_images(SIZES[0])()
    return lambda: fit.predict(lesions(rows), interval=True)


def save_and_load(fit, _):
    with tempfile.TemporaryDirectory() as folder:
        fit.save(Path(folder) / "model")
        return semireg.load(Path(folder) / "model")


def interval(fit, data):
    return fit.predict(data, interval=True)


CALLS = {
    **{f"fit, `{m}`": fitting(method=m) for m in ("mle", "evidence_ard", "gauss_vi", "tmvi", "mcmc")},
    **{f"fit, `{f}`": fitting(family=f) for f in ("ordinal", "gaussian", "poisson", "negbinomial")},
    "fit, `groups=`": fitting(groups="patient"),
    "fit, `s()`": fitting("a + s(b) + c"),
    "fit, `mlp()`": fitting("a + mlp(b, c, d)"),
    "fit, random intercept": fitting(LINEAR + " + (1 | patient)"),
    "fit, `cnn()`, 16 px, 3 epochs": fitting_images,
    "predict": using(lambda fit, data: fit.predict(data)),
    "predict, interval": using(interval),
    "predict, interval, `s()`": using(interval, terms="a + s(b) + c"),
    "predict, interval, `ordinal`": using(interval, family="ordinal"),
    "predict, interval, random intercept": using(interval, terms=LINEAR + " + (1 | patient)"),
    "predict, interval, `cnn()`": predicting_images,
    "predict, new count": using(lambda fit, data: fit.predict(data, "prediction"), family="negbinomial"),
    "effects": using(lambda fit, data: fit.effects(data)),
    "marginal_effects": using(lambda fit, data: fit.marginal_effects(data)),
    "novelty": using(lambda fit, data: fit.novelty(data)),
    "evaluate": using(lambda fit, data: fit.evaluate(data)),
    "evaluate, `groups=`": using(lambda fit, data: fit.evaluate(data, groups="patient")),
    "compare": using(lambda fit, data: semireg.compare({"one": fit, "two": fit}, data)),
    "summary, odds_ratios": using(lambda fit, _: (str(fit.summary()), fit.odds_ratios())),
    "save, load": using(save_and_load),
    "cross_validate": workflow(semireg.cross_validate),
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
        if sys.argv[1:] and sys.argv[1] not in name:
            continue
        works = [prepare(rows) for rows in SIZES]
        times = [timed(work, 5, 1.0)[0] for work in works]
        usual, large = map(peak_megabytes, works[1:])
        print_row(
            name, *map(seconds, times), f"{times[2] / times[1]:.1f}", f"{large:.0f}", f"{large / usual:.1f}"
        )
    print(
        "\nimport semireg:",
        seconds(timed(lambda: subprocess.run([sys.executable, "-c", "import semireg"], check=True))[0]),
    )
