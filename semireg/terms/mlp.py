"""``mlp(a, b, ...)``: one hidden tanh layer on tabular inputs.

The evidence procedure trains the net under every method. The method then sees it linearised in all its
weights, since draws of weights passed through the net itself would wreck its predictions.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from semireg.arrays import Array
from semireg.errors import SemiregError, check_count
from semireg.language.call import Call
from semireg.language.factors import Factor
from semireg.numerics.laplace import Laplace, approximate, row_information
from semireg.numerics.network import Layer, Trained, train
from semireg.numerics.regression import Block
from semireg.progress import bar
from semireg.records import record
from semireg.table import Table
from semireg.terms.base import Columns, Study
from semireg.terms.coding import Coded, Evaluated, check_width
from semireg.terms.prior import SLOPE_SD

RANDOM_UNITS = 64


@record
class Inputs:
    """Each input, centred and scaled so that its columns have total variance 1."""

    factors: tuple[Coded, ...]
    means: Array
    spread: Array

    @property
    def sizes(self) -> Array:
        return np.array([len(factor.names) for factor in self.factors])

    def values(self, table: Table) -> Array:
        return (np.hstack([factor.columns(table) for factor in self.factors]) - self.means) / self.spread


@record
class Network:
    """``features @ mixing`` gives the offset and then the columns. ``alpha`` and ``gamma`` are for each input."""

    kind: ClassVar[str] = "complex intercept"

    label: str
    covers: str
    inputs: Inputs
    layer: Layer
    random: Layer
    mixing: Array
    blocks: tuple[Block, ...]
    alpha: Array
    gamma: Array
    warnings: tuple[str, ...]

    def columns(self, table: Table) -> Columns:
        result = _features(self.inputs.values(table), self.layer, self.random) @ self.mixing
        return Columns(result[:, 1:], result[:, 0])


def _features(inputs: Array, layer: Layer, random: Layer) -> Array:
    """A constant, the inputs, random units, the net's value and its Jacobian."""
    return np.column_stack(
        [
            np.ones(len(inputs)),
            inputs,
            np.tanh(inputs @ random.weights + random.bias),
            *layer.linearise(inputs),
        ]
    )


@dataclass(frozen=True)
class _Learner:
    label: str
    inputs: Inputs
    hidden: int

    def learn(self, study: Study) -> tuple[Network, Columns]:
        inputs, base, unit = (
            self.inputs.values(study.table),
            approximate(study.regression),
            study.regression.unit,
        )
        net = self._best_start(base, inputs, study)
        own = [frozenset(factor.expression.columns) for factor in self.inputs.factors]
        shared = np.repeat([names in study.sources for names in own], self.inputs.sizes)
        reported = [j for j, names in enumerate(study.sources) if not names <= frozenset().union(*own)]
        rng, units = np.random.default_rng(study.seed), RANDOM_UNITS if reported else 0
        weights = rng.standard_normal((inputs.shape[1], units)) * self._emphasis(net)[:, None]
        random = Layer(weights, 1.5 * rng.standard_normal(units), np.zeros(units))
        features = _features(inputs, net.layer, random)
        information = row_information(study.regression, base.mode)
        simple = 1 + inputs.shape[1] + units
        pick = np.eye(features.shape[1])

        sampled = study.method not in ("evidence_ard", "mle")
        sds = np.repeat(net.sds, np.append(self.inputs.sizes, [1, 1]) * self.hidden)
        basis = (pick[:, simple + 1 :] * sds)[:, sds > 0]
        standard = net.layer.vector[sds > 0] / sds[sds > 0]
        if sampled:
            # Directions that the data do not inform would only slow the sampler, so they stay at the mode.
            scaled = features @ basis
            scaled -= scaled.mean(0)
            values, vectors = np.linalg.eigh((scaled.T * information) @ scaled)
            vectors = vectors[:, values > min(0.01, values.max() / 2 - 1e-300)]
            basis, standard = basis @ vectors, standard @ vectors
        parts, blocks = [pick[:, simple] - basis @ standard, basis], [Block(self.label, basis.shape[1], 1.0)]
        if sampled and not shared.all():
            # Direct paths keep some uncertainty about inputs that the evidence pruned.
            parts.append(pick[:, 1 : 1 + len(shared)][:, ~shared])
            blocks.append(Block(self.label, int((~shared).sum()), unit / np.sqrt(len(own)), learnt=True))
        if reported:
            # What the inputs say about each linear column is left nearly unpenalised, so that
            # shrinking the net cannot push their effect into that column's coefficient.
            fitted = _ridge(features[:, 1:simple], study.regression.design[:, reported], information)
            parts.append(pick[:, 1:simple] @ fitted)
            blocks.append(Block(self.label, len(reported), SLOPE_SD * unit))
        mixing = _identify(np.column_stack(parts), features, shared, information)

        covers = f"all {len(sds)} weights, linearised"
        covers += f" ({basis.shape[1]} directions that the data inform)" if sampled else ""
        covers += "; a linear term in one of its inputs is only the trend" if shared.any() else ""
        alpha = np.maximum(net.sds[:-2], 1e-5) ** -2
        unsettled = f"the evidence procedure for {self.label} did not converge. Try fewer hidden units."
        warnings = () if net.converged else (unsettled,)
        term = Network(
            self.label,
            covers,
            self.inputs,
            net.layer,
            random,
            mixing,
            tuple(blocks),
            alpha,
            net.gamma[:-2],
            warnings,
        )
        result = features @ mixing
        return term, Columns(result[:, 1:], result[:, 0])

    def _best_start(self, base: Laplace, inputs: Array, study: Study) -> Trained:
        from joblib import Parallel, delayed

        starts = range(study.restarts)
        jobs = (delayed(train)(base, inputs, self.inputs.sizes, self.hidden, (study.seed, i)) for i in starts)
        nets = []
        with bar(self.label, study.restarts, study.progress) as progress:
            for net in Parallel(study.n_jobs, return_as="generator")(jobs):
                nets.append(net)
                progress.update()
        return max(nets, key=lambda net: (net.converged, net.log_evidence))

    def _emphasis(self, net: Trained) -> Array:
        """Weight SDs for random units, which favour the inputs that the net uses."""
        variance = (net.gamma[:-2] > 0) + 0.1
        return np.repeat(np.sqrt(2 * variance / variance.sum()), self.inputs.sizes)


def _ridge(features: Array, targets: Array, weights: Array) -> Array:
    """Weighted ridge coefficients for each target, with its penalty chosen by generalised cross-validation."""
    root = np.sqrt(weights / weights.mean())[:, None]
    features, targets = ((a - np.average(a, 0, weights)) * root for a in (features, targets))
    values, vectors = np.linalg.eigh(features.T @ features)
    along = vectors.T @ features.T @ targets
    inverse = 1 / (values.clip(0) + np.geomspace(1e-5, 1e2, 22)[:, None] * len(features))
    residual = (targets**2).sum(0) - (2 * inverse - values * inverse**2) @ along**2
    free = (len(features) - 1 - 1.4 * inverse @ values).clip(1e-9)  # 1.4 guards against GCV's undersmoothing
    return vectors @ (inverse[(residual / free[:, None] ** 2).argmin(0)].T * along)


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
