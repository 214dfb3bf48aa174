"""A special term of a formula, such as ``s(age, k=5)``, as its handler receives it."""

from dataclasses import dataclass
from typing import Any

from semireg.errors import SemiregError, suggestion
from semireg.formula.expression import Expression


@dataclass(frozen=True)
class Call:
    """``options`` holds literals, the caller's objects as ``UserObject``, and ``by`` as an ``Expression``."""

    function: str
    label: str
    arguments: tuple[Expression, ...]
    options: dict[str, Any]

    @property
    def expressions(self) -> list[Expression]:
        return [*self.arguments, *(v for v in self.options.values() if isinstance(v, Expression))]

    def settings(self, **defaults: Any) -> dict[str, Any]:
        """The options over their defaults."""
        for name in self.options:
            if name not in defaults:
                advice = suggestion(name, defaults) if defaults else "It takes none."
                raise SemiregError(f"{self.label} has no option {name!r}. {advice}")
        return defaults | self.options

    def only_argument(self) -> Expression:
        if len(self.arguments) != 1:
            raise SemiregError(
                f"{self.label} takes one column, not {len(self.arguments)}. Give options by name."
            )
        return self.arguments[0]
