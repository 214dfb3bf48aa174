"""A small table, and every way in which a table enters semireg."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import semireg

FORMULA = "y ~ age + dose + sex + site"


def clinic(n=240):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "age": rng.integers(20, 90, n),
            "dose": rng.integers(1, 40, n) / 10,
            "sex": rng.choice(["female", "male"], n),
            "site": rng.choice(["arm", "leg", "torso"], n),
        }
    )
    link = 0.04 * (frame.age - 55) + 0.6 * (frame.sex == "male") - 0.3 * frame.dose
    return frame.assign(y=(link + rng.logistic(size=n) > 0).astype(int))


def changed(data, column, cells):
    """``data`` with the cells at some positions of a column replaced."""
    values = data[column].to_numpy(object, copy=True)
    for position, cell in cells.items():
        values[position] = cell
    return data.assign(**{column: pd.Series(values, data.index, object)})


def mle(formula, data, **options):
    return semireg.fit(formula, data, "mle", **options)


def reloaded(fit, provide=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        fit.save(Path(folder) / "model", **options)
        return semireg.load(Path(folder) / "model", provide)


def _fit(formula, data, **options):
    return semireg.fit(formula, data, **options).predict().to_numpy()


def _cross_validate(formula, data, **options):
    return semireg.cross_validate(formula, data, 2, n_jobs=1, **options).predictions.dropna().to_numpy()


def _resample(formula, data, **options):
    return semireg.resample(formula, data, 1, n_jobs=1, **options).repeats.to_numpy()


def _select_inputs(formula, data, **options):
    settings = {"sizes": [1], "hidden": [0], "restarts": 1, "folds": 2, "n_jobs": 1}
    return semireg.select_inputs(formula, data, **settings, **options).best.predict().to_numpy()


def _each(name, entries):
    return pytest.mark.parametrize(name, entries.values(), ids=entries)


# Each gives an array of numbers that depends on the rows read.
fitting = _each(
    "train",
    {"fit": _fit, "cross_validate": _cross_validate, "resample": _resample, "select_inputs": _select_inputs},
)
predicting = _each(
    "apply",
    {
        "predict": lambda fit, data: fit.predict(data).to_numpy(),
        "evaluate": lambda fit, data: fit.evaluate(data)["estimate"].to_numpy(),
        "loaded": lambda fit, data: reloaded(fit).predict(data).to_numpy(),
    },
)
