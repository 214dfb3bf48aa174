"""A family, a term and a method from outside the package, written by the recipes in docs/extending.md.

Importing this module registers them, and the contract suites then hold them to what the built-in ones pass.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from semireg.families import FAMILIES
from semireg.families.base import LogLikelihood, StanCode
from semireg.families.binary import Binary
from semireg.families.links import Link
from semireg.formula.expression import Expression
from semireg.inference.methods.base import METHODS, Method, Solution
from semireg.inference.posterior import Posterior
from semireg.inference.regression import Block
from semireg.terms.base import TERMS, CallLearner, Columns, Description, Term
from semireg.util.arrays import namespace, special


@FAMILIES.register
class Probit(Binary, tag="tests.probit"):
    name = "probit"
    link = Link("probit", "probit", ndtri, ndtr)
    stan = StanCode("target += dot_product(weights, log(erfc((1 - 2 * value) .* eta / sqrt2()) / 2));")

    def log_likelihood(self, response, eta, aux):
        sign = 2 * response.value - 1
        value = special(eta).log_ndtr(sign * eta)
        return LogLikelihood(value, sign * namespace(eta).exp(-(eta**2) / 2 - value) / (2 * np.pi) ** 0.5)

    def curvature(self, response, eta, aux):
        slope = self.log_likelihood(response, eta, aux).by_eta
        return slope * (slope + eta)


class Wave(Term, tag="tests.wave"):
    expression: Expression
    means: tuple[float, float]

    @property
    def expressions(self):
        return (self.expression,)

    def columns(self, table):
        angle = self.expression.numbers(table)
        return Columns(np.column_stack([np.sin(angle), np.cos(angle)]) - self.means)

    def describe(self, gamma):
        return [Description(self.label, "a wave that repeats", "both weights")]


@TERMS.register
@dataclass(frozen=True)
class WaveLearner(CallLearner):
    name = "wave"

    label: str
    expression: Expression

    @classmethod
    def from_call(cls, call, table):
        call.settings()
        return cls(call.label, call.only_argument().freeze(table))

    def learn(self, context):
        angle = self.expression.numbers(context.table)
        blocks = (Block(self.label, 2, 2.5 * context.regression.effect_scale),)
        term = Wave(self.label, blocks, self.expression, (np.sin(angle).mean(), np.cos(angle).mean()))
        return context.add(term, term.columns(context.table))


@METHODS.register
class AtTheMode(Method):
    name = "laplace"
    samples_scales = False
    title = "Laplace approximation"

    def solve(self, laplace, run):
        posterior = Posterior.normal(laplace.mode, laplace.covariance, laplace.sds, run.seed)
        return Solution(posterior, {}, laplace.converged)
