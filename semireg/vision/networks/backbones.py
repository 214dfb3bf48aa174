"""Which network a term uses: the built-in one, the paper's, one from timm, or the caller's."""

import copy
import re
from typing import Any

import numpy as np
import torch
from torch import nn
lazy import timm

from semireg.errors import SemiregError, suggestion
from semireg.util.records import UserObject
from semireg.vision.networks import layers
from semireg.vision.networks.ensemble import Backbone
from semireg.vision.networks.hardware import seeded
from semireg.vision.networks.layers import Encoder, Standardise

PAPER = "kovylov2021"


def is_own(backbone: Backbone) -> bool:
    """Whether semireg defines the net, which then starts from random weights."""
    return backbone is None or backbone == PAPER


def check(backbone: Backbone, size: int) -> None:
    if isinstance(backbone, UserObject):
        if not isinstance(backbone.value, nn.Module):
            found = type(backbone.value).__name__
            raise SemiregError(f"backbone={backbone.name} must be a torch.nn.Module, not a {found}.")
    elif backbone == PAPER and size < 32:
        raise SemiregError(f"backbone={PAPER!r} halves the image five times, so size must be at least 32.")
    elif not is_own(backbone):
        _check_timm_name(backbone)


def _check_timm_name(name: object) -> None:
    # Prefixes such as "hf-hub:" would let a saved model make timm fetch or read a stranger's files.
    plain = isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,120}", name)
    if not plain or not timm.is_model(str(name)):
        raise SemiregError(
            f"backbone={name!r} is not None, {PAPER!r}, a timm model's name or a torch.nn.Module. "
            f"{suggestion(name, [PAPER, *timm.list_models()])}"
        )


def encoder(
    backbone: Backbone, size: int, views: int = 1, pretrained: bool = False, stride: int | None = None
) -> Encoder:
    """A new encoder. Pixels are scaled to [0, 1], then normalised as a timm model's weights expect."""
    if isinstance(backbone, UserObject):
        trunk = copy.deepcopy(backbone.value).cpu()
    elif backbone is None:
        trunk = layers.built_in(size, stride)
    elif backbone == PAPER:
        trunk = layers.kovylov2021(size)
    else:
        trunk = _from_timm(backbone, size, pretrained)
    settings = getattr(trunk, "pretrained_cfg", {})
    mean, sd = (255 * np.resize(settings.get(key, plain), 3) for key, plain in (("mean", 0), ("std", 1)))
    # A caller's module may call `view`, which fails on channels-last tensors.
    return Encoder(trunk, Standardise(mean, sd), views, channels_last=not isinstance(backbone, UserObject))


def _from_timm(name: str, size: int, pretrained: bool) -> nn.Module:
    _check_timm_name(name)
    try:
        settings = timm.get_pretrained_cfg(name)
        sized: dict[str, Any] = {"img_size": size} if settings and settings.fixed_input_size else {}
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **sized)
    except Exception as error:  # timm, the hub client and its HTTP library each raise their own types
        cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
        raise SemiregError(
            f"backbone={name!r} could not be loaded at size={size} ({cause}). Its weights are downloaded "
            "from huggingface.co on first use: check the name and the connection, or copy the Hugging Face "
            "cache (HF_HOME) from a machine that has them. Or leave backbone= out; the built-in net needs "
            "no download."
        ) from error


def probe(model: Encoder, backbone: Backbone, size: int) -> int:
    """Count the encoder's features by running it, so that a net that cannot work fails before training."""
    name = backbone.name if isinstance(backbone, UserObject) else repr(backbone)
    try:
        with seeded(0), torch.no_grad():
            return model.eval()(torch.zeros(2, size, size, 3)).shape[1]
    except Exception as error:
        raise SemiregError(
            f"backbone={name} must turn a batch of shape (rows, 3, {size}, {size}) into a tensor of "
            f"features, but it failed ({type(error).__name__}: {str(error)[:200]}). Check it, and size=."
        ) from error
