"""The saved file: a zip archive of ``model.json`` and the raw bytes of each array.

Only registered records are rebuilt, and each field is checked against its annotation. Nothing is
unpickled, imported or evaluated.
"""

import json
import math
import os
import types
import typing
import zipfile
from collections.abc import Mapping
from dataclasses import fields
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
    arrays: list[Array] = []
    manifest = {"product": "semireg", "format": FORMAT, "fit": _encode(fitted, arrays)}
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir() or target.is_dir():
        raise SemiregError(f"cannot save to {str(path)!r}: name a file in a folder that exists.")
    with replacing(target) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.json", json.dumps(manifest))
        for number, array in enumerate(arrays):
            archive.writestr(f"arrays/{number}", array.tobytes())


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
    assert RECORDS.get(type(value).__name__) is type(value), type(value)
    return {
        "record": type(value).__name__,
        "fields": {f.name: _encode(getattr(value, f.name), arrays) for f in fields(value)},
    }


def load(path: str | os.PathLike[str], provide: Mapping[str, Any]) -> Fitted:
    if not Path(path).expanduser().is_file():
        raise SemiregError(f"there is no file {str(path)!r}.")
    with Path(path).expanduser().open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                reader = _Reader(archive, os.fstat(file.fileno()).st_size, provide)
                fitted = reader.read()
            check_fitted(fitted)
        except Exception as error:
            # Whatever is wrong with the file, the remedy is the same.
            reason = (
                error
                if isinstance(error, SemiregError)
                else f"it is damaged or is not a semireg model ({error!r:.200})."
            )
            raise SemiregError(f"cannot load {str(path)!r}: {reason}") from error
    if reader.lacking:
        example = ", ".join(f"{name!r}: {name}" for name in reader.lacking)
        raise SemiregError(
            f"this model uses the caller's own {listing(reader.lacking)}, and a saved file holds no code. "
            f"Pass the same again: semireg.load(path, provide={{{example}}})."
        )
    return fitted


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, size: int, provide: Mapping[str, Any]) -> None:
        # No member is compressed or read twice, so loading takes no more memory than the file's size.
        members = archive.infolist()
        if size > MAX_BYTES or archive.getinfo("model.json").file_size > MAX_MANIFEST:
            raise SemiregError(
                f"it is past the limits of {MAX_BYTES >> 30} GiB in all and {MAX_MANIFEST >> 20} MiB of text."
            )
        if (
            any(m.compress_type != zipfile.ZIP_STORED for m in members)
            or sum(m.file_size for m in members) > size
        ):
            raise SemiregError(
                "it has been repacked with compression, which semireg never writes. Use the original."
            )
        self.archive, self.provide = archive, provide
        self.unread = set(archive.namelist())
        self.lacking: dict[str, None] = {}

    def read(self) -> Fitted:
        manifest = json.loads(self.archive.read("model.json"))
        if manifest["product"] != "semireg" or type(manifest["format"]) is not int or manifest["format"] < 1:
            raise ValueError("unknown format")
        if manifest["format"] > FORMAT:
            raise SemiregError(
                f"it has format {manifest['format']}, which is newer than this semireg reads ({FORMAT}). Upgrade semireg."
            )
        fitted = self._decode(manifest["fit"])
        if not isinstance(fitted, Fitted):
            raise ValueError("no fit inside")
        return fitted

    def _decode(self, value: Any) -> Any:
        match value:
            case list():
                return tuple(map(self._decode, value))
            case {"array": int(number), "dtype": str(dtype), "shape": list(shape)} if dtype in _DTYPES:
                self.unread.remove(f"arrays/{number}")
                if math.prod(max(length, 1) for length in shape) > MAX_BYTES:
                    raise ValueError("an array is too large")
                return np.frombuffer(self.archive.read(f"arrays/{number}"), dtype).reshape(shape).copy()
            case {"dict": dict(items)}:
                return {key: self._decode(item) for key, item in items.items()}
            case {"borrowed": str(name)}:
                if name not in self.provide:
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
        return isinstance(value, tuple) and all(
            any(_conforms(item, a) for a in arguments if a is not ...) for item in value
        )
    if origin is dict:
        return isinstance(value, dict) and all(_conforms(item, arguments[1]) for item in value.values())
    if getattr(origin, "_is_protocol", False):
        return hasattr(value, "columns") and hasattr(value, "blocks")
    return isinstance(value, int | float if origin is float else np.ndarray if hint == Array else origin)
