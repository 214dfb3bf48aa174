"""What a fit consists of: the model, its posterior, and how they were made."""

from collections.abc import Iterator

from semireg.inference.posterior import Posterior
from semireg.inference.regression import MAX_COLUMNS, Block
from semireg.model.model import Model
from semireg.terms.base import Term
from semireg.terms.group_effects import GroupEffects
from semireg.util.arrays import Array
from semireg.util.notices import Notice
from semireg.util.records import Record, has_shape, require


class Details(Record, tag="details"):
    """``gamma`` has an entry for each of the regression's ``blocks``.

    ``samples_scales`` is the method's, and ``ard`` says whether it gave each input a precision of its own.
    ``disclosures`` say what the model reveals of single patients.
    """

    method: str
    title: str
    samples_scales: bool
    ard: bool
    priors: str
    nobs: int
    total: int
    dropped: dict[str, int]
    imputed: dict[str, int]
    clustered_by: str | None
    clusters: int
    converged: bool
    diagnostics: dict[str, float]
    notices: tuple[Notice, ...]
    blocks: tuple[Block, ...]
    gamma: Array
    sampler: dict[str, Array]
    disclosures: tuple[str, ...] = ()
    observations: int | None = None  # if the rows stand for more
    events: tuple[int, ...] = ()  # for each part
    memorised: bool = False  # whether a network's readings are of rows that it trained on

    def validate(self) -> None:
        require(self.nobs > 1, "rows")
        require(has_shape(self.gamma, len(self.blocks)), "blocks")
        require(sum(block.size for block in self.blocks) <= 2 * MAX_COLUMNS, "blocks")


class Recalibration(Record, tag="recalibration"):
    """What ``Fit.recalibrate`` did, on so many ``rows``, or on none for a prevalence.

    ``intercepts`` has an entry for each part, and ``slopes`` is empty if they were kept. ``shares`` are those
    of the classes that the model is now calibrated for.
    """

    rows: int
    intercepts: Array
    slopes: Array
    shares: Array

    def validate(self) -> None:
        require(
            all(has_shape(a, len(a)) for a in (self.intercepts, self.slopes, self.shares)), "recalibrations"
        )

    @property
    def note(self) -> str:
        intercepts, slopes, shares = (
            ", ".join(f"{value:.3g}" for value in values)
            for values in (
                self.intercepts,
                self.slopes,
                self.shares[1:] if len(self.shares) == 2 else self.shares,
            )
        )
        basis = f"on {self.rows:,} rows" if self.rows else f"to a prevalence of {shares}"
        scaled = f"multiplied by {slopes}, then " if slopes else ""
        return (
            f"Recalibrated {basis}: the link scale was {scaled}moved by {intercepts}. The counts of rows and "
            "events, and the diagnostics, are those of the original fit."
        )


class FitState(Record, tag="fit"):
    """All that is saved of a fit."""

    model: Model
    posterior: Posterior
    details: Details
    group_effects: GroupEffects | None
    recalibrations: tuple[Recalibration, ...] = ()
    cut_off: float | None = None

    def validate(self) -> None:
        require(
            self.cut_off is None or (self.model.family.predicts_risk and 0 < self.cut_off <= 1), "cut-offs"
        )
        model, posterior, blocks = self.model, self.posterior, self.details.blocks
        require(len(posterior.mean) == model.layout.size, "weights")
        require(posterior.block_sds.shape[1] == len(blocks), "prior scales")
        sizes = [block.size for term in model.terms for block in term.blocks]
        require([block.size for block in blocks] == sizes, "blocks")
        if effects := self.group_effects:
            require(
                [len(labels) for labels in effects.labels] == [g.count for g in model.groupings], "groups"
            )
            require(effects.dimensions == tuple(own.dimension for own in model.layout.covariances), "groups")
            require(effects.slope.shape[1] == model.layout.size, "groups")

    def terms_with_gamma(self) -> Iterator[tuple[Term, Array]]:
        """Each term, with the effective number of parameters in each of its blocks."""
        for term, blocks in zip(self.model.terms, self.model.block_spans, strict=True):
            yield term, self.details.gamma[blocks]
