"""A special term of a formula, such as ``s(age, k=5)``, as its handler receives it."""

from dataclasses import dataclass
from typing import Any

from semireg.errors import SemiregError, suggestion
from semireg.formula.expression import Expression

RANDOM = "|"  # the function of a random effect's call


@dataclass(frozen=True)
class Signature:
    """How a formula reads the arguments of one kind of term.

    ``role`` is that of their columns: "value", "level", "image", "group" or "outcome". A term ``has_effect``
    if it estimates a centred effect of them, as an offset does not. If it ``takes_dot``, a dot stands for the
    unused columns.
    """

    role: str = "value"
    has_effect: bool = True
    takes_dot: bool = False

    @property
    def takes_predictors(self) -> bool:
        """Whether its columns could as well be linear terms."""
        return self.role == "value" and self.has_effect


@dataclass(frozen=True)
class Call:
    """``options`` holds literals, the caller's objects as ``UserObject``, and ``by`` as an ``Expression``."""

    function: str
    signature: Signature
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
