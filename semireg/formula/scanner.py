"""Split a formula's text into operators, factors and calls."""

import re
from collections.abc import Collection, Iterator

from semireg.errors import SemiregError
from semireg.formula import r_syntax
from semireg.formula.call import RANDOM, Call
from semireg.formula.factors import Factor, Reader, column_factor
from semireg.formula.syntax import NAME, STRING

type Token = str | Factor | Call

MAX_ORDER = 8

_COLUMN = rf"(?:{NAME}|`[^`]*`)"
_GROUP = rf"(?:{r_syntax.FACTOR}\s*\(\s*{_COLUMN}\s*\)|{_COLUMN})"
_TOKEN = re.compile(
    rf"\s+|{r_syntax.PACKAGE}|(?P<random>\(\s*1\s*\|\s*(?P<groups>{_GROUP}(?:\s*[:/]\s*{_GROUP})*)\s*\))"
    rf"|(?P<call>{NAME}\s*\(|\{{)|(?P<name>{_COLUMN})"
    r"|(?P<operator>\*\*|%in%(?!\s*c\s*\()|\d+(?![\w.])|[-+*/:^().~])"
)
_METHOD = re.compile(rf"\.{NAME}\s*\(")
_BRACKET = re.compile(rf"{STRING}|`[^`]*`|[(\[{{}}\])]")


def refuse_bare_names(text: str, columns: Collection[str]) -> None:
    """Read as operators, CD4+ or CA-1 might name other columns and raise no error."""
    bare = re.sub(rf"{STRING}|`[^`]*`", "`", text)
    for name in columns:
        is_odd = name in bare and not re.fullmatch(NAME, name.strip()) and re.search(r"[^\W\d]", name)
        if is_odd and re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", bare):
            raise SemiregError(f"put the column name {name!r} in backticks: `{name}`.")


def scan(text: str, reader: Reader) -> Iterator[Token]:
    """Operators as text, and everything else as factors and calls."""
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None:
            raise _unreadable(text, position)
        position = token.end()
        if token["random"]:
            yield from _random_intercepts(token["groups"], reader)
        elif token["call"]:
            position = _end_of_bracket(text, position - 1)
            if token["call"] == "{":
                yield reader.read(text[token.end() : position - 1].strip())
                continue
            while method := _METHOD.match(text, position):
                position = _end_of_bracket(text, method.end() - 1)
            yield reader.read(text[token.start() : position])
        elif token["name"]:
            yield reader.read(token["name"])
        elif token["operator"]:
            yield token["operator"]


def _unreadable(text: str, position: int) -> SemiregError:
    if text[position] == "|":
        return SemiregError(
            "| stands only in a random intercept, written (1 | group). There are no random slopes."
        )
    if text.startswith(("!", "%in%", "<", ">", "=="), position):
        return SemiregError(
            f"cannot read the formula from {text[position : position + 30]!r} on. "
            "Put a condition in I(...), as in I(age > 50), I(!smoker) or I(site %in% c('arm', 'leg'))."
        )
    return SemiregError(
        f"cannot read the formula from {text[position : position + 30]!r} on. "
        "Put a column name with spaces or symbols in backticks, and arithmetic in I(...)."
    )


def _end_of_bracket(text: str, start: int) -> int:
    depth = 0
    for found in _BRACKET.finditer(text, start):
        if found[0] in "([{":
            depth += 1
        elif found[0] in ")]}":
            depth -= 1
        if depth == 0:
            return found.end()
    raise SemiregError(f"the bracket in {text[max(start - 20, 0) : start + 30]!r} is never closed.")


def _random_intercepts(groups: str, reader: Reader) -> Iterator[Token]:
    """``(1 | a/b)`` is ``(1 | a) + (1 | a:b)``, as in lme4."""
    names: list[str] = []
    yield "("
    for name, joint in re.findall(rf"(?:{r_syntax.FACTOR}\s*\(\s*)?({_COLUMN})[\s)]*([:/]?)", groups):
        names.append(reader.check_column(name.strip("`")))
        if len(names) > MAX_ORDER:
            raise SemiregError(f"a random intercept may combine up to {MAX_ORDER} columns.")
        if joint != ":":
            yield Call(
                RANDOM,
                reader.terms[RANDOM],
                f"(1 | {':'.join(names)})",
                tuple(column_factor(n).expression for n in names),
                {},
            )
            yield "+" if joint else ")"
