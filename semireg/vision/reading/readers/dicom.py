"""DICOM files and folders of slices, through pydicom.

Only the fields that describe pixels and their place are parsed, and no message quotes one.
"""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
lazy import pydicom
lazy from pydicom import Dataset, pixels, uid

from semireg.errors import SemiregError
from semireg.util.arrays import Array
from semireg.vision.reading.readers import dicom_codecs
from semireg.vision.reading.readers.base import Picture, Volume, check_area, check_voxels, several_frames
from semireg.vision.reading.readers.series import stacked

HEAD_BYTES = 132
# A file without the standard's preamble starts with group 2 or 8, in either byte order.
_BARE_STARTS = (b"\x02\x00\x00\x00", b"\x02\x00\x01\x00", b"\x08\x00", b"\x00\x08\x00")
# pydicom parses a file faster in memory. In a larger one, the pixels wait until the limits are checked.
_IN_MEMORY_BYTES, _DEFERRED_BYTES = 2**22, 2**12
_SERIES = 0x0020000E
_PIXEL_DATA = (0x7FE00008, 0x7FE00009, 0x7FE00010)  # floats, doubles and integers
_TAGS = [
    _SERIES,
    0x00180088,  # spacing between slices
    0x00200032,  # position
    0x00200037,  # orientation
    *(0x00280000 + element for element in (2, 4, 6, 8, 0x10, 0x11, 0x100, 0x101, 0x102, 0x103)),  # layout
    0x00281052,  # intercept
    0x00281053,  # slope
    *(0x00280000 + table + colour for table in (0x1100, 0x1200, 0x1220) for colour in (1, 2, 3)),  # palettes
    0x00283000,  # modality look-up table
    0x3004000C,  # a dose grid's offsets
    0x3004000E,  # and its scale
    0x52009229,  # the same facts in an enhanced file, for all frames
    0x52009230,  # and for each
    0x7FE00001,  # where compressed frames start
    0x7FE00002,  # and their lengths
    *_PIXEL_DATA,
]


def recognises(head: bytes) -> bool:
    return head[128:HEAD_BYTES] == b"DICM" or head.startswith(_BARE_STARTS)


def picture(file: BinaryIO, size: int | None) -> Picture:
    header = _image_header(file)
    check_area(header.Rows, header.Columns)
    if _frame_count(header) > 1:
        raise several_frames()
    return Picture(_frame(header, 0))


def volume(file: BinaryIO) -> Volume:
    return _volume([_image_header(file)])


def folder_volume(folder: Path) -> Volume:
    """Files that are no DICOM images, such as a DICOMDIR, a report or a README, are passed over."""
    headers, paths = [], sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
    for path in paths:
        if (header := _slice_header(path)) is not None:
            headers.append(header)
            check_voxels(max(len(paths), 2), header.Rows, header.Columns)
    if not headers:
        raise SemiregError("is a folder with no DICOM image directly in it; give the folder of one series")
    # The raw bytes, since pydicom would quote an irregular identifier in a warning.
    if len({getattr(header.get_item(_SERIES), "value", None) for header in headers}) > 1:
        raise SemiregError("mixes several series; give each a folder of its own")
    return _volume(headers)


def _slice_header(path: Path) -> Dataset | None:
    """None for another kind of file. A damaged slice is an error, since no gap shows one lost at an end."""
    with path.open("rb") as file:
        head = file.peek(HEAD_BYTES)
        header = _header(file) if recognises(head) else None
    if header is not None:
        if _has_pixels(header):
            return header
        is_slice = "Image Storage" in uid.UID(header.file_meta.get("MediaStorageSOPClassUID", "")).name
    else:
        is_slice = not head or path.suffix.lower() == ".dcm"
    if is_slice:
        raise SemiregError("holds a slice that is empty or damaged")
    return None


def _header(file: BinaryIO) -> Dataset:
    expected = min(os.fstat(file.fileno()).st_size, _IN_MEMORY_BYTES)
    if len(content := file.read(expected + 1)) <= expected:
        header = pydicom.dcmread(io.BytesIO(content), force=True, specific_tags=_TAGS)
        header.buffer = None  # or a folder's slices would be held twice
    else:
        file.seek(0)
        header = pydicom.dcmread(file, defer_size=_DEFERRED_BYTES, force=True, specific_tags=_TAGS)
    if not header.file_meta.get("TransferSyntaxUID"):
        implicit, little_endian = header.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return header


def _has_pixels(header: Dataset) -> bool:
    return "Rows" in header and any(tag in header for tag in _PIXEL_DATA)


def _image_header(file: BinaryIO) -> Dataset:
    header = _header(file)
    if not _has_pixels(header):
        raise SemiregError("is a DICOM file without pixels: a report, a plan, an index, or one cut short")
    return header


def _frame_count(header: Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def _volume(headers: list[Dataset]) -> Volume:
    if len({(header.Rows, header.Columns, header.get("SamplesPerPixel")) for header in headers}) > 1:
        raise SemiregError("mixes slices of different sizes; give each series a folder of its own")
    check_voxels(sum(map(_frame_count, headers)), headers[0].Rows, headers[0].Columns)
    frames = [(header, index) for header in headers for index in range(_frame_count(header))]
    orientations = [_field(*frame, "PlaneOrientationSequence", "ImageOrientationPatient") for frame in frames]
    positions = [_field(*frame, "PlanePositionSequence", "ImagePositionPatient") for frame in frames]
    if len(headers) == 1 and "PerFrameFunctionalGroupsSequence" not in headers[0]:
        positions = _positions_by_offset(headers[0])
    if all(orientations) and all(positions):
        order, directions = stacked(np.array(orientations, float), np.array(positions, float))
        return Volume(_slabs([frames[place] for place in order]), directions)
    if len(headers) > 1:
        raise SemiregError("holds slices that state no position, so their order is unknown")
    return Volume(_slabs(frames))  # as in a cine loop, whose order is the file's


def _positions_by_offset(header: Dataset) -> list[list[float] | None]:
    """An older multi-frame file states one orientation, and its frames advance along the normal to that."""
    if not (orientation := header.get("ImageOrientationPatient")):
        return [None]
    steps = np.arange(_frame_count(header)) * float(header.get("SpacingBetweenSlices") or 1)
    offsets = np.array(header.get("GridFrameOffsetVector") or steps, float)
    return np.outer(offsets, np.cross(*np.array(orientation, float).reshape(2, 3))).tolist()


def _slabs(frames: list[tuple[Dataset, int]]) -> Iterator[Array]:
    frames.reverse()
    while frames:  # popping lets go of each file's pixels once they are used
        yield _frame(*frames.pop())[None]


def _group(header: Dataset, index: int, name: str) -> Dataset:
    """Where a frame's fields of one kind are: in its own group, in the shared one, or in the header."""
    for sequence, place in (
        ("PerFrameFunctionalGroupsSequence", index),
        ("SharedFunctionalGroupsSequence", 0),
    ):
        if header.get(sequence) and (found := header[sequence][place].get(name)):
            return found[0]
    return header


def _field(header: Dataset, index: int, group: str, name: str) -> Any:
    return _group(header, index, group).get(name)


def _frame(header: Dataset, index: int) -> Array:
    """(rows, columns, channels): RGB, or grey in the modality's units with higher values brighter."""
    stored = _stored(header, index)
    kind = header.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, header)
        has_high_byte = colours.itemsize > 1 and header.RedPaletteColorLookupTableDescriptor[2] > 8
        return (colours >> 8 if has_high_byte else colours).astype(np.uint8)
    if stored.ndim == 3:
        return stored
    if header.get("BitsAllocated") == 1:
        return stored.astype(bool)[..., None]
    return _grey(stored, header, index, inverted=kind == "MONOCHROME1")[..., None]


def _stored(header: Dataset, index: int) -> Array:
    syntax = header.file_meta.TransferSyntaxUID
    if header.SamplesPerPixel == 1 and dicom_codecs.is_available(syntax):
        decoder = dicom_codecs.decoder(syntax)
    else:
        try:
            decoder = pixels.get_decoder(syntax)
        except NotImplementedError:
            raise SemiregError("is compressed in a way that pydicom cannot decode, as video is") from None
    return decoder.as_array(header, index=index)[0]


def _grey(stored: Array, header: Dataset, index: int, inverted: bool) -> Array:
    """Inverting mirrors the range that the file could hold, and never the range that it happens to hold."""
    if header.get("ModalityLUTSequence"):
        values = pixels.apply_modality_lut(stored.astype(np.int32), header)
        return 2 ** header.ModalityLUTSequence[0].LUTDescriptor[2] - 1 - values if inverted else values
    if inverted:
        stored = (2**header.BitsStored - 1 if stored.dtype.kind == "u" else -1) - stored
    rescaling = _group(header, index, "PixelValueTransformationSequence")
    slope = float(rescaling.get("RescaleSlope") or header.get("DoseGridScaling") or 1)
    intercept = float(rescaling.get("RescaleIntercept") or 0)
    if (slope, intercept) == (1, 0):
        return stored
    values = np.multiply(stored, slope, dtype=np.promote_types(stored.dtype, np.float32))
    values += intercept
    return values
