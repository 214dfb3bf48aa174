"""Sphinx settings for the site: `make vignettes` or `make docs`.

The source folder is the repository's root, so that a relative link means the same here and in a checkout.
"""

import os
import re
from pathlib import Path

import yaml

import semireg

HERE = Path(__file__).parent
DATA = os.environ.get("SEMIREG_DATA")

project, release = "semireg", semireg.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "data-raw/README.md", "docs/*.md", "vignettes/*.md"]
exclude_patterns = [".*", "build", "site"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "semireg"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_use_index = html_domain_indices = False

# Only inline execution can put the value of an expression into the prose.
nb_execution_mode = "inline"
nb_eval_name_regex = ".+"
nb_execution_show_tb = True  # a failing cell is a warning, and the Makefile makes warnings fatal
nb_execution_timeout = -1
nb_execution_in_temp = True
nb_merge_streams = True

# The kernels inherit these, and run in another folder.
os.environ |= {"PYTHONSTARTUP": str(HERE / "kernel.py"), "TQDM_DISABLE": "1"}
if DATA:
    os.environ["SEMIREG_DATA"] = str(Path(DATA).resolve())


def why_not_run(needs: dict, quick: bool) -> str | None:
    absent = [name for name in needs.get("data", []) if not (DATA and (Path(DATA) / name).exists())]
    if absent:
        names = " and ".join(f"`{name}`" for name in absent)
        return (
            f"It needs {names} in the folder that `SEMIREG_DATA` names. "
            "See [Preparing the real data](../data-raw/README.md), then run `make vignettes`."
        )
    if quick and needs.get("slow"):
        return "It takes minutes, so `make docs` skips it. Run `make vignettes`."
    return None


def mark_not_run(app, name, source):
    """Replace a vignette that cannot run with its title, its first paragraph and the reason."""
    if not name.startswith("vignettes/"):
        return
    _, header, body = source[0].split("---\n", 2)
    if reason := why_not_run(yaml.safe_load(header).get("needs", {}), app.config.quick):
        title, summary = re.split(r"\n\n+", body.strip())[:2]
        source[0] = f"{title} (not run)\n\n{summary}\n\n```{{admonition}} Not run\n{reason}\n```\n"


def write_front_door(app, error):
    if error is None:
        page = f"{root_doc}.html"
        forward = f'<meta http-equiv="refresh" content="0; url={page}"><a href="{page}">semireg</a>'
        (app.outdir / "index.html").write_text(f"<!doctype html>{forward}\n")


def setup(app):
    app.add_config_value("quick", False, "env", bool)
    app.connect("source-read", mark_not_run)
    app.connect("build-finished", write_front_door)
