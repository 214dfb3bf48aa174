import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import semireg
from semireg import SemiregError, SemiregWarning, select_inputs

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*did not converge")
QUICK = {"restarts": 3, "folds": 3}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(400, 8)), columns=list("abcdefgh"))
    return data.assign(y=(rng.random(400) < expit(1.5 * data.h + 2 * data.c * data.f)) * 1)


@pytest.fixture(scope="module")
def found(data):
    return select_inputs("y ~ .", data, [2, 3, 4], [0, 4, 5], **QUICK)


def test_finds_inputs_that_act_only_together(found, data):
    assert set(found.inputs) >= set("cfh") and found.hidden > 0
    assert found.inputs == list(found.ranking.index[: len(found.inputs)])
    assert list(found.ranking["rank"]) == list(range(1, 9))
    assert set(found.best.relevance().index) == set(found.inputs) and found.best is found.network
    assert found.perceptron.relevance().index[0] == "h"
    assert found.comparison.loc["network", "auc"].difference_lower > 0
    assert found.threshold == pytest.approx(found.best.threshold(data, 0.9))
    assert "optimistic" in repr(found)


def test_scores_are_those_of_cross_validate(found, data):
    assert set(zip(found.scores["size"], found.scores.hidden, strict=True)) == {
        (size, hidden) for size in (2, 3, 4) for hidden in (0, 4, 5)
    }
    row = found.scores[found.scores.hidden == 0].iloc[0]
    folds = semireg.cross_validate(
        f"y ~ {' + '.join(row.inputs)}", data, 3, method="evidence_ard"
    ).fold_scores
    assert (row.auc, row.cross_entropy) == pytest.approx((folds.auc.mean(), -folds.log_score.mean()), 1e-4)


def test_the_ranking_is_redone_at_the_chosen_hidden_size(data):
    scores = select_inputs("y ~ a + c + f + h", data, [3], [1, 4, 5], **QUICK).scores
    first = scores[scores.ranked_with == 5]
    assert len(first) == 3 and set(scores.ranked_with) == {5, first.hidden.iloc[0]}


def test_the_plot_shows_every_score(found):
    from matplotlib.figure import Figure

    ax = found.plot(ax=Figure().subplots())
    assert sorted(y for line in ax.lines[:-1] for y in line.get_ydata()) == sorted(found.scores.auc)


def test_spellings_of_the_candidates_agree_and_large_sizes_mean_all(data):
    rows = data[["h", "a", "c", "y"]]
    results = [select_inputs(f, rows, hidden=[0], **QUICK) for f in ("y ~ .", "y ~ c + h + a", "y ~ mlp(.)")]
    for other in results:
        pd.testing.assert_frame_equal(other.scores, results[0].scores)
    assert list(other.scores["size"]) == [3] and other.network is None and other.comparison is None


@pytest.mark.parametrize("bent", ["a", "z"])
def test_pruned_inputs_are_ordered_by_what_they_could_explain(bent):
    """Mirrored rows leave no linear trend, so the perceptron prunes all but x."""
    rng = np.random.default_rng(0)
    half = pd.DataFrame(rng.normal(size=(200, 5)), columns=["x", "m", "n", "o", bent])
    half["y"] = rng.random(200) < expit(half.x + half[bent] ** 2 - 1)
    data = pd.concat([half, half.assign(**{name: -half[name] for name in ("m", "n", "o", bent)})])
    ranking = select_inputs("y ~ .", data, [1], [0], **QUICK).ranking
    assert list(ranking.index[:2]) == ["x", bent] and ranking.pruned[bent] == 1


@pytest.mark.parametrize("hidden", [0, 2])
def test_awkward_names_levels_and_gaps(data, hidden, tmp_path):
    rows = pd.DataFrame(
        {
            "class": np.where(data.y, "case", "control"),
            "Größe (mm)": data.h.astype(str) + " ",
            "CD4+": data.a.mask(data.index < 20),
            "s": pd.cut(data.b, [-9, -0.5, 0.5, 9], labels=list("xyz")).astype(str),
            "id": data.index // 2,
        }
    )
    with pytest.warns(SemiregWarning, match="dropped 20 of 400") as caught:
        found = select_inputs("`class` ~ .", rows, [1], [hidden], event="case", groups="id", **QUICK)
    assert sum("dropped" in str(w.message) for w in caught) == 1
    assert found.inputs == ["Größe (mm)"] and found.best.nobs == 380 and len(found.ranking) == 3
    again = semireg.fit(found.best.formula, rows[20:], semireg.EvidenceARD(3), event="case", groups="id")
    found.best.save(tmp_path / "best")
    np.testing.assert_allclose(semireg.load(tmp_path / "best").predict(rows), again.predict(rows), 1e-6)


def test_the_perceptron_leaves_out_the_weakest_of_collinear_inputs(data):
    """One row breaks the sum, so the columns are collinear only in the fold that holds it out."""
    rows = data[["y", "a", "h"]].assign(total=data.a + data.h + (data.index == 0))
    with pytest.warns(SemiregWarning, match="leaves out a: collinear"):
        found = select_inputs("y ~ .", rows, [3], [0, 2], **QUICK)
    assert set(found.perceptron.relevance().index) == {"h", "total"}
    assert len(found.network.relevance()) == 3


def test_more_candidates_than_rows():
    rng = np.random.default_rng(0)
    wide = pd.DataFrame(rng.normal(size=(60, 70))).add_prefix("x")
    wide["y"] = 2 * wide.x33 + rng.normal(size=60)
    with pytest.warns(SemiregWarning, match="perceptron leaves out"):
        assert select_inputs("y ~ .", wide, [1], [0], family="gaussian", **QUICK).inputs == ["x33"]


def test_another_family_with_an_offset(data):
    rows = data.assign(y=np.random.default_rng(0).poisson(np.exp(data.a / 2 + data.b / 2)), b=data.b / 2)
    found = select_inputs("y ~ . + offset(b)", rows, [1, 2], [0], family="poisson", **QUICK)
    assert found.inputs[0] == "a" and found.best.formula.endswith("offset(b)")
    assert found.threshold is None and "auc" not in found.scores


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a * b", {}, "Remove a:b"),
        ("y ~ s(a)", {}, r"Remove s\(a\)"),
        ("y ~ 1", {}, "no candidate"),
        ("y ~ mlp(., hidden=3)", {}, "has hidden="),
        ("y ~ .", {"sizes": []}, "sizes is empty"),
        ("y ~ .", {"hidden": [2.5]}, "each of hidden"),
        ("y ~ .", {"method": "mle"}, "Leave method="),
        ("y ~ .", {"restarts": 0}, "restarts must be"),
    ],
)
def test_mistakes(data, formula, options, message):
    with pytest.raises(SemiregError, match=message):
        select_inputs(formula, data, **options)


def test_the_chosen_fit_knows_its_weights(data):
    counted = data[:120].assign(n=np.where(data.h[:120] > 0, 4, 1))
    best = select_inputs("y ~ h + a", counted, [1], [0], restarts=1, folds=2, weights="n").best
    copies = counted.loc[counted.index.repeat(counted.n)].drop(columns="n")
    assert best.fittedvalues.index.equals(counted.index)
    np.testing.assert_allclose(best.evaluate(counted), best.evaluate(copies))
