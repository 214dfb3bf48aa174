"""An outcome of several columns: ``Surv(time, status)`` or ``cbind(cases, controls)``."""

import ast
from dataclasses import field, replace

from semireg.data.table import Table, Values
from semireg.errors import SemiregError
from semireg.formula.call import Call, Signature
from semireg.formula.expression import Expression
from semireg.util.records import require

SIGNATURES = dict.fromkeys(("Surv", "cbind"), Signature(role="outcome", has_effect=False))
# R's names for the arguments of Surv(), in their order
NAMED_COLUMNS = ("time", "time2", "event")
_USAGE = {
    "Surv": "Surv(time, status), Surv(entry, exit, status) or Surv(time, cause, censored='value')",
    "cbind": "cbind(cases, controls)",
}
_SIZES = {"Surv": (2, 3), "cbind": (2,)}


class Compound(Expression, tag="compound_outcome"):
    """``function`` of the ``parts``. ``source`` lists theirs, and ``censored`` is Surv()'s option."""

    function: str = field(kw_only=True)
    parts: tuple[Expression, ...] = field(kw_only=True)
    censored: str | float | bool | None = field(kw_only=True, default=None)

    @classmethod
    def from_call(cls, call: Call) -> Compound:
        options = dict(call.options)
        parts, censored = call.arguments, None
        if call.function == "Surv":
            parts += tuple(options.pop(name) for name in NAMED_COLUMNS if name in options)
            censored = options.pop("censored", None)
        is_readable = isinstance(censored, str | int | float | None) and not options
        if (
            not is_readable
            or len(parts) not in _SIZES[call.function]
            or len({p.label for p in parts}) < len(parts)
        ):
            raise SemiregError(f"cannot read {call.label}. Write {_USAGE[call.function]}.")
        return cls(call.label, _listed(parts), function=call.function, parts=parts, censored=censored)

    def validate(self) -> None:
        require(
            len(self.parts) in _SIZES.get(self.function, ()) and self.source == _listed(self.parts),
            "outcomes",
        )

    @property
    def outcome_roles(self) -> dict[str, str]:
        return {name: role for part in self.parts for name, role in part.outcome_roles.items()}

    def freeze(self, table: Table) -> Compound:
        parts = tuple(part.freeze(table) for part in self.parts)
        return replace(self, source=_listed(parts), parts=parts)

    def outcome_columns(self, table: Table) -> dict[str, Values]:
        return {part.label: part.evaluate(table) for part in self.parts}


def _listed(parts: tuple[Expression, ...]) -> str:
    return ast.unparse(ast.List([part.tree for part in parts]))
