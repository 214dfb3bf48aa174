"""Run trained networks, in float32 so that a row gives the same alone as in a batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from scipy.special import softmax
from torch import nn

from semireg.errors import SemiregError
from semireg.util.arrays import Array, spans
from semireg.util.progress import bar
from semireg.vision.networks import backbones
from semireg.vision.networks.augment import view
from semireg.vision.networks.ensemble import VIEWS, Architecture, Ensemble, Ridge, Weights
from semireg.vision.networks.hardware import repeatable, seeded, tensor, within_memory
from semireg.vision.networks.layers import Membership, Network, Standardise, row_means
from semireg.vision.networks.patches import PatchFeatures
from semireg.vision.networks.sharing import recall
from semireg.vision.reading.lists import ImageLists, Inputs, all_images, arranged_like, as_lists

# A processor is fastest when a batch's feature maps stay in its cache.
_NUMBERS_A_BATCH_CPU, _NUMBERS_A_BATCH_GPU, _LARGEST_BATCH = 2**20, 2**24, 512


@contextmanager
def _in_float32(device: torch.device) -> Iterator[None]:
    """Without gradients, and without any mixed precision that the caller has switched on."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def apply(
    function: Callable[..., torch.Tensor], inputs: Inputs, device: torch.device, progress: bool = False
) -> Array:
    """``function`` of each row, in batches. There must be a row. For lists it also takes a ``Membership``."""
    images = all_images(inputs)

    def attempt(batch: int) -> Array:
        with bar("Running the network", len(inputs), progress) as shown, repeatable(), _in_float32(device):
            results = np.empty(0)
            for rows in _batches(inputs, batch):
                part = function(*_tensors(inputs[rows], device)).cpu().numpy()
                if not rows.start:
                    results = np.empty((len(inputs), *part.shape[1:]), part.dtype)
                results[rows] = part
                shown.update(len(part))
            return results

    numbers = _NUMBERS_A_BATCH_CPU if device.type == "cpu" else _NUMBERS_A_BATCH_GPU
    return within_memory(attempt, min(max(numbers // images[:1].size, 1), _LARGEST_BATCH), least=1)


def _batches(inputs: Inputs, images: int) -> list[slice]:
    """Runs of whole rows, with about this many images in each."""
    return spans(np.unique(as_lists(inputs).starts // images, return_counts=True)[1].tolist())


def _tensors(inputs: Inputs, device: torch.device) -> list[torch.Tensor]:
    if not isinstance(inputs, ImageLists):
        return [tensor(inputs[:], device)]
    return [
        tensor(inputs.images[:], device),
        tensor(np.arange(len(inputs))[:, None] == inputs.owners, device),
    ]


class _RidgeReader(nn.Module):
    """A ``Ridge`` as a function from images to (rows, members, outputs)."""

    mean: torch.Tensor
    weights: torch.Tensor

    def __init__(self, ridge: Ridge, pretrained: nn.Module | None) -> None:
        super().__init__()
        self.patches, self.pretrained = PatchFeatures(ridge.filters, ridge.bias), pretrained
        self.register_buffer("mean", torch.tensor(ridge.mean))
        self.register_buffer("weights", torch.tensor(ridge.weights))

    def forward(self, images: torch.Tensor, membership: Membership = None) -> torch.Tensor:
        features = self.patches(images)
        if self.pretrained is not None:
            features = torch.cat([features, self.pretrained(images)], 1)
        return torch.einsum("rf,mfo->rmo", row_means(features, membership) - self.mean, self.weights)


def _network(body: nn.Module, weights: Weights) -> Network:
    """With a head that these weights fit."""
    features, outputs = weights["weight"].shape
    return Network(body, features, outputs, attends="attention" in weights)


class Committee:
    """An ensemble's members, rebuilt from their weights."""

    def __init__(self, ensemble: Ensemble, device: torch.device) -> None:
        backbone, form, shared = ensemble.backbone, ensemble.form, ensemble.shared

        def encoder() -> nn.Module:
            return backbones.encoder(backbone, form, ensemble.views, textured=ensemble.textured)

        def member(weights: Weights) -> Network:
            features = len(weights["weight"])
            body = encoder() if shared is None else Standardise(np.zeros(features), np.ones(features))
            return _network(body, weights)

        def companion(weights: Weights) -> Network:
            body = backbones.encoder(None, form, textured=True)
            return _network(body, weights)

        def restore[T: nn.Module](build: Callable[[], T], weights: Weights) -> T:
            if isinstance(backbone, str | Architecture):
                # A small file may name a huge net; the meta device tells the shapes without allocating.
                with torch.device("meta"):
                    shapes = {name: value.shape for name, value in build().state_dict().items()}
                if shapes != {name: value.shape for name, value in weights.items()}:
                    raise KeyError("the layers differ")
            module = build()
            module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
            return module.eval().requires_grad_(False).to(device)

        backbones.check(backbone, form)
        self.device, self.ensemble = device, ensemble
        try:
            with seeded(0), torch.inference_mode(False):
                self.front = nn.Identity() if shared is None else restore(encoder, shared)
                self.members = [restore(partial(member, w), w) for w in ensemble.members]
                self.companions = [restore(partial(companion, w), w) for w in ensemble.companions]
                self.ridge = None
                if ridge := ensemble.ridge:
                    pretrained = None if ridge.pretrained is None else restore(encoder, ridge.pretrained)
                    self.ridge = _RidgeReader(ridge, pretrained).to(device)
                self._outputs(torch.zeros(1, *form.shape, device=device))  # does each head fit its body?
        except SemiregError, torch.OutOfMemoryError:
            raise
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise SemiregError(
                f"The saved weights do not fit the network ({str(error)[:200]}). If the model used your own "
                "module, provide one with the same layers; otherwise the file is damaged or timm has changed."
            ) from error

    def _outputs(self, batch: torch.Tensor, membership: Membership = None) -> torch.Tensor:
        with torch.autocast(self.device.type, enabled=False):
            outputs = self.nets(self.front(batch), membership)
            return outputs if self.ridge is None else outputs + self.ridge(batch, membership)

    def nets(self, inputs: torch.Tensor, membership: Membership = None) -> torch.Tensor:
        """The networks' part of the outputs, (rows, members, outputs), from images or frozen features."""
        seen = self._views(inputs)
        outputs = [member(own, membership) for member, own in zip(self.members, seen, strict=True)]
        for number, companion in enumerate(self.companions):
            outputs[number] = outputs[number] + companion(seen[number], membership)
        return torch.stack(outputs, 1)

    def _views(self, inputs: torch.Tensor) -> list[torch.Tensor]:
        """What each member sees. The members' mean then averages over views too, at no cost."""
        turned = self.ensemble.turned
        return [view(inputs, number % VIEWS) if turned else inputs for number in range(len(self.members))]

    def outputs(self, inputs: Inputs) -> Array:
        """Shape (members, rows, outputs)."""
        frozen = self.ensemble.shared is not None
        known = recall(self.ensemble.backbone, self.ensemble.views, all_images(inputs)) if frozen else None
        if known is None:
            outputs = apply(self._outputs, inputs, self.device)
        else:
            outputs = apply(self.nets, arranged_like(inputs, known), self.device)
            if self.ridge is not None:
                outputs += apply(self.ridge, inputs, self.device)
        return outputs.swapaxes(0, 1).astype(np.float64)

    def shares(self, lists: ImageLists) -> Array:
        """Each image's weight in its row, as the mean over the members."""

        def salience(batch: torch.Tensor) -> torch.Tensor:
            seen = zip(self.members, self._views(self.front(batch)), strict=True)
            return torch.stack([member.salience(member.body(own)) for member, own in seen], 1)

        logs = apply(salience, lists.images, self.device).astype(np.float64)
        return np.concatenate([softmax(row, 0).mean(1) for row in np.split(logs, lists.starts[1:])])

    def saliency(self, inputs: Inputs, weights: Array) -> Array:
        """How strongly each pixel of each image moves the members' mean ``outputs @ weights``.

        A row's strongest pixel has 1.
        """
        direction = tensor(weights.astype(np.float32), self.device)

        def maps(batch: torch.Tensor, membership: torch.Tensor) -> torch.Tensor:
            with torch.inference_mode(False), torch.enable_grad():
                pixels = batch.to(torch.float32, copy=True).requires_grad_()
                effect = (self._outputs(pixels, membership.clone()) @ direction).sum()
                (gradient,) = torch.autograd.grad(effect, pixels)
            # Raw gradients show the grid of the first layer's patches; blurring removes it.
            reach = max(batch.shape[1] // 32, 1)
            pool = nn.AvgPool3d if self.ensemble.volume else nn.AvgPool2d
            blur = pool(2 * reach + 1, 1, reach, count_include_pad=False)
            strength = blur(blur(gradient.norm(dim=-1)[:, None]))[:, 0]
            return (strength / strength.max().clamp_min(1e-30))[None]

        lists = as_lists(inputs)
        return np.concatenate(
            [apply(maps, lists[row : row + 1], self.device)[0] for row in range(len(lists))]
        )
