"""A table of numbers that says, wherever it is shown, what they are numbers of."""

import html
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any, Self

import pandas as pd

_WIDTH = 88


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
        units: Mapping[str, str] | None = None,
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
        if (modelled := self.attrs.get("modelled")) and table.columns.names == [None]:
            return table.rename_axis(columns=modelled)
        return table

    def __repr__(self) -> str:
        # pandas would otherwise cut a unit short, or hide the middle columns to make room for it.
        with pd.option_context("display.max_colwidth", None, "display.max_columns", 20):
            text = repr(self.labelled())
        return "\n".join([text, *(textwrap.fill(note, _WIDTH) for note in self.attrs.get("notes", ()))])

    def _repr_html_(self) -> str | None:
        with pd.option_context("display.max_colwidth", None):
            table = self.labelled()._repr_html_()
        return table and table + "".join(f"<p>{escape_html(n)}</p>" for n in self.attrs.get("notes", ()))

    # These pass pandas' many options on.

    def to_string(self, *arguments: Any, **options: Any) -> Any:
        return self.labelled().to_string(*arguments, **options)

    def to_html(self, *arguments: Any, **options: Any) -> Any:
        return self.labelled().to_html(*arguments, **options)
