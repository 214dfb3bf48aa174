"""What a backbone is, judged by running it and by its weights, and never by its name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from semireg.errors import SemiregError
from semireg.vision.networks.hardware import seeded
from semireg.vision.networks.layers import Encoder

_LARGE_NET = 2_000_000  # parameters; few people train a larger net from scratch on a clinical study
_MOST_LOGITS = 2  # a plain module whose last linear layer has no more outputs is a classifier
_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm)
_PRODUCTS = (
    torch.matmul,
    torch.Tensor.matmul,
    torch.Tensor.__matmul__,
    torch.bmm,
    torch.baddbmm,
    torch.einsum,
)
_ATTENTIONS = (functional.scaled_dot_product_attention, functional.multi_head_attention_forward)


def is_trained(net: nn.Module) -> bool:
    """A normalisation layer's biases start at zero. A net without any such layer is judged by its size."""
    biases = [layer.bias for layer in net.modules() if isinstance(layer, _NORMS) and layer.bias is not None]
    if biases:
        return any(bool(bias.any()) for bias in biases)
    return sum(weight.numel() for weight in net.parameters()) > _LARGE_NET


class _AttentionWatch(TorchFunctionMode):
    """Attention multiplies activations by activations, where other layers multiply them by weights."""

    found = False

    def __torch_function__(
        self, function: Callable[..., Any], types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        by_weights = any(isinstance(argument, nn.Parameter) for argument in arguments)
        self.found |= function in _ATTENTIONS or (function in _PRODUCTS and not by_weights)
        return function(*arguments, **options or {})


def try_out(encoder: Encoder, name: str, shape: tuple[int, ...]) -> tuple[int, bool]:
    """The encoder's number of features, and whether it has attention. A net that cannot work fails here."""
    outputs: list[torch.Tensor] = []
    hook = encoder.trunk.register_forward_hook(lambda _, __, output: outputs.append(output))
    try:
        with seeded(0), torch.no_grad(), _AttentionWatch() as watch:
            features = encoder.eval()(torch.zeros(2, *shape)).shape[1]
    except Exception as error:
        sides = ", ".join(map(str, (len(encoder.standardise.mean), *shape[:-1])))
        raise SemiregError(
            f"backbone={name} must turn a batch of shape (rows, {sides}) into a tensor of features, but it "
            f"failed ({type(error).__name__}: {str(error)[:200]}). Check it, and size=."
        ) from error
    finally:
        hook.remove()
    if fault := _not_features(encoder.trunk, outputs[0].shape):
        raise SemiregError(f"backbone={name} {fault}.")
    return features, watch.found


def _not_features(trunk: nn.Module, shape: torch.Size) -> str | None:
    """Why outputs of this shape would be misread, with the remedy."""
    is_timm = hasattr(trunk, "reset_classifier")
    remedy = "Call its reset_classifier(0, 'avg') first" if is_timm else None
    if _has_classifier(trunk, shape):
        remedy = remedy or "Replace its last layer with torch.nn.Identity()"
        return f"still has its classifier, so it gives {shape[-1]} class scores and not features. {remedy}"
    channels_last = len(shape) == 4 and shape[1] == shape[2] != shape[3]
    if channels_last or (is_timm and len(shape) == 3):
        remedy = remedy or "End it with a layer that averages over places"
        return f"gives {tuple(shape[1:])} for an image, with its features last and unpooled. {remedy}"
    return None


def _has_classifier(trunk: nn.Module, shape: torch.Size) -> bool:
    if hasattr(trunk, "reset_classifier"):
        return getattr(trunk, "num_classes", 0) > 0
    last = [layer for layer in trunk.modules() if list(layer.parameters(recurse=False))][-1:]
    if len(shape) != 2 or not last or len(getattr(last[0], "weight", ())) != shape[1]:
        return False
    from_torchvision = type(trunk).__module__.startswith("torchvision.")
    return isinstance(last[0], nn.Linear) and (from_torchvision or shape[1] <= _MOST_LOGITS)
