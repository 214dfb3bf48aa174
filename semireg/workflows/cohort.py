"""The rows of a workflow: read and checked once, so that every fit on a part of them agrees."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from semireg import api
from semireg.data.digests import joined_groups
from semireg.data.rows import MISSING
from semireg.data.schema import read_columns, read_new
from semireg.data.source import Source
from semireg.data.table import Levels, Values
from semireg.data.weights import Weighting, copies
from semireg.errors import SemiregError, check_choice, check_seed, suggestion
from semireg.evaluation import cut_offs
from semireg.evaluation.held_out import Fold, score_rows
from semireg.evaluation.reading import at_horizon
from semireg.families import FAMILIES, Family
from semireg.families.response import Response
from semireg.fitted import Fit
from semireg.formula.parser import Formula
from semireg.inference.methods.base import Run
from semireg.model.cross_fitting import MOST_RANKED
from semireg.model.problem import Problem, Reading, read_problem, read_sample
from semireg.model.state import FitState
from semireg.model.training_rows import tabular_digests
from semireg.results.prediction import needs_rows
from semireg.util.arrays import Array, Rows
from semireg.util.notices import gathered_notices
from semireg.vision.networks.sharing import Features, sharing


@dataclass(frozen=True)
class Cohort:
    """``frame`` has the rows used, with each column's kind settled and nothing imputed.

    ``used`` gives their places in the caller's ``index``. No split may separate rows of one ``groups`` code.
    A row with a frequency weight is there once for each observation, so that splits can part them.
    ``counted_by`` then names the column of those weights.
    """

    frame: pd.DataFrame
    used: Array
    index: pd.Index
    family: Family
    response: Response
    groups: Array | None
    options: dict[str, Any]
    counted_by: str | None
    features: tuple[Features, ...] = ()

    @property
    def seed(self) -> int:
        return int(self.options["seed"])

    def fit(self, formula: Formula, rows: Rows = slice(None), **changes: Any) -> Fit:
        return api.fit(formula, self.frame.iloc[rows], **self.options | changes)

    def final_fit(self, formula: Formula, **changes: Any) -> Fit:
        """For the caller to keep: fitted to their own rows, so that it knows their weights."""
        once = np.unique(self.used, return_index=True)[1]
        return self.fit(formula, once, weights=self.counted_by, **changes)

    def response_for(self, state: FitState, rows: Rows) -> Response:
        """These rows' outcomes, as that fit codes them."""
        response = state.model.read_outcome(self.frame.iloc[rows])[1]
        assert response is not None
        return response.weighted(self.response.weights[rows])

    def test(
        self, formula: Formula, test: Array, sensitivity: float | None = None, horizon: float | None = None
    ) -> Fold:
        """Fit to all rows but those at the places ``test``, and predict those."""
        train = np.delete(np.arange(len(self.response)), test)
        try:
            with sharing(self.features):
                fit = self.fit(formula, train)
                state, training = fit._state, needs_rows(fit._training)
                table = read_new(state.model.variables, self.frame.iloc[test])
                rows = score_rows(at_horizon(state, horizon), table, self.response_for(state, test))
                if sensitivity is not None:
                    rows = rows.cut(cut_offs.on_training_rows(state, training, sensitivity))
        except SemiregError as error:
            raise SemiregError(f"in a split with {len(train):,} training rows, {error}") from error
        link, weights = np.full(len(self.response), np.nan), state.posterior.mean[state.model.layout.weights]
        link[train] = np.atleast_2d(
            training.design.offset + state.model.link(training.design.values, weights)
        )[0]
        patterns = None if training.image_digests else tabular_digests(state.model.variables, table)
        return Fold(rows, link[:: 1 + len(link) // MOST_RANKED].copy(), patterns)


def read_cohort(
    formula: Formula, source: Source, groups: str | None, given: Mapping[str, object]
) -> tuple[Cohort, Problem]:
    """Also returns the problem that a fit to all the rows would have."""
    options: dict[str, Any] = _fit_options(given) | {"groups": groups, "progress": False, "n_jobs": 1}
    weighting = Weighting.of(options["weights"], options["sampling_weights"])
    reading = Reading(
        options["family"], options["event"], options["reference"], groups, options["missing"], weighting
    )
    options["method"].check(reading.kind(formula))
    problem = read_problem(formula, source, reading)
    if options["family"] is not None:
        options["family"] = FAMILIES.choose(options["family"])  # a worker then imports its module
    sample, table = problem.sample, problem.sample.table
    if problem.outcome.source != formula.outcome.source:
        raise SemiregError(
            f"the outcome {formula.outcome.label} depends on all rows, so each split would model a different "
            "one. Compute it as a column first."
        )
    roles = (
        dict.fromkeys(table.columns, "group")
        | ({weighting.column: "value"} if weighting else {})
        | formula.outcome.outcome_roles
    )
    whole = read_columns(source, roles | formula.roles())
    frame = pd.DataFrame({name: _settled(values) for name, values in whole.columns.items()})
    used = read_sample(formula, Source(frame), reading).table.index.to_numpy()
    for notice in sample.notices:
        notice.warn()
    frame = frame.iloc[used].set_axis(table.index)
    counted_by, options["weights"] = options["weights"], None
    if problem.copies is not None:
        each = copies(problem.copies)
        frame, used = frame.iloc[each], used[each]
        problem = read_problem(formula, Source(frame), replace(reading, weighting=None))
    return Cohort(
        frame, used, whole.index, problem.family, problem.response, problem.split_groups, options, counted_by
    ), problem


def prepared(cohort: Cohort, problem: Problem, progress: bool) -> Cohort:
    """Load the terms on all rows, so that a bad image does not wait for its fold; run frozen backbones.

    Rows that share an image then share a group, so this comes before any split.
    """
    with gathered_notices():  # each fit repeats them
        learners = [learner.load(progress) for learner in problem.learners]
    run = Run(cohort.seed, cohort.options["device"], progress, n_jobs=1)
    return replace(
        cohort,
        groups=reduce(joined_groups, (one.image_links for one in learners), cohort.groups),
        features=tuple(found for one in learners for found in one.shared_features(run)),
    )


def _fit_options(given: Mapping[str, object]) -> dict[str, Any]:
    parameters = inspect.signature(api.fit).parameters.values()
    options = {p.name: p.default for p in parameters if p.default is not p.empty}
    for name in given.keys() - options.keys():
        raise SemiregError(f"there is no option {name!r}. {suggestion(name, options)}")
    options |= given
    check_choice("missing", options["missing"], MISSING)
    check_seed(options["seed"])
    options["method"] = api.resolve_method(options["method"])
    return options


def _settled(values: Values) -> pd.Categorical | pd.Series:
    if isinstance(values, Levels):
        return pd.Categorical.from_codes(values.codes, values.names, values.ordered)
    return pd.Series(values, dtype=values.dtype)
