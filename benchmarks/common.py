"""Data and timing that the benchmarks share."""

import os
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd


def data_folder():
    if "SEMIREG_DATA" not in os.environ:
        sys.exit("Set SEMIREG_DATA to the folder of real data; data-raw/README.md says how to fill it.")
    return Path(os.environ["SEMIREG_DATA"])


def isic_path():
    return data_folder() / "isic2020" / "ISIC_2020_Training_GroundTruth.csv"


def isic():
    data = pd.read_csv(isic_path()).rename(
        columns={"age_approx": "age", "anatom_site_general_challenge": "site"}
    )
    return data.dropna(subset=["age", "sex", "site"])[["target", "age", "sex", "site", "patient_id"]]


def continuous(rows, columns, seed=11):
    """A logistic outcome on normal predictors, so that no two rows merge."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    y = x @ rng.normal(0, 0.3, columns) - 1 > rng.logistic(size=rows)
    data = pd.DataFrame(x).add_prefix("x")
    return "y ~ " + " + ".join(data), data.assign(y=y.astype(int))


def processor_time():
    """With that of the child processes that have ended, such as Stan's."""
    return time.process_time() + sum(os.times()[2:4])


def timed(work, repeats=5, budget=3.0, clock=processor_time):
    """The best time of up to ``repeats`` runs in about ``budget`` seconds, and the last result."""
    times = []
    while not times or (len(times) < repeats and sum(times) < budget):
        start = clock()
        result = work()
        times.append(clock() - start)
    return min(times), result


def peak_megabytes(work):
    """The most that Python and NumPy allocate at once; not what torch or child processes do."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def seconds(value):
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def print_row(*cells, header=False):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if header:
        print("|" + "---|" * len(cells))
