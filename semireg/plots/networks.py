"""Plots of a ``cnn()`` term: how its training went, and where it looks."""

from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from semireg.data.schema import read_new
from semireg.data.source import Data
from semireg.errors import SemiregError, check_choice
from semireg.model.state import FitState
from semireg.plots import canvas
from semireg.plots.canvas import AxesArray, Panels
from semireg.terms.cnn import CNN

MOST_IMAGES = 24


def _term(state: FitState, column: str | None) -> tuple[CNN, slice]:
    model = state.model
    found = {t.column: (t, span) for t, span in model.placed_terms() if isinstance(t, CNN)}
    if not found:
        raise SemiregError("this plot is for a cnn() term, and the model has none.")
    column = next(iter(found)) if column is None and len(found) == 1 else column
    check_choice("column", column, found)
    return found[str(column)]


def history(state: FitState, column: str | None, ax: Axes | None) -> Axes:
    curves = _term(state, column)[0].history
    ax = canvas.axes(ax)
    for turn, (key, label) in enumerate({"training": "Training rows", "validation": "Held-out rows"}.items()):
        losses = curves[key].T
        style: dict[str, Any] = {
            "color": canvas.COLOURS[turn],
            "linestyle": canvas.LINES[turn],
            "linewidth": 1.1,
            "alpha": 0.8,
        }
        lines = ax.plot(np.arange(1, len(losses) + 1), losses, marker="." if len(losses) < 3 else "", **style)
        lines[0].set_label(label)
    ax.set(xlabel="Epoch", ylabel="Loss of each network")
    canvas.whole_numbers(ax.xaxis)
    canvas.legend(ax, "upper right")
    return ax


def saliency(state: FitState, data: Data, column: str | None, ax: Panels | None) -> AxesArray:
    term, span = _term(state, column)
    table = read_new(tuple(v for v in state.model.variables if v.name == term.column), data)
    if not (1 <= table.size <= MOST_IMAGES and table.complete().all()):
        raise SemiregError(
            f"plot_saliency() takes 1 to {MOST_IMAGES} rows, each with an image. Try data.head(4)."
        )
    images, maps = term.saliency(table, state.posterior.mean[span])
    grid = canvas.panels(ax, 2 * table.size, 1.7, 1.9, 4 if table.size in (2, 4) else 6).reshape(-1, 2)
    for (plain, marked), image, strength, row in zip(grid, images, maps, table.index, strict=True):
        plain.imshow(image)
        marked.imshow(image.mean(-1), cmap="gray", vmin=0, vmax=255)
        heat = marked.imshow(strength, cmap="inferno", vmin=0, vmax=1, alpha=0.75, interpolation="bilinear")
        plain.set_title(canvas.text(f"Row {row}"), fontsize="small")
        plain.set_axis_off()
        marked.set_axis_off()
    if ax is None:
        plain.figure.colorbar(
            heat, ax=list(grid.flat), shrink=0.8, label="Relative influence", ticks=[0, 0.5, 1]
        )
    return grid
