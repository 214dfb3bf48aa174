"""Where each kind of parameter lies in a parameter vector."""

from dataclasses import dataclass

import numpy as np

from semireg.inference.multilevel.covariance import Covariance
from semireg.util.arrays import Array, spans


@dataclass(frozen=True, slots=True)
class Layout:
    """The weights of the columns, then the logs of the family's parameters, then each grouping's covariance.

    The first ``n_linear`` weights belong to the linear terms. With ``normal_aux``, the family's parameters
    are weights too, and no logs.
    """

    n_linear: int
    n_weights: int
    n_aux: int
    covariances: tuple[Covariance, ...]
    normal_aux: bool = False

    @property
    def size(self) -> int:
        return self.n_weights + self.n_aux + sum(own.n_parameters for own in self.covariances)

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
    def covariance(self) -> slice:
        """The parameters of all the groupings."""
        return slice(self.n_weights + self.n_aux, self.size)

    @property
    def covariance_spans(self) -> list[slice]:
        """Those of each grouping."""
        return spans([self.covariance.start, *(own.n_parameters for own in self.covariances)])[1:]

    @property
    def beta_shapes(self) -> Array:
        """For each of ``scales``: the shape of its beta prior if it is a correlation's, and otherwise 0."""
        return np.concatenate([np.zeros(self.n_aux), *(own.beta_shapes for own in self.covariances)])

    @property
    def log_sds(self) -> Array:
        """The places of the random effects' log SDs."""
        return self.covariance.start + np.flatnonzero(self.beta_shapes[self.n_aux :] == 0)

    @property
    def scales(self) -> slice:
        """``aux`` and ``covariance``."""
        return slice(self.n_weights, self.size)

    @property
    def normal(self) -> slice:
        """Those of ``scales`` that have a standard normal prior."""
        return slice(self.n_weights, self.n_weights + self.n_aux * self.normal_aux)

    @property
    def logs(self) -> slice:
        """The rest of ``scales``: logs, and correlations on Fisher's scale."""
        return slice(self.normal.stop, self.size)
