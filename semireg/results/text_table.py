"""A statsmodels table whose cells stay text in a notebook."""

from typing import Any

from statsmodels.iolib.table import SimpleTable


class TextTable(SimpleTable):
    """statsmodels would put the cells into HTML and LaTeX as they are, and so run any markup in a level."""

    html: str
    latex: str

    def as_html(self, **formats: Any) -> str:
        return self.html

    def as_latex_tabular(self, center: bool = True, **formats: Any) -> str:
        return "\n".join([r"\begin{center}", self.latex, r"\end{center}"]) if center else self.latex
