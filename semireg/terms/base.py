"""What every term offers, and what it may use while it learns."""

from dataclasses import dataclass
from typing import Any, Protocol

from semireg.data.table import Table
from semireg.inference.regression import Block, Regression
from semireg.util.arrays import Array


@dataclass(frozen=True)
class Columns:
    """A term on some rows: its effect on the link scale is ``offset + values @ weights``.

    Shapes: ``values`` is (rows, weights), ``offset`` (rows,). For an ensemble, ``values`` is the
    mean of ``members``, (members, rows, weights), whose disagreement widens prediction intervals.
    ``novelty`` scores each row's inputs against the training rows; above 1 is flagged.
    """

    values: Array
    offset: Array | float = 0.0
    members: Array | None = None
    novelty: Array | None = None
    member_offsets: Array | float = 0.0  # (members, rows), where the members' offsets differ


@dataclass(frozen=True)
class FitContext:
    """The training rows, as a term sees them.

    ``regression`` holds the outcome, the family and the terms learnt so far, one row for each row of
    ``table``. Its first ``len(sources)`` columns are the linear terms', centred and scaled, and
    ``sources`` names the data columns behind each (none for the intercept). No split may separate
    rows with the same ``groups`` code.
    """

    table: Table
    regression: Regression
    sources: tuple[frozenset[str], ...]
    groups: Array | None
    method: str
    seed: int
    device: Any
    progress: bool
    n_jobs: int | None
    restarts: int


class Term(Protocol):
    """A fitted term: a record that holds no training rows."""

    @property
    def label(self) -> str:
        """The term as the formula has it."""

    @property
    def kind(self) -> str:
        """Its kind in the summary, such as "complex intercept"."""

    @property
    def covers(self) -> str:
        """Which of its weights the posterior covers, for the summary."""

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The priors of its columns, in their order."""

    def columns(self, table: Table) -> Columns: ...


class Learner(Protocol):
    """A term whose arguments and data are checked, and whose long work is still to do."""

    def learn(self, context: FitContext) -> tuple[Term, Columns]:
        """Return the fitted term, and its columns on the training rows."""
