"""What the simulations share."""

from numbers import Real

import numpy as np

from semireg.errors import SemiregError, check_count
from semireg.util.arrays import Array

MAX_ROWS = 10_000_000


def check_number(what: str, value: object, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise SemiregError(f"{what} must be a number from {least} to {most}, not {value!r}.")


def generator(seed: int) -> np.random.Generator:
    check_count("seed", seed, 0, 2**64 - 1)
    return np.random.default_rng(seed)


def logistic(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(x / 2)
