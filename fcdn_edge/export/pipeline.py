"""Export weights to ONNX, and write the files only if the model is within the accuracy bounds."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from fcdn_edge import defaults
from fcdn_edge.backends.base import measure_latency
from fcdn_edge.backends.registry import BACKENDS
from fcdn_edge.backends.tensorrt.builder import (
    STANDARD_PACKAGE,
    TensorRtBuilder,
    list_installed_packages,
)
from fcdn_edge.calib.accuracy_gate import AccuracyBounds
from fcdn_edge.calib.ranges import RangeMethod
from fcdn_edge.errors import AccuracyError, InputError
from fcdn_edge.export.candidates import SegmentationExporter
from fcdn_edge.export.classifier import ClassifierExporter
from fcdn_edge.export.exporter import Exporter, ExportOptions
from fcdn_edge.export.outputs import ExportOutputs
from fcdn_edge.export.result import ExportResult
from fcdn_edge.export.targets import DEFAULT_TARGET, get_export_target
from fcdn_edge.export.tensorrt_engine import (
    build_engine,
    check_gpu_arch,
    inspect_dla_layers,
    is_standard_tensorrt,
)
from fcdn_edge.ir.plan import Precision
from fcdn_edge.model.resolver import load_weights, resolve_model
from fcdn_edge.onnx_model.serialization import create_model
from fcdn_edge.types import Size, Task
from fcdn_edge.utils.files import PathLike

# The fields of `ExportResult` that the ONNX file stores as `ModelMetadata.gate`.
STORED_RESULT_FIELDS = ("passed", "measured", "statement", "verdict", "unchecked_classes", "ranges")
EXPORTERS: dict[Task, type[Exporter]] = {
    "segment": SegmentationExporter,
    "classify": ClassifierExporter,
}


def export_model(
    weights: PathLike = defaults.MODEL_NAME,
    precision: Precision = "int8",
    output: PathLike | None = None,
    *,
    target: str = DEFAULT_TARGET,
    data: PathLike | None = None,
    class_map: PathLike | None = None,
    calib: PathLike | Sequence[PathLike] = (),
    size: tuple[int, int] | None = None,
    max_drop: float = defaults.MAX_DROP,
    max_class_drop: float = defaults.MAX_CLASS_DROP,
    ranges: RangeMethod | None = None,
    calib_frames: int | None = None,
    keep_float: Sequence[str] = (),
    recover_seconds: float = defaults.RECOVER_SECONDS,
    logits: bool = False,
    report: PathLike | None = None,
    gpu_arch: str | None = None,
    dla: int | None = None,
    backend: str = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    classes: PathLike | None = None,
    budget: float | None = None,
) -> ExportResult:
    """Write an ONNX model and, if TensorRT can build one on this machine, an engine next to it.

    A classifier does not take `class_map`, `keep_float`, `recover_seconds`, `logits`, `report`,
    `dla`, or the targets "deepstream" and "triton". Its INT8 needs `data` or `calib`.

    Args:
        weights: A weights file, the directory of a training run, the name of a bundled model, or
            "hf:OWNER/NAME" for a timm DenseNet.
        precision: "int8", "fp16" or "fp32".
        output: The path of the ONNX file, by default model.onnx. The engine has the same stem and
            the suffix `.engine`. For "onnxruntime" and "deepstream" the default is
            TARGET/model.onnx. For "triton" this is the repository's directory, by default
            model_repository.
        target: The program that runs the model: "fcdn", "onnxruntime", "deepstream" or "triton".
            Except for "fcdn", the model has one exact size, and its graph is scored even without
            frames.
        data: A labelled dataset. Its val split is scored, and its train split is used for
            calibration unless `calib` is given.
        class_map: A file that merges, renames and ignores the classes of `data`, or "cityscapes".
        calib: Videos, images or directories to calibrate on. Without `data`, some of their frames
            are held out, and scored against FP32. Without either, FP16 is scored on
            synthetic frames, and INT8 uses the ranges that are stored in the weights.
        size: The exact input (width, height). With None, a classifier has the size in its
            weights, and for segmentation frames keep their aspect ratio.
        max_drop: The bound on the drop in mean IoU or top-1 accuracy, in points.
        max_class_drop: The bound on the drop in each class's IoU or recall, in points.
        ranges: The first range method to try, for INT8.
        calib_frames: The maximum number of calibration frames, by default 32, or 128 for a
            classifier.
        keep_float: Glob patterns for the layers that an INT8 model computes in floating point.
        recover_seconds: The timeout of the search for an INT8 model within the bounds.
        logits: Add the output `logits`, float32 [N, classes, H, W].
        report: The path of an HTML report to write.
        gpu_arch: The GPU architecture, such as "sm86", to build a TensorRT-RTX engine for.
        dla: The index of the DLA core to build for, with GPU fallback. It needs "fp16" and an Orin.
        backend: The backend on which the model is scored and timed.
        threads: The number of CPU threads, or None for all usable cores.
        overwrite: Replace any existing files. Otherwise each file replaces only an earlier output
            of its kind, and with the default `output` only an export of the same weights.
        classes: A text file that names a classifier's classes, one per line.
        budget: The mean cost for which a Multi-Scale DenseNet's early exits are selected, as a
            fraction of the multiply-adds of its last exit alone. With None, it has only that exit.

    Returns:
        The paths, the accuracy and the latency of the export.

    Raises:
        InputError: An argument or an input file is not usable, or an output would replace a file
            that is not an earlier output.
        AccuracyError: The model exceeds a bound. Only `report` is written, and the error's `result`
            has the measurements.
    """
    export_target = get_export_target(target)
    outputs = ExportOutputs(export_target, None if output is None else Path(output), overwrite)
    options = ExportOptions(
        weights=weights,
        precision=precision,
        target=target,
        data=data,
        calib=list(calib) if isinstance(calib, list | tuple) else [calib],  # type: ignore[list-item]
        size=Size(*size) if size else None,
        bounds=AccuracyBounds(max_drop, max_class_drop),
        ranges=ranges,
        calib_frames=calib_frames,
        backend=_select_backend(target, backend, precision, gpu_arch, dla),
        threads=threads,
        class_map=class_map,
        keep_float=tuple(keep_float),
        recover_seconds=recover_seconds,
        logits=logits,
        report=None if report is None else Path(report),
        dla=dla,
        classes=classes,
        budget=budget,
    )
    check_gpu_arch(gpu_arch)
    loaded_weights = load_weights(weights, task=None)
    exporter = EXPORTERS[loaded_weights.metadata.architecture.task](loaded_weights, options)
    input_files = [resolve_model(weights)[0], *exporter.input_files]
    outputs.check_paths(exporter.metadata, options.report, input_files)

    selection = exporter.select_model()
    model = selection.model
    input_size = model.metadata.size
    with (
        closing(exporter.open_backends(model)) as backends,
        backends.acquire_backend(input_size) as base_backend,
    ):
        result = ExportResult(
            output=None if selection.passed is False else outputs.model_path,
            precision=precision,
            size=input_size,
            keep_aspect_ratio=model.metadata.keep_aspect_ratio,
            passed=selection.passed,
            measured=selection.measured,
            statement=selection.statement,
            verdict=selection.verdict,
            unchecked_classes=selection.unchecked_classes,
            ranges=selection.ranges,
            float_steps=list(model.metadata.float_steps),
            latency_ms=1e3 * measure_latency(base_backend, input_size),
            backend=base_backend.name,
            sensitivity=selection.sensitivity,
            target=target,
            dla=inspect_dla_layers(base_backend),
            task=model.metadata.task,
        )
        exporter.write_report(result, backends)
        if selection.passed is False:
            raise AccuracyError(selection.error_message, result)
        built_engine = None
        is_engine_usable = not export_target.is_external or is_standard_tensorrt(base_backend)
        if outputs.engine_path and is_engine_usable:
            fp16_model = create_model(exporter.weights, selection.float_plan, "fp16", input_size)
            built_engine = build_engine(
                model, base_backend, outputs.engine_path, gpu_arch, fp16_model
            )

    gate = {name: value for name, value in asdict(result).items() if name in STORED_RESULT_FIELDS}
    serialized_engine, engine_report = built_engine or (None, None)
    files = outputs.write_files(model, gate, serialized_engine)
    return replace(result, engine=engine_report, files=files)


def _select_backend(
    target_name: str, backend: str, precision: Precision, gpu_arch: str | None, dla: int | None
) -> str:
    """Return the name of the backend that runs what `target_name` and `dla` deploy.

    Raises:
        InputError: The arguments conflict, or this machine does not have the DLA core `dla`.
    """
    target = get_export_target(target_name)
    is_external = target.is_external
    if is_external and gpu_arch:
        raise InputError(
            f"--gpu-arch builds a TensorRT-RTX engine, which --target {target_name} cannot load",
            remedy="omit --gpu-arch",
        )
    if target.backend:
        if dla is not None or backend not in ("auto", target.backend):
            raise InputError(
                f"--target {target_name} is scored on the {target.backend} backend",
                remedy="omit --backend and --dla",
            )
        return target.backend
    if dla is not None:
        if precision != "fp16":
            raise InputError(
                f"--dla needs --fp16, got --{precision}: TensorRT would run every layer of that "
                "graph on the GPU"
            )
        if gpu_arch or backend not in ("auto", "tensorrt"):
            raise InputError(
                "--dla builds and scores the engine on this machine's TensorRT",
                remedy="omit --gpu-arch and --backend",
            )
        if STANDARD_PACKAGE not in list_installed_packages():
            raise InputError("--dla needs JetPack's TensorRT", remedy="export on the Orin")
        TensorRtBuilder().check_dla_core(dla)
        return "tensorrt"
    if not is_external:
        return backend
    if backend in BACKENDS and BACKENDS[backend].requires_full_int8:
        raise InputError(
            f"the gate must run the graph for --target {target_name}, and the {backend} backend "
            "does not run graphs",
            remedy="use --backend tensorrt or onnxruntime",
        )
    # The target's program cannot load an engine of TensorRT-RTX, so "auto" does not score one.
    has_tensorrt = STANDARD_PACKAGE in list_installed_packages()
    return "onnxruntime" if backend == "auto" and not has_tensorrt else backend
