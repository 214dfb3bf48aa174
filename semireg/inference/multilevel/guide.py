"""Where to put each group's quadrature nodes under many draws, and how many it needs."""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval

from semireg.inference.layout import Layout
from semireg.inference.multilevel import stacks
from semireg.inference.multilevel.moments import Moments
from semireg.util.arrays import Array, Rows

# An axis's nodes, as a polynomial in the SD that it gives the link scale: the wider an integrand is there,
# the further it is from normal. Fixed nodes need fewer, since the stand-in corrects their error at the mode.
ADAPTIVE_NODES, _FIXED_NODES = (5.0, 6.0, 6.0), (2.0, 3.0, 3.0)
_STEADY = 0.15  # the typical move of a group's effects between draws, in their SDs


class Guide(NamedTuple):
    """The effects' ``moments`` at the mode, from which the search for their modes starts under each draw.

    Where ``is_steady``, a group's spherical effects move so little between draws that its nodes stay fixed.
    Other groups get this ``share`` of the nodes that their ``widths``, (effects, groups), would ask for.
    """

    moments: Moments
    is_steady: Array
    widths: Array
    share: float = 1.0

    def for_laplace(self) -> Guide:
        """With a single node, at each group's mode."""
        return self._replace(is_steady=np.zeros_like(self.is_steady), share=0.0)

    @property
    def is_laplace(self) -> bool:
        return not self.share

    def take(self, groups: Rows) -> Guide:
        return Guide(self.moments.take(groups), self.is_steady[groups], self.widths[:, groups], self.share)

    def nodes(self, groups: slice = slice(None)) -> Array:
        """How many each axis needs in these groups."""
        widths = pooled_widths(self.widths[:, groups])
        if self.is_steady[groups].all():
            return polyval(widths, _FIXED_NODES)
        return self.share * polyval(widths, ADAPTIVE_NODES)


def link_widths(factor: Array, root: Array, mean_squares: Array) -> Array:
    """The SD that each axis of ``factor @ root`` gives the link scale: (effects, groups, draws).

    ``mean_squares`` are those of the columns that the effects multiply.
    """
    spread = stacks.times(factor[:, :, None], root)
    return np.sqrt(np.nan_to_num((spread * stacks.times(mean_squares, spread)).sum(0)).clip(0))


def pooled_widths(widths: Array) -> Array:
    """Over the last axis. The widest count most, since quadrature's error grows with the fourth power."""
    return (widths**4).mean(-1) ** 0.25


def is_steady(moments: Moments, layout: Layout, mode: Array, moves: Array) -> Array:
    """Whether the first grouping's spherical effects keep their mean and their spread under these moves."""
    covariance, span = layout.covariances[0], layout.covariance_spans[0]
    stretches = np.tensordot(covariance.at(mode[span]).spherical_slopes, moves[:, span], (0, 1))
    shifts = moments.slope @ moves.T - stacks.apply(stretches[:, :, None], moments.mean[..., None])
    shifts = stacks.apply(stacks.transposed(stacks.inverse_root(moments.covariance))[..., None], shifts)
    informed = stacks.identity_like(moments.covariance) - moments.covariance
    spreads = stacks.times(stretches[:, :, None], informed[..., None])
    return ((shifts**2).sum(0) + (spreads**2).sum((0, 1))).mean(1) < _STEADY**2
