"""The training loop, which runs the phases of a recipe and schedules validation and checkpoints."""

from __future__ import annotations

import copy
import itertools
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from fcdn_edge.errors import FcdnError, InputError
from fcdn_edge.model.network import Network, normalize_images
from fcdn_edge.model.weights import Weights, WeightsMetadata
from fcdn_edge.train.checkpoint import TrainingRun, save_checkpoint
from fcdn_edge.train.distributed import TrainingContext
from fcdn_edge.train.initialization import create_weights
from fcdn_edge.train.optimizers import Optimizer
from fcdn_edge.train.recipes import Phase, select_recipe
from fcdn_edge.train.reporting import SCORE_NAMES, TrainingResult, write_curves, write_log
from fcdn_edge.train.step import AnyBatch, StepFunction
from fcdn_edge.train.teacher_network import TeacherNetwork
from fcdn_edge.utils.concurrency import map_concurrently
from fcdn_edge.utils.progress import create_progress_bar

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 60
VALIDATION_COUNT = 20  # Validations per run, unless the recipe uses early stopping.
# Validations are skipped while they account for more than this fraction of the elapsed time.
MAX_VALIDATION_TIME_FRACTION = 0.1
NORM_MOMENTUM = 0.05

_PROGRESS_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left"


class Sampler(Protocol):
    """Supplies the batches of a phase."""

    def sample_batch(self, seed: tuple[int, ...]) -> AnyBatch:
        """Return the batch that `seed`, the run's seed, the rank and the step, determines."""


class Trainer(ABC):
    """Trains a network in place, from the progress in `run.position` to the end of its recipe.

    The subclass of each task supplies the batches, the loss, the score and the final files.

    Args:
        run_directory: The directory for the checkpoint, the log and the images.
        run: The settings and the progress. Training updates `run.position`.
        network: The network to train, which is moved to the device of `context`.
        context: The device and the process group.
        epoch_size: The number of training images.
    """

    score_column: ClassVar[str]  # a key of SCORE_NAMES

    def __init__(
        self,
        run_directory: Path,
        run: TrainingRun,
        network: Network | TeacherNetwork,
        context: TrainingContext,
        epoch_size: int,
    ) -> None:
        self.run_directory = run_directory
        self.run = run
        self.settings = run.settings
        self.state = run.position
        self.recipe = select_recipe(self.settings)
        self.context = context
        self.epoch_size = epoch_size
        self.network = network.to(context.device)
        self.norm_layers = [
            module for module in network.modules() if isinstance(module, nn.BatchNorm2d)
        ]
        self.optimizer = Optimizer(network, use_muon=self.recipe.is_fast)
        self.best_state_dict: dict[str, Tensor] = {}
        self.unlogged_losses: list[Tensor] = []
        self.validation_seconds = 0.0

    @abstractmethod
    def save_result(self) -> TrainingResult:
        """Write the final files after `train`, on the main process, and return their scores."""

    @abstractmethod
    def _create_batch_sampler(self, phase: Phase) -> Sampler:
        """Return the source of the batches of `phase`."""

    @abstractmethod
    def _start_phase(self, model: nn.Module, phase: Phase) -> StepFunction:
        """Prepare `model`, the network or its parallel wrapper, and return the phase's step."""

    @abstractmethod
    def _compute_validation_score(self) -> float:
        """Return the network's score on a part of the validation split. Higher is better."""

    @property
    def budget_fraction(self) -> float:
        """The spent fraction of the budget. The last step can take it above 1."""
        if self.settings.minutes:
            return self.state.seconds / 60 / self.settings.minutes
        budget_epochs = self.settings.epochs or self.recipe.default_epochs
        return self.state.crops / self.epoch_size / budget_epochs

    def load_state_dicts(self, state_dicts: dict[str, Any]) -> None:
        """Restore the network, the optimizer and the best weights from a checkpoint.

        Raises:
            InputError: `state_dicts` lacks an entry, or does not match the network.
        """
        try:
            self.network.load_state_dict(state_dicts["network"])
            self.optimizer.load_state_dicts(state_dicts["optimiser"])
            self.best_state_dict = state_dicts["best"]
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(
                f"the checkpoint in {self.run_directory} is damaged",
                remedy="restore it from a backup, or start a new run",
            ) from error

    def train(self) -> None:
        """Run the remaining phases, after which `network` holds the final weights.

        Raises:
            FcdnError: A weight became NaN or infinite. The previous checkpoint is kept.
        """
        model = self.context.wrap_network(self.network)
        self._save_checkpoint()
        self.start_time = time.monotonic() - self.state.seconds
        with create_progress_bar(
            "Training",
            total=1.0,
            initial=self._estimate_time_fraction(),
            bar_format=_PROGRESS_FORMAT,
        ) as progress_bar:
            for phase in self.recipe.phases[self.state.phase :]:
                sampler = self._create_batch_sampler(phase)
                run_step = self._start_phase(model, phase)
                with closing(self._prefetch_batches(sampler)) as batches:
                    for _ in self._run_steps(run_step, phase, batches):
                        progress_bar.update(self._estimate_time_fraction() - progress_bar.n)
                self._finish_phase()

    def _estimate_time_fraction(self) -> float:
        """Return the elapsed fraction of the run's total time, for the progress bar."""
        return min(self.budget_fraction, 1)

    def _prefetch_batches(self, sampler: Sampler) -> Generator[AnyBatch]:
        """Yield the batch of each step from the current one on, computed ahead on threads.

        Threads share the frame cache, and OpenCV and NumPy release the GIL.
        """
        steps = itertools.count(self.state.step)
        seeds = ((self.settings.seed, self.context.rank, step) for step in steps)
        return map_concurrently(sampler.sample_batch, seeds, self.context.loader_thread_count)

    def _run_steps(
        self, run_step: StepFunction, phase: Phase, batches: Iterator[AnyBatch]
    ) -> Iterator[None]:
        """Train on `batches` until `phase` ends, and yield after each step."""
        self._set_training_mode(phase)
        for batch in batches:
            if self._is_phase_complete(phase):
                return
            previous_fraction = self.budget_fraction
            previous_phase_crops = self.state.phase_crops
            self._train_on_batch(run_step, phase, batch)
            should_validate = self._should_validate(phase, previous_fraction, previous_phase_crops)
            if should_validate:
                self._run_validation(phase)
                self._set_training_mode(phase)
                elapsed_seconds = self._get_elapsed_seconds()
                self.validation_seconds += elapsed_seconds - self.state.seconds
                self.state.seconds = elapsed_seconds
            is_due = time.monotonic() - self.checkpoint_time > CHECKPOINT_INTERVAL_SECONDS
            # A teacher's checkpoint, of up to 1 GB, is too slow to write at each validation.
            if is_due or (should_validate and not self.settings.backbone):
                self._save_checkpoint()
            yield

    def _is_phase_complete(self, phase: Phase) -> bool:
        epochs_since_best = (self.state.phase_crops - self.state.best_crops) / self.epoch_size
        if phase.early_stop_epochs and epochs_since_best >= phase.early_stop_epochs:
            return True
        return self.budget_fraction >= phase.end_fraction

    def _train_on_batch(self, run_step: StepFunction, phase: Phase, batch: AnyBatch) -> None:
        """Run one optimizer step on `batch`, and advance `state`."""
        state = self.state
        context = self.context
        # Seeding each step gives a resumed run the same augmentation and dropout masks.
        context.seed_generator((self.settings.seed, context.rank, state.step))
        lr_factor = self.recipe.compute_lr_factor(state, self.epoch_size, self.budget_fraction)
        self.unlogged_losses.append(run_step(batch, phase.lr_factor * lr_factor))

        crop_count = len(batch.windows) * context.world_size
        state.step += 1
        state.crops += crop_count
        state.phase_crops += crop_count
        state.seconds = self._get_elapsed_seconds()

    def _get_elapsed_seconds(self) -> float:
        """Return the run's wall-clock time, as the main process measures it."""
        return self.context.broadcast_value(time.monotonic() - self.start_time)

    def _should_validate(
        self, phase: Phase, previous_fraction: float, previous_phase_crops: int
    ) -> bool:
        """Return whether to validate, given the progress before the step that just ended."""
        fraction = self.budget_fraction
        if phase.early_stop_epochs:
            epoch_size = self.epoch_size
            is_new_epoch = self.state.phase_crops // epoch_size > previous_phase_crops // epoch_size
            return is_new_epoch or fraction >= phase.end_fraction
        if self.validation_seconds > MAX_VALIDATION_TIME_FRACTION * self.state.seconds:
            return fraction >= 1
        return int(fraction * VALIDATION_COUNT) > int(previous_fraction * VALIDATION_COUNT)

    def _run_validation(self, phase: Phase) -> None:
        """Log the validation score, and keep a copy of the best weights for early stopping."""
        state = self.state
        score = 0.0
        if self.context.is_main_process:
            score = self._compute_validation_score()
            row = {
                "step": state.step,
                "epoch": state.crops / self.epoch_size,
                "minutes": state.seconds / 60,
                "loss": float(torch.stack(self.unlogged_losses).mean()),
                self.score_column: score,
            }
            state.log.append(row)
            write_log(self.run_directory, state.log)
            write_curves(self.run_directory, state.log, self.score_column)
            logger.info(
                "epoch %.1f: loss %.3f, validation %s %.1f",
                row["epoch"],
                row["loss"],
                SCORE_NAMES[self.score_column],
                score,
            )
        self.unlogged_losses.clear()
        score = self.context.broadcast_value(score)
        if phase.early_stop_epochs and score > state.best:
            state.best = score
            state.best_crops = state.phase_crops
            self.best_state_dict = copy.deepcopy(self.network.state_dict())

    def _finish_phase(self) -> None:
        """Restore the phase's best weights, if it kept any, and advance to the next phase."""
        if self.best_state_dict:
            self.network.load_state_dict(self.best_state_dict)
        self.best_state_dict = {}
        self.state.phase += 1
        self.state.phase_crops = 0
        self.state.best = -1.0
        self.state.best_crops = 0
        self._save_checkpoint()

    def _set_training_mode(self, phase: Phase) -> None:
        self.network.train()
        for norm in self.norm_layers:
            norm.train(not phase.frozen_norm)
            norm.momentum = NORM_MOMENTUM

    @torch.no_grad()
    def _estimate_norm_statistics(self, batches: Iterable[Tensor]) -> None:
        """Replace the running statistics by their mean over `batches` of pixels [N, H, W, 3]."""
        self.network.train()
        for batch_count, images in enumerate(batches, 1):
            for norm in self.norm_layers:
                norm.momentum = 1 / batch_count  # This gives a cumulative average.
            with self.context.autocast():
                self.network(normalize_images(images, self.run.description))

    def _create_final_weights(self, dataset_name: str, **task_notes: Any) -> Weights:
        """Return the network's weights, with notes on the run that include `task_notes`."""
        settings = self.settings
        # Weights are shared with others, so they store no local paths.
        class_map_name = settings.class_map and Path(settings.class_map).name
        shared_settings = replace(
            settings, data=dataset_name, class_map=class_map_name, fitted_teacher=None
        )
        notes = {
            "training": asdict(shared_settings),
            "steps": self.state.step,
            "crops": self.state.crops,
            "minutes": round(self.state.seconds / 60, 1),
            **task_notes,
        }
        assert isinstance(self.run.description, WeightsMetadata)
        assert isinstance(self.network, Network)
        metadata = replace(self.run.description, notes=notes)
        return create_weights(metadata, self.network.export_state_dict())

    def _get_state_dicts(self) -> dict[str, Any]:
        """Return the tensors of the checkpoint. The keys are part of its format."""
        return {
            "network": self.network.state_dict(),
            "optimiser": self.optimizer.get_state_dicts(),
            "best": self.best_state_dict,
        }

    def _save_checkpoint(self) -> None:
        """Write the checkpoint on the main process. Raise FcdnError if a weight is not finite."""
        self.checkpoint_time = time.monotonic()
        if not all(tensor.isfinite().all() for tensor in self.network.state_dict().values()):
            raise FcdnError(
                f"training diverged: the weights are not finite at step {self.state.step}. "
                f"{self.run_directory} keeps the last valid checkpoint"
            )
        if self.context.is_main_process:
            save_checkpoint(self.run_directory, self.run, self._get_state_dicts())
