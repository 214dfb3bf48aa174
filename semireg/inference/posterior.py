"""What every method returns: a distribution over a regression's parameters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri, stdtrit

from semireg.inference.merging import distinct
from semireg.inference.quadrature import hermite
from semireg.inference.sampling import covariance_root, normal_draws
from semireg.util.arrays import Array, chunks
from semireg.util.records import Record, has_shape, require

DRAWS = 4096
FEW_DRAWS = 512
# Past these, the Cornish-Fisher expansion is too rough, and quantiles come from the draws.
_MOST_SKEWNESS, _MOST_KURTOSIS = 0.3, 0.4
# The Gauss-Hermite nodes that average a link, for each range of SDs.
_NODES_BY_SD = ((0.0, 0.2, 4), (0.2, 1.2, 16), (1.2, np.inf, 96))
_ROWS_FOR_MEANS, _ROWS_FOR_QUANTILES = 64, 8  # at a time, so that their draws stay in the processor's cache

type Transform = Callable[[Array], Array]


class IndependentComponents(Record, tag="independent_components"):
    """Parameters as ``loadings`` times independent variables with variance 1 and this skewness and kurtosis.

    That gives any linear combination's cumulants, and so its quantiles, without going through draws.
    """

    loadings: Array
    skewness: Array
    kurtosis: Array

    def validate(self) -> None:
        size = len(self.skewness)
        require(has_shape(self.skewness, size) and has_shape(self.kurtosis, size), "weights")
        require(has_shape(self.loadings, len(self.loadings), size), "weights")


class Posterior(Record, tag="posterior"):
    """``draws`` is (draws, parameters), chain after chain; ``block_sds`` is (draws, blocks).

    With ``df``, it is the sampling distribution of a point estimate, and its intervals are t intervals.
    With few groups a contrast ``c`` has fewer degrees of freedom: ``c' covariance c / c' inverse_df c``.

    A posterior that was stretched to give robust intervals keeps its ``model_covariance``. Means over a
    curved link use that, since they would grow with the stretch.

    If pooled from several ``imputations``, ``between`` is the part of the covariance that lies between them.
    """

    mean: Array
    covariance: Array
    draws: Array
    block_sds: Array
    components: IndependentComponents | None = None
    df: float | None = None
    chains: int = 1
    inverse_df: Array | None = None
    model_covariance: Array | None = None
    between: Array | None = None
    imputations: int = 1

    def validate(self) -> None:
        size, count = len(self.mean), len(self.draws)
        require(has_shape(self.mean, size) and has_shape(self.covariance, size, size), "weights")
        require(has_shape(self.draws, count, size), "weights")
        require(self.components is None or len(self.components.loadings) == size, "weights")
        require(count > 1 and self.chains > 0 and count % self.chains == 0, "draws")
        require(self.between is None or self.imputations > 1, "imputations")
        require(self.df is None or self.df > 0, "rows")
        for matrix in (self.inverse_df, self.model_covariance, self.between):
            require(matrix is None or has_shape(matrix, size, size), "weights")
        sds = self.block_sds
        require(sds.ndim == 2 and len(sds) in (1, count) and sds.dtype == float, "prior scales")

    @property
    def is_frequentist(self) -> bool:
        """Whether it is the sampling distribution of a point estimate."""
        return self.df is not None

    @property
    def df_varies(self) -> bool:
        """Whether each contrast has degrees of freedom of its own."""
        return self.inverse_df is not None or self.between is not None

    @property
    def is_stretched(self) -> bool:
        return self.model_covariance is not None

    @classmethod
    def normal(
        cls, mean: Array, covariance: Array, sds: Array, seed: int, df: float | None = None
    ) -> Posterior:
        root, zeros = covariance_root(covariance), np.zeros(len(mean))
        draws = mean + normal_draws(DRAWS, len(mean), seed) @ root.T
        return cls(mean, covariance, draws, sds[None], IndependentComponents(root, zeros, zeros), df)

    @classmethod
    def from_draws(cls, draws: Array, block_sds: Array, chains: int = 1) -> Posterior:
        return cls(draws.mean(0), np.atleast_2d(np.cov(draws.T)), draws, block_sds, chains=chains)

    def rescaled(self, matrix: Array) -> Posterior:
        """With ``matrix`` applied to every deviation from the mean."""
        return replace(
            self,
            model_covariance=self.model_covariance if self.is_stretched else self.covariance,
            covariance=matrix @ self.covariance @ matrix.T,
            draws=self.mean + (self.draws - self.mean) @ matrix.T,
            components=self.components
            and replace(self.components, loadings=matrix @ self.components.loadings),
        )

    def plus_normal(self, shift: Array, direction: Array, seed: int) -> Posterior:
        """The distribution of the parameters plus ``shift + z * direction``, for an independent normal z."""
        scores = np.random.default_rng([seed, 1]).permutation(self.normal_scores)
        components = self.components and IndependentComponents(
            np.column_stack([self.components.loadings, direction]),
            np.append(self.components.skewness, 0.0),
            np.append(self.components.kurtosis, 0.0),
        )
        return replace(
            self,
            mean=self.mean + shift,
            covariance=self.covariance + np.outer(direction, direction),
            draws=self.draws + shift + np.outer(scores, direction),
            components=components,
        )

    def marginal(self, kept: Array) -> Posterior:
        """The marginal distribution of some parameters."""
        cells = np.ix_(kept, kept)
        return replace(
            self,
            mean=self.mean[kept],
            covariance=self.covariance[cells],
            draws=self.draws[:, kept],
            components=self.components and replace(self.components, loadings=self.components.loadings[kept]),
            inverse_df=None if self.inverse_df is None else self.inverse_df[cells],
            between=None if self.between is None else self.between[cells],
            model_covariance=None if self.model_covariance is None else self.model_covariance[cells],
        )

    def mapped(self, matrix: Array) -> Posterior:
        """The distribution of ``matrix`` times the leading parameters."""
        matrix = np.pad(matrix, ((0, 0), (0, len(self.mean) - matrix.shape[1])))
        return replace(
            self,
            mean=matrix @ self.mean,
            covariance=matrix @ self.covariance @ matrix.T,
            draws=self.draws @ matrix.T,
            components=self.components
            and replace(self.components, loadings=matrix @ self.components.loadings),
            inverse_df=None if self.inverse_df is None else matrix @ self.inverse_df @ matrix.T,
            between=None if self.between is None else matrix @ self.between @ matrix.T,
            model_covariance=None
            if self.model_covariance is None
            else matrix @ self.model_covariance @ matrix.T,
        )

    @cached_property
    def normal_scores(self) -> Array:
        """A fixed standard normal value for each draw, so that a row is predicted alike in any batch."""
        count = len(self.draws)
        return np.random.default_rng(0).permutation(ndtri((np.arange(count) + 0.5) / count))

    @cached_property
    def thinned(self) -> Posterior:
        """Enough draws for a prediction's mean, though not its tails. For a point estimate, that alone."""
        return replace(self, draws=self.thin(self.draws, self.mean), block_sds=self.thin(self.block_sds))

    @cached_property
    def typical_block_sds(self) -> Array:
        """Their geometric mean, (1, blocks), which a long tail does not move."""
        return np.exp(np.log(self.block_sds).mean(0, keepdims=True))

    def thin(self, draws: Array, mean: Array | None = None) -> Array:
        """The draws that ``thinned`` keeps, moved to have exactly this ``mean``."""
        # Sobol points are even in any leading run, whereas chains must be thinned.
        step = 1 if self.chains == 1 else max(len(draws) // FEW_DRAWS, 1)
        kept = draws[::step][: 1 if self.is_frequentist else FEW_DRAWS]
        return kept if mean is None else kept - kept.mean(0) + mean

    def sd(self, rows: Array) -> Array:
        """The SD of each ``rows @ w``."""
        return np.sqrt(_quadratic_form(self.covariance, rows))

    def unstretch(self, rows: Array) -> Array:
        """The factor that takes each ``rows @ w`` back to the spread that the model gave it."""
        if self.model_covariance is None:
            return np.ones(len(rows))
        return np.sqrt(_quadratic_form(self.model_covariance, rows)) / self.sd(rows).clip(1e-300)

    def degrees(self, rows: Array) -> Array:
        """The degrees of freedom of each ``rows @ w``; after imputation, Barnard and Rubin's (1999)."""
        complete = self._complete_degrees(rows)
        if self.between is None:
            return complete
        missing = _quadratic_form(self.between, rows) / _quadratic_form(self.covariance, rows).clip(1e-300)
        observed = complete * (1 - 2 / (complete + 3)) * (1 - missing).clip(1e-9)
        return 1 / (missing**2 / (self.imputations - 1) + 1 / observed).clip(1e-12)

    def _complete_degrees(self, rows: Array) -> Array:
        most = self.df or np.inf
        if self.inverse_df is None:
            return np.full(len(rows), most)
        inverse = _quadratic_form(self.inverse_df, rows) / _quadratic_form(self.covariance, rows).clip(1e-300)
        return (1 / inverse.clip(1e-12, 1)).clip(max=most)

    def critical_values(self, rows: Array, probabilities: Sequence[float]) -> Array:
        """Quantiles of t or the normal for each ``rows @ w``: (rows, quantiles), or one row for all."""
        if self.df_varies:
            return stdtrit(self.degrees(rows)[:, None], probabilities)
        if self.df and self.df < np.inf:
            return stdtrit(self.df, [probabilities])
        return ndtri([probabilities])

    def summarise(
        self,
        rows: Array,
        probabilities: Sequence[float],
        offset: Array | float = 0.0,
        link: Transform | None = None,
        disagreement: Array | None = None,
    ) -> Array:
        """The mean, then the quantiles, of each ``link(offset + rows @ w)``: (rows, 1 + quantiles).

        ``link`` rises. ``disagreement`` is an SD for each row that widens the quantiles only.
        """
        centre = rows @ self.mean[: rows.shape[1]] + offset
        result = np.empty((len(rows), 1 + len(probabilities)))
        result[:, 0] = centre if link is None else link(centre)
        averaged = link is not None and not self.is_frequentist
        if not (averaged or probabilities):
            return result
        extra = np.zeros(len(rows)) if disagreement is None else disagreement
        rest = np.arange(len(rows))
        if self.components is not None:
            sd, skewness, kurtosis = self._cumulants(self.components, rows)
            scores = self.critical_values(rows, probabilities)
            if not self.is_frequentist:
                scores = _cornish_fisher(scores[0], skewness, kurtosis)
            result[:, 1:] = centre[:, None] + np.hypot(sd, extra)[:, None] * scores
            rest = np.flatnonzero((np.abs(skewness) > _MOST_SKEWNESS) | (np.abs(kurtosis) > _MOST_KURTOSIS))
            if link and averaged:
                result[:, 0] = _average(link, centre, sd * self.unstretch(rows), skewness, kurtosis)
        if len(rest):
            found = self._from_draws(
                rows[rest], centre[rest], extra[rest], probabilities, link if averaged else None
            )
            filled = slice(0 if averaged else 1, None)
            result[rest, filled] = found[:, filled]
        if link is not None:
            result[:, 1:] = link(result[:, 1:])
        return result

    @staticmethod
    def _cumulants(components: IndependentComponents, rows: Array) -> tuple[Array, Array, Array]:
        loadings = rows @ components.loadings[: rows.shape[1]]
        variance = np.einsum("ij,ij->i", loadings, loadings)
        sd = np.sqrt(variance)
        if not components.skewness.any():
            return sd, np.zeros(len(rows)), np.zeros(len(rows))
        loadings /= np.where(sd > 0, sd, 1)[:, None]
        squares = loadings * loadings
        loadings *= squares
        squares *= squares
        return sd, loadings @ components.skewness, squares @ components.kurtosis

    def _from_draws(
        self, rows: Array, centre: Array, extra: Array, probabilities: Sequence[float], link: Transform | None
    ) -> Array:
        first, kind = distinct(rows, centre, extra) or (slice(None), slice(None))
        rows, centre, extra = rows[first], centre[first], extra[first]
        result, width = np.empty((len(rows), 1 + len(probabilities))), rows.shape[1]
        few, every = (np.ascontiguousarray((p.draws - self.mean)[:, :width].T) for p in (self.thinned, self))
        if link:
            narrowed = rows * self.unstretch(rows)[:, None] if self.is_stretched else rows
            for part in chunks(len(rows), _ROWS_FOR_MEANS):
                result[part, 0] = link(narrowed[part] @ few + centre[part, None]).mean(1)
        if probabilities:
            for part in chunks(len(rows), _ROWS_FOR_QUANTILES):
                moves = rows[part] @ every
                if extra[part].any():
                    moves += extra[part, None] * self.normal_scores
                result[part, 1:] = centre[part, None] + quantiles(moves, probabilities)
        return result[kind]


def _quadratic_form(matrix: Array, rows: Array) -> Array:
    """Of each row, which covers the leading parameters."""
    width = rows.shape[1]
    return np.einsum("ij,ij->i", rows @ matrix[:width, :width], rows).clip(0)


def quantiles(draws: Array, probabilities: Sequence[float]) -> Array:
    """Along the last axis. ``np.quantile`` is several times slower than a sort, or than single partitions."""
    count = draws.shape[-1]
    position = (np.asarray(probabilities) * count - 0.5).clip(0, count - 1)
    left = position.astype(int)
    if len(left) == 2 and left[0] + 1 < left[1] < count - 1:
        ordered = np.partition(draws, left[0] + 1)
        ordered[..., left[0] + 2 :].partition(left[1] - left[0] - 2)
        below = np.stack([ordered[..., : left[0] + 1].max(-1), ordered[..., left[1]]], -1)
        above = np.stack([ordered[..., left[0] + 1], ordered[..., left[1] + 1 :].min(-1)], -1)
    else:
        ordered = np.sort(draws, axis=-1)
        below, above = ordered[..., left], ordered[..., np.minimum(left + 1, count - 1)]
    return below + (above - below) * (position - left)


def _average(link: Transform, centre: Array, sd: Array, skewness: Array, kurtosis: Array) -> Array:
    """The mean of ``link`` of each variable with these cumulants."""
    result = np.full(len(centre), np.nan)
    for least, most, count in _NODES_BY_SD:
        rows, (nodes, weights) = (sd >= least) & (sd < most), hermite(count)
        shape = _cornish_fisher(nodes, skewness[rows], kurtosis[rows])
        result[rows] = link(centre[rows, None] + sd[rows, None] * shape) @ weights
    return result


def _cornish_fisher(z: Array, skewness: Array, kurtosis: Array) -> Array:
    """Standardised quantiles at the normal scores ``z``: (rows, scores)."""
    shapes = np.stack([(z**2 - 1) / 6, (z**3 - 3 * z) / 24, (5 * z - 2 * z**3) / 36])
    return z + np.stack([skewness, kurtosis, skewness**2], axis=1) @ shapes
