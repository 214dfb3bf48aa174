"""What a family says about an outcome. No other code knows one family from another."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import ClassVar, NamedTuple, Self

import numpy as np

from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.families.links import CanonicalLink, Link
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor
from semireg.util.records import Record
from semireg.util.registry import Registry

STRATA = "strata()"  # the name of the rows' strata among the outcome's columns
_MOST_STRATA = 10
# The trapezoid rule over a normal intercept, in its SDs: how far it reaches, and the limits of its step.
_REACH, _SHORTEST_STEP, _LONGEST_STEP = 6.0, 0.05, 0.8
_LINK_STEP = 1.2  # the longest step on the link scale, over which a logistic curve is still smooth


class Choices(NamedTuple):
    """What the user has said about the outcome's values."""

    event: object = None
    reference: object = None
    censored: object = None


class AuxSlopes(ABC):
    """Derivatives by many auxiliary parameters, whose total is quicker to find than each row's."""

    @abstractmethod
    def __iter__(self) -> Iterator[Tensor]: ...

    @abstractmethod
    def total(self, weights: Tensor) -> Tensor:
        """(parameters, draws), for ``weights`` that are (rows, 1) or (rows, draws)."""

    @abstractmethod
    def information(self, weights: Array, designs: list[Array]) -> tuple[Array, list[Array]]:
        """Minus the second derivatives at one draw: among the parameters, and by each predictor's columns."""


class LogLikelihood(NamedTuple):
    """Each row's log-likelihood, and its derivatives by ``eta`` and by each auxiliary parameter."""

    value: Tensor
    by_eta: Tensor
    by_aux: tuple[Tensor, ...] | AuxSlopes = ()

    def aux_totals(self, weights: Tensor) -> list[Tensor]:
        """The weighted sum of each of ``by_aux`` over the rows. ``weights`` is (rows,) or (rows, draws)."""
        if isinstance(self.by_aux, AuxSlopes):
            return list(self.by_aux.total(weights.reshape(len(weights), -1)))
        return [weights @ slope if weights.ndim == 1 else (weights * slope).sum(0) for slope in self.by_aux]


class StanCode(NamedTuple):
    """A family's part of the Stan program.

    ``model`` adds the log-likelihood, with its constants, to ``target``. It sees the vectors ``eta``, ``aux``
    and ``weights``, and the ``vectors`` and integer ``indices`` that ``Family.stan_data`` gives by name.

    ``plain`` may do the same more quickly, with one of Stan's GLM functions, where every row counts once. In
    place of ``eta`` it sees the matrix ``design``, its weights ``w`` and the offset ``shift``.
    """

    model: str
    vectors: tuple[str, ...] = ("value",)
    indices: tuple[str, ...] = ()
    plain: str = ""


class Family(Record):
    """A likelihood, with its link, the reading of its outcome column, and the scores that suit it.

    Shapes: ``eta``, the linear predictor, is (rows, draws), and the arrays of ``response`` are (rows, 1).
    ``aux`` holds the logs of the family's positive parameters, (parameters, draws). If ``multi_predictor``,
    ``eta``, its derivative and ``offset`` have a leading axis for ``predictors``, and the curvature has two.

    ``log_likelihood`` and ``curvature`` take NumPy arrays or torch tensors, so that networks and GPUs use the
    same likelihood as everything else. They leave the response's weights to their caller.
    """

    name: ClassVar[str]
    link: ClassVar[Link]
    stan: ClassVar[StanCode]
    metrics: ClassVar[tuple[str, ...]]  # the rows of ``evaluate``, from ``evaluation.metrics.METRICS``
    calibration_link: ClassVar[CanonicalLink | None]  # None if a prediction is not one mean

    ratio: ClassVar[str | None] = None  # what an exponentiated coefficient is called
    parameters: ClassVar[tuple[str, ...]] = ()  # the positive parameters beside the link scale
    aux_prior_share: ClassVar[float] = 1.0  # their half-t prior's scale, as a share of the usual one
    normal_aux: ClassVar[bool] = False  # whether ``aux`` are instead weights, with standard normal priors
    multi_predictor: ClassVar[bool] = False
    own_formulas: ClassVar[tuple[str, ...]] = ()  # the parts that do not share the main formula
    outcome_function: ClassVar[str | None] = None  # what joins the outcome's columns, if it has several
    choices: ClassVar[tuple[str, ...]] = ()  # those of ``Choices`` that apply
    variant_of: ClassVar[str | None] = None  # the family that users ask for, and get this one
    class_metrics: ClassVar[tuple[str, ...]] = ()  # scores of each class against the others
    assumptions: ClassVar[tuple[str, ...]] = ()  # the rows of ``check``, from ``results.checks.CHECKS``
    adapts_prior: ClassVar[bool] = True  # see ``inference.adaptive_prior``
    predicts_mean: ClassVar[bool] = True  # whether predictions can be matched to the response's mean
    predicts_risk: ClassVar[bool] = False  # whether a prediction is the probability of one event
    least_squares: ClassVar[bool] = False  # whether the one auxiliary parameter is a residual SD
    long_tailed_mean: ClassVar[bool] = False  # whether a mean over its posterior rests on extreme draws
    intercept_absorbed_by: ClassVar[str | None] = None  # parameters that are reported in its place
    # If this family fixes the variance at the mean, the one to use where counts vary more.
    overdispersed_alternative: ClassVar[str | None] = None
    notes: ClassVar[tuple[str, ...]] = ()  # for the foot of the summary

    # Reading the outcome

    @classmethod
    def learn(cls, table: Table, column: str, choices: Choices) -> Family:
        """The family for the outcome ``column``. ``table`` has the arguments of any ``outcome_function``."""
        return cls()

    @abstractmethod
    def encode(self, table: Table, column: str) -> Response:
        """The outcome as numbers, or an error if it does not suit the family."""

    def describe(self, column: str) -> str:
        """What is modelled, for the summary."""
        return f"mean of {column}"

    @property
    def class_names(self) -> tuple[str, ...]:
        """The classes that the response's value numbers, if it does. Every fit must see each of them."""
        return ()

    def strata(self, response: Response) -> Array:
        """Codes of the kinds of outcome that splits should spread evenly."""
        return response.value.astype(np.intp) if self.class_names else strata_of(response.value)

    def informative_rows(self, response: Response) -> Array:
        """Marks the rows with any outcome but the commonest extreme. With rare events, few have."""
        value = response.value
        return min((value > value.min(), value < value.max()), key=np.count_nonzero)

    def outcome_keys(self, response: Response) -> list[Array]:
        """The arrays that tell outcomes apart. Identical rows are merged and put in order by them."""
        return list(response.arrays.values())

    def copies(self, response: Response) -> Array:
        """How many independent rows each row stands for, under frequency weights."""
        return response.weights

    def events(self, response: Response, part: int) -> Array | None:
        """Each observation's events for one of the ``parts``, if the outcome has such."""
        if self.multi_predictor and self.class_names:
            return response.value == self.prediction_labels.index(self.parts[part])
        return response.value if self.predicts_risk else None

    def single_outcomes(self, response: Response) -> tuple[Array, Response] | None:
        """If a row pools several binary outcomes: a response with a row for each kind, and its row here."""
        return None

    # The likelihood

    @property
    def predictors(self) -> tuple[str, ...]:
        """The names of the linear predictors."""
        return ("mean",)

    @property
    def parts(self) -> list[Hashable]:
        """The names under which results show them."""
        return list(self.predictors)

    @property
    def to_parts(self) -> Array:
        """The matrix that turns the predictors into the parts. On several predictors, effects are near 1."""
        return np.eye(len(self.predictors))

    def part_link(self, part: int) -> Link:
        return self.link

    @property
    def n_aux(self) -> int:
        """The number of auxiliary parameters."""
        return len(self.parameters)

    @abstractmethod
    def log_likelihood(self, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood: ...

    @abstractmethod
    def curvature(self, response: Response, eta: Tensor, aux: Tensor) -> Tensor:
        """Minus the second derivative of the log-likelihood by ``eta``."""

    def own_curvature(self, response: Response, eta: Tensor, aux: Tensor, k: int) -> Tensor:
        """Of several predictors: ``curvature[k, k]``."""
        return self.curvature(response, eta, aux)[k, k]

    def stan_data(self, response: Response) -> dict[str, Array]:
        """The arrays that ``stan`` names. What is computed here is not computed again in every step."""
        return response.arrays

    # Starting values and default priors

    def null_intercept(self, response: Response, offset: Array) -> float:
        """Roughly the intercept of a model with no predictor."""
        mean = np.array(response.average(response.value))
        return float(self.link.forward(mean)) - response.average(offset)

    def null_intercepts(self, response: Response, offset: Array) -> Array:
        """One for each predictor."""
        return np.array([self.null_intercept(response, offset)])

    @property
    def prior_correlation(self) -> float:
        """Between a column's effects on two predictors, under the default prior."""
        return 0.0

    def ard_intercept(self, response: Response, offset: Array) -> float:
        """What the evidence procedure shrinks the intercept towards."""
        if self.class_names:
            return -response.average(offset)  # MacKay's bias is centred on even odds
        return self.null_intercept(response, offset)

    def effect_scale(self, response: Response, offset: Array) -> float:
        """The size of an ordinary effect on the link scale; it sets the scale of default priors."""
        return 1.0

    @property
    def aux_prior_power(self) -> float:
        """The half-t prior of each positive parameter is multiplied by the parameter to this power."""
        return 0.0

    def aux_start(self, response: Response, offset: Array) -> Array:
        """Rough values of the auxiliary parameters."""
        return np.zeros(self.n_aux)

    # Results and predictions

    def scales(self, aux: Array, intercept: Array) -> dict[str, Array]:
        """The parameters that ``Fit.scales`` shows, for each draw."""
        return dict(zip(self.parameters, np.exp(aux), strict=True))

    @property
    def prediction_labels(self) -> list[Hashable]:
        """The headings of a prediction with several columns. With none, a prediction is ``link.inverse``."""
        return []

    @property
    def prediction_link(self) -> Link:
        """The scale on which ``mean`` is nearly linear in the parameters."""
        return self.link

    @property
    def prediction_size(self) -> int:
        """How many numbers make up a prediction."""
        return len(self.prediction_labels) or 1

    def at(self, times: object, which: str = "risk", name: str = "times") -> Self:
        """The family that predicts ``which`` at these ``times``, if its predictions depend on time."""
        if times is not None:
            raise SemiregError(
                f"{name}= is for a Surv() outcome, not for family={self.name!r}. Leave it out."
            )
        return self

    def for_strata(self, codes: Array | None) -> Self:
        """The family that predicts rows in these strata."""
        return self

    def conditional_mean(self, eta: Array, aux: Array) -> Array:
        """The prediction given any random intercept: (rows, draws), or (labels, rows, draws)."""
        return self.link.inverse(eta)

    def mean(self, eta: Array, aux: Array, spread: Array | None = None) -> Array:
        """``conditional_mean``, averaged over a normal intercept with SD ``spread`` (draws,)."""
        if spread is None or self.link.is_linear:
            return self.conditional_mean(eta, aux)
        # The trapezoid rule converges geometrically here, also for SDs at which Gauss-Hermite fails.
        step = np.clip(_LINK_STEP / (float(spread.max()) + 1e-9), _SHORTEST_STEP, _LONGEST_STEP)
        points = np.arange(-np.ceil(_REACH / step), np.ceil(_REACH / step) + 1) * step
        weights = np.exp(-(points**2) / 2)
        total = sum(
            w * self.conditional_mean(eta + z * spread, aux) for z, w in zip(points, weights, strict=True)
        )
        return total / weights.sum()

    def expected_value(self, prediction: Array) -> Array:
        """The mean of the response's value, given predictions (rows, ``prediction_size``)."""
        return prediction[:, 0]

    def class_probabilities(self, prediction: Array) -> Array:
        """(rows, classes), for a family with ``class_names``."""
        return prediction

    def outcome_quantile(self, probability: float, eta: Array, sd: Array, aux: Array, aux_sd: Array) -> Array:
        """A quantile of a new outcome for each row, whose link scale is N(eta, sd^2)."""
        raise SemiregError(
            f"interval='prediction' is for Gaussian and count outcomes, not {self.name}. Use interval=True."
        )


FAMILIES = Registry[Family]("family")


def strata_of(values: Array) -> Array:
    """Codes of the distinct values, or of their deciles if they are measurements."""
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) <= _MOST_STRATA:
        return codes
    return np.searchsorted(np.nanquantile(values, np.arange(1, _MOST_STRATA) / _MOST_STRATA), values)
