"""Plots of single terms: curves along a predictor, and each term's uncertainty row by row."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pandas as pd
lazy from matplotlib import ticker
lazy from matplotlib.axes import Axes

from semireg.data.schema import read_new
from semireg.data.source import Data
from semireg.data.table import Table
from semireg.errors import SemiregError, check_flag
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.plots import canvas, surfaces
from semireg.plots.canvas import AxesArray, Panels
from semireg.results import effects, novelty, prediction
from semireg.results.by_part import PART
from semireg.util.arrays import Array

MOST_ROWS = 30
_MOST_NAMED = 2  # inputs whose fixed values a label gives
_FAR_NOVELTY = 5  # above it the axis is logarithmic
_MOST_VECTOR_DOTS = 2000  # more are drawn as a picture, to keep a PDF small
_LONGEST_TITLE = 26


def curve(
    state: FitState,
    column: str,
    reference: float | None,
    at: Mapping[str, object] | None,
    ratio: bool,
    alpha: float,
    label: str | None,
    ax: Axes | None,
) -> Axes:
    check_flag("ratio", ratio)
    table, family = effects.curve(state, column, reference, None, at, alpha, ratio), state.model.family
    name, origin = family.ratio if ratio else None, table.attrs["reference"]
    settings = table.iloc[:, 3:]
    varying = list(settings.columns[(settings.nunique() > 1) | (settings.columns == PART)])
    ax = canvas.axes(ax)
    for values, part in table.groupby(varying, sort=False) if varying else [((), table)]:
        centre, *band = part.iloc[:, :3].to_numpy(float).T
        words = [
            *filter(None, [label]),
            *(f"{key} = {value}" for key, value in zip(varying, values, strict=True)),
        ]
        canvas.series(ax, part.index, centre, ", ".join(words) or None, band)
    ax.axhline(1.0 if name else 0.0, **canvas.GUIDE)
    ax.margins(x=0)
    if table["lower"].isna().all() and not ax.collections[:-1]:
        ax.update_datalim([(x, 1.0 if name else 0.0) for x in (table.index.min(), table.index.max())])
        ax.autoscale_view()
        ax.text(0.5, 0.75, "pruned", transform=ax.transAxes, ha="center", color="0.4")
    if name:
        canvas.log_scale(ax, "y")
    what = name.replace("_", " ").capitalize() if name else f"Change in {family.link.scale}"
    held = [
        f"{key} = {value if isinstance(value, str) else format(value, '.3g')}"
        for key, value in settings.drop(columns=varying).iloc[0].items()
    ]
    note = f" (at {', '.join(held)})" if held else ""
    if len(held) > _MOST_NAMED:
        note = " (other inputs held fixed)"
    shown = np.format_float_positional(origin, max(0, 2 - int(np.log10(np.ptp(table.index)))), trim="-")
    ax.set(xlabel=canvas.text(column + note), ylabel=f"{what} against {shown}")
    ax.set_title(canvas.outcome(state.model.modelled), loc="left", fontsize="small")
    canvas.legend(ax)
    return ax


def partial_effects(state: FitState, rows: Table | None, alpha: float, ax: Panels | None) -> AxesArray:
    columns = [v.name for v in state.model.variables if v.kind == "number" and v.high > v.low]
    if not columns:
        raise SemiregError("this model has no numeric predictor. See plot_forest().")
    pairs = surfaces.pairs(state.model)
    grid = canvas.panels(ax, len(columns) + len(pairs), 3.4, 2.8)
    for panel, column in zip(grid, columns, strict=False):
        if ax is None and panel is not grid[0]:
            panel.sharey(grid[0])
        curve(state, column, None, None, False, alpha, None, panel)
        panel.set_ylabel(f"Change in {state.model.family.link.scale}")
    for panel, (x, z) in zip(grid[len(columns) :], pairs, strict=True):
        using = (name for name, (own, _) in parts(state).items() if (x, z) in surfaces.pairs(own.model))
        surfaces.draw(state, rows, x, z, None, False, alpha, next(using, None), panel)
    return grid


def contributions(state: FitState, data: Data, alpha: float, ax: Panels | None) -> AxesArray:
    count = read_new(state.model.variables, data).size
    if not 1 <= count <= MOST_ROWS:
        raise SemiregError(
            f"plot_contributions() shows 1 to {MOST_ROWS} rows, not {count:,}. See plot_uncertainty()."
        )
    table = _by_term(state, data, alpha)
    terms = table.columns.unique(0)
    grid = canvas.panels(ax, len(terms), 2.6, 1.3 + 0.26 * count, 4, sharex=True, sharey=True)
    for panel, term in zip(grid, terms, strict=True):
        part, rows = table[term], np.arange(count)
        line = canvas.series(panel, part["mean"], rows, linestyle="", marker="o", markersize=4)
        panel.hlines(rows, part["lower"], part["upper"], color=line.get_color(), linewidth=1.6)
        panel.axvline(0, **canvas.GUIDE)
        panel.set_title(_short(term), fontsize="medium")
        panel.set_xlabel(f"{state.model.family.link.scale.capitalize()} ({canvas.level(alpha)})")
        canvas.rows_down(panel, table.index)
    return grid


def uncertainty(state: FitState, data: Data | Mapping[str, Data], ax: Panels | None) -> AxesArray:
    sets = _named_sets(data)
    tables = {name: _by_term(state, rows, 0.5) for name, rows in sets.items()}
    terms = next(iter(tables.values())).columns.unique(0)
    grid = canvas.panels(ax, len(terms), 1.3 + 0.75 * max(len(sets), 2), 3.0, 4, sharey=True)
    for panel, term in zip(grid, terms, strict=True):
        _strips(panel, {name: table[term]["upper"] - table[term]["lower"] for name, table in tables.items()})
        panel.set_title(_short(term), fontsize="medium")
    for panel in grid:
        panel.set_ylim(0, 1.05 * max(item.dataLim.y1 for item in grid) or 1)
    grid[0].set_ylabel(f"Interquartile range ({state.model.family.link.scale})")
    return grid


def novelty_scores(state: FitState, data: Data | Mapping[str, Data], ax: Axes | None) -> Axes:
    scores = {}
    for name, rows in _named_sets(data).items():
        batches = prediction.batches(state, read_new(state.model.variables, rows))
        found = np.concatenate([[], *(novelty.scores(state, part, design) for _, part, design in batches)])
        scores[f"{name}\n{(found > 1).sum():,} of {len(found):,} flagged"] = found
    ax = canvas.axes(ax, 1.6 + 1.5 * max(len(scores), 2), 3.4)
    _strips(ax, scores)
    ax.axhline(1, color="black", linestyle="--", linewidth=canvas.GUIDE["linewidth"], zorder=3)
    top = max(ax.dataLim.y1, 1.0)
    if top > _FAR_NOVELTY:  # linear among ordinary rows, so that one far row does not flatten them
        ax.set_yscale("symlog", linthresh=1)
        ax.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    ax.set(ylabel="Novelty (flagged above 1)", ylim=(0, 1.15 * top))
    return ax


def _by_term(state: FitState, data: Data, alpha: float) -> pd.DataFrame:
    """Each term but the intercept, and the whole link scale."""
    if each := parts(state):
        tables = (
            _by_term(own, data, alpha).rename(columns=f"{name}: ".__add__, level=0)
            for name, (own, _) in each.items()
        )
        return pd.concat([pd.DataFrame(table) for table in tables], axis=1)
    table = effects.effects(state, data, alpha).drop(columns="Intercept", level=0, errors="ignore")
    rows, request = (
        read_new(state.model.variables, data),
        prediction.Request([alpha / 2, 1 - alpha / 2], True),
    )
    total = np.full((rows.size, 3), np.nan)
    for places, _, design in prediction.batches(state, rows):
        total[places] = prediction.summarise(state, design, None, request)[..., 0]
    for name, values in zip(("mean", "lower", "upper"), total.T, strict=True):
        table["Whole model", name] = values
    return table


def _named_sets(data: Data | Mapping[str, Data]) -> Mapping[str, Data]:
    """A dict of frames is several sets of rows; a dict of columns is one."""
    values = list(data.values()) if isinstance(data, Mapping) else []
    if values and all(hasattr(value, "columns") or isinstance(value, Mapping) for value in values):
        return cast("Mapping[str, Data]", data)
    return {"All rows": data}


def _strips(ax: Axes, sets: Mapping[str, Array]) -> None:
    rng = np.random.default_rng(0)
    for place, values in enumerate(sets.values()):
        marks: dict[str, Any] = {
            "marker": canvas.MARKERS[place % len(canvas.MARKERS)],
            "markersize": 3.5,
            "markeredgewidth": 0,
            "alpha": 0.55,
        }
        x = place + rng.uniform(-0.25, 0.25, len(values))
        canvas.series(ax, x, values, linestyle="", rasterized=len(values) > _MOST_VECTOR_DOTS, **marks)
    ax.set_xticks(range(len(sets)), [canvas.text(name) for name in sets], fontsize="small")
    ax.set_xlim(-0.6, len(sets) - 0.4)
    ax.tick_params(axis="x", length=0)


def _short(term: str) -> str:
    start, comma, _ = term.partition(",")
    return canvas.text(f"{start}, \N{HORIZONTAL ELLIPSIS})" if comma and len(term) > _LONGEST_TITLE else term)
