"""Plots of what a fit learnt: posterior densities and relevance."""

from collections.abc import Sequence

import numpy as np
lazy from matplotlib.axes import Axes
lazy from scipy.stats import gaussian_kde

from semireg.errors import SemiregError, check_choice
from semireg.model.state import FitState
from semireg.plots import canvas
from semireg.plots.canvas import AxesArray, Panels
from semireg.results import coefficients
from semireg.results.by_part import flat

_MOST_RANKED = 50  # pruned inputs past this rank are not drawn
_BANDWIDTH = 0.22  # of a posterior's density, in SDs
_TAIL, _POINTS = 0.0005, 200  # a density is drawn between these tails of the draws, at this many points


def posterior(
    state: FitState, names: str | Sequence[str] | None, label: str | None, ax: Panels | None
) -> Axes | AxesArray:
    draws = coefficients.all_draws(state)
    one = isinstance(names, str)
    if names is None and ax is not None:  # an overlay follows the panels that are there
        shown = {item.get_xlabel(): item for item in canvas.panels(ax, np.array(ax, object).size, 0, 0)}
        if shared := [name for name in draws if canvas.text(name) in shown]:
            names, ax = shared, [shown[canvas.text(name)] for name in shared]
    names = [names] if isinstance(names, str) else list(draws if names is None else names)
    for name in names or [""]:
        check_choice("a parameter's name", name, list(draws))
    pruned = dict(zip(map(flat, coefficients.names(state)), coefficients.pruned(state), strict=True))
    grid = canvas.panels(ax, len(names), *((5.0, 3.4) if len(names) == 1 else (3.0, 2.3)))
    for panel, name in zip(grid, names, strict=True):
        values, shown_as = draws[name].to_numpy(), label or state.details.method
        if pruned.get(name) or np.ptp(values) == 0:
            at = 0.0 if pruned.get(name) else values[0]
            line = canvas.series(panel, [at], [0], shown_as, marker="x", clip_on=False)
            panel.annotate(
                "pruned" if pruned.get(name) else "held fixed",
                (at, 0),
                (0, 6),
                textcoords="offset points",
                ha="center",
                color=line.get_color(),
            )
        else:
            x = np.linspace(np.quantile(values, _TAIL), np.quantile(values, 1 - _TAIL), _POINTS)
            # Smoothing adds variance; shrinking the draws first keeps the width that the summary reports.
            shrunk = values.mean() + (values - values.mean()) / np.hypot(1, _BANDWIDTH)
            canvas.series(panel, x, gaussian_kde(shrunk, _BANDWIDTH)(x), shown_as)
        panel.set(xlabel=canvas.text(name), ylabel="Density", ylim=(0, 1.1 * (panel.dataLim.y1 or 1)))
        panel.locator_params(nbins=4)
    if label or canvas.drawn(grid[0]) > 1:
        canvas.legend(grid[0], "lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    return grid[0] if one else grid


def relevance(state: FitState, ax: Axes | None) -> Axes:
    table = coefficients.relevance(state)
    if table.empty:
        raise SemiregError("this model has no input with a relevance.")
    table = table[~table["pruned"] | (table["rank"] <= _MOST_RANKED)]
    ax = canvas.axes(ax, 5.0, 1.0 + 0.26 * len(table))
    rows = np.arange(len(table))
    ax.barh(rows, (table["alpha"] ** -0.5).mask(table["pruned"], 0.0), 0.65, color=canvas.COLOURS[0])
    for row in rows[table["pruned"]]:
        ax.text(
            0.01, row, "pruned", transform=ax.get_yaxis_transform(), va="center", color="0.4", size="small"
        )
    canvas.rows_down(ax, table.index)
    ax.set(xlabel=r"Relevance: prior SD of the input's weights, $1/\sqrt{\alpha}$", xlim=(0, None))
    return ax
