"""How often the 95% interval for age covers its true coefficient, beside a cnn() term.

    python benchmarks/coverage_images.py [--runs 200] [--first-seed 1000] [SCENARIO ...]

"dermoscopy" needs SEMIREG_DATA. Seeds below 1000 were used while designing the method.
"""

import argparse
import os
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.special import expit

import semireg
from semireg.datasets import simulate_lesions

TRUTH = 0.05  # a year; about 0.7 an SD


def with_outcome(images, trait, rng, correlation=0.6, effect=1):
    age = 14 * (correlation * trait + np.sqrt(1 - correlation**2) * rng.normal(size=len(trait)))
    malignant = rng.random(len(trait)) < expit(-0.5 + TRUTH * age + effect * trait)
    return pd.DataFrame({"image": list(images), "age": 55 + age, "trait": trait, "malignant": malignant})


def noise(rows, seed):
    rng = np.random.default_rng(seed)
    images = rng.integers(256, size=(rows, 8, 8, 3), dtype=np.uint8)
    return with_outcome(images, rng.normal(size=rows), rng, correlation=0, effect=0)


def patches(rows, seed, correlation=0.6):
    """The trait is the brightness of a central patch."""
    rng = np.random.default_rng(seed)
    trait, pixels = rng.normal(size=rows), rng.normal(128, 10, (rows, 8, 8, 3))
    pixels[:, 2:6, 2:6] += 30 * trait[:, None, None, None]
    return with_outcome(pixels.clip(0, 255).astype(np.uint8), trait, rng, correlation)


def faint(rows, seed):
    """The trait is a faint contrast inside a noisy lesion, so the picture shows only part of it."""
    effects = {"age_effect": TRUTH, "sex_effect": 0, "trait_effect": 1}
    return simulate_lesions(rows, seed, 16, correlation=0.6, difficulty=1, **effects)


def stripes(rows, seed):
    """The trait is the stripes' frequency. Their direction, phase, contrast and brightness are random."""
    rng = np.random.default_rng(seed)
    trait, (down, across) = rng.normal(size=rows), np.mgrid[:16, :16]
    angle, phase, contrast, ground = rng.random((4, rows, 1, 1))
    along = across * np.cos(np.pi * angle) + down * np.sin(np.pi * angle)
    wave = np.sin(np.exp(trait / 4)[:, None, None] * along + 2 * np.pi * phase)
    grey = 0.35 + 0.3 * ground + (0.1 + 0.2 * contrast) * wave
    pixels = grey[..., None] + rng.normal(0, 0.05, (rows, 16, 16, 3))
    return with_outcome((255 * pixels.clip(0, 1)).astype(np.uint8), trait, rng)


@cache
def dermoscopy_images():
    folder = Path(os.environ["SEMIREG_DATA"]) / "ham10000"
    table = pd.read_csv(folder / "lesions.csv").query("split == 'train'").drop_duplicates("lesion_id")
    return np.stack(
        [Image.open(folder / path).resize((32, 32), Image.Resampling.BOX) for path in table.image]
    )


def dermoscopy(rows, seed):
    """Real lesions. The trait is how much darker the middle of the picture is than the whole."""
    rng = np.random.default_rng(seed)
    images = rng.permutation(dermoscopy_images())[:rows]
    trait = np.log(images.mean((1, 2, 3)) / images[:, 8:24, 8:24].mean((1, 2, 3)))
    return with_outcome(images, (trait - trait.mean()) / trait.std(), rng)


JOINT = ", last_layer='joint'"
# Each scenario's data, rows and cnn() options.
SCENARIOS = {
    "noise": (noise, 500, ""),
    "independent": (partial(patches, correlation=0), 500, ""),
    "easy": (patches, 500, ""),
    "hard": (stripes, 1000, ""),
    "hard-joint": (stripes, 1000, JOINT),
    "overtrained": (patches, 500, ", epochs=50"),
    "overtrained-joint": (patches, 500, ", epochs=50" + JOINT),
    "faint": (faint, 1000, ""),
    "faint-joint": (faint, 1000, JOINT),
    "dermoscopy": (dermoscopy, 1000, ""),
}


def run(scenario, seed):
    simulate, rows, options = SCENARIOS[scenario]
    data = simulate(rows, seed)
    term = f"cnn(image, size={len(data.image.iloc[0])}{options})"
    found = {}
    for name, right in (("cnn", term), ("trait", "trait")):
        fit = semireg.fit(f"malignant ~ age + {right}", data, seed=seed, progress=False)
        lower, upper = fit.conf_int().loc["age"]
        found |= {
            f"{name} error": fit.params["age"] - TRUTH,
            f"{name} se": fit.bse["age"],
            f"{name} covers": lower <= TRUTH <= upper,
            f"{name} width": upper - lower,
        }
    return found


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS)[:-1])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=1000)
    asked = parser.parse_args()
    print("scenario            runs  coverage  bias/SE  width ratio | given trait: coverage  bias/SE | s/run")
    for scenario in asked.scenarios:
        start = time.process_time()
        mean = pd.DataFrame([run(scenario, asked.first_seed + i) for i in range(asked.runs)]).mean()
        seconds = (time.process_time() - start) / asked.runs
        print(
            f"{scenario:18} {asked.runs:5} {mean['cnn covers']:9.3f}"
            f" {mean['cnn error'] / mean['cnn se']:8.2f}"
            f" {mean['cnn width'] / mean['trait width']:12.2f} | {mean['trait covers']:21.3f}"
            f" {mean['trait error'] / mean['trait se']:8.2f} | {seconds:5.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
