"""The one model that methods see: columns in blocks, each with a Gaussian prior."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from semireg.families.base import Family
from semireg.families.one_predictor import OnePredictor, with_predictors
from semireg.families.response import Response
from semireg.inference.layout import Layout
from semireg.inference.multilevel.grouping import Grouping
from semireg.util.arrays import Array, Rows, spans
from semireg.util.records import Record, require

MAX_COLUMNS = 2_000
_FIRST_SD = 0.7  # of a random effect, in effect scales


class Block(Record, tag="block"):
    """Columns whose weights are independent N(0, sd^2), and which add to one of the family's predictors.

    A fixed block has ``sd = scale``. A learnt block's ``sd`` is a parameter with a half-t prior of
    that scale; where it is estimated, it stays above ``floor``. Where rows are clustered, the noise in the
    weights is ``design_effect`` times what the likelihood says, and a learnt SD allows for that.
    """

    name: str
    size: int
    scale: float
    learnt: bool = False
    floor: float = 0.0
    predictor: int = 0
    design_effect: float = 1.0

    def validate(self) -> None:
        require(0 <= self.size <= MAX_COLUMNS and self.predictor >= 0, "blocks")


def membership(family: Family, blocks: Sequence[Block]) -> Array:
    """Marks each predictor's columns: (predictors, columns)."""
    owner = np.repeat([block.predictor for block in blocks], [block.size for block in blocks])
    return owner == np.arange(len(family.predictors))[:, None]


def link_scale(family: Family, members: Array, values: Array, weights: Array) -> Array:
    """``values @ weights``; for a family with several predictors, stacked by their ``members``."""
    if not family.multi_predictor:
        return values @ weights
    return np.stack([values[..., own] @ weights[own] for own in members])


@dataclass(frozen=True)
class Regression:
    """``response ~ family(offset + design @ w + random effects)``; ``layout`` orders its parameters.

    The blocks cover the columns in order. With several linear predictors, each sums the columns of its own
    blocks, and ``offset`` has a row for each. The effects of the ``groupings``, the largest first, are no
    parameters: the likelihood integrates them out.

    For the leading, linear, columns the blocks give the prior of ``prior_map @ w - prior_mean``. That lets a
    prior be stated in the user's units. The prior of the family's log parameters is multiplied by
    ``exp(aux_tilt @ aux)``.
    """

    family: Family
    response: Response
    design: Array
    offset: Array
    blocks: tuple[Block, ...]
    prior_map: Array
    prior_mean: Array
    start: Array  # linear weights that fit a constant
    effect_scale: float
    groupings: tuple[Grouping, ...] = ()
    aux_tilt: Array | float = 0.0

    @classmethod
    def empty(cls, family: Family, response: Response) -> Regression:
        """The regression with no term yet."""
        rows, none = len(response), np.empty(0)
        offset = np.zeros((len(family.predictors), rows) if family.multi_predictor else rows)
        return cls(family, response, np.empty((rows, 0)), offset, (), np.eye(0), none, none, 1.0)

    @property
    def width(self) -> int:
        return self.design.shape[1]

    @property
    def group(self) -> Array | None:
        """Each row's group in the largest grouping."""
        return self.groupings[0].codes if self.groupings else None

    @cached_property
    def layout(self) -> Layout:
        return Layout(
            len(self.prior_mean),
            self.width,
            self.family.n_aux,
            tuple(own.covariance for own in self.groupings),
            self.family.normal_aux,
        )

    @cached_property
    def scales_start(self) -> Array:
        """Rough values of the parameters after the weights."""
        layout, start = self.layout, np.zeros(self.layout.size)
        start[layout.aux] = self.family.aux_start(self.response, self.offset)
        start[layout.log_sds] = np.log(_FIRST_SD * self.effect_scale)
        return start[layout.scales]

    @cached_property
    def scale_powers(self) -> Array:
        """The prior of each parameter after the weights is half-t, times the parameter to this power."""
        powers = np.zeros(self.layout.size)
        powers[self.layout.aux] = self.family.aux_prior_power + self.aux_tilt
        return powers[self.layout.scales]

    @property
    def spans(self) -> list[slice]:
        """Each block's columns."""
        return spans(block.size for block in self.blocks)

    @cached_property
    def predictor_columns(self) -> tuple[Rows, ...]:
        """Each linear predictor's columns."""
        if not self.family.multi_predictor:
            return (slice(None),)
        each = map(np.flatnonzero, self.membership)  # slices are far quicker, where they serve
        return tuple(
            slice(own[0], own[-1] + 1) if len(own) and np.ptp(own) < len(own) else own for own in each
        )

    @cached_property
    def membership(self) -> Array:
        return membership(self.family, self.blocks)

    def link(self, parameters: Array) -> Array:
        """Each row's link scale, shaped as ``offset``, without the random effects."""
        return self.offset + link_scale(self.family, self.membership, self.design, parameters[: self.width])

    def one_predictor(self, k: int, mode: Array) -> Regression:
        """The regression of predictor ``k``, with the others held at ``mode``."""
        if not self.family.multi_predictor:
            return self
        own = self.membership[k]
        linear = own[self.layout.linear]
        return Regression(
            OnePredictor(self.family, k),
            with_predictors(self.response, self.link(mode)),
            self.design[:, own],
            self.offset[k],
            tuple(replace(block, predictor=0) for block in self.blocks if block.predictor == k),
            self.prior_map[np.ix_(linear, linear)],
            self.prior_mean[linear],
            self.start[linear],
            self.effect_scale,
        )

    def take(self, rows: Rows) -> Regression:
        """The same model and priors on some of the rows."""
        return replace(
            self,
            response=self.response[rows],
            design=self.design[rows],
            offset=self.offset[..., rows],
            groupings=tuple(own.take(rows) for own in self.groupings),
        )

    def extend(self, values: Array, offset: Array | float, blocks: tuple[Block, ...]) -> Regression:
        """This regression with one more term."""
        design = self.design
        if values.shape[1]:
            design = np.hstack([design, values]) if self.width else values
        return replace(self, design=design, offset=self.offset + offset, blocks=self.blocks + blocks)
