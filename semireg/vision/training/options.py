"""The options of ``cnn()``."""

from dataclasses import dataclass

from semireg.errors import check_choice, check_count, check_flag
from semireg.util.records import UserObject
from semireg.vision.networks.ensemble import LARGEST, MOST_MEMBERS, SMALLEST


@dataclass(frozen=True)
class Options:
    """For ``members`` and ``epochs``, None leaves the choice to the size of the data and of the net."""

    size: int = 128
    backbone: str | UserObject | None = None
    frozen: bool = False
    augment: str | None = "shift"
    members: int | None = None
    epochs: int | None = None
    last_layer: str = "held_out"

    def check(self, label: str) -> None:
        check_count(f"size in {label}", self.size, SMALLEST, LARGEST)
        check_flag(f"frozen in {label}", self.frozen)
        check_choice(f"last_layer in {label}", self.last_layer, ("held_out", "joint", "fixed"))
        if self.augment not in (None, False):
            check_choice(f"augment in {label}", self.augment, ("shift", "dihedral", "none"))
        if self.members is not None:
            check_count(f"members in {label}", self.members, 1, MOST_MEMBERS)
        if self.epochs is not None:
            check_count(f"epochs in {label}", self.epochs, 1, 100_000)
