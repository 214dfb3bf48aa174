"""The cut-off that gives new patients a wanted sensitivity."""

from decimal import ROUND_FLOOR, Context
from numbers import Real

import numpy as np

from semireg.data.source import Data
from semireg.errors import SemiregError
from semireg.evaluation import reading
from semireg.evaluation.complete_rows import complete
from semireg.evaluation.held_out import HeldOut, needs_binary, observations, score_training_rows
from semireg.evaluation.recognition import NEW
from semireg.families import Family
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.util.arrays import Array
from semireg.util.notices import warn

_ROUNDING = 1e-9  # 0.9 * 30 is a little over 27
_SAVED_DIGITS = 4


def check(family: Family, name: str, value: object) -> None:
    needs_binary(family, f"{name}=")
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise SemiregError(f"{name} must be a number above 0 and at most 1, not {value!r}.")


def for_saving(family: Family, threshold: float) -> float:
    """Rounded down, since a chosen cut-off can be exactly one patient's risk."""
    check(family, "threshold", threshold)
    return float(Context(_SAVED_DIGITS, ROUND_FLOOR).create_decimal(str(float(threshold))))


def choose(fit: reading.Fitted, data: Data | None, sensitivity: float, by: str | None) -> float:
    if by is not None:
        scored = reading.read([fit], data, by=by, hold_out=True)
        return _cut_off(scored.rows[0], scored.rows[0], scored.groups, sensitivity)
    if data is None:
        return on_training_rows(fit._state, reading.needs_held_out(fit._training), sensitivity)
    (table,), (response,), _, groups, _ = complete([fit._state], data, None)
    places = reading.training_places(fit, table, response)
    fitted = held = reading.predicted(fit, table, response, places)
    if fit._training and (known := places != NEW).any():
        fitted = held.with_rows(known, score_training_rows(fit._state, fit._training, places[known], False))
    return _cut_off(held, fitted, groups, sensitivity)


def on_training_rows(state: FitState, training: TrainingRows, sensitivity: float) -> float:
    reading.warn_if_memorised(training)
    held, fitted = (score_training_rows(state, training, slice(None), out) for out in (True, False))
    return _cut_off(held, fitted, training.cross_fitting.groups, sensitivity)


def _cut_off(held: HeldOut, fitted: HeldOut, groups: Array | None, sensitivity: float) -> float:
    """A new event falls below the k-th lowest of n with probability k / (n + 1), which sets k.

    The cut-off also reaches the sensitivity on these very rows, held out or ``fitted``. That matters where
    risks are tied, since a cut-off just above a tie loses all of it.
    """
    (held, groups), fitted = observations(held, groups), observations(fitted)[0]
    events = (held.y == 1) & (held.response.weights > 0)
    risks, count = held.expected[events], int(events.sum())
    if not count:
        raise SemiregError("a cut-off for a sensitivity needs events, and these rows have none.")
    effective = count if groups is None else count / _design_effect(risks, groups[events])
    weights = held.response.weights[events]
    effective *= weights.sum() ** 2 / (count * (weights @ weights))
    if 1 > sensitivity > effective / (effective + 1) + _ROUNDING:
        warn(
            "few_events",
            f"with only {count} events, even their lowest risk as the cut-off gives new patients a "
            f"sensitivity of about {effective / (effective + 1):.2f}, not {sensitivity:g}. Use more rows.",
        )
    # With the k-th risk at the quantile (k - 1/2) / n, this is k = (1 - sensitivity) * (n + 1).
    missed = 1 - sensitivity + (0.5 - sensitivity) / effective
    order = np.argsort(risks)
    expected = np.interp(missed, (weights[order].cumsum() - weights[order] / 2) / weights.sum(), risks[order])

    def reaching(risks: Array) -> float:
        falling = np.argsort(-risks)
        return risks[
            falling[np.searchsorted(weights[falling].cumsum(), sensitivity * weights.sum() - _ROUNDING)]
        ]

    return float(min(expected, *(reaching(rows.expected[events]) for rows in (held, fitted))))


def _design_effect(risks: Array, groups: Array) -> float:
    """How many events count as one, since a patient's risks are alike in rank."""
    ranks = np.argsort(np.argsort(risks)) - (len(risks) - 1) / 2
    return max(float((np.bincount(groups, ranks) ** 2).sum() / (ranks @ ranks)), 1.0) if ranks.any() else 1.0
