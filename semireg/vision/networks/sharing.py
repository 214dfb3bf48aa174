"""A frozen backbone's features, computed once for all the fits of a workflow.

They do not depend on the outcome or on other rows, so sharing them leaks nothing between folds.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from semireg.util.arrays import Array, chunks
from semireg.util.records import UserObject
from semireg.vision.networks.ensemble import Backbone
from semireg.vision.reading.images import Images

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Features:
    """``places`` maps the digest of an image's pixels to its row of ``values``."""

    backbone: str
    views: int
    places: dict[bytes, int]
    values: Array

    @classmethod
    def of(cls, backbone: Backbone, views: int, images: Images, values: Array) -> Features:
        return cls(_name(backbone), views, {key: row for row, key in enumerate(_digests(images))}, values)


_SHARED: ContextVar[Sequence[Features]] = ContextVar("shared", default=())


@contextmanager
def sharing(features: Sequence[Features]) -> Iterator[None]:
    token = _SHARED.set(features)
    try:
        yield
    finally:
        _SHARED.reset(token)


def recall(backbone: Backbone, views: int, images: Images) -> Array | None:
    """The shared features of these images, if all are there."""
    for known in _SHARED.get():
        if (known.backbone, known.views) == (_name(backbone), views):
            rows = [known.places.get(key, -1) for key in _digests(images)]
            if -1 not in rows:
                return known.values[rows]
    return None


def _name(backbone: Backbone) -> str:
    """Within one formula, a variable's name stands for one network."""
    return backbone.name if isinstance(backbone, UserObject) else repr(backbone)


def _digests(images: Images) -> Iterator[bytes]:
    for rows in chunks(len(images), _ROWS_AT_ONCE):
        yield from (hashlib.sha256(image.tobytes()).digest() for image in images[rows])
