"""Records: the frozen dataclasses that a saved model is made of."""

from abc import ABC
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, dataclass_transform

import numpy as np
lazy import cloudpickle

from semireg.errors import SemiregError
from semireg.util.arrays import Array

RECORDS: dict[str, type[Record]] = {}


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
class Record(ABC):
    """A frozen dataclass that ``save`` writes field by field: ``class Block(Record, tag="block")``.

    A file names a record by its ``tag``, so a class may move or be renamed. The tag and the fields' names are
    the saved format. A base class has no tag. Fields hold None, bool, int, float, str, numeric arrays,
    ``UserObject``, other records, and tuples or string-keyed dicts of these.
    """

    tag: ClassVar[str]

    def __init_subclass__(cls, tag: str | None = None) -> None:
        dataclass(frozen=True, eq=False)(cls)
        if tag is not None:
            # The same class may be defined again, as when a notebook's cell is run twice.
            if repr(RECORDS.get(tag, cls)) != repr(cls):
                raise TypeError(f"the tag {tag!r} belongs to {RECORDS[tag]}.")
            cls.tag, RECORDS[tag] = tag, cls

    def __post_init__(self) -> None:
        # Lay arrays out as load will, since the layout changes the last digits of a matrix product.
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray) and not value.flags.c_contiguous:
                object.__setattr__(self, name, np.ascontiguousarray(value))

    def validate(self) -> None:  # noqa: B027
        """Raise if the fields disagree, so that a bad file is refused at once and not in use.

        ``load`` calls this after it has checked the fields' types and validated the records among them.
        """


@dataclass(frozen=True, eq=False)
class UserObject:
    """The caller's own function or network. A file holds only its name, and ``load`` asks for it."""

    name: str
    value: Any

    def __reduce__(self) -> tuple[Callable[..., UserObject], tuple[str, bytes]]:
        """Plain pickle finds a function by its name, which fails for a lambda or for a fit's own copy."""
        return _unpickled, (self.name, cloudpickle.dumps(self.value))


def unsaved() -> Any:
    """A record's field that belongs to this machine. A file leaves it out, so it is None after ``load``."""
    return field(default=None, metadata={"saved": False})


def _unpickled(name: str, value: bytes) -> UserObject:
    return UserObject(name, cloudpickle.loads(value))


def require(holds: object, what: str) -> None:
    """For ``Record.validate``; ``what`` names the part at fault, in the plural."""
    if not holds:
        raise SemiregError(f"it is damaged: its {what} do not fit the rest of the model.")


def has_shape(array: Array, *shape: int) -> bool:
    """Whether ``array`` holds finite floats in this shape."""
    return array.shape == shape and array.dtype == float and bool(np.isfinite(array).all())
