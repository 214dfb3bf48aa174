"""The ISIC 2020 and HAM10000 downloads, as frames ready to fit."""

import os
from pathlib import Path

import pandas as pd
lazy from scipy.cluster.hierarchy import DisjointSet

from semireg.datasets.downloads import files_in, find_table, with_images
from semireg.datasets.sheets import Sheet

_OLDEST = 120
_SEXES = ("female", "male")
_ISIC_SITES = ("head/neck", "lower extremity", "oral/genital", "palms/soles", "torso", "upper extremity")
_ISIC_COLUMNS = ("image_name", "patient_id", "sex", "age_approx", "anatom_site_general_challenge", "target")
_ISIC_TABLES = ("ISIC_2020_Training_GroundTruth_v2.csv", "ISIC_2020_Training_GroundTruth.csv", "train.csv")
_ISIC_DUPLICATES, _PAIR = "ISIC_2020_Training_Duplicates.csv", ("image_name_1", "image_name_2")
_HAM_COLUMNS = ("image_id", "lesion_id", "dx", "dx_type", "age", "sex", "localization")
_HAM_TABLES = ("HAM10000_metadata.csv", "HAM10000_metadata", "HAM10000_metadata.tab")
_HAM_MALIGNANT = ("akiec", "bcc", "mel")
_HAM_BENIGN = ("bkl", "df", "nv", "vasc")


def load_isic2020(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Read the SIIM-ISIC 2020 training set from its folder, or from the path of its table.

    The columns are ``image`` (if the folder has the pictures), ``malignant``, ``age``, ``sex``, ``site``,
    ``patient_id``, ``image_name``, the publishers' ``target`` and ``age_approx``, and where the table has
    them ``lesion_id`` and ``diagnosis``, which gives the outcome away. Rows keep the table's order.

    If the publishers' list of duplicate images is beside the table, there is always a ``lesion_id``, and the
    copies of a picture share it and their ``patient_id``.
    """
    sheet = Sheet(find_table(folder, _ISIC_TABLES), _ISIC_COLUMNS)
    target = sheet.numbers("target", 1, complete=True).astype("int64")
    if "benign_malignant" in sheet:
        stated = sheet.labels("benign_malignant", ("benign", "malignant"))
        clash = stated.notna() & ((stated == "malignant") != (target == 1))
        sheet.refuse("benign_malignant", clash, "Column 'target' says otherwise; download the table again.")
    age = sheet.numbers("age_approx", _OLDEST)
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
    if (pairs := _duplicates(sheet.path.parent, columns["image_name"])) is not None:
        columns["patient_id"] = _joined(columns["patient_id"], pairs)
        columns["lesion_id"] = _joined(columns.get("lesion_id", columns["image_name"]), pairs)
    return with_images(columns, sheet.path.parent)


def _duplicates(folder: Path, images: pd.Series) -> list[tuple[int, int]] | None:
    """The places of the pairs of rows that show one picture; None without the publishers' list."""
    path = files_in(folder).get(_ISIC_DUPLICATES.lower())
    if path is None:
        return None
    sheet = Sheet(path, _PAIR)
    first, second = (pd.Index(images).get_indexer(sheet.identifiers(name)) for name in _PAIR)
    return [pair for pair in zip(first, second, strict=True) if -1 not in pair]  # the table may be a part


def _joined(identifiers: pd.Series, pairs: list[tuple[int, int]]) -> pd.Series:
    """Identifiers that a pair of rows links all become the first of them in the alphabet."""
    linked = DisjointSet(identifiers)
    for first, second in pairs:
        linked.merge(identifiers.iloc[first], identifiers.iloc[second])
    return identifiers.map({name: min(names) for names in linked.subsets() for name in names})


def load_ham10000(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Read HAM10000 from its folder, or from the path of its table.

    The columns are ``image`` (if the folder has the pictures), ``malignant`` (the diagnoses mel, bcc and
    akiec), ``melanoma``, ``age``, ``sex``, ``site``, ``lesion_id``, ``image_name``, ``source`` (if
    given), and ``diagnosis`` and ``confirmed_by``, which give the outcome away. Rows keep their order.
    """
    sheet = Sheet(find_table(folder, _HAM_TABLES), _HAM_COLUMNS)
    diagnosis = sheet.labels("dx", _HAM_MALIGNANT + _HAM_BENIGN, complete=True)
    columns = {
        "malignant": diagnosis.isin(_HAM_MALIGNANT).astype("int64"),
        "melanoma": (diagnosis == "mel").astype("int64"),
        "age": sheet.numbers("age", _OLDEST),
        "sex": sheet.labels("sex", _SEXES),
        "site": sheet.labels("localization"),
        "lesion_id": sheet.identifiers("lesion_id"),
        "image_name": sheet.identifiers("image_id", unique=True),
        "diagnosis": diagnosis,
        "confirmed_by": sheet.labels("dx_type"),
    }
    if "dataset" in sheet:
        columns["source"] = sheet.labels("dataset")
    return with_images(columns, sheet.path.parent)
