"""The one model that methods see: columns in blocks, each with a Gaussian prior."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from semireg.families.base import Family
from semireg.util.arrays import Array
from semireg.util.records import Record


class Block(Record, tag="block"):
    """Columns whose weights are independent N(0, sd^2).

    A fixed block has ``sd = scale``. A learnt block's ``sd`` is a parameter with a half-t prior of
    that scale; where it is estimated, it stays above ``floor``.
    """

    name: str
    size: int
    scale: float
    learnt: bool = False
    floor: float = 0.0


@dataclass(frozen=True)
class Regression:
    """``y ~ family(offset + design @ w + intercept[group])``.

    A parameter vector is ``w``, then the logs of the family's parameters, then the log SD of the
    intercepts if there is a ``group``; those intercepts are integrated out. The blocks cover the
    columns in order and give the prior of ``mixing @ w - centre``, where ``mixing`` and ``centre``
    act on the leading, linear, columns and so let a prior be stated in the user's units.
    """

    family: Family
    y: Array
    design: Array
    offset: Array
    blocks: tuple[Block, ...]
    mixing: Array
    centre: Array
    start: Array  # linear weights that fit a constant
    unit: float
    group: Array | None = None

    @property
    def width(self) -> int:
        return self.design.shape[1]

    @cached_property
    def aux_start(self) -> Array:
        """Rough values of the parameters after ``w``."""
        start = self.family.start(self.y, self.offset)
        return start if self.group is None else np.append(start, np.log(self.unit))

    @property
    def spans(self) -> list[slice]:
        """Each block's columns."""
        ends = np.cumsum([0, *(block.size for block in self.blocks)]).tolist()
        return [slice(*ends[i : i + 2]) for i in range(len(self.blocks))]

    def extend(self, values: Array, offset: Array | float, blocks: tuple[Block, ...]) -> Regression:
        """This regression with one more term."""
        design = np.hstack([self.design, values]) if values.shape[1] else self.design
        return replace(self, design=design, offset=self.offset + offset, blocks=self.blocks + blocks)
