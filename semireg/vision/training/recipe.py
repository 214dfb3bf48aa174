"""The settings with which one network trains."""

from dataclasses import dataclass
from typing import Literal

SMALLEST_BATCH = 4  # it never splits into a single row, which batch norm refuses

# None leaves the weight matrices to Adam, "fixed" gives all one rate, and "relative" goes by each one's size.
type MuonRates = Literal["fixed", "relative"] | None


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch: int
    rate: float  # Adam's
    muon: MuonRates
    mixed_precision: bool
    augment: str
    shift: float  # the longest, as a share of the image's side
    target_weight: float  # of the predicted covariates' squared error, beside the log-likelihood
    judge_targets: bool  # whether that error counts in choosing the best epoch
    shrinks: tuple[float, ...]  # an epoch is judged with its outputs multiplied by the best of these
    patience: int  # epochs without improvement, after which training stops
    keep_last: bool  # keep the last epoch, and not the best
