"""MacKay's evidence procedure for one hidden tanh layer, added to a regression.

Each step linearises the net, which makes it a regression on its Jacobian. The likelihood, the priors
and the evidence updates are then the same as for any other columns.
"""

from dataclasses import dataclass, replace

import numpy as np

from semireg.inference import newton
from semireg.inference.laplace import PRUNED, Laplace, Penalised
from semireg.inference.likelihood import QuadraticApproximation
from semireg.inference.merging import likelihood_of
from semireg.inference.regression import Block
from semireg.util.arrays import Array
from semireg.util.records import Record

WARM_UP = 8  # steps before the first update, so that the net has something for the evidence to judge
MOST_STEPS = 400
# The most prior SD that the net's output may have. Without a limit it trades ever smaller input weights
# for ever larger output weights, and the alphas no longer rank the inputs.
LARGEST_OUTPUT = 2.0


class Layer(Record, tag="hidden_layer"):
    """``tanh(inputs @ weights + bias) @ output``."""

    weights: Array
    bias: Array
    output: Array

    @classmethod
    def unpack(cls, vector: Array, hidden: int) -> Layer:
        rows = vector.reshape(-1, hidden)
        return cls(rows[:-2], rows[-2], rows[-1])

    @property
    def vector(self) -> Array:
        return np.concatenate([self.weights.ravel(), self.bias, self.output])

    def value(self, inputs: Array) -> Array:
        return np.tanh(inputs @ self.weights + self.bias) @ self.output

    def linearise(self, inputs: Array) -> tuple[Array, Array]:
        """The value (rows,) and its derivatives by ``vector`` (rows, weights)."""
        units = np.tanh(inputs @ self.weights + self.bias)
        jacobian = np.empty((len(inputs), inputs.shape[1] + 2, len(self.bias)))
        jacobian[:, -2], jacobian[:, -1] = (1 - units**2) * self.output, units
        np.multiply(inputs[:, :, None], jacobian[:, -2:-1], out=jacobian[:, :-2])
        return units @ self.output, jacobian.reshape(len(inputs), len(self.vector))


@dataclass(frozen=True)
class Trained:
    """``sds`` and ``gamma`` are for each input (zero if pruned), the biases, and the output weights."""

    layer: Layer
    sds: Array
    gamma: Array
    log_evidence: float
    converged: bool


class _Problem:
    """The regression plus a net on some of the inputs. A point is (regression's weights, net, auxiliary)."""

    def __init__(self, base: Laplace, inputs: Array, sizes: Array, hidden: int) -> None:
        regression = base.regression
        self.start, self.hidden = regression.width, hidden
        self.stop = self.start + (inputs.shape[1] + 2) * hidden
        merged = likelihood_of(regression.extend(inputs, 0.0, ()))
        self.inputs, self.share = merged.design[:, self.start :], merged.weights / merged.weights.sum()
        self.likelihood = replace(merged, design=merged.design[:, : self.start])
        blocks = [Block("input", int(size) * hidden, 0.1) for size in sizes]
        blocks += [Block("bias", hidden, 0.1, floor=0.3), Block("output", hidden, 0.1 * regression.unit)]
        learnt = tuple(replace(block, learnt=True) for block in blocks)
        self.prior = Penalised(
            replace(regression, design=np.empty((0, self.stop)), blocks=regression.blocks + learnt)
        )

    def layer(self, point: Array) -> Layer:
        return Layer.unpack(point[self.start : self.stop], self.hidden)

    def expand(self, point: Array) -> QuadraticApproximation:
        # The net is centred, so that the regression's constant is its output bias.
        value, jacobian = self.layer(point).linearise(self.inputs)
        jacobian -= self.share @ jacobian
        offset = (
            self.likelihood.offset + value - self.share @ value - jacobian @ point[self.start : self.stop]
        )
        return replace(
            self.likelihood, design=np.hstack([self.likelihood.design, jacobian]), offset=offset
        ).expand(point)

    def log_posterior(self, point: Array) -> float:
        value = self.layer(point).value(self.inputs)
        likelihood = replace(self.likelihood, offset=self.likelihood.offset + value - self.share @ value)
        return likelihood.values(np.delete(point, slice(self.start, self.stop))[None])[
            0
        ] + self.prior.log_prior(point)

    def climb(self, point: Array, here: QuadraticApproximation, damping: float) -> tuple[Array, float, float]:
        """One Levenberg-Marquardt step. Returns the new point, the next damping, and the gain."""
        ridge = np.zeros(len(point))
        ridge[self.start : self.stop] = self.prior.alpha[self.start :]
        for _ in range(12):
            step = newton.direction(
                here._replace(information=here.information + np.diag(damping * ridge)), self.stop
            )
            with np.errstate(all="ignore"):
                gain = self.log_posterior(point + step) - here.value
            if gain > 0:
                expected = step @ here.gradient - step @ here.information @ step / 2
                return (
                    point + step,
                    damping * (0.4 if gain > 0.6 * expected else 1 if gain > 0.25 * expected else 2),
                    gain,
                )
            damping = 4 * damping + 0.1
        return point, 1.0, 0.0


def train(base: Laplace, inputs: Array, sizes: Array, hidden: int, seed: tuple[int, int]) -> Trained:
    """Train from one random start. Input ``i`` has ``sizes[i]`` columns, which share a precision."""
    rng, width, others = np.random.default_rng(seed), base.regression.width, len(base.sds)
    own_sds = np.array([*[len(sizes) ** -0.5] * len(sizes), 1.0, base.regression.unit])
    net = rng.standard_normal((inputs.shape[1] + 2, hidden)) * np.repeat(own_sds, [*sizes, 1, 1])[:, None]
    net[-1] /= np.sqrt(hidden)
    point = np.concatenate([base.mode[:width], net.ravel(), base.mode[width:]])
    active, problem = np.ones(len(sizes), bool), _Problem(base, inputs, sizes, hidden)
    problem.prior.set_sds(np.concatenate([problem.prior.sds[:others], own_sds]))
    ceiling = LARGEST_OUTPUT * base.regression.unit / np.sqrt(hidden)
    damping, gain, history = 10.0, np.inf, []
    for step in range(MOST_STEPS + 1):
        prior, fit = problem.prior, problem.expand(point)
        if step >= WARM_UP:
            gamma = prior.gamma(
                newton.inverse(prior.add_prior(fit, point).information[: problem.stop, : problem.stop])
            )
            history.append(prior.log_evidence(fit, point))
            converged = len(history) > 10 and np.ptp(history[-10:]) < 0.05 and gain < 0.01
            if converged or step == MOST_STEPS:
                break
            prior.update(point, gamma)
            prior.set_sds(np.append(prior.sds[:-1], min(prior.sds[-1], ceiling)))
            if (gone := gamma[others:-2] < PRUNED).any():
                point = np.delete(point, width + np.flatnonzero(np.repeat(gone, sizes[active] * hidden)))
                active[np.flatnonzero(active)[gone]] = False
                problem = _Problem(base, inputs[:, np.repeat(active, sizes)], sizes[active], hidden)
                problem.prior.set_sds(np.delete(prior.sds, others + np.flatnonzero(gone)))
                problem.prior.tilt, fit = prior.tilt, problem.expand(point)
        point, damping, gain = problem.climb(point, problem.prior.add_prior(fit, point), damping)
    layer, weights = problem.layer(point), np.zeros((inputs.shape[1], hidden))
    weights[np.repeat(active, sizes)] = layer.weights
    sds, counts, kept = np.zeros(len(sizes) + 2), np.zeros(len(sizes) + 2), np.append(active, [True, True])
    sds[kept], counts[kept] = prior.sds[others:], gamma[others:]
    return Trained(replace(layer, weights=weights), sds, counts, history[-1], bool(converged))
