"""Save and load a fit. Only registered records are rebuilt: nothing is unpickled, imported or evaluated."""

import os
from collections.abc import Mapping
from pathlib import Path

from semireg.errors import SemiregError, listing
from semireg.model.state import FitState
from semireg.storage.archive import read_archive, write_archive
from semireg.storage.encoding import Decoder, encode
from semireg.storage.migrations import migrate


def save(state: FitState, path: str | os.PathLike[str]) -> None:
    target = _resolved(path)
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise SemiregError(f"cannot save to {str(path)!r}: name a file in a folder that exists.")
    try:
        write_archive(encode(state), target)
    except OSError as error:
        raise SemiregError(f"cannot save to {str(path)!r}: {error.strerror or error}.") from error


def load(path: str | os.PathLike[str], provide: Mapping[str, object]) -> FitState:
    if not isinstance(provide, Mapping):
        raise SemiregError("provide must be a dict from names in the formula to functions or networks.")
    if not _resolved(path).is_file():
        raise SemiregError(f"there is no file {str(path)!r}.")
    decoder = Decoder(provide)
    try:
        file = _resolved(path).open("rb")
    except OSError as error:
        raise SemiregError(f"cannot load {str(path)!r}: {error.strerror or error}.") from error
    try:
        with file:
            state = decoder.decode(migrate(*read_archive(file)))
        if not isinstance(state, FitState):
            raise ValueError("no fit inside")
    except SemiregError as error:
        raise SemiregError(f"cannot load {str(path)!r}: {error}") from error
    except Exception as error:  # whatever is wrong with the file, the remedy is the same
        raise SemiregError(
            f"cannot load {str(path)!r}: it is damaged or is not a semireg model ({error!r:.200})."
        ) from error
    if decoder.lacking:
        example = ", ".join(f"{name!r}: {name}" for name in decoder.lacking)
        raise SemiregError(
            f"this model uses the caller's own {listing(decoder.lacking)}, and a saved file holds no code. "
            f"Pass the same again: semireg.load(path, provide={{{example}}})."
        )
    return state


def _resolved(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise SemiregError(f"path must be the name of a file, not {type(path).__name__}.")
    return Path(path).expanduser().resolve()
