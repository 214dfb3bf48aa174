"""What a fit knows about how it was made."""

from dataclasses import dataclass

import pandas as pd

from semireg.inference.posterior import Posterior
from semireg.inference.regression import Block
from semireg.model.model import Design, Model
from semireg.terms.intercepts import GroupEffects
from semireg.util.arrays import Array
from semireg.util.records import Record


class Details(Record, tag="details"):
    """``gamma`` has an entry for each of the regression's ``blocks``."""

    method: str
    title: str
    priors: str
    nobs: int
    total: int
    dropped: dict[str, int]
    imputed: dict[str, int]
    clustered_by: str | None
    clusters: int
    converged: bool
    diagnostics: dict[str, float]
    warnings: tuple[str, ...]
    blocks: tuple[Block, ...]
    gamma: Array
    sampler: dict[str, Array]


@dataclass(frozen=True)
class TrainingRows:
    """The rows used. They stay in memory for ``fittedvalues``, and are never saved."""

    index: pd.Index
    y: Array
    design: Design
    group_codes: Array | None


class FitState(Record, tag="fit"):
    """All that is saved of a fit."""

    model: Model
    posterior: Posterior
    details: Details
    group_effects: GroupEffects | None
