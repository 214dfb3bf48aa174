"""The options of ``cnn()``."""

import math
from dataclasses import dataclass
from numbers import Real

from semireg.errors import SemiregError, check_choice, check_count, check_flag
from semireg.vision.networks.ensemble import MOST_MEMBERS, Backbone
from semireg.vision.reading.form import LARGEST, LARGEST_VOLUME, SMALLEST

VOLUME_SIZE = 32  # the default; a volume of this side has twice the pixels of the default picture


@dataclass(frozen=True)
class Options:
    """For ``members`` and ``epochs``, None leaves the choice to the size of the data and of the net."""

    size: int = 128
    backbone: Backbone = None
    frozen: bool = False
    augment: str | None = "shift"
    members: int | None = None
    epochs: int | None = None
    last_layer: str = "held_out"
    volume: bool = False
    window: tuple[float, float] | None = None

    def check(self, label: str) -> None:
        check_flag(f"volume in {label}", self.volume)
        check_count(f"size in {label}", self.size, SMALLEST, LARGEST_VOLUME if self.volume else LARGEST)
        if self.window is not None and not _is_range(self.window):
            raise SemiregError(
                f"window in {label} must be the values to show as black and as white, such as (-1000, 400), "
                f"not {self.window!r}. For a level and a width, give (level - width / 2, level + width / 2)."
            )
        check_flag(f"frozen in {label}", self.frozen)
        check_choice(f"last_layer in {label}", self.last_layer, ("held_out", "joint", "fixed"))
        if self.augment not in (None, False):
            check_choice(f"augment in {label}", self.augment, ("shift", "dihedral", "none"))
        if self.members is not None:
            check_count(f"members in {label}", self.members, 1, MOST_MEMBERS)
        if self.epochs is not None:
            check_count(f"epochs in {label}", self.epochs, 1, 100_000)


def _is_range(window: object) -> bool:
    match window:
        case [Real() as low, Real() as high]:
            return 0 < float(high) - float(low) < math.inf
    return False
