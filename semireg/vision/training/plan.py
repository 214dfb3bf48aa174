"""What to train for a ``cnn()`` term, and with which settings."""

import math
import statistics
from dataclasses import dataclass

import torch

from semireg.errors import SemiregError
from semireg.vision.networks import backbones
from semireg.vision.networks.hardware import seeded
from semireg.vision.networks.layers import Encoder
from semireg.vision.training.loop import Levelling, Recipe
from semireg.vision.training.muon import magnitude, matrices
from semireg.vision.training.options import Options

LARGE_NET = 2_000_000  # parameters; a larger net is taken to be pretrained


@dataclass(frozen=True)
class Plan:
    """The options, with the encoder that every member starts from and its number of features."""

    options: Options
    encoder: Encoder
    features: int

    @classmethod
    def of(cls, options: Options) -> Plan:
        """Fetch the backbone and try it out."""
        backbone, size = options.backbone, options.size
        backbones.check(backbone, size)
        if options.frozen and backbones.is_own(backbone):
            raise SemiregError(
                "frozen=True needs a pretrained net. Add one, such as backbone='resnet18', or leave it out."
            )
        views = 8 if options.frozen and options.augment == "dihedral" else 1
        with seeded(0), torch.inference_mode(False):
            encoder = backbones.encoder(backbone, size, views, pretrained=True)
            return cls(options, encoder, backbones.probe(encoder, backbone, size))

    @property
    def large(self) -> bool:
        """Whether a large pretrained net is fine-tuned, which needs few epochs and a gentle rate."""
        pretrained = not self.options.frozen and not backbones.is_own(self.options.backbone)
        return pretrained and sum(weight.numel() for weight in self.encoder.parameters()) > LARGE_NET

    @property
    def members(self) -> int:
        if self.options.members is not None:
            return self.options.members
        return 1 if self.options.last_layer != "held_out" else 5

    def recipe(self, rows: int) -> Recipe:
        """The settings for a net that trains on this many rows."""
        options, batch = self.options, 32 if rows < (2000 if self.large else 400) else 64
        rate, orthogonal = self._steps()
        # A small study needs a minimum of steps; a very large one needs fewer passes over its rows.
        usual, steps = (6, 100) if self.large else (30, 200) if options.augment == "dihedral" else (20, 200)
        epochs = max(usual * min(1, math.sqrt(20_000 / rows)), min(steps / math.ceil(rows / batch), 60), 3)
        return Recipe(
            epochs=options.epochs or math.ceil(epochs),
            batch=batch,
            rate=rate,
            # With few epochs to spend, a pretrained net must spend them mostly on the outcome.
            target_weight=0.25 if self.large else 1.0,
            orthogonal=orthogonal,
            # A large net grows overconfident while its ranking still improves, and the last layer mends that.
            shrinks=(1, 0.85, 0.7, 0.55) if self.large and options.last_layer == "held_out" else (1,),
            augment="none" if options.frozen else options.augment or "none",
            mixed=options.size > 32 and not options.frozen,  # on tiny images the casts cost what they save
            patient=options.epochs is not None,
            keep_last=options.epochs is not None and options.last_layer != "held_out",
        )

    def _steps(self) -> tuple[float, Levelling]:
        """Adam's rate, and how the weight matrices step."""
        if self.options.backbone is None:
            return 1e-2, "fixed"
        if not self.large:
            return 1e-3 if self.options.backbone == backbones.PAPER else 3e-3, None
        if any("Attention" in type(layer).__name__ for layer in self.encoder.modules()):
            return 4e-5, None  # larger steps wipe out what a transformer has learnt
        # Pretrained nets' weights differ tenfold in size, so no one rate suits them all.
        return 0.01 * statistics.median([magnitude(w) for w in matrices(self.encoder)] or [0.03]), "relative"
