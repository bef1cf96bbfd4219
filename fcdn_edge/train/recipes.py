"""The training recipes, each a sequence of phases with their hyperparameters."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fcdn_edge.train.checkpoint import TrainingSettings, TrainingState
from fcdn_edge.types import MIN_SIDE, Size

WARMUP_STEPS = 40
# A longer warmup ends at either of these limits. With it, a run of about one epoch never reaches a
# learning rate from which it has no time to recover.
LONG_WARMUP_STEPS = 160
LONG_WARMUP_EPOCHS = 2
DECAY_FRACTION = 0.7  # The final fraction of the budget, over which the rate decays to zero.
RMSPROP_DECAY_PER_EPOCH = 0.995


@dataclass(frozen=True)
class Phase:
    """An interval of training with constant hyperparameters.

    Attributes:
        end_fraction: The fraction of the budget at which the phase ends.
        crop_size: The maximum size of a crop, or None to train on full frames.
        batch_size: The number of crops per step and process.
        scale: The factor by which frames are resized before cropping.
        frozen_norm: Whether batch normalization uses fixed running statistics.
        early_stop_epochs: If set, the phase also ends after this many epochs without a higher
            validation mIoU. However it ends, it then restores its best weights.
        lr_factor: The multiplier for the scheduled learning rate.
    """

    end_fraction: float
    crop_size: Size | None
    batch_size: int
    scale: float = 1.0
    frozen_norm: bool = False
    early_stop_epochs: int | None = None
    lr_factor: float = 1.0

    def compute_crop_size(self, frame_size: Size) -> Size:
        """Return `crop_size` limited to the scaled `frame_size`, or that size for full frames."""
        scaled_size = Size(*(max(MIN_SIDE, round(side * self.scale)) for side in frame_size))
        return Size(*map(min, self.crop_size or scaled_size, scaled_size))


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a run.

    Attributes:
        phases: The phases, in order.
        default_epochs: The budget of a run that specifies none.
        is_fast: Whether to use Muon, the balanced loss and strong augmentation instead of the
            paper's choices.
        dropout: The dropout probability.
        has_long_warmup: Whether the warmup lasts for LONG_WARMUP_STEPS or LONG_WARMUP_EPOCHS.
        is_compiled: Whether a GPU compiles the step with torch.compile.
        is_capturable: Whether the step is free of host synchronization, as a CUDA graph requires.
    """

    phases: tuple[Phase, ...]
    default_epochs: int
    is_fast: bool
    dropout: float = 0.0
    has_long_warmup: bool = False
    is_compiled: bool = True
    is_capturable: bool = True

    @property
    def base_batch_size(self) -> int:
        """The batch size of the last phase that crops, which is at full resolution.

        `--batch-size` replaces this value, and scales the other phases in proportion.
        """
        return [phase.batch_size for phase in self.phases if phase.crop_size][-1]

    def compute_lr_factor(
        self, state: TrainingState, frame_count: int, budget_fraction: float
    ) -> float:
        """Return the schedule's multiplier for the base learning rates.

        Args:
            state: The progress before the step.
            frame_count: The number of training frames, which is the number of crops per epoch.
            budget_fraction: The spent fraction of the budget, which determines the linear decay.
        """
        if not self.is_fast:
            return float(RMSPROP_DECAY_PER_EPOCH ** (state.phase_crops // frame_count))
        step_count = state.step + 1
        warmup = step_count / WARMUP_STEPS
        if self.has_long_warmup:
            epochs = state.crops / frame_count
            warmup = min(warmup, max(step_count / LONG_WARMUP_STEPS, epochs / LONG_WARMUP_EPOCHS))
        return min(1.0, warmup, (1 - budget_fraction) / DECAY_FRACTION)

    def estimate_time_fraction(self, crop_fraction: float, frame_size: Size) -> float:
        """Return the fraction of the training time that the first `crop_fraction` of crops takes.

        The estimate assumes that time is proportional to the pixel count, at `frame_size`.
        """
        boundaries = [0, *(phase.end_fraction for phase in self.phases)]
        crop_areas = [math.prod(phase.compute_crop_size(frame_size)) for phase in self.phases]
        phase_pixels = np.diff(boundaries) * crop_areas
        processed_pixels = np.interp(crop_fraction, boundaries, np.cumsum([0, *phase_pixels]))
        return float(processed_pixels / phase_pixels.sum())


FAST = Recipe(
    phases=(
        Phase(0.15, Size(160, 128), batch_size=6, scale=0.5),
        Phase(0.40, Size(192, 160), batch_size=6, scale=0.75),
        Phase(0.90, Size(256, 192), batch_size=5),
        Phase(1.00, None, batch_size=2, frozen_norm=True),
    ),
    default_epochs=200,
    is_fast=True,
)
FINE_TUNE = Recipe(
    phases=(
        Phase(0.90, Size(256, 192), batch_size=5, lr_factor=0.5),
        Phase(1.00, None, batch_size=2, frozen_norm=True, lr_factor=0.5),
    ),
    default_epochs=50,
    is_fast=True,
    has_long_warmup=True,
)
# A GPU is not limited by the crop size, and would compile the step again for each phase.
GPU = Recipe(
    phases=(Phase(1.0, Size(448, 288), batch_size=16, lr_factor=0.67),),
    default_epochs=200,
    is_fast=True,
)
GPU_FINE_TUNE = Recipe(
    phases=(Phase(1.0, Size(448, 288), batch_size=16, lr_factor=0.5),),
    default_epochs=50,
    is_fast=True,
    has_long_warmup=True,
)
TEACHER = Recipe(
    phases=(Phase(1.0, Size(288, 288), batch_size=4),),
    default_epochs=20,
    is_fast=True,
    is_compiled=False,
)
PAPER = Recipe(
    phases=(
        Phase(0.90, Size(224, 224), batch_size=3, early_stop_epochs=100),
        Phase(1.00, None, batch_size=1, early_stop_epochs=50, lr_factor=0.1),
    ),
    default_epochs=750,
    is_fast=False,
    dropout=0.2,
)
QAT = Recipe(
    phases=(Phase(1.0, Size(256, 192), batch_size=4, frozen_norm=True, lr_factor=0.03),),
    default_epochs=5,
    is_fast=True,
    is_compiled=False,
    is_capturable=False,
)
CLASSIFIER = Recipe(
    phases=(Phase(1.0, None, batch_size=32),),
    default_epochs=100,
    is_fast=True,
    is_compiled=False,
)
CLASSIFIER_FINE_TUNE = Recipe(
    phases=(Phase(1.0, None, batch_size=16, lr_factor=0.1),),
    default_epochs=20,
    is_fast=True,
    is_compiled=False,
)


def select_recipe(settings: TrainingSettings) -> Recipe:
    """Return the recipe for the options in `settings`."""
    if settings.task == "classify":
        return CLASSIFIER if settings.init is None else CLASSIFIER_FINE_TUNE
    if settings.backbone:
        return TEACHER
    if settings.qat:
        return QAT
    if settings.recipe == "paper":
        return PAPER
    if settings.started_on_gpu:
        return GPU if settings.init is None else GPU_FINE_TUNE
    return FAST if settings.init is None else FINE_TUNE
