"""What a fit keeps of the rows that it used. It stays in memory, and is never saved."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import pandas as pd

from semireg.data.cells import levels_in
from semireg.data.digests import row_digests
from semireg.data.schema import Variable
from semireg.data.table import Levels, Table
from semireg.families.response import Response
from semireg.inference.laplace import Laplace
from semireg.model.cross_fitting import CrossFitting, Network
from semireg.model.model import Design
from semireg.model.problem import Problem
from semireg.terms.base import FitContext, Learner, Stage
from semireg.util.arrays import Array, Rows


class Step(NamedTuple):
    """A loaded learner, with the fit before and after it learnt."""

    learner: Learner
    before: FitContext
    after: FitContext


@dataclass(frozen=True)
class TrainingRows:
    """``group_codes`` are those of the random effects.

    ``digests`` are of each row's tabular predictors, and ``image_digests`` has an array for each image term.
    ``memorised`` says that a network's readings are of rows that it trained on. ``table`` has no images.
    """

    index: pd.Index
    response: Response
    design: Design
    group_codes: Array | None
    digests: Array
    image_digests: tuple[Array, ...]
    memorised: bool
    cross_fitting: CrossFitting
    table: Table
    groupings: dict[str, Levels]  # the columns of groups= and of random effects
    first: Rows  # as in ``Sample``

    @classmethod
    def of(cls, problem: Problem, steps: Sequence[Step], laplace: Laplace, design: Design) -> TrainingRows:
        table, context = problem.sample.table, steps[-1].after
        digests = tabular_digests(problem.sample.variables, table)
        images = tuple(found for step in steps if (found := step.learner.image_digests) is not None)
        networks = tuple(
            Network.of(learner, before, after)
            for learner, before, after in steps
            if learner.stage is Stage.NETWORK
            or any(one.term.bare.is_screened for one in after.learnt[len(before.learnt) :])
        )
        cross_fitting = CrossFitting(
            laplace.regression,
            laplace.mode,
            laplace.precision,
            context.method.samples_scales,
            networks,
            context.groups,
            row_digests([digests, *images], table.size) if images else digests,
            problem.copies,
        )
        memorised = any(step.learner.memorises for step in steps)
        codes = problem.random.codes
        # The table's numbers may be views of the caller's arrays, which can change after the fit.
        columns = {v.name: copy(table.columns[v.name]) for v in problem.sample.variables if v.kind != "image"}
        own = replace(table, columns=columns)
        names = filter(None, [*problem.formula.grouping(), problem.clustered_by])
        groupings = {name: levels_in(table, name) for name in names}
        return cls(
            table.index,
            problem.response,
            design,
            codes,
            digests,
            images,
            memorised,
            cross_fitting,
            own,
            groupings,
            problem.sample.first,
        )

    @property
    def has_networks(self) -> bool:
        return bool(self.image_digests or self.cross_fitting.networks)


def tabular_digests(variables: tuple[Variable, ...], table: Table) -> Array:
    return row_digests((table.observed(v.name) for v in variables if v.kind != "image"), table.size)
