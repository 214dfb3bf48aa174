"""Small regressions of every family, built without a formula."""

import numpy as np

from semireg.families import FAMILIES
from semireg.inference.regression import Block, Regression


def example(name, grouped=False):
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(80), rng.normal(size=(80, 6))])
    offset, group = rng.normal(0, 0.2, 80), rng.permutation(80) % 16
    eta = design @ [0.2, 0.5, 0.4, -0.4, 0.3, 0.5, -0.3] + offset + grouped * rng.normal(0, 0.7, 16)[group]
    y = {
        "bernoulli": eta > rng.logistic(size=80),
        "ordinal": np.digitize(eta + rng.logistic(size=80), [-1, 0, 1.5]),
        "gaussian": rng.normal(eta),
        "poisson": rng.poisson(np.exp(eta)),
        "negbinomial": rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, 80)),
    }[name].astype(float)
    family = FAMILIES[name](*{"bernoulli": ("0", "1"), "ordinal": (tuple("0123"), True)}.get(name, ()))
    blocks = (Block("linear", 2, 2.0), Block("one", 3, 1.0, learnt=True), Block("two", 2, 3.0, learnt=True))
    return Regression(
        family,
        y,
        design,
        offset,
        blocks,
        np.eye(2),
        np.zeros(2),
        np.zeros(2),
        1.0,
        group if grouped else None,
    )
