"""Read a publisher's table, also after a spreadsheet has saved it again."""

import csv
import io
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from semireg.errors import SemiregError, listing

_MISSING = ("", "unknown", "na", "n/a", "#n/a", "nan", "null")
_HEADING_WITHIN = 20  # lines, since titles may come first


class Sheet:
    """A table's cells as trimmed text, under lower-case headings and indexed by line number."""

    def __init__(self, path: Path, required: Sequence[str]) -> None:
        self.path = path
        try:
            lines = _lines(path.read_text(encoding="utf-8-sig"), required[0])
        except UnicodeDecodeError as error:
            raise SemiregError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
        except (OSError, csv.Error) as error:
            raise SemiregError(f"{path} cannot be read as a table ({error}). Download it again.") from error
        header = [name.lower() for name in lines.pop(next(iter(lines)))] if lines else []
        if absent := [name for name in required if name not in header]:
            raise SemiregError(
                f"{path} lacks the columns {listing(absent)}. Restore the publishers' headings: "
                f"{', '.join(required)}."
            )
        if repeated := sorted({name for name in header if name and header.count(name) > 1}):
            raise SemiregError(f"{path} has more than one column named {listing(repeated)}. Keep one.")
        named = [position for position, name in enumerate(header) if name]
        if ragged := [
            n for n, cells in lines.items() if len(cells) <= named[-1] or any(cells[len(header) :])
        ]:
            raise SemiregError(
                f"{path} has {len(header)} headings, but another number of cells on line {listing(ragged)}. "
                "Mend or remove those lines."
            )
        if not lines:
            raise SemiregError(f"{path} has headings but no rows. Download it again.")
        columns = {header[position]: [cells[position] for cells in lines.values()] for position in named}
        self._cells = pd.DataFrame(columns, index=list(lines))

    def __contains__(self, name: str) -> bool:
        return name in self._cells

    def text(self, name: str) -> pd.Series:
        cells = self._cells[name]
        return cells.mask(cells.str.lower().isin(_MISSING))

    def identifiers(self, name: str, unique: bool = False) -> pd.Series:
        """Upper case, as published, so that retyping one cannot split a patient in two."""
        values = self.text(name).str.upper()
        self.refuse(name, values.isna(), "Every row needs one.")
        if unique:
            self.refuse(name, values.duplicated(), "An earlier line has the same; keep one of them.")
        return values

    def labels(self, name: str, known: Collection[str] | None = None, complete: bool = False) -> pd.Series:
        values = self.text(name).str.lower().str.replace(r"\s+", " ", regex=True)
        if known is not None:
            self.refuse(
                name, ~values.isin(known) & (values.notna() | complete), f"Use: {listing(known, 20)}."
            )
        return values

    def numbers(self, name: str, most: int, complete: bool = False) -> pd.Series:
        """Whole numbers, however a spreadsheet shows them: 45, 45.0, 45,0 or 4.50E+01."""
        text = self.text(name)
        # Three decimals might be a thousands group.
        plain = text.str.extract(r"^(\+?[0-9]+(?:[.,][0-9]{1,2})?(?:[eE]\+?[0-9]{1,2})?)$", expand=False)
        values = plain.str.replace(",", ".").astype(np.float64)
        wrong = ~values.isin(range(most + 1)) & (text.notna() | complete)
        self.refuse(name, wrong, f"Use whole numbers from 0 to {most}.")
        return values

    def refuse(self, name: str, wrong: pd.Series, remedy: str) -> None:
        if wrong.any():
            cells = listing(f"{cell!r} (line {line})" for line, cell in self._cells[name][wrong].items())
            raise SemiregError(f"Column {name!r} of {self.path} has {cells}. {remedy}")


def _lines(text: str, heading: str) -> dict[int, list[str]]:
    """The lines that hold anything, from the one with this heading on, split as that one is."""
    for skipped, line in enumerate(text.split("\n", _HEADING_WITHIN)[:_HEADING_WITHIN]):
        for delimiter in ",;\t|":
            if heading in (cell.strip().strip('"').strip().lower() for cell in line.split(delimiter)):
                body = io.StringIO(text.split("\n", skipped)[-1])
                reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
                rows = ((skipped + reader.line_num, [cell.strip() for cell in row]) for row in reader)
                return {number: cells for number, cells in rows if any(cells)}
    return {}
