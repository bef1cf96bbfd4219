"""The result of an export, which `export_model` returns and `fcdn-export --json` prints."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from fcdn_edge.calib.accuracy_gate import AccuracyResult
from fcdn_edge.calib.classifier_gate import ClassifierAccuracy
from fcdn_edge.export.targets import DEFAULT_TARGET
from fcdn_edge.export.tensorrt_engine import DlaReport, EngineReport
from fcdn_edge.ir.plan import Precision
from fcdn_edge.types import Size, Task


@dataclass(frozen=True)
class ExportResult:
    """The files and measurements of one export. The field names are `--json` keys.

    Attributes:
        output: The path of the ONNX file, or None if the model exceeds the accuracy bounds.
        precision: The precision of the model.
        size: The input size at which `latency_ms` is measured and `engine` is built.
        keep_aspect_ratio: Whether `size` is a base size instead of an exact size.
        passed: Whether `verdict` is within the bounds. Without a `verdict`, it is False if the
            stored ranges are known to exceed them, and otherwise None.
        measured: Whether this export measured `verdict`.
        statement: A description of what was and was not checked.
        verdict: The accuracy that was measured, else the one recorded in the weights if it applies
            to this size and these steps, else None.
        unchecked_classes: The names of the classes that `verdict` does not score.
        ranges: The range method of an INT8 model, or "stored" for the ranges in the weights.
        float_steps: The names of the steps that an INT8 model computes in floating point.
        latency_ms: The time for one frame on `backend`.
        backend: The name of the backend that ran the model.
        sensitivity: The result of `measure_sensitivity`. It is measured only for an INT8 model that
            exceeds the bounds or has a report.
        engine: The TensorRT engine that was written, if any.
        target: The name of the program that the export is for.
        files: The configuration and labels files that were written for `target`.
        dla: The placement of the layers, if the model is for a DLA core.
        task: The model's task, which determines the type of `verdict`.
    """

    output: Path | None
    precision: Precision
    size: Size
    keep_aspect_ratio: bool
    passed: bool | None
    measured: bool
    statement: str
    verdict: AccuracyResult | ClassifierAccuracy | None
    unchecked_classes: list[str]
    ranges: str | None
    float_steps: list[str]
    latency_ms: float
    backend: str
    sensitivity: dict[str, float] = field(default_factory=dict)
    engine: EngineReport | None = None
    target: str = DEFAULT_TARGET
    files: list[Path] = field(default_factory=list)
    dla: DlaReport | None = None
    task: Task = "segment"
