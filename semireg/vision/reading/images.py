"""Read a column of images: each once, in threads, into memory or through the cache."""

import warnings
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from semireg.errors import SemiregError
from semireg.util.arrays import Array
from semireg.vision.reading.form import DoesNotFit, ImageForm, Scale
from semireg.vision.reading.scale import FACTS, Numbers, gains, learn_scale, to_levels
lazy from semireg.vision.reading.cache import CachedImages, CacheIndex
lazy from semireg.vision.reading.column import Column

type Images = Array | CachedImages

# Images go to disk if their files, or the pixels read from them, take more than this.
LARGE_BYTES = 256_000_000
# Images that the caller already holds in memory go to disk only as a last resort.
LARGE_IN_MEMORY_BYTES = 1_000_000_000
FEWEST_CACHED, FEWEST_CACHED_VOLUMES = 100, 10


def read_images(values: Array, form: ImageForm, rows: Sequence[object], progress: bool) -> Images:
    """Read paths, arrays and PIL images as (n, *form.shape). ``rows`` name them in messages."""
    column = Column(values, form, rows, progress, learning=False)
    return _on_scale(column, *_read(column), form.scale)


def read_training_images(
    values: Array,
    size: int,
    volume: bool,
    window: tuple[float, float] | None,
    rows: Sequence[object],
    progress: bool,
) -> tuple[Images, ImageForm]:
    """Also learn their form: the narrowest that loses no image's colour or depth.

    Nearly always the first image settles that. If a later one does not fit, reading starts again.
    """
    grey = ImageForm(size, 1, volume, deep=window is not None, window=window)
    column = Column(values, grey, rows, progress, learning=True)
    while True:
        try:
            images, facts = _read(column)
            break
        except DoesNotFit as wider:
            form = column.form
            channels = 3 if wider.colour else form.channels
            column.form = replace(form, channels=channels, deep=form.deep or wider.deep)
    scale = Scale(*window) if window else learn_scale(facts) if column.form.deep else None
    return _on_scale(column, images, facts, scale), replace(column.form, scale=scale)


def _read(column: Column) -> tuple[Images, Array]:
    """Each row's pixels, and each source's facts."""
    form, count = column.form, len(column.source_of_row)
    large = count * form.nbytes > (LARGE_BYTES if column.file_bytes else LARGE_IN_MEMORY_BYTES)
    with warnings.catch_warnings():
        # pydicom's remarks on irregular files quote their headers.
        warnings.filterwarnings("ignore", module="pydicom")
        if count >= _fewest_cached(form) and (large or column.file_bytes > LARGE_BYTES):
            cached, facts = _through_cache(column)
            images = cached if large else cached[:]
        else:
            images, facts = _into_memory(column)
    if column.learning:  # the cache may hold images that a prediction has converted
        form.check_holds(bool(facts["colour"].any()), deep=bool((facts["numbers"] != Numbers.BYTES).any()))
    return images, facts


def _fewest_cached(form: ImageForm) -> int:
    return FEWEST_CACHED_VOLUMES if form.volume else FEWEST_CACHED


def _on_scale(column: Column, images: Images, facts: Array, scale: Scale | None) -> Images:
    if scale is None:
        column.warn_of_mixed_depths(facts["depth"])
        return images
    factors = gains(facts, scale) if column.form.window is None else np.ones(len(facts), np.float32)
    for number in np.flatnonzero(np.isnan(factors)).tolist():
        kind = "8-bit" if facts["numbers"][number] == Numbers.BYTES else "of an unknown depth"
        column.faults[number] = (
            f"is {kind}, unlike the column's scale of {scale.low:g} to {scale.high:g}; give it in those "
            "units, or fit with window="
        )
    column.raise_faults()
    factors = factors[column.source_of_row]
    return to_levels(images, factors, scale) if isinstance(images, np.ndarray) else images.on(scale, factors)


def _into_memory(column: Column) -> tuple[Array, Array]:
    images = np.empty((len(column.sources), *column.form.shape), column.form.dtype)
    facts = np.zeros(len(images), FACTS)
    missing = np.arange(len(images))
    if len(images) >= _fewest_cached(column.form) and column.file_bytes:
        # Part of a set that was cached earlier, such as a fold. A small read never needs the cache.
        with suppress(OSError):
            keys, key_of_source = np.unique(column.keys, return_inverse=True)
            index = CacheIndex(keys, column.form)
            absent = np.isin(key_of_source, index.missing())
            images[~absent] = index.images(key_of_source[~absent])[:]
            facts, missing = index.facts[key_of_source], np.flatnonzero(absent)
    with closing(column.decoded(missing)) as results:
        for position, pixels, found in results:
            images[missing[position]], facts[missing[position]] = pixels, found
    column.raise_faults()
    return images if len(images) == len(column.source_of_row) else images[column.source_of_row], facts


def _through_cache(column: Column) -> tuple[CachedImages, Array]:
    column.key_images_in_memory()
    keys, source_of_key, key_of_source = np.unique(column.keys, return_index=True, return_inverse=True)
    try:
        index = CacheIndex(keys, column.form)
        # In the order of the rows, so that reading them back in that order is sequential.
        missing = index.missing()
        missing = missing[np.argsort(source_of_key[missing])]
        if column.learning and len(missing):
            column.decode(source_of_key[missing[0]])  # no room is made for a form that does not fit
        with closing(column.decoded(source_of_key[missing])) as results:
            index.store((missing[position], pixels, facts) for position, pixels, facts in results)
    except OSError as error:
        raise SemiregError(
            f"The image cache cannot be written ({error}). "
            "Set the environment variable SEMIREG_CACHE to a folder of your own with free space."
        ) from error
    column.raise_faults()
    return index.images(key_of_source[column.source_of_row]), index.facts[key_of_source]
