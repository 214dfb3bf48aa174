"""Plots of what a fit learnt: a forest of ratios, posterior densities and relevance."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from scipy.stats import gaussian_kde

from semireg.errors import SemiregError, check_choice
from semireg.model.state import FitState
from semireg.plots import canvas
from semireg.plots.canvas import AxesArray, Panels
from semireg.results import coefficients
from semireg.results.coefficients import Per

_BANDWIDTH = 0.22  # of a posterior's density, in SDs


def forest(state: FitState, per: Per, alpha: float, ax: Axes | None) -> Axes:
    ratio, linear = state.model.family.ratio, state.model.linear
    if ratio:
        table = coefficients.ratios(state, ratio, alpha, per, "eti")
    elif per is not None:
        raise SemiregError("per= sets the unit of a ratio, and this family has none. Rescale the column.")
    else:
        table = coefficients.estimates(state, coefficients.limits(alpha)).drop(columns="sd")
        table = table[~linear.constant[list(state.model.linear.coefficients.values())]]
    if table.empty:
        raise SemiregError(
            "this model has no linear coefficient to show. See plot_curve() or plot_effects()."
        )
    centre, lower, upper = table.iloc[:, :3].to_numpy(float).T
    # Enough decimals to tell the narrowest interval's ends apart.
    decimals = int(np.clip(np.ceil(-np.log10(np.fmin.reduce(upper - lower, initial=0.1) / 4)), 2, 8))
    figures = [
        "pruned" if np.isnan(row[1]) else "{} ({}, {})".format(*(_number(value, decimals) for value in row))
        for row in zip(centre, lower, upper, strict=True)
    ]
    names, rows = [_with_unit(state, name, per) for name in table.index], np.arange(len(table))
    ax = canvas.axes(ax, 5.2 + 0.08 * max(map(len, names)), 1.0 + 0.34 * len(table))
    ax.hlines(rows, lower, upper, color=canvas.COLOURS[0], linewidth=1.6)
    canvas.series(ax, np.where(np.isnan(lower), np.nan, centre), rows, linestyle="", marker="s", markersize=5)
    null = 1.0 if ratio else 0.0
    ax.axvline(null, **canvas.GUIDE)
    ax.update_datalim([(null, 0)])
    ax.autoscale_view()
    canvas.rows_down(ax, names)
    for row, figure in zip(rows, figures, strict=True):
        ax.text(1.03, int(row), figure, transform=ax.get_yaxis_transform(), va="center", fontsize="small")
    if ratio:
        canvas.log_scale(ax, "x")
    what = " ".join(filter(None, [(ratio or "coefficient").replace("_", " ").capitalize(), table.index.name]))
    ax.set_xlabel(canvas.text(f"{what} ({canvas.level(alpha)} interval)"))
    ax.spines["left"].set_visible(False)
    return ax


def _number(value: float, decimals: int) -> str:
    plain = 10.0**-decimals <= abs(value) < 1e5
    return (f"{value:.{decimals}f}" if plain else f"{value:.2g}").replace("-", "\N{MINUS SIGN}")


def _with_unit(state: FitState, name: str, per: Per) -> str:
    owner = state.model.linear.owners[state.model.linear.coefficients[name]]
    unit = per.get(name) if isinstance(per, Mapping) else per
    if unit is None or (unit == "sd" and owner.is_categorical):
        return name
    return f"{name} (per {'SD' if unit == 'sd' else format(unit, 'g')})"


def posterior(
    state: FitState, names: str | Sequence[str] | None, label: str | None, ax: Panels | None
) -> Axes | AxesArray:
    draws = pd.concat([coefficients.coefficient_draws(state), coefficients.scale_draws(state)], axis=1)
    one = isinstance(names, str)
    if names is None and ax is not None:  # an overlay follows the panels that are there
        shown = {item.get_xlabel(): item for item in canvas.panels(ax, np.array(ax, object).size, 0, 0)}
        if shared := [name for name in draws if canvas.text(name) in shown]:
            names, ax = shared, [shown[canvas.text(name)] for name in shared]
    names = [names] if isinstance(names, str) else list(draws if names is None else names)
    for name in names or [""]:
        check_choice("a parameter's name", name, list(draws))
    pruned = dict(zip(state.model.linear.coefficients, coefficients.pruned(state), strict=True))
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
            x = np.linspace(np.quantile(values, 0.0005), np.quantile(values, 0.9995), 200)
            # Smoothing adds variance; shrinking the draws first keeps the width that the summary reports.
            shrunk = values.mean() + (values - values.mean()) / np.hypot(1, _BANDWIDTH)
            canvas.series(panel, x, gaussian_kde(shrunk, _BANDWIDTH)(x), shown_as)
        panel.set(xlabel=canvas.text(name), yticks=[], ylim=(0, 1.1 * (panel.dataLim.y1 or 1)))
        panel.locator_params(axis="x", nbins=5)
        panel.spines["left"].set_visible(False)
    if label or canvas.drawn(grid[0]) > 1:
        canvas.legend(grid[0], "lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    return grid[0] if one else grid


def relevance(state: FitState, ax: Axes | None) -> Axes:
    table = coefficients.relevance(state)
    if table.empty:
        raise SemiregError("this model has no input with a relevance.")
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
