"""A regression's log-likelihood and its derivatives, for many parameter vectors at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
lazy import torch

from semireg.families.base import AuxSlopes, Family, LogLikelihood
from semireg.families.response import Response
from semireg.inference.layout import Layout
from semireg.inference.multilevel.grouping import Grouping
from semireg.inference.multilevel.moments import Effects
from semireg.util.arrays import Array, Device, Rows, Tensor, chunks, like, namespace, to_numpy

TILE = 2**15  # values worked on at a time, so that intermediate arrays stay in the processor's cache
_GPU_TILE = 2**22
_FEWEST_ROWS = 32  # in a tile; with fewer, matrix products are slow
_ROWS_BESIDE_AUX = 512
_STEP = 1e-4  # of central differences in a log scale


class QuadraticApproximation(NamedTuple):
    """A log density at a point, with its gradient and minus its Hessian."""

    value: float
    gradient: Array
    information: Array


class InformationTerms(NamedTuple):
    """A unit's information about the weights is the sum of ``weight * outer(row, row)`` over its terms."""

    rows: Array
    weights: Array
    units: Array

    @classmethod
    def joined(cls, each: Sequence[InformationTerms]) -> InformationTerms:
        return cls(*map(np.concatenate, zip(*each, strict=True)))


def curvature_terms(
    designs: list[Array], columns: tuple[Rows, ...], width: int, curvature: Array
) -> InformationTerms:
    """Of rows, given each predictor's columns and their places, and (predictors, predictors, rows)."""
    units = np.arange(curvature.shape[-1])
    if len(designs) == 1:
        return InformationTerms(designs[0], curvature[0, 0], units)
    values, vectors = np.linalg.eigh(curvature.T)
    rows = np.zeros((*values.shape, width))
    for k, (own, design) in enumerate(zip(columns, designs, strict=True)):
        rows[..., own] += vectors[:, k, :, None] * design[:, None]
    return InformationTerms(rows.reshape(values.size, -1), values.ravel(), units.repeat(values.shape[1]))


@dataclass(frozen=True)
class Likelihood(ABC):
    """Of units, which are rows or groups. ``theta`` is (draws, parameters), and ``point`` one row of it."""

    family: Family
    layout: Layout
    response: Response
    design: Tensor
    offset: Tensor
    predictor_columns: tuple[Rows, ...]

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of units."""

    @property
    def cost(self) -> int:
        """Roughly how many likelihood values one draw takes."""
        return len(self.response)

    @abstractmethod
    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        """The log-likelihood (draws,) and its gradient (draws, parameters)."""

    @abstractmethod
    def unit_scores(self, point: Array) -> Array:
        """Each unit's gradient, (units, parameters)."""

    @abstractmethod
    def information_terms(self, point: Array) -> InformationTerms: ...

    @abstractmethod
    def expand_weights(self, point: Array) -> QuadraticApproximation:
        """The value, the whole gradient, and the information about the weights alone."""

    def values(self, theta: Array) -> Array:
        return self.evaluate(theta)[0]

    def with_columns(self, design: Array, offset: Array) -> Self:
        """The likelihood of the same outcomes, under other columns."""
        layout = replace(self.layout, n_weights=design.shape[1])
        return replace(self, layout=layout, design=design, offset=offset)

    @abstractmethod
    def expand(self, point: Array) -> QuadraticApproximation: ...

    @property
    def groupings(self) -> tuple[Grouping, ...]:
        """On its own rows, which may have been merged and sorted."""
        return ()

    def effects(self, point: Array) -> Effects:
        """The posterior of any random effects, given these parameters."""
        return Effects(None)

    def clustered(self, clusters: Array) -> Self:
        """For the scores of whole clusters, which have a code for each unit."""
        return self

    @property
    def shared(self) -> slice:
        """The parameters on which no one unit has a score."""
        return slice(0, 0)


@dataclass(frozen=True)
class IndependentUnits(Likelihood):
    """A sum over its units."""

    @abstractmethod
    def unit_values(self, theta: Array) -> Array:
        """Each unit's log-likelihood, (units, draws)."""

    @abstractmethod
    def take(self, units: Array, factors: Array) -> Self:
        """Some of the units, each counted ``factors`` times as often."""


@dataclass(frozen=True)
class RowLikelihood(IndependentUnits):
    """Independent rows. The arrays may be torch tensors, to evaluate draws on a GPU."""

    @property
    def size(self) -> int:
        return len(self.response)

    def on_device(self, device: Device) -> Self:
        def moved(array: Array) -> Tensor:
            return torch.tensor(array, device=device)

        return replace(
            self, response=self.response.map(moved), design=moved(self.design), offset=moved(self.offset)
        )

    def _tiles(self, theta: Array) -> Iterator[_Tile]:
        parameters = like(np.ascontiguousarray(theta.T), self.design)
        weights, aux = parameters[self.layout.weights], parameters[self.layout.aux]
        tile = TILE if isinstance(self.design, np.ndarray) else _GPU_TILE
        for rows in chunks(self.size, min(max(tile // len(theta), _FEWEST_ROWS), tile // 4)):
            designs = [self.design[rows, own] for own in self.predictor_columns]
            each = [x @ weights[own] for x, own in zip(designs, self.predictor_columns, strict=True)]
            eta = namespace(self.design).stack(each) if self.family.multi_predictor else each[0]
            eta += self.offset[..., rows, None]
            response = self.response.column(rows)
            found = self.family.log_likelihood(response, eta, aux)
            slopes = found.by_eta if self.family.multi_predictor else (found.by_eta,)
            yield _Tile(response, self.response.weights[rows], designs, eta, found, slopes)

    def _batches(self, theta: Array) -> list[Array]:
        """A family works through its own parameters once for each tile, so then tiles must have many rows."""
        if not (self.layout.n_aux and isinstance(self.design, np.ndarray)):
            return [theta]
        return [theta[draws] for draws in chunks(len(theta), TILE // min(self.size, _ROWS_BESIDE_AUX))]

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        values, gradients = zip(*map(self._evaluate, self._batches(theta)), strict=True)
        return np.concatenate(values), np.concatenate(gradients)

    def _evaluate(self, theta: Array) -> tuple[Array, Array]:
        value = like(np.zeros(len(theta)), self.design)
        gradient = like(np.zeros(theta.shape[::-1]), self.design)
        by_weights, by_aux = gradient[self.layout.weights], gradient[self.layout.aux]
        for tile in self._tiles(theta):
            value += tile.weights @ tile.found.value
            for own, design, slope in zip(self.predictor_columns, tile.designs, tile.slopes, strict=True):
                if design.shape[1] < len(theta):  # the rows' weights go to the smaller factor
                    by_weights[own] += (design.T * tile.weights) @ slope
                else:
                    by_weights[own] += design.T @ (tile.weights[:, None] * slope)
            for place, total in enumerate(tile.found.aux_totals(tile.weights)):
                by_aux[place] += total
        return to_numpy(value), to_numpy(gradient).T

    def values(self, theta: Array) -> Array:
        totals = (
            sum(tile.weights @ tile.found.value for tile in self._tiles(own)) for own in self._batches(theta)
        )
        return np.concatenate([to_numpy(total) for total in totals])

    def unit_values(self, theta: Array) -> Array:
        return np.vstack([tile.found.value for tile in self._tiles(theta)]) * self.response.weights[:, None]

    def unit_scores(self, point: Array) -> Array:
        scores, start = np.empty((self.size, len(point)), order="F"), 0
        for tile in self._tiles(point[None]):
            part, weights = scores[start : start + len(tile.weights)], tile.weights[:, None]
            for own, design, slope in zip(self.predictor_columns, tile.designs, tile.slopes, strict=True):
                part[:, self.layout.weights][:, own] = design * (slope * weights)
            for place, slope in enumerate(tile.found.by_aux, start=self.layout.aux.start):
                part[:, place] = slope[:, 0] * tile.weights
            start += len(part)
        return scores

    def take(self, units: Array, factors: Array) -> Self:
        response = self.response[units]
        response = response.weighted(response.weights * factors)
        return replace(self, response=response, design=self.design[units], offset=self.offset[..., units])

    def expand_weights(self, point: Array) -> QuadraticApproximation:
        width, columns = self.layout.n_weights, self.predictor_columns
        value, gradient, information = 0.0, np.zeros(len(point)), np.zeros((width, width))
        for tile in self._tiles(point[None]):
            value += tile.weights @ tile.found.value[:, 0]
            gradient[self.layout.aux] += [total[0] for total in tile.found.aux_totals(tile.weights)]
            curvature = self._curvature(tile, point)
            for k, (own, design) in enumerate(zip(columns, tile.designs, strict=True)):
                gradient[self.layout.weights][own] += (tile.weights * tile.slopes[k][:, 0]) @ design
                root = design * np.sqrt(curvature[k, k])[:, None]  # a symmetric product takes half the time
                information[_cells(own, own)] += root.T @ root
            for j, k in combinations(range(len(columns)), 2):
                between = (tile.designs[j].T * curvature[j, k]) @ tile.designs[k]
                information[_cells(columns[j], columns[k])] += between
                information[_cells(columns[k], columns[j])] += between.T
        return QuadraticApproximation(float(value), gradient, information)

    def expand(self, point: Array) -> QuadraticApproximation:
        value, gradient, by_weights = self.expand_weights(point)
        weights, scales, size = self.layout.weights, self.layout.scales, self.layout.size
        if len(by_weights) == size:
            return QuadraticApproximation(value, gradient, by_weights)
        information = np.zeros((size, size))
        information[scales] = self._scale_information(point)
        information[weights] = np.hstack([by_weights, information[scales, weights].T])
        return QuadraticApproximation(value, gradient, (information + information.T) / 2)

    def _differenced_information(self, point: Array) -> Array:
        """Central differences in the few scales spare each family its second derivatives."""
        steps = _STEP * np.eye(len(point))[self.layout.scales]
        ahead, behind = np.split(self.evaluate(point + np.vstack([steps, -steps]))[1], 2)
        return (behind - ahead) / (2 * _STEP)

    def _scale_information(self, point: Array) -> Array:
        """(scales, parameters)"""
        result = np.zeros((self.layout.n_aux, len(point)))
        for tile in self._tiles(point[None]):
            if not isinstance(tile.found.by_aux, AuxSlopes):
                return self._differenced_information(point)
            among, across = tile.found.by_aux.information(tile.weights[:, None], tile.designs)
            result[:, self.layout.aux] += among
            for own, values in zip(self.predictor_columns, across, strict=True):
                result[:, self.layout.weights][:, own] += values
        return result

    def information_terms(self, point: Array) -> InformationTerms:
        curvature = np.concatenate(
            [self._curvature(tile, point) for tile in self._tiles(point[None])], axis=2
        )
        designs = [self.design[:, own] for own in self.predictor_columns]
        return curvature_terms(designs, self.predictor_columns, self.layout.n_weights, curvature)

    def _curvature(self, tile: _Tile, point: Array) -> Array:
        """Weighted, as (predictors, predictors, rows)."""
        curvature = self.family.curvature(tile.response, tile.eta, point[self.layout.aux, None])
        return curvature.reshape(len(tile.designs), len(tile.designs), -1) * tile.weights


class _Tile(NamedTuple):
    """Some rows under some draws. ``designs`` and ``slopes`` have an entry for each linear predictor."""

    response: Response
    weights: Tensor
    designs: list[Tensor]
    eta: Tensor
    found: LogLikelihood
    slopes: Tensor


def _cells(rows: Rows, columns: Rows) -> tuple[Rows, Rows]:
    """The index of a submatrix."""
    return (rows if isinstance(rows, slice) or isinstance(columns, slice) else rows[:, None]), columns
