"""The second reader of an image: ridge regression on features that no label has shaped.

It predicts what the nets predict. It reads some traits better, and where it differs from them, something is
unread.
"""

from dataclasses import dataclass

import numpy as np
import torch

from semireg.util.arrays import Array
from semireg.vision.networks import backbones
from semireg.vision.networks.committee import apply
from semireg.vision.networks.ensemble import Ridge
from semireg.vision.networks.layers import row_means
from semireg.vision.networks.patches import PatchFeatures, learn_filters
from semireg.vision.reading.lists import Inputs, all_images, arranged_like
from semireg.vision.training import ridge
from semireg.vision.training.loop import state
from semireg.vision.training.members import Members, assign_folds, frozen_features
from semireg.vision.training.objective import Task
from semireg.vision.training.plan import Plan


@dataclass(frozen=True)
class RidgeReadings:
    """The reader, with a set of weights for each of the nets, and its held-out (rows, outputs).

    ``components``, (rows, components), are the centred features times ``loadings``.
    """

    ridge: Ridge
    held_out: Array
    components: Array
    loadings: Array


def read_fixed_features(
    plan: Plan, inputs: Inputs, task: Task, members: Members, seed: int, device: torch.device, progress: bool
) -> RidgeReadings:
    rng, images = np.random.default_rng([seed, 1]), all_images(inputs)
    filters, bias = learn_filters(images, rng)
    features, pretrained = apply(PatchFeatures(filters, bias).to(device), images, device), None
    # A frozen backbone's features are left to the nets, so that the two readers stay unlike.
    if not (plan.options.frozen or backbones.is_own(plan.options.backbone)):
        features = np.hstack([features, frozen_features(plan, images, device, progress)])
        pretrained = state(plan.encoder)
    if len(images) > len(inputs):
        features = apply(row_means, arranged_like(inputs, features), device)
    mean, loadings, components = ridge.principal_components(features, rng)

    groups = members.groups
    fold = assign_folds(task.response.value, groups, min(ridge.FOLDS, int(groups.max()) + 1), rng)
    fits = (
        ridge.cross_fit(components, task.working_residuals(), fold, beside=task.covariates),
        ridge.cross_fit(components, task.targets, fold),
    )
    weights = loadings @ np.concatenate([fit.weights for fit in fits], axis=2)
    for_each_net = weights[np.arange(len(members.ensemble.members)) % len(weights)].astype(np.float32)
    return RidgeReadings(
        Ridge(filters, bias, pretrained, mean, for_each_net),
        np.hstack([fit.held_out for fit in fits]),
        components,
        loadings,
    )
