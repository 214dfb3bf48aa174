"""Records to and from the tree that a file holds. Each field is checked against its annotation."""

import typing
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np

from semireg.storage.archive import Tree
from semireg.util.arrays import Array
from semireg.util.records import RECORDS, Record, UserObject

_LARGEST_INTEGER = 2**63 - 1


def encode(value: object) -> Tree:
    match value:
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str() | np.ndarray():
            return value
        case tuple():
            return [encode(item) for item in value]
        case dict():
            return {"dict": {key: encode(item) for key, item in value.items()}}
        case UserObject():
            return {"user_object": value.name}
        case Record() if RECORDS.get(value.tag) is type(value):
            saved = {name: encode(getattr(value, name)) for name in _annotations(value.tag)}
            return {"record": value.tag, "fields": saved}
    raise TypeError(f"a {type(value).__name__} cannot be saved, since it is not a record with its own tag.")


class Decoder:
    """``provide`` has the caller's objects by name; ``lacking`` collects the names that it does not have."""

    def __init__(self, provide: Mapping[str, object]) -> None:
        self.provide = provide
        self.lacking: dict[str, None] = {}

    def decode(self, value: Tree) -> object:
        match value:
            case list():
                return tuple(map(self.decode, value))
            case {"dict": dict(items)}:
                return {key: self.decode(item) for key, item in items.items()}
            case {"user_object": str(name)}:
                if not callable(self.provide.get(name)):
                    self.lacking[name] = None
                return UserObject(name, self.provide.get(name))
            case {"record": str(tag), "fields": dict(items)}:
                return _record(tag, {name: self.decode(item) for name, item in items.items()})
            case dict():
                raise ValueError("unknown entry")
            case int() if abs(value) > _LARGEST_INTEGER:
                raise ValueError("a number is too large")
        return value


def _record(tag: str, values: dict[str, object]) -> Record:
    """A field that the file lacks takes its default, so adding one with a default needs no migration."""
    annotations = _annotations(tag)
    for name, value in values.items():
        if not _conforms(value, annotations[name]):
            raise TypeError(f"{tag}.{name} has the wrong type")
    record = RECORDS[tag](**values)
    record.validate()
    return record


def _annotations(tag: str) -> dict[str, Any]:
    return _field_types(RECORDS[tag])


@cache
def _field_types(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in fields(cls) if field.metadata.get("saved", True)}


def _conforms(value: object, hint: Any) -> bool:
    if hint is Array:
        return isinstance(value, np.ndarray)
    if isinstance(hint, typing.TypeAliasType):
        return _conforms(value, hint.__value__)
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is typing.Union:
        return any(_conforms(value, option) for option in arguments)
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        each = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return len(each) == len(value) and all(map(_conforms, value, each, strict=True))
    if origin is dict:
        return isinstance(value, dict) and all(_conforms(item, arguments[1]) for item in value.values())
    if origin in (int, float) and isinstance(value, bool):
        return False
    return isinstance(value, int | float if origin is float else origin)
