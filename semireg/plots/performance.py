"""ROC, calibration and decision curves."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from matplotlib import ticker, transforms
lazy from matplotlib.axes import Axes

from semireg.evaluation import curves
from semireg.evaluation.held_out import HeldOut
from semireg.evaluation.smooth_calibration import NoCurve
from semireg.families.survival import TimeToEvent
from semireg.plots import canvas
from semireg.util.arrays import Array

_WIDTH, _SQUARE_HEIGHT = 4.8, 4.65  # inches, without the legend
_LEGEND_LINE, _LEGEND_CHARACTERS = 0.17, 58  # a line's height in inches, and its length
_BELOW_AXIS = 0.55  # inches from the axes down to the legend
_OWN_FIGURE = "semireg-performance"
_MARGIN = 0.03  # of an axis' span, so that a mark at its end is whole
_STRIP = 0.16  # the share of a calibration plot's height that shows the spread of the predictions
_SPREAD_BINS = 50
# Risks go on a square-root scale if this share of them lie in that first part of the axis.
_MOST_RISKS, _CORNER = 0.8, 0.2
_ROOT_TICKS = (0, 0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1)
_TICK_GAP = 0.085  # the least distance between two of them, as a share of the axis
_SCORE_NAMES = {
    "auc": "AUC",
    "calibration_slope": "Slope",
    "calibration_intercept": "Intercept",
    "observed_expected": "Observed/expected",
}


def roc(rows: HeldOut, groups: Array | None, label: str | None, alpha: float, ax: Axes | None) -> Axes:
    table, scores = curves.roc(rows), curves.quoted_scores(rows, groups, alpha, "auc")
    ax = _axes(ax, _SQUARE_HEIGHT)
    if ax.get_gid() != _OWN_FIGURE:  # ours is square already, and a fixed shape would push its legend out
        ax.set_box_aspect(1)
    if not canvas.drawn(ax):
        ax.plot([0, 1], [0, 1], **canvas.GUIDE)
    canvas.series(ax, 1 - table["specificity"], table["sensitivity"], _entry(label, scores, alpha, 3))
    span = (-_MARGIN / 2, 1 + _MARGIN / 2)
    ax.set(
        xlabel="1 \N{MINUS SIGN} specificity", ylabel=f"Sensitivity{_by_horizon(rows)}", xlim=span, ylim=span
    )
    _legend(ax)
    return ax


def calibration(
    rows: HeldOut, groups: Array | None, label: str | None, alpha: float, bins: int, ax: Axes | None
) -> Axes:
    points = curves.calibration(rows, groups, alpha, "groups", bins)
    try:
        curve = curves.calibration(rows, groups, alpha, "curve", bins)
    except NoCurve:  # the grouped points still say what there is to say
        curve = points[:0]
    level = "calibration_intercept" if rows.family.calibration_link else "observed_expected"
    scores = curves.quoted_scores(rows, groups, alpha, "calibration_slope", level)
    single = curves.single_rows(rows, None, "a calibration curve")[0]
    mean, is_risk = single.expected, single.family.predicts_risk

    ax = _axes(ax, _SQUARE_HEIGHT)
    number, shown = canvas.drawn(ax), ["predicted", "observed", "lower", "upper"]
    drawn = np.concatenate([mean, points[shown].to_numpy().ravel(), curve[shown].to_numpy().ravel()])
    low, high = 0.0 if is_risk else np.nanmin(drawn), np.nanmax(drawn)
    if number:  # the first line is the diagonal, which spans what was drawn before
        ends = np.asarray(ax.lines[0].get_xdata())
        low, high = min(low, ends[0]), max(high, ends[-1])
        ax.lines[0].set_data([low, high], [low, high])
    else:
        ax.plot([low, high], [low, high], **canvas.GUIDE)
        if is_risk and np.quantile(mean, _MOST_RISKS) < _CORNER * high:
            ax.set_xscale("function", functions=(_signed_root, _signed_square))
            ax.set_yscale("function", functions=(_signed_root, _signed_square))
    band = curve["lower"], curve["upper"]
    line = canvas.series(ax, curve["predicted"], curve["observed"], _entry(label, scores, alpha, 2), band)
    ax.errorbar(
        points["predicted"],
        points["observed"],
        [points["observed"] - points["lower"], points["upper"] - points["observed"]],
        fmt=canvas.MARKERS[number % len(canvas.MARKERS)],
        color=line.get_color(),
        markersize=4,
        elinewidth=0.8,
    )
    _calibration_axes(ax, low, high, is_risk, _by_horizon(rows), alpha)
    _spread(ax, single, line.get_color(), is_first=not number)
    _legend(ax)
    return ax


def _calibration_axes(ax: Axes, low: float, high: float, is_risk: bool, when: str, alpha: float) -> None:
    """Both run from ``low`` to ``high``, with room below for the spread of the predictions."""
    scale = ax.xaxis.get_transform()
    start, end = scale.transform([low, high])
    start, end = start - _MARGIN * (end - start), end + _MARGIN * (end - start)
    left, right, bottom = scale.inverted().transform([start, end, end - (end - start) / (1 - _STRIP)])
    names = ("Predicted risk", "Observed proportion") if is_risk else ("Predicted mean", "Observed mean")
    if scale.is_affine:
        steps = ticker.MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)
        ticks, suffix = [tick for tick in steps if left <= tick <= right], ""
    else:
        ticks, suffix = [0.0], ", on a square-root scale"
        for tick in _ROOT_TICKS:
            if tick <= right and np.sqrt(tick) - np.sqrt(ticks[-1]) > _TICK_GAP * (end - start):
                ticks.append(tick)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    ax.set(xticks=ticks, yticks=ticks, xlim=(left, right), ylim=(bottom, right))
    ax.set(xlabel=names[0] + when + suffix, ylabel=f"{names[1]} ({canvas.level(alpha)} interval)")


def _spread(ax: Axes, rows: HeldOut, colour: Any, is_first: bool) -> None:
    """A histogram of the predictions. Those of events point up and the others down, each to its own scale."""
    scale, mean = ax.xaxis.get_transform(), rows.expected
    ends = scale.transform(ax.get_xlim())
    start, end = scale.transform([mean.min(), mean.max()])
    width = (ends[1] - ends[0]) / _SPREAD_BINS
    edges = scale.inverted().transform(np.arange(start - width / 2, end + width, width))
    sides = {"Events": (rows.y == 1, 1), "Non-events": (rows.y == 0, -1)}
    base, reach = _STRIP / 2, 0.45 * _STRIP
    if not rows.family.predicts_risk:
        sides, base, reach = {"Rows": (np.ones(len(mean), bool), 1)}, 0.0, 0.9 * _STRIP
    for name, (own, sign) in sides.items():
        counts = np.histogram(mean[own], edges, weights=rows.response.weights[own])[0]
        heights = base + sign * reach * counts / (counts.max() or 1.0)
        style = {"color": colour, "alpha": 0.45, "linewidth": 0, "transform": ax.get_xaxis_transform()}
        ax.stairs(heights, edges, baseline=base, fill=True, **style)
        if is_first:
            place = base + sign * reach / 2
            ax.text(1.01, place, name, transform=ax.transAxes, va="center", fontsize="x-small", color="0.3")
    if is_first and base:
        ax.plot([0, 1], [base, base], transform=ax.transAxes, **canvas.GUIDE)


def _signed_root(x: Array) -> Array:
    return np.sign(x) * np.sqrt(np.abs(x))


def _signed_square(x: Array) -> Array:
    return x * np.abs(x)


def decision(
    rows: HeldOut,
    groups: Array | None,
    thresholds: ArrayLike | None,
    label: str | None,
    alpha: float,
    ax: Axes | None,
) -> Axes:
    table = curves.decision(rows, groups, thresholds, alpha)
    cuts = table["threshold"].to_numpy()
    prevalence = table["treat_all"].iloc[0] * (1 - cuts[0]) + cuts[0]  # from the net benefit of treating all
    ax = _axes(ax, 3.6)
    span = np.array([cuts[0], cuts[-1]])
    # Treating all falls without limit, and is the only line that may leave the axes.
    low, high = np.fmin(table["lower"].min(), -0.1 * prevalence), np.fmax(table["upper"].max(), prevalence)
    heights = np.array([low, high]) + _MARGIN * (high - low) * np.array([-1, 1])
    if canvas.drawn(ax):
        span, heights = np.append(span, ax.get_xlim()), np.append(heights, ax.get_ylim())
    else:
        every = np.linspace(0, 0.99, 1000)
        ax.plot(every, prevalence - (1 - prevalence) * every / (1 - every), label="Treat all", **canvas.GUIDE)
        ax.axhline(0, label="Treat none", **canvas.GUIDE).set(color="black", linestyle=":")
    canvas.series(
        ax, cuts, table["net_benefit"], _wrapped(label or "Model"), (table["lower"], table["upper"])
    )
    ax.set(xlabel=f"Threshold risk{_by_horizon(rows)}", ylabel=f"Net benefit ({canvas.level(alpha)} band)")
    ax.set(
        xlim=ax.xaxis.get_major_locator().nonsingular(span.min(), span.max()),
        ylim=(heights.min(), heights.max()),
    )
    _legend(ax)
    return ax


def _by_horizon(rows: HeldOut) -> str:
    times = rows.family.times if isinstance(rows.family, TimeToEvent) else None
    return f" by time {times[0]:g}" if times else ""


def _axes(ax: Axes | None, height: float) -> Axes:
    """Our own axes are marked, since only in our own figure can the legend be given room."""
    if ax is not None:
        return canvas.axes(ax)
    ax = canvas.axes(None, _WIDTH, height)
    ax.set_gid(_OWN_FIGURE)
    return ax


def _legend(ax: Axes) -> None:
    """Below our own figure, which grows by its height. In the caller's axes, where it hides least."""
    if ax.get_gid() != _OWN_FIGURE:
        canvas.legend(ax)
        return
    figure, labels = ax.get_figure(root=True), ax.get_legend_handles_labels()[1]
    assert figure is not None
    lines = labels[-1].count("\n") + 1 if ax.get_legend() else sum(text.count("\n") + 1 for text in labels)
    figure.set_figheight(figure.get_figheight() + _LEGEND_LINE * (lines + 0.5))
    below = ax.transAxes + transforms.ScaledTranslation(0, -_BELOW_AXIS, figure.dpi_scale_trans)
    canvas.legend(ax, "upper left", bbox_to_anchor=(0, 0), bbox_transform=below, borderaxespad=0, borderpad=0)


def _wrapped(label: object) -> str:
    return textwrap.fill(str(label), _LEGEND_CHARACTERS)


def _entry(label: str | None, scores: pd.DataFrame, alpha: float, digits: int) -> str:
    """A legend's entry: the label, then a line for each score with its interval."""
    lines = [] if label is None else [_wrapped(label)]
    for name, row in scores.iterrows():
        estimate, lower, upper = (f"{value:z.{digits}f}".replace("-", "\N{MINUS SIGN}") for value in row)
        interval = f" ({canvas.level(alpha)} CI {lower} to {upper})" if row.notna().all() else ""
        lines.append(
            f"{_SCORE_NAMES[str(name)]} {estimate if pd.notna(row.iloc[0]) else 'undefined'}{interval}"
        )
    return "\n".join(lines)
