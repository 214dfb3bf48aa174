"""``validate``: the optimism of a model's scores on its own rows, by the bootstrap (Harrell et al. 1996)."""

from dataclasses import dataclass
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd

from semireg import api
from semireg.data.rows import FEW_GROUPS
from semireg.data.schema import read_new
from semireg.data.source import Data, Source
from semireg.data.table import Table
from semireg.errors import SemiregError, check_count, check_flag
from semireg.evaluation import cut_offs, scoring
from semireg.evaluation.held_out import HeldOut, score_design, score_rows
from semireg.evaluation.reading import at_horizon, needs_held_out
from semireg.formula.parser import Formula
from semireg.inference.multilevel.grouping import nested
from semireg.results.report import Report
from semireg.terms.group_effects import group_levels
from semireg.util.arrays import Array
from semireg.util.notices import warn
from semireg.vision.networks.sharing import sharing
from semireg.workflows.cohort import Cohort, prepared, read_cohort
from semireg.workflows.jobs import Workers
from semireg.workflows.splits import MOST_SPLITS, required_rows

_RANK_SCORES = ("auc", "concordance")
_MOST_RESCALED = np.sqrt(2)  # under pure noise, a resample's AUC is this many times as far above 1/2


def validate(
    formula: str,
    data: Data,
    repeats: int = 200,
    groups: str | None = None,
    n_jobs: int | None = None,
    *,
    threshold: float | None = None,
    horizon: float | None = None,
    rescale: bool = True,
    progress: bool = True,
    **options: Unpack[api.FitOptions],
) -> Report:
    """Correct a model's scores on its own rows for their optimism, by Harrell's bootstrap.

    The model is refitted to each resample. Its ``optimism`` is the mean of how much better it scores there
    than on the original rows, and ``corrected`` is ``apparent`` minus that. The rows are ``Fit.evaluate``'s.

    Args:
        formula: As for ``fit``.
        data: As for ``fit``.
        repeats: How many resamples.
        groups: A column that names the patient; by default, that of the formula's ``(1 | group)``. Whole
            patients are resampled.
        n_jobs: Workers, as in joblib. An active joblib backend is used.
        threshold: A fixed cut-off, for sensitivity, specificity and predictive values.
        horizon: For survival, as in ``Fit.evaluate``.
        rescale: The plain bootstrap understates the optimism of a weak model's AUC or concordance, so by
            default that is scaled up. False gives the plain figure, which is also in
            ``attrs["plain_optimism"]``.
        progress: Show a progress bar.
        **options: For ``fit``. ``seed`` also decides the resamples.
    """
    check_count("repeats", repeats, 1, MOST_SPLITS)
    check_flag("rescale", rescale)
    workers, source = Workers(n_jobs, progress), Source(data)
    parsed = api.parse(formula, source, groups, options)
    cohort, problem = read_cohort(parsed, source, groups, options)
    if threshold is not None:
        cut_offs.check(cohort.family, "threshold", threshold)
    cohort = prepared(cohort, problem, progress)
    bootstrap = _Bootstrap.of(cohort, parsed, problem.sample.table, threshold, horizon)

    (apparent,) = workers.run("Fitting", [bootstrap.apparent])
    jobs = [partial(bootstrap.resample, number) for number in range(repeats)]
    found = _successes(workers.run("Resamples", jobs))
    workers.report()
    on_resample, on_original = (pd.DataFrame(scores) for scores in zip(*found, strict=True))
    plain = (on_resample - on_original).mean()
    optimism = plain.copy()
    unit = "rows" if cohort.groups is None else f"{bootstrap.count:,} groups"
    notes = [f"Harrell's bootstrap, with {len(found):,} resamples of the {unit}."]
    if rescale and (ranked := [name for name in apparent.index if name.startswith(_RANK_SCORES)]):
        optimism[ranked] *= _rescaling(apparent[ranked].to_numpy(), on_resample[ranked].mean().to_numpy())
        notes.append("The optimism of an AUC or concordance is rescaled; rescale=False gives the plain one.")
    table = pd.DataFrame({"apparent": apparent, "optimism": optimism, "corrected": apparent - optimism})
    table.attrs["plain_optimism"] = plain.to_dict()
    return Report.of(table, cohort.family.describe(parsed.outcome.label), notes=notes)


def _rescaling(apparent: Array, on_resamples: Array) -> Array:
    """A rank score's optimism is inversely proportional to its distance from 1/2 (Stein's lemma, for a linear
    score). The resamples' scores lie further out than the apparent one, so their optimism is too small.
    """
    return ((on_resamples - 0.5) / np.maximum(apparent - 0.5, np.finfo(float).eps)).clip(1, _MOST_RESCALED)


type _Scores = tuple[dict[str, float], dict[str, float]]  # on a resample, and on the original rows


def _successes(results: list[_Scores | SemiregError]) -> list[_Scores]:
    errors = [result for result in results if isinstance(result, SemiregError)]
    if errors:
        text = f"{len(errors)} of {len(results)} resamples could not be fitted or scored"
        if 2 * len(errors) > len(results):
            raise SemiregError(f"{text}. In the first, {errors[0]}")
        warn("failed_resamples", f"{text}, so the optimism may be too small. In the first, {errors[0]}")
    return [result for result in results if not isinstance(result, SemiregError)]


@dataclass(frozen=True)
class _Bootstrap:
    """``units`` code the rows that are drawn together. ``renamed`` codes each grouping within them.

    ``kinds`` are the codes of levels and classes that every fit must see.
    """

    cohort: Cohort
    formula: Formula
    units: Array
    renamed: dict[str, Array]
    kinds: list[Array]
    threshold: float | None
    horizon: float | None

    @classmethod
    def of(
        cls, cohort: Cohort, formula: Formula, table: Table, threshold: float | None, horizon: float | None
    ) -> _Bootstrap:
        units = np.arange(table.size) if cohort.groups is None else cohort.groups
        names = {*formula.grouping(), cohort.options["groups"]} - {None, *formula.roles()}
        codes = {name: group_levels(table, (name,)).codes for name in names}
        renamed = {name: own for name, own in codes.items() if nested(own, units)}
        if cohort.groups is not None and units.max() + 1 < FEW_GROUPS:
            warn("few_groups", f"the optimism from resampling only {units.max() + 1} groups is rough.")
        kinds = [need.codes for need in required_rows(cohort, formula, table)]
        return cls(cohort, formula, units, renamed, kinds, threshold, horizon)

    @property
    def count(self) -> int:
        return int(self.units.max()) + 1

    def apparent(self) -> pd.Series:
        return pd.Series(scoring.estimates(self._predictions(self.cohort.frame, np.arange(len(self.units)))))

    def resample(self, number: int) -> _Scores | SemiregError:
        times = self._times_drawn(np.random.default_rng([self.cohort.seed, number]))[self.units]
        rows = np.arange(len(times)).repeat(times)
        # A patient who is drawn twice counts as two patients.
        copy = np.arange(len(rows)) - np.searchsorted(rows, rows)
        labels = {name: codes[rows] + copy * (codes.max() + 1) for name, codes in self.renamed.items()}
        try:
            original = self._predictions(self.cohort.frame.iloc[rows].assign(**labels), rows)
            return scoring.estimates(original[rows]), scoring.estimates(original)
        except SemiregError as error:
            return error

    def _times_drawn(self, rng: np.random.Generator) -> Array:
        """For each unit. A fit cannot predict a level that it lacks, so one unit with it is added."""
        times = np.bincount(rng.integers(self.count, size=self.count), minlength=self.count)
        for codes in self.kinds:
            for code in np.setdiff1d(codes[codes >= 0], codes[times[self.units] > 0]):
                times[self.units[rng.choice(np.flatnonzero(codes == code))]] = 1
        return times

    def _predictions(self, frame: pd.DataFrame, rows: Array) -> HeldOut:
        """Of every original row, by the fit to ``frame``, which holds these ``rows``.

        A network remembers the images that it trained on, so those keep their held-out readings.
        """
        cohort = self.cohort
        with sharing(cohort.features):
            fit = api.fit(self.formula, frame, **cohort.options)
            state, training = at_horizon(fit._state, self.horizon), needs_held_out(fit._training)
            response = cohort.response_for(state, slice(None))
            seen, first = np.unique(rows, return_index=True)
            parts = [score_design(state, training.design[first], response[seen])]
            if len(unseen := np.setdiff1d(np.arange(len(response)), seen)):
                table = read_new(state.model.variables, cohort.frame.iloc[unseen])
                parts.append(score_rows(state, table, response[unseen]))
        return HeldOut.concatenate(parts)[np.argsort(np.append(seen, unseen))].cut(self.threshold)
