"""Training speed beside the paper's net in a plain float32 loop, and memory on many files (Linux).

    python benchmarks/training.py speed
    python benchmarks/training.py scale [FILES ...]

Times are processor times. With OMP_NUM_THREADS=1 they hardly depend on what else the machine is doing.
"""

import itertools
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

import semireg
from semireg.datasets import simulate_lesions
from semireg.vision.networks.layers import kovylov2021


def paper_speed(images, y):
    """Images a second for the paper's recipe: RMSprop at 1e-3 on batches of 128, after one to warm up."""
    net = nn.Sequential(kovylov2021(128), nn.Linear(128, 1))
    optimiser = torch.optim.RMSprop(net.parameters(), 1e-3)
    pixels = torch.tensor(images).permute(0, 3, 1, 2).contiguous() / 255
    batches = list(zip(pixels.split(128), torch.tensor(y, dtype=torch.float32).split(128), strict=True))
    times = []
    for batch, outcome in [batches[0], *batches]:
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(net(batch)[:, 0], outcome).backward()
        optimiser.step()
        times.append(time.process_time())
    return len(images) / (times[-1] - times[0])


def speed():
    """semireg's figure counts only images trained on, but the time of the whole call to ``fit``."""
    data, epochs = simulate_lesions(1280, size=128), 4
    semireg.fit("malignant ~ cnn(image, epochs=1)", data[:50], device="cpu")
    for _ in range(3):
        plain = paper_speed(np.stack(data.image[:384]), data.malignant[:384].to_numpy())
        start = time.process_time()
        semireg.fit(f"malignant ~ age + cnn(image, {epochs=})", data, device="cpu", progress=False)
        ours = 4 * epochs * len(data) / (time.process_time() - start)  # five nets, each on 4/5 of the rows
        print(
            f"paper {plain:.0f} images/s, semireg {ours:.0f} images/s, ratio {ours / plain:.1f}", flush=True
        )


def private_bytes():
    """Memory that the system cannot drop: mapped files do not count."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem"))


def measured(work):
    """The result, the processor time and the peak of private memory."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.05):
            peak.append(private_bytes())

    watcher, start = threading.Thread(target=watch), time.process_time()
    watcher.start()
    try:
        return work(), time.process_time() - start, max(peak)
    finally:
        done.set()
        watcher.join()


def scale(counts):
    """The built-in net for one epoch, on hard links that the cache treats as separate 128 x 128 files."""
    few = simulate_lesions(500, size=128)
    semireg.fit("malignant ~ cnn(image, epochs=1)", few[:50])
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SEMIREG_CACHE"] = f"{folder}/cache"
            for number, image in enumerate(few.image):
                Image.fromarray(image).save(f"{folder}/{number}.jpg")
            paths = [f"{folder}/link{number}.jpg" for number in range(count)]
            for path, number in zip(paths, itertools.cycle(range(len(few)))):
                os.link(f"{folder}/{number}.jpg", path)
            data = pd.DataFrame({name: np.resize(few[name], count) for name in ("age", "malignant")})
            data["image"] = paths
            formula = "malignant ~ age + cnn(image, epochs=1, members=1)"
            fit, *fitting = measured(lambda data=data, formula=formula: semireg.fit(formula, data))
            _, *predicting = measured(lambda fit=fit, data=data: fit.predict(data))
        for name, (seconds, peak) in (("fit", fitting), ("predict", predicting)):
            print(f"{count:,} files, {name}: {seconds:.0f} s, {peak / 1e9:.2f} GB private", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["scale"]:
        scale([int(count) for count in sys.argv[2:]] or [10_000, 100_000])
    else:
        speed()
