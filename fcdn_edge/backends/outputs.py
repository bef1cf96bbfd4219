"""The outputs that backends compute for each task, and how two results are compared."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fcdn_edge.backends.base import Outputs
from fcdn_edge.errors import InputError
from fcdn_edge.ir.plan import ExtraOutput, get_output_shape
from fcdn_edge.types import Size, Task


class TensorType(NamedTuple):
    """The shape of an output for one frame, and its NumPy type."""

    shape: tuple[int, ...]
    dtype: str


class TaskSpec(NamedTuple):
    """The properties of a task on which backends depend.

    Attributes:
        main_output: The name of the output that every backend computes.
        get_type: `get_type(size, class_count)` returns the type of the main output.
        compare: `compare(actual, expected)` returns the agreement of two main outputs, from 0 to 1.
        has_spatial_outputs: Whether outputs have the image's width and height. Only then can a
            graph be resized, or have an `ExtraOutput`.
    """

    main_output: str
    get_type: Callable[[Size, int], TensorType]
    compare: Callable[[np.ndarray, np.ndarray], float]
    has_spatial_outputs: bool


def _compare_masks(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the fraction of pixels that have the same class."""
    return float((actual == expected).mean())


def _compare_logits(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return 1 minus the largest error as a fraction of the range of `expected`, or 0 for NaN."""
    error = float(np.abs(actual - expected).max())
    logit_range = float(np.ptp(expected))
    return 1 - error / logit_range if error < logit_range else 0.0


TASKS: dict[Task, TaskSpec] = {
    "segment": TaskSpec(
        "mask", lambda size, _: TensorType((size.height, size.width), "u1"), _compare_masks, True
    ),
    "classify": TaskSpec(
        "logits", lambda _, class_count: TensorType((class_count,), "f4"), _compare_logits, False
    ),
}


def get_output_types(
    task: Task,
    size: Size,
    class_count: int,
    extra_output: ExtraOutput | None,
    has_early_exits: bool,
) -> dict[str, TensorType]:
    """Return the type of each output of `Backend.infer`, by name.

    Raises:
        InputError: `task` has no `extra_output`.
    """
    spec = TASKS[task]
    types = {spec.main_output: spec.get_type(size, class_count)}
    if extra_output:
        if not spec.has_spatial_outputs:
            raise InputError(f"extra_output must be None for {task!r}, got {extra_output!r}")
        types[extra_output] = TensorType(get_output_shape(extra_output, class_count, size), "f4")
    if has_early_exits:
        types["exit"] = TensorType((), "i4")
    return types


def split_batch(batch: Outputs, frame_count: int) -> list[Outputs]:
    """Return copies of the outputs of the first `frame_count` frames of `batch`."""
    return [
        {name: array[index, ...].copy() for name, array in batch.items()}
        for index in range(frame_count)
    ]


def measure_agreement(task: Task, actual: Outputs, expected: Outputs) -> float:
    """Return the agreement of two results of `Backend.infer` for one image, from 0 to 1."""
    spec = TASKS[task]
    return spec.compare(actual[spec.main_output], expected[spec.main_output])
