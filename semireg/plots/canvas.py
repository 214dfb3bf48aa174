"""Axes, colours and text that all plots share. Nothing here touches rcParams."""

import textwrap
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from matplotlib import pyplot, ticker
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes
lazy from matplotlib.axis import Axis
lazy from matplotlib.lines import Line2D

from semireg.errors import SemiregError

type AxesArray = NDArray[Any]  # of Axes, which NumPy's types cannot say
type Panels = Axes | Sequence[Axes] | AxesArray

# Okabe and Ito's colours, each with its own line and marker so that grey print tells them apart too.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LINES = ("-", "--", "-.", ":", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)), (0, (1, 2)))
MARKERS = "os^DvPX"
GUIDE: dict[str, Any] = {"color": "0.55", "linewidth": 0.8, "zorder": 0.5}
_SERIES = "semireg"
_LONGEST_OUTCOME = 60  # characters
# By the ratio of a log axis' ends: up to which its ticks are evenly spaced, and then their first digits
_SHORT_RANGE, _LOG_TICKS = 5, ((12, (1, 2, 3, 5, 7)), (1000, (1, 2, 5)), (np.inf, (1,)))


def text(name: object) -> str:
    """A user's name, which must not be read as mathematics."""
    return str(name).replace("$", r"\$")


def outcome(modelled: str) -> str:
    """What a model models, short enough for a label."""
    return text(textwrap.shorten(f"Modelled: {modelled}", _LONGEST_OUTCOME, placeholder=" ..."))


def axes(ax: Axes | None, width: float = 5.0, height: float = 3.6) -> Axes:
    return panels(ax, 1, width, height)[0]


def panels(
    ax: Panels | None, count: int, width: float, height: float, columns: int = 3, **shared: Any
) -> AxesArray:
    """``count`` axes in a flat array: the caller's, or new ones of this size each."""
    if ax is not None:
        given = np.ravel(np.array(ax, object))
        if len(given) < count or not all(hasattr(item, "plot") for item in given):
            raise SemiregError(f"this plot needs ax= to hold {count} matplotlib Axes. Or leave it out.")
        return given[:count]
    columns = min(2 if count == 4 and columns == 3 else columns, count)
    rows = -(-count // columns)
    _, grid = pyplot.subplots(
        rows, columns, figsize=(width * columns, height * rows), layout="constrained", squeeze=False, **shared
    )
    for item in grid.flat:
        item.spines[["top", "right"]].set_visible(False)
        item.tick_params(labelleft=True, labelbottom=True)  # which shared axes would hide
    for item in grid.ravel()[count:]:
        item.remove()
    return grid.ravel()[:count]


def drawn(ax: Axes) -> int:
    """How many series these axes already have."""
    return sum(line.get_gid() == f"{_SERIES}-{i}" for line in ax.lines for i in range(len(ax.lines)))


def series(
    ax: Axes,
    x: ArrayLike,
    y: ArrayLike,
    label: object = None,
    band: Sequence[ArrayLike] | None = None,
    **style: Any,
) -> Line2D:
    """A line in the next colour, with its (lower, upper) ``band``."""
    number = drawn(ax)
    turn = number % len(COLOURS)
    style = {"color": COLOURS[turn], "linestyle": LINES[turn], "linewidth": 1.6} | style
    (line,) = ax.plot(x, y, gid=f"{_SERIES}-{number}", **style)
    if band is not None:
        ax.fill_between(x, band[0], band[1], color=style["color"], alpha=0.16, linewidth=0)
    if label is not None:
        name(line, label)
    return line


def name(artist: Artist, label: object) -> None:
    """Legends skip a label that starts with an underscore."""
    artist.set_label(f" {text(label)}" if str(label).startswith("_") else text(label))


def legend(ax: Axes, where: str = "best", **options: Any) -> None:
    if ax.get_legend_handles_labels()[0]:
        options["loc"] = where
        ax.legend(frameon=False, fontsize="small", **options)


def log_scale(ax: Axes, which: str) -> None:
    """A log axis with plain numbers, and enough of them however short its range. Call it after drawing."""
    ax.set(**{f"{which}scale": "log"})
    axis, (low, high) = getattr(ax, f"{which}axis"), sorted(getattr(ax, f"get_{which}lim")())
    if high < _SHORT_RANGE * low:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    else:
        steps = next(steps for widest, steps in _LOG_TICKS if high <= widest * low)
        axis.set_major_locator(ticker.LogLocator(subs=steps, numticks=7))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def whole_numbers(axis: Axis) -> None:
    axis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))


def rows_down(ax: Axes, names: Collection[object]) -> None:
    ax.set_yticks(range(len(names)), [text(item) for item in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def level(alpha: float) -> str:
    return f"{100 * (1 - alpha):g}%"
