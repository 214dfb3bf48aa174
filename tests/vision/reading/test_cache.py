import os
import pickle
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image

from semireg.errors import SemiregError, SemiregWarning
from semireg.vision.reading import cache, column
from semireg.vision.reading import images as reading
from semireg.vision.reading.cache import CachedImages, clear_cache
from semireg.vision.reading.form import ImageForm

PIXELS = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
ENTRY = 8 * 8 * 3 + 31

# Reads the files in another process, which stops half way until it is told to go on.
WRITER = """
import sys, numpy
from semireg.vision.reading import cache, column
from semireg.vision.reading import images as reading
reading.LARGE_BYTES, reading.FEWEST_CACHED, cache.SEGMENT_BYTES = 0, 1, 20 * 223
decoded = column.Column.decoded
def pausing(self, numbers):
    for count, item in enumerate(decoded(self, numbers)):
        if count == 30:
            print("paused", flush=True)
            input()
        yield item
column.Column.decoded = pausing
form = reading.ImageForm(8, guesses_depth=True)
print(reading.read_images(numpy.array(sys.argv[1:], object), form, range(60), False)[:].sum())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache, scaled down so that 40 tiny images are a large input and 20 fill a segment."""
    monkeypatch.setenv("SEMIREG_CACHE", str(tmp_path / "my cache"))
    monkeypatch.setattr(reading, "LARGE_BYTES", 39 * 192)
    monkeypatch.setattr(reading, "LARGE_IN_MEMORY_BYTES", 50 * 192)
    monkeypatch.setattr(reading, "FEWEST_CACHED", 5)
    monkeypatch.setattr(cache, "SEGMENT_BYTES", 20 * ENTRY)
    return tmp_path / "my cache" / "images"


@pytest.fixture
def paths(tmp_path):
    files = np.array([tmp_path / f"{number}.bmp" for number in range(60)])
    for path, pixels in zip(files, PIXELS, strict=True):
        Image.fromarray(pixels).save(path)
    return files


@pytest.fixture
def decoded(monkeypatch):
    seen, decode = [], column.decode
    monkeypatch.setattr(column, "decode", lambda value, *rest: seen.append(value) or decode(value, *rest))
    return seen


@pytest.fixture
def writer(paths):
    with ExitStack() as stack:
        command = [sys.executable, "-c", WRITER, *paths]
        process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        stack.callback(process.kill)
        assert process.stdout.readline() == "paused\n"
        yield process


def read(values, size=8):
    return reading.read_images(
        values, ImageForm(size, guesses_depth=True), range(len(values)), progress=False
    )


def stored(folder):
    return sum(path.stat().st_size for path in folder.glob("*"))


def test_a_view_indexes_like_an_array(paths):
    view = read(paths)
    assert isinstance(view, CachedImages)
    assert (len(view), view.shape) == (60, PIXELS.shape)
    for rows in (slice(None), slice(55, 5, -7), 41, -1, [], np.array([59, 0, 0, 21]), np.arange(60) % 3 == 0):
        np.testing.assert_array_equal(view[rows], PIXELS[rows], strict=True)
    np.testing.assert_array_equal(np.asarray(view), PIXELS)


def test_later_reads_and_subsets_decode_nothing(paths, decoded, folder):
    read(paths[:45])
    read(paths)
    assert len(decoded) == 60
    for rows in (np.arange(60)[::-1], np.arange(10, 20), np.arange(90) % 50):
        np.testing.assert_array_equal(read(paths[rows])[:], PIXELS[rows])
    assert (len(decoded), stored(folder)) == (60, 60 * ENTRY)
    assert read(paths, size=9)[0].shape == (9, 9, 3)


@pytest.mark.parametrize("count", [10, 60])
def test_a_changed_file_is_noticed_even_with_its_size_and_date_kept(paths, decoded, count):
    read(paths)
    before = paths[3].stat()
    Image.fromarray(PIXELS[4]).save(paths[3])
    os.utime(paths[3], ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(read(paths[:count])[3], PIXELS[4])
    assert len(decoded) == 61
    paths[3].unlink()
    with pytest.raises(SemiregError, match=r"row 3: .*does not exist"):
        read(paths[:count])


def test_a_changed_file_is_noticed_where_files_have_no_change_time(paths, decoded, monkeypatch):
    statuses = {str(path): path.stat() for path in paths}
    monkeypatch.setattr(column, "file_statuses", lambda path, _: {path: statuses[str(path)]})
    monkeypatch.setattr(column, "_HAS_CHANGE_TIME", False)
    read(paths)
    Image.fromarray(PIXELS[4]).save(paths[3])
    np.testing.assert_array_equal(read(paths)[3], PIXELS[4])
    assert len(decoded) == 61


def test_large_sets_of_arrays_are_keyed_by_content():
    values = np.empty(60, object)
    values[:] = [*PIXELS[:20].copy(), *np.asfortranarray(PIXELS[20:40]), *map(Image.fromarray, PIXELS[40:])]
    np.testing.assert_array_equal(read(values)[:], PIXELS)
    values[0][:] = values[20][:] = 7
    values[40].paste((7, 7, 7), (0, 0, 8, 8))
    view = read(values)
    assert isinstance(view, CachedImages)
    assert (view[[0, 20, 40]] == 7).all()


def test_mixed_scales_are_reported_from_the_cache_too(paths):
    for row, white in enumerate((4000, 60000)):
        Image.fromarray(np.full((8, 8), white, np.uint16)).save(paths[row], "png")
    for _ in range(2):
        with pytest.warns(SemiregWarning, match="different scales"):
            read(paths)


def test_small_inputs_leave_nothing_on_disk_and_need_no_cache(paths, folder, monkeypatch):
    read(paths[:1], size=512)
    assert not folder.exists()
    read(paths[:20])
    assert stored(folder) == 0
    monkeypatch.setenv("SEMIREG_CACHE", str(paths[0]))
    np.testing.assert_array_equal(read(paths[:20]), PIXELS[:20])
    with pytest.raises(SemiregError, match=r"cannot be written.*SEMIREG_CACHE"):
        read(paths)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_the_cache_is_private_and_holds_no_path(paths, folder):
    folder.mkdir(parents=True, mode=0o755)
    read(paths)
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
    assert not any(b".bmp" in path.read_bytes() for path in folder.iterdir())


def test_a_view_pickles_without_pixels_and_clearing_is_explained(paths, folder):
    sent = pickle.dumps(read(paths))
    assert len(sent) < PIXELS.nbytes / 5
    np.testing.assert_array_equal(pickle.loads(sent)[:], PIXELS)
    assert clear_cache() == 60 * ENTRY
    assert stored(folder) == 0
    with pytest.raises(SemiregError, match="cleared while in use"):
        pickle.loads(sent)[:]


def test_the_limit_evicts_idle_images_only(paths, folder, monkeypatch):
    monkeypatch.setenv("SEMIREG_CACHE_GB", str(90 * ENTRY / 1e9))
    held = read(paths)
    with pytest.raises(SemiregError, match="Raise the environment variable SEMIREG_CACHE_GB"):
        read(paths, size=9)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(held))[:], PIXELS)
    del held
    read(paths, size=9)
    assert stored(folder) <= 90 * ENTRY
    monkeypatch.setenv("SEMIREG_CACHE_GB", "lots")
    with pytest.raises(SemiregError, match="number of gigabytes"):
        read(paths, size=10)


def test_a_segment_cut_short_is_not_trusted(paths, folder):
    read(paths)
    os.truncate(next(folder.glob("*.pixels")), 10 * ENTRY)
    np.testing.assert_array_equal(read(paths)[:], PIXELS)


def test_mending_a_bad_file_costs_only_that_file(paths, decoded):
    paths[7].write_bytes(b"BM")
    with pytest.raises(SemiregError, match="1 of 60 images"):
        read(paths)
    Image.fromarray(PIXELS[7]).save(paths[7])
    np.testing.assert_array_equal(read(paths)[:], PIXELS)
    assert len(decoded) == 61


def test_ctrl_c_keeps_the_work_done(paths, folder, monkeypatch):
    decode = column.decode

    def interrupted(value, *rest):
        if value == paths[30]:
            raise KeyboardInterrupt
        return decode(value, *rest)

    monkeypatch.setattr(column, "decode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        read(paths)
    assert stored(folder) == 30 * ENTRY
    monkeypatch.setattr(column, "decode", decode)
    np.testing.assert_array_equal(read(paths)[:], PIXELS)


def test_a_killed_writer_leaves_nothing_that_matters(paths, folder, decoded, writer):
    writer.kill()
    writer.wait()
    assert list(folder.glob("*.draft"))
    np.testing.assert_array_equal(read(paths)[:], PIXELS)
    assert (len(decoded), stored(folder)) == (40, 60 * ENTRY)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot clear an open file")
def test_another_process_may_read_write_and_clear_meanwhile(paths, folder, writer):
    view = read(paths)
    assert list(folder.glob("*.draft"))
    clear_cache()
    assert writer.communicate("\n")[0] == f"{PIXELS.sum()}\n"
    np.testing.assert_array_equal(view[:], PIXELS)
    np.testing.assert_array_equal(read(paths)[:], PIXELS)
