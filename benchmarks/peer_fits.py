"""Fits by the packages of peer-requirements.txt, in their own environment. ``peers.py`` runs this.

Usage: python peer_fits.py NAME FOLDER [ARGUMENT ...]. It reads FOLDER/d.csv and writes FOLDER/result.npz.
"""

import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import timed


def bambi_draws(data, formula, sd, clock="process_time", chains=4):
    """The seconds of a warm fit, and (chains, draws, coefficients)."""
    import bambi

    def work(**options):
        prior = bambi.Prior("Normal", mu=0, sigma=float(sd))
        priors = {"Intercept": prior, "common": prior}
        model = bambi.Model(formula, data, family="bernoulli", priors=priors, center_predictors=False)
        return model.fit(
            inference_method="nutpie",
            chains=int(chains),
            cores=1,
            progressbar=False,
            random_seed=0,
            **options,
        )

    work(draws=2, tune=2)
    elapsed, result = timed(lambda: work(draws=1000), 1, clock=getattr(time, clock))
    names = ["Intercept", *formula.split(" ~ ")[1].split(" + ")]
    return elapsed, np.concatenate([np.atleast_3d(result.posterior[name]) for name in names], axis=2)


def bambi_sds(data, formula, limit):
    """The processor seconds of a fit whose code is already compiled, and its SDs. Past ``limit``, no SDs."""
    import bambi

    def work(**options):
        model = bambi.Model(formula, data, family="bernoulli")
        return model.fit(inference_method="nutpie", chains=4, progressbar=False, random_seed=0, **options)

    work(draws=2, tune=2)
    start, found = time.process_time(), []
    threading.Thread(target=lambda: found.append(work(draws=1000).posterior), daemon=True).start()
    while not found and time.process_time() - start < float(limit):
        time.sleep(0.2)
    sds = [float(values.mean()) for own in found for name, values in own.items() if name.endswith("_sigma")]
    return time.process_time() - start, np.array(sds)


def pygam_risks(data, *ages):
    from pygam import LogisticGAM, s

    x, y = data[["age"]].to_numpy(), data.target.to_numpy()
    elapsed, model = timed(lambda: LogisticGAM(s(0, n_splines=10)).gridsearch(x, y, progress=False), 2)
    return elapsed, model.predict_mu(np.array(ages, float)[:, None])


def lifelines_cox(data):
    from lifelines import CoxPHFitter

    elapsed, model = timed(lambda: CoxPHFitter().fit(data, "time", "event"), 2, 5)
    return elapsed, model.params_.to_numpy()


if __name__ == "__main__":
    name, folder, *arguments = sys.argv[1:]
    elapsed, result = globals()[name](pd.read_csv(Path(folder) / "d.csv"), *arguments)
    np.savez(Path(folder) / "result.npz", elapsed=elapsed, result=result)
    os._exit(0)  # a sampler that was given up on is still running
