"""The saved file: a zip archive of ``model.json``, the raw bytes of each array, and their checksum."""

import hashlib
import json
import math
import os
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from semireg.errors import SemiregError
from semireg.util.arrays import Array
from semireg.util.files import replacing

FORMAT = 2
MAX_BYTES = 16 * 2**30
MAX_MANIFEST = 64 * 2**20
_DTYPES = ("|b1", "|i1", "|u1", "<i2", "<i4", "<i8", "<f2", "<f4", "<f8")

type Tree = Any  # what JSON holds, with NumPy arrays among its leaves


def write_archive(tree: Tree, path: Path) -> None:
    arrays: list[Array] = []

    def set_aside(array: Array) -> dict[str, object]:
        arrays.append(array.astype(array.dtype.newbyteorder("<"), copy=False))
        assert arrays[-1].dtype.str in _DTYPES, array.dtype
        return {"array": len(arrays) - 1, "dtype": arrays[-1].dtype.str, "shape": array.shape}

    manifest = json.dumps({"product": "semireg", "format": FORMAT, "fit": tree}, default=set_aside).encode()
    _check_size("this model", len(manifest) + sum(array.nbytes for array in arrays), len(manifest))
    checksum = hashlib.sha256(manifest)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.json", manifest)
        for number, array in enumerate(arrays):
            checksum.update(content := array.tobytes())
            archive.writestr(f"arrays/{number}", content)
        archive.writestr("sha256", checksum.hexdigest())


def read_archive(file: IO[bytes]) -> tuple[Tree, int]:
    """The file's tree, and the number of its format."""
    with zipfile.ZipFile(file) as archive:
        _check_members(archive, os.fstat(file.fileno()).st_size)
        reader = _Reader(archive)
        manifest = json.loads(reader.read("model.json"))
        version = manifest["format"]
        if manifest["product"] != "semireg" or type(version) is not int or version < 1:
            raise ValueError("unknown format")
        if version > FORMAT:
            raise SemiregError(
                f"it has format {version}, newer than this semireg reads ({FORMAT}). Upgrade semireg."
            )
        tree = reader.with_arrays(manifest["fit"])
        if archive.read("sha256") != reader.checksum.hexdigest().encode():
            raise SemiregError("it is damaged, or has been changed since it was saved. Use the original.")
    return tree, version


def _check_size(what: str, total: int, text: int) -> None:
    if total > MAX_BYTES or text > MAX_MANIFEST:
        raise SemiregError(
            f"{what} is past the limits of {MAX_BYTES >> 30} GiB in all and {MAX_MANIFEST >> 20} MiB of text."
        )


def _check_members(archive: zipfile.ZipFile, size: int) -> None:
    """No member is compressed or read twice, so the arrays take no more memory than the file's size."""
    members = archive.infolist()
    _check_size("it", size, archive.getinfo("model.json").file_size)
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise SemiregError("it has been changed: semireg never compresses a model. Use the original.")
    if sum(max(member.file_size, member.compress_size) for member in members) > size:
        raise ValueError("its parts are larger than the whole")


class _Reader:
    """Reads the members in the order in which they were written, and adds each to the checksum."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive, self.checksum, self.arrays_read = archive, hashlib.sha256(), 0

    def read(self, name: str) -> bytes:
        self.checksum.update(content := self.archive.read(name))
        return content

    def with_arrays(self, value: Tree) -> Tree:
        match value:
            case {"array": int(number), "dtype": str(dtype), "shape": list(shape)} if dtype in _DTYPES:
                if number != self.arrays_read or math.prod(max(length, 1) for length in shape) > MAX_BYTES:
                    raise ValueError("an array is out of place or too large")
                self.arrays_read += 1
                return np.frombuffer(self.read(f"arrays/{number}"), dtype).reshape(shape).copy()
            case list():
                return [self.with_arrays(item) for item in value]
            case dict():
                return {key: self.with_arrays(item) for key, item in value.items()}
        return value
