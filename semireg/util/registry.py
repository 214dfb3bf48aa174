"""The tables of families, terms and methods."""

from typing import ClassVar, Protocol

from semireg.errors import check_choice


class Named(Protocol):
    name: ClassVar[str]


class Registry[T: Named](dict[str, type[T]]):
    """Classes by the name that users type. ``what`` is the word for them in messages."""

    def __init__(self, what: str) -> None:
        self.what = what

    def register(self, cls: type[T]) -> type[T]:
        """A class decorator."""
        self[cls.name] = cls
        return cls

    def choose(self, choice: str | type[T]) -> type[T]:
        """The class of this name. A class that is registered stands for itself."""
        name = choice.name if isinstance(choice, type) and choice in self.values() else choice
        check_choice(self.what, name, self)
        return self[str(name)]
