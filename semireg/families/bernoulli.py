"""A binary outcome, with the logit link."""

from typing import Any, ClassVar, Self

import numpy as np

from semireg.data.cells import label, levels_in, number, numbers_of
from semireg.data.table import Levels, Table
from semireg.errors import SemiregError, listing
from semireg.families.base import Family, Score, expit, logistic, logistic_slope
from semireg.util.arrays import Array, Tensor

_WORDS = {"yes": "1", "true": "1", "no": "0", "false": "0"}


def _meaning(name: str) -> str:
    """One spelling for 1, 1.0, True and yes, and one for their opposites."""
    return _WORDS.get(name.lower(), name if np.isnan(number(name)) else label(number(name)))


class Bernoulli(Family, tag="family.bernoulli"):
    name: ClassVar[str] = "bernoulli"
    link: ClassVar[str] = "logit"
    ratio: ClassVar[str | None] = "odds_ratio"

    other: str
    event: str

    @classmethod
    def learn(cls, table: Table, column: str, event: Any) -> Self:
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

    def encode(self, table: Table, column: str) -> Array:
        levels = levels_in(table, column)
        codes = {_meaning(self.other): 0.0, _meaning(self.event): 1.0}
        if unknown := [repr(name) for name in levels.names if _meaning(name) not in codes]:
            raise SemiregError(
                f"the outcome {column!r} has the value {listing(unknown)}, but the model was fitted on "
                f"{self.other!r} and {self.event!r}. Recode it."
            )
        return np.array([codes[_meaning(name)] for name in levels.names])[levels.codes]

    def score(self, y: Tensor, eta: Tensor, aux: Tensor) -> Score:
        sign = 2 * y - 1
        loss, miss = logistic(-sign * eta)
        miss *= sign
        return Score(-loss, miss)

    def curvature(self, y: Tensor, eta: Tensor, aux: Tensor) -> Tensor:
        return logistic_slope(eta)

    def inverse_link(self, eta: Array) -> Array:
        return expit(eta)

    def level(self, y: Array, offset: Array) -> float:
        return float(np.log(y.mean() / (1 - y.mean())) - offset.mean())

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
