"""Prepare ISIC 2020 for the vignettes: python data-raw/isic2020.py DOWNLOAD DATA

Get ISIC_2020_Training_GroundTruth.csv, ISIC_2020_Training_Duplicates.csv and, if you want them, the training
JPEGs from https://doi.org/10.34970/2020-ds01 and unpack them into DOWNLOAD. Licence: CC BY-NC 4.0.
Cite Rotemberg et al., Scientific Data 8, 34 (2021).
"""

import argparse
from pathlib import Path

from PIL import Image

from semireg.datasets import load_isic2020
from semireg.vision.reading.form import ImageForm
from semireg.vision.reading.images import read_images

PUBLISHED = [
    "image_name",
    "patient_id",
    "lesion_id",
    "sex",
    "age_approx",
    "anatom_site_general_challenge",
    "diagnosis",
    "benign_malignant",
    "target",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("download", type=Path)
parser.add_argument("data", type=Path)
arguments = parser.parse_args()
target = arguments.data / "isic2020"
if target.exists():
    parser.error(f"{target} exists already; move it, or choose another folder")

table = load_isic2020(arguments.download)
target.mkdir(parents=True)
if "image" in table:
    (target / "train").mkdir()
    present = table.dropna(subset="image")
    # A few at a time, so that no second copy goes into the image cache.
    for _, part in present.groupby(present.index // 64):
        images = read_images(part["image"].to_numpy(object), ImageForm(128), part.index, progress=False)
        for name, pixels in zip(part["image_name"], images, strict=True):
            Image.fromarray(pixels).save(target / "train" / f"{name}.png")

table["anatom_site_general_challenge"] = table["site"]
table["benign_malignant"] = table["target"].map({0: "benign", 1: "malignant"})
table = table.fillna({"diagnosis": "unknown"})
table.filter(PUBLISHED).to_csv(target / "ISIC_2020_Training_GroundTruth.csv", index=False)
print(f"Wrote {len(table):,} rows to {target}")
