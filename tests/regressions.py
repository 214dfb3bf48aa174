"""Small regressions of every family, built without a formula."""

from dataclasses import replace

import numpy as np
import pandas as pd
from cases import simulated

from semireg.data.table import Table
from semireg.families import FAMILIES
from semireg.families.base import Choices
from semireg.inference.regression import Block, Regression

_LINEAR, _OTHERS = (
    Block("linear", 2, 2.0),
    (Block("one", 3, 1.0, learnt=True), Block("two", 2, 3.0, learnt=True)),
)


def example(name, grouped=False):
    return example_with_rows(name, grouped)[0]


def example_with_rows(name, grouped=False):
    """With several predictors, the second has the last block."""
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(80), rng.normal(size=(80, 6))])
    offset, group = rng.normal(0, 0.2, 80), rng.permutation(80) % 16
    eta = design @ [0.2, 0.5, 0.4, -0.4, 0.3, 0.5, -0.3] + offset + grouped * rng.normal(0, 0.7, 16)[group]
    rows, kind = simulated(name, eta, rng), FAMILIES[name]
    table = Table({column: rows[column].to_numpy() for column in rows}, pd.RangeIndex(80))
    family = kind.learn(table, "y", Choices(censored=0 if kind.choices == ("censored",) else None))
    regression = Regression(
        family,
        family.encode(table, "y"),
        design,
        np.stack([offset, -offset]) if family.multi_predictor else offset,
        (_LINEAR, _OTHERS[0], replace(_OTHERS[1], predictor=int(family.multi_predictor))),
        prior_map=np.eye(2),
        prior_mean=np.zeros(2),
        start=np.zeros(2),
        effect_scale=1.0,
        group=group if grouped else None,
    )
    return regression, rows


def slopes(function, point, step=1e-5):
    """Central differences."""
    moves = step * np.eye(len(point))
    return np.array([(function(point + move) - function(point - move)) / (2 * step) for move in moves])


def somewhere(regression):
    return np.random.default_rng(0).normal(0, 0.3, regression.layout.size)
