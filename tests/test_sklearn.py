"""The scikit-learn estimators."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from entry_points import mle
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import semireg
from semireg import SemiregError
from semireg.datasets import simulate_cohort
from semireg.sklearn import Classifier, Regressor

DATA = simulate_cohort(300, seed=1)
X = DATA[["age", "sex", "size", "patient"]]


def refused_data(estimator):
    return {"check_sample_weight_equivalence_on_dense_data": "it has more columns than rows"}


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
@estimator_checks.parametrize_with_checks([Classifier(), Regressor()], expected_failed_checks=refused_data)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
@pytest.mark.parametrize("estimator", [Classifier(), Regressor()], ids=repr)
def test_column_names_are_checked(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


def test_they_are_the_models_that_fit_gives():
    words = np.where(DATA.malignant, "cancer", "other")
    found = Classifier("~ age + sex", "mle").fit(pl.DataFrame(X.to_dict("list")), words)
    assert found.classes_.tolist() == ["cancer", "other"]
    assert_allclose(found.predict_proba(X)[:, 0], mle("malignant ~ age + sex", DATA).predict())

    grades = Classifier("size", "mle", family="ordinal").fit(X, DATA.grade)
    expected = mle("grade ~ size", DATA, family="ordinal").predict()
    assert_allclose(grades.predict_proba(X), expected[grades.classes_])

    counts = np.arange(300) % 3
    weighted = Regressor("~ size", "mle").fit(X, DATA.thickness, counts)
    repeated = DATA.iloc[np.arange(300).repeat(counts)]
    assert_allclose(weighted.result_.bse, mle("thickness ~ size", repeated, family="gaussian").bse)
    assert_allclose(
        Regressor("~ size", "mle").fit(X, DATA.thickness, counts / 7).predict(X), weighted.predict(X)
    )


def test_gaps_are_imputed_or_refused():
    gaps = X.assign(age=X.age.mask(X.index % 9 == 0))
    found = Classifier("~ age + size", "mle", missing="impute", imputations=2).fit(gaps, DATA.malignant)
    assert np.isfinite(found.predict_proba(gaps)).all()
    with pytest.raises(SemiregError, match="NaN in rows 0, 9"):
        Classifier("~ age", "mle").fit(X, DATA.malignant).predict(gaps)
    with pytest.raises(SemiregError, match="the outcome is y"):
        Classifier("malignant ~ age").fit(X, DATA.malignant)


def test_searches_and_pipelines():
    grid = {"formula": ["~ sex", "~ s(age, k=4) + size"]}
    search = GridSearchCV(semireg.sklearn.Classifier(method="mle"), grid, scoring="roc_auc", cv=2, n_jobs=2)
    assert search.fit(X, DATA.malignant).best_params_ == {"formula": grid["formula"][1]}
    pipeline = make_pipeline(
        FunctionTransformer(pd.DataFrame.copy), Regressor("~ size", "mle", groups="patient")
    )
    assert cross_val_score(pipeline, X, DATA.thickness, groups=X.patient, cv=GroupKFold(2)).min() > 0


def test_classes_with_stray_spaces_keep_their_probabilities():
    model, padded = Classifier("~ age", "mle"), np.where(DATA.malignant, " yes", " no")
    expected = model.fit(X, DATA.malignant).predict_proba(X)
    assert_allclose(model.fit(X, padded).predict_proba(X), expected)
    assert set(model.predict(X)) <= {" yes", " no"}
    with pytest.raises(SemiregError, match="differ only in spacing"):
        model.fit(X, np.where(DATA.malignant, " no", "no"))


def test_a_classifier_refuses_a_family_without_classes():
    with pytest.raises(SemiregError, match="use Regressor"):
        Classifier("~ age", family="poisson").fit(X, DATA.malignant)
