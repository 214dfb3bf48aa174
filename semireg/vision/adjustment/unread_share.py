"""How much confounding the readers of an image are likely to have missed.

The nets and the ridge regression are unlike readers. They agree about a trait that both read in full, and
differ about one that they read in part. docs/adjusted-odds-ratios.md gives the equations, and the simulations
behind the constants.
"""

import numpy as np

from semireg.util.arrays import Array
from semireg.vision.training.ridge import residuals

# Readers of a trait that is read in full still differ by about this over the rows, as each estimates weights.
SAMPLING_DISAGREEMENT = 15.0
# With independent errors, one minus the readers' correlation would be the unread share itself. They learn
# from the same rows and share most of their errors, so it shows about a sixth of that share.
UNREAD_PER_DISAGREEMENT = 6.0
# More disagreement than this implies may only mean that one reader is the better.
MOST_UNREAD = 0.32
# The SD of the unread share over its mean. In simulations on dermoscopy, readers that disagreed alike left
# from almost none to 1.5 times the mean.
RELATIVE_SD = 0.65

# A trait has not been learnt if the two readers' scores disagree by this much, and the nets' own do too.
_READERS_DISAGREE, _NETS_DISAGREE = 0.2, 0.07
# Rows times the held-out R^2 must exceed these, about a 0.1% and a 5% test.
_SHOWS_COVARIATE, _SHOWS_OUTCOME = 10.0, 6.0


def disagreement(nets: Array, ridge: Array) -> Array:
    """For each output, one minus the correlation of the two readings, (rows, outputs); 1 if one is flat."""
    nets, ridge = nets - nets.mean(0), ridge - ridge.mean(0)
    norms = np.sqrt((nets**2).sum(0) * (ridge**2).sum(0))
    return (1 - (nets * ridge).sum(0) / np.where(norms > 0, norms, 1)).clip(0, 1)


def shown_covariates(predicted: Array) -> Array:
    """Which covariates the image predicts, given held-out predictions of them in their SDs."""
    return len(predicted) * predicted.var(0) > _SHOWS_COVARIATE


def unread_share(of_outcome: float, of_covariates: Array, rows: int) -> float:
    """The confounding that is expected to remain, as a multiple of what was removed.

    There is no bias if either the outcome's score or the covariate is read in full, so the smaller
    disagreement counts. ``of_covariates`` has those of the covariates that the image shows.
    """
    worst = of_covariates.max() if of_covariates.size else 1.0
    excess = min(of_outcome, worst) - SAMPLING_DISAGREEMENT / rows
    return float(np.clip(UNREAD_PER_DISAGREEMENT * excess, 0, MOST_UNREAD))


def shows_outcome(columns: Array, outcome: Array, covariates: Array) -> bool:
    """Whether the image's columns predict the ``outcome``'s working residuals, beyond the covariates."""
    before, after = (
        residuals(outcome, each).var() for each in (covariates, np.hstack([covariates, columns]))
    )
    return bool(len(outcome) * (before - after) > _SHOWS_OUTCOME * before)


def is_unsettled(of_outcome: float, scores: Array) -> bool:
    """Whether no reader has settled on a score for the outcome. ``scores`` is (nets, rows, scores)."""
    centred = scores - scores.mean(1, keepdims=True)
    among_nets = centred.var(0, ddof=1).mean()
    return bool(of_outcome > _READERS_DISAGREE and among_nets >= _NETS_DISAGREE * centred.var())
