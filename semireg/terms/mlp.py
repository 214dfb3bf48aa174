"""``mlp(a, b, ...)``: one hidden tanh layer on tabular inputs.

The evidence procedure trains the net under every method. The method then sees it linearised in all its
weights, since draws of weights passed through the net itself would wreck its predictions.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from semireg.data.table import Table
from semireg.errors import SemiregError, check_count
from semireg.families.gaussian import Gaussian
from semireg.families.response import Response
from semireg.formula.call import Call, Signature
from semireg.formula.expression import Expression
from semireg.formula.factors import Factor
from semireg.inference.design_effect import tuned
from semireg.inference.evidence import PRUNED
from semireg.inference.laplace import Laplace, approximate, row_information
from semireg.inference.network import Layer, Trained, train
from semireg.inference.regression import Block, Regression
from semireg.terms.base import TERMS, CallLearner, Columns, Description, FitContext, Relevance, Stage, Term
from semireg.terms.coding import Coded, Evaluated, check_width, refuse_identifier
from semireg.terms.linear_prior import SLOPE_SD
from semireg.util.arrays import Array
from semireg.util.notices import Notice
from semireg.util.parallel import results_of
from semireg.util.progress import bar
from semireg.util.records import Record, has_shape, require

MOST_ROWS, _HIDDEN = 20_000, 8  # for the nets that predict linear columns
# A net learns nothing but noise about so many levels with fewer rows each, and its file would list them.
_MANY_LEVELS, _ROWS_A_LEVEL = 30, 10
_INFORMED = 0.01  # the least information, beside the prior's 1, that a direction needs to be sampled
_PRUNED_SD = 1e-5  # it stands for zero in a pruned input's alpha


class Inputs(Record, tag="mlp_inputs"):
    """Each input, centred and scaled so that its columns have total variance 1."""

    factors: tuple[Coded, ...]
    means: Array
    spread: Array

    @property
    def sizes(self) -> Array:
        return np.array([len(factor.names) for factor in self.factors])

    def values(self, table: Table) -> Array:
        return (np.hstack([factor.columns(table) for factor in self.factors]) - self.means) / self.spread


class MLP(Term, tag="term.mlp"):
    """``features @ to_columns`` is the offset, then the columns. ``alpha`` and ``gamma`` are by input."""

    covers: str
    scaled_inputs: Inputs
    layer: Layer
    predictors: tuple[Layer, ...]
    to_columns: Array
    alpha: Array
    gamma: Array
    settled: bool

    def validate(self) -> None:
        count = len(self.scaled_inputs.factors)
        require(has_shape(self.alpha, count) and has_shape(self.gamma, count), "inputs")

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return tuple(factor.expression for factor in self.scaled_inputs.factors)

    @property
    def converged(self) -> bool:
        return self.settled

    @property
    def notices(self) -> tuple[Notice, ...]:
        text = f"the evidence procedure for {self.label} did not converge. Try fewer hidden units."
        return () if self.settled else (Notice("network_not_converged", text),)

    def describe(self, gamma: Array) -> list[Description]:
        kind = "a small neural network, in which the inputs' effects may bend and depend on each other"
        return [Description(self.label, kind, self.covers)]

    @property
    def has_test(self) -> bool:
        return False

    def relevance(self, gamma: Array, sds: Array) -> dict[str, Relevance]:
        each = zip(self.expressions, self.alpha, self.gamma, strict=True)
        return {expression.label: Relevance(alpha, effective) for expression, alpha, effective in each}

    def has_pruned(self, column: str, gamma: Array) -> bool:
        # A further block is a second path from the inputs, which ARD does not prune with the first.
        each = zip(self.expressions, self.gamma, strict=True)
        return len(self.blocks) == 1 and all(g < PRUNED for e, g in each if column in e.columns)

    def columns(self, table: Table) -> Columns:
        result = _features(self.scaled_inputs.values(table), self.layer, self.predictors) @ self.to_columns
        return Columns(result[:, 1:], result[:, 0])


def _features(inputs: Array, layer: Layer, predictors: tuple[Layer, ...]) -> Array:
    """A constant, the inputs, the predicted linear columns, the net's value and its Jacobian."""
    predicted = [predictor.value(inputs) for predictor in predictors]
    return np.column_stack([np.ones(len(inputs)), inputs, *predicted, *layer.linearise(inputs)])


@TERMS.register
@dataclass(frozen=True)
class MLPLearner(CallLearner):
    name = "mlp"
    signature = Signature(takes_dot=True)
    stage = Stage.NETWORK

    label: str
    inputs: Inputs
    hidden: int

    @classmethod
    def from_call(cls, call: Call, table: Table) -> Self:
        hidden = call.settings(hidden=8)["hidden"]
        check_count(f"hidden in {call.label}", hidden, 1, 200)
        if not call.arguments:
            raise SemiregError(f"{call.label} has no inputs. Name its columns, as in mlp(age, sex).")
        arguments = {argument.label: argument for argument in call.arguments}.values()
        factors = [Evaluated(Factor(argument), table) for argument in arguments]
        for factor in factors:
            refuse_identifier(factor.label, factor.levels, table.observations, _MANY_LEVELS, _ROWS_A_LEVEL)
        coded = tuple(factor.coded(reduced=len(factor.levels) == 2) for factor in factors)
        check_width(call.label, table.size, (sum(len(factor.names) for factor in coded) + 2) * hidden)
        raw = Inputs(coded, np.zeros(1), np.ones(1))
        values = raw.values(table)
        starts = np.cumsum(raw.sizes) - raw.sizes
        for factor, extent in zip(factors, np.add.reduceat(np.ptp(values, axis=0), starts), strict=True):
            if extent < 1e-150:
                raise SemiregError(f"{factor.label} in {call.label} is constant in the rows used. Remove it.")
        means = table.average(values)
        spread = np.repeat(np.sqrt(np.add.reduceat(table.average((values - means) ** 2), starts)), raw.sizes)
        return cls(call.label, replace(raw, means=means, spread=spread), int(hidden))

    @property
    def products(self) -> list[tuple[Expression, ...]]:
        return [(factor.expression,) for factor in self.inputs.factors]

    def learn(self, context: FitContext) -> FitContext:
        inputs, base = self.inputs.values(context.table), tuned(context.regression, context.groups)
        own = [frozenset(factor.expression.columns) for factor in self.inputs.factors]
        shared = np.repeat([names in context.linear_inputs for names in own], self.inputs.sizes)
        net, predictors = self._train(base, inputs, context, frozenset().union(*own))
        features = _features(inputs, net.layer, predictors)
        _, direct, predicted, value, jacobian = np.split(
            np.eye(features.shape[1]), np.cumsum([1, len(shared), len(predictors), 1]), axis=1
        )
        information, unit = row_information(context.regression, base.mode), context.regression.effect_scale

        # Scaled by their prior SDs, the weights that were not pruned are standard normal.
        sds = np.repeat(net.sds, np.append(self.inputs.sizes, [1, 1]) * self.hidden)
        basis, mode = (jacobian * sds)[:, sds > 0], net.layer.vector[sds > 0] / sds[sds > 0]
        covers = f"all {len(sds)} weights, linearised"
        sampled = context.method.samples_scales
        if sampled:
            directions = _informed_directions(features @ basis, information)
            basis, mode = basis @ directions, mode @ directions
            covers += f" in the {len(mode)} directions that the data inform"
        # Direct paths keep some uncertainty about inputs that the evidence pruned.
        direct = direct[:, ~shared & sampled]
        blocks = (
            Block(self.label, len(mode), 1.0, design_effect=net.design_effect),
            Block(self.label, direct.shape[1], unit / np.sqrt(len(own)), learnt=True),
            Block(self.label, len(predictors), SLOPE_SD * unit),
        )
        to_columns = np.column_stack([value[:, 0] - basis @ mode, basis, direct, predicted])
        if shared.any():
            covers += "; a linear term in one of its inputs is only the trend"
        term = MLP(
            label=self.label,
            covers=covers,
            scaled_inputs=self.inputs,
            layer=net.layer,
            predictors=predictors,
            to_columns=_identify(to_columns, features, shared, information),
            blocks=tuple(block for block in blocks if block.size),
            alpha=np.maximum(net.sds[:-2], _PRUNED_SD) ** -2,
            gamma=net.gamma[:-2],
            settled=net.converged,
        )
        result = features @ term.to_columns
        return context.add(term, Columns(result[:, 1:], result[:, 0]))

    def _train(
        self, base: Laplace, inputs: Array, context: FitContext, used: frozenset[str]
    ) -> tuple[Trained, tuple[Layer, ...]]:
        """The best start for the outcome, and a net for each linear column that the inputs help to predict.

        Those predictions enter the model nearly unpenalised. Otherwise, shrinking the net would push
        the inputs' effect into the coefficients of columns that are correlated with them.
        """
        starts = context.method.network_starts
        rows = slice(None, None, 1 + len(inputs) // MOST_ROWS)
        columns = [
            context.regression.design[rows, j]
            for j, names in enumerate(context.linear_inputs)
            if not names <= used
        ]
        groups = context.groups  # for the outcome, a real random intercept does the working one's job
        problems = [(base, inputs, self.hidden, groups if base.regression.group is None else None)] * starts
        problems += [
            (_about_its_mean(column), inputs[rows], _HIDDEN, None if groups is None else groups[rows])
            for column in columns
            if np.ptp(column) > 0
        ]
        jobs = (
            partial(train, start, values, self.inputs.sizes, hidden, (context.run.seed, i), clusters)
            for i, (start, values, hidden, clusters) in enumerate(problems)
        )
        nets = []
        with bar(self.label, len(problems), context.run.progress) as progress:
            for net in results_of(jobs, context.run.n_jobs):
                nets.append(net)
                progress.update()
        best = max(nets[:starts], key=lambda net: (net.converged, net.log_evidence))
        # A few dozen patients are easily fitted by chance, so there a net must beat a constant's evidence.
        return best, tuple(
            net.layer
            for net, (constant, *_) in zip(nets[starts:], problems[starts:], strict=True)
            if net.gamma[:-2].any() and (net.design_effect == 1 or net.log_evidence > constant.log_evidence)
        )


def _about_its_mean(column: Array) -> Laplace:
    mean, sd, ones = np.array([column.mean()]), float(column.std()), np.ones((len(column), 1))
    blocks = (Block("mean", 1, sd),)
    return approximate(
        Regression(
            Gaussian(), Response.of(column), ones, np.zeros(len(column)), blocks, np.eye(1), mean, mean, sd
        )
    )


def _informed_directions(columns: Array, information: Array) -> Array:
    """The other directions would only slow a sampler, so they stay at the mode."""
    centred = columns - columns.mean(0)
    values, vectors = np.linalg.eigh((centred.T * information) @ centred)
    return vectors[:, values >= min(_INFORMED, values.max())]


def _identify(to_columns: Array, features: Array, shared: Array, weights: Array) -> Array:
    """Take out of the columns their mean, and their trend in the inputs that are also linear terms."""
    if shared.any():
        lines, root = features[:, : 1 + len(shared)], np.sqrt(weights)[:, None]
        slopes = np.linalg.lstsq(lines * root, features @ to_columns * root)[0][1:]
        to_columns[1 + np.flatnonzero(shared)] -= slopes[shared]
    to_columns[0] -= features.mean(0) @ to_columns
    return to_columns
