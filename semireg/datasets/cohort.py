"""A simulated clinical table, with known effects."""

import numpy as np
import pandas as pd

from semireg.datasets.simulation import MAX_ROWS, check_number, generator, logistic
from semireg.errors import check_count
from semireg.util.arrays import Array

_SITES = {"arm": 0.0, "head": 0.7, "leg": -0.3, "torso": 0.3}
_SITE_SHARES = (0.2, 0.15, 0.25, 0.4)
_AGE_OVER_50 = "np.maximum(age - 50, 0)"
_CUTPOINTS = (1.0, 2.8)


def simulate_cohort(n: int, seed: int = 0, *, missing: float = 0.0, patient_sd: float = 0.7) -> pd.DataFrame:
    """Simulate ``n`` lesions, about three to a patient, with one outcome for each family.

    ``patient``, ``centre``, ``age``, ``sex`` and ``years`` of follow-up describe the patient, and ``site``
    and ``size`` (mm) the lesion. The outcomes are ``malignant`` (0 or 1), ``grade`` (ordered),
    ``thickness`` (Gaussian) and ``visits`` (Poisson, with ``years`` as exposure).

    The log odds of ``malignant`` are flat in age up to 50 and rise after it, and have a normal intercept
    for each patient with SD ``patient_sd``. ``missing`` is the share of ``age``, ``site`` and ``size``
    that is blanked at random. ``frame.attrs["truth"]`` maps each outcome to its true parameters, and
    ``frame.attrs["formulas"]`` to the formula that has them.
    """
    check_count("n", n, 1, MAX_ROWS)
    check_number("missing", missing, 0, 1)
    check_number("patient_sd", patient_sd, 0, 10)
    rng = generator(seed)

    patient = np.repeat(np.arange(n), 1 + rng.poisson(2, n))[:n]
    patients = patient[-1] + 1
    age = np.rint(18 + 77 * rng.beta(3, 3, patients))[patient]
    male = (rng.random(patients) < 0.5)[patient]
    years = rng.uniform(0.5, 5, patients).round(1)[patient]
    site = rng.choice(len(_SITES), n, p=_SITE_SHARES)
    size = rng.lognormal(1.6 + 0.004 * (age - 55), 0.35).round(1)
    frame = pd.DataFrame(
        {
            "patient": np.char.add("P", np.char.zfill((patient + 1).astype(str), len(str(patients)))),
            "centre": rng.choice(["east", "north", "south", "west"], patients)[patient],
            "age": age,
            "sex": np.where(male, "male", "female"),
            "site": np.array(list(_SITES))[site],
            "size": size,
            "years": years,
        }
    )

    sites = {f"site[T.{name}]": effect for name, effect in list(_SITES.items())[1:]}
    truth = {
        "malignant": {"Intercept": -3.8, _AGE_OVER_50: 0.07, "sex[T.male]": 0.4, **sites, "size": 0.25},
        "grade": {"age": 0.01, "size": 0.2},
        "thickness": {"Intercept": 1.5, "age": 0.01, "sex[T.male]": 0.2, "size": 0.15},
        "visits": {"Intercept": -0.8, "age": 0.015, "sex[T.male]": -0.2},
    }
    columns: dict[str, Array] = {
        "Intercept": np.ones(n),
        "age": age,
        _AGE_OVER_50: np.maximum(age - 50, 0),
        "sex[T.male]": male,
        "size": size,
    }
    columns |= {label: site == code for code, label in enumerate(sites, 1)}
    link: dict[str, Array] = {
        outcome: np.stack([effect * columns[label] for label, effect in effects.items()]).sum(0)
        for outcome, effects in truth.items()
    }
    risk = logistic(link["malignant"] + patient_sd * rng.normal(size=patients)[patient])
    frame["malignant"] = (rng.random(n) < risk).astype(np.int64)
    grade = np.searchsorted(_CUTPOINTS, link["grade"] + rng.logistic(size=n))
    frame["grade"] = pd.Categorical.from_codes(grade, ["low", "medium", "high"], ordered=True)
    frame["thickness"] = rng.normal(link["thickness"], 0.5).round(2)
    frame["visits"] = rng.poisson(years * np.exp(link["visits"]))
    truth["malignant"]["sd(patient)"] = patient_sd
    truth["grade"] |= {"low/medium": _CUTPOINTS[0], "medium/high": _CUTPOINTS[1]}
    truth["thickness"]["sigma"] = 0.5

    for name in ("age", "site", "size"):
        frame[name] = frame[name].mask(rng.random(n) < missing)
    frame.attrs["truth"] = truth
    frame.attrs["formulas"] = {
        "malignant": f"malignant ~ {_AGE_OVER_50} + sex + site + size + (1 | patient)",
        "grade": "grade ~ age + size",
        "thickness": "thickness ~ age + sex + size",
        "visits": "visits ~ age + sex + offset(np.log(years))",
    }
    return frame
