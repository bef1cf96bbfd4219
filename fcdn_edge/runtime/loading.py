"""Load an exported file, a weights file or a bundled model, and open it on a backend."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Literal, get_args, overload

from fcdn_edge import defaults
from fcdn_edge.backends.pool import open_backend_pool
from fcdn_edge.calib.accuracy_gate import get_recorded_accuracy
from fcdn_edge.calib.calibration import read_calibration
from fcdn_edge.calib.quantization import quantize_plan
from fcdn_edge.errors import InputError
from fcdn_edge.ir.exits import list_exit_thresholds, select_exits
from fcdn_edge.ir.lowering import lower_weights
from fcdn_edge.ir.plan import Precision
from fcdn_edge.model.resolver import check_task, load_weights, resolve_model
from fcdn_edge.onnx_model.serialization import Model, create_model, deserialize_model
from fcdn_edge.runtime.classifier import Classifier
from fcdn_edge.runtime.runner import Runner
from fcdn_edge.runtime.segmenter import Segmenter
from fcdn_edge.types import Size, Task
from fcdn_edge.utils.files import PathLike

log = logging.getLogger(__name__)

_RUNNER_TYPES: dict[Task, type[Runner]] = {"segment": Segmenter, "classify": Classifier}


@overload
def load(
    model: PathLike = ...,
    backend: str = ...,
    *,
    precision: Precision | None = ...,
    size: tuple[int, int] | None = ...,
    threads: int | None = ...,
    batch: int = ...,
    task: Literal["segment"] | None = ...,
) -> Segmenter: ...


@overload
def load(
    model: PathLike = ...,
    backend: str = ...,
    *,
    precision: Precision | None = ...,
    size: tuple[int, int] | None = ...,
    threads: int | None = ...,
    batch: int = ...,
    task: Literal["classify"],
) -> Classifier: ...


def load(
    model: PathLike = defaults.MODEL_NAME,
    backend: str = "auto",
    *,
    precision: Precision | None = None,
    size: tuple[int, int] | None = None,
    threads: int | None = None,
    batch: int = 1,
    task: Task | None = None,
) -> Runner:
    """Return a Segmenter or a Classifier, according to its task, that runs `model` on `backend`.

    Args:
        model: The path of an exported file or of weights, the name of a bundled model, or
            "hf:OWNER/NAME". A classifier's weights run with only their last exit.
        backend: "auto", "tensorrt", "cuda", "cpu" or "onnxruntime".
        precision: "fp32", "fp16" or "int8". An exported file runs only at its own precision. By
            default, weights run in INT8 if their stored ranges passed the accuracy gate, and
            otherwise in FP32.
        size: The exact (width, height) to run at. By default, frames keep their aspect ratio. A
            file that was exported with an explicit size, or in format 1 or 2, runs only at that
            size.
        threads: The number of CPU threads, by default one per usable core.
        batch: The number of frames per launch, on the cuda backend.
        task: The task that `model` must be for: "segment", "classify", or None for either. A type
            checker assumes a Segmenter unless it is "classify".

    Raises:
        InputError: The file or an argument is invalid, or `backend` cannot run the model here.
        FcdnError: The backend failed to build or load the model.
    """
    return open_runner(load_model(model, precision, size, task), backend, threads, batch)


def open_runner(model: Model, backend: str, threads: int | None, batch: int = 1) -> Any:
    """Return the Segmenter or the Classifier of `model`. `load` describes the other arguments."""
    pool = open_backend_pool(model, backend, threads, batch)
    return _RUNNER_TYPES[model.metadata.task](model, pool)


def read_task(source: PathLike) -> Task:
    """Return the task of the model at `source`, or raise InputError if the file is invalid."""
    if resolve_model(source)[1] == "onnx":
        return load_model(source, task=None).metadata.task
    return load_weights(source, None).metadata.architecture.task


def check_precision(precision: str) -> None:
    """Raise InputError unless `precision` is a member of Precision."""
    allowed = get_args(Precision)
    if precision not in allowed:
        raise InputError(f"precision must be one of {', '.join(allowed)}, got {precision!r}")


def load_model(
    source: PathLike,
    precision: Precision | None = None,
    size: tuple[int, int] | None = None,
    task: Task | None = "segment",
) -> Model:
    """Return the model at `source` without opening a backend. `load` describes the arguments.

    Raises:
        InputError: The file is invalid, or does not support `precision`, `size` or `task`.
    """
    check_precision(precision or "fp32")
    exact_size = Size(*size) if size else None
    path, kind = resolve_model(source)
    if kind == "onnx":
        model = deserialize_model(path.read_bytes(), path)
        check_task(source, model.metadata.task, task)
        return _adapt_exported_model(model, path, precision, exact_size)
    weights = load_weights(source, task)
    plan = lower_weights(weights)
    if list_exit_thresholds(plan):
        log.info("%s runs with only its last exit; see fcdn-export --budget", source)
        plan = select_exits(plan, {})
    calibration = read_calibration(weights, plan)
    if precision is None:
        precision = "int8" if calibration and get_recorded_accuracy(weights).passed else "fp32"
        if precision == "fp32":
            log.info(
                "%s has no INT8 ranges that passed the gate, so it runs in FP32; see "
                "fcdn-export --int8",
                source,
            )
    if precision == "int8":
        if calibration is None:
            raise InputError(
                f"{source} has no INT8 ranges",
                remedy="run fcdn-export --int8 with --data or --calib",
            )
        plan = quantize_plan(plan, calibration)
    return create_model(weights, plan, precision, exact_size)


def _adapt_exported_model(
    model: Model, path: Path, precision: Precision | None, size: Size | None
) -> Model:
    metadata = model.metadata
    mismatches = []
    if precision not in (None, metadata.precision):
        mismatches.append(f"precision {precision}")
    if size not in (None, metadata.size) and not metadata.keep_aspect_ratio:
        mismatches.append(f"size {size}")
    if mismatches:
        raise InputError(
            f"{path} is {metadata.precision} at {metadata.size}, so it cannot run at "
            f"{' and '.join(mismatches)}",
            remedy="export again to change that",
        )
    return model.with_size(size) if size else model
