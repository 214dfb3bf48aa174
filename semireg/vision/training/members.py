"""Split the rows into folds, and train one network for each through joblib."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import joblib
import numpy as np
import torch

from semireg.errors import SemiregError
from semireg.util.arrays import Array, Device, torch_device
from semireg.util.parallel import results_of
from semireg.util.progress import bar
from semireg.vision.networks import backbones
from semireg.vision.networks.committee import apply
from semireg.vision.networks.ensemble import Ensemble
from semireg.vision.networks.hardware import spread
from semireg.vision.networks.layers import Network, Standardise
from semireg.vision.networks.patches import Patches
from semireg.vision.networks.sharing import recall
from semireg.vision.networks.texture import Texture
from semireg.vision.reading.form import ImageForm
from semireg.vision.reading.images import Images
from semireg.vision.reading.lists import ImageLists, Inputs, all_images, arranged_like
from semireg.vision.training.loop import Job, Trained, state, train
from semireg.vision.training.objective import Task
from semireg.vision.training.plan import Plan

FEWEST_FOLDS = 3  # with two, each net would see only half of the rows
_PIXELS_FOR_SCALE = 2**21  # from which the channels' means and SDs are estimated
JOINT_FOLDS = 10  # a joint fit holds rows out only to decide when to stop


@dataclass(frozen=True)
class Members:
    """The trained nets, with their "training" and "validation" losses, (members, epochs), NaN padded.

    ``held_out``, (rows, outputs), gives each row the outputs of the net that did not train on it; a
    joint fit does not fill it. ``inputs`` is what the nets read: images, or the frozen features.
    ``groups`` numbers the sets of rows that stay in one fold.
    """

    ensemble: Ensemble
    history: dict[str, Array]
    held_out: Array
    inputs: Inputs
    groups: Array


def assign_folds(y: Array, groups: Array, folds: int, rng: np.random.Generator) -> Array:
    """Each row's fold. Whole groups take turns in the order of their mean outcome, which stratifies by it."""
    means = np.bincount(groups, y) / np.bincount(groups)
    order = np.lexsort((rng.random(len(means)), means))
    fold = np.empty(len(means), np.intp)
    fold[order] = np.arange(len(means)) % folds
    return fold[groups]


def frozen_features(plan: Plan, images: Images, device: torch.device, progress: bool) -> Array:
    if (known := recall(plan.options.backbone, plan.encoder.views, images)) is not None:
        return known
    return apply(copy.deepcopy(plan.encoder).eval().to(device), images, device, progress)


def train_members(
    plan: Plan,
    images: Inputs,
    task: Task,
    groups: Array | None,
    seed: int,
    device: Device,
    progress: bool,
    n_jobs: int | None,
) -> Members:
    rng = np.random.default_rng(seed)
    groups = np.arange(len(images)) if groups is None else np.unique(groups, return_inverse=True)[1]
    crossed = plan.options.last_layer == "held_out"
    count = max(plan.members, FEWEST_FOLDS) if crossed else plan.members
    folds = min(count if crossed else JOINT_FOLDS, int(groups.max()) + 1)
    if folds < FEWEST_FOLDS:
        raise SemiregError(
            f"cnn() judges each network on rows that it has not seen, so it needs at least {FEWEST_FOLDS} "
            f"groups or rows, and there are {folds}. Let groups= name the patient or the lesion."
        )
    fold = assign_folds(task.response.value, groups, folds, rng)
    recipe = plan.recipe(len(images) - len(images) // folds, len(all_images(images)) / len(images))

    inputs, shared = images, None
    if plan.options.frozen:
        inputs = arranged_like(
            images, frozen_features(plan, all_images(images), torch_device(device), progress)
        )
        shared = state(plan.encoder)
    body = _body_maker(plan, all_images(inputs), rng)
    build = partial(_network, body, plan.features, task.outputs, isinstance(inputs, ImageLists))
    jobs = [
        Job(build, inputs, task, recipe, fold == number % folds, groups, own_seed)
        for number, own_seed in enumerate(rng.integers(2**31, size=count).tolist())
    ]
    if joblib.effective_n_jobs(n_jobs) == 1:
        with bar("Training networks", count * recipe.epochs, progress) as shown:
            nets = train(jobs, torch_device(device), shown.update)
    else:
        nets = _in_parallel(jobs, device, progress, n_jobs)

    held_out = np.zeros((len(images), task.outputs))
    for job, net in zip(jobs, nets, strict=True):
        held_out[job.held_out] = net.held_out
    weights = tuple(net.weights for net in nets)
    history = {
        "training": _padded([net.training for net in nets]),
        "validation": _padded([net.validation for net in nets]),
    }
    options, channels = plan.options, all_images(images).shape[-1]
    ensemble = Ensemble(options.backbone, options.size, plan.encoder.views, shared, weights, plan.textured)
    turned = crossed and recipe.augment == "dihedral"
    ensemble = replace(ensemble, channels=channels, volume=options.volume, turned=turned)
    return Members(ensemble, history, held_out, inputs, groups)


def _padded(curves: list[Array]) -> Array:
    longest = max(len(curve) for curve in curves)
    return np.array([np.pad(curve, (0, longest - len(curve)), constant_values=np.nan) for curve in curves])


def _in_parallel(jobs: list[Job], device: Device, progress: bool, n_jobs: int | None) -> list[Trained]:
    calls = (partial(_on_worker, job, device, number) for number, job in enumerate(jobs))
    nets = []
    with bar("Training networks", len(jobs), progress) as shown:
        for net in results_of(calls, n_jobs, batch_size=1):
            nets.append(net)
            shown.update(1)
    return nets


def _on_worker(job: Job, device: Device, number: int) -> Trained:
    """The worker may be another machine, so it chooses its own device if the caller named none."""
    return train([job], spread(torch_device(device), number))[0]


def _network(body: Callable[[], torch.nn.Module], features: int, outputs: int, attends: bool) -> Network:
    return Network(body(), features, outputs, attends)


def _body_maker(plan: Plan, inputs: Images, rng: np.random.Generator) -> Callable[[], torch.nn.Module]:
    """A picklable maker of untrained bodies, with the inputs' scale where no pretrained net sets it."""
    if plan.options.frozen:
        # Features that hardly vary are not blown up to the others' size.
        sd = inputs[:].std(0, dtype=np.float64)
        scale = Standardise(inputs[:].mean(0, dtype=np.float64), sd + 0.1 * sd.mean() + 1e-12)
        return partial(copy.deepcopy, scale)
    if not backbones.is_own(plan.options.backbone):
        return partial(copy.deepcopy, plan.encoder)
    count = min(max(_PIXELS_FOR_SCALE // math.prod(inputs.shape[1:-1]), 8), len(inputs))
    sample = inputs[np.sort(rng.choice(len(inputs), count, replace=False))]
    pixels = sample.reshape(-1, sample.shape[-1])
    scale = Standardise(pixels.mean(0, np.float64), pixels.std(0, np.float64) + 1)
    patches = None
    if plan.textured:
        texture = Texture(plan.options.size, sample.shape[-1])
        patches = texture.patches(scale(torch.tensor(sample)).movedim(-1, 1))
    return partial(_fresh, plan, scale, patches)


def _fresh(plan: Plan, scale: Standardise, patches: Patches | None) -> torch.nn.Module:
    form = ImageForm(plan.options.size, len(scale.mean), plan.options.volume)
    encoder = backbones.encoder(plan.options.backbone, form, textured=plan.textured)
    encoder.standardise = copy.deepcopy(scale)
    for layer in encoder.modules():
        if isinstance(layer, Texture) and patches is not None:
            layer.draw_filters(patches)
    return encoder
