"""The summary as text, HTML and LaTeX."""

import re
from html.parser import HTMLParser

import pytest
from entry_points import FORMULA, changed, clinic, mle
from statsmodels.formula.api import logit

import semireg
from semireg import SemiregError, SemiregWarning

DATA = clinic()
MARKUP = ["<script>alert(1)</script>", r"\input{secret} 5% & $x_1^2$ #~", "</td><img src=x> &amp; \\(a\\)"]


def line(text, start):
    return next(row for row in text.splitlines() if row.startswith(start)).removeprefix(start).split()


def test_the_table_holds_statsmodels_numbers():
    text, expected = str(mle(FORMULA, DATA).summary(0.1)), logit(FORMULA, DATA).fit(disp=0)
    assert re.search(r"coef +std err +z +P>\|z\| +\[0.05 +0.95\]", text)
    for name, limits in expected.conf_int(0.1).iterrows():
        row = [*(getattr(expected, key)[name] for key in ("params", "bse", "tvalues", "pvalues")), *limits]
        assert list(map(float, line(text, name + " "))) == pytest.approx(row, abs=6e-4)


def test_a_bayesian_summary_describes_the_model():
    data = DATA.assign(patient=DATA.index // 4, tiny=DATA.age * 1e9)
    formula = "y ~ tiny + site + s(dose) + offset(dose / 10) + (1 | patient)"
    fit = semireg.fit(formula, data, prior={"site": semireg.Normal(0, 2)})
    text = " ".join(fit.summary().as_text().split())
    for part in (
        formula,
        "event y = 1",
        "240 used, 0 dropped",
        "N(0, 2) on site[T.leg], site[T.torso]",
        "Converged: yes",
        "khat",
        f"Events: {DATA.y.sum()} ({DATA.y.mean():.1%})",
        "Intercept The starting level",
        "site 3 categories, compared with arm.",
        "s(dose) A smooth curve, shaped by the data; effective degrees",
        "offset(dose / 10) An offset",
        "60 groups",
    ):
        assert part in text
    found = list(map(float, line(fit.summary().as_text(), "tiny ")))
    assert found == pytest.approx([fit.params.tiny, fit.bse.tiny, *fit.conf_int().loc["tiny"]], 1e-3, 0)
    assert float(line(fit.summary().as_text(), "sd(patient)")[0]) == pytest.approx(
        fit.scales.item(), abs=1e-4
    )


def test_warnings_are_repeated_in_every_form():
    with pytest.warns(SemiregWarning):
        summary = semireg.fit("y ~ age", DATA.assign(y=DATA.age > 50)).summary()
    assert all(
        "Warning: separation" in text for text in (repr(summary), summary._repr_html_(), summary.as_latex())
    )


def test_a_model_without_coefficients_has_a_summary():
    assert "0/1" in mle("y ~ 1", DATA, family="ordinal").summary().as_text().replace("|", "/")


def test_alpha_is_checked():
    with pytest.raises(SemiregError, match="between 0 and 1"):
        mle(FORMULA, DATA).summary(95)


@pytest.fixture(scope="module")
def marked_up():
    name, level, event = MARKUP
    data = changed(DATA, "age", {0: None}).rename(columns={"age": name})
    data = data.assign(site=DATA.site.replace({"leg": f"l{level}", "torso": "two\n\nlines"}))
    with pytest.warns(SemiregWarning, match="dropped"):
        fit = mle(
            f"y ~ `{name}` + site + s(dose, by=site)",
            data.assign(y=DATA.y.map({0: "no", 1: event})),
            event=event,
        )
    return fit.summary()


def test_markup_stays_text_in_html(marked_up):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(marked_up.as_html())
    assert tags <= {"div", "p", "b", "span", "table", "tr", "td", "th"}
    assert all(name in "".join(texts) for name in MARKUP)
    assert not any(re.search(r"\$.*\$|\\\(", text) for text in texts)


def test_markup_stays_text_in_each_of_the_tables(marked_up):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    for table in marked_up.tables:
        parser.feed(table._repr_html_())
        assert r"\input" not in table.as_latex_tabular() + table._repr_latex_()
    assert tags <= {"span", "table", "tr", "td", "th"}
    assert all(name in "".join(texts) for name in MARKUP)
    assert MARKUP[0] in marked_up.tables[1].as_text() and MARKUP[0] in marked_up.tables[1].as_csv()


def test_every_value_has_its_own_html_cell(marked_up):
    cells = sum(len(row) for table in marked_up.tables for row in table)
    assert len(re.findall("</t[dh]>", marked_up.as_html())) == cells


def test_markup_stays_text_in_latex(marked_up):
    latex = marked_up.as_latex()
    commands = {name for name in re.findall(r"\\([a-zA-Z]+)", latex) if not name.startswith("text")}
    assert commands == {"begin", "end", "toprule", "midrule", "bottomrule", "linewidth"}
    assert r"\textbackslash{}input\{secret\} 5\% \& \$x\_1\textasciicircum{}2\$ \#\textasciitilde{}" in latex
    assert not re.search(r"(?<!\\)[%$#_^~<>]", latex)
    for table in re.findall(r"(?s)\\toprule\n(.*?)\\bottomrule", latex):
        assert len({row.count(" & ") for row in table.splitlines() if row != r"\midrule"}) == 1
