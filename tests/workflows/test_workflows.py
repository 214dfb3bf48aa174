import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import semireg
from semireg import SemiregError, SemiregWarning, cross_validate, resample
from semireg.datasets import simulate_cohort, simulate_lesions


@pytest.fixture(scope="module")
def data():
    return simulate_cohort(600, seed=1)


@pytest.fixture
def trained(monkeypatch):
    """The training rows of each fit that a workflow makes."""
    frames, fit = [], semireg.workflows.cohort.Cohort.fit

    def spy(self, formula, rows, **changes):
        frames.append(self.frame.index[rows])
        return fit(self, formula, rows, **changes)

    monkeypatch.setattr(semireg.workflows.cohort.Cohort, "fit", spy)
    return frames


def test_everything_is_learnt_inside_the_fold():
    data, formula = (
        simulate_cohort(400, missing=0.1),
        "malignant ~ scale(age) + site + I(size > size.median())",
    )
    found = cross_validate(formula, data, 3, method="mle", missing="impute", sensitivity=0.8)
    called = pd.Series(False, data.index)
    for fold in range(3):
        train, test = data[found.folds != fold], data[found.folds == fold]
        fit = semireg.fit(formula, train, "mle", missing="impute")
        assert_allclose(found.predictions[test.index], fit.predict(test), 1e-9)
        called[test.index] = fit.predict(test) >= fit.threshold(train, 0.8) - 1e-12
    assert found.scores.estimate["sensitivity"] == pytest.approx(called[data.malignant == 1].mean())
    assert found.scores.estimate["auc"] == pytest.approx(
        roc_auc_score(data.malignant, found.predictions.round(12))
    )
    assert np.ptp(data.groupby(found.folds).malignant.agg(["sum", "size"]).to_numpy(), axis=0).max() <= 1


@pytest.mark.parametrize(("term", "groups"), [("", "patient"), (" + (1 | patient)", None)])
def test_no_group_spans_folds_or_splits(data, trained, term, groups):
    found = cross_validate("malignant ~ age" + term, data, 4, groups, method="mle")
    assert found.folds.groupby(data.patient).nunique().max() == 1
    assert np.ptp(data.groupby(found.folds).malignant.sum().to_numpy()) <= 3
    resample("malignant ~ age" + term, data, 3, groups=groups, method="mle")
    assert len({tuple(rows) for rows in trained}) == 7
    for rows in trained:
        assert not set(data.patient[rows]) & set(data.patient.drop(rows))


def test_folds_share_rare_events_evenly(isic):
    found = cross_validate("target ~ age + sex", isic, groups="patient_id", method="mle")
    assert_allclose(isic.groupby(found.folds).target.mean(), isic.target.mean(), 0.06)
    assert found.folds.groupby(isic.patient_id).nunique().max() == 1


def test_two_percent_prevalence():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"y": np.arange(1000) % 50 == 0, "patient": rng.integers(300, size=1000)})
    found = cross_validate("y ~ x", data.assign(x=rng.normal(1.5 * data.y)), groups="patient")
    assert data.groupby(found.folds).y.sum().between(3, 5).all()
    assert ((found.scores.lower < found.scores.estimate) & (found.scores.estimate < found.scores.upper)).all()
    assert found.scores.lower["auc"] > 0.6


@pytest.mark.filterwarnings("ignore:(?s).*did not converge")
@pytest.mark.parametrize(
    ("term", "studies"),
    [("a + b + c", 20), ("mlp(a, b, c, hidden=4)", 8), ("cnn(image, size=16, epochs=4, members=3)", 4)],
)
def test_noise_cross_validates_to_chance(term, studies):
    """Each patient is repeated, so a model that had met a test patient could remember the outcome.

    One study's AUC has an SD of 0.038 here, as it has with scikit-learn's logistic regression.
    """
    aucs = []
    for seed in range(studies):
        rng = np.random.default_rng(seed)
        patients = simulate_lesions(400, seed, size=16).assign(y=rng.integers(2, size=400), id=range(400))
        patients[["a", "b", "c"]] = rng.normal(size=(400, 3))
        found = cross_validate(
            f"y ~ {term}", pd.concat([patients] * 2), 3, "id", method=semireg.EvidenceARD(1)
        )
        aucs.append(found.scores.estimate["auc"])
    print(f"{term}: mean AUC {np.mean(aucs):.3f} over {studies} studies")
    assert np.mean(aucs) == pytest.approx(0.5, abs=2.5 * 0.038 / np.sqrt(studies))


def test_a_frozen_backbone_sees_each_image_once():
    import torch

    seen = []

    class Pool(torch.nn.Module):
        def forward(self, images):
            seen.append(len(images) * bool(images.any()))
            return torch.nn.functional.avg_pool2d(images, 8).flatten(1)

    data, net = simulate_lesions(150, size=16), Pool()  # noqa: F841
    formula = "malignant ~ age + cnn(image, size=16, backbone=net, frozen=True, epochs=3, members=3)"
    found = cross_validate(formula, data, 3, method="mle")
    assert sum(seen) == 150
    fit = semireg.fit(formula, data[found.folds != 0], "mle")
    assert_allclose(found.predictions[found.folds == 0], fit.predict(data[found.folds == 0]), 1e-4)


@pytest.mark.parametrize(
    ("outcome", "family"),
    [("grade", "ordinal"), ("thickness", "gaussian"), ("visits", "poisson"), ("visits", "negbinomial")],
)
@pytest.mark.filterwarnings("ignore:.*the counts are overdispersed")  # they lack their exposure
def test_every_family(data, outcome, family):
    formula = f"{outcome} ~ age + size"
    found, fit = cross_validate(formula, data, 3, family=family), semireg.fit(formula, data, family=family)
    assert found.predictions.shape == fit.predict(data).shape
    apparent = fit.evaluate(data)
    assert list(found.scores.index) == list(apparent.index)
    assert -0.03 < found.scores.estimate["log_score"] - apparent.estimate["log_score"] < 0


def test_messy_data_give_the_same_result_on_the_callers_index(data):
    cut = 5  # noqa: F841
    formula = "malignant ~ age + sex + I(size > cut)"
    clean = cross_validate(formula, data[1:], method="mle")
    messy = data.assign(
        malignant=np.where(data.malignant, "case ", "control"),
        age=(data.age.astype(str) + "\t").mask(data.index == 0, " "),
    ).set_axis([7] * len(data))
    for frame in (pl.from_pandas(messy), messy):
        with pytest.warns(SemiregWarning, match="dropped 1 of 600") as caught:
            found = cross_validate(formula, frame, method="mle", event="case")
        assert len(caught) == 1 and np.isnan(found.predictions.iloc[0])
        assert_allclose(found.predictions.iloc[1:], clean.predictions)
    assert found.predictions.index.equals(messy.index)


def test_a_level_in_one_row_is_not_scored_but_one_in_two_is(data):
    site, flag = data.site.mask(data.index == 0, "scalp"), (data.index == 9) * 1
    rare = data.assign(site=site.mask(data.index.isin([3, 4]), "ear"), flag=flag)
    with pytest.warns(
        SemiregWarning, match=r"2 of 600 rows .* not scored.* site = 'scalp', flag other than 0"
    ):
        found = cross_validate("thickness ~ site + flag", rare, method="mle", family="gaussian")
    assert list(found.predictions.index[found.predictions.isna()]) == [0, 9]


def test_levels_and_classes_that_no_split_can_serve_are_refused(data, trained):
    with pytest.raises(SemiregError, match=r"cannot be predicted.*centre = "):
        cross_validate("malignant ~ centre", data, 4, "centre")
    with pytest.raises(SemiregError, match="outcome y = '2' is in too few rows"):
        cross_validate("y ~ age", data.assign(y=data.malignant.mask(data.index == 0, 2)), family="ordinal")
    assert not trained


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_workers_give_the_same_result_and_one_warning(data, backend):
    def double(x):
        return 2 * x

    separated = data.assign(marker=data.malignant * (data.index % 2))
    formula = "malignant ~ double(age) + marker"
    with pytest.warns(SemiregWarning):
        alone = cross_validate(formula, separated, 3)
    with (
        joblib.parallel_config(backend),
        pytest.warns(SemiregWarning, match="in 3 of 3 fits: separation") as caught,
    ):
        shared = cross_validate(formula, separated, 3, n_jobs=2)
    assert len(caught) == 1
    assert_allclose(shared.predictions, alone.predictions, 1e-6)


def test_an_active_dask_backend_does_the_work(data):
    from distributed import Client

    formula, method = "malignant ~ mlp(age, size, hidden=2)", semireg.EvidenceARD(1)
    with (
        Client(
            processes=False, n_workers=1, dashboard_address=None, scheduler_kwargs={"dashboard": False}
        ) as client,
        joblib.parallel_config("dask"),
    ):
        shared = cross_validate(formula, data, 3, method=method)
        assert client.cluster.workers[0].state.executed_count > 0
    assert_allclose(shared.predictions, cross_validate(formula, data, 3, method=method).predictions, 1e-6)


def test_resample_balances_strata_and_summarises_its_repeats(data, trained):
    found = resample("malignant ~ age + size", data, 9, 150, "centre", method="mle", sensitivity=0.9)
    everyone = data.groupby(["malignant", "centre"]).size()
    for rows, (_, scores) in zip(trained[:], found.repeats.iterrows(), strict=True):
        test = data.drop(rows)
        assert len(test) == 150
        assert (test.groupby(["malignant", "centre"]).size() - everyone / 4).abs().max() < 1
        fit = semireg.fit("malignant ~ age + size", data.loc[rows], "mle")
        assert_allclose(scores, fit.evaluate(test, threshold=fit.threshold(data.loc[rows])).estimate, 1e-6)
    assert_allclose(found.scores.loc["auc"][:3], np.quantile(found.repeats.auc, [0.5, 0.25, 0.75]))


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (cross_validate, {"folds": 1}, "folds must be"),
        (cross_validate, {"groups": "centre"}, "more than the 4 groups"),
        (cross_validate, {"metod": "mle"}, "Did you mean 'method'"),
        (cross_validate, {"threshold": 0.1, "sensitivity": 0.9}, "only one"),
        (cross_validate, {"n_jobs": 0}, "n_jobs must be"),
        (resample, {"test_size": 1.5}, "test_size must be"),
        (resample, {"strata": "center"}, "Did you mean 'centre'"),
    ],
)
def test_mistakes_come_before_any_fit(data, trained, call, options, message):
    with pytest.raises(SemiregError, match=message):
        call("malignant ~ age", data, **options)
    assert not trained


def test_an_unreadable_image_is_found_before_any_fit(trained, tmp_path):
    data = simulate_lesions(40, size=16)
    data.at[7, "image"] = str(tmp_path / "absent.png")
    with pytest.raises(SemiregError, match=r"absent\.png"):
        cross_validate("malignant ~ cnn(image, size=16)", data)
    assert not trained
