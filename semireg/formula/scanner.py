"""Split a formula's text into operators, factors and calls."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from semireg.errors import SemiregError
from semireg.formula import r_syntax
from semireg.formula.call import RANDOM, Call
from semireg.formula.factors import Factor, Reader, column_factor
from semireg.formula.syntax import NAME, STRING

type Token = str | Factor | Call

MAX_ORDER = 8

_COLUMN = rf"(?:{NAME}|`[^`]*`)"
_GROUP = rf"(?:{r_syntax.FACTOR}\s*\(\s*{_COLUMN}\s*\)|{_COLUMN})"
_GROUPS = re.compile(rf"\s*{_GROUP}(?:\s*[:/]\s*{_GROUP})*\s*")
_TOKEN = re.compile(
    rf"\s+|{r_syntax.PACKAGE}"
    rf"|(?P<call>{NAME}\s*\(|\{{)|(?P<name>{_COLUMN})"
    r"|(?P<operator>\*\*|%in%(?!\s*c\s*\()|\d+(?![\w.])|[-+*/:^().~])"
)
_METHOD = re.compile(rf"\.{NAME}\s*\(")
_BRACKET = re.compile(rf"{STRING}|`[^`]*`|[(\[{{}}\])]|\|\|?")


@dataclass(frozen=True)
class RandomCall(Call):
    """``(x | g)``. Its ``arguments`` name the groups, and the tokens before the bar are ``varying``."""

    varying: tuple[Token, ...]
    correlated: bool

    @property
    def group_columns(self) -> tuple[str, ...]:
        return tuple(str(argument.column) for argument in self.arguments)


def refuse_bare_names(text: str, columns: Collection[str]) -> None:
    """Read as operators, CD4+ or CA-1 might name other columns and raise no error."""
    bare = re.sub(rf"{STRING}|`[^`]*`", "`", text)
    for name in columns:
        is_odd = name in bare and not re.fullmatch(NAME, name.strip()) and re.search(r"[^\W\d]", name)
        if is_odd and re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", bare):
            raise SemiregError(f"put the column name {name!r} in backticks: `{name}`.")


def scan(text: str, reader: Reader) -> Iterator[Token]:
    """Operators as text, and everything else as factors and calls."""
    position, bars = 0, _bars(text)
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None:
            raise _unreadable(text, position)
        position = token.end()
        if token["operator"] and (bar := bars.get(token.start())):
            position = _end_of_bracket(text, token.start())
            yield from _random_calls(
                text[token.end() : bar.start()], bar[0], text[bar.end() : position - 1], reader
            )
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
        return SemiregError("| stands only in a random effect, in brackets: (1 | group) or (1 + x | group).")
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


def _bars(text: str) -> dict[int, re.Match[str]]:
    """The first bar that stands directly inside a bracket, by the place of that bracket."""
    opened: list[int] = []
    bars: dict[int, re.Match[str]] = {}
    for found in _BRACKET.finditer(text):
        if found[0] in "([{":
            opened.append(found.start())
        elif found[0] in ")]}":
            del opened[-1:]
        elif found[0] in "||" and opened:
            bars.setdefault(opened[-1], found)
    return bars


def _random_calls(varying: str, bar: str, groups: str, reader: Reader) -> Iterator[Token]:
    """``(x | a/b)`` is ``(x | a) + (x | a:b)``, as in lme4."""
    varying, typed = varying.strip(), f"({varying}{bar}{groups})"[:200]
    if not _GROUPS.fullmatch(groups):
        raise SemiregError(
            f"cannot read the groups in {typed}. Name one column, as in (1 | a), or join several as in "
            "(1 | a:b) or (1 | a/b). For crossed groupings, write (1 | a) + (1 | b)."
        )
    is_nested = any(
        varying[start] == "(" and not varying[:start].rstrip()[-1:].isalnum() for start in _bars(varying)
    )
    tokens = () if is_nested else tuple(scan(varying, reader))
    if not tokens or any(isinstance(token, Call) or token in (".", "~") for token in tokens):
        raise SemiregError(f"before the bar in {typed}, write 1 or linear terms, as in (1 + x | group).")
    names: list[str] = []
    yield "("
    for name, joint in re.findall(rf"(?:{r_syntax.FACTOR}\s*\(\s*)?({_COLUMN})[\s)]*([:/]?)", groups):
        names.append(reader.check_column(name.strip("`")))
        if len(names) > MAX_ORDER:
            raise SemiregError(f"a random effect's groups may combine up to {MAX_ORDER} columns.")
        if joint != ":":
            label, columns = (
                f"({varying} {bar} {':'.join(names)})",
                (column_factor(n).expression for n in names),
            )
            yield RandomCall(RANDOM, reader.terms[RANDOM], label, tuple(columns), {}, tokens, bar == "|")
            yield "+" if joint else ")"
