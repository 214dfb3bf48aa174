"""The ISIC 2020 and HAM10000 downloads, as frames ready to fit."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from semireg.datasets.sheets import Sheet
from semireg.errors import SemiregError, listing
from semireg.util.notices import warn

_SEXES = ("female", "male")
_ISIC_SITES = ("head/neck", "lower extremity", "oral/genital", "palms/soles", "torso", "upper extremity")
_ISIC_COLUMNS = ("image_name", "patient_id", "sex", "age_approx", "anatom_site_general_challenge", "target")
_ISIC_TABLES = ("ISIC_2020_Training_GroundTruth_v2.csv", "ISIC_2020_Training_GroundTruth.csv", "train.csv")
_HAM_COLUMNS = ("image_id", "lesion_id", "dx", "dx_type", "age", "sex", "localization")
_HAM_TABLES = ("HAM10000_metadata.csv", "HAM10000_metadata", "HAM10000_metadata.tab")
_HAM_MALIGNANT = ("akiec", "bcc", "mel")
_HAM_BENIGN = ("bkl", "df", "nv", "vasc")


def load_isic2020(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Read the SIIM-ISIC 2020 training set from its folder, or from the path of its table.

    The columns are ``image`` (if the folder has the pictures), ``malignant``, ``age``, ``sex``, ``site``,
    ``patient_id``, ``image_name``, the publishers' ``target`` and ``age_approx``, and where the table has
    them ``lesion_id`` and ``diagnosis``, which gives the outcome away. Rows keep the table's order.
    """
    sheet = Sheet(_table(folder, _ISIC_TABLES), _ISIC_COLUMNS)
    target = sheet.numbers("target", 1, complete=True).astype("int64")
    if "benign_malignant" in sheet:
        stated = sheet.labels("benign_malignant", ("benign", "malignant"))
        clash = stated.notna() & ((stated == "malignant") != (target == 1))
        sheet.refuse("benign_malignant", clash, "Column 'target' says otherwise; download the table again.")
    age = sheet.numbers("age_approx", 120)
    columns = {
        "malignant": target,
        "age": age,
        "sex": sheet.labels("sex", _SEXES),
        "site": sheet.labels("anatom_site_general_challenge", _ISIC_SITES),
        "patient_id": sheet.identifiers("patient_id"),
        "image_name": sheet.identifiers("image_name", unique=True),
        "target": target,
        "age_approx": age,
    }
    if "lesion_id" in sheet:
        columns["lesion_id"] = sheet.identifiers("lesion_id")
    if "diagnosis" in sheet:
        columns["diagnosis"] = sheet.labels("diagnosis")
    return _with_images(columns, sheet.path.parent)


def load_ham10000(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Read HAM10000 from its folder, or from the path of its table.

    The columns are ``image`` (if the folder has the pictures), ``malignant`` (the diagnoses mel, bcc and
    akiec), ``melanoma``, ``age``, ``sex``, ``site``, ``lesion_id``, ``image_name``, ``source`` (if
    given), and ``diagnosis`` and ``confirmed_by``, which give the outcome away. Rows keep their order.
    """
    sheet = Sheet(_table(folder, _HAM_TABLES), _HAM_COLUMNS)
    diagnosis = sheet.labels("dx", _HAM_MALIGNANT + _HAM_BENIGN, complete=True)
    columns = {
        "malignant": diagnosis.isin(_HAM_MALIGNANT).astype("int64"),
        "melanoma": (diagnosis == "mel").astype("int64"),
        "age": sheet.numbers("age", 120),
        "sex": sheet.labels("sex", _SEXES),
        "site": sheet.labels("localization"),
        "lesion_id": sheet.identifiers("lesion_id"),
        "image_name": sheet.identifiers("image_id", unique=True),
        "diagnosis": diagnosis,
        "confirmed_by": sheet.labels("dx_type"),
    }
    if "dataset" in sheet:
        columns["source"] = sheet.labels("dataset")
    return _with_images(columns, sheet.path.parent)


def _table(folder: str | os.PathLike[str], names: Sequence[str]) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise SemiregError(f"folder must be a path, not a {type(folder).__name__}.")
    place = Path(folder).expanduser().absolute()
    if place.is_file():
        return place
    if not place.is_dir():
        raise SemiregError(f"The folder {place} does not exist. Pass the one that holds {names[0]}.")
    files = {path.name.lower(): path for path in sorted(place.iterdir()) if path.is_file()}
    for name in names:
        if name.lower() in files:
            return files[name.lower()]
    raise SemiregError(
        f"{place} has none of {listing(names)}; it holds {listing(files) or 'no files'}. "
        "Put the publishers' table there as CSV, or pass the table's own path."
    )


def _pictures(folder: Path, depth: int = 2) -> Iterator[Path]:
    """Archives unpack into a folder, or into a folder within one of the same name."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except PermissionError:
        return
    for entry in entries:
        if entry.name.lower().endswith((".jpg", ".jpeg", ".png")):
            yield Path(entry.path)
        elif depth and entry.is_dir():
            yield from _pictures(Path(entry.path), depth - 1)


def _with_images(columns: dict[str, pd.Series], folder: Path) -> pd.DataFrame:
    frame = pd.DataFrame(columns).reset_index(drop=True)
    wanted = set(frame["image_name"])
    by_folder: dict[Path, dict[str, str]] = {}
    for path in _pictures(folder):
        if (name := path.stem.upper()) in wanted:
            by_folder.setdefault(path.parent, {})[name] = str(path)
    if not by_folder:
        return frame
    # The fullest folder wins, so that a few copies at another resolution are not mixed in.
    paths: dict[str, str] = {}
    for found in sorted(by_folder.values(), key=len, reverse=True):
        paths = found | paths
    frame.insert(0, "image", frame["image_name"].map(paths))
    if absent := sorted(wanted - paths.keys()):
        warn(
            "absent_images",
            f"{len(absent):,} of {len(frame):,} images are not under {folder} ({listing(absent, 3)}), "
            "so 'image' is missing in their rows. Unpack every part of the download there.",
        )
    return frame
