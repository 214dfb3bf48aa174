"""Record a training step once as a CUDA graph, and replay it.

A small net's step is hundreds of kernels that each take a GPU less time than Python needs to launch them.
"""

import warnings
from collections import Counter
from collections.abc import Callable

import torch

type Step = Callable[..., None]  # it takes tensors, and leaves its results in tensors that outlive it
type Shapes = tuple[torch.Size, ...]
type Recording = tuple[torch.cuda.CUDAGraph, list[torch.Tensor]]  # with the tensors that it reads

_PLAIN_CALLS = 2  # of each shape before it is recorded; they make the optimisers' state and cuDNN's plans


class Replayer:
    """Calls a step, with one recording for each shape of its arguments. Use it on a stream of its own.

    A step that waits for the device, as one that reads a number from it does, cannot be recorded. It is
    called as it is.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.calls: Counter[Shapes] = Counter()
        self.recordings: dict[Shapes, Recording] = {}

    def __call__(self, step: Step, *arguments: torch.Tensor) -> None:
        shape = tuple(argument.shape for argument in arguments)
        self.calls[shape] += 1
        if not self.enabled or self.calls[shape] < _PLAIN_CALLS:
            step(*arguments)
        elif self.calls[shape] == _PLAIN_CALLS:
            self.enabled = _runs_without_waiting(step, arguments)
        else:
            if shape not in self.recordings:
                self.recordings[shape] = self._record(step, [argument.clone() for argument in arguments])
            graph, inputs = self.recordings[shape]
            for recorded, argument in zip(inputs, arguments, strict=True):
                recorded.copy_(argument)
            graph.replay()

    def _record(self, step: Step, inputs: list[torch.Tensor]) -> Recording:
        # The recordings never run at once, so they share their memory.
        pool = next((graph.pool() for graph, _ in self.recordings.values()), None)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            step(*inputs)
        finally:
            graph.capture_end()
        return graph, inputs


def _runs_without_waiting(step: Step, arguments: tuple[torch.Tensor, ...]) -> bool:
    """Call the step, while torch warns of each wait for the device."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as waits:
        torch.cuda.set_sync_debug_mode("warn")
        waits.clear()  # torch's notice that this mode is new
        try:
            step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return not waits
