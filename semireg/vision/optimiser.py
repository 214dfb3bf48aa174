"""Orthogonalised steps for the convolutions of a net that is trained from scratch."""

import torch
from torch import nn


class Orthogonal(torch.optim.Optimizer):
    """Momentum whose step moves every direction of a filter bank about equally (Jordan's Muon).

    A few directions, such as brightness, dominate an image's gradients. Levelling them lets a net
    that starts from random weights learn in far fewer epochs. Torch's own takes only matrices.
    """

    def __init__(self, filters: list[nn.Parameter], rate: float, precision: torch.dtype | None) -> None:
        super().__init__(filters, {"lr": rate})
        self.precision = precision or torch.float32

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 0.1)
                # Channels last, as the filters lie in memory.
                ahead = weight.grad.lerp(momentum, 0.9).permute(0, 2, 3, 1)
                step = self._levelled(ahead.flatten(1)).view(ahead.shape).permute(0, 3, 1, 2)
                weight.mul_(1 - 0.1 * group["lr"]).sub_(step, alpha=group["lr"])

    def _levelled(self, matrix: torch.Tensor) -> torch.Tensor:
        """Bring the singular values near 1, by a quintic Newton-Schulz iteration."""
        matrix = (matrix / (matrix.norm() + 1e-12)).to(self.precision)
        for _ in range(4):
            gram = matrix @ matrix.T
            polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
            matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
        return matrix
