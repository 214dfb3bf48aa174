"""Train networks beside the linear terms, and judge each on rows that it does not train on."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from semireg.errors import SemiregError
from semireg.util.arrays import Array
from semireg.vision.networks.augment import augmented, draw_changes
from semireg.vision.networks.ensemble import Weights
from semireg.vision.networks.hardware import (
    Feed,
    low_precision,
    repeatable,
    seeded,
    tensor,
    within_memory,
)
from semireg.vision.networks.layers import Membership, Network
from semireg.vision.reading.lists import Inputs
from semireg.vision.training.muon import Muon, ParameterGroup, matrices, relative
from semireg.vision.training.objective import Loss, Parameters, Task
from semireg.vision.training.recipe import SMALLEST_BATCH, Recipe
from semireg.vision.training.stopping import Stopping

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
    inputs: Inputs
    task: Task
    recipe: Recipe
    held_out: Array
    groups: Array
    seed: int


@dataclass(frozen=True)
class Trained:
    """A network's weights, its outputs on its held-out rows, and its mean loss in each epoch."""

    weights: Weights
    held_out: Array
    training: Array
    validation: Array


def train(
    jobs: Sequence[Job], device: torch.device, advance: Callable[[int], object] = lambda _: None
) -> list[Trained]:
    """The jobs differ only in their folds and seeds. ``advance`` hears of finished epochs."""
    feed = Feed(jobs[0].inputs, device)

    def attempt(job: Job, batch: int) -> Trained:
        with seeded(job.seed, device), repeatable(), torch.inference_mode(False), torch.enable_grad():
            run = _Run(job, batch, feed)
            while not run.stopping.is_due:
                run.epoch()
                run.judge()
                advance(1)
        advance(job.recipe.epochs - len(run.training))
        return run.result()

    return [within_memory(partial(attempt, job), job.recipe.batch, least=SMALLEST_BATCH) for job in jobs]


def _optimisers(model: Parameters, recipe: Recipe) -> list[torch.optim.Optimizer]:
    network = model.network
    body = [weight for weight in network.body.parameters() if weight.requires_grad]
    by_muon: list[ParameterGroup] = []
    if recipe.muon == "fixed":
        by_muon = [
            {"params": [weight for weight in body if weight.ndim >= 4], "lr": _FIXED_MUON_RATE * recipe.rate}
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
            "params": list(network.parameters(recurse=False)),
            "lr": _HEAD_RATE / max(len(network.weight), _NARROWEST_HEAD),
        },
        {"params": [model.slopes, model.aux], "lr": _SLOPE_RATE},
    ]
    adam = torch.optim.AdamW(groups, betas=_ADAM_BETAS, weight_decay=0.0, fused=True)
    return [adam, Muon(by_muon)] if by_muon else [adam]


class _Run:
    """One net's steps, with a warm-up and a linear decay, and a running average of its weights.

    An epoch's rows and random changes are drawn ahead and sent to the device once, so no step waits for it.
    """

    def __init__(self, job: Job, batch: int, feed: Feed) -> None:
        device, recipe = feed.device, job.recipe
        self.recipe, self.batch, self.feed = recipe, batch, feed
        self.rows, self.held_out = np.flatnonzero(~job.held_out), np.flatnonzero(job.held_out)
        self.most_images = feed.most_images(batch)
        self.rng = np.random.default_rng(job.seed)
        self.steps, self.step = math.ceil(len(self.rows) / batch), 0
        self.model = Parameters(job.build(), job.task).to(device).train()
        self.average = copy.deepcopy(self.model).eval()
        self.averaged, self.current = (
            [value for value in model.state_dict().values() if value.is_floating_point()]
            for model in (self.average, self.model)
        )
        self.loss = Loss(job.task, recipe, device)
        self.precision = low_precision(device) if recipe.mixed_precision else None
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision == torch.float16)
        self.optimisers = _optimisers(self.model, recipe)
        self.rates = [(group, group["lr"]) for each in self.optimisers for group in each.param_groups]
        self.stopping = Stopping(recipe, job.groups[self.held_out])
        self.training: list[float] = []
        self.kept: Weights | None = None

    def epoch(self) -> None:
        """Use each row once, in batches of nearly equal size."""
        recipe, feed, last = self.recipe, self.feed, self.steps * self.recipe.epochs
        batches = feed.batches(self.rng.permutation(self.rows), self.steps)
        drawn = draw_changes(recipe.augment, recipe.shift, self.steps, self.most_images, feed.side, self.rng)
        losses = []
        for (rows, inputs, *membership), change in zip(batches, tensor(drawn, feed.device), strict=True):
            warm_up = (self.step + 1) / min(last / _WARM_UP_PARTS, _LONGEST_WARM_UP)
            for group, rate in self.rates:
                group["lr"] = rate * min(warm_up, 1 - self.step / last)
            losses.append(self._update(rows, inputs, change, *membership))
            torch.foreach.lerp_(self.averaged, self.current, _AVERAGED_PARTS / (self.step + _AVERAGED_PARTS))
            self.step += 1
        self.training.append(float(torch.cat(losses).mean()))

    def _update(
        self, rows: torch.Tensor, inputs: torch.Tensor, change: torch.Tensor, membership: Membership = None
    ) -> torch.Tensor:
        inputs = inputs if self.recipe.augment == "none" else augmented(inputs, change)
        outputs = self.model.network(inputs, membership, self.precision)
        losses, *gradients = self.loss(self.model, outputs, rows)
        by_outputs, self.model.slopes.grad, self.model.aux.grad = self.scaler.scale(gradients)
        outputs.backward(by_outputs)
        for optimiser in self.optimisers:
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        return losses

    @torch.no_grad()
    def judge(self) -> None:
        """Score the averaged network on the held-out rows, and keep its weights if they are the best yet."""
        network = self.average.network
        batches = self.feed.batches(self.held_out, math.ceil(len(self.held_out) / (2 * self.batch)))
        outputs = torch.cat([network(*inputs, precision=self.precision) for _, *inputs in batches])
        rows = tensor(self.held_out, self.feed.device)
        losses = [self.loss(self.average, by * outputs, rows).losses for by in self.recipe.shrinks]
        finite = np.nan_to_num(torch.stack(losses).cpu().double().numpy(), nan=np.inf, posinf=np.inf)
        if self.stopping.is_best(outputs.cpu().numpy(), finite):
            self.kept = state(network)

    def result(self) -> Trained:
        if self.kept is None or self.stopping.outputs is None:
            raise SemiregError(
                "The network's loss was not finite after its first epoch. Look for extreme outcomes or "
                "offsets, and check that the backbone gives finite numbers."
            )
        held_out = self.stopping.outputs.astype(np.float64)
        return Trained(self.kept, held_out, np.array(self.training), np.array(self.stopping.losses))


def state(module: torch.nn.Module) -> Weights:
    """A copy of the module's weights and buffers."""
    return {name: value.cpu().numpy().copy() for name, value in module.state_dict().items()}
