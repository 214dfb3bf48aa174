"""What the contract suites need to know of each family and term. All of it is independent of semireg."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import extensions  # noqa: F401
import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, ndtr
from statsmodels.miscmodels.ordinal_model import OrderedModel

from semireg.datasets import simulate_lesions


class Outcome(NamedTuple):
    """``simulate(eta, rng)`` draws it, and ``log_mass(y, eta, aux)`` is SciPy's density.

    ``peer(y, x, offset)`` is statsmodels' model, whose coefficients start with those of ``x``.
    """

    simulate: Callable
    log_mass: Callable
    peer: Callable


def with_constant(model):
    return lambda y, x, offset: model(y, sm.add_constant(x, prepend=False), offset=offset)


def ordinal_log_mass(y, eta, aux):
    cuts = np.concatenate([[-np.inf, 0], np.cumsum(np.exp(aux)), [np.inf]])
    return np.log(expit(eta - cuts[y.astype(int)]) - expit(eta - cuts[y.astype(int) + 1]))


OUTCOMES = {
    "bernoulli": Outcome(
        lambda eta, rng: eta > rng.logistic(size=len(eta)),
        lambda y, eta, aux: stats.bernoulli.logpmf(y, expit(eta)),
        with_constant(sm.Logit),
    ),
    "probit": Outcome(
        lambda eta, rng: eta > rng.normal(size=len(eta)),
        lambda y, eta, aux: stats.bernoulli.logpmf(y, ndtr(eta)),
        with_constant(sm.Probit),
    ),
    "ordinal": Outcome(
        lambda eta, rng: np.digitize(eta + rng.logistic(size=len(eta)), [-1, 0, 1.5]),
        ordinal_log_mass,
        lambda y, x, offset: OrderedModel(y, x, offset=offset, distr="logit"),
    ),
    "gaussian": Outcome(
        lambda eta, rng: rng.normal(eta),
        lambda y, eta, aux: stats.norm.logpdf(y, eta, np.exp(aux[0])),
        with_constant(sm.GLM),
    ),
    "poisson": Outcome(
        lambda eta, rng: rng.poisson(np.exp(eta)),
        lambda y, eta, aux: stats.poisson.logpmf(y, np.exp(eta)),
        with_constant(sm.Poisson),
    ),
    "negbinomial": Outcome(
        lambda eta, rng: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, len(eta))),
        lambda y, eta, aux: stats.nbinom.logpmf(y, np.exp(-aux[0]), expit(-eta - aux[0])),
        with_constant(sm.NegativeBinomial),
    ),
}

# For each kind of term: an example, and the true effect that it can capture.
TERM_EXAMPLES = {
    "linear terms": ("site", lambda rows: 0.8 * (rows.site == "leg")),
    "offset": ("offset(dose)", lambda rows: rows.dose),
    "s": ("s(age, k=5)", lambda rows: ((rows.age - 55) / 16) ** 2 - 0.6),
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
    eta = SLOPE * frame.x + pd.Series(sum(TERM_EXAMPLES[term][1](frame) for term in terms), frame.index)
    return frame.assign(y=OUTCOMES[family].simulate(eta.to_numpy(), rng).astype(float))


def formula_with(*terms):
    return " + ".join(["y ~ x", *(TERM_EXAMPLES[term][0] for term in terms)])
