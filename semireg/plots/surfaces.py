"""The joint effect of two numeric predictors, as contours."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
lazy from matplotlib import ticker
lazy from matplotlib.axes import Axes

from semireg.data.schema import Variable, read_new
from semireg.data.table import Table
from semireg.errors import SemiregError, check_flag, suggestion
from semireg.model.model import Model
from semireg.model.parts import one_part
from semireg.model.state import FitState
from semireg.plots import canvas
from semireg.results.coefficients import limits
from semireg.results.effects import tabular_design
from semireg.results.settings import read_setting, typical, with_setting
from semireg.terms.surface import Surface
from semireg.util.arrays import Array

_POINTS, _BANDS = 50, 12  # along each axis, and of colour
_MOST_DOTS = 1000
_VAGUE = 2.0  # times the median width of the intervals; places with wider ones do not set the colours


def pairs(model: Model) -> list[tuple[str, str]]:
    """The first two numeric columns of each ``te()``."""
    numeric = {variable.name for variable in model.variables if variable.kind == "number"}
    found = []
    for term in model.terms:
        names = [name for expression in term.expressions for name in expression.columns if name in numeric]
        if isinstance(term.bare, Surface) and len(distinct := list(dict.fromkeys(names))) > 1:
            found.append((distinct[0], distinct[1]))
    return list(dict.fromkeys(found))


def draw(
    state: FitState,
    rows: Table | None,
    x: str | None,
    z: str | None,
    at: Mapping[str, object] | None,
    ratio: bool,
    alpha: float,
    part: Hashable | None,
    ax: Axes | None,
) -> Axes:
    """``rows`` are the training rows, if the fit has them."""
    check_flag("ratio", ratio)
    inputs = _inputs(state.model, x, z)
    widths = [_linear_width(state.model, variable) for variable in inputs]
    own, grids = one_part(state, part), np.meshgrid(*map(_points, inputs, widths, strict=True))
    effect, lower, upper = _effect(own, inputs, grids, at, alpha)
    name = own.model.family.ratio if ratio else None

    ax = canvas.axes(ax, 5.2, 4.0)
    reach = np.abs(effect[upper - lower <= _VAGUE * np.median(upper - lower)]).max() or 1.0
    levels = ticker.MaxNLocator(_BANDS, symmetric=True).tick_values(-reach, reach)
    filled = ax.contourf(*grids, effect, levels, cmap="RdBu_r", extend="both")
    text = ticker.FuncFormatter(lambda value, _: f"{np.exp(value) if name else value:.3g}")
    if np.ptp(effect):  # the lines' labels and dashes keep their sign in grey print
        ax.clabel(ax.contour(filled, colors="0.15", linewidths=0.5), fmt=text, fontsize="x-small")
    unclear = ax.contourf(*grids, np.maximum(lower, -upper), [-np.inf, 0], colors="none", hatches=["//"])
    unclear.set(hatchcolor="0.5", hatch_linewidth=0.4)
    if rows is not None:
        observed = ~np.any([rows.gaps.get(v.name, np.zeros(rows.size, bool)) for v in inputs], axis=0)
        dots = (rows.raw(v.name)[observed][:: 1 + rows.size // _MOST_DOTS] for v in inputs)
        ax.plot(*dots, ".", color="black", markersize=2, markeredgewidth=0, alpha=0.6)
    ax.plot(*(variable.typical for variable in inputs), "+", color="black", markersize=9)
    for which, variable, width in zip("xy", inputs, widths, strict=True):
        if width:
            getattr(ax, f"set_{which}scale")("asinh", linear_width=width)
            getattr(ax, f"{which}axis").set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        ax.set(**{f"{which}label": canvas.text(variable.name), f"{which}lim": (variable.low, variable.high)})
    what = name.replace("_", " ").capitalize() if name else f"Change in {own.model.family.link.scale}"
    ax.figure.colorbar(filled, ax=ax, format=text, label=f"{what} against +")
    note = f"Hatched: unclear at {canvas.level(alpha)}"
    ax.set_title(f"{canvas.outcome(own.model.modelled)}\n{note}", loc="left", fontsize="small")
    return ax


def table(
    state: FitState,
    x: str | None,
    z: str | None,
    at: Mapping[str, object] | None,
    alpha: float,
    part: Hashable | None,
) -> pd.DataFrame:
    inputs, ratio = _inputs(state.model, x, z), state.model.family.ratio
    grids = np.meshgrid(*(_points(v, _linear_width(state.model, v)) for v in inputs))
    found = _effect(one_part(state, part), inputs, grids, at, alpha).reshape(3, -1).T
    index = pd.MultiIndex.from_arrays([grid.ravel() for grid in grids], names=[v.name for v in inputs])
    return pd.DataFrame(np.exp(found) if ratio else found, index, [ratio or "difference", "lower", "upper"])


def _inputs(model: Model, x: str | None, z: str | None) -> list[Variable]:
    if x is None and z is None and pairs(model):
        x, z = pairs(model)[0]
    if x is None or z is None or x == z:
        raise SemiregError("name two numeric predictors, as in plot_surface('age', 'size').")
    numeric = {variable.name: variable for variable in model.variables if variable.kind == "number"}
    for name in (x, z):
        if name not in numeric or numeric[name].low == numeric[name].high:
            raise SemiregError(
                f"{name!r} is not a numeric predictor of this model. {suggestion(name, numeric)}"
            )
    return [numeric[x], numeric[z]]


def _linear_width(model: Model, variable: Variable) -> float | None:
    """For a column that a surface has warped: how far from zero its axis is linear, and not logarithmic."""
    for term in (term.bare for term in model.terms if isinstance(term.bare, Surface)):
        for argument, splines in zip(term.arguments, term.splines, strict=True):
            if argument.column == variable.name and splines.warp:
                return float(np.hypot(splines.warp.centre, splines.warp.width))
    return None


def _points(variable: Variable, width: float | None) -> Array:
    if width is None:
        return np.linspace(variable.low, variable.high, _POINTS)
    low, high = np.arcsinh([variable.low / width, variable.high / width])
    return width * np.sinh(np.linspace(low, high, _POINTS))


def _effect(
    state: FitState,
    inputs: list[Variable],
    grids: tuple[Array, ...],
    at: Mapping[str, object] | None,
    alpha: float,
) -> Array:
    """The median and the limits of the change on the link scale from the inputs' means: (3, *grid)."""
    model, setting = state.model, read_setting(state.model, at, "at=")
    points = {v.name: np.append(v.typical, grid) for v, grid in zip(inputs, grids, strict=True)}
    if drawn := points.keys() & setting.columns.keys():
        raise SemiregError(f"at= names {min(drawn)!r}, which is an axis of the plot.")
    variables = tuple(variable for variable in model.variables if variable.kind != "image")
    table = with_setting(read_new(variables, {v.name: typical(v) for v in variables} | points), setting)
    rows, offset = tabular_design(model, table, *points)
    found = state.posterior.summarise(rows[1:] - rows[0], [0.5, *limits(alpha)], offset[1:] - offset[0])
    return found[:, 1:].T.reshape(3, *grids[0].shape)
