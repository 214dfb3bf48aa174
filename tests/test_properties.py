"""What must not matter: row order, index, types, units, origin, names, batches, saving and repeated use."""

import copy
import random
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import threadpoolctl
from entry_points import reloaded
from numpy.testing import assert_allclose, assert_array_equal

import semireg

# Every tabular term and family. Columns are in braces, to be renamed.
MODELS = {
    "linear": ("{malignant} ~ {age} * {sex} + C({site}, Sum) + {size} + I({size}**2)", "bernoulli"),
    "bases": ("{grade} ~ bs({age}, df=4) + poly({size}, 2) + scale({years})", "ordinal"),
    "smooth": ("{thickness} ~ {sex} + s({age}, k=6, by={sex}) + s({size})", "gaussian"),
    "offset": ("{visits} ~ center({age}) + {site} + offset(np.log({years}))", "poisson"),
    "groups": ("{malignant} ~ {size} + {sex} + (1 | {patient}) + (1 | {centre})", "bernoulli"),
    "mlp": ("{thickness} ~ {sex} + mlp({age}, {size}, {site}, hidden=2)", "gaussian"),
}
CASES = [(name, method) for name in MODELS for method in ("mle", "tmvi")]
CASES += [("linear", "gauss_vi"), ("linear", "evidence_ard"), ("mlp", "evidence_ard")]


class Case:
    def __init__(self, name, method):
        self.name, self.method, self.seed = name, method, CASES.index((name, method))
        self.data = semireg.datasets.simulate_cohort(300, self.seed)
        self.fit = self.refit(self.data)
        self.expected = self.fit.predict(self.data, interval=True)

    def refit(self, data, names=None):
        template, family = MODELS[self.name]
        formula = template.format(**names or {name: name for name in self.data})
        with warnings.catch_warnings(action="ignore", category=semireg.SemiregWarning):
            return semireg.fit(formula, data, self.method, family=family, progress=False)

    def check_close(self, found):
        """To a share of each row's interval width, since iterations stop at a tolerance."""
        width = np.asarray(self.expected["upper"] - self.expected["lower"]).reshape(len(self.data), -1)
        error = np.abs(np.asarray(found) - self.expected.to_numpy()) / np.tile(width, 3)
        assert error.max() < (1e-2 if self.name == "mlp" else 1e-3)


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request):
    return Case(*request.param)


def test_row_order_and_index(case):
    rng = np.random.default_rng(case.seed)
    shuffled = case.data.sample(frac=1, random_state=rng).set_axis(rng.integers(0, 9, len(case.data)))
    case.check_close(case.refit(shuffled).predict(case.data, interval=True))


def test_units_and_origin(case):
    unit, origin = 10 ** np.random.default_rng(case.seed).uniform(-9, 9), 1.7e9
    moved = case.data.assign(size=(case.data["size"] - 40) * unit, age=case.data.age + origin)
    case.check_close(case.refit(moved).predict(moved, interval=True))


def test_types_and_names(case):
    rng = np.random.default_rng(case.seed)
    odd = ["C", "s", "class", "a.b", "CD4+", "CD4-", "Größe (mm)", "np", "0", "a:b", "mlp", "x y"]
    names = dict(zip(case.data, map(str, rng.permutation(odd)), strict=False))
    casts = [
        lambda c: c.astype(object),
        lambda c: c.map(str),
        lambda c: c.convert_dtypes(dtype_backend="pyarrow"),
    ]
    columns = {names[n]: c if n == "grade" else casts[rng.integers(3)](c) for n, c in case.data.items()}
    data = pd.DataFrame(columns).iloc[:, ::-1]
    found = case.refit(data, {name: f"`{new}`" for name, new in names.items()})
    assert_array_equal(found.params, case.fit.params)
    assert_array_equal(found.predict(data, interval=True), case.expected)
    assert_array_equal(case.fit.predict(pl.from_pandas(case.data), interval=True), case.expected)


@pytest.mark.parametrize("options", [{}, {"which": "linear"}, {"conditional": True}])
def test_a_row_predicts_the_same_alone(case, options):
    batch = case.fit.predict(case.data, interval=True, **options)
    for row in np.random.default_rng(case.seed).integers(0, len(case.data), 4):
        assert_allclose(
            case.fit.predict(case.data.iloc[row], interval=True, **options), batch.loc[[row]], 1e-9
        )


def test_saving_and_loading(case):
    loaded = reloaded(reloaded(case.fit, groups=True, disclose=True), groups=True, disclose=True)
    assert loaded.summary().as_text() == case.fit.summary().as_text()
    for result in (
        lambda fit: fit.predict(case.data, interval=True, conditional=True),
        lambda fit: fit.effects(case.data),
        lambda fit: fit.novelty(case.data),
        semireg.Fit.draws,
        semireg.Fit.conf_int,
        semireg.Fit.cov_params,
    ):
        pd.testing.assert_frame_equal(result(loaded), result(case.fit), rtol=1e-12, atol=1e-12)


def global_state():
    import torch

    return (
        random.getstate(),
        [np.asarray(part).tolist() for part in np.random.get_state()],  # noqa: NPY002
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        np.geterr(),
        {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"},
    )


def test_the_callers_data_and_state_are_untouched():
    lesions = semireg.datasets.simulate_lesions(150, size=8)
    data = semireg.datasets.simulate_cohort(150, missing=0.05).assign(
        image=lesions.image, sex=lesions.sex + " "
    )
    original = copy.deepcopy({name: column.to_list() for name, column in data.items()})
    with threadpoolctl.threadpool_limits(2, "blas"), warnings.catch_warnings():
        warnings.simplefilter("ignore", semireg.SemiregWarning)
        before = global_state()
        for right in (
            "center(age) + s(size) + (1 | patient)",
            "mlp(age, site, hidden=2)",
            "cnn(image, size=8, epochs=1)",
        ):
            fit = semireg.fit(
                f"malignant ~ sex + {right}", data, missing="impute", imputations=2, progress=False
            )
            reloaded(fit).predict(data, interval=True)
            fit.evaluate(data)
        semireg.cross_validate("malignant ~ age + sex", data, 2, n_jobs=1, progress=False)
        assert global_state() == before
    np.testing.assert_equal({name: column.to_list() for name, column in data.items()}, original)


def test_changing_the_data_afterwards_changes_no_result():
    data = {"y": np.arange(50.0) % 7, "x": np.arange(50.0), "z": np.sin(np.arange(50))}
    fit, twin = (semireg.fit("y ~ x + offset(z)", d, family="gaussian") for d in (data, copy.deepcopy(data)))
    for column in data.values():
        column[:] = 0
    assert_array_equal(fit.predict(), twin.predict())
    assert_array_equal(fit._training.response.value, twin._training.response.value)
