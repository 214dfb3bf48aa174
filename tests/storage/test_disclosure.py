"""A saved file reveals no one patient's value or outcome."""

import json
import re
import zipfile

import numpy as np
import pandas as pd
import pytest

import semireg
from semireg import SemiregError, SemiregWarning
from semireg.data.ranges import inner_range, outer_range

rng = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "age": np.append([107.25, 3.125], rng.normal(55, 10, 298)),
        "marker": np.exp(2 * rng.normal(size=300)),
        "site": rng.choice(["arm", "leg"], 300),
        "sex": rng.choice(["f", "m"], 300),
        "y": rng.random(300) < 0.4,
    }
)
FIRST = DATA.index == 0


def numbers_in(path):
    """Every number in the file's text, and in its arrays but for the long ones of draws."""
    with zipfile.ZipFile(path) as archive:
        text = archive.read("model.json").decode()
        found = [np.array(re.findall(r"-?\d+\.\d+(?:e[-+]?\d+)?", text), float)]
        for entry in map(json.loads, re.findall(r'{"array": [^}]*}', text)):
            found.append(np.frombuffer(archive.read(f"arrays/{entry['array']}"), entry["dtype"]))
    return np.concatenate([part for part in found if len(part) < 2000])


@pytest.mark.parametrize(
    "right",
    [
        "age + marker",
        "s(age) + s(marker)",
        "te(age, marker)",
        "bs(age, df=4) + ns(np.log(marker), 3)",
        "mlp(age, marker, hidden=2)",
    ],
)
def test_no_extreme_is_stored(right, tmp_path):
    fit = semireg.fit(f"y ~ {right}", DATA, "evidence_ard")
    fit.save(tmp_path / "model")
    extremes = pd.concat([DATA.age, DATA.marker, np.log(DATA.marker)], axis=1).agg(["min", "max"])
    assert not np.isclose(numbers_in(tmp_path / "model")[:, None], extremes.to_numpy().ravel(), 1e-7, 0).any()
    assert np.isfinite(fit.predict(DATA)).all()  # and no training row counts as an extrapolation


@pytest.mark.parametrize(
    ("right", "changes", "reason"),
    [
        ("site", {"site": DATA.site.mask(FIRST, "palm")}, "site has fewer than 5 rows at 'palm'"),
        ("site", {"site": DATA.site.mask(FIRST, "ankle")}, "at 'ankle'"),
        ("mlp(age, site, hidden=2)", {"site": DATA.site.mask(FIRST, "palm")}, "at 'palm'"),
        ("site * sex", {"sex": DATA.sex.mask((DATA.site == "leg") & (DATA.index > 8), "f")}, "at 'leg:m'"),
        ("I(age > 100)", {}, "at 'True'"),
        ("dose", {"dose": 37.5 * FIRST}, "dose has one value in all but 1 of the rows"),
        ("I(age / age.max())", {}, "least or greatest value"),
    ],
)
def test_a_model_that_reveals_a_patient_says_so_and_is_not_saved(right, changes, reason, tmp_path):
    data, path = DATA.assign(**changes), tmp_path / "model"
    with pytest.warns(SemiregWarning, match=f"save.. will refuse.*{reason}"):
        fit = semireg.fit(
            f"age_at_death ~ {right}", data.assign(age_at_death=data.marker**0.1), "mle", family="gaussian"
        )
    with pytest.raises(SemiregError, match=f"{reason}.*disclose=True"):
        fit.save(path)
    assert not path.exists()
    fit.save(path, disclose=True)
    assert semireg.load(path).params.equals(fit.params)


def test_the_warning_comes_before_any_long_work(monkeypatch):
    monkeypatch.setattr("semireg.api.fit_model", lambda *_: pytest.fail("fitting began"))
    with pytest.raises(SemiregWarning, match="will refuse"):
        semireg.fit("y ~ site", DATA.assign(site=DATA.site.mask(FIRST, "palm")))


def test_splines_under_mle_keep_the_exact_bounds_and_need_typed_ones_to_be_saved(tmp_path):
    with pytest.warns(SemiregWarning, match="give its bounds as numbers"):
        exact = semireg.fit("y ~ bs(age, df=4)", DATA, "mle")
    typed = semireg.fit("y ~ bs(age, df=4, lower_bound=0, upper_bound=110)", DATA, "mle")
    typed.save(tmp_path / "model")
    assert typed.llf == pytest.approx(exact.llf)


def test_a_network_refuses_an_identifier():
    data = DATA.assign(patient=[f"P{row % 93}" for row in DATA.index])
    with pytest.raises(SemiregError, match=r"patient has 93 different values.*identifier"):
        semireg.fit("y ~ mlp(age, patient)", data)


@pytest.mark.parametrize("seed", range(20))
def test_the_ranges_nest_and_follow_the_units(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_t(2, rng.integers(20, 3000)).round(rng.integers(3))
    inner, outer, ordered = inner_range(x), outer_range(x), np.sort(x)
    assert inner == pytest.approx((ordered[:5].mean(), ordered[-5:].mean()))
    assert outer[0] <= x.min() <= inner[0] <= inner[1] <= x.max() <= outer[1]
    assert outer_range(7 * x + 100) == pytest.approx(7 * np.array(outer) + 100)
    assert outer_range(np.repeat(x, 5)) == inner_range(np.repeat(x, 5)) == (x.min(), x.max())


def test_a_level_of_one_patient_is_refused_however_many_rows_they_have(tmp_path):
    data = DATA.assign(patient=DATA.index // 6, centre=DATA.index // 30)
    data = data.assign(site=data.site.mask(data.patient == 0, "ear"))
    with pytest.warns(SemiregWarning, match="fewer than 5 patients at 'ear'") as caught:
        fit = semireg.fit("age ~ site", data, family="gaussian", groups="patient")
    assert "discloses_patients" in [each.message.code for each in caught]
    with pytest.raises(SemiregError, match="fewer than 5 patients"):
        fit.save(tmp_path / "model")
    semireg.fit("age ~ site + (1 | centre)", data, "mle", family="gaussian").save(tmp_path / "model")
