"""``Fit.recalibrate`` on a new clinic's rows: a new intercept, and perhaps a slope.

The outcome is regressed on the model's link scale, which gives the update and its covariance. A prediction
also averages over the posterior, the random intercepts and any gaps, so the update is then refined until
the predictions themselves fit best.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
lazy from scipy import optimize

from semireg.data.ranges import FEWEST_ROWS
from semireg.data.source import Data
from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.evaluation import reading
from semireg.evaluation.complete_rows import Groups, complete
from semireg.evaluation.held_out import is_sampled, score_design
from semireg.evaluation.prevalence import Prevalence, at_prevalence, matched, observed_shares
from semireg.evaluation.recognition import NEW
from semireg.families import Family
from semireg.families.response import Response
from semireg.families.survival import TimeToEvent
from semireg.inference import newton
from semireg.inference.likelihood import Likelihood, QuadraticApproximation
from semireg.inference.merging import likelihood_of
from semireg.inference.regression import Block, Regression
from semireg.model.model import Design
from semireg.model.recalibrated import Update, constant_weights, has_learnt_offset, updated, widened
from semireg.model.state import FitState, Recalibration
from semireg.util.arrays import Array, summing
from semireg.util.notices import warn

_AUX_SD = 2.0  # of the change in a log parameter; it keeps a dispersion that the rows lack from running off
_BASELINE_SDS = (0.0, 0.03, 0.1, 0.3, 1.0)  # of the change in a baseline hazard's weights, chosen by evidence
_LARGEST_SE = 5.0  # of an intercept or slope, in its own units; past it the rows have set no limit
_FEW_EVENTS = 25  # with fewer, the new level is uncertain by more than a factor of about 1.5
_STEP, _SETTLED = 1e-4, 1e-2  # of the refinement, in standard errors
_NEGLIGIBLE = 1e-3  # the relative size of a direction that a network's output is not projected on


def recalibrate(
    fit: reading.Fitted, data: Data | None, prevalence: Prevalence | None, slope: bool, groups: Groups
) -> FitState:
    # The old clinic's groups and cut-off do not belong to the new model.
    state = replace(fit._state, group_effects=None, cut_off=None)
    if data is None and prevalence is None:
        raise SemiregError("recalibrate() needs the new clinic's rows as data=, or its prevalence=.")
    if data is None or (prevalence is not None and not reading.has_outcome(state, data)):
        if slope:
            raise SemiregError("slope=True needs rows with their outcomes. Pass them as data=.")
        assert prevalence is not None
        return at_prevalence(state, fit._training, prevalence, data)
    (table,), (response,), _, clusters, _ = complete([state], data, groups)
    if (
        fit._training
        and fit._training.has_networks
        and (reading.training_places(fit, table, response) != NEW).any()
    ):
        raise SemiregError("some of these rows trained the model's networks. Recalibrate on new rows only.")
    clinic = _Clinic.of(state, table, response, clusters, slope)
    if state.model.family.normal_aux:
        clinic = max((replace(clinic, aux_sd=sd) for sd in _BASELINE_SDS), key=lambda one: one.log_evidence)
    state = clinic.recalibrated()
    return state if prevalence is None else at_prevalence(state, None, prevalence, None)


@dataclass(frozen=True)
class _Clinic:
    """The new rows. Their link scale is ``fixed + effects``, both (predictors, rows).

    A point holds the intercepts, the changes in the slopes of the ``sloped`` predictors, and the changes in
    the family's parameters, which have a normal prior with ``aux_sd``.
    """

    state: FitState
    design: Design
    response: Response
    clusters: Array | None
    sampled: bool
    fixed: Array
    effects: Array
    sloped: Array
    aux_sd: float = _AUX_SD

    @classmethod
    def of(
        cls, state: FitState, table: Table, response: Response, clusters: Array | None, slope: bool
    ) -> _Clinic:
        model, family = state.model, state.model.family
        if isinstance(family, TimeToEvent):
            response = family.within_follow_up(response)
        sampled = is_sampled(state, response)
        _check_outcomes(family, response, sampled)
        parts = [term.columns(table) for term in model.terms]
        design, fixed = model.over_gaps(parts, table, state.posterior), model.zero_offset(table.size)
        for term, part in zip(model.terms, parts, strict=True):
            if not has_learnt_offset(term):
                fixed = fixed + part.offset
        link = design.offset + model.link(design.values, state.posterior.mean[model.layout.weights])
        of_main_formula = np.flatnonzero(~np.isin(family.predictors, family.own_formulas))
        sloped = of_main_formula if slope else np.empty(0, np.intp)
        fixed, effects = np.atleast_2d(fixed), np.atleast_2d(link - fixed)
        return cls(state, design, response, clusters, sampled, fixed, effects, sloped)

    def recalibrated(self) -> FitState:
        family, response = self.state.model.family, self.response
        point, model_based = self._regression_estimate()
        covariance = self._robust(point, model_based)
        if family.class_names or family.predicts_risk or not family.predicts_mean:
            covariance = covariance * self._attenuation(point, model_based)
        point = self._refined(point, model_based, covariance)
        state, design = self._at(point, covariance)
        update = self._update(point)
        if family.calibration_link is not None:
            state, shift = matched(
                state, design, response.weights, np.array([response.average(response.value)])
            )
            update = update._replace(intercepts=update.intercepts + shift)
        record = Recalibration(
            rows=len(response),
            intercepts=family.to_parts @ update.intercepts,
            slopes=update.slopes[self.sloped],
            shares=observed_shares(family, response),
        )
        return replace(state, recalibrations=(*state.recalibrations, record))

    # The regression on the link scale

    @property
    def _width(self) -> int:
        """The number of intercepts and slopes."""
        return len(self.effects) + len(self.sloped)

    @cached_property
    def _aux(self) -> Array:
        return self.state.posterior.mean[self.state.model.layout.aux]

    @cached_property
    def _size(self) -> int:
        return self._width + (len(self._aux) if self.aux_sd else 0)

    @cached_property
    def _regression(self) -> Regression:
        family, count = self.state.model.family, len(self.effects)
        columns = np.vstack([np.ones_like(self.effects), self.effects[self.sloped]]).T
        blocks = tuple(Block("update", 1, np.inf, predictor=int(k)) for k in [*range(count), *self.sloped])
        offset = (self.fixed + self.effects).reshape(self.design.offset.shape)
        return Regression.empty(family, self.response).extend(columns, offset, blocks)

    @cached_property
    def _likelihood(self) -> Likelihood:
        return likelihood_of(self._regression, merge=False)

    def _parameters(self, point: Array) -> Array:
        return np.append(point[: self._width], self._aux + self._update(point).aux)

    def _prior_precision(self) -> Array:
        return np.append(np.zeros(self._width), np.full(self._size - self._width, self.aux_sd) ** -2)

    @cached_property
    def _maximum(self) -> newton.Maximum:
        size, prior = self._size, self._prior_precision()

        def expand(point: Array) -> QuadraticApproximation:
            value, gradient, information = self._likelihood.expand(self._parameters(point))
            return QuadraticApproximation(
                value - prior @ point**2 / 2,
                gradient[:size] - prior * point,
                information[:size, :size] + np.diag(prior),
            )

        family, start = self.state.model.family, np.zeros(size)
        start[: len(self.effects)] = family.null_intercepts(self.response, self._regression.offset)
        return newton.maximise(expand, start, size if family.normal_aux else self._width)

    @property
    def log_evidence(self) -> float:
        """Laplace's approximation, up to a constant."""
        found, prior = self._maximum.expansion, self._prior_precision()[self._width :]
        return float(found.value + (np.log(prior).sum() - np.linalg.slogdet(found.information)[1]) / 2)

    def _regression_estimate(self) -> tuple[Array, Array]:
        """The point, and its covariance under the model."""
        point, expansion, converged = self._maximum
        covariance, slopes = newton.inverse(expansion.information), self._update(point).slopes
        if not converged or (covariance.diagonal()[len(self.effects) : self._width] > _LARGEST_SE**2).any():
            raise SemiregError(
                "these rows do not determine a recalibration: the predictions hardly vary among them, "
                "or separate their outcomes. Use more rows, or leave slope=True out."
            )
        if (slopes <= 0).any():
            family = self.state.model.family
            part = f" for {family.predictors[slopes.argmin()]}" if len(self.sloped) > 1 else ""
            raise SemiregError(
                f"the calibration slope on these rows is {slopes.min():.2f}{part}, so the model does not "
                "rank them at all. Check how their columns are coded, or fit a new model."
            )
        return point, covariance

    def _robust(self, point: Array, covariance: Array) -> Array:
        """A sandwich for clusters, sampling weights and overdispersed counts, if it is the wider."""
        family = self.state.model.family
        if self.clusters is None and not self.sampled and "dispersion" not in family.assumptions:
            return covariance
        scores = self._likelihood.unit_scores(self._parameters(point))[:, : self._size]
        if self.clusters is not None:
            if not self.clusters.any():
                raise SemiregError("groups= has one value in the rows used. Pass groups=False.")
            scores = summing(self.clusters, self.clusters.max() + 1) @ scores
        elif not self.sampled:
            scores = scores / np.sqrt(family.copies(self.response).clip(1))[:, None]
        sandwich = covariance @ scores.T @ scores @ covariance * len(scores) / max(len(scores) - 1, 1)
        return sandwich if sandwich[0, 0] > covariance[0, 0] else covariance

    # The predictions themselves

    def _update(self, point: Array) -> Update:
        count, slopes = len(self.effects), np.ones(len(self.effects))
        slopes[self.sloped] += point[count : self._width]
        return Update(point[:count], slopes, point[self._width :] if self._size > self._width else 0.0)

    @cached_property
    def _directions(self) -> Array:
        """How each entry of a point moves the posterior's parameters: (entries, parameters)."""
        model, values = self.state.model, self.design.values
        directions = np.zeros((self._size, model.layout.size))
        directions[: len(self.effects), model.layout.weights] = constant_weights(model)
        for row, k in zip(directions[len(self.effects) :], self.sloped, strict=False):
            own = np.flatnonzero(model.membership[k])
            row[own] = self.state.posterior.mean[own]
            # A network's output is no weight, so its part is stated through the nearest weights.
            row[own] += np.linalg.lstsq(
                values[:, own], self.effects[k] - values[:, own] @ row[own], _NEGLIGIBLE
            )[0]
        directions[self._width :, model.layout.aux] = np.eye(self._size - self._width, len(self._aux))
        return directions

    def _at(self, point: Array, covariance: Array | None) -> tuple[FitState, Design]:
        """The recalibrated fit, and these rows' design under it."""
        update, design = self._update(point), self.design
        state = updated(self.state, update)
        if covariance is not None:
            state = widened(state, self._directions, covariance)
        slopes = update.slopes.reshape(*design.offset.shape[:-1], 1)
        fixed = self.fixed.reshape(design.offset.shape)
        unknown = None if design.unknown is None else slopes * design.unknown
        return state, replace(design, offset=fixed + slopes * (design.offset - fixed), unknown=unknown)

    def _log_score(self, point: Array, covariance: Array | None) -> float:
        rows = score_design(*self._at(point, covariance), self.response)
        return float(self.response.weights @ rows.log_density - self._prior_precision() @ point**2 / 2)

    def _attenuation(self, point: Array, covariance: Array) -> float:
        """Averaging flattens a risk, so a given error in it is a larger one in the intercept."""
        step = covariance[0] / np.sqrt(covariance[0, 0])  # of one standard error
        below, here, above = (self._log_score(point + side * step, None) for side in (-1, 0, 1))
        return max(1 / (2 * here - below - above), 1.0)

    def _refined(self, start: Array, model_based: Array, covariance: Array) -> Array:
        model, root = self.state.model, np.linalg.cholesky(model_based)
        if model.family.normal_aux and not model.groupings:  # only a frailty bends the baseline's shape
            root = root[:, : self._width]
        found = optimize.minimize(
            lambda z: -self._log_score(start + root @ z, covariance),
            np.zeros(root.shape[1]),
            method="BFGS",
            options={"eps": _STEP, "gtol": _SETTLED},
        )
        return start + root @ found.x


def _check_outcomes(family: Family, response: Response, sampled: bool) -> None:
    """An update from fewer rows would be mostly noise, and a saved one would describe single patients."""
    sizes = 1.0 * (response.weights > 0) if sampled else response.weights
    counts = {"rows": sizes.sum()}
    if family.class_names:
        counts |= {
            f"rows of class {name!r}": sizes @ (response.value == k)
            for k, name in enumerate(family.class_names)
        }
    elif family.predicts_risk:
        counts |= {"events": sizes @ response.value, "non-events": sizes @ (1 - response.value)}
    else:
        for part, name in enumerate(family.parts):
            if (events := family.events(response, part)) is not None:
                counts[f"events of {name!r}" if family.multi_predictor else "events"] = sizes @ events
    what, fewest = min(counts.items(), key=lambda item: item[1])
    if round(fewest) < FEWEST_ROWS:
        raise SemiregError(
            f"a recalibration needs at least {FEWEST_ROWS} {what}, and these data have {fewest:.0f}. "
            "Use more rows."
        )
    if fewest < _FEW_EVENTS:
        warn("few_events", f"the recalibration rests on only {fewest:.0f} {what}, so it is rough.")
