"""Start or resume a training run, and write its result: weights, or a teacher."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from fcdn_edge.errors import InputError
from fcdn_edge.imaging import list_visible_files
from fcdn_edge.model.architecture_config import resolve_architecture
from fcdn_edge.model.resolver import load_weights
from fcdn_edge.train.checkpoint import (
    CHECKPOINT_FILENAME,
    WEIGHTS_FILENAME,
    TrainingSettings,
    load_checkpoint,
)
from fcdn_edge.train.classifier_runs import create_classifier_trainer, restore_classifier_trainer
from fcdn_edge.train.distributed import TrainingContext, open_training_context
from fcdn_edge.train.options import (
    NetworkOptions,
    create_backbone_conflict,
    validate_data_sources,
    validate_settings,
)
from fcdn_edge.train.reporting import TrainingResult
from fcdn_edge.train.runs import (
    create_segmentation_trainer,
    create_teacher_trainer,
    restore_segmentation_trainer,
)
from fcdn_edge.train.teacher_network import find_teacher_file
from fcdn_edge.train.trainer import Trainer
from fcdn_edge.types import Size, Task
from fcdn_edge.utils.files import PathLike, check_outputs

# The functions that return the Trainer of a new run and of a resumed run.
_TRAINER_FACTORIES = {
    "segment": (create_segmentation_trainer, restore_segmentation_trainer),
    "classify": (create_classifier_trainer, restore_classifier_trainer),
}


def train_model(
    data: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    task: Task | None = None,
    data_weights: Sequence[float] | None = None,
    class_map: PathLike | None = None,
    model: PathLike | None = None,
    size: tuple[int, int] | None = None,
    recipe: Literal["fast", "paper"] = "fast",
    epochs: float | None = None,
    minutes: float | None = None,
    init: PathLike | None = None,
    teacher: PathLike | None = None,
    backbone: str | None = None,
    every: int = 1,
    batch_size: int | None = None,
    memory_efficient: bool = False,
    qat: bool = False,
    seed: int = 0,
) -> TrainingResult:
    """Train a network, and return its weights' path and its scores.

    A segmentation network is also calibrated for INT8. A classifier has one dataset, and none of
    `data_weights`, `class_map`, `recipe`, `teacher`, `backbone`, `every` and `qat`.

    Args:
        data: A dataset directory or "camvid", or a sequence of them. With a teacher, an element
            can also be a video, or a directory of unlabeled videos or images.
        output: A new or empty directory for the run. An existing run is never modified.
        task: "segment" or "classify". By default, that of `model` or `init`, or else "segment".
        data_weights: The relative number of crops from each element of `data`. By default, all
            are equal.
        class_map: A file that merges, renames and ignores classes, or "cityscapes".
        model: An architecture name or a TOML file. The default is the architecture of `init`, or
            fcdn56 without `init`. The `init` weights are expanded to a larger architecture.
            The default classifier depends on the size of the images.
        size: The exact (width, height) to resize frames to. By default, each frame keeps its
            aspect ratio, and a classifier has the size of `init` or of its architecture.
        recipe: "fast", or "paper" for the published recipe.
        epochs: The budget, in crops per training frame. The default depends on the recipe.
        minutes: The budget in wall-clock minutes, as an alternative to `epochs`.
        init: The weights to fine-tune. Each class that they know keeps its row of the head.
        teacher: The weights, or the directory of a fitted teacher, to distill from. It must have
            every class of `data`, and the network gets its classes.
        backbone: A pretrained DINOv2 model, such as "facebook/dinov2-base". The run then fits a
            teacher on it, instead of training a network.
        every: The stride at which training frames are selected.
        batch_size: The number of crops per step and process.
        memory_efficient: Whether to recompute each layer's input in the backward pass.
        qat: Whether to fine-tune `init` with quantization-aware training.
        seed: The seed for the initialization, the batches, augmentation and dropout.

    Raises:
        InputError: An option, the dataset or a weights file is invalid, or `output` is in use.
        FcdnError: Training diverged.
    """
    run_directory = Path(output)
    fitted_teacher = None if teacher is None else find_teacher_file(teacher)
    settings = TrainingSettings(
        data=_resolve_sources(data),
        data_weights=None if data_weights is None else tuple(data_weights),
        class_map=None if class_map is None else _resolve_class_map(class_map),
        backbone=None if backbone is None else _resolve_name(backbone),
        fitted_teacher=None if fitted_teacher is None else _resolve_name(fitted_teacher),
        recipe=recipe,
        epochs=epochs,
        minutes=minutes,
        init=None if init is None else Path(init).name,
        teacher=None if teacher is None else Path(teacher).name,
        every=every,
        batch_size=batch_size,
        memory_efficient=memory_efficient,
        qat=qat,
        seed=seed,
        keep_aspect_ratio=size is None,
        task=task or ("segment" if backbone else _infer_task(model, init)),
    )
    validate_settings(settings)
    if backbone and model:
        raise create_backbone_conflict("--model")
    check_outputs([run_directory / CHECKPOINT_FILENAME], [])
    _require_empty_directory(run_directory)

    base_size = Size(*size) if size else None
    with open_training_context() as context:
        settings = replace(settings, started_on_gpu=context.is_cuda)
        if backbone:
            trainer: Trainer = create_teacher_trainer(run_directory, settings, context, base_size)
        else:
            create_trainer, _ = _TRAINER_FACTORIES[settings.task]
            options = NetworkOptions(base_size, model, init, teacher)
            trainer = create_trainer(run_directory, settings, context, options)
        context.barrier()
        with _lock_directory(run_directory, context):
            if context.is_main_process:  # Another run may have started since the first check.
                _require_empty_directory(run_directory)
            return _complete_run(trainer)


def resume_training(
    output: PathLike, data: PathLike | Sequence[PathLike] | None = None
) -> TrainingResult:
    """Continue a run from its checkpoint, with its stored settings, and return its result.

    Args:
        output: The directory of the run.
        data: The new locations of all datasets, in their original order, if one has moved.

    Raises:
        InputError: The checkpoint is missing or damaged, a dataset is invalid or has other
            classes, or another process is training in `output`.
        FcdnError: Training diverged.
    """
    run_directory = Path(output)
    run, state_dicts = load_checkpoint(run_directory)
    if data is not None:
        source_count = len(run.settings.data_sources)
        run.settings = replace(run.settings, data=_resolve_sources(data))
        if len(run.settings.data_sources) != source_count:
            raise InputError(
                f"the run in {run_directory} has {source_count} datasets, but --resume got "
                f"{len(run.settings.data_sources)}",
                remedy="give --data for each of them, in the original order, or for none",
            )
        validate_data_sources(run.settings)
    _, restore_trainer = _TRAINER_FACTORIES[run.settings.task]
    with open_training_context() as context, _lock_directory(run_directory, context):
        return _complete_run(restore_trainer(run_directory, run, state_dicts, context))


def _infer_task(model: PathLike | None, init: PathLike | None) -> Task:
    if model:
        return resolve_architecture(model).task
    return "segment" if init is None else load_weights(init, None).metadata.architecture.task


def _resolve_sources(data: PathLike | Sequence[PathLike]) -> tuple[str, ...]:
    return tuple(map(_resolve_name, [data] if isinstance(data, str | os.PathLike) else data))


def _resolve_name(name: PathLike) -> str:
    """Return the absolute path of `name` if it exists. Otherwise it may be a name like "camvid"."""
    return str(Path(name).resolve() if Path(name).exists() else name)


def _resolve_class_map(class_map: PathLike) -> str:
    """Return the absolute path of a file. A directory, like cityscapes/, is never a map."""
    return _resolve_name(class_map) if Path(class_map).is_file() else str(class_map)


def _require_empty_directory(run_directory: Path) -> None:
    """Raise InputError if `run_directory` exists and contains visible files."""
    if (run_directory / CHECKPOINT_FILENAME).exists():
        raise InputError(
            f"the output directory {run_directory} already contains a run",
            remedy="add --resume, or choose another directory",
        )
    if run_directory.is_dir() and list_visible_files(run_directory):
        raise InputError(
            f"the output directory {run_directory} is not empty",
            remedy="choose a new or empty directory",
        )


@contextmanager
def _lock_directory(run_directory: Path, context: TrainingContext) -> Iterator[None]:
    """Create `run_directory`, and hold its lock on the main process for the block."""
    run_directory.mkdir(parents=True, exist_ok=True)
    lock_path = run_directory / ".lock"
    try:
        with FileLock(lock_path, timeout=0) if context.is_main_process else nullcontext():
            yield
    except Timeout as error:
        raise InputError(
            f"another fcdn-train process is using {run_directory}",
            remedy="wait until it exits, or choose another directory",
        ) from error


def _complete_run(trainer: Trainer) -> TrainingResult:
    """Train to the end of the budget, then write the final files on the main process."""
    trainer.train()
    if trainer.context.is_main_process:
        return trainer.save_result()
    path = trainer.run_directory / WEIGHTS_FILENAME
    return TrainingResult(path, None, None, trainer.state.crops, trainer.state.seconds)
