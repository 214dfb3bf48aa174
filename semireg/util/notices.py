"""Notices: what the reader of a result should know. Code tells them apart by ``code``, never by ``text``."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from semireg.errors import SemiregWarning
from semireg.util.records import Record

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_GATHERED: ContextVar[list[Notice] | None] = ContextVar("gathered", default=None)


class Notice(Record, tag="notice"):
    """docs/warnings.md lists the codes."""

    code: str
    text: str

    def warn(self) -> None:
        """Warn, pointing at the caller's line and not at ours."""
        if (gathered := _GATHERED.get()) is not None:
            gathered.append(self)
        else:
            warnings.warn(SemiregWarning(self.text, self.code), skip_file_prefixes=(_PACKAGE,))


def warn(code: str, text: str) -> None:
    Notice(code, text).warn()


@contextmanager
def gathered_notices() -> Iterator[list[Notice]]:
    """Collect notices instead of warning. Unlike ``warnings.catch_warnings``, this is safe in threads."""
    notices: list[Notice] = []
    token = _GATHERED.set(notices)
    try:
        yield notices
    finally:
        _GATHERED.reset(token)
