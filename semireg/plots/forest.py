"""The forest plot: the paper's table, with each interval drawn beside its row."""

import textwrap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.font_manager import FontProperties
lazy from matplotlib.textpath import text_to_path

from semireg.errors import SemiregError
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.plots import canvas
from semireg.results import digits, paper_table
from semireg.results.by_part import PART
from semireg.results.comparisons import Per
from semireg.results.effect_rows import PRUNED, REFERENCE, Labels, effect_name, effect_rows

_FONT = "small"
_GAP = 10  # points between columns
_POINTS_AN_INCH = 72
_PLOT_WIDTH, _MARGINS_HEIGHT = 2.8, 1.0  # inches
_LINE_HEIGHT, _ROW_SPACING = 0.15, 0.08  # inches
_LONGEST_LINE = 60  # characters
_INDENT = "    "


class _Line(NamedTuple):
    """``row`` is its place among the effect rows, unless it is a heading."""

    label: str
    row: int | None = None
    is_part: bool = False


def draw(
    state: FitState, training: TrainingRows | None, per: Per, alpha: float, labels: Labels, ax: Axes | None
) -> Axes:
    frame, ratio = effect_rows(state, training, per, alpha, labels), state.model.family.ratio
    if not (frame["lower"].notna() | frame["remark"].eq(PRUNED)).any():
        raise SemiregError("this model has no term with a single effect. See plot_curve() or plot_effects().")
    lines, columns = _lines(frame), _columns(state, frame, alpha)
    places = np.array([place for place, line in enumerate(lines) if line.row is not None])
    names = [line.label for line in lines]
    left, widths = _width(names), [_width([title, *cells]) + _GAP for title, cells in columns.items()]
    row_height = _ROW_SPACING + _LINE_HEIGHT * max(len(name.splitlines()) for name in names)
    width = _PLOT_WIDTH + (left + sum(widths) + _GAP) / _POINTS_AN_INCH
    ax = canvas.axes(ax, width, _MARGINS_HEIGHT + row_height * len(lines))

    centre, has_interval = frame[effect_name(state)].to_numpy(), frame["lower"].notna().to_numpy()
    canvas.series(ax, centre[has_interval], places[has_interval], linestyle="", marker="s", markersize=5)
    ax.hlines(places, frame["lower"], frame["upper"], color=canvas.COLOURS[0], linewidth=1.6)
    is_reference = frame["remark"].eq(REFERENCE).to_numpy()
    hollow: dict[str, Any] = {"markersize": 5, "color": canvas.COLOURS[0], "markerfacecolor": "white"}
    ax.plot(centre[is_reference], places[is_reference], "s", **hollow)
    no_effect = 1.0 if ratio else 0.0
    ax.axvline(no_effect, **canvas.GUIDE)
    ax.update_datalim([(no_effect, 0)])
    ax.autoscale_view()
    if ratio:
        canvas.log_scale(ax, "x")

    canvas.rows_down(ax, names)
    ax.tick_params(axis="y", pad=left + _GAP, labelsize=_FONT)
    for tick, line in zip(ax.get_yticklabels(), lines, strict=True):
        tick.set(horizontalalignment="left", fontweight="bold" if line.is_part else "normal")
    for (title, cells), edge in zip(columns.items(), np.cumsum(widths), strict=True):
        _column(ax, title, dict(zip(places, cells, strict=True)), edge)
    what = effect_name(state).replace("_", " ").capitalize()
    within = f" within {state.model.groupings[0].name}" if ratio and state.model.groupings else ""
    ax.set_xlabel(canvas.text(f"{what}{within}\n") + canvas.outcome(state.model.modelled), fontsize=_FONT)
    ax.tick_params(axis="x", labelsize=_FONT)
    ax.spines["left"].set_visible(False)
    return ax


def _lines(frame: pd.DataFrame) -> list[_Line]:
    """A term with one row takes one line. Any other has a heading, with its rows indented below."""
    lines, starts = [], paper_table.starts_term(frame).to_numpy()
    is_alone = starts & np.append(starts[1:], True)
    for row, (variable, level) in enumerate(zip(frame["variable"], frame["level"], strict=True)):
        if PART in frame and not frame[PART].duplicated().iloc[row]:
            lines.append(_Line(str(frame[PART].iloc[row]), is_part=True))
        label = f"{variable} ({level})" if level else variable
        if is_alone[row] and len(label) <= _LONGEST_LINE:
            lines.append(_Line(_wrapped(label), row))
        elif not level:
            lines.append(_Line(_wrapped(variable), row))
        else:
            lines += [_Line(_wrapped(variable))] if starts[row] else []
            lines.append(_Line(_wrapped(level, _INDENT), row))
    return lines


def _wrapped(label: str, indent: str = "") -> str:
    return textwrap.fill(label, _LONGEST_LINE, initial_indent=indent, subsequent_indent=indent)


def _columns(state: FitState, frame: pd.DataFrame, alpha: float) -> dict[str, list[str]]:
    """The cells to the right of the plot, by their titles."""
    columns = {}
    if counts := [name for name in ("events", "rows") if name in frame]:
        cells = [" / ".join(filter(None, map(digits.count, row))) for row in frame[counts].to_numpy()]
        columns[" / ".join(counts).capitalize()] = cells
    figures = [text.replace("-", "\N{MINUS SIGN}") for text in paper_table.estimates(state, frame)]
    return columns | {paper_table.heading(state, alpha): figures}


def _column(ax: Axes, title: str, cells: dict[int, str], right_edge: float) -> None:
    """``right_edge`` is in points from the plot."""
    style: dict[str, Any] = {"textcoords": "offset points", "ha": "right", "fontsize": _FONT}
    ax.annotate(title, (1, 1), (right_edge, 2), xycoords="axes fraction", va="bottom", **style)
    for place, cell in cells.items():
        ax.annotate(
            cell, (1, place), (right_edge, 0), xycoords=ax.get_yaxis_transform(), va="center", **style
        )


def _width(texts: list[str]) -> float:
    """Of the longest line, in points."""
    font, lines = FontProperties(size=_FONT), (line for text in texts for line in text.splitlines())
    # Leading spaces have no ink, so each line is measured from a mark before it.
    return max(
        text_to_path.get_text_width_height_descent(f"|{line}", font, ismath=False)[0] for line in lines
    )
