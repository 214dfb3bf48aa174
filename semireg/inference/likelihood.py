"""A regression's log-likelihood and its derivatives, for many parameter vectors at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from semireg.families.base import Family, Score
from semireg.util.arrays import Array, Tensor, chunks, like, to_numpy

TILE = 2**15  # values worked on at a time, so that intermediate arrays stay in the processor's cache


class QuadraticApproximation(NamedTuple):
    """A log density at a point, with its gradient and minus its Hessian."""

    value: float
    gradient: Array
    information: Array


@dataclass(frozen=True)
class Likelihood(ABC):
    """A sum over independent units. Each row counts ``weights`` times; ``theta`` is (draws, parameters)."""

    family: Family
    y: Tensor
    design: Tensor
    offset: Tensor
    weights: Tensor

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of units."""

    @property
    def cost(self) -> int:
        """Roughly how many likelihood values one draw takes."""
        return len(self.y)

    @abstractmethod
    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        """The log-likelihood (draws,) and its gradient (draws, parameters)."""

    @abstractmethod
    def unit_values(self, theta: Array) -> Array:
        """Each unit's log-likelihood, (units, draws)."""

    @abstractmethod
    def unit_scores(self, point: Array) -> Array:
        """Each unit's gradient, (units, parameters)."""

    @abstractmethod
    def take(self, units: Array, factors: Array) -> Self:
        """Some of the units, each counted ``factors`` times as often."""

    @abstractmethod
    def expand_weights(self, point: Array) -> QuadraticApproximation:
        """The value, the whole gradient, and the information about the weights alone."""

    def values(self, theta: Array) -> Array:
        return self.evaluate(theta)[0]

    def expand(self, point: Array) -> QuadraticApproximation:
        value, gradient, by_weights = self.expand_weights(point)
        width, size = len(by_weights), len(point)
        if width == size:
            return QuadraticApproximation(value, gradient, by_weights)
        # Central differences in the few log scales spare each family its second derivatives.
        steps = 1e-4 * np.eye(size)[width:]
        ahead, behind = np.split(self.evaluate(point + np.vstack([steps, -steps]))[1], 2)
        information = np.zeros((size, size))
        information[width:] = (behind - ahead) / 2e-4
        information[:width] = np.hstack([by_weights, information[width:, :width].T])
        return QuadraticApproximation(value, gradient, (information + information.T) / 2)


@dataclass(frozen=True)
class RowLikelihood(Likelihood):
    """Independent rows. The arrays may be torch tensors, to evaluate draws on a GPU."""

    @property
    def size(self) -> int:
        return len(self.y)

    def on_device(self, device: Any) -> Self:
        import torch

        moved: dict[str, Any] = {
            name: torch.tensor(getattr(self, name), device=device)
            for name in ("y", "design", "offset", "weights")
        }
        return replace(self, **moved)

    def _tiles(self, theta: Array) -> Iterator[tuple[slice, Tensor, Score]]:
        width = self.design.shape[1]
        columns = like(np.ascontiguousarray(theta.T), self.design)
        tile = TILE if isinstance(self.design, np.ndarray) else 2**22
        for rows in chunks(self.size, min(max(tile // len(theta), 32), tile // 4)):
            eta = self.design[rows] @ columns[:width]
            eta += self.offset[rows, None]
            yield rows, eta, self.family.score(self.y[rows, None], eta, columns[width:])

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        width = self.design.shape[1]
        value, gradient = like(np.zeros(len(theta)), self.y), like(np.zeros(theta.shape[::-1]), self.y)
        for rows, _, score in self._tiles(theta):
            weights = self.weights[rows]
            value += weights @ score.value
            gradient[:width] += (self.design[rows].T * weights) @ score.eta
            for place, slope in enumerate(score.aux, start=width):
                gradient[place] += weights @ slope
        return to_numpy(value), to_numpy(gradient).T

    def values(self, theta: Array) -> Array:
        return to_numpy(sum(self.weights[rows] @ score.value for rows, _, score in self._tiles(theta)))

    def unit_values(self, theta: Array) -> Array:
        return np.vstack([score.value for *_, score in self._tiles(theta)]) * self.weights[:, None]

    def unit_scores(self, point: Array) -> Array:
        tiles = self._tiles(point[None])
        return np.vstack(
            [np.hstack([self.design[r] * s.eta, *s.aux]) * self.weights[r, None] for r, _, s in tiles]
        )

    def take(self, units: Array, factors: Array) -> Self:
        weights = self.weights[units] * factors
        return replace(
            self, y=self.y[units], design=self.design[units], offset=self.offset[units], weights=weights
        )

    def expand_weights(self, point: Array) -> QuadraticApproximation:
        width = self.design.shape[1]
        value, gradient, information = 0.0, np.zeros(len(point)), np.zeros((width, width))
        for rows, eta, score in self._tiles(point[None]):
            weights, design = self.weights[rows], self.design[rows]
            value += weights @ score.value[:, 0]
            gradient[:width] += (weights * score.eta[:, 0]) @ design
            gradient[width:] += [weights @ slope[:, 0] for slope in score.aux]
            curvature = self.family.curvature(self.y[rows, None], eta, point[width:, None])
            root = design * np.sqrt(weights[:, None] * curvature)
            information += root.T @ root
        return QuadraticApproximation(float(value), gradient, information)
