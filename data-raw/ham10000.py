"""Prepare HAM10000 for the vignettes: python data-raw/ham10000.py DOWNLOAD DATA

Get HAM10000_metadata and both HAM10000_images_part archives from https://doi.org/10.7910/DVN/DBW86T
and unpack them into DOWNLOAD. Licence: CC BY-NC 4.0, also quoted as CC BY-NC-SA 4.0.
Cite Tschandl, Rosendahl and Kittler, Scientific Data 5, 180161 (2018).
"""

import argparse
import zlib
from pathlib import Path

from PIL import Image

from semireg.datasets import load_ham10000
from semireg.vision.reading.form import ImageForm
from semireg.vision.reading.images import read_images

PUBLISHED = {
    "lesion_id": "lesion_id",
    "image_name": "image_id",
    "diagnosis": "dx",
    "confirmed_by": "dx_type",
    "age": "age",
    "sex": "sex",
    "site": "localization",
    "source": "dataset",
}
TIDY = [
    "image",
    "lesion_id",
    "age",
    "sex",
    "site",
    "diagnosis",
    "confirmed_by",
    "malignant",
    "melanoma",
    "source",
    "split",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("download", type=Path)
parser.add_argument("data", type=Path)
arguments = parser.parse_args()
target = arguments.data / "ham10000"
if target.exists():
    parser.error(f"{target} exists already; move it, or choose another folder")

table = load_ham10000(arguments.download)
if "image" not in table or table["image"].isna().any():
    parser.error(f"unpack both image archives into {arguments.download}")
(target / "images").mkdir(parents=True)
# A few at a time, so that no second copy goes into the image cache.
for _, part in table.groupby(table.index // 64):
    images = read_images(part["image"].to_numpy(object), ImageForm(128), part.index, progress=False)
    for name, pixels in zip(part["image_name"], images, strict=True):
        Image.fromarray(pixels).save(target / "images" / f"{name}.jpg", quality=95)

table.filter(PUBLISHED).rename(columns=PUBLISHED).to_csv(target / "HAM10000_metadata.csv", index=False)
table["image"] = "images/" + table["image_name"] + ".jpg"
# A checksum of the lesion's name keeps its images together, and splits alike on every machine.
table["split"] = ["train" if zlib.crc32(name.encode()) % 5 else "test" for name in table["lesion_id"]]
table.sort_values("image").filter(TIDY).to_csv(target / "lesions.csv", index=False)
print(f"Wrote {len(table):,} images and their table to {target}")
