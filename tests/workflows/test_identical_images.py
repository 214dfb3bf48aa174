"""No fold or split separates rows that hold the same image."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import semireg
from semireg.data.digests import joined_groups
from semireg.vision.training import members

FORMULA = "y ~ cnn(image, size=8, epochs=1, members=3)"


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Each of 30 images four times: twice by one path, once by another, and once as an array."""
    folder, rng, rows = tmp_path_factory.mktemp("images"), np.random.default_rng(0), []
    for number in range(30):
        pixels = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
        one, other = str(folder / f"{number}.png"), str(folder / f"copy{number}.bmp")
        for path in (one, other):
            Image.fromarray(pixels).save(path)
        rows += [{"y": number % 2, "number": number, "image": cell} for cell in (one, one, other, pixels)]
    return pd.DataFrame(rows).sample(frac=1, random_state=0, ignore_index=True)


def test_the_networks_own_folds(copies, monkeypatch):
    folds, assign = [], members.assign_folds
    monkeypatch.setattr(members, "assign_folds", lambda *given: folds.append(assign(*given)) or folds[-1])
    semireg.fit(FORMULA, copies, "mle")
    assert pd.Series(folds[0]).groupby(copies.number).nunique().max() == 1


def test_the_folds_of_a_cross_validation(copies):
    found = semireg.cross_validate(FORMULA, copies, 2, method="mle")
    assert found.folds.groupby(copies.number).nunique().max() == 1


def test_patients_who_share_an_image_are_joined_but_not_by_a_placeholder():
    patients = np.arange(20) // 2
    images = np.array([1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 10, 0, 0, 0, 0, 0, 0, 0, 0], np.uint64)
    assert list(joined_groups(patients, images)[::2]) == [0, 0, 0, 1, 2, 3, 4, 5, 6, 7]
