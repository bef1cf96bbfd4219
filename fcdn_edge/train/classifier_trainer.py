"""The loss, the validation and the final file of a classifier's run."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fcdn_edge.data.classification import ClassificationDataset
from fcdn_edge.errors import InputError
from fcdn_edge.metrics import ClassificationScores, score_logits
from fcdn_edge.model.network import Network, normalize_images
from fcdn_edge.model.weights import WeightsMetadata
from fcdn_edge.resizing import prepare_classifier_input
from fcdn_edge.train.checkpoint import WEIGHTS_FILENAME, TrainingRun
from fcdn_edge.train.classifier_sampling import (
    ClassifierSampler,
    ImageCache,
    crop_windows,
    is_small_size,
)
from fcdn_edge.train.distributed import TrainingContext
from fcdn_edge.train.recipes import Phase
from fcdn_edge.train.reporting import TrainingResult
from fcdn_edge.train.step import StepFunction, compose_step
from fcdn_edge.train.trainer import Trainer
from fcdn_edge.utils.sequences import iterate_batches, sample_evenly

logger = logging.getLogger(__name__)

LABEL_SMOOTHING = 0.1
MAX_LARGE_IMAGE_BATCH_SIZE = 16  # By default. DenseNet-121 stores over 100 MB per image at 224x224.
VALIDATION_IMAGE_COUNT = 500  # During training. The final scores use the whole split.
VALIDATION_CACHE_FRACTION = 0.25  # Relative to the memory for training images.
NORM_ESTIMATION_IMAGE_COUNT = 1024


@dataclass(frozen=True)
class ClassifierResult(TrainingResult):
    """The result of a classifier's run, in which `validation` is that of the last exit.

    Attributes:
        exit_top1: The validation top-1 accuracy of each exit, in percent.
    """

    exit_top1: tuple[float, ...]

    def format_scores(self) -> str:
        text = "top-1 " + ", ".join(f"{top1:.1f}%" for top1 in self.exit_top1)
        return f"{text} by exit" if len(self.exit_top1) > 1 else text


class ClassifierNetwork(Network):
    """A network whose `forward` has every exit, because a data-parallel wrapper calls only it."""

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits [exits, N, classes] of normalized `images` [N, 3, H, W]."""
        return torch.stack(self.compute_exits(images)).flatten(2)


def compute_exit_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean smoothed cross-entropy of `logits` [exits, N, classes] and `labels` [N]."""
    return functional.cross_entropy(
        logits.flatten(0, 1).float(), labels.repeat(len(logits)), label_smoothing=LABEL_SMOOTHING
    )


class ClassifierTrainer(Trainer):
    """Trains a classifier on `dataset`. See `Trainer` for the other arguments.

    Raises:
        InputError: An image is unreadable, a split is missing, or fewer than two classes have
            training images.
    """

    score_column = "val_top1"

    def __init__(
        self,
        run_directory: Path,
        run: TrainingRun,
        network: ClassifierNetwork,
        dataset: ClassificationDataset,
        context: TrainingContext,
    ) -> None:
        training_split = dataset.get_split("train")
        super().__init__(run_directory, run, network, context, len(training_split))
        _check_class_coverage(dataset)
        self.dataset_name = dataset.name
        metadata = run.description
        assert isinstance(metadata, WeightsMetadata)
        self.validation_images = ImageCache(
            dataset.get_split("val"),
            partial(
                prepare_classifier_input, size=metadata.size, crop_fraction=metadata.crop_fraction
            ),
            int(VALIDATION_CACHE_FRACTION * context.frame_cache_bytes),
        )
        batch_size = self.recipe.phases[0].batch_size
        if not is_small_size(metadata.size):
            batch_size = min(batch_size, MAX_LARGE_IMAGE_BATCH_SIZE)
        batch_size = self.settings.batch_size or min(batch_size, self.epoch_size)
        self.sampler = ClassifierSampler(training_split, metadata, batch_size, context)

    def save_result(self) -> ClassifierResult:
        # After a short run, the running statistics still include those of the initial weights.
        image_count = min(NORM_ESTIMATION_IMAGE_COUNT, self.state.crops)
        steps = range(math.ceil(image_count / self.sampler.batch_size))
        batches = (self.sampler.sample_batch((self.settings.seed, 0, step)) for step in steps)
        device = self.context.device
        self._estimate_norm_statistics(crop_windows(x.to_device(device))[0] for x in batches)

        scores = self._score_exits(len(self.validation_images))
        exit_top1 = tuple(exit_scores.top1 for exit_scores in scores)
        path = self.run_directory / WEIGHTS_FILENAME
        self._create_final_weights(self.dataset_name, validation_top1=exit_top1).save(path)
        state = self.state
        return ClassifierResult(path, scores[-1], None, state.crops, state.seconds, exit_top1)

    def _create_batch_sampler(self, phase: Phase) -> ClassifierSampler:
        return self.sampler

    def _start_phase(self, model: nn.Module, phase: Phase) -> StepFunction:
        def compute_loss(images: Tensor, labels: Tensor) -> Tensor:
            with self.context.autocast():
                logits = model(normalize_images(images, self.run.description))
            return compute_exit_loss(logits, labels)

        return compose_step(crop_windows, compute_loss, self.optimizer, self.recipe, self.context)

    def _compute_validation_score(self) -> float:
        return self._score_exits(VALIDATION_IMAGE_COUNT)[-1].top1

    @torch.no_grad()
    def _score_exits(self, max_image_count: int) -> list[ClassificationScores]:
        """Return each exit's FP32 scores on evenly spaced validation images."""
        self.network.eval()
        images = self.validation_images
        metadata = self.run.description
        indices = sample_evenly(range(len(images)), max_image_count)
        batch_logits = []
        for batch_indices in iterate_batches(iter(indices), self.sampler.batch_size):
            pixels = torch.from_numpy(np.stack([images[index] for index in batch_indices]))
            inputs = normalize_images(pixels.to(self.context.device), metadata)
            batch_logits.append(self.network(inputs).cpu().numpy())
        return [
            score_logits(images.split.labels[indices], logits, metadata.classes.names)
            for logits in np.concatenate(batch_logits, 1)
        ]


def _check_class_coverage(dataset: ClassificationDataset) -> None:
    """Raise InputError if fewer than two classes have training images, and log those with none."""
    names = dataset.classes.names
    counts = np.bincount(dataset.get_split("train").labels, minlength=len(names))
    if np.count_nonzero(counts) < 2:
        raise InputError(f"the training images of {dataset.name} have fewer than two classes")
    if absent_names := [names[index] for index in np.flatnonzero(counts == 0)]:
        logger.warning("no training image has the classes: %s", ", ".join(absent_names))
