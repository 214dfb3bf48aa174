"""A short seeded run of the fuzzer; ``python tests/fuzz.py`` does a long one under caps."""

import pytest
from fuzz import formula_cases, fuzz, load_cases


@pytest.mark.parametrize(("cases", "count"), [(formula_cases, 600), (load_cases, 300)])
def test_only_results_and_refusals(cases, count, tmp_path):
    counts, failures, _ = fuzz(cases(tmp_path), range(count))
    assert not failures
    assert min(counts["result"], counts["refused"]) > count / 10
