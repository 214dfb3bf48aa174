"""Cheap statistics of how a picture looks: its colour, texture and layout.

Saved models hold aggregates of these, so a change to any of them changes the saved format.
"""

import math

import numpy as np

from semireg.util.arrays import Array, chunks
from semireg.vision.reading.images import Images

_GRID = 8
_PIXELS_A_BLOCK = 2**17  # larger blocks spend as long getting fresh memory from the system as computing
# Added before logarithms, in grey levels: differences far below one level mean nothing.
_FLOOR = 0.05


def describe(images: Images, rows: Array) -> Array:
    """Return (rows, statistics). Each row depends on its own image alone.

    A volume is described by three pictures: its mean along each axis.
    """
    parts = []
    for block in chunks(len(rows), _PIXELS_A_BLOCK // math.prod(images.shape[1:-1])):
        pictures = images[rows[block]]
        if pictures.ndim == 5:
            pictures = np.stack([pictures.mean(axis, np.float32) for axis in (1, 2, 3)], 1)
        planes = np.moveaxis(pictures.reshape(-1, *pictures.shape[-3:]), 3, 1).astype(np.float32, order="C")
        if planes.shape[1] == 1:
            planes = planes.repeat(3, 1)
        grey = planes.sum(axis=1) / 3
        cells = _cells(planes)
        statistics = [
            *_colour(planes, cells),
            *_texture(planes),
            *_grain(grey),
            *_edges(grey),
            *_layout(cells),
        ]
        parts.append(np.column_stack(statistics).astype(np.float64).reshape(len(pictures), -1))
    return np.concatenate(parts)


def _cells(x: Array) -> Array:
    """Average the last two axes over a grid of nearly equal cells."""
    size = x.shape[-1]
    pixels, cells = np.arange(size)[:, None], np.arange(_GRID)
    # With fewer pixels than cells, neighbouring cells share one.
    member = pixels * _GRID // size == cells if size >= _GRID else pixels == cells * size // _GRID
    weights = (member / member.sum(axis=0)).astype(np.float32)
    return weights.T @ (x @ weights)


def _log(x: Array) -> Array:
    return np.log(x + _FLOOR)


def _colour(planes: Array, cells: Array) -> list[Array]:
    step = max(planes.shape[-1] // 32, 1)
    sample = np.sort(planes[:, :, ::step, ::step].reshape(len(planes), 3, -1), axis=2)
    count = sample.shape[2]
    levels = sample[:, :, [count // 50, count // 2, -1 - count // 50]].reshape(len(planes), -1)
    centre = cells[:, :, 3:5, 3:5].mean(axis=(2, 3))
    corners = cells[:, :, :: _GRID - 1, :: _GRID - 1].mean(axis=(2, 3))
    clipped = [np.sqrt(end.mean(axis=2).max(axis=1)) for end in (sample <= 1, sample >= 254)]
    return [np.column_stack([levels, centre, corners]) / 50, *(3 * share for share in clipped)]


def _texture(planes: Array) -> list[Array]:
    """Haar detail at four scales: by direction for brightness, and in all for two hues."""
    red, green, blue = np.moveaxis(planes, 1, 0)
    x = np.stack([(red + green + blue) / 3, red - green, blue - green], axis=1)
    statistics = []
    for _ in range(4):
        even = x.shape[-1] // 2 * 2
        if even < 4:
            break
        top, bottom = x[..., 0:even:2, :], x[..., 1:even:2, :]
        total, change = top + bottom, top - bottom
        left, right = total[..., 0:even:2], total[..., 1:even:2]
        first, second = change[..., 0:even:2], change[..., 1:even:2]
        details = [np.abs(d).mean(axis=(2, 3)) / 2 for d in (left - right, first + second, first - second)]
        statistics += [_log(d[:, 0]) for d in details] + [_log(np.mean(details, axis=0)[:, 1:])]
        x = (left + right) / 4
    return statistics


def _grain(grey: Array) -> list[Array]:
    """How the finest detail varies over the picture. Padding and smearing leave cells flat or streaked."""
    padded = np.pad(grey, ((0, 0), (1, 1), (1, 1)), mode="reflect")
    across = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
    down = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    bend = padded[:, :, 2:] + padded[:, :, :-2] - 2 * padded[:, :, 1:-1]
    twist = np.abs(bend[:, 2:] + bend[:, :-2] - 2 * bend[:, 1:-1])
    # Each pixel votes for a direction with equal weight, so that one hair does not decide a cell.
    power = across * across + down * down + 0.5
    streak = np.hypot(_cells((across * across - down * down) / power), _cells(2 * across * down / power))
    rim = np.ones((_GRID, _GRID), bool)
    rim[1:-1, 1:-1] = False
    statistics = []
    for cells in (_log(_cells(twist)), _log(_cells(np.sqrt(power - 0.5))), 4 * streak):
        for part in (cells[:, rim], cells[:, ~rim]):
            ordered = np.sort(part, axis=1)
            count = ordered.shape[1]
            statistics += [ordered[:, :3].mean(axis=1), ordered[:, count // 2], ordered[:, -3:].mean(axis=1)]
    return statistics


def _edges(grey: Array) -> list[Array]:
    """Change inwards from the outermost pixels, against change along them and change further in.

    A margin filled by repeating its edge has none, even when too thin for a cell or compressed again.
    """
    depth = max(grey.shape[1] // 32, 2)
    turned = grey.transpose(0, 2, 1)
    sides = np.stack([side[:, : 2 * depth + 1] for side in (grey, grey[:, ::-1], turned, turned[:, ::-1])], 1)
    inwards, along = np.abs(np.diff(sides, axis=2)), np.abs(np.diff(sides[:, :, :depth], axis=3))

    def thirds(change: Array) -> Array:
        return _log(np.hstack([part.mean(axis=(2, 3)) for part in np.array_split(change, 3, axis=3)]))

    statistics = []
    for other in (along, inwards[:, :, depth:]):
        ratios = np.sort(thirds(inwards[:, :, :depth]) - thirds(other), axis=1)
        statistics += [ratios[:, :2].mean(axis=1), ratios[:, 6], ratios[:, -2:].mean(axis=1)]
    return statistics


def _layout(cells: Array) -> list[Array]:
    """How far the picture is from being symmetric about its centre, and which way it leans."""
    grey = cells.mean(axis=1)
    spread = grey.std(axis=(1, 2)) + 1
    axis = np.linspace(-1, 1, _GRID, dtype=np.float32)
    statistics = [_log(spread)]
    for mirrored in (grey[:, ::-1], grey[:, :, ::-1], grey[:, ::-1, ::-1], grey.transpose(0, 2, 1)):
        statistics.append(np.abs(grey - mirrored).mean(axis=(1, 2)) / spread)
    for profile in (grey.mean(axis=1), grey.mean(axis=2)):
        statistics += [(profile * axis**power).mean(axis=1) / spread * 3 for power in (1, 3)]
        statistics.append((profile * (axis**2 - (axis**2).mean())).mean(axis=1) / spread * 3)
    return statistics
