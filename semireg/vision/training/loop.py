"""Train networks beside the linear terms, and judge each on rows that it does not train on."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, zip_longest

import numpy as np
import torch

from semireg.errors import SemiregError
from semireg.util.arrays import Array
from semireg.vision.networks.augment import augmented, draw_changes
from semireg.vision.networks.ensemble import Weights
from semireg.vision.networks.hardware import (
    Feed,
    low_precision,
    own_stream,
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
from semireg.vision.training.replay import Replayer
from semireg.vision.training.stopping import Stopping

_MOST_TOGETHER = 8  # small nets on one GPU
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
    recipe, feed = jobs[0].recipe, Feed(jobs[0].inputs, device)

    def attempt(group: Sequence[Job], batch: int) -> list[Trained]:
        with (
            seeded(group[0].seed + 1, device),
            repeatable(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            return _train([_Run(job, batch, feed) for job in group], advance)

    trained = []
    for group in batched(
        jobs, _MOST_TOGETHER if device.type == "cuda" and recipe.together else 1, strict=False
    ):
        trained += within_memory(partial(attempt, group), recipe.batch, least=SMALLEST_BATCH)
    return trained


def _train(runs: list[_Run], advance: Callable[[int], object]) -> list[Trained]:
    """The runs take their steps in turn. A GPU does them at once, since each has a stream of its own."""
    active = runs
    while active:
        for _ in zip_longest(*(run.epoch() for run in active)):
            pass
        for run in active:
            run.judge()
            advance(1 + (run.recipe.epochs - len(run.training) if run.stopping.is_due else 0))
        active = [run for run in active if not run.stopping.is_due]
    return [run.result() for run in runs]


def _optimisers(
    model: Parameters, recipe: Recipe, precision: torch.dtype | None
) -> list[torch.optim.Optimizer]:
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
    adam = torch.optim.AdamW(
        groups, betas=_ADAM_BETAS, weight_decay=0.0, fused=True, capturable=network.weight.is_cuda
    )
    return [adam, Muon(by_muon, precision)] if by_muon else [adam]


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
        with seeded(job.seed):
            self.model = Parameters(job.build(), job.task).to(device).train()
        self.average = copy.deepcopy(self.model).eval()
        self.averaged, self.current = (
            [value for value in model.state_dict().values() if value.is_floating_point()]
            for model in (self.average, self.model)
        )
        self.loss = Loss(job.task, recipe, device)
        self.total = torch.zeros((), dtype=torch.float32, device=device)  # of this epoch's losses
        self.precision = low_precision(device) if recipe.mixed_precision else None
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision == torch.float16)
        self.optimisers = _optimisers(self.model, recipe, self.precision)
        # The rates are tensors, so that a recorded step follows them.
        groups = [group for optimiser in self.optimisers for group in optimiser.param_groups]
        self.peak_rates = tensor(np.array([group["lr"] for group in groups], np.float32), device)
        self.rates = self.peak_rates.clone()
        for group, rate in zip(groups, self.rates, strict=True):
            group["lr"] = rate
        self.replay = Replayer(recipe.replay and device.type == "cuda")
        self.stopping = Stopping(recipe, job.groups[self.held_out])
        self.training: list[float] = []
        self.kept: dict[str, torch.Tensor] | None = None
        self.on_stream = own_stream(device)

    def epoch(self) -> Iterator[None]:
        """Use each row once, in batches of nearly equal size. Yields once a step is under way."""
        recipe, total = self.recipe, self.steps * self.recipe.epochs
        with self.on_stream():
            batches = self.feed.batches(self.rng.permutation(self.rows), self.steps)
            drawn = draw_changes(
                recipe.augment, recipe.shift, self.steps, self.most_images, self.feed.side, self.rng
            )
            changes = tensor(drawn, self.feed.device)
        for change in changes:
            warm_up = (self.step + 1) / min(total / _WARM_UP_PARTS, _LONGEST_WARM_UP)
            with self.on_stream():
                torch.mul(self.peak_rates, min(warm_up, 1 - self.step / total), out=self.rates)
                rows, inputs, *membership = next(batches)
                self.replay(self._update, rows, inputs, change, *membership)
                share = _AVERAGED_PARTS / (self.step + _AVERAGED_PARTS)
                torch.foreach.lerp_(self.averaged, self.current, share)
            self.step += 1
            yield

    def _update(
        self, rows: torch.Tensor, inputs: torch.Tensor, change: torch.Tensor, membership: Membership = None
    ) -> None:
        inputs = inputs if self.recipe.augment == "none" else augmented(inputs, change)
        outputs = self.model.network(inputs, membership, self.precision)
        losses, *gradients = self.loss(self.model, outputs, rows)
        by_outputs, self.model.slopes.grad, self.model.aux.grad = self.scaler.scale(gradients)
        outputs.backward(by_outputs)
        for optimiser in self.optimisers:
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        self.total += losses.sum()

    @torch.no_grad()
    def judge(self) -> None:
        """Score the averaged network on the held-out rows, and keep its weights if they are the best yet."""
        network = self.average.network
        with self.on_stream():
            batches = self.feed.batches(self.held_out, math.ceil(len(self.held_out) / (2 * self.batch)))
            places, parts = zip(
                *((rows, network(*x, precision=self.precision)) for rows, *x in batches), strict=True
            )
            rows, outputs = torch.cat(places), torch.cat(parts)
            losses = [self.loss(self.average, by * outputs, rows).losses for by in self.recipe.shrinks]
            finite = np.nan_to_num(torch.stack(losses).cpu().double().numpy(), nan=np.inf, posinf=np.inf)
            if self.stopping.is_best(outputs.cpu().numpy(), finite):
                self.kept = copy.deepcopy(network.state_dict())
            self.training.append(float(self.total) / len(self.rows))
            self.total.zero_()

    def result(self) -> Trained:
        if self.kept is None or self.stopping.outputs is None:
            raise SemiregError(
                "The network's loss was not finite after its first epoch. Look for extreme outcomes or "
                "offsets, and check that the backbone gives finite numbers."
            )
        with self.on_stream():
            weights = {name: value.cpu().numpy().copy() for name, value in self.kept.items()}
        held_out = self.stopping.outputs.astype(np.float64)
        return Trained(weights, held_out, np.array(self.training), np.array(self.stopping.losses))


def state(module: torch.nn.Module) -> Weights:
    """A copy of the module's weights and buffers."""
    return {name: value.cpu().numpy().copy() for name, value in module.state_dict().items()}
