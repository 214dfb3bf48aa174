"""Choose a reader for a cell. A file is known by its first bytes, and never by its name."""

import gzip
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from semireg.errors import SemiregError
from semireg.util.arrays import Array
from semireg.util.files import is_path
from semireg.vision.reading.form import DoesNotFit
from semireg.vision.reading.readers import arrays, dicom, nifti, photographs, tiff
from semireg.vision.reading.readers.base import MAX_PIXELS, Picture, Volume, single_picture

_HEAD_BYTES = 348  # to the end of a NIfTI header
_GZIP = b"\x1f\x8b"


class Reader(NamedTuple):
    """A ``medical`` file may be gzipped, and a library's error about it may quote a patient's details."""

    name: str
    recognises: Callable[[bytes], bool]
    picture: Callable[[BinaryIO, int | None], Picture]
    volume: Callable[[BinaryIO], Volume]
    medical: bool = False


# DICOM comes before TIFF, since a file can be both. Pillow recognises its own formats, and so comes last.
READERS = (
    Reader("NIfTI", nifti.recognises, nifti.picture, nifti.volume, medical=True),
    Reader("DICOM", dicom.recognises, dicom.picture, dicom.volume, medical=True),
    Reader("TIFF", tiff.recognises, tiff.picture, tiff.volume),
    Reader("photograph", lambda _: True, photographs.picture, photographs.volume),
)


def read_picture(value: object, size: int | None) -> Picture:
    """``size`` is the square that it is meant for, if a reader may save work by reducing it."""
    if is_path(value):
        return _from_file(_raw(Path(value).expanduser()), size)
    if isinstance(value, Image.Image):
        return _from_image(value)
    return arrays.picture(_as_array(value))


@contextmanager
def opened_volume(value: object) -> Iterator[Volume]:
    """Its slabs must be taken inside the block."""
    if isinstance(value, Image.Image):
        raise single_picture()
    if not is_path(value):
        yield arrays.volume(_as_array(value))
    elif (path := Path(value).expanduser()).is_dir():
        with _unquoted("holds a DICOM file"):
            yield dicom.folder_volume(path)
    else:
        with _opened(_raw(path)) as (reader, file):
            yield reader.volume(file)


def file_statuses(path: str | os.PathLike[str], volume: bool) -> dict[Path, os.stat_result]:
    """The status of a file, or of each file in a volume's folder."""
    path = Path(path).expanduser()
    status = path.stat()
    if volume and stat.S_ISDIR(status.st_mode):
        return {file: file.stat() for file in sorted(path.iterdir()) if file.is_file()}
    if not stat.S_ISREG(status.st_mode):
        raise SemiregError("is a folder or a device, not a file; for a folder of slices, pass volume=True")
    if status.st_size == 0:
        raise SemiregError("is an empty file")
    return {path: status}


def fault(error: Exception) -> str:
    """What is wrong with an image, worded to follow its name."""
    if isinstance(error, SemiregError):
        return str(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "does not exist"
    if isinstance(error, PermissionError):
        return "may not be read by this user"
    if isinstance(error, UnidentifiedImageError):
        return f"is damaged, or in none of the formats DICOM, NIfTI, {', '.join(photographs.FORMATS)}"
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        limit = min(MAX_PIXELS, Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
        return f"is over the limit of {limit:,} pixels; shrink it"
    return f"cannot be decoded ({str(error)[:120] or type(error).__name__})"


def _raw(path: Path) -> io.FileIO:
    return io.FileIO(os.fspath(path))  # pydicom opens a file again by its name, which must be text


def _from_file(raw: io.FileIO | io.BytesIO, size: int | None = None) -> Picture:
    with _opened(raw) as (reader, file):
        return reader.picture(file, size)


@contextmanager
def _opened(raw: io.FileIO | io.BytesIO) -> Iterator[tuple[Reader, BinaryIO]]:
    with photographs.WatchedFile(raw) as file:
        zipped = file.peek(1).startswith(_GZIP)
        content: BinaryIO = gzip.GzipFile(fileobj=file) if zipped else file  # type: ignore[assignment]
        head = content.read(_HEAD_BYTES)
        content.seek(0)
        reader = next(reader for reader in READERS if reader.recognises(head))
        if reader.medical:
            with _unquoted(f"is a {reader.name} file"):
                yield reader, content
                content.read(1)  # gzip compares its checksum once it is asked for more than there is
        elif zipped:
            raise SemiregError("is gzipped, and holds neither NIfTI nor DICOM")
        else:
            yield reader, file


@contextmanager
def _unquoted(subject: str) -> Iterator[None]:
    """Replace a library's error, whose text may quote the header."""
    try:
        yield
    except SemiregError, DoesNotFit, MemoryError, PermissionError:
        raise
    except Exception:
        raise SemiregError(f"{subject} that is truncated, damaged or not to the standard") from None


def _as_array(value: object) -> Array:
    if np.ma.is_masked(value):
        raise SemiregError("has masked pixels; fill them")
    if isinstance(value, list | tuple) or (hasattr(value, "__array__") and not np.isscalar(value)):
        return np.asarray(value)
    raise SemiregError(f"is of type {type(value).__name__}, not a path, an array or a PIL image")


def _from_image(image: Image.Image) -> Picture:
    """Pillow holds only the high byte of deep colour, so that is read from the image's file."""
    photographs.check(image)
    if not (isinstance(image, ImageFile.ImageFile) and image.format in photographs.DEEP_FORMATS):
        return photographs.from_image(image)
    if image.fp and photographs.cuts_colour(image):
        image.fp.seek(0)
        return _from_file(io.BytesIO(image.fp.read()))
    was_loaded, shown = not image.tile, photographs.from_image(image)
    if was_loaded and image.filename:  # the caller may have drawn on it, or changed the file
        with suppress(OSError, ValueError), Image.open(image.filename, formats=photographs.FORMATS) as fresh:
            if photographs.cuts_colour(fresh) and _is_reduction(shown, stored := _from_image(fresh)):
                return stored
    return shown


def _is_reduction(shown: Picture, stored: Picture) -> bool:
    reduced, deep = np.asarray(shown.pixels), np.asarray(stored.pixels)
    return deep.shape == reduced.shape and np.abs(deep / (stored.white or 65535) * 255 - reduced).max() <= 1
