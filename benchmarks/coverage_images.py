"""How often the 95% interval for a covariate beside a cnn() term covers its true coefficient.

    python benchmarks/coverage_images.py [--runs 50] [--first-seed 3000] [--log FILE] [SCENARIO ...]

Each run is appended to the log, so a study can be stopped and resumed. Scenarios on real images need
SEMIREG_DATA. Seeds below 3000 and the resnet18 trait were used while designing the method.
"""

import argparse
import json
import time
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from common import data_folder, print_row
from coverage_survival import bathtub_times
from PIL import Image
from scipy.special import expit

import semireg
from semireg.datasets import simulate_lesions

TRUTH = 0.05  # for a year of age, beside drawn images; about 0.7 an SD
REAL_AGE_EFFECT = 0.03


def study(images, trait, x, y, truth, family="bernoulli"):
    data = pd.DataFrame({"image": list(images), "trait": trait, "x": x, "y": y})
    data.attrs = {"truth": truth, "family": family}
    return data


def with_outcome(images, trait, rng, correlation=0.6, effect=1):
    age = 14 * (correlation * trait + np.sqrt(1 - correlation**2) * rng.normal(size=len(trait)))
    malignant = rng.random(len(trait)) < expit(-0.5 + TRUTH * age + effect * trait)
    return study(images, trait, 55 + age, malignant, TRUTH)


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
    data = simulate_lesions(rows, seed, 16, correlation=0.6, difficulty=1, **effects)
    return study(data.image, data.trait, data.age, data.malignant, TRUTH)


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
def dermoscopy():
    """One image of each lesion at 32 pixels, with the patient's age and two model-labelled traits."""
    folder = data_folder() / "ham10000"
    table = pd.read_csv(folder / "traits.csv")
    images = [Image.open(folder / path).resize((32, 32), Image.Resampling.BICUBIC) for path in table.image]
    return np.stack(images), table


@cache
def lung_ct():
    """The quarters of each CT slice at 32 pixels. The trait is a ridge score for the data's source, on a
    pretrained ResNet-18's features, with the SD of the dermoscopy traits.
    """
    folder = data_folder() / "nsclc"
    patients = pd.read_csv(folder / "patients.csv")
    slices = np.stack([Image.open(folder / path) for path in patients.slice])
    grey = (255 * ((slices - 24.0) / 1400).clip(0, 1)).astype(np.uint8)  # from -1000 to 400 Hounsfield units
    quarters = grey.reshape(-1, 2, 46, 2, 46).swapaxes(2, 3).reshape(-1, 46, 46)
    images = np.stack(
        [Image.fromarray(q).resize((32, 32), Image.Resampling.BICUBIC).convert("RGB") for q in quarters]
    )
    with torch.no_grad():
        net = timm.create_model("resnet18", pretrained=True, num_classes=0).eval()
        features = net((torch.tensor(images).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225).numpy()
    features = (features - features.mean(0)) / (features.std(0) + 0.1 * features.std(0).mean())
    source = np.repeat(pd.factorize(patients.source)[0], 4)
    gram = features.T @ features + len(features) * np.eye(features.shape[1])
    trait = features @ np.linalg.solve(gram, features.T @ source)
    return images, pd.DataFrame({"resnet18": 1.8 * trait / trait.std()})


def real(rows, seed, setting, trait, source=dermoscopy):
    """Real images with a simulated outcome. The trait, a function of the pixels, is the only confounder."""
    rng, (images, table) = np.random.default_rng(seed), source()
    chosen = rng.permutation(len(table))[:rows]
    trait = table[trait].to_numpy()[chosen]
    if setting in ("null", "survival"):
        x, truth = (rng.random(rows) < expit(trait / trait.std())).astype(float), 0.0
    elif setting == "curve":
        x, truth = 0.5 * trait / trait.std() + np.sqrt(0.75) * rng.normal(size=rows), 0.0
    else:
        age = table.age.to_numpy(float)[chosen]
        x, truth = age - age.mean(), REAL_AGE_EFFECT
    if setting == "survival":
        times = bathtub_times(trait - trait.mean(), rng)
        return study(images[chosen], trait, x, times.pop("event"), truth, "survival").assign(**times)
    if setting == "gaussian":
        return study(images[chosen], trait, x, truth * x + trait + rng.normal(size=rows), truth, "gaussian")
    return study(images[chosen], trait, x, rng.random(rows) < expit(truth * x + trait - 1.5), truth)


# Each scenario's data, rows and cnn() options.
DRAWN = {
    "noise": (noise, 500, ""),
    "independent": (partial(patches, correlation=0), 500, ""),
    "easy": (patches, 500, ""),
    "hard": (stripes, 1000, ""),
    "hard-joint": (stripes, 1000, ", last_layer='joint'"),
    "overtrained": (patches, 500, ", epochs=50"),
    "faint": (faint, 1000, ""),
}
REAL = {
    f"{setting}-{trait}-{rows}": (partial(real, setting=setting, trait=trait), rows, "")
    for setting, rows in (
        ("survival", 1000),
        ("null", 1000),
        ("age", 1000),
        ("gaussian", 1000),
        ("null", 3000),
        ("curve", 1000),
    )
    for trait in ("resnet18", "resnet50")
} | {"null-ct-1000": (partial(real, setting="null", trait="resnet18", source=lung_ct), 1000, "")}
SCENARIOS = DRAWN | REAL


def intervals(fit, data, smooth):
    """Estimates and limits of the coefficient, or of the curve at 20 quantiles of x."""
    if smooth:
        return np.log(fit.curve("x", values=data.x.quantile(np.linspace(0.025, 0.975, 20))).to_numpy().T)
    return np.array([fit.params["x"], *fit.conf_int().loc["x"]])[:, None]


def run(scenario, seed):
    simulate, rows, options = SCENARIOS[scenario]
    data, smooth = simulate(rows, seed), scenario.startswith("curve")
    truth, start = data.attrs["truth"], time.process_time()
    outcome = "Surv(time, y)" if "time" in data else "y"
    left, term = (
        f"{outcome} ~ {'s(x)' if smooth else 'x'}",
        f"cnn(image, size={len(data.image.iloc[0])}{options})",
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit, oracle = (
            semireg.fit(f"{left} + {right}", data, family=data.attrs["family"], seed=seed, progress=False)
            for right in (term, "trait")
        )
    found = {"scenario": scenario, "seed": seed, "seconds": time.process_time() - start}
    found["warned"] = any(getattr(each.message, "code", "") == "image_learnt_too_little" for each in caught)
    for name, model in (("", fit), ("oracle_", oracle)):
        estimate, lower, upper = intervals(model, data, smooth)
        found[f"{name}covers"] = np.mean((lower <= truth) & (truth <= upper))
        found[f"{name}error"], found[f"{name}width"] = np.mean(estimate - truth), np.mean(upper - lower)
        found[f"{name}finds"] = np.mean(lower > 0) if truth else np.nan
    if not smooth:
        table = fit.sensitivity("x")
        lower, upper = np.log(table.iloc[0, 1:]) if fit.family != "gaussian" else table.iloc[0, 1:]
        found |= {"unread": table.attrs["allowed"], "covers_without": bool(lower <= truth <= upper)}
    return found


def report(runs, scenarios):
    columns = [
        "Runs",
        "Coverage",
        "Without allowance",
        "Oracle",
        "Bias / SE",
        "Width",
        "Power",
        "Unread",
        "Warned",
    ]
    print_row("Scenario", *columns, "Seconds", header=True)
    for scenario in scenarios:
        own = runs[runs.scenario == scenario]
        mean = own.drop(columns="scenario").astype(float).mean()
        oracle_se = mean.oracle_width / (2 * 1.96)
        figures = [mean.covers, mean.get("covers_without"), mean.oracle_covers, mean.error / oracle_se]
        figures += [(own.width / own.oracle_width).mean(), mean.finds, mean.get("unread"), mean.warned]
        cells = ["" if pd.isna(figure) else f"{figure:.2f}" for figure in figures]
        print_row(f"`{scenario}`", len(own), *cells, f"{mean.seconds:.1f}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("scenarios", nargs="*", choices=list(SCENARIOS))
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=3000)
    parser.add_argument("--log", type=Path)
    asked = parser.parse_args()
    scenarios, seeds = asked.scenarios or list(DRAWN), range(asked.first_seed, asked.first_seed + asked.runs)
    lines = asked.log.read_text().splitlines() if asked.log and asked.log.exists() else []
    done = {(found["scenario"], found["seed"]): found for found in map(json.loads, lines)}
    wanted = [(scenario, seed) for seed in seeds for scenario in scenarios]
    for key in wanted:
        if key not in done:
            done[key] = run(*key)
            if asked.log:
                with asked.log.open("a") as log:
                    print(json.dumps(done[key]), file=log)
    report(pd.DataFrame([done[key] for key in wanted]), scenarios)


if __name__ == "__main__":
    main()
