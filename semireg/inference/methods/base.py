"""What a method is given, and what it returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from semireg.inference.laplace import Laplace
from semireg.inference.posterior import Posterior
from semireg.util.arrays import Array


@dataclass(frozen=True)
class Run:
    seed: int
    device: Any
    progress: bool
    n_jobs: int | None


@dataclass(frozen=True)
class Solution:
    """``sampler`` holds a value for each draw, such as whether it diverged."""

    posterior: Posterior
    diagnostics: dict[str, float]
    converged: bool
    warnings: tuple[str, ...] = ()
    sampler: dict[str, Array] = field(default_factory=dict)


class Method(ABC):
    """Settings for turning a regression's Laplace approximation into a posterior."""

    name: ClassVar[str]
    default_prior: ClassVar[str] = "weak"  # on linear coefficients; or "flat" or "ard"
    samples_scales: ClassVar[bool] = True  # whether learnt prior SDs are parameters, not estimates

    @property
    @abstractmethod
    def title(self) -> str:
        """The method and its settings, for the summary."""

    def check(self) -> None:  # noqa: B027
        """Raise now, before any long work, if the method cannot run here."""

    @abstractmethod
    def solve(self, laplace: Laplace, run: Run) -> Solution: ...
