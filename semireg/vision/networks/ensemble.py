"""Trained networks as plain arrays."""

from semireg.errors import check_count
from semireg.util.arrays import Array
from semireg.util.records import Record, UserObject

SMALLEST, LARGEST, MOST_MEMBERS = 4, 1024, 100


class Ensemble(Record, tag="ensemble"):
    """Each member's weights. With a frozen backbone, ``shared`` holds it and the members are heads.

    Loading a saved model imports this class, so it must not need torch.
    """

    backbone: str | UserObject | None
    size: int
    views: int
    shared: dict[str, Array] | None
    members: tuple[dict[str, Array], ...]

    def validate(self) -> None:
        check_count("cnn()'s size", self.size, SMALLEST, LARGEST)
        check_count("cnn()'s number of views", self.views, 1, 8)
        check_count("cnn()'s members", len(self.members), 1, MOST_MEMBERS)
