"""What a method is given, and what it returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar

from semireg.families import Family
from semireg.inference.laplace import Laplace
from semireg.inference.posterior import Posterior
from semireg.util.arrays import Array, Device
from semireg.util.notices import Notice
from semireg.util.registry import Registry

_NETWORK_STARTS = 3


class DefaultPrior(Enum):
    """The prior on linear coefficients that the user has said nothing about."""

    WEAK = auto()
    FLAT = auto()
    ARD = auto()  # a precision for each input, which the evidence sets


@dataclass(frozen=True)
class Run:
    """The options of ``fit`` that say how to compute, not what."""

    seed: int
    device: Device
    progress: bool
    n_jobs: int | None


@dataclass(frozen=True)
class Solution:
    """``sampler`` holds a value for each draw, such as whether it diverged.

    A method that gives the random effects' covariances no posterior returns the ``refitted`` approximation on
    which its covariance rests. Its intervals then get between-group degrees of freedom.
    """

    posterior: Posterior
    diagnostics: dict[str, float]
    converged: bool
    notices: tuple[Notice, ...] = ()
    sampler: dict[str, Array] = field(default_factory=dict)
    refitted: Laplace | None = None


class Method(ABC):
    """Settings for turning a regression's Laplace approximation into a posterior."""

    name: ClassVar[str]
    default_prior: ClassVar[DefaultPrior] = DefaultPrior.WEAK
    samples_scales: ClassVar[bool] = True  # whether learnt prior SDs are parameters, not estimates

    @property
    @abstractmethod
    def title(self) -> str:
        """The method and its settings, for the summary."""

    @property
    def network_starts(self) -> int:
        """How many random starts an ``mlp()`` is trained from."""
        return _NETWORK_STARTS

    def check(self, family: type[Family]) -> None:  # noqa: B027
        """Raise now, before any long work, if the method cannot run here."""

    @abstractmethod
    def solve(self, laplace: Laplace, run: Run) -> Solution: ...


METHODS = Registry[Method]("method")
