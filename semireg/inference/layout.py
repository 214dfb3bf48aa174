"""Where each kind of parameter lies in a parameter vector."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Layout:
    """The weights of the columns, then the logs of the family's parameters, then any group's log SD.

    The first ``n_linear`` weights belong to the linear terms. With ``normal_aux``, the family's parameters
    are weights too, and no logs.
    """

    n_linear: int
    n_weights: int
    n_aux: int
    has_group_sd: bool
    normal_aux: bool = False

    @property
    def size(self) -> int:
        return self.n_weights + self.n_aux + self.has_group_sd

    @property
    def linear(self) -> slice:
        return slice(0, self.n_linear)

    @property
    def weights(self) -> slice:
        return slice(0, self.n_weights)

    @property
    def aux(self) -> slice:
        return slice(self.n_weights, self.n_weights + self.n_aux)

    @property
    def group_sd(self) -> slice:
        """One place, or none."""
        return slice(self.n_weights + self.n_aux, self.size)

    @property
    def scales(self) -> slice:
        """``aux`` and ``group_sd``."""
        return slice(self.n_weights, self.size)

    @property
    def normal(self) -> slice:
        """Those of ``scales`` that have a standard normal prior."""
        return slice(self.n_weights, self.n_weights + self.n_aux * self.normal_aux)

    @property
    def logs(self) -> slice:
        """The rest of ``scales``."""
        return slice(self.normal.stop, self.size)
