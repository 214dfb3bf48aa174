"""Stratified splits that keep groups whole, and leave every level among the training rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from semireg.data.table import Levels, Table
from semireg.errors import SemiregError, listing
from semireg.formula.expression import Expression
from semireg.formula.parser import Formula
from semireg.inference.multilevel.grouping import nested
from semireg.util.arrays import Array
from semireg.util.notices import warn
from semireg.workflows.cohort import Cohort

MOST_SPLITS = 100_000
TRIES = 20  # draws of a split, of which the best is kept
MOST_UNSCORED = 0.1  # as a share of the rows to be held out
_UNSCORED, _TRAINING = -1, -2  # in a split: a test row that had to be trained on, and a holdout's other rows


class Splitter:
    """A split is each row's test set, numbered from 0, or negative for a row that is only trained on."""

    def __init__(self, cohort: Cohort, formula: Formula, table: Table, strata: list[Array]) -> None:
        self.grouped, self.rng = cohort.groups is not None, np.random.default_rng(cohort.seed)
        self.unit = "groups" if self.grouped else "rows"
        self.units = np.arange(table.size) if cohort.groups is None else cohort.groups
        self.count, self.needs = int(self.units.max()) + 1, required_rows(cohort, formula, table)
        outcome = cohort.family.strata(cohort.response)
        self.strata = np.unique(np.column_stack([outcome, *strata]), axis=0, return_inverse=True)[1].ravel()
        # A group goes by the rarest stratum that it holds, and by how many such rows it has.
        rarity = np.bincount(self.strata)[self.strata] * (self.strata.max() + 1) + self.strata
        rarest = np.full(self.count, rarity.max())
        np.minimum.at(rarest, self.units, rarity)
        self.kind = rarest % (self.strata.max() + 1)
        self.weight = np.bincount(self.units, rarity == rarest[self.units])
        self.size = np.bincount(self.units)

    def folds(self, folds: int) -> Array:
        if folds > self.count:
            why = " Each group, of groups= or else of (1 | group), stays in one fold." if self.grouped else ""
            raise SemiregError(
                f"folds={folds} is more than the {self.count} {self.unit} to split. Lower it.{why}"
            )
        split, reasons = self._best(lambda: self._assign(np.arange(self.count) % folds, folds), self.grouped)
        self._report([split], reasons, len(split))
        return split

    def given(self, split: Array, column: str) -> Array:
        """A fold for each of the codes in ``split``, which are those of the caller's ``column``."""
        if not nested(self.units, split):
            raise SemiregError(
                f"some groups, or identical images, have rows in more than one level of folds={column!r}, so "
                "they would be both trained on and tested. Keep each in one level."
            )
        split = split.copy()
        self._report([split], self._keep_in_training(split), len(split))
        return split

    def holdouts(self, share: float, repeats: int) -> list[Array]:
        """The places of each repeat's test rows."""
        if not 1 <= share * self.count <= self.count - 2:
            raise SemiregError(
                f"test_size={share:.3g} of {self.count} {self.unit} leaves too few on one side. Change it."
            )

        def draw() -> Array:
            taken = np.diff(np.floor(np.arange(self.count + 1) * share + self.rng.uniform(0.01, 0.99)))
            return self._assign(np.where(taken > 0, 0, _TRAINING), int(np.ceil(2 / min(share, 1 - share))))

        found = [self._best(draw, False) for _ in range(repeats)]
        splits = [split for split, _ in found]
        reasons = [reason for _, reasons in found for reason in reasons]
        self._report(splits, reasons, sum(int((split != _TRAINING).sum()) for split in splits))
        return [np.flatnonzero(split == 0) for split in splits]

    def _assign(self, labels: Array, block: int) -> Array:
        """Line the units up so that neighbours are alike, and shuffle the evenly spread labels locally."""
        order = np.lexsort((self.rng.random(self.count), self.size, -self.weight, self.kind))
        kind = self.kind[order]
        blocks = (np.arange(self.count) - np.searchsorted(kind, kind)) // block
        assigned = np.empty(self.count, np.int32)
        assigned[order] = labels[np.lexsort((self.rng.random(self.count), blocks, kind))]
        return assigned[self.units]

    def _best(self, draw: Callable[[], Array], balance: bool) -> tuple[Array, list[str]]:
        """The draw that leaves fewest rows unscored and, if ``balance``, has the most alike folds."""
        best = None
        for _ in range(TRIES):
            split = draw()
            unevenness = self._unevenness(split) if balance else 0.0
            reasons = self._keep_in_training(split)
            if best is None or ((split == _UNSCORED).sum(), unevenness) < best[0]:
                best = ((split == _UNSCORED).sum(), unevenness), split, reasons
            if not (reasons or balance):
                break
        assert best is not None
        return best[1:]

    def _unevenness(self, split: Array) -> float:
        table = np.zeros((split.max() + 1, self.strata.max() + 1))
        np.add.at(table, (split, self.strata), 1)
        return float((table.var(0) / table.mean(0)).sum())

    def _keep_in_training(self, split: Array) -> list[str]:
        """A level wholly in one test set could not be predicted, so its units are only trained on."""
        reasons = []
        for need in self.needs:
            low, high = np.full(len(need.names) + 1, len(split)), np.full(len(need.names) + 1, _TRAINING)
            np.minimum.at(low, need.codes, split)
            np.maximum.at(high, need.codes, split)
            for code in np.flatnonzero(((low == high) & (low >= 0))[:-1]):
                if need.is_outcome:
                    raise SemiregError(
                        f"{need.names[code]} is in too few rows or groups to be both trained on and tested. "
                        "Merge classes, or collect more rows."
                    )
                split[np.isin(self.units, self.units[need.codes == code])] = _UNSCORED
                reasons.append(need.names[code])
        return reasons

    def _report(self, splits: list[Array], reasons: list[str], tested: int) -> None:
        if not reasons:
            return
        lost = sum(int((split == _UNSCORED).sum()) for split in splits)
        cause = f"no training row would have had {listing(dict.fromkeys(reasons))}"
        if lost > MOST_UNSCORED * tested or not all((split >= 0).any() for split in splits):
            raise SemiregError(
                f"{lost:,} of {tested:,} held-out rows cannot be predicted: {cause}. Merge rare levels, "
                "or drop the predictor. One that names the group cannot be tested on new groups."
            )
        warn(
            "unscored_rows",
            f"{lost:,} of {tested:,} rows to be held out were trained on instead, and are not scored: "
            f"{cause}. Merge rare levels to score them.",
        )


@dataclass(frozen=True)
class _Required:
    """Kinds of row that every fit must see. ``codes`` index ``names``; -1 is no such kind."""

    codes: Array
    names: list[str]
    is_outcome: bool = False


def required_rows(cohort: Cohort, formula: Formula, table: Table) -> list[_Required]:
    def levels(expression: Expression) -> tuple[Array, list[str]]:
        values = expression.freeze(table).evaluate(table)
        if isinstance(values, Levels):
            return values.codes, [f"{expression.label} = {name!r}" for name in values.names]
        usual = np.median(values, axis=0)
        differs = np.any((values != usual).reshape(table.size, -1), axis=1)
        return np.where(differs, 0, -1), [f"{expression.label} other than {usual.flat[0]:g}"]

    needs = []
    if classes := cohort.family.class_names:
        names = [f"the outcome {formula.outcome.label} = {name!r}" for name in classes]
        needs.append(_Required(cohort.response.value.astype(int), names, is_outcome=True))
    terms = [[factor.expression for factor in term] for term in formula.merged.linear if term]
    terms += [
        [e] for call in formula.merged.calls if call.signature.takes_predictors for e in call.expressions
    ]
    whole = {term[0].column for term in terms if len(term) == 1}
    terms += [
        [Expression(name, f"Q({name!r})")]
        for name in formula.roles()
        if name not in whole and isinstance(table.columns[name], Levels)
    ]
    for term in terms:
        codes, labels = zip(*map(levels, term), strict=True)
        if len(term) == 1:
            needs.append(_Required(codes[0], labels[0]))
            continue
        cells, joint = np.unique(np.column_stack(codes), axis=0, return_inverse=True)
        named = [" with ".join(n[code] for n, code in zip(labels, cell, strict=True)) for cell in cells]
        needs.append(_Required(np.where((cells[joint.ravel()] < 0).any(1), -1, joint.ravel()), named))
    return needs
