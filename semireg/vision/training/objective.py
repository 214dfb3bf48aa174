"""What a network minimises: minus the model's log-likelihood, plus its error in predicting the covariates."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from semireg.families.base import Family
from semireg.families.response import Response
from semireg.util.arrays import Array
from semireg.vision.networks.hardware import tensor
from semireg.vision.networks.layers import Network
from semireg.vision.training.recipe import Recipe


@dataclass(frozen=True)
class Task:
    """``y ~ family(offset + effect_scale * (covariates @ slopes + first output))``.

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
    effect_scale: float
    information: float

    def working_residuals(self) -> Array:
        """What a first output of zero leaves of the outcome, in that output's units: (rows, 1)."""
        found = self.family.log_likelihood(self.response.column(), self.offset[:, None], self.aux[:, None])
        return self.effect_scale * found.by_eta / self.information


class LossAndGradients(NamedTuple):
    """Each row's loss, and the gradients of their mean."""

    losses: torch.Tensor
    by_outputs: torch.Tensor
    by_slopes: torch.Tensor
    by_aux: torch.Tensor


class Parameters(torch.nn.Module):
    """The network with the slopes and family parameters that train beside it."""

    def __init__(self, network: Network, task: Task) -> None:
        super().__init__()
        self.network = network
        self.slopes = torch.nn.Parameter(torch.zeros(task.covariates.shape[1], dtype=torch.float32))
        self.aux = torch.nn.Parameter(torch.tensor(task.aux, dtype=torch.float32))


class Loss:
    """The loss on any rows. Its gradients come from the family's own derivatives."""

    def __init__(self, task: Task, recipe: Recipe, device: torch.device) -> None:
        self.family, self.effect_scale = task.family, task.effect_scale
        # Neither many targets nor rare events may let the targets' gradients drown the outcome's.
        share = min(3 * math.sqrt(task.information), 1) / math.sqrt(max(task.targets.shape[1], 1))
        self.weight = recipe.target_weight * share
        self.judge_targets = recipe.judge_targets
        # Float64, because an outcome or an offset may be large beside its spread. Apple's GPUs lack it.
        device = torch.device("cpu") if device.type == "mps" else device
        columns = np.column_stack([task.offset, task.covariates, task.targets]).astype(np.float64)
        self.columns = tensor(columns, device)
        self.response = task.response.map(lambda array: tensor(array.astype(np.float64), device))
        self.widths = [1, task.covariates.shape[1], task.targets.shape[1]]

    @torch.no_grad()
    def __call__(self, model: Parameters, outputs: torch.Tensor, rows: torch.Tensor) -> LossAndGradients:
        home, device = outputs.device, self.columns.device
        rows = rows.to(device)
        outputs, slopes, aux = (each.to(device).double() for each in (outputs, model.slopes, model.aux))
        offset, covariates, targets = self.columns[rows].split(self.widths, 1)
        eta = offset + self.effect_scale * (outputs[:, :1] + covariates @ slopes[:, None])
        likelihood = self.family.log_likelihood(self.response.column(rows), eta, aux[:, None])
        errors = outputs[:, 1:] - targets
        by_targets = self.weight * errors
        by_eta = -self.effect_scale * likelihood.by_eta
        of_targets = (errors * by_targets).sum(1) / 2 if self.judge_targets else 0.0
        results = (
            of_targets - likelihood.value[:, 0],
            torch.cat([by_eta, by_targets], 1) / len(rows),
            (covariates * by_eta).mean(0),
            -torch.stack([part.mean() for part in likelihood.by_aux]) if likelihood.by_aux else aux,
        )
        return LossAndGradients(*(result.float().to(home) for result in results))
