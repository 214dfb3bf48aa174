"""Decoded images on disk, shared between fits and processes.

A segment is one file: the pixels of some images, then their index. It is written under a
draft name, renamed when complete and never changed again, so no reader sees half of one.
Whoever maps or writes a segment holds a shared lock on it, which the system releases however
the process ends. Making room removes only segments that nobody holds.
"""

import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike
lazy from filelock import FileLock

from semireg.errors import SemiregError
from semireg.util.arrays import Array, Rows
from semireg.util.files import cache_folder
from semireg.vision.reading.form import ImageForm, Scale
from semireg.vision.reading.scale import FACTS, Facts, to_levels

if sys.platform != "win32":
    import fcntl

DEFAULT_GB = 32.0
SEGMENT_BYTES = 2**29
KEY = np.dtype("S16")
_ENTRY = np.dtype([("key", KEY), ("facts", FACTS)])


class Segment:
    """One mapped file. It pickles as its path."""

    def __init__(self, path: Path, form: ImageForm, file: IO[bytes] | None = None) -> None:
        self.path, self.form = path, form
        self._bytes = None if file is None else _map(file)

    def __reduce__(self) -> tuple[object, ...]:
        return Segment, (self.path, self.form)

    def contents(self) -> tuple[Array, Array]:
        """The pixels (n, *form.shape) and their index (n,)."""
        if self._bytes is None:
            try:
                with self.path.open("rb") as file:
                    self._bytes = _map(file)
            except OSError as error:
                raise SemiregError(
                    f"The image cache file {self.path} was cleared while in use, or is on another machine. "
                    "Run the call again; on a cluster, set SEMIREG_CACHE to a folder that all workers share."
                ) from error
        count = len(self._bytes) // _entry_bytes(self.form)
        pixels, index = np.split(self._bytes, [count * self.form.nbytes])
        return pixels.view(self.form.dtype).reshape(count, *self.form.shape), index.view(_ENTRY)


class CachedImages:
    """A read-only stack of images on disk. Indexing its rows gives an array in memory."""

    def __init__(
        self, form: ImageForm, segments: list[Segment], places: Array, gains: Array | None = None
    ) -> None:
        """``places`` is (n, 2): each row's segment and its position there. ``gains`` go with a scale."""
        self.shape, self.dtype = (len(places), *form.shape), form.dtype
        self.ndim, self.nbytes = len(self.shape), len(places) * form.nbytes
        self._form, self._segments, self._places, self._gains = form, segments, places, gains

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Rows | int) -> Array:
        if isinstance(rows, tuple):
            raise TypeError("Cached images take one index, for their rows.")
        # A torch tensor of one row would otherwise index as a scalar, and lose its axis.
        rows = np.asarray(rows) if hasattr(rows, "__array__") else rows
        places = self._places[rows]
        segment, position = places.reshape(-1, 2).T
        images = np.empty((len(segment), *self.shape[1:]), self.dtype)
        for number in np.unique(segment):
            here = segment == number
            images[here] = self._segments[number].contents()[0][position[here]]
        if self._gains is not None and self._form.scale is not None:
            to_levels(images, self._gains[rows].ravel(), self._form.scale)
        return images.reshape(*places.shape[:-1], *self.shape[1:])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def on(self, scale: Scale, gains: Array) -> CachedImages:
        """The same images, which indexing puts on this scale."""
        return CachedImages(replace(self._form, scale=scale), self._segments, self._places, gains)

    def view(self, rows: Array) -> CachedImages:
        gains = None if self._gains is None else self._gains[rows]
        return CachedImages(self._form, self._segments, self._places[rows], gains)


class CacheIndex:
    """Where the images with these distinct, sorted keys lie in the cache, and room for the rest."""

    def __init__(self, keys: Array, form: ImageForm) -> None:
        self.keys, self.form = keys, form
        self.prefix = f"{'x'.join(map(str, form.shape))}{form.dtype}"
        self.segments: list[Segment] = []
        self.places = np.full((len(keys), 2), -1, np.int32)
        self.facts = np.zeros(len(keys), FACTS)
        with _locked() as folder:
            for path in folder.glob(f"{self.prefix}-*.pixels"):
                # The name gives the length, which exposes a file cut short by a copy or a crash.
                if path.stem.endswith(f"-{path.stat().st_size}") and self._take(Segment(path, form)):
                    os.utime(path)

    def missing(self) -> Array:
        return np.flatnonzero(self.places[:, 0] < 0)

    def images(self, which: Array) -> CachedImages:
        return CachedImages(self.form, self.segments, self.places[which])

    def store(self, decoded: Iterator[tuple[int, Array, Facts]]) -> None:
        """Write the missing images, which arrive as (position among the keys, pixels, facts)."""
        each = _entry_bytes(self.form)
        remaining = len(self.missing())
        while remaining:
            count = min(remaining, max(SEGMENT_BYTES // each, 1))
            index: list[tuple[bytes, Facts]] = []
            with _draft(count * each, remaining * each) as (path, file):
                try:
                    for _, (position, pixels, facts) in zip(range(count), decoded, strict=False):
                        file.write(pixels.tobytes())
                        index.append((self.keys[position], facts))
                except KeyboardInterrupt:
                    self._publish(path, file, index)  # the next run resumes from here
                    raise
                self._publish(path, file, index)
            remaining = remaining - count if len(index) == count else 0

    def _publish(self, draft: Path, file: IO[bytes], index: list[tuple[bytes, Facts]]) -> None:
        if not index:
            return
        file.seek(len(index) * self.form.nbytes)
        file.write(np.array(index, _ENTRY).tobytes())
        file.truncate()
        os.fsync(file.fileno())
        path = draft.with_name(f"{self.prefix}-{draft.stem}-{file.tell()}.pixels")
        with _locked():
            if sys.platform == "win32":  # which cannot rename an open file
                file.close()
            # A draft that clear_cache removed meanwhile can still be read through its handle.
            with suppress(FileNotFoundError):
                draft.replace(path)
            self._take(Segment(path, self.form, None if file.closed else file))

    def _take(self, segment: Segment) -> bool:
        index = segment.contents()[1]
        nearest = np.searchsorted(self.keys, index["key"]).clip(max=len(self.keys) - 1)
        found = np.flatnonzero((self.keys[nearest] == index["key"]) & (self.places[nearest, 0] < 0))
        if len(found):
            self.places[nearest[found], 0] = len(self.segments)
            self.places[nearest[found], 1] = found
            self.facts[nearest[found]] = index["facts"][found]
            self.segments.append(segment)
        return bool(len(found))


def clear_cache() -> int:
    """Delete every decoded image that semireg has kept on disk, and return the bytes freed."""
    freed = 0
    with _locked() as folder:
        for path in _files(folder):
            size = path.stat().st_size
            try:
                path.unlink()
            except PermissionError as error:
                raise SemiregError(f"Cannot delete {path}. Close the programs that use it.") from error
            freed += size
    return freed


def _entry_bytes(form: ImageForm) -> int:
    return form.nbytes + _ENTRY.itemsize


def _files(folder: Path) -> list[Path]:
    return [*folder.glob("*.pixels"), *folder.glob("*.draft")]


@contextmanager
def _locked() -> Iterator[Path]:
    """The cache's folder, in which nobody else adds or removes a file meanwhile."""
    folder = cache_folder("images").absolute()
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    with FileLock(folder / "lock", mode=0o600):
        # Without this, a killed process would leave patient images that nothing ever reads.
        for draft in folder.glob("*.draft"):
            _remove_if_idle(draft)
        yield folder


def _hold(file: IO[bytes]) -> None:
    # Windows needs no lock: it refuses to delete a file that is open.
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_SH)


def _map(file: IO[bytes]) -> Array:
    _hold(file)  # the map duplicates the handle, so the lock lasts as long as the array
    return np.asarray(np.memmap(file, np.uint8, "r"))


def _remove_if_idle(path: Path) -> bool:
    try:
        if sys.platform != "win32":
            with path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
    except OSError:
        return False
    return True


@contextmanager
def _draft(length: int, room: int) -> Iterator[tuple[Path, IO[bytes]]]:
    with _locked() as folder:
        _make_room(folder, room)
        path = folder / f"{uuid.uuid4().hex}.draft"
        path.touch(0o600)
        file = path.open("r+b")
        _hold(file)
        file.truncate(length)  # so that other writers count it in full
    try:
        with file:
            yield path, file
    finally:
        with _locked():
            path.unlink(missing_ok=True)


def _limit() -> float:
    text = os.environ.get("SEMIREG_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise SemiregError(f"SEMIREG_CACHE_GB must be a number of gigabytes, such as 50, not {text!r}.")


def _make_room(folder: Path, needed: int) -> None:
    """Remove the idle segments that were used longest ago, until ``needed`` more bytes fit."""
    files = {path: path.stat() for path in _files(folder)}
    used = sum(status.st_size for status in files.values())
    limit, disk = _limit(), used + shutil.disk_usage(folder).free
    room = min(limit, disk)
    for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
        if needed <= room < used + needed and _remove_if_idle(path):
            used -= files[path].st_size
    if used + needed > room:
        cause, remedy = (
            (f"is limited to {limit / 1e9:.3g} GB", "Raise the environment variable SEMIREG_CACHE_GB")
            if limit <= disk
            else (f"has {disk / 1e9:.3g} GB of disk", "Set SEMIREG_CACHE to a folder on a larger disk")
        )
        raise SemiregError(
            f"The decoded images need {needed / 1e9:.3g} GB more, but the cache in {folder} {cause} and "
            f"holds {used / 1e9:.3g} GB. {remedy}, or give cnn() a smaller size=."
        )
