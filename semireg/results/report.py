"""A table of numbers that says, wherever it is shown, what they are numbers of."""

import html
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any, Self

import pandas as pd

_WIDTH = 88
_MOST_COLUMNS = 20  # up to this many are wrapped, since a terminal's default would hide the intervals
_FEW_COLUMNS = 4  # which are all shown, however long the outcome's name
# pandas would otherwise cut a unit short, or move it away from its numbers.
_WHOLE_CELLS: dict[str, object] = {"display.max_colwidth": None, "display.max_columns": _MOST_COLUMNS}
_WHOLE_ROWS = _WHOLE_CELLS | {"display.expand_frame_repr": False, "display.max_columns": None}


def escape_html(text: str) -> str:
    """Notebooks read ``$...$`` and ``\\(...\\)`` as mathematics, unless an element interrupts them."""
    return re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(text))


class Report(pd.DataFrame):
    """A DataFrame that is shown with the modelled outcome, each row's unit and any notes.

    Those are in ``attrs``, as ``modelled``, ``units`` and ``notes``, so that a row stays a row of numbers.
    """

    @classmethod
    def of(
        cls,
        table: pd.DataFrame,
        modelled: str | None,
        units: Mapping[Any, str] | None = None,
        notes: Iterable[str] = (),
    ) -> Self:
        report = cls(table)
        report.attrs = {**table.attrs, "modelled": modelled, "units": dict(units or {}), "notes": list(notes)}
        return report

    @property
    def _constructor(self) -> type[Report]:
        return Report

    def labelled(self) -> pd.DataFrame:
        """A plain DataFrame to export, with a column ``unit`` and the outcome as the columns' name."""
        table, units = pd.DataFrame(self, copy=True), self.attrs.get("units")
        if units and "unit" not in table and all(name in units for name in table.index):
            table["unit"] = [units[name] for name in table.index]
        if (modelled := self.attrs.get("modelled")) and table.columns.names[-1] is None:
            return table.rename_axis(columns=[*table.columns.names[:-1], modelled])
        return table

    def __repr__(self) -> str:
        with pd.option_context(
            _WHOLE_ROWS if self.attrs.get("units") or self.shape[1] <= _FEW_COLUMNS else _WHOLE_CELLS
        ):
            text = repr(self.labelled())
        notes = [textwrap.fill(note, _WIDTH) for note in self.attrs.get("notes", ())]
        return "\n".join(notes if notes and self.empty else [text, *notes])

    def _repr_html_(self) -> str | None:
        with pd.option_context(_WHOLE_CELLS):
            table = self.labelled()._repr_html_()
        return table and table + "".join(f"<p>{escape_html(n)}</p>" for n in self.attrs.get("notes", ()))

    # These pass pandas' many options on.

    def to_string(self, *arguments: Any, **options: Any) -> Any:
        return self.labelled().to_string(*arguments, **options)

    def to_html(self, *arguments: Any, **options: Any) -> Any:
        return self.labelled().to_html(*arguments, **options)

    def to_markdown(self, *arguments: Any, **options: Any) -> Any:
        table = self.labelled()
        corner = ", ".join(str(name) for name in [*table.columns.names, *table.index.names] if name)
        if corner and table.index.nlevels == 1:  # Markdown has no place for the columns' name
            table = table.rename_axis(corner)
        return table.to_markdown(*arguments, **options)

    def to_latex(self, *arguments: Any, **options: Any) -> Any:
        return self.labelled().to_latex(*arguments, **options)
