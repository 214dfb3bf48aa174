"""Processor time and peak memory on tables of many columns. Each case runs in a process of its own.

Usage: python benchmarks/wide.py [a case's name]
"""

import resource
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
from common import print_row, seconds, timed

import semireg

STRONG = ["x0", "x1", "x2", "x3", "x4"]


def table(rows, columns, effect, seed=31):
    """Five strong inputs among noise."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")
    return data.assign(y=effect * (data[STRONG] @ [1, -1, 1, -1, 1]) > rng.logistic(size=rows))


def once(work):
    return timed(work, 1)


def fitting(data, method="tmvi", formula="y ~ .", **options):
    return once(lambda: semireg.fit(formula, data, method, progress=False, **options))


def warnings_of(fit):
    return ", ".join(notice.code for notice in fit._state.details.notices) or "no warning"


def long_mle():
    took, fit = fitting(table(10_000, 1500, 0.5), "mle")
    return "`mle`, 10,000 x 1,500", took, warnings_of(fit)


def long_tmvi():
    took, fit = fitting(table(10_000, 1500, 0.5))
    return "`tmvi`, 10,000 x 1,500", took, warnings_of(fit)


def square():
    data = table(220, 200, 0.5)
    (took, fit), exact = fitting(data), semireg.fit("y ~ .", data, semireg.MCMC(4, 2500), progress=False)
    errors = (fit.conf_int() - exact.conf_int()).abs().div(exact.bse, axis=0).to_numpy()
    return (
        "`tmvi`, 220 x 200",
        took,
        f"limits off `mcmc`'s by {errors.mean():.2f} SD, at most {errors.max():.2f}",
    )


def sparse():
    took, fit = fitting(table(200, 5000, 1.5), "evidence_ard")
    ranking = fit.relevance()
    ranks = ", ".join(map(str, sorted(ranking["rank"][STRONG])))
    return (
        "`evidence_ard`, 200 x 5,000",
        took,
        f"the strong inputs rank {ranks}; {(~ranking.pruned).sum()} are kept",
    )


def ridge():
    took, fit = fitting(table(200, 5000, 1.5), prior=semireg.Normal(0, 0.05))
    return "`tmvi`, a stated prior, 200 x 5,000", took, warnings_of(fit)


def marginal():
    fit = fitting(data := table(10_000, 1000, 0.5), "evidence_ard", prior=semireg.Normal(0, 1))[1]
    return (
        "`marginal_effects` of a posterior, 10,000 x 1,000",
        once(lambda: fit.marginal_effects(data))[0],
        "",
    )


def network():
    def bent(rows, seed):
        data = table(rows, 100, 0, seed)
        eta = data.x0 + np.sin(2 * data.x1) + data.x2 * data.x3 - data.x4 / 2
        return data.assign(y=eta > np.random.default_rng(seed + 1).logistic(size=rows))

    took, fit = fitting(bent(2000, 31), formula="y ~ mlp(.)")
    return (
        "`mlp(.)`, 2,000 x 100",
        took,
        f"test log score {fit.evaluate(bent(5000, 41)).estimate['log_score']:.3f}",
    )


CASES = {case.__name__: case for case in (long_mle, long_tmvi, square, sparse, ridge, marginal, network)}

if __name__ == "__main__":
    warnings.simplefilter("ignore", semireg.SemiregWarning)
    if len(sys.argv) == 1:
        print_row("Work", "Time", "Peak GB", "Result", header=True)
        for name in CASES:
            subprocess.run([sys.executable, __file__, name], check=True)
    else:
        work, took, result = CASES[sys.argv[1]]()
        kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # as Linux counts
        print_row(work, seconds(took), f"{kilobytes / 1e6:.2f}", result)
