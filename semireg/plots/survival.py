"""Predicted survival beside Kaplan-Meier's estimate, with the numbers at risk."""

from dataclasses import replace
from typing import Any

import numpy as np
lazy from matplotlib import ticker
lazy from matplotlib.axes import Axes

from semireg.data.schema import read_columns
from semireg.data.source import Data, Source
from semireg.data.table import Levels
from semireg.errors import SemiregError, check_choice
from semireg.evaluation import reading
from semireg.evaluation.held_out import relative_hazards
from semireg.families.risk_sets import RiskSets
from semireg.families.survival import TimeToEvent
from semireg.plots import canvas
from semireg.results.prediction import Request, needs_rows, summarise
from semireg.util.arrays import Array

_TIMES, _REPRESENTATIVES = 40, 100  # at which, and from how many of its rows, a group's curve is predicted
_THIRDS = ("Low risk", "Middle risk", "High risk")
_TABLE_TOP, _TABLE_LINE = -44, -13  # points below the axes


def draw(fit: reading.Fitted, data: Data | None, by: str | None, cause: str | None, ax: Axes | None) -> Axes:
    state, family = fit._state, fit._state.model.family
    if not isinstance(family, TimeToEvent):
        raise SemiregError(f"plot_survival() needs a Surv() outcome, not family={family.name!r}.")
    if cause is not None:
        check_choice("cause", cause := str(cause), family.causes)
    if data is None:
        if by is not None:
            raise SemiregError(f"by={by!r} needs the data that hold that column.")
        training = needs_rows(fit._training)
        design, response, used = training.design, training.response, np.empty(0, bool)
    else:
        (table,), (response,), used, *_ = reading.complete([state], data, False)
        design = state.model.design(table, state.posterior)
    number = 0 if cause is None else family.causes.index(cause)
    hazards = relative_hazards(state, design)
    score = hazards.mean(1) if cause is None else hazards[:, number]
    groups = _thirds(score) if by is None or data is None else _levels(data, by, used)

    times = np.linspace(
        family.baseline.grid.edges[0], min(family.baseline.grid.end, response.arrays["exit"].max()), _TIMES
    )
    curves = replace(state, model=state.model.at(times, "survival" if cause is None else "risk"))
    ax = canvas.axes(ax, 6.0, 4.2 + 0.18 * len(groups.names))
    ticks = [t for t in ticker.MaxNLocator(6).tick_values(times[0], times[-1]) if times[0] <= t <= times[-1]]
    _table_line(ax, 0, "At risk", [], [], "black")
    for code, name in enumerate(groups.names):
        rows = np.flatnonzero(groups.codes == code)
        own, ordered = response[rows], rows[np.argsort(score[rows])]
        mass = response.weights[ordered].cumsum()
        few = ordered[
            np.searchsorted(mass, (np.arange(_REPRESENTATIVES) + 0.5) / _REPRESENTATIVES * mass[-1])
        ]
        predicted = summarise(curves, design[few], None, Request([])).mean((0, 1)).reshape(-1, _TIMES)[number]
        colour = canvas.series(ax, times, predicted, name, linestyle="--").get_color()

        sets = RiskSets.of(own, stratified=False)
        risks = sets.incidence(own.value, own.weights, len(family.causes))
        observed = 1 - np.append(0, risks.sum(0)) if cause is None else np.append(0, risks[number])
        ax.step(np.append(times[0], sets.times), observed, where="post", color=colour, linewidth=1.2)
        counts = np.ones(len(own)) if state.model.weighting and state.model.weighting.sampled else own.weights
        entry = own.arrays.get("entry", np.zeros(len(own)))
        at_risk = [counts @ (((entry < t) | (entry == 0)) & (own.arrays["exit"] >= t)) for t in ticks]
        _table_line(ax, code + 1, name, ticks, at_risk, colour)
    estimator = "Kaplan-Meier" if cause is None else "Aalen-Johansen"
    ax.set(xlim=(times[0], times[-1]), xticks=ticks, ylim=(0, 1.02 if cause is None else None), xlabel="Time")
    ax.set_ylabel("Share free of events" if cause is None else canvas.text(f"Risk of {cause}"))
    ax.set_title(
        f"{canvas.outcome(state.model.modelled)}\nSteps: {estimator}. Dashes: the model.",
        loc="left",
        fontsize="small",
    )
    canvas.legend(ax)
    return ax


def _thirds(score: Array) -> Levels:
    groups = Levels(np.searchsorted(np.quantile(score, [1 / 3, 2 / 3]), score), _THIRDS).in_use()
    return groups if len(groups.names) > 1 else replace(groups, names=("All",))


def _levels(data: Data, by: str, used: Array) -> Levels:
    levels = read_columns(Source(data), {by: "level"}).columns[by]
    assert isinstance(levels, Levels)
    levels = levels[used].in_use()
    if len(levels.names) > len(canvas.COLOURS):
        raise SemiregError(
            f"by={by!r} has {len(levels.names)} values, and the plot has room for {len(canvas.COLOURS)}."
        )
    return replace(levels, names=tuple(f"{by} = {name}" for name in levels.names))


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
