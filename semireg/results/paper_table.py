"""``Fit.table``: the table of effects that a paper prints."""

import numpy as np
import pandas as pd

from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results import digits
from semireg.results.by_part import PART
from semireg.results.comparisons import Per
from semireg.results.document import Section, Summary
from semireg.results.effect_rows import COUNTS, CURVE, Labels, effect_name, effect_rows
from semireg.results.summary import warnings_of


class PaperTable:
    """Effects by variable and level. It prints as text, and shows as HTML in a notebook."""

    def __init__(self, frame: pd.DataFrame, document: Summary) -> None:
        self._frame, self._document = frame, document

    def to_frame(self) -> pd.DataFrame:
        """The numbers, unrounded. ``term`` is as in the formula, and its first row has its ``p_value``."""
        return self._frame.drop(columns="remark")

    def as_text(self) -> str:
        """Aligned plain text."""
        return self._document.as_text()

    def as_html(self) -> str:
        """A table that pastes into a word processor."""
        return self._document.as_html()

    def as_latex(self) -> str:
        """Needs the booktabs package."""
        return self._document.as_latex()

    def as_markdown(self) -> str:
        """A pipe table."""
        return self._document.as_markdown()

    __str__ = __repr__ = as_text
    _repr_html_ = as_html


def paper_table(
    state: FitState, training: TrainingRows | None, per: Per, alpha: float, labels: Labels
) -> PaperTable:
    frame = effect_rows(state, training, per, alpha, labels)
    cells = {"Part": frame[PART].astype(str).mask(frame[PART].duplicated(), "")} if PART in frame else {}
    cells |= {"Variable": frame["variable"].where(starts_term(frame), ""), "Level or unit": frame["level"]}
    label_columns = len(cells)
    cells |= {name.capitalize(): frame[name].map(digits.count) for name in COUNTS if name in frame}
    cells |= {heading(state, alpha): estimates(state, frame), "p": frame["p_value"].map(digits.p_value)}
    rows = [list(row) for row in zip(*cells.values(), strict=True)]
    section = Section(list(cells), rows, labels=label_columns)
    notes = _notes(state, training, frame)
    return PaperTable(frame, Summary(f"Modelled: {state.model.modelled}", [section], notes))


def starts_term(frame: pd.DataFrame) -> pd.Series:
    """Marks the first of each term's ``effect_rows``."""
    return ~frame.duplicated([name for name in (PART, "term") if name in frame])


def heading(state: FitState, alpha: float) -> str:
    return f"{effect_name(state).replace('_', ' ').capitalize()} ({100 * (1 - alpha):g}% interval)"


def estimates(state: FitState, frame: pd.DataFrame) -> list[str]:
    """For each of ``effect_rows``: its estimate and interval, or else its remark."""
    numbers, is_ratio = (
        frame[[effect_name(state), "lower", "upper"]].to_numpy(),
        bool(state.model.family.ratio),
    )
    return [
        remark if np.isnan(lower) else digits.with_interval(estimate, lower, upper, is_ratio)
        for (estimate, lower, upper), remark in zip(numbers, frame["remark"], strict=True)
    ]


def _notes(state: FitState, training: TrainingRows | None, frame: pd.DataFrame) -> list[str]:
    model, details, imputations = state.model, state.details, state.posterior.imputations
    notes = ["Each effect is adjusted for all the other terms. p is the joint test of a term."]
    if PART in frame and not model.family.own_formulas:
        notes.append("p is for one part. anova() tests a term in all parts together.")
    if frame["remark"].eq(CURVE).any():
        notes.append("A curve has no single effect. curve() gives it, and contrast() compares two values.")
    for part in model.family.own_formulas:
        scale = model.family.part_link(model.family.parts.index(part)).scale
        notes.append(f"For {part}, the differences are in the {scale}.")
    if model.groupings and model.family.ratio:
        notes.append(f"Ratios are within {model.groupings[0].name}.")
    if details.clusters:
        notes.append(f"Intervals allow for clustering by {details.clustered_by}.")
    if model.allowance and model.allowance.unread:
        notes.append("Effects allow for confounding that was left unread in the image.")
    if imputations > 1:
        notes.append(f"{imputations} imputations were pooled.")
    if training is None:
        notes.append("There are no counts, since this model holds no training rows.")
    elif training.table.gaps:
        notes.append("Counts are of the values that were observed.")
    if training and training.table.sampled:
        notes.append("Counts are not weighted.")
    return [*notes, *(one.note for one in state.recalibrations), *warnings_of(state)]
