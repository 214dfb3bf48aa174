"""``cnn(image)``: networks turn each image into a few columns of the regression.

By default every training row gets its columns from a net that did not train on it, and the nets also
predict the linear covariates from the image. docs/adjusted-odds-ratios.md says why both are needed.
Torch is imported only when a formula has such a term.
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from semireg.data.digests import image_digests
from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.formula.call import Call, Signature
from semireg.formula.expression import Expression
from semireg.inference.laplace import approximate
from semireg.inference.methods.base import Run
from semireg.inference.regression import Block, Regression
from semireg.terms.base import TERMS, CallLearner, Columns, Description, FitContext, Learner, Stage, Term
from semireg.util.arrays import Array, torch_device
from semireg.util.records import require
from semireg.vision.adjustment.regression_calibration import calibration, gain, unflattened
from semireg.vision.networks.ensemble import Ensemble
from semireg.vision.networks.sharing import Features
from semireg.vision.novelty import ImageProfile
from semireg.vision.reading.images import Images, read_images
from semireg.vision.training.options import Options
lazy from semireg.vision.adjustment import last_layer
lazy from semireg.vision.networks.committee import Committee
lazy from semireg.vision.training.loop import Task
lazy from semireg.vision.training.members import frozen_features, train_members
lazy from semireg.vision.training.plan import Plan

# The score's weight is near 1 and the other columns have SDs below 1, so this hardly shrinks them.
# Shrinking them would hand part of the image's effect back to the covariates.
PRIOR_SD = 2.5
JOINT_COMPONENTS = 7
DOUBT = 0.75  # the SD of the correction for unread confounding, as a share of its size
NEGLIGIBLE = 0.15  # of a standard error; such doubt would widen an interval by 1%


class CNN(Term, tag="term.cnn"):
    """A fitted ``cnn()`` term. ``fixed`` is the known weight of the nets' score, if it has no posterior."""

    column: str
    covers: str
    ensemble: Ensemble
    fixed: float | None
    profile: ImageProfile
    history: dict[str, Array]

    def validate(self) -> None:
        """The layers are checked when they are built, which needs torch."""
        outputs = self.blocks[0].size if self.blocks else 1
        require((self.fixed is None) == bool(self.blocks), "networks")
        for member in self.ensemble.members:
            require(member["bias"].shape == member["weight"].shape[1:] == (outputs,), "networks")
        require(self.profile.size == self.ensemble.size, "image statistics")

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return ()

    @property
    def image_columns(self) -> tuple[str, ...]:
        return (self.column,)

    def describe(self, gamma: Array) -> list[Description]:
        return [Description(self.label, "complex intercept", self.covers)]

    @cached_property
    def _committee(self) -> Committee:
        return Committee(self.ensemble, torch_device(None))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_committee"}

    def _read(self, table: Table) -> Images:
        return read_images(table.raw(self.column), self.ensemble.size, table.rows, progress=False)

    def image_digests(self, table: Table) -> Array:
        return image_digests(self._read(table))

    def columns(self, table: Table) -> Columns:
        width = self.width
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


@TERMS.register
@dataclass(frozen=True)
class CNNLearner(CallLearner):
    name = "cnn"
    signature = Signature(role="image")
    stage = Stage.IMAGE

    label: str
    column: str
    options: Options
    table: Table

    @classmethod
    def from_call(cls, call: Call, table: Table) -> Self:
        column = call.only_argument().column
        if column is None:
            raise SemiregError(f"{call.label} takes the plain name of a column of images, as in cnn(image).")
        options = Options(**call.settings(**asdict(Options())))
        options.check(call.label)
        return cls(call.label, column, options, table)

    def load(self, progress: bool) -> Learner:
        plan = Plan.of(self.options)
        images = read_images(self.table.raw(self.column), self.options.size, self.table.rows, progress)
        return _LoadedLearner(self.label, self.column, self.options, self.table, plan, images)

    def learn(self, context: FitContext) -> FitContext:
        return self.load(context.run.progress).learn(context)


# A dataclass evaluates its annotations, which would import torch; an alias is evaluated only on demand.
type _Plan = Plan


@dataclass(frozen=True)
class _LoadedLearner(CNNLearner):
    """With its backbone fetched and every image read."""

    plan: _Plan
    images: Images

    @cached_property
    def image_digests(self) -> Array:
        return image_digests(self.images)

    @property
    def memorises(self) -> bool:
        return self.options.last_layer != "held_out"

    def shared_features(self, run: Run) -> tuple[Features, ...]:
        if not self.options.frozen:
            return ()
        values = frozen_features(self.plan, self.images, torch_device(run.device), run.progress)
        return (Features.of(self.options.backbone, self.plan.encoder.views, self.images, values),)

    def learn(self, context: FitContext) -> FitContext:
        regression, mode = replace(context.regression, group=None), self.plan.options.last_layer
        task, device = (
            _task(regression, context.linear_inputs, mode == "held_out"),
            torch_device(context.run.device),
        )
        members = train_members(
            self.plan,
            self.images,
            task,
            context.groups,
            context.run.seed,
            device,
            context.run.progress,
            context.run.n_jobs,
        )
        if mode == "held_out":
            residuals = task.family.log_likelihood(
                task.response.column(), task.offset[:, None], task.aux[:, None]
            ).by_eta
            ensemble, values = last_layer.held_out(members, residuals[:, 0])
        else:
            ensemble, values = last_layer.joint(members, JOINT_COMPONENTS if mode == "joint" else 0, device)
        blocks: tuple[Block, ...] = (Block(self.label, values.shape[1], PRIOR_SD * regression.effect_scale),)
        part, kept = Columns(values), self.plan.members
        if mode == "fixed":
            part, blocks = Columns(values[:, 1:], regression.effect_scale * values[:, 0]), ()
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
            fixed=regression.effect_scale if mode == "fixed" else None,
            profile=ImageProfile.learn(self.images, context.groups, context.run.seed),
            history={name: losses[:kept] for name, losses in members.history.items()},
        )
        return context.add(term, part)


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
    to_covariates = np.linalg.lstsq(covariates, regression.design[:, regression.layout.linear])[0]
    linear = fit.covariance[: to_covariates.shape[1], : to_covariates.shape[1]]
    matters = doubt**2 > NEGLIGIBLE**2 * (to_covariates @ linear * to_covariates).sum(1)
    if not matters.any():
        return Columns(values), (block,)
    allowance = Block(f"{block.name} unread", int(matters.sum()), regression.effect_scale)
    extra = (residuals * doubt / regression.effect_scale)[:, matters]
    return Columns(np.hstack([values, extra])), (block, allowance)


def _task(regression: Regression, sources: tuple[frozenset[str], ...], predict_covariates: bool) -> Task:
    """What the nets learn, starting from the fit without the image."""
    weights, aux = np.split(approximate(regression, bayesian=True).mode, [regression.width])
    linear = regression.design[:, : len(sources)]
    linear = linear[:, np.ptp(linear, axis=0) > 0]
    covariates = (linear - linear.mean(0)) / linear.std(0)
    offset = regression.offset + regression.design @ weights
    targets = covariates if predict_covariates else covariates[:, :0]
    family, response, unit = regression.family, regression.response, regression.effect_scale
    information = unit**2 * float(family.curvature(response.column(), offset[:, None], aux[:, None]).mean())
    return Task(family, response, offset, covariates, targets, aux, unit, information)


def _covers(mode: str, width: int, members: int) -> str:
    nets = "1 network" if members == 1 else f"{members} networks"
    if mode == "held_out":
        weights = "1 weight" if width == 1 else f"{width} weights"
        return f"the last layer ({weights}), fitted on held-out rows; not the {nets} below it"
    caution = "so the linear coefficients' intervals can miss"
    if mode == "joint":
        return f"the last layer ({width} weights), fitted on the rows that trained the {nets}, {caution}"
    return f"none; the output of {nets} is taken as known, {caution}"
