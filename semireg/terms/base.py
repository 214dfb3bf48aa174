"""What every term offers: a ``Learner`` before fitting, and a ``Term`` after."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from semireg.data.table import Table
from semireg.families import Family
from semireg.formula.call import Call, Signature
from semireg.formula.expression import Expression
from semireg.formula.parser import Formula
from semireg.inference.laplace import Guess
from semireg.inference.methods.base import Method, Run
from semireg.inference.regression import Block, Regression
from semireg.terms.coding import check_width
from semireg.util.arrays import Array
from semireg.util.notices import Notice
from semireg.util.records import Record
from semireg.util.registry import Registry
from semireg.vision.networks.sharing import Features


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
    strata: Array | None = None  # each row's, if the term has a baseline hazard for each

    def disagreement(self, weights: Array) -> Array:
        """The SD of the term's effect among its ensemble's members."""
        if self.members is None or len(self.members) < 2:
            return np.zeros(len(self.values))
        return (self.member_offsets + self.members @ weights).std(0, ddof=1)


class Description(NamedTuple):
    """A row of the summary's table of terms.

    ``kind`` says what the term is, in a clinician's words. ``covers`` completes "Intervals cover ...", if
    that needs saying.
    """

    label: str
    kind: str
    covers: str = ""


class Relevance(NamedTuple):
    """An input's prior precision per SD, and its number of effective parameters."""

    alpha: float
    gamma: float

    @classmethod
    def joined(cls, each: Sequence[Relevance]) -> Relevance:
        """Over several linear predictors."""
        return cls(min(one.alpha for one in each), max(one.gamma for one in each))


class Term(Record):
    """A fitted term, which holds no training rows.

    ``label`` is the term as the formula has it, and ``blocks`` are the priors of its columns, in their order.
    A method's ``gamma`` and ``sds`` have each block's effective number of parameters and its prior SD.
    """

    label: str
    blocks: tuple[Block, ...]

    @property
    @abstractmethod
    def expressions(self) -> tuple[Expression, ...]:
        """What it computes from the table's numbers and levels."""

    @abstractmethod
    def columns(self, table: Table) -> Columns:
        """The term on any rows. A row's columns must not depend on the other rows."""

    def moving(self, table: Table, names: Collection[str]) -> Columns:
        """What changes with these data columns. Changes in ``columns`` are those in it, times ``basis``."""
        return self.columns(table)

    def basis(self, names: Collection[str]) -> Array:
        """(columns of ``moving``, weights)"""
        return np.eye(self.width)

    @abstractmethod
    def describe(self, gamma: Array) -> list[Description]: ...

    @property
    def bare(self) -> Term:
        """The term itself, without what routes it to some of several linear predictors."""
        return self

    @property
    def width(self) -> int:
        return sum(block.size for block in self.blocks)

    @property
    def image_columns(self) -> tuple[str, ...]:
        return ()

    def image_digests(self, table: Table) -> Array | None:
        """A digest of each row's image as the term sees it, by which a fit recognises its training rows."""
        return None

    def on_device(self, device: str) -> Self:
        """The term with any networks running on this torch device."""
        return self

    @cached_property
    def inputs(self) -> frozenset[str]:
        """The data columns that it reads."""
        return frozenset(self.image_columns).union(*(e.columns for e in self.expressions))

    @property
    def interactions(self) -> list[frozenset[str]]:
        """Sets of columns whose effects depend on each other's values."""
        return [self.inputs]

    @property
    def has_test(self) -> bool:
        """Whether ``anova`` may test its weights: not if its columns were fitted to the outcome."""
        return True

    @property
    def is_screened(self) -> bool:
        """Whether the outcome chose its columns, so that held-out predictions must choose them again."""
        return False

    @property
    def converged(self) -> bool:
        """Whether any training of its own converged."""
        return True

    @property
    def notices(self) -> tuple[Notice, ...]:
        return ()

    @property
    def disclosures(self) -> tuple[str, ...]:
        """What a file would reveal of single patients, where only the fitted term can tell."""
        return ()

    @property
    def contribution_labels(self) -> list[str]:
        """The names of its parts in ``Fit.effects``."""
        return [self.label]

    def contributions(self, table: Table) -> Iterator[Columns]:
        """Those parts, each measured from its training mean."""
        if self.contribution_labels:
            yield self.columns(table)

    def relevance(self, gamma: Array, sds: Array) -> dict[str, Relevance]:
        """The inputs that have a precision of their own under ARD."""
        return {}

    def has_pruned(self, column: str, gamma: Array) -> bool:
        """Whether the evidence switched off its every path from this one of its inputs."""
        return False


class Learnt(NamedTuple):
    term: Term
    columns: Columns  # on the training rows


@dataclass(frozen=True)
class FitContext:
    """The training rows and the model so far, as a term sees them while it learns.

    ``regression`` holds the outcome, the family and the terms in ``learnt``, one row for each row of
    ``table``. Its leading columns are the linear terms', centred and scaled, and ``linear_inputs`` names the
    data columns behind each (none for the intercept). No split may separate rows of one ``groups`` code.
    A term that has had to fit ``regression`` may leave a ``guess``, which shortens the final fit.
    """

    table: Table
    regression: Regression
    groups: Array | None
    method: Method
    run: Run
    prior: object  # the user's ``prior=``
    linear_inputs: tuple[frozenset[str], ...] = ()
    learnt: tuple[Learnt, ...] = ()
    guess: Guess | None = None

    def take(self, rows: Array) -> FitContext:
        """For a term to learn again from some of the rows. The terms so far stay in ``regression``."""
        groups = None if self.groups is None else np.unique(self.groups[rows], return_inverse=True)[1]
        table, regression = self.table.take(rows), self.regression.take(rows)
        return replace(self, table=table, regression=regression, groups=groups, learnt=())

    def add(self, term: Term, columns: Columns, regression: Regression | None = None) -> FitContext:
        """With one more term. Its ``columns`` join the regression, unless it gives a new ``regression``."""
        if regression is None:
            check_width("the model", self.table.size, self.regression.width + term.width)
            regression = self.regression.extend(columns.values, columns.offset, term.blocks)
        return replace(self, regression=regression, learnt=(*self.learnt, Learnt(term, columns)), guess=None)


class Stage(IntEnum):
    """The order in which terms learn. Each sees the regression on those before it."""

    OFFSET = auto()
    LINEAR = auto()
    BASIS = auto()  # columns that are known in advance, as a spline's are
    NETWORK = auto()
    IMAGE = auto()
    RANDOM = auto()


class Learner(ABC):
    """A term whose arguments are checked, and whose long work is still to do.

    ``name`` is its function in a formula, and ``signature`` tells the formula how to read its arguments.
    """

    name: ClassVar[str]
    signature: ClassVar[Signature] = Signature()
    stage: ClassVar[Stage] = Stage.BASIS
    serves_all_predictors: ClassVar[bool] = False  # whether it learns once for several linear predictors

    @classmethod
    def prepare(cls, formula: Formula, table: Table, family: Family) -> list[Self]:
        """Check the formula's terms of this kind against the training rows, quickly."""
        raise NotImplementedError(f"{cls.__name__} stands for no term of a formula.")

    @property
    def products(self) -> list[tuple[Expression, ...]]:
        """The factors of each thing that it estimates, from which a fit learns what a file would reveal."""
        return []

    def load(self, progress: bool) -> Learner:
        """Read files and fetch weights. All terms do this before any is trained, so no mistake waits."""
        return self

    @property
    def image_digests(self) -> Array | None:
        """Once loaded: a digest of each row's images."""
        return None

    @property
    def image_links(self) -> Array | None:
        """Once loaded: numbers that are equal where rows share an image. No split separates such rows."""
        return None

    @property
    def memorises(self) -> bool:
        """Whether the training rows' columns come from networks that trained on those rows' images."""
        return False

    def shared_features(self, run: Run) -> tuple[Features, ...]:
        """Work that depends on no outcome and no other row, which a workflow does once for all its fits."""
        return ()

    @abstractmethod
    def learn(self, context: FitContext) -> FitContext:
        """Return ``context.add(term, columns)``."""


class CallLearner(Learner):
    """The usual kind, where each call in the formula is one term."""

    @classmethod
    def prepare(cls, formula: Formula, table: Table, family: Family) -> list[Self]:
        return [cls.from_call(call, table) for call in formula.calls_to(cls.name)]

    @classmethod
    @abstractmethod
    def from_call(cls, call: Call, table: Table) -> Self: ...


TERMS = Registry[Learner]("term")


def signatures() -> Mapping[str, Signature]:
    """What the formula's parser needs to know of the terms."""
    return {name: kind.signature for name, kind in TERMS.items()}
