"""Run trained networks, in float32 so that a row gives the same alone as in a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from semireg.errors import SemiregError
from semireg.util.arrays import Array, chunks
from semireg.util.progress import bar
from semireg.vision.networks import backbones
from semireg.vision.networks.ensemble import Ensemble
from semireg.vision.networks.hardware import repeatable, seeded, tensor, within_memory
from semireg.vision.networks.layers import Network, Standardise
from semireg.vision.networks.sharing import recall


def apply(
    function: Callable[[torch.Tensor], torch.Tensor],
    images: Any,
    device: torch.device,
    progress: bool = False,
) -> Array:
    """``function`` of each image, in batches. There must be at least one image."""

    def attempt(batch: int) -> Array:
        with bar("Running the network", len(images), progress) as shown, repeatable(), torch.no_grad():
            results = np.empty(0)
            for rows in chunks(len(images), batch):
                part = function(tensor(images[rows], device)).cpu().numpy()
                if not rows.start:
                    results = np.empty((len(images), *part.shape[1:]), part.dtype)
                results[rows] = part
                shown.update(len(part))
            return results

    # A processor is fastest when a batch's feature maps stay in its cache.
    numbers = 2**20 if device.type == "cpu" else 2**24
    return within_memory(attempt, min(max(numbers // images[:1].size, 1), 512), least=1)


class Committee:
    """An ensemble's members, rebuilt from their weights."""

    def __init__(self, ensemble: Ensemble, device: torch.device) -> None:
        backbone, size, shared = ensemble.backbone, ensemble.size, ensemble.shared

        def encoder() -> nn.Module:
            return backbones.encoder(backbone, size, ensemble.views)

        def member(weights: dict[str, Array]) -> Network:
            features, outputs = weights["weight"].shape
            body = encoder() if shared is None else Standardise(np.zeros(features), np.ones(features))
            return Network(body, features, outputs)

        def restore(build: Callable[[], nn.Module], weights: dict[str, Array]) -> nn.Module:
            if isinstance(backbone, str):
                # A small file may name a huge net; the meta device tells the shapes without allocating.
                with torch.device("meta"):
                    shapes = {name: value.shape for name, value in build().state_dict().items()}
                if shapes != {name: value.shape for name, value in weights.items()}:
                    raise KeyError("the layers differ")
            module = build()
            module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
            return module.eval().requires_grad_(False).to(device)

        backbones.check(backbone, size)
        self.device, self.ensemble = device, ensemble
        try:
            with seeded(0), torch.inference_mode(False):
                self.front = nn.Identity() if shared is None else restore(encoder, shared)
                self.members: list[Any] = [restore(partial(member, w), w) for w in ensemble.members]
                self._outputs(torch.zeros(1, size, size, 3, device=device))  # does each head fit its body?
        except SemiregError, torch.OutOfMemoryError:
            raise
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise SemiregError(
                f"The saved weights do not fit the network ({str(error)[:200]}). If the model used your own "
                "module, provide one with the same layers; otherwise the file is damaged or timm has changed."
            ) from error

    def _outputs(self, batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device.type, enabled=False):
            inputs = self.front(batch)
        return self._heads(inputs)

    def _heads(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.stack([member(inputs) for member in self.members], 1)

    def outputs(self, images: Any) -> Array:
        """Shape (members, rows, outputs)."""
        frozen = self.ensemble.shared is not None
        known = recall(self.ensemble.backbone, self.ensemble.views, images) if frozen else None
        function, inputs = (self._outputs, images) if known is None else (self._heads, known)
        return apply(function, inputs, self.device).swapaxes(0, 1).astype(np.float64)

    def saliency(self, images: Any, weights: Array) -> Array:
        """How strongly each pixel moves the members' mean ``outputs @ weights``; each map peaks at 1."""
        direction = tensor(weights.astype(np.float32), self.device)

        def maps(batch: torch.Tensor) -> torch.Tensor:
            with torch.inference_mode(False), torch.enable_grad():
                pixels = batch.to(torch.float32, copy=True).requires_grad_()
                (gradient,) = torch.autograd.grad((self._outputs(pixels) @ direction).sum(), pixels)
            # Raw gradients show the grid of the first layer's patches; blurring removes it.
            reach = max(batch.shape[1] // 32, 1)
            blur = nn.AvgPool2d(2 * reach + 1, 1, reach, count_include_pad=False)
            strength = blur(blur(gradient.norm(dim=3)[:, None]))[:, 0]
            return strength / strength.amax((1, 2), keepdim=True).clamp_min(1e-30)

        return apply(maps, images, self.device)
