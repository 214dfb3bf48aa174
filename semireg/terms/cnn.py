"""``cnn(image)``: networks turn each image into a few columns of the regression.

By default every training row gets its columns from a net that did not train on it, and the nets also
predict the linear covariates from the image. docs/adjusted-odds-ratios.md says why both are needed.
Torch is imported only when a formula has such a term.
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from semireg.arrays import Array, torch_device
from semireg.errors import SemiregError
from semireg.language.call import Call
from semireg.numerics.laplace import approximate
from semireg.numerics.regression import Block, Regression
from semireg.records import record
from semireg.table import Table
from semireg.terms.base import Columns, Learner, Study
from semireg.vision.ensemble import Ensemble
from semireg.vision.novelty import ImageProfile
from semireg.vision.options import Options
from semireg.vision.reading import Images, read_images

if TYPE_CHECKING:
    from semireg.vision.inference import Committee
    from semireg.vision.plan import Plan
    from semireg.vision.training import Task

# The score's weight is near 1 and the other columns have SDs below 1, so this hardly shrinks them.
# Shrinking them would hand part of the image's effect back to the covariates.
PRIOR_SD = 2.5
LEVEL_SD = 10.0


@record
class CNN:
    """A fitted ``cnn()`` term. ``fixed`` is the known weight of the nets' score, if it has no posterior.

    In a formula without an intercept the term supplies one: ``level``, plus a column of ones.
    """

    label: str
    column: str
    covers: str
    blocks: tuple[Block, ...]
    ensemble: Ensemble
    fixed: float | None
    level: float | None
    profile: ImageProfile
    history: dict[str, Array]

    @property
    def kind(self) -> str:
        return "complex intercept"

    @cached_property
    def _committee(self) -> "Committee":
        from semireg.vision.inference import Committee

        return Committee(self.ensemble, torch_device(None))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_committee"}

    def _read(self, table: Table) -> Images:
        return read_images(table.raw(self.column), self.ensemble.size, table.rows, progress=False)

    def columns(self, table: Table) -> Columns:
        if not table.size:
            return Columns(np.empty((0, sum(block.size for block in self.blocks))), novelty=np.empty(0))
        images = self._read(table)
        outputs = self._committee.outputs(images)
        result = self.arrange(outputs.mean(0))
        members = np.stack([self.arrange(part).values for part in outputs]) if len(outputs) > 1 else None
        return replace(result, members=members, novelty=self.profile.score(images))

    def arrange(self, outputs: Array) -> Columns:
        """The columns and offset that go with the nets' outputs, (rows, outputs)."""
        values, offset = (
            (outputs, 0.0) if self.fixed is None else (outputs[:, 1:], self.fixed * outputs[:, 0])
        )
        if self.level is None:
            return Columns(values, offset)
        return Columns(np.column_stack([values, np.ones(len(values))]), offset + self.level)

    def saliency(self, table: Table, weights: Array) -> tuple[Array, Array]:
        """The images as the nets see them, and how strongly each pixel moves the term's effect."""
        images = np.array(self._read(table)[:])
        if not table.size:
            return images, np.empty(images.shape[:3])
        weights = weights if self.level is None else weights[:-1]
        weights = weights if self.fixed is None else np.append(self.fixed, weights)
        return images, self._committee.saliency(images, weights)


def prepare(call: Call, table: Table, progress: bool) -> Learner:
    """Check the options, fetch the backbone and read every image, so that no mistake waits for training."""
    column = call.only_argument().column
    if column is None:
        raise SemiregError(f"{call.label} takes the plain name of a column of images, as in cnn(image).")
    options = Options(**call.settings(**asdict(Options())))
    options.check(call.label)
    from semireg.vision.plan import Plan

    plan = Plan.of(options)
    return _Learner(
        call.label, column, plan, read_images(table.raw(column), options.size, table.rows, progress)
    )


@dataclass(frozen=True)
class _Learner:
    label: str
    column: str
    plan: "Plan"
    images: Images

    def learn(self, study: Study) -> tuple[CNN, Columns]:
        from semireg.vision import last_layer
        from semireg.vision.members import train_members

        regression, mode = replace(study.regression, group=None), self.plan.options.last_layer
        unit, level = regression.unit, _missing_level(regression)
        level_blocks = () if level is None else (Block(f"{self.label} level", 1, LEVEL_SD * unit),)
        if level is not None:
            regression = regression.extend(np.ones((len(regression.y), 1)), level, level_blocks)
        task = _task(regression, study.sources, predict_covariates=mode == "held_out")
        device = torch_device(study.device)
        members = train_members(
            self.plan, self.images, task, study.groups, study.seed, device, study.progress, study.n_jobs
        )
        ensemble, outputs = last_layer.columns(self.plan, members, device)
        width = 0 if mode == "fixed" else outputs.shape[1]
        term = CNN(
            label=self.label,
            column=self.column,
            covers=_covers(mode, width, len(members.nets)),
            blocks=((Block(self.label, width, PRIOR_SD * unit),) if width else ()) + level_blocks,
            ensemble=ensemble,
            fixed=unit if mode == "fixed" else None,
            level=level,
            profile=ImageProfile.learn(self.images, study.groups, study.seed),
            history={
                "training": _padded([net.training for net in members.nets]),
                "validation": _padded([net.validation for net in members.nets]),
            },
        )
        return term, term.arrange(outputs)


def _missing_level(regression: Regression) -> float | None:
    """The outcome's level on the link scale, if no combination of the columns so far is constant."""
    design = regression.design
    weights = np.linalg.lstsq(design.T @ design, design.sum(0))[0]
    if np.allclose(design @ weights, 1, atol=1e-4):
        return None
    return float(regression.family.level(regression.y, regression.offset))


def _task(regression: Regression, sources: tuple[frozenset[str], ...], predict_covariates: bool) -> "Task":
    """What the nets learn, starting from the fit without the image."""
    from semireg.vision.training import Task

    weights, aux = np.split(approximate(regression, bayesian=True).mode, [regression.width])
    linear = regression.design[:, : len(sources)]
    linear = linear[:, np.ptp(linear, axis=0) > 0]
    covariates = (linear - linear.mean(0)) / linear.std(0)
    offset = regression.offset + regression.design @ weights
    targets = covariates if predict_covariates else covariates[:, :0]
    return Task(regression.family, regression.y, offset, covariates, targets, aux, regression.unit)


def _covers(mode: str, width: int, members: int) -> str:
    nets = "1 network" if members == 1 else f"{members} networks"
    if mode == "held_out":
        weights = "1 weight" if width == 1 else f"{width} weights"
        return f"the last layer ({weights}), fitted on held-out rows; not the {nets} below it"
    caution = "so the linear coefficients' intervals can miss"
    if mode == "joint":
        return f"the last layer ({width} weights), fitted on the rows that trained the {nets}, {caution}"
    return f"none; the output of {nets} is taken as known, {caution}"


def _padded(curves: list[Array]) -> Array:
    longest = max(len(curve) for curve in curves)
    return np.array([np.pad(curve, (0, longest - len(curve)), constant_values=np.nan) for curve in curves])
