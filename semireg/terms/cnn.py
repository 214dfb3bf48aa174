"""``cnn(image)``: networks turn each image into a few columns of the regression.

By default every training row gets its columns from a net that did not train on it, and the nets also
predict the covariates from the image. A ridge regression on fixed features does the same, as a second
reader. docs/adjusted-odds-ratios.md says why each is needed.
Torch is imported only when a formula has such a term.
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from semireg.data.table import Table
from semireg.errors import SemiregError
from semireg.families.one_predictor import OnePredictor
from semireg.formula.call import Call, Signature
from semireg.formula.expression import Expression
from semireg.inference.laplace import approximate, row_information
from semireg.inference.methods.base import Run
from semireg.inference.regression import Regression
from semireg.terms.base import TERMS, CallLearner, Columns, Description, FitContext, Learner, Stage, Term
from semireg.util.arrays import Array, spans, torch_device
from semireg.util.notices import Notice
from semireg.util.records import require, unsaved
from semireg.vision.networks.ensemble import Ensemble
from semireg.vision.networks.sharing import Features
from semireg.vision.novelty import ImageProfile
from semireg.vision.reading.form import ImageForm
from semireg.vision.reading.images import read_images, read_training_images
from semireg.vision.reading.lists import (
    Cells,
    ImageLists,
    Inputs,
    all_images,
    as_lists,
    row_digests,
    row_links,
)
from semireg.vision.training.options import VOLUME_SIZE, Options
lazy from semireg.vision.adjustment import last_layer
lazy from semireg.vision.networks.committee import Committee
lazy from semireg.vision.training.fixed_features import read_fixed_features
lazy from semireg.vision.training.members import Members, frozen_features, train_members
lazy from semireg.vision.training.objective import Task
lazy from semireg.vision.training.plan import Plan

JOINT_COMPONENTS = 7
_CONSTANT = 1e-9  # a column whose SD is less than this share of its size varies only by rounding


class ImageParts(NamedTuple):
    """For each image: its weight in its row, and the term's effect if the row had no other."""

    shares: Array
    effects: Array


class CNN(Term, tag="term.cnn"):
    """A fitted ``cnn()`` term. ``fixed`` is the known weight of the nets' score, if it has no posterior.

    ``unread`` and ``learnt_too_little`` are those of its ``LastLayer``. Format 1 stored no ``form``.
    """

    column: str
    covers: str
    ensemble: Ensemble
    fixed: float | None
    profile: ImageProfile
    history: dict[str, Array]
    unread: float = 0.0
    learnt_too_little: bool = False
    form: ImageForm | None = None
    device: str | None = unsaved()

    def validate(self) -> None:
        """The layers are checked when they are built, which needs torch."""
        outputs = self.blocks[0].size if self.blocks else 1
        require((self.fixed is None) == bool(self.blocks), "networks")
        for member in (*self.ensemble.members, *self.ensemble.companions):
            require(member["bias"].shape == member["weight"].shape[1:] == (outputs,), "networks")
        require(self.profile.size == self.ensemble.size, "image statistics")
        require(self._form.shape == self.ensemble.form.shape, "image shapes")

    @property
    def _form(self) -> ImageForm:
        return self.form or ImageForm(self.ensemble.size, guesses_depth=True)

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return ()

    @property
    def image_columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def notices(self) -> tuple[Notice, ...]:
        text = (
            f"too little was learnt from {self.label} for the adjustment to be trusted: the image goes with "
            "the covariates, but its readings have not settled. The other terms may still be confounded by "
            "it. See sensitivity(), and try more rows or a pretrained backbone."
        )
        return (Notice("image_learnt_too_little", text),) if self.learnt_too_little else ()

    def describe(self, gamma: Array) -> list[Description]:
        scale = self._form.scale
        shades = f"; black is {scale.low:g} and white is {scale.high:g}" if scale else ""
        kind = f"what the image says of the outcome, as neural networks read it{shades}"
        return [Description(self.label, kind, self.covers)]

    @cached_property
    def _committee(self) -> Committee:
        return Committee(self.ensemble, torch_device(self.device))

    def on_device(self, device: str) -> Self:
        return replace(self, device=device)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_committee"}

    def read(self, table: Table) -> Inputs:
        """The rows' images as the nets see them."""
        cells = Cells.of(table.raw(self.column), table.rows)
        return cells.gathered(read_images(cells.values, self._form, cells.labels, progress=False))

    def image_digests(self, table: Table) -> Array:
        return row_digests(self.read(table))

    def columns(self, table: Table) -> Columns:
        width = self.width
        if not table.size:
            return Columns(np.empty((0, width)), novelty=np.empty(0))
        images = self.read(table)
        outputs, novelty = self._committee.outputs(images), self.profile.score(images)
        if self.fixed is not None:
            offsets, none = self.fixed * outputs[..., 0], outputs[..., 1:]
            return Columns(none[0], offsets.mean(0), members=none, novelty=novelty, member_offsets=offsets)
        members = np.pad(outputs, ((0, 0), (0, 0), (0, width - outputs.shape[2])))
        return Columns(members.mean(0), members=members, novelty=novelty)

    def parts(self, inputs: Inputs, weights: Array) -> ImageParts:
        """``weights`` are those of the term's columns."""
        lists = as_lists(inputs)
        if not len(lists):
            return ImageParts(np.empty(0), np.empty(0))
        effects = self._committee.outputs(lists.images).mean(0) @ self._direction(weights)
        return ImageParts(self._committee.shares(lists), effects)

    def saliency(self, inputs: Inputs, weights: Array) -> Array:
        """How strongly each pixel of each image moves the term's effect."""
        return self._committee.saliency(inputs, self._direction(weights))

    def _direction(self, weights: Array) -> Array:
        """What the nets' outputs are multiplied by."""
        return weights[: self.blocks[0].size] if self.fixed is None else np.array([self.fixed])


@TERMS.register
@dataclass(frozen=True)
class CNNLearner(CallLearner):
    name = "cnn"
    signature = Signature(role="image")
    stage = Stage.IMAGE
    serves_all_predictors = True

    label: str
    column: str
    options: Options
    table: Table

    @classmethod
    def from_call(cls, call: Call, table: Table) -> Self:
        column = call.only_argument().column
        if column is None:
            raise SemiregError(f"{call.label} takes the plain name of a column of images, as in cnn(image).")
        defaults = Options(size=VOLUME_SIZE) if call.options.get("volume") else Options()
        options = Options(**call.settings(**asdict(defaults)))
        options.check(call.label)
        return cls(call.label, column, options, table)

    def load(self, progress: bool) -> Learner:
        options, plan = self.options, Plan.of(self.options)
        window = None if options.window is None else (float(options.window[0]), float(options.window[1]))
        cells = Cells.of(self.table.raw(self.column), self.table.rows)
        images, form = read_training_images(
            cells.values, options.size, options.volume, window, cells.labels, progress
        )
        inputs = cells.gathered(images)
        return _LoadedLearner(self.label, self.column, plan.options, self.table, plan, inputs, form)

    def learn(self, context: FitContext) -> FitContext:
        return self.load(context.run.progress).learn(context)


# A dataclass evaluates its annotations, which would import torch; an alias is evaluated only on demand.
type _Plan = Plan


@dataclass(frozen=True)
class _LoadedLearner(CNNLearner):
    """With its backbone fetched and every image read."""

    plan: _Plan
    images: Inputs
    form: ImageForm

    @cached_property
    def image_digests(self) -> Array:
        return row_digests(self.images)

    @cached_property
    def image_links(self) -> Array:
        return row_links(self.images) if isinstance(self.images, ImageLists) else self.image_digests

    @property
    def memorises(self) -> bool:
        return self.options.last_layer != "held_out"

    def shared_features(self, run: Run) -> tuple[Features, ...]:
        if not self.options.frozen:
            return ()
        images = all_images(self.images)
        values = frozen_features(self.plan, images, torch_device(run.device), run.progress)
        return (Features.of(self.options.backbone, self.plan.encoder.views, images, values),)

    def learn(self, context: FitContext) -> FitContext:
        regression, run = replace(context.regression, groupings=()), context.run
        mode, kept, device = self.options.last_layer, self.plan.members, torch_device(run.device)
        if mode == "fixed" and (
            regression.family.multi_predictor or isinstance(regression.family, OnePredictor)
        ):
            raise SemiregError(
                f"last_layer='fixed' in {self.label} is for a model with one linear predictor."
            )
        task = _task(regression, context, predict_covariates=mode == "held_out")

        def train(plan: Plan) -> Members:
            return train_members(
                plan, self.images, task, context.groups, run.seed, run.device, run.progress, run.n_jobs
            )

        members = train(self.plan)
        if companion := self.plan.companion:
            members = last_layer.with_companions(members, train(companion), task, regression)
        if mode == "held_out":
            second = read_fixed_features(
                self.plan, self.images, task, members, run.seed, device, run.progress
            )
            layer = last_layer.held_out(members, second, task, regression, kept, device)
        else:
            layer = last_layer.joint(members, JOINT_COMPONENTS if mode == "joint" else 0, device)
        values, unit = layer.columns, regression.effect_scale
        block = last_layer.prior(self.label, values, regression)
        is_fixed = mode == "fixed"
        term = CNN(
            label=self.label,
            column=self.column,
            covers=_covers(mode, block.size, kept),
            blocks=() if is_fixed else (block,),
            ensemble=layer.ensemble.first(kept),
            fixed=unit if is_fixed else None,
            profile=ImageProfile.learn(self.images, context.groups, run.seed),
            history={name: losses[:kept] for name, losses in members.history.items()},
            unread=layer.unread,
            learnt_too_little=layer.learnt_too_little,
            form=self.form,
            device=None if run.device is None else str(run.device),
        )
        return context.add(term, Columns(values[:, 1:], unit * values[:, 0]) if is_fixed else Columns(values))


def _task(regression: Regression, context: FitContext, predict_covariates: bool) -> Task:
    """What the nets learn, starting from the fit without the image."""
    mode = approximate(regression, bayesian=True).mode
    weights, aux = np.split(mode, [regression.width])
    covariates, offset = _covariates(context, weights), np.atleast_2d(regression.link(mode))
    targets = covariates if predict_covariates else covariates[:, :0]
    family, response, unit = regression.family, regression.response, regression.effect_scale
    information = unit**2 * np.atleast_2d(row_information(regression, mode)).sum(1) / response.count
    return Task(family, response, offset, covariates, targets, aux, unit, information)


def _covariates(context: FitContext, weights: Array) -> Array:
    """The linear columns and the fitted curve of each smooth or tabular net, with mean 0 and SD 1."""
    linear, first = len(context.linear_inputs), context.regression.membership[0]
    columns = [context.regression.design[:, :linear][:, first[:linear]]]
    for (term, own), span in zip(context.learnt, spans(t.width for t, _ in context.learnt), strict=True):
        if term.width and span.start >= linear and not term.image_columns:
            columns.append(np.atleast_2d(own.offset).sum(0) + own.values @ weights[span])
    values = np.column_stack(columns)
    values = values[:, values.std(0) > _CONSTANT * np.abs(values).max(0)]
    return (values - values.mean(0)) / values.std(0)


def _covers(mode: str, width: int, members: int) -> str:
    nets = "1 network" if members == 1 else f"{members} networks"
    if mode == "held_out":
        weights = "1 weight" if width == 1 else f"{width} weights"
        return f"the last layer ({weights}), fitted on held-out rows; not the {nets} below it"
    caution = "so the linear coefficients' intervals can miss"
    if mode == "joint":
        return f"the last layer ({width} weights), fitted on the rows that trained the {nets}, {caution}"
    return f"none of it; the output of {nets} is taken as known, {caution}"
