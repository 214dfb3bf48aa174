"""``cnn(image)``: networks turn each image into a few columns of the regression.

By default every training row gets its columns from a net that did not train on it, and the nets also
predict the linear covariates from the image. docs/adjusted-odds-ratios.md says why both are needed.
Torch is imported only when a formula has such a term.
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.formula.call import Call
from semireg.inference.laplace import approximate
from semireg.inference.regression import Block, Regression
from semireg.terms.base import Columns, FitContext, Learner
from semireg.util.arrays import Array, torch_device
from semireg.util.records import Record
from semireg.vision.adjustment.regression_calibration import calibration, gain, unflattened
from semireg.vision.networks.ensemble import Ensemble
from semireg.vision.novelty import ImageProfile
from semireg.vision.reading.images import Images, read_images
from semireg.vision.training.options import Options

if TYPE_CHECKING:
    from semireg.vision.networks.committee import Committee
    from semireg.vision.training.loop import Task
    from semireg.vision.training.plan import Plan

# The score's weight is near 1 and the other columns have SDs below 1, so this hardly shrinks them.
# Shrinking them would hand part of the image's effect back to the covariates.
PRIOR_SD = 2.5
JOINT_COMPONENTS = 7
DOUBT = 0.75  # the SD of the correction for unread confounding, as a share of its size
NEGLIGIBLE = 0.15  # of a standard error; such doubt would widen an interval by 1%


class CNN(Record, tag="term.cnn"):
    """A fitted ``cnn()`` term. ``fixed`` is the known weight of the nets' score, if it has no posterior."""

    label: str
    column: str
    covers: str
    blocks: tuple[Block, ...]
    ensemble: Ensemble
    fixed: float | None
    profile: ImageProfile
    history: dict[str, Array]

    def validate(self) -> None:
        outputs = self.blocks[0].size if self.fixed is None and self.blocks else 1
        shapes = {np.shape(weights.get("bias", ())) for weights in self.ensemble.members}
        if shapes != {(outputs,)} or (self.fixed is None) != bool(self.blocks):
            raise SemiregError(f"it is damaged: the networks of {self.label} do not fit its weights.")

    @property
    def kind(self) -> str:
        return "complex intercept"

    @cached_property
    def _committee(self) -> Committee:
        from semireg.vision.networks.committee import Committee

        return Committee(self.ensemble, torch_device(None))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_committee"}

    def _read(self, table: Table) -> Images:
        return read_images(table.raw(self.column), self.ensemble.size, table.rows, progress=False)

    def columns(self, table: Table) -> Columns:
        width = sum(block.size for block in self.blocks)
        if not table.size:
            return Columns(np.empty((0, width)), novelty=np.empty(0))
        images = self._read(table)
        outputs, novelty = self._committee.outputs(images), self.profile.score(images)
        if self.fixed is not None:
            offsets, none = self.fixed * outputs[..., 0], outputs[..., 1:]
            return Columns(none[0], offsets.mean(0), members=none, novelty=novelty, member_offsets=offsets)
        members = np.pad(outputs, ((0, 0), (0, 0), (0, width - outputs.shape[2])))
        return Columns(members.mean(0), members=members, novelty=novelty)

    def saliency(self, table: Table, weights: Array) -> tuple[Array, Array]:
        """The images as the nets see them, and how strongly each pixel moves the term's effect."""
        images = np.array(self._read(table)[:])
        if not table.size:
            return images, np.empty(images.shape[:3])
        weights = weights[: self.blocks[0].size] if self.fixed is None else np.array([self.fixed])
        return images, self._committee.saliency(images, weights)


def prepare(call: Call, table: Table, progress: bool) -> Learner:
    """Check the options, fetch the backbone and read every image, so that no mistake waits for training."""
    column = call.only_argument().column
    if column is None:
        raise SemiregError(f"{call.label} takes the plain name of a column of images, as in cnn(image).")
    options = Options(**call.settings(**asdict(Options())))
    options.check(call.label)
    from semireg.vision.training.plan import Plan

    plan = Plan.of(options)
    return _Learner(
        call.label, column, plan, read_images(table.raw(column), options.size, table.rows, progress)
    )


@dataclass(frozen=True)
class _Learner:
    label: str
    column: str
    plan: Plan
    images: Images

    def learn(self, context: FitContext) -> tuple[CNN, Columns]:
        from semireg.vision.adjustment import last_layer
        from semireg.vision.training.members import train_members

        regression, mode = replace(context.regression, group=None), self.plan.options.last_layer
        task, device = _task(regression, context.sources, mode == "held_out"), torch_device(context.device)
        members = train_members(
            self.plan,
            self.images,
            task,
            context.groups,
            context.seed,
            device,
            context.progress,
            context.n_jobs,
        )
        if mode == "held_out":
            residuals = task.family.score(task.y[:, None], task.offset[:, None], task.aux[:, None]).eta
            ensemble, values = last_layer.held_out(members, residuals[:, 0])
        else:
            ensemble, values = last_layer.joint(members, JOINT_COMPONENTS if mode == "joint" else 0, device)
        blocks: tuple[Block, ...] = (Block(self.label, values.shape[1], PRIOR_SD * regression.unit),)
        part, kept = Columns(values), self.plan.members
        if mode == "fixed":
            part, blocks = Columns(values[:, 1:], regression.unit * values[:, 0]), ()
        elif mode == "held_out":
            repeated = last_layer.repeated(ensemble, members.inputs, device)
            ensemble = last_layer.mixed(ensemble, *_for_the_mean(regression, blocks, values, repeated, kept))
            if task.targets.size:
                part, blocks = _corrected(regression, blocks[0], values, task.targets, repeated)
        term = CNN(
            label=self.label,
            column=self.column,
            covers=_covers(mode, values.shape[1], kept),
            blocks=blocks,
            ensemble=replace(ensemble, members=ensemble.members[:kept]),
            fixed=regression.unit if mode == "fixed" else None,
            profile=ImageProfile.learn(self.images, context.groups, context.seed),
            history={name: losses[:kept] for name, losses in members.history.items()},
        )
        return term, part


def _for_the_mean(
    regression: Regression, blocks: tuple[Block, ...], values: Array, repeated: Array, kept: int
) -> tuple[Array, Array]:
    """The mixing and shift that suit the members' mean to weights fitted on single, noisier readings."""
    mode = approximate(regression.extend(values, 0.0, blocks), bayesian=True).mode
    others, weights, aux = np.split(mode, [regression.width, regression.width + values.shape[1]])
    mixing, effect = gain(values, repeated, kept), values @ weights
    # What the gain adds to the effect's variance is the noise that averaging removes.
    sd = np.sqrt(max(effect @ (values @ mixing @ weights - effect) / len(effect), 0))
    rest = regression.offset + regression.design @ others
    factor, shift = unflattened(regression.family, rest, effect, aux, sd)
    return factor * mixing, shift * np.linalg.pinv(weights[None])[:, 0]


def _corrected(
    regression: Regression, block: Block, values: Array, covariates: Array, repeated: Array
) -> tuple[Columns, tuple[Block, ...]]:
    """Calibrate the columns for what the nets fail to read, and allow for doubt about that correction.

    The doubt enters as a column that competes with the covariate, under a prior as wide as the doubt.
    It widens that coefficient's interval and leaves its estimate alone; on new rows it is zero.
    """
    residuals, slopes = calibration(values, covariates, repeated)
    values = values + residuals @ slopes
    fit = approximate(regression.extend(values, 0.0, (block,)), bayesian=True)
    doubt = DOUBT * np.abs(slopes @ fit.mode[regression.width : regression.width + block.size])
    to_covariates = np.linalg.lstsq(covariates, regression.design[:, : len(regression.centre)])[0]
    linear = fit.covariance[: to_covariates.shape[1], : to_covariates.shape[1]]
    matters = doubt**2 > NEGLIGIBLE**2 * (to_covariates @ linear * to_covariates).sum(1)
    if not matters.any():
        return Columns(values), (block,)
    allowance = Block(f"{block.name} unread", int(matters.sum()), regression.unit)
    extra = (residuals * doubt / regression.unit)[:, matters]
    return Columns(np.hstack([values, extra])), (block, allowance)


def _task(regression: Regression, sources: tuple[frozenset[str], ...], predict_covariates: bool) -> Task:
    """What the nets learn, starting from the fit without the image."""
    from semireg.vision.training.loop import Task

    weights, aux = np.split(approximate(regression, bayesian=True).mode, [regression.width])
    linear = regression.design[:, : len(sources)]
    linear = linear[:, np.ptp(linear, axis=0) > 0]
    covariates = (linear - linear.mean(0)) / linear.std(0)
    offset = regression.offset + regression.design @ weights
    targets = covariates if predict_covariates else covariates[:, :0]
    family, y, unit = regression.family, regression.y, regression.unit
    information = unit**2 * float(family.curvature(y[:, None], offset[:, None], aux[:, None]).mean())
    return Task(family, y, offset, covariates, targets, aux, unit, information)


def _covers(mode: str, width: int, members: int) -> str:
    nets = "1 network" if members == 1 else f"{members} networks"
    if mode == "held_out":
        weights = "1 weight" if width == 1 else f"{width} weights"
        return f"the last layer ({weights}), fitted on held-out rows; not the {nets} below it"
    caution = "so the linear coefficients' intervals can miss"
    if mode == "joint":
        return f"the last layer ({width} weights), fitted on the rows that trained the {nets}, {caution}"
    return f"none; the output of {nets} is taken as known, {caution}"
