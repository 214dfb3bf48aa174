"""Reading speed on 24-megapixel JPEGs, and time and private memory on many files (Linux).

SEMIREG_DATA=folder python benchmarks/decoding.py speed
SEMIREG_DATA=folder python benchmarks/decoding.py scale [FILES ...]
"""

import os
import pickle
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from PIL import Image

from semireg.util.arrays import chunks
from semireg.vision.reading.cache import clear_cache
from semireg.vision.reading.form import ImageForm
from semireg.vision.reading.images import read_images

DATA = Path(os.environ["SEMIREG_DATA"]) / "ham10000"


def timed(work):
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    return result, time.perf_counter() - wall, time.process_time() - cpu


def plain(path):
    with Image.open(path) as image:
        return np.asarray(image.resize((128, 128)))


def speed(folder):
    """Enlarged dermoscopy. Sensor grain makes files larger, and no shortcut skips their entropy coding."""
    rng = np.random.default_rng(0)
    for grain, quality in ((0, 90), (2, 90), (4, 95)):
        paths = np.array([folder / f"{number}.jpg" for number in range(4)])
        noise = np.tile(rng.normal(0, grain, (1000, 1000, 1)).round().astype(np.int16), (4, 6, 1))
        for path, source in zip(paths, sorted((DATA / "originals").iterdir()), strict=False):
            with Image.open(source) as image:
                large = np.asarray(image.resize((6000, 4000))) + noise
            Image.fromarray(large.clip(0, 255).astype(np.uint8)).save(path, quality=quality)
        times = []
        for _ in range(5):
            theirs, *slow = timed(lambda paths=paths: np.stack([plain(path) for path in paths]))
            ours, *fast = timed(lambda paths=paths: read_images(paths, ImageForm(128), range(4), False))
            times.append([slow, fast])
        slow, fast = np.median(times, axis=0) / len(paths) * 1000
        print(
            f"{np.mean([path.stat().st_size for path in paths]) / 1e6:.1f} MB a file: "
            f"Pillow {slow[0]:.0f} ms, semireg {fast[0]:.0f} ms, {slow[0] / fast[0]:.1f} times as fast "
            f"({slow[1] / fast[1]:.1f} in CPU time); "
            f"mean difference {np.abs(ours.astype(int) - theirs).mean():.2f} grey levels"
        )


def watch_memory(seen):
    while True:
        status = Path("/proc/self/status").read_text()
        seen.append(int(status.split("RssAnon:")[1].split()[0]) / 1000)
        time.sleep(0.05)


def scale(folder):
    sources, seen = sorted((DATA / "images").iterdir()), []
    threading.Thread(target=watch_memory, args=(seen,), daemon=True).start()
    for count in map(int, sys.argv[2:] or (25_000, 100_000)):
        paths = np.array([str(folder / f"{count}-{number}.jpg") for number in range(count)], object)
        for number, path in enumerate(paths):
            Path(path).symlink_to(sources[number % len(sources)].resolve())
        seen.clear()
        for name in ("first", "cached"):
            view, wall, cpu = timed(
                lambda paths=paths: read_images(paths, ImageForm(128), range(len(paths)), False)
            )
            print(f"{count:,} files, {name} read: {wall:.1f} s ({cpu:.1f} s CPU)")
        order = np.random.default_rng(0).permutation(count)
        start = time.perf_counter()
        for batch in chunks(count, 128):
            view[order[batch]]
        print(
            f"  shuffled pass: {time.perf_counter() - start:.1f} s; peak private memory {max(seen):.0f} MB; "
            f"pickle {len(pickle.dumps(view)) / 1e6:.1f} MB; cache {clear_cache() / 1e9:.1f} GB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SEMIREG_CACHE"] = scratch
        {"speed": speed, "scale": scale}[sys.argv[1] if len(sys.argv) > 1 else "speed"](Path(scratch))
