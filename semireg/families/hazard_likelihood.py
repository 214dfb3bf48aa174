"""The log-likelihood of times to events under a ``Baseline``, with its derivatives."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from semireg.families.base import AuxSlopes, StanCode
from semireg.families.baseline import Baseline, Hazards, Place
from semireg.families.links import capped_exp
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor, as_indices, namespace, summing

# The names of a response's places on the grid. Without delayed entry it has none for the entry.
EXIT, ENTRY = ("_exit_cell", "_exit_into"), ("_entry_cell", "_entry_into")
STRATUM = "_stratum"


def stan_code(eta: str) -> StanCode:
    """``eta`` is the Stan expression for the predictor of cause ``k``."""
    return StanCode(
        f"""
        int n_cells = rows(widths), n_strata = sizes[2], n_basis = sizes[3];
        for (k in 1:sizes[1]) {{
          vector[n_strata * n_cells] log_rate, rate, before;
          for (s in 1:n_strata) {{
            int curve = (k - 1) * n_strata + s - 1, first = (s - 1) * n_cells + 1, last = s * n_cells;
            log_rate[first:last] =
              to_matrix(segment(basis, curve * n_cells * n_basis + 1, n_cells * n_basis), n_cells, n_basis)
              * segment(aux, curve * n_basis + 1, n_basis);
            rate[first:last] = exp(log_rate[first:last]);
            before[first:last] = cumulative_sum(rate[first:last] .* widths) - rate[first:last] .* widths;
          }}
          vector[rows(weights)] exposure = before[exit_cell] + rate[exit_cell] .* exit_into;
          if (size(entry_cell) > 0) exposure -= before[entry_cell] + rate[entry_cell] .* entry_into;
          target += dot_product(segment(events, (k - 1) * rows(weights) + 1, rows(weights)),
                                {eta} + log_rate[exit_cell])
                    - dot_product(weights, exp({eta}) .* exposure);
        }}
        """,
        vectors=("widths", "basis", "events", "exit_into", "entry_into"),
        indices=("sizes", "exit_cell", "entry_cell"),
    )


@dataclass(frozen=True)
class CauseLikelihood:
    """One cause on some rows. ``basis`` and ``hazards`` are those of its strata."""

    basis: Tensor
    widths: Tensor
    hazards: Hazards
    exit: Place
    entry: Place | None
    is_event: Tensor
    eta: Tensor

    @classmethod
    def each(cls, baseline: Baseline, response: Response, etas: Tensor, aux: Tensor) -> list[CauseLikelihood]:
        """``etas`` has an entry for each cause."""
        (basis, widths), hazards, arrays = baseline.arrays_like(aux), baseline.hazards(aux), response.arrays
        exit, *entry = (
            Place(as_indices(arrays[cell][:, 0]), arrays[into])
            for cell, into in (EXIT, ENTRY)
            if cell in arrays
        )
        found, strata = [], len(basis) // len(etas)
        for cause, eta in enumerate(etas):
            own = slice(cause * strata, (cause + 1) * strata)
            curves = Hazards(*(array[own] for array in hazards))
            found.append(
                cls(
                    basis[own],
                    widths,
                    curves,
                    exit,
                    entry[0] if entry else None,
                    response.value == cause + 1,
                    eta,
                )
            )
        return found

    @cached_property
    def relative(self) -> Tensor:
        return capped_exp(self.eta)

    @cached_property
    def expected(self) -> Tensor:
        """Each row's cumulative hazard over its time at risk, which is also the curvature."""
        return self.relative * self._integral(self.hazards.rate, self.hazards.before)

    def value(self) -> Tensor:
        return self.is_event * (self.eta + _at(self.hazards.log, self.exit)) - self.expected

    def by_eta(self) -> Tensor:
        return self.is_event * 1 - self.expected

    def _integral(self, rate: Tensor, before: Tensor) -> Tensor:
        """From each row's entry to its exit."""
        total = _at(rate, self.exit) * self.exit.into + _at(before, self.exit)
        if self.entry:
            total -= _at(rate, self.entry) * self.entry.into + _at(before, self.entry)
        return total

    def by_aux(self) -> Iterator[Tensor]:
        strata, cells, size = self.basis.shape
        for stratum in range(strata):
            inside = (self.exit.cell // cells == stratum)[:, None]
            for j in range(size):
                column = self.basis[..., j, None]
                rate = self.hazards.rate * column
                before = (rate * self.widths).cumsum(1) - rate * self.widths
                yield inside * (
                    self.is_event * _at(column, self.exit) - self.relative * self._integral(rate, before)
                )

    def aux_total(self, weights: Tensor) -> Tensor:
        """Summing the rows by cell first spares a pass over them for each weight."""
        return self._by_weight(self._by_cell(0, weights * self.is_event) - self._expected_by_cell(weights))

    def aux_information(self, weights: Array, design: Array) -> tuple[Array, Array]:
        among = self.basis.mT @ (self._expected_by_cell(weights) * self.basis)
        return block_diag(*among), self._by_weight(self._expected_by_cell(weights * design))

    @cached_property
    def _summing(self) -> list[Tensor]:
        """For the exit, and for any entry."""
        count = len(self.basis) * len(self.widths)
        return [summing(place.cell, count) for place in (self.exit, self.entry) if place]

    def _by_cell(self, end: int, values: Tensor) -> Tensor:
        return (self._summing[end] @ values).reshape(len(self.basis), len(self.widths), -1)

    def _expected_by_cell(self, weights: Tensor) -> Tensor:
        risk = weights * self.relative

        def time_before(end: int, place: Place) -> Tensor:
            rows = self._by_cell(end, risk)
            return self.widths * (rows.sum(1)[:, None] - rows.cumsum(1)) + self._by_cell(
                end, risk * place.into
            )

        return self.hazards.rate * (
            time_before(0, self.exit) - (time_before(1, self.entry) if self.entry else 0)
        )

    def _by_weight(self, by_log_rate: Tensor) -> Tensor:
        return (self.basis.mT @ by_log_rate).reshape(-1, by_log_rate.shape[-1])


def _at(curves: Tensor, place: Place) -> Tensor:
    return curves.reshape(-1, curves.shape[-1])[place.cell]


@dataclass(frozen=True)
class BaselineSlopes(AuxSlopes):
    causes: list[CauseLikelihood]

    def __iter__(self) -> Iterator[Tensor]:
        return (slope for cause in self.causes for slope in cause.by_aux())

    def total(self, weights: Tensor) -> Tensor:
        return namespace(weights).vstack([cause.aux_total(weights) for cause in self.causes])

    def information(self, weights: Array, designs: list[Array]) -> tuple[Array, list[Array]]:
        each = [cause.aux_information(weights, x) for cause, x in zip(self.causes, designs, strict=True)]
        among, across = zip(*each, strict=True)
        # A cause's columns do not bear on the other causes' baselines.
        padded = [np.vstack([own * (j == k) for j in range(len(across))]) for k, own in enumerate(across)]
        return block_diag(*among), padded
