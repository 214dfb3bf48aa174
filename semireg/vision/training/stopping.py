"""Early stopping, and the held-out rows' outputs at an epoch that their own outcomes did not choose."""

import numpy as np

from semireg.util.arrays import Array
from semireg.vision.training.recipe import Recipe


class Stopping:
    """Follows a net's losses on its held-out rows, whose groups are ``groups``.

    Each group takes its ``outputs`` from the epoch that is best for the other groups. Letting it vote on its
    own epoch would leak its outcome, and in a small study noise would seem to fit.
    """

    def __init__(self, recipe: Recipe, groups: Array) -> None:
        self.recipe, self.codes = recipe, np.unique(groups, return_inverse=True)[1]
        self.losses: list[float] = []
        self.best = 0
        self.outputs: Array | None = None
        self.lowest = np.full(self.codes.max() + 1, np.inf)  # for each group, of the other groups' loss

    def is_best(self, outputs: Array, losses: Array) -> bool:
        """Take an epoch's outputs and its losses, (shrinks, rows). Says whether to keep its weights."""
        self.losses.append(losses.mean(1).min())
        if not np.isfinite(self.losses[-1]):
            return False
        finite = [each for each in losses if each.max() < np.inf]
        others = np.min([each.sum() - np.bincount(self.codes, each) for each in finite], 0)
        better = (others <= self.lowest)[self.codes, None]
        self.outputs = np.where(better, outputs, outputs if self.outputs is None else self.outputs)
        self.lowest = np.minimum(self.lowest, others)
        if self.recipe.keep_last or self.losses[-1] <= self.losses[self.best]:
            self.best = len(self.losses) - 1
        return self.best == len(self.losses) - 1

    @property
    def is_due(self) -> bool:
        if not (epochs := len(self.losses)):
            return False
        exhausted = epochs - 1 - self.best >= self.recipe.patience
        return epochs == self.recipe.epochs or exhausted or not np.isfinite(self.losses[-1])
