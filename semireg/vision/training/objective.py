"""What a network minimises: minus the model's log-likelihood, plus its error in predicting the covariates."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from semireg.families.base import Family, LogLikelihood
from semireg.families.response import Response
from semireg.util.arrays import Array, Tensor
from semireg.vision.networks.hardware import tensor
from semireg.vision.networks.layers import Network
from semireg.vision.training.recipe import Recipe


@dataclass(frozen=True)
class Task:
    """``y ~ family(offset + effect_scale * (covariates @ slopes + scores))``.

    ``offset`` holds the fit without the image, so the slopes and the scores start at zero, and the
    family's parameters at ``aux``. The first outputs are the scores, one for each linear predictor, and
    ``offset`` has a row for each. Further outputs predict ``targets``, (rows, targets). ``information`` is
    what a row tells about each score: the likelihood's mean curvature.
    """

    family: Family
    response: Response
    offset: Array
    covariates: Array
    targets: Array
    aux: Array
    effect_scale: float
    information: Array

    @property
    def scores(self) -> int:
        return len(self.offset)

    @property
    def outputs(self) -> int:
        return self.scores + self.targets.shape[1]

    def working_residuals(self) -> Array:
        """What scores of zero leave of the outcome, in their units: (rows, scores)."""
        found = _likelihood(self.family, self.response.column(), self.offset.T, self.aux)
        weights = self.response.weights / self.response.weights.mean()
        return self.effect_scale * found.by_eta * weights[:, None] / self.information


def _likelihood(family: Family, response: Response, eta: Tensor, aux: Tensor) -> LogLikelihood:
    """For ``eta`` and its derivative as (rows, predictors)."""
    if not family.multi_predictor:
        return family.log_likelihood(response, eta, aux[:, None])
    found = family.log_likelihood(response, eta.T[..., None], aux[:, None])
    return found._replace(by_eta=found.by_eta[..., 0].T)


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
        self.slopes = torch.nn.Parameter(
            torch.zeros(task.covariates.shape[1], task.scores, dtype=torch.float32)
        )
        self.aux = torch.nn.Parameter(torch.tensor(task.aux, dtype=torch.float32))


class Loss:
    """The loss on any rows. Its gradients come from the family's own derivatives."""

    def __init__(self, task: Task, recipe: Recipe, device: torch.device) -> None:
        self.family, self.effect_scale = task.family, task.effect_scale
        # Neither many targets nor rare events may let the targets' gradients drown the outcome's.
        share = min(3 * math.sqrt(task.information.sum()), 1) / math.sqrt(max(task.targets.shape[1], 1))
        self.weight = recipe.target_weight * share
        self.judge_targets = recipe.judge_targets
        # Float64, because an outcome or an offset may be large beside its spread. Apple's GPUs lack it.
        device = torch.device("cpu") if device.type == "mps" else device
        columns = np.column_stack([task.offset.T, task.covariates, task.targets]).astype(np.float64)
        self.columns = tensor(columns, device)
        response = task.response.times(np.array(1 / task.response.weights.mean()))
        self.response = response.map(lambda array: tensor(array.astype(np.float64), device))
        self.widths = [task.scores, task.covariates.shape[1], task.targets.shape[1]]

    @torch.no_grad()
    def __call__(self, model: Parameters, outputs: torch.Tensor, rows: torch.Tensor) -> LossAndGradients:
        home, device = outputs.device, self.columns.device
        rows = rows.to(device)
        outputs, slopes, aux = (each.to(device).double() for each in (outputs, model.slopes, model.aux))
        offset, covariates, targets = self.columns[rows].split(self.widths, 1)
        scores, response = self.widths[0], self.response.column(rows)
        eta = offset + self.effect_scale * (outputs[:, :scores] + covariates @ slopes)
        likelihood, weights = _likelihood(self.family, response, eta, aux), response.weights
        errors = outputs[:, scores:] - targets
        by_targets = self.weight * weights * errors
        by_eta = -self.effect_scale * weights * likelihood.by_eta
        of_targets = (errors * by_targets).sum(1) / 2 if self.judge_targets else 0.0
        results = (
            of_targets - (weights * likelihood.value)[:, 0],
            torch.cat([by_eta, by_targets], 1) / len(rows),
            covariates.T @ by_eta / len(rows),
            -torch.cat(likelihood.aux_totals(weights[:, 0])) / len(rows) if len(aux) else aux,
        )
        return LossAndGradients(*(result.float().to(home) for result in results))
