"""DICOM and NIfTI pictures."""

import gzip
import subprocess
import sys
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid
from scans import ENCODERS, dicom, item, learn, nifti, series

from semireg import SemiregError

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"
CT = pydicom.dcmread(SAMPLES / "CT_small.dcm").pixel_array[:, 20:] - np.int16(1024)
LEVELS = (CT + 1024).astype(np.uint16)  # 12 bits


def assert_same(*values, tolerance=1e-3, **options):
    images = learn(*values, **options)[0].astype(float)
    assert images[0].std() > 5
    assert_allclose(images, np.broadcast_to(images[0], images.shape), atol=tolerance)


@pytest.mark.parametrize("window", [None, (-1000, 400)])
def test_one_ct_slice_is_the_same_in_any_container(tmp_path, window):
    scaled = nibabel.Nifti2Image(LEVELS * 2, np.eye(4))
    scaled.header.set_slope_inter(0.5, -1024)
    scaled.to_filename(tmp_path / "scaled.nii")
    shifted = dicom(tmp_path / "no_extension", LEVELS, RescaleSlope=1, RescaleIntercept=-1024)
    (tmp_path / "zipped.gz").write_bytes(gzip.compress(shifted.read_bytes()))
    table = item(LUTDescriptor=[4096, 0, 16], LUTData=(4095 - np.arange(4096, dtype="<u2")).tobytes())
    table[0]["LUTData"].VR = "OW"
    assert_same(LEVELS, dicom(tmp_path / "table", 4095 - LEVELS, ModalityLUTSequence=table))
    enhanced = item(PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=-1024))
    assert_same(
        CT,
        CT.astype(float),
        shifted,
        tmp_path / "zipped.gz",
        dicom(tmp_path / "signed", CT, WindowCenter=40, WindowWidth=80),
        dicom(tmp_path / "halved", (CT + 500) * 2, RescaleSlope=0.5, RescaleIntercept=-500),
        dicom(tmp_path / "enhanced", LEVELS, SharedFunctionalGroupsSequence=enhanced),
        dicom(tmp_path / "rle", CT, syntax=uid.RLELossless),
        dicom(tmp_path / "wavelets", CT, syntax=uid.JPEG2000Lossless),
        tmp_path / "scaled.nii",
        nifti(tmp_path / "plain.nii.gz", CT[..., None]),
        nifti(tmp_path / "converted.nii", CT.T[:, ::-1, None], np.diag([-0.7, 0.7, 5, 1])),  # as by dcm2niix
        window=window,
    )


@pytest.mark.parametrize(
    "syntax", [*ENCODERS, uid.JPEG2000Lossless, uid.RLELossless], ids=lambda each: each.keyword
)
@pytest.mark.parametrize(("stored", "bits"), [(CT, 16), (CT, 12), (LEVELS, 12), (LEVELS.astype("u1"), 8)])
def test_every_lossless_syntax_gives_the_same_picture(tmp_path, syntax, stored, bits):
    assert_same(stored, dicom(tmp_path / "a", stored, bits=bits, syntax=syntax))


def test_large_files_are_read_alone_and_in_a_folder(tmp_path):
    large = CT.repeat(13, 0).repeat(13, 1)
    assert large.nbytes > 2**22
    voxels = np.dstack([large, -large])
    folder = series(tmp_path / "scan", voxels)
    assert_same(voxels, folder, volume=True)
    (tmp_path / "zipped").write_bytes(gzip.compress(dicom(tmp_path / "a", large).read_bytes(), 1))
    assert_same(large, tmp_path / "a", tmp_path / "zipped")


@pytest.mark.parametrize(
    ("stored", "twin", "bits"),
    [
        (LEVELS, 4095 - LEVELS, 12),
        (CT, -1 - CT, 16),
        ((LEVELS // 16).astype("u1"), (~(LEVELS // 16)).astype("u1"), 8),
    ],
)
def test_a_monochrome1_radiograph_equals_its_twin(tmp_path, stored, twin, bits):
    inverted = dicom(tmp_path / "b", twin, "MONOCHROME1", bits, PresentationLUTShape="INVERSE")
    assert_same(stored, dicom(tmp_path / "a", stored, bits=bits), inverted)


def test_palette_and_ybr_pictures_are_rgb(tmp_path):
    colours = np.random.default_rng(0).integers(256, size=(256, 3), dtype=np.uint8)
    codes, palette = (LEVELS // 128).astype(np.uint8), {}
    for name, column in zip(("Red", "Green", "Blue"), colours.T, strict=True):
        palette[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        palette[f"{name}PaletteColorLookupTableData"] = (column.astype("<u2") * 257).tobytes()
    picture = colours[codes]
    assert_same(picture, dicom(tmp_path / "palette", codes, "PALETTE COLOR", **palette))
    ybr = pydicom.pixels.convert_color_space(picture, "RGB", "YBR_FULL")
    assert_same(picture, dicom(tmp_path / "ybr", ybr, "YBR_FULL"), tolerance=2)


def test_each_of_pydicoms_files_loads_or_is_refused_for_a_true_reason():
    # A wrong scan header, a delimiter inside the pixels, "1A" frames, a stray first byte, and a cut
    damaged = {"JPEG-lossy", "JPEG2000-embedded-sequence-delimiter", "badVR", "no_meta", "MR_truncated"}
    paths = sorted(SAMPLES.glob("*.dcm"))
    assert len(paths) > 70
    for path in paths:
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(path, force=True)
        if path.stem in damaged or "PixelData" not in header or "Rows" not in header:
            with pytest.raises(SemiregError, match="damaged" if path.stem in damaged else "without pixels"):
                learn(path)
        elif header.get("NumberOfFrames", 1) > 1:
            with pytest.raises(SemiregError, match="several frames"):
                learn(path)
            assert learn(path, volume=True)[0].std() > 0
        elif header.PhotometricInterpretation == "MONOCHROME2":
            with warnings.catch_warnings(action="ignore"):
                expected = pydicom.pixels.apply_modality_lut(header.pixel_array, header)
            expected = expected * header.get("DoseGridScaling", 1) * (255 if header.BitsAllocated == 1 else 1)
            assert_same(path, expected, window=(expected.min(), expected.max()), size=64)
        else:
            assert learn(path)[0].std() > 0


def test_the_libraries_are_first_imported_in_threads_without_a_warning(tmp_path):
    script = (
        "import sys, numpy\n"
        "from semireg.vision.reading.images import read_training_images\n"
        "read_training_images(numpy.array(sys.argv[1:], object), 8, False, (0, 99), sys.argv[1:], False)\n"
    )
    files = [*SAMPLES.glob("MR_small*.dcm"), *(nifti(tmp_path / f"{i}.nii", CT) for i in range(4))]
    subprocess.run([sys.executable, "-W", "error", "-c", script, *files], check=True)


def test_no_header_field_reaches_a_message(tmp_path):
    with pytest.warns(UserWarning, match="Invalid value"):
        odd = dicom(tmp_path / "odd", CT, SeriesInstanceUID="Secret", SpecificCharacterSet="ISO_IR 100")
    odd.write_bytes(odd.read_bytes().replace(b"ISO_IR 100", b"Secret Set"))
    assert_same(CT, odd)  # and no warning
    slope = dicom(tmp_path / "slope", CT, RescaleSlope="123456", RescaleIntercept=0)
    slope.write_bytes(slope.read_bytes().replace(b"123456", b"Secret"))
    kind = dicom(tmp_path / "kind", CT)
    kind.write_bytes(kind.read_bytes().replace(b"MONOCHROME2", b"Secret Kind"))
    with pytest.raises(SemiregError, match="2 of 2 images") as caught:
        learn(slope, kind)
    assert "Secret" not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("name", ["plain.dcm", "rle.dcm", "jpeg.dcm", "a.nii", "a.nii.gz"])
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.999])
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    path = tmp_path / name
    syntax = {"rle.dcm": uid.RLELossless, "jpeg.dcm": uid.JPEGLosslessSV1}.get(name)
    nifti(path, CT) if ".nii" in name else dicom(path, CT, syntax=syntax)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(SemiregError, match="row 1"):
        learn(CT, path)


def test_the_pixel_limit_is_read_from_the_header(tmp_path):
    with pytest.raises(SemiregError, match="over the limit of 80,000,000 pixels"):
        learn(dicom(tmp_path / "a", CT, Rows=60_000, Columns=60_000))


def test_a_coronal_nifti_slice_is_upright(tmp_path):
    to_patient = np.array([[-1.0, 0, 0, 9], [0, 0, 1, 0], [0, -1, 0, 9], [0, 0, 0, 1]])  # left, then inferior
    assert_array_equal(*learn(CT, nifti(tmp_path / "a.nii", CT.T, to_patient))[0])
