"""Rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import semireg
from semireg.families import FAMILIES
from semireg.inference.methods import METHODS

PACKAGE = Path(semireg.__file__).parent


def nodes(*exempt):
    for path in sorted(PACKAGE.rglob("*.py")):
        if not (name := path.relative_to(PACKAGE).as_posix()).startswith(exempt):
            yield from ((name, node) for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def compared_with(names, *exempt):
    return [
        f"{file}:{node.lineno}"
        for file, node in nodes("storage/migrations.py", *exempt)  # a migration reads what was once written
        if isinstance(node, ast.Compare | ast.MatchValue)
        and any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node))
    ]


def test_no_other_code_knows_one_family_or_method_from_another():
    assert not compared_with({*FAMILIES, *(family.link.name for family in FAMILIES.values())}, "families/")
    assert not compared_with(set(METHODS))


def test_every_warning_has_a_documented_code():
    used = {
        node.args[0].value
        for _, node in nodes()
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("warn", "Notice")
        and isinstance(node.args[0], ast.Constant)
    }
    page = (Path(__file__).parents[1] / "docs" / "warnings.md").read_text(encoding="utf-8")
    assert used | {"dropped_rows"} == set(re.findall(r"(?m)^\| `(\w+)`", page))


def test_a_warning_carries_its_code_and_points_at_the_caller():
    data = semireg.datasets.simulate_cohort(200, missing=0.1)
    with pytest.warns(semireg.SemiregWarning) as caught:
        semireg.fit("malignant ~ age", data)
    assert [(found.message.code, found.filename) for found in caught] == [("dropped_rows", __file__)]


def test_a_tabular_fit_imports_no_heavy_library():
    script = """
import sys, tempfile, semireg
fit = semireg.fit("malignant ~ age + sex", semireg.datasets.simulate_cohort(200))
str(fit.summary())
with tempfile.TemporaryDirectory() as folder:
    fit.save(folder + "/model")
    semireg.load(folder + "/model")
heavy = {"torch", "matplotlib", "xarray", "cmdstanpy", "joblib", "PIL", "statsmodels"}
print(*sorted(heavy & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
