"""The outcome, as a family codes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from semireg.util.arrays import Array, Rows, Tensor


@dataclass(frozen=True, slots=True)
class Response:
    """Named arrays with an entry for each row. A row counts ``weights`` times.

    Every response has a ``value``. A family adds what else it needs, such as entry times. A name that
    starts with an underscore is of something that one fit has derived, and is no part of the outcome.
    """

    arrays: dict[str, Tensor]
    weights: Tensor

    @classmethod
    def of(cls, value: Array, **others: Array) -> Response:
        """Rows that each count once."""
        return cls({"value": value, **others}, np.ones(len(value)))

    @classmethod
    def concatenate(cls, parts: Sequence[Response]) -> Response:
        arrays = {name: np.concatenate([part.arrays[name] for part in parts]) for name in parts[0].arrays}
        return cls(arrays, np.concatenate([part.weights for part in parts]))

    @property
    def value(self) -> Tensor:
        return self.arrays["value"]

    @property
    def count(self) -> float:
        """The number of observations that the rows stand for."""
        return float(self.weights.sum())

    def sizes(self, sampled: bool) -> Array:
        """How many observations each row is. Weights that are ``sampled`` count for nothing here."""
        return self.arrays.get("trials", np.ones(len(self))) if sampled else self.weights

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, rows: Rows) -> Response:
        return self.map(lambda array: array[rows])

    def column(self, rows: Rows | Tensor = slice(None)) -> Response:
        """These rows with shape (rows, 1), as ``Family.log_likelihood`` takes them."""
        return self.map(lambda array: array[rows, None])

    def map(self, function: Callable[[Tensor], Tensor]) -> Response:
        """Apply ``function`` to each array and to the weights."""
        return Response({name: function(a) for name, a in self.arrays.items()}, function(self.weights))

    def weighted(self, weights: Tensor) -> Response:
        return Response(self.arrays, weights)

    def times(self, factors: Array | None) -> Response:
        """With each row counted so many times as often."""
        return self if factors is None else self.weighted(self.weights * factors)

    @property
    def observed(self) -> dict[str, Tensor]:
        """The arrays that are the outcome itself."""
        return {name: array for name, array in self.arrays.items() if not name.startswith("_")}

    def average(self, values: Array) -> float:
        """The weighted mean of one number for each row."""
        return float(self.weights @ values / self.count)

    def equals(self, other: Response) -> bool:
        return self.observed.keys() == other.observed.keys() and all(
            np.array_equal(array, other.arrays[name]) for name, array in self.observed.items()
        )
