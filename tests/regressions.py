"""Small regressions of every family, built without a formula."""

from dataclasses import replace

import numpy as np
import pandas as pd
from cases import simulated

from semireg.data.table import Table
from semireg.families import FAMILIES
from semireg.families.base import Choices
from semireg.inference.multilevel.covariance import Covariance
from semireg.inference.multilevel.grouping import Grouping
from semireg.inference.regression import Block, Regression

_LINEAR, _OTHERS = (
    Block("linear", 2, 2.0),
    (Block("one", 3, 1.0, learnt=True), Block("two", 2, 3.0, learnt=True)),
)
# Each grouping's number of groups, and the sizes of its correlated blocks. The 16 groups nest in the 4.
STRUCTURES = {
    "intercept": [(16, (1,))],
    "slope": [(16, (2,))],
    "crossed": [(16, (1,)), (5, (2,)), (4, (1,))],
    "wide": [(16, (3, 1, 1))],
}


def groupings(random, group, design, predictors):
    """The last effect of each adds to the last predictor."""
    found = []
    for count, sizes in STRUCTURES.get(random, ()):
        size = sum(sizes)
        codes = np.arange(80) % count if 16 % count else group % count
        found.append(
            Grouping(
                codes, design[:, :size], np.eye(size, dtype=int)[-1] * (predictors - 1), Covariance(sizes)
            )
        )
    return tuple(found)


def example(name, random=None):
    return example_with_rows(name, random)[0]


def example_with_rows(name, random=None):
    """With several predictors, the second has the last block. ``random`` is a key of ``STRUCTURES``."""
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(80), rng.normal(size=(80, 6))])
    offset, group = rng.normal(0, 0.2, 80), rng.permutation(80) % 16
    eta = (
        design @ [0.2, 0.5, 0.4, -0.4, 0.3, 0.5, -0.3] + offset + bool(random) * rng.normal(0, 0.7, 16)[group]
    )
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
        groupings=groupings(random, group, design, len(family.predictors)),
    )
    return regression, rows


def slopes(function, point, step=1e-5):
    """Central differences."""
    moves = step * np.eye(len(point))
    return np.array([(function(point + move) - function(point - move)) / (2 * step) for move in moves])


def somewhere(regression):
    return np.random.default_rng(0).normal(0, 0.3, regression.layout.size)
