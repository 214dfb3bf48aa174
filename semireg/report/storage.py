"""The saved file: a zip archive of ``model.json``, the raw bytes of each array, and their checksum.

Only registered records are rebuilt, and each field is checked against its annotation. Nothing is
unpickled, imported or evaluated.
"""

import hashlib
import json
import math
import os
import types
import typing
import zipfile
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from semireg.arrays import Array
from semireg.errors import SemiregError, listing
from semireg.files import replacing
from semireg.records import RECORDS, Borrowed
from semireg.report.details import Fitted
from semireg.report.integrity import check_fitted

FORMAT = 1
MAX_BYTES = 16 * 2**30
MAX_MANIFEST = 64 * 2**20
_DTYPES = ("|b1", "|i1", "|u1", "<i2", "<i4", "<i8", "<f2", "<f4", "<f8")


def save(fitted: Fitted, path: str | os.PathLike[str]) -> None:
    target = _resolved(path)
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise SemiregError(f"cannot save to {str(path)!r}: name a file in a folder that exists.")
    arrays: list[Array] = []
    manifest = json.dumps({"product": "semireg", "format": FORMAT, "fit": _encode(fitted, arrays)}).encode()
    _check_size("this model", len(manifest) + sum(array.nbytes for array in arrays), len(manifest))
    checksum = hashlib.sha256(manifest)
    with replacing(target) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.json", manifest)
        for number, array in enumerate(arrays):
            checksum.update(content := array.tobytes())
            archive.writestr(f"arrays/{number}", content)
        archive.writestr("sha256", checksum.hexdigest())


def _resolved(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise SemiregError(f"path must be the name of a file, not {type(path).__name__}.")
    return Path(path).expanduser().resolve()


def _check_size(what: str, total: int, text: int) -> None:
    if total > MAX_BYTES or text > MAX_MANIFEST:
        raise SemiregError(
            f"{what} is past the limits of {MAX_BYTES >> 30} GiB in all and {MAX_MANIFEST >> 20} MiB of text."
        )


def _encode(value: Any, arrays: list[Array]) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray):
        arrays.append(value.astype(value.dtype.newbyteorder("<"), copy=False))
        assert arrays[-1].dtype.str in _DTYPES, value.dtype
        return {"array": len(arrays) - 1, "dtype": arrays[-1].dtype.str, "shape": value.shape}
    if isinstance(value, tuple):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, dict):
        return {"dict": {key: _encode(item, arrays) for key, item in value.items()}}
    if isinstance(value, Borrowed):
        return {"borrowed": value.name}
    assert is_dataclass(value) and RECORDS.get(type(value).__name__) is type(value), type(value)
    return {
        "record": type(value).__name__,
        "fields": {f.name: _encode(getattr(value, f.name), arrays) for f in fields(value)},
    }


def load(path: str | os.PathLike[str], provide: Mapping[str, Any]) -> Fitted:
    if not isinstance(provide, Mapping):
        raise SemiregError("provide must be a dict from names in the formula to functions or networks.")
    if not _resolved(path).is_file():
        raise SemiregError(f"there is no file {str(path)!r}.")
    with _resolved(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                reader = _Reader(archive, os.fstat(file.fileno()).st_size, provide)
                fitted = reader.read()
            check_fitted(fitted)
        except SemiregError as error:
            raise SemiregError(f"cannot load {str(path)!r}: {error}") from error
        except Exception as error:  # whatever is wrong with the file, the remedy is the same
            raise SemiregError(
                f"cannot load {str(path)!r}: it is damaged or is not a semireg model ({error!r:.200})."
            ) from error
    if reader.lacking:
        example = ", ".join(f"{name!r}: {name}" for name in reader.lacking)
        raise SemiregError(
            f"this model uses the caller's own {listing(reader.lacking)}, and a saved file holds no code. "
            f"Pass the same again: semireg.load(path, provide={{{example}}})."
        )
    return fitted


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, size: int, provide: Mapping[str, Any]) -> None:
        # No member is compressed or read twice, so the arrays take no more memory than the file's size.
        members = archive.infolist()
        _check_size("it", size, archive.getinfo("model.json").file_size)
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise SemiregError("it has been changed: semireg never compresses a model. Use the original.")
        if sum(max(member.file_size, member.compress_size) for member in members) > size:
            raise ValueError("its parts are larger than the whole")
        self.archive, self.provide = archive, provide
        self.lacking: dict[str, None] = {}
        self.checksum, self.arrays = hashlib.sha256(), 0

    def read(self) -> Fitted:
        manifest = json.loads(self._content("model.json"))
        version = manifest["format"]
        if manifest["product"] != "semireg" or type(version) is not int or version < 1:
            raise ValueError("unknown format")
        if version > FORMAT:
            raise SemiregError(
                f"it has format {version}, newer than this semireg reads ({FORMAT}). Upgrade semireg."
            )
        fitted = self._decode(manifest["fit"])
        if not isinstance(fitted, Fitted):
            raise ValueError("no fit inside")
        if self.archive.read("sha256") != self.checksum.hexdigest().encode():
            raise SemiregError("it is damaged, or has been changed since it was saved. Use the original.")
        return fitted

    def _content(self, name: str) -> bytes:
        self.checksum.update(content := self.archive.read(name))
        return content

    def _decode(self, value: Any) -> Any:
        match value:
            case list():
                return tuple(map(self._decode, value))
            case {"array": int(number), "dtype": str(dtype), "shape": list(shape)} if dtype in _DTYPES:
                if number != self.arrays or math.prod(max(length, 1) for length in shape) > MAX_BYTES:
                    raise ValueError("an array is out of place or too large")
                self.arrays += 1
                return np.frombuffer(self._content(f"arrays/{number}"), dtype).reshape(shape).copy()
            case {"dict": dict(items)}:
                return {key: self._decode(item) for key, item in items.items()}
            case {"borrowed": str(name)}:
                if not callable(self.provide.get(name)):
                    self.lacking[name] = None
                return Borrowed(name, self.provide.get(name))
            case {"record": str(name), "fields": dict(items)} if name != "Borrowed":
                found = {key: self._decode(item) for key, item in items.items()}
                for key, hint in _hints(RECORDS[name]).items():
                    if not _conforms(found[key], hint):
                        raise TypeError(f"{name}.{key} has the wrong type")
                return RECORDS[name](**found)
            case dict():
                raise ValueError("unknown entry")
            case int() if abs(value) >= 2**63:
                raise ValueError("a number is too large")
        return value


@cache
def _hints(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in fields(cls)}


def _conforms(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return True
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(value, option) for option in arguments)
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        each = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return len(each) == len(value) and all(map(_conforms, value, each))
    if origin is dict:
        return isinstance(value, dict) and all(_conforms(item, arguments[1]) for item in value.values())
    if getattr(origin, "_is_protocol", False):
        return all(hasattr(value, name) for name in vars(origin) if not name.startswith("_"))
    if origin in (int, float) and isinstance(value, bool):
        return False
    return isinstance(value, int | float if origin is float else np.ndarray if hint == Array else origin)
