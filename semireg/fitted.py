"""``Fit``: the handle on a fitted model."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Literal

import pandas as pd
from numpy.typing import ArrayLike
lazy from xarray import DataTree

from semireg.data.source import Data
from semireg.errors import SemiregError, check_flag
from semireg.families.survival import TimeToEvent
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.plots.methods import Plots
from semireg.results import coefficients
from semireg.results.comparisons import Per
from semireg.results.document import Summary
from semireg.results.ratios import ratios
from semireg.results.report import Report
from semireg.results.sensitivity import Coefficient, sensitivity
from semireg.results.summary import summary
from semireg.terms.disclosure import refusal
lazy from semireg import storage
lazy from semireg.evaluation import confusion, cut_offs, reading, recalibration
lazy from semireg.evaluation.evaluate import evaluate
lazy from semireg.evaluation.prevalence import Prevalence
lazy from semireg.evaluation.reading import Groups
lazy from semireg.results import (
    checks,
    contrasts,
    effects,
    export,
    joint_tests,
    marginal,
    prediction,
)
lazy from semireg.results.effect_rows import Labels
lazy from semireg.results.image_shares import image_shares
lazy from semireg.results.paper_table import PaperTable, paper_table
lazy from semireg.results.settings import Setting


class Fit(Plots):
    """A fitted model, from ``semireg.fit`` or ``semireg.load``."""

    def __init__(self, state: FitState, training: TrainingRows | None = None) -> None:
        self._state, self._training = state, training

    def __repr__(self) -> str:
        return f"<semireg.Fit {self.formula!r}: {self.family}, {self.method}, {self.nobs:,} rows>"

    @property
    def formula(self) -> str:
        """The formula as it was typed."""
        return self._state.model.formula

    @property
    def family(self) -> str:
        """The family's name, such as ``bernoulli``."""
        family = self._state.model.family
        return family.variant_of or family.name

    @property
    def method(self) -> str:
        """The method's name, such as ``tmvi``."""
        return self._state.details.method

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return self._state.details.nobs

    @property
    def converged(self) -> bool:
        """Whether the method met its test of convergence."""
        return self._state.details.converged

    @property
    def diagnostics(self) -> dict[str, float]:
        """The method's own figures, such as ``khat``, ``rhat``, ``ess`` or ``log_evidence``."""
        return dict(self._state.details.diagnostics)

    @property
    def cut_off(self) -> float | None:
        """The cut-off that was saved with the model, if any. ``evaluate`` uses it by default."""
        return self._state.cut_off

    @property
    def params(self) -> pd.Series:
        """The linear coefficients in the user's units. Posterior means, or estimates under ``mle``.

        With several linear predictors, the index is the part and the coefficient, as in ``params["mel"]``.
        """
        return coefficients.estimates(self._state, [])["mean"].rename(None)

    @property
    def bse(self) -> pd.Series:
        """Their posterior SDs, or standard errors under ``mle``. NaN for a pruned input."""
        return coefficients.estimates(self._state, [])["sd"].rename(None)

    @property
    def scales(self) -> pd.Series:
        """The other parameters, which are ``sigma``, ``dispersion``, ``sd(group)`` and ordinal cutpoints."""
        return coefficients.scales(self._state)

    @cached_property
    def fittedvalues(self) -> pd.Series | pd.DataFrame:
        """``predict()`` on the rows used. A ``cnn()``'s come from nets that did not train on the row.

        For survival, they are the log hazard ratios.
        """
        return self.predict(which="linear" if isinstance(self._state.model.family, TimeToEvent) else "mean")

    @property
    def llf(self) -> float:
        """The maximised log-likelihood, under ``mle``."""
        return self._likelihood_figure("llf")

    @property
    def aic(self) -> float:
        """Under ``mle``. Penalised terms count by their effective degrees of freedom."""
        return self._likelihood_figure("aic")

    @property
    def bic(self) -> float:
        """Under ``mle``."""
        return self._likelihood_figure("bic")

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided Wald p-values, under ``mle``."""
        self._likelihood_figure("llf")
        return coefficients.p_values(self._state)

    def _likelihood_figure(self, name: str) -> float:
        if not self._state.posterior.is_frequentist:
            raise _OnlyForMLE(
                f"llf, aic, bic and pvalues need method='mle', not {self.method!r}. See conf_int()."
            )
        return self.diagnostics[name]

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Equal-tailed intervals of the coefficients, in columns 0 and 1."""
        return (
            coefficients.estimates(self._state, coefficients.limits(alpha))
            .iloc[:, 2:]
            .set_axis([0, 1], axis=1)
        )

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the coefficients."""
        return coefficients.covariance(self._state)

    def draws(self) -> pd.DataFrame:
        """Posterior draws of the coefficients and of ``scales``, one row each."""
        return coefficients.all_draws(self._state)

    def summary(self, alpha: float = 0.05) -> Summary:
        """The model, coefficients and diagnostics, with ``as_text()``, ``as_html()`` and ``as_latex()``."""
        return summary(self._state, alpha)

    def odds_ratios(
        self, alpha: float = 0.05, per: Per = None, kind: Literal["eti", "hdi"] = "eti"
    ) -> Report:
        """Columns ``odds_ratio`` (the median), ``lower`` and ``upper``; also ``pruned`` if ARD pruned any.

        The table is shown with the modelled event and each row's unit; ``labelled()`` has them for export.
        A coefficient that is no odds ratio, as that of ``age`` beside ``I(age**2)``, has NaN.

        Args:
            alpha: One minus the intervals' level.
            per: The unit, as ``{"age": 10}``, or ``"sd"`` for every numeric column. It holds in
                interactions too.
            kind: ``"hdi"`` gives the mode and the highest-density interval instead.
        """
        return ratios(self._state, "odds_ratio", alpha, per, kind)

    def rate_ratios(
        self, alpha: float = 0.05, per: Per = None, kind: Literal["eti", "hdi"] = "eti"
    ) -> Report:
        """As ``odds_ratios``, for count families, with the column ``rate_ratio``."""
        return ratios(self._state, "rate_ratio", alpha, per, kind)

    def hazard_ratios(
        self, alpha: float = 0.05, per: Per = None, kind: Literal["eti", "hdi"] = "eti"
    ) -> Report:
        """As ``odds_ratios``, for survival, with the column ``hazard_ratio``."""
        return ratios(self._state, "hazard_ratio", alpha, per, kind)

    def table(self, per: Per = None, alpha: float = 0.05, *, labels: Labels = None) -> PaperTable:
        """The paper's table: each variable's levels or unit, rows, events, ratio, interval and joint test.

        It has ``to_frame()``, ``as_text()``, ``as_html()``, ``as_latex()`` and ``as_markdown()``. A loaded
        model has no rows to count.

        Args:
            per: The units, as in ``odds_ratios``.
            alpha: One minus the intervals' level.
            labels: Names to show for columns or terms, as ``{"size": "Diameter, mm"}``.
        """
        return paper_table(self._state, self._training, per, alpha, labels)

    def contrast(
        self,
        a: Setting,
        b: Setting,
        at: Setting | None = None,
        data: Data | None = None,
        scale: Literal["ratio", "difference", "risk_ratio"] = "ratio",
        *,
        times: ArrayLike | None = None,
        alpha: float = 0.05,
    ) -> Report:
        """``a`` against ``b``, with the columns ``estimate``, ``lower`` and ``upper``.

        Args:
            a: Values of some predictors, such as ``{"site": "arm"}``.
            b: Other values of the same predictors.
            at: Values of further predictors. Without ``data``, the rest are at their mean or commonest level.
            data: The rows over which to standardise. Each is predicted under ``a`` and under ``b``.
            scale: ``"ratio"`` is the family's odds, rate or hazard ratio, or a Gaussian's difference, given
                the other predictors. With ``data`` it is averaged over the rows on the link scale.
                ``"difference"`` and ``"risk_ratio"`` compare the mean predictions for ``data``.
            times: For survival: the times by which risks are compared.
            alpha: One minus the interval's level.
        """
        return contrasts.contrast(self._state, a, b, at, data, scale, times, alpha)

    def anova(self) -> Report:
        """A joint Wald test of each term, smooths and images included: ``statistic``, ``df``, ``p_value``."""
        return joint_tests.anova(self._state)

    def check(self) -> Report:
        """A row for each of the family's assumptions, with ``statistic``, ``df``, ``p_value`` and ``ok``.

        Poisson and ``cbind()`` counts have ``dispersion``, and an ordinal model ``proportional_odds``.
        Survival has ``proportional_hazards``, for the whole model and then for each term. Every method but
        ``mle`` adds ``prior_influence``. The checks need the training rows, so run them before saving.
        """
        return checks.check(self._state, self._training)

    def sensitivity(self, name: Coefficient, per: Per | float = None, alpha: float = 0.05) -> Report:
        """After ``cnn()``: a coefficient's ratio, or difference, with ``lower`` and ``upper``, by ``unread``.

        ``unread`` is the confounding that the image's readers missed, as a multiple of what they removed. In
        ``attrs``, ``tipping_point`` is where the interval first holds no effect (infinite if it never does),
        and ``allowed`` and ``allowed_sd`` describe the ``unread`` that the fit's own results allow for.

        Args:
            name: A linear coefficient; with several linear predictors, ``(part, coefficient)``.
            per: Its unit: a number, or as in ``odds_ratios``.
            alpha: One minus the intervals' level.
        """
        return sensitivity(self._state, name, per, alpha)

    def curve(
        self,
        column: str,
        reference: float | None = None,
        values: ArrayLike | None = None,
        at: Mapping[str, object] | None = None,
        alpha: float = 0.05,
    ) -> Report:
        """The odds ratio of each value of a numeric predictor against ``reference``, with its band.

        The first column is ``odds_ratio``, another ratio or ``difference``, as suits the family. Predictors
        that interact with ``column`` appear as further columns: there is a curve for each of their levels,
        and numbers are held at their mean, unless ``at`` gives a value. With several linear predictors there
        is one for each ``part``. An input that ARD pruned has NaN.

        Args:
            column: The predictor.
            reference: By default, its training mean.
            values: By default, 100 points across its training range.
            at: Values for other predictors.
            alpha: One minus the band's level.
        """
        return effects.curve(self._state, column, reference, values, at, alpha)

    def predict(
        self,
        data: Data | None = None,
        interval: bool | Literal["prediction"] = False,
        alpha: float = 0.05,
        which: Literal["mean", "linear", "risk", "survival", "rmst", "median"] = "mean",
        conditional: bool = False,
        *,
        times: ArrayLike | None = None,
        by: str | None = None,
    ) -> pd.Series | pd.DataFrame:
        """One prediction for each row of ``data``, on its index; NaN where a predictor is missing.

        A Series, or with ``interval`` a DataFrame with ``mean``, ``lower`` and ``upper``. Under each of
        those three, an ordinal or multinomial model gives a column for each class. Survival gives the risk
        by each time, and with competing risks a column for each cause and time.

        Args:
            data: New rows, or None for the rows used in fitting.
            interval: True for the uncertainty of the prediction; ``"prediction"`` to cover a new
                Gaussian or count outcome.
            alpha: One minus the intervals' level.
            which: ``"linear"`` for the link scale. Survival also has ``"survival"``, the restricted mean
                ``"rmst"``, and the ``"median"``, which is NaN if it lies past the end of follow-up. With
                competing risks those three are of the time to any event.
            conditional: Use the random effects of groups seen in fitting. Others are averaged over.
            times: For survival, in the unit of ``Surv()``.
            by: A column such as the lesion. Each of its values gets one prediction, from the mean of its
                complete rows on the link scale.
        """
        return prediction.predict(
            self._state, self._training, data, interval, alpha, which, conditional, times, by
        )

    def effects(self, data: Data, alpha: float = 0.05) -> Report:
        """Each term's part of the link scale, with ``mean``, ``lower``, ``upper`` and ``iqr`` under its name.

        Terms are measured from their training mean, and their means add up to ``predict(which="linear")``.
        """
        return effects.effects(self._state, data, alpha)

    def marginal_effects(
        self,
        data: Data,
        alpha: float = 0.05,
        *,
        per: Per = None,
        at: Setting | None = None,
        times: ArrayLike | None = None,
    ) -> Report:
        """The change in the predicted mean for each predictor, averaged over the rows of ``data``.

        Columns are ``estimate``, ``se``, ``lower``, ``upper`` and ``change``, which says what is changed: a
        number's slope per unit, or a level against the reference. An ordinal model has a row for each class.
        The intervals cover the model's uncertainty, with the rows taken as given.

        Args:
            data: The rows. They count by the fit's weights, if they have that column.
            alpha: One minus the intervals' level.
            per: A slope's unit, as ``{"age": 10}``, or ``"sd"`` for every measurement.
            at: Values that every row takes, as ``{"sex": "male"}``.
            times: For survival, where the mean is the risk by each time.
        """
        return marginal.marginal_effects(
            replace(self._state, model=self._state.model.at(times)), data, alpha, per, at
        )

    def evaluate(
        self,
        data: Data | None = None,
        groups: Groups = None,
        threshold: float | None = None,
        alpha: float = 0.05,
        seed: int = 0,
        *,
        horizon: float | None = None,
        subgroups: str | None = None,
        by: str | None = None,
        conditional: bool = False,
    ) -> Report:
        """Score the predictions for ``data``: columns ``estimate``, ``lower`` and ``upper``.

        A binary outcome has the rows ``log_score``, ``auc``, ``brier``, ``calibration_intercept``,
        ``calibration_slope`` and ``observed_expected``. Other families have those that suit them.

        Args:
            data: New rows, or None for held-out predictions of the training rows. A model with a network
                recognises its training rows in ``data`` and scores those too, until it is saved.
            groups: A column that names the patient, whose rows are then not taken as independent. By default
                the fit's, where the data have it. False takes the rows as independent.
            threshold: Adds ``sensitivity``, ``specificity``, ``ppv`` and ``npv``. A risk that reaches it
                is positive. By default the saved ``cut_off``, if there is one.
            alpha: One minus the intervals' level.
            seed: For the resampling of patients.
            horizon: For survival, adds ``auc``, ``brier`` and ``observed_expected`` at this time.
            subgroups: A column such as sex. Each of its levels is scored alone, under an outer index level.
            by: Score one prediction for each value of this column, as ``predict`` gives it.
            conditional: Use the random effects of groups seen in fitting, as for a patient's later visits.
        """
        return evaluate(self, data, groups, threshold, alpha, seed, horizon, subgroups, by, conditional)

    def confusion(self, data: Data | None = None) -> Report:
        """Counts of the observed classes by the most probable one. ``data`` is as in ``evaluate``."""
        (rows,), _, notes, _ = reading.read([self], data, False)
        return confusion.confusion(rows, self._state.model.modelled, notes)

    def threshold(
        self, data: Data | None = None, sensitivity: float = 0.9, *, by: str | None = None
    ) -> float:
        """The cut-off at which new patients can be expected to have this sensitivity.

        Args:
            data: Rows to choose it on, which must not be the test rows. By default the training rows. Those
                count by their held-out predictions, also when they are passed.
            sensitivity: The share of events whose risk should reach the cut-off.
            by: Choose it for one prediction for each value of this column, as ``predict(by=)`` gives.
        """
        cut_offs.check(self._state.model.family, "sensitivity", sensitivity)
        return cut_offs.choose(self, data, sensitivity, by)

    def recalibrate(
        self,
        data: Data | None = None,
        prevalence: Prevalence | None = None,
        slope: bool = False,
        *,
        groups: Groups = None,
    ) -> Fit:
        """A new ``Fit`` for another clinic. Its intervals add the recalibration's uncertainty to the model's.

        It holds no training rows, groups' effects or cut-off. ``summary()`` says what was changed.

        Args:
            data: The clinic's rows, on which the intercept is estimated again.
            prevalence: The clinic's share of events; for a multinomial outcome, a dict with each class's.
                It corrects the odds as for a case-control study. With ``data`` that lack the outcome, it
                becomes their mean prediction.
            slope: Also multiply all effects by the calibration slope in ``data``.
            groups: As in ``evaluate``.
        """
        check_flag("slope", slope)
        return Fit(recalibration.recalibrate(self, data, prevalence, slope, groups))

    def group_effects(self) -> pd.DataFrame:
        """The ``mean`` and ``sd`` of each group's intercept, and of its slopes, as in ``"x | g"``."""
        if self._state.group_effects is None:
            raise SemiregError("this model has no (1 | group) term, or was saved without groups=True.")
        groupings = self._state.model.groupings
        return self._state.group_effects.table(
            [own.titles for own in groupings], [own.to_user for own in groupings], self._state.posterior
        )

    def relevance(self) -> pd.DataFrame:
        """After ``evidence_ard``: each input's ``alpha``, ``gamma``, ``rank`` and ``pruned``, best first."""
        return coefficients.relevance(self._state)

    def novelty(self, data: Data) -> pd.DataFrame:
        """A ``score`` for how unlike the training data each row is, and a ``flag`` where it is above 1."""
        return prediction.novelty_table(self._state, data)

    def image_shares(
        self, data: Data, column: str | None = None, part: Hashable | None = None
    ) -> pd.DataFrame:
        """For each image of each row: its ``share`` of the nets' attention, and its ``effect`` alone.

        The effect is on the link scale, measured from the average training row. The index is the row and
        the image's place in its list, counting from 0 and without missing entries. ``part`` names a class
        or a cause, by default the first.
        """
        return image_shares(self._state, data, column, part)

    def to_arviz(self, log_likelihood: bool | None = None) -> DataTree:
        """The draws as ArviZ takes them.

        Args:
            log_likelihood: Include each training row's, which ``az.loo`` needs. By default it is included
                where it takes under 200 MB.
        """
        return export.to_arviz(self._state, self._training, log_likelihood)

    def save(
        self,
        path: str | os.PathLike[str],
        groups: bool = False,
        disclose: bool = False,
        *,
        threshold: float | None = None,
    ) -> None:
        """Write the model to one file, without its training rows.

        Args:
            path: The file.
            groups: Add each group's label and effect.
            disclose: Save even a model that reveals single patients, as a level with very few rows does.
            threshold: A cut-off to keep as the loaded model's ``cut_off``, rounded down to four digits.
        """
        check_flag("groups", groups)
        check_flag("disclose", disclose)
        if self._state.details.disclosures and not disclose:
            raise SemiregError(f"this model was not saved, {refusal(self._state.details.disclosures)}")
        state = self._state if groups else replace(self._state, group_effects=None)
        if threshold is not None:
            state = replace(state, cut_off=cut_offs.for_saving(state.model.family, threshold))
        storage.save(state, path)


class _OnlyForMLE(SemiregError, AttributeError):
    """Also an AttributeError, so that ``hasattr`` works."""
