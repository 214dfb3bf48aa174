"""What all families for a binary outcome share, whatever their link: the event, and the scores of a risk."""

from typing import Self

import numpy as np

from semireg.data.cells import levels_in
from semireg.data.labels import folded, label, number, numbers_of
from semireg.data.markers import refuse_markers
from semireg.data.table import Levels, Table
from semireg.errors import SemiregError, listing
from semireg.families.base import Choices, Family
from semireg.families.links import LOGIT
from semireg.families.response import Response
from semireg.util.arrays import Array

_WORDS = {"yes": "1", "true": "1", "no": "0", "false": "0"}
_INITIALS = {"y": "1", "n": "0"}  # they join their words, but could stand for others, so decide no event


def meaning(name: str) -> str:
    """One spelling for 1, 1.0, True and yes, one for their opposites, and one for any word's letter cases."""
    if not np.isnan(number(name)):
        return label(number(name))
    return (_WORDS | _INITIALS).get(folded(name), folded(name))


class Binary(Family):
    """The response's value is 1 for ``event`` and 0 for ``other``."""

    predicts_risk = True
    choices = ("event",)
    calibration_link = LOGIT  # by convention, so that the slopes of models with other links compare
    metrics = ("log_score", "auc", "brier", "calibration_intercept", "calibration_slope", "observed_expected")

    other: str
    event: str

    @classmethod
    def learn(cls, table: Table, column: str, choices: Choices) -> Self:
        levels, event = levels_in(table, column), choices.event
        refuse_markers(column, levels, table.index, "rename it")
        classes = {meaning(name): name for name in levels.names}
        if len(classes) == 1 and len(levels.names) == 2 and not classes.keys() & {"0", "1"}:
            classes = {name: name for name in levels.names}  # genotypes, such as AA and Aa
        if len(classes) != 2:
            raise _not_two(column, levels, len(classes))
        chosen = _evident_event(levels.names) if event is None else named_event(label(event), levels.names)
        if chosen is None:
            first, second = classes.values()
            problem = "Say which is modelled" if event is None else f"event={event!r} is neither; name one"
            raise SemiregError(
                f"the outcome {column!r} has the values {levels.tally()}. {problem}: "
                f"event={first!r} or event={second!r}."
            )
        del classes[chosen if chosen in classes else meaning(chosen)]
        (other,) = classes.values()
        return cls(other, chosen)

    def encode(self, table: Table, column: str) -> Response:
        levels = levels_in(table, column)
        key = meaning if meaning(self.other) != meaning(self.event) else str
        codes = {key(self.other): 0.0, key(self.event): 1.0}
        if unknown := [repr(name) for name in levels.names if key(name) not in codes]:
            raise SemiregError(
                f"the outcome {column!r} has the value {listing(unknown)}, but the model was fitted on "
                f"{self.other!r} and {self.event!r}. Recode it."
            )
        return Response.of(np.array([codes[key(name)] for name in levels.names])[levels.codes])

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.other, self.event

    def class_probabilities(self, prediction: Array) -> Array:
        return np.hstack([1 - prediction, prediction])

    def describe(self, column: str) -> str:
        return f"event {column} = {self.event}"


def _evident_event(names: tuple[str, ...]) -> str | None:
    """Known words decide, and an order never does: Stata's 1=Yes, 2=No puts No last."""
    if set(map(meaning, names)) != {"0", "1"} or all(folded(name) in _INITIALS for name in names):
        return None
    return next(name for name in reversed(names) if meaning(name) == "1")


def named_event(event: str, names: tuple[str, ...]) -> str | None:
    """The class spelt as ``event``, or else the same number or the same one of yes and no."""
    if event in names:
        return event
    if np.isnan(number(event)) and meaning(event) not in ("0", "1"):
        return None
    is_numeric = not np.isnan(numbers_of(names)).any()
    if np.isnan(number(event)) and is_numeric and set(map(meaning, names)) != {"0", "1"}:
        return None  # in 1/2, nothing says that 1 is yes
    return next((name for name in names if meaning(name) == meaning(event)), None)


def _not_two(column: str, levels: Levels, count: int) -> SemiregError:
    if count < 2:
        return SemiregError(
            f"the outcome {column!r} has only one class in the rows used: {levels.tally()}. Both are needed."
        )
    if np.isnan(numbers_of(levels.names)).any():
        advice = "Recode it to two, or pass family='multinomial', or family='ordinal' for ordered classes."
    else:
        advice = (
            "Recode it to two, or pass family='ordinal', 'gaussian', 'poisson', 'negbinomial' or "
            "'multinomial'."
        )
    return SemiregError(
        f"the outcome {column!r} has {count} values, but a binary outcome needs two: "
        f"{levels.tally()}. {advice}"
    )
