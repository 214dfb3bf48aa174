"""The user's cache folder, and writes that an interruption cannot leave half done."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeIs

lazy from platformdirs import user_cache_path


def cache_folder(name: str) -> Path:
    """A folder that only the user can read, under ``SEMIREG_CACHE`` or the system's cache folder."""
    folder = Path(os.environ.get("SEMIREG_CACHE") or user_cache_path("semireg")) / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that takes the place of ``path`` only once it is complete."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".semireg-") as folder:
        draft = Path(folder) / "draft"
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)


def is_path(value: object) -> TypeIs[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike)
