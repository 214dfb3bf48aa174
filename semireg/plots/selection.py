"""Validation scores by the numbers of inputs and hidden units."""

from typing import Any

import pandas as pd
lazy from matplotlib.axes import Axes

from semireg.errors import check_choice
from semireg.plots import canvas

_NAMES = {"auc": "AUC", "cross_entropy": "cross-entropy"}


def selection_scores(scores: pd.DataFrame, score: str | None, ax: Axes | None) -> Axes:
    """The first row of ``scores`` is the model chosen."""
    available = [name for name in _NAMES if name in scores]
    score = available[0] if score is None else score
    check_choice("score", score, available)
    ax = canvas.axes(ax, 6.6, 3.8)
    ordered = scores.sort_values(["hidden", "ranked_with", "size"], ascending=[True, False, True])
    lines = ordered.groupby(["hidden", "ranked_with"], sort=False)
    for turn, ((hidden, ranked_with), rows) in enumerate(lines):
        label = f"{hidden}, ranked again" if ranked_with < scores["ranked_with"].max() else str(hidden)
        marks: dict[str, Any] = {
            "marker": canvas.MARKERS[turn % len(canvas.MARKERS)],
            "markersize": 4,
            "linewidth": 1.2,
        }
        canvas.series(ax, rows["size"], rows[score], label if hidden else "0 (perceptron)", **marks)
    ring: dict[str, Any] = {"markersize": 12, "markerfacecolor": "none", "color": "black", "label": "chosen"}
    ax.plot(scores["size"].iloc[0], scores[score].iloc[0], "o", **ring)
    ax.set(xlabel="Inputs", ylabel=f"Mean validation {_NAMES[score]} (optimistic)")
    canvas.whole_numbers(ax.xaxis)
    canvas.legend(ax, "upper left", bbox_to_anchor=(1, 1), title="Hidden units")
    return ax
