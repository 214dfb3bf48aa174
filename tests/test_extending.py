"""The recipes in docs/architecture.md, followed to the letter."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import semireg
from semireg.data.cells import numbers_in
from semireg.families import FAMILIES
from semireg.families.base import Family, Score
from semireg.formula import factors
from semireg.formula.expression import Expression
from semireg.inference.methods import METHODS
from semireg.inference.methods.base import Method, Solution
from semireg.inference.posterior import Posterior
from semireg.inference.regression import Block
from semireg.terms import LEARNERS
from semireg.terms.base import Columns
from semireg.util.arrays import namespace
from semireg.util.records import Record


class Exponential(Family, tag="family.exponential"):
    name: ClassVar[str] = "exponential"
    link: ClassVar[str] = "log"

    def encode(self, table, column):
        return numbers_in(table, column)

    def score(self, y, eta, aux):
        ratio = self.curvature(y, eta, aux)
        return Score(-eta - ratio, ratio - 1)

    def curvature(self, y, eta, aux):
        return y * namespace(eta).exp(-eta)

    def inverse_link(self, eta):
        return np.exp(eta)

    def level(self, y, offset):
        return float(np.log(y.mean()))


class Wave(Record, tag="term.wave"):
    kind: ClassVar[str] = "complex intercept"
    covers: ClassVar[str] = "both weights"
    blocks: ClassVar[tuple] = (Block("wave", 2, 1.0, learnt=True),)

    label: str
    expression: Expression

    def columns(self, table):
        angle = self.expression.numbers(table)
        return Columns(np.column_stack([np.sin(angle), np.cos(angle)]))

    def learn(self, context):
        return self, self.columns(context.table)


@dataclass(frozen=True)
class AtTheMode(Method):
    name: ClassVar[str] = "laplace"
    title = "Laplace approximation"

    def solve(self, laplace, run):
        return Solution(Posterior.normal(laplace.mode, laplace.covariance, laplace.sds, run.seed), {}, True)


@pytest.mark.parametrize("method", ["laplace", "tmvi"])
def test_a_new_family_term_and_method(method, monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, "exponential", Exponential)
    monkeypatch.setitem(METHODS, "laplace", AtTheMode)
    monkeypatch.setitem(
        LEARNERS, "wave", lambda call, table, _: Wave(call.label, call.only_argument().freeze(table))
    )
    monkeypatch.setattr(factors, "SPECIAL", (*factors.SPECIAL, "wave"))
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=2000), "t": rng.uniform(0, 7, 2000)})
    data["y"] = rng.exponential(np.exp(0.5 * data.x + np.sin(data.t)))

    fit = semireg.fit("y ~ x + wave(t)", data, method, family="exponential")
    expected = smf.glm(
        "y ~ x + np.sin(t) + np.cos(t)", data, family=sm.families.Gamma(sm.families.links.Log())
    ).fit()
    assert "wave(t)" in str(fit.summary())
    fit.save(tmp_path / "model")
    assert_allclose(semireg.load(tmp_path / "model").predict(data), expected.fittedvalues, rtol=0.01)
