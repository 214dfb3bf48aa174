"""MacKay's evidence procedure for one hidden tanh layer, added to a regression.

Each step linearises the net, which makes it a regression on its Jacobian. The likelihood, the priors
and the evidence updates are then the same as for any other columns.
"""

from dataclasses import dataclass, replace

import numpy as np

from semireg.inference import newton
from semireg.inference.design_effect import SETTLED, WorkingIntercept
from semireg.inference.evidence import PRUNED, BlockPrior
from semireg.inference.laplace import Laplace, approximate
from semireg.inference.likelihood import QuadraticApproximation
from semireg.inference.merging import likelihood_of
from semireg.inference.regression import Block
from semireg.util.arrays import Array, spans
from semireg.util.records import Record

WARM_UP = 8  # steps before the first update, so that the net has something for the evidence to judge
MOST_STEPS = 400
# The most prior SD that the net's output may have. Without a limit it trades ever smaller input weights
# for ever larger output weights, and the alphas no longer rank the inputs.
LARGEST_OUTPUT = 2.0
_SCALE = 0.1  # of the net's blocks; it bounds their SDs from both sides
_LEAST_BIAS_SD = 0.3  # biases near zero would make every hidden unit an odd function
# Among very many inputs, dozens of noise inputs each keep a fraction of an effective parameter, which slows
# the training and gains nothing. So a net of more weights prunes an input that has less than one, and less
# than this share of the strongest input's. The share spares a young net, in which every input is still weak.
_MANY_WEIGHTS, _WEAK_SHARE = 500, 0.3
_FIRST_DAMPING, _MOST_TRIES = 10.0, 12
# The net has converged when its evidence stays within a range for some steps, and a step gains little.
_STEADY_STEPS, _STEADY_RANGE, _SMALL_GAIN = 10, 0.05, 0.01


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
    design_effect: float = 1.0


class _Problem:
    """The regression plus a net on some of the inputs. A point is (regression's weights, net, auxiliary)."""

    def __init__(self, base: Laplace, inputs: Array, sizes: Array, hidden: int, effects: Array) -> None:
        regression = base.regression
        self.start, self.hidden, self.base_value = regression.width, hidden, base.fit.value
        self.stop = self.start + (inputs.shape[1] + 2) * hidden
        merged = likelihood_of(regression.extend(inputs, 0.0, ()))
        self.inputs, self.share = (
            merged.design[:, self.start :],
            merged.response.weights / merged.response.count,
        )
        self.likelihood = merged.with_columns(merged.design[:, : self.start], merged.offset)
        self.design_effect = effects.max(initial=1.0)  # any hidden unit may read the most clustered input
        blocks = [Block("input", int(size) * hidden, _SCALE) for size in sizes]
        blocks += [
            Block("bias", hidden, _SCALE, floor=_LEAST_BIAS_SD / np.sqrt(self.design_effect)),
            Block("output", hidden, _SCALE * regression.effect_scale),
        ]
        each = zip(blocks, [*effects, self.design_effect, self.design_effect], strict=True)
        learnt = tuple(replace(block, learnt=True, design_effect=float(effect)) for block, effect in each)
        self.prior = BlockPrior(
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
        design = np.hstack([self.likelihood.design, jacobian])
        return self.likelihood.with_columns(design, offset).expand(point)

    def log_evidence(self, fit: QuadraticApproximation, point: Array) -> float:
        """With the gain in fit discounted by the design effect."""
        prior = self.prior
        gain = fit.value + prior.log_density(point) - prior.logdet_gradient @ point[self.stop :]
        return prior.log_evidence(fit, point) - (1 - 1 / self.design_effect) * (gain - self.base_value)

    def log_posterior(self, point: Array) -> float:
        value = self.layer(point).value(self.inputs)
        likelihood = replace(self.likelihood, offset=self.likelihood.offset + value - self.share @ value)
        others = np.delete(point, slice(self.start, self.stop))
        return likelihood.values(others[None])[0] + self.prior.log_density(point)

    def climb(self, point: Array, here: QuadraticApproximation, damping: float) -> tuple[Array, float, float]:
        """One Levenberg-Marquardt step. Returns the new point, the next damping, and the gain."""
        ridge = np.zeros(len(point))
        ridge[self.start : self.stop] = self.prior.alpha[self.start :]
        for _ in range(_MOST_TRIES):
            step = newton.direction(
                here._replace(information=here.information + np.diag(damping * ridge)),
                self.prior.layout.logs.start,
            )
            with np.errstate(all="ignore"):
                gain = self.log_posterior(point + step) - here.value
            if gain > 0:
                expected = step @ here.gradient - step @ here.information @ step / 2
                return point + step, damping * _damping_factor(gain / expected), gain
            damping = 4 * damping + 0.1
        return point, 1.0, 0.0


def _damping_factor(achieved: float) -> float:
    """Damp less where a step gained most of what its quadratic promised, and more where it gained little."""
    if achieved > 0.6:
        return 0.4
    return 1.0 if achieved > 0.25 else 2.0


def train(
    base: Laplace,
    inputs: Array,
    sizes: Array,
    hidden: int,
    seed: tuple[int, int],
    clusters: Array | None = None,
) -> Trained:
    """Train from one random start. Input ``i`` has ``sizes[i]`` columns, which share a precision.

    With ``clusters``, the precisions are tuned under a working random intercept.
    """
    if clusters is None:
        return _train(base, inputs, sizes, hidden, seed, np.ones(len(sizes)))

    def design_effects(working: WorkingIntercept) -> Array:
        return np.array([working.design_effect(inputs[:, span]) for span in spans(sizes)])

    effects = design_effects(WorkingIntercept.estimate(base, clusters))
    net = _train(base, inputs, sizes, hidden, seed, effects)
    if (effects > 1).any() and net.gamma[:-2].any():
        # What the net explains of the differences between clusters was no random intercept after all.
        value = net.layer.value(inputs)
        rest = approximate(base.regression.extend(inputs[:, :0], value - value.mean(), ()))
        lower = design_effects(WorkingIntercept.estimate(rest, clusters, net.gamma.sum()))
        if (lower < SETTLED * effects).any():
            return _train(base, inputs, sizes, hidden, seed, lower)
    return net


def _train(
    base: Laplace, inputs: Array, sizes: Array, hidden: int, seed: tuple[int, int], effects: Array
) -> Trained:
    rng, width, others = np.random.default_rng(seed), base.regression.width, len(base.sds)
    own_sds = np.array([*[len(sizes) ** -0.5] * len(sizes), 1.0, base.regression.effect_scale])
    net = rng.standard_normal((inputs.shape[1] + 2, hidden)) * np.repeat(own_sds, [*sizes, 1, 1])[:, None]
    net[-1] /= np.sqrt(hidden)
    point = np.concatenate([base.mode[base.layout.weights], net.ravel(), base.mode[base.layout.scales]])
    active, problem = np.ones(len(sizes), bool), _Problem(base, inputs, sizes, hidden, effects)
    own_sds /= np.sqrt(problem.prior.design_effects[others:])  # so as to weigh as much against the rows
    problem.prior.set_sds(np.concatenate([problem.prior.sds[:others], own_sds]))
    ceiling = LARGEST_OUTPUT * base.regression.effect_scale / np.sqrt(hidden * problem.design_effect)
    share = _WEAK_SHARE if net.size > _MANY_WEIGHTS else 0.0
    damping, gain, history = _FIRST_DAMPING, np.inf, []
    for step in range(MOST_STEPS + 1):
        prior, fit = problem.prior, problem.expand(point)
        if step >= WARM_UP:
            gamma = prior.effective_parameters(
                newton.inverse(prior.add_to(fit, point).information[: problem.stop, : problem.stop])
            )
            history.append(problem.log_evidence(fit, point))
            steady = len(history) > _STEADY_STEPS and np.ptp(history[-_STEADY_STEPS:]) < _STEADY_RANGE
            converged = steady and gain < _SMALL_GAIN
            if converged or step == MOST_STEPS:
                break
            prior.update(point, gamma)
            prior.set_sds(np.append(prior.sds[:-1], min(prior.sds[-1], ceiling)))
            least = np.clip(share * gamma[others:-2].max(initial=0), PRUNED, 1.0)
            if (gone := gamma[others:-2] < least).any():
                point = np.delete(point, width + np.flatnonzero(np.repeat(gone, sizes[active] * hidden)))
                active[np.flatnonzero(active)[gone]] = False
                left = inputs[:, np.repeat(active, sizes)]
                problem = _Problem(base, left, sizes[active], hidden, effects[active])
                problem.prior.set_sds(np.delete(prior.sds, others + np.flatnonzero(gone)))
                problem.prior.logdet_gradient, fit = prior.logdet_gradient, problem.expand(point)
        point, damping, gain = problem.climb(point, problem.prior.add_to(fit, point), damping)
    layer, weights = problem.layer(point), np.zeros((inputs.shape[1], hidden))
    weights[np.repeat(active, sizes)] = layer.weights
    sds, counts, kept = np.zeros(len(sizes) + 2), np.zeros(len(sizes) + 2), np.append(active, [True, True])
    sds[kept], counts[kept] = prior.sds[others:], gamma[others:]
    return Trained(
        replace(layer, weights=weights),
        sds,
        counts,
        history[-1],
        bool(converged),
        float(problem.design_effect),
    )
