"""The fcdn-export command: parse the options, call `export_model`, and print its result."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from fcdn_edge import defaults
from fcdn_edge.cli.common import (
    PATH_TYPE,
    add_precision_options,
    backend_option,
    class_map_option,
    data_option,
    define_command,
    format_table,
    overwrite_option,
    pop_precision,
    print_result,
    size_option,
    threads_option,
)
from fcdn_edge.errors import AccuracyError, InputError
from fcdn_edge.export.targets import DEFAULT_TARGET, EXPORT_TARGETS

if TYPE_CHECKING:
    from fcdn_edge.calib.accuracy_gate import AccuracyResult
    from fcdn_edge.calib.classifier_gate import ClassifierAccuracy, EarlyExitReport
    from fcdn_edge.export.result import ExportResult
    from fcdn_edge.export.tensorrt_engine import DlaReport, EngineReport
    from fcdn_edge.types import Task

MAX_CLASS_ROWS = 20  # of a classifier's table, which shows the largest drops


@define_command("fcdn-export")
@click.argument("weights", default=defaults.MODEL_NAME)
@add_precision_options
@click.option(
    "-o",
    "--output",
    type=PATH_TYPE,
    metavar="PATH",
    help="The ONNX file, by default model.onnx. With --target triton, the repository's directory.",
)
@click.option(
    "--target",
    type=click.Choice(list(EXPORT_TARGETS)),
    default=DEFAULT_TARGET,
    help="The program that will run the model.",
)
@overwrite_option
@data_option
@class_map_option
@click.option(
    "--calib", multiple=True, metavar="VIDEO|DIR", help="Calibrate on your own footage; repeatable."
)
@size_option
@click.option(
    "--max-drop",
    type=float,
    default=defaults.MAX_DROP,
    metavar="X",
    help="Maximum drop in mIoU, or in a classifier's top-1.",
)
@click.option(
    "--max-class-drop",
    type=float,
    default=defaults.MAX_CLASS_DROP,
    metavar="X",
    help="Maximum drop in the IoU or recall of any class.",
)
@click.option("--report", type=PATH_TYPE, metavar="FILE", help="Write an HTML report.")
@click.option(
    "--ranges",
    type=click.Choice(["minmax", "percentile", "mse", "entropy"]),
    help="Method that calculates the INT8 activation ranges.",
)
@click.option(
    "--calib-frames",
    type=int,
    metavar="N",
    help=f"Number of calibration frames.  [default: {defaults.CALIBRATION_FRAMES}, or 128 "
    "for a classifier]",
)
@click.option(
    "--keep-float",
    multiple=True,
    metavar="PATTERN",
    help="Keep matching layers, such as 'up*', in floating point.",
)
@click.option(
    "--recover-seconds",
    type=float,
    default=defaults.RECOVER_SECONDS,
    metavar="N",
    help="Timeout of the search for an INT8 model within the bounds.",
)
@click.option("--logits", is_flag=True, help="Also output float32 logits [N, classes, H, W].")
@click.option("--gpu-arch", metavar="smNN", help="Build a TensorRT-RTX engine for this GPU.")
@click.option(
    "--dla",
    type=click.IntRange(0),
    metavar="N",
    help="Build for this DLA core of an Orin, with GPU fallback. Needs --fp16.",
)
@click.option(
    "--classes", type=PATH_TYPE, metavar="FILE", help="Name a classifier's classes, one per line."
)
@click.option(
    "--budget",
    type=float,
    metavar="X",
    help="Keep an MSDNet's early exits, for a mean cost of this fraction of its last exit's.",
)
@backend_option
@threads_option
def main(as_json: bool, **options: Any) -> None:
    """Export WEIGHTS to ONNX, under an accuracy gate.

    WEIGHTS is a file, a run directory, a bundled name, or hf:OWNER/NAME for a timm DenseNet.

    \b
    Examples:
      fcdn-export --int8
      fcdn-export runs/a --int8 --data camvid --report report.html
      fcdn-export --int8 --calib dashcam.mp4 --size 640x360 -o wide.onnx
      fcdn-export --int8 --calib dashcam.mp4 --size 544x304 --target deepstream
      fcdn-export --int8 --calib dashcam.mp4 --size 544x304 --target onnxruntime
      fcdn-export hf:timm/densenet121.tv_in1k --int8 --calib images/
    """
    precision = pop_precision(options)
    if precision is None:
        raise InputError("choose a precision: --int8, --fp16 or --fp32")
    from fcdn_edge.export.pipeline import export_model

    try:
        result = export_model(precision=precision, **options)
    except AccuracyError as error:
        print_result(error.result, as_json, _format_result(error.result))
        raise
    print_result(result, as_json, _format_result(result))


def _format_result(result: ExportResult) -> str:
    lines = []
    if result.verdict:
        lines += [_TABLE_FORMATTERS[result.task](result.verdict, result.precision), ""]
    lines.append(result.statement)
    if result.float_steps:
        lines.append(
            f"In floating point, which the cpu backend cannot run: {', '.join(result.float_steps)}"
        )
    if result.output:
        lines.append(
            f"Wrote {result.output}: {result.precision} at {result.size}, "
            f"{result.latency_ms:.1f} ms per frame on the {result.backend} backend"
        )
        if result.keep_aspect_ratio:
            lines.append("fcdn-run runs it at each frame's aspect ratio, with about the same area.")
        lines += [f"Wrote {path}" for path in result.files]
        if result.engine or result.target == DEFAULT_TARGET:
            lines.append(_format_engine_report(result.engine))
        if result.precision == "int8" and result.target == DEFAULT_TARGET:
            lines.append(
                "For your own ONNX Runtime session on a CPU, export with --target onnxruntime. "
                "This file is slower there, and can be less accurate."
            )
    if result.dla:
        lines.append(_format_dla_report(result.dla))
    return "\n".join(lines)


def _format_iou_table(accuracy: AccuracyResult, precision: str) -> str:
    heading = "IoU" if accuracy.against == "labels" else "IoU with FP32"
    rows: list[tuple[object, ...]] = [(heading, "FP32", precision.upper(), "Drop")]
    for name, drop in accuracy.class_drops.items():
        drop_cell = "absent" if drop is None else drop
        rows.append((name, accuracy.fp32.iou[name], accuracy.exported.iou[name], drop_cell))
    rows.append(("Mean", accuracy.fp32.miou, accuracy.exported.miou, accuracy.drop))
    return format_table(rows)


def _format_recall_table(accuracy: ClassifierAccuracy, precision: str) -> str:
    heading = "Accuracy" if accuracy.against == "labels" else "Agreement with FP32"
    scores = list(accuracy.recall.items())
    if len(scores) > MAX_CLASS_ROWS:
        heading += f" (worst {MAX_CLASS_ROWS} classes)"
        scores = sorted(scores, key=lambda item: -item[1].min_drop)[:MAX_CLASS_ROWS]
    rows: list[tuple[object, ...]] = [
        (heading, "Images", "FP32", precision.upper(), "Drop", "At least")
    ]
    for name, score in [*scores, ("Top-1", accuracy.top1)]:
        rows.append((name, score.images, score.fp32, score.exported, score.drop, score.min_drop))
    tables = [format_table(rows)]
    if accuracy.early_exit:
        tables.append(_format_exit_table(accuracy.early_exit, accuracy.top1.exported))
    return "\n\n".join(tables)


def _format_exit_table(report: EarlyExitReport, top1: float) -> str:
    thresholds = [*(f"{threshold:.4f}" for threshold in report.thresholds), None]
    percentages = [100 * share for share in report.shares]
    rows = zip(report.exits, thresholds, report.costs, percentages, strict=True)
    lines = [
        format_table([("Exit", "Threshold", "Cost", "Images (%)"), *rows]),
        f"The mean cost is {report.mean_cost:.3f}. The last exit alone costs 1, and gives the same "
        f"class for {report.same_as_last_exit:.1f}% of the images.",
    ]
    if report.last_exit_top1 is not None:
        lines.append(f"Top-1 is {top1:.2f}, and {report.last_exit_top1:.2f} at the last exit.")
    return "\n".join(lines)


_TABLE_FORMATTERS: dict[Task, Callable[[Any, str], str]] = {
    "segment": _format_iou_table,
    "classify": _format_recall_table,
}


def _format_dla_report(report: DlaReport) -> str:
    heading = (
        f"Subgraphs on DLA core {report.core}: {len(report.subgraphs)}. "
        f"Layers that fell back to the GPU: {len(report.gpu_layers)}"
    )
    return "\n  ".join([heading, *report.gpu_layers])


def _format_engine_report(report: EngineReport | None) -> str:
    if report is None:
        return (
            "No TensorRT engine was built here. Copy the ONNX file to the device; fcdn-run "
            "builds one there."
        )
    lines = [f"Wrote {report.path}: {report.tensorrt}, for {report.target}"]
    if layers := report.layers:
        lines.append(
            f"GPU layers: {len(layers.int8)} in INT8, {len(layers.floating)} in floating point, "
            f"{len(layers.copies)} copies or reformats (--json names them)"
        )
    else:
        lines.append("That engine has not been run. For a Jetson, copy the ONNX file instead.")
    if report.latency_ms and report.fp16_latency_ms:
        line = f"INT8 takes {report.latency_ms:.2f} ms and FP16 {report.fp16_latency_ms:.2f} ms"
        if report.latency_ms > report.fp16_latency_ms:
            line += ": INT8 is slower on this GPU, so export with --fp16"
        lines.append(line)
    return "\n".join(lines)
