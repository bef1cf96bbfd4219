"""Describe what an export checked, and why it exceeds the accuracy bounds."""

from __future__ import annotations

from fcdn_edge.calib.accuracy_gate import AccuracyResult
from fcdn_edge.export.exporter import SYNTHETIC_DATA_NAME, Selection
from fcdn_edge.ir.plan import Precision
from fcdn_edge.onnx_model.serialization import ModelMetadata

MAX_LISTED_LAYERS = 5


def list_unchecked_classes(accuracy: AccuracyResult | None, metadata: ModelMetadata) -> list[str]:
    """Return the names of the classes in `metadata` for which `accuracy` has no score."""
    class_drops = accuracy.class_drops if accuracy else {}
    return [name for name in metadata.classes.names if class_drops.get(name) is None]


def format_statement(
    accuracy: AccuracyResult | None, metadata: ModelMetadata, is_measured: bool
) -> str:
    """Return the text of `ExportResult.statement`, which is also stored in the ONNX file.

    Args:
        accuracy: The measured or recorded accuracy, or None if neither applies to the model.
        metadata: The metadata of the exported model.
        is_measured: Whether this export measured `accuracy`.
    """
    if accuracy is None:
        return _describe_missing_accuracy(metadata)
    if is_measured:
        text = _describe_measured_accuracy(accuracy, metadata.precision)
    else:
        text = _describe_recorded_accuracy(accuracy, metadata)
    if class_names := list_unchecked_classes(accuracy, metadata):
        text += f" Not checked, because those frames lack them: {', '.join(class_names)}."
    return text


def format_accuracy_error(accuracy: AccuracyResult, selection: Selection) -> str:
    """Return the message for `selection`, whose `accuracy` exceeds the bounds.

    It names the drops, the bounds, the most sensitive layers and, for INT8, the remedy. If
    `accuracy` was recorded for another size or other steps, it names no drop.
    """
    if selection.verdict is None:
        return (
            "the INT8 ranges in the weights exceeded --max-drop or --max-class-drop when they were "
            f"recorded, on {_describe_scored_frames(accuracy)}. Nothing was exported.\n"
            "Give --data or --calib, so that the export can measure this model."
        )
    precision = selection.model.metadata.precision
    class_drops = accuracy.failing_classes or dict([accuracy.worst_class])
    lines = [
        f"{precision} loses {accuracy.drop:.2f} mIoU, where the bounds are "
        f"{accuracy.bounds.mean:g} (--max-drop) and {accuracy.bounds.worst:g} on any class "
        "(--max-class-drop). Nothing was exported.",
        "Classes: " + ", ".join(f"{name} loses {drop:.1f}" for name, drop in class_drops.items()),
    ]
    if selection.sensitivity:
        layer_names = list(selection.sensitivity)[:MAX_LISTED_LAYERS]
        lines.append("Most sensitive layers: " + ", ".join(layer_names))
    if precision == "int8" and selection.measured and accuracy.data != SYNTHETIC_DATA_NAME:
        lines.append("Try --fp16, or fine-tune with fcdn-train --qat.")
    elif precision == "int8":
        lines.append("Give --data, so that the export can try other ranges and mixed precision.")
    return "\n".join(lines)


def _describe_missing_accuracy(metadata: ModelMetadata) -> str:
    if metadata.precision == "fp32":
        reason = "FP32 holds the weights unchanged"
    elif metadata.float_steps:
        reason = "The figures recorded in the weights do not apply to layers in floating point"
    else:
        reason = f"The figures recorded in the weights do not apply to the size {metadata.size}"
    return f"No class was checked. {reason}. Give --data or --calib to check."


def _describe_measured_accuracy(accuracy: AccuracyResult, precision: Precision) -> str:
    if accuracy.against == "labels":
        text = f"Measured against the labels of {_describe_scored_frames(accuracy)}."
    else:
        text = (
            "There are no labels, so this compares with the FP32 model's masks, where it "
            f"is not undecided, on {_describe_scored_frames(accuracy)}."
        )
    if accuracy.backend == "onnxruntime" and precision == "fp16":
        text += " A CPU may compute FP16 layers in FP32."
    return text


def _describe_recorded_accuracy(accuracy: AccuracyResult, metadata: ModelMetadata) -> str:
    unchecked = ["this machine's backend", "your own footage"]
    if metadata.size not in accuracy.get_input_sizes():
        unchecked.append(f"the size {metadata.size}")
    if metadata.keep_aspect_ratio:
        unchecked.append("other aspect ratios")
    return (
        "Nothing was measured now. These figures are recorded in the weights, from "
        f"{_describe_scored_frames(accuracy)}. Not checked: {', '.join(unchecked)}. "
        "Give --data or --calib to check."
    )


def _describe_scored_frames(accuracy: AccuracyResult) -> str:
    sizes = ", ".join(map(str, accuracy.get_input_sizes()))
    return (
        f"{accuracy.exported.frames} frames of {accuracy.data} at {sizes}, "
        f"on the {accuracy.backend} backend"
    )
