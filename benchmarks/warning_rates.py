"""How often a default fit of a well-specified model warns, on normal and on log-normal inputs.

    python benchmarks/warning_rates.py [--runs 100] [--first-seed 1000]

Seeds below 1000 were used while designing the warnings.
"""

import argparse
import warnings
from collections import Counter

import numpy as np
import pandas as pd
from common import print_row

import semireg

FORMULAS = ("y ~ t + a + b + c", "y ~ t + s(a) + b + c", "y ~ t + mlp(a, b, c)")
OUTCOMES = {
    "bernoulli": lambda eta, rng: eta > rng.logistic(size=len(eta)),
    "gaussian": lambda eta, rng: rng.normal(eta),
    "poisson": lambda eta, rng: rng.poisson(np.exp(eta.clip(max=4))),
}


def codes(formula, skewed, seed):
    """Studies have 200 to 1,000 rows. Half have a binary outcome, and the rest are measurements or counts."""
    rng = np.random.default_rng(seed)
    rows, family = int(rng.integers(200, 1001)), ("bernoulli", "gaussian", "bernoulli", "poisson")[seed % 4]
    z = rng.normal(size=(rows, 3))
    data = pd.DataFrame(np.exp(z) if skewed else z, columns=["a", "b", "c"]).assign(
        t=rng.integers(2, size=rows)
    )
    curve = 0.1 * data.a if "(" not in formula else np.sin(z[:, 0])
    data["y"] = OUTCOMES[family]((curve + 0.1 * data.b + 0.5 * data.t - 1).to_numpy(), rng)
    with warnings.catch_warnings(record=True, action="always") as caught:
        semireg.fit(formula, data, family=family, seed=seed, progress=False)
    return {getattr(each.message, "code", each.category.__name__) for each in caught}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=1000)
    asked = parser.parse_args()
    print_row("Formula", "Inputs", "Fits that warn", "Codes", header=True)
    for formula in FORMULAS:
        for skewed in (False, True):
            found = [codes(formula, skewed, asked.first_seed + run) for run in range(asked.runs)]
            tally = ", ".join(
                f"`{code}` {count}" for code, count in Counter([*each for each in found]).items()
            )
            share = np.mean([bool(each) for each in found])
            print_row(f"`{formula}`", "log-normal" if skewed else "normal", f"{share:.0%}", tally)


if __name__ == "__main__":
    main()
