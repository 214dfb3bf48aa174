"""What a family says about an outcome."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.util.arrays import Array, Tensor, namespace
from semireg.util.records import Record


class Score(NamedTuple):
    """Each row's log-likelihood, and its derivatives by ``eta`` and by each auxiliary parameter."""

    value: Tensor
    eta: Tensor
    aux: tuple[Tensor, ...] = ()


class Family(Record):
    """A likelihood, with its link and the reading of its outcome column.

    ``eta`` is the link scale, (rows, draws); ``y`` is (rows, 1); ``aux`` holds the logs of the
    family's positive parameters, (parameters, draws). ``score`` and ``curvature`` take NumPy arrays
    or torch tensors, so that networks and GPUs use the same likelihood as everything else.
    """

    name: ClassVar[str]
    link: ClassVar[str]
    ratio: ClassVar[str | None] = None  # what an exponentiated coefficient is called
    parameters: ClassVar[tuple[str, ...]] = ()  # the positive parameters beside the link scale
    nodes: ClassVar[int] = 15  # quadrature points that integrate out a random intercept
    least_squares: ClassVar[bool] = False  # whether the one auxiliary parameter is a residual SD

    @classmethod
    def learn(cls, table: Table, column: str, event: Any) -> Self:
        """The family for this outcome column."""
        refuse_event(cls.name, event)
        return cls()

    @property
    def n_aux(self) -> int:
        """The number of auxiliary parameters."""
        return len(self.parameters)

    @property
    def classes(self) -> int:
        """How many numbers make up a prediction."""
        return 1

    @abstractmethod
    def encode(self, table: Table, column: str) -> Array:
        """The outcome as numbers, or an error if it does not suit the family."""

    @abstractmethod
    def score(self, y: Tensor, eta: Tensor, aux: Tensor) -> Score: ...

    @abstractmethod
    def curvature(self, y: Tensor, eta: Tensor, aux: Tensor) -> Tensor:
        """Minus the second derivative of the log-likelihood by ``eta``."""

    @abstractmethod
    def inverse_link(self, eta: Array) -> Array: ...

    @abstractmethod
    def level(self, y: Array, offset: Array) -> float:
        """A constant on the link scale that fits the outcome."""

    def unit(self, y: Array, offset: Array) -> float:
        """The size of an ordinary effect on the link scale; it sets the scale of default priors."""
        return 1.0

    def start(self, y: Array, offset: Array) -> Array:
        """Rough values of the auxiliary parameters."""
        return np.zeros(self.n_aux)

    def scales(self, aux: Array, intercept: Array) -> dict[str, Array]:
        """The parameters that ``Fit.scales`` shows, for each draw."""
        return dict(zip(self.parameters, np.exp(aux), strict=True))

    def mean(self, eta: Array, aux: Array, spread: Array | None = None) -> Array:
        """The expected outcome, averaged over a normal intercept with SD ``spread`` (draws,)."""
        if spread is None:
            return self._conditional_mean(eta, aux)
        # The trapezoid rule converges geometrically here, also for SDs at which Gauss-Hermite fails.
        step = max(min(0.8, 1.2 / (float(spread.max()) + 1e-9)), 0.05)
        points = np.arange(-np.ceil(6 / step), np.ceil(6 / step) + 1) * step
        weights = np.exp(-(points**2) / 2)
        total = sum(
            w * self._conditional_mean(eta + z * spread, aux) for z, w in zip(points, weights, strict=True)
        )
        return total / weights.sum()

    def _conditional_mean(self, eta: Array, aux: Array) -> Array:
        return self.inverse_link(eta)

    def outcome_quantile(self, probability: float, eta: Array, sd: Array, aux: Array, aux_sd: Array) -> Array:
        """A quantile of a new outcome for each row, whose link scale is N(eta, sd^2)."""
        raise SemiregError(
            f"interval='prediction' is for Gaussian and count outcomes, not {self.name}. Use interval=True."
        )

    def describe(self, column: str) -> str:
        """What is modelled, for the summary."""
        return f"mean of {column}"


def refuse_event(family: str, event: Any) -> None:
    if event is not None:
        raise SemiregError(f"event={event!r} applies to family='bernoulli', not to {family!r}. Leave it out.")


def logistic(t: Tensor) -> tuple[Tensor, Tensor]:
    """``log(1 + exp(t))`` and its derivative, from one exponential that cannot overflow in float32."""
    xp = namespace(t)
    capped = t.clip(max=80.0)
    u = xp.exp(capped)
    softplus = xp.log1p(u)
    softplus += t - capped
    return softplus, u / (1 + u)


def expit(t: Array) -> Array:
    """Twice as fast as SciPy's, which does not use vector instructions."""
    return 1 / (1 + np.exp(np.minimum(-t, 700.0)))


def logistic_slope(t: Tensor) -> Tensor:
    u = namespace(t).exp(-abs(t))
    return u / (1 + u) ** 2
