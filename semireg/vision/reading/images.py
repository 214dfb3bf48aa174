"""Read a column of images: each once, in threads, into memory or through the cache."""

import hashlib
import os
from collections.abc import Buffer, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pandas as pd
lazy import PIL

from semireg.errors import SemiregError, listing
from semireg.util.arrays import Array, chunks
from semireg.util.notices import warn
from semireg.util.progress import bar
lazy from semireg.vision.reading.cache import KEY, CachedImages, CacheIndex
lazy from semireg.vision.reading.decoding import RULES, decode, fault, file_status, is_path

type Images = Array | CachedImages

# Images go to disk if their files, or the pixels read from them, take more than this.
LARGE_BYTES = 256_000_000
# Images that the caller already holds in memory go to disk only as a last resort.
LARGE_IN_MEMORY_BYTES = 1_000_000_000
FEWEST_CACHED = 100
_FAULTS_SHOWN = 50
_HAS_CHANGE_TIME = os.name != "nt"  # on Windows, st_ctime is when the file was created


def read_images(values: Array, size: int, rows: pd.Index, progress: bool) -> Images:
    """Read paths, arrays and PIL images as uint8 (n, size, size, 3). ``rows`` name them in messages."""
    column = _Column(values, size, rows, progress)
    pixel_bytes = len(values) * 3 * size**2
    large = pixel_bytes > (LARGE_BYTES if column.file_bytes else LARGE_IN_MEMORY_BYTES)
    if len(values) >= FEWEST_CACHED and (large or column.file_bytes > LARGE_BYTES):
        cached = _through_cache(column)
        return cached if large else cached[:]
    return _into_memory(column)


class _Column:
    """The distinct images among the rows, and what has gone wrong with them."""

    def __init__(self, values: Array, size: int, rows: pd.Index, progress: bool) -> None:
        self.size, self.rows, self.progress = size, rows, progress
        # One PIL image in two rows must not be loaded by two threads at once.
        names = [os.fspath(value) if is_path(value) else id(value) for value in values]
        distinct = dict(zip(names, values, strict=True))
        numbers = {name: number for number, name in enumerate(distinct)}
        self.sources = list(distinct.values())
        self.source_of_row = np.array([numbers[name] for name in names], np.intp)
        self.faults: dict[int, str] = {}
        self.file_bytes = 0
        self.keys = np.zeros(len(self.sources), KEY)
        for number, source in enumerate(self.sources):
            if is_path(source):
                try:
                    status = file_status(source)
                    stamp = (status.st_size, status.st_mtime_ns, _change_mark(source, status), status.st_ino)
                except (OSError, ValueError, RuntimeError) as error:
                    self.faults[number] = fault(error)
                    continue
                self.file_bytes += status.st_size
                self.keys[number] = _key(stamp, os.fsencode(Path(source).absolute()))

    def decoded(self, numbers: Array) -> Generator[tuple[int, Array, int]]:
        """Yield (position in ``numbers``, pixels, depth) for the sound images, and note the others."""
        # More threads would mostly wait for the interpreter, each holding a whole picture.
        pool = ThreadPoolExecutor(min(os.process_cpu_count() or 1, 8))
        try:
            with bar("Reading images", len(numbers), self.progress) as shown:
                for block in chunks(len(numbers), 128):
                    part = numbers[block].tolist()
                    threaded = any(self._is_slow(self.sources[number]) for number in part)
                    results = pool.map(self._decode, part) if threaded else map(self._decode, part)
                    for position, result in enumerate(results, block.start):
                        shown.update(1)
                        if result is not None:
                            yield position, *result
        finally:
            pool.shutdown(cancel_futures=True)

    def _is_slow(self, source: object) -> bool:
        return not isinstance(source, np.ndarray) or source.size > 3 * 128**2

    def _decode(self, number: int) -> tuple[Array, int] | None:
        source = self.sources[number]
        if number in self.faults:
            return None
        if type(source) is np.ndarray and source.dtype == np.uint8 and source.shape == self.shape:
            return source, 0
        try:
            return decode(source, self.size)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's readers raise many types on damaged files
            self.faults[number] = fault(error)
            return None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, 3

    def key_images_in_memory(self) -> None:
        """Key the images that are not files by their content, since the caller may alter them."""
        others = []
        for number, source in enumerate(self.sources):
            if type(source) is np.ndarray and source.flags.c_contiguous and source.dtype.kind in "buif":
                self.keys[number] = _key((source.shape, source.dtype.str), source.data)
            elif not is_path(source):
                others.append(number)
        with closing(self.decoded(np.array(others, np.intp))) as results:
            for position, pixels, depth in results:
                self.keys[others[position]] = _key(depth, pixels.tobytes())

    def report(self, depths: Array) -> None:
        """Raise one error for all unreadable rows; warn if like pixels were put on unlike scales."""
        if self.faults:
            raise SemiregError(self._fault_list())
        depths = depths[self.source_of_row]
        found = np.unique(depths[depths > 0])
        if len(found) > 1:
            labels = list(self.rows)
            scales = (
                f"{2 ** int(depth) - 1} in rows {listing(labels[i] for i in np.flatnonzero(depths == depth))}"
                for depth in found
            )
            warn(
                "mixed_image_scales",
                f"The images seem to be on different scales: white was taken to be {'; '.join(scales)}. "
                "If some are merely dark, they have been brightened: pass all as floats from 0 to 1 instead.",
            )

    def _fault_list(self) -> str:
        bad = np.flatnonzero(np.isin(self.source_of_row, list(self.faults)))
        labels = list(self.rows)
        lines = [f"{len(bad):,} of {len(labels):,} images cannot be read. Mend them or leave out their rows."]
        relative = False
        for row in bad[:_FAULTS_SHOWN]:
            number = int(self.source_of_row[row])
            source, problem = self.sources[number], self.faults[number]
            name = f"'{str(source)[:300]}'" if is_path(source) else "the image"
            lines.append(f"  row {labels[row]}: {name} {problem}")
            relative |= problem == "does not exist" and not Path(source).is_absolute()
        if len(bad) > _FAULTS_SHOWN:
            lines.append(f"  and rows {listing((labels[row] for row in bad[_FAULTS_SHOWN:]), 200)}")
        if relative:
            lines.append(f"Relative paths start from the working folder, {Path.cwd()}.")
        return "\n".join(lines)


def _change_mark(path: str | os.PathLike[str], status: os.stat_result) -> int | bytes:
    """Something that changes with a file, even where a copying tool restores its modification time."""
    if _HAS_CHANGE_TIME:
        return status.st_ctime_ns
    with Path(path).expanduser().open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _key(description: object, content: Buffer) -> bytes:
    digest = hashlib.sha256(repr((RULES, PIL.__version__, description)).encode())
    digest.update(content)
    return digest.digest()[: KEY.itemsize]


def _into_memory(column: _Column) -> Array:
    images = np.empty((len(column.sources), *column.shape), np.uint8)
    depths = np.zeros(len(images), np.uint8)
    missing = np.arange(len(images))
    if len(images) >= FEWEST_CACHED and column.file_bytes:
        # Part of a set that was cached earlier, such as a fold. A small read never needs the cache.
        with suppress(OSError):
            keys, key_of_source = np.unique(column.keys, return_inverse=True)
            index = CacheIndex(keys, column.size)
            absent = np.isin(key_of_source, index.missing())
            images[~absent] = index.images(key_of_source[~absent])[:]
            depths, missing = index.depths[key_of_source], np.flatnonzero(absent)
    with closing(column.decoded(missing)) as results:
        for position, pixels, depth in results:
            images[missing[position]], depths[missing[position]] = pixels, depth
    column.report(depths)
    return images if len(images) == len(column.source_of_row) else images[column.source_of_row]


def _through_cache(column: _Column) -> CachedImages:
    column.key_images_in_memory()
    keys, source_of_key, key_of_source = np.unique(column.keys, return_index=True, return_inverse=True)
    try:
        index = CacheIndex(keys, column.size)
        # In the order of the rows, so that reading them back in that order is sequential.
        missing = index.missing()
        missing = missing[np.argsort(source_of_key[missing])]
        with closing(column.decoded(source_of_key[missing])) as results:
            index.store((missing[position], pixels, depth) for position, pixels, depth in results)
    except OSError as error:
        raise SemiregError(
            f"The image cache cannot be written ({error}). "
            "Set the environment variable SEMIREG_CACHE to a folder of your own with free space."
        ) from error
    column.report(index.depths[key_of_source])
    return index.images(key_of_source[column.source_of_row])
