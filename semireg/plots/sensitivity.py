"""The plot of ``sensitivity()``."""

lazy from matplotlib.axes import Axes

from semireg.model.state import FitState
from semireg.plots import canvas
from semireg.results.by_part import flat
from semireg.results.comparisons import Per
from semireg.results.sensitivity import Coefficient, sensitivity


def draw(state: FitState, name: Coefficient, per: Per | float, alpha: float, ax: Axes | None) -> Axes:
    table, ratio = sensitivity(state, name, per, alpha), state.model.family.ratio
    ax = canvas.axes(ax)
    canvas.series(ax, table.index, table.iloc[:, 0], band=(table["lower"], table["upper"]))
    ax.axhline(1.0 if ratio else 0.0, **canvas.GUIDE)
    marks = {"Allowed for": table.attrs["allowed"], "Tipping point": table.attrs["tipping_point"]}
    for turn, (label, unread) in enumerate(marks.items(), 1):
        if 0 < unread <= table.index[-1]:
            colour, dashes = canvas.COLOURS[turn], canvas.LINES[turn]
            ax.axvline(unread, label=f"{label}: {unread:.2f}", color=colour, linestyle=dashes)
    if ratio:
        canvas.log_scale(ax, "y")
    what = table.columns[0].replace("_", " ").capitalize()
    ax.set_xlabel("Confounding missed, as a multiple of that removed")
    ax.set_ylabel(canvas.text(f"{what} for {flat(name)} ({canvas.level(alpha)} interval)"))
    title = f"{canvas.outcome(state.model.modelled)}\n{canvas.text(table.attrs['notes'][0])}"
    ax.set_title(title, loc="left", fontsize="small")
    canvas.legend(ax)
    return ax
