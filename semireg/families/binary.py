"""What all families for a binary outcome share, whatever their link: the event, and the scores of a risk."""

from typing import Self

import numpy as np

from semireg.data.cells import levels_in
from semireg.data.labels import label, number, numbers_of
from semireg.data.table import Levels, Table
from semireg.errors import SemiregError, listing
from semireg.families.base import Family
from semireg.families.links import LOGIT
from semireg.families.response import Response
from semireg.util.arrays import Array

_WORDS = {"yes": "1", "true": "1", "no": "0", "false": "0"}


def _meaning(name: str) -> str:
    """One spelling for 1, 1.0, True and yes, and one for their opposites."""
    return _WORDS.get(name.lower(), name if np.isnan(number(name)) else label(number(name)))


class Binary(Family):
    """The response's value is 1 for ``event`` and 0 for ``other``."""

    predicts_risk = True
    calibration_link = LOGIT  # by convention, so that the slopes of models with other links compare
    metrics = ("log_score", "auc", "brier", "calibration_intercept", "calibration_slope", "observed_expected")

    other: str
    event: str

    @classmethod
    def learn(cls, table: Table, column: str, event: object) -> Self:
        levels = levels_in(table, column)
        names = {_meaning(name): name for name in levels.names}
        if len(names) != 2:
            raise _not_two(column, levels, len(names))
        if event is not None:
            chosen = _meaning(label(event))
            if label(event).lower() in _WORDS and not np.isnan(numbers_of(levels.names)).any():
                chosen = chosen if set(names) == {"0", "1"} else ""  # in 1/2, nothing says that 1 is yes
        elif set(names) == {"0", "1"} and not levels.ordered:
            chosen = "1"
        else:
            chosen = _meaning(levels.names[-1]) if levels.ordered else ""
        if chosen not in names:
            problem = "Say which is modelled" if event is None else f"event={event!r} is neither; name one"
            raise SemiregError(
                f"the outcome {column!r} has the values {levels.tally()}. {problem}, "
                f"as in event={levels.names[-1]!r}."
            )
        modelled = names.pop(chosen)
        (other,) = names.values()
        return cls(other, modelled)

    def encode(self, table: Table, column: str) -> Response:
        levels = levels_in(table, column)
        codes = {_meaning(self.other): 0.0, _meaning(self.event): 1.0}
        if unknown := [repr(name) for name in levels.names if _meaning(name) not in codes]:
            raise SemiregError(
                f"the outcome {column!r} has the value {listing(unknown)}, but the model was fitted on "
                f"{self.other!r} and {self.event!r}. Recode it."
            )
        return Response.of(np.array([codes[_meaning(name)] for name in levels.names])[levels.codes])

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.other, self.event

    def class_probabilities(self, prediction: Array) -> Array:
        return np.hstack([1 - prediction, prediction])

    def describe(self, column: str) -> str:
        return f"event {column} = {self.event}"


def _not_two(column: str, levels: Levels, count: int) -> SemiregError:
    if count < 2:
        return SemiregError(
            f"the outcome {column!r} has only one class in the rows used: {levels.tally()}. Both are needed."
        )
    if np.isnan([number(name) for name in levels.names]).any():
        advice = "Recode it to two, or pass family='ordinal' for ordered classes."
    else:
        advice = "Recode it to two, or pass family='ordinal', 'gaussian', 'poisson' or 'negbinomial'."
    return SemiregError(
        f"the outcome {column!r} has {count} values, but family='bernoulli' needs two: "
        f"{levels.tally()}. {advice}"
    )
