"""What a model's random effects add to the link scale of a row in a new group."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from semireg.data.table import Table
from semireg.inference.layout import Layout
from semireg.inference.multilevel import stacks
from semireg.terms.random_effects import RandomEffects
from semireg.util.arrays import Array


@dataclass(frozen=True)
class RandomPart:
    """Below, ``random`` holds the columns that the effects multiply, (rows, effects).

    With None, all rows have the intercepts alone. The results then have one row, which serves for all.
    """

    terms: tuple[RandomEffects, ...]
    layout: Layout
    n_predictors: int

    @cached_property
    def has_slopes(self) -> bool:
        return not all(term.is_intercept.all() for term in self.terms)

    def read(self, table: Table) -> Array | None:
        return np.hstack([term.values(table) for term in self.terms]) if self.has_slopes else None

    def columns(self, random: Array | None) -> Array:
        """Those of each predictor, with zeros for the others: (predictors, rows, effects)."""
        if random is None:
            random = np.concatenate([term.is_intercept for term in self.terms])[None]
        owners = np.concatenate([term.predictors for term in self.terms])
        return 1.0 * random * (owners == np.arange(self.n_predictors)[:, None])[:, None]

    def _covariances(self, parameters: Array) -> list[Array]:
        """Of each grouping: (effects, effects, draws)."""
        each = zip(self.terms, self.layout.covariance_spans, strict=True)
        return [stacks.square(term.covariance.factor(parameters[:, span].T)) for term, span in each]

    def _on_rows(self, covariances: list[Array], random: Array | None) -> Array:
        if not self.terms:
            return np.zeros((0, self.n_predictors, 1, 1))
        each = np.split(self.columns(random), np.cumsum([len(own) for own in covariances])[:-1], axis=2)
        squares = (own[..., :, None] * own[..., None, :] for own in each)
        return np.array([np.tensordot(*pair, 2) for pair in zip(squares, covariances, strict=True)]).clip(0)

    def variances(self, parameters: Array, random: Array | None) -> Array:
        """(groupings, predictors, rows, draws). The predictors' effects are independent."""
        return self._on_rows(self._covariances(parameters), random)

    def mean_variances(self, parameters: Array, random: Array | None) -> Array:
        """Their mean over the draws, without that axis."""
        means = [own.mean(2, keepdims=True) for own in self._covariances(parameters)]
        return self._on_rows(means, random)[..., 0]

    def scales(self, parameters: Array) -> dict[str, Array]:
        """The SDs and correlations that ``Fit.scales`` shows, for each draw."""
        each = zip(self.terms, self.layout.covariance_spans, strict=True)
        return {name: own for term, span in each for name, own in term.scales(parameters[:, span].T).items()}
