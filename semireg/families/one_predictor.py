"""One of a family's several linear predictors, as a family of its own. It is never saved."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from semireg.data.table import Table
from semireg.families.base import AuxSlopes, Family, LogLikelihood
from semireg.families.links import Link
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor, namespace


def with_predictors(response: Response, eta: Array) -> Response:
    """With the values, (predictors, rows), at which ``OnePredictor`` holds the others."""
    return Response(response.arrays | {f"_eta{k}": own for k, own in enumerate(eta)}, response.weights)


@dataclass(frozen=True)
class _OwnSlopes(AuxSlopes):
    """``whole``, for a regression that has only the columns of one of its ``count`` predictors."""

    whole: AuxSlopes
    index: int
    count: int

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.whole)

    def total(self, weights: Tensor) -> Tensor:
        return self.whole.total(weights)

    def information(self, weights: Array, designs: list[Array]) -> tuple[Array, list[Array]]:
        among, across = self.whole.information(weights, designs * self.count)
        return among, [across[self.index]]


class OnePredictor(Family):
    """Terms learn under it, and results are reported through it, as if it were the only one."""

    whole: Family
    index: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.whole.name

    @property
    def link(self) -> Link:  # type: ignore[override]
        return self.whole.part_link(self.index)

    @property
    def ratio(self) -> str | None:  # type: ignore[override]
        return self.whole.ratio

    @property
    def intercept_absorbed_by(self) -> str | None:  # type: ignore[override]
        return self.whole.intercept_absorbed_by

    @property
    def normal_aux(self) -> bool:  # type: ignore[override]
        return self.whole.normal_aux

    @property
    def n_aux(self) -> int:
        return self.whole.n_aux

    def encode(self, table: Table, column: str) -> Response:
        return self.whole.encode(table, column)

    def describe(self, column: str) -> str:
        return f"{self.whole.parts[self.index]}, of {self.whole.describe(column)}"

    def _with_others(self, response: Response, eta: Tensor) -> Tensor:
        xp, count = namespace(eta), len(self.whole.predictors)
        result = xp.stack([eta] * count)
        for k in set(range(count)) - {self.index}:
            result[k] = response.arrays[f"_eta{k}"]
        return result

    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
        found = self.whole.log_likelihood(response, self._with_others(response, eta), aux)
        if isinstance(found.by_aux, AuxSlopes):
            found = found._replace(by_aux=_OwnSlopes(found.by_aux, self.index, len(self.whole.predictors)))
        return found._replace(by_eta=found.by_eta[self.index])

    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        return self.whole.own_curvature(response, self._with_others(response, eta), aux, self.index)

    def aux_start(self, response: Response, offset: Array) -> Array:
        return self.whole.aux_start(response, np.atleast_2d(offset))
