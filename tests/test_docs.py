"""The manual's examples run, its links resolve, and its site is complete."""

import re
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

import pytest
from matplotlib import pyplot

import semireg

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
VIGNETTES = sorted(ROOT.glob("vignettes/*.md"))
FENCE = re.compile(r"^( *)```(\S*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def name(page):
    return page.relative_to(ROOT).as_posix()


def read(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    """Each ```python block, padded so that a traceback gives its line in the page. ```py is a fragment."""
    text = read(page)
    return [
        "\n" * text.count("\n", 0, block.start(3)) + re.sub(rf"(?m)^{block[1]}", "", block[3])
        for block in FENCE.finditer(text)
        if block[2] == "python"
    ]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)$", FENCE.sub("", read(page)))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
@pytest.mark.parametrize("page", [page for page in MANUAL if examples(page)], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Dataclasses and pickle look a class's module up by its name.
    module = module_from_spec(spec_from_loader("example", SourceFileLoader("example", str(page))))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    try:
        for example in examples(page):
            exec(compile(example, str(page), "exec"), vars(module))
    finally:
        pyplot.close("all")


@pytest.mark.parametrize("page", [*MANUAL, *VIGNETTES, ROOT / "data-raw" / "README.md"], ids=name)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", read(page)))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"\.\. auto\w+:: semireg\.(\w+)", read(ROOT / "docs" / "api.md"))
    assert sorted(listed) == sorted(semireg.__all__)


def test_a_vignette_without_its_data_is_listed_as_not_run(tmp_path, monkeypatch):
    pytest.importorskip("yaml")
    # The settings write to the environment, for the kernels.
    monkeypatch.setattr("os.environ", {"SEMIREG_DATA": str(tmp_path)})
    mark_not_run = runpy.run_path(str(ROOT / "docs" / "conf.py"))["mark_not_run"]

    def shown(page, quick=False):
        app, source = types.SimpleNamespace(config=types.SimpleNamespace(quick=quick)), [read(page)]
        mark_not_run(app, f"vignettes/{page.stem}", source)
        return source[0]

    for page in VIGNETTES:
        needs_data = bool(re.search(r"os.environ..SEMIREG_DATA", read(page)))
        assert ("(not run)" in shown(page)) == needs_data
        assert ("{code-cell}" in shown(page)) != needs_data

    for path in ("isic2020/ISIC_2020_Training_GroundTruth.csv", "ham10000/lesions.csv"):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).touch()
    slow = ROOT / "vignettes" / "melanoma.md"
    assert shown(slow) == read(slow)
    assert "(not run)" in shown(slow, quick=True)
