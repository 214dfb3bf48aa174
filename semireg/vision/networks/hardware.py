"""Running networks on the device at hand: precision, seeding and memory."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from semireg.errors import SemiregError
from semireg.util.arrays import Array, chunks
from semireg.vision.reading.lists import ImageLists, Inputs, all_images

_BFLOAT16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")  # the last is ARM's
_ROWS_A_COPY = 1024
# Initialisers and dropout draw from torch's global generator, so threads must take turns with it.
_GENERATOR = threading.RLock()


def low_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that the device computes in natively. Emulating one is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    native = any(map(torch.cpu.get_capabilities().get, _BFLOAT16_INSTRUCTIONS))
    return torch.bfloat16 if device.type == "cpu" and native else None


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch inside the block, and leave the caller's random state as it was."""
    gpus = [device] if device is not None and device.type in ("cuda", "mps") else []
    with _GENERATOR, torch.random.fork_rng(devices=gpus, device_type=gpus[0].type if gpus else "cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.get_device_module(gpu).set_rng_state(
                torch.Generator(gpu).manual_seed(seed).get_state(), gpu
            )
        yield


@contextmanager
def repeatable() -> Iterator[None]:
    """A context in which cuDNN gives the same numbers each time, and float32 means float32.

    ``cudnn.flags`` would do part of this, but it raises once the caller has set ``fp32_precision``.
    """
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    operations = (cudnn.conv, torch.backends.cuda.matmul, mkldnn.conv, mkldnn.matmul)  # type: ignore[attr-defined]
    flags, precisions = (cudnn.benchmark, cudnn.deterministic), [each.fp32_precision for each in operations]
    cudnn.benchmark, cudnn.deterministic = False, True
    for operation in operations:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = flags
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = "none"  # so that one which was inherited is inherited again
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision


def spread(device: torch.device, job: int) -> torch.device:
    """The device for one of several parallel jobs: a plain "cuda" means each GPU in turn."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", job % torch.cuda.device_count())
    return device


def within_memory[T](work: Callable[[int], T], batch: int, least: int) -> T:
    """Call ``work(batch)``, halving the batch for as long as the device runs out of memory."""
    while True:
        try:
            return work(batch)
        except torch.OutOfMemoryError as error:
            if batch // 2 < least:
                raise SemiregError(
                    f"The device ran out of memory, even with {batch} images a batch. Use a smaller size= "
                    "or backbone= in cnn(), or frozen=True; free the GPU; or pass device='cpu'."
                ) from error
        batch //= 2
        torch.cuda.empty_cache()


def tensor(values: Array, device: torch.device) -> torch.Tensor:
    """``values`` on the device. Torch refuses read-only arrays, which memory maps are."""
    return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(device)


class Feed:
    """Batches of images or features. All are uploaded once if they fill under a third of a GPU's memory."""

    def __init__(self, inputs: Inputs, device: torch.device) -> None:
        self.lists, self.images = inputs if isinstance(inputs, ImageLists) else None, all_images(inputs)
        first, count = np.asarray(self.images[:1]), len(self.images)
        self.device, self.side = device, first.shape[1]
        self.resident: torch.Tensor | None = None
        if device.type == "cuda" and 3 * first.nbytes * count < torch.cuda.mem_get_info(device)[0]:
            self.resident = tensor(first, device).new_empty((count, *first.shape[1:]))
            for rows in chunks(count, _ROWS_A_COPY):
                self.resident[rows] = tensor(self.images[rows], device)

    def most_images(self, rows: int) -> int:
        """In any batch of this many rows."""
        return rows if self.lists is None else _slots(np.sort(self.lists.counts)[-rows:].sum())

    def batches(self, rows: Array, count: int) -> Iterator[tuple[torch.Tensor, ...]]:
        """These rows in ``count`` batches of nearly equal size: each one's row numbers, and its inputs.

        Lists of images come with a third tensor, their ``Membership``.
        """
        parts, on_device = np.array_split(rows, count), tensor(rows, self.device).tensor_split(count)
        if self.lists is None:
            for part, places in zip(parts, on_device, strict=True):
                yield places, self._take(part, places)
            return
        slots = [_filled_slots(self.lists, part) for part in parts]
        sent = tensor(np.hstack(slots), self.device).split([each.shape[1] for each in slots], 1)
        for places, (numbers, _), (sent_numbers, owners) in zip(on_device, slots, sent, strict=True):
            yield places, self._take(numbers, sent_numbers), places[:, None] == owners

    def _take(self, numbers: Array, on_device: torch.Tensor) -> torch.Tensor:
        return (
            tensor(self.images[numbers], self.device) if self.resident is None else self.resident[on_device]
        )


def _slots(images: int) -> int:
    """Round up to one of four sizes an octave, since each shape of step is planned anew."""
    step = 2 ** max(int(images).bit_length() - 3, 3)
    return math.ceil(images / step) * step


def _filled_slots(lists: ImageLists, rows: Array) -> Array:
    """(2, slots): each slot's image and its row. Spare slots repeat images, and belong to no row."""
    numbers = lists.images_of(rows)
    slots = _slots(len(numbers))
    owners = np.pad(rows.repeat(lists.counts[rows]), (0, slots - len(numbers)), constant_values=-1)
    return np.array([np.resize(numbers, slots), owners])
