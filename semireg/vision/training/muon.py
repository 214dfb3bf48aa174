"""Orthogonalised steps for a net's filter banks and matrices."""

import math
from typing import Any

import torch
from torch import nn

type ParameterGroup = dict[str, Any]  # as torch's optimisers take it

_MOMENTUM, _WEIGHT_DECAY = 0.9, 0.1
# Jordan's coefficients of x, x^3 and x^5, which raise small singular values as fast as is stable.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
_ITERATIONS = 4


def matrices(net: nn.Module) -> list[nn.Parameter]:
    """The trainable weights that mix many channels. Stems, depthwise filters and embeddings do not."""
    layers = [layer for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    mixing = {id(layer.weight) for layer in layers if min(layer.weight.shape[:2]) > 3}
    return [weight for weight in net.parameters() if weight.requires_grad and id(weight) in mixing]


def magnitude(weight: torch.Tensor) -> float:
    """The root mean square."""
    return float(weight.detach().square().mean().sqrt())


def relative(weight: nn.Parameter, share: float, least: float) -> ParameterGroup:
    """A parameter group whose steps are this share of the weight's size, or of ``least`` if that is more."""
    longer_side = max(len(weight), weight[0].numel())
    return {
        "params": [weight],
        "lr": share * max(magnitude(weight), least) * math.sqrt(longer_side),
        "decay": 0.0,
    }


class Muon(torch.optim.Optimizer):
    """Momentum whose step moves every direction of a filter bank about equally (Jordan's Muon).

    A few directions, such as brightness, dominate an image's gradients. Equalising them lets a net
    learn in far fewer epochs. Torch's own takes only matrices.
    """

    def __init__(self, groups: list[ParameterGroup]) -> None:
        super().__init__(groups, {"decay": _WEIGHT_DECAY})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if weight not in self.state:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"]
                momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                # Channels last, as the filters lie in memory.
                nesterov = weight.grad.lerp(momentum, _MOMENTUM).movedim(1, -1)
                step = orthogonalised(nesterov.flatten(1)).reshape(nesterov.shape).movedim(-1, 1)
                weight.mul_(1 - group["decay"] * group["lr"]).sub_(step, alpha=group["lr"])


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Bring the singular values near 1, by a quintic Newton-Schulz iteration.

    Each round multiplies the matrix by a polynomial of its Gram matrix. A filter bank is far wider than tall,
    so the rounds are made on the small Gram matrix, and their product is applied once.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    product = factor = _polynomial(gram)
    for _ in range(_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _polynomial(gram)
        product = factor @ product
    return product @ matrix


def _polynomial(gram: torch.Tensor) -> torch.Tensor:
    result = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
    result.diagonal().add_(_LINEAR)
    return result
