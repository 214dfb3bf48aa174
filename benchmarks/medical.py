"""Lists of images, volumes and DICOM: accuracy, speed and memory.

python benchmarks/medical.py lists     one image of 1 to 6 shows the lesion
python benchmarks/medical.py depth     a trait that no single slice shows
python benchmarks/medical.py dicom     reading, against a plain pydicom loop
python benchmarks/medical.py volumes   2,000 volumes of 128 cubed; needs 9 GB of disk, and Linux
SEMIREG_DATA=folder python benchmarks/medical.py lesions [design]

With "design", the lesions are scored on a fifth of the training split, and the test split stays unseen.
"""

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pandas as pd
import pydicom
from common import data_folder, print_row
from PIL import Image
from sklearn.metrics import roc_auc_score
from training import measured

import semireg
from semireg.vision.reading.images import read_training_images

SEEDS = (0, 1, 2)
NOISE = 20  # grey levels


def image_lists(rows, seed, contrast, size=16):
    """In a row with the outcome, one image has a spot, anywhere, of this height in grey levels."""
    rng, places, found = np.random.default_rng(seed), np.arange(size), []
    for outcome in rng.random(rows) < 0.5:
        count = rng.integers(1, 7)
        images = rng.normal(rng.uniform(90, 150, (count, 1, 1)), NOISE, (count, size, size))
        telling, (down, across) = rng.integers(count), rng.uniform(2, size - 2, 2)
        squares = (places[:, None] - down) ** 2 + (places - across) ** 2
        images[telling] += outcome * contrast * np.exp(-squares / (2 * (size / 10) ** 2))
        found.append((list(images.clip(0, 255).astype(np.uint8)), outcome, telling))
    return pd.DataFrame(found, columns=["images", "y", "telling"])


def lists(_):
    print_row("Spot", "Seed", "AUC", "Given the telling image", "Its share", "Reversed", header=True)
    for contrast in (60, 35):
        for seed in SEEDS:
            train, test = image_lists(400, 2 * seed, contrast), image_lists(1000, 2 * seed + 1, contrast)
            for part in (train, test):
                part["one"] = [images[place] for images, place in zip(part.images, part.telling, strict=True)]
            fit, told = (semireg.fit(f"y ~ cnn({name}, size=16)", train) for name in ("images", "one"))
            risk, crowded = fit.predict(test), test[test.y & (test.images.map(len) >= 3)]
            shares = fit.image_shares(crowded).share[list(crowded.telling.items())]
            change = fit.predict(test.assign(images=[images[::-1] for images in test.images])) - risk
            aucs = (f"{roc_auc_score(test.y, each):.3f}" for each in (risk, told.predict(test)))
            print_row(contrast, seed, *aucs, f"{shares.mean():.2f}", f"{change.abs().max():.2g}")


def lesions(_):
    folder = data_folder() / "ham10000"
    data = pd.read_csv(folder / "lesions.csv").dropna(subset="age")
    data["image"] = [str(folder / path) for path in data.image]
    if "design" in sys.argv:
        data = data[data.split == "train"]
        data["split"] = np.where(pd.factorize(data.lesion_id)[0] % 5, "train", "test")
    by_lesion = data.groupby("lesion_id").agg(
        {"image": list} | dict.fromkeys(["age", "malignant", "split"], "first")
    )
    (train, test), (lesions_train, lesions_test) = (
        (table[table.split == "train"], table[table.split == "test"]) for table in (data, by_lesion)
    )
    y, formula = lesions_test.malignant, "malignant ~ age + cnn(image, size=32)"
    print(
        f"{len(y):,} lesions; the number of images alone: {roc_auc_score(y, lesions_test.image.map(len)):.3f}"
    )
    print_row("Seed", "One row a lesion", "Mean of the images' logits", "Mean of their risks", header=True)
    for seed in SEEDS:
        pooled = semireg.fit(formula, lesions_train, seed=seed).predict(lesions_test)
        by_image = semireg.fit(formula, train, groups="lesion_id", seed=seed)
        means = (by_image.predict(test, which=on).groupby(test.lesion_id).mean() for on in ("linear", "mean"))
        print_row(seed, *(f"{roc_auc_score(y, each[y.index]):.4f}" for each in (pooled, *means)))


def nodules(rows, seed, size=16):
    """The trait is a nodule's log length through the depth. Its widest slice does not show that."""
    rng, places, found = np.random.default_rng(seed), np.arange(size), []
    for trait in rng.normal(size=rows):
        x, y, z = places - size // 2 + rng.integers(-2, 3, (3, 1))
        squares = x[:, None, None] ** 2 + y[:, None] ** 2 + (z / np.exp(0.3 * trait)) ** 2
        scan = rng.normal(-700, 60, (size,) * 3) + 700 * np.exp(-squares / (2 * (size / 8) ** 2))
        found.append((scan, scan[:, :, z == 0], trait, trait + rng.normal(0, 0.5)))
    return pd.DataFrame(found, columns=["scan", "widest", "trait", "y"])


def depth(_):
    print_row("Seed", "Correlation, volume", "Widest slice", header=True)
    for seed in SEEDS:
        train, test = nodules(300, 2 * seed), nodules(500, 2 * seed + 1)
        terms = ("cnn(scan, volume=True, size=16)", "cnn(widest, size=16)")
        fits = (semireg.fit(f"y ~ {term}", train, family="gaussian") for term in terms)
        means = (fit.predict(test) for fit in fits)
        print_row(
            seed, *(f"{mean.corr(test.trait):.3f}" if mean.nunique() > 1 else "constant" for mean in means)
        )


def plain_dicom(path):
    header = pydicom.dcmread(path)
    values = pydicom.pixels.apply_modality_lut(header.pixel_array, header).astype(np.float32)
    return np.asarray(Image.fromarray(values).resize((128, 128), Image.Resampling.BICUBIC))


def write_dicom(path, stored, compression):
    header = pydicom.examples.ct  # a fresh copy
    header.set_pixel_data(stored, "MONOCHROME2", 16)
    if compression == "JPEG 2000":
        header.compress(pydicom.uid.JPEG2000Lossless)
    elif compression == "lossless JPEG":
        frame = imagecodecs.jpeg8_encode(stored.view(np.uint16), lossless=True, bitspersample=16)
        header.PixelData = pydicom.encaps.encapsulate([frame])
        header.file_meta.TransferSyntaxUID, header["PixelData"].VR = pydicom.uid.JPEGLosslessSV1, "OB"
    header.save_as(path)


def dicom(folder):
    """pydicom's sample CT, with its real header, enlarged and given noise."""
    sample, rng = (
        Image.fromarray(pydicom.examples.ct.pixel_array.astype(np.float32)),
        np.random.default_rng(0),
    )
    print_row("Files", "Plain loop, ms", "semireg, ms", "Ratio, elapsed", "Ratio, CPU time", header=True)
    for side, count, compression in (
        (512, 400, "uncompressed"),
        (2048, 24, "uncompressed"),
        (512, 60, "lossless JPEG"),
        (512, 40, "JPEG 2000"),
    ):
        paths = np.array([folder / f"{side}-{count}-{number}" for number in range(count)], object)
        for path in paths:
            stored = np.asarray(sample.resize((side, side))) + rng.normal(0, 10, (side, side))
            write_dicom(path, stored.astype(np.int16), compression)
        times = np.empty((5, 2, 2))  # repeats; plain and semireg; elapsed and CPU
        for repeat, ours in np.ndindex(5, 2):
            start = np.array([time.perf_counter(), time.process_time()])
            if ours:
                read_training_images(paths, 128, False, None, range(count), False)
            else:
                np.stack([plain_dicom(path) for path in paths])
            times[repeat, ours] = [time.perf_counter(), time.process_time()] - start
        plain, fast = times.min(0) * 1000 / count
        name = f"{side} x {side}, {compression}"
        print_row(name, f"{plain[0]:.1f}", f"{fast[0]:.1f}", *(f"{ratio:.2f}" for ratio in fast / plain))


def volumes(folder, rows=2000):
    data, rng = nodules(rows, 0, size=32), np.random.default_rng(0)
    grain = rng.integers(-50, 50, (128,) * 3, np.int16)
    paths = [folder / f"{row}.nii" for row in range(rows)]
    for path, small in zip(paths, data.pop("scan"), strict=True):
        large = small.astype(np.int16).repeat(4, 0).repeat(4, 1).repeat(4, 2) + grain
        nibabel.Nifti1Image(large.T, np.eye(4)).to_filename(path)
    data = pd.DataFrame({"y": data.y, "trait": data.trait, "scan": paths})
    formula = "y ~ cnn(scan, volume=True, size=32)"
    fit, seconds, peak = measured(lambda: semireg.fit(formula, data, family="gaussian"))
    correlation = np.corrcoef(fit.fittedvalues, data.trait)[0, 1]
    print(f"{seconds:.0f} s of CPU, {peak / 1e9:.2f} GB private, held-out correlation {correlation:.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", semireg.SemiregWarning)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SEMIREG_CACHE"] = scratch
        studies = {study.__name__: study for study in (lists, lesions, depth, dicom, volumes)}
        studies[sys.argv[1]](Path(scratch))
