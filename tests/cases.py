"""What the contract suites need to know of each family and term. All of it is independent of semireg."""

from collections.abc import Callable, Mapping
from functools import cache
from types import MappingProxyType
from typing import NamedTuple

import extensions  # noqa: F401
import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, log_softmax, ndtr
from statsmodels.base.model import GenericLikelihoodModel
from statsmodels.miscmodels.ordinal_model import OrderedModel

from semireg.datasets import simulate_lesions


class Outcome(NamedTuple):
    """``simulate(eta, rng)`` draws ``y``, or a dict of columns. With several predictors, ``eta`` is that of
    the ``part``. ``left`` is the formula's outcome, and ``options`` go to ``fit``.

    ``log_mass(rows, eta, aux, family)`` is each row's log density, from SciPy. ``peer(rows, x, offset)`` is
    statsmodels' model, whose coefficients start with those of ``x``. ``observed(rows)`` is what predictions
    estimate, under the options in ``predicted``.
    """

    simulate: Callable
    log_mass: Callable
    peer: Callable
    left: str = "y"
    options: Mapping = MappingProxyType({})
    part: object = None
    observed: Callable = lambda rows: rows.y
    predicted: Mapping = MappingProxyType({})


def of_y(log_mass):
    return lambda rows, eta, aux, family: log_mass(rows.y.to_numpy(), eta, aux)


def with_constant(model):
    return lambda rows, x, offset: model(rows.y.to_numpy(), sm.add_constant(x, prepend=False), offset=offset)


def ordinal_log_mass(y, eta, aux):
    cuts = np.concatenate([[-np.inf, 0], np.cumsum(np.exp(aux)), [np.inf]])
    return np.log(expit(eta - cuts[y.astype(int)]) - expit(eta - cuts[y.astype(int) + 1]))


HORIZON = 0.3  # nobody is censored before it


def follow_up(rng, *etas):
    """Weibull times to the first of these causes."""
    times = np.array([rng.weibull(1.3, len(eta)) * np.exp(-eta / 1.3) for eta in etas])
    lost = rng.uniform(HORIZON, 3, times.shape[1])
    return {"time": np.minimum(times.min(0), lost), "y": (times.argmin(0) + 1) * (times.min(0) < lost)}


def hazard_log_mass(rows, eta, aux, family):
    """The hazard, integrated cell by cell."""
    edges, basis = family.baseline.grid.edges, family.baseline.basis
    time, total = rows.time.to_numpy(), 0
    spent = (time[:, None] - edges[:-1]).clip(0, np.append(np.diff(edges)[:-1], np.inf))
    curves = zip(np.atleast_2d(eta), basis, aux.reshape(len(basis), -1), strict=True)
    for cause, (own, columns, weights) in enumerate(curves, 1):
        log_hazard = own[:, None] + columns @ weights
        at_exit = log_hazard[np.arange(len(time)), (spent > 0).sum(1) - 1]
        total += (rows.y.to_numpy() == cause) * at_exit - (np.exp(log_hazard) * spent).sum(1)
    return total


def cox(rows, x, offset):
    return sm.PHReg(rows.time.to_numpy(), x, rows.y.to_numpy() == 1, offset=offset)


def three_classes(eta, rng):
    """Against class 0, ``eta`` is the log odds of each of the others, give or take a constant."""
    return (np.array([0 * eta, eta - 0.3, eta - 0.6]) + rng.gumbel(size=(3, len(eta)))).argmax(0)


def multinomial_log_mass(rows, eta, aux, family):
    by_rank = log_softmax(np.vstack([0 * eta[0], eta]), axis=0)
    return by_rank[[family.ranked.index(f"{y:.0f}") for y in rows.y], np.arange(len(rows))]


class Likelihood(GenericLikelihoodModel):
    """For models that statsmodels lacks, or lacks an offset for. ``size`` parameters start at zero."""

    def __init__(self, log_mass, rows, x, offset, size):
        x = sm.add_constant(x, prepend=False)
        super().__init__(rows.y.to_numpy(), x, extra_params_names=[f"p{i}" for i in range(size - x.shape[1])])
        self.loglikeobs = lambda params: log_mass(self.endog, x, offset, params)
        self.start_params = np.zeros(size)


def _three_logits(y, x, offset, params):
    logits = np.vstack([0 * offset, params.reshape(2, -1) @ x.T + offset])
    return log_softmax(logits, axis=0)[y.astype(int), np.arange(len(y))]


def _two_moments(y, x, offset, params):
    return stats.norm.logpdf(y, x @ params[:-2] + offset, np.exp(params[-2] + params[-1] * x[:, 0]))


OUTCOMES = {
    "bernoulli": Outcome(
        lambda eta, rng: eta > rng.logistic(size=len(eta)),
        of_y(lambda y, eta, aux: stats.bernoulli.logpmf(y, expit(eta))),
        with_constant(sm.Logit),
    ),
    "probit": Outcome(
        lambda eta, rng: eta > rng.normal(size=len(eta)),
        of_y(lambda y, eta, aux: stats.bernoulli.logpmf(y, ndtr(eta))),
        with_constant(sm.Probit),
    ),
    "binomial": Outcome(
        lambda eta, rng: {"y": (y := rng.binomial(3, expit(eta))), "rest": 3 - y},
        of_y(lambda y, eta, aux: stats.binom.logpmf(y, 3, expit(eta))),
        lambda rows, x, offset: sm.GLM(
            rows[["y", "rest"]].to_numpy(),
            sm.add_constant(x, prepend=False),
            sm.families.Binomial(),
            offset=offset,
        ),
        left="cbind(y, rest)",
        observed=lambda rows: rows.y / 3,
    ),
    "ordinal": Outcome(
        lambda eta, rng: np.digitize(eta + rng.logistic(size=len(eta)), [-1, 0, 1.5]),
        of_y(ordinal_log_mass),
        lambda rows, x, offset: OrderedModel(rows.y.to_numpy(), x, offset=offset, distr="logit"),
        observed=lambda rows: pd.get_dummies(rows.y),
    ),
    "multinomial": Outcome(
        three_classes,
        multinomial_log_mass,
        lambda rows, x, offset: Likelihood(_three_logits, rows, x, offset, 2 * x.shape[1] + 2),
        part=1,
        observed=lambda rows: pd.get_dummies(rows.y),
    ),
    "gaussian": Outcome(
        lambda eta, rng: rng.normal(eta),
        of_y(lambda y, eta, aux: stats.norm.logpdf(y, eta, np.exp(aux[0]))),
        with_constant(sm.GLM),
    ),
    "gaussian_sigma": Outcome(
        lambda eta, rng: rng.normal(eta),
        lambda rows, eta, aux, family: stats.norm.logpdf(rows.y, family.unit * eta[0], np.exp(eta[1])),
        lambda rows, x, offset: Likelihood(_two_moments, rows, x, offset, x.shape[1] + 3),
        options={"sigma": "~ x"},
        part="mean",
    ),
    "poisson": Outcome(
        lambda eta, rng: rng.poisson(np.exp(eta)),
        of_y(lambda y, eta, aux: stats.poisson.logpmf(y, np.exp(eta))),
        with_constant(sm.Poisson),
    ),
    "negbinomial": Outcome(
        lambda eta, rng: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, len(eta))),
        of_y(lambda y, eta, aux: stats.nbinom.logpmf(y, np.exp(-aux[0]), expit(-eta - aux[0]))),
        with_constant(sm.NegativeBinomial),
    ),
    "survival": Outcome(
        lambda eta, rng: follow_up(rng, eta),
        hazard_log_mass,
        cox,
        left="Surv(time, y)",
        observed=lambda rows: rows.y * (rows.time <= HORIZON),
        predicted={"times": [HORIZON]},
    ),
    "competing_risks": Outcome(
        lambda eta, rng: follow_up(rng, eta, eta - 0.5),
        hazard_log_mass,
        cox,
        left="Surv(time, y, censored=0)",
        part="1",
        observed=lambda rows: pd.get_dummies(rows.y * (rows.time <= HORIZON)).iloc[:, 1:],
        predicted={"times": [HORIZON]},
    ),
}


def simulated(family, eta, rng):
    """The outcome's columns."""
    found = OUTCOMES[family].simulate(eta, rng)
    return pd.DataFrame(found if isinstance(found, dict) else {"y": found}).astype(float)


def options_of(family):
    return {"family": family, **OUTCOMES[family].options}


def own(family, values):
    """Of a table or series that is indexed by coefficient: the part whose predictor is simulated."""
    return values if OUTCOMES[family].part is None else values[OUTCOMES[family].part]


# For each kind of term: an example, and the true effect that it can capture.
TERM_EXAMPLES = {
    "linear terms": ("site", lambda rows: 0.8 * (rows.site == "leg")),
    "offset": ("offset(dose)", lambda rows: rows.dose),
    "s": ("s(age, k=5)", lambda rows: ((rows.age - 55) / 16) ** 2 - 0.6),
    "te": ("te(width, depth, k=3)", lambda rows: 0.8 * rows.width * rows.depth + 0.5 * rows.width**2 - 0.5),
    "mlp": ("mlp(size, sex, hidden=2)", lambda rows: np.tanh(rows["size"])),
    "cnn": ("cnn(image, size=8, epochs=8, members=3)", lambda rows: 0.8 * rows.trait),
    "|": ("(1 | patient)", lambda rows: rows.frailty),
    "wave": ("wave(season)", lambda rows: np.sin(rows.season)),
}
SLOPE = 0.6  # of x


@cache
def study(family, *terms, rows=400, seed=7):
    """Rows whose outcome ``y`` follows this family, and depends on ``x`` and on these kinds of term."""
    rng = np.random.default_rng([seed, 1])
    patient = np.arange(rows) // 4
    frame = simulate_lesions(rows, seed, size=8).assign(
        x=rng.normal(size=rows),
        site=rng.choice(["arm", "leg"], rows),
        size=rng.normal(size=rows),
        dose=rng.normal(0, 0.5, rows),
        season=rng.uniform(0, 7, rows),
        patient=patient,
        frailty=rng.normal(0, 0.8, rows)[patient],
    )
    frame["width"], frame["depth"] = np.random.default_rng([seed, 2]).normal(size=(2, rows))
    eta = SLOPE * frame.x + pd.Series(sum(TERM_EXAMPLES[term][1](frame) for term in terms), frame.index)
    return frame.assign(**simulated(family, eta.to_numpy(), rng))


def formula_with(*terms, family="gaussian"):
    return " + ".join([f"{OUTCOMES[family].left} ~ x", *(TERM_EXAMPLES[term][0] for term in terms)])
