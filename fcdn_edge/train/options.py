"""Check the options of a new training run."""

from __future__ import annotations

import math
from dataclasses import fields
from typing import NamedTuple

from fcdn_edge.errors import InputError
from fcdn_edge.train.checkpoint import TrainingSettings
from fcdn_edge.types import Size, Task
from fcdn_edge.utils.files import PathLike

# The option of each setting that a task does not have, and that must keep its default.
_UNSUPPORTED_OPTIONS: dict[Task, dict[str, str]] = {
    "segment": {},
    "classify": {
        "data_weights": "--data-weight",
        "class_map": "--class-map",
        "recipe": "--recipe paper",
        "teacher": "--teacher",
        "backbone": "--backbone",
        "every": "--every",
        "qat": "--qat",
    },
}


class NetworkOptions(NamedTuple):
    """The arguments of `train_model` whose outcome a checkpoint stores, instead of their values."""

    size: Size | None
    model: PathLike | None
    init: PathLike | None
    teacher: PathLike | None


def validate_settings(settings: TrainingSettings) -> None:
    """Raise InputError if an option is out of range or conflicts with another."""
    _validate_task(settings)
    if settings.epochs is not None and settings.minutes is not None:
        raise InputError(
            f"the budget is either epochs or minutes, not both, got epochs={settings.epochs} "
            f"and minutes={settings.minutes}",
            remedy="omit one of them",
        )
    for name in ("epochs", "minutes", "every", "batch_size"):
        value = getattr(settings, name)
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be finite and above zero, got {value}")
    if settings.recipe not in ("fast", "paper"):
        raise InputError(f"recipe must be 'fast' or 'paper', got {settings.recipe!r}")
    if settings.qat and settings.init is None:
        raise InputError("--qat fine-tunes existing weights", remedy="specify them with --init")
    if settings.qat and (settings.recipe != "fast" or settings.memory_efficient):
        option = "--memory-efficient" if settings.memory_efficient else "--recipe paper"
        raise InputError(
            f"--qat has its own recipe and cannot be combined with {option}",
            remedy=f"omit {option}",
        )
    validate_data_sources(settings)
    if settings.backbone:
        _validate_backbone_settings(settings)


def _validate_task(settings: TrainingSettings) -> None:
    if settings.task not in _UNSUPPORTED_OPTIONS:
        raise InputError(f"task must be 'segment' or 'classify', got {settings.task!r}")
    for field in fields(settings):
        option = _UNSUPPORTED_OPTIONS[settings.task].get(field.name)
        if option and getattr(settings, field.name) != field.default:
            raise InputError(
                f"{option} does not apply to --task {settings.task}", remedy=f"omit {option}"
            )


def validate_data_sources(settings: TrainingSettings) -> None:
    """Raise InputError unless the datasets are distinct, and their weights are valid."""
    sources = settings.data_sources
    if not sources or len(set(sources)) < len(sources):
        raise InputError(
            f"--data must name each dataset once, got {list(sources)}",
            remedy="use --data-weight to sample a dataset more often",
        )
    weights = settings.data_weights
    if weights is not None and len(weights) != len(sources):
        raise InputError(
            f"the run has {len(sources)} datasets and {len(weights)} weights",
            remedy="give one --data-weight for each --data, in the same order",
        )
    if not all(0 < weight < math.inf for weight in weights or ()):
        raise InputError(f"each --data-weight must be finite and above zero, got {weights}")


def _validate_backbone_settings(settings: TrainingSettings) -> None:
    conflicts = {
        "--init": settings.init,
        "--teacher": settings.teacher,
        "--memory-efficient": settings.memory_efficient,
        "--recipe paper": settings.recipe == "paper",
    }
    for option, value in conflicts.items():
        if value:
            raise create_backbone_conflict(option)


def create_backbone_conflict(option: str) -> InputError:
    """Return the error for a run that fits a teacher and has the student's `option` too."""
    return InputError(
        f"--backbone fits a teacher, and cannot be combined with {option}",
        remedy=f"omit {option}, then train the network in a second run with --teacher",
    )
