"""What to train for a ``cnn()`` term, and with which settings."""

import math
import statistics
from dataclasses import dataclass, replace

import torch

from semireg.errors import SemiregError
from semireg.util.records import UserObject
from semireg.vision.networks import backbones, inspection
from semireg.vision.networks.ensemble import SMALLEST_TEXTURED, VIEWS
from semireg.vision.networks.hardware import seeded
from semireg.vision.networks.layers import Encoder
from semireg.vision.reading.form import ImageForm
from semireg.vision.training.muon import magnitude, matrices
from semireg.vision.training.options import Options
from semireg.vision.training.recipe import SMALLEST_BATCH, MuonRates, Recipe

TINY_IMAGE = 32  # pixels a side

# Rows are those that one net trains on. Fewer than these make a small batch, for a pretrained net or another.
_SMALL_BATCH, _BATCH = 32, 64
_ROWS_FOR_BATCH_PRETRAINED, _ROWS_FOR_BATCH = 2000, 400
_MANY_ROWS = 3000  # from here on the outcome alone teaches a net enough
_HUGE_STUDY = 20_000  # rows; beyond it, fewer epochs do
_ROWS_AN_EPOCH = 250  # on tiny images a net overfits after about one epoch for this many rows
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 60
_PATIENCE_EPOCHS, _PATIENCE_STEPS = 5, 100
_LIGHT_TARGET_WEIGHT = 0.25
_SHRINKS = (1.0, 0.85, 0.7, 0.55)
_SHORT_SHIFT, _LONG_SHIFT = 1 / 16, 1 / 6  # of the image's side

# Adam's learning rates
_BUILT_IN_RATE, _PAPER_RATE, _UNTRAINED_RATE = 1e-2, 1e-3, 3e-3
_TRANSFORMER_RATE = 4e-5  # larger steps wipe out what a transformer has learnt
# Pretrained nets' weights differ tenfold in size, so their rate is a share of that size.
_RELATIVE_RATE, _TYPICAL_WEIGHT = 0.01, 0.03


@dataclass(frozen=True)
class Plan:
    """The options, with the encoder that every member starts from and its number of features."""

    options: Options
    encoder: Encoder
    features: int
    has_attention: bool

    @classmethod
    def of(cls, options: Options) -> Plan:
        """Fetch the backbone and try it out."""
        form = ImageForm(options.size, volume=options.volume)
        backbone = backbones.resolved(options.backbone, options.size)
        backbones.check(backbone, form)
        if options.frozen and backbones.is_own(backbone):
            raise SemiregError(
                "frozen=True needs a pretrained net. Add one, such as backbone='resnet18', or leave it out."
            )
        views = VIEWS if options.frozen and options.augment == "dihedral" else 1
        with seeded(0), torch.inference_mode(False):
            encoder = backbones.encoder(
                backbone, form, views, pretrained=True, textured=_is_textured(options)
            )
            features, attends = inspection.try_out(encoder, backbones.name_of(backbone), form.shape)
        return cls(replace(options, backbone=backbone), encoder, features, attends)

    @property
    def fine_tunes(self) -> bool:
        """Whether a pretrained net is trained further, which needs few epochs and a gentle rate."""
        if self.options.frozen or backbones.is_own(self.options.backbone):
            return False
        return not isinstance(self.options.backbone, UserObject) or inspection.is_trained(self.encoder)

    @property
    def companion(self) -> Plan | None:
        """The built-in net, to train beside a fine-tuned one. It costs little, and errs on other images."""
        own = replace(self.options, backbone=None)
        wanted = self.fine_tunes and own.last_layer == "held_out" and _is_textured(own)
        return Plan.of(own) if wanted else None

    @property
    def textured(self) -> bool:
        return _is_textured(self.options)

    @property
    def members(self) -> int:
        if self.options.members is not None:
            return self.options.members
        return 1 if self.options.last_layer != "held_out" else 5

    def recipe(self, rows: int, images_a_row: float = 1) -> Recipe:
        """The settings for a net that trains on this many rows, with this many images on average."""
        options, held_out = self.options, self.options.last_layer == "held_out"
        few_rows = rows < (_ROWS_FOR_BATCH_PRETRAINED if self.fine_tunes else _ROWS_FOR_BATCH)
        batch = _SMALL_BATCH if few_rows else _BATCH
        # Where rows hold lists, a batch has about as many images as it would otherwise have rows.
        batch = min(batch, max(int(_BATCH / images_a_row), SMALLEST_BATCH))
        rate, muon = self._steps()
        # A net with many rows, or a pretrained one, grows overconfident while its ranking still improves. The
        # last layer mends that, so it should neither stop early nor spend its epochs on the covariates.
        well_taught = self.fine_tunes or rows >= _MANY_ROWS
        batches = math.ceil(rows / batch)
        epochs = options.epochs or self._epochs(rows, batches, has_lists=images_a_row > 1)
        patience = max(
            _PATIENCE_EPOCHS, math.ceil(_PATIENCE_STEPS / batches), epochs // 2 if well_taught else 0
        )
        return Recipe(
            epochs=epochs,
            batch=batch,
            rate=rate,
            target_weight=_LIGHT_TARGET_WEIGHT if well_taught else 1.0,
            muon=muon,
            shrinks=_SHRINKS if well_taught and held_out else (1.0,),
            judge_targets=not well_taught,
            augment="none" if options.frozen else options.augment or "none",
            shift=_LONG_SHIFT if well_taught and options.backbone is None else _SHORT_SHIFT,
            # On tiny images the casts cost what they save.
            mixed_precision=options.size > TINY_IMAGE and not options.frozen,
            patience=options.epochs or patience,
            keep_last=options.epochs is not None and not held_out,
        )

    def _epochs(self, rows: int, batches: int, has_lists: bool) -> int:
        """The usual number, but a small study needs a minimum of steps, and a huge one fewer passes."""
        options = self.options
        # With lists, the net must first find which images matter.
        usual: float = 8 if self.textured and not has_lists else 20
        if self.fine_tunes:
            usual, fewest_steps = 6, 100
        elif options.augment == "dihedral":
            usual, fewest_steps = 1.5 * usual, 300 if has_lists else 200
        elif has_lists:
            fewest_steps = 300
        elif options.backbone is None and options.size <= TINY_IMAGE:
            usual, fewest_steps = min(rows / _ROWS_AN_EPOCH, usual), 100
        else:
            fewest_steps = 200
        usual *= min(1, math.sqrt(_HUGE_STUDY / rows))
        return math.ceil(max(usual, min(fewest_steps / batches, _MOST_EPOCHS), _FEWEST_EPOCHS))

    def _steps(self) -> tuple[float, MuonRates]:
        """Adam's rate, and how the weight matrices step."""
        if self.options.backbone is None:
            return _BUILT_IN_RATE, "fixed"
        if not self.fine_tunes:
            return _PAPER_RATE if self.options.backbone == backbones.PAPER else _UNTRAINED_RATE, None
        if self.has_attention:
            return _TRANSFORMER_RATE, None
        sizes = [magnitude(weight) for weight in matrices(self.encoder)] or [_TYPICAL_WEIGHT]
        return _RELATIVE_RATE * statistics.median(sizes), "relative"


def _is_textured(options: Options) -> bool:
    return options.backbone is None and options.size >= SMALLEST_TEXTURED and not options.volume
