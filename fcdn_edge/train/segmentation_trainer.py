"""The batches, the loss, the validation and the final files of a segmentation run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fcdn_edge.calib.accuracy_gate import get_recorded_accuracy
from fcdn_edge.calib.calibration import Calibration
from fcdn_edge.calib.weights_calibration import calibrate_weights, record_accuracy
from fcdn_edge.model.network import Network
from fcdn_edge.model.weights import Weights
from fcdn_edge.train.augmentation import Augmentation
from fcdn_edge.train.checkpoint import WEIGHTS_FILENAME, TrainingRun
from fcdn_edge.train.distillation import Teacher
from fcdn_edge.train.distributed import TrainingContext
from fcdn_edge.train.frames import FrameCache, FrameReader, SoftLabelReader
from fcdn_edge.train.losses import SegmentationLoss
from fcdn_edge.train.mixture import Mixture
from fcdn_edge.train.recipes import Phase
from fcdn_edge.train.reporting import TrainingResult
from fcdn_edge.train.sampling import BatchSampler
from fcdn_edge.train.step import StepFunction, StepModules, create_step_function
from fcdn_edge.train.teacher_network import TeacherNetwork
from fcdn_edge.train.trainer import Trainer
from fcdn_edge.train.validation import PREVIEW_FRAME_COUNT, Validator

VALIDATION_FRAME_COUNT = 34
TEACHER_VALIDATION_FRAME_COUNT = 200
NORM_ESTIMATION_FRAME_COUNT = 96
NORM_ESTIMATION_BATCH_SIZE = 4


class SegmentationTrainer(Trainer):
    """Trains a segmentation network or a teacher. See `Trainer` for the other arguments.

    Args:
        mixture: Supplies the training and validation frames.
        teacher_weights: The weights to distill from, or None.
        read_soft_labels: Supplies a fitted teacher's soft labels, or None.

    Raises:
        InputError: A dataset file is invalid, or the training masks have fewer than two classes.
    """

    score_column = "val_miou"

    def __init__(
        self,
        run_directory: Path,
        run: TrainingRun,
        network: Network | TeacherNetwork,
        mixture: Mixture,
        context: TrainingContext,
        teacher_weights: Weights | None = None,
        read_soft_labels: SoftLabelReader | None = None,
    ) -> None:
        super().__init__(run_directory, run, network, context, len(mixture.samples))
        self.dataset = mixture.create_dataset()
        self.teacher = Teacher(teacher_weights, context.device) if teacher_weights else None
        self.validator = Validator(run_directory, self.dataset, run, context)
        size = run.description.size
        reader = FrameReader(mixture.read_pair, size, self.settings.keep_aspect_ratio)
        self.frames = FrameCache(reader, mixture, context.frame_cache_bytes, read_soft_labels)
        self.criterion = SegmentationLoss(
            self.frames.class_frequencies, mixture.allowed_classes, self.recipe.is_fast
        ).to(context.device)
        # Only a FakeQuantizedNetwork has a calibration, which stays fixed during the run.
        self.calibration: Calibration = getattr(network, "calibration", {})

    def save_result(self) -> TrainingResult:
        network = self.network
        path = self.run_directory / WEIGHTS_FILENAME
        scores = int8_scores = None
        if isinstance(network, TeacherNetwork):
            path = network.save(self.run_directory)
            scores = self.validator.evaluate_network(network, TEACHER_VALIDATION_FRAME_COUNT)
        else:
            # Update samples.jpg with the predictions of the final weights.
            self.validator.evaluate_network(network, PREVIEW_FRAME_COUNT)
            if accuracy := get_recorded_accuracy(self._save_calibrated_weights(path)):
                scores, int8_scores = accuracy.fp32, accuracy.exported
        return TrainingResult(path, scores, int8_scores, self.state.crops, self.state.seconds)

    def _save_calibrated_weights(self, path: Path) -> Weights:
        """Write the weights to `path` with their calibration and accuracy, and return them."""
        weights = self._create_final_weights(self.dataset.name, qat=self.settings.qat)
        weights.save(path)  # Save first, so that a calibration failure does not lose the weights.
        calibration = self.calibration or calibrate_weights(weights, self.dataset)
        weights = record_accuracy(weights, self.dataset, calibration)
        weights.save(path)
        return weights

    def _estimate_time_fraction(self) -> float:
        if self.settings.minutes:
            return super()._estimate_time_fraction()
        return self.recipe.estimate_time_fraction(self.budget_fraction, self.frames.median_size)

    def _create_batch_sampler(self, phase: Phase) -> BatchSampler:
        batch_size = phase.batch_size
        if self.settings.batch_size:
            scaled_size = self.settings.batch_size * batch_size // self.recipe.base_batch_size
            batch_size = max(1, scaled_size)
        sampler = BatchSampler(self.frames, phase, batch_size, self.recipe.is_fast, self.context)
        # One 32x32 crop has one value per channel at the deepest level, which has no variance.
        if any(max(size) < 64 for size in sampler.crop_sizes):
            sampler.batch_size = max(batch_size, 2)
        return sampler

    def _create_augmentation(self, phase: Phase) -> Augmentation:
        classes = self.run.description.classes
        augmentation = Augmentation(
            classes, self.frames.rare_classes, self.recipe.is_fast, antialias=phase.scale < 1
        )
        return augmentation.to(self.context.device)

    def _start_phase(self, model: nn.Module, phase: Phase) -> StepFunction:
        # Frozen statistics must be those of the phase's full frames, and not of earlier crops.
        if phase.frozen_norm and self.state.phase and not self.state.phase_crops:
            self._estimate_norm_statistics(self._sample_norm_batches(phase))
        modules = StepModules(
            augmentation=self._create_augmentation(phase),
            model=model,
            input_statistics=self.run.description,
            criterion=self.criterion,
            teacher=self.teacher,
            optimizer=self.optimizer,
        )
        return create_step_function(modules, self.recipe, self.context)

    def _sample_norm_batches(self, phase: Phase) -> Iterator[Tensor]:
        batch_size = NORM_ESTIMATION_BATCH_SIZE
        sampler = BatchSampler(self.frames, phase, batch_size, self.recipe.is_fast, self.context)
        augmentation = self._create_augmentation(phase)
        frame_count = min(NORM_ESTIMATION_FRAME_COUNT, 2 * len(self.frames))
        for batch_index in range(math.ceil(frame_count / batch_size)):
            seed = (self.settings.seed, batch_index)
            self.context.seed_generator(seed)
            images, _ = augmentation(sampler.sample_batch(seed).to_device(self.context.device))
            yield images

    def _compute_validation_score(self) -> float:
        return self.validator.evaluate_network(self.network, VALIDATION_FRAME_COUNT).miou

    def _get_state_dicts(self) -> dict[str, Any]:
        return super()._get_state_dicts() | {
            "teacher": self.teacher.state_dict if self.teacher else {},
            "calibration": {
                step_name: [torch.tensor(array) for array in statistics]
                for step_name, statistics in self.calibration.items()
            },
        }
