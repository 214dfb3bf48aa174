"""Which network a term uses: the built-in one, the paper's, one from timm, or the caller's."""

import copy
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
lazy import timm
lazy from timm.models import _hub

from semireg.errors import SemiregError, suggestion
from semireg.util.records import UserObject
from semireg.vision.networks import layers
from semireg.vision.networks.ensemble import Architecture, Backbone
from semireg.vision.networks.layers import Encoder, Standardise
from semireg.vision.reading.form import ImageForm

PAPER = "kovylov2021"
_HUB, _FOLDER = "hf-hub:", "local-dir:"


def is_own(backbone: Backbone) -> bool:
    """Whether semireg defines the net, which then starts from random weights."""
    return backbone is None or backbone == PAPER


def name_of(backbone: Backbone) -> str:
    """As the formula has it."""
    if isinstance(backbone, UserObject):
        return backbone.name
    return repr(backbone.source if isinstance(backbone, Architecture) else backbone)


def resolved(backbone: Backbone, size: int) -> Backbone:
    """For a fit: a name on the hub or a folder becomes the architecture that its config.json describes."""
    if not isinstance(backbone, str) or backbone == PAPER or _is_timm_name(backbone):
        return backbone
    folder = Path(backbone.removeprefix(_FOLDER)).expanduser()
    on_hub = backbone.startswith(_HUB)
    if not (on_hub or backbone.startswith(_FOLDER) or (backbone and folder.is_dir())):
        return backbone
    try:
        settings, name, given = (
            _hub.load_model_config_from_hf(backbone.removeprefix(_HUB))
            if on_hub
            else _hub.load_model_config_from_path(folder)
        )
    except Exception as error:
        raise _not_loaded(backbone, size, error) from error
    arguments = {key: tuple(v) if isinstance(v, list) else v for key, v in given.items() if v is not None}
    arguments |= {"num_classes": 0, "in_chans": settings.get("input_size", (3,))[0]}
    if settings.get("fixed_input_size"):
        arguments["img_size"] = size
    architecture = Architecture(backbone if on_hub else f"{_FOLDER}{folder}", name, arguments)
    if unsafe := architecture.unsafe_arguments:
        raise SemiregError(
            f"backbone={backbone!r} sets {unsafe[0]!r} in a way that a saved model cannot hold. Build the "
            "net with timm.create_model(..., num_classes=0), and pass that variable as backbone=."
        )
    return architecture


def check(backbone: Backbone, form: ImageForm) -> None:
    if isinstance(backbone, UserObject):
        if not isinstance(backbone.value, nn.Module):
            found = type(backbone.value).__name__
            raise SemiregError(f"backbone={backbone.name} must be a torch.nn.Module, not a {found}.")
    elif backbone is not None and form.volume:
        raise SemiregError(
            f"backbone={name_of(backbone)} reads flat pictures, so it cannot go with volume=True. Leave it "
            "out for the built-in 3-D net, pass your own 3-D module, or give each row a list of slices."
        )
    elif backbone == PAPER and form.size < 32:
        raise SemiregError(f"backbone={PAPER!r} halves the image five times, so size must be at least 32.")
    elif not is_own(backbone):
        name = backbone.name if isinstance(backbone, Architecture) else backbone
        if not _is_timm_name(name):
            raise SemiregError(
                f"backbone={name!r} is not None, {PAPER!r}, a timm model's name, 'hf-hub:owner/model', a "
                f"folder or a torch.nn.Module. {suggestion(name, [PAPER, *timm.list_models()])}"
            )


def _is_timm_name(name: object) -> bool:
    # Prefixes such as "hf-hub:" would let a saved model make timm fetch or read a stranger's files.
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]{0,120}", name)) and timm.is_model(name)


def encoder(
    backbone: Backbone, form: ImageForm, views: int = 1, pretrained: bool = False, textured: bool = False
) -> Encoder:
    """A new encoder. Pixels are scaled to [0, 1], then normalised as a timm model's weights expect."""
    if isinstance(backbone, UserObject):
        trunk = copy.deepcopy(backbone.value).cpu()
    elif backbone is None and form.volume:
        trunk = layers.built_in_3d(form.size, form.channels)
    elif backbone is None:
        trunk = layers.built_in(form.size, form.channels, textured)
    elif backbone == PAPER:
        trunk = layers.kovylov2021(form.size, form.channels)
    else:
        trunk = _from_timm(backbone, form.size, pretrained)
    settings = getattr(trunk, "pretrained_cfg", {})
    channels = form.channels if is_own(backbone) else _input_channels(trunk, form)
    mean, sd = (
        255 * np.resize(settings.get(key, plain), channels) for key, plain in (("mean", 0), ("std", 1))
    )
    layout = torch.channels_last_3d if form.volume else torch.channels_last
    # A caller's module may call `view`, which fails on channels-last tensors.
    return Encoder(trunk, Standardise(mean, sd), views, None if isinstance(backbone, UserObject) else layout)


def _input_channels(trunk: nn.Module, form: ImageForm) -> int:
    """Three, unless the net's first convolution takes one and the net does not make colour grey itself."""
    first = next((layer for layer in trunk.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)), None)
    if first is None or first.in_channels != 1:
        return 3
    try:
        with torch.no_grad():
            copy.deepcopy(trunk).eval()(torch.zeros(2, 3, *form.shape[:-1], dtype=first.weight.dtype))
    except Exception:
        return 1
    return 3


def _from_timm(backbone: str | Architecture, size: int, pretrained: bool) -> nn.Module:
    try:
        if isinstance(backbone, Architecture):
            arguments: dict[str, Any] = backbone.arguments
            return timm.create_model(
                backbone.source if pretrained else backbone.name, pretrained, **arguments
            )
        settings = timm.get_pretrained_cfg(backbone)
        arguments = {"img_size": size} if settings and settings.fixed_input_size else {}
        return timm.create_model(backbone, pretrained=pretrained, num_classes=0, **arguments)
    except Exception as error:
        raise _not_loaded(backbone, size, error) from error


def _not_loaded(backbone: Backbone, size: int, error: Exception) -> SemiregError:
    """timm, the hub client and its HTTP library each raise their own types of error."""
    cause, name = f"{type(error).__name__}: {str(error).strip()[:200]}", name_of(backbone)
    return SemiregError(
        f"backbone={name} could not be loaded at size={size} ({cause}). A folder or a model on the hub must "
        "be in timm's layout, with a config.json. Other weights are downloaded from huggingface.co on first "
        "use: check the name and the connection, or copy the Hugging Face cache (HF_HOME) from a machine "
        "that has them. Or leave backbone= out; the built-in net needs no download."
    )
