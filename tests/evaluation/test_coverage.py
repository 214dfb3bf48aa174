"""Small seeded versions of the studies in benchmarks/coverage_validation.py."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from semireg.evaluation import scoring

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def studies(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(scoring, "REPLICATES", 20)  # an AUC's interval uses none when so few are misranked
    return SimpleNamespace(**runpy.run_path(str(BENCHMARKS / "coverage_validation.py")))


def test_a_cut_off_gives_new_patients_its_sensitivity(studies):
    _, ours, plain = studies.cut_offs(studies.CUT_OFFS["10 predictors"], 40)
    assert plain < 0.86 and ours == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("shape", ["normal", "exponential"])
def test_the_auc_is_covered_with_few_events(studies, shape):
    ours, delong, _, width = studies.few_events(16, 184, 0.93, shape, 300)
    assert delong < 0.9 and ours >= 0.92 and width <= 1.2


def test_the_auc_is_covered_with_repeated_patients(studies):
    _, ours, _, independent, _ = studies.groups(studies.GROUPS["20 patients of 10 rows"], 50)
    assert independent < 0.8 and ours >= 0.9


def test_cross_validation_covers_the_auc_of_noise(studies):
    _, folds, _, own, _ = studies.cross_validation(studies.CROSS_VALIDATION["5 predictors of noise"], 40)
    assert min(folds, own) >= 0.9
