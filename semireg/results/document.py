"""Tables and notes that can be had as text, HTML, LaTeX and Markdown."""

import operator
import textwrap
from dataclasses import dataclass

from semireg.results.report import escape_html
lazy from semireg.results.text_table import TextTable

WIDTH = 88
_NARROWEST_PROSE = 30  # characters
_LATEX = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"`": r"\textasciigrave{}", '"': r"\texttt{\char34}"}
    | {"\N{MULTIPLICATION SIGN}": r"\texttimes{}"}
    | dict.fromkeys(map(chr, range(32)), " ")
)


_MARKDOWN = str.maketrans({c: "\\" + c for c in "\\`*_[]<>|$&~#"} | {"\n": " ", "\r": " "})


@dataclass(frozen=True)
class Section:
    """A table. Its first ``labels`` columns name the rows; the others hold numbers, unless ``prose``."""

    header: list[str] | None
    rows: list[list[str]]
    prose: bool = False
    labels: int = 1

    def as_text(self) -> str:
        """Importing statsmodels for this would add a tenth to the time of a short script."""
        body = _wrapped(self.rows) if self.prose else self.rows
        rows = [[" ".join(cell.splitlines()) for cell in row] for row in filter(None, [self.header, *body])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = [str.ljust if self.prose or j < self.labels else str.rjust for j in range(len(widths))]
        lines = ["  ".join(map(operator.call, aligns, row, widths, strict=True)) for row in rows]
        if self.header:
            lines.insert(1, "-" * len(lines[0]))
        return "\n".join(lines)

    def as_html(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            sides = ("left" if self.prose or j < self.labels else "right" for j in range(len(cells)))
            texts = (escape_html(" ".join(cell.splitlines())) for cell in cells)
            each = zip(sides, texts, strict=True)
            found = (f'<{tag} style="text-align: {side}">{text}</{tag}>' for side, text in each)
            return f"<tr>{''.join(found)}</tr>"

        head = [row(self.header, "th")] if self.header else []
        return "\n".join(
            ['<table class="simpletable">', *head, *(row(r, "td") for r in self.rows), "</table>"]
        )

    def as_latex(self) -> str:
        def row(cells: list[str]) -> str:
            return " & ".join(cell.translate(_LATEX) for cell in cells) + r" \\"

        others = len(self.header or self.rows[0]) - 1
        layout = (
            "l" * others + r"p{0.5\linewidth}" if self.prose else ("l" * self.labels).ljust(others + 1, "r")
        )
        head = [row(self.header), r"\midrule"] if self.header else []
        body = [r"\toprule", *head, *map(row, self.rows), r"\bottomrule"]
        return "\n".join([rf"\begin{{tabular}}{{{layout}}}", *body, r"\end{tabular}"])

    def as_markdown(self) -> str:
        header = self.header or [""] * len(self.rows[0])
        first, *others = ([cell.translate(_MARKDOWN) for cell in row] for row in [header, *self.rows])
        rule = [":--" if self.prose or j < self.labels else "--:" for j in range(len(header))]
        return "\n".join(f"| {' | '.join(row)} |" for row in [first, rule, *others])

    def as_table(self) -> TextTable:
        cells, align = (
            [[" ".join(cell.splitlines()) for cell in row] for row in self.rows],
            "l" if self.prose else "r",
        )
        style = {"data_aligns": "l" + align * (len(cells[0]) - 1), "header_align": align, "data_fmts": ["%s"]}
        plain = {"colsep": "  ", "table_dec_above": None, "table_dec_below": None}
        table = TextTable(cells, self.header, txt_fmt=style | plain)
        table.html, table.latex = self.as_html(), self.as_latex()
        return table


class Summary:
    """Prints as text and shows as HTML in a notebook."""

    def __init__(self, title: str, sections: list[Section], notes: list[str]) -> None:
        self._title, self._sections, self._notes = title, sections, notes

    @property
    def tables(self) -> list[TextTable]:
        """The parts as statsmodels tables. The second holds the coefficients."""
        return [section.as_table() for section in self._sections]

    def as_text(self) -> str:
        parts = [section.as_text() for section in self._sections]
        notes = [textwrap.fill(note, WIDTH, subsequent_indent="  ") for note in self._notes]
        rule = "\n" + "=" * WIDTH + "\n"
        text = rule.join([self._title.center(WIDTH), *parts, "\n".join(notes)])
        return "\n".join(line.rstrip() for line in text.rstrip().splitlines())

    def as_html(self) -> str:
        return "\n".join(
            [
                '<div class="semireg-summary">',
                f"<p><b>{escape_html(self._title)}</b></p>",
                *(section.as_html() for section in self._sections),
                *(f"<p>{escape_html(note)}</p>" for note in self._notes),
                "</div>",
            ]
        )

    def as_latex(self) -> str:
        """Needs the booktabs package."""
        lines = [r"\begin{center}", rf"\textbf{{{self._title.translate(_LATEX)}}}", ""]
        lines += [section.as_latex() + "\n" for section in self._sections]
        return "\n".join([*lines, r"\end{center}", *(note.translate(_LATEX) + "\n" for note in self._notes)])

    def as_markdown(self) -> str:
        title, *notes = (text.translate(_MARKDOWN) for text in [self._title, *self._notes])
        return "\n\n".join([title, *(section.as_markdown() for section in self._sections), *notes])

    __str__ = __repr__ = as_text
    _repr_html_ = as_html


def _wrapped(rows: list[list[str]]) -> list[list[str]]:
    room = max(
        WIDTH - sum(max(map(len, column)) + 2 for column in zip(*(row[:-1] for row in rows), strict=True)),
        _NARROWEST_PROSE,
    )
    return [
        [*(row[:-1] if i == 0 else [""] * (len(row) - 1)), line]
        for row in rows
        for i, line in enumerate(
            textwrap.wrap(row[-1], room, break_long_words=False, break_on_hyphens=False) or [""]
        )
    ]
