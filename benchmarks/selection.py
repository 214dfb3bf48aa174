"""Whether select_inputs finds known inputs, and how it does on the ovarian table.

python benchmarks/selection.py simulated [first seed] [seeds]
SEMIREG_DATA=... python benchmarks/selection.py ovarian [workers]
"""

import sys
import time

import numpy as np
import pandas as pd
from common import data_folder
from scipy.special import expit
from sklearn.model_selection import train_test_split

import semireg


def simulate(seed: int, rows: int = 1000) -> tuple[pd.DataFrame, set[str]]:
    """Five of 40 inputs matter: two linearly, one as a square, and two only through their product."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(rows, 40)), columns=[f"x{i:02}" for i in range(40)])
    real = list(rng.choice(data.columns, 5, replace=False))
    a, b, c, d, e = data[real].to_numpy().T
    return data.assign(y=rng.random(rows) < expit(a - b + (c**2 - 1) + 1.5 * d * e)), set(real)


def simulated(first: int = 0, seeds: int = 10) -> None:
    kept = 0
    for seed in range(first, first + seeds):
        (data, real), start = simulate(seed), time.process_time()
        found = semireg.select_inputs("y ~ .", data, seed=seed)
        kept += real <= set(found.inputs)
        print(
            f"seed {seed}: {len(real & set(found.inputs))} of 5 among {len(found.inputs)} inputs, "
            f"{found.hidden} hidden, {time.process_time() - start:.0f} s of CPU",
            flush=True,
        )
    print(f"all five kept in {kept} of {seeds} seeds")


def ovarian(workers: int = 1) -> None:
    data = pd.read_csv(data_folder() / "tabular" / "ovarian.csv")
    data = data.drop(columns=["SUBJECT_ID", "CA72-4", "NEU"])
    for marker in ("AFP", "CA125", "CA19-9"):  # a censored value stands at its limit
        data[marker] = pd.to_numeric(data[marker].str.strip().str.lstrip("<>"))
    data = data.dropna()
    train, test = train_test_split(data, test_size=0.3, stratify=data["TYPE"], random_state=0)
    start, cpu = time.perf_counter(), time.process_time()
    found = semireg.select_inputs("TYPE ~ .", train, event=0, n_jobs=workers)
    print(f"{len(train)} of {len(data)} rows: {time.perf_counter() - start:.0f} s with {workers} worker(s)")
    print(f"CPU of this process: {time.process_time() - cpu:.0f} s\n{found}")
    print(found.best.evaluate(test, threshold=found.threshold).round(3))
    both = semireg.compare({"perceptron": found.perceptron, "network": found.network}, test)
    print(both.xs("auc", level="score").round(3).to_string())


if __name__ == "__main__":
    {"simulated": simulated, "ovarian": ovarian}[sys.argv[1]](*map(int, sys.argv[2:]))
