"""Trained readers of images, as plain arrays. Loading a saved model imports these, so they need no torch."""

import re
from dataclasses import replace

import numpy as np

from semireg.errors import check_count
from semireg.util.arrays import Array
from semireg.util.records import Record, UserObject, require
from semireg.vision.reading.form import ImageForm

MOST_MEMBERS = 100
SMALLEST_TEXTURED = 32  # pixels a side; smaller images have too few to average texture over
VIEWS = 8  # the symmetries of a square
_LOADER_ARGUMENTS = re.compile("pretrained|checkpoint|cache|device|pruned")
_LARGEST_ARGUMENT = 2**14  # wider than any layer in timm

type Argument = bool | int | float | str | tuple[Argument, ...]
type Backbone = str | UserObject | Architecture | None
type Weights = dict[str, Array]  # a torch module's state, by name


class Architecture(Record, tag="architecture"):
    """A net from the hub or a folder, as the timm ``name`` and ``arguments`` that rebuild it without either.

    Only a fit reads ``source``.
    """

    source: str
    name: str
    arguments: dict[str, Argument]

    def validate(self) -> None:
        require(not self.unsafe_arguments, "network settings")

    @property
    def unsafe_arguments(self) -> list[str]:
        """Those that might name a file, or do more than shape the layers."""
        return [key for key, v in self.arguments.items() if _LOADER_ARGUMENTS.search(key) or not _is_plain(v)]


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return re.fullmatch(r"\w*", value) is not None
    return isinstance(value, int | float) and abs(value) <= _LARGEST_ARGUMENT


class Ridge(Record, tag="ridge"):
    """Ridge regressions on fixed features. Member ``m`` adds ``(features - mean) @ weights[m]`` to its net.

    The features are those of ``PatchFeatures(filters, bias)``, then those of ``pretrained``: the backbone as
    it was before the members fine-tuned it.
    """

    filters: Array
    bias: Array
    pretrained: Weights | None
    mean: Array
    weights: Array

    def validate(self) -> None:
        arrays = (self.filters, self.bias, self.mean, self.weights)
        require(all(a.dtype == np.float32 and np.isfinite(a).all() for a in arrays), "image features")
        require(self.filters.ndim in (4, 5) and self.bias.shape == self.filters.shape[:1], "image features")
        require(self.weights.ndim == 3 and self.mean.shape == self.weights.shape[1:2], "image features")


class Ensemble(Record, tag="ensemble"):
    """Each member's weights. With a frozen backbone, ``shared`` holds it and the members are heads.

    ``textured`` says that the built-in net's first layer is a ``Texture``. With ``turned``, each member sees
    another of an image's eight views. ``companions`` are textured built-in nets beside a fine-tuned
    backbone, one for each member, which adds their outputs to its own.
    """

    backbone: Backbone
    size: int
    views: int
    shared: Weights | None
    members: tuple[Weights, ...]
    textured: bool = False
    ridge: Ridge | None = None
    channels: int = 3
    volume: bool = False
    turned: bool = False
    companions: tuple[Weights, ...] = ()

    @property
    def form(self) -> ImageForm:
        """The shape of the images that it reads."""
        return ImageForm(self.size, self.channels, self.volume)

    def validate(self) -> None:
        self.form.validate()
        check_count("cnn()'s number of views", self.views, 1, VIEWS)
        check_count("cnn()'s members", len(self.members), 1, MOST_MEMBERS)
        require(self.shared is None or not (self.turned or self.companions), "networks")
        if self.companions:
            require(len(self.companions) == len(self.members), "networks")
            require(self.size >= SMALLEST_TEXTURED and not self.volume, "networks")
        if self.ridge:
            shape = (len(self.members), len(self.ridge.mean), *self.members[0]["bias"].shape)
            require(self.ridge.weights.shape == shape, "image features")

    def with_heads(self, heads: list[tuple[Array, Array]]) -> Ensemble:
        """With each net's last weights and bias replaced."""
        members = (_with_head(weights, *head) for weights, head in zip(self.members, heads, strict=True))
        return replace(self, members=tuple(members))

    def transformed(self, matrix: Array, shift: Array | float = 0.0) -> Ensemble:
        """The ensemble whose outputs are this one's times ``matrix``, plus ``shift``."""
        members = tuple(_with_head(w, w["weight"] @ matrix, w["bias"] @ matrix + shift) for w in self.members)
        companions = tuple(_with_head(w, w["weight"] @ matrix, w["bias"] @ matrix) for w in self.companions)
        ridge = self.ridge and replace(self.ridge, weights=(self.ridge.weights @ matrix).astype(np.float32))
        return replace(self, members=members, companions=companions, ridge=ridge)

    def first(self, count: int) -> Ensemble:
        """With only its first ``count`` members."""
        ridge = self.ridge and replace(self.ridge, weights=self.ridge.weights[:count])
        return replace(self, members=self.members[:count], companions=self.companions[:count], ridge=ridge)


def _with_head(weights: Weights, weight: Array, bias: Array) -> Weights:
    return weights | {"weight": weight.astype(np.float32), "bias": bias.astype(np.float32)}
