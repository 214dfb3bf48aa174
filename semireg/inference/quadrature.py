"""Gauss-Hermite rules for the mean of a function of standard normal variables."""

from functools import cache
from itertools import product

import numpy as np

from semireg.util.arrays import Array


@cache
def hermite(count: int) -> tuple[Array, Array]:
    """The nodes and weights for one variable."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()


@cache
def product_rule(counts: tuple[int, ...]) -> tuple[Array, Array]:
    """With so many nodes for each variable: the nodes, (variables, nodes), and their weights."""
    rules = [hermite(count) for count in counts]
    nodes, weights = (np.array(list(product(*(rule[i] for rule in rules)))) for i in range(2))
    return nodes.T, weights.prod(1)
