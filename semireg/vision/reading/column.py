"""The distinct images of a column: their keys in the cache, their decoding, and what went wrong."""

import hashlib
import os
from collections.abc import Buffer, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import PIL

from semireg.errors import SemiregError, listing
from semireg.util.arrays import Array, chunks
from semireg.util.files import is_path
from semireg.util.notices import warn
from semireg.util.progress import bar
from semireg.vision.reading.cache import KEY
from semireg.vision.reading.decoding import RULES, decode
from semireg.vision.reading.form import DoesNotFit, ImageForm
from semireg.vision.reading.readers.table import fault, file_statuses
from semireg.vision.reading.scale import Facts, Numbers

_FAULTS_SHOWN = 50
_IMAGES_A_BLOCK = 128  # handed to the threads at a time
_LARGEST_QUICK_ARRAY = 3 * 128**2  # numbers; threads cost more than they save on arrays up to this size
_HAS_CHANGE_TIME = os.name != "nt"  # on Windows, st_ctime is when the file was created
_MOST_THREADS = 8  # more would mostly wait for the interpreter, each holding a whole picture


class Column:
    """``rows`` name the values in messages. While ``learning``, ``form`` may be replaced by a wider one."""

    def __init__(
        self, values: Array, form: ImageForm, rows: Sequence[object], progress: bool, learning: bool
    ) -> None:
        self.form, self.rows, self.progress, self.learning = form, rows, progress, learning
        # One PIL image in two rows must not be loaded by two threads at once.
        names = [os.fspath(value) if is_path(value) else id(value) for value in values]
        distinct = dict(zip(names, values, strict=True))
        numbers = {name: number for number, name in enumerate(distinct)}
        self.sources = list(distinct.values())
        self.source_of_row = np.array([numbers[name] for name in names], np.intp)
        self.faults: dict[int, str] = {}
        self._absent: set[int] = set()  # the sources that are paths to nothing
        self.file_bytes = 0
        self.keys = np.zeros(len(self.sources), KEY)
        for number, source in enumerate(self.sources):
            if is_path(source):
                try:
                    self.keys[number] = self._file_key(source)
                except (OSError, ValueError, RuntimeError) as error:
                    self.faults[number] = fault(error)
                    if isinstance(error, FileNotFoundError | NotADirectoryError):
                        self._absent.add(number)

    def decoded(self, numbers: Array) -> Generator[tuple[int, Array, Facts]]:
        """Yield (position in ``numbers``, pixels, facts) for the sound images, and note the others."""
        pool = ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MOST_THREADS))
        try:
            with bar("Reading images", len(numbers), self.progress) as shown:
                for block in chunks(len(numbers), _IMAGES_A_BLOCK):
                    part = numbers[block].tolist()
                    threaded = any(self._is_slow(self.sources[number]) for number in part)
                    results = pool.map(self.decode, part) if threaded else map(self.decode, part)
                    for position, result in enumerate(results, block.start):
                        shown.update(1)
                        if result is not None:
                            yield position, *result
        finally:
            pool.shutdown(cancel_futures=True)

    def decode(self, number: int) -> tuple[Array, Facts] | None:
        source, form = self.sources[number], self.form
        if number in self.faults:
            return None
        is_bytes = type(source) is np.ndarray and source.dtype == np.uint8 and not form.deep
        if is_bytes and source.shape == form.shape:
            return source, (Numbers.BYTES, form.channels == 3, 0, 0, 0, 0)
        try:
            return decode(source, form, self.learning)
        except MemoryError, DoesNotFit:
            raise
        except Exception as error:  # the readers raise many types on damaged files
            self.faults[number] = fault(error)
            return None

    def key_images_in_memory(self) -> None:
        """Key the images that are not files by their content, since the caller may alter them."""
        others = []
        for number, source in enumerate(self.sources):
            if type(source) is np.ndarray and source.flags.c_contiguous and source.dtype.kind in "buif":
                self.keys[number] = self._key((source.shape, source.dtype.str), source.data)
            elif not is_path(source):
                others.append(number)
        with closing(self.decoded(np.array(others, np.intp))) as results:
            for position, pixels, facts in results:
                self.keys[others[position]] = self._key(facts, pixels.tobytes())

    def raise_faults(self) -> None:
        """One error for all unreadable rows."""
        if not self.faults:
            return
        bad = np.flatnonzero(np.isin(self.source_of_row, list(self.faults)))
        labels = list(self.rows)
        lines = [f"{len(bad):,} of {len(labels):,} images cannot be read. Mend them or leave out their rows."]
        relative = False
        for row in bad[:_FAULTS_SHOWN]:
            number = int(self.source_of_row[row])
            source, problem = self.sources[number], self.faults[number]
            name = f"'{str(source)[:300]}'" if is_path(source) else "the image"
            lines.append(f"  row {labels[row]}: {name} {problem}")
            relative |= number in self._absent and not Path(source).is_absolute()
        if len(bad) > _FAULTS_SHOWN:
            lines.append(f"  and rows {listing((labels[row] for row in bad[_FAULTS_SHOWN:]), 200)}")
        if relative:
            lines.append(f"Relative paths start from the working folder, {Path.cwd()}.")
        raise SemiregError("\n".join(lines))

    def warn_of_mixed_depths(self, depths: Array) -> None:
        """``depths`` are the sources', where they were inferred to bring them to 8 bits."""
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

    def _is_slow(self, source: object) -> bool:
        return not isinstance(source, np.ndarray) or source.size > _LARGEST_QUICK_ARRAY

    def _file_key(self, path: str | os.PathLike[str]) -> bytes:
        statuses = file_statuses(path, self.form.volume)
        self.file_bytes += sum(status.st_size for status in statuses.values())
        stamps = [(s.st_size, s.st_mtime_ns, _change_mark(file, s), s.st_ino) for file, s in statuses.items()]
        return self._key(stamps, os.fsencode(Path(path).absolute()))

    def _key(self, description: object, content: Buffer) -> bytes:
        """A learnt scale is applied after the cache, so that all the folds of a workflow share one copy."""
        rules = (RULES, PIL.__version__, self.form.window, self.form.guesses_depth)
        digest = hashlib.sha256(repr((rules, description)).encode())
        digest.update(content)
        return digest.digest()[: KEY.itemsize]


def _change_mark(path: Path, status: os.stat_result) -> int | bytes:
    """Something that changes with a file, even where a copying tool restores its modification time."""
    if _HAS_CHANGE_TIME:
        return status.st_ctime_ns
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
