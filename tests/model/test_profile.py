import numpy as np
import pandas as pd
import pytest

import semireg


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    height = rng.normal(170, 10, rows)
    data = pd.DataFrame(
        {"age": rng.normal(55, 15, rows), "height": height, "weight": height - 95 + rng.normal(0, 4, rows)}
    )
    return data.assign(
        marker=rng.lognormal(0, 1.5, rows), rare=rng.random(rows) < 0.01, y=rng.random(rows) < 0.3
    ).astype(float)


@pytest.fixture(scope="module")
def fit():
    return semireg.fit("y ~ age + height + weight + marker + rare", patients(2000, 0))


def test_ordinary_rows_are_seldom_flagged(fit):
    found = fit.novelty(patients(5000, 1))
    assert list(found.columns) == ["score", "flag"]
    assert 0 < found.flag.mean() < 0.02


@pytest.mark.parametrize("age", [55 - 150, 55 + 150])
def test_an_age_ten_sds_out_is_flagged_and_uncertain(fit, age):
    usual = patients(20, 2)
    odd = usual.assign(age=age)
    assert fit.novelty(odd).flag.all()
    assert fit.effects(odd)["age", "iqr"].min() > 3 * fit.effects(usual)["age", "iqr"].max()
    with pytest.warns(semireg.SemiregWarning, match="far outside the training range of age") as caught:
        fit.predict(odd)
    assert len(caught) == 1


def test_usual_values_in_an_unusual_combination_are_flagged(fit):
    odd = patients(50, 3).assign(height=195.0, weight=50.0)
    assert fit.novelty(odd).flag.all()
    with pytest.warns(semireg.SemiregWarning, match="50 of 50 rows are unlike"):
        fit.predict(odd)
