"""Predicted survival beside Kaplan-Meier's estimate, with the numbers at risk."""

from typing import Any

lazy from matplotlib import ticker
lazy from matplotlib.axes import Axes

from semireg.evaluation.survival_curves import SurvivalCurves
from semireg.plots import canvas

_TABLE_TOP, _TABLE_LINE = -44, -13  # points below the axes


def draw(curves: SurvivalCurves, ax: Axes | None) -> Axes:
    (start, end), names, cause = curves.span, curves.groups.names, curves.cause
    ticks = [float(t) for t in ticker.MaxNLocator(6).tick_values(start, end) if start <= t <= end]
    table, at_risk = curves.table(), curves.table(ticks)["at_risk"]
    ax = canvas.axes(ax, 6.0, 4.2 + 0.18 * len(names))
    _table_line(ax, 0, "At risk", [], [], "black")
    for line, name in enumerate(names, 1):
        own = table.loc[name]
        colour = canvas.series(ax, own.index, own["predicted"], name, linestyle="--").get_color()
        ax.step(own.index, own["observed"], where="post", color=colour, linewidth=1.2)
        _table_line(ax, line, name, ticks, at_risk[name].tolist(), colour)
    ax.set(xlim=(start, end), xticks=ticks, ylim=(0, 1.02 if cause is None else None), xlabel="Time")
    ax.set_ylabel(
        "Share free of events" if cause is None else canvas.text(f"Risk of {curves.family.causes[cause]}")
    )
    estimator = "Kaplan-Meier" if cause is None else "Aalen-Johansen"
    title = f"{canvas.outcome(curves.state.model.modelled)}\nSteps: {estimator}. Dashes: the model."
    ax.set_title(title, loc="left", fontsize="small")
    canvas.legend(ax)
    return ax


def _table_line(
    ax: Axes, line: int, name: str, ticks: list[float], counts: list[float], colour: object
) -> None:
    style: dict[str, Any] = {
        "textcoords": "offset points",
        "va": "top",
        "fontsize": "small",
        "color": colour,
        "annotation_clip": False,
    }
    depth = _TABLE_TOP + line * _TABLE_LINE
    ax.annotate(canvas.text(name), (0, 0), (-20, depth), xycoords="axes fraction", ha="right", **style)
    for tick, count in zip(ticks, counts, strict=True):
        ax.annotate(
            f"{count:,.0f}", (tick, 0), (0, depth), xycoords=ax.get_xaxis_transform(), ha="center", **style
        )
