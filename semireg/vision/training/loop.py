"""Train one network beside the linear terms, and judge it on rows that it does not train on."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from semireg.errors import SemiregError
from semireg.util.arrays import Array, chunks
from semireg.vision.networks.augment import augmented
from semireg.vision.networks.hardware import feeder, low_precision, repeatable, seeded, within_memory
from semireg.vision.networks.layers import Network
from semireg.vision.reading.images import Images
from semireg.vision.training.muon import Muon, ParameterGroup, matrices, relative
from semireg.vision.training.objective import Loss, Parameters, Task
from semireg.vision.training.recipe import Recipe

_SMALLEST_BATCH = 4  # it never splits into a single row, which batch norm refuses
_ADAM_BETAS, _WEIGHT_DECAY = (0.9, 0.99), 0.05
_SLOPE_RATE = 0.02
# Adam moves every weight by about its rate, so the head's rate is this over its number of features.
_HEAD_RATE, _NARROWEST_HEAD = 0.6, 32
_FIXED_MUON_RATE = 2  # as a multiple of Adam's
# A relative step is this share of a matrix's size. One that starts at zero counts as this many Adam steps.
_RELATIVE_MUON_STEP, _LEAST_SIZE = 0.005, 25
_WARM_UP_PARTS, _LONGEST_WARM_UP = 20, 100  # the warm-up takes one such part of the steps, or this many
_AVERAGED_PARTS = 6  # the running average spans about the last such part, so any epoch is a good one to keep


@dataclass(frozen=True)
class Job:
    """One network's work. It trains on the rows outside the mask ``held_out``."""

    build: Callable[[], Network]
    inputs: Images
    task: Task
    recipe: Recipe
    held_out: Array
    groups: Array
    seed: int


@dataclass(frozen=True)
class Trained:
    """A network's weights, its outputs on its held-out rows, and its mean loss in each epoch."""

    weights: dict[str, Array]
    held_out: Array
    training: Array
    validation: Array


def train(job: Job, device: torch.device, advance: Callable[[int], object] = lambda _: None) -> Trained:
    """``advance`` hears of finished epochs."""

    def attempt(batch: int) -> Trained:
        with seeded(job.seed, device), repeatable(), torch.inference_mode(False), torch.enable_grad():
            return _train(job, _Run(job, batch, device), advance)

    return within_memory(attempt, job.recipe.batch, least=_SMALLEST_BATCH)


def _optimisers(
    model: Parameters, recipe: Recipe, precision: torch.dtype | None
) -> list[torch.optim.Optimizer]:
    network = model.network
    body = [weight for weight in network.body.parameters() if weight.requires_grad]
    by_muon: list[ParameterGroup] = []
    if recipe.muon == "fixed":
        by_muon = [
            {"params": [weight for weight in body if weight.ndim == 4], "lr": _FIXED_MUON_RATE * recipe.rate}
        ]
    elif recipe.muon == "relative":
        by_muon = [
            relative(weight, _RELATIVE_MUON_STEP, least=_LEAST_SIZE * recipe.rate)
            for weight in matrices(network.body)
        ]
    taken = {id(weight) for group in by_muon for weight in group["params"]}
    others = [weight for weight in body if id(weight) not in taken]
    groups: list[ParameterGroup] = [
        {"params": others, "lr": recipe.rate, "weight_decay": _WEIGHT_DECAY},
        {
            "params": [network.weight, network.bias],
            "lr": _HEAD_RATE / max(len(network.weight), _NARROWEST_HEAD),
        },
        {"params": [model.slopes, model.aux], "lr": _SLOPE_RATE},
    ]
    fused = network.weight.device.type in ("cpu", "cuda")
    adam = torch.optim.AdamW(groups, betas=_ADAM_BETAS, weight_decay=0.0, fused=fused)
    return [adam, Muon(by_muon, precision)] if by_muon else [adam]


class _Run:
    """Steps with a warm-up and a linear decay, and a running average of the weights."""

    def __init__(self, job: Job, batch: int, device: torch.device) -> None:
        network, recipe = job.build(), job.recipe
        self.recipe, self.rows, self.batch = recipe, np.flatnonzero(~job.held_out), batch
        self.rng = np.random.default_rng(job.seed)
        self.model = Parameters(network, job.task).to(device).train()
        self.average = copy.deepcopy(self.model).eval()
        self.pairs = [
            [value for value in model.state_dict().values() if value.is_floating_point()]
            for model in (self.average, self.model)
        ]
        self.feed, self.loss = feeder(job.inputs, device), Loss(job.task, recipe, device)
        self.precision = low_precision(device) if recipe.mixed_precision else None
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision == torch.float16)
        self.steps, self.step = math.ceil(len(self.rows) / batch), 0
        self.optimisers = _optimisers(self.model, recipe, self.precision)
        self.rates = [(group, group["lr"]) for each in self.optimisers for group in each.param_groups]

    def epoch(self) -> float:
        """Use each row once, in batches of nearly equal size, and return the mean loss."""
        total = sum(
            self._update(rows) for rows in np.array_split(self.rng.permutation(self.rows), self.steps)
        )
        return float(total) / len(self.rows)

    def _update(self, rows: Array) -> torch.Tensor:
        total = self.steps * self.recipe.epochs
        schedule = min((self.step + 1) / min(total / _WARM_UP_PARTS, _LONGEST_WARM_UP), 1 - self.step / total)
        for group, rate in self.rates:
            group["lr"] = schedule * rate
        outputs = self.model.network(
            augmented(self.feed(rows), self.recipe.augment, self.recipe.shift, self.rng), self.precision
        )
        losses, *gradients = self.loss(self.model, outputs, rows)
        by_outputs, self.model.slopes.grad, self.model.aux.grad = self.scaler.scale(gradients)
        outputs.backward(by_outputs)
        for optimiser in self.optimisers:
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        torch.foreach.lerp_(self.pairs[0], self.pairs[1], _AVERAGED_PARTS / (self.step + _AVERAGED_PARTS))
        self.step += 1
        return losses.sum()

    @torch.no_grad()
    def judge(self, rows: Array) -> tuple[Array, Array]:
        """The averaged network's outputs on these rows, and its losses, (shrinks, rows)."""
        parts = chunks(len(rows), 2 * self.batch)
        outputs = torch.cat([self.average.network(self.feed(rows[part]), self.precision) for part in parts])
        shrunk = [by * outputs for by in self.recipe.shrinks]
        losses = torch.stack([self.loss(self.average, each, rows).losses for each in shrunk])
        return outputs.cpu().numpy(), np.nan_to_num(losses.cpu().numpy(), nan=np.inf, posinf=np.inf)


def _train(job: Job, run: _Run, advance: Callable[[int], object]) -> Trained:
    recipe, rows = job.recipe, np.flatnonzero(job.held_out)
    codes = np.unique(job.groups[rows], return_inverse=True)[1]
    training, validation = [], []
    weights, best = None, 0
    # Each held-out group takes its outputs from the epoch that is best for the other groups. Letting
    # it vote on its own epoch would leak its outcome, and in a small study noise would seem to fit.
    chosen, lowest = None, np.full(codes.max() + 1, np.inf)
    for epoch in range(recipe.epochs):
        training.append(run.epoch())
        outputs, losses = run.judge(rows)
        validation.append(losses.mean(1).min())
        advance(1)
        if not np.isfinite(validation[-1]):
            break
        others = np.min([each.sum() - np.bincount(codes, each) for each in losses if each.max() < np.inf], 0)
        better = (others <= lowest)[codes, None]
        chosen = np.where(better, outputs, outputs if chosen is None else chosen)
        lowest = np.minimum(lowest, others)
        if recipe.keep_last or validation[-1] <= validation[best]:
            best, weights = epoch, state(run.average.network)
        elif epoch - best >= recipe.patience:
            break
    advance(recipe.epochs - len(training))
    if weights is None or chosen is None:
        raise SemiregError(
            "The network's loss was not finite after its first epoch. Look for extreme outcomes or "
            "offsets, and check that the backbone gives finite numbers."
        )
    return Trained(weights, chosen.astype(np.float64), np.array(training), np.array(validation))


def state(module: torch.nn.Module) -> dict[str, Array]:
    """A copy of the module's weights and buffers."""
    return {name: value.cpu().numpy().copy() for name, value in module.state_dict().items()}
