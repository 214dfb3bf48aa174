"""Find the tables and pictures in an unpacked download."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from semireg.errors import SemiregError, listing
from semireg.util.notices import warn


def files_in(folder: Path) -> dict[str, Path]:
    """By their names in lower case."""
    return {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_file()}


def find_table(folder: str | os.PathLike[str], names: Sequence[str]) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise SemiregError(f"folder must be a path, not a {type(folder).__name__}.")
    place = Path(folder).expanduser().absolute()
    if place.is_file():
        return place
    if not place.is_dir():
        raise SemiregError(f"The folder {place} does not exist. Pass the one that holds {names[0]}.")
    files = files_in(place)
    for name in names:
        if name.lower() in files:
            return files[name.lower()]
    raise SemiregError(
        f"{place} has none of {listing(names)}; it holds {listing(files) or 'no files'}. "
        "Put the publishers' table there as CSV, or pass the table's own path."
    )


def _pictures(folder: Path, depth: int = 2) -> Iterator[Path]:
    """Archives unpack into a folder, or into a folder within one of the same name."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except PermissionError:
        return
    for entry in entries:
        if entry.name.lower().endswith((".jpg", ".jpeg", ".png")):
            yield Path(entry.path)
        elif depth and entry.is_dir():
            yield from _pictures(Path(entry.path), depth - 1)


def with_images(columns: dict[str, pd.Series], folder: Path) -> pd.DataFrame:
    """The columns as a frame, with the path of each ``image_name`` if the folder has pictures."""
    frame = pd.DataFrame(columns).reset_index(drop=True)
    wanted = set(frame["image_name"])
    by_folder: dict[Path, dict[str, str]] = {}
    for path in _pictures(folder):
        if (name := path.stem.upper()) in wanted:
            by_folder.setdefault(path.parent, {})[name] = str(path)
    if not by_folder:
        return frame
    # The fullest folder wins, so that a few copies at another resolution are not mixed in.
    paths: dict[str, str] = {}
    for found in sorted(by_folder.values(), key=len, reverse=True):
        paths = found | paths
    frame.insert(0, "image", frame["image_name"].map(paths))
    if absent := sorted(wanted - paths.keys()):
        warn(
            "absent_images",
            f"{len(absent):,} of {len(frame):,} images are not under {folder} ({listing(absent, 3)}), "
            "so 'image' is missing in their rows. Unpack every part of the download there.",
        )
    return frame
