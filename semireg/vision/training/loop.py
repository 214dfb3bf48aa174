"""Train one network beside the linear terms, and judge it on rows that it does not train on."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from semireg.errors import SemiregError
from semireg.families.base import Family
from semireg.families.response import Response
from semireg.util.arrays import Array, chunks
from semireg.vision.networks.augment import augmented
from semireg.vision.networks.hardware import feeder, low_precision, repeatable, seeded, tensor, within_memory
from semireg.vision.networks.layers import Network
from semireg.vision.training.muon import Muon, matrices, relative

type Levelling = Literal["fixed", "relative"] | None


@dataclass(frozen=True)
class Task:
    """``y ~ family(offset + unit * (covariates @ slopes + first output))``.

    ``offset`` holds the fit without the image, so the slopes and the output start at zero, and the
    family's parameters at ``aux``. Further outputs predict ``targets``, (rows, outputs - 1).
    ``information`` is what a row tells about the first output: the likelihood's mean curvature.
    """

    family: Family
    response: Response
    offset: Array
    covariates: Array
    targets: Array
    aux: Array
    unit: float
    information: float


@dataclass(frozen=True)
class Recipe:
    """How to train. ``patient`` runs every epoch; ``keep_last`` keeps the last one and not the best.

    ``orthogonal`` says how the weight matrices step: None leaves them to Adam, "fixed" gives all one
    rate and "relative" goes by each one's size. An epoch is judged with its score multiplied by the
    best of ``shrinks``.
    """

    epochs: int
    batch: int
    rate: float
    target_weight: float
    orthogonal: Levelling
    shrinks: tuple[float, ...]
    augment: str
    mixed: bool
    patient: bool
    keep_last: bool


@dataclass(frozen=True)
class Job:
    """One network's work. It trains on the rows outside the mask ``held_out``."""

    build: Callable[[], Network]
    inputs: Any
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


class _Objective(torch.nn.Module):
    """The network with the slopes and family parameters that train beside it."""

    def __init__(self, network: Network, task: Task) -> None:
        super().__init__()
        self.network = network
        self.slopes = torch.nn.Parameter(torch.zeros(task.covariates.shape[1], dtype=torch.float32))
        self.aux = torch.nn.Parameter(torch.tensor(task.aux, dtype=torch.float32))


class _Loss:
    """Minus the log-likelihood, plus the weighted squared error of the predicted covariates."""

    def __init__(self, task: Task, recipe: Recipe, device: torch.device) -> None:
        self.family, self.unit = task.family, task.unit
        # Neither many targets nor rare events may let the targets' gradients drown the outcome's.
        share = min(3 * math.sqrt(task.information), 1) / math.sqrt(max(task.targets.shape[1], 1))
        self.weight = recipe.target_weight * share
        # Float64, because an outcome or an offset may be large beside its spread.
        columns = np.column_stack([task.offset, task.covariates, task.targets]).astype(np.float64)
        self.columns = tensor(columns, device)
        self.response = task.response.map(lambda array: tensor(array.astype(np.float64), device))
        self.widths = [1, task.covariates.shape[1], task.targets.shape[1]]

    @torch.no_grad()
    def __call__(self, model: _Objective, outputs: torch.Tensor, rows: Array) -> tuple[torch.Tensor, ...]:
        """Each row's loss, and the gradient of their mean by the outputs, slopes and ``aux``."""
        places = tensor(rows, outputs.device)
        offset, covariates, targets = self.columns[places].split(self.widths, 1)
        eta = offset + self.unit * (outputs[:, :1] + covariates @ model.slopes.double()[:, None])
        score = self.family.log_likelihood(self.response.column(places), eta, model.aux.double()[:, None])
        errors = outputs[:, 1:] - targets
        by_targets = self.weight * errors
        by_eta = -self.unit * score.by_eta
        by_aux = -torch.stack([part.mean() for part in score.by_aux]) if score.by_aux else model.aux
        return (
            (errors * by_targets).sum(1) / 2 - score.value[:, 0],
            (torch.cat([by_eta, by_targets], 1) / len(rows)).float(),
            (covariates * by_eta).mean(0).float(),
            by_aux.float().clone(),
        )


def train(job: Job, device: torch.device, advance: Callable[[int], Any] = lambda _: None) -> Trained:
    """``advance`` hears of finished epochs."""

    def attempt(batch: int) -> Trained:
        with seeded(job.seed, device), repeatable(), torch.inference_mode(False), torch.enable_grad():
            return _train(job, _Run(job, batch, device), advance)

    # Batches of at least 4 never split into a single row, which batch norm refuses.
    return within_memory(attempt, job.recipe.batch, least=4)


def _optimisers(model: _Objective, recipe: Recipe, precision: torch.dtype | None) -> list[Any]:
    network = model.network
    body = [weight for weight in network.body.parameters() if weight.requires_grad]
    levelled: list[dict[str, Any]] = []
    if recipe.orthogonal == "fixed":
        levelled = [{"params": [weight for weight in body if weight.ndim == 4], "lr": 2 * recipe.rate}]
    elif recipe.orthogonal == "relative":
        # A matrix that starts at zero must still move.
        levelled = [relative(weight, 0.005, least=25 * recipe.rate) for weight in matrices(network.body)]
    taken = {id(weight) for group in levelled for weight in group["params"]}
    others = [weight for weight in body if id(weight) not in taken]
    groups = [
        {"params": others, "lr": recipe.rate, "weight_decay": 0.05},
        # Adam moves every weight by about its rate, so a wide head needs a smaller one.
        {"params": [network.weight, network.bias], "lr": 0.6 / max(len(network.weight), 32)},
        {"params": [model.slopes, model.aux], "lr": 0.02},
    ]
    fused = network.weight.device.type in ("cpu", "cuda")
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.0, fused=fused)
    return [adam, Muon(levelled, precision)] if levelled else [adam]


class _Run:
    """Steps with a warm-up and a linear decay, and a running average of the weights."""

    def __init__(self, job: Job, batch: int, device: torch.device) -> None:
        network, recipe = job.build(), job.recipe
        self.recipe, self.rows, self.batch = recipe, np.flatnonzero(~job.held_out), batch
        self.rng = np.random.default_rng(job.seed)
        self.model = _Objective(network, job.task).to(device).train()
        self.average = copy.deepcopy(self.model).eval()
        self.pairs = [
            [value for value in model.state_dict().values() if value.is_floating_point()]
            for model in (self.average, self.model)
        ]
        self.feed, self.loss = feeder(job.inputs, device), _Loss(job.task, recipe, device)
        self.precision = low_precision(device) if recipe.mixed else None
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
        pace = min((self.step + 1) / min(total / 20, 100), 1 - self.step / total)
        for group, rate in self.rates:
            group["lr"] = pace * rate
        outputs = self.model.network(
            augmented(self.feed(rows), self.recipe.augment, self.rng), self.precision
        )
        losses, *gradients = self.loss(self.model, outputs, rows)
        by_outputs, self.model.slopes.grad, self.model.aux.grad = self.scaler.scale(gradients)
        outputs.backward(by_outputs)
        for optimiser in self.optimisers:
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        # The average spans about the last sixth of the steps, so any epoch is a good place to stop.
        torch.foreach.lerp_(self.pairs[0], self.pairs[1], 6 / (self.step + 6))
        self.step += 1
        return losses.sum()

    @torch.no_grad()
    def judge(self, rows: Array) -> tuple[Array, Array]:
        """The averaged network's outputs on these rows, and its losses, (shrinks, rows)."""
        parts = chunks(len(rows), 2 * self.batch)
        outputs = torch.cat([self.average.network(self.feed(rows[part]), self.precision) for part in parts])
        shrunk = [torch.cat([by * outputs[:, :1], outputs[:, 1:]], 1) for by in self.recipe.shrinks]
        losses = torch.stack([self.loss(self.average, each, rows)[0] for each in shrunk])
        return outputs.cpu().numpy(), np.nan_to_num(losses.cpu().numpy(), nan=np.inf, posinf=np.inf)


def _train(job: Job, run: _Run, advance: Callable[[int], Any]) -> Trained:
    recipe, rows = job.recipe, np.flatnonzero(job.held_out)
    codes = np.unique(job.groups[rows], return_inverse=True)[1]
    patience = max(5, math.ceil(100 / run.steps))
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
        elif not recipe.patient and epoch - best >= patience:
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
