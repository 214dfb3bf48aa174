"""The user's cache folder, scratch folders, and writes that an interruption cannot leave half done."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeIs

lazy from filelock import FileLock
lazy from platformdirs import user_cache_path

_SCRATCH = "semireg-scratch-"


def cache_folder(name: str) -> Path:
    """A folder that only the user can read, under ``SEMIREG_CACHE`` or the system's cache folder."""
    folder = Path(os.environ.get("SEMIREG_CACHE") or user_cache_path("semireg")) / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that takes the place of ``path`` only once it is complete."""
    # Beside the target, the draft gets the rights that a new file there would. Temporary files do not.
    draft = path.with_name(f".semireg-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private temporary folder. If a kill leaves it behind, the user's next one removes it.

    Its owner holds a lock beside it, which the system frees when the process ends.
    """
    temporary = Path(tempfile.gettempdir())
    for left in temporary.glob(f"{_SCRATCH}*/"):
        lock = left.with_suffix(".lock")
        with suppress(OSError), FileLock(lock, blocking=False):  # an error if in use, or another user's
            shutil.rmtree(left)
            lock.unlink()
    folder = temporary / f"{_SCRATCH}{uuid.uuid4().hex}"
    try:
        with FileLock(folder.with_suffix(".lock")):
            folder.mkdir(mode=0o700)
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    finally:
        folder.with_suffix(".lock").unlink(missing_ok=True)


def is_path(value: object) -> TypeIs[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike)
