"""Simulated skin lesions, with known effects."""

import numpy as np
import pandas as pd

from semireg.datasets.simulation import MAX_ROWS, check_number, generator, logistic
from semireg.errors import check_count
from semireg.util.arrays import Array, chunks

_MEAN_AGE, _AGE_SD = 55.0, 12.0
_PIXELS_AT_ONCE = 2**18
# For red, green and blue. Pigment absorbs blue most, which turns skin brown and then nearly black.
_SKIN, _ABSORPTION = (226, 182, 164), (0.55, 0.8, 1.0)


def simulate_lesions(
    n: int,
    seed: int = 0,
    size: int = 32,
    *,
    age_effect: float = 0.04,
    sex_effect: float = 0.4,
    trait_effect: float = 1.5,
    baseline: float = -1.0,
    correlation: float = 0.0,
    difficulty: float = 0.0,
) -> pd.DataFrame:
    """Simulate pictures of lesions, their patients, and whether each is malignant.

    The columns are ``image`` (uint8 arrays, ``size`` x ``size`` x 3), ``age``, ``sex``, ``malignant``
    and ``trait``: the standard normal quantity that the picture shows, as a darker and larger lesion.
    ``frame.attrs["truth"]`` has the coefficients of ``malignant ~ age + sex + trait``.

    The effects are log odds ratios: for a year, for men, and for one SD of the trait. ``baseline``
    is the log odds for a woman of 55 with trait 0. ``correlation`` is that of the trait with age.
    ``difficulty`` runs from 0 to 1: the trait moves from the lesion's tone and size into the contrast
    between its core and its rim, under more noise. It stays in the picture, but takes more data to learn.
    """
    check_count("n", n, 1, MAX_ROWS)
    check_count("size", size, 8, 1024)
    effects = {"age_effect": age_effect, "sex_effect": sex_effect, "trait_effect": trait_effect}
    for name, value in (effects | {"baseline": baseline}).items():
        check_number(name, value, -100, 100)
    check_number("correlation", correlation, -1, 1)
    check_number("difficulty", difficulty, 0, 1)
    rng = generator(seed)

    age = np.rint(rng.normal(_MEAN_AGE, _AGE_SD, n)).clip(18, 95)
    male = rng.random(n) < 0.5
    trait = correlation * (age - _MEAN_AGE) / _AGE_SD + np.sqrt(1 - correlation**2) * rng.normal(size=n)
    intercept = baseline - age_effect * _MEAN_AGE
    risk = logistic(intercept + age_effect * age + sex_effect * male + trait_effect * trait)
    malignant = rng.random(n) < risk

    images = np.empty(n, object)
    for rows in chunks(n, _PIXELS_AT_ONCE // size**2):
        for row, picture in enumerate(_draw(trait[rows], size, difficulty, rng), rows.start):
            images[row] = picture
    frame = pd.DataFrame(
        {
            "image": images,
            "age": age,
            "sex": np.where(male, "male", "female"),
            "malignant": malignant.astype(np.int64),
            "trait": trait,
        }
    )
    frame.attrs["truth"] = {
        "Intercept": intercept,
        "age": age_effect,
        "sex[T.male]": sex_effect,
        "trait": trait_effect,
    }
    return frame


def _draw(trait: Array, size: int, difficulty: float, rng: np.random.Generator) -> Array:
    """Draw a brown patch with a wavy outline on skin, for each value of the trait."""

    def normal(sd: float) -> Array:
        return sd * rng.standard_normal((len(trait), 1, 1), np.float32)

    shown = trait.astype(np.float32)[:, None, None]
    # Independent noise takes the trait's place, so that tone and size vary as much at any difficulty.
    obvious = (1 - difficulty) * shown + normal((1 - (1 - difficulty) ** 2) ** 0.5)
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    x, y = axis - normal(0.08), axis[:, None] - normal(0.08)
    angle = np.arctan2(y, x)
    outline = 1 + sum(normal(0.14 / lobes) * np.cos(lobes * angle + normal(9)) for lobes in (2, 3, 5))
    distance = np.sqrt(x * x + y * y) / (0.52 * np.exp(0.1 * obvious + normal(0.03)) * outline)
    cover = 0.5 - 0.5 * np.tanh(7 * (distance - 1))
    core = np.cos(np.pi * np.minimum(distance, 1))
    pigment = cover * np.exp(0.28 * obvious + 0.16 * difficulty * shown * core)
    grain = rng.standard_normal(pigment.shape, np.float32)
    pigment += grain * (0.015 + (0.04 + 0.12 * difficulty) * cover) + normal(0.02)
    channels = [
        (skin + normal(3)) * np.exp(-absorption * pigment)
        for skin, absorption in zip(_SKIN, _ABSORPTION, strict=True)
    ]
    return np.rint(np.stack(channels, axis=-1)).clip(0, 255).astype(np.uint8)
