"""Volumes from NIfTI files, DICOM series, stacks and arrays."""

import itertools
import shutil

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scans import AXIAL, PATIENT, axial_slices, dicom, item, learn, nifti, read, series

from semireg import SemiregError
from semireg.vision.reading import decoding
from semireg.vision.reading import images as reading
from semireg.vision.reading.cache import CachedImages

VOXELS = np.random.default_rng(0).integers(-1000, 1000, (14, 11, 9), dtype=np.int16)


def assert_same(*values):
    images = learn(VOXELS, *values, size=8, volume=True)[0]
    assert images[0].std() > 5
    assert_allclose(images, np.broadcast_to(images[0], images.shape), atol=1e-3)


def refused(message, value, volume=True):
    with pytest.raises(SemiregError, match=f"row 1: .*{message}"):
        learn(VOXELS if volume else VOXELS[0], value, volume=volume)


def test_all_48_orientations_give_one_volume(tmp_path):
    upright, paths = nibabel.Nifti1Image(VOXELS, np.diag([0.7, 0.7, 3, 1])), []
    for axes, signs in itertools.product(
        itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)
    ):
        paths.append(tmp_path / f"{len(paths)}.nii.gz")
        upright.as_reoriented(np.column_stack([axes, signs])).to_filename(paths[-1])
    assert_same(*paths, VOXELS[None], VOXELS[..., None], nifti(tmp_path / "4d.nii", VOXELS[..., None]))


def test_a_folder_is_ordered_by_position_and_other_files_are_passed_over(tmp_path):
    folder = series(tmp_path / "axial", VOXELS)
    (folder / "README").write_text("Exported")
    (folder / "._IM0.dcm").write_bytes(bytes(50))
    sagittal = tmp_path / "sagittal"
    sagittal.mkdir()
    for right, plane in enumerate(VOXELS):
        # Each slice has a rescaling of its own, as in PET.
        stored = np.ascontiguousarray(plane.T[::-1, ::-1] + right)
        place = {"ImagePositionPatient": [-right, 0, 0], "ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}
        dicom(sagittal / f"{right}.dcm", stored, RescaleSlope=1, RescaleIntercept=-right, **place)
    assert_same(folder, sagittal)


def test_multi_frame_files(tmp_path):
    slices, order = axial_slices(VOXELS), [4, 0, 8, 1, 7, 2, 6, 3, 5]
    frames = [item(PlanePositionSequence=item(ImagePositionPatient=[0, 0, z]))[0] for z in order]
    shared = item(PlaneOrientationSequence=item(ImageOrientationPatient=AXIAL))
    tifffile.imwrite(tmp_path / "stack.tif", VOXELS, photometric="minisblack", compression="lzw")
    assert_same(
        dicom(
            tmp_path / "a",
            slices[order],
            PerFrameFunctionalGroupsSequence=frames,
            SharedFunctionalGroupsSequence=shared,
        ),
        dicom(tmp_path / "b", slices[::-1].copy(), ImageOrientationPatient=AXIAL, SpacingBetweenSlices=-2),
        dicom(tmp_path / "cine", VOXELS),
        tmp_path / "stack.tif",
    )
    for name in ("a", "cine", "stack.tif"):
        refused("pass volume=True", tmp_path / name, volume=False)


def test_resizing_is_pillows_along_each_axis():
    line = np.random.default_rng(0).random(37).astype(np.float32)
    expected = 255 * np.asarray(Image.fromarray(line[None]).resize((8, 1), Image.Resampling.BICUBIC))[0]
    for axis in range(3):
        voxels = np.moveaxis(np.broadcast_to(line, (5, 12, 37)), 2, axis)
        found = learn(voxels, size=8, volume=True, window=(0, 1))[0][0, ..., 0]
        assert_allclose(np.moveaxis(found, axis, 2)[3, 4], expected, atol=1e-3)


def test_eight_bit_volumes_stay_eight_bit():
    voxels = (VOXELS[:8, :8, :8] % 256).astype(np.uint8)
    images, form = learn(voxels, voxels.repeat(2, 0), size=8, volume=True)
    assert images.dtype == np.uint8
    assert_array_equal(images[0, ..., 0], voxels)
    with pytest.raises(SemiregError, match="is not 8-bit"):
        read(form, VOXELS)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"SeriesInstanceUID": "1.2.9"}, "mixes several series"),
        ({"ImagePositionPatient": [5, 7, -9]}, "several slices at one position"),
        ({"ImagePositionPatient": [5, 7, -14]}, "missing slice, or uneven spacing, after slice 1 of 10"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}, "different planes"),
        ({"ImagePositionPatient": None}, "no position"),
        ({"Rows": 3}, "different sizes"),
    ],
)
def test_a_slice_that_does_not_belong_is_an_error(tmp_path, fields, message):
    folder = series(tmp_path / "scan", VOXELS)
    place = {"ImagePositionPatient": [5, 7, -11.5], "ImageOrientationPatient": AXIAL}
    dicom(folder / "extra", axial_slices(VOXELS)[0], **place | fields)
    refused(message, folder)


@pytest.mark.parametrize("kept", [0, 0.5, 0.9])
def test_a_damaged_slice_is_an_error_even_at_an_end(tmp_path, kept):
    folder = series(tmp_path / "scan", VOXELS)
    place = {"ImagePositionPatient": [5, 7, -11.5], "ImageOrientationPatient": AXIAL}
    last = dicom(folder / "IM9", axial_slices(VOXELS)[0], **place)
    last.write_bytes(last.read_bytes()[: int(kept * last.stat().st_size)])
    refused("damaged", folder)


def test_pictures_and_volumes_are_not_taken_for_each_other(tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    refused("no DICOM image directly in it", tmp_path)
    for volume in (VOXELS, nifti(tmp_path / "a.nii", VOXELS), series(tmp_path / "scan", VOXELS)):
        refused("[Pp]ass volume=True", volume, volume=False)
    pictures = [VOXELS[0], np.zeros((8, 8, 3), np.uint8), Image.new("L", (8, 8)), tmp_path / "a.png"]
    for picture in (*pictures, tmp_path / "scan" / "IM0", nifti(tmp_path / "b.nii", VOXELS[0])):
        refused("single picture", picture)
    refused("several volumes", nifti(tmp_path / "c.nii", np.stack([VOXELS] * 2, 3)))


def test_the_voxel_limit_is_read_from_the_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    frames = dicom(tmp_path / "a.dcm", VOXELS, NumberOfFrames=10**9)
    for huge in (tmp_path / "a.nii", frames, np.broadcast_to(0.5, (2000,) * 3)):
        refused("over the limit of 600,000,000 voxels", huge)


def test_cached_volumes_are_shared_between_scales_and_hold_no_header(tmp_path, monkeypatch):
    folders = [series(tmp_path / f"scan{i}", VOXELS // (i + 1)) for i in range(4)]
    in_memory, form = learn(*folders, size=8, volume=True)
    monkeypatch.setenv("SEMIREG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(reading, "LARGE_BYTES", 0)
    monkeypatch.setattr(reading, "FEWEST_CACHED_VOLUMES", 2)
    cached = learn(*folders, size=8, volume=True)[0]
    assert isinstance(cached, CachedImages)
    assert_array_equal(cached[:], in_memory)
    assert_array_equal(cached[2], in_memory[2])
    stored = b"".join(path.read_bytes() for path in (tmp_path / "cache" / "images").iterdir())
    assert PATIENT.encode() not in stored
    with monkeypatch.context() as patch:
        patch.delattr(decoding, "resized")
        assert learn(*folders[2:], size=8, volume=True)[1].scale.high < form.scale.high
    shutil.copy(folders[0] / "IM3", folders[1] / "IM3")
    assert not np.array_equal(read(form, *folders)[1], in_memory[1])
