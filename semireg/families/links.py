"""Links between a mean and the scale on which a model's terms add up."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from semireg.util.arrays import Array, Tensor, namespace

TINY = float(np.finfo(float).eps)  # a probability nearer than this to 0 or 1 is rounding
_LARGEST_EXPONENT = 80.0  # exp() of this is finite in float32
_LARGEST_DOUBLE_EXPONENT = 700.0


@dataclass(frozen=True)
class Link:
    """``forward`` takes a mean to the link scale, and ``inverse`` back. Both rise.

    ``scale`` labels that scale in figures. If ``is_linear``, the mean of the link scale gives the mean.
    """

    name: str
    scale: str
    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    is_linear: bool = False


@dataclass(frozen=True, kw_only=True)
class CanonicalLink(Link):
    """The link of an exponential family, whose ``variance`` of the mean is also the inverse's slope."""

    variance: Callable[[Array], Array]


def capped_exp(t: Tensor) -> Tensor:
    return namespace(t).exp(t.clip(max=_LARGEST_EXPONENT))


def expit(t: Array) -> Array:
    """Twice as fast as SciPy's, which does not use vector instructions."""
    return 1 / (1 + np.exp(np.minimum(-t, _LARGEST_DOUBLE_EXPONENT)))


def softplus_and_slope(t: Tensor) -> tuple[Tensor, Tensor]:
    """``log(1 + exp(t))`` and its derivative, from one exponential that cannot overflow in float32."""
    xp = namespace(t)
    capped = t.clip(max=_LARGEST_EXPONENT)
    u = xp.exp(capped)
    total = 1 + u
    # This is ``log1p(u)`` to the last digit, in a third of its time: it adds back what ``total`` rounded off.
    softplus = xp.log(total)
    softplus += (u - (total - 1)) / total
    softplus += t - capped
    return softplus, u / total


def logistic_density(t: Tensor) -> Tensor:
    u = namespace(t).exp(-abs(t))
    return u / (1 + u) ** 2


IDENTITY = CanonicalLink("identity", "mean", np.asarray, np.asarray, is_linear=True, variance=np.ones_like)
LOG = CanonicalLink(
    "log", "log rate", lambda mean: np.log(mean.clip(1e-300)), capped_exp, variance=np.asarray
)
LOGIT = CanonicalLink(
    "logit", "log odds", lambda p: logit(p.clip(TINY, 1 - TINY)), expit, variance=lambda p: p * (1 - p)
)
