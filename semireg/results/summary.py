"""The summary of a fit, as text, HTML and LaTeX."""

import operator
import textwrap
from dataclasses import dataclass

import numpy as np

from semireg.data.rows import DROPPED_ROWS, counts
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.results import coefficients
from semireg.results.by_part import flat
from semireg.results.report import escape_html
from semireg.results.sensitivity import adjustments
lazy from semireg.results.text_table import TextTable

WIDTH = 88
_NARROWEST_PROSE = 30  # characters
_PLAIN = (1e-3, 1e5)  # numbers outside this range get an exponent
_FIXED = 1e-9  # a scale whose SD is less than this share of it was held at its estimate
_LATEX = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"`": r"\textasciigrave{}", '"': r"\texttt{\char34}"}
    | dict.fromkeys(map(chr, range(32)), " ")
)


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
        style = ' style="text-align: left"' if self.prose else ""

        def row(cells: list[str], tag: str) -> str:
            texts = (escape_html(" ".join(cell.splitlines())) for cell in cells)
            return "<tr>" + "".join(f"<{tag}{style}>{text}</{tag}>" for text in texts) + "</tr>"

        head = [row(self.header, "th")] if self.header else []
        return "\n".join(
            ['<table class="simpletable">', *head, *(row(r, "td") for r in self.rows), "</table>"]
        )

    def as_latex(self) -> str:
        def row(cells: list[str]) -> str:
            return " & ".join(cell.translate(_LATEX) for cell in cells) + r" \\"

        others = len(self.rows[0]) - 1
        layout = (
            "l" * others + r"p{0.5\linewidth}" if self.prose else ("l" * self.labels).ljust(others + 1, "r")
        )
        head = [row(self.header), r"\midrule"] if self.header else []
        body = [r"\toprule", *head, *map(row, self.rows), r"\bottomrule"]
        return "\n".join([rf"\begin{{tabular}}{{{layout}}}", *body, r"\end{tabular}"])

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


def _number(value: float) -> str:
    if np.isnan(value):
        return ""
    return f"{value:.4f}" if value == 0 or _PLAIN[0] <= abs(value) < _PLAIN[1] else f"{value:.3e}"


def summary(state: FitState, alpha: float) -> Summary:
    bounds = coefficients.limits(alpha)
    sections = [_about(state), _coefficients(state, bounds), _scales(state, bounds)]
    sections += [_image_adjustment(state), _terms(state)]
    return Summary(
        "semireg regression results", [section for section in sections if section.rows], _notes(state)
    )


def _about(state: FitState) -> Section:
    model, details = state.model, state.details
    rows = f"{details.nobs:,} used, {details.total - details.nobs:,} dropped"
    rows += f" (missing: {counts(details.dropped)})" if details.dropped else ""
    rows += f"; imputed: {counts(details.imputed)}" if details.imputed else ""
    rows += f"; {count} imputations pooled" if (count := state.posterior.imputations) > 1 else ""
    rows += f"; they stand for {details.observations:,} observations" if details.observations else ""
    sampled_by = model.weighting.column if model.weighting and model.weighting.sampled else None
    rows += f"; sampling weights: {sampled_by}" if sampled_by else ""
    priors = details.priors
    if details.samples_scales and (
        len(state.posterior.mean) > model.layout.logs.start or any(b.learnt for b in details.blocks)
    ):
        priors += "; half-t(3) on SDs and other scales"
    found = [
        f"{name} {value:,.0f}" if name in ("ess", "divergences", "resampled_from") else f"{name} {value:.3f}"
        for name, value in details.diagnostics.items()
        if name != "importance_efficiency"
    ]
    lines = {
        "Formula": model.formula,
        "Family": f"{model.family.variant_of or model.family.name}, {model.family.link.name} link",
        "Modelled": model.modelled,
        "Method": details.title,
        "Rows": rows,
        "Events": _events(state),
        "Intervals": f"cluster-robust, by {details.clustered_by} ({details.clusters:,} clusters)"
        if details.clusters
        else "robust" * bool(sampled_by),
        "Priors": priors,
        "Converged": "yes" if details.converged else "NO",
        "Diagnostics": ", ".join(found),
    }
    return Section(None, [[f"{name}:", text] for name, text in lines.items() if text], prose=True)


def _events(state: FitState) -> str:
    family, events = state.model.family, state.details.events
    names = [f"{name} " if family.multi_predictor else "" for name in family.parts]
    return ", ".join(f"{name}{count:,}" for name, count in zip(names, events, strict=False))


def _interval_header(state: FitState, bounds: list[float]) -> list[str]:
    first = ["coef", "std err"] if state.posterior.is_frequentist else ["mean", "sd"]
    return ["", *first, f"[{bounds[0]:g}", f"{bounds[1]:g}]"]


def _coefficients(state: FitState, bounds: list[float]) -> Section:
    found, header, df = (
        coefficients.estimates(state, bounds),
        _interval_header(state, bounds),
        state.posterior.df,
    )
    rows = [
        [name, "pruned", "", "", ""] if off else [name, *map(_number, values)]
        for name, values, off in zip(
            map(flat, found.index), found.to_numpy(), coefficients.pruned(state), strict=True
        )
    ]
    if df is not None:
        letter = "t" if df < np.inf or state.posterior.df_varies else "z"
        header[3:3] = [letter, f"P>|{letter}|"]
        for row, ratio, p in zip(
            rows, found["mean"] / found["sd"], coefficients.p_values(state), strict=True
        ):
            row[3:3] = [f"{ratio:.3f}", f"{p:.3f}"]
    return Section(header, rows)


def _scales(state: FitState, bounds: list[float]) -> Section:
    draws, rows = coefficients.scale_draws(state), []
    for name, value in coefficients.scales(state).items():
        spread = [draws[name].std(), *draws[name].quantile(bounds)]
        # Some are held at their estimate, which an interval of no width would misstate.
        rows.append(
            [name, _number(value), *(map(_number, spread) if spread[0] > _FIXED * abs(value) else [""] * 3)]
        )
    return Section(_interval_header(state, bounds), rows)


def _image_adjustment(state: FitState) -> Section:
    header = ["", "without image", "with image", "allowance", "its sd"]
    rows = []
    for prefix, own in (
        {f"{name}: ": part.state for name, part in parts(state).items()} or {"": state}
    ).items():
        if allowance := own.model.allowance:
            for name, slope in adjustments(own, allowance).iterrows():
                shift, sd = 0.0 - allowance.unread * slope["removed"], allowance.sd * abs(slope["removed"])
                rows.append([f"{prefix}{name}", *map(_number, [slope["without"], slope["with"], shift, sd])])
    return Section(header, rows)


def _terms(state: FitState) -> Section:
    rows = [list(row) for term, gamma in state.terms_with_gamma() for row in term.describe(gamma)]
    covers = "Intervals cover" if state.posterior.is_frequentist else "The posterior covers"
    return Section(["Term", "Kind", covers], rows, prose=True)


def _notes(state: FitState) -> list[str]:
    model, details = state.model, state.details
    notes = [f"Warning: {notice.text}" for notice in details.notices if notice.code != DROPPED_ROWS]
    if model.groupings and model.family.ratio:
        ratios, name = model.family.ratio.replace("_", " ").capitalize(), model.groupings[0].name
        notes.append(f"{ratios}s are within-{name}: they compare rows with the same random intercept.")
    if details.ard and any(block.learnt and not block.floor for block in model.linear.blocks):
        notes.append("ARD shrinks and prunes weak inputs, and the intervals do not allow for that selection.")
    if model.allowance and model.allowance.unread:
        notes.append(
            f"Effects allow for confounding left unread in the image: {model.allowance.unread:.2f} "
            f"(sd {model.allowance.sd:.2f}) times what was removed. See sensitivity()."
        )
    notes += [one.note for one in state.recalibrations]
    if state.cut_off is not None:
        notes.append(f"The saved cut-off is {state.cut_off:g}: a risk that reaches it is positive.")
    return [*notes, *model.family.notes]
