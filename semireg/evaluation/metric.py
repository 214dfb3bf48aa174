"""A score, in the form that its intervals need."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from scipy import sparse

from semireg.util.arrays import Array


class Kind(Enum):
    """The values that a score can take, which decide the form of its interval."""

    REAL = auto()
    POSITIVE = auto()
    AT_MOST_ONE = auto()
    SHARE = auto()  # of the rows that its second part marks
    CONCORDANCE = auto()  # between the classes of the response's value
    PROBABILITY = auto()  # any other score from 0 to 1


@dataclass(frozen=True)
class Metric:
    """A score that depends on the rows only through the totals of ``parts``, (totals, rows).

    ``of`` turns totals, (totals, replicates), into scores, so a bootstrap is one matrix product.
    ``influence`` is each row's share of the estimate's error.
    """

    estimate: float
    influence: Array
    parts: Array | sparse.sparray
    of: Callable[[Array], Array]
    kind: Kind = Kind.REAL
    se: float | None = None

    @classmethod
    def linearised(cls, estimate: float, influence: Array, kind: Kind = Kind.REAL) -> Metric:
        """A score whose bootstrap is that of its first-order expansion."""

        def of(totals: Array) -> Array:
            change = totals[0] - influence.sum()
            return estimate * np.exp(change / estimate) if kind is Kind.POSITIVE else estimate + change

        return cls(estimate, influence, influence[None], of, kind)

    def weighted(self, weights: Array) -> Metric:
        """With each row counted ``weights`` times. Its interval must then come from the bootstrap."""
        parts = self.parts @ sparse.diags_array(weights)
        estimate = float(self.of(np.asarray(parts.sum(1))[:, None])[0])
        kind = Kind.PROBABILITY if self.kind is Kind.CONCORDANCE else self.kind
        return replace(self, estimate=estimate, parts=parts, kind=kind, se=None)
