"""ROC, calibration and decision curves."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from semireg.errors import SemiregError
from semireg.evaluation.censored import at_horizon
from semireg.evaluation.held_out import HeldOut, needs_binary, observations
from semireg.evaluation.metrics import concordance
from semireg.evaluation.ranks import tied_ranks
from semireg.evaluation.smooth_calibration import calibration_curve
from semireg.plots import canvas
from semireg.util.arrays import Array


def _binary(rows: HeldOut, what: str) -> HeldOut:
    rows = observations(*at_horizon(rows, None, what))[0]
    needs_binary(rows.family, what)
    if np.ptp(rows.y) == 0:
        raise SemiregError(f"{what} needs rows with and without the event, and these have only one kind.")
    return rows


def roc(rows: HeldOut, label: str | None, ax: Axes | None) -> Axes:
    rows = _binary(rows, "a ROC curve")
    ranks, weights = tied_ranks(rows.mean[:, 0]), rows.response.weights
    false, true = (
        np.append(0, np.bincount(ranks, w)[::-1].cumsum()) / w.sum()
        for w in (weights * (1 - rows.y), weights * rows.y)
    )
    with np.errstate(all="ignore"):
        auc = f"AUC {concordance(rows.y, rows.mean[:, 0]).weighted(weights).estimate:.3f}"
    ax = canvas.axes(ax, 4.4, 4.2)
    if not canvas.drawn(ax):
        ax.plot([0, 1], [0, 1], **canvas.GUIDE)
    canvas.series(ax, false, true, f"{label} ({auc})" if label else auc, clip_on=False)
    ax.set(xlabel="1 \N{MINUS SIGN} specificity", ylabel="Sensitivity", xlim=(0, 1), ylim=(0, 1), aspect=1)
    canvas.legend(ax, "lower right")
    return ax


def calibration(
    rows: HeldOut, groups: Array | None, label: str | None, alpha: float, ax: Axes | None
) -> Axes:
    rows, groups = observations(*at_horizon(rows, groups, "a calibration curve"))
    mean, binary = rows.expected, rows.family.predicts_risk
    x, observed, lower, upper = calibration_curve(rows, groups, alpha)
    ax = canvas.axes(ax, 4.4, 4.2)
    number = canvas.drawn(ax)
    # The band is left out of the limits: where rows are few it would squeeze the curve into a corner.
    low, high = min(x[0], observed.min()), max(x[-1], min(observed.max(), x[-1] + np.ptp(x)))
    low, high = low - 0.05 * (high - low), high + 0.08 * (high - low)
    if number:
        low, high = min(low, ax.get_xlim()[0]), max(high, ax.get_xlim()[1])
    else:
        ax.axline((x[0], x[0]), slope=1, **canvas.GUIDE)
    line = canvas.series(ax, x, observed, label, (lower, upper))
    ticks = np.quantile(mean, (np.arange(100) + 0.5) / 100)
    rug: dict[str, Any] = {
        "marker": "|",
        "linestyle": "",
        "alpha": 0.5,
        "markersize": 6,
        "color": line.get_color(),
    }
    ax.plot(ticks, np.full(100, 0.98 - 0.035 * number), transform=ax.get_xaxis_transform(), **rug)
    span = (0, min(high, 1)) if binary else (low, high)
    names = ("Predicted risk", "Observed proportion") if binary else ("Predicted mean", "Observed mean")
    ax.set(xlabel=names[0], ylabel=f"{names[1]} ({canvas.level(alpha)} band)", xlim=span, ylim=span, aspect=1)
    canvas.legend(ax, "lower right")
    return ax


def decision(rows: HeldOut, thresholds: ArrayLike | None, label: str | None, ax: Axes | None) -> Axes:
    rows = _binary(rows, "a decision curve")
    risk, prevalence = rows.mean[:, 0], rows.response.average(rows.y)
    if thresholds is None:
        thresholds = np.linspace(0, min(max(np.quantile(risk, 0.99), 3 * prevalence), 0.9), 101)
    cuts = np.ravel(thresholds)
    if cuts.dtype.kind not in "if" or len(cuts) < 2 or not ((cuts >= 0) & (cuts < 1)).all():
        raise SemiregError("thresholds must be several risks from 0 to below 1, such as np.linspace(0, 0.2).")
    cuts = np.sort(cuts)
    passed, shares = np.searchsorted(cuts, risk, "right"), rows.response.weights / rows.response.count
    true, false = (
        np.bincount(passed, shares * (rows.y == k), len(cuts) + 1)[::-1].cumsum()[::-1][1:] for k in (1, 0)
    )

    ax = canvas.axes(ax)
    if not canvas.drawn(ax):
        every = np.linspace(0, 0.99, 1000)
        everyone = prevalence - (1 - prevalence) * every / (1 - every)
        ax.plot(every, everyone, label="Treat all", **canvas.GUIDE)
        ax.axhline(0, label="Treat none", **canvas.GUIDE).set(color="black", linestyle=":")
        ax.set(xlim=(cuts[0], cuts[-1]), ylim=(-0.15 * prevalence, 1.05 * prevalence))
    canvas.series(ax, cuts, true - false * cuts / (1 - cuts), label or "Model")
    span = min(cuts[0], ax.get_xlim()[0]), max(cuts[-1], ax.get_xlim()[1])
    ax.set(xlabel="Threshold risk", ylabel="Net benefit", xlim=span)
    canvas.legend(ax, "upper right")
    return ax
