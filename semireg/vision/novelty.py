"""How unlike the training images a picture is: its depth in a Gaussian mixture of their statistics."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp, softmax, stdtrit

from semireg.errors import SemiregError
from semireg.util.arrays import Array, chunks
from semireg.util.records import Record, has_shape, require
from semireg.vision.appearance import describe
from semireg.vision.reading.lists import Inputs, as_lists

FLAG_RATE = 0.04
_MOST_IMAGES = 4000
# A set mixes cameras and clinics, which one Gaussian would blur into a shape that holds anything.
_MOST_COMPONENTS, _ROWS_A_COMPONENT = 8, 400
# A smaller component would describe a few patients, and not an aggregate.
_FEWEST_MEMBERS = 50
_EM_STEPS = 8
_ROWS_AT_ONCE = 1024


class ImageProfile(Record, tag="image_profile"):
    """Aggregates of the training images' statistics. A score above 1 is a flag.

    A row with several images gets the score of its most unusual one.
    """

    size: int
    means: Array  # (components, statistics)
    whitening: Array  # (components, statistics, statistics)
    heights: Array  # (components,) log densities at the means, scaled to sum to one
    threshold: float

    @classmethod
    def learn(cls, inputs: Inputs, groups: Array | None, seed: int) -> ImageProfile:
        if len(inputs) < 2:
            raise SemiregError("At least two training images are needed; give more rows.")
        rng, lists = np.random.default_rng(seed), as_lists(inputs)
        rows = rng.permutation(len(lists))
        rows = np.sort(rows[lists.counts[rows].cumsum() <= _MOST_IMAGES])
        statistics, counts = describe(lists.images, lists.images_of(rows)), lists.counts[rows]
        components = int(np.clip(len(rows) // _ROWS_A_COMPONENT, 1, _MOST_COMPONENTS))

        def mixture(part: Array) -> ImageProfile:
            return cls(lists.images.shape[1], *_fit_mixture(part, components), threshold=1.0)

        # A training row lies closer to a mixture that has seen it, or its sibling, than a new row would.
        units = np.unique(rows if groups is None else groups[rows], return_inverse=True)[1]
        if units.max() == 0:
            units = np.arange(len(rows))
        folds = rng.permutation(units.max() + 1)[units] % (5 if components > 1 else 20)
        held_out = np.empty(len(statistics))
        for fold in np.unique(folds):
            out = folds.repeat(counts) == fold
            held_out[out] = mixture(statistics[~out])._distance(statistics[out])
        by_row = np.maximum.reduceat(held_out, counts.cumsum() - counts)
        return replace(mixture(statistics), threshold=_threshold(by_row, int(units.max()) + 1))

    def validate(self) -> None:
        components, size = self.means.shape
        shapes = has_shape(self.whitening, components, size, size) and has_shape(self.heights, components)
        require(shapes and components, "image statistics")

    def score(self, inputs: Inputs) -> Array:
        lists = as_lists(inputs)
        scores = np.empty(len(lists.images))
        for block in chunks(len(scores), _ROWS_AT_ONCE):
            scores[block] = self._distance(describe(lists.images, np.arange(block.start, block.stop)))
        return np.maximum.reduceat(scores, lists.starts) / self.threshold

    def _distance(self, statistics: Array) -> Array:
        """The Mahalanobis distance, if there is one component."""
        depths = _depths(statistics, self.means, self.whitening, self.heights)
        return np.sqrt(np.maximum(-2 * logsumexp(depths, axis=0), 0))


def _depths(x: Array, means: Array, whitening: Array, heights: Array) -> Array:
    """Each component's log density, (components, rows), up to a shared constant."""
    squares = [
        np.square((x - mean) @ matrix).sum(axis=1) for mean, matrix in zip(means, whitening, strict=True)
    ]
    return heights[:, None] - np.array(squares) / 2


def _fit_mixture(x: Array, components: int) -> tuple[Array, Array, Array]:
    """A few EM steps, starting from equal slices along the first principal axis."""
    centred = x - x.mean(axis=0)
    ranks = np.argsort(np.argsort(centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1]))
    shares = (ranks * components // len(x) == np.arange(components)[:, None]).astype(float)
    mixture = _components(x, shares)
    for _ in range(_EM_STEPS if components > 1 else 0):
        shares = softmax(_depths(x, *mixture), axis=0)
        counts = shares.sum(axis=1)
        mixture = _components(x, shares[counts >= min(_FEWEST_MEMBERS, counts.max())])
    return mixture


def _components(x: Array, shares: Array) -> tuple[Array, Array, Array]:
    width, variances = x.shape[1], x.var(axis=0)
    means, whitening, heights = [], [], []
    for share in shares:
        count = share.sum()
        mean = share @ x / count
        weighted = (x - mean) * np.sqrt(share / count)[:, None]
        # The ridge stands in for the directions that few rows leave unseen. Its floor keeps a
        # statistic that never varied, such as hue in grey images, from flagging mere rounding.
        ridge = 1e-4 + variances * min(0.03 * (width / count) ** 2, 1)
        root = np.linalg.cholesky(weighted.T @ weighted + np.diag(ridge))
        means.append(mean)
        whitening.append(np.linalg.inv(root).T)
        heights.append(np.log(count) - np.log(root.diagonal()).sum())
    return np.array(means), np.array(whitening), np.array(heights) - logsumexp(heights)


def _threshold(distances: Array, units: int) -> float:
    """The distance that a new ordinary row exceeds with probability ``FLAG_RATE``."""
    limit = np.quantile(distances, 1 - FLAG_RATE, method="weibull")
    if (units + 1) * FLAG_RATE < 1:
        # Too few patients to reach that far into the tail: use a log-normal prediction limit too.
        logs = np.log(np.maximum(distances, 1))
        reach = stdtrit(units - 1, 1 - FLAG_RATE) * np.sqrt(1 + 1 / units)
        limit = max(limit, np.exp(logs.mean() + reach * logs.std(ddof=1)))
    return max(float(limit), 1.0)
