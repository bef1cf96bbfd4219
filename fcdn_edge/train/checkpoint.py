"""Save and load the checkpoint of a training run.

The field names of the dataclasses in this module are keys of the stored format.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from fcdn_edge.errors import InputError
from fcdn_edge.model.architecture_config import resolve_architecture
from fcdn_edge.model.metadata import METADATA_KEY, parse_metadata, serialize_metadata
from fcdn_edge.model.torch_file import read_torch_file
from fcdn_edge.model.weights import WeightsMetadata
from fcdn_edge.train.teacher_network import TeacherMetadata
from fcdn_edge.types import Task
from fcdn_edge.utils.files import write_atomically

FORMAT_VERSION = 4
CHECKPOINT_FILENAME = "checkpoint.pt"
WEIGHTS_FILENAME = "weights.safetensors"


@dataclass(frozen=True)
class TrainingSettings:
    """The options of a run. Fields that are not listed here are those of `train_model`.

    Attributes:
        data: The absolute path of the dataset, or "camvid", or a tuple of several.
        epochs: The budget in epochs. If `minutes` is None too, the recipe sets the budget.
        init: The file name of the initial weights, without its directory.
        teacher: The file name of the teacher's weights, without its directory.
        fitted_teacher: The absolute path of a fitted teacher's file, whose soft labels are used.
        class_map: The absolute path of the class map, or the name of a shipped one.
        started_on_gpu: Whether the run uses a GPU's recipe, on whichever device it resumes.
        shared_norm: Whether the run trains a `SharedNormNetwork`.
        keep_aspect_ratio: If False, frames are resized to exactly the size in the weights'
            metadata. A checkpoint that lacks the key means False, so the default must not change.
    """

    data: str | tuple[str, ...]
    recipe: Literal["fast", "paper"] = "fast"
    epochs: float | None = None
    minutes: float | None = None
    init: str | None = None
    teacher: str | None = None
    every: int = 1
    batch_size: int | None = None
    shared_norm: bool = True
    memory_efficient: bool = False
    qat: bool = False
    seed: int = 0
    keep_aspect_ratio: bool = False
    data_weights: tuple[float, ...] | None = None
    class_map: str | None = None
    backbone: str | None = None
    fitted_teacher: str | None = None
    started_on_gpu: bool = False
    task: Task = "segment"

    @property
    def data_sources(self) -> tuple[str, ...]:
        """The elements of `data`."""
        return (self.data,) if isinstance(self.data, str) else self.data


@dataclass
class TrainingState:
    """The progress of a run.

    Attributes:
        phase: The index of the current phase in the recipe.
        step: The number of completed optimizer steps.
        crops: The number of crops that all processes together have trained on.
        seconds: The elapsed wall-clock time, including validation.
        phase_crops: The part of `crops` that belongs to the current phase.
        best: The highest validation score in the current phase, or -1 if none is recorded.
        best_crops: The value of `phase_crops` when `best` was measured.
        log: The rows of log.csv.
    """

    phase: int = 0
    step: int = 0
    crops: int = 0
    seconds: float = 0.0
    phase_crops: int = 0
    best: float = -1.0
    best_crops: int = 0
    log: list[dict[str, float]] = field(default_factory=list)


@dataclass
class TrainingRun:
    """The part of a checkpoint that is not tensors.

    Attributes:
        description: The metadata of the weights or the teacher being trained.
        settings: The options that the run started with.
        position: The progress of the run.
        teacher: The metadata of the teacher's weights, or None without distillation.
    """

    description: WeightsMetadata | TeacherMetadata
    settings: TrainingSettings
    position: TrainingState = field(default_factory=TrainingState)
    teacher: WeightsMetadata | None = None


def save_checkpoint(run_directory: Path, run: TrainingRun, state_dicts: dict[str, Any]) -> None:
    """Atomically replace the checkpoint in `run_directory` with `run` and `state_dicts`."""
    checkpoint = {METADATA_KEY: serialize_metadata(run, FORMAT_VERSION), **state_dicts}
    with write_atomically(run_directory / CHECKPOINT_FILENAME) as destination:
        torch.save(checkpoint, destination)


def load_checkpoint(run_directory: Path) -> tuple[TrainingRun, dict[str, Any]]:
    """Return the `(run, state_dicts)` that `save_checkpoint` wrote in `run_directory`.

    Raises:
        InputError: The checkpoint is missing, damaged, or was not written by fcdn-train.
    """
    path = run_directory / CHECKPOINT_FILENAME
    if not path.is_file():
        raise InputError(
            f"{run_directory} contains no {CHECKPOINT_FILENAME} to resume",
            remedy="start the run without --resume",
        )
    checkpoint = read_torch_file(path)
    if not isinstance(checkpoint, dict) or METADATA_KEY not in checkpoint:
        raise InputError(
            f"{path} was not written by fcdn-train",
            remedy="to fine-tune its weights, pass it to --init in a new run",
        )
    run = parse_metadata(checkpoint.pop(METADATA_KEY), TrainingRun, FORMAT_VERSION, path)
    return run, checkpoint


def require_same_settings(run_directory: Path, options: dict[str, Any]) -> None:
    """Raise InputError if an option differs from the settings of the run in `run_directory`.

    `options` holds keyword arguments of `train_model`. A resumed run uses its stored settings, so
    it would silently ignore a different value.
    """
    run, _ = load_checkpoint(run_directory)
    settings = run.settings
    exact_size = None if settings.keep_aspect_ratio else run.description.size
    stored_options = {**asdict(settings), "size": exact_size, "model": None}
    stored_options["class_map"] = settings.class_map and Path(settings.class_map).name
    if "model" in options and isinstance(run.description, WeightsMetadata):
        architecture = run.description.architecture
        is_same_architecture = resolve_architecture(options["model"]) == architecture
        stored_options["model"] = options["model"] if is_same_architecture else architecture
    for name, value in options.items():
        requested = Path(value).name if name in ("init", "teacher", "class_map") else value
        if name == "backbone" and Path(value).exists():
            requested = str(Path(value).resolve())
        if requested != stored_options[name]:
            raise InputError(
                f"the run in {run_directory} started with {name} {stored_options[name]}, "
                f"but --resume got {value}",
                remedy="omit the option, or start a new run from these weights with --init",
            )
