"""Array types, and the choice between NumPy and torch for code that runs on both."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import numpy as np
import scipy.special
from numpy.typing import NDArray
from scipy.sparse import csc_array
lazy import torch

from semireg.errors import SemiregError

type Array = NDArray[Any]
type Tensor = Any  # a NumPy array or a torch tensor, which share no static type
type Rows = Array | slice  # places, a mask or a slice
type Device = str | torch.device | None  # what ``device=`` takes


def namespace(x: Tensor) -> ModuleType:
    """The library that ``x`` belongs to."""
    return np if isinstance(x, np.ndarray) else torch


def special(x: Tensor) -> ModuleType:
    """The special functions for ``x``."""
    return scipy.special if isinstance(x, np.ndarray) else torch.special


def to_numpy(x: Tensor) -> Array:
    return x if isinstance(x, np.ndarray) else x.cpu().numpy()


def like(x: Array, other: Tensor) -> Tensor:
    """``x`` in the library, and on the device, of ``other``."""
    return x if isinstance(other, np.ndarray) else torch.tensor(x, device=other.device)


def as_indices(x: Tensor) -> Tensor:
    return x.astype(np.intp, copy=False) if isinstance(x, np.ndarray) else x.long()


def summing(codes: Tensor, count: int) -> Tensor:
    """The matrix, (count, rows), that sums rows of floats by their codes."""
    if isinstance(codes, np.ndarray):
        return csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), (count, len(codes)))
    # It is dense, since a GPU's scattered sums differ from run to run.
    return (torch.arange(count, device=codes.device)[:, None] == codes).double()


def chunks(size: int, step: int) -> list[slice]:
    """Slices of at most ``step`` that cover ``size`` places."""
    step = max(step, 1)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def spans(sizes: Iterable[int]) -> list[slice]:
    """Consecutive slices of these sizes."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def torch_device(device: Device) -> torch.device:
    """The torch device that ``device=`` names; for None, a CUDA GPU if torch can compute on one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() and not _fault("cuda") else "cpu")
    if fault := _fault(device):
        raise SemiregError(
            f"device={device!r} cannot be used here ({fault}). Leave it out, or pass device='cpu'."
        )
    return torch.device(device)


def _fault(device: Device) -> str:
    """Why a sum fails on the device, if it does. Torch also lists GPUs for which it has no kernels."""
    try:
        torch.ones(2, device=device).sum().cpu()
    except Exception as error:  # its type depends on the device and on the build of torch
        return f"{type(error).__name__}: {error}".splitlines()[0][:120]
    return ""
