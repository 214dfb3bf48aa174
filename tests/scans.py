"""Medical files, written with pydicom and nibabel, and a short way to read any images."""

import imagecodecs
import nibabel
import numpy as np
from pydicom import Dataset, FileMetaDataset, encaps, uid

from semireg.data.source import objects
from semireg.vision.reading.images import read_images, read_training_images

PATIENT = "Secret^Patient"
AXIAL = [1, 0, 0, 0, 1, 0]
# Those that pydicom cannot write
ENCODERS = {
    uid.JPEGLosslessSV1: lambda x, bits: imagecodecs.jpeg8_encode(
        x & (2**bits - 1), lossless=True, bitspersample=bits
    ),
    uid.JPEGLSLossless: lambda x, bits: imagecodecs.jpegls_encode(x),
    uid.HTJ2KLossless: lambda x, bits: imagecodecs.htj2k_encode(x, reversible=True),
}


def dicom(path, stored, kind="MONOCHROME2", bits=None, syntax=None, **fields):
    header = Dataset()
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    header.SOPClassUID, header.SOPInstanceUID = uid.CTImageStorage, "1.2.3.4"
    header.PatientName, header.SeriesInstanceUID = PATIENT, "1.2.3"
    header.set_pixel_data(stored, kind, bits or 8 * stored.itemsize)
    header.update(fields)
    if syntax in ENCODERS:
        unsigned = stored.view(f"u{stored.itemsize}")
        header.PixelData = encaps.encapsulate([ENCODERS[syntax](unsigned, header.BitsStored)])
        header.file_meta.TransferSyntaxUID, header["PixelData"].VR = syntax, "OB"
    elif syntax:
        header.compress(syntax)
    header.save_as(path, enforce_file_format=True)
    return path


def item(**fields):
    """A sequence of one item."""
    found = Dataset()
    found.update(fields)
    return [found]


def nifti(path, voxels, affine=None):
    nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine).to_filename(path)
    return path


def axial_slices(voxels):
    """A volume whose axes point right, anterior and superior, as a scanner stores it from the feet up."""
    return np.ascontiguousarray(voxels[::-1, ::-1].T)


def series(folder, voxels, **fields):
    """Files whose names and numbers are in no order."""
    folder.mkdir()
    names = np.random.default_rng(0).permutation(voxels.shape[2]).tolist()
    for height, (name, pixels) in enumerate(zip(names, axial_slices(voxels), strict=True)):
        place = {"ImagePositionPatient": [5, 7, 2.5 * height - 9], "ImageOrientationPatient": AXIAL}
        dicom(folder / f"IM{name}", pixels, InstanceNumber=name, **place | fields)
    return folder


def learn(*values, size=16, volume=False, window=None):
    """The images, and the form that they give their column."""
    return read_training_images(objects(values), size, volume, window, range(len(values)), False)


def read(form, *values):
    return read_images(objects(values), form, range(len(values)), False)
