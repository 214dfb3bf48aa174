"""``mlp(a, b, ...)``: one hidden tanh layer on tabular inputs.

The evidence procedure trains the net under every method. The method then sees it linearised in all its
weights, since draws of weights passed through the net itself would wreck its predictions.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from semireg.data.table import Table
from semireg.errors import SemiregError, check_count
from semireg.families.gaussian import Gaussian
from semireg.formula.call import Call
from semireg.formula.factors import Factor
from semireg.inference.laplace import Laplace, approximate, row_information
from semireg.inference.network import Layer, Trained, train
from semireg.inference.regression import Block, Regression
from semireg.terms.base import Columns, FitContext
from semireg.terms.coding import Coded, Evaluated, check_width
from semireg.terms.prior import SLOPE_SD
from semireg.util.arrays import Array
from semireg.util.progress import bar
from semireg.util.records import Record

MOST_ROWS = 20_000  # for the nets that predict linear columns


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


class Network(Record, tag="term.mlp"):
    """``features @ mixing`` is the offset, then the columns. ``alpha`` and ``gamma`` are by input."""

    kind: ClassVar[str] = "complex intercept"

    label: str
    covers: str
    inputs: Inputs
    layer: Layer
    predictors: tuple[Layer, ...]
    mixing: Array
    blocks: tuple[Block, ...]
    alpha: Array
    gamma: Array
    warnings: tuple[str, ...]

    def columns(self, table: Table) -> Columns:
        result = _features(self.inputs.values(table), self.layer, self.predictors) @ self.mixing
        return Columns(result[:, 1:], result[:, 0])


def _features(inputs: Array, layer: Layer, predictors: tuple[Layer, ...]) -> Array:
    """A constant, the inputs, the predicted linear columns, the net's value and its Jacobian."""
    predicted = [predictor.value(inputs) for predictor in predictors]
    return np.column_stack([np.ones(len(inputs)), inputs, *predicted, *layer.linearise(inputs)])


@dataclass(frozen=True)
class _Learner:
    label: str
    inputs: Inputs
    hidden: int

    def learn(self, context: FitContext) -> tuple[Network, Columns]:
        inputs, base = self.inputs.values(context.table), approximate(context.regression)
        own = [frozenset(factor.expression.columns) for factor in self.inputs.factors]
        shared = np.repeat([names in context.sources for names in own], self.inputs.sizes)
        net, predictors = self._train(base, inputs, context, frozenset().union(*own))
        features = _features(inputs, net.layer, predictors)
        _, direct, predicted, value, jacobian = np.split(
            np.eye(features.shape[1]), np.cumsum([1, len(shared), len(predictors), 1]), axis=1
        )
        information, unit = row_information(context.regression, base.mode), context.regression.unit

        # Scaled by their prior SDs, the weights that were not pruned are standard normal.
        sds = np.repeat(net.sds, np.append(self.inputs.sizes, [1, 1]) * self.hidden)
        basis, mode = (jacobian * sds)[:, sds > 0], net.layer.vector[sds > 0] / sds[sds > 0]
        covers = f"all {len(sds)} weights, linearised"
        sampled = context.method not in ("evidence_ard", "mle")
        if sampled:
            turn = _informed_directions(features @ basis, information)
            basis, mode = basis @ turn, mode @ turn
            covers += f" in the {len(mode)} directions that the data inform"
        # Direct paths keep some uncertainty about inputs that the evidence pruned.
        direct = direct[:, ~shared & sampled]
        blocks = (
            Block(self.label, len(mode), 1.0),
            Block(self.label, direct.shape[1], unit / np.sqrt(len(own)), learnt=True),
            Block(self.label, len(predictors), SLOPE_SD * unit),
        )
        mixing = np.column_stack([value[:, 0] - basis @ mode, basis, direct, predicted])
        unsettled = f"the evidence procedure for {self.label} did not converge. Try fewer hidden units."
        term = Network(
            label=self.label,
            covers=covers + "; a linear term in one of its inputs is only the trend" * bool(shared.any()),
            inputs=self.inputs,
            layer=net.layer,
            predictors=predictors,
            mixing=_identify(mixing, features, shared, information),
            blocks=tuple(block for block in blocks if block.size),
            alpha=np.maximum(net.sds[:-2], 1e-5) ** -2,
            gamma=net.gamma[:-2],
            warnings=() if net.converged else (unsettled,),
        )
        result = features @ term.mixing
        return term, Columns(result[:, 1:], result[:, 0])

    def _train(
        self, base: Laplace, inputs: Array, context: FitContext, used: frozenset[str]
    ) -> tuple[Trained, tuple[Layer, ...]]:
        """The best start for the outcome, and a net for each linear column that the inputs help to predict.

        Those predictions enter the model nearly unpenalised. Otherwise, shrinking the net would push
        the inputs' effect into the coefficients of columns that are correlated with them.
        """
        from joblib import Parallel, delayed

        rows = slice(None, None, 1 + len(inputs) // MOST_ROWS)
        columns = [
            context.regression.design[rows, j] for j, names in enumerate(context.sources) if not names <= used
        ]
        problems = [(base, inputs, self.hidden)] * context.restarts
        problems += [(_about_its_mean(column), inputs[rows], 8) for column in columns if np.ptp(column) > 0]
        jobs = (
            delayed(train)(start, values, self.inputs.sizes, hidden, (context.seed, i))
            for i, (start, values, hidden) in enumerate(problems)
        )
        nets = []
        with bar(self.label, len(problems), context.progress) as progress:
            for net in Parallel(context.n_jobs, return_as="generator")(jobs):
                nets.append(net)
                progress.update()
        best = max(nets[: context.restarts], key=lambda net: (net.converged, net.log_evidence))
        return best, tuple(net.layer for net in nets[context.restarts :] if net.gamma[:-2].any())


def _about_its_mean(column: Array) -> Laplace:
    mean, sd, ones = np.array([column.mean()]), float(column.std()), np.ones((len(column), 1))
    blocks = (Block("mean", 1, sd),)
    return approximate(
        Regression(Gaussian(), column, ones, np.zeros(len(column)), blocks, np.eye(1), mean, mean, sd)
    )


def _informed_directions(columns: Array, information: Array) -> Array:
    """The other directions would only slow a sampler, so they stay at the mode."""
    centred = columns - columns.mean(0)
    values, vectors = np.linalg.eigh((centred.T * information) @ centred)
    return vectors[:, values >= min(0.01, values.max())]


def _identify(mixing: Array, features: Array, shared: Array, weights: Array) -> Array:
    """Take out of the columns their mean, and their trend in the inputs that are also linear terms."""
    if shared.any():
        lines, root = features[:, : 1 + len(shared)], np.sqrt(weights)[:, None]
        mixing[1 : 1 + len(shared)][shared] -= np.linalg.lstsq(lines * root, features @ mixing * root)[0][1:][
            shared
        ]
    mixing[0] -= features.mean(0) @ mixing
    return mixing


def prepare(call: Call, table: Table, progress: bool) -> _Learner:
    hidden = call.settings(hidden=8)["hidden"]
    check_count(f"hidden in {call.label}", hidden, 1, 200)
    if not call.arguments:
        raise SemiregError(f"{call.label} has no inputs. Name its columns, as in mlp(age, sex).")
    arguments = {argument.label: argument for argument in call.arguments}.values()
    factors = [Evaluated(Factor(argument), table) for argument in arguments]
    coded = tuple(factor.coded(reduced=len(factor.levels) == 2) for factor in factors)
    check_width(call.label, table.size, (sum(len(factor.names) for factor in coded) + 2) * hidden)
    raw = Inputs(coded, np.zeros(1), np.ones(1))
    values = raw.values(table)
    starts = np.cumsum(raw.sizes) - raw.sizes
    for factor, extent in zip(factors, np.add.reduceat(np.ptp(values, axis=0), starts), strict=True):
        if extent < 1e-150:
            raise SemiregError(f"{factor.label} in {call.label} is constant in the rows used. Remove it.")
    spread = np.repeat(np.sqrt(np.add.reduceat(values.var(0), starts)), raw.sizes)
    return _Learner(call.label, replace(raw, means=values.mean(0), spread=spread), int(hidden))
