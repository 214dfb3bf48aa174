"""Models kept in ``saved/``, which every later version must open and predict from as they did.

``python tests/saved_models.py`` adds those that are missing for the current format. It never replaces one.
"""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import semireg
from semireg.storage.archive import FORMAT

FOLDER = Path(__file__).with_name("saved")
WAVES = " + ".join(["size", *(f"np.sin({step} * age)" for step in range(1, 401))])  # more columns than rows
MODELS = {
    "bernoulli": ("malignant ~ scale(age) * sex + C(site, Sum) + bs(size, df=4)", {"missing": "impute"}),
    "ordinal": ("grade ~ poly(size, 2) + s(age, k=4, by=sex)", {"method": "gauss_vi"}),
    "gaussian": ("thickness ~ sex + mlp(age, size, hidden=2)", {"method": "evidence_ard"}),
    "poisson": ("visits ~ age + offset(np.log(years)) + (1 | patient) + (1 | centre)", {"method": "mle"}),
    "negbinomial": ("visits ~ I(age > 50) + (1 | centre)", {"method": semireg.MCMC(2, 200)}),
    "binomial": ("cbind(visits, 20 - visits) ~ age + (1 | centre)", {"method": "mle"}),
    "multinomial": (
        "site ~ age + s(size, k=4)",
        {"method": "mle", "reference": "torso", "weights": "visits"},
    ),
    "gaussian_sigma": ("thickness ~ size + (1 | centre)", {"method": "mle", "sigma": "~ sex"}),
    "survival": ("Surv(size, malignant) ~ age + strata(sex)", {"method": "mle", "sampling_weights": "years"}),
    "competing_risks": ("Surv(size, grade, censored='low') ~ age + offset(years / 9)", {"method": "mle"}),
    "surface": ("malignant ~ sex + te(age, np.exp(size), k=4)", {"method": "mle", "family": "bernoulli"}),
    "slopes": (
        "malignant ~ size + (1 | patient) + (size | centre)",
        {"method": "mle", "family": "bernoulli"},
    ),
    "wide": ("thickness ~ " + WAVES, {"method": "evidence_ard", "family": "gaussian"}),
    "cnn": ("malignant ~ age + cnn(image, size=16, members=2, epochs=3)", {}),
    "cnn_texture": ("malignant ~ age + cnn(image, size=32, members=2, epochs=3, augment='dihedral')", {}),
    "cnn_window": ("malignant ~ age + cnn(slice, window=(-900, 0), size=8, members=1, epochs=3)", {}),
    "cnn_volume_lists": ("malignant ~ age + cnn(scans, volume=True, size=4, members=1, epochs=3)", {}),
}


def with_scans(rows):
    """Hounsfield units made from the pictures: a slice, and a list of two volumes."""
    units = [8 * image.astype(np.int16) - 1500 for image in rows.image]
    return rows.assign(slice=[each[..., 0] for each in units], scans=[[each, each[4:, 2:]] for each in units])


def new_rows():
    """Written out, so that they do not depend on a random generator."""
    pixels = np.arange(16 * 16 * 3).reshape(16, 16, 3)
    return pd.DataFrame(
        {
            "age": [35.0, 55.0, 80.0],
            "sex": ["female", "male", "male"],
            "site": ["torso", "head", "torso"],
            "size": [4.0, 6.5, 5.0],
            "years": [1.0, 2.5, 4.0],
            "patient": ["P001", "P002", "new"],
            "centre": ["north", "east", "north"],
            "image": [(100 + pixels * step % 90).astype(np.uint8) for step in (1, 7, 13)],
        }
    )


def results(fit):
    with warnings.catch_warnings(action="ignore", category=semireg.SemiregWarning):
        times = [4, 7] if fit.family == "survival" else None
        found = [
            fit.predict(with_scans(new_rows()), interval=True, conditional=own, times=times)
            for own in (False, True)
        ]
    return np.concatenate([np.ravel(part) for part in (*found, fit.params, fit.conf_int(), fit.scales)])


if __name__ == "__main__":
    for name, (formula, options) in MODELS.items():
        path = FOLDER / f"{name}-format{FORMAT}.semireg"
        if not path.exists():
            lesions = semireg.datasets.simulate_lesions(400, size=16)
            is_cnn = name.startswith("cnn")
            data = with_scans(lesions) if is_cnn else semireg.datasets.simulate_cohort(400)
            fit = semireg.fit(formula, data, **{"family": "bernoulli" if is_cnn else name} | options)
            fit.save(path, groups=True)
            np.savetxt(path.with_suffix(".txt"), results(fit), "%.10g")
