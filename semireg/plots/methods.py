"""The ``plot_*`` methods of a ``Fit``."""

from collections.abc import Hashable, Mapping, Sequence

import pandas as pd
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from semireg.data.source import Data
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results.comparisons import Per
from semireg.results.sensitivity import Coefficient
from semireg.util.arrays import Array
lazy from semireg.evaluation import curves, reading
lazy from semireg.evaluation.curves import CalibrationKind
lazy from semireg.evaluation.held_out import HeldOut
lazy from semireg.evaluation.reading import Groups
lazy from semireg.evaluation.survival_curves import SurvivalCurves
lazy from semireg.plots import (
    forest,
    networks,
    parameters,
    performance,
    sensitivity,
    surfaces,
    survival,
    terms,
)
lazy from semireg.plots.canvas import AxesArray, Panels
lazy from semireg.results.effect_rows import Labels


class Plots:
    """Each plot draws on ``ax``, or on a new figure, and returns its Axes: an array, if it has panels.

    To overlay fits, pass what the first returned as the next one's ``ax``, and give each a ``label``.
    """

    _state: FitState
    _training: TrainingRows | None

    def plot_forest(
        self, per: Per = None, alpha: float = 0.05, ax: Axes | None = None, *, labels: Labels = None
    ) -> Axes:
        """What ``table()`` gives, with each interval drawn. ``per`` and ``labels`` are as there."""
        return forest.draw(self._state, self._training, per, alpha, labels, ax)

    def plot_posterior(
        self, names: str | Sequence[str] | None = None, label: str | None = None, ax: Panels | None = None
    ) -> Axes | AxesArray:
        """The density of each named column of ``draws()``, by default all. One name gives one Axes."""
        return parameters.posterior(self._state, names, label, ax)

    def plot_relevance(self, ax: Axes | None = None) -> Axes:
        """After ``evidence_ard``: each input's relevance."""
        return parameters.relevance(self._state, ax)

    def plot_curve(
        self,
        column: str,
        reference: float | None = None,
        at: Mapping[str, object] | None = None,
        alpha: float = 0.05,
        ratio: bool = True,
        label: str | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """What ``curve()`` gives, with its band. ``ratio=False`` shows the link scale."""
        return terms.curve(self._state, column, reference, at, ratio, alpha, label, ax)

    def plot_surface(
        self,
        x: str | None = None,
        z: str | None = None,
        at: Mapping[str, object] | None = None,
        alpha: float = 0.05,
        ratio: bool = True,
        ax: Axes | None = None,
        *,
        part: Hashable | None = None,
    ) -> Axes:
        """The joint effect of two numeric predictors, by default the first ``te()``'s, against their means.

        It is hatched where the interval holds no effect, and the dots are training rows. ``at`` and ``ratio``
        are as in ``plot_curve``. ``part`` names a class or a cause, by default the first.
        """
        rows = self._training.table if self._training else None
        return surfaces.draw(self._state, rows, x, z, at, ratio, alpha, part, ax)

    def surface_table(
        self,
        x: str | None = None,
        z: str | None = None,
        at: Mapping[str, object] | None = None,
        alpha: float = 0.05,
        *,
        part: Hashable | None = None,
    ) -> pd.DataFrame:
        """For ``plot_surface``: the ratio or difference, with ``lower`` and ``upper``, by ``x`` and ``z``."""
        return surfaces.table(self._state, x, z, at, alpha, part)

    def plot_effects(self, alpha: float = 0.05, ax: Panels | None = None) -> AxesArray:
        """Each numeric predictor's partial effect on the link scale, and then each ``te()``'s surface.

        Effects are measured from the training mean.
        """
        rows = self._training.table if self._training else None
        return terms.partial_effects(self._state, rows, alpha, ax)

    def plot_contributions(self, data: Data, alpha: float = 0.05, ax: Panels | None = None) -> AxesArray:
        """For a few rows: what each term adds on the link scale, and the whole, with intervals."""
        return terms.contributions(self._state, data, alpha, ax)

    def plot_uncertainty(self, data: Data | Mapping[str, Data], ax: Panels | None = None) -> AxesArray:
        """Each term's interquartile range on the link scale, a dot a row. ``data`` may be named frames."""
        return terms.uncertainty(self._state, data, ax)

    def plot_novelty(self, data: Data | Mapping[str, Data], ax: Axes | None = None) -> Axes:
        """The scores of ``novelty()``, a dot a row. ``data`` may be a dict of named frames."""
        return terms.novelty_scores(self._state, data, ax)

    def plot_roc(
        self,
        data: Data | None = None,
        label: str | None = None,
        ax: Axes | None = None,
        *,
        groups: Groups = None,
        alpha: float = 0.05,
        horizon: float | None = None,
    ) -> Axes:
        """The ROC curve, with the AUC and its interval.

        Here and in the other plots and tables of performance, ``data``, ``groups`` and ``horizon`` are those
        of ``evaluate``.
        """
        return performance.roc(*self._scored(data, groups, horizon), label, alpha, ax)

    def plot_calibration(
        self,
        data: Data | None = None,
        groups: Groups = None,
        alpha: float = 0.05,
        label: str | None = None,
        ax: Axes | None = None,
        *,
        bins: int = 10,
        horizon: float | None = None,
    ) -> Axes:
        """Observed against predicted: a point for each of ``bins`` equal groups, and a smooth curve.

        A histogram shows the spread of the predictions, and the legend the calibration slope and intercept.
        """
        return performance.calibration(*self._scored(data, groups, horizon), label, alpha, bins, ax)

    def plot_decision(
        self,
        data: Data | None = None,
        thresholds: ArrayLike | None = None,
        label: str | None = None,
        ax: Axes | None = None,
        *,
        groups: Groups = None,
        alpha: float = 0.05,
        horizon: float | None = None,
    ) -> Axes:
        """Net benefit at each of the risks ``thresholds``, with its band, beside treating all and none."""
        return performance.decision(*self._scored(data, groups, horizon), thresholds, label, alpha, ax)

    def roc_table(self, data: Data | None = None, *, horizon: float | None = None) -> pd.DataFrame:
        """The points of ``plot_roc``: ``threshold``, ``sensitivity`` and ``specificity``."""
        return curves.roc(self._scored(data, False, horizon)[0])

    def calibration_table(
        self,
        data: Data | None = None,
        groups: Groups = None,
        *,
        kind: CalibrationKind = "groups",
        bins: int = 10,
        alpha: float = 0.05,
        horizon: float | None = None,
    ) -> pd.DataFrame:
        """The points of ``plot_calibration``: ``predicted``, ``observed``, ``lower``, ``upper`` and ``rows``.

        ``kind="curve"`` gives its smooth curve instead.
        """
        return curves.calibration(*self._scored(data, groups, horizon), alpha, kind, bins)

    def decision_table(
        self,
        data: Data | None = None,
        thresholds: ArrayLike | None = None,
        *,
        groups: Groups = None,
        alpha: float = 0.05,
        horizon: float | None = None,
    ) -> pd.DataFrame:
        """For ``plot_decision``: ``threshold``, ``net_benefit``, ``lower``, ``upper`` and ``treat_all``."""
        return curves.decision(*self._scored(data, groups, horizon), thresholds, alpha)

    def _scored(
        self, data: Data | None, groups: Groups, horizon: float | None
    ) -> tuple[HeldOut, Array | None]:
        scored = reading.read([self], data, groups, horizon=horizon)
        return scored.rows[0], scored.groups

    def plot_survival(
        self,
        data: Data | None = None,
        by: str | None = None,
        cause: str | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Mean predicted survival beside Kaplan-Meier's estimate, with the numbers at risk.

        The curves are for thirds of the predicted risk, or for the levels of the column ``by``. With
        ``cause`` they show its cumulative incidence, beside Aalen-Johansen's.
        """
        return survival.draw(SurvivalCurves.of(self, data, by, cause), ax)

    def survival_table(
        self,
        data: Data | None = None,
        by: str | None = None,
        cause: str | None = None,
        *,
        times: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """For ``plot_survival``: ``predicted``, ``observed`` and ``at_risk``, by group and time.

        Without ``times`` it has every point that is drawn.
        """
        return SurvivalCurves.of(self, data, by, cause).table(times)

    def plot_sensitivity(
        self, name: Coefficient, per: Per | float = None, alpha: float = 0.05, ax: Axes | None = None
    ) -> Axes:
        """What ``sensitivity()`` gives, with the share that the fit allows for and the tipping point."""
        return sensitivity.draw(self._state, name, per, alpha, ax)

    def plot_history(self, column: str | None = None, ax: Axes | None = None) -> Axes:
        """Each network's loss by epoch. ``column`` chooses among several ``cnn()`` terms."""
        return networks.history(self.history_table(column), ax)

    def history_table(self, column: str | None = None) -> pd.DataFrame:
        """For ``plot_history``: the ``training`` and ``validation`` loss, by network and epoch."""
        return networks.losses(self._state, column)

    def plot_saliency(
        self, data: Data, column: str | None = None, ax: Panels | None = None, *, part: Hashable | None = None
    ) -> AxesArray:
        """Each image beside a map of how strongly each pixel moves its term. The Axes are (images, 2).

        Of a volume, it shows the axial slice that holds the strongest voxel. ``part`` names a class or
        a cause, by default the first.
        """
        return networks.saliency(self._state, data, column, part, ax)
