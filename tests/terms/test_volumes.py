"""Volumes and physical units, from the table to the prediction."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from entry_points import reloaded
from numpy.testing import assert_allclose
from scans import PATIENT, dicom, nifti, series

import semireg
from semireg import SemiregError


def columns(rows, seed):
    """The trait is how many slices a bright column runs through. Each slice shows it alike, or not at all."""
    rng = np.random.default_rng(seed)
    scans, length = rng.normal(-800, 50, (rows, 8, 8, 8)).astype(np.int16), rng.integers(1, 8, rows)
    for scan, slices in zip(scans, length, strict=True):
        bottom = rng.integers(9 - slices)
        scan[1:3, 4:7, bottom : bottom + slices] += 800
    age = 60 + 2 * length + rng.normal(0, 4, rows)
    return pd.DataFrame({"scan": list(scans), "length": length, "age": age, "y": rng.normal(length)})


@pytest.fixture(scope="module")
def fit():
    return semireg.fit(
        "y ~ age + cnn(scan, volume=True, size=8, members=3)", columns(200, 0), family="gaussian"
    )


@pytest.fixture(scope="module")
def new():
    return columns(100, 1)


def test_a_trait_of_depth_is_read_and_its_confounding_removed(fit, new):
    assert np.corrcoef(fit.predict(new.assign(age=68)), new.length)[0, 1] > 0.95
    lower, upper = fit.conf_int().loc["age"]
    assert lower < 0 < upper < 0.1  # without the image it is 0.25
    assert np.isfinite(fit.sensitivity("age")).all(axis=None)


def test_one_volume_predicts_the_same_however_it_is_stored(fit, new, tmp_path):
    scan = new.scan[0]
    turned = nibabel.Nifti1Image(scan, np.eye(4)).as_reoriented([[2, -1], [0, 1], [1, -1]])
    turned.to_filename(tmp_path / "turned.nii.gz")
    forms = [tmp_path / "turned.nii.gz", nifti(tmp_path / "a.nii", scan), series(tmp_path / "scan", scan)]
    expected = fit.predict({"scan": scan, "age": 60})[0]
    assert_allclose(reloaded(fit).predict({"scan": [*forms, forms], "age": 60}), expected, rtol=1e-5)


def test_novelty_flags_other_units_and_a_wrong_orientation(fit, new):
    assert fit.novelty(new).flag.mean() < 0.12
    for change in (lambda scan: scan + 1024, lambda scan: scan.T):
        assert fit.novelty(new.assign(scan=new.scan.map(change))).flag.mean() > 0.9


def test_saliency_shows_the_slice_that_matters_as_a_radiologist_would(fit, new):
    axes = fit.plot_saliency(new[new.length == 7][:2])
    assert axes[0, 1].get_title().endswith(" of 8")
    shown = axes[0, 0].images[0].get_array()[..., 0]
    assert shown[1:4, 5:7].min() > 150  # the column is at the patient's front and left


def test_only_a_three_dimensional_backbone_reads_volumes(new):
    net = torch.nn.Conv3d(1, 4, 3)  # noqa: F841
    formula = "y ~ cnn(scan, volume=True, size=8, epochs=1, members=1, augment='dihedral', backbone={})"
    assert semireg.fit(formula.format("net"), new, family="gaussian").predict(new).std() > 0
    with pytest.raises(SemiregError, match="reads flat pictures"):
        semireg.fit(formula.format("'resnet18'"), new, family="gaussian")
    with pytest.raises(SemiregError, match="from 4 to 256"):
        semireg.fit("y ~ cnn(scan, volume=True, size=512)", new, family="gaussian")


@pytest.mark.parametrize("window", ["", ", window=(-1000, 400)"])
def test_a_model_of_dicom_files_holds_no_header_and_reads_arrays_alike(new, tmp_path, window):
    slices = [scan[:, 5] for scan in new.scan]
    stored = [(pixels + 1024).astype(np.uint16) for pixels in slices]
    files = [
        dicom(tmp_path / str(i), s, RescaleSlope=1, RescaleIntercept=-1024) for i, s in enumerate(stored)
    ]
    data = new.assign(scan=files)
    fit = semireg.fit(f"y ~ cnn(scan, size=8, epochs=2, members=1{window})", data, family="gaussian")
    fit.save(tmp_path / "model")
    assert ("black is -1000 and white is 400" in " ".join(str(fit.summary()).split())) == bool(window)
    assert PATIENT.encode() not in (tmp_path / "model").read_bytes()
    risks = semireg.load(tmp_path / "model").predict({"scan": slices})
    assert_allclose(risks, fit.predict(data), rtol=1e-5)
    assert np.corrcoef(risks, new.length)[0, 1] > 0.9
