"""Plots of a ``cnn()`` term: how its training went, and where it looks."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from semireg.data.source import Data
from semireg.errors import SemiregError
from semireg.model.state import FitState
from semireg.plots import canvas
from semireg.plots.canvas import AxesArray, Panels
from semireg.results.image_shares import image_column, image_part, image_term
from semireg.util.arrays import Array
from semireg.vision.reading.lists import Cells, as_lists

MOST_IMAGES = 24


def losses(state: FitState, column: str | None) -> pd.DataFrame:
    curves = image_term(state, column)[0].history
    numbers = [range(1, count + 1) for count in curves["training"].shape]
    index = pd.MultiIndex.from_product(numbers, names=["network", "epoch"])
    table = pd.DataFrame({name: curves[name].ravel() for name in ("training", "validation")}, index)
    return table.dropna(how="all")  # a network can stop early


def history(table: pd.DataFrame, ax: Axes | None) -> Axes:
    ax = canvas.axes(ax)
    for turn, (key, label) in enumerate({"training": "Training rows", "validation": "Held-out rows"}.items()):
        curves = table[key].unstack("network")
        style: dict[str, Any] = {
            "color": canvas.COLOURS[turn],
            "linestyle": canvas.LINES[turn],
            "linewidth": 1.1,
            "alpha": 0.8,
        }
        lines = ax.plot(curves.index, curves.to_numpy(), marker="." if len(curves) < 3 else "", **style)
        lines[0].set_label(label)
    ax.set(xlabel="Epoch", ylabel="Loss of each network")
    canvas.whole_numbers(ax.xaxis)
    canvas.legend(ax, "upper right")
    return ax


def saliency(
    state: FitState, data: Data, column: str | None, part: Hashable | None, ax: Panels | None
) -> AxesArray:
    term, weights = image_term(state, column, part)
    table, part = image_column(state, term, data), image_part(state, column) if part is None else part
    count = len(Cells.of(table.raw(term.column), table.rows).values)
    if not (1 <= count <= MOST_IMAGES and table.complete().all()):
        raise SemiregError(
            f"plot_saliency() takes 1 to {MOST_IMAGES} images, and no row without one. Try data.head(4)."
        )
    lists = as_lists(term.read(table))
    maps, shares = term.saliency(lists, weights), term.parts(lists, weights).shares
    grid = canvas.panels(ax, 2 * count, 1.7, 1.9, 4 if count in (2, 4) else 6).reshape(-1, 2)
    for (plain, marked), number in zip(grid, lists.callers_order, strict=True):
        image, strength, row = lists.images[number], maps[number], lists.owners[number]
        notes = [] if part is None else [canvas.text(f"For {part}")]
        if lists.counts[row] > 1:
            notes.append(f"Image {lists.places[number] + 1}: share {shares[number]:.0%}")
        if strength.ndim == 3:
            height = int(strength.max((0, 1)).argmax())
            notes.append(f"Slice {height + 1} of {len(strength)}")
            image, strength = _axial(image, height), _axial(strength, height)
        plain.imshow(np.broadcast_to(np.rint(image).astype(np.uint8), (*strength.shape, 3)))
        marked.imshow(image.mean(-1), cmap="gray", vmin=0, vmax=255)
        heat = marked.imshow(strength, cmap="inferno", vmin=0, vmax=1, alpha=0.75, interpolation="bilinear")
        plain.set_title(canvas.text(f"Row {table.index[row]}"), fontsize="small")
        marked.set_title("\n".join(notes), fontsize="small")
        plain.set_axis_off()
        marked.set_axis_off()
    if ax is None:
        plain.figure.colorbar(
            heat, ax=list(grid.flat), shrink=0.8, label="Relative influence", ticks=[0, 0.5, 1]
        )
    return grid


def _axial(volume: Array, height: int) -> Array:
    """As radiologists view it: the front at the top, and the patient's right on the left."""
    return volume[::-1, ::-1, height].swapaxes(0, 1)
