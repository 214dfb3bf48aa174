"""Mean predicted survival beside Kaplan-Meier's estimate and the numbers at risk, for groups of rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from semireg.data.schema import read_columns
from semireg.data.source import Data, Source
from semireg.data.table import Levels
from semireg.errors import SemiregError, check_choice
from semireg.evaluation import reading
from semireg.evaluation.complete_rows import complete
from semireg.evaluation.held_out import relative_hazards
from semireg.families.response import Response
from semireg.families.risk_sets import RiskSets
from semireg.families.survival import TimeToEvent
from semireg.model.model import Design
from semireg.model.state import FitState
from semireg.results.prediction import Request, needs_rows, summarise
from semireg.util.arrays import Array

_TIMES, _REPRESENTATIVES = 40, 100  # at which, and from how many of its rows, a group's curve is predicted
_THIRDS = ("Low risk", "Middle risk", "High risk")
_MOST_GROUPS = 7  # a plot has no more colours


@dataclass(frozen=True)
class SurvivalCurves:
    """Of the share free of events, or with ``cause`` (its number) of that cause's cumulative incidence.

    ``score`` orders the rows by their predicted risk.
    """

    state: FitState
    family: TimeToEvent
    design: Design
    response: Response
    score: Array
    groups: Levels
    cause: int | None

    @classmethod
    def of(cls, fit: reading.Fitted, data: Data | None, by: str | None, cause: str | None) -> Self:
        state, family = fit._state, fit._state.model.family
        if not isinstance(family, TimeToEvent):
            raise SemiregError(f"survival curves need a Surv() outcome, not family={family.name!r}.")
        if cause is not None:
            check_choice("cause", cause := str(cause), family.causes)
        if data is None:
            if by is not None:
                raise SemiregError(f"by={by!r} needs the data that hold that column.")
            training = needs_rows(fit._training)
            design, response, used = training.design, training.response, np.empty(0, bool)
        else:
            (table,), (response,), used, *_ = complete([state], data, False)
            design = state.model.design(table, state.posterior)
        number, hazards = (
            None if cause is None else family.causes.index(cause),
            relative_hazards(state, design),
        )
        score = hazards.mean(1) if number is None else hazards[:, number]
        groups = _thirds(score) if by is None or data is None else _levels(data, by, used)
        return cls(state, family, design, response, score, groups, number)

    @property
    def span(self) -> tuple[float, float]:
        """The times that both the model and these rows cover."""
        grid = self.family.baseline.grid
        return float(grid.edges[0]), float(min(grid.end, self.response.arrays["exit"].max()))

    def table(self, times: object = None) -> pd.DataFrame:
        """By default at each time when one of a group's rows leaves, and on an even grid until the last."""
        chosen = None if times is None else np.array(self.family.at(times).times, float)
        each = [
            self._of_group(np.flatnonzero(self.groups.codes == k), chosen)
            for k in range(len(self.groups.names))
        ]
        return pd.concat(each, keys=self.groups.names, names=["group"])

    def _of_group(self, rows: Array, chosen: Array | None) -> pd.DataFrame:
        own = self.response[rows]
        sets = RiskSets.of(own, stratified=False)
        if chosen is None:
            grid = np.linspace(*self.span, _TIMES)
            times = np.union1d(grid[grid <= sets.times[-1]], sets.times[sets.times <= grid[-1]])
            predicted = np.interp(times, grid, self._predicted(rows, grid))
        else:
            times, predicted = chosen, self._predicted(rows, chosen)
        risks = sets.incidence(own.value, own.weights, len(self.family.causes))
        risk = np.append(0, risks.sum(0) if self.cause is None else risks[self.cause])
        risk = np.where(times > sets.times[-1], np.nan, risk[np.searchsorted(sets.times, times, "right")])
        observed = 1 - risk if self.cause is None else risk
        columns = {"predicted": predicted, "observed": observed, "at_risk": self._at_risk(own, times)}
        return pd.DataFrame(columns, pd.Index(times, name="time"))

    def _predicted(self, rows: Array, times: Array) -> Array:
        ordered = rows[np.argsort(self.score[rows])]
        mass = self.response.weights[ordered].cumsum()
        few = ordered[
            np.searchsorted(mass, (np.arange(_REPRESENTATIVES) + 0.5) / _REPRESENTATIVES * mass[-1])
        ]
        model = self.state.model.at(times, "survival" if self.cause is None else "risk")
        found = summarise(replace(self.state, model=model), self.design[few], None, Request([]))
        return found.mean((0, 1)).reshape(-1, len(times))[self.cause or 0]

    def _at_risk(self, own: Response, times: Array) -> Array:
        weighting = self.state.model.weighting
        sizes, entry = own.sizes(bool(weighting and weighting.sampled)), own.arrays.get("entry")

        def before(values: Array) -> Array:
            order = np.argsort(values)
            return np.append(0, sizes[order].cumsum())[np.searchsorted(values[order], times)]

        # A row that enters at time 0 is counted from the start.
        entered = sizes.sum() if entry is None else before(np.where(entry == 0, -np.inf, entry))
        return entered - before(own.arrays["exit"])


def _thirds(score: Array) -> Levels:
    groups = Levels(np.searchsorted(np.quantile(score, [1 / 3, 2 / 3]), score), _THIRDS).in_use()
    return groups if len(groups.names) > 1 else replace(groups, names=("All",))


def _levels(data: Data, by: str, used: Array) -> Levels:
    levels = read_columns(Source(data), {by: "level"}).columns[by]
    assert isinstance(levels, Levels)
    levels = levels[used].in_use()
    if len(levels.names) > _MOST_GROUPS:
        raise SemiregError(f"by={by!r} has {len(levels.names)} values, and there is room for {_MOST_GROUPS}.")
    return replace(levels, names=tuple(f"{by} = {name}" for name in levels.names))
