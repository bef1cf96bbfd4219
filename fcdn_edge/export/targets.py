"""The table of programs that an export can be for. To add one, add a row to EXPORT_TARGETS.

The command reads the names for `--help`, so the targets' modules import heavy ones lazily.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fcdn_edge.errors import InputError
from fcdn_edge.export import deepstream, triton_server

if TYPE_CHECKING:
    from fcdn_edge.onnx_model.serialization import Model, ModelMetadata
    from fcdn_edge.types import Task

DEFAULT_TARGET = "fcdn"


@dataclass(frozen=True)
class ExportTarget:
    """The graph and the files that one program needs.

    Attributes:
        default_output: The default of `--output`.
        tasks: The tasks whose models it can be given.
        is_external: Whether another program runs the graph. Such a model has one exact size, and
            the gate always runs its graph, never its plan or a recorded result.
        backend: The only backend that the gate may use, or None if the user can choose.
        engine_suffix: The suffix of the TensorRT engine next to the ONNX file, or None for none.
        supports_logits: Whether the graph can have the output `logits`.
        get_model_path: Returns the path of the ONNX file, given `--output`.
        convert_model: Returns the model that the gate scores and the export writes.
        render_files: `render_files(model_path, metadata, has_engine)` returns the text of each
            other file, by path. The file names must differ.
        get_cache_path: `get_cache_path(model_path, metadata)` returns the file in which the program
            caches its own build of the graph, and which it would load instead of a new graph.
    """

    default_output: str
    tasks: tuple[Task, ...] = ("segment",)
    is_external: bool = True
    backend: str | None = None
    engine_suffix: str | None = None
    supports_logits: bool = True
    get_model_path: Callable[[Path], Path] = lambda output: output
    convert_model: Callable[[Model], Model] = lambda model: model
    render_files: Callable[[Path, ModelMetadata, bool], dict[Path, str]] = lambda *_: {}
    get_cache_path: Callable[[Path, ModelMetadata], Path | None] = lambda *_: None


def _convert_for_onnx_runtime(model: Model) -> Model:
    from fcdn_edge.export.onnx_runtime import convert_model

    return convert_model(model)


EXPORT_TARGETS = {
    DEFAULT_TARGET: ExportTarget(
        "model.onnx", tasks=("segment", "classify"), is_external=False, engine_suffix=".engine"
    ),
    "onnxruntime": ExportTarget(
        "onnxruntime/model.onnx",
        tasks=("segment", "classify"),
        backend="onnxruntime",
        convert_model=_convert_for_onnx_runtime,
    ),
    "deepstream": ExportTarget(
        "deepstream/model.onnx",
        supports_logits=False,
        convert_model=deepstream.convert_model,
        render_files=deepstream.render_files,
        get_cache_path=deepstream.get_engine_cache_path,
    ),
    "triton": ExportTarget(
        "model_repository",
        engine_suffix=".plan",
        get_model_path=triton_server.get_model_path,
        render_files=triton_server.render_files,
    ),
}


def get_export_target(name: str) -> ExportTarget:
    """Return the row `name` of EXPORT_TARGETS, or raise InputError if there is none."""
    if name not in EXPORT_TARGETS:
        raise InputError(f"target must be one of {', '.join(EXPORT_TARGETS)}, got {name!r}")
    return EXPORT_TARGETS[name]
