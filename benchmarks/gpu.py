"""Check a GPU against the processor, and time its training beside a plain PyTorch loop of the same net.

    python benchmarks/gpu.py [DEVICE]

It needs no data, and exits with an error if a check fails.
"""

import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import continuous, print_row
from torch import nn
from torch.utils.data import DataLoader, Dataset

import semireg
from semireg.datasets import simulate_lesions
from semireg.vision.networks.layers import built_in
from semireg.vision.training import members

SIZES = (64, 128)
ROWS, EPOCHS, BATCH, WORKERS = 6400, 20, 64, 4


def differences(device):
    """Each check's name, the difference between the device and the processor, and its limit."""
    formula, data = continuous(20_000, 10)
    here, there = (semireg.fit(formula, data, device=each) for each in ("cpu", device))
    yield "Tabular coefficients, in SEs", ((there.params - here.params) / here.bse).abs().max(), 1e-3

    data, new = simulate_lesions(1000, size=32), simulate_lesions(500, seed=1, size=32)
    formula = "malignant ~ age + cnn(image, size=32, augment='dihedral')"
    here, there, again = (
        semireg.fit(formula, data, device=d, progress=False) for d in ("cpu", device, device)
    )
    yield "Age beside an image, in SEs", abs(there.params["age"] - here.params["age"]) / here.bse["age"], 0.3
    yield "Risks from the two fits, mean", (there.predict(new) - here.predict(new)).abs().mean(), 0.02
    yield "Risks from a second fit on the device", (there.predict(new) - again.predict(new)).abs().max(), 0
    with tempfile.TemporaryDirectory() as folder:
        there.save(Path(folder) / "model")
        moved = semireg.load(Path(folder) / "model", device="cpu")
    yield "Risks from one saved model", (there.predict(new) - moved.predict(new)).abs().max(), 1e-4


class Shifted(Dataset):
    """Images as a plain script would serve them, with the random shift that semireg makes."""

    def __init__(self, data):
        self.images = torch.tensor(np.stack(data.image))
        self.outcome = torch.tensor(data.malignant.to_numpy(), dtype=torch.float32)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        reach = self.images.shape[1] // 6
        shifts = torch.randint(-reach, reach + 1, (2,)).tolist()
        return self.images[row].roll(shifts, (0, 1)), self.outcome[row]


def plain_speed(data, size, device):
    """Images a second, over three epochs after one that starts the workers and warms the device."""
    trunk = nn.Sequential(built_in(size, textured=True), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    net = nn.Sequential(trunk, nn.Linear(trunk(torch.zeros(2, 3, size, size)).shape[1], 1)).to(device)
    optimiser = torch.optim.AdamW(net.parameters())
    loader = DataLoader(
        Shifted(data), BATCH, shuffle=True, num_workers=WORKERS, pin_memory=True, persistent_workers=True
    )
    times = []
    for _ in range(4):
        for images, outcome in loader:
            images, outcome = (each.to(device, non_blocking=True) for each in (images, outcome))
            logits = net(images.permute(0, 3, 1, 2) / 255)[:, 0]
            loss = nn.functional.binary_cross_entropy_with_logits(logits, outcome)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        loss.item()  # waits for the device
        times.append(time.perf_counter())
    return 3 * len(data) / (times[-1] - times[0])


def own_speeds(data, size, device):
    """Images trained on a second: in training, which includes uploading and validation, and in all of fit."""
    train, seconds = members.train, []

    def timed_train(*arguments):
        start = time.perf_counter()
        nets = train(*arguments)
        seconds.append(time.perf_counter() - start)
        return nets

    start = time.perf_counter()
    with mock.patch.object(members, "train", timed_train):
        formula = f"malignant ~ age + cnn(image, {size=}, epochs={EPOCHS})"
        semireg.fit(formula, data, device=device, progress=False)
    images = 4 * EPOCHS * len(data)  # five nets, each on 4/5 of the rows
    return images / seconds[0], images / (time.perf_counter() - start)


def main(device):
    print(device, torch.cuda.get_device_name(device) if "cuda" in device else "", "torch", torch.__version__)
    print_row("Check", "Difference", "Limit", header=True)
    passed = True
    for name, difference, limit in differences(device):
        print_row(name, f"{difference:.2g}", limit)
        passed &= bool(difference <= limit)
    print()
    print_row("Size", "Plain loop, images/s", "Training", "Ratio", "All of `fit`", "Ratio", header=True)
    for size in SIZES:
        data = simulate_lesions(ROWS, size=size)
        own_speeds(
            data[:400], size, device
        )  # loads the device's kernels, as the plain loop's first epoch does
        plain, (training, whole) = plain_speed(data, size, device), own_speeds(data, size, device)
        ratios = f"{training / plain:.1f}", f"{whole / plain:.1f}"
        print_row(size, f"{plain:,.0f}", f"{training:,.0f}", ratios[0], f"{whole:,.0f}", ratios[1])
    sys.exit(0 if passed else "A check failed.")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "cuda")
