"""Array types, and the choice between NumPy and torch for code that runs on both."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from semireg.errors import SemiregError

type Array = NDArray[Any]
type Tensor = Any  # a NumPy array or a torch tensor


def namespace(x: Tensor) -> Any:
    """The library that ``x`` belongs to."""
    if isinstance(x, np.ndarray):
        return np
    import torch

    return torch


def special(x: Tensor) -> Any:
    """The special functions for ``x``."""
    if isinstance(x, np.ndarray):
        import scipy.special

        return scipy.special
    return namespace(x).special


def to_numpy(x: Tensor) -> Array:
    return x if isinstance(x, np.ndarray) else x.cpu().numpy()


def like(x: Array, other: Tensor) -> Tensor:
    """``x`` in the library, and on the device, of ``other``."""
    return x if isinstance(other, np.ndarray) else namespace(other).tensor(x, device=other.device)


def chunks(size: int, step: int) -> list[slice]:
    step = max(step, 1)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def torch_device(device: Any) -> Any:
    """The torch device that ``device=`` names; for None, a GPU if there is one."""
    import torch

    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=device).cpu()
    except Exception as error:
        raise SemiregError(
            f"device={device!r} cannot be used here ({str(error).splitlines()[0][:120]}). "
            "Leave it out, or pass device='cpu'."
        ) from error
    return torch.device(device)
