"""The classes that a saved model may contain."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

import numpy as np

T = TypeVar("T")

RECORDS: dict[str, type] = {}


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that ``save`` writes field by field.

    Fields hold None, bool, int, float, str, numeric arrays, other records, and tuples or
    string-keyed dicts of these. The class's name and fields are part of the saved format.
    """
    RECORDS[cls.__name__] = cls
    own_check = getattr(cls, "__post_init__", lambda _: None)

    def finish(item: Any) -> None:
        # Lay arrays out as load will, since the layout changes the last digits of a matrix product.
        for name, value in vars(item).items():
            if isinstance(value, np.ndarray) and not value.flags.c_contiguous:
                object.__setattr__(item, name, np.ascontiguousarray(value))
        own_check(item)

    cls.__post_init__ = finish  # type: ignore[attr-defined]
    return dataclass(frozen=True, eq=False)(cls)


@record
class Borrowed:
    """The caller's own function or network. A file holds only its name, and ``load`` asks for it."""

    name: str
    value: Any
