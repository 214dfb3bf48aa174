"""The caller's variables and functions in today's Python, and through pickle."""

import pickle

import numpy as np
import pytest
from entry_points import clinic, mle, reloaded
from numpy.testing import assert_allclose, assert_array_equal

import semireg
from semireg import SemiregError

DATA = clinic()


def in_a_script(imports, right):
    names = {"semireg": semireg, "data": DATA}
    exec(f"{imports}\nfit = semireg.fit({f'y ~ {right}'!r}, data, 'mle')", names)
    return names["fit"]


@pytest.mark.parametrize(
    ("imports", "right"),
    [
        ("lazy from scipy.special import expit", "expit(dose)"),
        ("lazy import scipy.special as special", "special.expit(dose)"),
        ("lazy import numpy as xp\nlazy from math import e", "xp.reciprocal(1 + e**-dose)"),
        ("lazy from scipy.special import expit\ndef own(x): return expit(x)", "own(dose)"),
    ],
)
def test_lazy_imports_work_and_pickle(imports, right):
    fit = pickle.loads(pickle.dumps(in_a_script(imports, right)))
    assert_allclose(fit.predict(DATA), mle("y ~ I(1 / (1 + np.exp(-dose)))", DATA).predict(DATA))


def test_a_lazy_import_that_fails_is_named_only_if_it_is_used():
    imports = "lazy from no_such_module import own"
    assert in_a_script(imports, "dose").converged
    with pytest.raises(SemiregError, match=r"'own', whose lazy import failed.*no_such_module"):
        in_a_script(imports, "own(dose)")


@pytest.mark.parametrize(
    ("value", "right"),
    [
        ("{'arm': 1, 'leg': 2, 'torso': 4}", "site.map(table)"),
        ("{'trend': [-1, 0, 1]}", "C(site, table)"),
        ("{'old': 65}", "I(age > table['old'])"),
    ],
)
def test_a_frozendict_is_a_dict(value, right):
    frozen, plain = (in_a_script(f"table = {kind}({value})", right) for kind in ("frozendict", "dict"))
    assert_array_equal(frozen.params, plain.params)


def excess(x):
    return np.maximum(x - 50, 0)


def test_a_fit_pickles_with_the_callers_functions_as_they_were():
    power = 2
    own = lambda x: x**power  # noqa: E731, F841
    fit = semireg.fit("y ~ excess(age) + own(dose)", DATA, "mle")
    loaded = reloaded(fit, {"excess": excess, "own": lambda x: x**2})
    power = 3
    for model in (fit, loaded):
        assert_allclose(pickle.loads(pickle.dumps(model)).predict(DATA), fit.fittedvalues)
