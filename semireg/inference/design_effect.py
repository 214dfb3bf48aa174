"""Penalties that allow for a patient's rows being alike.

Taken as independent, eight rows of one patient look like eight confirmations of whatever is peculiar to that
patient, and the evidence lets a smooth or a network memorise it. Under a working random intercept, the noise
in a block's weights is larger by its design effect (Kish 1965; Moulton 1990), and the block's SD is tuned to
that noise. The intercept's share of the variance is estimated by moments, as in GEE, which also works where
the outcome never varies within a patient and a likelihood would have no maximum.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from semireg.inference.laplace import Guess, Laplace, approximate
from semireg.inference.regression import Block, Regression
from semireg.util.arrays import Array

_NEGLIGIBLE = 1.2  # a smaller design effect is taken as 1
SETTLED = 0.85  # tuning is done again while a design effect falls below this share of itself
_MOST_ROUNDS = 4
_NOTHING = 1e-5  # a share of a block's scale that switches it off


@dataclass(frozen=True)
class WorkingIntercept:
    """``correlation`` is that of two rows in one cluster, and ``dispersion`` their variance over the model's.

    ``root`` is the square root of each row's information.
    """

    clusters: Array
    root: Array
    correlation: float
    dispersion: float

    @classmethod
    def estimate(
        cls, laplace: Laplace, clusters: Array, added_edf: float = 0.0, predictor: int = 0
    ) -> WorkingIntercept:
        """From the fit's residuals. ``added_edf`` is that of a fitted term in its offset."""
        regression, aux = (
            laplace.regression.one_predictor(predictor, laplace.mode),
            laplace.mode[laplace.layout.aux, None],
        )
        family, response = regression.family, regression.response
        eta = np.atleast_2d(laplace.regression.link(laplace.mode))[predictor, :, None]
        scores = family.log_likelihood(response.column(), eta, aux).by_eta[:, 0] * response.weights
        root = np.sqrt(family.curvature(response.column(), eta, aux)[:, 0] * response.weights)

        def over_pairs(values: Array) -> float:
            return float((np.bincount(clusters, values) ** 2).sum() - values @ values)

        dispersion, count = (scores @ scores) / (root @ root), clusters.max() + 1
        # Fitting has taken out part of the differences between clusters.
        left = max(1 - (laplace.gamma.sum() + added_edf) / count, 0.5)
        pairs = over_pairs(root) * dispersion * left
        correlation = over_pairs(scores) / pairs if pairs > 1e-9 * (scores @ scores) else 0.0
        has_fixed_variance = family.overdispersed_alternative is not None
        return cls(clusters, root, np.clip(correlation, 0, 1), dispersion if has_fixed_variance else 1.0)

    def design_effect(self, columns: Array) -> float:
        """The variance of these columns' scores, over what independent rows would give."""
        rows, weights = len(self.clusters), self.root**2
        values = (columns - weights @ columns / weights.sum()) * self.root[:, None]
        sums = csr_array((np.ones(rows), (self.clusters, np.arange(rows)))) @ values
        if (total := np.vdot(values, values)) < 1e-12 * weights.sum():
            return 1.0
        effect = float(self.dispersion * (1 + self.correlation * (np.vdot(sums, sums) / total - 1)))
        return effect if effect > _NEGLIGIBLE else 1.0


def tuned(
    regression: Regression, clusters: Array | None, bayesian: bool = False, guess: Guess | None = None
) -> Laplace:
    """As ``approximate``, with the learnt SDs of smooths and networks tuned under the working intercept.

    A sampler would learn those SDs afresh from rows that it takes as independent, so for it they are fixed.
    """
    blocks, spans, linear = regression.blocks, regression.spans, regression.layout.n_linear
    own = [i for i, block in enumerate(blocks) if block.learnt and spans[i].start >= linear]
    if clusters is None or regression.group is not None or not own:
        return approximate(regression, bayesian, guess)

    def fit_with(changed: dict[int, Block]) -> Laplace:
        new = tuple(changed.get(i, block) for i, block in enumerate(blocks))
        return approximate(replace(regression, blocks=new), bayesian)

    # Start without those blocks: the residuals of a fit that has memorised its patients look independent.
    laplace = fit_with({i: replace(blocks[i], scale=_NOTHING * blocks[i].scale, learnt=False) for i in own})
    effects = dict.fromkeys(own, np.inf)
    for _ in range(_MOST_ROUNDS):
        working = {
            k: WorkingIntercept.estimate(laplace, clusters, predictor=k)
            for k in {blocks[i].predictor for i in own}
        }
        found = {i: working[blocks[i].predictor].design_effect(regression.design[:, spans[i]]) for i in own}
        if all(found[i] >= SETTLED * effects[i] for i in own):
            break
        effects = found
        laplace = fit_with({i: replace(blocks[i], design_effect=effects[i]) for i in own})
    fixed = {
        i: replace(blocks[i], design_effect=effects[i], scale=float(laplace.sds[i]), learnt=False)
        for i in own
        if bayesian and effects[i] > 1
    }
    return fit_with(fixed) if fixed else laplace
